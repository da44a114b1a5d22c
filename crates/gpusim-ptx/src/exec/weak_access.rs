//! A warp's access to global memory when that is [`crate::WeakMemory`]: line by line.

use super::access::{Addresses, Part};
use super::resolve::Request;
use super::{Checked, Exec};
use crate::code::Access;
use crate::fault::FaultKind;
use crate::lanes::{Lanes, first_lane};
use crate::weak::{ByteMask, Bytes, EndlessPoll, LINE, Line, Outlook, Store};

/// The lanes of a part that access one line.
struct Share {
    line: Line,
    lanes: u32,
    mask: ByteMask,
}

fn offset(address: u64) -> usize {
    address as usize % LINE
}

impl<'m> Exec<'_, 'm> {
    fn outlook(&mut self) -> &mut Outlook<'m> {
        self.port.weak.as_mut().expect("memory is weak")
    }

    fn line(&self, part: &Part, address: u64) -> Line {
        let span = &part.region.span;
        Line {
            bytes: part.region.pointer(0, address).wrapping_sub(offset(address)),
            lock: self.port.locks.of(span, address),
            home: span.home.bit(),
            arrives_whole: span.whole_lines,
        }
    }

    /// Removes from `pending` the lanes that access the same line as its first.
    fn share(
        &self,
        part: &Part,
        addresses: &Addresses,
        size: usize,
        pending: &mut u32,
    ) -> Option<Share> {
        let first = addresses[Lanes(*pending).next()?];
        let lanes = *pending & lanes_where!(|lane| addresses[lane] ^ first < LINE as u64);
        *pending &= !lanes;
        let element = ByteMask::MAX >> (LINE - size);
        let mask = Lanes(lanes).fold(0, |mask, lane| mask | element << offset(addresses[lane]));
        Some(Share { line: self.line(part, first), lanes, mask })
    }

    /// `raw` has room for each lane's bytes.
    pub(super) fn read_weakly(
        &mut self,
        request: Request,
        part: &Part,
        addresses: &Addresses,
        raw: &mut [u8],
    ) -> Checked<()> {
        let (size, mut pending) = (request.size as usize, part.lanes);
        while let Some(Share { line, lanes, mask }) =
            self.share(part, addresses, size, &mut pending)
        {
            let loaded = self.outlook().load(&line, mask, request.insn.access.scope);
            let bytes = loaded.map_err(|EndlessPoll| {
                let cause = "it polls with a plain load or too narrow a scope, and need never see the new value";
                request.fault(FaultKind::EndlessPoll, first_lane(lanes), addresses[first_lane(lanes)], cause)
            })?;
            for lane in Lanes(lanes) {
                raw[lane * size..][..size]
                    .copy_from_slice(&bytes[offset(addresses[lane])..][..size]);
            }
        }
        Ok(())
    }

    pub(super) fn write_weakly(
        &mut self,
        request: Request,
        part: &Part,
        addresses: &Addresses,
        raw: &[u8],
    ) {
        let (size, mut pending) = (request.size as usize, part.lanes);
        while let Some(Share { line, lanes, mask }) =
            self.share(part, addresses, size, &mut pending)
        {
            let mut bytes: Bytes = [0; LINE];
            for lane in Lanes(lanes) {
                bytes[offset(addresses[lane])..][..size]
                    .copy_from_slice(&raw[lane * size..][..size]);
            }
            self.outlook().store(Store {
                line,
                bytes,
                mask,
                is_strong: request.insn.access.strong,
            });
        }
    }

    pub(super) fn write_through(&mut self, part: &Part) {
        let line = self.line(part, part.address);
        self.outlook().write_through(&line);
    }

    /// Comes before a store, atomic or fence.
    pub fn release(&mut self, access: Access) {
        if let Some(outlook) = &mut self.port.weak
            && access.releases
        {
            outlook.release(access.scope);
        }
    }

    /// Comes after a load, atomic or fence.
    pub fn acquire(&mut self, access: Access) {
        if let Some(outlook) = &mut self.port.weak
            && access.acquires
        {
            outlook.acquire(access.scope);
        }
    }
}
