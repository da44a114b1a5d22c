//! What stands between the threads of one scope and the rest of the machine.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::line::{Bytes, Line, Store};

/// Forgetting copies is always allowed, and bounds their memory.
const MOST_COPIES: usize = 8192;

/// A line as it was when the scope first read it, with the scope's own stores since.
pub(super) struct Copy {
    pub bytes: Bytes,
    pub hits: u32,
    pub was_stale: bool,
}

#[derive(Default)]
pub(super) struct Level {
    /// The stores that only this scope sees yet, by line, with the tick at which they go on.
    stores: FxHashMap<usize, (u64, Store)>,
    /// The same ticks and lines, in order.
    timetable: BTreeSet<(u64, usize)>,
    strong_stores: usize,
    pub copies: FxHashMap<usize, Copy>,
}

impl Level {
    pub fn is_empty(&self) -> bool {
        self.stores.is_empty() && self.copies.is_empty()
    }

    pub fn holds_strong_store(&self) -> bool {
        self.strong_stores != 0
    }

    /// Stores to one line are merged, so they never overtake each other.
    pub fn hold(&mut self, mut store: Store, mut due: u64) {
        if let Some(copy) = self.copies.get_mut(&store.line.key()) {
            store.apply(&mut copy.bytes);
        }
        if let Some((earlier_due, mut earlier)) = self.remove(store.line.key()) {
            store.apply(&mut earlier.bytes);
            store.bytes = earlier.bytes;
            store.mask |= earlier.mask;
            store.is_strong |= earlier.is_strong;
            due = due.min(earlier_due);
        }
        self.strong_stores += usize::from(store.is_strong);
        self.timetable.insert((due, store.line.key()));
        self.stores.insert(store.line.key(), (due, store));
    }

    fn remove(&mut self, key: usize) -> Option<(u64, Store)> {
        let (due, store) = self.stores.remove(&key)?;
        self.timetable.remove(&(due, key));
        self.strong_stores -= usize::from(store.is_strong);
        Some((due, store))
    }

    pub fn take(&mut self, line: &Line) -> Option<Store> {
        Some(self.remove(line.key())?.1)
    }

    /// The next store that is due by `tick`.
    pub fn take_due(&mut self, tick: u64) -> Option<Store> {
        let &(_, key) = self.timetable.first().filter(|(due, _)| *due <= tick)?;
        Some(self.remove(key)?.1)
    }

    /// The line as this scope sees it, if the next one sees `bytes`.
    pub fn overlay(&self, line: &Line, mut bytes: Bytes) -> Bytes {
        if let Some((_, store)) = self.stores.get(&line.key()) {
            store.apply(&mut bytes);
        }
        bytes
    }

    pub fn keep_copy(&mut self, line: &Line, bytes: Bytes) {
        if self.copies.len() == MOST_COPIES {
            self.copies.clear();
        }
        self.copies.insert(line.key(), Copy { bytes, hits: 0, was_stale: false });
    }
}
