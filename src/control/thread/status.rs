//! Asks this user's processes on this host where their communicators stand.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use super::connection::Connection;
use super::socket::{NAME_PREFIX, Stream, process_id};
use crate::control::logic::Message;
use crate::control::{Diagnosis, Key, Status};

/// Only the Unix socket takes this tag, and there the kernel checks the user. So its key is no secret.
pub const TAG: u64 = u64::from_le_bytes(*b"oxccl:st");
/// How long a process has to answer the challenge. Its polls get longer.
const CHALLENGE_TIMEOUT: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(6);

pub fn key() -> Key {
    Key::from_phrase("status")
}

/// Gives the status of each communicator that has a rank in one of `processes`, or in any process if that is
/// empty, and of those that they wait for. Also gives the processes that did not answer. A process goes
/// by its id in this PID namespace, or by its own if it has none here.
pub fn statuses(processes: &[u32]) -> io::Result<(Diagnosis, Vec<u32>)> {
    let sockets = std::fs::read("/proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets.split('\n').filter_map(|row| row.split_once(&format!(" @{NAME_PREFIX}")));
    let names: BTreeSet<_> =
        names.filter_map(|(_, name)| u64::from_str_radix(name, 16).ok()).collect();
    let (mut all, mut silent) = (Vec::<Status>::new(), Vec::new());
    for name in names {
        // It may be another user's, or end at any moment.
        let Ok(stream) = Stream::to_process(name).and_then(Stream::of_own_user) else { continue };
        let process = stream.credentials.process.unwrap_or(process_id(name));
        if processes.is_empty() || processes.contains(&process) {
            match ask(stream, all.iter().map(|status| status.identity.id).collect()) {
                Ok(statuses) => all.extend(statuses),
                Err(cause) if cause.kind() == ErrorKind::TimedOut => silent.push(process),
                Err(_) => {}
            }
        }
    }
    Ok((Diagnosis::new(all), silent))
}

fn ask(stream: Stream, known: Vec<u64>) -> io::Result<Vec<Status>> {
    let mut connection = Connection::calling(stream, TAG, key());
    connection.send_queue.push(Message::StatusRequest { known });
    let (started, mut messages) = (Instant::now(), Vec::new());
    loop {
        let outcome = connection.advance(|_| None, &mut messages);
        if let Some(Message::Statuses(statuses)) = messages.pop() {
            return Ok(statuses);
        }
        outcome?;
        let timeout = if connection.is_proved() { TIMEOUT } else { CHALLENGE_TIMEOUT };
        let left = timeout.checked_sub(started.elapsed()).ok_or(ErrorKind::TimedOut)?;
        let left = Timespec::try_from(left).map_err(io::Error::other)?;
        retry_on_intr(|| poll(&mut [PollFd::new(&connection.stream, PollFlags::IN)], Some(&left)))?;
    }
}
