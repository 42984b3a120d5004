//! The input as all that a program does: syscalls, touches of memory, exceptions, and time that passes.

use enclave_kernel::Next;
use linux_raw_sys::general::{AT_FDCWD, O_CREAT, O_RDWR};
use syscalls::x86_64::Sysno::{self, *};
use vmpl_bare_metal::exception::{Exception, Stop};

use super::choices::Choices;
use super::without_leaks;
use crate::elf::{CODE, DATA, DATA_SIZE, ENTRY};
use crate::{Enclave, Setup};

const MAX_ACTIONS: usize = 200;
/// Nothing is mapped here at first.
const FREE: u64 = 0x1000_0000;

#[rustfmt::skip]
const PATHS: [&str; 24] = [
    "", ".", "..", "/", "a", "b", "d", "d/a", "d/d", "file", "/program", "/tmp", "/tmp/a", "/tmp/b",
    "/tmp/d", "/tmp/d/d", "/dev/shm/a", "/dev/null", "/proc/self", "/proc/self/maps",
    "/proc/self/stat", "/proc/self/status", "/proc/self/fd", "/proc/self/fd/3",
];

/// Each letter is the kind of one argument. See [`argument`].
#[rustfmt::skip]
const CALLS: &[(&str, &[Sysno])] = &[
    ("", &[fork, vfork, setsid, sched_yield, rt_sigreturn, pause]),
    ("fwl", &[read, write]),
    ("rwln", &[read, write, pread64, pwrite64]),
    ("dwl", &[getdents64, fchdir]),
    ("rvsn00", &[readv, writev, preadv, pwritev, preadv2, pwritev2]),
    ("fvs", &[readv, writev]),
    ("rns", &[lseek, ftruncate, fchmod, flock]),
    ("ks", &[listen, shutdown]),
    ("rsnn", &[fallocate]),
    ("frTl", &[sendfile]),
    ("rTrTl0", &[copy_file_range]),
    ("ffs", &[close, dup, dup2, dup3, fsync, fchdir, close_range]),
    ("rcT", &[fcntl]),
    ("fIw", &[ioctl]),
    ("fcn", &[fcntl]),
    ("pon", &[open, open, open, mkdir, mknod, chmod, access, memfd_create]),
    ("dpon", &[openat]),
    ("pn", &[unlink, rmdir, chdir, truncate]),
    ("pp", &[rename, link, symlink]),
    ("dpdps", &[renameat2, linkat]),
    ("pwl", &[stat, lstat, readlink, statfs]),
    ("dpT0", &[utimensat, newfstatat]),
    ("p00", &[execve]),
    ("pww", &[execve]),
    ("T0", &[pipe2, nanosleep, sigaltstack]),
    ("s0", &[eventfd2, epoll_create1, timerfd_create, alarm]),
    ("esfw", &[epoll_ctl]),
    ("ewss", &[epoll_wait]),
    ("tsTw", &[timerfd_settime]),
    ("wss", &[poll]),
    ("cwwwT", &[select, pselect6]),
    ("sTw", &[setitimer]),
    ("s0w", &[timer_create]),
    ("cT", &[setrlimit]),
    ("ssTw", &[timer_settime, clock_nanosleep]),
    ("uu0w", &[socket, socketpair]),
    ("kAN", &[bind, connect]),
    ("kwT", &[accept, getsockname, getpeername]),
    ("kwlsAN", &[sendto]),
    ("kwlswT", &[recvfrom]),
    ("kmss", &[sendmsg, recvmsg, sendmmsg, recvmmsg]),
    ("kucw8", &[setsockopt]),
    ("kucwT", &[getsockopt]),
    ("alsMrl", &[mmap, mmap, mmap]),
    ("als", &[munmap, mprotect, mprotect, msync, brk]),
    ("alc", &[madvise]),
    ("alw", &[mincore]),
    ("allsa", &[mremap, mremap]),
    ("Cwwwn", &[clone, clone]),
    ("wl", &[clone3, set_robust_list, set_tid_address, rseq]),
    ("s", &[exit]),
    ("iws0", &[wait4]),
    ("ic", &[kill, tkill, pidfd_open]),
    ("ii", &[setpgid]),
    ("wcsTwn", &[futex]),
    ("chw8", &[rt_sigaction, rt_sigaction]),
    ("sww8", &[rt_sigprocmask]),
    ("www8", &[rt_sigtimedwait]),
    ("nw80", &[signalfd4]),
    ("cn", &[prctl, arch_prctl]),
];

fn address(choices: &mut Choices) -> u64 {
    match choices.below(8) {
        0 => choices.number(),
        1 => choices.pick(&[0, CODE, DATA + DATA_SIZE, DATA + DATA_SIZE - 4]),
        _ => FREE + 4096 * choices.below(8),
    }
}

fn argument(kind: char, enclave: &mut Enclave, choices: &mut Choices) -> u64 {
    if choices.byte() >= 248 {
        return choices.number();
    }
    let mut next = |kind| argument(kind, enclave, choices);
    match kind {
        // A vector of buffers.
        'v' => {
            let vector = [(); 4].map(|()| [next('w'), next('l')]);
            enclave.put(&vector)
        }
        // A message, which passes a descriptor.
        'm' => {
            let (vector, rights) = (next('v'), [20, 1 << 32 | 1, next('f')]);
            let control = enclave.put(&rights);
            enclave.put(&[0, 0, vector, choices.below(3), control, 24, 0, 0])
        }
        // A signal's handler, with a restorer.
        'h' => enclave.put(&[ENTRY, choices.number() | 0x400_0000, ENTRY, 0]),
        // Memory that holds some numbers.
        'w' => match choices.below(8) {
            0 => 0,
            1 => address(choices),
            _ => enclave.put(&[(); 4].map(|()| choices.number())),
        },
        'A' => enclave.put(&[choices.pick(&[1, 2, 10]), 0, choices.byte() % 3, b'a', 0, 0]),
        'p' => enclave.text(choices.pick(&PATHS)),
        'a' => address(choices),
        // Memory that holds small ones, such as times.
        'T' => enclave.put(&[(); 4].map(|()| choices.pick(&[0u64, 0, 1, 2, 16, 4096]))),
        // Any descriptor, and those that `furnish` has given each kind.
        'f' => choices.below(18),
        'r' => choices.pick(&[2, 3, 2, 3, 14, 15]),
        'd' => choices.pick(&[4, 4, AT_FDCWD.cast_unsigned().into(), 14]),
        'k' => choices.pick(&[7, 8, 9, 12, 13, 14, 15]),
        'e' => choices.pick(&[10, 10, 14]),
        't' => choices.pick(&[11, 11, 14]),
        'I' => 0x5400 + choices.below(0x60),
        'N' => choices.pick(&[2, 5, 16, 28]),
        'u' => choices.pick(&[1, 1, 2, 5]),
        'i' => choices.pick(&[0, u64::MAX, 100, 101, 102, 103]),
        'l' => choices.pick(&[0, 1, 8, 16, 32, 88, 4096, 4096, 8192, 16384, 100_000]),
        'o' => choices.pick(&[
            0, 1, 2, 0o102, 0o1102, 0o2101, 0o4002, 0o200000, 0o10000000, 0o20200002, 0o10666,
        ]),
        'M' => choices.pick(&[0x1, 0x2, 0x11, 0x12, 0x21, 0x22, 0x31, 0x32, 0x132, 0x4032]),
        'C' => choices.pick(&[
            17, 0x111, 0x411, 0x1011, 0x4111, 0x1_0f00, 0x3d_0f00, 0x120_0011,
        ]),
        'c' => choices.below(40),
        's' => choices.below(4),
        '0' => 0,
        '8' => 8,
        _ => choices.number(),
    }
}

/// Makes one syscall, unless the thread dies while it writes the arguments.
pub(super) fn call(enclave: &mut Enclave, choices: &mut Choices) {
    let (kinds, call) = match choices.byte() {
        ..224 => {
            let (kinds, calls) = choices.pick(CALLS);
            (kinds.chars().collect(), choices.pick(calls))
        }
        _ => {
            let call = Sysno::new(usize::from(choices.byte()) * 2 + choices.below(2) as usize);
            let kinds = [(); 6].map(|()| choices.pick(&['f', 'w', 'p', 's', 'n', 'i']));
            (Vec::from(kinds), call.unwrap_or(getpid))
        }
    };
    let arguments = Vec::from_iter(kinds.into_iter().map(|it| argument(it, enclave, choices)));
    if enclave.next == Next::Run {
        enclave.enter(call, &arguments);
    }
}

/// Opens one descriptor of each kind. A second thread goes on while the first one waits.
fn furnish(enclave: &mut Enclave) {
    let (room, create) = (enclave.put(&0u64), (O_RDWR | O_CREAT).into());
    for (path, flags) in [("file", create), ("/tmp/a", create), (".", 0)] {
        let path = enclave.text(path);
        enclave.call(open, &[path, flags, 0o777]).unwrap();
    }
    let calls: [(_, &[u64]); _] = [
        (pipe, &[room]),
        (socketpair, &[1, 1, 0, room]),
        (socket, &[2, 1]),
        (epoll_create1, &[]),
        (timerfd_create, &[1]),
        (socket, &[1, 1]),
        (socket, &[1, 2]),
        (mmap, &[FREE, 4 * 4096, 3, 0x32]),
        (clone, &[0x1_0f00]),
    ];
    for (call, arguments) in calls {
        enclave.call(call, arguments).unwrap();
    }
}

pub fn run(input: &[u8]) {
    without_leaks(|| {
        let mut setup = Setup::default().file("/out/file", &[7; 10_000]);
        setup.memory = 8 << 20;
        let (mut enclave, mut choices) = (setup.start(), Choices(input));
        furnish(&mut enclave);
        for _ in 0..MAX_ACTIONS {
            match (enclave.next, choices.byte()) {
                _ if choices.0.is_empty() => break,
                (Next::Idle(Some(left)), _) => _ = enclave.pass(left.min(1 << 60).cast_signed()),
                (Next::Run, ..224) => call(&mut enclave, &mut choices),
                (Next::Run, 224..232) => _ = enclave.write(FREE + 4096 * choices.below(4), input),
                (Next::Run, 232) => _ = enclave.read(address(&mut choices), 8),
                (Next::Run, 233) => enclave.regs.rsp = argument('w', &mut enclave, &mut choices),
                (Next::Run, 234) => {
                    enclave.step(Some(Stop::Exception(Exception {
                        vector: choices.byte() % 32,
                        error_code: choices.byte().into(),
                        address: address(&mut choices),
                    })));
                }
                (Next::Run, _) => _ = enclave.pass(choices.number().cast_signed() >> 4),
                _ => break,
            }
        }
        enclave
    });
}
