//! The groups of systemd 257.
//!
//! A policy's groups have the same names, and never change. An import spells out every call, so it
//! can follow systemd without changing what a stored policy means.

use std::collections::BTreeSet;

use vmpl_policy::{Call, groups};

/// A group, what it has in systemd and not in a policy, and the reverse.
const DIFFERENCES: [(&str, &str, &str); 3] = [
    (
        "@default",
        "@sandbox lsm_get_self_attr lsm_list_modules",
        "futex_requeue futex_wait futex_wake",
    ),
    ("@file-system", "", "cachestat"),
    (
        "@system-service",
        "lsm_get_self_attr lsm_list_modules",
        "cachestat futex_requeue futex_wait futex_wake",
    ),
];

pub(super) fn members(name: &str) -> Option<BTreeSet<Call>> {
    let mut calls = BTreeSet::from_iter(groups().find(|group| group.0 == name)?.1);
    if let Some((_, more, fewer)) = DIFFERENCES.iter().find(|group| group.0 == name) {
        for name in more.split_whitespace() {
            calls.extend(Call::from_name(name));
            calls.extend(members(name).unwrap_or_default());
        }
        calls.retain(|call| !fewer.split(' ').any(|name| name == call.name()));
    }
    Some(calls)
}
