//! Joining a communicator, and the small exchanges between all its ranks that set it up.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use oxccl_plan::topology::Cluster;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::address::{Address, Contact};
use super::callers::thread_name;
use super::logic::{
    CheckIn, Files, Gathered, JoinConfig, Meeting, Node, Notice, RefusedInit, Reporter, Request,
    RootKind, SplitKey,
};
use super::membership::LeaveOnDrop;
use super::thread::{self, ActorSpec, Lease};
use super::{Identity, Key, Mailbox, Membership, Proposal, UniqueId};
use crate::base::error::{Code, Error, OrSystem, Result, fail};
use crate::base::settings::Settings;

/// Bounds how long an abort goes unnoticed.
const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// A meeting that opens sooner than this is not watched.
const MEETING_PATIENCE: Duration = Duration::from_millis(500);

/// The place in a communicator that a rank asks for.
#[derive(Clone, Copy)]
pub struct JoinRequest {
    pub id: UniqueId,
    pub rank: u32,
    pub ranks: u32,
    /// The ranks of a split are grouped and ordered by this.
    pub split: SplitKey,
    /// It names the thread that asks, although another may do the joining.
    pub thread: u64,
    /// Whether the id's root runs here for this request and its siblings alone.
    pub is_private: bool,
}

impl JoinRequest {
    pub fn new(id: UniqueId, rank: u32, ranks: u32) -> Self {
        let split = SplitKey { color: Some(0), key: 0 };
        Self { id, rank, ranks, split, thread: thread_name(), is_private: false }
    }

    /// Gives the request up before it has joined.
    pub fn refuse(self, reason: &Error) {
        match self.is_private {
            true => thread::leave(self.id.root.tag),
            false => self.id.report_refusal(self.rank, reason),
        }
    }
}

impl UniqueId {
    /// Tells the root, if that is there, that an init as `rank` was refused. The ranks that wait then
    /// fail, unless the call is repeated.
    #[cold]
    pub fn report_refusal(&self, rank: u32, reason: &Error) {
        let lease = Settings::for_joining().and_then(|settings| Lease::take(&settings));
        let (Ok(lease), Ok(tag)) = (lease, Key::random().map(|key| key.tag())) else { return };
        let refusal = RefusedInit { rank, thread: thread_name(), reason: reason.to_string() };
        let actor = Box::new(Reporter::new(self.root, refusal, Instant::now()));
        let (notices, until_done) = mpsc::channel();
        let sink = Box::new(move |notice| drop(notices.send(notice)));
        let (secret, needs_own_user) = (self.secret, self.is_guessable());
        lease.start(ActorSpec { tag, secret, needs_own_user, actor, sink }, None);
        drop(lease);
        // The actor has no notices, and its end drops the sender.
        let _ = until_done.recv();
        thread::leave(tag);
    }
}

/// One rank's connection to the others. All ranks make the same exchanges in the same order.
pub struct Peers {
    rank: u32,
    notices: Receiver<Notice>,
    aborted: Arc<AtomicBool>,
    /// Whether the failure at hand is known to the other ranks.
    failure_is_shared: bool,
    membership: Arc<Membership>,
}

impl Peers {
    /// Setting `aborted` ends the join and each later exchange. `check_parent` may end the wait for
    /// ranks to come.
    pub fn join(
        request: JoinRequest,
        settings: &Settings,
        aborted: Arc<AtomicBool>,
        check_parent: impl Fn() -> Result<()>,
    ) -> Result<Self> {
        let lease = Lease::take(settings)?;
        let (mailbox, notices) = start_actor(request, settings, &lease)?;
        let network_as_set = lease.network_as_set.clone();
        drop(lease);
        let next = |check: &dyn Fn() -> Result<()>| {
            let notice = next_notice(&notices, || check_abort(&aborted).and_then(|()| check()));
            notice.inspect_err(|error| mailbox.0.ask(Request::GiveUp(error.clone())))
        };
        let (rank, roster, history, refusals, children) = match next(&check_parent)? {
            Notice::Joined { rank, roster, history, refusals, children } => {
                (rank, roster, history, refusals, children)
            }
            refusal => {
                let error = network_as_set.and(gathered(refusal)).err();
                return Err(error.map_or_else(garbled, |error| request.id.explain(error)));
            }
        };
        gathered(next(&|| Ok(()))?)?;
        let mut key = request.id.secret.derive(&roster.nonce());
        if request.id.is_guessable() {
            // Links and children listen on TCP, and so need a real secret. This exchange crosses
            // only Unix sockets.
            let own = Key::random().or_cannot("draw random bytes")?;
            mailbox.0.ask(Request::Contribute(own.as_bytes().into(), Files::new()));
            key = key.derive(&gathered(next(&|| Ok(()))?)?.values.concat());
        }
        let membership = Arc::new(Membership { mailbox, roster, history, refusals, children, key });
        membership.mailbox().ask(Request::Introduce(Identity::plain(membership.hash()).into()));
        Ok(Self { rank, notices, aborted, failure_is_shared: false, membership })
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    pub fn ranks(&self) -> u32 {
        self.membership.roster.ranks()
    }

    pub fn hosts(&self) -> &Cluster {
        self.membership.roster.hosts()
    }

    /// Names a rank's host and process.
    pub(crate) fn address(&self, rank: u32) -> Address {
        self.membership.roster.contact(rank).address
    }

    /// The ranks of this host, in ascending order.
    pub fn local_ranks(&self) -> &[u32] {
        self.hosts().host(self.hosts().host_of(self.rank)).ranks()
    }

    /// Gives a key that all ranks of this communicator have, and no others.
    pub fn link_key(&self) -> Key {
        self.membership.key.derive(b"links")
    }

    pub fn mailbox(&self) -> Mailbox {
        self.membership.mailbox().clone()
    }

    /// Keeps the rank a member after this is dropped.
    pub fn membership(&self) -> Arc<Membership> {
        self.membership.clone()
    }

    /// Every rank's `value`, by rank. No rank returns before all have called.
    ///
    /// Values cross the network unencrypted, so none may be a secret.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        self.contribute(encode(value)?, Files::new());
        decode(&self.collect(|| ())?)
    }

    /// Collective: ends init, and settles what the communicator and its ranks are called.
    pub fn introduce(&mut self, own: &Proposal) -> Result<Arc<Identity>> {
        let identity = Arc::new(Identity::agreed(self.membership.hash(), &self.all_gather(own)?));
        self.membership.history.callers.note_end_of_init();
        self.membership.mailbox().ask(Request::Introduce(identity.clone()));
        Ok(identity)
    }

    /// Opens collective work after init. It fails if a rank does other work, or waits in a collective
    /// instead. `shows_all_calls` says whether the history has caught up with this rank's calls.
    pub fn meet(&mut self, meeting: Meeting, shows_all_calls: impl Fn() -> bool) -> Result<()> {
        let (mailbox, mut tell_at) = (self.mailbox(), Some(Instant::now() + MEETING_PATIENCE));
        self.contribute(encode(&meeting)?, Files::new());
        let all: Vec<Meeting> = decode(&self.collect(|| {
            if tell_at.take_if(|at| *at <= Instant::now() && shows_all_calls()).is_some() {
                mailbox.ask(Request::Wait(meeting));
            }
        })?)?;
        let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
        fail!(InvalidUsage, "ranks disagree: rank 0 {}, while rank {rank} {}", all[0], all[rank])
    }

    /// A copy of every rank's file descriptor, by rank; `None` for the ranks of other hosts.
    pub fn all_gather_fds(&mut self, file: Option<BorrowedFd<'_>>) -> Result<Vec<Option<OwnedFd>>> {
        const COPY: &str = "copy a file descriptor";
        let own = file.map(|file| file.try_clone_to_owned()).transpose().or_cannot(COPY)?;
        self.contribute(Vec::new(), own.map(|file| (self.rank, file.into())).into_iter().collect());
        let all = self.collect(|| ())?;
        let mut files: Vec<_> = (0..self.ranks()).map(|_| None).collect();
        for (rank, file) in all.files {
            let file =
                Arc::try_unwrap(file).or_else(|shared| shared.try_clone()).or_cannot(COPY)?;
            *files.get_mut(rank as usize).ok_or_else(garbled)? = Some(file);
        }
        Ok(files)
    }

    /// Collective: gives every rank a copy of the `file` of its host's lowest rank.
    pub fn share_fd(&mut self, file: Option<BorrowedFd<'_>>) -> Result<OwnedFd> {
        let lowest = self.local_ranks()[0];
        let mut files = self.all_gather_fds(file.filter(|_| self.rank == lowest))?;
        let missing = || Error::new(Code::Internal, format!("rank {lowest} shared no descriptor"));
        files.swap_remove(lowest as usize).ok_or_else(missing)
    }

    /// Makes the other ranks' current or next exchange fail with this rank's `error`.
    pub fn report(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.failure_is_shared, true) {
            self.membership.mailbox().ask(Request::GiveUp(error.clone()));
        }
    }

    fn contribute(&self, value: Vec<u8>, files: Files) {
        self.membership.mailbox().ask(Request::Contribute(value, files));
    }

    /// Waits for all ranks' contributions, and calls `meanwhile` at intervals.
    fn collect(&mut self, mut meanwhile: impl FnMut()) -> Result<Gathered> {
        let check = || check_abort(&self.aborted).map(|()| meanwhile());
        let all = gathered(next_notice(&self.notices, check)?);
        let all = all.inspect_err(|_| self.failure_is_shared = true)?;
        if all.values.len() == self.ranks() as usize { Ok(all) } else { Err(garbled()) }
    }
}

/// Starts the rank's actor, and on rank 0 the root if that is its task.
fn start_actor(
    JoinRequest { id, rank, ranks, split, thread, .. }: JoinRequest,
    settings: &Settings,
    lease: &Lease,
) -> Result<(LeaveOnDrop, Receiver<Notice>)> {
    if rank == 0 && id.root_kind != RootKind::Running {
        id.start_root(lease)?;
    }
    let tag = Key::random().or_cannot("draw random bytes")?.tag();
    let quote = |error| Error::new(Code::Remote, format!("rank {rank} failed: {error}"));
    let config = JoinConfig {
        root: id.root,
        root_kind: id.root_kind,
        check_in: CheckIn {
            rank,
            ranks,
            contact: Contact { address: lease.address, tag },
            split,
            timeout: settings.timeout.unwrap_or_else(Settings::init_timeout),
            error: lease.network_as_set.clone().err().map(quote),
            thread,
        },
        host_name: settings.host_name(),
        process_id: std::process::id(),
    };
    let (mailbox, (replies, notices)) = (Mailbox::new(tag), mpsc::channel());
    let leave_on_drop = LeaveOnDrop(mailbox.clone());
    let sink = Box::new(move |notice| match notice {
        Notice::Mail(from, mail) => mailbox.deliver(from, mail),
        Notice::Report(report) => mailbox.deliver_report(&report),
        Notice::Gone(rank) => mailbox.note_gone(rank),
        Notice::Retired(rank) => mailbox.note_retired(rank),
        Notice::Failed(error) => mailbox.deliver_failure(error),
        reply => drop(replies.send(reply)),
    });
    let actor = Box::new(Node::new(config, Instant::now()));
    let (secret, needs_own_user) = (id.secret, id.is_guessable());
    lease.start(ActorSpec { tag, secret, needs_own_user, actor, sink }, None);
    Ok((leave_on_drop, notices))
}

/// The actor keeps the time, and answers in the end.
fn next_notice(
    notices: &Receiver<Notice>,
    mut check: impl FnMut() -> Result<()>,
) -> Result<Notice> {
    loop {
        match notices.recv_timeout(LONGEST_WAIT) {
            Ok(notice) => return Ok(notice),
            Err(RecvTimeoutError::Timeout) => check()?,
            Err(RecvTimeoutError::Disconnected) => fail!(Internal, "the control thread has ended"),
        }
    }
}

fn check_abort(aborted: &AtomicBool) -> Result<()> {
    // Relaxed: the flag is the whole message.
    if aborted.load(Ordering::Relaxed) {
        fail!(System, "cannot wait for the other ranks: the communicator was aborted");
    }
    Ok(())
}

fn gathered(notice: Notice) -> Result<Gathered> {
    if let Notice::Gathered(outcome) = notice { outcome } else { Err(garbled()) }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|_| garbled())
}

fn decode<T: DeserializeOwned>(all: &Gathered) -> Result<Vec<T>> {
    all.values.iter().map(|bytes| postcard::from_bytes(bytes).map_err(|_| garbled())).collect()
}

fn garbled() -> Error {
    Error::new(Code::Internal, "a control message is not what this version of oxccl expects")
}
