//! Tells a [`crate::Tally`], if there is one, of a warp's accesses and fences.

use super::Exec;
use super::resolve::{Intent, Request};
use crate::Home;
use crate::code::{Access, Operand, Scope};
use crate::lanes::Lanes;
use crate::tally::Touch;

impl Exec<'_, '_> {
    /// Comes before the access, which may overwrite its own address.
    #[inline(always)]
    pub(super) fn count(&mut self, request: Request, base: Operand, mask: u32) {
        if self.port.counter.is_some() {
            self.count_lanes(request, base, mask);
        }
    }

    #[cold]
    fn count_lanes(&mut self, request: Request, base: Operand, mask: u32) {
        let addresses = self.addresses(request.insn, base);
        self.count_fence(request.insn.access);
        let mut previous = None;
        for lane in Lanes(mask) {
            let address = addresses[lane];
            // Neighbouring lanes with one address make one access.
            if previous.replace(address) == Some(address) {
                continue;
            }
            // The access itself reports a fault.
            let Ok(region) = self.region(request, lane, address) else { return };
            let Some(counter) = &mut self.port.counter else { return };
            if region.span.home == Home::Block {
                continue;
            }
            let touch = Touch { span: &region.span, address, size: request.size };
            if request.intent != Intent::Store {
                *self.crossings = counter.load(touch).max(*self.crossings);
            }
            if request.intent != Intent::Load {
                counter.store(touch, *self.crossings);
            }
        }
    }

    pub fn count_fence(&mut self, access: Access) {
        if let Some(counter) = &mut self.port.counter
            && access.releases
            && access.scope == Scope::System
        {
            counter.counts().system_fences += 1;
        }
    }
}
