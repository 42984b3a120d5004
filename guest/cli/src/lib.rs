//! The `vmpl` command of the initrd. It is measured, so it has only what is of use in a guest.
//!
//! The host's command offers these parts too, since it may be installed in a guest of the user's own.

mod bundle;
mod here;
mod internal;

use vmpl_command::{Program, completions, doctor, policy, run};

pub use bundle::BundleHere;
pub use here::Here;
pub use internal::Internal;

/// Runs untrusted programs at a lower privilege level of this AMD SEV-SNP guest
#[derive(clap::Parser)]
#[command(
    name = "vmpl",
    bin_name = "vmpl",
    version,
    arg_required_else_help = false
)]
pub enum Command {
    /// Run a program confined
    Run(Box<run::Args<Here>>),
    /// Run a bundle, or serve it sealed
    #[command(subcommand, arg_required_else_help = false)]
    Enclave(vmpl_command::bundle::Command<BundleHere>),
    /// Run the jobs of `vmpl run --on`, each in a new enclave
    Worker(vmpl_worker::Here),
    /// Work on policy files
    #[command(subcommand, arg_required_else_help = false)]
    Policy(policy::Command<Here>),
    /// Get signed evidence of what was launched
    Attest(vmpl_attest::Args),
    /// Check that this guest can run sandboxes; exit with 1 if it cannot
    Doctor(doctor::Args),
    /// Print the script with which a shell completes vmpl's arguments
    Completions(completions::Args),
    #[command(flatten)]
    Internal(Internal),
}

impl Program for Command {
    const ADVICE: &str = "; this is already an SEV-SNP guest, whose vmpl has none of the host's commands and options";

    fn run(self) -> anyhow::Result<u8> {
        match self {
            Self::Run(args) => run::main(*args),
            Self::Enclave(command) => vmpl_command::bundle::main(command),
            Self::Worker(args) => vmpl_worker::main(args),
            Self::Policy(command) => policy::main(command),
            Self::Attest(args) => vmpl_attest::main(args),
            Self::Doctor(args) => Ok(vmpl_doctor::main(&args)),
            Self::Completions(args) => completions::main(&args, &Self::definition()),
            Self::Internal(command) => command.run(),
        }
    }
}
