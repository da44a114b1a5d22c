//! `oxccl verify`: the check that the library makes before it runs a plan.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use oxccl::inspect::plans::verify_file;
use oxccl_plan::Placement;
use oxccl_plan::catalog::Entry;
use oxccl_plan::verify::Fault;

#[cfg(feature = "synth")]
use crate::rating::{TopologyArgs, judge};
use crate::{Outcome, printable};

/// Prove MSCCL XML plans safe and right
///
/// Prints `FILE: VERDICT ...` for each file. The verdict is `ok`, `unchecked` (a custom plan that
/// is safe, but states no result to compare), or else the first that applies of `invalid`, `deadlock`,
/// `race` and `wrong`. Exits with 0 if every plan is `ok` or `unchecked`, and otherwise with 1.
///
/// With --topology, a plan that needs a link which is not there is `unfit`. The others get their share
/// of the optimal bandwidth, as their busiest link allows it, beside that of the best built-in.
#[derive(clap::Args)]
pub struct Args {
    /// Plans, in either MSCCL dialect
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[cfg(feature = "synth")]
    #[command(flatten)]
    topology: TopologyArgs,
}

pub fn run(args: &Args) -> Outcome {
    #[cfg(feature = "synth")]
    let target = args.topology.target()?;
    let mut code = ExitCode::SUCCESS;
    for path in &args.files {
        let entry = verify_file(path).map_err(|rejected| describe_fault(&rejected.reason));
        let verdict = entry.and_then(|entry| {
            #[cfg(feature = "synth")]
            if let Some(target) = &target {
                let judged = judge(&entry, target).map_err(|cause| format!("unfit ({cause})"))?;
                return Ok(describe_sound(&entry) + &judged);
            }
            Ok(describe_sound(&entry))
        });
        let verdict = verdict.unwrap_or_else(|fault| {
            code = ExitCode::FAILURE;
            fault
        });
        writeln!(io::stdout(), "{}", printable(&format!("{}: {verdict}", path.display())))?;
    }
    Ok(code)
}

pub fn describe_sound(entry: &Entry) -> String {
    let verified = &entry.verified;
    let shape = verified.plan.shape;
    let verdict = if verified.checked { "ok" } else { "unchecked" };
    let root = shape.collective.is_rooted().then(|| format!(", root {}", shape.root));
    let placement = match &verified.proofs[..] {
        [only] if only.placement == Placement::InPlace => "in place",
        [_] => "out of place",
        _ => "in and out of place",
    };
    let remarks: String = verified.remarks.iter().map(|remark| format!("; {remark}")).collect();
    format!(
        "{verdict} ({}, {} ranks{}, {placement}, {}){remarks}",
        shape.collective,
        shape.ranks,
        root.unwrap_or_default(),
        entry.protocol
    )
}

/// Scripts take the verdict to be the word after the file, so no colon may cling to it.
pub fn describe_fault(fault: &Fault) -> String {
    match (fault.line, fault.rank) {
        (None, None) => format!("{} ({})", fault.kind, fault.cause),
        _ => fault.to_string(),
    }
}
