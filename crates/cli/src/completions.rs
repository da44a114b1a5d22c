//! `oxccl completions`.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::CommandFactory;
use clap::builder::{PossibleValue, TypedValueParser};

use crate::Outcome;

/// Print a script that completes this command in a shell
///
/// For bash, put `source <(oxccl completions bash)` in ~/.bashrc; for zsh, the like in ~/.zshrc,
/// after compinit. For fish, save the script as ~/.config/fish/completions/oxccl.fish.
#[derive(clap::Args)]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn run(args: &Args) -> Outcome {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Command::command(), "oxccl", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

/// Parses as `P` does, which may accept more than the names that a shell is to offer.
#[derive(Clone)]
pub struct Offering<P>(P, Vec<&'static str>);

pub fn offering<P>(names: impl IntoIterator<Item = &'static str>, parser: P) -> Offering<P> {
    Offering(parser, names.into_iter().collect())
}

impl<P: TypedValueParser> TypedValueParser for Offering<P> {
    type Value = P::Value;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<P::Value, clap::Error> {
        self.0.parse_ref(command, argument, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.1.iter().map(PossibleValue::new)))
    }
}
