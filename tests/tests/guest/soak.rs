//! Everything at once, for `VMPL_SOAK_SECONDS`.

use std::env;
use std::time::Duration;

use vmpl_tests::{FAST_PATHS, Test, Trial, amount, slowdown, trials, wait_until};

use crate::cases;
use crate::kprobes::Kprobe;

pub fn trials() -> Vec<Trial> {
    trials![churn_ends_with_no_warning_and_no_grant]
}

const KERNEL_HAS_WARNED_OR_HUNG: u64 = 1 << 9 | 1 << 14;

fn churn_ends_with_no_warning_and_no_grant(t: &Test) {
    let seconds = env::var("VMPL_SOAK_SECONDS")
        .map_or(amount(6, 60) * u64::from(slowdown()), |text| {
            text.parse().expect("a number")
        });
    cases::build(t, "soak");
    t.write("plain.toml", "version = 1");
    t.write("fast.toml", format!("version = 1\n{FAST_PATHS}"));
    cases::add_swap_and_huge_pages(t);
    let join_cgroup = cases::limit_memory(t, "soak", "32M", "max");
    let baseline = t.guest().counters().granted_pages;

    // The NMIs print backtraces, which would drown the serial console.
    let script = format!(
        "{join_cgroup}; level=$(cut -f1 /proc/sys/kernel/printk); dmesg -n 2; \
        SECONDS_TO_SOAK={seconds} ./soak drive && dmesg -n $level && \
        grep -E '^pg(steal|majfault) ' /sys/fs/cgroup/soak/memory.stat && grep NMI /proc/interrupts"
    );
    let [pool, spare] =
        ["vmpl_pool_prepare", "vmpl_hotcall_return"].map(|it| Kprobe::at(t, it, ""));
    let limit = Duration::from_secs(seconds + 240);
    let report = t
        .guest()
        .start_with(script, b"", limit)
        .wait()
        .expect_success();
    let (pools, hotcalls) = (pool.count(), spare.count());
    eprint!("\n{report}{pools} pools, {hotcalls} hotcalls\n");
    // A vCPU is spare only by chance. `hotcalls` has its tests.
    assert!(pools > 0, "no sandbox had a pool");
    assert!(!report.contains("pgsteal 0\n"), "memory was never short");

    let taint: u64 = t
        .sh("cat /proc/sys/kernel/tainted")
        .expect_success()
        .trim()
        .parse()
        .unwrap();
    assert_eq!(
        taint & KERNEL_HAS_WARNED_OR_HUNG,
        0,
        "{}",
        t.sh("dmesg | grep -A40 -E 'WARNING|BUG'").out()
    );
    wait_until("the grants are back at their baseline", || {
        t.guest().counters().granted_pages[2..] == baseline[2..]
    });
}
