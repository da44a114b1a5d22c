//! Calls and returns. Lanes that make the same call share its frame, whenever they make it.

use super::{Checked, Frame, Group, Pool, State, Surroundings, Warp};
use crate::Param;
use crate::code::{Function, Insn};
use crate::fault::{FaultKind, LaneFault};
use crate::lanes::{Lanes, first_lane};
use crate::types::Space;

impl Warp {
    /// Starts `lanes` at the top of a function, and returns their frame.
    pub(super) fn enter(
        &mut self,
        around: &mut Surroundings,
        callee: usize,
        caller: Option<(usize, usize)>,
        lanes: u32,
    ) -> Checked<usize> {
        let function = around.launch.module.function(callee)?;
        let shared = self.frames.iter().position(|frame| {
            frame.lanes != 0 && (frame.function, frame.caller) == (callee, caller)
        });
        let index = shared.unwrap_or_else(|| {
            let index =
                self.frames.iter().position(|frame| frame.lanes == 0).unwrap_or_else(|| {
                    self.frames.push(Frame::default());
                    self.registers.push(Default::default());
                    self.frames.len() - 1
                });
            let depth = caller.map_or(0, |(frame, _)| self.frames[frame].depth + 1);
            let (registers, local) = around.pool.take(function);
            self.frames[index] = Frame {
                function: callee,
                caller,
                depth,
                lanes: 0,
                local,
                local_bytes: function.local_bytes,
            };
            self.registers[index] = registers;
            index
        });
        self.frames[index].lanes |= lanes;
        self.groups.push(Group { frame: index, pc: 0, lanes, state: State::Ready });
        Ok(index)
    }

    pub(super) fn call(
        &mut self,
        around: &mut Surroundings,
        function: &Function,
        insn: &Insn,
        group: Group,
    ) -> Checked<()> {
        self.poll.reset();
        let module = &around.launch.module;
        let site = &function.call_sites[insn.immediate as usize];
        for (address, lanes) in self.by_value(function, insn, group) {
            let fault = |kind, cause: String| Err(LaneFault::new(kind, first_lane(lanes), cause));
            let index = address.wrapping_sub(Space::FUNCTION_WINDOW) as usize;
            let Some(callee) = module.functions.get(index).filter(|callee| !callee.is_kernel)
            else {
                return fault(
                    FaultKind::IllegalInstruction,
                    format!("call of {address:#x}, which is not a function"),
                );
            };
            if callee.name == "__assertfail" {
                return fault(FaultKind::Assert, "an assertion failed".into());
            }
            let same_sizes = |ours: &[Param], theirs: &[Param]| {
                ours.iter().map(|param| param.size).eq(theirs.iter().map(|param| param.size))
            };
            if !same_sizes(&site.arguments, &callee.params)
                || !same_sizes(&site.results, &callee.results)
            {
                return fault(
                    FaultKind::IllegalInstruction,
                    format!("the call does not match the signature of `{}`", callee.name),
                );
            }
            let mut callers = std::iter::successors(Some(group.frame), |&frame| {
                Some(self.frames[frame].caller?.0)
            });
            if callers.any(|frame| self.frames[frame].function == index) {
                return fault(FaultKind::Unsupported, format!("`{}` is recursive", callee.name));
            }
            let frame = self.enter(around, index, Some((group.frame, group.pc)), lanes)?;
            self.pass(lanes, (group.frame, &site.arguments), (frame, &callee.params));
        }
        Ok(())
    }

    pub(super) fn leave(&mut self, around: &mut Surroundings, group: Group) -> Checked<()> {
        let Frame { function: callee, caller: Some((frame, pc)), .. } = self.frames[group.frame]
        else {
            self.exit(around.pool, group.lanes);
            return Ok(());
        };
        let caller = self.function(around.launch, frame)?;
        let site = &caller.call_sites[caller.code[pc].immediate as usize];
        self.pass(
            group.lanes,
            (group.frame, &around.launch.module.functions[callee].results),
            (frame, &site.results),
        );
        self.vacate(around.pool, group.frame, group.lanes);
        self.groups.push(Group { frame, pc: pc + 1, ..group });
        Ok(())
    }

    pub(super) fn exit(&mut self, pool: &mut Pool, lanes: u32) {
        self.alive &= !lanes;
        (0..self.frames.len()).for_each(|frame| self.vacate(pool, frame, lanes));
    }

    fn vacate(&mut self, pool: &mut Pool, index: usize, lanes: u32) {
        let frame = &mut self.frames[index];
        if frame.lanes != 0 && frame.lanes & !lanes == 0 {
            pool.give(&mut self.registers[index], frame);
        }
        frame.lanes &= !lanes;
    }

    /// Copies parameters from one frame's local memory to another's.
    fn pass(
        &mut self,
        lanes: u32,
        (from, sources): (usize, &[Param]),
        (to, targets): (usize, &[Param]),
    ) {
        let [from, to] =
            self.frames.get_disjoint_mut([from, to]).expect("a frame does not call itself");
        for lane in Lanes(lanes) {
            let (from, to) = (from.local_of(lane), to.local_of(lane));
            for (source, target) in sources.iter().zip(targets) {
                to[target.range()].copy_from_slice(&from[source.range()]);
            }
        }
    }
}
