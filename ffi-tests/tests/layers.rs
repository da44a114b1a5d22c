//! Dependencies within the library point one way, as `docs/internals/architecture.md` says.

use std::fs;
use std::path::Path;

use oxccl_ffi_tests::repository;

/// Each module lists its children from the lowest layer up. A child may use only those of lower layers.
const LAYERS: &[(&[&str], &[&[&str]])] = &[
    (
        &[],
        &[
            &["base"],
            &["control", "plans"],
            &["transport"],
            &["topology", "rma"],
            &["host", "cuda"],
            &["trace", "memory"],
            &["comm"],
            &["operations"],
            &["ffi", "api"],
            &["inspect"],
        ],
    ),
    (
        &["cuda"],
        &[
            &["abi"],
            &["driver"],
            &["halt_copy"],
            &["signals"],
            &["history"],
            &["abort"],
            &["neighbours"],
            &["monitor"],
            &["retire"],
            &["nvls", "sequence", "setup", "staging"],
            &["proxy", "window"],
            &["rma"],
            &["executor"],
            &["launch"],
        ],
    ),
];

/// Gives the paths from the crate's root that the code of `module` spells with `crate` or `super`.
fn paths<'a>(module: &[&'a str], source: &'a str) -> Vec<Vec<&'a str>> {
    // Unit tests come last, and may use any layer.
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    let code = code.map(|line| line.split("//").next().unwrap());
    let is_name = |c: char| c.is_alphanumeric() || c == '_';
    let tokens = code.flat_map(|line| line.split_inclusive(|c| !is_name(c))).flat_map(|piece| {
        let (name, mark) = piece.split_at(piece.trim_end_matches(|c| !is_name(c)).len());
        [name, mark.trim()]
    });
    // Each open brace of a `use` list keeps the path before it.
    let (mut found, mut path, mut lists) = (Vec::new(), None::<Vec<_>>, Vec::new());
    for token in tokens.filter(|token| !["", ":", "self"].contains(token)) {
        match (token, &mut path) {
            ("crate", _) => path = Some(Vec::new()),
            ("super", _) => drop(path.get_or_insert_with(|| module.to_vec()).pop()),
            (name, Some(path)) if name.starts_with(is_name) => path.push(name),
            ("{", Some(path)) => lists.push(path.clone()),
            (mark, _) => {
                found.extend(path.take());
                match mark {
                    "," => path = lists.last().cloned(),
                    "}" => drop(lists.pop()),
                    _ => lists.clear(),
                }
            }
        }
    }
    found
}

/// Gives a sentence for each use that points the wrong way.
fn faults(module: &[&str], source: &str) -> Vec<String> {
    let mut faults = Vec::new();
    for &(parent, layers) in LAYERS {
        let layer_of = |child: &str| layers.iter().position(|layer| layer.contains(&child));
        let Some(&[own, ..]) = module.strip_prefix(parent) else { continue };
        let Some(layer) = layer_of(own) else { return vec![format!("{own} is in no layer")] };
        for path in paths(module, source) {
            // Any other name is one that the parent passes on from a child that may be above.
            if let Some(&[used, ..]) = path.strip_prefix(parent)
                && used != own
                && layer_of(used).map_or(!parent.is_empty(), |theirs| theirs >= layer)
            {
                faults.push(format!("{} uses {}", module.join("::"), path.join("::")));
            }
        }
    }
    faults
}

fn faults_under(path: &Path, module: &[&str]) -> Vec<String> {
    if path.is_file() {
        return faults(module, &fs::read_to_string(path).unwrap());
    }
    let entries = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let sources = entries.filter(|it| it.is_dir() || it.extension().is_some_and(|end| end == "rs"));
    let each = sources.flat_map(|source| match source.file_stem().unwrap().to_str().unwrap() {
        "lib" | "mod" => faults_under(&source, module),
        name => faults_under(&source, &[module, &[name]].concat()),
    });
    each.collect()
}

#[test]
fn no_module_uses_its_own_layer_or_one_above() {
    let faults = faults_under(&repository().join("src"), &[]);
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_use_that_points_up_is_found_however_it_is_spelt() {
    for (module, source, used) in [
        (&["control", "peers"][..], "use crate::cuda::Device;", "cuda::Device"),
        (&["host"], "use crate::{base::log, cuda};", "cuda"),
        (&["host"], "use super::{\n    base::{error, log},\n    comm::group,\n};", "comm::group"),
        (&["base", "log"], "fn f() { super::super::plans::load() }", "plans::load"),
        (&["cuda", "driver", "device"], "use crate::cuda::{abi, retire};", "cuda::retire"),
        (&["cuda", "signals"], "use super::Executor;", "cuda::Executor"),
    ] {
        assert_eq!(faults(module, source), [format!("{} uses {used}", module.join("::"))]);
    }
    assert_eq!(faults(&["new"], ""), ["new is in no layer"]);
}
