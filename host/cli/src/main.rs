//! The `vmpl` command.

use vmpl_command::Program;

fn main() -> std::process::ExitCode {
    vmpl_cli::Command::main()
}
