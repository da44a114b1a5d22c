//! The C interface. An export converts its arguments, calls safe Rust and maps the error.
//!
//! The safety contract of every export is that of its declaration in `include/`.

#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

pub mod abi;
mod arguments;
mod boundary;
mod calls;
mod communicators;
mod library;
mod msccl;
mod unsupported;

pub use calls::*;
pub use communicators::*;
pub use library::*;
pub use msccl::*;

use crate::error::fail;

fn unsupported(name: &str) -> std::ffi::c_int {
    boundary::guard(name, || fail!(InvalidUsage, "oxccl does not implement this call"))
        .cast_signed()
}
