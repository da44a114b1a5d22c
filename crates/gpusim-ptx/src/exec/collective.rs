//! Shuffles, votes and the other operations among the lanes of a member mask.
//!
//! Members may arrive at different times and at different instructions. Each leaves its value and its
//! mask in the warp's [`Exchange`], and takes its result once all have done so.

use super::Checked;
use crate::GARBAGE;
use crate::code::{Collective, Function, Insn};
use crate::fault::{FaultKind, LaneFault};
use crate::lanes::{LANES, Lanes, Registers, Word, first_lane};

#[derive(Default)]
pub(super) struct Exchange {
    values: [u64; LANES],
    members: [u32; LANES],
}

impl Exchange {
    #[inline(always)]
    pub fn deposit(&mut self, registers: &Registers, insn: &Insn, mask: u32) -> Checked<()> {
        let (values, members) =
            (registers.widened(insn.operands[2]), registers.read::<u32>(insn.operands[5]));
        let outsiders = mask & lanes_where!(|lane| members[lane] >> lane & 1 == 0);
        if outsiders != 0 {
            let lane = first_lane(outsiders);
            let cause =
                format!("lane {lane} is not in its own member mask {:#010x}", members[lane]);
            return Err(LaneFault::new(FaultKind::IllegalInstruction, lane, cause));
        }
        self.values = u64::blend(mask, &values, &self.values);
        self.members = u32::blend(mask, members, &self.members);
        Ok(())
    }

    /// Those of the `arrived` lanes whose living members have all arrived with the same mask.
    #[inline(always)]
    pub fn complete(&self, arrived: u32, alive: u32) -> u32 {
        let (mut pending, mut complete) = (arrived, 0);
        while pending != 0 {
            let members = self.members[first_lane(pending)];
            let agreeing = pending & lanes_where!(|lane| self.members[lane] == members);
            if agreeing == members & alive {
                complete |= agreeing;
            }
            pending &= !agreeing;
        }
        complete
    }

    pub fn members(&self, lane: usize) -> u32 {
        self.members[lane]
    }

    /// Writes the results of the lanes in `mask`, whose operations are [`Self::complete`].
    #[inline(always)]
    pub fn finish(
        &self,
        registers: &mut Registers,
        function: &Function,
        insn: &Insn,
        kind: Collective,
        mask: u32,
        alive: u32,
    ) {
        let [result, flag, _, selector, segments, ..] = insn.operands;
        let members = |lane: usize| self.members[lane] & alive;
        let votes = || lanes_where!(|lane| self.values[lane] != 0);
        let mut words = [0_u32; LANES];
        let mut flags = 0;
        match kind {
            Collective::Sync => return,
            Collective::All | Collective::Any | Collective::Uniform => {
                let votes = votes();
                let all = lanes_where!(|lane| members(lane) & !votes == 0);
                let any = lanes_where!(|lane| members(lane) & votes != 0);
                let outcome = match kind {
                    Collective::All => all,
                    Collective::Any => any,
                    _ => all | !any,
                };
                return registers.write_predicate(result, outcome, mask);
            }
            Collective::Ballot => {
                let votes = votes();
                words = self.members.map(|members| members & alive & votes);
            }
            Collective::MatchAny | Collective::MatchAll => {
                for lane in Lanes(mask) {
                    let equal = members(lane)
                        & lanes_where!(|other| self.values[other] == self.values[lane]);
                    let all = equal == members(lane);
                    words[lane] = if all || kind == Collective::MatchAny { equal } else { 0 };
                    flags |= u32::from(all) << lane;
                }
            }
            Collective::Elect => {
                words = self.members.map(|members| (members & alive).trailing_zeros());
                flags = lanes_where!(|lane| words[lane] == lane as u32);
            }
            Collective::Reduce => {
                let fold = &function.scalars[insn.immediate as usize];
                for lane in Lanes(mask) {
                    let values = Lanes(members(lane)).map(|member| self.values[member]);
                    words[lane] = values.reduce(|x, y| fold([x, y, 0, 0])).unwrap_or(0) as u32;
                }
            }
            _ => {
                let (selectors, segments) =
                    (registers.read::<u32>(selector), registers.read::<u32>(segments));
                for lane in Lanes(mask) {
                    let source = shuffle_source(kind, lane as u32, selectors[lane], segments[lane]);
                    flags |= u32::from(source.is_some()) << lane;
                    let source = source.unwrap_or(lane);
                    let takes_part = members(lane) >> source & 1 != 0;
                    words[lane] = if takes_part {
                        self.values[source] as u32
                    } else {
                        u32::from_ne_bytes([GARBAGE; 4])
                    };
                }
            }
        }
        registers.write(result, &words, mask);
        registers.write_predicate(flag, flags, mask);
    }
}

/// The lane that `lane` reads from, unless that is outside its segment.
#[inline(always)]
fn shuffle_source(kind: Collective, lane: u32, selector: u32, segments: u32) -> Option<usize> {
    let (selector, clamp, segment_mask) = (selector % 32, segments % 32, (segments >> 8) % 32);
    let bound = (lane & segment_mask) | (clamp & !segment_mask);
    let source = match kind {
        Collective::ShuffleUp => {
            return lane
                .checked_sub(selector)
                .filter(|&source| source >= bound)
                .map(|source| source as usize);
        }
        Collective::ShuffleDown => lane + selector,
        Collective::ShuffleButterfly => lane ^ selector,
        _ => (lane & segment_mask) | (selector & !segment_mask),
    };
    (source <= bound).then_some(source as usize)
}
