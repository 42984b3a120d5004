//! The module maps memory before a program faults on it, within bounds, and never what is stale.

use vmpl_tests::{Link, NO_HOTCALLS, Test, Trial, trials};

use crate::cases;

pub fn trials() -> Vec<Trial> {
    trials![
        a_small_mapping_takes_one_fault,
        a_small_cached_file_takes_none,
        a_mapping_follows_its_file,
        a_new_program_takes_few_faults,
        fork_and_mprotect_leave_pages_readable,
        wrong_guesses_are_bounded,
        code_that_has_run_is_mapped_at_once,
        kept_code_follows_its_file,
        kept_code_gives_way_to_a_memory_limit,
    ]
}

const STRICT: &str = "vmpl run -p p.toml --level 2 --execute-only strict -- ./map_ahead";

fn prepare(t: &Test, link: Link) {
    t.compile("map_ahead", link);
    t.write("p.toml", format!("version = 1\n{NO_HOTCALLS}"));
}

/// What one repetition of a case adds.
#[derive(Debug)]
struct Cost {
    /// Round trips that are no syscall's.
    exceptions: u64,
    monitor_entries: u64,
}

fn cost(t: &Test, case: &str, times: u64) -> Cost {
    let totals = |times: u64| {
        let before = t.guest().counters();
        t.sh(format!("TIMES={times} {STRICT} {case}"))
            .expect_success();
        let after = t.guest().counters();
        let trips = after.round_trips(2) - before.round_trips(2);
        let syscalls = after.syscalls[2] - before.syscalls[2];
        [
            trips.saturating_sub(syscalls),
            after.entries[0] - before.entries[0],
        ]
    };
    let (once, more) = (totals(1), totals(1 + times));
    let [exceptions, monitor_entries] = [0, 1].map(|i| more[i].saturating_sub(once[i]) / times);
    Cost {
        exceptions,
        monitor_entries,
    }
}

fn a_small_mapping_takes_one_fault(t: &Test) {
    prepare(t, Link::Static);
    let cost = cost(t, "small_mappings", 500);
    assert!(
        cost.exceptions <= 1 && cost.monitor_entries <= 2,
        "{cost:?}"
    );
}

fn a_small_cached_file_takes_none(t: &Test) {
    prepare(t, Link::Static);
    let cost = cost(t, "small_files", 500);
    assert!(
        cost.exceptions == 0 && cost.monitor_entries <= 2,
        "{cost:?}"
    );
}

fn a_mapping_follows_its_file(t: &Test) {
    prepare(t, Link::Static);
    for case in ["untouched_files", "data_written_after_its_mapping"] {
        t.sh(format!("./map_ahead {case} && {STRICT} {case}"))
            .expect_success();
    }
}

fn a_new_program_takes_few_faults(t: &Test) {
    prepare(t, Link::Dynamic);
    // It touches over 120 pages that a fault on another would not map.
    let cost = cost(t, "new_programs", 20);
    assert!(
        cost.exceptions < 15 && cost.monitor_entries < 25,
        "{cost:?}"
    );
}

fn fork_and_mprotect_leave_pages_readable(t: &Test) {
    prepare(t, Link::Static);
    for case in ["reads_after_fork", "reads_after_mprotect"] {
        // Mapping them again would take 128 faults.
        let cost = cost(t, case, 10);
        assert!(cost.exceptions < 32, "{case}: {cost:?}");
    }
}

fn wrong_guesses_are_bounded(t: &Test) {
    prepare(t, Link::Static);
    let untouched = t.sh(format!("{STRICT} sparse_writer")).expect_success();
    let untouched: u32 = untouched.trim().parse().unwrap();
    assert!((1..=128).contains(&untouched), "{untouched} pages");
    let limit = cases::limit_memory(t, "guesses", "64M", "0");
    let under_limit = t.sh(format!("{limit}; {STRICT} sparse_writer"));
    assert_eq!(under_limit.expect_success(), "0\n");
}

fn code_that_has_run_is_mapped_at_once(t: &Test) {
    prepare(t, Link::Static);
    // 256 pages.
    let cost = cost(t, "same_code", 50);
    assert!(
        cost.exceptions == 0 && cost.monitor_entries <= 3,
        "{cost:?}"
    );
}

fn kept_code_follows_its_file(t: &Test) {
    prepare(t, Link::Static);
    for case in [
        "changed_code",
        "rewritten_code",
        "code_written_after_its_mapping",
    ] {
        t.sh(format!("{STRICT} {case}")).expect_success();
    }
}

fn kept_code_gives_way_to_a_memory_limit(t: &Test) {
    prepare(t, Link::Static);
    let limit = cases::limit_memory(t, "kept-code", "44M", "0");
    t.sh(format!("{limit}; {STRICT} code_then_data"))
        .expect_success();
}
