//! The loops, generic over type and operation, and the macro that compiles a table of them.
//!
//! A loop reads a whole block before it writes any of it. That is what allows `dst` to be a
//! source, and the compiler to vectorise without proving that the buffers are apart.

use super::element::{Element, Integer, Number, lanewise};
use super::{Combine, Rescale};
use crate::arithmetic::Operator;

/// One type's loops.
pub struct Kernels {
    /// Indexed by [`Operator`].
    pub combine: [Combine; 4],
    pub multiply: Rescale,
    pub divide: Option<Rescale>,
}

/// Runs `$block` over `$count` elements, in blocks of `$lanes` elements from index `$at`.
macro_rules! for_blocks {
    ($count:expr, |$at:ident, $lanes:ident| $block:expr) => {
        for_blocks!($count, |$at, $lanes| $block, 64, 32, 8, 1)
    };
    ($count:expr, |$at:ident, $lanes:ident| $block:expr, $($width:literal),+) => {{
        let (count, mut $at) = ($count, 0);
        $(
            while count - $at >= $width {
                const $lanes: usize = $width;
                $block;
                $at += $lanes;
            }
        )+
    }};
}

#[inline(always)]
unsafe fn load<E: Element, const N: usize>(buffer: *const u8, at: usize) -> [E::Wide; N] {
    // SAFETY: the caller vouches for `N` elements from `at`, and any bits are an `Element`.
    E::widen(unsafe { buffer.cast::<E>().add(at).cast::<[E; N]>().read_unaligned() })
}

#[inline(always)]
unsafe fn store<E: Element, const N: usize>(buffer: *mut u8, at: usize, lanes: [E::Wide; N]) {
    // SAFETY: the caller vouches for `N` elements from `at`.
    unsafe { buffer.cast::<E>().add(at).cast::<[E; N]>().write_unaligned(E::narrow(lanes)) }
}

#[inline(always)]
fn apply<T: Number, const OPERATOR: u8>(a: T, b: T) -> T {
    match OPERATOR {
        SUM => a.sum(b),
        PROD => a.prod(b),
        MAX => a.max(b),
        _ => a.min(b),
    }
}

pub const SUM: u8 = Operator::Sum as u8;
pub const PROD: u8 = Operator::Prod as u8;
pub const MAX: u8 = Operator::Max as u8;
pub const MIN: u8 = Operator::Min as u8;

/// A [`Combine`].
#[inline(always)]
pub unsafe fn combine<E: Element, const OPERATOR: u8>(
    dst: *mut u8,
    a: *const u8,
    b: *const u8,
    bytes: usize,
) {
    // SAFETY: every block lies within the `bytes` that the caller vouches for.
    unsafe {
        for_blocks!(bytes / size_of::<E>(), |at, LANES| {
            let (a, b) = (load::<E, LANES>(a, at), load::<E, LANES>(b, at));
            store::<E, LANES>(dst, at, lanewise(|lane| apply::<_, OPERATOR>(a[lane], b[lane])));
        });
    }
}

#[inline(always)]
unsafe fn map<E: Element>(
    dst: *mut u8,
    src: *const u8,
    bytes: usize,
    function: impl Fn(E::Wide) -> E::Wide,
) {
    // SAFETY: every block lies within the `bytes` that the caller vouches for.
    unsafe {
        for_blocks!(bytes / size_of::<E>(), |at, LANES| {
            let lanes = load::<E, LANES>(src, at);
            store::<E, LANES>(dst, at, lanewise(|lane| function(lanes[lane])));
        });
    }
}

/// A [`Rescale`].
#[inline(always)]
pub unsafe fn multiply<E: Element>(dst: *mut u8, src: *const u8, factor: u64, bytes: usize) {
    let [factor] = E::widen([E::from_low_bits(factor)]);
    // SAFETY: the contract is the caller's.
    unsafe { map::<E>(dst, src, bytes, |value| value.prod(factor)) }
}

/// A [`Rescale`].
#[inline(always)]
pub unsafe fn divide<E: Integer>(dst: *mut u8, src: *const u8, divisor: u64, bytes: usize) {
    // SAFETY: the contract is the caller's.
    unsafe { map::<E>(dst, src, bytes, |value| value.divide(divisor as u32)) }
}

/// The [`Kernels`] of every type, with `$f16` for half precision, compiled with `$features`.
macro_rules! compile {
    ($f16:ty $(, $features:literal)?) => {{
        use $crate::host::reduce::element::{Element, Integer};
        use $crate::host::reduce::kernels::{self, Kernels, MAX, MIN, PROD, SUM};
        use $crate::host::reduce::minifloat::{Bf16, F8E4M3, F8E5M2};

        $(#[target_feature(enable = $features)])?
        unsafe fn combine<E: Element, const OPERATOR: u8>(
            dst: *mut u8, a: *const u8, b: *const u8, bytes: usize,
        ) {
            // SAFETY: the contract is the caller's.
            unsafe { kernels::combine::<E, OPERATOR>(dst, a, b, bytes) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn multiply<E: Element>(dst: *mut u8, src: *const u8, factor: u64, bytes: usize) {
            // SAFETY: the contract is the caller's.
            unsafe { kernels::multiply::<E>(dst, src, factor, bytes) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn divide<E: Integer>(dst: *mut u8, src: *const u8, divisor: u64, bytes: usize) {
            // SAFETY: the contract is the caller's.
            unsafe { kernels::divide::<E>(dst, src, divisor, bytes) }
        }

        const fn any<E: Element>() -> Kernels {
            Kernels {
                combine: [combine::<E, SUM>, combine::<E, PROD>, combine::<E, MAX>, combine::<E, MIN>],
                multiply: multiply::<E>,
                divide: None,
            }
        }
        const fn integer<E: Integer>() -> Kernels {
            Kernels { divide: Some(divide::<E>), ..any::<E>() }
        }

        [
            integer::<i8>(), integer::<u8>(), integer::<i32>(), integer::<u32>(),
            integer::<i64>(), integer::<u64>(), any::<$f16>(), any::<f32>(), any::<f64>(),
            any::<Bf16>(), any::<F8E4M3>(), any::<F8E5M2>(),
        ]
    }};
}
pub(super) use compile;
