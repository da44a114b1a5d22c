//! The C interface. An export converts its arguments, calls safe Rust and maps the error.
//!
//! The safety contract of every export is that of its declaration in `include/`.

#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

pub mod abi;
mod arguments;
mod boundary;
mod buffers;
mod calls;
mod communicators;
mod creation;
mod device;
mod library;
mod msccl;
mod operations;
mod parameters;
mod requests;
mod rma;
mod unsupported;
mod windows;

pub use buffers::*;
pub use calls::*;
pub use communicators::*;
pub use creation::*;
pub use device::*;
pub use library::*;
pub use msccl::*;
pub use windows::*;

use crate::base::error::{Code, Error};
use crate::comm::group;

fn unsupported(name: &str) -> std::ffi::c_int {
    let refuse = || {
        let error = Error::new(Code::InvalidUsage, "oxccl does not implement this call");
        group::poison(&error);
        Err(error)
    };
    boundary::guard(name, refuse).cast_signed()
}
