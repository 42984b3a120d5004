//! Bad calls to the monitor get an error code and change nothing: see `tests/bad-linux`.

use std::fs;

use svsm_monitor::layout::{PAGE_TABLES, PARAMETERS, PROGRAM, PROXY, SECRETS, STACK};
use vmpl_tests::{Test, Trial, trials};

use crate::broken_proxy::vmsas_in;
use crate::machines;

pub fn trials() -> Vec<Trial> {
    trials![bad_calls_and_races_change_nothing]
}

fn bad_calls_and_races_change_nothing(t: &Test) {
    fs::copy(t.test_file("bad-linux.ko"), t.dir().join("bad-linux.ko")).unwrap();
    let guest = machines::with_broken_proxy(t);
    let before = (guest.grants(), guest.counters());

    let [tables, stack, text] = [PAGE_TABLES, STACK, PROGRAM].map(|range| range.start());
    let monitors = [PARAMETERS, SECRETS, PROXY, tables, stack, text].map(|page| page.0);
    let vmsas = vmsas_in(&guest.trace());
    let pages: Vec<_> = monitors.iter().chain(&vmsas).map(u64::to_string).collect();
    let script = format!(
        "insmod bad-linux.ko forbidden={}; dmesg | grep bad-linux:",
        pages.join(",")
    );
    let log = guest.sh(script).expect_success();
    assert!(log.ends_with(" answers, 0 wrong\n"), "{log}");

    let after = guest.counters();
    assert!(
        after.entries[0] > before.1.entries[0] + 1600,
        "the calls did not reach the monitor"
    );
    assert_eq!(after.rmp_faults, before.1.rmp_faults);
    assert_eq!(guest.grants(), before.0);
    let both_levels = "for level in 2 3; do vmpl run --level $level -- echo $level; done";
    assert_eq!(guest.sh(both_levels).expect_success(), "2\n3\n");
}
