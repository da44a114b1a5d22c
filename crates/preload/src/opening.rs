//! `dlopen` and `dlmopen`, which open oxccl when they are asked for NCCL.
//!
//! The loader takes the search path, `$ORIGIN` and the namespace from the caller, whom it knows by
//! the return address. So these wrappers end with a jump, which only assembly can promise.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use libc::Lmid_t;

use crate::next;
use crate::recognise::is_nccl;

/// Only oxccl has the first of these symbols, and every NCCL has the second.
const OWN_SYMBOL: &CStr = c"oxcclLastAlgorithm";
const NCCLS_SYMBOL: &CStr = c"ncclGetVersion";

/// Calls `$route` with the address of the first three arguments, which it may change, and jumps to
/// the function that it returns.
#[cfg(target_arch = "x86_64")]
macro_rules! jump_by {
    ($route:path) => {
        naked_asm!(
            ".cfi_startproc",
            "push rdx; push rsi; push rdi",
            ".cfi_adjust_cfa_offset 24",
            "mov rdi, rsp",
            "call {route}",
            "pop rdi; pop rsi; pop rdx",
            ".cfi_adjust_cfa_offset -24",
            "jmp rax",
            ".cfi_endproc",
            route = sym $route,
        )
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump_by {
    ($route:path) => {
        naked_asm!(
            ".cfi_startproc",
            "stp x0, x1, [sp, #-32]!",
            ".cfi_adjust_cfa_offset 32",
            "stp x2, x30, [sp, #16]",
            ".cfi_offset x30, -8",
            "mov x0, sp",
            "bl {route}",
            "mov x16, x0",
            "ldp x2, x30, [sp, #16]",
            "ldp x0, x1, [sp], #32",
            ".cfi_adjust_cfa_offset -32",
            ".cfi_restore x30",
            "br x16",
            ".cfi_endproc",
            route = sym $route,
        )
    };
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(name: Name, mode: c_int) -> *mut c_void {
    jump_by!(route_dlopen)
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlmopen(namespace: Lmid_t, name: Name, mode: c_int) -> *mut c_void {
    jump_by!(route_dlmopen)
}

/// The name in a program's call, which is null or a C string.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Name(*const c_char);

impl Name {
    fn get(&self) -> Option<&CStr> {
        // SAFETY: only programs and the loader make names, and both keep to `dlopen`'s contract.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }

    /// The path of the preloaded library, if this name means NCCL.
    fn replacement(self) -> Option<Self> {
        self.get().filter(|name| is_nccl(name)).and_then(|_| Self::of_library())
    }

    fn of_library() -> Option<Self> {
        // SAFETY: zeroes are a valid `Dl_info`. The library is never unloaded, so its name lasts.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            let symbol = libc::dlsym(libc::RTLD_NEXT, OWN_SYMBOL.as_ptr());
            (libc::dladdr(symbol, &mut found) != 0).then_some(Self(found.dli_fname))
        }
    }
}

extern "C" fn route_dlopen(name: &mut Name) -> *const () {
    *name = name.replacement().unwrap_or(*name);
    next::dlopen() as _
}

#[repr(C)]
struct DlmopenArguments {
    namespace: Lmid_t,
    name: Name,
}

extern "C" fn route_dlmopen(
    DlmopenArguments { namespace, name }: &mut DlmopenArguments,
) -> *const () {
    // A plain path means the same whoever the caller is.
    let is_plain = |name: &[u8]| name.contains(&b'/') && !name.contains(&b'$');
    if let Some(library) = name.replacement() {
        *name = library;
    } else if *namespace != libc::LM_ID_BASE && name.get().map(CStr::to_bytes).is_some_and(is_plain)
    {
        return open_client as _;
    }
    next::dlmopen() as _
}

/// Nothing is preloaded in another namespace. So a library that brings an NCCL with it is closed,
/// and opened again after oxccl.
unsafe extern "C" fn open_client(mut namespace: Lmid_t, name: Name, mode: c_int) -> *mut c_void {
    let open = next::dlmopen();
    // SAFETY: the arguments are the program's, and the handles are the loader's.
    unsafe {
        let client = open(namespace, name.0, mode);
        if client.is_null() {
            return client;
        }
        let has = |symbol: &CStr| !libc::dlsym(client, symbol.as_ptr()).is_null();
        let library = Name::of_library().filter(|_| has(NCCLS_SYMBOL) && !has(OWN_SYMBOL));
        // The program must not see the error of a symbol that was missing.
        libc::dlerror();
        let Some(library) = library else { return client };
        libc::dlclose(client);
        let library = open(namespace, library.0, libc::RTLD_NOW);
        if library.is_null() {
            return null_mut();
        }
        libc::dlinfo(library, libc::RTLD_DI_LMID, (&raw mut namespace).cast());
        open(namespace, name.0, mode)
    }
}
