//! What a warp does when none of its groups can run: lanes meet at collectives and barriers.

use super::{Arrival, Checked, Group, Launch, Pause, State, Warp, registers};
use crate::fault::{FaultKind, LaneFault};
use crate::lanes::{Lanes, first_lane};

impl Warp {
    /// Completes the collectives whose members have all arrived, and returns whether there were any.
    pub(super) fn finish_collectives(&mut self, launch: &Launch) -> Checked<bool> {
        let mut complete = 0;
        for group in
            self.groups.iter().filter(|group| matches!(group.state, State::AtCollective(_)))
        {
            let alike = self.groups.iter().filter(|other| other.state == group.state);
            complete |= self
                .exchange
                .complete(alike.fold(0, |lanes, other| lanes | other.lanes), self.alive);
        }
        for index in 0..self.groups.len() {
            let group = self.groups[index];
            let lanes = group.lanes & complete;
            if let State::AtCollective(kind) = group.state
                && lanes != 0
            {
                let function = self.function(launch, group.frame)?;
                let mut registers = registers(&mut self.registers[group.frame], function);
                self.exchange.finish(
                    &mut registers,
                    function,
                    &function.code[group.pc],
                    kind,
                    lanes,
                    self.alive,
                );
                self.groups[index].lanes &= !lanes;
                self.groups.push(Group { pc: group.pc + 1, lanes, state: State::Ready, ..group });
            }
        }
        self.groups.retain(|group| group.lanes != 0);
        Ok(complete != 0)
    }

    /// Why a warp with nothing to run has stopped.
    pub(super) fn pause(&mut self, launch: &Launch) -> Checked<Pause> {
        let Some(&first) = self.groups.first() else { return Ok(Pause::Exited) };
        if self.groups.iter().any(|group| matches!(group.state, State::Parked { .. })) {
            return Ok(Pause::Parked);
        }
        let misuse = |warp: &Self, group: &Group, cause: &str| {
            let cause = format!("{cause} ({})", warp.describe(launch));
            Err(LaneFault::new(FaultKind::IllegalInstruction, first_lane(group.lanes), cause)
                .at(warp.line(launch, group)))
        };
        let mut arrival: Option<Arrival> = None;
        for index in 0..self.groups.len() {
            let group = self.groups[index];
            let State::AtBarrier(barrier) = group.state else {
                let members = self.exchange.members(first_lane(group.lanes));
                return misuse(
                    self,
                    &group,
                    &format!(
                        "the lanes of member mask {members:#010x} never all arrive with that mask"
                    ),
                );
            };
            let function = self.function(launch, group.frame)?;
            let insn = &function.code[group.pc];
            let registers = registers(&mut self.registers[group.frame], function);
            let (numbers, counts) =
                (registers.read::<u32>(insn.operands[1]), registers.read::<u32>(insn.operands[2]));
            let lane = first_lane(group.lanes);
            let (number, count) = (numbers[lane], counts[lane]);
            let expected = barrier.counted.then_some(count);
            let warp = arrival.get_or_insert(Arrival {
                barrier,
                number,
                expected,
                threads: self.alive.count_ones(),
                votes: 0,
                crossings: self.crossings,
                line: insn.line,
            });
            warp.votes += (registers.predicate(insn.operands[3]) & group.lanes).count_ones();
            let differing = lanes_where!(|lane| (numbers[lane] != number) | (counts[lane] != count))
                & group.lanes;
            if differing != 0
                || (warp.barrier, warp.number, warp.expected) != (barrier, number, expected)
            {
                return misuse(self, &group, "the lanes of a warp wait at different barriers");
            }
            let same_function =
                self.frames[group.frame].function == self.frames[first.frame].function;
            if barrier.aligned && !(same_function && group.pc == first.pc) {
                return misuse(self, &group, "an aligned barrier in divergent code");
            }
        }
        self.poll.reset();
        Ok(arrival.map_or(Pause::Exited, Pause::Arrived))
    }

    /// Lets the warp go on from its barrier, with the result of the barrier's reduction if it has one.
    pub fn release(&mut self, launch: &Launch, result: Option<u32>) -> Checked<()> {
        for index in 0..self.groups.len() {
            let group = self.groups[index];
            if let Some(result) = result {
                let function = self.function(launch, group.frame)?;
                let mut registers = registers(&mut self.registers[group.frame], function);
                Lanes(group.lanes).for_each(|lane| {
                    registers.set_lane(function.code[group.pc].operands[0], lane, result.into())
                });
            }
            self.groups[index] = Group { pc: group.pc + 1, state: State::Ready, ..group };
        }
        Ok(())
    }
}
