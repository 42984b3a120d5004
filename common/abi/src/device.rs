//! `/dev/vmpl`.
//!
//! A supervisor opens the device and creates one sandbox on that descriptor. It reads [`Event`]s
//! from it, and `poll` says when there are any. When the descriptor is closed, every task of the
//! sandbox is killed. A task enters through a descriptor of its own, with the sandbox's [`Ticket`].
//!
//! In an execute-only sandbox, a task that maps code from a file which the sandbox has not met waits
//! until the supervisor has said which pages stay readable. `poll` gives POLLPRI while such a
//! [`Query`] has not been taken.
//!
//! A task whose event has `EVENT_WAITING` stands still until `IOC_RELEASE`, so that the supervisor can
//! read what the arguments point to. Its other threads go on. All tasks wait while many events are
//! unread, so that none is lost. Outside a trace, no task waits for a supervisor that is stopped,
//! or that has released nothing for 15 seconds.
//!
//! A confined task cannot open or use the device: it gets EPERM.

pub const PATH: &str = "/dev/vmpl";
/// Where our guest's init leaves the reason if the module did not load.
pub const MODULE_ERROR: &str = "/run/vmpl/module-error";

pub(crate) const fn ioctl<T>(direction: u32, number: u32) -> u32 {
    direction << 30 | (size_of::<T>() as u32) << 16 | 0xb9 << 8 | number
}
pub(crate) const IN: u32 = 1;
pub(crate) const OUT: u32 = 2;

shared! {
    /// EBUSY if the descriptor has a sandbox already, ENOSPC if the guest has too many.
    pub const IOC_CREATE: u32 = ioctl::<Create>(IN | OUT, 1);
    /// Confines the calling thread and all that it starts, and sets no_new_privs.
    ///
    /// ESRCH if the ticket names no live sandbox. EBUSY while another task shares the address space.
    pub const IOC_ENTER: u32 = ioctl::<Enter>(IN, 2);
    pub const IOC_STATUS: u32 = ioctl::<Status>(OUT, 3);
    /// EAGAIN if there is none.
    pub const IOC_TAKE_QUERY: u32 = ioctl::<Query>(OUT, 4);
    /// ENOENT unless the query has been taken and is unanswered.
    pub const IOC_ANSWER: u32 = ioctl::<Answer>(IN, 5);
    /// Kills every task. No event is queued afterwards, so the status is final.
    pub const IOC_END: u32 = ioctl::<Status>(OUT, 6);
    /// Lets go the tasks whose events have been read.
    pub const IOC_RELEASE: u32 = ioctl::<()>(0, 7);
    /// Applies to tasks that enter later. Probes count up from 0. ENOSPC after `MAX_PROBES`.
    pub const IOC_ADD_PROBE: u32 = ioctl::<Probe>(IN, 8);
    /// Adds to the failures that are reported as `ACTION_RETURN`. A task waits after each.
    pub const IOC_WATCH: u32 = ioctl::<Failures>(IN, 9);

    /// Make private, file-backed, executable mappings execute-only.
    pub const CREATE_EXECUTE_ONLY: u32 = 1 << 0;
    /// A task waits after a call that is denied, logged or fatal: 256 times at once and then 100 times
    /// a second. Without this, that holds for `socket` alone, and other calls that differ only in
    /// their arguments may share an event.
    pub const CREATE_INSPECT: u32 = 1 << 1;
    /// Report allowed calls, results, signals and faults too. A task waits after each, without limit.
    pub const CREATE_TRACE: u32 = 1 << 2;
    /// Let programs run on a spare vCPU while their tasks stay in Linux.
    pub const CREATE_HOTCALLS: u32 = 1 << 3;

    /// Stay unconfined until an exec succeeds; the new image is confined from its first instruction.
    pub const ENTER_ON_EXEC: u32 = 1 << 0;
    /// Enter although unconfined threads share the address space, which the confined one can then
    /// overwrite. EINVAL with an execute-only sandbox, whose code those threads could not run.
    pub const ENTER_SHARED_MEMORY: u32 = 1 << 1;
    /// With `ENTER_ON_EXEC`: the module's access checks apply at once. It is for an enclave's server,
    /// which stays at VMPL1 and never execs.
    pub const ENTER_CHECKED: u32 = 1 << 2;

    pub const PROTECTION_OFF: u32 = 0;
    /// Only a protection key guards the code: the hardware refuses execute without read.
    pub const PROTECTION_KEYS: u32 = 1;
    pub const PROTECTION_RMP: u32 = 2;

    pub const ACTION_LOG: u16 = 1;
    pub const ACTION_DENY: u16 = 2;
    pub const ACTION_KILL: u16 = 3;
    /// No syscall, but a read of protected code, which failed.
    ///
    /// `args` are the address, its file and offset, then the reading instruction's address, file and
    /// offset. Files are [`Query::file`] numbers, or zero. `number` is `READER_PROGRAM`, or the
    /// syscall in which Linux read for the program.
    pub const ACTION_VIOLATION: u16 = 4;
    pub const READER_PROGRAM: u32 = u32::MAX;
    /// Linux is about to run the call.
    pub const ACTION_ALLOW: u16 = 5;
    /// The call has returned `result`, which may be one of Linux's codes for a restart. A new task
    /// returns from a call that it never made, and `rt_sigreturn` as number -1. An exec that has
    /// succeeded has lost its `args`.
    pub const ACTION_RETURN: u16 = 6;
    /// Signal `number` is being delivered. `args` are `si_code`, the first eight bytes of the siginfo's
    /// union (an address, or a pid and a uid), and the handler.
    pub const ACTION_SIGNAL: u16 = 7;
    /// Exception `number`, other than a page fault, goes to Linux. `args[0]` is its error code.
    pub const ACTION_FAULT: u16 = 8;
    /// The task has reached probe `number`, and always waits. `args` are RDI, RSI, RDX, RCX, R8 and R9.
    pub const ACTION_PROBE: u16 = 9;

    pub const EVENT_WAITING: u32 = 1 << 0;
    /// It is from an enclave, which has kept its registers to itself.
    pub const EVENT_NO_ARGUMENTS: u32 = 1 << 1;

    /// The debug registers. A tracer's own breakpoints come first, and a probe takes one for each
    /// address at which it is mapped.
    pub const MAX_PROBES: usize = 4;

    /// In [`Query::fd`]: the program may run the file, but the supervisor may not read it.
    pub const NO_FD: u32 = u32::MAX;
    /// 16 GiB of file.
    pub const MAX_ANSWER_PAGES: u32 = 1 << 22;

    /// The policy ended the sandbox.
    pub const STATUS_KILLED: u32 = 1 << 0;
    /// The limit on processor time did.
    pub const STATUS_OVER_CPU: u32 = 1 << 1;
    /// The limit on what is written to files did.
    pub const STATUS_OVER_DISK: u32 = 1 << 2;

    pub const MAX_FILTER_SIZE: u32 = 2 << 20;
    pub const MAX_POOL_PAGES: u32 = 16 << 10;

    ---

    pub struct Ticket as "vmpl_ticket" {
        pub sandbox: u64,
        pub secret: u64,
    }

    pub struct Create as "vmpl_create" {
        /// The address of the compiled policy. Only the proxy interprets it.
        pub filter: u64,
        pub filter_size: u32,
        /// `CREATE_*` bits.
        pub flags: u32,
        /// In: 2, 3, or 0 for the level with fewer sandboxes. Out: the level.
        pub level: u32,
        /// Out: a `PROTECTION_*` value.
        pub protection: u32,
        /// The size of each process's memory pool, or 0 for none.
        pub pool_pages: u32,
        pub reserved: u32,
        /// Of all tasks together, or 0 for no limit.
        pub cpu_limit_ns: u64,
        /// The bytes that they may write to files, or 0 for no limit.
        pub disk_limit: u64,
        /// Out.
        pub ticket: Ticket,
    }

    pub struct Enter as "vmpl_enter" {
        pub ticket: Ticket,
        /// `ENTER_*` bits.
        pub flags: u32,
        pub reserved: u32,
    }

    pub struct Status as "vmpl_status" {
        /// Tasks in the sandbox that have not begun to exit, with those that enter on exec.
        pub tasks: u32,
        /// At most one `STATUS_*` bit.
        pub flags: u32,
        /// Events lost because the queue was full. The one that kills is never lost.
        pub dropped_events: u64,
        /// The processor time of all its tasks, since they entered.
        pub cpu_ns: u64,
    }

    pub struct Query as "vmpl_query" {
        /// Names the file, as it is now, for the life of the sandbox. Never zero.
        pub file: u32,
        /// A new read-only descriptor for it, closed on exec, or `NO_FD`.
        pub fd: u32,
    }

    pub struct Answer as "vmpl_answer" {
        /// The address of a bitmap: bit `n % 8` of byte `n / 8` leaves page `n` of the file readable.
        pub readable: u64,
        /// The number of bits. Later pages are protected.
        pub pages: u32,
        pub file: u32,
    }

    pub struct Probe as "vmpl_probe" {
        /// Of an instruction, in the file.
        pub offset: u64,
        pub fd: u32,
        pub reserved: u32,
    }

    /// Any of these calls ending with any of these errnos. Bit `n` stands for number `n`.
    pub struct Failures as "vmpl_failures" {
        pub calls: [u64; 8],
        pub errnos: u64,
    }

    /// A syscall that the policy logged, denied or killed for, or what another `ACTION_*` describes.
    pub struct Event as "vmpl_event" {
        pub args: [u64; 6],
        /// The task's instruction pointer: for a syscall, just behind it.
        pub ip: u64,
        /// For `ACTION_RETURN`. For a call that the proxy judged, the task's stack pointer.
        pub result: u64,
        pub number: u32,
        /// The compiled policy's own name for what decided.
        pub rule: u32,
        /// The thread, in the supervisor's PID namespace.
        pub tid: u32,
        /// How often it happened: at least once.
        pub count: u32,
        /// `EVENT_*` bits.
        pub flags: u32,
        /// An `ACTION_*` value.
        pub action: u16,
        pub errno: u16,
    }
}
