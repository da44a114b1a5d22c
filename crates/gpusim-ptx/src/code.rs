//! The decoded form of a function.

use crate::exec::{Exec, Step};
use crate::lanes::Row;
use crate::types::{Space, Type};

/// Executes an instruction for the lanes in a non-empty mask.
///
/// # Safety
/// [`crate::host_is_supported`] must hold.
pub(crate) type Handler = unsafe fn(&mut Exec, &Insn, u32) -> Step;

/// A rare operation, computed one lane at a time on raw register values.
pub(crate) type Scalar = Box<dyn Fn([u64; 4]) -> u64 + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Class {
    /// Up to 32 bits.
    Narrow,
    Wide,
    Predicate,
}

impl Class {
    pub fn of(ty: Type) -> Self {
        match ty.bits() {
            1 => Self::Predicate,
            64 => Self::Wide,
            _ => Self::Narrow,
        }
    }
}

/// A register or a constant. A register's index is virtual until registers have been allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operand(u32);

impl Operand {
    const CONSTANT_FLAG: u32 = 1 << 31;
    pub const INDEX_LIMIT: usize = 1 << 24;
    /// Every register file starts with these two predicates.
    pub const TRUE: Self = Self::constant(Class::Predicate, 0);
    pub const FALSE: Self = Self::constant(Class::Predicate, 1);

    pub const fn register(class: Class, index: usize) -> Self {
        Self((class as u32) << 24 | index as u32)
    }

    pub const fn constant(class: Class, index: usize) -> Self {
        Self(Self::register(class, index).0 | Self::CONSTANT_FLAG)
    }

    #[inline(always)]
    pub fn is_constant(self) -> bool {
        self.0 & Self::CONSTANT_FLAG != 0
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as usize % Self::INDEX_LIMIT
    }

    #[inline(always)]
    pub fn class(self) -> Class {
        match self.0 >> 24 & 3 {
            0 => Class::Narrow,
            1 => Class::Wide,
            _ => Class::Predicate,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Edge {
    Forward,
    /// Closes a loop that may be waiting for memory to change.
    WaitLoop,
    /// Closes any other loop.
    WorkLoop,
}

/// An operation among the lanes of a member mask.
/// Operands: result, predicate result, value, two arguments, members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Collective {
    Sync,
    ShuffleUp,
    ShuffleDown,
    ShuffleButterfly,
    ShuffleIndex,
    All,
    Any,
    Uniform,
    Ballot,
    MatchAny,
    MatchAll,
    Elect,
    /// Folds the values with the scalar operation that the immediate names.
    Reduce,
}

/// Operands: result, barrier number, thread count, vote.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Barrier {
    pub action: BarrierAction,
    pub aligned: bool,
    pub counted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BarrierAction {
    Sync,
    Arrive,
    Count,
    All,
    Any,
}

#[derive(Clone, Copy)]
pub(crate) enum Op {
    Lanes(Handler),
    /// The immediate is the target.
    Branch(Edge),
    /// The immediate names a jump table, and the operand indexes it.
    Switch,
    /// The immediate names a call site, and the operand is the callee's address.
    Call,
    Return,
    Exit,
    Collective(Collective),
    Barrier(Barrier),
}

/// The threads that an access or fence is meant to meet. A plain access counts as having its warp's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    Warp,
    Block,
    Gpu,
    System,
}

/// How a memory instruction reaches memory.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub space: Space,
    /// Volatile, relaxed, acquire or release: meant to meet accesses by other threads.
    pub strong: bool,
    pub scope: Scope,
    pub acquires: bool,
    pub releases: bool,
    /// Whether the address must be a multicast address.
    pub multimem: bool,
}

impl Access {
    /// `order` is a modifier such as `relaxed` or `acq_rel`, which a plain access lacks.
    pub fn new(space: Space, order: Option<&str>, scope: Scope) -> Self {
        Self {
            space,
            strong: order.is_some(),
            scope: if order.is_some() { scope } else { Scope::Warp },
            acquires: matches!(order, Some("acquire" | "acq_rel" | "sc")),
            releases: matches!(order, Some("release" | "acq_rel" | "sc")),
            multimem: false,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Insn {
    pub op: Op,
    /// Results first, then inputs. Unused ones are [`Operand::TRUE`].
    pub operands: [Operand; 9],
    pub results: u8,
    pub guard: Operand,
    pub guard_negated: bool,
    pub access: Access,
    /// Whether other threads can see the effect.
    pub publishes: bool,
    pub immediate: u64,
    pub line: u32,
}

impl Insn {
    pub fn new(op: Op, results: &[Operand], inputs: &[Operand], line: u32) -> Self {
        let mut operands = [Operand::TRUE; 9];
        operands[..results.len()].copy_from_slice(results);
        operands[results.len()..][..inputs.len()].copy_from_slice(inputs);
        Self {
            op,
            operands,
            results: results.len() as u8,
            guard: Operand::TRUE,
            guard_negated: false,
            access: Access::new(Space::Generic, None, Scope::Warp),
            publishes: false,
            immediate: 0,
            line,
        }
    }

    pub fn is_guarded(&self) -> bool {
        self.guard != Operand::TRUE || self.guard_negated
    }
}

/// Where a call's results and arguments lie in the caller's local memory.
pub(crate) struct CallSite {
    pub results: Vec<crate::Param>,
    pub arguments: Vec<crate::Param>,
}

#[derive(Default)]
pub(crate) struct Function {
    pub code: Vec<Insn>,
    pub constants: Vec<Row>,
    pub scalars: Vec<Scalar>,
    pub jump_tables: Vec<Vec<usize>>,
    pub call_sites: Vec<CallSite>,
    pub rows: usize,
    pub predicates: usize,
    /// Per thread: the function's own parameters, its variables, and the arguments of its calls.
    pub local_bytes: usize,
}
