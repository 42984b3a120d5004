//! `libvmpl.so`, preloaded and linked.

use vmpl_tests::{Link, Test, Trial, trials};

use crate::policy::{DENY, KILL, MISSPELT, WITHOUT_DEVICE, assert_never_ran, write_rule};

const PRELOAD: &str = "LC_ALL=C VMPL_POLICY=p.toml LD_PRELOAD=libvmpl.so";

pub fn trials() -> Vec<Trial> {
    trials![
        a_preloaded_mkdir_is_denied,
        children_are_confined_and_do_not_preload_again,
        a_kill_is_sigsys,
        the_supervisor_lasts_as_long_as_the_sandbox,
        the_sandbox_dies_with_its_supervisor,
        a_failed_preload_never_reaches_main,
        a_linked_program_is_free_until_it_enters,
        the_manuals_example_builds_and_runs_in_the_guest,
        the_program_gets_no_child,
        entry_beside_another_thread_is_ebusy_and_changes_nothing,
        shared_memory_confines_only_the_caller,
        each_failure_has_its_errno,
        entry_makes_no_call_that_the_policy_could_punish,
    ]
}

/// Runs `confine_self` under `prefix`, and asserts what each step returns.
#[track_caller]
fn steps(t: &Test, prefix: &str, steps: &[(&str, &str)]) {
    if !t.dir().join("confine_self").exists() {
        t.compile("confine_self", Link::Libvmpl);
    }
    let names = Vec::from_iter(steps.iter().map(|step| step.0));
    let output = t
        .sh(format!("{prefix} ./confine_self {}", names.join(" ")))
        .expect_success();
    assert_eq!(Vec::from_iter(names.into_iter().zip(output.lines())), steps);
}

fn the_manuals_example_builds_and_runs_in_the_guest(t: &Test) {
    let manual = include_str!("../../../docs/running.md");
    let (_, section) = manual.split_once("## The C interface").unwrap();
    let block = |kind| section.split("```").find_map(|it| it.strip_prefix(kind));
    t.write("app.c", block("c\n").unwrap());
    t.write("my.toml", "version = 1\n");
    t.sh(format!("set -e; {}./a.out", block("sh\n").unwrap()))
        .exits(0);
    t.sh("rm my.toml; ./a.out").exits(125);
}

fn a_preloaded_mkdir_is_denied(t: &Test) {
    write_rule(t, &["mkdir", "mkdirat"], DENY);
    assert_eq!(
        t.sh(format!("{PRELOAD} mkdir x")).exits(1).err(),
        "mkdir: cannot create directory 'x': Read-only file system\n\
         vmpl: denied mkdir once with EROFS (the rule at p.toml:4)\n\
         vmpl:   to allow it, add above line 4 the rule { names = [\"mkdir\"], action = \"allow\" }\n"
    );
    assert!(!t.dir().join("x").exists());
    t.sh("LD_PRELOAD=libvmpl.so mkdir x").expect_success();
}

fn children_are_confined_and_do_not_preload_again(t: &Test) {
    write_rule(t, &["mkdir"], DENY);
    let script = "'mkdir x || printenv LD_PRELOAD || echo unset'";
    // bash brings its own getenv and setenv.
    for shell in ["sh", "bash"] {
        assert_eq!(
            t.sh(format!("{PRELOAD} {shell} -c {script}"))
                .expect_success(),
            "unset\n"
        );
        let output = t.sh(format!("{PRELOAD}:libm.so.6 {shell} -c {script}"));
        assert_eq!(output.expect_success(), "libm.so.6\n");
    }
}

fn a_kill_is_sigsys(t: &Test) {
    write_rule(t, &["mkdir"], KILL);
    let errors = t.sh(format!("{PRELOAD} mkdir x")).exits(159).err();
    assert!(
        errors.contains("vmpl: killed the sandbox for mkdir"),
        "{errors}"
    );
}

fn the_supervisor_lasts_as_long_as_the_sandbox(t: &Test) {
    write_rule(t, &["mkdir"], DENY);
    // The first process ends, and `cat` sees the end of its pipe, before the second one goes on.
    let output = t.sh(format!(
        "mkfifo go
        {PRELOAD} sh -c '(exec >&- 5>&-; read _ <go; mkdir x; touch survived) &' 5>&1 | cat
        sleep 0.5
        echo >go"
    ));
    assert!(output.err().contains("denied mkdir once"), "{output:?}");
    assert!(t.dir().join("survived").exists());
}

fn the_sandbox_dies_with_its_supervisor(t: &Test) {
    t.sh("mkfifo ready
        LD_PRELOAD=libvmpl.so sh -c 'echo >ready; sleep 999' &
        read _ <ready
        pkill -KILL --newest --full '^[^ ]*vmpl supervise '
        wait $!")
        .exits(137);
}

fn a_failed_preload_never_reaches_main(t: &Test) {
    t.write("bad.toml", MISSPELT);
    for (launch, reason) in [
        (
            "VMPL_POLICY=absent.toml",
            "cannot read the policy absent.toml",
        ),
        ("VMPL_POLICY=", "cannot read the policy \"\""),
        ("VMPL_POLICY=bad.toml", "bad.toml:2:19: unknown syscall"),
        (&format!("{WITHOUT_DEVICE} env"), "/dev/vmpl is missing"),
        ("vmpl run -- env", "cannot start another sandbox"),
    ] {
        let output = t.sh(format!("{launch} LD_PRELOAD=libvmpl.so touch ran"));
        assert_never_ran(t, output, reason);
    }

    let library = t.dist().join("lib/libvmpl.so");
    let mut on_the_host = std::process::Command::new("touch");
    on_the_host
        .arg("ran")
        .current_dir(t.dir())
        .env("LD_PRELOAD", &library);
    assert_never_ran(t, t.run(&mut on_the_host, b""), "/dev/vmpl is missing");

    std::fs::copy(library, t.dir().join("libvmpl.so")).unwrap();
    assert_never_ran(t, t.sh("LD_PRELOAD=./libvmpl.so touch ran"), "bin/vmpl");
}

fn a_linked_program_is_free_until_it_enters(t: &Test) {
    write_rule(t, &["mkdir"], DENY);
    for (prefix, init) in [
        ("VMPL_POLICY=absent", "init=p.toml"),
        ("VMPL_POLICY=p.toml", "init"),
    ] {
        let expected = [
            (init, "0"),
            ("mkdir", "EEXIST"),
            ("chdir", "0"),
            ("enter", "0"),
            ("mkdir", "EROFS"),
            ("signal-parent", "EPERM"),
            ("start-thread", "0"),
            ("mkdir-and-end-thread", "EROFS"),
            ("enter", "EPERM"),
            ("init", "EPERM"),
        ];
        steps(t, prefix, &expected);
    }
}

fn the_program_gets_no_child(t: &Test) {
    t.write("bad.toml", MISSPELT);
    let expected = [
        ("init=bad.toml", "EINVAL"),
        ("init", "0"),
        ("wait", "ECHILD"),
        ("sigchld-count", "0"),
    ];
    steps(t, "", &expected);
}

fn entry_beside_another_thread_is_ebusy_and_changes_nothing(t: &Test) {
    write_rule(t, &["mkdir"], DENY);
    let expected = [
        ("start-thread", "0"),
        ("init=p.toml", "0"),
        ("enter", "EBUSY"),
        ("mkdir", "EEXIST"),
        ("signal-parent", "0"),
        ("no-new-privs", "0"),
        ("mkdir-and-end-thread", "EEXIST"),
        ("enter", "0"),
        ("mkdir", "EROFS"),
        ("no-new-privs", "1"),
    ];
    steps(t, "", &expected);
}

fn shared_memory_confines_only_the_caller(t: &Test) {
    write_rule(
        t,
        &["mkdir"],
        &format!("{DENY}\n[code]\nexecute_only = 'off'"),
    );
    let expected = [
        ("start-thread", "0"),
        ("init=p.toml", "0"),
        ("enter-shared", "0"),
        ("mkdir", "EROFS"),
        ("mkdir-and-end-thread", "EEXIST"),
    ];
    steps(t, "", &expected);
}

fn each_failure_has_its_errno(t: &Test) {
    t.write("strict.toml", "version = 1\ncode.execute_only = 'strict'");
    let expected = [
        ("enter", "ESRCH"),
        ("init=strict.toml", "0"),
        ("enter-shared", "EINVAL"),
        ("enter-unknown-flag", "EINVAL"),
        ("init=--absent", "ENOENT"),
        ("enter", "ESRCH"),
        ("signal-parent", "0"),
    ];
    steps(t, "", &expected);
    steps(t, WITHOUT_DEVICE, &[("init", "ENODEV")]);
}

fn entry_makes_no_call_that_the_policy_could_punish(t: &Test) {
    t.write(
        "p.toml",
        "version = 1\nsyscalls = { default = 'kill', allow = ['write', 'rt_sigaction'] }",
    );
    steps(t, "", &[("init=p.toml", "0"), ("enter", "0")]);
    steps(t, PRELOAD, &[("sigchld-count", "0")]);
}
