//! Chooses what `[syscalls]` gains from the calls that a run made.

use std::collections::{BTreeMap, BTreeSet};

use toml_edit::{Array, DocumentMut, Table};
use vmpl_policy::{Call, Origin, Policy};
use vmpl_wire::learned::{Entry, Key, Widened};

use super::select::Additions;

/// Whether a run makes these depends on contention, on the heap, and on the machine's clock source.
#[rustfmt::skip]
const BY_CHANCE: [&str; 10] = [
    "futex", "sched_yield", "brk", "madvise", "mmap", "mremap", "munmap", "clock_gettime",
    "gettimeofday", "time",
];
/// Runtimes make these to back off, to grow a thread's heap, and to interrupt another thread.
#[rustfmt::skip]
const BY_CHANCE_WITH_THREADS: [&str; 7] = [
    "clock_nanosleep", "nanosleep", "mprotect", "getpid", "gettid", "rt_sigprocmask", "tgkill",
];

/// A program makes these or not, as it finds its outputs missing or in the way. `[files]` judges them.
#[rustfmt::skip]
const WITH_OUTPUTS: [&str; 30] = [
    "access", "chdir", "chmod", "fadvise64", "fchdir", "fchmod", "fchmodat", "fcntl", "fstat",
    "fstatfs", "ftruncate", "getcwd", "getdents64", "lseek", "mkdir", "mkdirat", "newfstatat",
    "pread64", "readlink", "readlinkat", "rename", "renameat", "rmdir", "statfs", "statx", "umask",
    "unlink", "unlinkat", "utimensat", "write",
];

/// A bundle needs those too, since it lacks caches that the run found. And its user is another.
const IN_BUNDLE: [&str; 4] = ["getegid", "geteuid", "getgid", "getuid"];

/// A program falls back from the first of a pair to the second, which can do no more. `mv` does
/// when the target exists, as it will on the second run.
const OLDER_FORMS: [(&str, &str); 5] = [
    ("clone3", "clone"),
    ("faccessat2", "faccessat"),
    ("openat2", "openat"),
    ("renameat2", "renameat"),
    ("statx", "newfstatat"),
];

/// Adds to `new` the calls that `policy` lacks, and those that the same run may make next time.
pub fn select(policy: &Policy, seen: &BTreeSet<String>, has_outputs: bool, new: &mut Additions) {
    let mut calls = BTreeMap::from_iter(foreseen(seen, has_outputs, policy.enclave.is_some()));
    // A guess must not lead round one of the user's rules.
    calls.retain(|name, why| {
        let gets_round = Call::from_name(name).is_some_and(|it| policy.stops_relative_of(it));
        !gets_round || *why == Some(Widened::Fallback)
    });
    calls.extend(seen.iter().map(|name| (name.as_str(), None)));
    calls.retain(|name, _| lacks(policy, name));
    new.rules = built_in_denials(|name| calls.contains_key(name));

    let built_in = Policy::built_in();
    let passes = |call| built_in.verdict(call, &[0; 6]).action.passes();
    let denied = calls.extract_if(.., |name, _| !Call::from_name(name).is_some_and(passes));
    let denied = Vec::from_iter(denied.map(|(name, _)| name)).join(", ");
    if !denied.is_empty() {
        new.notes.push(format!(
            "the program also tried {denied}, which the built-in policy denies. So does this one"
        ));
    }
    new.entries
        .extend(calls.into_iter().map(|(name, widened)| Entry {
            widened,
            ..Entry::exact(Key::Allow, name)
        }));
}

fn foreseen(
    seen: &BTreeSet<String>,
    has_outputs: bool,
    is_bundle: bool,
) -> Vec<(&'static str, Option<Widened>)> {
    let has_threads = seen.contains("clone") || seen.contains("clone3");
    let groups = [
        (has_outputs, &WITH_OUTPUTS[..], Widened::Leftovers),
        (is_bundle, &WITH_OUTPUTS, Widened::InBundle),
        (is_bundle, &IN_BUNDLE, Widened::InBundle),
        (!seen.is_empty(), &BY_CHANCE, Widened::Timing),
        (has_threads, &BY_CHANCE_WITH_THREADS, Widened::Timing),
    ];
    let groups = groups.into_iter().filter(|it| it.0);
    let names = groups.flat_map(|(_, names, why)| names.iter().map(move |&it| (it, Some(why))));
    let older = OLDER_FORMS
        .iter()
        .filter(|(newer, _)| seen.contains(*newer));
    let older = older.map(|&(_, name)| (name, Some(Widened::Fallback)));
    names.chain(older).collect()
}

/// What the user has written a rule for is left to them.
fn lacks(policy: &Policy, name: &str) -> bool {
    let call = Call::from_name(name).filter(|&call| !policy.has_rule_for(call));
    call.is_some_and(|call| {
        let origin = policy.origin(policy.verdict(call, &[0; 6]).rule);
        origin == Some(Origin::Default) && !policy.always_allows(call)
    })
}

/// The built-in rules that deny something, cut down to the calls that are `wanted`.
fn built_in_denials(wanted: impl Fn(&str) -> bool) -> Vec<Table> {
    // The expansion has no groups, and names a call only in the rules that decide it.
    let expanded = Policy::built_in().to_string().parse::<DocumentMut>();
    let expanded = expanded.expect("an expansion is a policy");
    let rules = expanded["syscalls"]["rule"].as_array_of_tables();
    let cut = |rule: &Table| {
        let names = rule["names"]
            .as_array()?
            .iter()
            .filter_map(|it| it.as_str());
        let names = Array::from_iter(names.filter(|name| wanted(name)));
        (!names.is_empty() && rule["action"].as_str() != Some("allow")).then_some(())?;
        // A new table, since the old one knows its place in the other document.
        let mut cut = Table::from_iter(rule.iter().map(|(key, item)| (key, item.clone())));
        cut["names"] = toml_edit::value(names);
        Some(cut)
    };
    rules.into_iter().flatten().filter_map(cut).collect()
}
