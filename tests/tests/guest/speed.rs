//! Each fast path is taken: the emulator counts fewer switches than the work would need without it.

use vmpl_tests::{FAST_PATHS, Link, Test, Trial, trials, wait_until};

pub fn trials() -> Vec<Trial> {
    trials![
        ids_are_answered_in_the_level,
        first_touches_share_a_switch,
        the_pool_serves_short_lived_mappings,
        a_worker_serves_writes_and_then_sleeps,
        with_one_vcpu_calls_take_the_ordinary_path,
    ]
}

/// How often a case left VMPL2, timer slices aside.
fn round_trips(t: &Test, speed: &str, command: &str) -> u64 {
    t.write("p.toml", format!("version = 1\n{speed}"));
    let sample = || {
        let counters = t.guest().counters();
        counters.entries[2] - counters.slices[2]
    };
    let before = sample();
    t.sh(format!(
        "TIMES=100 vmpl run -p p.toml --level 2 --execute-only off -- {command}"
    ))
    .expect_success();
    sample() - before
}

fn ids_are_answered_in_the_level(t: &Test) {
    t.compile("hotcalls", Link::Static);
    let trips = round_trips(t, "", "./hotcalls many_ids");
    assert!(trips < 200, "{trips} round trips for 20,000 calls");
}

fn first_touches_share_a_switch(t: &Test) {
    t.compile("pool", Link::Static);
    let trips = round_trips(t, "", "./pool first_touch");
    assert!(trips < 10_000 / 32, "{trips} round trips for 10,000 pages");
}

fn the_pool_serves_short_lived_mappings(t: &Test) {
    t.compile("pool", Link::Static);
    // Without it, each takes two calls and several faults.
    let trips = round_trips(t, FAST_PATHS, "./pool many_mappings");
    assert!(trips < 2000, "{trips} round trips for 2,000 mappings");
}

fn a_worker_serves_writes_and_then_sleeps(t: &Test) {
    t.compile("hotcalls", Link::Static);
    // It takes the host's running both vCPUs at once.
    wait_until("the worker has served a quarter of 20,000 calls", || {
        round_trips(t, FAST_PATHS, "./hotcalls many_writes") < 15_000
    });
    let state = "./hotcalls many_writes; until ps -o state= -C vmpl-hotcalls | grep I; do :; done";
    let printed = t
        .sh(format!("vmpl run -p p.toml -- sh -c '{state}'"))
        .expect_success();
    assert_eq!(printed, "I\n");
    assert_eq!(t.sh("ps -C vmpl-hotcalls").status, 1);
}

fn with_one_vcpu_calls_take_the_ordinary_path(t: &Test) {
    t.compile("hotcalls", Link::Static);
    t.write("p.toml", format!("version = 1\n{FAST_PATHS}"));
    let guest = t.boot(&["--cpus", "1"]);
    guest
        .sh("TIMES=100 vmpl run -p p.toml --level 2 -- ./hotcalls many_writes")
        .expect_success();
    assert!(guest.counters().entries[2] >= 20_000);
}
