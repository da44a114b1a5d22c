//! Integer arithmetic.

use super::{Builder, UNSUPPORTED_TYPE, moves};
use crate::code::{Class, Op};
use crate::parse::{Instruction, Parsed};
use crate::types::Type;

pub(super) fn arithmetic<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>, ty: Type) -> Parsed<()> {
    if i.modifiers.contains(&"cc") || matches!(i.opcode, "addc" | "subc" | "madc") {
        return with_carry(b, i, ty);
    }
    let (unary, binary) = (&[ty; 2], &[ty; 3]);
    let opcode = i.opcode;
    match opcode {
        "add" | "sub" if i.take("sat") => {
            let sign = if i.opcode == "add" { 1 } else { -1 };
            b.scalar(i, binary, move |[x, y, ..]| ty.saturate(ty.integer(x) + sign * ty.integer(y)) as u64)
        }
        "add" => b.vector(i, binary, with_word!(ty, T => lanewise!(|x: T, y: T| -> T { x.wrapping_add(y) }))),
        "sub" => b.vector(i, binary, with_word!(ty, T => lanewise!(|x: T, y: T| -> T { x.wrapping_sub(y) }))),
        "neg" => b.vector(i, unary, with_word!(ty, T => lanewise!(|x: T| -> T { x.wrapping_neg() }))),
        "min" => b.vector(i, binary, with_integer!(ty, T => lanewise!(|x: T, y: T| -> T { x.min(y) }))),
        "max" => b.vector(i, binary, with_integer!(ty, T => lanewise!(|x: T, y: T| -> T { x.max(y) }))),
        "abs" => b.scalar(i, unary, move |[x, ..]| ty.integer(x).unsigned_abs() as u64),
        "sad" => b.scalar(i, &[ty; 4], move |[x, y, z, _]| z.wrapping_add(ty.integer(x).abs_diff(ty.integer(y)) as u64)),
        // PTX leaves division by zero unspecified; it does not fault.
        "div" => b.vector(i, binary, with_integer!(ty, T => lanewise!(|x: T, y: T| -> T { if y == 0 { !0 } else { x.wrapping_div(y) } }))),
        "rem" => b.vector(i, binary, with_integer!(ty, T => lanewise!(|x: T, y: T| -> T { if y == 0 { !0 } else { x.wrapping_rem(y) } }))),
        "mul" | "mad" => multiply(b, i, ty),
        "mul24" | "mad24" => {
            let shift = if i.require(&["lo", "hi"])? == "hi" { 16 } else { 0 };
            let factor = if ty.is_signed() { Type::Signed(24) } else { Type::Unsigned(24) };
            let adds = i.opcode == "mad24";
            b.scalar(i, &[ty; 4][..3 + usize::from(adds)], move |[x, y, z, _]| {
                (((factor.integer(x) * factor.integer(y)) >> shift) as u64).wrapping_add(if adds { z } else { 0 })
            })
        }
        _ => Err(UNSUPPORTED_TYPE.into()),
    }
}

fn multiply<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>, ty: Type) -> Parsed<()> {
    let part = i.require(&["lo", "hi", "wide"])?;
    let adds = i.opcode == "mad";
    let result = if part == "wide" { Type::Bits(2 * ty.bits()) } else { ty };
    let types = &[result, ty, ty, result][..3 + usize::from(adds)];
    let handler = match (part, adds, ty) {
        ("lo", false, _) => with_word!(ty, T => lanewise!(|x: T, y: T| -> T { x.wrapping_mul(y) })),
        ("lo", true, _) => {
            with_word!(ty, T => lanewise!(|x: T, y: T, z: T| -> T { x.wrapping_mul(y).wrapping_add(z) }))
        }
        ("wide", false, Type::Unsigned(32)) => {
            lanewise!(|x: u32, y: u32| -> u64 { u64::from(x) * u64::from(y) })
        }
        ("wide", false, Type::Signed(32)) => {
            lanewise!(|x: i32, y: i32| -> i64 { i64::from(x) * i64::from(y) })
        }
        ("wide", ..) if ty.bits() == 64 => return Err(UNSUPPORTED_TYPE.into()),
        ("hi", false, Type::Unsigned(32)) => {
            lanewise!(|x: u32, y: u32| -> u32 { ((u64::from(x) * u64::from(y)) >> 32) as u32 })
        }
        ("hi", false, Type::Unsigned(64)) => {
            lanewise!(|x: u64, y: u64| -> u64 { ((u128::from(x) * u128::from(y)) >> 64) as u64 })
        }
        _ => {
            let shift = if part == "hi" { ty.bits() } else { 0 };
            return b.scalar(i, types, move |[x, y, z, _]| {
                product(ty, x, y, shift).wrapping_add(if adds { z } else { 0 })
            });
        }
    };
    b.vector(i, types, handler)
}

fn product(ty: Type, x: u64, y: u64, shift: u32) -> u64 {
    (ty.integer(x).wrapping_mul(ty.integer(y)) >> shift) as u64
}

/// `add.cc`, `addc` and their kin.
fn with_carry<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>, ty: Type) -> Parsed<()> {
    let (sets_carry, uses_carry) = (i.take("cc"), i.opcode.len() == 4);
    let (multiplies, subtracts) = (i.opcode.starts_with("mad"), i.opcode.starts_with("sub"));
    if !multiplies && !subtracts && !i.opcode.starts_with("add") {
        return Err("unknown modifier `.cc`".into());
    }
    let shift = if multiplies && i.require(&["lo", "hi"])? == "hi" { ty.bits() } else { 0 };
    let (result, mut inputs) = b.operands(i, &[ty; 4][..3 + usize::from(multiplies)])?;
    let (carry, zero) = (b.carry(), b.constant(Class::Narrow, 0));
    inputs.resize(3, zero);
    inputs.push(if uses_carry { carry } else { zero });
    let unsigned = Type::Unsigned(ty.bits());
    let total = move |[x, y, z, carry]: [u64; 4]| {
        let (x, y) = if multiplies { (product(ty, x, y, shift), z) } else { (x, y) };
        let (x, y) = (unsigned.integer(x), unsigned.integer(y) + i128::from(carry));
        if subtracts { x - y } else { x + y }
    };
    // The result may be one of the inputs, which the carry still needs.
    let sum = b.temporary(Class::of(ty));
    b.emit_scalar(sum, &inputs, move |inputs| total(inputs) as u64);
    if sets_carry {
        b.emit_scalar(carry, &inputs, move |inputs| (total(inputs) >> ty.bits()) as u64 & 1);
    }
    b.emit(Op::Lanes(moves::copy(ty)), &[result], &[sum]);
    Ok(())
}

/// The instructions on two halves or four bytes, without selectors or masks.
pub(super) fn packed<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let (name, count) = i.opcode.split_at(i.opcode.len() - 1);
    let width = if count == "2" { 16 } else { 8 };
    let part = |ty: Type| if ty.is_signed() { Type::Signed(width) } else { Type::Unsigned(width) };
    let result = if name == "vset" { Type::Unsigned(width) } else { part(i.take_type()?) };
    let (left, right) = (part(i.take_type()?), part(i.take_type()?));
    let operation: fn(i128, i128) -> i128 = match name {
        "vadd" => |x, y| x + y,
        "vsub" => |x, y| x - y,
        "vavrg" => |x, y| (x + y + i128::from(x + y >= 0)) >> 1,
        "vabsdiff" => |x, y| (x - y).abs(),
        "vmin" => i128::min,
        "vmax" => i128::max,
        _ => match i.require(&["eq", "ne", "lt", "le", "gt", "ge"])? {
            "eq" => |x, y| (x == y).into(),
            "ne" => |x, y| (x != y).into(),
            "lt" => |x, y| (x < y).into(),
            "le" => |x, y| (x <= y).into(),
            "gt" => |x, y| (x > y).into(),
            _ => |x, y| (x >= y).into(),
        },
    };
    let (saturates, accumulates) = (i.take("sat"), i.take("add"));
    b.scalar(i, &[Type::B32; 4], move |[x, y, z, _]| {
        (0..32).step_by(width as usize).fold(if accumulates { z } else { 0 }, |total, at| {
            let value = operation(left.integer(x >> at), right.integer(y >> at));
            let value = if saturates { result.saturate(value) } else { value } as u64;
            if accumulates {
                total.wrapping_add(value)
            } else {
                total | (value & ((1 << width) - 1)) << at
            }
        })
    })
}

pub(super) fn dot_product<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let byte = |ty: Type| if ty.is_signed() { Type::Signed(8) } else { Type::Unsigned(8) };
    let (left, right) = (byte(i.take_type()?), byte(i.take_type()?));
    b.scalar(i, &[Type::B32; 4], move |[x, y, z, _]| {
        let products = [0, 8, 16, 24].map(|at| left.integer(x >> at) * right.integer(y >> at));
        z.wrapping_add(products.iter().sum::<i128>() as u64)
    })
}
