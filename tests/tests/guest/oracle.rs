//! Linux is the oracle: each case must pass unconfined, and then do just the same confined.

use vmpl_tests::{FAST_PATHS, Link, Output, Test, Trial, trials, variants};

use crate::cases;

pub fn trials() -> Vec<Trial> {
    trials![tasks, signals, registers, memory, pool]
}

const PLAIN: &str = "vmpl run -p all.toml --level 2 --execute-only off --";
pub const FAST: &str = "vmpl run -p fast.toml --level 3 --execute-only auto --";

/// Builds `program`, writes the policies that the launchers name, and returns the cases.
pub fn prepare(t: &Test, program: &str) -> Vec<String> {
    let all = "version = 1\n[syscalls]\ndefault = 'allow'\n";
    t.write("all.toml", all);
    t.write("fast.toml", format!("{all}{FAST_PATHS}"));
    cases::build(t, program)
}

/// Runs `command` unconfined and through each of `launchers`, and says what went wrong.
pub fn differences<'a>(
    sh: impl Fn(String) -> Output,
    command: &str,
    launchers: impl IntoIterator<Item = &'a str>,
) -> Vec<String> {
    let run = |launcher: &str| {
        let output = sh(format!("exec {launcher} {command}"));
        (output.status, output.out(), output.err())
    };
    let mut found = Vec::new();
    // A sandbox gains no privilege on exec, which lets it load a seccomp filter.
    let linux = run("setpriv --no-new-privs");
    if linux.0 != 0 {
        found.push(format!("{command} fails unconfined: {linux:#?}"));
    }
    for launcher in launchers {
        let confined = run(launcher);
        if confined != linux {
            found.push(format!(
                "{launcher} {command}\nLinux: {linux:#?}\nconfined: {confined:#?}"
            ));
        }
    }
    found
}

/// The cases take the two launchers in turn. In the long run each takes both.
fn compare(t: &Test, program: &str, prelude: &str) {
    let orders = [[PLAIN, FAST], [FAST, PLAIN]].into_iter().cycle();
    let found = prepare(t, program)
        .into_iter()
        .zip(orders)
        .map(|(case, order)| {
            differences(
                |script| t.sh(format!("export BUSY=1\n{prelude}\n{script}")),
                &format!("./{program} {case}"),
                variants(1, order),
            )
        });
    let found = Vec::from_iter(found.flatten());
    assert!(found.is_empty(), "{}", found.join("\n\n"));
}

fn tasks(t: &Test) {
    t.compile("syscalls", Link::Static);
    compare(t, "tasks", "");
}

fn signals(t: &Test) {
    compare(t, "signals", "");
}

fn registers(t: &Test) {
    compare(t, "registers", "");
}

fn memory(t: &Test) {
    cases::add_swap_and_huge_pages(t);
    compare(t, "memory", &cases::limit_memory(t, "oracle", "16M", "16M"));
}

/// With `POOLED`, a case fails unless its mappings really come from the pool.
fn pool(t: &Test) {
    let pooled = format!("env POOLED=1 {FAST}");
    let found = prepare(t, "pool").into_iter().flat_map(|case| {
        let launchers = variants(1, [&pooled, PLAIN]);
        differences(|script| t.sh(script), &format!("./pool {case}"), launchers)
    });
    let found = Vec::from_iter(found);
    assert!(found.is_empty(), "{}", found.join("\n\n"));

    let control = t.sh(format!("POOLED=1 {PLAIN} ./pool faults_are_exact"));
    assert!(control.exits(1).err().contains("is_pooled"));
}
