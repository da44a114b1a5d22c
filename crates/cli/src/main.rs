//! The `oxccl` command. Each subcommand is a module with its `Args` and a `run`.

mod bench;
mod plans;
mod size;
mod verify;

use std::error::Error;
use std::io;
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
    #[command(subcommand)]
    Plans(plans::Command),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Verify(args) => verify::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Plans(command) => plans::run(&command),
    };
    outcome.unwrap_or_else(|error| {
        let reader_left =
            error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe);
        if !reader_left {
            eprintln!("oxccl: {error}");
        }
        ExitCode::FAILURE
    })
}
