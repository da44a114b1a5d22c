//! The library's C functions as methods, each with the parameters that its header declares.
//!
//! As with ctypes, the Python code answers for the addresses that it passes.

/// Turns the declarations that bindgen has written into the class `Library`.
macro_rules! library {
    ($(pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> ncclResult_t;)+) => {
        use pyo3::prelude::*;

        use super::arguments::Argument;
        use super::callbacks::{detached, run_signal_handlers};

        #[pyclass(frozen, module = "oxccl._native")]
        pub struct Library {
            $($name: unsafe extern "C" fn($($type),*) -> ncclResult_t,)+
        }

        #[pymethods]
        #[allow(clippy::too_many_arguments, clippy::missing_transmute_annotations)]
        impl Library {
            /// `find` gives the address of a function by its name.
            #[new]
            fn new(find: &Bound<'_, PyAny>) -> PyResult<Self> {
                let find = |name| find.call1((name,))?.extract::<std::num::NonZeroUsize>();
                // SAFETY: each has the type that its header gives, and the library is never unloaded.
                Ok(unsafe { Self { $($name: std::mem::transmute(find(stringify!($name))?),)+ } })
            }

            $(fn $name(&self, py: Python<'_>, $($argument: Argument<$type>),*) -> PyResult<ncclResult_t> {
                // SAFETY: the arguments have the declared types. The check is gone before other code,
                // such as PyTorch's NCCL backend, can call the library.
                detached(py, move || unsafe {
                    (self.oxcclSetInterruptCheck)(Some(run_signal_handlers), std::ptr::null_mut());
                    let code = (self.$name)($($argument.get()),*);
                    (self.oxcclSetInterruptCheck)(None, std::ptr::null_mut());
                    code
                })
            })+
        }
    };
}

mod abi;
mod arguments;
mod callbacks;

pub use abi::Library;
pub use callbacks::is_handling_signal;
