//! Loads, stores and atomics. Unless memory is weak, every byte of it is read and written here.
//!
//! A warp's access is split into parts that each lie in one region. A strong access is further split by
//! page and takes that page's lock, so that no other warp, in any process, sees a part of a line.

use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering, fence};

use bytemuck::Zeroable;

use super::poll::Watch;
use super::resolve::{Intent, Region, Request};
use super::{Checked, Exec, Step};
use crate::code::{Insn, Operand, Scope};
use crate::fault::FaultKind;
use crate::lanes::{LANES, Lane, Lanes, first_lane};
use crate::memory::PageLock;
use crate::{Home, PageLocks};

pub(super) type Addresses = [u64; LANES];

/// Lanes whose accesses are all aligned, permitted and within `region`.
pub(super) struct Part<'m> {
    pub region: Region,
    pub lanes: u32,
    /// The address of the first lane.
    pub address: u64,
    pub lock: Option<&'m PageLock>,
}

impl Part<'_> {
    /// Whether all 32 lanes access adjacent elements, and nobody can watch the order in which they do.
    #[inline(always)]
    fn is_contiguous(&self, addresses: &Addresses, size: u64) -> bool {
        let host_may_watch = self.lock.is_some() && self.region.span.home == Home::Host;
        self.lanes == !0 && self.region.lane_stride == 0 && !host_may_watch && {
            let mut deviation = 0;
            for (lane, address) in addresses.iter().enumerate() {
                deviation |= address ^ (self.address + lane as u64 * size);
            }
            deviation == 0
        }
    }
}

#[inline(always)]
fn scramble_of<T: Lane>(region: &Region) -> T::Word {
    let bytes = region.span.scramble().to_ne_bytes();
    // The byte is positive, so the extension of a scrambled value differs only in the value's own bits.
    bytemuck::pod_read_unaligned::<T>(&bytes[..size_of::<T>()]).to_word()
}

impl<'m> Exec<'_, 'm> {
    #[inline(always)]
    pub(super) fn addresses(&self, insn: &Insn, base: Operand) -> Addresses {
        let mut addresses = self.registers.widened(base);
        for address in &mut addresses {
            *address = address.wrapping_add(insn.immediate);
        }
        addresses
    }

    /// The part that holds the first of the `pending` lanes.
    #[inline(always)]
    pub(super) fn part(
        &mut self,
        request: Request,
        addresses: &Addresses,
        pending: u32,
    ) -> Checked<Part<'m>> {
        let address = addresses[first_lane(pending)];
        let region = self.region(request, first_lane(pending), address)?;
        let (mut start, mut end) = (region.span.start, region.span.start + region.span.len);
        let mut lock = None;
        if request.insn.access.strong && region.span.home != Home::Block {
            let page = address - address % PageLocks::PAGE;
            (start, end) = (start.max(page), end.min(page + PageLocks::PAGE));
            lock = Some(self.port.locks.of(&region.span, address));
        }
        let (last_offset, misalignment) = (end - start - request.size, request.size - 1);
        let fits = lanes_where!(|lane| (addresses[lane].wrapping_sub(start) <= last_offset)
            & (addresses[lane] & misalignment == 0));
        Ok(Part { region, lanes: pending & fits, address, lock })
    }

    #[cold]
    pub(super) fn watch(&mut self, part: &Part, addresses: &Addresses, size: u64) {
        let of_lanes = || Lanes(part.lanes).map(|lane| addresses[lane]);
        let (low, high) =
            (of_lanes().min().unwrap_or(part.address), of_lanes().max().unwrap_or(part.address));
        let watch = match (part.region.span.home, part.lock) {
            _ if part.region.lane_stride != 0 => return self.poll.reset(),
            (Home::Device { .. }, Some(lock)) if low != high => {
                Watch::Page { lock, version: lock.settled() }
            }
            // SAFETY: the lanes' accesses are in the span, which lasts as long as the block or the generation.
            _ => unsafe { Watch::bytes(part.region.pointer(0, low), (high - low + size) as usize) },
        };
        self.poll.watch(watch, part.region.span.home.bit());
    }

    /// Operands: `N` results, then the address.
    #[inline(always)]
    pub fn load<T: Lane, const N: usize>(&mut self, insn: &Insn, mask: u32) -> Step {
        self.count(Request::of::<[T; N]>(insn, Intent::Load), insn.operands[N], mask);
        if self.port.weak.is_some() {
            self.load_weakly::<T, N>(insn, mask)
        } else {
            self.load_as::<T, N, false>(insn, mask)
        }
    }

    /// Out of line, so that it costs ordinary memory one branch.
    #[inline(never)]
    fn load_weakly<T: Lane, const N: usize>(&mut self, insn: &Insn, mask: u32) -> Step {
        self.load_as::<T, N, true>(insn, mask)?;
        self.acquire(insn.access);
        Ok(())
    }

    #[inline(always)]
    fn load_as<T: Lane, const N: usize, const WEAK: bool>(
        &mut self,
        insn: &Insn,
        mask: u32,
    ) -> Step {
        let request = Request::of::<[T; N]>(insn, Intent::Load);
        let addresses = self.addresses(insn, insn.operands[N]);
        let first = addresses[first_lane(mask)];
        let watches = insn.access.strong && self.poll.before_load(insn.line, first, mask)?;

        let is_uniform = insn.operands[N].is_constant()
            || lanes_where!(|lane| addresses[lane] != first) & mask == 0;
        if is_uniform && (N == 1 || !insn.access.strong) {
            let region = self.region(request, first_lane(mask), first)?;
            if region.lane_stride == 0 && (!WEAK || region.span.home == Home::Block) {
                if watches {
                    self.watch(
                        &Part { region, lanes: mask, address: first, lock: None },
                        &addresses,
                        request.size,
                    );
                }
                for element in 0..N {
                    // SAFETY: the access was checked against the region.
                    let value = unsafe {
                        region.pointer(0, first).cast::<T>().add(element).read_volatile()
                    };
                    self.registers.write(
                        insn.operands[element],
                        &[value.to_word() ^ scramble_of::<T>(&region); LANES],
                        mask,
                    );
                }
                // Gives every load the strength of an acquire.
                fence(Ordering::Acquire);
                return Ok(());
            }
        }

        let mut pending = mask;
        while pending != 0 {
            let part = self.part(request, &addresses, pending)?;
            if watches {
                self.watch(&part, &addresses, request.size);
            }
            let is_contiguous = part.is_contiguous(&addresses, request.size);
            let mut raw = [[T::zeroed(); N]; LANES];
            loop {
                if WEAK && part.region.span.home != Home::Block {
                    self.read_weakly(
                        request,
                        &part,
                        &addresses,
                        bytemuck::cast_slice_mut(raw.as_flattened_mut()),
                    )?;
                    break;
                }
                let version = part.lock.map(PageLock::settled);
                // SAFETY: the lanes' accesses were checked against the region.
                unsafe {
                    if is_contiguous {
                        raw = part.region.pointer(0, part.address).cast::<[[T; N]; LANES]>().read();
                    } else {
                        read_lanes(&part, &addresses, &mut raw);
                    }
                }
                if part.lock.zip(version).is_none_or(|(lock, version)| lock.still_at(version)) {
                    break;
                }
            }
            let scramble = scramble_of::<T>(&part.region);
            for element in 0..N {
                let mut words = [T::Word::zeroed(); LANES];
                for (word, raw) in words.iter_mut().zip(&raw) {
                    *word = raw[element].to_word() ^ scramble;
                }
                self.registers.write(insn.operands[element], &words, part.lanes);
            }
            pending &= !part.lanes;
        }
        Ok(())
    }

    /// Operands: `N` values, then the address.
    #[inline(always)]
    pub fn store<T: Lane, const N: usize>(&mut self, insn: &Insn, mask: u32) -> Step {
        let request = Request::of::<[T; N]>(insn, Intent::Store);
        if self.is_multicast(insn, insn.operands[N], mask) {
            return self.multicast(request, insn.operands[N], mask, |exec, request, mask| {
                exec.store::<T, N>(request.insn, mask)
            });
        }
        self.count(request, insn.operands[N], mask);
        if self.port.weak.is_some() {
            self.store_weakly::<T, N>(insn, mask)
        } else {
            self.store_as::<T, N, false>(insn, mask)
        }
    }

    #[inline(never)]
    fn store_weakly<T: Lane, const N: usize>(&mut self, insn: &Insn, mask: u32) -> Step {
        self.release(insn.access);
        self.store_as::<T, N, true>(insn, mask)
    }

    #[inline(always)]
    fn store_as<T: Lane, const N: usize, const WEAK: bool>(
        &mut self,
        insn: &Insn,
        mask: u32,
    ) -> Step {
        let request = Request::of::<[T; N]>(insn, Intent::Store);
        let addresses = self.addresses(insn, insn.operands[N]);
        let mut pending = mask;
        while pending != 0 {
            let part = self.part(request, &addresses, pending)?;
            let scramble = scramble_of::<T>(&part.region);
            let values: [&[T::Word; LANES]; N] =
                std::array::from_fn(|element| self.registers.read(insn.operands[element]));
            let mut raw = [[T::zeroed(); N]; LANES];
            for (lane, raw) in raw.iter_mut().enumerate() {
                for element in 0..N {
                    raw[element] = T::from_word(values[element][lane] ^ scramble);
                }
            }
            if part.region.lane_stride == 0 {
                self.poll.reset();
            }
            pending &= !part.lanes;
            if part.region.span.loses_stores {
                continue;
            }
            if WEAK && part.region.span.home != Home::Block {
                self.write_weakly(
                    request,
                    &part,
                    &addresses,
                    bytemuck::cast_slice(raw.as_flattened()),
                );
                continue;
            }
            let is_contiguous = part.is_contiguous(&addresses, request.size);
            if let Some(lock) = part.lock {
                lock.lock();
            }
            // SAFETY: the lanes' accesses were checked against the region.
            unsafe {
                if is_contiguous {
                    part.region.pointer(0, part.address).cast::<[[T; N]; LANES]>().write(raw);
                } else {
                    write_lanes(&part, &addresses, &raw);
                }
            }
            if let Some(lock) = part.lock {
                lock.unlock();
                self.port.written |= part.region.span.home.bit();
            }
        }
        Ok(())
    }

    /// Operands: the old value, two arguments, the address, and the index of the scalar operation.
    pub fn atomic(&mut self, insn: &Insn, mask: u32, size: u64) -> Step {
        let request = Request { insn, intent: Intent::Atomic, size };
        let [result, x, y, base, operation, ..] = insn.operands;
        if insn.access.multimem && self.port.member.is_none() {
            return self.multicast(request, base, mask, |exec, request, mask| {
                exec.atomic(request.insn, mask, request.size)
            });
        }
        let operation = &self.function.scalars[self.registers.lane(operation, 0) as usize];
        let addresses = self.addresses(insn, base);
        // An atomic that changes nothing, like a failed attempt to take a lock, is a poll.
        let watches = self.poll.before_load(insn.line, addresses[first_lane(mask)], mask)?;
        let mut changed = false;
        self.count(request, base, mask);
        self.release(insn.access);
        for lane in Lanes(mask) {
            let part = self.part(request, &addresses, 1 << lane)?;
            if part.region.lane_stride != 0 {
                return Err(request
                    .fault(
                        FaultKind::IllegalAddress,
                        lane,
                        part.address,
                        "local memory has no atomics",
                    )
                    .into());
            }
            let is_weak = self.port.weak.is_some() && part.region.span.home != Home::Block;
            if is_weak {
                self.write_through(&part, insn.access.scope);
            }
            if watches {
                self.watch(&part, &addresses, size);
            }
            let (x, y) = (self.registers.lane(x, lane), self.registers.lane(y, lane));
            if is_weak && insn.access.scope < Scope::System {
                let (old, is_new) =
                    self.update_weakly(request, &part, |old| operation([old, x, y, 0]))?;
                changed |= is_new;
                self.registers.set_lane(result, lane, old);
                continue;
            }
            let (pointer, scramble) =
                (part.region.pointer(0, part.address), part.region.span.scramble());
            macro_rules! update {
                ($atomic:ty, $word:ty) => {{
                    let unscramble = |raw: $word| u64::from(raw ^ scramble as $word);
                    let change = |raw| {
                        Some((operation([unscramble(raw), x, y, 0]) ^ scramble) as $word)
                            .filter(|&new| new != raw)
                    };
                    // SAFETY: the access was checked against the region, and is aligned.
                    let cell = unsafe { <$atomic>::from_ptr(pointer.cast()) };
                    // As strong as the strongest ordering that PTX has.
                    cell.fetch_update(Ordering::SeqCst, Ordering::SeqCst, change)
                        .map(unscramble)
                        .map_err(unscramble)
                }};
            }
            let outcome = match size {
                2 => update!(AtomicU16, u16),
                4 => update!(AtomicU32, u32),
                _ => update!(AtomicU64, u64),
            };
            if let (Ok(_), Some(lock)) = (outcome, part.lock) {
                // Wakes the warps that watch the whole page.
                lock.lock();
                lock.unlock();
                self.port.written |= part.region.span.home.bit();
            }
            changed |= outcome.is_ok();
            self.registers.set_lane(result, lane, outcome.unwrap_or_else(|old| old));
        }
        self.acquire(insn.access);
        if changed {
            self.poll.reset();
        }
        Ok(())
    }
}

// A host thread takes no lock. Reading downwards and writing upwards still ensures that whoever sees a
// flag also sees the data below it.

/// # Safety
/// `part` must have been checked for accesses of `[T; N]` at these addresses.
#[inline(always)]
unsafe fn read_lanes<T: Lane, const N: usize>(
    part: &Part,
    addresses: &Addresses,
    raw: &mut [[T; N]; LANES],
) {
    for lane in Lanes(part.lanes.reverse_bits()).map(|reversed| LANES - 1 - reversed) {
        let source = part.region.pointer(lane, addresses[lane]).cast::<T>();
        for element in (0..N).rev() {
            // SAFETY: the caller's promise.
            raw[lane][element] = unsafe { source.add(element).read_volatile() };
        }
    }
}

/// # Safety
/// As for [`read_lanes`].
#[inline(always)]
unsafe fn write_lanes<T: Lane, const N: usize>(
    part: &Part,
    addresses: &Addresses,
    raw: &[[T; N]; LANES],
) {
    for lane in Lanes(part.lanes) {
        let target = part.region.pointer(lane, addresses[lane]).cast::<T>();
        for (element, &value) in raw[lane].iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { target.add(element).write_volatile(value) };
        }
    }
}
