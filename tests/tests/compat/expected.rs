//! The closed list of cases that pass unconfined and not confined. Anything else is a fault.

#[derive(Clone, Copy)]
pub struct Expected {
    pub program: &'static str,
    /// Parts of the names of the cases.
    pub cases: &'static [&'static str],
    /// A refusal or a guard that the docs name.
    pub reason: &'static str,
}

impl Expected {
    pub fn covers(&self, case: &str) -> bool {
        self.cases.iter().any(|part| case.contains(part))
    }
}

pub fn of(program: &str, fast: bool) -> Vec<Expected> {
    let entries = LIST.iter().chain(WITH_THE_POOL.iter().filter(|_| fast));
    entries
        .filter(|entry| entry.program == program)
        .copied()
        .collect()
}

/// The cases of `program` that have been seen to fail unconfined too, now and then.
pub fn flaky(program: &str) -> Vec<&'static str> {
    let entries = FLAKY.iter().filter(|(of, _)| *of == program);
    entries.map(|(_, case)| *case).collect()
}

/// A program and one of its cases, by its whole name. An entry says how it fails unconfined.
const FLAKY: &[(&str, &str)] = &[];

pub const CODE_32: &str = "32-bit code is refused";
pub const LDT_THEN_CRASH: &str =
    "`modify_ldt` is refused, and the test dies of its fallback, `int 0x80`";
pub const PORTS: &str = "`iopl` and `ioperm` are refused";
const IO_URING: &str = "io_uring is refused";
const NO_NEW_PRIVS: &str = "guard: `no_new_privs` is always set";
const SYS_ADMIN: &str = "guard: root loses `CAP_SYS_ADMIN`";
const SYS_RAWIO: &str = "guard: root loses `CAP_SYS_RAWIO`, and cannot map address 0";
const SYS_TIME: &str = "guard: root loses `CAP_SYS_TIME`";
const UNKNOWN_CALL: &str =
    "guard: an unknown call gets ENOSYS before syscall user dispatch can turn it into SIGSYS";

const WITH_THE_POOL: &[Expected] = &[
    // It rewinds /proc/self/maps within stdio's buffer, and so looks at the previous case's mapping.
    Expected {
        program: "mm::mremap_test",
        cases: &["expand merge offset"],
        reason: "the pool does not give an address again once Linux has had it",
    },
];

const LIST: &[Expected] = &[
    Expected {
        program: "x86::fsgsbase",
        cases: &[
            "manipulate GSBASE in a different thread",
            "Index and base were preserved",
            "GS remained 0x7",
            "exit status",
        ],
        reason: LDT_THEN_CRASH,
    },
    Expected {
        program: "x86::fsgsbase_restore",
        cases: &["The segment points", "All is well", "exit status"],
        reason: LDT_THEN_CRASH,
    },
    Expected {
        program: "x86::ioperm",
        cases: &["0x80", "0xed", "Child succeeded"],
        reason: PORTS,
    },
    Expected {
        program: "x86::iopl",
        cases: &["NOPped"],
        reason: PORTS,
    },
    Expected {
        program: "x86::sigreturn",
        cases: &["32-bit CS"],
        reason: CODE_32,
    },
    Expected {
        program: "x86::sysret_ss_attrs",
        cases: &["We survived", "exit status"],
        reason: CODE_32,
    },
    Expected {
        program: "seccomp::seccomp_bpf",
        cases: &[
            "mode_filter_without_nnp",
            "two_sibling_want_nnp",
            "exit status",
        ],
        reason: NO_NEW_PRIVS,
    },
    Expected {
        program: "mm::cow",
        cases: &["iouring"],
        reason: IO_URING,
    },
    Expected {
        program: "mm::gup_longterm",
        cases: &["io_uring"],
        reason: IO_URING,
    },
    Expected {
        program: "seccomp::seccomp_bpf",
        cases: &["get_metadata", "user_notification_sibling_pid_ns"],
        reason: SYS_ADMIN,
    },
    Expected {
        program: "mm::hugepage-vmemmap",
        cases: &["exit status"],
        reason: SYS_ADMIN,
    },
    Expected {
        program: "cpython::test_socket",
        cases: &["test_sethostname"],
        reason: SYS_ADMIN,
    },
    Expected {
        program: "cpython::test_time",
        cases: &["test_monotonic_settime"],
        reason: SYS_TIME,
    },
    // They run only where a `trusted.` attribute can be set.
    Expected {
        program: "cpython::test_shutil",
        cases: &["test_copy2_xattr", "test_copyxattr"],
        reason: SYS_ADMIN,
    },
    Expected {
        program: "mm::mseal_test",
        cases: &["move_fixed_zero", "seal_zero_address", "exit status"],
        reason: SYS_RAWIO,
    },
    Expected {
        program: "stress::usersyscall",
        cases: &["verified"],
        reason: UNKNOWN_CALL,
    },
];
