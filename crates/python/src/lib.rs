//! `oxccl._native`, on Python's stable ABI. `python/oxccl/_native.pyi` describes it.

#![cfg(feature = "module")]

mod error;
mod export;
mod reference;
mod registry;
mod trace;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        export::Export, reference::Ref, registry::builtin_plans, registry::verified_collective,
        trace::Trace,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
