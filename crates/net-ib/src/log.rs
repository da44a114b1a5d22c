//! Lines for the logger that `init` was given.

use std::ffi::{CString, c_int};
use std::fmt::Display;

use oxccl_net_abi::{LOG_INFO, LOG_WARN, Logger, SUBSYSTEM_INIT, SUBSYSTEM_NET};
use parking_lot::Mutex;

static LOGGER: Mutex<Option<Logger>> = Mutex::new(None);

pub fn set(logger: Option<Logger>) {
    *LOGGER.lock() = logger;
}

pub fn warn(line: impl Display) {
    write(LOG_WARN, line);
}

pub fn info(line: impl Display) {
    write(LOG_INFO, line);
}

fn write(level: c_int, line: impl Display) {
    let Some(logger) = *LOGGER.lock() else { return };
    let line = CString::new(line.to_string().replace('\0', " ")).unwrap_or_default();
    let subsystems = SUBSYSTEM_INIT | SUBSYSTEM_NET;
    // SAFETY: the format takes the one C string that follows it.
    unsafe { logger(level, subsystems, c"oxccl-net-ib".as_ptr(), 0, c"%s".as_ptr(), line.as_ptr()) }
}
