//! What the dynamic loader sees of the library.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::time::Duration;

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;

const NCCL_EXPORTS: &str = include_str!("../../exports-2.32.txt");

fn inspect(tool: &str, arguments: &[&str]) -> String {
    let mut command = Command::new(tool);
    command.args(arguments).arg(built("liboxccl.so")).env("LC_ALL", "C");
    run_to_success(&mut command, Duration::from_secs(60))
}

fn exports() -> Vec<String> {
    let symbols = inspect("nm", &["--dynamic", "--defined-only"]);
    symbols.lines().map(|line| line.rsplit(' ').next().unwrap().to_owned()).collect()
}

fn header(name: &str) -> String {
    fs::read_to_string(repository().join("include").join(name)).unwrap()
}

/// The NCCL functions that a stretch of `nccl.h` declares.
fn nccl_functions(declarations: &str) -> impl Iterator<Item = &str> {
    let arguments = declarations.lines().filter_map(|line| line.strip_prefix("NCCL_DECLARE_("));
    arguments.map(|arguments| arguments.split(',').nth(1).unwrap().trim())
}

#[test]
fn the_library_exports_nccls_names_and_the_declared_extensions() {
    let headers = header("nccl.h") + &header("oxccl.h");
    let declarations = headers
        .lines()
        .filter(|line| line.starts_with("ncclResult_t ") || line.starts_with("const char* "));
    let extensions =
        declarations.map(|line| line.split('(').next().unwrap().rsplit(' ').next().unwrap());
    let twins: Vec<_> = nccl_functions(&headers).map(|name| format!("p{name}")).collect();
    let expected: BTreeSet<_> = NCCL_EXPORTS
        .lines()
        .chain(extensions)
        .chain(nccl_functions(&headers))
        .chain(twins.iter().map(String::as_str))
        .collect();

    let symbols = exports();
    let exported: BTreeSet<_> = symbols.iter().map(String::as_str).collect();
    let missing: Vec<_> = expected.difference(&exported).collect();
    assert!(missing.is_empty(), "not exported: {missing:?}");
    let extra: Vec<_> = exported.difference(&expected).collect();
    assert!(extra.is_empty(), "exported but not declared: {extra:?}");
    for name in exported {
        assert!(
            ["nccl", "pnccl", "msccl", "oxccl"].iter().any(|start| name.starts_with(start)),
            "{name}"
        );
    }
}

#[test]
fn the_library_has_nccls_soname_and_needs_only_the_c_runtime() {
    let dynamic = inspect("readelf", &["--dynamic"]);
    let entries = |tag: &str| -> Vec<&str> {
        let lines = dynamic.lines().filter(|line| line.contains(tag));
        lines.map(|line| line.split(['[', ']']).nth(1).unwrap()).collect()
    };
    assert_eq!(entries("(SONAME)"), ["libnccl.so.2"]);
    assert!(entries("(NEEDED)").contains(&"libc.so.6"));
    let runtime = ["libc.", "libm.", "libdl.", "librt.", "libpthread.", "libgcc_s.", "ld-linux"];
    for needed in entries("(NEEDED)") {
        assert!(runtime.iter().any(|start| needed.starts_with(start)), "it needs {needed}");
    }
}

/// Calls an export without arguments, which an unsupported one never reads.
fn call_unsupported(name: &str) -> Code {
    // SAFETY: see above.
    let result = unsafe { nccl().library.get::<unsafe extern "C" fn() -> Code>(name).unwrap()() };
    let plain = name.strip_prefix('p').unwrap_or(name);
    assert!(last_error().split([' ', ':']).any(|word| word == plain), "{name}: {}", last_error());
    result
}

#[test]
fn what_the_docs_call_unsupported_says_so() {
    Job::new(Executor::Host, 1).launch(|_| {
        for name in unsupported() {
            for name in [format!("p{name}"), name] {
                assert_eq!(call_unsupported(&name), INVALID_USAGE, "{name}");
            }
        }
    });
}

/// The calls that `docs/reference/c.md` lists as unsupported.
fn unsupported() -> Vec<String> {
    let page = fs::read_to_string(repository().join("docs/reference/c.md")).unwrap();
    let (_, rest) = page.split_once("`ncclInvalidUsage`:").unwrap();
    let (list, _) = rest.split_once('.').unwrap();
    list.split('`').skip(1).step_by(2).map(str::to_owned).collect()
}

#[test]
fn the_docs_list_every_unsupported_call() {
    /// Zero for every argument that any export takes, in registers and then on the stack.
    type Zeroed = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, [usize; 32]);

    if !cfg!(target_arch = "x86_64") {
        return skip_for_processor("x86-64, whose calling convention this relies on");
    }
    Job::new(Executor::Host, 1).launch(|_| {
        let listed = unsupported();
        for name in exports().into_iter().filter(|name| !name.starts_with('p')) {
            // SAFETY: every export checks its pointers, and the caller removes extra arguments.
            unsafe { nccl().library.get::<Zeroed>(&*name).unwrap()(0, 0, 0, 0, 0, 0, [0; 32]) };
            let refused = last_error() == format!("{name}: oxccl does not implement this call");
            assert_eq!(listed.contains(&name), refused, "{name}: {}", last_error());
        }
    });
}
