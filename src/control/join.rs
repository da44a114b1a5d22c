//! Connects every rank to rank 0.

use std::io;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::UniqueId;
use super::channel::{Channel, Listener};
use super::deadline::Deadline;
use crate::error::{Code, Error, OrSystem, Result, fail};

/// How long a failed init still admits ranks, only to tell them why it failed.
const STRAGGLER_GRACE: Duration = Duration::from_secs(3);
/// Connections that may be open without a hello, beyond one for each rank.
const MAX_STRANGERS: usize = 64;
const MAX_RETRY_PAUSE: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: u32,
    ranks: u32,
    ticket: [u8; 32],
}

/// The connection of a rank other than 0.
pub fn call_on_leader(
    id: &UniqueId,
    rank: u32,
    ranks: u32,
    timeout: Duration,
    aborted: &AtomicBool,
) -> Result<Channel> {
    let (name, deadline) = (id.socket_name(), Deadline::after(timeout, aborted));
    let mut pause = Duration::from_micros(100);
    loop {
        if let Some(channel) = Channel::try_connect(&name).or_cannot("connect to rank 0")? {
            let hello = Hello { rank, ranks, ticket: id.ticket(rank) };
            channel.send(&hello, None, deadline).or_cannot("greet rank 0")?;
            return Ok(channel);
        }
        match deadline.sleep(pause) {
            Err(cause) if cause.kind() == io::ErrorKind::TimedOut => {
                fail!(Timeout, "rank 0 did not join within {timeout:?} (OXCCL_TIMEOUT)")
            }
            slept => slept.or_cannot("wait for rank 0")?,
        }
        pause = MAX_RETRY_PAUSE.min(pause * 2);
    }
}

/// Rank 0's side. Leaves ranks 1 and up in `members`, in order; on failure, whoever came.
pub fn admit_members(
    id: &UniqueId,
    ranks: u32,
    timeout: Duration,
    aborted: &AtomicBool,
    members: &mut Vec<(u32, Channel)>,
) -> Result<()> {
    let listener = match Listener::bind(&id.socket_name()) {
        Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
            fail!(InvalidUsage, "two ranks joined as rank 0 with the same unique id")
        }
        bound => bound.or_cannot("listen for the other ranks")?,
    };
    let mut deadline = Deadline::after(timeout, aborted);
    let mut joined = vec![false; ranks as usize];
    joined[0] = true;
    let mut conflict = None;
    let mut silent = Vec::new();
    loop {
        while silent.len() < ranks as usize + MAX_STRANGERS
            && let Some(channel) = listener.try_accept().or_cannot("accept a rank")?
        {
            silent.push(channel);
        }
        for channel in std::mem::take(&mut silent) {
            match channel.try_receive::<Hello>() {
                Ok(None) => silent.push(channel),
                Ok(Some((hello, _))) if hello.ticket == id.ticket(hello.rank) => {
                    if let Err(error) = register(&hello, &mut joined) {
                        deadline.shorten_to(STRAGGLER_GRACE);
                        conflict.get_or_insert(error);
                    }
                    members.push((hello.rank, channel));
                }
                _ => {}
            }
        }
        if members.len() + 1 >= ranks as usize {
            members.sort_by_key(|(rank, _)| *rank);
            return conflict.map_or(Ok(()), Err);
        }
        if silent.len() >= ranks as usize + MAX_STRANGERS {
            silent.remove(0);
        }
        let mut sockets: Vec<_> =
            silent.iter().map(Channel::readable).chain([listener.readable()]).collect();
        match deadline.wait_for(&mut sockets) {
            Err(cause) if cause.kind() == io::ErrorKind::TimedOut => {
                return Err(conflict.unwrap_or_else(|| absence(&joined, timeout)));
            }
            waited => waited.or_cannot("wait for the other ranks")?,
        }
    }
}

fn register(&Hello { rank, ranks, .. }: &Hello, joined: &mut [bool]) -> Result<()> {
    let expected = joined.len();
    if ranks as usize != expected {
        fail!(InvalidUsage, "rank {rank} expects {ranks} ranks, but rank 0 expects {expected}");
    }
    match joined.get_mut(rank as usize) {
        Some(seat) if !*seat => *seat = true,
        _ => fail!(InvalidUsage, "two ranks joined as rank {rank} with the same unique id"),
    }
    Ok(())
}

fn absence(joined: &[bool], timeout: Duration) -> Error {
    let missing: Vec<_> = (0..joined.len()).filter(|&rank| !joined[rank]).collect();
    let message = format!("ranks {missing:?} did not join within {timeout:?} (OXCCL_TIMEOUT)");
    Error::new(Code::Timeout, message)
}
