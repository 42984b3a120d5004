//! Whatever a program does, at worst it dies: other sandboxes compute on, the kernel logs no
//! warning, and every grant is taken back.

use std::env;
use std::time::Duration;

use vmpl_tests::{Guest, Link, Test, Trial, amount, trials, variants, wait_until};

use crate::cases;

pub fn trials() -> Vec<Trial> {
    trials![
        forbidden_instructions_and_forged_state_give_only_signals,
        a_fork_bomb_ends_with_its_supervisor,
        random_instructions_and_syscalls_harm_nobody_else,
    ]
}

/// Runs `script` while `./bystander` computes on each level, and returns what the script printed.
#[track_caller]
fn among_bystanders(guest: &Guest, script: &str, limit: Duration) -> String {
    let baseline = guest.counters().granted_pages;
    let script = format!(
        "set -e; reports=$(mktemp -d); mkfifo $reports/2 $reports/3
        vmpl run --level 2 -- ./bystander compute >$reports/2 & second=$!
        vmpl run --level 3 -- ./bystander compute >$reports/3 & third=$!
        exec 8<$reports/2 9<$reports/3; rm -r $reports; read _ <&8; read _ <&9
        set +e; (set -e\n{script}\n) 8<&- 9<&-; status=$?; set -e
        kill $second $third; wait $second; wait $third; cat <&8; cat <&9; exit $status"
    );
    let output = guest.start_with(script, b"", limit).wait().expect_success();
    let mut lines: Vec<_> = output.lines().collect();
    for rounds in lines.split_off(lines.len() - 2) {
        assert!(
            rounds.parse::<u64>().unwrap() > 2,
            "a bystander stood still"
        );
    }
    wait_until("the grants are back at their baseline", || {
        guest.counters().granted_pages[2..] == baseline[2..]
    });
    lines.join("\n")
}

/// A shell function that runs a command in a cgroup with few tasks and one task's share of the CPUs.
const IN_CGROUP: &str = "in_cgroup() {
        echo +pids +memory +cpu >/sys/fs/cgroup/cgroup.subtree_control; mkdir -p $cgroup
        echo 40 >$cgroup/pids.max; echo 256M >$cgroup/memory.max; echo 0 >$cgroup/cgroup.procs
        exec \"$@\"
    }; cgroup=/sys/fs/cgroup/wild";

const LIMIT: Duration = Duration::from_secs(180);

fn forbidden_instructions_and_forged_state_give_only_signals(t: &Test) {
    t.compile("bystander", Link::Static);
    let cases = cases::build(t, "misbehave").join(" ");
    let options = [
        "'--level 2 --execute-only off' ",
        "'--level 3 --execute-only strict' ",
    ];
    let options = String::from_iter(variants(1, options));
    let script = format!(
        "for case in {cases}; do
            for options in {options}; do
                said=$(vmpl run $options -- ./misbehave $case 2>&1) ||
                    echo \"$case $options: status $?: $said\"
            done
        done"
    );
    let failures = among_bystanders(t.guest(), &script, LIMIT);
    assert!(failures.is_empty(), "{failures}");
}

fn a_fork_bomb_ends_with_its_supervisor(t: &Test) {
    t.compile("bystander", Link::Static);
    t.compile("run_wild", Link::Static);
    let script = format!(
        "{IN_CGROUP}; in_cgroup vmpl run -- ./run_wild fork_bomb & supervisor=$!
        until grep -qs 'max [1-9]' $cgroup/pids.events; do sleep 0.1; done
        sleep 1; cat $cgroup/pids.current; kill -KILL $supervisor
        until grep -q 'populated 0' $cgroup/cgroup.events; do sleep 0.1; done; rmdir $cgroup"
    );
    assert_eq!(among_bystanders(t.guest(), &script, LIMIT), "40");
}

/// `VMPL_SEEDS=FIRST-LAST` tries other seeds.
fn random_instructions_and_syscalls_harm_nobody_else(t: &Test) {
    let seeds = env::var("VMPL_SEEDS").unwrap_or_else(|_| amount("1-4", "1-40").to_owned());
    let (first, last) = seeds.split_once('-').expect("FIRST-LAST");
    let [first, last] = [first, last].map(|seed| seed.parse::<u32>().expect("a number"));
    let count = last - first + 1;
    t.compile("bystander", Link::Static);
    t.compile("run_wild", Link::Static);
    let policy = "version = 1\n[syscalls]\ndefault = 'allow'\n";
    t.write("all.toml", format!("{policy}{}", vmpl_tests::FAST_PATHS));

    // The host lets this guest write nothing, and the program does not even see the share.
    let guest = t.boot(&["--share", ".:ro"]);
    guest.sh("touch written").exits(1);
    guest
        .sh("mkdir -m 777 /run/wild && cp run_wild all.toml /run/wild")
        .expect_success();
    let share = t.dir().parent().unwrap().display();
    for (case, level) in [("random_instructions", 2), ("random_syscalls", 3)] {
        let script = format!(
            "{IN_CGROUP}; cd /run/wild; export FIRST_SEED={first} LAST_SEED={last}
            in_cgroup unshare -m sh -ec 'umount -l \"$0\"; exec \"$@\"' '{share}' \
                setpriv --reuid 4242 --regid 4242 --clear-groups \
                vmpl run -p all.toml --level {level} -- ./run_wild {case}"
        );
        let report = among_bystanders(&guest, &script, LIMIT + count * Duration::from_secs(2));
        assert_eq!(report.lines().count(), count as usize, "{report}");
        let finished = report.matches("exited").count();
        eprint!("{case}: {finished} of {count} finished; ");
        assert!(
            finished * 2 >= count as usize,
            "too many died early:\n{report}"
        );
    }
}
