//! Logic, shifts and bit fields.

use super::{Builder, UNSUPPORTED_TYPE};
use crate::code::Handler;
use crate::parse::{Instruction, Parsed};
use crate::types::Type;

/// `and`, `or` or `xor` of two predicates. A missing operand is true, so `xor` also serves as `not`.
pub(super) fn predicate_logic(name: &str) -> Handler {
    macro_rules! combine {
        ($operator:tt) => {
            handler!(|exec, insn, mask| {
                let [result, x, y, ..] = insn.operands;
                let bits = exec.registers.predicate(x) $operator exec.registers.predicate(y);
                exec.registers.write_predicate(result, bits, mask);
                Ok(())
            })
        };
    }
    match name {
        "and" => combine!(&),
        "or" => combine!(|),
        _ => combine!(^),
    }
}

pub(super) fn logic<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let ty = i.take_type()?;
    let (unary, binary) = (&[ty; 2], &[ty; 3]);
    match (i.opcode, ty) {
        ("not", Type::Pred) => b.vector(i, unary, predicate_logic("xor")),
        ("and" | "or" | "xor", Type::Pred) => b.vector(i, binary, predicate_logic(i.opcode)),
        ("and", _) => {
            b.vector(i, binary, with_word!(ty, T => lanewise!(|x: T, y: T| -> T { x & y })))
        }
        ("or", _) => {
            b.vector(i, binary, with_word!(ty, T => lanewise!(|x: T, y: T| -> T { x | y })))
        }
        ("xor", _) => {
            b.vector(i, binary, with_word!(ty, T => lanewise!(|x: T, y: T| -> T { x ^ y })))
        }
        ("not", _) => b.vector(i, unary, with_word!(ty, T => lanewise!(|x: T| -> T { !x }))),
        ("cnot", _) => b.scalar(i, unary, move |[x, ..]| (ty.integer(x) == 0).into()),
        ("lop3", Type::B32) => b.vector(
            i,
            &[ty; 5],
            lanewise!(|x: u32, y: u32, z: u32, table: u32| -> u32 { look_up(x, y, z, table) }),
        ),
        _ => Err(UNSUPPORTED_TYPE.into()),
    }
}

#[inline(always)]
fn look_up(x: u32, y: u32, z: u32, table: u32) -> u32 {
    let entry = |index: u32| (table >> index & 1).wrapping_neg();
    let choose = |by: u32, one: u32, zero: u32| (by & one) | (!by & zero);
    let pair = |index| choose(z, entry(index + 1), entry(index));
    choose(x, choose(y, pair(6), pair(4)), choose(y, pair(2), pair(0)))
}

pub(super) fn shift<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let ty = i.take_type()?;
    if ty.bits() < 16 || ty.is_float() {
        return Err(UNSUPPORTED_TYPE.into());
    }
    if i.opcode == "shf" {
        let handler = match (i.require(&["l", "r"])?, i.require(&["wrap", "clamp"])?) {
            ("l", "wrap") => {
                lanewise!(|x: u32, y: u32, n: u32| -> u32 { (join(x, y) << (n % 32) >> 32) as u32 })
            }
            ("l", _) => lanewise!(|x: u32, y: u32, n: u32| -> u32 {
                (join(x, y) << n.min(32) >> 32) as u32
            }),
            (_, "wrap") => {
                lanewise!(|x: u32, y: u32, n: u32| -> u32 { (join(x, y) >> (n % 32)) as u32 })
            }
            _ => lanewise!(|x: u32, y: u32, n: u32| -> u32 { (join(x, y) >> n.min(32)) as u32 }),
        };
        return b.vector(i, &[Type::B32; 4], handler);
    }
    let handler = match i.opcode {
        "shl" => with_word!(ty, T => lanewise!(|x: T, n: u32| -> T { x.unbounded_shl(n) })),
        _ => with_integer!(ty, T => lanewise!(|x: T, n: u32| -> T { x.unbounded_shr(n) })),
    };
    b.vector(i, &[ty, ty, Type::B32], handler)
}

#[inline(always)]
pub(super) fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

pub(super) fn field<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    const B32: Type = Type::B32;
    let ty = i.take_type()?;
    if ty.bits() < 32 || ty.is_float() {
        return Err(UNSUPPORTED_TYPE.into());
    }
    let bits = ty.bits();
    match i.opcode {
        "popc" => b.vector(
            i,
            &[B32, ty],
            with_word!(ty, T => lanewise!(|x: T| -> u32 { x.count_ones() })),
        ),
        "clz" => b.vector(
            i,
            &[B32, ty],
            with_word!(ty, T => lanewise!(|x: T| -> u32 { x.leading_zeros() })),
        ),
        "brev" => {
            b.vector(i, &[ty, ty], with_word!(ty, T => lanewise!(|x: T| -> T { x.reverse_bits() })))
        }
        "bfind" => {
            let as_shift = i.take("shiftamt");
            b.scalar(i, &[B32, ty], move |[x, ..]| {
                let value = ty.integer(x);
                let highest = if value < 0 { !value } else { value }.checked_ilog2();
                highest.map_or(!0, |bit| if as_shift { bits - 1 - bit } else { bit }).into()
            })
        }
        "bfe" if ty.is_signed() => {
            b.scalar(i, &[ty, ty, B32, B32], move |[x, start, len, _]| match len as u8 {
                0 => 0,
                len => Type::Signed(len.min(64).into())
                    .integer(ty.integer(x).unbounded_shr(start as u32 & 0xff) as u64)
                    as u64,
            })
        }
        "bfe" => b.vector(
            i,
            &[ty, ty, B32, B32],
            with_word!(ty, T => lanewise!(|x: T, start: u32, len: u32| -> T {
                x.unbounded_shr(start & 0xff) & !T::MAX.unbounded_shl(len & 0xff)
            })),
        ),
        "bfi" => b.vector(
            i,
            &[ty, ty, ty, B32, B32],
            with_word!(ty, T => lanewise!(|x: T, base: T, start: u32, len: u32| -> T {
                let field = (!T::MAX.unbounded_shl(len & 0xff)).unbounded_shl(start & 0xff);
                (base & !field) | (x.unbounded_shl(start & 0xff) & field)
            })),
        ),
        _ => b.vector(
            i,
            &[B32; 4],
            lanewise!(|x: u32, y: u32, selector: u32| -> u32 { permute(x, y, selector) }),
        ),
    }
}

#[inline(always)]
fn permute(low: u32, high: u32, selector: u32) -> u32 {
    let mut result = 0;
    for position in 0..4 {
        let choice = selector >> (4 * position);
        let byte = (if choice & 4 == 0 { low } else { high }) >> (8 * (choice & 3)) & 0xff;
        result |= (if choice & 8 == 0 { byte } else { (byte >> 7) * 0xff }) << (8 * position);
    }
    result
}
