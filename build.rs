//! Build script of the library.

fn main() {
    // Programs linked against NCCL ask the loader for this name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2");
    println!("cargo::rerun-if-changed=build.rs");
}
