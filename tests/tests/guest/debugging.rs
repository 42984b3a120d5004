//! Debuggers outside the sandbox see an ordinary program.

use vmpl_tests::{Link, Test, Trial, trials};

pub fn trials() -> Vec<Trial> {
    trials![
        strace_follows_children_and_sees_the_same_calls,
        gdb_breaks_watches_steps_and_unwinds
    ]
}

fn strace_follows_children_and_sees_the_same_calls(t: &Test) {
    let calls = |launcher: &str| {
        let script = "sh -c 'mkdir /tmp/traced; (rmdir /tmp/traced /tmp/absent)'";
        t.sh(format!(
            "strace -f -qq -o trace -e trace=mkdir,rmdir -e signal=none {launcher} {script}"
        ))
        .exits(1);
        let trace = std::fs::read_to_string(t.dir().join("trace")).unwrap();
        let without_pid = |line: &str| {
            line.split_whitespace()
                .skip(1)
                .collect::<Vec<_>>()
                .join(" ")
        };
        trace.lines().map(without_pid).collect::<Vec<_>>()
    };
    let linux = calls("");
    assert_eq!(linux.len(), 3, "{linux:?}");
    assert_eq!(calls("vmpl run --"), linux);
}

fn gdb_breaks_watches_steps_and_unwinds(t: &Test) {
    t.compile("debuggee", Link::Static);
    t.write(
        "commands",
        "set var *(int *)&attached = 1\nbreak outer\ncontinue\n\
        set $before = $pc\nstepi\nprint $pc != $before\n\
        hbreak inner\ncontinue\nbacktrace\n\
        watch *(int *)&watched\ncontinue\ndelete\ncontinue\n",
    );
    let before = t.guest().counters().syscalls[2];
    let output = t.sh("vmpl run --execute-only off -- ./debuggee & \
        until [ -s pid ]; do sleep 0.1; done; \
        gdb -q -nx -batch -x commands -p $(cat pid) ./debuggee 2>&1; wait $!");
    assert!(t.guest().counters().syscalls[2] > before);

    let transcript = output.expect_success();
    let mut rest = transcript.as_str();
    for expected in [
        "Breakpoint 1, ",
        "in outer ()",
        "$1 = 1",
        "Hardware assisted breakpoint 2",
        "Breakpoint 2, ",
        "#0 ",
        "in inner ()",
        "#1 ",
        "in outer ()",
        "#2 ",
        "in main ()",
        "Hardware watchpoint 3",
        "Old value = 0",
        "New value = 20",
        "exited normally",
    ] {
        let found = rest.split_once(expected);
        rest = found
            .unwrap_or_else(|| panic!("no {expected:?} in its place in:\n{transcript}"))
            .1;
    }
    assert!(transcript.contains("result 42"), "{transcript}");
}
