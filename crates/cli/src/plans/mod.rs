//! `oxccl plans`: what the library would do with the plans that the environment names.

mod explain;
mod list;

use crate::Outcome;

/// Look into the choice of plans
#[derive(clap::Subcommand)]
pub enum Command {
    List(list::Args),
    Explain(explain::Explain),
}

pub fn run(command: &Command) -> Outcome {
    match command {
        Command::List(args) => list::run(args),
        Command::Explain(args) => explain::run(args),
    }
}
