//! The manual's links must lead somewhere, and the messages that it quotes must be the product's own.

use std::fs;
use std::path::Path;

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

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let is_kept = |c: char| c.is_alphanumeric() || "-_ ".contains(c);
    let headings = text.lines().filter(|line| line.starts_with('#'));
    headings
        .map(|line| line.replace(|c| !is_kept(c), "").trim().to_lowercase().replace(' ', "-"))
        .collect()
}

#[test]
fn the_manuals_links_lead_somewhere() {
    let list = |folder| fs::read_dir(repository().join(folder)).unwrap();
    let files = [".", "docs/guide", "docs/reference", "docs/internals"].into_iter().flat_map(list);
    let pages =
        files.map(|file| file.unwrap().path()).filter(|f| f.extension() == Some("md".as_ref()));

    let mut broken = Vec::new();
    for page in pages {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = || anchor.is_empty() || anchors(&target).iter().any(|a| a == anchor);
            if !(target.exists() && has_anchor()) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "broken links: {broken:#?}");
}
