//! A launched kernel: which of its blocks are resident, and running them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;
use gpusim_ptx::{Activity, Block, BlockId, Fault, Launch, Overlap, Pool, Port, WeakMemory};

use super::context::Context;
use super::green::GreenContext;
use super::memory::View;
use super::{Driver, Handle, counts};
use crate::error::report;
use crate::machine::{MAX_GPUS, Machine};

/// One multiprocessor, in units that every occupancy from 1 to 16, 24 and 32 divides.
const WHOLE_SM: u64 = 1_441_440;
/// So that a large grid of short blocks does not hold up the other streams.
const ADMISSIONS_PER_PASS: usize = 64;
const MOST_FREE_TURNS: u32 = 1024;
/// A block stands still for so many passes once it has let the next grid start.
const PASSES_AT_TRIGGER: u32 = 4;

/// What the grids of a process compete for.
pub(super) struct Resources {
    pool: Pool,
    occupied: [u64; MAX_GPUS],
    /// The part of that which each green context takes.
    occupied_by_green: HashMap<Handle, u64>,
    /// One for each GPU, if the order of work is random.
    schedulers: Vec<Rng>,
    /// Each resident block is nudged once per round.
    pub nudge_round: u64,
}

impl Resources {
    pub fn new(machine: &Machine) -> Self {
        let schedulers = machine.all_gpus().filter_map(|gpu| machine.randomness(gpu)).collect();
        let (pool, occupied_by_green) = Default::default();
        Self { pool, occupied: [0; MAX_GPUS], occupied_by_green, schedulers, nudge_round: 0 }
    }

    pub fn is_seeded(&self) -> bool {
        !self.schedulers.is_empty()
    }
}

/// How many passes a block sits out: mostly few, but now and then enough to fall far behind.
fn pause(rng: &mut Rng) -> u32 {
    let longest = if rng.u8(..16) == 0 { 64 } else { 3 };
    rng.u32(..=longest)
}

/// What happened in one pass over all streams.
#[derive(Default)]
pub(super) struct Pass {
    pub progressed: bool,
    /// Doorbell topics, as in [`Port`].
    pub written: u32,
    pub watched: u32,
}

struct Resident {
    block: Block,
    id: BlockId,
    /// Passes left to sit out.
    pause: u32,
    nudged_in_round: u64,
    /// Doubles with each nudge that finds the block still waiting.
    free_turns: u32,
    has_triggered: bool,
}

pub struct Grid {
    id: Handle,
    launch: Launch,
    context: Arc<Context>,
    green: Option<Arc<GreenContext>>,
    /// The part of a multiprocessor that one block takes.
    share: u64,
    unstarted: u64,
    resident: Vec<Resident>,
    /// The order in which blocks start is turned by this many places.
    rotation: u64,
    /// Passes since the last block finished.
    lingered: u32,
    /// The link crossings that its GPU's earlier kernels have behind them, while they are counted.
    crossings_before: u32,
    pub may_start_early: bool,
    /// Whether it runs while the kernel before it is unfinished.
    is_early: bool,
}

impl Grid {
    pub fn new(
        launch: Launch,
        context: Arc<Context>,
        green: Option<Arc<GreenContext>>,
        blocks_per_sm: u32,
        may_start_early: bool,
    ) -> Self {
        Self {
            id: Handle::unique(),
            rotation: 0,
            lingered: 0,
            crossings_before: 0,
            may_start_early,
            is_early: false,
            unstarted: launch.blocks(),
            launch,
            context,
            green,
            share: WHOLE_SM / u64::from(blocks_per_sm),
            resident: Vec::new(),
        }
    }

    fn has_room(&self, driver: &Driver, resources: &Resources) -> bool {
        let fits = |occupied: u64, sms: u32| occupied + self.share <= u64::from(sms) * WHOLE_SM;
        fits(resources.occupied[self.context.gpu.0 as usize], driver.machine().sms)
            && self.green.as_ref().is_none_or(|green| {
                fits(resources.occupied_by_green.get(&green.handle).map_or(0, |&it| it), green.sms)
            })
    }

    /// Takes room for that many blocks, or gives it back if the number is negative.
    fn occupy(&self, resources: &mut Resources, blocks: i64) {
        let by_green = &mut resources.occupied_by_green;
        let of_green = self.green.as_ref().map(|green| by_green.entry(green.handle).or_default());
        for occupied in
            of_green.into_iter().chain([&mut resources.occupied[self.context.gpu.0 as usize]])
        {
            *occupied = occupied.wrapping_add_signed(blocks * self.share as i64);
        }
    }

    fn scheduler<'r>(&self, resources: &'r mut Resources) -> Option<&'r mut Rng> {
        resources.schedulers.get_mut(self.context.gpu.0 as usize)
    }

    fn with_weak_memory(&self, driver: &Driver, action: impl FnOnce(&mut WeakMemory)) {
        let (machine, gpu) = (driver.machine(), self.context.gpu);
        if machine.weak_memory {
            let new = || WeakMemory::new(machine.randomness(gpu).map_or(0, |mut rng| rng.u64(..)));
            action(driver.memory.read().weak.lock().entry(gpu.0).or_insert_with(new));
        }
    }

    /// Lets the grid see all that earlier work has done.
    fn follow_earlier_work(&mut self, driver: &Driver) {
        self.with_weak_memory(driver, WeakMemory::begin_grid);
        self.crossings_before = counts::tally()
            .and_then(|tally| Some(tally.gpus.get(&self.context.gpu.0)?.crossings))
            .unwrap_or(0);
    }

    /// Whether every block has let the next grid start, or has finished.
    pub(super) fn has_triggered(&self) -> bool {
        self.unstarted == 0 && self.resident.iter().all(|resident| resident.has_triggered)
    }

    /// Runs each resident block once, starts more if they fit, and returns whether all have finished.
    /// A grid that `is_early` cannot finish.
    pub(super) fn advance(
        &mut self,
        driver: &Driver,
        resources: &mut Resources,
        pass: &mut Pass,
        is_early: bool,
    ) -> bool {
        if std::mem::replace(&mut self.is_early, is_early) && !is_early {
            self.follow_earlier_work(driver);
            self.resident.iter_mut().for_each(|resident| resident.block.wake());
        }
        let mut index = 0;
        while index < self.resident.len() {
            index += usize::from(self.visit(driver, resources, pass, index, 0));
        }
        for _ in 0..ADMISSIONS_PER_PASS {
            if self.unstarted == 0 || !self.has_room(driver, resources) {
                break;
            }
            self.occupy(resources, 1);
            let blocks = self.launch.blocks();
            if self.unstarted == blocks {
                self.rotation = self.scheduler(resources).map_or(0, |rng| rng.u64(..blocks));
                self.follow_earlier_work(driver);
            }
            // CUDA promises no order, so blocks start in the one that a program is least likely to assume.
            self.unstarted -= 1;
            let number = (self.unstarted + self.rotation) % blocks;
            self.resident.push(Resident {
                block: Block::new(&self.launch, number),
                id: BlockId { grid: self.id.0, number },
                pause: self.scheduler(resources).map_or(0, pause),
                nudged_in_round: resources.nudge_round,
                free_turns: 1,
                has_triggered: false,
            });
            self.visit(driver, resources, pass, self.resident.len() - 1, 0);
        }
        self.unstarted == 0 && self.resident.is_empty() && !is_early && self.finish(driver, pass)
    }

    /// The end of a kernel lands all its stores, which would hide a missing fence before its last flag.
    /// So with weak memory it is put off until others have had the chance to see the flag alone.
    fn finish(&mut self, driver: &Driver, pass: &mut Pass) -> bool {
        self.lingered += 1;
        if driver.machine().weak_memory && self.lingered <= WeakMemory::SETTLING_TICKS {
            pass.progressed = true;
            return false;
        }
        self.with_weak_memory(driver, |weak| weak.end_grid(self.id.0));
        true
    }

    /// Lets parked warps spin, and returns whether every block has had this round's turn by the deadline.
    pub(super) fn nudge(
        &mut self,
        driver: &Driver,
        resources: &mut Resources,
        pass: &mut Pass,
        deadline: Instant,
    ) -> bool {
        while let Some(index) = self
            .resident
            .iter()
            .position(|resident| resident.nudged_in_round != resources.nudge_round)
        {
            let resident = &mut self.resident[index];
            resident.nudged_in_round = resources.nudge_round;
            resident.free_turns = (resident.free_turns * 2).min(MOST_FREE_TURNS);
            let free_turns = resident.free_turns;
            self.visit(driver, resources, pass, index, free_turns);
            if Instant::now() >= deadline {
                return false;
            }
        }
        true
    }

    /// Runs one block, and returns whether it is still resident.
    fn visit(
        &mut self,
        driver: &Driver,
        resources: &mut Resources,
        pass: &mut Pass,
        index: usize,
        free_turns: u32,
    ) -> bool {
        if self.resident[index].pause > 0 {
            self.resident[index].pause -= 1;
            pass.progressed = true;
            return true;
        }
        let activity = self.run_block(driver, resources, pass, index, free_turns);
        pass.progressed |= !matches!(activity, Ok(Activity::Waiting));
        match activity {
            Ok(Activity::Waiting) => return true,
            Ok(Activity::Worked) => {
                self.resident[index].free_turns = 1;
                self.resident[index].pause += self.scheduler(resources).map_or(0, pause);
                return true;
            }
            Ok(Activity::Finished) => {
                let id = self.resident.swap_remove(index).id;
                self.with_weak_memory(driver, |weak| weak.end_block(id));
                self.occupy(resources, -1);
            }
            Err(fault) => {
                report(&format!("GPU {}: {}", self.context.gpu.0, fault.message));
                self.context.fail(fault.kind.into());
                self.cancel(driver, resources);
            }
        }
        false
    }

    fn run_block(
        &mut self,
        driver: &Driver,
        resources: &mut Resources,
        pass: &mut Pass,
        index: usize,
        free_turns: u32,
    ) -> Result<Activity, Fault> {
        let (gpu, resident) = (self.context.gpu.0, &mut self.resident[index]);
        let space = driver.memory.read();
        let mut weak = driver.machine().weak_memory.then(|| space.weak.lock());
        let view = View { space: &space, session: driver.session, context: &self.context };
        let mut tally = counts::tally();
        let mut port = Port::new(&view);
        if let Some(tally) = &mut tally {
            port.count(tally, gpu, self.crossings_before);
        }
        port.scheduler = resources.schedulers.get_mut(gpu as usize);
        if let Some(weak) = weak.as_mut().and_then(|weak| weak.get_mut(&gpu)) {
            // SAFETY: a mapping's bytes lie in whole pages, at the same offsets as its addresses. The
            // address space flushes before it unmaps, and the locks last as long as the process.
            unsafe { port.weaken(weak, resident.id) };
        }
        let (is_early, has_triggered) = (self.is_early, resident.has_triggered);
        port.overlap = Overlap { is_early, has_triggered, stops_at_trigger: !has_triggered };
        let activity = resident.block.run(&self.launch, &mut port, &mut resources.pool, free_turns);
        if port.overlap.has_triggered && !has_triggered {
            (resident.has_triggered, resident.pause) = (true, PASSES_AT_TRIGGER);
            resident.block.wake();
            pass.progressed = true;
        }
        pass.written |= port.written;
        pass.watched |= port.watched;
        activity
    }

    pub(super) fn cancel(&mut self, driver: &Driver, resources: &mut Resources) {
        self.with_weak_memory(driver, |weak| weak.end_grid(self.id.0));
        self.occupy(resources, -(self.resident.len() as i64));
        self.resident.clear();
        self.unstarted = 0;
    }

    pub(super) fn describe(&self) -> String {
        const SHOWN: usize = 4;
        let (kernel, gpu, resident, unstarted) =
            (self.launch.name(), self.context.gpu.0, self.resident.len(), self.unstarted);
        let summary = format!(
            "kernel {kernel} on GPU {gpu}: {resident} blocks are resident and {unstarted} wait for room"
        );
        let blocks =
            self.resident.iter().take(SHOWN).map(|resident| resident.block.describe(&self.launch));
        std::iter::once(summary).chain(blocks).collect::<Vec<_>>().join("\n")
    }
}
