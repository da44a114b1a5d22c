//! A thread block: its warps, its barriers and its shared memory.

use super::frame::Buffer;
use super::warp::{Arrival, Pause, Surroundings, Warp};
use super::{Checked, Launch, Pool, Port, coordinates};
use crate::code::{BarrierAction, Scope};
use crate::fault::{Fault, FaultKind, LaneFault};
use crate::lanes::{LANES, Lanes};
use crate::module::DYNAMIC_SHARED;

const BARRIERS: usize = 16;
/// How many turns each warp may have before the next block gets the CPU and its caches.
const TURNS_PER_VISIT: usize = 16;

/// What a call of [`Block::run`] achieved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Every warp still waits for the same thing.
    Waiting,
    Worked,
    Finished,
}

/// What the warps of a block have in common.
pub(crate) struct Shared {
    pub index: [u32; 3],
    pub(super) params: Buffer,
    /// The slot, size and contents of each shared variable that was used.
    variables: Vec<(usize, usize, Buffer)>,
}

impl Shared {
    #[inline]
    pub(super) fn variable(&mut self, launch: &Launch, slot: usize) -> (*mut u8, usize) {
        let index =
            self.variables.iter().position(|variable| variable.0 == slot).unwrap_or_else(|| {
                let size = if slot == DYNAMIC_SHARED {
                    launch.dynamic_shared_bytes
                } else {
                    launch.module.shared_size(slot)
                };
                let mut buffer = Buffer::default();
                buffer.grow(size);
                self.variables.push((slot, size, buffer));
                self.variables.len() - 1
            });
        let (_, size, buffer) = &mut self.variables[index];
        (buffer.bytes().as_mut_ptr(), *size)
    }
}

/// A barrier at which some warps have arrived.
#[derive(Clone, Copy)]
struct Gathering {
    /// The first arrival, with the threads, votes and crossings of the later ones added.
    total: Arrival,
    warps: u32,
    /// A bit for each warp that is blocked here.
    waiting: u32,
}

pub struct Block {
    shared: Shared,
    warps: Vec<Warp>,
    /// A bit per warp. A living warp that is neither ready nor parked is at a barrier.
    alive: u32,
    ready: u32,
    parked: u32,
    barriers: [Option<Gathering>; BARRIERS],
    generation: u64,
}

// SAFETY: its pointers lead to its own buffers and to global memory, and neither is tied to a thread.
unsafe impl Send for Block {}

impl Block {
    /// The block with this linear number in the launch's grid.
    ///
    /// # Panics
    /// Unless blocks have 1 to 1,024 threads.
    pub fn new(launch: &Launch, number: u64) -> Self {
        let threads = launch.threads() as usize;
        assert!((1..=LANES * LANES).contains(&threads), "a block has 1 to 1,024 threads");
        let lowest = |count: usize| u32::MAX >> (LANES - count.min(LANES));
        let warps: Vec<_> = (0..threads.div_ceil(LANES))
            .map(|warp| Warp::new(warp, lowest(threads - warp * LANES)))
            .collect();
        let mut params = Buffer::default();
        params.grow(launch.params.len());
        params.bytes()[..launch.params.len()].copy_from_slice(&launch.params);
        let shared =
            Shared { index: coordinates(number, launch.grid), params, variables: Vec::new() };
        let alive = lowest(warps.len());
        Self {
            shared,
            warps,
            alive,
            ready: alive,
            parked: 0,
            barriers: [None; BARRIERS],
            generation: 0,
        }
    }

    /// Makes every parked warp try again.
    pub fn wake(&mut self) {
        self.warps.iter_mut().for_each(|warp| warp.poll.wake());
        self.ready |= std::mem::take(&mut self.parked);
    }

    /// Gives the warps that can run some turns. With `free_turns`, parked warps also go round their
    /// spin loops that many times, since they may be counting turns towards a timeout or an abort check.
    ///
    /// Every call must get the same launch, and a port to the same memory.
    pub fn run(
        &mut self,
        launch: &Launch,
        port: &mut Port,
        pool: &mut Pool,
        free_turns: u32,
    ) -> Result<Activity, Fault> {
        if std::mem::replace(&mut self.generation, port.generation) != port.generation {
            self.warps.iter_mut().for_each(|warp| warp.poll.reset());
            self.wake();
        }
        let mut worked = false;
        let turns =
            port.scheduler.as_mut().map_or(TURNS_PER_VISIT, |rng| rng.usize(1..=TURNS_PER_VISIT));
        for turn in 0..turns {
            let changed = Lanes(self.parked).filter(|&warp| self.warps[warp].poll.has_changed());
            let runnable = changed.fold(self.ready, |warps, warp| warps | 1 << warp);
            let spinning = if turn == 0 && free_turns > 0 { self.parked & !runnable } else { 0 };
            if runnable | spinning == 0 {
                break;
            }
            worked |= runnable != 0;
            let some = port.scheduler.as_mut().map(|rng| runnable & rng.u32(..) & rng.u32(..));
            for warp in Lanes(some.filter(|&some| some != 0).unwrap_or(runnable) | spinning) {
                let free_turns = if spinning >> warp & 1 != 0 { free_turns } else { 0 };
                self.run_warp(launch, port, pool, warp, free_turns)
                    .map_err(|fault| self.explain(launch, warp, &fault))?;
            }
        }
        if self.alive == 0 {
            return Ok(Activity::Finished);
        }
        if self.ready | self.parked == 0 {
            let line = self
                .barriers
                .iter()
                .flatten()
                .find(|barrier| barrier.waiting != 0)
                .map_or(0, |barrier| barrier.total.line);
            let cause = format!(
                "deadlock: every warp waits at a barrier that cannot fill\n{}",
                self.describe(launch)
            );
            let fault = LaneFault::new(FaultKind::IllegalInstruction, 0, cause).at(line);
            return Err(self.explain(launch, self.alive.trailing_zeros() as usize, &fault));
        }
        port.watched |=
            Lanes(self.parked).fold(0, |homes, warp| homes | self.warps[warp].poll.homes);
        Ok(if worked || self.ready != 0 { Activity::Worked } else { Activity::Waiting })
    }

    fn run_warp(
        &mut self,
        launch: &Launch,
        port: &mut Port,
        pool: &mut Pool,
        warp: usize,
        free_turns: u32,
    ) -> Checked<()> {
        let bit = 1 << warp;
        self.ready &= !bit;
        self.parked &= !bit;
        let pause = self.warps[warp]
            .run(&mut Surroundings { launch, block: &mut self.shared, port, pool }, free_turns)?;
        // A warp that exits counts as having arrived at every barrier.
        if let (Some(weak), Pause::Arrived(_) | Pause::Exited) = (&mut port.weak, &pause) {
            let mut outlook = weak.outlook(warp);
            outlook.release(Scope::Block);
            // A warp loads nothing while it waits, so it can acquire now.
            if !matches!(pause, Pause::Arrived(it) if it.barrier.action == BarrierAction::Arrive) {
                outlook.acquire(Scope::Block);
            }
        }
        match pause {
            Pause::TurnOver => self.ready |= bit,
            Pause::Parked => self.parked |= bit,
            Pause::Arrived(arrival) => {
                self.arrive(launch, warp, arrival).map_err(|fault| fault.at(arrival.line))?
            }
            Pause::Exited => {
                self.alive &= !bit;
                if let Some(counter) = &mut port.counter {
                    let (counts, warp) = (counter.counts(), &self.warps[warp]);
                    counts.instructions += warp.poll.instructions;
                    counts.crossings = counts.crossings.max(warp.crossings);
                }
                (0..BARRIERS).try_for_each(|number| self.open_if_full(launch, number))?;
            }
        }
        Ok(())
    }

    fn arrive(&mut self, launch: &Launch, warp: usize, arrival: Arrival) -> Checked<()> {
        let misuse = |cause: String| Err(LaneFault::new(FaultKind::IllegalInstruction, 0, cause));
        let number = arrival.number as usize;
        let Some(slot) = self.barriers.get_mut(number) else {
            return misuse(format!("there is no barrier {number}"));
        };
        if let Some(count) = arrival.expected
            && (count == 0 || !count.is_multiple_of(LANES as u32))
        {
            return misuse(format!(
                "the barrier's thread count {count} is not a positive multiple of 32"
            ));
        }
        let gathering = slot.get_or_insert(Gathering {
            total: Arrival { threads: 0, votes: 0, ..arrival },
            warps: 0,
            waiting: 0,
        });
        let first = &mut gathering.total;
        let whole_block = (self.warps.len() * LANES) as u32;
        let (ours, theirs) =
            (arrival.expected.unwrap_or(whole_block), first.expected.unwrap_or(whole_block));
        if ours != theirs {
            return misuse(format!(
                "barrier {number} expects {ours} threads here but {theirs} at PTX line {}",
                first.line
            ));
        }
        if reduction(&arrival).is_some() != reduction(first).is_some() {
            return misuse(format!(
                "barrier {number} is used with and without a reduction (PTX line {})",
                first.line
            ));
        }
        first.threads += arrival.threads;
        first.votes += arrival.votes;
        first.crossings = first.crossings.max(arrival.crossings);
        gathering.warps += 1;
        if arrival.barrier.action == BarrierAction::Arrive {
            self.warps[warp].release(launch, None)?;
            self.ready |= 1 << warp;
        } else {
            gathering.waiting |= 1 << warp;
        }
        self.open_if_full(launch, number)
    }

    fn open_if_full(&mut self, launch: &Launch, number: usize) -> Checked<()> {
        let needed = |total: &Arrival| {
            total.expected.map_or(self.alive.count_ones(), |threads| threads / LANES as u32)
        };
        let Some(gathering) =
            self.barriers[number].take_if(|gathering| gathering.warps >= needed(&gathering.total))
        else {
            return Ok(());
        };
        self.ready |= gathering.waiting;
        Lanes(gathering.waiting).try_for_each(|warp| {
            self.warps[warp].crossings = gathering.total.crossings;
            self.warps[warp].release(launch, reduction(&gathering.total))
        })
    }

    fn explain(&self, launch: &Launch, warp: usize, fault: &LaneFault) -> Fault {
        let (kernel, block, thread) =
            (launch.name(), self.shared.index, launch.thread_index(warp * LANES + fault.lane));
        let message = format!(
            "kernel {kernel}, PTX line {}, block {block:?}, thread {thread:?}: {}",
            fault.line, fault.cause
        );
        Fault { kind: fault.kind, message }
    }

    /// A line for each living warp, saying where it is.
    pub fn describe(&self, launch: &Launch) -> String {
        let describe = |warp: usize| {
            format!(
                "  block {:?} warp {warp}: {}",
                self.shared.index,
                self.warps[warp].describe(launch)
            )
        };
        Lanes(self.alive).map(describe).collect::<Vec<_>>().join("\n")
    }
}

fn reduction(total: &Arrival) -> Option<u32> {
    match total.barrier.action {
        BarrierAction::Sync | BarrierAction::Arrive => None,
        BarrierAction::Count => Some(total.votes),
        BarrierAction::All => Some((total.votes == total.threads).into()),
        BarrierAction::Any => Some((total.votes != 0).into()),
    }
}
