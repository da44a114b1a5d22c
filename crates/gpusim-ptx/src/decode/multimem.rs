//! The `multimem` instructions.

use super::float::{Codec, extremum};
use super::memory::{self, address, take_scope};
use super::{Builder, UNSUPPORTED_TYPE};
use crate::code::{Access, Class, Op, Scope};
use crate::minifloat::{Rounding, sticky_sum};
use crate::parse::{Instruction, Parsed};
use crate::types::Type;

pub(super) fn multimem<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    match i.require(&["ld_reduce", "st", "red"])? {
        "st" => memory::transfer(b, i),
        "red" => memory::atomic(b, i),
        _ => load_reduce(b, i),
    }
}

fn load_reduce<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let ty = i.take_type()?;
    let stated = i.take_space();
    let order = i.take_any(&["relaxed", "acquire"]);
    i.take("weak");
    let scope = take_scope(i).unwrap_or(Scope::System);
    let count = i.take_with(|name| name.strip_prefix('v')?.parse().ok()).unwrap_or(1);
    let is_half = matches!(ty, Type::Pair(format) | Type::Float(format) if format.bits() == 16);
    let name = i.require(&["add", "min", "max", "and", "or", "xor"])?;
    let is_wide = is_half && name == "add" && i.take("acc::f32");
    let is_supported = match (name, ty) {
        ("and" | "or" | "xor", _) => matches!(ty, Type::Bits(32..)) && count == 1,
        (_, Type::Signed(32..) | Type::Unsigned(32..)) => count == 1,
        ("add", Type::F64) => count == 1,
        _ => (is_half || (name, ty) == ("add", Type::F32)) && count <= 4,
    };
    if !is_supported {
        return Err(UNSUPPORTED_TYPE.into());
    }
    let operation = if is_wide { b.add_scalar(wide_sum(ty)) } else { b.add_scalar(fold(name, ty)) };

    let [values, place] = i.exactly()?;
    if values.elements().len() != count {
        return Err(format!("expected a vector of {count}"));
    }
    let (space, base, displacement) = address(b, place, stated)?;
    let results = values.elements().iter().map(|value| b.result(value, ty));
    let results = results.collect::<Parsed<Vec<_>>>()?;
    let [size, operation] = [ty.bytes() as u64, operation].map(|it| b.constant(Class::Narrow, it));
    let handler = handler!(|exec, insn, mask| exec.load_reduce(insn, mask));
    let insn = b.emit(Op::Lanes(handler), &results, &[base, size, operation]);
    insn.access = Access { multimem: true, ..Access::new(space, order, scope) };
    insn.immediate = displacement;
    Ok(())
}

/// Rounds to the type after every member.
fn fold(name: &str, ty: Type) -> impl Fn([u64; 4]) -> u64 + Send + Sync + use<> {
    let (codec, wants_max) = (Codec::plain(ty), name == "max");
    let combine: crate::code::Scalar = match name {
        "add" if ty == Type::F64 => Box::new(codec.map(|x, y, _| x + y)),
        "add" if ty.is_float() => {
            Box::new(codec.map(|x, y, _| sticky_sum(x, y, Rounding::NearestEven)))
        }
        "add" => Box::new(|[x, y, ..]| x.wrapping_add(y)),
        "and" => Box::new(|[x, y, ..]| x & y),
        "or" => Box::new(|[x, y, ..]| x | y),
        "xor" => Box::new(|[x, y, ..]| x ^ y),
        _ if ty.is_float() => Box::new(codec.map(move |x, y, _| extremum(x, y, wants_max, false))),
        _ => Box::new(
            move |[x, y, ..]| if (ty.integer(y) > ty.integer(x)) == wants_max { y } else { x },
        ),
    };
    move |[total, value, is_first, _]| {
        if is_first != 0 { value } else { combine([total, value, 0, 0]) }
    }
}

/// Keeps the sum of each of up to two halves as an `f32`, until the last member.
fn wide_sum(ty: Type) -> impl Fn([u64; 4]) -> u64 + Send + Sync + use<> {
    let codec = Codec::plain(ty);
    move |[totals, values, is_first, is_last]| {
        (0..ty.bits() / 16).fold(0, |packed, half| {
            let mut sum = codec.read(values >> (16 * half)) as f32;
            if is_first == 0 {
                sum += f32::from_bits((totals >> (32 * half)) as u32);
            }
            packed
                | match is_last {
                    0 => u64::from(sum.to_bits()) << (32 * half),
                    _ => codec.write(sum.into()) << (16 * half),
                }
        })
    }
}
