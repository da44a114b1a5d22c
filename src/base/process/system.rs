//! Facts about the machine that the process runs on.
//!
//! A sandbox may refuse these calls, so they do not go through `rustix`, which takes them to be
//! infallible.

use std::ffi::CStr;
use std::sync::atomic::{Ordering, fence};

/// The name is empty if the kernel does not give it.
pub fn host_name() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the call writes at most the length given, which spares the last zero.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

/// The limit of `ulimit -f` in bytes, which is the largest number if there is none to be read.
pub fn file_size_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointer is to a local.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}

/// The size of the machine's memory, which is the largest number if the kernel does not give it.
pub fn memory_bytes() -> u64 {
    // SAFETY: the structure is plain numbers, and the pointer is to a local.
    let system = unsafe {
        let mut system: libc::sysinfo = std::mem::zeroed();
        libc::sysinfo(&mut system);
        system
    };
    if system.totalram == 0 { u64::MAX } else { system.totalram * u64::from(system.mem_unit) }
}

/// Orders all accesses before it ahead of all after it, as a GPU sees them too. On Arm, Rust's fence
/// is only for the inner shareable domain, which has the processors but need not have devices.
pub fn fence_for_devices() {
    fence(Ordering::SeqCst);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no data.
    unsafe {
        std::arch::asm!("dmb osh", options(nostack, preserves_flags));
    }
}

pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "older compilers ask for it")]
    // SAFETY: every x86-64 processor has the instruction.
    return unsafe { std::arch::x86_64::__cpuid(0) }.ebx.to_le_bytes() == *b"Auth";
    #[cfg(not(target_arch = "x86_64"))]
    false
}
