use std::process;

use clap::ValueEnum;
use vmpl_cli::Command;
use vmpl_command::Program;
use vmpl_command::completions::{self, Shell};
use vmpl_command::examples::EXAMPLES;

fn script(shell: Shell) -> Vec<u8> {
    completions::script(shell, &Command::definition())
}

#[test]
fn no_option_is_hidden_and_a_hidden_command_takes_only_a_descriptor() {
    let mut commands = vec![Command::definition(), vmpl_guest::Command::definition()];
    while let Some(command) = commands.pop() {
        let names = Vec::from_iter(command.get_arguments().map(|it| it.get_id().as_str()));
        assert!(!command.is_hide_set() || names == ["socket"], "{names:?}");
        assert!(
            !command.get_arguments().any(|it| it.is_hide_set()),
            "{names:?}"
        );
        commands.extend(command.get_subcommands().cloned());
    }
}

#[test]
fn the_help_of_every_command_has_an_example_of_it() {
    let mut commands = vec![("vmpl".to_owned(), Command::definition())];
    while let Some((path, mut command)) = commands.pop() {
        for sub in command.get_subcommands().filter(|sub| !sub.is_hide_set()) {
            commands.push((format!("{path} {}", sub.get_name()), sub.clone()));
        }
        let help = command.render_long_help().to_string();
        let (_, examples) = help.split_once("\nExamples:\n").unwrap_or_default();
        assert!(examples.contains(&format!("\n  {path}")), "{path} has none");
    }
}

#[test]
fn every_example_parses() {
    for (_, line) in EXAMPLES.iter().flat_map(|(_, examples)| *examples) {
        let words = line.split(' ').take_while(|&word| word != ">");
        if let Err(error) = Command::read(words.map(Into::into)) {
            panic!("{line}: {error}");
        }
    }
}

#[test]
fn no_shell_offers_what_is_hidden() {
    for &shell in Shell::value_variants() {
        let script = String::from_utf8(script(shell)).unwrap();
        assert!(script.contains("execute-only") && script.contains("explain"));
        assert!(!script.contains("run-plan") && !script.contains("supervise "));
    }
}

#[test]
fn bash_completes_commands_options_and_values() {
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, self::script(Shell::Bash)).unwrap();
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
