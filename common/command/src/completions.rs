//! `vmpl completions`.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::aot::{Bash, Fish, Zsh, generate};

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shell {
    Bash,
    Fish,
    Zsh,
}

pub fn main(args: &Args) -> Result<u8> {
    match io::stdout().write_all(&script(args.shell)) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        result => result.context("cannot write to stdout")?,
    }
    Ok(0)
}

fn script(shell: Shell) -> Vec<u8> {
    let mut vmpl = without_hidden(&super::definition()).version(env!("CARGO_PKG_VERSION"));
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
    let arguments = command.get_arguments().filter(|arg| !arg.is_hide_set());
    let subcommands = command.get_subcommands().filter(|sub| !sub.is_hide_set());
    // Without its `string` feature, clap takes only static names.
    Command::new(&*command.get_name().to_owned().leak())
        .about(command.get_about().cloned().unwrap_or_default())
        .args(arguments)
        .groups(command.get_groups().filter(|group| {
            let is_hidden =
                |id| (command.get_arguments()).any(|a| a.get_id() == id && a.is_hide_set());
            !group.get_args().any(is_hidden)
        }))
        .subcommands(subcommands.map(without_hidden))
}

#[cfg(test)]
mod tests {
    use std::process;

    use clap::ValueEnum;

    use super::*;

    #[test]
    fn no_shell_offers_what_is_hidden() {
        for &shell in Shell::value_variants() {
            let script = String::from_utf8(script(shell)).unwrap();
            assert!(script.contains("execute-only") && script.contains("explain"));
            assert!(!script.contains("announce-emulator") && !script.contains("supervise "));
        }
    }

    #[test]
    fn bash_completes_commands_options_and_values() {
        let script = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&script, super::script(Shell::Bash)).unwrap();
        let complete = |line: &str| {
            let program = r#". "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                _vmpl vmpl "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
            let mut bash = process::Command::new("bash");
            bash.args(["-c", program]).arg(script.path());
            String::from_utf8(bash.args(line.split(' ')).output().unwrap().stdout).unwrap()
        };
        assert_eq!(complete("vmpl policy ex"), "explain\n");
        assert_eq!(complete("vmpl run --pol"), "--policy\n");
        assert_eq!(complete("vmpl run --execute-only s"), "strict\n");
        assert_eq!(complete("vmpl su"), "\n");
    }
}
