//! Tests of the aarch64 build, which run under qemu-user. They show results. The emulator has its
//! host's memory order, and says nothing of speed.

#[path = "../../../../ffi-tests/tests/suite/float_mode.rs"]
mod float_mode;
mod jobs;
mod programs;

// The reductions and their tests are compiled here once more, since optimising the whole library
// would take minutes.
#[allow(dead_code, reason = "the reductions use only some of it")]
#[path = "../../../../src/base"]
mod base {
    pub mod arithmetic;
    pub mod buffer;
}

#[allow(dead_code, reason = "the tests go through the tables")]
#[path = "../../../../src/host"]
mod host {
    pub mod reduce;
}
