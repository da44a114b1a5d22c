//! `oxccl trace`: sums up the files that `OXCCL_TRACE` writes.

mod events;
mod summary;
mod text;
mod timeline;
mod waits;

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use crate::Outcome;
use summary::Summary;
use timeline::Timeline;

/// Sum up traces: time and bandwidth by collective and size, and whom the ranks waited for
///
/// Give all files of one job, as OXCCL_TRACE wrote them. The job may still run, or have been killed.
/// Times are means over the ranks, and include waiting. "others waited for it" is a sum over the other
/// ranks; a delay that a rank only passed on counts for the rank that caused it.
#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    let (mut timeline, mut cut_files) = (Timeline::default(), Vec::new());
    for path in &args.files {
        let name = path.display().to_string();
        let file = File::open(path).map_err(|cause| format!("cannot open {name}: {cause}"))?;
        timeline.begin_file(&name);
        let is_cut = events::read(BufReader::new(file), |event| timeline.add(event));
        if is_cut.map_err(|cause| format!("cannot read {name}: {cause}"))? {
            cut_files.push(name);
        }
    }
    let summary = Summary::new(&timeline, cut_files);
    let output = match args.json {
        true => serde_json::to_string(&summary)? + "\n",
        false => text::render(&summary),
    };
    io::stdout().write_all(output.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
