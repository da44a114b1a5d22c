//! The CUDA runtime, as a thin layer over the driver calls. Streams, events and the current device are
//! the driver's streams, events and current context.

/// Defines runtime calls that need no context.
macro_rules! runtime {
    ($(fn $name:ident($($arg:tt: $ty:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $ty),*) -> $crate::error::Code {
            $crate::api::runtime::remember($crate::api::finish(stringify!($name), || $body))
        }
    )*};
}

/// Defines runtime calls as one driver call each, made after `$prepare`.
macro_rules! forward {
    (after $prepare:path; $($name:ident($($arg:ident: $ty:ty),*) => $call:expr;)*) => {
        runtime! {$(
            fn $name($($arg: $ty),*) {
                $prepare()?;
                $call.check()
            }
        )*}
    };
}

mod device;
mod graph;
mod kernels;
mod memory;
mod stream;

use std::cell::Cell;
use std::ffi::{CStr, c_char};

use parking_lot::Mutex;

use crate::driver::{self, Driver, context};
use crate::error::{Code, Result, describe};

thread_local! {
    static LAST_ERROR: Cell<Code> = const { Cell::new(Code::Success) };
}

fn remember(code: Code) -> Code {
    if !matches!(code, Code::Success | Code::NotReady) {
        LAST_ERROR.set(code);
    }
    code
}

/// The primary context of a device, which the runtime retains once and for all.
fn primary(driver: &Driver, ordinal: i32) -> Result<driver::Handle> {
    static RETAINED: Mutex<u64> = Mutex::new(0);
    let context = driver.primary(ordinal)?;
    let mut retained = RETAINED.lock();
    if *retained & 1 << ordinal == 0 {
        context.retain();
        *retained |= 1 << ordinal;
    }
    Ok(context.handle)
}

/// Initialises the driver, and gives a thread without a context that of device 0.
fn bind() -> Result<&'static Driver> {
    let driver = driver::initialise()?;
    match context::top() {
        None => context::push(primary(driver, 0)?)?,
        Some(handle) => {
            let context = driver.context(handle)?;
            if driver.primary(context.ordinal)?.handle == handle {
                primary(driver, context.ordinal)?;
            }
        }
    }
    Ok(driver)
}

fn error_text(code: u32, which: usize) -> *const c_char {
    const UNKNOWN: &CStr = c"unrecognized error code";
    describe(code).map_or(UNKNOWN, |texts| texts[which]).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: u32) -> *const c_char {
    error_text(code, 1)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: u32) -> *const c_char {
    error_text(code, 2)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> Code {
    LAST_ERROR.replace(Code::Success)
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> Code {
    LAST_ERROR.get()
}
