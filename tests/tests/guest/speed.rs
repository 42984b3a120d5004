//! Each fast path is taken: the emulator counts fewer switches than the work would need without it.

use vmpl_tests::{FAST_PATHS, Link, Test, Trial, trials};

pub fn trials() -> Vec<Trial> {
    trials![
        ids_are_answered_in_the_level,
        first_touches_share_a_switch,
        the_pool_serves_short_lived_mappings,
    ]
}

/// How often a case left VMPL2, timer slices aside.
pub fn round_trips(t: &Test, speed: &str, times: u32, command: &str) -> u64 {
    t.write("p.toml", format!("version = 1\n{speed}"));
    let sample = || t.guest().counters().round_trips(2);
    let before = sample();
    t.sh(format!(
        "TIMES={times} vmpl run -p p.toml --level 2 --execute-only off -- {command}"
    ))
    .expect_success();
    sample() - before
}

fn ids_are_answered_in_the_level(t: &Test) {
    t.compile("hotcalls", Link::Static);
    let trips = round_trips(t, "", 100, "./hotcalls many_ids");
    assert!(trips < 200, "{trips} round trips for 20,000 calls");
}

fn first_touches_share_a_switch(t: &Test) {
    t.compile("pool", Link::Static);
    let trips = round_trips(t, "", 100, "./pool first_touch");
    assert!(trips < 10_000 / 32, "{trips} round trips for 10,000 pages");
}

fn the_pool_serves_short_lived_mappings(t: &Test) {
    t.compile("pool", Link::Static);
    // Without it, each takes two calls and several faults.
    let trips = round_trips(t, FAST_PATHS, 100, "./pool many_mappings");
    assert!(trips < 2000, "{trips} round trips for 2,000 mappings");
}
