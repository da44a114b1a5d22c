//! What ends a rank's wait, other than the news that it waits for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::links::Links;
use super::wait::Backoff;
use crate::base::error::{Result, fail};
use crate::control::History;

#[derive(Clone)]
pub struct Watch {
    /// Whether there are more ranks than cores for them.
    pub crowded: bool,
    pub uses_network: bool,
    pub aborted: Arc<AtomicBool>,
    pub timeout: Option<Duration>,
    pub history: Arc<History>,
}

impl Watch {
    #[inline]
    pub fn backoff(&self) -> Backoff {
        Backoff::new(self.crowded, self.uses_network)
    }

    #[inline(always)]
    pub fn until(
        &self,
        links: &mut Links,
        is_ready: impl Fn(&mut Links) -> Result<bool>,
    ) -> Result<()> {
        let mut backoff = self.backoff();
        while !is_ready(links)? {
            self.pause(&mut backoff, links)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn pause(&self, backoff: &mut Backoff, links: &Links) -> Result<()> {
        backoff.pause(|| links.region().doorbell()).map_or(Ok(()), |stalled| self.check(stalled))
    }

    pub fn check_abort(&self) -> Result<()> {
        // Relaxed: the flag is the whole message.
        if self.aborted.load(Ordering::Relaxed) {
            fail!(InvalidUsage, "the communicator was aborted during the call");
        }
        Ok(())
    }

    #[cold]
    pub fn check(&self, stalled: Duration) -> Result<()> {
        self.check_abort()?;
        self.history.note_sleep();
        crate::base::interrupt::poll(stalled)?;
        self.check_timeout(stalled)
    }

    pub fn check_timeout(&self, stalled: Duration) -> Result<()> {
        if let Some(timeout) = self.timeout.filter(|&timeout| stalled >= timeout) {
            fail!(Timeout, "the call made no progress for {timeout:?} (OXCCL_TIMEOUT)");
        }
        Ok(())
    }
}
