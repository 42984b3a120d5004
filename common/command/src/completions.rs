//! `vmpl completions`.

use anyhow::Result;
use clap::Command;
use clap_complete::aot::{Bash, Fish, Zsh, generate};

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Shell {
    Bash,
    Fish,
    Zsh,
}

pub fn main(args: &Args, vmpl: &Command) -> Result<u8> {
    vmpl_process::message::print(script(args.shell, vmpl))?;
    Ok(0)
}

pub fn script(shell: Shell, vmpl: &Command) -> Vec<u8> {
    let mut vmpl = without_hidden(vmpl).version(env!("CARGO_PKG_VERSION"));
    let mut script = Vec::new();
    match shell {
        Shell::Bash => generate(Bash, &mut vmpl, "vmpl", &mut script),
        Shell::Fish => generate(Fish, &mut vmpl, "vmpl", &mut script),
        Shell::Zsh => generate(Zsh, &mut vmpl, "vmpl", &mut script),
    }
    script
}

/// The generators would also offer what only one part of vmpl says to another.
fn without_hidden(command: &Command) -> Command {
    let subcommands = command.get_subcommands().filter(|sub| !sub.is_hide_set());
    // Without its `string` feature, clap takes only static names.
    Command::new(&*command.get_name().to_owned().leak())
        .about(command.get_about().cloned().unwrap_or_default())
        .args(command.get_arguments())
        .groups(command.get_groups())
        .subcommands(subcommands.map(without_hidden))
}
