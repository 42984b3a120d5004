//! Policies, as the proxy enforces them under `vmpl run`.

use vmpl_tests::{Link, Output, Test, Trial, is_long, trials};

pub fn trials() -> Vec<Trial> {
    trials![
        a_denied_call_gets_its_errno_and_does_nothing,
        a_logged_call_goes_through_and_is_counted,
        a_kill_ends_the_whole_sandbox,
        the_default_decides_what_the_policy_never_names,
        a_policy_that_denies_execve_still_starts_the_program,
        descendants_stay_under_the_policy,
        guarded_calls_fail_even_for_root_with_everything_allowed,
        junk_above_the_number_does_not_hide_a_call,
        arguments_are_judged_as_the_kernel_reads_them,
        libc_falls_back_from_calls_that_the_policy_lacks,
        a_stopped_sleep_goes_on_though_nobody_listed_restart_syscall,
        a_sandbox_reaches_no_process_outside_it,
        a_sandbox_cannot_start_another,
        a_failed_set_up_never_runs_the_program,
        the_host_checks_the_policy_before_it_boots,
        the_host_explains_an_imported_policy,
    ]
}

/// A policy's section for tests that have nothing to do with code. Each sandbox gets fresh copies
/// of protected code, which the emulator has to translate anew, and that doubles a short run.
pub fn code_section(policy: &str) -> &'static str {
    match is_long() || policy.contains("code") {
        true => "",
        false => "\n[code]\nexecute_only = 'off'\n",
    }
}

/// Writes `p.toml`: everything is allowed, but for one rule, which is at line 4.
pub fn write_rule(t: &Test, names: &[&str], effect: &str) {
    let rule = format!("[[syscalls.rule]]\nnames = {names:?}\n{effect}\n");
    t.write(
        "p.toml",
        format!(
            "version = 1\n[syscalls]\ndefault = 'allow'\n{rule}{}",
            code_section(effect)
        ),
    );
}

pub const DENY: &str = "action = 'deny'\nerrno = 'EROFS'";
pub const KILL: &str = "action = 'kill'";
pub const MISSPELT: &str = "version = 1\nsyscalls.allow = ['mkdri']";
const DOCKER: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../host/import/tests/data/docker.json"
);
/// Runs the rest of the line with an empty /dev.
pub const WITHOUT_DEVICE: &str = r#"unshare -m sh -c 'mount -t tmpfs none /dev && exec "$@"' -"#;

/// Asserts that `touch ran` was refused with one message that holds `reason`.
#[track_caller]
pub fn assert_never_ran(t: &Test, output: Output, reason: &str) {
    let message = output.exits(125).err();
    assert!(
        message.starts_with("vmpl: ") && message.contains(reason),
        "{message}"
    );
    assert_eq!(message.lines().count(), 1, "{message}");
    assert!(!t.dir().join("ran").exists());
}

fn numbers(calls: impl IntoIterator<Item = i64>) -> String {
    Vec::from_iter(calls.into_iter().map(|number| number.to_string())).join(" ")
}

fn a_denied_call_gets_its_errno_and_does_nothing(t: &Test) {
    write_rule(t, &["mkdir", "mkdirat"], DENY);
    let errors = t
        .sh("LC_ALL=C vmpl run -p p.toml -- mkdir x y")
        .exits(1)
        .err();
    assert!(errors.contains("'x': Read-only file system"), "{errors}");
    let summary = "vmpl: denied mkdir 2 times with EROFS (the rule at p.toml:4)\n";
    assert!(errors.contains(summary), "{errors}");
    assert!(!t.dir().join("x").exists());
}

fn a_logged_call_goes_through_and_is_counted(t: &Test) {
    write_rule(t, &["mkdir", "getppid"], "action = 'log'");
    t.compile("try_calls", Link::Static);
    let many = numbers([libc::SYS_getppid; 100]);
    let script =
        format!("vmpl run -p p.toml -- mkdir x && vmpl run -p p.toml -- ./try_calls {many}");
    assert_eq!(
        t.sh(script).exits(0).err(),
        "vmpl: logged mkdir once (the rule at p.toml:4)\n\
         vmpl: logged getppid 100 times (the rule at p.toml:4)\n"
    );
    assert!(t.dir().join("x").is_dir());
}

fn a_kill_ends_the_whole_sandbox(t: &Test) {
    write_rule(t, &["mkdir"], KILL);
    // A surviving sleep would hold the output open until the test's time is up.
    for program in [
        "mkdir x",
        "sh -c 'trap \"\" SYS; sleep 999 & mkdir x; echo on; wait'",
    ] {
        let output = t.sh(format!("vmpl run -p p.toml -- {program}")).exits(159);
        let summary = "vmpl: killed the sandbox for mkdir (the rule at p.toml:4)\n";
        assert!(output.err().contains(summary), "{output:?}");
        assert_eq!(output.out(), "");
        assert!(!t.dir().join("x").exists());
    }
}

fn the_default_decides_what_the_policy_never_names(t: &Test) {
    t.compile("try_calls", Link::Static);
    let run = |default| {
        let allow = "['@default', '@basic-io', '@file-system']";
        let section = format!("[syscalls]\ndefault = '{default}'\nallow = {allow}");
        t.write("p.toml", format!("version = 1\n{section}"));
        let calls = numbers([libc::SYS_getpid, libc::SYS_umask]);
        t.sh(format!("vmpl run -p p.toml -- ./try_calls {calls}"))
    };
    assert_eq!(run("allow").expect_success(), "ok\nok\n");
    assert_eq!(run("kill").exits(159).out(), "ok\n");
    let denied = run("deny").exits(0);
    assert_eq!(denied.out(), "ok\nENOSYS\n");
    let summary = "vmpl: denied umask once with ENOSYS (not in `allow` in p.toml)\n\
                   vmpl:   to allow it, add \"umask\" to `allow` in [syscalls]\n";
    assert_eq!(denied.err(), summary);
}

fn a_policy_that_denies_execve_still_starts_the_program(t: &Test) {
    write_rule(t, &["execve"], DENY);
    let output = t.sh("LC_ALL=C vmpl run -p p.toml -- sh -c 'echo started; exec /bin/echo again'");
    assert_eq!(output.out(), "started\n");
    assert!(
        output.err().contains("denied execve once with EROFS"),
        "{output:?}"
    );
}

fn descendants_stay_under_the_policy(t: &Test) {
    write_rule(t, &["mkdir"], DENY);
    t.compile("try_calls", Link::Static);
    let child = format!("./try_calls {}", libc::SYS_mkdir);
    let script = format!("{child} | cat; env -i setsid -w sh -c \"{child}\"; exec {child}");
    let output = t.sh(format!("vmpl run -p p.toml -- sh -c '{script}'"));
    assert_eq!(output.expect_success(), "EROFS\n".repeat(3));
}

fn guarded_calls_fail_even_for_root_with_everything_allowed(t: &Test) {
    use libc::*;
    const MAP_SHADOW_STACK: i64 = 453;
    const X32: i64 = 1 << 30;
    let absent = [
        SYS_io_uring_setup,
        SYS_io_uring_enter,
        SYS_io_uring_register,
        SYS_modify_ldt,
        MAP_SHADOW_STACK,
        X32 | SYS_getpid,
        400,
        -1,
    ];
    let privileged = [
        SYS_iopl,
        SYS_ioperm,
        SYS_init_module,
        SYS_finit_module,
        SYS_delete_module,
        SYS_kexec_load,
        SYS_kexec_file_load,
        SYS_reboot,
        SYS_bpf,
        SYS_perf_event_open,
        SYS_swapon,
        SYS_swapoff,
    ];
    t.write("p.toml", "version = 1\nsyscalls.default = 'allow'");
    t.compile("try_calls", Link::Static);
    let calls = numbers(absent.into_iter().chain(privileged));
    let output = t.sh(format!("vmpl run -p p.toml -- ./try_calls {calls}"));
    let expected = "ENOSYS\n".repeat(absent.len()) + &"EPERM\n".repeat(privileged.len());
    assert_eq!(output.expect_success(), expected);

    let probes = t.sh(format!("vmpl run -- ./try_calls {}", numbers(absent)));
    assert_eq!(
        probes.exits(0).err(),
        "vmpl: denied getpid once with ENOSYS (it used the x32 ABI, which no policy can allow)\n"
    );
}

fn junk_above_the_number_does_not_hide_a_call(t: &Test) {
    write_rule(t, &["mkdir"], DENY);
    t.compile("try_calls", Link::Static);
    let calls = numbers([libc::SYS_mkdir, libc::SYS_getpid].map(|number| 0x5a << 32 | number));
    let output = t.sh(format!(
        "./try_calls {calls}; vmpl run -p p.toml -- ./try_calls {calls}"
    ));
    assert_eq!(output.expect_success(), "EFAULT\nok\nEROFS\nok\n");
}

fn arguments_are_judged_as_the_kernel_reads_them(t: &Test) {
    let rules = r#"version = 1
        syscalls.default = "allow"
        syscalls.rule = [
            { names = ["ioctl"], args = { cmd = "FIOCLEX" }, action = "deny", errno = "EROFS" },
            { names = ["writev", "mmap"], args = { fd = 77 }, action = "deny", errno = "EROFS" },
            { names = ["dup2"], args = { newfd = { min = 50, max = 59 }, arg1 = { not = 55 } }, action = "deny" },
            { names = ["kill"], args = { pid = { max = -1 }, sig = 0 }, action = "deny" },
            { names = ["time"], args = { tloc = { not = 0 } }, action = "deny" },
            { names = ["umask"], args = { mask = { only_bits = 0 } }, action = "kill" },
        ]"#;
    t.write("p.toml", rules);
    t.compile("arguments", Link::Static);
    let output = t.sh(
        "./arguments unconfined && vmpl run -- ./arguments built_in &&
        vmpl run -p p.toml -- ./arguments ruled",
    );
    let output = output.exits(159);
    assert_eq!(output.out(), "only the kill is left\n", "{output:?}");
    let killed = "killed the sandbox for umask (the rule at p.toml:9)";
    assert!(output.err().contains(killed), "{output:?}");
}

fn libc_falls_back_from_calls_that_the_policy_lacks(t: &Test) {
    let older = "version = 1
        [syscalls]
        allow = ['@default', '@basic-io', '@signal', 'newfstatat', 'readlink', 'faccessat', 'madvise']
        [[syscalls.rule]]
        names = ['clone']
        args = { flags = { all_bits = ['CLONE_THREAD'] } }
        action = 'allow'";
    t.write("older.toml", older);
    let newer = older.replace("'madvise'", "'madvise', 'clone3'");
    t.write("newer.toml", newer);
    let import = t.vmpl(["policy", "import", "oci", DOCKER]).exits(0);
    t.write("docker.toml", import.out());
    t.compile("arguments", Link::Static);
    t.sh("vmpl run -p older.toml -- ./arguments falls_back &&
        vmpl run -p newer.toml -- ./arguments falls_back &&
        vmpl run -p docker.toml -- ./arguments in_a_container")
        .exits(0);
}

fn a_stopped_sleep_goes_on_though_nobody_listed_restart_syscall(t: &Test) {
    let text = "version = 1\n[syscalls]\ndefault = 'kill'\nallow = ['@basic-io', '@file-system',
        '@signal', 'arch_prctl', 'brk', 'clock_nanosleep', 'futex', 'getrandom', 'mmap', 'mprotect',
        'munmap', 'prlimit64', 'set_robust_list', 'set_tid_address']";
    t.write("p.toml", text);
    let sleeping = format!(
        "grep -qs '^{} ' /proc/$program/syscall",
        libc::SYS_clock_nanosleep
    );
    t.sh(format!(
        "vmpl run -p p.toml -- sleep 3 &
        until program=$(pgrep -x -P $! sleep) && {sleeping}; do kill -0 $! || exit; done
        kill -STOP $program
        until grep -q stopped /proc/$program/status; do kill -0 $! || exit; done
        kill -CONT $program
        wait $!"
    ))
    .expect_success();
}

fn a_sandbox_reaches_no_process_outside_it(t: &Test) {
    t.compile("reach_process", Link::Static);
    let output = t.sh("vmpl run -- sh -c './reach_process $PPID'
        vmpl run -- ./reach_process $$
        mkfifo pid
        vmpl run -- sh -c 'echo $$ >pid; exec sleep 999' &
        read other <pid
        vmpl run -- ./reach_process $other
        vmpl run -- ./reach_process
        ./reach_process $other
        kill $!");
    let (refused, reached) = ("EPERM EACCES EPERM\n", "ok ok ok\n");
    assert_eq!(
        output.expect_success(),
        refused.repeat(3) + &reached.repeat(2)
    );
}

fn a_sandbox_cannot_start_another(t: &Test) {
    let output = t.sh("vmpl run -- vmpl run -- touch ran");
    assert_never_ran(t, output, "a confined program cannot start another sandbox");
}

fn a_failed_set_up_never_runs_the_program(t: &Test) {
    t.write("bad.toml", MISSPELT);
    for (launch, reason) in [
        (
            "vmpl run -p absent.toml",
            "cannot read the policy absent.toml",
        ),
        ("vmpl run -p bad.toml", "bad.toml:2:19: unknown syscall"),
        ("vmpl run --keep-fd 77", "not open"),
        ("vmpl run --cpus 1", "already an SEV-SNP guest"),
        (
            &format!("{WITHOUT_DEVICE} vmpl run"),
            "/dev/vmpl is missing",
        ),
    ] {
        assert_never_ran(t, t.sh(format!("{launch} -- touch ran")), reason);
    }
}

fn the_host_checks_the_policy_before_it_boots(t: &Test) {
    t.write("bad.toml", MISSPELT);
    for (policy, reason) in [
        ("absent.toml", "cannot read"),
        ("bad.toml", "mean \"mkdir\"?"),
    ] {
        let run = [
            "run",
            "--console",
            "booted",
            "-p",
            policy,
            "--",
            "touch",
            "ran",
        ];
        assert_never_ran(t, t.vmpl(run), reason);
        assert!(!t.dir().join("booted").exists());
        assert_never_ran(t, t.vmpl(["policy", "check", policy]), reason);
    }
    write_rule(t, &["@chown"], DENY);
    assert_eq!(
        t.vmpl(["policy", "check", "p.toml"]).expect_success(),
        "p.toml: ok\n"
    );
    let expanded = t
        .vmpl(["policy", "check", "p.toml", "--expand"])
        .expect_success();
    assert!(expanded.contains(r#"names = ["chown", "fchown", "fchownat", "lchown"]"#));
}

fn the_host_explains_an_imported_policy(t: &Test) {
    t.write("common.policy", "read: 1");
    t.write(
        "app.policy",
        "@include ./common.policy\nkill: arg0 > 1 && arg1 == SIGTERM; return EPERM",
    );
    let import = t
        .vmpl(["policy", "import", "minijail", "app.policy"])
        .exits(0);
    assert!(
        import
            .err()
            .contains("vmpl: note: a kill ends the whole sandbox")
    );
    t.write("p.toml", import.out());
    let explain = |call: &str| {
        t.vmpl(
            ["policy", "explain", "p.toml"]
                .into_iter()
                .chain(call.split(' ')),
        )
    };
    for (call, expected) in [
        ("READ", "read: allow\ndecided by `allow` at p.toml:"),
        (
            "kill -1 SIGTERM",
            "kill(pid=-1, sig=SIGTERM): allow\ndecided by the rule at p.toml:",
        ),
        ("62 sig=0x10000000f", "kill(sig=SIGTERM): deny with EPERM\n"),
        ("kill sig=15", "taken as 0: pid\n"),
        (
            "open /etc/passwd O_RDWR",
            "open(filename=\"/etc/passwd\", flags=O_RDWR): kill\n",
        ),
        ("1000", "1000: deny with ENOSYS\ndecided by a guard"),
    ] {
        let output = explain(call).expect_success();
        assert!(output.contains(expected), "{output}");
    }
    for (call, reason) in [
        ("kil", "did you mean \"kill\"?"),
        ("kill 1 2 3", "has no argument \"arg2\""),
        ("kill 1 pid=2", "given twice"),
        ("kill 1 SIGTREM", "did you mean \"SIGTERM\"?"),
    ] {
        assert_never_ran(t, explain(call), reason);
    }
    let wrong_format = t.vmpl(["policy", "import", "oci", "app.policy"]);
    assert_never_ran(t, wrong_format, "app.policy: expected value at line 1");
}
