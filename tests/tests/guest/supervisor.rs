//! `vmpl run` stands in for its program: statuses, descriptors, signals and job control.

use vmpl_tests::{Link, Test, Trial, slowdown, trials};

pub fn trials() -> Vec<Trial> {
    trials![
        the_status_is_the_programs,
        a_program_that_cannot_run_is_126_or_127,
        only_the_descriptors_asked_for_are_inherited,
        the_program_has_the_callers_signal_state,
        a_shell_sees_the_same_job_with_and_without_the_sandbox,
        the_sandbox_dies_with_its_supervisor,
        the_sandbox_ends_with_the_program_or_the_time_limit,
        a_program_that_stops_itself_still_meets_the_time_limit,
        a_supervisor_that_cannot_write_still_ends_the_sandbox_in_time,
        an_output_destroys_no_other_file,
        no_privilege_is_needed_or_gained,
    ]
}

fn the_status_is_the_programs(t: &Test) {
    for (script, status) in [("exit 0", 0), ("exit 42", 42), ("kill -TERM $$", 143)] {
        let output = t.sh(format!("vmpl run -- sh -c '{script}'"));
        assert_eq!(output.exits(status).err(), "");
    }
}

fn a_program_that_cannot_run_is_126_or_127(t: &Test) {
    t.write("data", "");
    t.write_script("orphan", "#!/no/such/interpreter\n");
    for (program, status, reason) in [
        ("no-such-program", 127, "not found"),
        ("./orphan", 127, "its interpreter is missing"),
        ("./data", 126, "Permission denied (os error 13)"),
    ] {
        let output = t.sh(format!("vmpl run -- {program}")).exits(status);
        assert_eq!(
            output.err(),
            format!("vmpl: cannot run {program}: {reason}\n")
        );
    }
}

fn only_the_descriptors_asked_for_are_inherited(t: &Test) {
    let list = "sh -c 'for fd in $(seq 0 20); do [ -e /proc/$$/fd/$fd ] && printf $fd; done; echo'";
    let output = t.sh(format!(
        "exec 5</dev/null 7</dev/null
        vmpl run -- {list}
        vmpl run --keep-fd 7 -- {list} <&-"
    ));
    assert_eq!(output.expect_success(), "012\n127\n");
}

fn the_program_has_the_callers_signal_state(t: &Test) {
    let show = "grep -E '^Sig(Blk|Ign)' /proc/self/status";
    for caller in [
        "env --default-signal",
        "env --ignore-signal=PIPE,CHLD,HUP --block-signal=USR1",
    ] {
        let confined = t
            .sh(format!("{caller} vmpl run -- {show}"))
            .expect_success();
        assert_eq!(confined, t.sh(format!("{caller} {show}")).expect_success());
    }
}

fn a_shell_sees_the_same_job_with_and_without_the_sandbox(t: &Test) {
    t.compile("job_shell", Link::Static);
    let native = t.sh("./job_shell").expect_success();
    assert!(native.ends_with("Ctrl-C: ended by INT\n"), "{native}");
    assert_eq!(t.sh("./job_shell vmpl run --").expect_success(), native);
}

// In the next two, a surviving sleep would hold the output open until the test's time is up.

fn the_sandbox_dies_with_its_supervisor(t: &Test) {
    t.sh("mkfifo ready
        vmpl run -- sh -c 'setsid sleep 999 & echo >ready; sleep 999' &
        read _ <ready
        kill -KILL $!
        wait $!")
        .exits(137);
}

fn the_sandbox_ends_with_the_program_or_the_time_limit(t: &Test) {
    t.sh("vmpl run -- sh -c 'sleep 999 & exit 3'").exits(3);
    t.sh("vmpl run --timeout 1s -- sleep 999").exits(124);
}

fn a_program_that_stops_itself_still_meets_the_time_limit(t: &Test) {
    t.sh("vmpl run --timeout 2s -- sh -c 'sleep 999 & kill -STOP $$'")
        .exits(124);
    let without_helper = "mkfifo ready go; vmpl run --timeout $seconds -- \
            sh -c 'echo >ready; read _ <go; sleep 999 & kill -STOP $$' &
        read _ <ready
        for child in $(cat /proc/$!/task/$!/children); do
            grep -q signal-witness /proc/$child/comm && kill -KILL $child && echo killed
        done
        echo >go; wait $!";
    // It keeps its core: the helper has to be found and killed before the limit.
    let output = t.sh(in_tmp(without_helper));
    assert_eq!(output.exits(124).out(), "killed\n");
}

fn a_supervisor_that_cannot_write_still_ends_the_sandbox_in_time(t: &Test) {
    // The program holds `alive` open, and nobody reads the trace until it is gone.
    let script = "mkfifo alive
        { vmpl run --timeout $seconds --trace -- sh -c 'exec yes 3>alive >/dev/null' 2>&1; echo $?; } |
            { cat alive; tail -n 1; }";
    assert_eq!(t.idly(|| t.sh(in_tmp(script))).expect_success(), "124\n");
}

/// `$seconds` is long enough for a program to have started.
fn in_tmp(script: &str) -> String {
    format!("cd $(mktemp -d); seconds={}s; {script}", 4 * slowdown())
}

fn an_output_destroys_no_other_file(t: &Test) {
    t.write("p.toml", "version = 1");
    t.sh("echo precious >kept; vmpl run -- ln -s kept log")
        .expect_success();
    for (option, reason) in [
        ("--log=log", "symbolic link"),
        ("--report=p.toml", "it is the policy"),
    ] {
        let from_host = t.vmpl(["run", "-p", "p.toml", option, "true"]);
        for output in [from_host, t.sh(format!("vmpl run -p p.toml {option} true"))] {
            assert!(output.exits(125).err().contains(reason));
        }
    }
    let console = t.vmpl(["run", "-p", "p.toml", "--console=p.toml", "true"]);
    assert!(console.exits(125).err().contains("it is the policy"));
    let kept = t.sh("vmpl run --log /dev/stderr true 2>>kept; cat p.toml; head -n 1 kept");
    assert_eq!(kept.expect_success(), "version = 1precious\n");
}

fn no_privilege_is_needed_or_gained(t: &Test) {
    let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    let show = "grep -E '^(Uid|NoNewPrivs)' /proc/self/status";
    let output = t.sh(format!("cd /; {nobody} vmpl run -- {show}"));
    assert_eq!(
        output.expect_success(),
        "Uid:\t65534\t65534\t65534\t65534\nNoNewPrivs:\t1\n"
    );
}
