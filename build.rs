//! Gives the library its soname and compiles its CUDA kernels.

#[path = "build/kernels.rs"]
mod kernels;

fn main() {
    // Programs linked against NCCL ask the loader for this name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2");
    if let Err(cause) = kernels::build() {
        for line in format!("cannot build the CUDA kernels: {cause}").lines() {
            println!("cargo::error={line}");
        }
    }
}
