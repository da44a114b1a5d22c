//! `cvt`.

use std::sync::OnceLock;

use super::float::{Codec, narrow_bf16, narrow_f16, widen_bf16, widen_f16};
use super::{Builder, UNSUPPORTED_TYPE};
use crate::code::Handler;
use crate::minifloat::{BF16, E4M3, E5M2, F16, Rounding, sticky_integer};
use crate::parse::{Instruction, Parsed};
use crate::types::Type;

pub(super) fn convert<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let (to, from) = (i.take_type()?, i.take_type()?);
    if to == Type::Pred || from == Type::Pred {
        return Err(UNSUPPORTED_TYPE.into());
    }
    let types = &[to, from];
    if matches!(i.modifiers[..], [] | ["rn"])
        && let Some(handler) = vectorised(to, from)
    {
        i.take("rn");
        return b.vector(i, types, handler);
    }
    if let Some(table) = eight_bit_table(to, from, &i.modifiers) {
        i.modifiers.clear();
        let (to_bits, from_bits) = (to.bits() / 2, from.bits() / 2);
        let element = move |raw: u64| u64::from(table[raw as usize & (table.len() - 1)]);
        return b.scalar(i, types, move |[x, ..]| element(x) | element(x >> from_bits) << to_bits);
    }
    let integral = i.take_rounding("i");
    let stays_finite = i.take("satfinite");
    let mut output = Codec::take(i, to);
    // `.ftz` only concerns single precision.
    let input = Codec { flush: output.flush && from == Type::F32, ..Codec::plain(from) };
    output.flush &= to == Type::F32;
    let read = move |raw| {
        integral.map_or(input.read(raw), |rounding| rounding.to_integer(input.read(raw)))
    };
    let write = move |value| match to {
        Type::Float(format) | Type::Pair(format) if stays_finite => {
            format.clamp_finite(output.write(value))
        }
        _ => output.write(value),
    };
    match (to, from) {
        (Type::Pair(to), Type::Pair(from)) => b.scalar(i, types, move |[x, ..]| {
            write(read(x)) | write(read(x >> from.bits())) << to.bits()
        }),
        (Type::Pair(format), Type::F32) => {
            b.scalar(i, &[to, from, from], move |[high, low, ..]| {
                write(read(low)) | write(read(high)) << format.bits()
            })
        }
        (Type::Pair(_), _) | (_, Type::Pair(_)) => Err(UNSUPPORTED_TYPE.into()),
        _ if to.is_float() && from.is_float() => b.scalar(i, types, move |[x, ..]| write(read(x))),
        (Type::F64, _) if from.bits() == 64 && output.rounding != Rounding::NearestEven => {
            Err("double precision only rounds to nearest".into())
        }
        (Type::F64, _) => b.scalar(i, types, move |[x, ..]| write(from.integer(x) as f64)),
        _ if to.is_float() => {
            b.scalar(i, types, move |[x, ..]| write(sticky_integer(from.integer(x))))
        }
        _ if from.is_float() => {
            let nan = if from == Type::F64 || to.bits() == 64 {
                to.integer(1 << (to.bits() - 1))
            } else {
                0
            };
            b.scalar(i, types, move |[x, ..]| if read(x).is_nan() { nan } else { to.saturate(read(x) as i128) } as u64)
        }
        _ if output.unit_range => {
            b.scalar(i, types, move |[x, ..]| to.saturate(from.integer(x)) as u64)
        }
        _ => Err(UNSUPPORTED_TYPE.into()),
    }
}

/// Every result of a conversion between halves and eight-bit floats, which is most of the work of
/// reducing the latter.
fn eight_bit_table(to: Type, from: Type, modifiers: &[&str]) -> Option<&'static [u16]> {
    static TABLES: [OnceLock<Vec<u16>>; 4] = [const { OnceLock::new() }; 4];
    let (Type::Pair(to), Type::Pair(from)) = (to, from) else { return None };
    let index = match (to, from, modifiers) {
        (F16, E4M3, ["rn"]) => 0,
        (F16, E5M2, ["rn"]) => 1,
        (E4M3, F16, ["rn", "satfinite"]) => 2,
        (E5M2, F16, ["rn", "satfinite"]) => 3,
        _ => return None,
    };
    let convert = |raw| {
        let rounded = to.encode(from.decode(raw), Rounding::NearestEven);
        (if to == F16 { rounded } else { to.clamp_finite(rounded) }) as u16
    };
    Some(TABLES[index].get_or_init(|| (0..1 << from.bits()).map(convert).collect()))
}

fn vectorised(to: Type, from: Type) -> Option<Handler> {
    macro_rules! with_any_integer {
        ($ty:expr, $alias:ident => $body:expr) => {
            with_type!(($ty.is_signed(), $ty.bits()), $alias {
                (false, 8) => u8, (false, 16) => u16, (false, 32) => u32,
                (true, 8) => i8, (true, 16) => i16, (true, 32) => i32, _ => u64,
            } $body)
        };
    }
    #[allow(clippy::unnecessary_cast)]
    Some(match (to, from) {
        _ if !to.is_float() && !from.is_float() => {
            with_any_integer!(to, To => with_any_integer!(from, From => lanewise!(|x: From| -> To { x as To })))
        }
        (Type::F32, Type::Signed(16..) | Type::Unsigned(16..)) => {
            with_integer!(from, T => lanewise!(|x: T| -> f32 { x as f32 }))
        }
        (Type::F32, Type::Float(F16)) => lanewise!(|x: u32| -> f32 { widen_f16(x) }),
        (Type::F32, Type::Float(BF16)) => lanewise!(|x: u32| -> f32 { widen_bf16(x) }),
        (Type::Float(F16), Type::F32) => lanewise!(|x: f32| -> u32 { narrow_f16(x) }),
        (Type::Float(BF16), Type::F32) => lanewise!(|x: f32| -> u32 { narrow_bf16(x) }),
        (Type::F32, Type::F64) => lanewise!(|x: f64| -> f32 { x as f32 }),
        (Type::F64, Type::F32) => lanewise!(|x: f32| -> f64 { x.into() }),
        _ => return None,
    })
}
