//! A module's index: its variables, and its functions with their bodies still as text.
//!
//! Relocatable code comes as several units, one after the other, each from its `.version` on.

use std::ops::Range;
use std::sync::{OnceLock, RwLock};

use once_cell::sync::OnceCell;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::PtxError;
use crate::code::Function;
use crate::parse::{Initializer, Lexer, Parsed, Variable};
use crate::types::Space;

/// Each shared variable has a slot of this many addresses, so that an overrun lands in no other.
pub(crate) const SHARED_SLOT: u64 = 1 << 18;
/// The slot of all `extern __shared__` arrays. Slot 0 stays empty, to catch null.
pub(crate) const DYNAMIC_SHARED: usize = 1;

/// Where a parameter lies among its function's parameters.
#[derive(Clone, Copy, Debug)]
pub struct Param {
    pub offset: usize,
    pub size: usize,
}

impl Param {
    /// Places `variable` at the end of an area of `used` bytes.
    pub(crate) fn append(used: &mut usize, variable: &Variable) -> Self {
        let offset = used.next_multiple_of(variable.align);
        *used = offset + variable.size;
        Self { offset, size: variable.size }
    }

    pub fn range(self) -> Range<usize> {
        self.offset..self.offset + self.size
    }
}

/// A variable in global or constant memory. Each context that loads the module has its own copy.
pub struct Global {
    pub name: String,
    pub size: usize,
    is_defined: bool,
    bytes: Vec<u8>,
    pointers: Vec<(usize, Symbol, u64)>,
}

impl Global {
    /// The variable's first value, given the addresses of all the module's globals.
    pub fn initial_bytes(&self, addresses: &[u64]) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        bytes.resize(self.size, 0);
        for &(at, symbol, displacement) in &self.pointers {
            let address = match symbol {
                Symbol::Global(index) => addresses[index],
                Symbol::Function(index) => Space::FUNCTION_WINDOW + index as u64,
                Symbol::Shared(slot) => Space::Shared.window() + slot as u64 * SHARED_SLOT,
            };
            bytes[at..at + 8].copy_from_slice(&address.wrapping_add(displacement).to_le_bytes());
        }
        bytes
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Symbol {
    Global(usize),
    Function(usize),
    Shared(usize),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Linkage {
    /// Known only in its unit.
    #[default]
    Private,
    Visible,
    /// Defined elsewhere.
    Extern,
}

#[derive(Default)]
pub(crate) struct Declaration {
    pub name: String,
    pub is_kernel: bool,
    pub results: Vec<Param>,
    pub params: Vec<Param>,
    /// Of the results, then of the parameters.
    pub param_names: Vec<String>,
    pub param_bytes: usize,
    max_threads: Option<u32>,
    required_block: Option<[u32; 3]>,
    /// The text from the opening brace on, and the line of that brace.
    body: Option<(Range<usize>, u32)>,
    unit: usize,
    decoded: OnceCell<Function>,
    /// The symbols that the body names, and the size of its own shared variables.
    uses: OnceLock<(FxHashSet<Symbol>, usize)>,
    shared_bytes: OnceLock<usize>,
}

/// What a driver needs to know about a kernel.
pub struct Kernel<'m> {
    pub name: &'m str,
    pub params: &'m [Param],
    pub param_bytes: usize,
    /// From `__launch_bounds__`.
    pub max_threads: Option<u32>,
    pub required_block: Option<[u32; 3]>,
}

#[derive(Default)]
pub struct Module {
    text: String,
    target: u32,
    version: (u32, u32),
    globals: Vec<Global>,
    /// Only ever grows, since variables inside a function get their slots when it is decoded.
    shared_sizes: RwLock<Vec<usize>>,
    pub(crate) functions: Vec<Declaration>,
    /// The names that all units share.
    linked: FxHashMap<String, Symbol>,
    /// The names that each unit has declared.
    units: Vec<FxHashMap<String, Symbol>>,
}

impl Module {
    pub fn parse(text: String) -> Result<Self, PtxError> {
        let shared_sizes = RwLock::new(vec![0; DYNAMIC_SHARED + 1]);
        let mut module =
            Self { shared_sizes, units: vec![FxHashMap::default()], ..Self::default() };
        let mut lexer = Lexer::new(&text, 1);
        module.index(&mut lexer).map_err(|message| PtxError { line: lexer.line(), message })?;
        module.text = text;
        Ok(module)
    }

    /// The compute capability that the module was written for, as in `90`.
    pub fn target(&self) -> u32 {
        self.target
    }

    /// The major and minor version of the PTX language that the text is in.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    pub fn globals(&self) -> &[Global] {
        &self.globals
    }

    /// The indices of the module's kernels.
    pub fn kernels(&self) -> impl Iterator<Item = usize> {
        (0..self.functions.len()).filter(|&index| self.functions[index].is_kernel)
    }

    pub fn find_kernel(&self, name: &str) -> Option<usize> {
        self.kernels().find(|&index| self.functions[index].name == name)
    }

    /// What a name means in the body of a function.
    pub(crate) fn symbol(&self, function: usize, name: &str) -> Option<Symbol> {
        self.units[self.functions[function].unit].get(name).copied()
    }

    pub fn kernel(&self, index: usize) -> Kernel<'_> {
        let function = &self.functions[index];
        Kernel {
            name: &function.name,
            params: &function.params,
            param_bytes: function.param_bytes,
            max_threads: function.max_threads,
            required_block: function.required_block,
        }
    }

    /// The size of the shared variables that a kernel, or anything it calls, names.
    pub fn static_shared_bytes(&self, kernel: usize) -> usize {
        *self.functions[kernel].shared_bytes.get_or_init(|| {
            let mut seen = FxHashSet::from_iter([Symbol::Function(kernel)]);
            let mut pending = vec![Symbol::Function(kernel)];
            let mut total = 0;
            while let Some(symbol) = pending.pop() {
                let mut visit = |symbol| pending.extend(seen.insert(symbol).then_some(symbol));
                match symbol {
                    Symbol::Shared(slot) => total += self.shared_size(slot),
                    Symbol::Global(index) => {
                        self.globals[index].pointers.iter().for_each(|pointer| visit(pointer.1))
                    }
                    Symbol::Function(index) => {
                        let (symbols, bytes) =
                            self.functions[index].uses.get_or_init(|| self.scan_body(index));
                        symbols.iter().copied().for_each(visit);
                        total += bytes;
                    }
                }
            }
            total
        })
    }

    fn scan_body(&self, index: usize) -> (FxHashSet<Symbol>, usize) {
        let (mut symbols, mut bytes) = (FxHashSet::default(), 0);
        let Some(mut lexer) = self.body(index) else { return (symbols, bytes) };
        loop {
            match lexer.next() {
                "" => return (symbols, bytes),
                ".shared" => {
                    bytes += Variable::parse(&mut lexer).map_or(0, |variable| variable.size)
                }
                word if word.starts_with(['%', '$', ',', ';']) => {}
                word => symbols.extend(self.symbol(index, word)),
            }
        }
    }

    /// Decodes every function now, to find what the interpreter would refuse later.
    pub fn check(&self) -> Vec<PtxError> {
        let defined = (0..self.functions.len()).filter(|&index| self.is_defined(index));
        defined.filter_map(|index| self.function(index).err()).collect()
    }

    pub(crate) fn is_defined(&self, index: usize) -> bool {
        self.functions[index].body.is_some()
    }

    pub(crate) fn function(&self, index: usize) -> Result<&Function, PtxError> {
        self.functions[index].decoded.get_or_try_init(|| crate::decode::function(self, index))
    }

    pub(crate) fn body(&self, index: usize) -> Option<Lexer<'_>> {
        let (range, line) = self.functions[index].body.clone()?;
        Some(Lexer::new(&self.text[range], line))
    }

    pub(crate) fn add_shared(&self, variable: &Variable) -> Parsed<usize> {
        if variable.size == 0 {
            return Ok(DYNAMIC_SHARED);
        }
        let mut sizes = self.shared_sizes.write().expect("no panic while the lock is held");
        if variable.size as u64 >= SHARED_SLOT || sizes.len() as u64 * SHARED_SLOT > u32::MAX.into()
        {
            return Err(format!("no room for the shared variable `{}`", variable.name));
        }
        sizes.push(variable.size);
        Ok(sizes.len() - 1)
    }

    pub(crate) fn shared_size(&self, slot: usize) -> usize {
        self.shared_sizes
            .read()
            .expect("no panic while the lock is held")
            .get(slot)
            .copied()
            .unwrap_or(0)
    }

    fn index(&mut self, lexer: &mut Lexer) -> Parsed<()> {
        let mut next_linkage = Linkage::Private;
        loop {
            let linkage = std::mem::take(&mut next_linkage);
            if lexer.peek() == ".file" {
                lexer.skip_line();
                continue;
            }
            match lexer.next() {
                "" if self.target == 0 => return Err("there is no `.target`".into()),
                "" => {
                    let undefined = self.globals.iter().find(|global| !global.is_defined);
                    return undefined
                        .map_or(Ok(()), |it| Err(format!("no unit defines `{}`", it.name)));
                }
                ".version" => {
                    let parse =
                        |(major, minor): (&str, &str)| major.parse().ok().zip(minor.parse().ok());
                    let version = lexer.next().split_once('.').and_then(parse);
                    self.version = self.version.max(version.ok_or("bad `.version`")?);
                    self.units.push(FxHashMap::default());
                }
                ".target" => {
                    let number = lexer
                        .next()
                        .strip_prefix("sm_")
                        .map(|arch| arch.trim_end_matches(['a', 'f']));
                    let target = number.and_then(|number| number.parse().ok());
                    self.target = self.target.max(target.ok_or("bad `.target`")?);
                    while lexer.eat(",") {
                        lexer.next();
                    }
                }
                ".address_size" => lexer.expect("64")?,
                ".visible" | ".weak" | ".common" => next_linkage = Linkage::Visible,
                ".extern" => next_linkage = Linkage::Extern,
                ".pragma" => lexer.skip_statement(),
                ".section" => {
                    while !matches!(lexer.peek(), "{" | "") {
                        lexer.next();
                    }
                    lexer.skip_braces()?;
                }
                ".global" | ".const" => {
                    self.add_global(Variable::parse(lexer)?, linkage)?;
                    lexer.expect(";")?;
                }
                ".shared" => {
                    let variable = Variable::parse(lexer)?;
                    let symbol = match self.declared(variable.name, linkage) {
                        Some(symbol) => symbol,
                        None => Symbol::Shared(self.add_shared(&variable)?),
                    };
                    self.declare(variable.name, linkage, symbol);
                    lexer.expect(";")?;
                }
                ".entry" => self.add_function(lexer, true, linkage)?,
                ".func" => self.add_function(lexer, false, linkage)?,
                other => return Err(format!("unknown directive `{other}`")),
            }
        }
    }

    /// What an earlier declaration made of a name, in this unit or, by its linkage, in another.
    fn declared(&self, name: &str, linkage: Linkage) -> Option<Symbol> {
        let linked = || self.linked.get(name).filter(|_| linkage != Linkage::Private);
        self.units.last()?.get(name).or_else(linked).copied()
    }

    fn declare(&mut self, name: &str, linkage: Linkage, symbol: Symbol) {
        self.units.last_mut().expect("there is a first unit").insert(name.into(), symbol);
        if linkage != Linkage::Private {
            self.linked.insert(name.into(), symbol);
        }
    }

    fn add_global(&mut self, variable: Variable, linkage: Linkage) -> Parsed<()> {
        let (mut bytes, mut pointers) = (Vec::new(), Vec::new());
        let index = match self.declared(variable.name, linkage) {
            Some(Symbol::Global(index)) => index,
            _ => self.globals.len(),
        };
        self.declare(variable.name, linkage, Symbol::Global(index));
        for initializer in &variable.initializers {
            let bits = match *initializer {
                Initializer::Bits(bits) => bits,
                Initializer::Address(name, displacement) => {
                    let symbol = self
                        .declared(name, Linkage::Private)
                        .filter(|_| variable.element.bytes() == 8);
                    let symbol = symbol
                        .ok_or_else(|| format!("cannot initialise with the address of `{name}`"))?;
                    pointers.push((bytes.len(), symbol, displacement));
                    0
                }
            };
            bytes.extend_from_slice(&bits.to_le_bytes()[..variable.element.bytes()]);
        }
        let (name, is_defined) = (variable.name.into(), linkage != Linkage::Extern);
        let global = Global { name, size: variable.size, is_defined, bytes, pointers };
        match self.globals.get_mut(index) {
            None => self.globals.push(global),
            Some(earlier) if is_defined => *earlier = global,
            Some(_) => {}
        }
        Ok(())
    }

    fn add_function(&mut self, lexer: &mut Lexer, is_kernel: bool, linkage: Linkage) -> Parsed<()> {
        let mut function =
            Declaration { is_kernel, unit: self.units.len() - 1, ..Declaration::default() };
        function.results = function.param_list(lexer)?;
        function.name = lexer.name()?.into();
        function.params = function.param_list(lexer)?;
        while lexer.peek().starts_with('.') {
            match lexer.next() {
                ".maxntid" => {
                    function.max_threads =
                        Some(dimensions(lexer)?.into_iter().fold(1, u32::saturating_mul))
                }
                ".reqntid" => function.required_block = Some(dimensions(lexer)?),
                ".minnctapersm" | ".maxnreg" => drop(lexer.integer()?),
                ".noreturn" => {}
                ".pragma" => lexer.skip_statement(),
                other => return Err(format!("`{other}` is not supported on a function")),
            }
        }
        if lexer.peek() == "{" {
            let (start, line) = (lexer.offset(), lexer.line());
            lexer.skip_braces()?;
            function.body = Some((start..lexer.offset(), line));
        } else {
            lexer.expect(";")?;
        }
        let index = match self.declared(&function.name, linkage) {
            Some(Symbol::Function(index)) => index,
            _ => self.functions.len(),
        };
        self.declare(&function.name, linkage, Symbol::Function(index));
        match self.functions.get_mut(index) {
            None => self.functions.push(function),
            Some(earlier) if function.body.is_some() => *earlier = function,
            Some(_) => {}
        }
        Ok(())
    }
}

impl Declaration {
    fn param_list(&mut self, lexer: &mut Lexer) -> Parsed<Vec<Param>> {
        if !lexer.eat("(") {
            return Ok(Vec::new());
        }
        lexer.list(")", |lexer| {
            lexer.expect(".param")?;
            let variable = Variable::parse(lexer)?;
            self.param_names.push(variable.name.into());
            Ok(Param::append(&mut self.param_bytes, &variable))
        })
    }
}

fn dimensions(lexer: &mut Lexer) -> Parsed<[u32; 3]> {
    let mut extents = [1; 3];
    for extent in &mut extents {
        *extent = lexer.integer()? as u32;
        if !lexer.eat(",") {
            break;
        }
    }
    Ok(extents)
}
