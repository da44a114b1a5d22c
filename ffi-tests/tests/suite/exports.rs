//! What the dynamic loader sees of the library.

use std::collections::BTreeSet;
use std::ffi::c_int;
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

    let symbols = inspect("nm", &["--dynamic", "--defined-only"]);
    let exported: BTreeSet<_> =
        symbols.lines().map(|line| line.rsplit(' ').next().unwrap()).collect();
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
fn call_unsupported<T>(name: &str) -> T {
    // SAFETY: see above; the caller gives the return type.
    let result = unsafe { nccl().library.get::<unsafe extern "C" fn() -> T>(name).unwrap()() };
    let plain = name.strip_prefix('p').unwrap_or(name);
    assert!(last_error().split([' ', ':']).any(|word| word == plain), "{name}: {}", last_error());
    result
}

#[test]
fn what_the_header_does_not_promise_says_that_it_is_unsupported() {
    #[derive(Debug, PartialEq)]
    #[repr(C)]
    struct Team([c_int; 3]);

    Job::new(Executor::Host, 1).launch(|_| {
        let header = header("nccl.h");
        let promised = header.split_once("---- Not supported ----").unwrap().0;
        let supported: Vec<_> =
            nccl_functions(promised).chain(["ncclResetDebugInitInternal"]).collect();
        for name in NCCL_EXPORTS.lines() {
            match name.strip_prefix('p').unwrap_or(name) {
                plain if supported.contains(&plain) => {}
                "ncclParamDumpAll" => call_unsupported::<()>(name),
                "ncclLLA2ACalcSlots" => assert_eq!(call_unsupported::<c_int>(name), 0),
                plain if plain.starts_with("ncclTeamRank") => {
                    assert_eq!(call_unsupported::<c_int>(name), -1)
                }
                plain if plain.starts_with("ncclTeam") => {
                    assert_eq!(call_unsupported::<Team>(name), Team([0; 3]))
                }
                _ => assert_eq!(call_unsupported::<Code>(name), INVALID_USAGE, "{name}"),
            }
        }
    });
}
