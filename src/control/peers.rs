//! Small exchanges between all ranks, relayed by rank 0.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::channel::Channel;
use super::deadline::Deadline;
use super::hosts::HostId;
use super::{Hosts, Key, Mailbox, Membership, UniqueId, join};
use crate::config::Settings;
use crate::error::{Code, Error, OrSystem, Result};

/// Members outwait rank 0 by this, so that its account of who is missing reaches them.
const LEADER_GRACE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
enum Frame {
    Data(Vec<u8>),
    Failed(Code, String),
}

type Parcel = (Vec<u8>, Option<OwnedFd>);

/// One rank's connection to the others. All ranks make the same exchanges in the same order.
pub struct Peers {
    rank: u32,
    ranks: u32,
    timeout: Duration,
    aborted: Arc<AtomicBool>,
    /// On rank 0, to every other rank in order; elsewhere, to rank 0.
    channels: Vec<(u32, Channel)>,
    /// Whether the failure at hand already names the rank that it came from.
    failure_is_remote: bool,
    hosts: Hosts,
    link_key: Key,
    mailbox: Mailbox,
    membership: Arc<Membership>,
}

impl Peers {
    /// `timeout` bounds the join and each later exchange, and setting `aborted` ends them.
    pub fn join(
        id: &UniqueId,
        rank: u32,
        ranks: u32,
        timeout: Duration,
        aborted: Arc<AtomicBool>,
    ) -> Result<Self> {
        let mut channels = Vec::new();
        let joined = match rank {
            0 => join::admit_members(id, ranks, timeout, &aborted, &mut channels),
            _ => join::call_on_leader(id, rank, ranks, timeout, &aborted)
                .map(|leader| channels.push((0, leader))),
        };
        let (mailbox, membership) =
            Mailbox::open(id, rank, ranks, false).or_cannot("open a mailbox")?;
        let (hosts, link_key, membership) = (Hosts::new([0]), id.link_key(), membership.into());
        let mut peers = Self {
            rank,
            ranks,
            timeout,
            aborted,
            channels,
            failure_is_remote: false,
            hosts,
            link_key,
            mailbox,
            membership,
        };
        joined.inspect_err(|error| peers.announce(error.code(), error.to_string()))?;
        peers.hosts = Hosts::new(peers.all_gather(&HostId::own(&Settings::for_joining()?))?);
        if peers.hosts.count() > 1
            || Settings::from_env().is_ok_and(|all| all.shared_memory_disabled)
        {
            let (mailbox, membership) =
                Mailbox::open(id, rank, ranks, true).or_cannot("open a mailbox")?;
            (peers.mailbox, peers.membership) = (mailbox, membership.into());
            peers.all_gather(&())?;
        }
        Ok(peers)
    }

    pub fn hosts(&self) -> &Hosts {
        &self.hosts
    }

    /// The same on all ranks, and on no other communicator.
    pub fn link_key(&self) -> Key {
        self.link_key
    }

    pub fn mailbox(&self) -> Mailbox {
        self.mailbox.clone()
    }

    /// Keeps the mailbox working after this is dropped.
    pub fn membership(&self) -> Arc<Membership> {
        self.membership.clone()
    }

    /// Collective: gives every rank a copy of the `file` of its host's lowest rank.
    pub fn share_fd(&mut self, file: Option<BorrowedFd<'_>>) -> Result<OwnedFd> {
        let lowest = self.hosts.ranks_of(self.hosts.of(self.rank))[0];
        let mut files = self.all_gather_fds(file.filter(|_| self.rank == lowest))?;
        let missing = || Error::new(Code::Internal, format!("rank {lowest} shared no descriptor"));
        files.swap_remove(lowest as usize).ok_or_else(missing)
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    pub fn ranks(&self) -> u32 {
        self.ranks
    }

    /// Every rank's `value`, by rank. No rank returns before all have called.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        let garbled = |cause| Error::new(Code::Internal, format!("bad control message: {cause}"));
        let parcels = self.exchange((postcard::to_stdvec(value).map_err(garbled)?, None))?;
        parcels.iter().map(|(bytes, _)| postcard::from_bytes(bytes).map_err(garbled)).collect()
    }

    /// A copy of every rank's file descriptor, by rank; `None` for the ranks of other hosts.
    pub fn all_gather_fds(&mut self, file: Option<BorrowedFd<'_>>) -> Result<Vec<Option<OwnedFd>>> {
        let file = file.map(|file| file.try_clone_to_owned()).transpose();
        let parcels = self.exchange((Vec::new(), file.or_cannot("copy a file descriptor")?))?;
        let is_local = |rank| self.hosts.of(rank) == self.hosts.of(self.rank);
        Ok((0..).zip(parcels).map(|(rank, (_, file))| file.filter(|_| is_local(rank))).collect())
    }

    /// Makes the other ranks' current or next exchange fail with this rank's `error`.
    pub fn report(&mut self, error: &Error) {
        if !self.failure_is_remote {
            self.announce(Code::Remote, format!("rank {} failed: {error}", self.rank));
        }
    }

    fn announce(&mut self, code: Code, message: String) {
        self.failure_is_remote = true;
        let frame = Frame::Failed(code, message);
        for (_, channel) in &self.channels {
            // A rank that cannot be told learns of the failure when the socket closes.
            let _ = channel.send(&frame, None, self.deadline(Duration::ZERO));
        }
    }

    fn exchange(&mut self, own: Parcel) -> Result<Vec<Parcel>> {
        let parcels = match self.rank {
            0 => self.relay(own, self.deadline(self.timeout)),
            _ => self.submit(own, self.deadline(self.timeout + LEADER_GRACE)),
        };
        parcels.inspect_err(|error| self.announce(error.code(), error.to_string()))
    }

    fn deadline(&self, timeout: Duration) -> Deadline<'_> {
        Deadline::after(timeout, &self.aborted)
    }

    fn relay(&self, own: Parcel, deadline: Deadline<'_>) -> Result<Vec<Parcel>> {
        let mut parcels = vec![own];
        for member in &self.channels {
            parcels.push(self.receive(member, deadline)?);
        }
        for (bytes, file) in &parcels {
            let (frame, file) = (Frame::Data(bytes.clone()), file.as_ref().map(AsFd::as_fd));
            for (rank, channel) in &self.channels {
                channel.send(&frame, file, deadline).map_err(|cause| self.lost(*rank, cause))?;
            }
        }
        Ok(parcels)
    }

    fn submit(&self, (bytes, file): Parcel, deadline: Deadline<'_>) -> Result<Vec<Parcel>> {
        let leader = &self.channels[0];
        match leader.1.send(&Frame::Data(bytes), file.as_ref().map(AsFd::as_fd), deadline) {
            // Rank 0 may have said why it left, which is the better message.
            Err(cause) if !is_closure(&cause) => Err(self.lost(0, cause)),
            _ => (0..self.ranks).map(|_| self.receive(leader, deadline)).collect(),
        }
    }

    fn receive(&self, (rank, channel): &(u32, Channel), deadline: Deadline<'_>) -> Result<Parcel> {
        match channel.receive(deadline).map_err(|cause| self.lost(*rank, cause))? {
            (Frame::Data(bytes), file) => Ok((bytes, file)),
            (Frame::Failed(code, message), _) => Err(Error::new(code, message)),
        }
    }

    fn lost(&self, rank: u32, cause: io::Error) -> Error {
        if is_closure(&cause) {
            Error::new(Code::Remote, format!("rank {rank} has exited or left the communicator"))
        } else if cause.kind() == io::ErrorKind::TimedOut {
            let timeout = self.timeout;
            let message = format!("rank {rank} did not answer within {timeout:?} (OXCCL_TIMEOUT)");
            Error::new(Code::Timeout, message)
        } else {
            Error::new(
                Code::System,
                format!("rank {} cannot reach rank {rank}: {cause}", self.rank),
            )
        }
    }
}

fn is_closure(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(cause.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENT: Duration = Duration::from_secs(30);

    /// Runs `body` on a thread for each `(rank, ranks)`.
    fn on_ranks<T: Send>(
        id: &UniqueId,
        seats: &[(u32, u32)],
        timeout: Duration,
        body: impl Fn(&mut Peers) -> Result<T> + Sync,
    ) -> Vec<Result<T, (Code, String)>> {
        let run = |rank, ranks| body(&mut Peers::join(id, rank, ranks, timeout, Arc::default())?);
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                seats.iter().map(|&(rank, ranks)| scope.spawn(move || run(rank, ranks))).collect();
            let results = threads.into_iter().map(|thread| thread.join().unwrap());
            results
                .map(|result| result.map_err(|error| (error.code(), error.to_string())))
                .collect()
        })
    }

    fn gather_ranks(peers: &mut Peers) -> Result<Vec<u32>> {
        peers.all_gather(&peers.rank())
    }

    #[test]
    fn strangers_do_not_delay_the_ranks() {
        let id = UniqueId::generate().unwrap();
        std::thread::scope(|scope| {
            let leader = scope.spawn(|| on_ranks(&id, &[(0, 3)], PATIENT, gather_ranks));
            let connect = || std::iter::repeat_with(|| Channel::try_connect(&id.socket_name()));
            let strangers: Vec<_> = connect().filter_map(Result::unwrap).take(100).collect();
            let _ = strangers[99].send(&[7u8; 20], None, Deadline::after(PATIENT, &false.into()));
            let mut results = on_ranks(&id, &[(2, 3), (1, 3)], PATIENT, gather_ranks);
            results.extend(leader.join().unwrap());
            assert_eq!(results, vec![Ok(vec![0, 1, 2]); 3]);
        });
    }

    #[test]
    fn missing_ranks_are_listed() {
        let id = UniqueId::generate().unwrap();
        let results = on_ranks(&id, &[(0, 4), (2, 4)], Duration::from_secs(2), gather_ranks);
        let message = "ranks [1, 3] did not join within 2s (OXCCL_TIMEOUT)";
        assert_eq!(results, vec![Err((Code::Timeout, message.into())); 2]);
    }

    #[test]
    fn conflicting_ranks_all_fail() {
        for (seats, message) in [
            ([(0, 3), (1, 3), (1, 3)], "two ranks joined as rank 1 with the same unique id"),
            ([(0, 3), (1, 3), (2, 4)], "rank 2 expects 4 ranks, but rank 0 expects 3"),
        ] {
            let results = on_ranks(&UniqueId::generate().unwrap(), &seats, PATIENT, gather_ranks);
            assert_eq!(results, vec![Err((Code::InvalidUsage, message.into())); 3]);
        }
    }

    #[test]
    fn one_ranks_failure_reaches_all() {
        let id = UniqueId::generate().unwrap();
        let results = on_ranks(&id, &[(0, 3), (1, 3), (2, 3)], PATIENT, |peers| {
            if peers.rank() != 2 {
                return gather_ranks(peers);
            }
            peers.report(&Error::new(Code::System, "out of memory"));
            Ok(Vec::new())
        });
        assert_eq!(
            results[..2],
            vec![Err((Code::Remote, "rank 2 failed: out of memory".into())); 2]
        );
    }
}
