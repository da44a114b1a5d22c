//! `docs/reference/messages.md` quotes messages, which must be the product's own.

use std::fs;

use oxccl_ffi_tests::{built, repository};

/// Stands for the part of a message that varies.
const GAP: char = '…';

#[test]
fn the_manual_quotes_real_messages() {
    // Only the rlib has the Rust interface.
    let binaries = ["liboxccl.so", "liboxccl.rlib", "liboxccl_net_ib.so", "oxccl"];
    let binaries = binaries.map(|name| fs::read(built(name)).unwrap()).concat();
    // A build with kernels drops the message for a build without them.
    let source = fs::read_to_string(repository().join("src/cuda/driver/device.rs")).unwrap();
    let binaries = String::from_utf8_lossy(&binaries).into_owned() + &source;
    let page = fs::read_to_string(repository().join("docs/reference/messages.md")).unwrap();

    let tables = page.split("\n\n").filter(|block| block.starts_with("|Message|"));
    let cells = tables.flat_map(str::lines).map(|row| row.split('|').nth(1).unwrap());
    let quotes: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert!(quotes.len() > 30, "only {} quotes were found", quotes.len());

    // `or_cannot` adds its word at run time.
    let is_real = |quote: &str| {
        quote.trim_start_matches("cannot ").split(GAP).all(|part| binaries.contains(part))
    };
    let stale: Vec<_> = quotes.into_iter().filter(|quote| !is_real(quote)).collect();
    assert!(stale.is_empty(), "the manual quotes what no binary has: {stale:#?}");
}
