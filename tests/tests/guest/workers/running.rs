//! `vmpl run --on` is `vmpl run --enclave`: its paths, streams, terminal, signals, statuses, policy and reports.

use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use vmpl_tests::{Test, Trial, trials, variants};

use super::{Client, bash, launcher, sh};
use crate::auto_code::json_lines;
use crate::enclaves::{self, RUN};
use crate::host_shell;
use crate::observation::assert_shows;
use crate::processes::{Pty, Running};

pub fn trials() -> Vec<Trial> {
    trials![
        paths_and_variables_are_those_of_an_enclave_here,
        streams_and_statuses_are_the_programs,
        signals_reach_the_program,
        the_program_has_the_terminal,
        the_policy_gives_the_same_summary_log_and_report;
        long:
        limits_on_time_disk_and_tasks_hold,
        a_trace_shows_calls_and_their_results,
    ]
}

fn paths_and_variables_are_those_of_an_enclave_here(t: &Test) {
    t.write(
        "look",
        r#"pwd; id; umask; env | sort; ls -A . .. ../data /tmp /etc/ssl; cat ../data/file /etc/passwd
        readlink /bin /lib; command -v python3
        for place in . .. ../data / /etc /usr /tmp /var/tmp /dev/shm "$HOME"; do
            touch "$place/.new" 2>/dev/null && rm "$place/.new" && echo "$place is writable"
        done; :"#,
    );
    sh(t, "mkdir work data; mv look work; echo shared >data/file").exits(0);
    let line = |run: &str| {
        format!(
            "cd work; umask 027; PASSED=1 KEPT=2 {run} --share ../data:ro --env PASSED --env 'GIVEN=a b' sh look"
        )
    };
    let there = sh(t, &line("$RUN")).expect_success();
    let here = host_shell::sh(t, &line(&format!("{RUN} --timeout 200")));
    assert_eq!(there, here.expect_success());
    assert_shows(&there, &["GIVEN=a b\n", "shared\n", "\n. is writable\n"]);
}

fn streams_and_statuses_are_the_programs(t: &Test) {
    let script = "seq 100000 | $RUN -- sh -c 'tac | tail -1; echo aside >&2; exit 7'";
    let output = sh(t, script).exits(7);
    assert_eq!((&*output.out(), &*output.err()), ("1\n", "aside\n"));
    assert_eq!(sh(t, "$RUN -- yes | head -1").expect_success(), "y\n");
    let shared = sh(t, "seq 3 | $RUN -- sh -c 'read line; cat'");
    assert_eq!(shared.expect_success(), "2\n3\n");
    t.write("text", "");
    for (command, status) in [
        ("sh -c 'kill -SEGV $$'", 139),
        ("absent", 127),
        ("./text", 126),
    ] {
        sh(t, &format!("$RUN -- {command}")).exits(status);
    }
    let options = t.worker().options().join(" ");
    let late = sh(t, &format!("vmpl run {options} --timeout 1 -- sleep 100"));
    assert_shows(&late.exits(124).err(), &["time limit"]);
}

fn signals_reach_the_program(t: &Test) {
    for (trap, signal, status) in [
        ("trap \"exit 9\" TERM", Signal::TERM, 9),
        (":", Signal::HUP, 129),
    ] {
        let script = format!("sh -c '{trap}; echo ready; while :; do sleep 0.1; done'");
        let mut client = Client::start(t, "client", &script);
        client.says("ready");
        client.process.signal(signal);
        client.exits(status);
    }
}

fn the_program_has_the_terminal(t: &Test) {
    t.write(
        "program",
        r#"test -t 0 -a -t 1 -a -t 2 && stty size >/dev/tty
        stty -echo; echo ask; read -r line; stty echo; echo "read $line"
        trap 'echo resized; resized=1' WINCH; echo waiting
        until [ "$resized" ]; do sleep 0.1; done; stty size
        read -r line; echo "read $line"
        exec cat"#,
    );
    // A shell with job control, for Ctrl-Z to return to. It must outlive a job that Ctrl-C ends.
    let script = format!(
        r#"trap : INT; {}/bin/{} sh program; echo "stopped $?"; read -r _
        fg >/dev/null; echo "ended $?"; read -r _"#,
        t.dist().display(),
        launcher(t),
    );
    let mut pty = Pty::open();
    pty.resize(31, 97);
    let mut shell = pty.session(
        Command::new("sh")
            .args(["-mc", &script])
            .current_dir(t.dir()),
    );
    let variables = bash(t, "");
    shell.envs(
        variables
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    t.worker().as_client(&mut shell);
    let _shell = Running::start(shell);

    pty.expect("31 97\r\nask\r\n");
    pty.press("onx\x7fe\r");
    assert_eq!(pty.expect("read one\r\nwaiting\r\n"), "");
    pty.resize(50, 132);
    pty.expect("resized\r\n50 132\r\n");
    pty.press("\x1a");
    pty.expect("stopped 148");
    pty.press("\rtwo\r");
    pty.expect("read two\r\n");
    pty.press("\x03");
    pty.expect("ended 130");
}

const POLICY: &str = "version = 1
[files]
exec = ['/usr']
read = ['open', '/etc']
[net]
connect = ['tcp:1']
[syscalls]
allow = ['@system-service']
[[syscalls.rule]]
names = ['uname']
action = 'deny'
errno = 'EROFS'
[[syscalls.rule]]
names = ['sync']
action = 'kill'
";

/// Without what differs from run to run.
fn stable(mut lines: Vec<Value>) -> Vec<Value> {
    let keys = "time pid ip args decoded wall_seconds cpu_seconds peak_memory_bytes";
    for line in &mut lines {
        for key in keys.split(' ') {
            if let Some(value) = line.get_mut(key) {
                *value = value.is_null().into();
            }
        }
    }
    lines
}

fn the_policy_gives_the_same_summary_log_and_report(t: &Test) {
    t.write("open", "open\n");
    t.write("shut", "shut\n");
    t.write("p.toml", POLICY);
    let refused =
        "bash -c 'cat open shut; echo >open; : </dev/tcp/127.0.0.1/2; /usr/bin/uname; exit 3'";
    let runs = [
        ("", refused, 3, &["uname", "shut", "port 2"][..]),
        ("", "sync", 159, &["sync"]),
        ("--audit", "cat shut", 0, &["would have denied", "shut"]),
    ];
    for (index, (options, command, status, parts)) in variants(2, runs).enumerate() {
        let arguments = |side| {
            let outputs = format!("--log {side}{index}.log --report {side}{index}.report");
            format!("-p p.toml {options} {outputs} -- env -i LC_ALL=C {command}")
        };
        let there = sh(t, &format!("$RUN {}", arguments("there"))).exits(status);
        let here = enclaves::guest(t).sh(format!("{RUN} {}", arguments("here")));
        assert_eq!(there, here);
        assert_shows(&there.err()[there.err().find("vmpl:").unwrap()..], parts);
        for kind in ["log", "report"] {
            let [there, here] = ["there", "here"].map(|side| format!("{side}{index}.{kind}"));
            assert_eq!(stable(json_lines(t, &there)), stable(json_lines(t, &here)));
        }
    }
}

fn limits_on_time_disk_and_tasks_hold(t: &Test) {
    for (limit, script, status, cause) in [
        ("cpu_time = '1s'", "while :; do :; done", 152, "cpu"),
        ("wall_time = '1s'", "sleep 100", 124, "time"),
        ("disk = '1MiB'", "yes >large", 153, "disk"),
        ("tasks = 2", "sleep 5 & sleep 5 & wait", 2, "exit"),
    ] {
        t.write("p.toml", format!("version = 1\nlimits.{limit}"));
        sh(
            t,
            &format!("$RUN -p p.toml --report report sh -c '{script}'"),
        )
        .exits(status);
        assert_eq!(json_lines(t, "report")[0]["cause"], cause);
    }
}

fn a_trace_shows_calls_and_their_results(t: &Test) {
    t.write("file", "text");
    let trace = sh(t, "$RUN --trace -- cat file absent").exits(1).err();
    for parts in [
        ["openat", "\"file\"", "= 3"],
        ["openat", "\"absent\"", "ENOENT"],
    ] {
        let shows = |line: &str| parts.iter().all(|it| line.contains(it));
        assert!(trace.lines().any(shows), "{trace}");
    }
}
