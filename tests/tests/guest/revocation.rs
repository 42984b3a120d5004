//! Each change to a program's memory costs its level the rights that it no longer needs.

use std::collections::BTreeMap;
use std::fs;

use vmpl_tests::audit::Account;
use vmpl_tests::{Link, Test, Trial, trials, wait_until};

use crate::cases;

pub fn trials() -> Vec<Trial> {
    trials![rights_follow_every_change_of_memory]
}

fn rights_follow_every_change_of_memory(t: &Test) {
    /// Each change is to 256 pages, and making it touches a few more.
    const MOST: usize = 240;

    t.compile("changes", Link::Dynamic);
    cases::add_swap_and_huge_pages(t);
    t.sh("mkfifo /tmp/audited; \
        vmpl run --level 3 --execute-only strict -- ./changes change_memory <>/tmp/audited >log 2>&1 &")
        .expect_success();

    let changes = "start munmap mprotect truncation swap-out fork exit exec".split(' ');
    let mut after = BTreeMap::new();
    for (n, change) in changes.enumerate() {
        let log = || fs::read_to_string(t.dir().join("log")).unwrap_or_default();
        wait_until(change, || log().lines().count() > n);
        assert_eq!(log().lines().nth(n), Some(change));
        let [idle, account] = t.guest().audit();
        assert_eq!(idle, Account::default());
        assert!(account.code_copies > 0, "{change}: {account:?}");
        after.insert(change, account);
        t.sh("echo >/tmp/audited").expect_success();
    }
    t.sh("rm /tmp/audited").expect_success();

    // The audits would also pass if a change had done nothing.
    for (before, change) in [
        ("start", "munmap"),
        ("munmap", "mprotect"),
        ("mprotect", "truncation"),
        ("truncation", "swap-out"),
        ("swap-out", "fork"),
        ("exit", "exec"),
    ] {
        let shrunk = after[change].writable + MOST <= after[before].writable;
        assert!(shrunk, "{change}: {after:#?}");
    }
}
