//! How Python gives each type of parameter that the headers use.

use std::ffi::{c_int, c_longlong, c_uint};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyInt;

use super::abi::{ncclUniqueId, oxcclInterruptCheck_t, oxcclProgressCallback_t};
use super::callbacks::{report_progress, run_signal_handlers};

pub trait Parameter: Sized {
    fn convert(value: &Bound<'_, PyAny>) -> PyResult<Self>;
}

/// A converted argument.
pub struct Argument<T>(T);

// SAFETY: a call runs on the thread that has converted its arguments.
unsafe impl<T> Send for Argument<T> {}

impl<T> Argument<T> {
    pub fn get(self) -> T {
        self.0
    }
}

impl<'py, T: Parameter> FromPyObject<'_, 'py> for Argument<T> {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        T::convert(&value).map(Self)
    }
}

/// A number that does not fit its type is an error.
macro_rules! numbers {
    ($($type:ty),+) => {$(
        impl Parameter for $type {
            fn convert(value: &Bound<'_, PyAny>) -> PyResult<Self> {
                value.extract()
            }
        }
    )+};
}

numbers!(c_int, c_uint, c_longlong, usize, f64);

/// A pointer is an address, or a ctypes object that is passed by reference.
impl<T> Parameter for *mut T {
    fn convert(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        static ADDRESS_OF: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let address: usize = match value.is_instance_of::<PyInt>() {
            true => value.extract()?,
            false => {
                ADDRESS_OF.import(value.py(), "ctypes", "addressof")?.call1((value,))?.extract()?
            }
        };
        Ok(address as Self)
    }
}

impl<T> Parameter for *const T {
    fn convert(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        <*mut T>::convert(value).map(<*mut T>::cast_const)
    }
}

impl Parameter for ncclUniqueId {
    fn convert(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self { internal: value.extract::<[u8; _]>()?.map(|byte| byte as _) })
    }
}

/// A callback is `True` for this module's own, or `False` for none.
impl Parameter for oxcclProgressCallback_t {
    fn convert(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(if value.extract()? { Some(report_progress) } else { None })
    }
}

impl Parameter for oxcclInterruptCheck_t {
    fn convert(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(if value.extract()? { Some(run_signal_handlers) } else { None })
    }
}
