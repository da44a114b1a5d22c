//! Floating-point arithmetic. Whatever has no vectorised handler is computed in `f64` and rounded once.

use super::builder::Operation;
use super::{Builder, UNSUPPORTED_TYPE};
use crate::code::Handler;
use crate::minifloat::{BF16, F16, Rounding, sticky_sum};
use crate::parse::{Instruction, Parsed};
use crate::types::Type;

/// How an instruction reads and writes one floating-point type.
#[derive(Clone, Copy)]
pub(super) struct Codec {
    pub ty: Type,
    pub rounding: Rounding,
    /// `.ftz`
    pub flush: bool,
    /// `.sat`
    pub unit_range: bool,
    pub relu: bool,
}

impl Codec {
    pub fn plain(ty: Type) -> Self {
        Self { ty, rounding: Rounding::NearestEven, flush: false, unit_range: false, relu: false }
    }

    pub fn take(i: &mut Instruction, ty: Type) -> Self {
        let rounding = i.take_rounding("").unwrap_or(Rounding::NearestEven);
        Self { ty, rounding, flush: i.take("ftz"), unit_range: i.take("sat"), relu: i.take("relu") }
    }

    /// The value of the lowest element.
    #[inline]
    pub fn read(self, raw: u64) -> f64 {
        match self.ty {
            Type::Float(format) | Type::Pair(format) => {
                format.decode(if self.flush { format.flush(raw) } else { raw })
            }
            _ => f64::from_bits(raw),
        }
    }

    #[inline]
    pub fn write(self, mut value: f64) -> u64 {
        if self.unit_range {
            value = if value > 0.0 { value.min(1.0) } else { 0.0 };
        }
        if self.relu && value <= 0.0 {
            value = 0.0;
        }
        match self.ty {
            Type::Float(format) | Type::Pair(format) => {
                let raw = format.encode(value, self.rounding);
                if self.flush { format.flush(raw) } else { raw }
            }
            _ => value.to_bits(),
        }
    }

    /// Applies `operation` to each element of up to three inputs.
    pub fn map(
        self,
        operation: impl Fn(f64, f64, f64) -> f64 + Send + Sync + 'static,
    ) -> impl Operation {
        move |[x, y, z, _]: [u64; 4]| {
            let element = |at: u32| {
                self.write(operation(self.read(x >> at), self.read(y >> at), self.read(z >> at)))
                    << at
            };
            match self.ty {
                Type::Pair(format) => element(0) | element(format.bits()),
                _ => element(0),
            }
        }
    }
}

pub(super) fn arithmetic<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>, ty: Type) -> Parsed<()> {
    let codec = Codec::take(i, ty);
    let rounding = codec.rounding;
    if ty == Type::F64 && rounding != Rounding::NearestEven {
        return Err("double precision only rounds to nearest".into());
    }
    let arity = match i.opcode {
        "fma" | "mad" => 3,
        "add" | "sub" | "mul" | "div" | "min" | "max" | "copysign" => 2,
        _ => 1,
    };
    let types = &[ty; 4][..=arity];
    // The exact result is within the error that these modifiers allow.
    if matches!(i.opcode, "div" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2") {
        i.take_any(&["approx", "full"]);
    }
    let is_plain =
        rounding == Rounding::NearestEven && !codec.flush && !codec.unit_range && !codec.relu;
    if is_plain && let Some(handler) = vectorised(i.opcode, ty) {
        return b.vector(i, types, handler);
    }
    let signs = match ty {
        Type::Pair(format) => format.sign_bit() << format.bits() | format.sign_bit(),
        _ => 1 << (ty.bits() - 1),
    };
    match i.opcode {
        "neg" if is_plain => b.scalar(i, types, move |[x, ..]| x ^ signs),
        "abs" if is_plain => b.scalar(i, types, move |[x, ..]| x & !signs),
        "copysign" => b.scalar(i, types, move |[x, y, ..]| (x & signs) | (y & !signs)),
        "neg" => b.scalar(i, types, codec.map(|x, _, _| -x)),
        "abs" => b.scalar(i, types, codec.map(|x, _, _| x.abs())),
        "add" => b.scalar(i, types, codec.map(move |x, y, _| sticky_sum(x, y, rounding))),
        "sub" => b.scalar(i, types, codec.map(move |x, y, _| sticky_sum(x, -y, rounding))),
        "mul" => b.scalar(i, types, codec.map(|x, y, _| x * y)),
        "fma" | "mad" => {
            b.scalar(i, types, codec.map(move |x, y, z| sticky_sum(x * y, z, rounding)))
        }
        "div" => b.scalar(i, types, codec.map(|x, y, _| x / y)),
        "rcp" => b.scalar(i, types, codec.map(|x, _, _| x.recip())),
        "sqrt" => b.scalar(i, types, codec.map(|x, _, _| x.sqrt())),
        "rsqrt" => b.scalar(i, types, codec.map(|x, _, _| x.sqrt().recip())),
        "ex2" => b.scalar(i, types, codec.map(|x, _, _| x.exp2())),
        "lg2" => b.scalar(i, types, codec.map(|x, _, _| x.log2())),
        "min" | "max" => {
            let (wants_max, keeps_nan) = (i.opcode == "max", i.take("NaN"));
            b.scalar(i, types, codec.map(move |x, y, _| extremum(x, y, wants_max, keeps_nan)))
        }
        _ => Err(UNSUPPORTED_TYPE.into()),
    }
}

/// Negative zero is less than positive zero, and a NaN loses unless `keeps_nan`.
#[inline]
pub(super) fn extremum(x: f64, y: f64, wants_max: bool, keeps_nan: bool) -> f64 {
    match (x.is_nan(), y.is_nan()) {
        (true, _) => {
            if keeps_nan {
                x
            } else {
                y
            }
        }
        (_, true) => {
            if keeps_nan {
                y
            } else {
                x
            }
        }
        _ if x.total_cmp(&y).is_gt() == wants_max => x,
        _ => y,
    }
}

fn vectorised(opcode: &str, ty: Type) -> Option<Handler> {
    // Single precision has over twice the digits of the half formats, so rounding twice is harmless.
    macro_rules! binary {
        ($operator:tt) => {
            match ty {
                Type::F32 => lanewise!(|x: f32, y: f32| -> f32 { x $operator y }),
                Type::F64 => lanewise!(|x: f64, y: f64| -> f64 { x $operator y }),
                Type::Float(F16) | Type::Pair(F16) => binary!($operator, widen_f16, narrow_f16),
                Type::Float(BF16) | Type::Pair(BF16) => binary!($operator, widen_bf16, narrow_bf16),
                _ => return None,
            }
        };
        ($operator:tt, $widen:ident, $narrow:ident) => {
            lanewise!(|x: u32, y: u32| -> u32 {
                $narrow($widen(x) $operator $widen(y)) | $narrow($widen(x >> 16) $operator $widen(y >> 16)) << 16
            })
        };
    }
    Some(match (opcode, ty) {
        ("add", _) => binary!(+),
        ("sub", _) => binary!(-),
        ("mul", _) => binary!(*),
        ("div", Type::F32) => lanewise!(|x: f32, y: f32| -> f32 { x / y }),
        ("fma" | "mad", Type::F32) => {
            lanewise!(|x: f32, y: f32, z: f32| -> f32 { x.mul_add(y, z) })
        }
        ("fma" | "mad", Type::F64) => {
            lanewise!(|x: f64, y: f64, z: f64| -> f64 { x.mul_add(y, z) })
        }
        _ => return None,
    })
}

// Branch-free conversions of the low 16 bits, rounding to nearest, which the compiler can vectorise.

#[inline(always)]
pub(super) fn widen_bf16(raw: u32) -> f32 {
    f32::from_bits(raw << 16)
}

#[inline(always)]
pub(super) fn narrow_bf16(value: f32) -> u32 {
    let raw = value.to_bits();
    if value.is_nan() { 0x7fff } else { raw.wrapping_add(0x7fff + (raw >> 16 & 1)) >> 16 }
}

/// The difference between the exponent biases of `f32` and `f16`, in place.
const REBIAS: u32 = (127 - 15) << 23;

#[inline(always)]
pub(super) fn widen_f16(raw: u32) -> f32 {
    let magnitude = raw & 0x7fff;
    let widened = match magnitude {
        ..0x400 => (magnitude as i32 as f32 / 16_777_216.0).to_bits(),
        0x7c00.. => (magnitude << 13) + 2 * REBIAS,
        _ => (magnitude << 13) + REBIAS,
    };
    f32::from_bits(widened | (raw & 0x8000) << 16)
}

#[inline(always)]
pub(super) fn narrow_f16(value: f32) -> u32 {
    let raw = value.abs().to_bits();
    // The last place of 0.5 is worth the smallest subnormal half, so the addition does the rounding.
    let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
    let normal = (raw.wrapping_sub(REBIAS).wrapping_add(0xfff + (raw >> 13 & 1)) >> 13).min(0x7c00);
    let magnitude = if raw < REBIAS + (1 << 23) { subnormal } else { normal };
    if value.is_nan() { 0x7fff } else { magnitude | (value.to_bits() >> 16 & 0x8000) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_vectorised_half_conversions_agree_with_the_general_ones() {
        for raw in 0..=0xffff_u32 {
            let exact = F16.decode(raw.into());
            assert!(
                exact.is_nan() && widen_f16(raw).is_nan()
                    || f64::from(widen_f16(raw)).to_bits() == exact.to_bits()
            );
            for low in [0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(raw << 16 | low);
                assert_eq!(
                    u64::from(narrow_f16(value)),
                    F16.encode(value.into(), Rounding::NearestEven)
                );
                assert_eq!(
                    u64::from(narrow_bf16(value)),
                    BF16.encode(value.into(), Rounding::NearestEven)
                );
            }
        }
    }
}
