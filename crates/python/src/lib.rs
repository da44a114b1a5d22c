//! `oxccl._native`, on Python's stable ABI. `python/oxccl/_native.pyi` describes it.

#![cfg(feature = "module")]

mod error;
mod library;
mod reference;
mod registry;
mod topology;
mod trace;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        library::Library, library::is_handling_signal, reference::Ref, registry::builtin_plans,
        registry::ranking, registry::verified_collective, topology::named_links, trace::Trace,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
