//! What the other tests take for granted.

use std::fs;
use std::time::Duration;

use vmpl_tests::{Test, Trial, trials, wait_until};

pub fn trials() -> Vec<Trial> {
    trials![
        a_script_runs_as_root_with_its_streams_apart,
        both_sides_see_the_directory_while_a_script_runs,
        counters_are_newer_than_the_last_script,
        kernel_warnings_reach_the_console,
    ]
}

fn a_script_runs_as_root_with_its_streams_apart(t: &Test) {
    let input: Vec<u8> = (0..=255).collect();
    let job = t
        .guest()
        .start_with("cat; id -u >&2; exit 7", &input, Duration::from_secs(60));
    let output = job.wait().exits(7);
    assert_eq!(output.stdout, input);
    assert_eq!(output.err(), "0\n");
}

fn both_sides_see_the_directory_while_a_script_runs(t: &Test) {
    let job = t
        .guest()
        .start("pwd >ready; until [ -e go ]; do sleep 0.1; done");
    wait_until("the script has started", || t.dir().join("ready").exists());
    t.write("go", "");
    job.wait().expect_success();
    let seen = fs::read_to_string(t.dir().join("ready")).unwrap();
    assert_eq!(seen, format!("{}\n", t.dir().display()));
}

fn counters_are_newer_than_the_last_script(t: &Test) {
    let before = t.guest().counters();
    t.sh("dd if=/dev/zero of=/dev/null bs=1 count=5000")
        .expect_success();
    let made = t.guest().counters().syscalls[1] - before.syscalls[1];
    assert!(made >= 10_000, "only {made} syscalls were counted");
}

/// The check after each test reads the console, and would pass for ever on a silent one.
fn kernel_warnings_reach_the_console(t: &Test) {
    t.sh("echo '<4>a line at the level of a warning' >/dev/kmsg")
        .expect_success();
    wait_until("the console shows the line", || {
        t.guest()
            .console()
            .contains("a line at the level of a warning")
    });
}
