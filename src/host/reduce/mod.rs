//! Element-wise arithmetic on host memory, with the semantics of [`crate::base::arithmetic`].
//!
//! The loops are written once and compiled for each instruction set; the best set that the CPU has
//! is chosen on first use. All give the same bits.

mod bitwise;
mod element;
mod kernels;
mod mean;
mod minifloat;
mod narrow;
#[cfg(target_arch = "aarch64")]
mod neon;
mod prefetch;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;
use std::sync::LazyLock;

use crate::base::arithmetic::{DataType, Operator};
use kernels::Kernels;
pub use mean::{Addition, Running, fill};

/// Computes `dst[i] = a[i] op b[i]`.
///
/// # Safety
/// Each pointer is valid for `bytes`, a whole number of elements, and aligned to one. `dst` is
/// exactly `a`, exactly `b`, or apart from them.
pub type Combine = unsafe fn(dst: *mut u8, a: *const u8, b: *const u8, bytes: usize);

/// Computes `dst[i] = src[i] op operand`.
///
/// # Safety
/// Each pointer is valid for `bytes`, a whole number of elements, and aligned to one. `dst` is
/// exactly `src` or apart from it.
pub type Rescale = unsafe fn(dst: *mut u8, src: *const u8, operand: u64, bytes: usize);

/// Takes in the elements at `src`.
///
/// # Safety
/// `src` is valid for as many elements as there are partial results, and aligned to one.
pub type Absorb = unsafe fn(partials: &mut [f32], src: *const u8);

/// Adds that range of the sources' bytes in `f32`, in their order, and rounds once.
///
/// # Safety
/// There is a source. Each is valid for the range, a whole number of elements, and `dst` for its
/// length. All are aligned to an element, and `dst` is exactly a source's range or apart from it.
pub type Total = unsafe fn(dst: *mut u8, sources: &[*const u8], range: Range<usize>);

/// For a type narrower than `f32`, the loops that keep partial results in `f32`.
#[derive(Clone, Copy)]
pub struct WideLoops {
    /// Replaces the partial results.
    pub start: Absorb,
    pub add: Absorb,
    pub multiply: Absorb,
    /// Rounds. `dst` is as the `src` of an [`Absorb`], and apart from the partials.
    pub finish: unsafe fn(dst: *mut u8, partials: &[f32]),
    /// A whole sum, whose partial results stay in registers.
    pub total: Total,
}

/// For a float type, the loops of an average. Each needs what its namesake in [`mean`] does.
#[derive(Clone, Copy)]
pub struct MeanLoops {
    pub begin: unsafe fn(Running, src: *const u8),
    pub include: unsafe fn(Running, src: *const u8, Addition),
    pub conclude: unsafe fn(Running, dst: *mut u8, fill: f64),
}

/// An instruction set that the loops are compiled for.
struct Level {
    name: &'static str,
    is_supported: fn() -> bool,
    /// Indexed by [`DataType`].
    kernels: [Kernels; DataType::ALL.len()],
}

/// Best first.
static LEVELS: &[Level] = &[
    #[cfg(target_arch = "x86_64")]
    x86::AVX512,
    #[cfg(target_arch = "x86_64")]
    x86::AVX2,
    #[cfg(target_arch = "aarch64")]
    neon::NEON,
    Level {
        name: "portable",
        is_supported: || true,
        kernels: kernels::compile!(minifloat::F16, minifloat::F16),
    },
];

static BEST: LazyLock<&Level> = LazyLock::new(|| {
    LEVELS.iter().find(|level| (level.is_supported)()).expect("the portable level runs anywhere")
});

/// The name of the instruction set in use, for logs.
pub fn instruction_set() -> &'static str {
    BEST.name
}

/// A mean needs weights, and so has [loops of its own](means). This gives it the plain sum.
#[inline]
pub fn combine(data_type: DataType, operator: Operator) -> Combine {
    match operator {
        Operator::And => bitwise::AND,
        Operator::Or => bitwise::OR,
        Operator::Xor => bitwise::XOR,
        Operator::Mean => BEST.kernels[data_type as usize].combine[Operator::Sum as usize],
        _ => BEST.kernels[data_type as usize].combine[operator as usize],
    }
}

/// Present for the floats that are narrower than `f32`.
pub fn wide(data_type: DataType) -> Option<WideLoops> {
    BEST.kernels[data_type as usize].wide
}

/// Present for floats.
pub fn means(data_type: DataType) -> Option<MeanLoops> {
    BEST.kernels[data_type as usize].means
}

/// Multiplies, as [`Operator::Prod`] does, by the element in the low bytes of the operand.
#[inline]
pub fn multiply(data_type: DataType) -> Rescale {
    BEST.kernels[data_type as usize].multiply
}

/// Divides integers towards zero by the operand, which is from 1 to `u32::MAX` whatever their type.
#[inline]
pub fn divide(data_type: DataType) -> Option<Rescale> {
    BEST.kernels[data_type as usize].divide
}

/// The bits of the type's nearest value to `value`, as an operand for [`multiply`].
pub fn encode(data_type: DataType, value: f64) -> u64 {
    use minifloat::{Bf16, F8E4M3, F8E5M2, F16, Minifloat, round_to_odd};

    let whole = || value.round_ties_even();
    match data_type {
        DataType::I8 => (whole() as i8).cast_unsigned().into(),
        DataType::U8 => (whole() as u8).into(),
        DataType::I32 => (whole() as i32).cast_unsigned().into(),
        DataType::U32 => (whole() as u32).into(),
        DataType::I64 => (whole() as i64).cast_unsigned(),
        DataType::U64 => whole() as u64,
        DataType::F16 => F16::from_f32(round_to_odd(value)).0.into(),
        DataType::F32 => (value as f32).to_bits().into(),
        DataType::F64 => value.to_bits(),
        DataType::Bf16 => Bf16::from_f32(round_to_odd(value)).0.into(),
        DataType::F8E4M3 => F8E4M3::from_f32(round_to_odd(value)).0.into(),
        DataType::F8E5M2 => F8E5M2::from_f32(round_to_odd(value)).0.into(),
    }
}
