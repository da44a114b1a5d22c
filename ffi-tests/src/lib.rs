//! A harness for testing the release library as a client sees it. It shares no code with it.
//!
//! A [`Job`] starts ranks and hands each a [`Rank`]. A [`Case`] describes one collective call, and
//! checks every byte of its buffers against a reference:
//!
//! ```text
//! on_both_executors! {
//!     fn sums_floats(executor) {
//!         Job::new(executor, 4).env("NCCL_PROTO", "LL").run(|rank| {
//!             Case { count: 1000, ..Case::new(Collective::AllReduce) }.run(rank);
//!         });
//!     }
//! }
//! ```

#![allow(clippy::macro_metavars_in_unsafe, reason = "`call!` and `cuda!` are how tests write C")]

pub mod api;
mod case;
mod containers;
pub mod cuda;
mod device;
mod job;
pub mod machine_code;
pub mod namespaces;
mod process;
mod rank;
mod segments;
pub mod softroce;
mod values;

use std::path::{Path, PathBuf};

pub use api::nccl;
pub use case::{Call, Case, Collective, Piece, Placement};
pub use containers::Containers;
pub use device::{Buffer, Device};
pub use job::{Executor, Job, Outcome, Worker};
pub use oxccl_testing::{corpus, skip, skip_for_processor, tool};
pub use process::run_to_success;
pub use rank::Rank;
pub use segments::Segments;
pub use values::{Op, Type};

/// Declares the tests `NAME::host` and `NAME::gpusim` for each function.
#[macro_export]
macro_rules! on_both_executors {
    ($($(#[$doc:meta])* fn $name:ident($executor:ident) $body:block)+) => {$(
        $(#[$doc])*
        fn $name($executor: $crate::Executor) $body

        mod $name {
            #[test]
            fn host() {
                super::$name($crate::Executor::Host);
            }
            #[test]
            fn gpusim() {
                super::$name($crate::Executor::Cuda);
            }
        }
    )+};
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A file that `make build` makes.
pub fn built(name: &str) -> PathBuf {
    // Tests run from `target/PROFILE/deps`.
    let test = std::env::current_exe().unwrap();
    let profile = std::env::var_os(process::EMULATOR).map_or("release", |_| "emulated");
    let path = test.ancestors().nth(3).unwrap().join(profile).join(name);
    assert!(path.exists(), "{} is missing; run `make build`", path.display());
    path
}

/// The CUDA toolkit that the library's build would use.
pub fn cuda_toolkit() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let named = variable("NVCC").map(PathBuf::from);
    let in_home = variable("CUDA_HOME").map(|home| Path::new(&home).join("bin/nvcc"));
    let path = variable("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path).map(|folder| folder.join("nvcc"));
    let nvcc = named.into_iter().chain(in_home).chain(on_path).find(|nvcc| nvcc.is_file())?;
    Some(nvcc.canonicalize().ok()?.ancestors().nth(2)?.to_owned())
}

/// Declares a table of C functions, and its `load` from a library.
macro_rules! c_functions {
    ($table:ident { $(fn $name:ident($($parameter:ty),*) -> $result:ty;)+ }) => {
        #[allow(non_snake_case)]
        pub struct $table {
            pub library: libloading::Library,
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $result,)+
        }

        impl $table {
            fn load(path: &std::path::Path) -> Self {
                // SAFETY: the signatures are those of the library's header, and the table keeps
                // the library loaded.
                unsafe {
                    let library = libloading::Library::new(path).unwrap();
                    Self { $($name: *library.get(stringify!($name)).unwrap(),)+ library }
                }
            }
        }
    };
}
pub(crate) use c_functions;
