//! The part of the command line that is the same on a host and in a guest.
//!
//! `--help`, the man pages and the shells' completions all follow from one definition of it.

#![forbid(unsafe_code)]

pub mod bundle;
pub mod completions;
pub mod doctor;
pub mod examples;
pub mod learn;
pub mod policy;
pub mod run;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;
use vmpl_process::exit;
use vmpl_process::message::say;

/// One of the two `vmpl` commands.
pub trait Program: Parser {
    /// Follows the complaint about a command or an option that it does not know.
    const ADVICE: &str = "";

    /// Returns the exit status.
    fn run(self) -> anyhow::Result<u8>;

    fn definition() -> clap::Command {
        examples::attach(Self::command(), "vmpl")
    }

    /// The first word is the program's name.
    fn read(words: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        Self::from_arg_matches_mut(&mut Self::definition().try_get_matches_from(words)?)
    }

    fn main() -> ExitCode {
        let message = match Self::read(std::env::args_os()).map(Self::run) {
            Ok(Ok(status)) => return status.into(),
            Ok(Err(error)) => format!("{error:#}"),
            Err(error) if error.use_stderr() => usage_error(&error, Self::ADVICE),
            Err(help) => help.exit(),
        };
        say(message);
        exit::FAILURE.into()
    }
}

/// The first paragraph of clap's message, on one line.
fn usage_error(error: &clap::Error, advice: &str) -> String {
    let text = error.render().to_string();
    let lines = text.lines().take_while(|line| !line.is_empty());
    let message = lines.map(str::trim).collect::<Vec<_>>().join(" ");
    let advice = match error.kind() {
        ErrorKind::InvalidSubcommand | ErrorKind::UnknownArgument => advice,
        _ => "",
    };
    format!(
        "{}{advice}; try --help",
        message.trim_start_matches("error: ")
    )
}
