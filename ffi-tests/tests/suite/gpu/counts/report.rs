//! What gpusim counts while a piece of a test runs.

use std::collections::BTreeMap;
use std::ffi::c_char;

use oxccl_ffi_tests::api::{Address, text};
use oxccl_ffi_tests::cuda;

/// One line of a report: its values by name.
pub struct Line(BTreeMap<String, String>);

impl Line {
    pub fn text(&self, name: &str) -> &str {
        &self.0[name]
    }

    pub fn number(&self, name: &str) -> usize {
        self.text(name).parse().unwrap()
    }

    /// For a `memory` line: whether it is of the allocation that holds `address`.
    pub fn holds(&self, address: Address) -> bool {
        address.addr().wrapping_sub(self.number("start")) < self.number("len")
    }
}

/// Makes this process's kernels see `rate` seconds pass in each real one.
pub fn set_clock_rate(rate: f64) {
    // SAFETY: the signature that docs/internals/gpusim.md gives.
    unsafe { cuda::driver().library.get::<extern "C" fn(f64)>("gpusimSetClockRate") }.unwrap()(
        rate,
    );
}

/// A kernel reads the host's halt word after seconds of idling or waiting. The simulator can take
/// that long to start the blocks of a call that a GPU finishes in a millisecond.
pub fn slow_the_clock() {
    set_clock_rate(0.01);
}

pub struct Report {
    pub text: String,
}

impl Report {
    /// Counts all that this process does while `work` runs.
    pub fn of(work: impl FnOnce()) -> Self {
        let library = &cuda::driver().library;
        // SAFETY: docs/internals/gpusim.md gives the signatures. After a start, the report is a C string.
        let text = unsafe {
            library.get::<extern "C" fn()>("gpusimStartCounting").unwrap()();
            work();
            text(library.get::<extern "C" fn() -> *const c_char>("gpusimStopCounting").unwrap()())
        };
        assert!(text.starts_with("counts version=1\n"), "{text}");
        Self { text }
    }

    /// `kind` is `call`, `kernels` or `memory`.
    pub fn lines(&self, kind: &str) -> impl Iterator<Item = Line> {
        let field = |field: &str| field.split_once('=').map(|(a, b)| (a.into(), b.into()));
        let lines = self.text.lines().filter_map(move |line| line.strip_prefix(kind));
        lines.map(move |fields| Line(fields.split(' ').filter_map(field).collect()))
    }

    pub fn of_each_gpu(&self, name: &str) -> impl Iterator<Item = usize> {
        self.lines("kernels").map(move |line| line.number(name))
    }

    /// The bytes that leave a GPU: what it stores elsewhere, and what others load from it.
    pub fn sent_by(&self, gpu: usize) -> usize {
        let gpu = gpu.to_string();
        let sent = |line: Line| match (line.text("gpu") == gpu, line.text("home") == gpu) {
            (true, false) => line.number("stored"),
            (false, true) => line.number("loaded"),
            _ => 0,
        };
        self.lines("memory").map(sent).sum()
    }
}
