//! Loads, stores, atomics and fences, as one warp makes them.
//!
//! A plain load uses the nearest copy. So do half of the strong loads, and the rest read the level of
//! their scope. A barrier is a release of block scope, and an acquire for a warp that waits. An atomic
//! can lose updates from outside its scope.

use std::sync::atomic::{Ordering, fence};

use super::Mover;
use super::level::Level;
use super::line::{ByteMask, Bytes, Line, Store, differ};
use crate::code::Scope;

/// How often a copy is compared with its line. One that is out of date twice running is being polled.
const HITS_PER_CHECK: u32 = 256;
/// One copy in this many is passed over by the first plain load that could use it.
const COPIES_PER_MISS: u8 = 4;

/// A load is being repeated although it need never see the store that it waits for.
pub(crate) struct EndlessPoll;

/// Memory as one warp sees it.
pub(crate) struct Outlook<'w> {
    /// By [`Scope`]. That of the system is memory itself.
    pub(super) levels: [&'w mut Level; 3],
    pub(super) mover: &'w mut Mover,
}

impl Outlook<'_> {
    /// Reads a line, of which the instruction uses the bytes in `mask`.
    pub fn load(
        &mut self,
        line: &Line,
        mask: ByteMask,
        scope: Scope,
    ) -> Result<Bytes, EndlessPoll> {
        if scope == Scope::Warp {
            // A plain load that races with a store may see it, and a later load still miss it.
            let copy = self.levels.iter_mut().find_map(|level| level.copies.get_mut(&line.key()));
            if let Some(copy) = copy
                && copy.hits == 0
                && self.mover.rng.u8(..COPIES_PER_MISS) == 0
            {
                copy.hits = 1;
                return Ok(self.latest(line, Scope::Warp as usize));
            }
        } else if self.mover.rng.bool() {
            // A strong load must see a store in the end, but only an acquire makes it do so at once.
            self.forget(line, scope);
        }
        self.read(line, mask, Scope::Warp as usize)
    }

    /// The line as a level sees it. That level keeps a copy, as do those between it and the first to have one.
    fn read(&mut self, line: &Line, mask: ByteMask, at: usize) -> Result<Bytes, EndlessPoll> {
        let Some(level) = self.levels.get_mut(at) else { return Ok(line.read()) };
        let Some(copy) = level.copies.get_mut(&line.key()) else {
            let behind = self.read(line, mask, at + 1)?;
            let bytes = self.levels[at].overlay(line, behind);
            self.levels[at].keep_copy(line, bytes);
            return Ok(bytes);
        };
        copy.hits = copy.hits.wrapping_add(1);
        let bytes = copy.bytes;
        if copy.hits.is_multiple_of(HITS_PER_CHECK) {
            let is_stale = differ(&bytes, &self.latest(line, at), mask);
            let copy = self.levels[at].copies.get_mut(&line.key()).expect("it was just used");
            if std::mem::replace(&mut copy.was_stale, is_stale) && is_stale {
                return Err(EndlessPoll);
            }
        }
        Ok(bytes)
    }

    /// The line as a level would see it without any copies.
    fn latest(&self, line: &Line, at: usize) -> Bytes {
        self.levels[at..].iter().rfold(line.read(), |bytes, level| level.overlay(line, bytes))
    }

    fn forget(&mut self, line: &Line, scope: Scope) {
        for level in &mut self.levels[..scope as usize] {
            level.copies.remove(&line.key());
        }
    }

    /// Stores to the level of `scope`, which must not be the system.
    pub fn store(&mut self, store: Store, scope: Scope) {
        self.mover.hold(store, self.levels[scope as usize]);
    }

    /// Prepares for an atomic, which works on the level of its scope, or on memory itself.
    pub fn write_through(&mut self, line: &Line, scope: Scope) {
        self.forget(line, scope);
        for at in 0..scope as usize {
            match (self.levels[at].take(line), self.levels.get_mut(at + 1)) {
                (Some(store), Some(next)) => self.mover.hold(store, next),
                (Some(store), None) => self.mover.land(store),
                (None, _) => {}
            }
        }
    }

    /// What an atomic of `scope` finds, after [`Self::write_through`].
    pub fn load_for_atomic(
        &mut self,
        line: &Line,
        mask: ByteMask,
        scope: Scope,
    ) -> Result<Bytes, EndlessPoll> {
        self.read(line, mask, scope as usize)
    }

    pub fn release(&mut self, scope: Scope) {
        for at in 0..scope as usize {
            match &mut self.levels[at..] {
                [level, next, ..] => self.mover.pass_on(level, next, u64::MAX),
                outermost => {
                    self.mover.land_all(outermost[0]);
                    // Keeps those stores before what this process does next, as other processes see them.
                    fence(Ordering::SeqCst);
                }
            }
        }
    }

    pub fn acquire(&mut self, scope: Scope) {
        self.levels[..scope as usize].iter_mut().for_each(|level| level.copies.clear());
    }
}
