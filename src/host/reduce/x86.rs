//! The x86-64 levels. Only half-precision conversion needs intrinsics.

use std::arch::x86_64::*;

use super::Level;
use super::element::Element;
use super::kernels::compile;

pub const AVX2: Level =
    Level { name: "AVX2", is_supported: has_avx2, kernels: compile!(F16c<8>, "avx2,f16c") };

pub const AVX512: Level = Level {
    name: "AVX-512",
    is_supported: || {
        has_avx2()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    },
    kernels: compile!(F16c<16>, "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl"),
};

fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

/// Half precision, converted by the processor up to `WIDTH` lanes at a time.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct F16c<const WIDTH: usize>(u16);

impl<const WIDTH: usize> Element for F16c<WIDTH> {
    type Wide = f32;

    #[inline(always)]
    fn from_low_bits(bits: u64) -> Self {
        Self(bits as u16)
    }

    #[inline(always)]
    fn widen<const N: usize>(lanes: [Self; N]) -> [f32; N] {
        // SAFETY: only the tables above name this type, each with a `WIDTH` that its features
        // cover, and a table runs only where its level is supported.
        unsafe {
            if WIDTH == 16 && N >= 16 {
                convert::<_, _, _, _, N, 16>(lanes, |half| _mm512_cvtph_ps(half))
            } else {
                convert::<_, _, _, _, N, 8>(lanes, |half| _mm256_cvtph_ps(half))
            }
        }
    }

    #[inline(always)]
    fn narrow<const N: usize>(lanes: [f32; N]) -> [Self; N] {
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        // SAFETY: as in `widen`.
        unsafe {
            if WIDTH == 16 && N >= 16 {
                convert::<_, _, _, _, N, 16>(lanes, |wide| _mm512_cvtps_ph::<NEAREST>(wide))
            } else {
                convert::<_, _, _, _, N, 8>(lanes, |wide| _mm256_cvtps_ph::<NEAREST>(wide))
            }
        }
    }
}

/// Applies `instruction` to `lanes`, a register of `WIDTH` lanes at a time.
///
/// # Safety
/// `In` is `WIDTH` values of `From` and `Out` is `WIDTH` values of `To`; all are plain bits.
#[inline(always)]
unsafe fn convert<From: Copy, To: Copy, In, Out, const N: usize, const WIDTH: usize>(
    lanes: [From; N],
    instruction: impl Fn(In) -> Out,
) -> [To; N] {
    // SAFETY: the caller vouches for the sizes, and that any bits are a value.
    unsafe {
        let mut converted: [To; N] = std::mem::zeroed();
        for (from, to) in lanes.chunks(WIDTH).zip(converted.chunks_mut(WIDTH)) {
            let mut register: [From; WIDTH] = std::mem::zeroed();
            register[..from.len()].copy_from_slice(from);
            let result = instruction(std::mem::transmute_copy(&register));
            to.copy_from_slice(&std::mem::transmute_copy::<Out, [To; WIDTH]>(&result)[..to.len()]);
        }
        converted
    }
}
