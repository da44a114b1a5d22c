//! The build script of all that ships in the wheel.

use std::env::var;

/// Makes the linker take the older glibc that `make-sysroot` has prepared for this machine.
pub fn main() {
    println!("cargo::rerun-if-env-changed=OXCCL_SYSROOT");
    let folder = var("OXCCL_SYSROOT").unwrap_or_default();
    if !folder.is_empty() && var("TARGET") == var("HOST") {
        println!("cargo::rustc-link-arg=-B{folder}");
        // The system's libgcc_s needs the system's glibc, but is replaced along with it at run time.
        println!("cargo::rustc-link-arg=-Wl,--allow-shlib-undefined");
    }
}
