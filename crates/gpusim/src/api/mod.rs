//! The C entry points. They convert arguments, call `driver`, and print the cause of any mistake.
//!
//! A call is exported only by the versioned names whose ABI is simulated, so a program that asks for an
//! obsolete one finds nothing.

#![allow(non_snake_case)]

/// Defines driver calls. Each body returns a `Result<()>`.
macro_rules! exports {
    ($(fn $name:ident($($arg:tt: $ty:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) extern "C" fn $name($($arg: $ty),*) -> $crate::error::Code {
            $crate::api::finish(stringify!($name), || $body)
        }
    )*};
}

mod context;
mod counts;
mod device;
mod graph;
mod green;
mod launch;
mod lookup;
mod memory;
mod module;
mod multicast;
mod nvml;
mod pointer;
mod pool;
mod runtime;
mod stream;
mod stream_memory;
mod transfer;
mod virtual_memory;

use std::ffi::{CStr, c_char};

use crate::error::{Code, Result, report, require};

fn finish(name: &'static str, body: impl FnOnce() -> Result<()>) -> Code {
    let Err(error) = crate::driver::counts::call(name, body) else { return Code::Success };
    if let Some(cause) = error.cause {
        report(&format!("{name}: {cause}"));
    }
    error.code
}

fn unsupported(what: &str) -> Result<()> {
    Err(Code::NotSupported.because(format!("{what} is not simulated")))
}

/// Where a call puts a result. Only C callers make one, and CUDA's contract is that it is null or valid.
#[repr(transparent)]
pub(crate) struct Out<'a, T>(Option<&'a mut std::mem::MaybeUninit<T>>);

impl<T> Out<'_, T> {
    fn set(self, value: T) -> Result<()> {
        self.0
            .ok_or_else(|| Code::InvalidValue.because("a pointer for a result is null"))?
            .write(value);
        Ok(())
    }

    fn set_if_wanted(self, value: T) {
        self.0.map(|place| place.write(value));
    }
}

/// A C string that a caller passed.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Text(*const c_char);

impl Text {
    fn get(&self) -> Result<&str> {
        require(!self.0.is_null(), "a string is null")?;
        // SAFETY: by CUDA's contract it is a C string.
        unsafe { CStr::from_ptr(self.0) }
            .to_str()
            .map_err(|_| Code::InvalidValue.because("a string is not UTF-8"))
    }
}

/// A caller's buffer for a C string, whose size is the next argument.
#[repr(transparent)]
pub(crate) struct TextBuffer(*mut u8);

impl TextBuffer {
    fn set(self, size: i32, text: &str) -> Result<()> {
        require(!self.0.is_null() && size > 0, "the buffer is null or empty")?;
        let len = text.len().min(size as usize - 1);
        // SAFETY: by CUDA's contract the buffer has `size` bytes.
        unsafe {
            self.0.copy_from_nonoverlapping(text.as_ptr(), len);
            self.0.add(len).write(0);
        }
        Ok(())
    }
}

/// A caller's array for results, which may be null. Its length is given elsewhere.
#[repr(transparent)]
pub(crate) struct Buffer<T>(*mut T);

impl<T: Copy> Buffer<T> {
    /// Copies as many values as fit, zeroes the rest, and returns the number copied.
    fn fill(self, room: usize, values: &[T]) -> Option<usize> {
        let len = room.min(values.len());
        // SAFETY: by CUDA's contract an array that is not null has `room` elements.
        (!self.0.is_null()).then(|| unsafe {
            self.0.write_bytes(0, room);
            self.0.copy_from_nonoverlapping(values.as_ptr(), len);
            len
        })
    }
}

/// A caller's array, whose length is given elsewhere.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Array<T>(*const T);

impl<T> Array<T> {
    fn get(&self, len: usize) -> Result<&[T]> {
        require(len == 0 || !self.0.is_null(), "an array is null")?;
        // SAFETY: by CUDA's contract the array has this many elements.
        Ok(if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.0, len) } })
    }
}
