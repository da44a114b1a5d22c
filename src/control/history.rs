//! What a rank has started and finished. Host calls write here, kernels keep a [`Journal`] of their
//! own, and the control thread reads either.
//!
//! Writers hold the communicator's lock, so plain stores do. Unless a comment says otherwise, each
//! word is a whole message and is accessed relaxed.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use oxccl_plan::{Collective, DataType, PlanChoice, ReduceOp, Signature};
use serde::{Deserialize, Serialize};

use super::callers::{Callers, thread_name};
use crate::base::transfer::Direction;

/// How many of the latest collectives can be compared and named.
pub const WINDOW: u64 = 1024;

/// Packs a signature into two words: its count, and from the lowest a byte each for collective, type,
/// operator and whether it is a barrier, and then the root.
#[inline]
pub fn pack(call: &Signature) -> [u64; 2] {
    let is_barrier = call.plan == PlanChoice::Barrier;
    let bytes = [call.collective as u8, call.data_type as u8, call.op as u8, is_barrier.into()];
    [call.count as u64, u64::from(u32::from_le_bytes(bytes)) | u64::from(call.root) << 32]
}

pub fn unpack([count, packed]: [u64; 2]) -> Signature {
    let [collective, data_type, op, is_barrier, ..] = packed.to_le_bytes().map(usize::from);
    Signature {
        op: ReduceOp::ALL[op],
        root: (packed >> 32) as u32,
        plan: if is_barrier == 0 { PlanChoice::Automatic } else { PlanChoice::Barrier },
        ..Signature::new(Collective::ALL[collective], count as usize, DataType::ALL[data_type])
    }
}

/// A recorded collective.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Calls are numbered from 1.
    pub number: u64,
    pub signature: Signature,
    /// It covers this call and all before it.
    pub digest: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub started: u64,
    pub finished: u64,
}

impl Progress {
    pub fn is_busy(self) -> bool {
        self.started > self.finished
    }
}

#[derive(Default)]
struct Counter {
    started: AtomicU64,
    finished: AtomicU64,
}

impl Counter {
    fn read(&self) -> Progress {
        // Acquire: a call that counts as finished also counts as started.
        let finished = self.finished.load(Acquire);
        // Acquire: pairs with the store that counts a call, for what was recorded of it.
        Progress { started: self.started.load(Acquire), finished }
    }
}

/// The sends to one rank, or the receives from it.
#[derive(Default)]
struct Traffic {
    count: AtomicU64,
    /// The number of the last among the transfers with all ranks.
    last: AtomicU64,
    /// The count when all were last known to have finished.
    settled: AtomicU64,
}

/// A history that is written in the background. Its methods are those of [`History`], and never block.
pub trait Journal: Send + Sync {
    fn progress(&self) -> [Progress; 2];
    fn progress_with(&self, peer: u32) -> [Progress; 2];
    fn entry(&self, number: u64) -> Option<Entry>;
}

/// Where a rank's signals are counted. Its method is that of [`History`], and never blocks.
pub trait SignalJournal: Send + Sync {
    fn signals_with(&self, peer: u32) -> [Progress; 2];
}

#[derive(Default)]
pub struct History {
    ranks: u32,
    calls: Counter,
    transfers: Counter,
    /// Each has a packed signature and a digest.
    slots: OnceLock<Box<[[AtomicU64; 3]; WINDOW as usize]>>,
    /// It is indexed by rank and direction.
    traffic: OnceLock<Box<[[Traffic; 2]]>>,
    is_interrupted: AtomicBool,
    /// If there is one, it replaces the counts and slots.
    journal: OnceLock<Box<dyn Journal>>,
    signals: OnceLock<Arc<dyn SignalJournal>>,
    pub callers: Callers,
}

impl History {
    pub fn new(ranks: u32) -> Self {
        Self { ranks, ..Self::default() }
    }

    /// Records a collective. Calls match exactly if their fingerprints do.
    #[inline]
    pub fn start(&self, signature: &Signature, fingerprint: u32) {
        let [count, packed] = pack(signature);
        let slots =
            self.slots.get_or_init(|| Box::new([const { [const { AtomicU64::new(0) }; 3] }; _]));
        let earlier = self.calls.started.load(Relaxed);
        let before = slots[(earlier % WINDOW) as usize][2].load(Relaxed);
        let digest =
            (before.rotate_left(23) ^ u64::from(fingerprint)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let slot = &slots[((earlier + 1) % WINDOW) as usize];
        // Release: a reader that meets this call in an old one's slot also sees that count.
        for (word, value) in slot.iter().zip([count, packed, digest]) {
            word.store(value, Release);
        }
        // Release: the slot precedes its count.
        self.calls.started.store(earlier + 1, Release);
    }

    pub fn start_transfer(&self, direction: Direction, peer: u32) {
        let all =
            self.traffic.get_or_init(|| (0..self.ranks).map(|_| Default::default()).collect());
        let traffic = &all[peer as usize][direction as usize];
        let (count, number) =
            (traffic.count.load(Relaxed), self.transfers.started.load(Relaxed) + 1);
        if !self.is_busy_with(traffic) {
            traffic.settled.store(count, Relaxed);
        }
        // Release: a reader that finds the transfer outstanding also finds what was settled before it.
        traffic.last.store(number, Release);
        // Release: a reader never counts this transfer as finished by the number of the one before.
        traffic.count.store(count + 1, Release);
        self.transfers.started.store(number, Release);
    }

    /// One-sided calls count among the transfers with all ranks, but not among those with any one.
    pub fn start_one_sided(&self, calls: usize) {
        self.transfers.started.store(self.transfers.started.load(Relaxed) + calls as u64, Relaxed);
    }

    /// All that was started has finished.
    #[inline]
    pub fn finish(&self) {
        for counter in [&self.calls, &self.transfers] {
            // Release: see `Counter::read`.
            counter.finished.store(counter.started.load(Relaxed), Release);
        }
    }

    /// The calling thread is blocked in the rank's host call.
    pub fn note_sleep(&self) {
        self.callers.note_sleep(thread_name(), self.progress());
    }

    /// Has the rank's calls read from `journal`. None has been made yet.
    pub fn follow(&self, journal: impl Journal + 'static) {
        self.journal.get_or_init(|| Box::new(journal));
    }

    pub fn follow_signals(&self, journal: Arc<dyn SignalJournal>) {
        self.signals.get_or_init(|| journal);
    }

    /// Outstanding work is about to be cut short.
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, Relaxed);
    }

    /// If so, what is unfinished is no longer waited for.
    pub(super) fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Relaxed)
    }

    /// Gives the progress of collectives, and that of sends and receives.
    pub(super) fn progress(&self) -> [Progress; 2] {
        match self.journal.get() {
            Some(journal) => journal.progress(),
            None => [self.calls.read(), self.transfers.read()],
        }
    }

    /// Gives the progress of the sends to `peer`, and of the receives from it. Those that were outstanding together
    /// count as finished only with the last of them.
    pub(super) fn progress_with(&self, peer: u32) -> [Progress; 2] {
        if let Some(journal) = self.journal.get().filter(|_| peer < self.ranks) {
            return journal.progress_with(peer);
        }
        let Some(both) = self.traffic.get().and_then(|all| all.get(peer as usize)) else {
            return Default::default();
        };
        both.each_ref().map(|traffic| {
            // Acquire: see `start_transfer`.
            let started = traffic.count.load(Acquire);
            let is_busy = self.is_busy_with(traffic);
            Progress {
                started,
                finished: if is_busy { traffic.settled.load(Relaxed) } else { started },
            }
        })
    }

    /// Gives the progress of the signals to `peer`, and of those from it. While the rank waits, one more of
    /// the latter has started than has come.
    pub(super) fn signals_with(&self, peer: u32) -> [Progress; 2] {
        self.signals.get().map(|journal| journal.signals_with(peer)).unwrap_or_default()
    }

    /// Whether a transfer or a one-sided call with `peer` is under way.
    pub(super) fn has_partner(&self, peer: u32) -> bool {
        [self.progress_with(peer), self.signals_with(peer)]
            .as_flattened()
            .iter()
            .any(|it| it.is_busy())
    }

    fn is_busy_with(&self, traffic: &Traffic) -> bool {
        // Acquire: see `start_transfer`.
        traffic.last.load(Acquire) > self.transfers.finished.load(Relaxed)
    }

    /// `None` before that call has started, and once it has left the window.
    pub(super) fn entry(&self, number: u64) -> Option<Entry> {
        if let Some(journal) = self.journal.get() {
            return journal.entry(number);
        }
        if !(1..=self.calls.read().started).contains(&number) {
            return None;
        }
        let slot = &self.slots.get()?[(number % WINDOW) as usize];
        // Acquire: the count below is read afterwards, and shows whether the slot was reused.
        let [count, packed, digest] = slot.each_ref().map(|word| word.load(Acquire));
        let is_intact = self.calls.read().started + 1 < number + WINDOW;
        is_intact.then_some(Entry { number, signature: unpack([count, packed]), digest })
    }

    pub(super) fn last(&self) -> Option<Entry> {
        self.entry(self.progress()[0].started)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(history: &History, count: usize) {
        history.start(&Signature::new(Collective::AllReduce, count, DataType::F32), count as u32);
    }

    #[test]
    fn a_signature_is_read_back_as_it_was_recorded() {
        let history = History::new(2);
        let kinds = Collective::ALL.into_iter().cycle().zip(ReduceOp::ALL.into_iter().cycle());
        for (data_type, (collective, op)) in DataType::ALL.into_iter().zip(kinds) {
            for plan in [PlanChoice::Automatic, PlanChoice::Barrier] {
                let call =
                    Signature { collective, count: 1 << 40, data_type, op, root: 70_000, plan };
                history.start(&call, 1);
                assert_eq!(history.last().unwrap().signature, call);
            }
        }
    }

    #[test]
    fn a_difference_outlasts_the_window() {
        let [a, b] = [1, 2].map(|first| {
            let history = History::new(2);
            for count in [first].into_iter().chain([5; 2 * WINDOW as usize]) {
                start(&history, count);
            }
            history
        });
        assert_ne!(a.last().unwrap().digest, b.last().unwrap().digest);
        assert!(a.entry(1).is_none() && a.entry(2 * WINDOW + 2).is_none());
    }
}
