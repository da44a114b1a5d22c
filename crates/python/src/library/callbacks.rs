//! Runs Python code from inside a call: its signal handlers, and a chunked collective's `progress`.
//!
//! ctypes cannot do this: it drops an exception that a callback raises.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

thread_local! {
    /// What Python code raised inside the call that this thread is making.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    static IS_HANDLING_SIGNAL: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread runs a handler from inside a call, and so holds a communicator's lock.
#[pyfunction]
pub fn is_handling_signal() -> bool {
    IS_HANDLING_SIGNAL.get()
}

/// Makes a call with the interpreter's lock released, and raises what its callbacks have raised.
pub fn detached<T: Send>(py: Python<'_>, call: impl FnOnce() -> T + Send) -> PyResult<T> {
    if is_handling_signal() {
        let message = "a signal handler cannot call oxccl while an earlier call waits";
        return Err(PyRuntimeError::new_err(message));
    }
    let result = py.detach(call);
    RAISED.take().map_or(Ok(result), Err)
}

/// Runs Python code unless some has raised already, and says whether any has.
fn attempt(code: impl FnOnce(Python<'_>) -> PyResult<()>) -> bool {
    let raised = RAISED.take().or_else(|| Python::try_attach(code)?.err());
    let has_raised = raised.is_some();
    RAISED.set(raised);
    has_raised
}

pub extern "C" fn run_signal_handlers(_: *mut c_void) -> c_int {
    IS_HANDLING_SIGNAL.set(true);
    let has_raised = attempt(|py| py.check_signals());
    IS_HANDLING_SIGNAL.set(false);
    has_raised.into()
}

/// # Safety
/// `function` is the `id` of a Python function that is alive.
pub unsafe extern "C" fn report_progress(
    done_elements: usize,
    total_elements: usize,
    done_chunks: usize,
    total_chunks: usize,
    function: *mut c_void,
) {
    attempt(|py| {
        // SAFETY: the caller vouches for the function.
        let function = unsafe { Bound::from_borrowed_ptr(py, function.cast()) };
        function.call1((done_elements, total_elements, done_chunks, total_chunks)).map(drop)
    });
}
