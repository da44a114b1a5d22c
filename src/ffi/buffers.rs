//! Exports that allocate and register buffers.
//!
//! Registering is a hint that lets a library skip a copy. Ours has no use for it, so it checks
//! the arguments and gives null handles, as NCCL does where it cannot use a registration.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::abi::{ncclComm_t, ncclWindow_t};
use super::arguments::{communicator, non_null, store};
use super::boundary::exports;
use crate::memory;

exports! {
    fn ncclMemAlloc(pointer: *mut *mut c_void, bytes: usize) {
        non_null("ptr", pointer)?;
        let address = if bytes == 0 { 0 } else { memory::allocate(bytes)? };
        // SAFETY: the pointer is valid.
        unsafe { store("ptr", pointer, address as *mut c_void) }
    }

    fn ncclMemFree(pointer: *mut c_void) {
        // SAFETY: the caller has finished with the memory.
        if pointer.is_null() { Ok(()) } else { unsafe { memory::free(pointer as usize) } }
    }

    fn ncclCommRegister(comm: ncclComm_t, _buffer: *mut c_void, _bytes: usize, handle: *mut *mut c_void) {
        // SAFETY: both are null or valid.
        unsafe { communicator(comm).and_then(|_| store("handle", handle, null_mut())) }
    }

    fn ncclCommDeregister(comm: ncclComm_t, _handle: *mut c_void) {
        // SAFETY: the handle is null or a communicator's.
        unsafe { communicator(comm) }.map(drop)
    }

    fn ncclCommWindowRegister(
        comm: ncclComm_t, _buffer: *mut c_void, _bytes: usize, window: *mut ncclWindow_t, _flags: c_int,
    ) {
        // SAFETY: both are null or valid.
        unsafe { communicator(comm).and_then(|_| store("win", window, null_mut())) }
    }

    fn ncclCommWindowDeregister(comm: ncclComm_t, _window: ncclWindow_t) {
        // SAFETY: the handle is null or a communicator's.
        unsafe { communicator(comm) }.map(drop)
    }
}
