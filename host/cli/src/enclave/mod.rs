//! `vmpl enclave`: bundles, their secrets and sealed services.

mod call;
mod keygen;
mod provision;
mod run;
mod visit;

use anyhow::Result;
use vmpl_command::bundle;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an owner's key, and print its public half
    Keygen(keygen::Args),
    #[command(flatten)]
    Start(bundle::Command<run::BundleAnywhere>),
    /// Attest an enclave, and then give it its secrets
    Provision(Box<provision::Args>),
    /// Attest a sealed service, send it stdin, and give back its output and its status
    Call(Box<call::Args>),
}

pub fn main(command: Command) -> Result<u8> {
    match command {
        Command::Keygen(args) => keygen::main(args),
        Command::Start(command) => bundle::main(command),
        Command::Provision(args) => provision::main(*args),
        Command::Call(args) => call::main(*args),
    }
}
