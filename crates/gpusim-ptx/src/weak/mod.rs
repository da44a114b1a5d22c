//! A GPU whose memory is about as weak as PTX allows.
//!
//! Each block has a [`Level`], and behind those the GPU has one. A level holds stores back, and passes
//! them on at random ticks; it also keeps the lines that were read, for as long as it may. A release
//! empties the levels inside its scope of their stores, and an acquire of their copies. As a level
//! serves all the threads of its scope, whatever one of them has seen is released with its own stores:
//! that is the cumulativity which PTX promises.

mod level;
mod line;

use std::collections::BTreeMap;
use std::sync::atomic::{Ordering, fence};

use fastrand::Rng;
use level::Level;
pub(crate) use line::{ByteMask, Bytes, LINE, Line, Store};

use crate::code::Scope;

/// The most ticks for which one level holds a strong store, and a plain one.
const STRONG_DELAY: u64 = 3;
const PLAIN_DELAY: u64 = 64;
/// How often a copy is compared with its line. One that is out of date twice running is being polled.
const HITS_PER_CHECK: u32 = 256;

/// A block among all that a GPU runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockId {
    pub grid: usize,
    pub number: u64,
}

/// A load is being repeated although it need never see the store that it waits for.
pub(crate) struct EndlessPoll;

pub struct WeakMemory {
    blocks: BTreeMap<BlockId, Level>,
    gpu: Gpu,
}

// SAFETY: its pointers lead to global memory and its locks, which are not tied to a thread.
unsafe impl Send for WeakMemory {}

struct Gpu {
    level: Level,
    tick: u64,
    rng: Rng,
    /// The [`crate::Home`] bits of the stores that have landed.
    written: u32,
}

/// Memory as one block sees it.
pub(crate) struct Outlook<'w> {
    block: &'w mut Level,
    gpu: &'w mut Gpu,
}

impl WeakMemory {
    /// After this many ticks, most strong stores have landed and most plain ones have not.
    pub const SETTLING_TICKS: u32 = 16;

    pub fn new(seed: u64) -> Self {
        let gpu = Gpu { level: Level::default(), tick: 0, rng: Rng::with_seed(seed), written: 0 };
        Self { blocks: BTreeMap::new(), gpu }
    }

    pub(crate) fn outlook(&mut self, block: BlockId) -> Outlook<'_> {
        Outlook { block: self.blocks.entry(block).or_default(), gpu: &mut self.gpu }
    }

    /// A kernel sees all that was done before it.
    pub fn begin_grid(&mut self) {
        self.gpu.level.copies.clear();
    }

    pub fn end_block(&mut self, block: BlockId) {
        self.outlook(block).block.copies = Default::default();
    }

    /// Whatever follows a kernel sees all that it did.
    pub fn end_grid(&mut self, grid: usize) {
        self.settle(|block| block.grid == grid);
    }

    /// Lands every store and drops every copy, so that no pointer is left.
    pub fn flush(&mut self) {
        self.settle(|_| true);
        self.gpu.level.copies.clear();
    }

    fn settle(&mut self, is_chosen: impl Fn(&BlockId) -> bool) {
        self.blocks.retain(|id, block| {
            if is_chosen(id) {
                self.gpu.receive(block, u64::MAX);
            }
            !is_chosen(id)
        });
        self.gpu.land_all();
    }

    /// Moves on the stores that are due, and returns whether a strong one is still on its way.
    pub fn tick(&mut self) -> bool {
        let gpu = &mut self.gpu;
        gpu.tick += 1;
        self.blocks.retain(|_, block| {
            gpu.receive(block, gpu.tick);
            !block.is_empty()
        });
        while let Some(store) = gpu.level.take_due(gpu.tick) {
            gpu.send(store);
        }
        self.blocks.values().chain([&gpu.level]).any(Level::holds_strong_store)
    }

    /// As [`crate::Port::written`], since the last call.
    pub fn take_written(&mut self) -> u32 {
        std::mem::take(&mut self.gpu.written)
    }
}

impl Gpu {
    fn due(&mut self, store: &Store) -> u64 {
        self.tick + self.rng.u64(1..=if store.is_strong { STRONG_DELAY } else { PLAIN_DELAY })
    }

    fn hold(&mut self, store: Store) {
        let due = self.due(&store);
        self.level.hold(store, due);
    }

    fn receive(&mut self, block: &mut Level, due_by: u64) {
        while let Some(store) = block.take_due(due_by) {
            self.hold(store);
        }
    }

    /// Lands a store or, if it may be torn, some of its 8-byte words.
    fn send(&mut self, store: Store) {
        let mut late = 0;
        if !(store.is_strong && store.line.arrives_whole) {
            let word_starts = ByteMask::from_le_bytes([1; 16]);
            late = store.mask & ((self.rng.u128(..) & word_starts) * 0xff);
        }
        self.land(Store { mask: store.mask & !late, ..store });
        if late != 0 {
            self.hold(Store { mask: late, ..store });
        }
    }

    fn land(&mut self, store: Store) {
        store.land();
        self.written |= store.line.home;
    }

    fn land_all(&mut self) {
        while let Some(store) = self.level.take_due(u64::MAX) {
            self.land(store);
        }
    }
}

impl Outlook<'_> {
    /// Reads a line, of which the instruction uses the bytes in `mask`.
    pub fn load(
        &mut self,
        line: &Line,
        mask: ByteMask,
        scope: Scope,
    ) -> Result<Bytes, EndlessPoll> {
        // What a thread has seen with a wide scope, it must not unsee with a narrow one.
        self.forget(line, scope);
        let (block, gpu) = (&mut *self.block, &mut self.gpu.level);
        let latest =
            |block: &Level, gpu: &Level| block.overlay(line, gpu.overlay(line, line.read()));
        let (bytes, hits) = match block.copies.get(&line.key()) {
            Some(copy) => (copy.bytes, copy.hits),
            None if scope == Scope::System => return Ok(latest(block, gpu)),
            None => {
                if !gpu.copies.contains_key(&line.key()) {
                    gpu.keep_copy(line, gpu.overlay(line, line.read()));
                }
                let copy = &gpu.copies[&line.key()];
                let (bytes, hits) = (block.overlay(line, copy.bytes), copy.hits);
                if scope == Scope::Block {
                    block.keep_copy(line, bytes);
                    return Ok(bytes);
                }
                (bytes, hits)
            }
        };
        let is_stale = (hits % HITS_PER_CHECK == HITS_PER_CHECK - 1).then(|| {
            let latest = latest(block, gpu);
            line::runs(mask).any(|run| latest[run.clone()] != bytes[run])
        });
        let level = if scope == Scope::Block { block } else { gpu };
        let copy = level.copies.get_mut(&line.key()).expect("the bytes came from a copy");
        copy.hits = hits.wrapping_add(1);
        match is_stale {
            Some(true) if copy.was_stale => return Err(EndlessPoll),
            Some(is_stale) => copy.was_stale = is_stale,
            None => {}
        }
        Ok(bytes)
    }

    pub fn store(&mut self, store: Store) {
        self.block.hold(store, self.gpu.due(&store));
    }

    /// Prepares for an atomic, which works on memory itself.
    pub fn write_through(&mut self, line: &Line) {
        self.forget(line, Scope::System);
        for store in [self.gpu.level.take(line), self.block.take(line)].into_iter().flatten() {
            self.gpu.land(store);
        }
    }

    fn forget(&mut self, line: &Line, scope: Scope) {
        if scope > Scope::Block {
            self.block.copies.remove(&line.key());
        }
        if scope > Scope::Gpu {
            self.gpu.level.copies.remove(&line.key());
        }
    }

    pub fn release(&mut self, scope: Scope) {
        if scope > Scope::Block {
            self.gpu.receive(self.block, u64::MAX);
        }
        if scope > Scope::Gpu {
            self.gpu.land_all();
            // Keeps those stores before what this process does next, as other processes see them.
            fence(Ordering::SeqCst);
        }
    }

    pub fn acquire(&mut self, scope: Scope) {
        if scope > Scope::Block {
            self.block.copies.clear();
        }
        if scope > Scope::Gpu {
            self.gpu.level.copies.clear();
        }
    }
}
