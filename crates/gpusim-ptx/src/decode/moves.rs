//! Moves, special registers and address conversions.

use super::bits::{join, predicate_logic};
use super::{Builder, UNSUPPORTED_TYPE};
use crate::code::{Class, Handler, Op, Operand};
use crate::lanes::LANES;
use crate::parse::{Arg, Instruction, Parsed};
use crate::types::{Space, Type};

pub(super) fn copy(ty: Type) -> Handler {
    match ty {
        Type::Pred => predicate_logic("and"),
        _ => with_word!(ty, T => lanewise!(|x: T| -> T { x })),
    }
}

pub(super) fn mov<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let ty = i.take_type()?;
    let part_type = |count: usize| match (ty.bits(), count) {
        (16, 2) | (32 | 64, 2 | 4) => Ok(Type::Bits(ty.bits() / count as u32)),
        _ => Err(UNSUPPORTED_TYPE),
    };
    match i.exactly()? {
        [Arg::List(parts), whole] if parts.len() > 1 => {
            let part = part_type(parts.len())?;
            let whole = b.input(whole, ty)?;
            let extract =
                with_word!(ty, T => lanewise!(|x: T, at: u32| -> u32 { x.wrapping_shr(at) as _ }));
            for (position, arg) in
                parts.iter().enumerate().filter(|(_, arg)| !matches!(arg, Arg::Name("_", _)))
            {
                let (result, at) = (
                    b.result(arg, part)?,
                    b.constant(Class::Narrow, position as u64 * u64::from(part.bits())),
                );
                b.emit(Op::Lanes(extract), &[result], &[whole, at]);
            }
        }
        [whole, Arg::List(parts)] if parts.len() > 1 => {
            let part = part_type(parts.len())?;
            let inputs = parts.iter().map(|arg| b.input(arg, part)).collect::<Parsed<Vec<_>>>()?;
            let pack = match (part.bits(), parts.len()) {
                (8, 2) => lanewise!(|x: u8, y: u8| -> u16 { u16::from_le_bytes([x, y]) }),
                (8, _) => lanewise!(|x: u8, y: u8, z: u8, w: u8| -> u32 {
                    u32::from_le_bytes([x, y, z, w])
                }),
                (16, 2) => lanewise!(|x: u32, y: u32| -> u32 { x & 0xffff | y << 16 }),
                (16, _) => lanewise!(|x: u32, y: u32, z: u32, w: u32| -> u64 {
                    join(x & 0xffff | y << 16, z & 0xffff | w << 16)
                }),
                _ => lanewise!(|x: u32, y: u32| -> u64 { join(x, y) }),
            };
            let result = b.result(whole, ty)?;
            b.emit(Op::Lanes(pack), &[result], &inputs);
        }
        _ => b.vector(i, &[ty, ty], copy(ty))?,
    }
    Ok(())
}

/// `cvta` and `isspacep`.
pub(super) fn address_space<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let space =
        i.take_with(Space::from_name).ok_or("the state space is missing or not supported")?;
    if i.opcode == "isspacep" {
        return b.scalar(i, &[Type::Pred, Type::B64], move |[address, ..]| {
            (Space::of(address) == space).into()
        });
    }
    i.require(&["u64"])?;
    let change = if i.take("to") { space.window().wrapping_neg() } else { space.window() };
    i.args.push(Arg::Integer(change));
    b.vector(i, &[Type::B64; 3], lanewise!(|x: u64, y: u64| -> u64 { x.wrapping_add(y) }))
}

/// The address of the global that the immediate names, plus the input.
pub(super) fn global_address() -> Handler {
    handler!(|exec, insn, mask| {
        let displacement = exec.registers.lane(insn.operands[1], 0);
        let address = exec.launch.globals[insn.immediate as usize].wrapping_add(displacement);
        exec.registers.write(insn.operands[0], &[address; LANES], mask);
        Ok(())
    })
}

pub(super) fn special_register(b: &mut Builder, name: &str) -> Parsed<Operand> {
    macro_rules! read {
        (|$exec:ident, $axis:pat_param, $lane:pat_param| $value:expr) => {
            handler!(|$exec, insn, mask| {
                let $axis = insn.immediate as usize;
                let values: [u32; LANES] = std::array::from_fn(|$lane| $value);
                $exec.registers.write(insn.operands[0], &values, mask);
                Ok(())
            })
        };
    }
    let (base, axis) = match name.split_once('.') {
        Some((base, "x")) => (base, Some(0)),
        Some((base, "y")) => (base, Some(1)),
        Some((base, "z")) => (base, Some(2)),
        _ => (name, None),
    };
    let handler = match (base, axis) {
        ("%tid", Some(_)) => {
            read!(|exec, axis, lane| exec.launch.thread_index(exec.warp * LANES + lane)[axis])
        }
        ("%ntid", Some(_)) => read!(|exec, axis, _| exec.launch.block[axis]),
        ("%ctaid", Some(_)) => read!(|exec, axis, _| exec.block.index[axis]),
        ("%nctaid", Some(_)) => read!(|exec, axis, _| exec.launch.grid[axis]),
        ("%laneid", None) => read!(|exec, _, lane| lane as u32),
        ("%warpid", None) => read!(|exec, _, _| exec.warp as u32),
        ("%lanemask_eq", None) => read!(|exec, _, lane| 1 << lane),
        ("%lanemask_lt", None) => read!(|exec, _, lane| !(!0 << lane)),
        ("%lanemask_le", None) => read!(|exec, _, lane| !(!1 << lane)),
        ("%lanemask_gt", None) => read!(|exec, _, lane| !1 << lane),
        ("%lanemask_ge", None) => read!(|exec, _, lane| !0 << lane),
        ("%dynamic_smem_size", None) => read!(|exec, _, _| exec.launch.dynamic_shared_bytes as u32),
        ("WARP_SZ", None) => return Ok(b.constant(Class::Narrow, LANES as u64)),
        ("%globaltimer" | "%clock64" | "%clock", None) => {
            let now = handler!(|exec, insn, mask| {
                exec.registers.write(insn.operands[0], &[crate::clock::nanoseconds(); LANES], mask);
                Ok(())
            });
            return Ok(b.compute(now, Class::Wide, &[], 0));
        }
        _ => return Err(format!("unknown name `{name}`")),
    };
    Ok(b.compute(handler, Class::Narrow, &[], axis.unwrap_or(0)))
}
