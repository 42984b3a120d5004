//! The kernel's selftests.

use std::time::Duration;

use crate::cases::Format;
use crate::guest::{NOBODY, SELFTESTS};
use crate::suite::{Program, Suite};

const X86: &str = "amx check_initial_reg_state corrupt_xstate_header fsgsbase fsgsbase_restore \
    ioperm iopl lam mov_ss_trap nx_stack sigaltstack sigreturn \
    sigtrap_loop single_step_syscall syscall_arg_fault syscall_nt sysret_rip \
    sysret_ss_attrs test_mremap_vdso test_shadow_stack test_vsyscall";

/// Command lines, and how many 2 MiB pages each needs in the pool.
const MM: &[(&str, u32)] = &[
    ("cow", 16),
    ("droppable", 0),
    ("gup_longterm", 16),
    ("hugepage-mremap", 32),
    ("hugepage-vmemmap", 2),
    ("hugetlb-madvise", 32),
    ("hugetlb_madv_vs_map", 1),
    ("ksm_functional_tests", 0),
    ("ksm_tests -M -p 10", 0),
    ("ksm_tests -U", 0),
    ("ksm_tests -Z -p 10 -z 1", 0),
    ("madv_populate", 0),
    ("map_fixed_noreplace", 0),
    ("map_hugetlb 16", 8),
    ("map_populate", 0),
    ("mdwe_test", 0),
    ("memfd_secret", 0),
    ("mkdirty", 0),
    ("mlock-random-test", 0),
    ("mlock2-tests", 0),
    ("mrelease_test", 0),
    ("mremap_dontunmap", 0),
    ("mremap_test", 0),
    ("mseal_test", 0),
    ("pagemap_ioctl", 32),
    ("pkey_sighandler_tests_64", 0),
    ("seal_elf", 0),
    ("soft-dirty", 0),
    ("uffd-stress anon 4 2", 0),
    ("uffd-stress shmem 4 2", 0),
];

pub fn suites() -> Vec<Suite> {
    let suite = |name, title, floor, programs| Suite {
        name,
        title,
        floor,
        quick_floor: 0,
        least_percent: 0,
        programs,
    };
    let x86 = X86.split(' ').map(|name| Program {
        name: name.into(),
        ..program("x86", &format!("{name}_64"))
    });
    let x86 = x86.chain([syscall_numbering()]);
    let mm = MM.iter().map(mm).chain([protection_keys()]);
    let seccomp = vec![Program {
        // Without ptrace, it waits for ever.
        limit: Duration::from_secs(90),
        ..program("seccomp", "seccomp_bpf")
    }];
    let signal = vec![program("sigaltstack", "sas")];
    vec![
        suite("x86", "Linux selftests: x86", 330, x86.collect()),
        suite("seccomp", "Linux selftests: seccomp", 95, seccomp),
        suite("signal", "Linux selftests: sigaltstack", 4, signal),
        suite("rseq", "Linux selftests: rseq", 19, rseq()),
        suite("mm", "Linux selftests: mm", 750, mm.collect()),
    ]
}

fn program(collection: &str, line: &str) -> Program {
    let name = line.replace(" -", " ").replace(' ', "_");
    // A program that crashes must not take its results with it.
    let command = format!("stdbuf -oL {SELFTESTS}/{collection}/{line}");
    Program {
        all_calls: true,
        ..Program::new(name, command, Format::Lines)
    }
}

/// Only its first pass. Five more repeat it under a tracer, for many minutes. Without ptrace,
/// the second never starts.
fn syscall_numbering() -> Program {
    let whole = program("x86", "syscall_numbering_64");
    Program {
        name: "syscall_numbering".into(),
        prepare: "mkfifo lines".into(),
        command: format!(
            "sh -c '{} >lines & timeout 60 sed -u /under.ptrace/q <lines; kill -KILL $!'",
            whole.command
        ),
        ..whole
    }
}

fn mm(&(line, huge_pages): &(&str, u32)) -> Program {
    let mut program = program("mm", line);
    program.prepare = format!("echo {huge_pages} >/proc/sys/vm/nr_hugepages");
    // They turn the kernel's knobs. A confined root may not, but a user who owns the files may.
    if line == "cow" || line.starts_with("ksm_") {
        program.prepare += &format!("; chown -R {NOBODY} /sys/kernel/mm");
        program.as_nobody = true;
    }
    program
}

/// Only the first of its 22 rounds, turned into TAP. As root it would set up huge pages itself.
fn protection_keys() -> Program {
    let whole = program("mm", "protection_keys_64");
    let edit = r#"sed "/(iteration 2)/Q; s/^\(test .*\) PASSED.*/ok \1/""#;
    Program {
        command: format!("sh -c '{} | {edit}'", whole.command),
        as_nobody: true,
        ..whole
    }
}

fn rseq() -> Vec<Program> {
    let mut lines = vec!["basic_test".to_owned()];
    // Each data structure, with a delay in the critical section for preemption to hit, and then
    // with yields and with signals just before it.
    for structure in ["s", "l", "b", "m", "i", "r"] {
        for (program, disturbance) in [
            ("param_test", "-3 10000"),
            ("param_test_compare_twice", "-7 -1 -m 2 -y"),
            ("param_test_mm_cid", "-7 -1 -m 2 -k"),
        ] {
            lines.push(format!(
                "{program} -T {structure} -t 6 -r 200 {disturbance}"
            ));
        }
    }
    let program = |line: &String| Program {
        // They look for it in the working directory.
        prepare: format!("ln -s {SELFTESTS}/rseq/librseq.so ."),
        ..program("rseq", line)
    };
    lines.iter().map(program).collect()
}
