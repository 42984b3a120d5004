//! Recognizes what libraries merely try. Programs go on without it, so it earns no advice.
//!
//! A program can dress anything up as one of these. That changes no verdict, and the log has it.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::{AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, SOCK_CLOEXEC, SOCK_DGRAM};
use memchr::memmem;
use vmpl_abi::device::Event;

use super::task::Task;
use super::uses::{FileOp, Use, open_regular};

/// Files and directories that are read for settings which have defaults. `*` is any process.
#[rustfmt::skip]
const OPTIONAL: &[&str] = &[
    // The loader.
    "/etc/ld.so.cache", "/etc/ld.so.preload",
    // Languages, time zones and terminals.
    "/etc/locale.alias", "/usr/lib/locale", "/usr/share/locale", "/usr/share/locale-langpack",
    "/usr/lib/x86_64-linux-gnu/gconv", "/usr/lib64/gconv", "/etc/localtime", "/etc/timezone",
    "/usr/share/zoneinfo", "/etc/inputrc", "/etc/terminfo",
    // How to look names up.
    "/etc/nsswitch.conf", "/etc/host.conf", "/etc/gai.conf", "/etc/resolv.conf",
    // Cryptographic libraries, and libselinux.
    "/etc/ssl/openssl.cnf", "/etc/gnutls/config", "/etc/gcrypt", "/proc/sys/crypto",
    "/etc/selinux/config", "/proc/filesystems", "/proc/*/mounts",
    // Runtimes size their heaps, stacks and pools of threads by these.
    "/proc/*/maps", "/proc/*/cgroup", "/proc/*/mountinfo", "/proc/*/auxv", "/proc/cgroups",
    "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/version_signature",
    "/proc/sys/vm/overcommit_memory", "/proc/sys/kernel/ngroups_max", "/proc/sys/net/core/somaxconn",
    "/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/fs/cgroup",
    "/sys/kernel/mm/transparent_hugepage",
];
/// Shells and runtimes have libc look their user up in these. A program that opens one means to.
const ACCOUNTS: [&str; 2] = ["/etc/passwd", "/etc/group"];
/// A static program that has this holds libc's code for looking up names. The compiler keeps the
/// path in pieces of 16 bytes.
const NSCD_SOCKET: &[u8] = b"/var/run/nscd/so";
const MAX_SEARCHED: u64 = 64 << 20;

/// Whether the use, which the call of `event` makes, is one of those.
pub fn is_harmless(task: &Task, event: &Event, used: &Use) -> bool {
    let is_open = i64::from(event.number) == libc::SYS_open;
    let [name, flags] = [1, 2].map(|at| event.args[at - usize::from(is_open)]);
    let (op, path) = match used {
        Use::File(op, path) => (op, path),
        Use::Udp(_) if i64::from(event.number) == libc::SYS_connect => {
            return is_sorting_addresses(task, event.args[1]);
        }
        // Servers ask who their clients are, for their logs.
        Use::Name(name) => return name.ends_with(".in-addr.arpa") || name.ends_with(".ip6.arpa"),
        Use::Unix(path) => return path.ends_with("run/nscd/socket"),
        _ => return false,
    };
    let is = |names: &[&str]| names.iter().any(|it| path == Path::new(it));
    let is_tried = match op {
        FileOp::Read if is(&ACCOUNTS) => task.mapped_at(name).is_some_and(|it| is_libc(&it.0)),
        FileOp::Read | FileOp::List => OPTIONAL.iter().any(|it| is_beneath(path, it)),
        // bash asks whether it has a terminal.
        FileOp::Write => is(&["/dev/tty"]) && flags & libc::O_NONBLOCK as u64 != 0,
        // Python caches what it has compiled, and `git status` what it has found.
        FileOp::Create => {
            path.iter().any(|it| it == "__pycache__")
                || path.ends_with(".git/index.lock") && only_looks(&task.command())
        }
        _ => false,
    };
    // What the command line names is wanted.
    let is_named = |name: PathBuf| memmem::find(&task.command(), name.as_os_str().as_bytes());
    let name = || task.path(name).filter(|name| name.is_absolute());
    is_tried && name().and_then(is_named).is_none()
}

/// Whether git, with this command line, does its job without writing the index.
fn only_looks(command: &[u8]) -> bool {
    let mut words = command.split(|&byte| byte == 0);
    words.any(|word| matches!(word, b"status" | b"diff" | b"describe"))
}

fn is_beneath(path: &Path, pattern: &str) -> bool {
    let mut names = path.iter();
    let mut wanted = Path::new(pattern).iter();
    wanted.all(|it| names.next().is_some_and(|name| it == "*" || it == name))
}

fn is_libc(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().as_bytes();
    let starts = ["libc.so", "libc-", "libnss_", "ld-musl-"];
    starts.iter().any(|it| name.starts_with(it.as_bytes()))
}

/// `getaddrinfo` ranks its results by connecting a UDP socket to each, and sends nothing. Each
/// address lies just behind its `addrinfo`, which says whether the program wants UDP at all.
fn is_sorting_addresses(task: &Task, address: u64) -> bool {
    let info = task.words(address.wrapping_sub(size_of::<libc::addrinfo>() as u64));
    info.is_some_and(|[_, kind, _, own]| own == address && kind as u32 != SOCK_DGRAM as u32)
}

#[derive(Default)]
pub struct Sockets {
    /// The last program that was searched for libc's code, and whether it has that.
    searched: Option<(PathBuf, bool)>,
}

impl Sockets {
    /// If libc makes this call of `socket` unasked, what for. It completes "denied …".
    pub fn purpose(&mut self, task: &Task, event: &Event) -> Option<&'static str> {
        const NSCD: i32 = libc::SOCK_STREAM | SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        const ROUTES: i32 = libc::SOCK_RAW | SOCK_CLOEXEC;
        const RANKING: i32 = SOCK_DGRAM | SOCK_CLOEXEC;
        let [family, kind, protocol, ..] = event.args.map(|arg| (arg as u32).cast_signed());
        // Event loops ask for the first kind too, and any program for the last. So who calls decides.
        let (purpose, is_rare) = match (family, kind, protocol) {
            (AF_UNIX, NSCD, 0) => ("asking a name cache (nscd)", true),
            (AF_NETLINK, ROUTES, libc::NETLINK_ROUTE) => ("listing network interfaces", true),
            (AF_INET | AF_INET6, RANKING, 0) => ("ranking addresses", false),
            _ => return None,
        };
        let is_libcs = match caller(task, event.result) {
            Some(file) => is_libc(&file) || is_rare && self.holds_libc(file),
            None => is_rare,
        };
        is_libcs.then_some(purpose)
    }

    fn holds_libc(&mut self, file: PathBuf) -> bool {
        self.searched.take_if(|last| last.0 != file);
        let search = || {
            let mut bytes = Vec::new();
            let _ = open_regular(&file).map(|it| it.take(MAX_SEARCHED).read_to_end(&mut bytes));
            (file, memmem::find(&bytes, NSCD_SOCKET).is_some())
        };
        self.searched.get_or_insert_with(search).1
    }
}

/// The file that called libc's `socket`, which puts at most a frame pointer on the stack.
fn caller(task: &Task, stack: u64) -> Option<PathBuf> {
    let files = task.words::<2>(stack)?.into_iter();
    let mut files = files.filter_map(|word| Some(task.mapped_at(word)?.0));
    // Code that no file holds is no libc.
    Some(files.find(|it| it.is_absolute()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::super::task::tests::{address, this_task};
    use super::*;

    #[test]
    fn a_file_is_harmless_by_its_place_and_what_is_done_with_it() {
        for (op, path, expected) in [
            (FileOp::Read, "/usr/lib/locale/C.utf8/LC_CTYPE", true),
            (FileOp::Read, "/usr/lib/locales", false),
            (FileOp::Read, "/proc/7/mounts", true),
            (FileOp::Read, "/proc/7/environ", false),
            (FileOp::Read, "/etc", false),
            (FileOp::Read, "/etc/passwd", false),
            (FileOp::Write, "/etc/resolv.conf", false),
            (FileOp::Write, "/dev/tty", false),
            (FileOp::Create, "/a/__pycache__/b.pyc", true),
        ] {
            let used = Use::File(op, path.into());
            let found = is_harmless(&this_task(), &Event::new_zeroed(), &used);
            assert_eq!(found, expected, "{path}");
        }
    }

    #[test]
    fn a_socket_is_harmless_only_if_libc_asks_for_it() {
        let purpose = |kind: i32, returns_to: u64| {
            let stack = [returns_to, 0];
            let event = Event {
                args: [AF_INET, kind, 0, 0, 0, 0].map(|it| it.cast_unsigned().into()),
                result: address(&stack),
                ..Event::new_zeroed()
            };
            Sockets::default().purpose(&this_task(), &event)
        };
        let (libc, own) = (libc::getaddrinfo as *const (), caller as *const ());
        let [libc, own] = [libc, own].map(|function| function.addr() as u64);
        assert!(purpose(SOCK_DGRAM | SOCK_CLOEXEC, libc).is_some());
        assert_eq!(purpose(SOCK_DGRAM | SOCK_CLOEXEC, own), None);
        // The resolver's.
        let dns = SOCK_DGRAM | SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        assert_eq!(purpose(dns, libc), None);
    }
}
