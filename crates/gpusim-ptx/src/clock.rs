//! The time that kernels read. It is the host's until its rate is set.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

/// It showed `shown` at the host's time `since`, both in nanoseconds.
struct Clock {
    since: u64,
    shown: u64,
    rate: f64,
}

impl Clock {
    fn lock() -> MutexGuard<'static, Option<Self>> {
        static SET: Mutex<Option<Clock>> = Mutex::new(None);
        SET.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn at(&self, time: u64) -> u64 {
        self.shown.wrapping_add((time.saturating_sub(self.since) as f64 * self.rate) as u64)
    }
}

fn host_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

pub(crate) fn nanoseconds() -> u64 {
    Clock::lock().as_ref().map_or_else(host_time, |clock| clock.at(host_time()))
}

/// From now on, the kernels of this process see `rate` seconds pass in each of the host's.
pub fn set_clock_rate(rate: f64) {
    let (mut clock, since) = (Clock::lock(), host_time());
    let shown = clock.as_ref().map_or(since, |clock| clock.at(since));
    *clock = Some(Clock { since, shown, rate });
}
