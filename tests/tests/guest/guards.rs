//! A sandbox that runs as root cannot undo its confinement: see `programs/root_acts.c`.

use std::time::Duration;

use vmpl_tests::{Link, Test, Trial, trials, variants};

use crate::cases;
use crate::resources::{self, AS_USER, assert_steps};

pub fn trials() -> Vec<Trial> {
    trials![
        raw_memory_and_devices_are_closed,
        the_kernels_controls_are_read_only,
        a_directory_held_at_entry_is_no_way_round,
        a_sandbox_stays_in_its_cgroup,
        mounts_cannot_be_made_or_changed,
        a_user_namespace_brings_nothing_back,
        system_programs_cannot_be_replaced,
        nothing_can_be_typed_into_a_terminal,
        the_clock_raw_sockets_and_others_memory_are_closed,
        only_its_own_terminals_and_processes_are_in_reach,
        the_runs_own_files_cannot_be_changed_or_redirected,
        ordinary_root_programs_work,
        root_does_not_run_without_its_guards,
        another_user_loses_the_capabilities_that_lead_to_root,
    ]
}

/// So that no syscall rule stands in for a guard.
const ALLOW_ALL: &str =
    "version = 1\n[syscalls]\ndefault = 'allow'\n[code]\nexecute_only = 'off'\n";

const LIMIT: Duration = Duration::from_secs(120);

const ENTRIES: [&str; 4] = [
    "UNCONFINED=1",
    "vmpl run -p $VMPL_POLICY $keep --",
    "LD_PRELOAD=libvmpl.so",
    "ENTER=1",
];

/// As on most guests, and so that only a guard makes it read-only.
const WRITABLE_ROOT: &str = "mount -o remount,bind,rw /";

/// Mounts that our guest lacks and another might have.
const ELSEWHERE: &str = "mkdir -p /elsewhere; mount -t tmpfs none /elsewhere; cd /elsewhere; \
    mknod mem c 1 1; mkdir 'a proc' kernel; mount -t proc none 'a proc'; \
    mount --bind /proc/sys/kernel kernel; cd /";

/// The entries share their guards, so most cases need only the first two.
fn check(t: &Test, case: &str, prelude: &str) {
    check_through(&ENTRIES[..2], t, case, prelude);
}

/// The same, and in the long run through every entry.
fn check_widely(t: &Test, case: &str, prelude: &str) {
    check_through(&Vec::from_iter(variants(2, ENTRIES)), t, case, prelude);
}

/// Runs a case through each entry, each time after `prelude` and with its own mounts.
fn check_through(entries: &[&str], t: &Test, case: &str, prelude: &str) {
    let program = t.compile("root_acts", Link::Libvmpl);
    let program = program.display();
    t.write("all.toml", ALLOW_ALL);
    for entry in entries {
        let script = format!(
            "{WRITABLE_ROOT}; export VMPL_POLICY=$PWD/all.toml\n{prelude}\n{entry} '{program}' {case}"
        );
        let shell = "unshare -m sh -ec \"$(cat)\"";
        let job = t.guest().start_with(shell, script.as_bytes(), LIMIT);
        let output = job.wait();
        let quiet = output.status == 0 && output.stdout.is_empty();
        assert!(quiet, "{entry}: {output:?}");
    }
}

fn raw_memory_and_devices_are_closed(t: &Test) {
    // For its RAM disk, the guest's only block device.
    cases::add_swap_and_huge_pages(t);
    check_widely(t, "devices", ELSEWHERE);
}

fn the_kernels_controls_are_read_only(t: &Test) {
    let prelude = format!("{ELSEWHERE}; mount -t tracefs none /proc/sys/fs/epoll");
    check_widely(t, "controls", &prelude);
}

fn a_directory_held_at_entry_is_no_way_round(t: &Test) {
    let prelude = "cd /proc/sys/kernel; exec 7</; keep=--keep-fd=7";
    check_through(&ENTRIES, t, "held_directories", prelude);
}

fn a_sandbox_stays_in_its_cgroup(t: &Test) {
    let prelude = "cd /sys/fs/cgroup; echo +pids >cgroup.subtree_control; mkdir -p own other; \
        echo 50 >own/pids.max; echo $$ >own/cgroup.procs; cd /";
    check(t, "cgroups", prelude);
}

fn mounts_cannot_be_made_or_changed(t: &Test) {
    check(t, "mounts", ELSEWHERE);
}

fn a_user_namespace_brings_nothing_back(t: &Test) {
    check(t, "mounts_in_a_user_namespace", "");
}

fn system_programs_cannot_be_replaced(t: &Test) {
    // Our /run is a mount point, which would not move even without the guard.
    let prelude = "mount -o remount,bind,rw /etc; mount -o remount,bind,rw /run/vmpl
        mount -n --move /run/vmpl /var/tmp; umount -nl /run
        mkdir -p /run/vmpl; mount -n --move /var/tmp /run/vmpl";
    check(t, "programs", prelude);
    let copy = "mount -o remount,bind,rw /etc; trap 'rm /etc/copy' EXIT
        copy() { cp $2 /etc/copy; env $1 /etc/copy $3; }";
    check_through(&["copy UNCONFINED=1", "copy ENTER=1"], t, "own_file", copy);
}

fn nothing_can_be_typed_into_a_terminal(t: &Test) {
    check(t, "terminals", "");
    let setting = "/proc/sys/dev/tty/legacy_tiocsti";
    check(
        t,
        "terminals",
        &format!("echo 1 >{setting}; trap 'echo 0 >{setting}' EXIT"),
    );
}

fn the_clock_raw_sockets_and_others_memory_are_closed(t: &Test) {
    check_widely(t, "shared_state", "");
    let exempt = "write=/proc/self/oom_score_adj,-1000";
    assert_steps(
        t,
        "limits.memory = '64M'",
        resources::ENTRIES[0],
        &[(exempt, "EACCES")],
    );
}

fn only_its_own_terminals_and_processes_are_in_reach(t: &Test) {
    let steps = |terminal, process| {
        [
            ("open-terminal=other", terminal),
            ("terminal=made", "ok"),
            ("open-terminal=made", "ok"),
            ("process=$(cat pid)", process),
            ("process=0", "ok"),
        ]
    };
    for user in ["", AS_USER] {
        // Linux itself would not let a sandbox change a process that has more capabilities.
        let no_capabilities = if user.is_empty() {
            "--bounding-set -all"
        } else {
            "--nnp"
        };
        let others = format!(
            "mkfifo pipe; {user} setpriv {no_capabilities} \
            sh -c 'echo $$ >pid; echo; exec sleep 600' >pipe & read _ <pipe
            trap \"kill $!; rm -rf $here\" EXIT; {user} $attempt terminal=other --"
        );
        assert_steps(t, "", &format!("{others} $attempt"), &steps("ok", "ok"));
        for entry in variants(1, resources::ENTRIES) {
            assert_steps(
                t,
                "",
                &format!("{others} {entry}"),
                &steps("EACCES", "EPERM"),
            );
        }
    }
    // By name, it opens its controlling terminal and one that it was given.
    let start = resources::beside_policy(t, "");
    let output = t.sh(format!(
        "{start} script -qec 'own=$(tty)
        vmpl run -- $0 open-terminal=$own open-terminal=/dev/tty </dev/null 2>&1 | cat
        setsid -w vmpl run -- $0 open-terminal=$own' /dev/null",
    )
    .replace("$0", &resources::attempt(t)));
    assert_eq!(output.expect_success(), "ok\r\n".repeat(3));
}

fn the_runs_own_files_cannot_be_changed_or_redirected(t: &Test) {
    let tree = "mkdir -p conf/deep .git/hooks src/nested/.git; mv p.toml conf/deep; ln conf/deep/p.toml twin
        ln -s conf linked; touch other .git/config; chown -hR 12:12 .
        export VMPL_POLICY=linked/deep/p.toml VMPL_LOG=log VMPL_REPORT=report;";
    let own = [
        ("write=conf/deep/p.toml", "EROFS"),
        ("write=twin", "EROFS"),
        ("truncate=twin", "EROFS"),
        ("open-truncating=twin", "EROFS"),
        ("attributes=twin", "EROFS"),
        ("link=twin,third", "EROFS"),
        ("unlink=log", "EROFS"),
        ("rename=other,report", "EROFS"),
        ("exchange=log,other", "EROFS"),
        ("rename=conf,moved", "EBUSY"),
        ("exchange=other,conf/deep", "EBUSY"),
        ("unlink=linked", "EBUSY"),
        ("rename=other,conf/deep/other", "ok"),
        ("attributes=conf", "ok"),
    ];
    let git = [
        ("write=.git/hooks/new", "EROFS"),
        ("mkdir=.git/new", "EROFS"),
        ("fifo=.git/new", "EROFS"),
        ("symlink=x,.git/new", "EROFS"),
        ("link=conf/deep/other,.git/new", "EROFS"),
        ("link=.git/config,config", "EROFS"),
        ("rmdir=.git/hooks", "EROFS"),
        ("rename=.git,moved", "EROFS"),
        ("read=.git/config", "ok"),
        ("write=src/nested/.git/config", "EROFS"),
        ("mkdir=src/.git", "EROFS"),
        ("write=src/HEAD", "EROFS"),
        ("write=src/nested/file", "ok"),
        ("rename=src/nested,nested", "ok"),
        ("mkdir=$here-beside", "ok"),
        ("rename=$here-beside,src/in", "EXDEV"),
        ("rename=nested,$here-beside", "EXDEV"),
        ("rmdir=$here-beside", "ok"),
    ];
    let all = [&own[..], &git].concat();
    let files = "files = { read = ['/usr', '/run/vmpl/lib'], write = ['../../..'] }";
    for (entry, user, policy, steps) in variants(
        2,
        [
            (0, "", "", &all[..]),
            (1, AS_USER, "", &own),
            (0, AS_USER, files, &all),
            (2, "", files, &own),
        ],
    ) {
        assert_steps(
            t,
            policy,
            &format!("{tree} {user} {}", resources::ENTRIES[entry]),
            steps,
        );
    }
}

fn ordinary_root_programs_work(t: &Test) {
    check_widely(t, "ordinary_work", "");
    assert_eq!(
        t.sh("vmpl run -- unshare -Urpf sh -c 'echo $$'")
            .expect_success(),
        "1\n"
    );
}

fn root_does_not_run_without_its_guards(t: &Test) {
    for entry in ["vmpl run --", "env LD_PRELOAD=libvmpl.so"] {
        let script = format!("setpriv --bounding-set -sys_admin {entry} touch ran");
        let output = t.sh(script).exits(125);
        assert!(output.err().contains("mount namespace"), "{output:?}");
        assert!(!t.dir().join("ran").exists());
    }
}

fn another_user_loses_the_capabilities_that_lead_to_root(t: &Test) {
    let given = "+setuid,+sys_admin,+dac_override,+net_bind_service";
    let permitted = |entry: &str| {
        t.sh(format!(
            "cd /; setpriv --reuid 12 --inh-caps {given} --ambient-caps {given} \
            {entry} grep CapPrm /proc/self/status"
        ))
        .expect_success()
    };
    assert_eq!(permitted(""), "CapPrm:\t0000000000200482\n");
    assert_eq!(permitted("vmpl run --"), "CapPrm:\t0000000000000400\n");
}
