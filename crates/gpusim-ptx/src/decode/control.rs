//! Branches, calls, barriers and warp-wide operations.

use super::Builder;
use super::builder::Name;
use crate::code::{Barrier, BarrierAction, CallSite, Class, Collective, Edge, Op};
use crate::fault::{FaultKind, LaneFault};
use crate::lanes::{LANES, first_lane};
use crate::parse::{Arg, Instruction, Parsed};
use crate::types::Type;

const NOWHERE: Arg = Arg::Name("_", 0);
const ZERO: Arg = Arg::Integer(0);

pub(super) fn simple<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    i.take("uni");
    let modifier = i.take_any(match i.opcode {
        "brx" => &["idx"],
        "nanosleep" => &["u32"],
        "activemask" => &["b32"],
        _ => &[],
    });
    match (i.opcode, &i.args[..], modifier) {
        ("bra", &[Arg::Name(label, 0)], _) => {
            let label = b.use_label(label);
            b.emit(Op::Branch(Edge::Forward), &[], &[]).immediate = label as u64;
        }
        ("brx", [index, Arg::Name(table, 0)], Some(_)) => {
            let Some(Name::JumpTable(table)) = b.lookup(table) else {
                return Err(format!("unknown jump table `{table}`"));
            };
            let index = b.input(index, Type::B32)?;
            b.emit(Op::Switch, &[], &[index]).immediate = table as u64;
        }
        ("ret", [], _) => drop(b.emit(Op::Return, &[], &[])),
        ("exit", [], _) => drop(b.emit(Op::Exit, &[], &[])),
        ("trap", [], _) => {
            let trap = handler!(|_exec, _insn, mask| Err(LaneFault::new(
                FaultKind::Trap,
                first_lane(mask),
                "trap"
            )
            .into()));
            b.emit(Op::Lanes(trap), &[], &[]);
            b.emit(Op::Exit, &[], &[]);
        }
        // PTX allows a sleep of no length, and a waiting warp is parked anyway.
        ("nanosleep", [duration], Some(_)) => drop(b.input(duration, Type::B32)?),
        ("activemask", _, Some(_)) => {
            let read = handler!(|exec, insn, mask| {
                exec.registers.write(insn.operands[0], &[mask; LANES], mask);
                Ok(())
            });
            b.vector(i, &[Type::B32], read)?;
        }
        _ => return Err("wrong operands or modifiers".into()),
    }
    Ok(())
}

pub(super) fn grid_dependency<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    let run = match i.require(&["wait", "launch_dependents"])? {
        "wait" => handler!(|exec, _insn, _mask| exec.await_prerequisite()),
        _ => handler!(|exec, _insn, _mask| exec.launch_dependents()),
    };
    b.emit(Op::Lanes(run), &[], &[]);
    Ok(())
}

pub(super) fn call<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    i.take("uni");
    let (results, rest) = match &i.args[..] {
        [Arg::List(results), rest @ ..] => (&results[..], rest),
        rest => (&[][..], rest),
    };
    let (callee, arguments) = match rest {
        [callee, Arg::List(arguments), ..] => (callee, &arguments[..]),
        [callee, ..] => (callee, &[][..]),
        [] => return Err("the callee is missing".into()),
    };
    let place = |arg: &Arg| {
        if let Arg::Name(name, 0) = arg
            && let Some(Name::Local(place)) = b.lookup(name)
        {
            return Ok(place);
        }
        Err("arguments and results must be `.param` variables".to_string())
    };
    let places = |args: &[Arg]| args.iter().map(place).collect::<Parsed<_>>();
    let site = CallSite { results: places(results)?, arguments: places(arguments)? };
    let (callee, index) = (b.input(callee, Type::B64)?, b.function.call_sites.len());
    b.function.call_sites.push(site);
    b.emit(Op::Call, &[], &[callee]).immediate = index as u64;
    Ok(())
}

pub(super) fn barrier<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    if i.take("warp") {
        i.require(&["sync"])?;
        let [members] = i.exactly()?;
        return emit_collective(
            b,
            Collective::Sync,
            [Type::B32; 2],
            [&NOWHERE, &ZERO, &ZERO, &ZERO, members],
            0,
        );
    }
    i.take("cta");
    let aligned = i.take("aligned") || i.opcode == "bar";
    let action = match i.require(&["sync", "arrive", "red"])? {
        "sync" => BarrierAction::Sync,
        "arrive" => BarrierAction::Arrive,
        _ => match i.require(&["popc", "and", "or"])? {
            "popc" => BarrierAction::Count,
            "and" => BarrierAction::All,
            _ => BarrierAction::Any,
        },
    };
    let reduces = !matches!(action, BarrierAction::Sync | BarrierAction::Arrive);
    let result_type = if reduces { i.take_type()? } else { Type::Pred };
    let (result, number, count, vote) = match (reduces, &i.args[..]) {
        (false, [number]) if action == BarrierAction::Sync => (&NOWHERE, number, None, &ZERO),
        (false, [number, count]) => (&NOWHERE, number, Some(count), &ZERO),
        (true, [result, number, vote]) => (result, number, None, vote),
        (true, [result, number, count, vote]) => (result, number, Some(count), vote),
        _ => return Err("wrong number of operands".into()),
    };
    let inputs = [
        b.input(number, Type::B32)?,
        b.input(count.unwrap_or(&ZERO), Type::B32)?,
        b.input(vote, Type::Pred)?,
    ];
    let result = b.result(result, result_type)?;
    b.emit(Op::Barrier(Barrier { action, aligned, counted: count.is_some() }), &[result], &inputs);
    Ok(())
}

pub(super) fn collective<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    i.require(&["sync"])?;
    if i.opcode == "elect" {
        let [result, members] = i.exactly()?;
        return emit_collective(
            b,
            Collective::Elect,
            [Type::B32; 2],
            [result, &ZERO, &ZERO, &ZERO, members],
            0,
        );
    }
    let ty = i.take_type()?;
    if i.opcode == "shfl" {
        let kind = match i.require(&["up", "down", "bfly", "idx"])? {
            "up" => Collective::ShuffleUp,
            "down" => Collective::ShuffleDown,
            "bfly" => Collective::ShuffleButterfly,
            _ => Collective::ShuffleIndex,
        };
        return emit_collective(b, kind, [Type::B32; 2], i.exactly()?.each_ref(), 0);
    }
    let opcode = i.opcode;
    let (kind, types, fold) = match opcode {
        "vote" => {
            let kind = match i.require(&["all", "any", "uni", "ballot"])? {
                "all" => Collective::All,
                "any" => Collective::Any,
                "uni" => Collective::Uniform,
                _ => Collective::Ballot,
            };
            (kind, [ty, Type::Pred], 0)
        }
        "match" if i.require(&["any", "all"])? == "any" => {
            (Collective::MatchAny, [Type::B32, ty], 0)
        }
        "match" => (Collective::MatchAll, [Type::B32, ty], 0),
        _ if ty.is_float() => return Err(super::UNSUPPORTED_TYPE.into()),
        _ => {
            let fold: fn(i128, i128) -> i128 =
                match i.require(&["add", "min", "max", "and", "or", "xor"])? {
                    "add" => |x, y| x + y,
                    "min" => i128::min,
                    "max" => i128::max,
                    "and" => |x, y| x & y,
                    "or" => |x, y| x | y,
                    _ => |x, y| x ^ y,
                };
            (
                Collective::Reduce,
                [ty; 2],
                b.add_scalar(move |[x, y, ..]| fold(ty.integer(x), ty.integer(y)) as u64),
            )
        }
    };
    let [result, value, members] = i.exactly()?;
    emit_collective(b, kind, types, [result, value, &ZERO, &ZERO, members], fold)
}

fn emit_collective<'t>(
    b: &mut Builder<'t>,
    kind: Collective,
    [result_type, value_type]: [Type; 2],
    [result, value, first, second, members]: [&Arg<'t>; 5],
    immediate: u64,
) -> Parsed<()> {
    let inputs = [
        b.input(value, value_type)?,
        b.input(first, Type::B32)?,
        b.input(second, Type::B32)?,
        b.input(members, Type::B32)?,
    ];
    let results = b.result_pair(result, result_type)?;
    if results[0].class() == Class::Wide {
        return Err(super::UNSUPPORTED_TYPE.into());
    }
    b.emit(Op::Collective(kind), &results, &inputs).immediate = immediate;
    Ok(())
}
