//! Names, operands and labels of the function being decoded.

use rustc_hash::FxHashMap;

use super::moves;
use crate::code::{Class, Function, Handler, Insn, Op, Operand};
use crate::exec::LOCAL_SLOT;
use crate::lanes::{LANES, Lanes, Row};
use crate::module::{SHARED_SLOT, Symbol};
use crate::parse::{Arg, Instruction, Lexer, Parsed, Variable};
use crate::types::{Space, Type};
use crate::{Module, Param, PtxError};

/// The most local memory that a GPU gives a thread.
const LOCAL_LIMIT: usize = 512 << 10;

#[derive(Clone, Copy)]
pub(super) enum Name {
    Register(Operand),
    /// A local variable, a device function's parameter or a call's argument.
    Local(Param),
    KernelParam(Param),
    Module(Symbol),
    JumpTable(usize),
}

#[derive(Default)]
struct Scope<'t> {
    parent: Option<usize>,
    names: FxHashMap<&'t str, Name>,
    /// `%r<100>`: the prefix, the count and the first register.
    series: Vec<(&'t str, usize, Operand)>,
    labels: FxHashMap<&'t str, usize>,
}

struct LabelUse<'t> {
    name: &'t str,
    scope: usize,
    line: u32,
}

pub(super) struct Builder<'t> {
    module: &'t Module,
    index: usize,
    pub function: Function,
    pub line: u32,
    guard: (Operand, bool),
    scopes: Vec<Scope<'t>>,
    scope: usize,
    registers: usize,
    constants: FxHashMap<(Class, u64), Operand>,
    label_uses: Vec<LabelUse<'t>>,
    /// Narrow results that still have to be extended into 64-bit registers.
    extensions: Vec<(Operand, Operand, Type)>,
}

impl<'t> Builder<'t> {
    pub fn new(module: &'t Module, index: usize) -> Self {
        let declaration = &module.functions[index];
        let params = declaration.results.iter().chain(&declaration.params).copied();
        let kind = if declaration.is_kernel { Name::KernelParam } else { Name::Local };
        let names =
            declaration.param_names.iter().map(String::as_str).zip(params.map(kind)).collect();
        let local_bytes = if declaration.is_kernel { 0 } else { declaration.param_bytes };
        Self {
            module,
            index,
            function: Function { local_bytes, ..Function::default() },
            line: 0,
            guard: (Operand::TRUE, false),
            scopes: vec![Scope { names, ..Scope::default() }],
            scope: 0,
            registers: 0,
            constants: FxHashMap::default(),
            label_uses: Vec::new(),
            extensions: Vec::new(),
        }
    }

    /// Resolves labels to instruction indices. Also returns the number of virtual registers.
    pub fn finish(mut self) -> Result<(Function, usize), PtxError> {
        if self.registers >= Operand::INDEX_LIMIT || self.function.local_bytes > LOCAL_LIMIT {
            let message = "the function has too many registers or too much local memory".into();
            return Err(PtxError { line: self.line, message });
        }
        let resolve = |label: &LabelUse| {
            let found =
                self.enclosing(label.scope).find_map(|scope| scope.labels.get(label.name).copied());
            found.ok_or_else(|| PtxError {
                line: label.line,
                message: format!("unknown label `{}`", label.name),
            })
        };
        let targets = self.label_uses.iter().map(resolve).collect::<Result<Vec<_>, _>>()?;
        for insn in &mut self.function.code {
            if let Op::Branch(_) = insn.op {
                insn.immediate = targets[insn.immediate as usize] as u64;
            }
        }
        for entry in self.function.jump_tables.iter_mut().flatten() {
            *entry = targets[*entry];
        }
        self.function.local_bytes = self.function.local_bytes.next_multiple_of(16);
        Ok((self.function, self.registers))
    }

    fn enclosing(&self, scope: usize) -> impl Iterator<Item = &Scope<'t>> {
        std::iter::successors(Some(&self.scopes[scope]), |scope| {
            scope.parent.map(|parent| &self.scopes[parent])
        })
    }

    pub fn open_scope(&mut self) {
        self.scopes.push(Scope { parent: Some(self.scope), ..Scope::default() });
        self.scope = self.scopes.len() - 1;
    }

    /// Returns whether that was the end of the function.
    pub fn close_scope(&mut self) -> bool {
        self.scope = self.scopes[self.scope].parent.unwrap_or(0);
        self.scope == 0
    }

    pub fn declare_registers(&mut self, lexer: &mut Lexer<'t>) -> Parsed<()> {
        let directive = lexer.next();
        let ty = directive.strip_prefix('.').and_then(Type::from_name);
        let class =
            Class::of(ty.ok_or_else(|| format!("`{directive}` registers are not supported"))?);
        lexer.list(";", |lexer| {
            let name = lexer.name()?;
            let first = self.temporary(class);
            if lexer.eat("<") {
                let count = (lexer.integer()? as usize).min(Operand::INDEX_LIMIT);
                self.registers += count;
                self.scopes[self.scope].series.push((name, count, first));
                return lexer.expect(">");
            }
            self.scopes[self.scope].names.insert(name, Name::Register(first));
            Ok(())
        })?;
        Ok(())
    }

    pub fn declare_variable(&mut self, shared: bool, lexer: &mut Lexer<'t>) -> Parsed<()> {
        let variable = Variable::parse(lexer)?;
        let name = if shared {
            Name::Module(Symbol::Shared(self.module.add_shared(&variable)?))
        } else {
            Name::Local(Param::append(&mut self.function.local_bytes, &variable))
        };
        self.scopes[self.scope].names.insert(variable.name, name);
        lexer.expect(";")
    }

    pub fn declare_jump_table(&mut self, name: &'t str, labels: &[&'t str]) {
        let table = labels.iter().map(|label| self.use_label(label)).collect();
        self.scopes[self.scope]
            .names
            .insert(name, Name::JumpTable(self.function.jump_tables.len()));
        self.function.jump_tables.push(table);
    }

    pub fn place_label(&mut self, name: &'t str) {
        self.scopes[self.scope].labels.insert(name, self.function.code.len());
    }

    /// A number that [`Self::finish`] replaces by the label's position.
    pub fn use_label(&mut self, name: &'t str) -> usize {
        self.label_uses.push(LabelUse { name, scope: self.scope, line: self.line });
        self.label_uses.len() - 1
    }

    pub fn lookup(&self, name: &str) -> Option<Name> {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let number = name[prefix.len()..].parse::<usize>().unwrap_or(usize::MAX);
        let local = self.enclosing(self.scope).find_map(|scope| {
            match scope.series.iter().find(|series| series.0 == prefix && number < series.1) {
                Some((_, _, first)) => {
                    Some(Name::Register(Operand::register(first.class(), first.index() + number)))
                }
                None => scope.names.get(name).copied(),
            }
        });
        local.or_else(|| self.module.symbol(self.index, name).map(Name::Module))
    }

    pub fn set_guard(&mut self, name: Option<&'t str>, negated: bool) -> Parsed<()> {
        let guard = match name {
            Some(name) => self.input(&Arg::Name(name, 0), Type::Pred)?,
            None => Operand::TRUE,
        };
        self.guard = (guard, negated);
        Ok(())
    }

    pub fn temporary(&mut self, class: Class) -> Operand {
        self.registers += 1;
        Operand::register(class, self.registers - 1)
    }

    /// The register that holds the carry between extended-precision instructions.
    pub fn carry(&mut self) -> Operand {
        const NAME: &str = "carry flag";
        if let Some(Name::Register(carry)) = self.lookup(NAME) {
            return carry;
        }
        let carry = self.temporary(Class::Narrow);
        self.scopes[0].names.insert(NAME, Name::Register(carry));
        carry
    }

    pub fn constant(&mut self, class: Class, value: u64) -> Operand {
        if class == Class::Predicate {
            return if value != 0 { Operand::TRUE } else { Operand::FALSE };
        }
        let rows = &mut self.function.constants;
        *self.constants.entry((class, value)).or_insert_with(|| {
            let operand = Operand::constant(class, rows.len());
            match class {
                Class::Wide => rows.extend([Row(bytemuck::cast([value; LANES / 2])); 2]),
                _ => rows.push(Row([value as u32; LANES])),
            }
            operand
        })
    }

    /// Appends an instruction under the current guard.
    pub fn emit(&mut self, op: Op, results: &[Operand], inputs: &[Operand]) -> &mut Insn {
        let mut insn = Insn::new(op, results, inputs, self.line);
        (insn.guard, insn.guard_negated) = self.guard;
        self.function.code.push(insn);
        self.function.code.last_mut().expect("one was just pushed")
    }

    /// Computes a value into a new temporary. It has no guard, which would keep its old value alive.
    pub fn compute(
        &mut self,
        handler: Handler,
        class: Class,
        inputs: &[Operand],
        immediate: u64,
    ) -> Operand {
        let result = self.temporary(class);
        let insn = Insn::new(Op::Lanes(handler), &[result], inputs, self.line);
        self.function.code.push(Insn { immediate, ..insn });
        result
    }

    /// The space and address of a variable or function. Only a global's address is not a constant.
    pub fn address_of(
        &mut self,
        name: Name,
        class: Class,
        displacement: u64,
    ) -> Parsed<(Space, Operand)> {
        let (space, address) = match name {
            Name::Local(place) => {
                (Space::Local, (self.index as u64 + 1) * LOCAL_SLOT + place.offset as u64)
            }
            Name::KernelParam(place) => (Space::Param, place.offset as u64),
            Name::Module(Symbol::Shared(slot)) => (Space::Shared, slot as u64 * SHARED_SLOT),
            Name::Module(Symbol::Function(index)) => {
                (Space::Global, Space::FUNCTION_WINDOW + index as u64)
            }
            Name::Module(Symbol::Global(index)) if class == Class::Wide => {
                let displacement = self.constant(class, displacement);
                return Ok((
                    Space::Global,
                    self.compute(moves::global_address(), class, &[displacement], index as u64),
                ));
            }
            _ => return Err("an operand has no address".into()),
        };
        Ok((space, self.constant(class, address.wrapping_add(displacement))))
    }

    /// An operand that holds `arg` as a `ty`.
    pub fn input(&mut self, arg: &Arg<'t>, ty: Type) -> Parsed<Operand> {
        let class = Class::of(ty);
        let register = match *arg {
            Arg::Name(name, displacement) => match self.lookup(name) {
                Some(Name::Register(register)) if displacement == 0 => register,
                Some(other) => self.address_of(other, class, displacement)?.1,
                None => moves::special_register(self, name)?,
            },
            Arg::Not(name) => {
                let predicate = self.input(&Arg::Name(name, 0), Type::Pred)?;
                self.compute(
                    super::bits::predicate_logic("xor"),
                    Class::Predicate,
                    &[predicate, Operand::TRUE],
                    0,
                )
            }
            _ => self.constant(class, arg.literal(ty).ok_or("an operand has the wrong form")?),
        };
        match (register.class(), class) {
            (held, wanted) if held == wanted => Ok(register),
            (Class::Wide, Class::Narrow) => {
                Ok(self.compute(lanewise!(|a: u64| -> u32 { a as u32 }), class, &[register], 0))
            }
            _ => Err(format!("the operand {arg:?} has the wrong size")),
        }
    }

    /// An operand that takes a `ty` for `arg`.
    pub fn result(&mut self, arg: &Arg<'t>, ty: Type) -> Parsed<Operand> {
        let class = Class::of(ty);
        let register = match *arg {
            Arg::Name("_", 0) => return Ok(self.temporary(class)),
            Arg::Name(name, 0) => self.lookup(name),
            _ => None,
        };
        match register {
            Some(Name::Register(register)) if register.class() == class => Ok(register),
            Some(Name::Register(wide)) if (wide.class(), class) == (Class::Wide, Class::Narrow) => {
                let narrow = self.temporary(class);
                self.extensions.push((wide, narrow, ty));
                Ok(narrow)
            }
            _ => Err(format!("the result {arg:?} is not a register of the right size")),
        }
    }

    /// The results `a|p`, where the predicate is optional.
    pub fn result_pair(&mut self, arg: &Arg<'t>, ty: Type) -> Parsed<[Operand; 2]> {
        let (first, second) = match *arg {
            Arg::Both(first, second) => (&Arg::Name(first, 0), second),
            _ => (arg, "_"),
        };
        Ok([self.result(first, ty)?, self.result(&Arg::Name(second, 0), Type::Pred)?])
    }

    pub fn flush_extensions(&mut self) {
        while let Some((wide, narrow, ty)) = self.extensions.pop() {
            let extend = with_type!(ty.is_signed(), T { true => i32, false => u32 } lanewise!(|a: T| -> i64 { a.into() }));
            self.emit(Op::Lanes(extend), &[wide], &[narrow]);
        }
    }

    /// The operands of an instruction whose first has the first of `types`, and so on.
    pub fn operands(
        &mut self,
        i: &Instruction<'t>,
        types: &[Type],
    ) -> Parsed<(Operand, Vec<Operand>)> {
        if i.args.len() != types.len() {
            return Err(format!("expected {} operands", types.len()));
        }
        let inputs = i
            .args
            .iter()
            .zip(types)
            .skip(1)
            .map(|(arg, &ty)| self.input(arg, ty))
            .collect::<Parsed<_>>()?;
        Ok((self.result(&i.args[0], types[0])?, inputs))
    }

    /// Emits `i` as a vectorised handler.
    pub fn vector(&mut self, i: &Instruction<'t>, types: &[Type], handler: Handler) -> Parsed<()> {
        let (result, inputs) = self.operands(i, types)?;
        self.emit(Op::Lanes(handler), &[result], &inputs);
        Ok(())
    }

    /// Emits `i` as an operation on one lane at a time.
    pub fn scalar(
        &mut self,
        i: &Instruction<'t>,
        types: &[Type],
        operation: impl Operation,
    ) -> Parsed<()> {
        let (result, inputs) = self.operands(i, types)?;
        self.emit_scalar(result, &inputs, operation);
        Ok(())
    }

    pub fn add_scalar(&mut self, operation: impl Operation) -> u64 {
        self.function.scalars.push(Box::new(operation));
        self.function.scalars.len() as u64 - 1
    }

    pub fn emit_scalar(&mut self, result: Operand, inputs: &[Operand], operation: impl Operation) {
        let apply = handler!(|exec, insn, mask| {
            let operation = &exec.function.scalars[insn.immediate as usize];
            let [result, a, b, c, d, ..] = insn.operands;
            let registers = &mut exec.registers;
            let (a, b) = (registers.widened(a), registers.widened(b));
            let (c, d) = (registers.widened(c), registers.widened(d));
            for lane in Lanes(mask) {
                registers.set_lane(result, lane, operation([a[lane], b[lane], c[lane], d[lane]]));
            }
            Ok(())
        });
        let index = self.add_scalar(operation);
        self.emit(Op::Lanes(apply), &[result], inputs).immediate = index;
    }
}

/// See [`crate::code::Scalar`]. The bits of an input above its type's width are arbitrary.
pub(super) trait Operation: Fn([u64; 4]) -> u64 + Send + Sync + 'static {}

impl<F: Fn([u64; 4]) -> u64 + Send + Sync + 'static> Operation for F {}
