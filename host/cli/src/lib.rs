//! The command line. `--help`, the man pages and the shells' completions all come from here.

mod completions;
pub mod examples;

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::{boot, doctor, policy, run, supervisor};

/// Runs untrusted programs at a lower privilege level of an AMD SEV-SNP guest
#[derive(Parser)]
#[command(name = "vmpl", version, arg_required_else_help = false)]
pub enum Command {
    /// Run a program confined; outside an SEV-SNP guest, in an emulated one
    Run(Box<run::Args>),
    /// Boot the guest and run a command or a shell in it, unconfined, as root
    Boot(boot::Args),
    /// Work on policy files
    #[command(subcommand, arg_required_else_help = false)]
    Policy(policy::Command),
    /// Build and measure the image that a guest boots from
    #[command(subcommand, arg_required_else_help = false)]
    Image(crate::image::Command),
    /// In the guest: get signed evidence of what was launched
    Attest(crate::attest::Args),
    /// Check such evidence against an image; exit with 1 if it is refused
    Verify(crate::verify::Args),
    /// Check that this machine can run sandboxes; exit with 1 if it cannot
    Doctor(doctor::Args),
    /// Launch any IGVM file in the emulator, with its serial port on the terminal
    Emulate(crate::emulate::Args),
    /// Print the script with which a shell completes vmpl's arguments
    Completions(completions::Args),
    #[command(name = vmpl_device::handover::SUBCOMMAND, hide = true)]
    Supervise(supervisor::detached::Args),
}

/// Returns the exit status.
pub fn dispatch(command: Command) -> anyhow::Result<u8> {
    match command {
        Command::Run(args) => run::main(*args),
        Command::Boot(args) => boot::main(args),
        Command::Policy(command) => policy::main(command),
        Command::Image(command) => crate::image::main(command),
        Command::Attest(args) => crate::attest::main(args),
        Command::Verify(args) => crate::verify::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Emulate(args) => crate::emulate::main(args),
        Command::Completions(args) => completions::main(&args),
        Command::Supervise(args) => supervisor::detached::main(args),
    }
}

pub fn definition() -> clap::Command {
    examples::attach(Command::command(), "vmpl")
}

/// The first word is the program's name.
pub fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Command, clap::Error> {
    Command::from_arg_matches_mut(&mut definition().try_get_matches_from(words)?)
}
