//! Accesses to a multicast address. Each is made on the memory of every GPU in the address's team.
//!
//! Each GPU's sums begin with its own value, so two GPUs can get different bits. Under weak memory a
//! store reaches the GPUs at different times, and only a release and an acquire of system scope order a
//! multicast address with the other address of the same memory. fp8 and vectors of eight halves are not
//! simulated.

use super::access::{Addresses, Part};
use super::resolve::{Intent, Request};
use super::{Checked, Exec, Step};
use crate::code::{Insn, Operand};
use crate::fault::FaultKind;
use crate::lanes::{LANES, Lanes, first_lane};
use crate::memory::PageLock;
use crate::tally::Touch;
use crate::{Port, Span, Team};

/// The most bytes that a lane reduces.
const WIDEST: usize = 16;

impl Port<'_> {
    fn team(&mut self, address: u64) -> Result<&Team, String> {
        let known = self.teams.iter().position(|team| team.members[0].contains(address));
        let index = known.unwrap_or(self.teams.len());
        if known.is_none() {
            self.teams.push(self.memory.team(address)?);
        }
        Ok(&self.teams[index])
    }

    pub(super) fn member_span(&mut self, member: usize, address: u64) -> Result<Span, String> {
        let span = self.team(address)?.members.get(member).copied();
        span.ok_or_else(|| "the lanes use multicast objects of different teams".into())
    }
}

impl Exec<'_, '_> {
    /// An ordinary store to a multicast address reaches the whole team too, and NCCL relies on that.
    #[inline(always)]
    pub(super) fn is_multicast(&self, insn: &Insn, base: Operand, mask: u32) -> bool {
        (insn.access.multimem || self.port.has_multicast)
            && self.port.member.is_none()
            && (insn.access.multimem || {
                let address = self.registers.lane(base, first_lane(mask));
                self.port.memory.is_multicast(address.wrapping_add(insn.immediate))
            })
    }

    /// Counts the access, and gives the number of members that take part in it.
    fn enter_switch(
        &mut self,
        request: Request,
        addresses: &Addresses,
        mask: u32,
    ) -> Checked<usize> {
        self.count_fence(request.insn.access);
        let (lane, reduces) = (first_lane(mask), request.intent == Intent::Load);
        let illegal = |lane: usize, cause: String| {
            request.fault(FaultKind::IllegalAddress, lane, addresses[lane], &cause)
        };
        let team = self.port.team(addresses[lane]).map_err(|cause| illegal(lane, cause))?;
        let members = if reduces { team.reduced } else { team.members.len() };
        let Some(mut counter) = self.port.counter.take() else { return Ok(members) };
        for lane in Lanes(mask) {
            // The access itself reports a fault.
            let Ok(team) = self.port.team(addresses[lane]) else { break };
            let (address, size) = (addresses[lane] & !(request.size - 1), request.size);
            let touches = team.members.iter().map(|span| Touch { span, address, size });
            if reduces {
                *self.crossings = counter.reduce_in_switch(touches).max(*self.crossings);
            } else {
                counter.multicast(touches, *self.crossings);
            }
        }
        self.port.counter = Some(counter);
        Ok(members)
    }

    /// Makes `access` once for each member, with addresses that lead to that member's memory.
    fn on_members(
        &mut self,
        members: usize,
        mut access: impl FnMut(&mut Self, usize) -> Step,
    ) -> Step {
        let counter = self.port.counter.take();
        let outcome = (0..members).try_for_each(|member| {
            self.port.member = Some(member);
            access(self, member)
        });
        (self.port.member, self.port.counter) = (None, counter);
        outcome
    }

    /// Makes a store or an atomic, which `write` stands for, in all members' memory.
    #[inline(never)]
    pub(super) fn multicast(
        &mut self,
        request: Request,
        base: Operand,
        mask: u32,
        write: fn(&mut Self, Request, u32) -> Step,
    ) -> Step {
        let members = self.enter_switch(request, &self.addresses(request.insn, base), mask)?;
        self.on_members(members, |exec, _| {
            // The same atomic on the next member is no second turn of a wait.
            exec.poll.reset();
            write(exec, request, mask)
        })
    }

    /// `multimem.ld_reduce`. Operands: the results, the address, their size, and the operation's index.
    ///
    /// The operation takes what it has given so far, a member's value, and whether that member is the
    /// first and the last.
    pub fn load_reduce(&mut self, insn: &Insn, mask: u32) -> Step {
        let (results, inputs) = insn.operands.split_at(insn.results.into());
        let element = self.registers.lane(inputs[1], 0) as usize;
        let operation = &self.function.scalars[self.registers.lane(inputs[2], 0) as usize];
        let size = element * results.len();
        let request = Request { insn, intent: Intent::Load, size: size as u64 };
        let addresses = self.addresses(insn, inputs[0]);
        let watches = insn.access.strong
            && self.poll.before_load(insn.line, addresses[first_lane(mask)], mask)?;
        let members = self.enter_switch(request, &addresses, mask)?;
        let mut totals = [[0; 4]; LANES];
        self.on_members(members, |exec, member| {
            let (is_first, is_last) = (u64::from(member == 0), u64::from(member + 1 == members));
            let mut pending = mask;
            while pending != 0 {
                let part = exec.part(request, &addresses, pending)?;
                if watches {
                    exec.watch(&part, &addresses, request.size);
                }
                let mut raw = [0; WIDEST * LANES];
                exec.read_bytes(request, &part, &addresses, &mut raw)?;
                let scramble = part.region.span.scramble();
                for lane in Lanes(part.lanes) {
                    let values = raw[lane * size..][..size].chunks(element);
                    for (total, value) in totals[lane].iter_mut().zip(values) {
                        let mut word = scramble.to_le_bytes();
                        word[..element].copy_from_slice(value);
                        let value = u64::from_le_bytes(word) ^ scramble;
                        *total = operation([*total, value, is_first, is_last]);
                    }
                }
                pending &= !part.lanes;
            }
            Ok(())
        })?;
        for lane in Lanes(mask) {
            for (&result, total) in results.iter().zip(totals[lane]) {
                self.registers.set_lane(result, lane, total);
            }
        }
        self.acquire(insn.access);
        Ok(())
    }

    fn read_bytes(
        &mut self,
        request: Request,
        part: &Part,
        addresses: &Addresses,
        raw: &mut [u8],
    ) -> Checked<()> {
        if self.port.weak.is_some() {
            return self.read_weakly(request, part, addresses, raw);
        }
        let size = request.size as usize;
        loop {
            let version = part.lock.map(PageLock::settled);
            for lane in Lanes(part.lanes) {
                let source = part.region.pointer(lane, addresses[lane]);
                // SAFETY: the lane's access was checked against the region.
                unsafe {
                    source.copy_to_nonoverlapping(raw[lane * size..][..size].as_mut_ptr(), size)
                };
            }
            if part.lock.zip(version).is_none_or(|(lock, version)| lock.still_at(version)) {
                return Ok(());
            }
        }
    }
}
