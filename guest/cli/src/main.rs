//! `/run/vmpl/bin/vmpl`.

use vmpl_command::Program;

fn main() -> std::process::ExitCode {
    vmpl_guest::Command::main()
}
