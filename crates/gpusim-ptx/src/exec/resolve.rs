//! From a generic address to checked bytes.

use super::{Checked, Exec, LOCAL_SLOT};
use crate::code::Insn;
use crate::fault::{FaultKind, LaneFault};
use crate::module::SHARED_SLOT;
use crate::types::Space;
use crate::{Home, Span};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Intent {
    Load,
    Store,
    Atomic,
}

/// One memory instruction, as far as its checks are concerned.
#[derive(Clone, Copy)]
pub(super) struct Request<'i> {
    pub insn: &'i Insn,
    pub intent: Intent,
    pub size: u64,
}

impl<'i> Request<'i> {
    #[inline(always)]
    pub fn of<Value>(insn: &'i Insn, intent: Intent) -> Self {
        Self { insn, intent, size: size_of::<Value>() as u64 }
    }

    #[cold]
    pub fn fault(self, kind: FaultKind, lane: usize, address: u64, cause: &str) -> Box<LaneFault> {
        let intent = match self.intent {
            Intent::Load => "load",
            Intent::Store => "store",
            Intent::Atomic => "atomic",
        };
        LaneFault::new(kind, lane, format!("{}-byte {intent} at {address:#x}: {cause}", self.size))
    }
}

/// A span, and the distance between the lanes' copies of it (only local memory has one).
#[derive(Clone, Copy)]
pub(super) struct Region {
    pub span: Span,
    pub lane_stride: usize,
}

impl Region {
    fn in_block(start: u64, bytes: *mut u8, len: usize, writable: bool) -> Self {
        Self {
            span: Span {
                start,
                len: len as u64,
                bytes,
                home: Home::Block,
                writable,
                atomics: true,
                whole_lines: true,
                loses_stores: false,
            },
            lane_stride: 0,
        }
    }

    /// Valid if the address is in the span.
    #[inline(always)]
    pub fn pointer(&self, lane: usize, address: u64) -> *mut u8 {
        self.span
            .bytes
            .wrapping_add(address.wrapping_sub(self.span.start) as usize + lane * self.lane_stride)
    }
}

impl Exec<'_, '_> {
    /// The region that one lane accesses, if the access is aligned, in bounds and permitted.
    #[inline(always)]
    pub(super) fn region(
        &mut self,
        request: Request,
        lane: usize,
        address: u64,
    ) -> Checked<Region> {
        let illegal = |cause: &str| request.fault(FaultKind::IllegalAddress, lane, address, cause);
        if address & (request.size - 1) != 0 {
            return Err(request.fault(
                FaultKind::MisalignedAddress,
                lane,
                address,
                "misaligned address",
            ));
        }
        let (space, stated) = (Space::of(address), request.insn.access.space);
        if stated != space && stated != Space::Generic {
            return Err(illegal(&format!("not an address in the {stated:?} state space")));
        }
        let region = match space {
            Space::Param => Region::in_block(
                space.window(),
                self.block.params.bytes().as_mut_ptr(),
                self.launch.params.len(),
                false,
            ),
            Space::Shared => {
                let offset = address - space.window();
                let (bytes, len) =
                    self.block.variable(self.launch, (offset / SHARED_SLOT) as usize);
                Region::in_block(address - offset % SHARED_SLOT, bytes, len, true)
            }
            Space::Local => self
                .local_region(address)
                .ok_or_else(|| illegal("not in the local memory of an active call"))?,
            _ => Region {
                span: self.global_span(address).map_err(|cause| illegal(&cause))?,
                lane_stride: 0,
            },
        };
        let Span { start, len, writable, atomics, .. } = region.span;
        if address - start + request.size > len {
            return Err(illegal(&format!(
                "out of bounds of the {len} bytes of {space:?} memory at {start:#x}"
            )));
        }
        match request.intent {
            Intent::Store | Intent::Atomic if !writable => Err(illegal("the memory is read-only")),
            Intent::Atomic if !atomics => {
                Err(illegal("the link to this memory has no atomic operations"))
            }
            _ => Ok(region),
        }
    }

    #[inline]
    fn global_span(&mut self, address: u64) -> Result<Span, String> {
        if let Some(member) = self.port.member {
            return self.port.member_span(member, address);
        }
        let recent = &mut self.port.recent;
        if let Some(span) = recent.iter().rev().find(|span| span.contains(address)) {
            return Ok(*span);
        }
        if recent.len() == 32 {
            recent.clear();
        }
        let span = self.port.memory.resolve(address)?;
        assert!(span.contains(address), "the span that was resolved holds the address");
        recent.push(span);
        Ok(span)
    }

    #[inline]
    fn local_region(&mut self, address: u64) -> Option<Region> {
        let slot = (address - Space::Local.window()) / LOCAL_SLOT;
        let mut index = self.frame;
        while self.frames[index].function as u64 + 1 != slot {
            index = self.frames[index].caller?.0;
        }
        let frame = &mut self.frames[index];
        let region = Region::in_block(
            address - address % LOCAL_SLOT,
            frame.local.bytes().as_mut_ptr(),
            frame.local_bytes,
            true,
        );
        Some(Region { lane_stride: frame.local_bytes, ..region })
    }
}
