//! The same closed list for an enclave, whose kernel lacks much of what the selftests are about.

use crate::expected::{CODE_32, Expected, LDT_THEN_CRASH, PORTS};

const ADMINISTRATION: &str = "it administers nothing: no capabilities, clock or host name";
const AFFINITY: &str = "affinity has no effect";
const DRIVERS: &str = "no pseudo-terminals or netlink";
const FRAME: &str = "a signal frame is smaller, without protection keys";
const LOOKING_IN: &str = "nothing may look into a process: no ptrace, seccomp or userfaultfd";
const MEMORY: &str = "its memory is plain: no huge pages, KSM, keys, seals, `pagemap` or `smaps`";
const OPTIONAL: &str = "a call that programs can do without";
const OTHERS: &str = "it sees no process outside";
const SOCKETS: &str = "TCP carries plain bytes, with buffers of the protocol's own";
const VDSO: &str = "no vDSO, and no `process_vm_readv`";

/// Whatever cases differ.
const ANY: &[&str] = &[""];
const EXIT: &str = "exit status";

/// Programs, parts of the names of their cases, and the reason.
#[rustfmt::skip]
const LIST: &[(&[&str], &[&str], &str)] = &[
    (&["x86::fsgsbase"], &["manipulate GSBASE in a different thread", "Index and base were preserved", "GS remained 0x7", "GSBASE started at 1", "GSBASE reads as 0x1", EXIT], LOOKING_IN),
    (&["x86::fsgsbase_restore"], ANY, LDT_THEN_CRASH),
    (&["x86::ioperm", "x86::iopl"], ANY, PORTS),
    (&["x86::sigaltstack"], &["insufficient size"], FRAME),
    (&["x86::sigreturn"], &["32-bit CS"], CODE_32),
    (&["x86::sysret_ss_attrs"], ANY, CODE_32),
    (&["x86::test_vsyscall"], &["vDSO", "process_vm_readv"], VDSO),
    (&["seccomp::seccomp_bpf", "mm::uffd-stress_anon_4_2", "mm::uffd-stress_shmem_4_2", "stress::ptrace", "stress::usersyscall", "stress::vm-rw", "stress::vm-segv"], ANY, LOOKING_IN),
    (&["rseq::basic_test"], ANY, AFFINITY),
    (&["rseq::param_test_T_r_t_6_r_200_3_10000", "rseq::param_test_compare_twice_T_r_t_6_r_200_7_1_m_2_y", "rseq::param_test_mm_cid_T_r_t_6_r_200_7_1_m_2_k"], ANY, OPTIONAL),
    (&[
        "mm::cow", "mm::droppable", "mm::gup_longterm", "mm::hugepage-mremap", "mm::hugepage-vmemmap", "mm::hugetlb-madvise",
        "mm::hugetlb_madv_vs_map", "mm::ksm_functional_tests", "mm::ksm_tests_M_p_10", "mm::ksm_tests_U", "mm::ksm_tests_Z_p_10_z_1",
        "mm::madv_populate", "mm::map_hugetlb_16", "mm::memfd_secret", "mm::mkdirty", "mm::mlock2-tests", "mm::mseal_test",
        "mm::pagemap_ioctl", "mm::pkey_sighandler_tests_64", "mm::protection_keys_64", "mm::seal_elf", "mm::soft-dirty",
    ], ANY, MEMORY),
    (&["mm::mdwe_test", "mm::mrelease_test", "mm::mremap_dontunmap"], ANY, OPTIONAL),
    (&["mm::mlock-random-test", "stress::get"], ANY, ADMINISTRATION),
    (&["cpython::test_asyncore"], &["test_handle_expt", EXIT], SOCKETS),
    (&["cpython::test_fcntl"], &["test_fcntl_64_bit", EXIT], OPTIONAL),
    (&["cpython::test_openpty"], ANY, DRIVERS),
    (&["cpython::test_os"], &["ExtendedAttributeTests", "test_splice"], OPTIONAL),
    (&["cpython::test_os"], &["test_openpty", EXIT], DRIVERS),
    (&["cpython::test_posix"], &["test_get_and_set_scheduler_and_param", EXIT], OTHERS),
    (&["cpython::test_pty"], &["PtyTest.test_", EXIT], DRIVERS),
    (&["cpython::test_shutil"], &["xattr"], OPTIONAL),
    (&["cpython::test_socket"], &["testInterfaceNameIndex", "scopeid_symbolic", EXIT], DRIVERS),
    (&["cpython::test_socket"], &["test_sethostname"], ADMINISTRATION),
    (&["cpython::test_socket"], &["testWriteNonBlocking"], SOCKETS),
    (&["cpython::test_time"], &["_settime", EXIT], ADMINISTRATION),
    (&["stress::membarrier", "stress::mq", "stress::msg", "stress::remap", "stress::seal", "stress::splice"], ANY, OPTIONAL),
];

pub fn of(program: &str) -> Vec<Expected> {
    let entries = LIST.iter().filter_map(|&(programs, cases, reason)| {
        let program = programs.iter().find(|&&it| it == program)?;
        Some(Expected {
            program,
            cases,
            reason,
        })
    });
    entries.collect()
}
