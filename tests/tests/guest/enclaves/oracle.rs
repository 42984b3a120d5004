//! Linux is the oracle: each case does the same in an enclave, unless it needs what an enclave lacks.

use vmpl_tests::{Link, Test, Trial, trials};

use super::{ALLOW_ALL, RUN, guest};
use crate::cases;
use crate::oracle::differences;

pub fn trials() -> Vec<Trial> {
    trials![tasks, signals, registers, memory]
}

/// A program, its case, and what that needs.
#[rustfmt::skip]
const LACKING: [(&str, &str, &str); 12] = [
    ("tasks", "clone3_makes_a_pid_namespace", "namespaces"),
    ("tasks", "every_way_to_ask_names_the_cpu_after_a_migration", "affinity"),
    ("tasks", "cpuid_gives_the_same_answers", "the host's answers to CPUID"),
    ("tasks", "rdtsc_can_be_switched_off", "PR_SET_TSC"),
    ("signals", "a_crash_dumps_core", "core dumps"),
    ("signals", "the_programs_own_seccomp_filter_traps_at_its_own_address", "seccomp"),
    ("registers", "protection_keys_bind_the_program_and_linux", "protection keys"),
    ("memory", "transparent_huge_pages_form_split_and_collapse", "huge pages"),
    ("memory", "hugetlb_pages_are_copied_on_write", "huge pages"),
    ("memory", "swapped_pages_come_back", "swap"),
    ("memory", "reclaim_swaps_and_then_the_oom_killer_kills", "swap"),
    ("memory", "userfaultfd_sees_a_user_mode_fault", "userfaultfd"),
];

/// Builds `program`, writes `all.toml`, and returns the cases that an enclave can pass.
pub fn prepare(t: &Test, program: &str) -> Vec<String> {
    t.write("all.toml", ALLOW_ALL);
    if program == "tasks" {
        t.compile("syscalls", Link::Static);
    }
    let mut cases = cases::build(t, program);
    for (_, lacking, _) in LACKING.iter().filter(|it| it.0 == program) {
        let index = cases.iter().position(|case| case == lacking);
        cases.remove(index.expect("the list names only cases that exist"));
    }
    cases
}

fn compare(t: &Test, program: &str) {
    let launcher = format!("{RUN} -p all.toml --");
    let found = prepare(t, program).into_iter().flat_map(|case| {
        differences(
            |script| guest(t).sh(script),
            &format!("./{program} {case}"),
            [&*launcher],
        )
    });
    let found = Vec::from_iter(found);
    assert!(found.is_empty(), "{}", found.join("\n\n"));
}

fn tasks(t: &Test) {
    compare(t, "tasks");
}

fn signals(t: &Test) {
    compare(t, "signals");
}

fn registers(t: &Test) {
    compare(t, "registers");
}

fn memory(t: &Test) {
    compare(t, "memory");
}
