//! `vmpl enclave`: bundles, their secrets and sealed services.

mod build;
mod call;
mod convert;
pub mod keygen;
mod learn;
mod provision;
mod run;
mod show;
pub mod visit;

use anyhow::Result;
use vmpl_command::bundle;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an owner's key, and print its public half
    Keygen(keygen::Args),
    /// Run a program, and write the policy for its bundle
    Learn(Box<learn::Args>),
    /// Pack a policy and its trusted files into a bundle, and print its identity
    Build(build::Args),
    /// Check every byte of a bundle, and print what it holds
    Show(show::Args),
    #[command(flatten)]
    Start(bundle::Command<run::BundleAnywhere>),
    /// Attest an enclave, and then give it its secrets
    Provision(Box<provision::Args>),
    /// Attest a sealed service, send it stdin, and give back its output and its status
    Call(Box<call::Args>),
    /// Make an encrypted directory of a plain one
    Encrypt(convert::Args),
    /// Make a plain directory of an encrypted one
    Decrypt(convert::DecryptArgs),
}

pub fn main(command: Command) -> Result<u8> {
    match command {
        Command::Keygen(args) => keygen::main(args),
        Command::Learn(args) => learn::main(*args),
        Command::Build(args) => build::main(&args),
        Command::Show(args) => show::main(&args),
        Command::Start(command) => bundle::main(command),
        Command::Provision(args) => provision::main(*args),
        Command::Call(args) => call::main(*args),
        Command::Encrypt(args) => convert::encrypt(args),
        Command::Decrypt(args) => convert::decrypt(args),
    }
}
