//! A warp as groups of lanes that are each at one instruction.
//!
//! The group in the deepest call, and there at the lowest address, runs first. It stops when it reaches
//! the next group's address, and the two merge. A group that has to wait lets the others run.
//! Under a random schedule a later group sometimes goes first, and so runs past where they would meet.

mod call;
mod meet;

use std::cmp::Reverse;

use fastrand::Rng;

use super::block::Shared;
use super::collective::Exchange;
use super::frame::{Frame, RegisterFile};
use super::poll::Poll;
use super::{Checked, Exec, Launch, Pool, Port, Stop};
use crate::code::{Barrier, Collective, Edge, Function, Insn, Op};
use crate::fault::{FaultKind, LaneFault};
use crate::lanes::{LANES, Lanes, Registers, first_lane};

/// How many times a warp may go round loops before the next warp has its turn.
const LOOPS_PER_TURN: u32 = 512;

/// Under a random schedule, one choice in this many is of any group. More would keep lanes apart for long.
const CHOICES_PER_OVERTAKING: u8 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Ready,
    Parked { epoch: u32 },
    AtCollective(Collective),
    AtBarrier(Barrier),
}

#[derive(Clone, Copy)]
struct Group {
    frame: usize,
    pc: usize,
    lanes: u32,
    state: State,
}

/// A whole warp's arrival at a barrier.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub barrier: Barrier,
    pub number: u32,
    pub expected: Option<u32>,
    pub threads: u32,
    pub votes: u32,
    pub crossings: u32,
    pub line: u32,
}

pub(super) enum Pause {
    TurnOver,
    Parked,
    Arrived(Arrival),
    Exited,
}

/// What a warp runs in.
pub(super) struct Surroundings<'a, 'm> {
    pub launch: &'a Launch,
    pub block: &'a mut Shared,
    pub port: &'a mut Port<'m>,
    pub pool: &'a mut Pool,
}

#[derive(Default)]
pub(super) struct Warp {
    number: usize,
    alive: u32,
    groups: Vec<Group>,
    frames: Vec<Frame>,
    /// One for each frame.
    registers: Vec<RegisterFile>,
    exchange: Exchange,
    pub poll: Poll,
    /// The longest chain of link crossings that has reached the warp, while they are counted.
    pub crossings: u32,
}

impl Warp {
    pub fn new(number: usize, lanes: u32) -> Self {
        Self { number, alive: lanes, ..Self::default() }
    }

    /// Runs until the warp can do no more or its turn is over. Each group that spins goes round
    /// `free_turns` times before it is parked.
    pub fn run(&mut self, around: &mut Surroundings, free_turns: u32) -> Checked<Pause> {
        if self.frames.is_empty() {
            self.enter(around, around.launch.kernel, None, self.alive)?;
            self.crossings = around.port.counter.as_ref().map_or(0, |it| it.crossings_before);
        }
        self.unpark(free_turns > 0);
        // Free turns must not use up the budget, or the spin would pass for work.
        let scheduler = around.port.scheduler.as_mut().filter(|_| free_turns == 0);
        let loops = scheduler
            .map_or(LOOPS_PER_TURN, |rng| LOOPS_PER_TURN >> rng.u32(..=LOOPS_PER_TURN.ilog2()));
        let mut budget = loops + free_turns * LANES as u32;
        while budget > 0 {
            self.poll.free_turns = free_turns;
            if let Some((group, next_pc)) = self.take_next(around.port.scheduler.as_deref_mut()) {
                self.run_group(around, group, next_pc, &mut budget)?;
            } else if !self.finish_collectives(around.launch)? && !self.unpark(false) {
                return self.pause(around.launch);
            }
        }
        Ok(Pause::TurnOver)
    }

    /// Readies the parked groups if they have reason to look again, and returns whether there were any.
    fn unpark(&mut self, regardless: bool) -> bool {
        let mut any = false;
        for group in &mut self.groups {
            if let State::Parked { epoch } = group.state
                && (regardless || epoch != self.poll.epoch || self.poll.has_changed())
            {
                (group.state, any) = (State::Ready, true);
            }
        }
        any
    }

    /// Removes the group to run next, merged with those at the same place, and says where it must stop.
    fn take_next(&mut self, scheduler: Option<&mut Rng>) -> Option<(Group, usize)> {
        let ready = || self.groups.iter().filter(|group| group.state == State::Ready);
        let mut chosen =
            *ready().min_by_key(|group| (Reverse(self.frames[group.frame].depth), group.pc))?;
        if let Some(rng) = scheduler
            && self.groups.len() > 1
            && rng.u8(..CHOICES_PER_OVERTAKING) == 0
        {
            let rivals = || ready().filter(|group| group.frame == chosen.frame);
            chosen = *rivals().nth(rng.usize(..rivals().count()))?;
        }
        let mut next_pc = usize::MAX;
        self.groups.retain(|group| {
            if group.state != State::Ready || group.frame != chosen.frame {
                return true;
            }
            if group.pc == chosen.pc {
                chosen.lanes |= group.lanes;
            } else if group.pc > chosen.pc {
                next_pc = next_pc.min(group.pc);
            }
            group.pc != chosen.pc
        });
        Some((chosen, next_pc))
    }

    /// Runs a group until the choice of group has to be made again, and puts back what is left of it.
    fn run_group(
        &mut self,
        around: &mut Surroundings,
        mut group: Group,
        next_pc: usize,
        budget: &mut u32,
    ) -> Checked<()> {
        let function = self.function(around.launch, group.frame)?;
        let mut exec = Exec {
            registers: registers(&mut self.registers[group.frame], function),
            function,
            launch: around.launch,
            block: around.block,
            warp: self.number,
            frames: &mut self.frames,
            frame: group.frame,
            poll: &mut self.poll,
            crossings: &mut self.crossings,
            port: around.port,
        };
        let mut run = Run {
            group: &mut group,
            next_pc,
            budget,
            exchange: &mut self.exchange,
            alive: self.alive,
        };
        // SAFETY: there is a port, so the host is supported.
        let stopped = unsafe { run.straight(&mut exec) };
        let insn = &function.code[group.pc];
        let Some((mask, state)) = stopped.map_err(|fault| fault.at(insn.line))? else {
            self.groups.push(group);
            return Ok(());
        };
        if mask != group.lanes {
            self.groups.push(Group { pc: group.pc + 1, lanes: group.lanes & !mask, ..group });
        }
        let group = Group { lanes: mask, state, ..group };
        match insn.op {
            Op::Branch(_) => self.groups.push(Group { pc: insn.immediate as usize, ..group }),
            Op::Switch => self.switch(function, insn, group, budget)?,
            Op::Call => {
                self.call(around, function, insn, group).map_err(|fault| fault.at(insn.line))?
            }
            Op::Return => self.leave(around, group)?,
            Op::Exit => self.exit(around.pool, mask),
            _ => self.groups.push(group),
        }
        Ok(())
    }

    fn switch(
        &mut self,
        function: &Function,
        insn: &Insn,
        group: Group,
        budget: &mut u32,
    ) -> Checked<()> {
        *budget = budget.saturating_sub(1);
        let table = &function.jump_tables[insn.immediate as usize];
        for (index, lanes) in self.by_value(function, insn, group) {
            let Some(&pc) = table.get(index as usize) else {
                let cause = format!("jump to entry {index} of a table of {}", table.len());
                return Err(LaneFault::new(
                    FaultKind::IllegalInstruction,
                    first_lane(lanes),
                    cause,
                )
                .at(insn.line));
            };
            self.groups.push(Group { pc, lanes, ..group });
        }
        Ok(())
    }

    /// Each value that the instruction's first operand has in the group, with the lanes that hold it.
    fn by_value(
        &mut self,
        function: &Function,
        insn: &Insn,
        group: Group,
    ) -> impl Iterator<Item = (u64, u32)> + use<> {
        let values =
            registers(&mut self.registers[group.frame], function).widened(insn.operands[0]);
        let mut pending = group.lanes;
        std::iter::from_fn(move || {
            let value = values[Lanes(pending).next()?];
            let lanes = pending & lanes_where!(|lane| values[lane] == value);
            pending &= !lanes;
            Some((value, lanes))
        })
    }

    fn function<'l>(&self, launch: &'l Launch, frame: usize) -> Checked<&'l Function> {
        Ok(launch.module.function(self.frames[frame].function)?)
    }

    fn line(&self, launch: &Launch, group: &Group) -> u32 {
        self.function(launch, group.frame).map_or(0, |function| function.code[group.pc].line)
    }

    /// Where each group is, for a person who wants to know why nothing moves.
    pub fn describe(&self, launch: &Launch) -> String {
        let describe = |group: &Group| {
            let doing = match group.state {
                State::Ready => "run".into(),
                State::Parked { .. } => format!("poll {:#x}", self.poll.address),
                State::AtCollective(_) => "wait for other lanes".into(),
                State::AtBarrier(_) => "wait at a barrier".into(),
            };
            format!("lanes {:#010x} {doing} at PTX line {}", group.lanes, self.line(launch, group))
        };
        self.groups.iter().map(describe).collect::<Vec<_>>().join(", ")
    }
}

#[inline(always)]
fn registers<'a>(file: &'a mut RegisterFile, function: &'a Function) -> Registers<'a> {
    Registers {
        rows: file.rows.rows(),
        predicates: &mut file.predicates,
        constants: &function.constants,
    }
}

/// The interpreter's inner loop.
struct Run<'a> {
    group: &'a mut Group,
    next_pc: usize,
    budget: &'a mut u32,
    exchange: &'a mut Exchange,
    alive: u32,
}

impl Run<'_> {
    /// Executes while the group stays whole. If an instruction needs the warp's attention, leaves the
    /// group there and returns the lanes that execute it, with the state they go into.
    ///
    /// # Safety
    /// [`crate::host_is_supported`] must hold.
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2,fma,bmi1,bmi2"))]
    unsafe fn straight(&mut self, exec: &mut Exec) -> Checked<Option<(u32, State)>> {
        let (code, lanes, next_pc) = (&exec.function.code[..], self.group.lanes, self.next_pc);
        let mut pc = self.group.pc;
        let outcome = loop {
            if pc >= next_pc {
                break None;
            }
            let insn = &code[pc];
            exec.poll.instructions += 1;
            let mask = lanes
                & (exec.registers.predicate(insn.guard)
                    ^ u32::from(insn.guard_negated).wrapping_neg());
            if mask == 0 {
                pc += 1;
                continue;
            }
            if let Op::Lanes(handler) = insn.op {
                // SAFETY: the caller's promise.
                match unsafe { handler(exec, insn, mask) } {
                    Ok(()) => pc += 1,
                    Err(Stop::Park) => {
                        break Some((lanes, State::Parked { epoch: exec.poll.epoch }));
                    }
                    Err(Stop::Fault(fault)) => return Err(fault.at(insn.line)),
                }
                continue;
            }
            match insn.op {
                Op::Branch(edge) => {
                    if edge == Edge::WorkLoop {
                        exec.poll.reset();
                    }
                    *self.budget -= u32::from(edge != Edge::Forward);
                    if mask != lanes || *self.budget == 0 {
                        break Some((mask, State::Ready));
                    }
                    pc = insn.immediate as usize;
                }
                Op::Collective(kind) => {
                    self.exchange
                        .deposit(&exec.registers, insn, mask)
                        .map_err(|fault| fault.at(insn.line))?;
                    if self.exchange.complete(mask, self.alive) != mask {
                        break Some((mask, State::AtCollective(kind)));
                    }
                    self.exchange.finish(
                        &mut exec.registers,
                        exec.function,
                        insn,
                        kind,
                        mask,
                        self.alive,
                    );
                    pc += 1;
                }
                Op::Barrier(barrier) => break Some((mask, State::AtBarrier(barrier))),
                _ => break Some((mask, State::Ready)),
            }
        };
        self.group.pc = pc;
        Ok(outcome)
    }
}
