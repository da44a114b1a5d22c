//! Arithmetic on floats narrower than `f32`, by way of `f32`.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use super::element::Element;
use super::prefetch::{AHEAD_BYTES, LINE_BYTES, fetch};

/// One or more such floats, side by side.
pub trait Narrow: Copy {
    /// An array with an `f32` for each.
    type Wide: Copy + Default + AsRef<[f32]> + AsMut<[f32]>;
    const LANES: usize = size_of::<Self::Wide>() / size_of::<f32>();

    /// The largest finite value.
    fn largest() -> f32;
    /// The float in the low bits, in every lane.
    fn splat(bits: u64) -> Self;
    fn widen(self) -> Self::Wide;
    /// Rounds to nearest, ties to even. Any NaN becomes the one with every bit set but the sign.
    fn narrow(wide: Self::Wide) -> Self;
    /// Does as [`Self::narrow`], but infinity stays infinite even in a type that saturates.
    #[inline(always)]
    fn narrow_keeping_infinity(wide: Self::Wide) -> Self {
        Self::narrow(wide)
    }
}

/// An `f32` has over twice the bits of these types, so rounding to it first changes no result.
#[inline(always)]
fn compute<T: Narrow>(a: T, b: T, function: impl Fn(f32, f32) -> f32) -> T {
    let (mut a, b) = (a.widen(), b.widen());
    for (a, &b) in a.as_mut().iter_mut().zip(b.as_ref()) {
        *a = function(*a, b);
    }
    T::narrow(a)
}

impl<T: Narrow> Element for T {
    #[inline(always)]
    fn from_low_bits(bits: u64) -> Self {
        Self::splat(bits)
    }
    #[inline(always)]
    fn sum(self, other: Self) -> Self {
        compute(self, other, |a, b| a + b)
    }
    #[inline(always)]
    fn prod(self, other: Self) -> Self {
        compute(self, other, |a, b| a * b)
    }
}

/// An [`Absorb`](super::Absorb) by `function`. Returns how many partial results it covered.
#[inline(always)]
pub unsafe fn absorb<T: Narrow>(
    partials: &mut [f32],
    src: *const u8,
    function: impl Fn(f32, f32) -> f32,
) -> usize {
    // SAFETY: the caller vouches for an element for each partial result.
    let blocks = unsafe { slice::from_raw_parts(src.cast::<T>(), partials.len() / T::LANES) };
    for (partials, block) in partials.chunks_exact_mut(T::LANES).zip(blocks) {
        for (partial, &term) in partials.iter_mut().zip(block.widen().as_ref()) {
            *partial = function(*partial, term);
        }
    }
    blocks.len() * T::LANES
}

/// A [`Total`](super::Total), so many `BLOCKS` at a time. Returns how many bytes it covered.
#[inline(always)]
pub unsafe fn add_up<T: Narrow, const BLOCKS: usize>(
    dst: *mut u8,
    sources: &[*const u8],
    range: Range<usize>,
) -> usize {
    let (step, mut at) = (size_of::<[T; BLOCKS]>(), range.start);
    let ahead = if sources.len() > 2 { AHEAD_BYTES / 2 } else { AHEAD_BYTES };
    if step >= LINE_BYTES {
        sources.iter().for_each(|&source| fetch(source, at + step..range.end.min(at + ahead)));
    }
    while at + step <= range.end {
        let fetches = step >= LINE_BYTES && at + ahead + step <= range.end;
        let read = |source: *const u8| {
            if fetches {
                fetch(source.wrapping_add(at + ahead), 0..step);
            }
            // SAFETY: the blocks are within the range, for which the caller vouches.
            unsafe { source.add(at).cast::<[T; BLOCKS]>().read() }
        };
        let (mut sums, mut blocks) = ([T::Wide::default(); BLOCKS], read(sources[0]));
        for (sums, block) in sums.iter_mut().zip(&blocks) {
            *sums = block.widen();
        }
        for &source in &sources[1..] {
            for (sums, block) in sums.iter_mut().zip(&read(source)) {
                for (sum, term) in sums.as_mut().iter_mut().zip(block.widen().as_ref()) {
                    *sum += term;
                }
            }
        }
        for (block, sums) in blocks.iter_mut().zip(&sums) {
            *block = T::narrow(*sums);
        }
        // SAFETY: the destination is as long as the range, and these bytes of the sources are read.
        unsafe { dst.add(at - range.start).cast::<[T; BLOCKS]>().write(blocks) };
        at += step;
    }
    at - range.start
}

/// Rounds the partial results. Returns how many it covered.
#[inline(always)]
pub unsafe fn round<T: Narrow>(dst: *mut u8, partials: &[f32]) -> usize {
    // SAFETY: the caller vouches for an element for each partial result.
    let blocks: &mut [MaybeUninit<T>] =
        unsafe { slice::from_raw_parts_mut(dst.cast(), partials.len() / T::LANES) };
    for (block, partials) in blocks.iter_mut().zip(partials.chunks_exact(T::LANES)) {
        let mut wide = T::Wide::default();
        wide.as_mut().copy_from_slice(partials);
        block.write(T::narrow(wide));
    }
    blocks.len() * T::LANES
}
