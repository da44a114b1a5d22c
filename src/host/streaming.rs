//! Chooses between ordinary and streaming stores for results that may not fit the caches.
//!
//! Streaming wins if the result's lines are in no cache, and can take three times as long if they are.
//! That depends on the program and on which cores share a cache, so now and then two calls in a row
//! are timed, one with each kind. Ranks count their calls alike, and so try the same kind together.

use std::collections::HashMap;
use std::time::Instant;

/// Pairs of timed calls come ever further apart, up to this many calls.
const LONGEST_PERIOD: u64 = 128;
/// One timing may have met an interrupt, so it raises an estimate by this factor at most.
const LARGEST_RISE: f64 = 1.25;

/// What writes a result.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Writer {
    /// This is the number of a schedule's code.
    Code(usize),
    /// This is the number of the link end that receives a send.
    Receiver(u32),
}

/// The choice for one call.
#[derive(Clone, Copy)]
pub struct Choice {
    pub streams: bool,
    writer: Writer,
    bytes: usize,
    /// It is there if the call is timed.
    since: Option<Instant>,
}

impl Choice {
    /// Leaves the time so far out, which may have been a wait for peers to begin.
    pub fn restart(&mut self) {
        self.since = self.since.map(|_| Instant::now());
    }
}

/// What has been learnt of each writer, for each power of two of bytes.
#[derive(Default)]
pub struct Streaming(HashMap<(Writer, u32), Record>);

impl Streaming {
    #[inline(never)]
    pub fn choose(&mut self, writer: Writer, bytes: usize) -> Choice {
        let record = self.record(writer, bytes);
        let trial = record.next_trial();
        let streams = trial.unwrap_or(record.prefers_streaming());
        Choice { streams, writer, bytes, since: trial.map(|_| Instant::now()) }
    }

    /// Comes when the call's result is whole.
    #[inline(never)]
    pub fn learn(&mut self, Choice { streams, writer, bytes, since }: Choice) {
        if let Some(since) = since {
            self.record(writer, bytes).note(streams, since.elapsed().as_secs_f64() / bytes as f64);
        }
    }

    fn record(&mut self, writer: Writer, bytes: usize) -> &mut Record {
        self.0.entry((writer, bytes.next_power_of_two().ilog2())).or_default()
    }
}

struct Record {
    calls: u64,
    /// The number of the first call of the next timed pair.
    next_pair: u64,
    /// Seconds for a byte with ordinary stores, and with streaming ones.
    estimates: [f64; 2],
}

impl Default for Record {
    /// The first call is not timed, since it meets page faults.
    fn default() -> Self {
        Self { calls: 0, next_pair: 1, estimates: [f64::INFINITY; 2] }
    }
}

impl Record {
    /// Counts a call. If it is to be timed, says whether with streaming.
    fn next_trial(&mut self) -> Option<bool> {
        let streams = self.calls.checked_sub(self.next_pair).map(|within| within == 0);
        self.calls += 1;
        if streams == Some(false) {
            self.next_pair += LONGEST_PERIOD.min(3 * self.calls);
        }
        streams
    }

    fn note(&mut self, streams: bool, seconds_per_byte: f64) {
        let estimate = &mut self.estimates[usize::from(streams)];
        *estimate = seconds_per_byte.min(*estimate * LARGEST_RISE);
    }

    fn prefers_streaming(&self) -> bool {
        let [ordinary, streamed] = self.estimates;
        streamed <= ordinary
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes calls that take what `time` says, and counts those that streamed.
    fn streamed_of(calls: u64, record: &mut Record, time: impl Fn(bool) -> f64) -> usize {
        let call = |_: &u64| match record.next_trial() {
            Some(streams) => {
                record.note(streams, time(streams));
                streams
            }
            None => record.prefers_streaming(),
        };
        (0..calls).filter(call).count()
    }

    #[test]
    fn the_faster_stores_serve_most_calls_through_an_interrupt_and_a_change() {
        let record = &mut Record::default();
        let times = |ordinary, streamed| move |streams| if streams { streamed } else { ordinary };
        assert_eq!(streamed_of(8, record, times(1.0, 2.0)), 2);
        assert!(streamed_of(1000, record, times(1.0, 2.0)) < 15);
        assert_eq!(streamed_of(LONGEST_PERIOD, record, times(50.0, 2.0)), 1);
        assert_eq!(streamed_of(LONGEST_PERIOD, record, times(1.0, 2.0)), 1);
        streamed_of(2 * LONGEST_PERIOD, record, times(1.0, 0.5));
        assert_eq!(streamed_of(LONGEST_PERIOD, record, times(1.0, 0.5)), 127);
    }
}
