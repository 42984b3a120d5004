//! `--trace` and `--probe`.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;
use vmpl_tests::{Link, Test, Trial, trials};

use super::log::events;
use crate::auto_code::on_host;
use crate::policy::{DENY, assert_never_ran, write_rule};

pub fn trials() -> Vec<Trial> {
    trials![
        a_trace_shows_calls_with_their_data_and_results,
        a_trace_shows_signals_and_faults_and_the_program_sees_no_tracer,
        a_probe_is_hit_in_every_task_and_changes_nothing,
        a_bad_probe_stops_the_launch,
    ]
}

/// Asserts that `text` has `pieces` in this order.
#[track_caller]
pub fn assert_shows(text: &str, pieces: &[&str]) {
    pieces.iter().fold(text, |rest, piece| {
        let found = rest.split_once(piece);
        found
            .unwrap_or_else(|| panic!("no {piece:?} in its place in:\n{text}"))
            .1
    });
}

fn a_trace_shows_calls_with_their_data_and_results(t: &Test) {
    write_rule(t, &["mkdir"], DENY);
    t.compile("observed", Link::Static);
    let data = t.write("data", "x");
    // The shell's last read ends only once the trace has shown that it waits.
    let script = "read a <data; cd absent; ./observed mkdir new; echo $$; read b";
    let output = t.sh(format!(
        "touch trace; until grep -q 'read(0, .* [.][.][.]$' trace; do sleep 0.1; done |
        vmpl run -p p.toml --trace -- sh -c '{script}' 2>>trace"
    ));
    let shell = output.exits(1).out();
    assert_shows(
        &fs::read_to_string(t.dir().join("trace")).unwrap(),
        &[
            r#"openat(AT_FDCWD, "data", O_RDONLY"#,
            &format!(") = 3<{}>\n", data.display()),
            "read(0, \"x\", 1) = 1\n",
            "absent\") = -1 ENOENT\n",
            r#"execve("./observed", ["./observed", "mkdir", "new"], 0x"#,
            "mkdir(\"new\", 0700) = -1 EROFS (denied: the rule at p.toml:4)\n",
            "--- SIGCHLD from ",
            &format!("[{0}] write(1, \"{0}\\n\", ", shell.trim()),
            "read(0, \"\", 1) = 0\n",
            "exit_group(1) = ?\n",
        ],
    );
}

fn a_trace_shows_signals_and_faults_and_the_program_sees_no_tracer(t: &Test) {
    let program = t.compile("observed", Link::Static);
    let output = t.sh("vmpl run --trace=trace -- ./observed stumble");
    assert_eq!(output.err(), "");
    assert_eq!(output.expect_success(), "TracerPid:\t0\nok\n");
    let at = format!("at {}:0x", program.display());
    assert_shows(
        &fs::read_to_string(t.dir().join("trace")).unwrap(),
        &[
            "--- SIGUSR1 from ",
            "rt_sigreturn() = ?\n",
            &format!("--- invalid opcode {at}"),
            &format!("--- SIGILL {at}"),
            &format!("--- SIGSEGV for 0x1234 {at}"),
            r#"execve("/proc/self/exe", ["observed", "tracer"], 0x"#,
            "ptrace(PTRACE_TRACEME, ",
        ],
    );
}

fn a_probe_is_hit_in_every_task_and_changes_nothing(t: &Test) {
    t.compile("probed", Link::Dynamic);
    // In a program that is linked like this one, addresses are offsets.
    let symbol = on_host(t, "strip -o stripped probed; nm probed | grep ' target$'");
    let by_offset = format!("stripped:0x{}", &symbol[..16]);
    for (probe, options, command) in [
        ("probed:target", "", "./probed"),
        (&by_offset, "--execute-only off", "./stripped peek"),
    ] {
        let probes = format!("--probe {probe} --probe libm.so.6:nan");
        let output = t.sh(format!(
            "vmpl run {options} --log log {probes} -- {command}"
        ));
        let shown = output.err();
        assert_eq!(output.expect_success(), t.sh(command).expect_success());
        let registers = "\"thread\", 0x2, 0x3, 0x4, 0x5, 0xfffffffffffffffa)\n";
        assert_shows(&shown, &[&format!("] probe {probe}(0x"), registers]);
        assert_eq!(shown.lines().count(), 6, "{shown}");

        let hits = events(t, "probe");
        let callers = Vec::from_iter(hits.iter().map(|hit| hit["strings"][0].clone()));
        let expected = ["main", "thread", "fork", "dlopen", "reopen", "exec"];
        assert_eq!(callers, expected);
        assert_eq!(hits[3]["probe"], "libm.so.6:nan");
        assert_eq!(hits[5]["args"][4], json!("0x5"));
        let threads = BTreeSet::from_iter(hits.iter().map(|hit| hit["pid"].as_u64()));
        assert_eq!(threads.len(), 3);
    }
}

fn a_bad_probe_stops_the_launch(t: &Test) {
    let five = ["malloc", "free", "puts", "exit", "getenv"].map(|it| format!("libc.so.6:{it}"));
    for (probes, reason) in [
        (five.join(" --probe "), "at most 4"),
        ("libc.so.6:strlen".into(), "IFUNC"),
        ("touch:main".into(), "stripped"),
        (
            "libc.so.6:free --probe libc.so.6:__libc_free".into(),
            "same instruction",
        ),
    ] {
        let output = t.sh(format!("vmpl run --probe {probes} -- touch ran"));
        assert_never_ran(t, output, reason);
    }
}
