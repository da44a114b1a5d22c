//! A launched kernel: which of its blocks are resident, and running them.

use std::sync::Arc;
use std::time::Instant;

use gpusim_ptx::{Activity, Block, Launch, Pool, Port};

use super::Driver;
use super::context::Context;
use super::memory::View;
use crate::error::report;
use crate::machine::MAX_GPUS;

/// One multiprocessor, in units that every occupancy from 1 to 16, 24 and 32 divides.
const WHOLE_SM: u64 = 1_441_440;
/// So that a large grid of short blocks does not hold up the other streams.
const ADMISSIONS_PER_PASS: usize = 64;
const MOST_FREE_TURNS: u32 = 1024;

/// What the grids of a process compete for.
pub(super) struct Resources {
    pool: Pool,
    occupied: [u64; MAX_GPUS],
    /// Each resident block is nudged once per round.
    pub nudge_round: u64,
}

impl Default for Resources {
    fn default() -> Self {
        Self { pool: Pool::default(), occupied: [0; MAX_GPUS], nudge_round: 0 }
    }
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
    nudged_in_round: u64,
    /// Doubles with each nudge that finds the block still waiting.
    free_turns: u32,
}

pub struct Grid {
    launch: Launch,
    context: Arc<Context>,
    /// The part of a multiprocessor that one block takes.
    share: u64,
    unstarted: u64,
    resident: Vec<Resident>,
}

impl Grid {
    pub fn new(launch: Launch, context: Arc<Context>, blocks_per_sm: u32) -> Self {
        Self {
            unstarted: launch.blocks(),
            launch,
            context,
            share: WHOLE_SM / u64::from(blocks_per_sm),
            resident: Vec::new(),
        }
    }

    fn occupied<'r>(&self, resources: &'r mut Resources) -> &'r mut u64 {
        &mut resources.occupied[self.context.gpu.0 as usize]
    }

    /// Runs each resident block once, starts more if they fit, and returns whether all have finished.
    pub(super) fn advance(
        &mut self,
        driver: &Driver,
        resources: &mut Resources,
        pass: &mut Pass,
    ) -> bool {
        let mut index = 0;
        while index < self.resident.len() {
            index += usize::from(self.visit(driver, resources, pass, index, 0));
        }
        for _ in 0..ADMISSIONS_PER_PASS {
            if self.unstarted == 0
                || *self.occupied(resources) + self.share
                    > u64::from(driver.machine().sms) * WHOLE_SM
            {
                break;
            }
            *self.occupied(resources) += self.share;
            // CUDA promises no order, so blocks start in the one that a program is least likely to assume.
            self.unstarted -= 1;
            let block = Block::new(&self.launch, self.unstarted);
            self.resident.push(Resident {
                block,
                nudged_in_round: resources.nudge_round,
                free_turns: 1,
            });
            self.visit(driver, resources, pass, self.resident.len() - 1, 0);
        }
        self.unstarted == 0 && self.resident.is_empty()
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
        let space = driver.memory.read();
        let view = View { space: &space, session: driver.session, context: &self.context };
        let mut port = Port::new(&view);
        let activity = self.resident[index].block.run(
            &self.launch,
            &mut port,
            &mut resources.pool,
            free_turns,
        );
        pass.written |= port.written;
        pass.watched |= port.watched;
        pass.progressed |= !matches!(activity, Ok(Activity::Waiting));
        match activity {
            Ok(Activity::Waiting) => return true,
            Ok(Activity::Worked) => {
                self.resident[index].free_turns = 1;
                return true;
            }
            Ok(Activity::Finished) => {
                self.resident.swap_remove(index);
                *self.occupied(resources) -= self.share;
            }
            Err(fault) => {
                report(&format!("GPU {}: {}", self.context.gpu.0, fault.message));
                self.context.fail(fault.kind.into());
                self.cancel(resources);
            }
        }
        false
    }

    pub(super) fn cancel(&mut self, resources: &mut Resources) {
        *self.occupied(resources) -= self.share * self.resident.len() as u64;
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
