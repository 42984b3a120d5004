//! Each fast path is taken: the emulator counts fewer switches than the work would need without it.

use vmpl_tests::{Link, NO_HOTCALLS, Test, Trial, trials, wait_until};

pub fn trials() -> Vec<Trial> {
    trials![
        ids_are_answered_in_the_level,
        first_touches_share_a_switch,
        the_pool_serves_short_lived_mappings,
        cpuid_is_answered_in_the_level,
        a_cross_cpu_call_ends_a_slice,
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
    let trips = round_trips(t, NO_HOTCALLS, 100, "./hotcalls many_ids");
    assert!(trips < 200, "{trips} round trips for 20,000 calls");
}

fn first_touches_share_a_switch(t: &Test) {
    t.compile("pool", Link::Static);
    let trips = round_trips(t, NO_HOTCALLS, 100, "./pool first_touch");
    assert!(trips < 10_000 / 32, "{trips} round trips for 10,000 pages");
}

fn the_pool_serves_short_lived_mappings(t: &Test) {
    t.compile("pool", Link::Static);
    // Without it, each takes two calls and several faults.
    let pool = format!("{NO_HOTCALLS}memory_pool = '2MiB'");
    let trips = round_trips(t, &pool, 100, "./pool many_mappings");
    assert!(trips < 2000, "{trips} round trips for 2,000 mappings");
}

fn cpuid_is_answered_in_the_level(t: &Test) {
    t.compile("slices", Link::Static);
    t.write("p.toml", format!("version = 1\n{NO_HOTCALLS}"));
    let before = t.guest().counters().round_trips(2);
    t.sh("TIMES=20 vmpl run -p p.toml --level 2 -- ./slices many_cpuids")
        .expect_success();
    let trips = t.guest().counters().round_trips(2) - before;
    assert!(trips < 200, "{trips} round trips for 2,000 instructions");
}

fn a_cross_cpu_call_ends_a_slice(t: &Test) {
    t.compile("slices", Link::Static);
    // Left to itself, each flush would wait for a tick on the other vCPU.
    let waits_for_few_ticks = || {
        let before = t.guest().counters().ticks[2];
        round_trips(t, NO_HOTCALLS, 1000, "./slices many_flushes");
        t.guest().counters().ticks[2] - before < 700
    };
    t.alone(|| wait_until("1,000 flushes take fewer ticks", waits_for_few_ticks));
}
