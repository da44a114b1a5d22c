//! The simulator's own calls, which serve to count what kernels do.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use crate::driver::counts;

#[unsafe(no_mangle)]
extern "C" fn gpusimStartCounting() {
    counts::start();
}

/// The report, which lasts until this thread's next call; or null if counting was not started.
#[unsafe(no_mangle)]
extern "C" fn gpusimStopCounting() -> *const c_char {
    thread_local!(static REPORT: RefCell<Option<CString>> = const { RefCell::new(None) });
    REPORT.with_borrow_mut(|report| {
        *report = counts::stop().map(|text| CString::new(text).expect("a report has no NUL"));
        report.as_ref().map_or(std::ptr::null(), |text| text.as_ptr())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gpusimSetClockRate(rate: f64) {
    gpusim_ptx::set_clock_rate(rate);
}
