//! What ends a wait for other ranks: the time, or an abort.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, Timespec, poll};
use rustix::io::Errno;

/// Bounds how long an abort goes unnoticed.
const LONGEST_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub struct Deadline<'a> {
    at: Instant,
    aborted: &'a AtomicBool,
}

impl<'a> Deadline<'a> {
    pub fn after(timeout: Duration, aborted: &'a AtomicBool) -> Self {
        Self { at: Instant::now() + timeout, aborted }
    }

    pub fn shorten_to(&mut self, timeout: Duration) {
        self.at = self.at.min(Instant::now() + timeout);
    }

    /// Blocks for a while, or until one of `sockets` is ready. Fails with `TimedOut` once it is time.
    pub fn wait_for(self, sockets: &mut [PollFd<'_>]) -> io::Result<()> {
        self.wait_at_most(sockets, LONGEST_POLL)
    }

    pub fn sleep(self, pause: Duration) -> io::Result<()> {
        self.wait_at_most(&mut [], pause.min(LONGEST_POLL))
    }

    fn wait_at_most(self, sockets: &mut [PollFd<'_>], limit: Duration) -> io::Result<()> {
        // Relaxed: the flag is the whole message.
        if self.aborted.load(Ordering::Relaxed) {
            return Err(io::Error::other("the communicator was aborted"));
        }
        let left = self.at.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let timeout = Timespec::try_from(left.min(limit)).map_err(io::Error::other)?;
        match poll(sockets, Some(&timeout)) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(cause) => Err(cause.into()),
        }
    }
}
