//! Small messages from any rank to any rank.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use super::UniqueId;
use crate::descriptor::above_stdio;
use crate::error::{Code, Error};

type Handler = Arc<dyn Fn(u32, Vec<u8>) + Send + Sync>;
type Letter = (u32, Option<Code>, Vec<u8>);

#[derive(Default)]
struct Inbox {
    handler: Option<Handler>,
    held: Vec<(u32, Vec<u8>)>,
    on_failure: Option<Box<dyn Fn(Error) + Send>>,
}

#[derive(Clone)]
pub struct Mailbox {
    rank: u32,
    ranks: u32,
    outbox: mpsc::Sender<Option<Letter>>,
    inbox: Arc<Mutex<Inbox>>,
}

/// The mailbox works until this is dropped.
pub struct Membership(Mailbox);

impl Drop for Membership {
    fn drop(&mut self) {
        let _ = self.0.outbox.send(None);
        let inbox = std::mem::take(&mut *self.0.inbox.lock());
        drop(inbox);
    }
}

impl Mailbox {
    pub(super) fn open(
        id: &UniqueId,
        rank: u32,
        ranks: u32,
        spans_hosts: bool,
    ) -> std::io::Result<(Self, Membership)> {
        let name = id.socket_name();
        let address = move |rank| SocketAddr::from_abstract_name(format!("{name}-mail-{rank}"));
        let (outbox, letters) = mpsc::channel::<Option<Letter>>();
        let mailbox = Self { rank, ranks, outbox, inbox: Arc::default() };
        if spans_hosts {
            let socket = above_stdio(UnixDatagram::bind_addr(&address(rank)?)?.into())?;
            let socket = Arc::new(UnixDatagram::from(socket));
            let (sending, inbox) = (socket.clone(), mailbox.inbox.clone());
            std::thread::spawn(move || {
                while let Ok(Some((to, code, bytes))) = letters.recv() {
                    let packet = postcard::to_stdvec(&(rank, code, bytes)).unwrap_or_default();
                    let _ = address(to).and_then(|to| sending.send_to_addr(&packet, &to));
                }
                sending.shutdown(std::net::Shutdown::Both)
            });
            std::thread::spawn(move || {
                let mut packet = vec![0; 1 << 17];
                while let Ok(length @ 1..) = socket.recv(&mut packet) {
                    let Ok((from, code, bytes)) = postcard::from_bytes::<Letter>(&packet[..length])
                    else {
                        continue;
                    };
                    let mut inbox = inbox.lock();
                    match (code, &inbox.handler) {
                        (Some(code), _) => {
                            let error = Error::new(code, String::from_utf8_lossy(&bytes));
                            inbox.on_failure.iter().for_each(|stop| stop(error.clone()));
                        }
                        (None, Some(handler)) => handler(from, bytes),
                        (None, None) => inbox.held.push((from, bytes)),
                    }
                }
            });
        }
        Ok((mailbox.clone(), Membership(mailbox)))
    }

    /// Never blocks. Messages from one rank to another arrive once, and in order.
    pub fn post(&self, to: u32, bytes: Vec<u8>) {
        let _ = self.outbox.send(Some((to, None, bytes)));
    }

    /// `handler` runs on the control thread and must not block. Earlier messages are held for it.
    pub fn on_message(&self, handler: impl Fn(u32, Vec<u8>) + Send + Sync + 'static) {
        let mut inbox = self.inbox.lock();
        inbox.held.drain(..).for_each(|(from, bytes)| handler(from, bytes));
        inbox.handler = Some(Arc::new(handler));
    }

    pub fn on_failure(&self, stop: impl Fn(Error) + Send + 'static) {
        self.inbox.lock().on_failure = Some(Box::new(stop));
    }

    /// Fails the communicator: here with `error`, and on the other ranks with a remote error that quotes it.
    pub fn fail(&self, error: Error) {
        let quoted = format!("rank {} failed: {error}", self.rank);
        for to in (0..self.ranks).filter(|&to| to != self.rank) {
            let _ = self.outbox.send(Some((to, Some(Code::Remote), quoted.clone().into())));
        }
        let _ = self.outbox.send(Some((self.rank, Some(error.code()), error.to_string().into())));
    }
}
