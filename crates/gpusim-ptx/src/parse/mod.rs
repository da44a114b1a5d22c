//! PTX's syntax: tokens, declarations and instructions.

mod declaration;
mod instruction;
mod lexer;

pub(crate) use declaration::{Initializer, Variable};
pub(crate) use instruction::{Arg, Instruction};
pub(crate) use lexer::Lexer;

/// The caller adds the line number.
pub(crate) type Parsed<T> = Result<T, String>;
