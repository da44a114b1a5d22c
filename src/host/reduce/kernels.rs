//! The loops, generic over type and operation, and the macro that compiles a table of them.
//!
//! A loop runs over `Block`s and then over the `Tail` elements that fill no block. The two are the
//! same type wherever the compiler vectorises by itself.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::element::Element;
use super::{Combine, MeanLoops, Rescale, WideLoops};

/// One type's loops.
pub struct Kernels {
    /// Indexed by the first four of [`crate::base::arithmetic::Operator`].
    pub combine: [Combine; 4],
    pub multiply: Rescale,
    pub divide: Option<Rescale>,
    pub wide: Option<WideLoops>,
    pub means: Option<MeanLoops>,
}

// Taking slices tells the compiler that the buffers are apart.

#[inline(always)]
fn map_in_place<E: Copy>(dst: &mut [E], function: impl Fn(E) -> E) {
    for dst in dst {
        *dst = function(*dst);
    }
}

#[inline(always)]
fn zip_in_place<E: Copy>(dst: &mut [E], b: &[E], function: impl Fn(E, E) -> E) {
    for (dst, &b) in dst.iter_mut().zip(b) {
        *dst = function(*dst, b);
    }
}

#[inline(always)]
fn zip_apart<E: Copy>(dst: &mut [MaybeUninit<E>], a: &[E], b: &[E], function: impl Fn(E, E) -> E) {
    for ((dst, &a), &b) in dst.iter_mut().zip(a).zip(b) {
        dst.write(function(a, b));
    }
}

/// A [`Combine`] by `function`, which must be commutative. Returns how many bytes it covered.
#[inline(always)]
pub unsafe fn zip<E: Element>(
    dst: *mut u8,
    a: *const u8,
    b: *const u8,
    bytes: usize,
    function: impl Fn(E, E) -> E,
) -> usize {
    let count = bytes / size_of::<E>();
    let (a, b) = if ptr::eq(dst, b) { (b, a) } else { (a, b) };
    // SAFETY: the caller vouches for `count` elements at each pointer, and the comparisons show
    // which of them are apart from `dst`.
    unsafe {
        let source = |start: *const u8| slice::from_raw_parts(start.cast::<E>(), count);
        if count == 0 {
            // The pointers may be null.
        } else if !ptr::eq(dst, a) {
            zip_apart(slice::from_raw_parts_mut(dst.cast(), count), source(a), source(b), function);
        } else if !ptr::eq(dst, b) {
            zip_in_place(slice::from_raw_parts_mut(dst.cast(), count), source(b), function);
        } else {
            map_in_place(slice::from_raw_parts_mut(dst.cast(), count), |a| function(a, a));
        }
    }
    count * size_of::<E>()
}

/// A [`Rescale`] by `function`. Returns how many bytes it covered.
#[inline(always)]
pub unsafe fn map<E: Element>(
    dst: *mut u8,
    src: *const u8,
    bytes: usize,
    function: impl Fn(E) -> E,
) -> usize {
    // SAFETY: the contract is the caller's.
    unsafe { zip(dst, src, src, bytes, |value, _| function(value)) }
}

/// The [`Kernels`] of every type, compiled with `$features`.
macro_rules! compile {
    ($f16_block:ty, $f16_tail:ty $(, $features:literal)?) => {{
        use $crate::host::reduce::{MeanLoops, WideLoops};
        use $crate::host::reduce::element::{Element, Integer, Ordered};
        use $crate::host::reduce::kernels::{Kernels, compile, map, zip};
        use $crate::host::reduce::mean::{self, Addition, Averaged, Running};
        use $crate::host::reduce::minifloat::{Bf16, Bf16x2, Bf16x32, F8E4M3, F8E5M2, F16};
        use $crate::host::reduce::narrow::{Narrow, absorb, add_up, round};

        compile!(@combine sum: Element $(, $features)?);
        compile!(@combine prod: Element $(, $features)?);
        compile!(@combine max: Ordered $(, $features)?);
        compile!(@combine min: Ordered $(, $features)?);
        compile!(@absorb start: |_, term| term $(, $features)?);
        compile!(@absorb add: |partial, term| partial + term $(, $features)?);
        compile!(@absorb times: |partial, term| partial * term $(, $features)?);
        compile!(@mean begin(*const u8) $(, $features)?);
        compile!(@mean include(*const u8, addition: Addition) $(, $features)?);
        compile!(@mean conclude(*mut u8, fill: f64) $(, $features)?);

        $(#[target_feature(enable = $features)])?
        unsafe fn finish<Block: Narrow, Tail: Narrow>(dst: *mut u8, partials: &[f32]) {
            // SAFETY: the contract is the caller's, and `done` is at most the number of partials.
            unsafe {
                let done = round::<Block>(dst, partials);
                if size_of::<Block>() > size_of::<Tail>() {
                    let dst = dst.add(done * size_of::<Tail>());
                    round::<Tail>(dst, &partials[done..]);
                }
            }
        }

        $(#[target_feature(enable = $features)])?
        #[inline]
        unsafe fn total<Block: Narrow, const BLOCKS: usize, Tail: Narrow>(
            dst: *mut u8, sources: &[*const u8], std::ops::Range { start, end }: std::ops::Range<usize>,
        ) {
            // SAFETY: the contract is the caller's, and each goes on where the last has stopped.
            unsafe {
                let mut done = add_up::<Block, BLOCKS>(dst, sources, start..end);
                if size_of::<Block>() > size_of::<Tail>() && BLOCKS > 1 {
                    done += add_up::<Block, 1>(dst.add(done), sources, start + done..end);
                }
                add_up::<Tail, 1>(dst.add(done), sources, start + done..end);
            }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn total_of_two<Block: Narrow, const BLOCKS: usize, Tail: Narrow>(
            dst: *mut u8, a: *const u8, b: *const u8, bytes: usize,
        ) {
            // SAFETY: the contract is the caller's.
            unsafe { total::<Block, BLOCKS, Tail>(dst, &[a, b], 0..bytes) }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn multiply<Block: Element, Tail: Element>(
            dst: *mut u8, src: *const u8, factor: u64, bytes: usize,
        ) {
            let (block, tail) = (Block::from_low_bits(factor), Tail::from_low_bits(factor));
            // SAFETY: the contract is the caller's, and `done` is at most `bytes`.
            unsafe {
                let done = map(dst, src, bytes, |value: Block| value.prod(block));
                if size_of::<Block>() > size_of::<Tail>() {
                    map(dst.add(done), src.add(done), bytes - done, |value: Tail| value.prod(tail));
                }
            }
        }

        $(#[target_feature(enable = $features)])?
        unsafe fn divide<E: Integer>(dst: *mut u8, src: *const u8, divisor: u64, bytes: usize) {
            let divisor = std::num::NonZero::new(divisor as u32).expect("a divisor is not zero");
            // SAFETY: the contract is the caller's.
            unsafe { map(dst, src, bytes, |value: E| value.divide(divisor)) };
        }

        const fn blocked<E: Ordered, Block: Element, Tail: Element>() -> Kernels {
            Kernels {
                combine: [sum::<Block, Tail>, prod::<Block, Tail>, max::<E, E>, min::<E, E>],
                multiply: multiply::<Block, Tail>,
                divide: None,
                wide: None,
                means: None,
            }
        }
        const fn integer<E: Integer>() -> Kernels {
            Kernels { divide: Some(divide::<E>), ..blocked::<E, E, E>() }
        }
        const fn float<E: Ordered, Block: Element + Averaged, Tail: Element + Averaged>() -> Kernels {
            Kernels {
                means: Some(MeanLoops {
                    begin: begin::<Block, Tail>,
                    include: include::<Block, Tail>,
                    conclude: conclude::<Block, Tail>,
                }),
                ..blocked::<E, Block, Tail>()
            }
        }
        /// Sums take so many `PARTS` at a time, which fill a cache line.
        const fn narrow<E: Ordered, Block: Narrow, Tail: Narrow, Part: Narrow, const PARTS: usize>() -> Kernels {
            Kernels {
                combine: [total_of_two::<Part, PARTS, Tail>, prod::<Block, Tail>, max::<E, E>, min::<E, E>],
                wide: Some(WideLoops {
                    start: start::<Block, Tail>,
                    add: add::<Block, Tail>,
                    multiply: times::<Block, Tail>,
                    finish: finish::<Block, Tail>,
                    total: total::<Part, PARTS, Tail>,
                }),
                ..float::<E, Block, Tail>()
            }
        }

        [
            integer::<i8>(), integer::<u8>(), integer::<i32>(), integer::<u32>(),
            integer::<i64>(), integer::<u64>(),
            narrow::<F16, $f16_block, $f16_tail, $f16_block, { 64 / size_of::<$f16_block>() }>(),
            float::<f32, f32, f32>(), float::<f64, f64, f64>(),
            narrow::<Bf16, Bf16x2, Bf16, Bf16x32, 1>(),
            narrow::<F8E4M3, F8E4M3, F8E4M3, F8E4M3, 64>(),
            narrow::<F8E5M2, F8E5M2, F8E5M2, F8E5M2, 64>(),
        ]
    }};
    (@absorb $name:ident: $function:expr $(, $features:literal)?) => {
        $(#[target_feature(enable = $features)])?
        unsafe fn $name<Block: Narrow, Tail: Narrow>(partials: &mut [f32], src: *const u8) {
            // SAFETY: the contract is the caller's, and `done` is at most the number of partials.
            unsafe {
                let done = absorb::<Block>(partials, src, $function);
                if size_of::<Block>() > size_of::<Tail>() {
                    let src = src.add(done * size_of::<Tail>());
                    absorb::<Tail>(&mut partials[done..], src, $function);
                }
            }
        }
    };
    (@mean $name:ident($elements:ty $(, $more:ident: $type:ty)?) $(, $features:literal)?) => {
        $(#[target_feature(enable = $features)])?
        unsafe fn $name<Block: Averaged, Tail: Averaged>(
            running: Running, elements: $elements $(, $more: $type)?
        ) {
            // SAFETY: the contract is the caller's, and `done` is at most the count.
            unsafe {
                let done = mean::$name::<Block>(running, elements $(, $more)?);
                if size_of::<Block>() > size_of::<Tail>() {
                    let elements = elements.add(done * size_of::<Tail>());
                    mean::$name::<Tail>(running.after::<Tail>(done), elements $(, $more)?);
                }
            }
        }
    };
    (@combine $operation:ident: $trait:ident $(, $features:literal)?) => {
        $(#[target_feature(enable = $features)])?
        unsafe fn $operation<Block: $trait, Tail: $trait>(
            dst: *mut u8, a: *const u8, b: *const u8, bytes: usize,
        ) {
            // SAFETY: the contract is the caller's, and `done` is at most `bytes`.
            unsafe {
                let done = zip(dst, a, b, bytes, |a: Block, b| a.$operation(b));
                if size_of::<Block>() > size_of::<Tail>() {
                    let (dst, a, b) = (dst.add(done), a.add(done), b.add(done));
                    zip(dst, a, b, bytes - done, |a: Tail, b| a.$operation(b));
                }
            }
        }
    };
}
pub(super) use compile;
