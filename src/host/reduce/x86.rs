//! The x86-64 levels. Only half-precision conversion needs intrinsics.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::Level;
use super::element::Element;
use super::kernels::compile;

pub const AVX2: Level =
    Level { name: "AVX2", is_supported: has_avx2, kernels: compile!(F16x8, F16x1, "avx2,f16c") };

pub const AVX512: Level = Level {
    name: "AVX-512",
    is_supported: || {
        has_avx2()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    },
    kernels: compile!(F16x16, F16x1, "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl"),
};

fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

/// Declares `$lanes` half-precision values that the processor converts at once.
macro_rules! halves {
    (
        $name:ident, $lanes:literal, |$halves:ident| $widen:expr,
        $add:ident, $multiply:ident, |$wide:ident| $narrow:expr
    ) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        struct $name([u16; $lanes]);

        impl $name {
            #[inline(always)]
            unsafe fn compute<const MULTIPLY: bool>(self, other: Self) -> Self {
                // SAFETY: the caller vouches for the instructions; the casts are between plain bits.
                unsafe {
                    let (a, b) = (
                        {
                            let $halves = self.0;
                            $widen
                        },
                        {
                            let $halves = other.0;
                            $widen
                        },
                    );
                    let $wide = if MULTIPLY { $multiply(a, b) } else { $add(a, b) };
                    Self($narrow)
                }
            }
        }

        impl Element for $name {
            #[inline(always)]
            fn from_low_bits(bits: u64) -> Self {
                Self([bits as u16; $lanes])
            }
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                // SAFETY: only the tables above name this type, each with the features that it
                // needs, and a table runs only where its level is supported.
                unsafe { self.compute::<false>(other) }
            }
            #[inline(always)]
            fn prod(self, other: Self) -> Self {
                // SAFETY: as in `sum`.
                unsafe { self.compute::<true>(other) }
            }
        }
    };
}

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;

halves!(
    F16x1,
    1,
    |halves| _mm_cvtph_ps(_mm_cvtsi32_si128(halves[0].into())),
    _mm_add_ss,
    _mm_mul_ss,
    |wide| [_mm_cvtsi128_si32(_mm_cvtps_ph::<NEAREST>(wide)) as u16]
);
halves!(
    F16x8,
    8,
    |halves| _mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(halves)),
    _mm256_add_ps,
    _mm256_mul_ps,
    |wide| transmute::<__m128i, [u16; 8]>(_mm256_cvtps_ph::<NEAREST>(wide))
);
halves!(
    F16x16,
    16,
    |halves| _mm512_cvtph_ps(transmute::<[u16; 16], __m256i>(halves)),
    _mm512_add_ps,
    _mm512_mul_ps,
    |wide| transmute::<__m256i, [u16; 16]>(_mm512_cvtps_ph::<NEAREST>(wide))
);
