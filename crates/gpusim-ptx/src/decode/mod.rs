//! From a function's text to its [`Function`]: select a handler for each instruction, lay the blocks
//! out so that divergent lanes meet again, and pack the registers.

mod allocate;
mod bits;
mod builder;
mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod layout;
mod memory;
mod moves;
mod multimem;

use builder::Builder;

use crate::code::{Function, Op};
use crate::parse::{Instruction, Lexer, Parsed};
use crate::types::Type;
use crate::{Module, PtxError};

pub(crate) fn function(module: &Module, index: usize) -> Result<Function, PtxError> {
    let mut lexer = module.body(index).ok_or_else(|| PtxError {
        line: 0,
        message: format!("the module does not define `{}`", module.functions[index].name),
    })?;
    let mut builder = Builder::new(module, index);
    statements(&mut builder, &mut lexer)
        .map_err(|message| PtxError { line: builder.line, message })?;
    let (mut function, registers) = builder.finish()?;
    let blocks = layout::arrange(&mut function);
    allocate::registers(&mut function, &blocks, registers);
    Ok(function)
}

fn statements<'t>(b: &mut Builder<'t>, lexer: &mut Lexer<'t>) -> Parsed<()> {
    loop {
        b.line = lexer.line();
        b.set_guard(None, false)?;
        if lexer.peek() == ".loc" {
            lexer.skip_line();
            continue;
        }
        match lexer.next() {
            "{" => b.open_scope(),
            "}" if b.close_scope() => {
                b.emit(Op::Return, &[], &[]);
                return Ok(());
            }
            "}" | ";" => {}
            ".pragma" => lexer.skip_statement(),
            ".reg" => b.declare_registers(lexer)?,
            space @ (".local" | ".param" | ".shared") => {
                b.declare_variable(space == ".shared", lexer)?
            }
            "@" => {
                let negated = lexer.eat("!");
                b.set_guard(Some(lexer.name()?), negated)?;
                instruction(b, lexer.name()?, lexer)?;
            }
            other if other.is_empty() || other.starts_with('.') => {
                return Err(format!("unknown directive `{other}`"));
            }
            label if lexer.eat(":") => match lexer.peek() {
                ".callprototype" | ".calltargets" => lexer.skip_statement(),
                ".branchtargets" => {
                    lexer.next();
                    b.declare_jump_table(label, &lexer.list(";", Lexer::name)?);
                }
                _ => b.place_label(label),
            },
            mnemonic => instruction(b, mnemonic, lexer)?,
        }
    }
}

fn instruction<'t>(b: &mut Builder<'t>, mnemonic: &'t str, lexer: &mut Lexer<'t>) -> Parsed<()> {
    Instruction::parse(mnemonic, lexer)
        .and_then(|mut i| {
            select(b, &mut i)?;
            b.flush_extensions();
            i.modifiers
                .first()
                .map_or(Ok(()), |modifier| Err(format!("unknown modifier `.{modifier}`")))
        })
        .map_err(|cause| format!("cannot run `{mnemonic}`: {cause}"))
}

fn select<'t>(b: &mut Builder<'t>, i: &mut Instruction<'t>) -> Parsed<()> {
    match i.opcode {
        "add" | "sub" | "mul" | "mad" | "fma" | "div" | "rem" | "min" | "max" | "abs" | "neg"
        | "addc" | "subc" | "madc" | "mul24" | "mad24" | "sad" | "rcp" | "sqrt" | "rsqrt"
        | "ex2" | "lg2" | "copysign" => match i.take_type()? {
            ty if ty.is_float() => float::arithmetic(b, i, ty),
            ty @ (Type::Signed(16..) | Type::Unsigned(16..)) => integer::arithmetic(b, i, ty),
            _ => Err(UNSUPPORTED_TYPE.into()),
        },
        "vadd2" | "vsub2" | "vavrg2" | "vabsdiff2" | "vmin2" | "vmax2" | "vset2" | "vadd4"
        | "vsub4" | "vavrg4" | "vabsdiff4" | "vmin4" | "vmax4" | "vset4" => integer::packed(b, i),
        "dp4a" => integer::dot_product(b, i),
        "and" | "or" | "xor" | "not" | "cnot" | "lop3" => bits::logic(b, i),
        "shl" | "shr" | "shf" => bits::shift(b, i),
        "popc" | "clz" | "brev" | "bfind" | "bfe" | "bfi" | "prmt" => bits::field(b, i),
        "setp" | "set" => compare::compare(b, i),
        "selp" => compare::select(b, i),
        "testp" => compare::classify(b, i),
        "cvt" => convert::convert(b, i),
        "mov" => moves::mov(b, i),
        "cvta" | "isspacep" => moves::address_space(b, i),
        "ld" | "ldu" | "st" => memory::transfer(b, i),
        "atom" | "red" => memory::atomic(b, i),
        "multimem" => multimem::multimem(b, i),
        "fence" | "membar" => memory::fence(b, i),
        "griddepcontrol" => control::grid_dependency(b, i),
        "bra" | "brx" | "ret" | "exit" | "trap" | "nanosleep" | "activemask" => {
            control::simple(b, i)
        }
        "call" => control::call(b, i),
        "bar" | "barrier" => control::barrier(b, i),
        "shfl" | "vote" | "match" | "redux" | "elect" => control::collective(b, i),
        _ => Err("unknown opcode".into()),
    }
}

const UNSUPPORTED_TYPE: &str = "this type is not supported here";
