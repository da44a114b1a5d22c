//! Running decoded code: blocks schedule warps, and warps schedule their divergent groups of lanes.

mod access;
mod block;
mod collective;
mod counting;
mod dependency;
mod frame;
mod multimem;
mod poll;
mod resolve;
mod warp;
mod weak_access;

use std::sync::Arc;

use fastrand::Rng;

pub use block::{Activity, Block};
pub use dependency::Overlap;
pub use frame::Pool;

use crate::code::Function;
use crate::fault::LaneFault;
use crate::lanes::Registers;
use crate::tally::Counter;
use crate::weak::BlockMemory;
use crate::{BlockId, GlobalMemory, Module, PageLocks, Span, Tally, Team, WeakMemory};

/// Each function's local memory has a slot of this many addresses.
pub(crate) const LOCAL_SLOT: u64 = 1 << 20;

/// One launch of a kernel.
#[derive(Clone)]
pub struct Launch {
    pub module: Arc<Module>,
    pub kernel: usize,
    /// The address of each of [`Module::globals`].
    pub globals: Arc<[u64]>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
    pub params: Vec<u8>,
}

impl Launch {
    pub fn name(&self) -> &str {
        self.module.kernel(self.kernel).name
    }

    pub fn blocks(&self) -> u64 {
        self.grid.iter().map(|&extent| u64::from(extent)).product()
    }

    pub fn threads(&self) -> u32 {
        self.block.iter().product()
    }

    #[inline(always)]
    pub(crate) fn thread_index(&self, thread: usize) -> [u32; 3] {
        match self.block {
            [_, 1, 1] => [thread as u32, 0, 0],
            extents => coordinates(thread as u64, extents),
        }
    }
}

fn coordinates(linear: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [linear % x, linear / x % y, linear / x / y].map(|coordinate| coordinate as u32)
}

/// The way from running blocks to global memory.
pub struct Port<'m> {
    memory: &'m dyn GlobalMemory,
    locks: &'m PageLocks,
    generation: u64,
    recent: Vec<Span>,
    has_multicast: bool,
    teams: Vec<Team>,
    /// During an access to a multicast address, the member of its team whose turn it is.
    member: Option<usize>,
    weak: Option<BlockMemory<'m>>,
    counter: Option<Counter<'m>>,
    /// If set, it decides which warps run and for how long.
    pub scheduler: Option<&'m mut Rng>,
    pub overlap: Overlap,
    /// A bit for each [`crate::Home`] that got a volatile or atomic write.
    pub written: u32,
    /// A bit for each [`crate::Home`] that a parked warp watches.
    pub watched: u32,
}

impl<'m> Port<'m> {
    /// # Panics
    /// Unless [`crate::host_is_supported`].
    pub fn new(memory: &'m dyn GlobalMemory) -> Self {
        assert!(crate::host_is_supported(), "the interpreter needs AVX2, FMA and BMI2");
        Self {
            memory,
            locks: memory.locks(),
            generation: memory.generation(),
            recent: Vec::new(),
            has_multicast: memory.has_multicast(),
            teams: Vec::new(),
            member: None,
            weak: None,
            counter: None,
            scheduler: None,
            overlap: Overlap::default(),
            written: 0,
            watched: 0,
        }
    }

    /// Sends the global accesses of `block` through its GPU's weak memory.
    ///
    /// # Safety
    /// Each span's bytes must be aligned as its start is up to 128 bytes, and the whole of each line that
    /// it touches must be readable. `weak` must be flushed before a span or the locks go away.
    pub unsafe fn weaken(&mut self, weak: &'m mut WeakMemory, block: BlockId) {
        self.weak = Some(weak.of_block(block));
    }

    /// Adds what blocks do to `gpu`'s counts. Their chains of crossings start at `crossings_before`.
    pub fn count(&mut self, tally: &'m mut Tally, gpu: u32, crossings_before: u32) {
        self.counter = Some(Counter { tally, gpu, crossings_before });
    }
}

/// Everything that an instruction can see.
pub(crate) struct Exec<'a, 'm> {
    pub registers: Registers<'a>,
    pub function: &'a Function,
    pub launch: &'a Launch,
    pub block: &'a mut block::Shared,
    /// The warp's number in its block.
    pub warp: usize,
    frames: &'a mut [frame::Frame],
    frame: usize,
    poll: &'a mut poll::Poll,
    crossings: &'a mut u32,
    port: &'a mut Port<'m>,
}

/// Why an instruction did not complete.
pub(crate) enum Stop {
    /// It would only repeat a wait, and is to be run again once memory has changed.
    Park,
    Fault(Box<LaneFault>),
}

impl From<Box<LaneFault>> for Stop {
    fn from(fault: Box<LaneFault>) -> Self {
        Self::Fault(fault)
    }
}

pub(crate) type Step = Result<(), Stop>;

type Checked<T> = Result<T, Box<LaneFault>>;
