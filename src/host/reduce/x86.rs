//! The x86-64 levels. Only half-precision conversion needs intrinsics.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::Level;
use super::element::Native;
use super::kernels::compile;
use super::minifloat::F16;
use super::narrow::Narrow;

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
    ($name:ident, $lanes:literal, |$halves:ident| $widen:expr, |$wide:ident| $narrow:expr) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        struct $name([u16; $lanes]);

        impl Narrow for $name {
            type Wide = [f32; $lanes];

            #[inline(always)]
            fn largest() -> f32 {
                F16::largest()
            }
            #[inline(always)]
            fn splat(bits: u64) -> Self {
                Self([bits as u16; $lanes])
            }
            #[inline(always)]
            fn widen(self) -> Self::Wide {
                let $halves = self.0;
                // SAFETY: only the tables above name this type, each with the features that it
                // needs, and a table runs only where its level is supported. The casts are between
                // plain bits.
                unsafe { $widen }
            }
            #[inline(always)]
            fn narrow(mut $wide: Self::Wide) -> Self {
                // The conversion keeps a NaN's sign and the top of its payload.
                for lane in &mut $wide {
                    *lane = lane.canonical();
                }
                // SAFETY: as in `widen`.
                Self(unsafe { $narrow })
            }
        }
    };
}

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;

halves!(
    F16x1,
    1,
    |halves| [_mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(halves[0].into())))],
    |wide| [_mm_cvtsi128_si32(_mm_cvtps_ph::<NEAREST>(_mm_set_ss(wide[0]))) as u16]
);
halves!(
    F16x8,
    8,
    |halves| transmute::<__m256, [f32; 8]>(_mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(halves))),
    |wide| transmute::<__m128i, [u16; 8]>(_mm256_cvtps_ph::<NEAREST>(_mm256_loadu_ps(
        wide.as_ptr()
    )))
);
halves!(
    F16x16,
    16,
    |halves| transmute::<__m512, [f32; 16]>(_mm512_cvtph_ps(transmute::<[u16; 16], __m256i>(
        halves
    ))),
    |wide| transmute::<__m256i, [u16; 16]>(_mm512_cvtps_ph::<NEAREST>(_mm512_loadu_ps(
        wide.as_ptr()
    )))
);
