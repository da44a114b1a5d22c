//! The aarch64 level. The compiler finds NEON's instructions for all but half-precision conversion.

use std::arch::aarch64::{float32x4_t, uint16x8_t};
use std::arch::asm;
use std::mem::transmute;

use super::Level;
use super::element::Native;
use super::kernels::compile;
use super::minifloat::F16;
use super::narrow::Narrow;

/// Every processor that runs Linux on aarch64 has it.
pub const NEON: Level =
    Level { name: "NEON", is_supported: || true, kernels: compile!(F16x8, F16) };

/// The conversions are assembly, since their intrinsics need a newer Rust than the rest does.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct F16x8([u16; 8]);

impl Narrow for F16x8 {
    type Wide = [f32; 8];

    #[inline(always)]
    fn largest() -> f32 {
        F16::largest()
    }
    #[inline(always)]
    fn splat(bits: u64) -> Self {
        Self([bits as u16; 8])
    }
    #[inline(always)]
    fn widen(self) -> Self::Wide {
        let (low, high);
        // SAFETY: the instructions touch only these registers, and the casts are between plain bits.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) transmute::<[u16; 8], uint16x8_t>(self.0),
                low = out(vreg) low,
                high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
            transmute::<[float32x4_t; 2], [f32; 8]>([low, high])
        }
    }
    #[inline(always)]
    fn narrow(mut wide: Self::Wide) -> Self {
        // The conversion keeps a NaN's sign and the top of its payload.
        for lane in &mut wide {
            *lane = lane.canonical();
        }
        let halves;
        // SAFETY: as in `widen`.
        unsafe {
            let [low, high] = transmute::<[f32; 8], [float32x4_t; 2]>(wide);
            asm!(
                "fcvtn {halves:v}.4h, {low:v}.4s",
                "fcvtn2 {halves:v}.8h, {high:v}.4s",
                low = in(vreg) low,
                high = in(vreg) high,
                halves = out(vreg) halves,
                options(pure, nomem, nostack),
            );
            Self(transmute::<uint16x8_t, [u16; 8]>(halves))
        }
    }
}
