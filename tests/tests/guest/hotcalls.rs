//! A program on a spare vCPU gets what Linux gives, and each test shows that it was on one.
//!
//! Hotcalls stop unless the host runs both vCPUs at once. A case that agrees with Linux is therefore
//! run until it has met them.

use std::mem::offset_of;

use serde_json::Value;
use vmpl_abi::run::Run;
use vmpl_tests::{FAST_PATHS, Link, NO_HOTCALLS, Test, Trial, trials, wait_until};

use crate::kprobes::Kprobe;
use crate::machines;
use crate::oracle::{self, FAST};
use crate::speed::round_trips;

pub fn trials() -> Vec<Trial> {
    trials![
        each_case_meets_its_fast_path_and_agrees_with_linux,
        a_spare_is_used_by_default_and_given_back,
        a_spare_is_charged_to_the_sandbox,
        no_spare_comes_where_it_is_not_wanted,
        with_one_vcpu_calls_take_the_ordinary_path,
    ]
}

/// Records the hotcalls with which `warm_up` in the program ends, just before each trap is sprung.
fn last_calls_of_warm_ups(t: &Test) -> Kprobe<'_> {
    let descriptor = format!("fd=+{}($arg1):u64", offset_of!(Run, regs.gprs.rdi));
    Kprobe::at(t, "vmpl_hotcall_return", &descriptor).only("fd == 99")
}

fn each_case_meets_its_fast_path_and_agrees_with_linux(t: &Test) {
    /// The cases about what the proxy answers by itself, and how many such calls they make.
    const ANSWERED: ([&str; 2], u64) =
        (["many_ids", "another_threads_filter_binds_at_once"], 10_000);

    let cases = oracle::prepare(t, "hotcalls");
    let hotcalls = last_calls_of_warm_ups(t);
    let agrees = |prelude: &str, case: &str| {
        let found = oracle::differences(
            |script| t.sh(format!("{prelude}\n{script}")),
            &format!("./hotcalls {case}"),
            [FAST],
        );
        assert!(found.is_empty(), "{}", found.join("\n\n"));
    };
    let is_proven = |case: &str| {
        if !ANSWERED.0.contains(&case) {
            hotcalls.take();
            agrees("", case);
            return !hotcalls.take().is_empty();
        }
        let (before, made) = (t.guest().counters(), hotcalls.count());
        agrees("export TIMES=50", case);
        let after = t.guest().counters();
        let forwarded = after.round_trips(3) - before.round_trips(3) + hotcalls.count() - made;
        after.syscalls[3] - before.syscalls[3] >= ANSWERED.1 && forwarded < ANSWERED.1 / 2
    };
    t.alone(|| {
        for case in &cases {
            wait_until(&format!("{case} meets its fast path"), || is_proven(case));
        }
    });
}

fn a_spare_is_used_by_default_and_given_back(t: &Test) {
    t.compile("hotcalls", Link::Static);
    t.alone(|| {
        wait_until("nine in ten of 40,000 calls are hotcalls", || {
            round_trips(t, "", 40, "./hotcalls many_writes") < 4000
        });
    });
    // The program lives on, and only computes.
    let states = "ps -o state= -C vmpl-spare/0,vmpl-spare/1 | tr -d '\n'";
    t.sh(format!(
        "vmpl run -- sh -c 'TIMES=10 ./hotcalls many_writes; touch done; while :; do :; done' &
        until [ -e done ] && [ $({states}) = SS ]; do :; done; kill $!"
    ))
    .expect_success();
}

fn a_spare_is_charged_to_the_sandbox(t: &Test) {
    t.compile("hotcalls", Link::Static);
    t.write(
        "p.toml",
        "version = 1\nlimits.cpu_time = '100s'\nspeed.hotcalls = true",
    );
    // One thread cannot use more processor time than passes.
    let uses_two_vcpus = || {
        let run = "TIMES=600 vmpl run -p p.toml --report r.json -- ./hotcalls many_writes";
        let report = t.sh(format!("{run} && cat r.json")).expect_success();
        let report: Value = serde_json::from_str(&report).unwrap();
        let seconds = |key: &str| report[key].as_f64().unwrap();
        seconds("cpu_seconds") > 1.2 * seconds("wall_seconds")
    };
    t.alone(|| wait_until("both vCPUs are charged", uses_two_vcpus));
}

fn no_spare_comes_where_it_is_not_wanted(t: &Test) {
    t.compile("hotcalls", Link::Static);
    let hotcalls = last_calls_of_warm_ups(t);
    let count = |policy: &str, launcher: &str| {
        let before = hotcalls.count();
        round_trips(t, policy, 5, &format!("{launcher} ./hotcalls many_writes"));
        hotcalls.count() - before
    };
    t.alone(|| {
        wait_until("the control has hotcalls", || count("", "") > 2500);
        assert_eq!(count(NO_HOTCALLS, ""), 0);
        assert_eq!(count("limits.cpu_time = '100s'", ""), 0);
        // `taskset` may have some itself, before it has bound the task.
        assert!(count("", "taskset -c 0") < 500);
    });
}

fn with_one_vcpu_calls_take_the_ordinary_path(t: &Test) {
    t.compile("hotcalls", Link::Static);
    t.write("p.toml", format!("version = 1\n{FAST_PATHS}"));
    let guest = machines::short_changed(t);
    let before = guest.counters().round_trips(2);
    guest
        .sh("TIMES=2 vmpl run -p p.toml --level 2 -- ./hotcalls many_writes")
        .expect_success();
    assert!(guest.counters().round_trips(2) - before >= 2000);
}
