//! Reads the history that a rank's kernels keep in host memory. `kernels/history.cuh` writes it.
//!
//! Every load is relaxed: a count is a whole message, and an entry has a checksum.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::abi::{self, HASH_FACTOR, HISTORY_CALLS, TrackKind, WORD_BYTES};
use super::driver::host_memory::Pages;
use super::signals::Signals;
use crate::control::history::{Entry, Journal, Progress, WINDOW, unpack};

const _: () = assert!(HISTORY_CALLS as u64 == WINDOW);

/// It outlasts the executor, since the rank's last words say what it had finished.
pub struct KernelHistory {
    pages: Arc<Pages>,
    signals: Weak<Signals>,
}

impl KernelHistory {
    pub(super) fn new(signals: &Arc<Signals>) -> Self {
        Self { pages: signals.pages.clone(), signals: Arc::downgrade(signals) }
    }

    fn read<const WORDS: usize>(&self, offset: usize) -> [u64; WORDS] {
        std::array::from_fn(|index| self.pages.word(offset + index * WORD_BYTES).load(Relaxed))
    }

    fn progress_at(&self, array: usize, index: usize) -> Progress {
        let [started, finished] = self.read(array + index * size_of::<abi::Progress>());
        // The later store may arrive first.
        Progress { started: started.max(finished), finished }
    }

    /// Also gives how far the tracks of this kind have come to any end, failure included.
    fn track(&self, kind: TrackKind) -> (Progress, u64) {
        let mut progress = self.progress_at(offset_of!(abi::Signals, progress), kind as usize);
        let [failed] = self.read(offset_of!(abi::Signals, failed) + kind as usize * WORD_BYTES);
        progress.started = progress.started.max(failed);
        // A lone call stores only its entry as it starts.
        while kind == TrackKind::Jobs && self.entry(progress.started + 1).is_some() {
            progress.started += 1;
        }
        (progress, progress.finished.max(failed))
    }

    /// The progress of each kind of track, where one that has failed counts as finished.
    pub(super) fn tracks(&self) -> [Progress; 3] {
        [TrackKind::Jobs, TrackKind::Queues, TrackKind::Local].map(|kind| {
            let (progress, ended) = self.track(kind);
            Progress { finished: ended, ..progress }
        })
    }
}

impl Journal for KernelHistory {
    fn progress(&self) -> [Progress; 2] {
        // The program may never ask why a kernel has given up, and the other ranks must hear of it.
        self.signals.upgrade().inspect(|signals| signals.spread_fault());
        [TrackKind::Jobs, TrackKind::Queues].map(|kind| self.track(kind).0)
    }

    fn progress_with(&self, peer: u32) -> [Progress; 2] {
        [0, 1].map(|side| self.progress_at(size_of::<abi::Signals>(), 2 * peer as usize + side))
    }

    fn entry(&self, number: u64) -> Option<Entry> {
        let slot = (number % WINDOW) as usize * size_of::<abi::Entry>();
        let [count, packed, digest, checksum] = self.read(offset_of!(abi::Signals, entries) + slot);
        let mixed = |hash: u64, word: u64| (hash.rotate_left(23) ^ word).wrapping_mul(HASH_FACTOR);
        let is_whole =
            number > 0 && [count, packed, digest].into_iter().fold(number, mixed) == checksum;
        is_whole.then(|| Entry { number, signature: unpack([count, packed]), digest })
    }
}
