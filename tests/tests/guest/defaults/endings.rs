//! A run ends when it is told to, and its status is true.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use vmpl_tests::{Test, Trial, slowdown, trials, variants, wait_until};

use super::{bash, on_host};
use crate::boot::{after_start, assert_message};
use crate::processes::{Pty, Running, descendants, is_alive};

pub fn trials() -> Vec<Trial> {
    trials![
        a_read_error_on_stdin_is_no_end_of_file,
        running_out_of_memory_is_named,
        ctrl_c_stops_the_callers_script,
        a_stalled_file_server_outlasts_no_limit;
        long:
        a_stalled_file_server_is_fatal_only_while_a_signal_waits_for_it,
        a_stalled_file_server_outlasts_no_ctrl_c,
    ]
}

/// `from_host` has a directory, and a descriptor that is open only for writing.
fn a_read_error_on_stdin_is_no_end_of_file(t: &Test) {
    let broken = on_host(t, "exec </proc/self/mem; vmpl boot -- sha256sum; exit");
    assert_message(after_start(broken), 125, "cannot read the command's input");
}

fn running_out_of_memory_is_named(t: &Test) {
    // The debug kernel does not boot in the least that is allowed.
    let size = if slowdown() > 1 { "384M" } else { "256M" };
    let output = t.vmpl(["run", "--memory", size, "tail", "/dev/zero"]);
    let advice = format!("more than {size} with --memory");
    assert_message(after_start(output), 137, &advice);
}

fn ctrl_c_stops_the_callers_script(t: &Test) {
    // With the first, only the guest's terminal sees the key.
    for redirections in variants(1, ["", "</dev/null >/dev/null"]) {
        let script = format!(
            "{} run -- sh -c 'echo ready >&2; exec sleep 1000' {redirections}; touch went-on",
            t.dist().join("bin/vmpl").display()
        );
        let mut pty = Pty::open();
        let mut shell = pty.start(&bash(t, &script));
        pty.expect("ready");
        pty.press("\x03");
        assert_eq!(shell.code(), None);
        assert_eq!(shell.0.wait().unwrap().signal(), Some(Signal::INT.as_raw()));
        assert!(!pty.is_raw() && !t.dir().join("went-on").exists());
    }
}

/// Sends `signal` to the file servers of `vmpl`, and returns them.
fn signal_servers(vmpl: &Running, signal: Signal) -> Vec<u32> {
    let mut servers = descendants(vmpl.0.id());
    let is_server = |name: Vec<u8>| name.starts_with(b"virtiofsd");
    servers.retain(|pid| fs::read(format!("/proc/{pid}/comm")).is_ok_and(is_server));
    assert!(servers.len() >= 2);
    for pid in &servers {
        kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
    }
    servers
}

/// Waits until `script` has made the file `name`.
fn boot(t: &Test, option: &str, script: &str, name: &str) -> Running {
    let mut command = t.vmpl_command();
    command.args(["boot", option, "sh", "-c", script]);
    command.stdin(Stdio::null()).stderr(Stdio::null());
    let vmpl = Running::start(command);
    wait_until("the command runs", || t.dir().join(name).exists());
    vmpl
}

fn assert_ends(t: &Test, mut vmpl: Running, servers: &[u32], status: i32) {
    assert_eq!(t.idly(|| vmpl.code()), Some(status));
    wait_until("the servers end", || !servers.iter().copied().any(is_alive));
}

/// Starts a command that ignores signals on a terminal, and stops its file servers.
fn stall(t: &Test, pty: &mut Pty, option: &str) -> (Running, Vec<u32>) {
    let script = "trap '' INT TERM; echo ready; while :; do echo >f; done";
    let vmpl = pty.start(t.vmpl_command().args(["boot", option, "sh", "-c", script]));
    pty.expect("ready");
    let servers = signal_servers(&vmpl, Signal::STOP);
    (vmpl, servers)
}

fn a_stalled_file_server_outlasts_no_limit(t: &Test) {
    let mut pty = Pty::open();
    let (vmpl, servers) = stall(t, &mut pty, &format!("--timeout={}", 3 * slowdown()));
    assert_ends(t, vmpl, &servers, 124);
    pty.expect("the time limit");
    assert!(!pty.is_raw());
}

fn a_stalled_file_server_outlasts_no_ctrl_c(t: &Test) {
    let mut pty = Pty::open();
    let (vmpl, servers) = stall(t, &mut pty, "--cpus=2");
    pty.press("\x03");
    assert_ends(t, vmpl, &servers, 125);
}

fn a_stalled_file_server_is_fatal_only_while_a_signal_waits_for_it(t: &Test) {
    let script = "trap 'sleep 3; touch handled' TERM; touch ready
        until [ -e next ]; do sleep 1; done; while :; do echo >busy; done";
    let vmpl = boot(t, "--cpus=2", script, "ready");
    vmpl.signal(Signal::TERM);
    wait_until("the trap has run", || t.dir().join("handled").exists());
    signal_servers(&vmpl, Signal::STOP);
    // Longer than a server may take to answer after a signal.
    t.idly(|| std::thread::sleep(Duration::from_secs(13)));
    signal_servers(&vmpl, Signal::CONT);
    t.write("next", "");
    wait_until("the command goes on", || t.dir().join("busy").exists());

    let servers = signal_servers(&vmpl, Signal::STOP);
    vmpl.signal(Signal::TERM);
    assert_ends(t, vmpl, &servers, 125);
}
