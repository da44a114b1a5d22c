//! Small messages from any rank to any rank. Each has a topic, and each topic its own handler.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::logic::{Mail, REPORT_TIMEOUT, Request};
use super::thread;
use crate::base::error::{Code, Error};

/// A type of message. Ranks have compared their versions at init, so all encode it alike.
pub trait Topic: Serialize + DeserializeOwned {
    /// No other topic has this name.
    const NAME: &'static str;
}

type Handler = Arc<dyn Fn(u32, Mail) + Send + Sync>;

#[derive(Default)]
struct Inbox {
    handlers: HashMap<&'static str, Handler>,
    /// The messages whose topics have no handler yet, with their senders.
    held: Vec<(u32, Mail)>,
    on_failure: Option<Box<dyn FnOnce(Error) + Send>>,
    failure: Option<Error>,
    gone: BTreeSet<u32>,
    retired: BTreeSet<u32>,
    awaiting_report: Vec<mpsc::Sender<String>>,
}

/// A mailbox works for as long as the rank's [`super::Membership`] lasts, and does nothing afterwards.
#[derive(Clone)]
pub struct Mailbox {
    tag: u64,
    inbox: Arc<Mutex<Inbox>>,
}

impl Mailbox {
    pub(super) fn new(tag: u64) -> Self {
        Self { tag, inbox: Arc::default() }
    }

    /// Never blocks. Messages from one rank to another arrive once, and in order within a topic.
    pub fn post<T: Topic>(&self, to: u32, message: &T) {
        self.post_with_files(to, message, &[]);
    }

    /// The same for a rank of this host, which also gets a copy of each file descriptor.
    pub fn post_with_files<T: Topic>(&self, to: u32, message: &T, files: &[Arc<OwnedFd>]) {
        let bytes = postcard::to_stdvec(message).expect("a message is plain data");
        self.ask(Request::Post(to, Mail { topic: T::NAME.into(), bytes, files: files.into() }));
    }

    /// Gives `handler` each message of the topic with its sender, starting with those that came
    /// earlier. It runs on the control thread and must not block.
    pub fn subscribe<T: Topic>(&self, handler: impl Fn(u32, T) + Send + Sync + 'static) {
        self.subscribe_with_files(move |from, message, _| handler(from, message));
    }

    /// The same for messages that come with file descriptors.
    pub fn subscribe_with_files<T: Topic>(
        &self,
        handler: impl Fn(u32, T, Vec<Arc<OwnedFd>>) + Send + Sync + 'static,
    ) {
        let mailbox = self.clone();
        let decode = move |from, mail: Mail| match postcard::from_bytes(&mail.bytes) {
            Ok(message) => handler(from, message, mail.files),
            Err(cause) => {
                let what = format!("bad {} message from rank {from}: {cause}", T::NAME);
                mailbox.fail(Error::new(Code::Internal, what));
            }
        };
        let mut inbox = self.inbox.lock();
        for (from, mail) in inbox.held.extract_if(.., |(_, mail)| mail.topic == T::NAME) {
            decode(from, mail);
        }
        let is_first = inbox.handlers.insert(T::NAME, Arc::new(decode)).is_none();
        assert!(is_first, "the topic {} has a handler already", T::NAME);
    }

    /// `stop` runs when the communicator fails, or now if it has. It must not block.
    pub fn on_failure(&self, stop: impl FnOnce(Error) + Send + 'static) {
        let mut inbox = self.inbox.lock();
        match inbox.failure.clone() {
            Some(error) => stop(error),
            None => inbox.on_failure = Some(Box::new(stop)),
        }
    }

    /// Fails the communicator: here with `error`, and on the other ranks with a remote error that
    /// quotes it. It first takes up to 2 s to look for a deeper cause, such as a death or a
    /// mismatched call, and reports that instead.
    pub fn fail(&self, error: Error) {
        self.ask(Request::Investigate(error));
    }

    /// Adds the root cause to a `timeout` that does not fail the communicator. That can take seconds.
    pub fn explain(&self, timeout: Error) -> Error {
        let (sender, report) = mpsc::channel();
        self.inbox.lock().awaiting_report.push(sender);
        self.ask(Request::Report);
        match report.recv_timeout(REPORT_TIMEOUT) {
            Ok(report) => Error::new(timeout.code(), format!("{timeout}: {report}")),
            Err(_) => timeout,
        }
    }

    /// Whether `rank` is known to take no more messages, because it has left or died.
    pub fn has_gone(&self, rank: u32) -> bool {
        self.inbox.lock().gone.contains(&rank)
    }

    /// Whether `rank` is known to make no more calls.
    pub fn has_retired(&self, rank: u32) -> bool {
        self.has_gone(rank) || self.inbox.lock().retired.contains(&rank)
    }

    pub(super) fn ask(&self, request: Request) {
        thread::ask(self.tag, request);
    }

    pub(super) fn deliver(&self, from: u32, mail: Mail) {
        let mut inbox = self.inbox.lock();
        let Some(handler) = inbox.handlers.get(&*mail.topic).cloned() else {
            return inbox.held.push((from, mail));
        };
        drop(inbox);
        handler(from, mail);
    }

    pub(super) fn deliver_failure(&self, error: Error) {
        let mut inbox = self.inbox.lock();
        inbox.failure = Some(error.clone());
        let stop = inbox.on_failure.take();
        drop(inbox);
        stop.into_iter().for_each(|stop| stop(error.clone()));
    }

    pub(super) fn deliver_report(&self, report: &str) {
        let awaiting = std::mem::take(&mut self.inbox.lock().awaiting_report);
        awaiting.iter().for_each(|sender| _ = sender.send(report.into()));
    }

    pub(super) fn note_gone(&self, rank: u32) {
        self.inbox.lock().gone.insert(rank);
    }

    pub(super) fn note_retired(&self, rank: u32) {
        self.inbox.lock().retired.insert(rank);
    }

    /// Returns once the other ranks have been told, or have had their time to listen.
    pub(super) fn close(&self) {
        thread::leave(self.tag);
        // A handler holds a mailbox, which would keep both for ever.
        let inbox = std::mem::take(&mut *self.inbox.lock());
        drop(inbox);
    }
}
