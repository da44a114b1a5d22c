//! Calls into the library with the interpreter's lock released and its signals heeded.
//!
//! ctypes cannot do this: it drops an exception that a signal handler raises in a callback.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::mem::transmute;

use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

type Word = i64;
type Function =
    unsafe extern "C" fn(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) -> c_int;
type SetCheck = unsafe extern "C" fn(Option<Check>, *mut c_void) -> c_int;
type Check = extern "C" fn(*mut c_void) -> c_int;

thread_local! {
    /// What Python code raised inside the call that this thread is making.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    static IS_HANDLING_SIGNAL: Cell<bool> = const { Cell::new(false) };
}

/// A function of the library whose parameters are all integers or pointers. As with ctypes, the
/// Python code answers for the addresses that it passes.
#[pyclass(frozen, module = "oxccl._native")]
pub struct Export {
    function: Function,
    set_check: SetCheck,
}

#[pymethods]
impl Export {
    /// From the addresses of the function and of `oxcclSetInterruptCheck`.
    #[new]
    fn new(function: std::num::NonZeroUsize, set_check: std::num::NonZeroUsize) -> Self {
        // SAFETY: both are functions of a library that is never unloaded.
        unsafe {
            let function = transmute::<usize, Function>(function.get());
            Self { function, set_check: transmute::<usize, SetCheck>(set_check.get()) }
        }
    }

    #[pyo3(signature = (*arguments))]
    fn __call__(&self, py: Python<'_>, arguments: &Bound<'_, PyTuple>) -> PyResult<c_int> {
        if IS_HANDLING_SIGNAL.get() {
            let message = "a signal handler cannot call oxccl while an earlier call waits";
            return Err(PyRuntimeError::new_err(message));
        }
        let mut words = [0; 11];
        if arguments.len() > words.len() {
            return Err(PyTypeError::new_err("too many arguments"));
        }
        for (word, argument) in words.iter_mut().zip(arguments.iter_borrowed()) {
            *word = argument.extract()?;
        }
        let [a, b, c, d, e, f, g, h, i, j, k] = words;
        // SAFETY: on 64-bit Linux an integer or a pointer takes one register or stack slot, of which
        // the callee reads the part it needs, and the caller removes those that it pushed. The check
        // is gone before other code, such as PyTorch's NCCL backend, can call the library.
        let code = py.detach(|| unsafe {
            (self.set_check)(Some(run_signal_handlers), std::ptr::null_mut());
            let code = (self.function)(a, b, c, d, e, f, g, h, i, j, k);
            (self.set_check)(None, std::ptr::null_mut());
            code
        });
        RAISED.take().map_or(Ok(code), Err)
    }

    /// An `oxcclProgressCallback_t` whose `user` is the `id` of a Python function.
    #[classattr]
    #[pyo3(name = "PROGRESS")]
    fn progress() -> usize {
        report_progress as *const () as usize
    }

    /// Whether this thread runs a handler from inside a call, and so holds a communicator's lock.
    #[staticmethod]
    fn is_handling_signal() -> bool {
        IS_HANDLING_SIGNAL.get()
    }
}

/// Runs Python code unless some has raised already, and says whether any has.
fn attempt(code: impl FnOnce(Python<'_>) -> PyResult<()>) -> bool {
    let raised = RAISED.take().or_else(|| Python::try_attach(code)?.err());
    let has_raised = raised.is_some();
    RAISED.set(raised);
    has_raised
}

extern "C" fn run_signal_handlers(_: *mut c_void) -> c_int {
    IS_HANDLING_SIGNAL.set(true);
    let has_raised = attempt(|py| py.check_signals());
    IS_HANDLING_SIGNAL.set(false);
    has_raised.into()
}

unsafe extern "C" fn report_progress(
    done_elements: usize,
    total_elements: usize,
    done_chunks: usize,
    total_chunks: usize,
    function: *mut PyObject,
) {
    attempt(|py| {
        // SAFETY: the code that made the call keeps the function alive.
        let function = unsafe { Bound::from_borrowed_ptr(py, function) };
        function.call1((done_elements, total_elements, done_chunks, total_chunks)).map(drop)
    });
}
