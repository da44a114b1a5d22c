//! Comparison and selection.

use std::cmp::Ordering;

use super::bits::predicate_logic;
use super::float::Codec;
use super::{Builder, UNSUPPORTED_TYPE, moves};
use crate::code::{Class, Handler, Op, Operand};
use crate::lanes::Word;
use crate::parse::{Arg, Instruction, Parsed};
use crate::types::Type;

/// A comparison, as the set of outcomes for which it holds.
#[derive(Clone, Copy)]
struct Relation(u8);

const LESS: u8 = 1;
const EQUAL: u8 = 2;
const GREATER: u8 = 4;
const UNORDERED: u8 = 8;

impl Relation {
    fn from_name(name: &str) -> Option<Self> {
        Some(Self(match name {
            "eq" => EQUAL,
            "ne" => LESS | GREATER,
            "lt" | "lo" => LESS,
            "le" | "ls" => LESS | EQUAL,
            "gt" | "hi" => GREATER,
            "ge" | "hs" => GREATER | EQUAL,
            "num" => LESS | EQUAL | GREATER,
            "nan" => UNORDERED,
            _ => Self::from_name(name.strip_suffix('u')?)?.0 | UNORDERED,
        }))
    }

    fn holds(self, x: f64, y: f64) -> bool {
        let outcome = match x.partial_cmp(&y) {
            Some(Ordering::Less) => LESS,
            Some(Ordering::Equal) => EQUAL,
            Some(Ordering::Greater) => GREATER,
            None => UNORDERED,
        };
        self.0 & outcome != 0
    }

    fn on_integers(self, ty: Type) -> Parsed<Handler> {
        Ok(match (self.0 & LESS != 0, self.0 & EQUAL != 0, self.0 & GREATER != 0) {
            _ if self.0 & UNORDERED != 0 || ty.bits() < 16 => return Err(UNSUPPORTED_TYPE.into()),
            (false, true, false) => with_integer!(ty, T => comparison!(|x, y: T| x == y)),
            (true, false, true) => with_integer!(ty, T => comparison!(|x, y: T| x != y)),
            (true, false, false) => with_integer!(ty, T => comparison!(|x, y: T| x < y)),
            (true, true, false) => with_integer!(ty, T => comparison!(|x, y: T| x <= y)),
            (false, false, true) => with_integer!(ty, T => comparison!(|x, y: T| x > y)),
            (false, true, true) => with_integer!(ty, T => comparison!(|x, y: T| x >= y)),
            _ => return Err(UNSUPPORTED_TYPE.into()),
        })
    }
}

/// `setp` and `set`.
pub(super) fn compare<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let relation = i.take_with(Relation::from_name).ok_or("the comparison is missing")?;
    let result_type = if i.opcode == "set" { i.take_type()? } else { Type::Pred };
    let ty = i.take_type()?;
    let codec = Codec { flush: i.take("ftz"), ..Codec::plain(ty) };
    let combiner = i.take_any(&["and", "or", "xor"]);
    let (result, x, y, combined) = match (&i.args[..], combiner) {
        ([result, x, y], None) => (result, x, y, None),
        ([result, x, y, other], Some(name)) => {
            (result, x, y, Some((predicate_logic(name), b.input(other, Type::Pred)?)))
        }
        _ => return Err("wrong number of operands".into()),
    };
    let inputs = [b.input(x, ty)?, b.input(y, ty)?];
    let test = |b: &mut Builder, result: Operand, at: u32| {
        if ty.is_float() {
            b.emit_scalar(result, &inputs, move |[x, y, ..]| {
                relation.holds(codec.read(x >> at), codec.read(y >> at)).into()
            });
        } else {
            b.emit(Op::Lanes(relation.on_integers(ty)?), &[result], &inputs);
        }
        Parsed::Ok(())
    };
    if result_type == Type::Pred && combined.is_none() && matches!(result, Arg::Name(..)) {
        let result = b.result(result, Type::Pred)?;
        return test(b, result, 0);
    }

    // The second outcome is that of the upper halves of a pair, or else the opposite of the first.
    let mut outcomes = [b.temporary(Class::Predicate), b.temporary(Class::Predicate)];
    test(b, outcomes[0], 0)?;
    match ty {
        Type::Pair(format) => test(b, outcomes[1], format.bits())?,
        _ => outcomes[1] = b.compute(predicate_logic("xor"), Class::Predicate, &outcomes[..1], 0),
    }
    if let Some((combine, other)) = combined {
        outcomes =
            outcomes.map(|outcome| b.compute(combine, Class::Predicate, &[outcome, other], 0));
    }
    if result_type == Type::Pred {
        for (result, outcome) in b.result_pair(result, Type::Pred)?.into_iter().zip(outcomes) {
            b.emit(Op::Lanes(moves::copy(Type::Pred)), &[result], &[outcome]);
        }
        return Ok(());
    }
    let is_pair = matches!(ty, Type::Pair(_));
    let truth = match result_type.is_float() {
        true => Codec::plain(result_type).write(1.0),
        false if is_pair => 0xffff,
        false => !0,
    };
    let result = b.result(result, result_type)?;
    b.emit_scalar(result, &outcomes, move |[low, high, ..]| {
        (low * truth) | if is_pair { (high * truth) << 16 } else { 0 }
    });
    Ok(())
}

pub(super) fn select<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let ty = i.take_type()?;
    if ty == Type::Pred {
        return Err(UNSUPPORTED_TYPE.into());
    }
    let handler = with_word!(ty, T => handler!(|exec, insn, mask| {
        let [result, x, y, condition, ..] = insn.operands;
        let registers = &mut exec.registers;
        let (x, y, condition) = (registers.read::<T>(x), registers.read::<T>(y), registers.predicate(condition));
        let chosen = T::blend(condition, x, y);
        registers.write(result, &chosen, mask);
        Ok(())
    }));
    b.vector(i, &[ty, ty, ty, Type::Pred], handler)
}

/// `testp`.
pub(super) fn classify<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let test: fn(f64) -> bool = match i.require(&["finite", "infinite", "number", "notanumber"])? {
        "finite" => f64::is_finite,
        "infinite" => f64::is_infinite,
        "number" => |value| !value.is_nan(),
        _ => f64::is_nan,
    };
    let codec = Codec::plain(i.take_type()?);
    b.scalar(i, &[Type::Pred, codec.ty], move |[x, ..]| test(codec.read(x)).into())
}
