//! The `oxccl` command. Each subcommand is a module with its `Args` and a `run`.

// Some shared helpers have no other user than `synth`.
#![cfg_attr(not(feature = "synth"), allow(dead_code))]

mod bench;
mod check;
mod columns;
mod completions;
mod destination;
mod info;
mod plans;
#[cfg(feature = "synth")]
mod rating;
mod run;
mod show;
mod size;
mod status;
#[cfg(feature = "synth")]
mod synth;
mod topo;
mod trace;
mod verify;

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// A subcommand's exit code, or what kept it from doing its job.
type Outcome = Result<ExitCode, Box<dyn Error>>;

/// Tools for oxccl, an NCCL-compatible collective library.
#[derive(Parser)]
#[command(name = "oxccl", version)]
enum Command {
    Verify(verify::Args),
    Bench(bench::Args),
    Tune(bench::tune::Args),
    Check(check::Args),
    Run(run::Args),
    Info(info::Args),
    Status(status::Args),
    Trace(trace::Args),
    Topo(topo::Args),
    #[command(subcommand)]
    Plans(plans::Command),
    #[cfg(feature = "synth")]
    Synth(synth::Args),
    Show(show::Args),
    Completions(completions::Args),
}

/// Escapes control characters, so that a file's name can neither forge a line nor steer a terminal.
fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape).collect()
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Verify(args) => verify::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Tune(args) => bench::tune::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Run(args) => run::run(&args),
        Command::Info(args) => info::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Trace(args) => trace::run(&args),
        Command::Topo(args) => topo::run(&args),
        Command::Plans(command) => plans::run(&command),
        #[cfg(feature = "synth")]
        Command::Synth(args) => synth::run(&args),
        Command::Show(args) => show::run(&args),
        Command::Completions(args) => completions::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        let reader_left =
            error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe);
        if !reader_left {
            // The line goes out in one write, so that the lines of ranks that fail together stay whole.
            let line = format!("oxccl: {}\n", printable(&error.to_string()));
            let _ = io::stderr().write_all(line.as_bytes());
        }
        ExitCode::FAILURE
    })
}
