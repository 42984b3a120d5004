//! The vmpl command.

use std::process::ExitCode;

use vmpl_cli::message::say;
use vmpl_cli::{command, exit};

/// The first paragraph of clap's message, on one line.
fn usage_error(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let lines = text.lines().take_while(|line| !line.is_empty());
    let message = lines.map(str::trim).collect::<Vec<_>>().join(" ");
    format!("{}; try --help", message.trim_start_matches("error: "))
}

fn main() -> ExitCode {
    let message = match command::parse(std::env::args_os()).map(command::dispatch) {
        Ok(Ok(status)) => return status.into(),
        Ok(Err(error)) => format!("{error:#}"),
        Err(error) if error.use_stderr() => usage_error(&error),
        Err(help) => help.exit(),
    };
    say(message);
    exit::FAILURE.into()
}
