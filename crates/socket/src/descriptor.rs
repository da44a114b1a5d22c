//! Keeps the library's file descriptors out of the program's way.

use std::os::fd::{AsRawFd, OwnedFd};

const FIRST_ORDINARY: i32 = 3;

/// Moves `file` off the numbers of the standard streams. A daemon that has closed those may still
/// print, and its text must not land in our memory or sockets.
pub fn above_stdio(file: OwnedFd) -> rustix::io::Result<OwnedFd> {
    if file.as_raw_fd() >= FIRST_ORDINARY {
        return Ok(file);
    }
    rustix::io::fcntl_dupfd_cloexec(&file, FIRST_ORDINARY)
}
