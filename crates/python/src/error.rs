//! Errors that point at a line of the user's program.

use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;

/// A line of Python.
pub struct Site {
    code: Py<PyAny>,
    line: i32,
}

impl Site {
    /// The line that has called into this module.
    pub fn of_caller(py: Python<'_>) -> Option<Self> {
        // SAFETY: the thread is attached. The frame is null, or runs for as long as this call does,
        // and its code is a new reference.
        unsafe {
            let frame = NonNull::new(ffi::PyEval_GetFrame())?.as_ptr();
            let code = Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame).cast());
            Some(Self { code: code.unbind(), line: ffi::PyFrame_GetLineNumber(frame) })
        }
    }

    /// Its file and line number.
    pub fn place(&self, py: Python<'_>) -> Option<Place> {
        Some((self.code.getattr(py, "co_filename").ok()?, self.line))
    }
}

pub type Place = (Py<PyAny>, i32);

/// A `ProgramError`. With no `place`, it is about the line that is running.
pub fn program_error(
    py: Python<'_>,
    message: String,
    place: Option<Place>,
    conflict: Option<Place>,
) -> PyErr {
    let class = py.import("oxccl.lang._errors").and_then(|module| module.getattr("ProgramError"));
    class
        .and_then(|class| class.call1((message, place, conflict)))
        .map_or_else(|e| e, PyErr::from_value)
}

pub fn refuse(py: Python<'_>, message: impl ToString) -> PyErr {
    program_error(py, message.to_string(), None, None)
}

/// A rank, an index or a size.
pub fn natural(py: Python<'_>, what: &str, value: i64) -> PyResult<u32> {
    let flaw = if value < 0 { "negative" } else { "too large" };
    value.try_into().map_err(|_| refuse(py, format!("{what} is {value}, which is {flaw}")))
}
