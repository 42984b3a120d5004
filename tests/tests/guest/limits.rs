//! `[limits]`.

use std::process::Command;

use vmpl_tests::{Output, Test, Trial, slowdown, trials};

use crate::cases;
use crate::policy::assert_never_ran;
use crate::resources::{AS_USER, ENTRIES, assert_steps, beside_policy};

pub fn trials() -> Vec<Trial> {
    trials![
        a_hog_is_killed_though_there_is_swap,
        a_fork_bomb_stops_at_the_limit,
        a_sandbox_cannot_leave_its_cgroup_or_raise_its_limits,
        the_callers_tighter_limit_stays,
        a_limit_that_cannot_be_enforced_stops_the_launch,
        the_cgroup_of_a_killed_supervisor_goes_with_the_next_launch,
        wall_time_ends_every_entry_with_124;
        long:
        node_and_java_run_in_far_less_than_their_address_space,
    ]
}

const DELEGATED: &str = "/sys/fs/cgroup/delegated";

/// Moves the shell into a cgroup that belongs to user 12, all of it, as under systemd.
fn delegate() -> String {
    format!(
        "echo +memory +pids >/sys/fs/cgroup/cgroup.subtree_control; mkdir -p {DELEGATED}/shell
        echo +memory +pids >{DELEGATED}/cgroup.subtree_control; chown -R 12 {DELEGATED}
        echo $$ >{DELEGATED}/shell/cgroup.procs;"
    )
}

/// Runs `launch` with a delegated cgroup, and asserts that the sandbox's own is gone afterwards.
#[track_caller]
fn run(t: &Test, sections: &str, launch: &str) -> Output {
    let output = t.sh(format!(
        "{}{} {launch}",
        beside_policy(t, sections),
        delegate()
    ));
    assert_eq!(
        t.sh("find /sys/fs/cgroup -name 'vmpl-*'").expect_success(),
        ""
    );
    output
}

fn a_hog_is_killed_though_there_is_swap(t: &Test) {
    cases::add_swap_and_huge_pages(t);
    let steps = "reserve=4096 use=2 use=12";
    for (entry, user) in ENTRIES.into_iter().zip([AS_USER, "", AS_USER]) {
        let output = run(
            t,
            "limits.memory = '8MiB'",
            &format!("{user} {entry} {steps}"),
        );
        let output = output.exits(137);
        let passed = 2 + usize::from(entry.ends_with("enter"));
        assert_eq!(output.out(), "ok\n".repeat(passed));
        let line = "vmpl: the sandbox reached its memory limit of 8MiB, and Linux killed 1 process";
        assert!(output.err().contains(line), "{output:?}");
    }
    let unlimited = run(t, "", &format!("{} {steps}", ENTRIES[0]));
    assert_eq!(unlimited.expect_success(), "ok\n".repeat(3));
}

fn node_and_java_run_in_far_less_than_their_address_space(t: &Test) {
    const JAVA: &str = "/usr/lib/jvm/java-17-openjdk-amd64/bin/java";
    const LIMIT_KIB: u64 = 160 << 10;
    t.write(
        "Size.java",
        r#"class Size { public static void main(String[] none) throws Exception {
            System.out.write(new java.io.FileInputStream("/proc/self/status").readAllBytes());
            System.out.flush();
        } }"#,
    );
    let mut javac = Command::new(JAVA);
    javac.args(["-m", "jdk.compiler/com.sun.tools.javac.Main"]);
    t.run(javac.arg(t.dir().join("Size.java")), b"")
        .expect_success();
    t.write(
        "p.toml",
        format!("version = 1\nlimits.memory = '{LIMIT_KIB}KiB'"),
    );
    for program in [
        "node -e 'fs.writeSync(1, fs.readFileSync(\"/proc/self/status\"))'",
        &format!("{JAVA} -Xint Size"),
    ] {
        let status = t
            .sh(format!("vmpl run -p p.toml -- {program}"))
            .expect_success();
        let mut words = status
            .split_whitespace()
            .skip_while(|&word| word != "VmSize:");
        let address_space: u64 = words.nth(1).unwrap().parse().unwrap();
        assert!(address_space > 2 * LIMIT_KIB, "{program}: {status}");
    }
}

fn a_fork_bomb_stops_at_the_limit(t: &Test) {
    let launch = format!("{AS_USER} {} bomb=16", ENTRIES[0]);
    let output = run(t, "limits.tasks = 8", &launch).exits(0);
    assert_eq!(output.out(), "8 ok\n");
    let line = "vmpl: the sandbox reached its limit of 8 tasks, and Linux refused 8 new processes";
    assert!(output.err().starts_with(line), "{output:?}");

    let unlimited = run(t, "", &launch).expect_success();
    assert!(unlimited.trim_end_matches(" ok\n").parse::<u32>().unwrap() >= 16);
}

fn a_sandbox_cannot_leave_its_cgroup_or_raise_its_limits(t: &Test) {
    let in_delegated = |step: &str| step.replace('%', DELEGATED);
    let names = [
        "own-cgroup=pids.max,max",
        "own-cgroup=memory.max,max",
        "write=%/shell/cgroup.procs,0",
        "write=%/cgroup.subtree_control,+pids",
        "clone-into=%/shell",
        "write=file",
    ]
    .map(in_delegated);
    let check = |sections: &str, user, entry, results: [&str; 6]| {
        let steps = Vec::from_iter(names.iter().map(String::as_str).zip(results));
        assert_steps(
            t,
            sections,
            &format!("{} {user} {entry}", delegate()),
            &steps,
        );
    };
    let limits = "limits = { tasks = 8, memory = '64MiB' }";
    let with_files = format!("{limits}\nfiles.write = ['/', '{DELEGATED}']");
    let for_user = ["EACCES", "EACCES", "EACCES", "EACCES", "ENOSYS", "ok"];
    check(limits, AS_USER, ENTRIES[0], for_user);
    check(limits, AS_USER, ENTRIES[1], for_user);
    check(&with_files, AS_USER, ENTRIES[2], for_user);
    let for_root = ["EROFS", "EROFS", "ENOENT", "ENOENT", "ENOENT", "ok"];
    check(limits, "", ENTRIES[0], for_root);
    check(
        &format!("{limits}\nfiles.write = ['/']"),
        "",
        ENTRIES[2],
        for_root,
    );
    check("", AS_USER, ENTRIES[0], ["ok"; 6]);
}

fn the_callers_tighter_limit_stays(t: &Test) {
    let launch = format!(
        "mkdir -p {DELEGATED}/tight; cd {DELEGATED}/tight; echo 20 >pids.max; echo $$ >cgroup.procs
        cd /; vmpl run -p $VMPL_POLICY -- cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/memory.max"
    );
    let limits = "limits = { tasks = 100, memory = '64MiB' }";
    assert_eq!(run(t, limits, &launch).expect_success(), "20\n67108864\n");
}

fn a_limit_that_cannot_be_enforced_stops_the_launch(t: &Test) {
    t.write("p.toml", "version = 1\nlimits.tasks = 8");
    for entry in ["vmpl run -p p.toml --", "env LD_PRELOAD=libvmpl.so"] {
        let output = t.sh(format!("VMPL_POLICY=p.toml {AS_USER} {entry} touch ran"));
        assert_never_ran(t, output, "cannot enforce the limits: /sys/fs/cgroup/");
    }
}

fn the_cgroup_of_a_killed_supervisor_goes_with_the_next_launch(t: &Test) {
    let launch = format!(
        "mkfifo ready; vmpl run -p p.toml -- sh -c 'echo >ready; exec sleep 999' &
        read _ <ready; kill -KILL $!; wait $! || true
        while [ -n \"$(cat {DELEGATED}/vmpl-$!/cgroup.procs)\" ]; do sleep 0.1; done
        test -d {DELEGATED}/vmpl-$!; vmpl run -p p.toml -- true"
    );
    run(t, "limits.tasks = 8", &launch).expect_success();
}

fn wall_time_ends_every_entry_with_124(t: &Test) {
    const LINE: &str = "vmpl: the program reached the time limit\n";
    let expected = format!("124\n{LINE}").repeat(3) + &format!("137\n{LINE}0\n");
    let launches = [
        "vmpl run -p p.toml --timeout 1h -- $attempt sleep=999",
        "env LD_PRELOAD=libvmpl.so $attempt sleep=999",
        "$attempt enter sleep=999",
        "env LD_PRELOAD=libvmpl.so sh -c 'exec sleep 999'",
        // A process that has not entered is left alone.
        "$attempt init sleep=$((seconds + 2))",
    ];
    let mut endings = String::new();
    // On a slow machine, the time can be up before a program has entered.
    for seconds in [2, 8, 32].map(|seconds| seconds * slowdown()) {
        let mut script = beside_policy(t, &format!("limits.wall_time = '{seconds}s'"));
        for (index, launch) in launches.iter().enumerate() {
            script += &format!(
                "(seconds={seconds}; {launch} >/dev/null && echo 0 || echo $?) 2>&1 |
                grep -v Killed | sort >{index} &\n"
            );
        }
        endings = t.sh(script + "wait; cat ?").expect_success();
        if endings == expected {
            break;
        }
    }
    assert_eq!(endings, expected);
}
