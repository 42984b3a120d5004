//! Linux is the oracle: each case does the same in an enclave, unless it needs what an enclave lacks.

use vmpl_tests::{Link, Test, Trial, trials};

use super::{ALLOW_ALL, RUN, guest};
use crate::cases;
use crate::oracle::differences;

pub fn trials() -> Vec<Trial> {
    trials![tasks, signals, registers, memory]
}

/// `lacking` has cases, each with what it needs.
fn compare(t: &Test, program: &str, lacking: &[(&str, &str)]) {
    t.write("all.toml", ALLOW_ALL);
    let (all, launcher) = (cases::build(t, program), format!("{RUN} -p all.toml --"));
    assert!(lacking.iter().all(|it| all.iter().any(|case| case == it.0)));
    let cases = all
        .iter()
        .filter(|case| lacking.iter().all(|it| it.0 != *case));
    let found = cases.flat_map(|case| {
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
    t.compile("syscalls", Link::Static);
    compare(
        t,
        "tasks",
        &[
            ("clone3_makes_a_pid_namespace", "namespaces"),
            (
                "every_way_to_ask_names_the_cpu_after_a_migration",
                "affinity",
            ),
            (
                "cpuid_gives_the_same_answers",
                "the host's answers to CPUID",
            ),
            ("rdtsc_can_be_switched_off", "PR_SET_TSC"),
        ],
    );
}

fn signals(t: &Test) {
    compare(
        t,
        "signals",
        &[
            ("a_crash_dumps_core", "core dumps"),
            (
                "the_programs_own_seccomp_filter_traps_at_its_own_address",
                "seccomp",
            ),
        ],
    );
}

fn registers(t: &Test) {
    compare(
        t,
        "registers",
        &[(
            "protection_keys_bind_the_program_and_linux",
            "protection keys",
        )],
    );
}

fn memory(t: &Test) {
    compare(
        t,
        "memory",
        &[
            (
                "transparent_huge_pages_form_split_and_collapse",
                "huge pages",
            ),
            ("hugetlb_pages_are_copied_on_write", "huge pages"),
            ("swapped_pages_come_back", "swap"),
            ("reclaim_swaps_and_then_the_oom_killer_kills", "swap"),
            ("userfaultfd_sees_a_user_mode_fault", "userfaultfd"),
        ],
    );
}
