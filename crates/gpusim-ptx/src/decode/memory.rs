//! Loads, stores, atomics and fences.

use std::sync::atomic::{self, Ordering};

use super::builder::Name;
use super::float::{Codec, extremum};
use super::{Builder, UNSUPPORTED_TYPE};
use crate::code::{Access, Class, Handler, Op, Operand, Scope};
use crate::minifloat::{Rounding, sticky_sum};
use crate::parse::{Arg, Instruction, Parsed};
use crate::types::{Space, Type};

/// No launch has clusters, so each block is its own.
pub(super) fn take_scope(i: &mut Instruction) -> Option<Scope> {
    i.take_with(|name| match name {
        "cta" | "cluster" => Some(Scope::Block),
        "gpu" | "gl" => Some(Scope::Gpu),
        "sys" => Some(Scope::System),
        _ => None,
    })
}

/// Modifiers that only advise the caches.
const CACHE_HINTS: &[&str] = &[
    "ca",
    "cg",
    "cs",
    "lu",
    "wb",
    "wt",
    "nc",
    "L1::evict_normal",
    "L1::evict_unchanged",
    "L1::evict_first",
    "L1::evict_last",
    "L1::no_allocate",
    "L2::64B",
    "L2::128B",
    "L2::256B",
];

/// The space that is accessed, the base operand, and what to add to it for a generic address.
pub(super) fn address<'t>(
    b: &mut Builder<'t>,
    arg: &Arg<'t>,
    stated: Space,
) -> Parsed<(Space, Operand, u64)> {
    let Arg::Address(inner) = arg else { return Err("expected an address".into()) };
    let (space, base, displacement) = match **inner {
        Arg::Name(name, displacement) => {
            match b.lookup(name).ok_or_else(|| format!("unknown name `{name}`"))? {
                Name::Register(register) if register.class() != Class::Predicate => {
                    (stated, register, displacement)
                }
                variable => {
                    let (space, base) = b.address_of(variable, Class::Wide, 0)?;
                    (space, base, displacement)
                }
            }
        }
        Arg::Integer(address) => (stated, b.constant(Class::Wide, 0), address),
        _ => return Err("expected an address".into()),
    };
    Ok((space, base, displacement.wrapping_add(space.window())))
}

pub(super) fn transfer<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let ty = i.take_type()?;
    let stated = i.take_space();
    let order = i.take_any(&["volatile", "relaxed", "acquire", "release", "cv"]);
    i.take_any(&["weak", "mmio"]);
    let scope = take_scope(i).unwrap_or(Scope::System);
    while i.take_any(CACHE_HINTS).is_some() {}
    let count = i.take_with(|name| name.strip_prefix('v')?.parse().ok()).unwrap_or(1);

    let multimem = i.opcode == "multimem";
    let stores = i.opcode == "st" || multimem;
    let [first, second] = i.exactly()?;
    let (place, values) =
        if stores { (first, second.elements()) } else { (second, first.elements()) };
    if values.len() != count {
        return Err(format!("expected a vector of {count}"));
    }
    let handler = mover(stores, ty, count).ok_or(UNSUPPORTED_TYPE)?;
    let (space, base, displacement) = address(b, place, stated)?;
    let operand = if stores { Builder::input } else { Builder::result };
    let mut operands =
        values.iter().map(|value| operand(b, value, ty)).collect::<Parsed<Vec<_>>>()?;
    operands.push(base);
    let (results, inputs) = operands.split_at(if stores { 0 } else { count });
    let insn = b.emit(Op::Lanes(handler), results, inputs);
    insn.access = Access { multimem, ..Access::new(space, order, scope) };
    insn.immediate = displacement;
    insn.publishes = stores && space != Space::Local;
    Ok(())
}

fn mover(stores: bool, ty: Type, count: usize) -> Option<Handler> {
    macro_rules! by_count {
        ($method:ident: $($count:literal)*) => {
            match count {
                $($count => Some(handler!(|exec, insn, mask| exec.$method::<T, $count>(insn, mask))),)*
                _ => None,
            }
        };
    }
    match (stores, ty) {
        (_, Type::Pred) => None,
        (false, Type::Signed(bits @ (8 | 16))) => {
            with_type!(bits, T { 8 => i8, _ => i16 } by_count!(load: 1 2 4))
        }
        (false, _) => {
            with_type!(ty.bits(), T { 8 => u8, 16 => u16, 32 => u32, _ => u64 } by_count!(load: 1 2 4 8))
        }
        (true, _) => {
            with_type!(ty.bits(), T { 8 => u8, 16 => u16, 32 => u32, _ => u64 } by_count!(store: 1 2 4 8))
        }
    }
}

/// `atom` and `red`. Operands: old value, two arguments, address, and the operation's index.
pub(super) fn atomic<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let ty = i.take_type()?;
    let stated = i.take_space();
    let order = i.take_any(&["relaxed", "acquire", "release", "acq_rel"]).or(Some("relaxed"));
    let multimem = i.opcode == "multimem";
    let scope = take_scope(i).unwrap_or(if multimem { Scope::System } else { Scope::Gpu });
    i.take("noftz");
    let name =
        i.require(&["add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"])?;
    let codec = Codec { flush: ty == Type::F32 && stated != Space::Shared, ..Codec::plain(ty) };
    let value = move |raw| ty.integer(raw);
    let wants_max = name == "max";
    let operation = match name {
        "add" if ty == Type::F64 => b.add_scalar(codec.map(|x, y, _| x + y)),
        "add" if ty.is_float() => {
            b.add_scalar(codec.map(|x, y, _| sticky_sum(x, y, Rounding::NearestEven)))
        }
        "min" | "max" if ty.is_float() => {
            b.add_scalar(codec.map(move |x, y, _| extremum(x, y, wants_max, false)))
        }
        "add" => b.add_scalar(|[old, x, ..]| old.wrapping_add(x)),
        "min" | "max" => b.add_scalar(
            move |[old, x, ..]| if (value(x) > value(old)) == wants_max { x } else { old },
        ),
        "and" => b.add_scalar(|[old, x, ..]| old & x),
        "or" => b.add_scalar(|[old, x, ..]| old | x),
        "xor" => b.add_scalar(|[old, x, ..]| old ^ x),
        "inc" => b.add_scalar(|[old, x, ..]| if old >= x { 0 } else { old + 1 }),
        "dec" => b.add_scalar(|[old, x, ..]| if old == 0 || old > x { x } else { old - 1 }),
        "exch" => b.add_scalar(|[_, x, ..]| x),
        _ => b.add_scalar(move |[old, x, y, _]| if value(old) == value(x) { y } else { old }),
    };
    if i.opcode != "atom" {
        i.args.insert(0, Arg::Name("_", 0));
    }
    if name != "cas" {
        i.args.push(Arg::Integer(0));
    }
    let handler = match ty.bytes() {
        2 => handler!(|exec, insn, mask| exec.atomic(insn, mask, 2)),
        4 => handler!(|exec, insn, mask| exec.atomic(insn, mask, 4)),
        8 => handler!(|exec, insn, mask| exec.atomic(insn, mask, 8)),
        _ => return Err(UNSUPPORTED_TYPE.into()),
    };
    let [result, place, x, y] = i.exactly()?;
    let (space, base, displacement) = address(b, place, stated)?;
    let inputs = [b.input(x, ty)?, b.input(y, ty)?, base, b.constant(Class::Narrow, operation)];
    let result = b.result(result, ty)?;
    let insn = b.emit(Op::Lanes(handler), &[result], &inputs);
    insn.access = Access { multimem, ..Access::new(space, order, scope) };
    insn.immediate = displacement;
    Ok(())
}

pub(super) fn fence<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let order = i.take_any(&["sc", "acq_rel", "acquire", "release"]).or(Some("acq_rel"));
    let scope = take_scope(i).ok_or("expected a scope")?;
    i.exactly::<0>()?;
    let fence = handler!(|exec, insn, _mask| {
        exec.count_fence(insn.access);
        exec.release(insn.access);
        // Orders this process's simulated accesses as other processes and host threads see them.
        atomic::fence(Ordering::SeqCst);
        exec.acquire(insn.access);
        Ok(())
    });
    b.emit(Op::Lanes(fence), &[], &[]).access = Access::new(Space::Generic, order, scope);
    Ok(())
}
