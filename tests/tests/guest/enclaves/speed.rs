//! What is served inside takes no round trip, by the emulator's count.

use vmpl_tests::{Link, Test, Trial, trials};

use super::{RUN, guest, sh};

pub fn trials() -> Vec<Trial> {
    trials![
        calls_that_are_served_inside_never_leave,
        sequential_reads_and_writes_share_round_trips
    ]
}

/// How many more round trips 10,000 operations take than none.
fn round_trips(t: &Test, case: &str) -> u64 {
    let [none, many] = [0, 10].map(|times| {
        let before = guest(t).counters().round_trips(2);
        sh(t, format!("TIMES={times} {RUN} -- ./enclosed {case}")).expect_success();
        guest(t).counters().round_trips(2) - before
    });
    many.saturating_sub(none)
}

fn calls_that_are_served_inside_never_leave(t: &Test) {
    t.compile("enclosed", Link::Static);
    for case in ["ids", "futexes", "pipes", "mappings", "private_files"] {
        let trips = round_trips(t, case);
        // A slice that ends just as the vCPU comes back counts as one.
        assert!(trips < 500, "{case}: {trips} round trips");
    }
}

fn sequential_reads_and_writes_share_round_trips(t: &Test) {
    t.compile("enclosed", Link::Static);
    for case in ["outside_writes", "outside_reads"] {
        let trips = round_trips(t, case);
        assert!((1..=500).contains(&trips), "{case}: {trips} round trips");
    }
}
