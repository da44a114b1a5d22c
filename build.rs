//! Gives the library its soname and compiles its CUDA kernels and its one C file.

#[path = "build/kernels.rs"]
mod kernels;

const PLUGIN_LOGGER: &str = "src/transport/plugin/logger.c";

fn main() {
    // Programs linked against NCCL ask the loader for this name.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2");
    // The control thread may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // The tables that put lines in a backtrace would be most of the file.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--compress-debug-sections=zlib");
    println!("cargo::rustc-check-cfg=cfg(fuzzing)");
    println!("cargo::rerun-if-changed={PLUGIN_LOGGER}");
    cc::Build::new().file(PLUGIN_LOGGER).compile("plugin_logger");
    if let Err(cause) = kernels::build() {
        for line in format!("cannot build the CUDA kernels: {cause}").lines() {
            println!("cargo::error={line}");
        }
    }
}
