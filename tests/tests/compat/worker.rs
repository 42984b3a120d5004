//! Runs one program on a worker. Its files, and Debian's tree, are served from the host.

use std::fs;
use std::process::Command;

use vmpl_tests::{EMULATED, SYSTEM_PATH, Test, private_mounts, process};

use crate::cases::REPORT;
use crate::guest::{CLEAN_UP, Inputs};
use crate::suite::Program;

/// The others prepare the guest for their programs.
pub const SUITES: [&str; 2] = ["cpython", "work"];

/// Returns the status of `program` under `vmpl run` with `options`, and what it printed.
pub fn execute(t: &Test, inputs: &Inputs, program: &Program, options: &str) -> (u8, String) {
    // The test's own directory lies in our work tree, where a program may make no repository.
    let work = tempfile::tempdir().unwrap();
    for (name, text) in &program.files {
        fs::write(work.path().join(name), text).unwrap();
    }
    let rules = if program.all_calls {
        "syscalls.default = 'allow'"
    } else {
        ""
    };
    let policy = t.write("policy.toml", format!("version = 1\n{rules}"));
    let (on, seconds) = (t.worker().options().join(" "), program.limit.as_secs());
    let script = format!(
        r#"mount --bind "$0/usr" /usr
           exec "$1" run {on} --timeout {seconds} -p "$2" {options} {} </dev/null 2>&1"#,
        program.command
    );
    let mut shell = Command::new("unshare");
    shell.args([private_mounts(), "sh", "-ec", &script]);
    shell.args([&inputs.root, &t.dist().join("bin/vmpl"), &policy]);
    shell.current_dir(&work).env("PATH", SYSTEM_PATH);
    shell.env("XDG_STATE_HOME", t.dir());
    let shell = t.worker().as_client(&mut shell);
    let outcome = process::run(shell, b"", program.limit + CLEAN_UP).unwrap();
    assert!(!outcome.timed_out, "{outcome:?}");
    let report = fs::read_to_string(work.path().join(REPORT)).unwrap_or_default();
    let status = outcome.output.status.try_into().expect("it is a status");
    (
        status,
        outcome.output.out().replacen(EMULATED, "", 1) + &report,
    )
}
