//! What `[files]` and `[net]` are asked when a call runs: the files and ports that it uses.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use libc::AT_FDCWD;
use serde::Serialize;
pub use vmpl_outside::FileOp;
use vmpl_policy::{Call, real_address};
use vmpl_process::executable::Executable;

use super::address::Address;
use super::task::Task;
use super::text::path_as_unicode;
use super::tree;

/// A script's interpreter may be a script. Linux follows five, and then comes the ELF loader.
const MAX_INTERPRETERS: usize = 6;
/// `FS_IOC_FSSETXATTR`, and two more ioctls that change a file's attributes.
const CHANGE_ATTRIBUTES: [u64; 3] = [0x401c_5820, libc::FS_IOC_SETFLAGS, libc::FS_IOC_SETVERSION];

#[derive(Clone, Debug, PartialEq)]
pub enum Use {
    File(FileOp, PathBuf),
    Connect(Peer),
    Bind(u16),
    Udp(Peer),
    /// With 0 where the call has no port.
    UdpBind(u16),
    /// Asks DNS for it. It is printable.
    Name(String),
    /// Reaches a Unix socket by its path, or by `@` and its abstract name.
    Unix(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peer {
    /// `None` in a refusal that it has no bearing on.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl From<SocketAddr> for Peer {
    fn from(given: SocketAddr) -> Self {
        Self {
            address: Some(real_address(given.ip())),
            port: given.port(),
        }
    }
}

/// A use of the network, as the log and the report have it.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Socket {
    protocol: &'static str,
    address: Option<IpAddr>,
    port: Option<u16>,
    path: Option<String>,
    name: Option<String>,
}

impl Use {
    pub fn without_address(&self) -> Self {
        match *self {
            Self::Connect(peer) => Self::Connect(Peer {
                address: None,
                ..peer
            }),
            Self::Udp(peer) => Self::Udp(Peer {
                address: None,
                ..peer
            }),
            ref other => other.clone(),
        }
    }

    pub fn socket(&self) -> Socket {
        let of = |protocol, address, port| Socket {
            protocol,
            address,
            port,
            ..Socket::default()
        };
        let unless_zero = |port| Some(port).filter(|&it| it != 0);
        match *self {
            Self::Connect(peer) => of("tcp", peer.address, Some(peer.port)),
            Self::Bind(port) => of("tcp", None, Some(port)),
            Self::Udp(peer) => of("udp", peer.address, unless_zero(peer.port)),
            Self::UdpBind(port) => of("udp", None, unless_zero(port)),
            Self::Name(ref name) => Socket {
                name: Some(name.clone()),
                ..of("dns", None, None)
            },
            Self::Unix(ref path) | Self::File(_, ref path) => Socket {
                path: Some(path_as_unicode(path)),
                ..of("unix", None, None)
            },
        }
    }
}

/// Where a call has the name of a file.
#[derive(Clone, Copy)]
enum Name {
    /// In this argument.
    Path(usize),
    /// In the argument after this one, which is the directory to start from.
    At(usize),
    /// Nowhere: the first argument is a descriptor.
    Descriptor,
}

/// Whether a link at the end of a path is followed.
#[derive(Clone, Copy)]
enum Follow {
    Yes,
    No,
    /// Unless this argument has `AT_SYMLINK_NOFOLLOW`.
    Unless(usize),
    /// If this argument has `AT_SYMLINK_FOLLOW`.
    If(usize),
}

/// How a call uses files or ports.
#[derive(Clone, Copy)]
enum Shape {
    /// With the argument that has the flags.
    Open(Name, usize),
    OpenWith(i32),
    OpenHow,
    Queue,
    One(FileOp, Name, Follow),
    /// Does the op with the first, and creates the second.
    Two(FileOp, Name, Follow, Name),
    Control,
    Bind,
    Listen,
    Connect,
    SendTo,
    SendMessage,
    Option,
}

fn shape(call: Call) -> Option<Shape> {
    use FileOp::{Attributes, Create, Execute, Link, Remove};
    use Follow::{If, No, Unless, Yes};
    use Name::{At, Descriptor, Path};
    use Shape::{One, Two};
    Some(match call.name() {
        "open" => Shape::Open(Path(0), 1),
        "openat" => Shape::Open(At(0), 2),
        "openat2" => Shape::OpenHow,
        "creat" => Shape::OpenWith(libc::O_CREAT | libc::O_WRONLY),
        "truncate" => Shape::OpenWith(libc::O_WRONLY),
        "mq_open" => Shape::Queue,
        "mkdir" | "mknod" => One(Create, Path(0), No),
        "mkdirat" | "mknodat" => One(Create, At(0), No),
        "symlink" => One(Create, Path(1), No),
        "symlinkat" => One(Create, At(1), No),
        "unlink" | "rmdir" => One(Remove, Path(0), No),
        "unlinkat" => One(Remove, At(0), No),
        "rename" => Two(Remove, Path(0), No, Path(1)),
        "renameat" | "renameat2" => Two(Remove, At(0), No, At(2)),
        "link" => Two(Link, Path(0), No, Path(1)),
        "linkat" => Two(Link, At(0), If(4), At(2)),
        "execve" => One(Execute, Path(0), Yes),
        "execveat" => One(Execute, At(0), Yes),
        "chmod" | "chown" | "utime" | "utimes" | "setxattr" | "removexattr" => {
            One(Attributes, Path(0), Yes)
        }
        "lchown" | "lsetxattr" | "lremovexattr" => One(Attributes, Path(0), No),
        "fchmod" | "fchown" | "fsetxattr" | "fremovexattr" => One(Attributes, Descriptor, Yes),
        "fchmodat" | "futimesat" => One(Attributes, At(0), Yes),
        "fchmodat2" | "utimensat" => One(Attributes, At(0), Unless(3)),
        "fchownat" => One(Attributes, At(0), Unless(4)),
        "ioctl" => Shape::Control,
        "bind" => Shape::Bind,
        "listen" => Shape::Listen,
        "connect" => Shape::Connect,
        "sendto" => Shape::SendTo,
        "sendmsg" | "sendmmsg" => Shape::SendMessage,
        "setsockopt" => Shape::Option,
        _ => return None,
    })
}

/// The calls that can use a file or a port.
pub fn calls() -> impl Iterator<Item = Call> {
    Call::all().filter(|&call| shape(call).is_some())
}

/// Call it before Linux runs the call, or after it has failed: a new file looks like an old one.
/// `None` if the task cannot be examined.
pub fn of_call(task: &Task, call: Call, args: &[u64; 6]) -> Option<Vec<Use>> {
    match shape(call) {
        Some(shape) => task.examine(|| of_shape(task, shape, args)),
        None => Some(Vec::new()),
    }
}

fn of_shape(task: &Task, shape: Shape, args: &[u64; 6]) -> Vec<Use> {
    let int = |at: usize| (args[at] as u32).cast_signed();
    let resolve = |name, follow| {
        let (dirfd, path) = match name {
            Name::Path(at) => (AT_FDCWD, task.path(args[at])?),
            // Without a path, `utimensat` means the descriptor itself.
            Name::At(at) if args[at + 1] == 0 => (int(at), PathBuf::new()),
            Name::At(at) => (int(at), task.path(args[at + 1])?),
            Name::Descriptor => (int(0), PathBuf::new()),
        };
        task.resolve(dirfd, &path, follow)
    };
    let follows = |follow| match follow {
        Follow::Yes => true,
        Follow::No => false,
        Follow::Unless(at) => int(at) & libc::AT_SYMLINK_NOFOLLOW == 0,
        Follow::If(at) => int(at) & libc::AT_SYMLINK_FOLLOW != 0,
    };
    let one = |op, name, follow| Some(Use::File(op, resolve(name, follows(follow))?));
    let open = |name, flags: i32| {
        let is_new = flags & libc::O_CREAT != 0 && flags & libc::O_EXCL != 0;
        let path = resolve(name, flags & libc::O_NOFOLLOW == 0 && !is_new)?;
        Some(Use::File(op_of_open(&path, flags)?, path))
    };
    let reach = |address, size| socket(task, int(0), Address::read(task, address, size), shape);
    let only = match shape {
        Shape::Open(name, flags) => open(name, int(flags)),
        Shape::OpenWith(flags) => open(Name::Path(0), flags),
        Shape::OpenHow => {
            let how = task.words(args[2]);
            how.and_then(|[flags]| open(Name::At(0), (flags as u32).cast_signed()))
        }
        Shape::Queue => Some(Use::File(FileOp::Write, "/dev/mqueue".into())),
        Shape::One(FileOp::Execute, name, _) => {
            return resolve(name, true).map_or(Vec::new(), |path| of_exec(task, path));
        }
        Shape::One(op, name, follow) => one(op, name, follow),
        Shape::Two(op, old, follow, new) => {
            let both = [one(op, old, follow), one(FileOp::Create, new, Follow::No)];
            return both.into_iter().flatten().collect();
        }
        Shape::Control if CHANGE_ATTRIBUTES.contains(&(args[1] as u32).into()) => {
            one(FileOp::Attributes, Name::Descriptor, Follow::Yes)
        }
        Shape::Control => control(task, int(0), args[1]),
        Shape::Bind | Shape::Connect => reach(args[1], args[2]),
        // Linux picks a port for a socket that has none.
        Shape::Listen => {
            let is_tcp = task
                .protocol(int(0))
                .is_some_and(|it| it.starts_with("TCP"));
            (is_tcp && task.is_unbound(int(0)) != Some(false)).then_some(Use::Bind(0))
        }
        Shape::Option => {
            let is_udp = || {
                task.protocol(int(0))
                    .is_some_and(|it| it.starts_with("UDP"))
            };
            (int(1) != libc::SOL_SOCKET && is_udp()).then_some(Use::UdpBind(0))
        }
        Shape::SendTo => reach(args[4], args[5]),
        Shape::SendMessage => (task.words(args[1])).and_then(|[name, size]| reach(name, size)),
    };
    Vec::from_iter(only)
}

fn op_of_open(path: &Path, flags: i32) -> Option<FileOp> {
    let found = tree::symlink_metadata(path);
    let writes = flags & libc::O_ACCMODE != libc::O_RDONLY || flags & libc::O_TRUNC != 0;
    match found {
        _ if flags & libc::O_PATH != 0 => None,
        Err(_) if flags & libc::O_CREAT != 0 => Some(FileOp::Create),
        Ok(found) if writes && found.is_dir() => Some(FileOp::Scratch),
        _ if writes => Some(FileOp::Write),
        Ok(found) if found.is_dir() => Some(FileOp::List),
        _ => Some(FileOp::Read),
    }
}

/// Landlock judges the ioctls of a device that was opened in the sandbox, but for these four.
fn control(task: &Task, fd: i32, command: u64) -> Option<Use> {
    let is_free = [libc::FIOCLEX, libc::FIONCLEX, libc::FIONBIO, libc::FIOASYNC];
    let path = task.descriptor(fd).filter(|it| it.starts_with("/dev"))?;
    let supervisor = Task::gone_on(std::process::id());
    let is_inherited = (0..=2).any(|fd| supervisor.descriptor(fd).as_ref() == Some(&path));
    let is_device = tree::metadata(&path).ok()?.file_type().is_char_device();
    let is_judged = is_device && !is_inherited && !is_free.contains(&(command as u32).into());
    is_judged.then_some(Use::File(FileOp::Write, path))
}

fn socket(task: &Task, fd: i32, address: Option<Address>, shape: Shape) -> Option<Use> {
    let is = |protocol| task.protocol(fd).is_some_and(|it| it.starts_with(protocol));
    match (address?, shape) {
        (Address::Inet(address), Shape::Bind) if is("UDP") => Some(Use::UdpBind(address.port())),
        (Address::Inet(address), _) if is("UDP") => Some(Use::Udp(address.into())),
        (Address::Inet(address), Shape::Bind) if is("TCP") => Some(Use::Bind(address.port())),
        (Address::Inet(address), Shape::Connect) if is("TCP") => Some(Use::Connect(address.into())),
        (Address::Unix(name), _) if name.first().is_some_and(|&byte| byte != 0) => {
            let binds = matches!(shape, Shape::Bind);
            let path = task.resolve(AT_FDCWD, OsStr::from_bytes(&name).as_ref(), !binds)?;
            Some(match binds {
                true => Use::File(FileOp::Create, path),
                false => Use::Unix(path),
            })
        }
        (Address::Unix(_), Shape::Bind) => None,
        (Address::Unix(mut name), _) => {
            *name.first_mut()? = b'@';
            Some(Use::Unix(OsStr::from_bytes(&name).into()))
        }
        _ => None,
    }
}

/// The file at `path`, and the interpreters that Linux starts for it.
pub fn of_exec(task: &Task, path: PathBuf) -> Vec<Use> {
    let next = |path: &PathBuf| match tree::is_remote() {
        // From our questions, a worker would learn the first line of a file that it may not read.
        true => tree::route(&interpreter(path)?).map(|it| it.end),
        false => task.resolve(AT_FDCWD, &interpreter(path)?, true),
    };
    let chain = std::iter::successors(Some(path), next).take(1 + MAX_INTERPRETERS);
    chain.map(|path| Use::File(FileOp::Execute, path)).collect()
}

fn interpreter(path: &Path) -> Option<PathBuf> {
    Executable::new(open_regular(path)?)?.interpreter()
}

/// Opening a FIFO or a device could block, or do something. So could breaking a lease.
pub fn open_regular(path: &Path) -> Option<File> {
    let handle = tree::open(path).ok()?;
    let is_program = |it: fs::Metadata| it.is_file() && it.len() > 0;
    handle.metadata().is_ok_and(is_program).then_some(())?;
    let same = format!("/proc/self/fd/{}", handle.as_raw_fd());
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(same)
        .ok()
}

#[cfg(test)]
mod tests {
    use super::super::task::tests::{address, this_task};
    use super::*;

    #[test]
    fn an_open_is_what_its_flags_and_the_file_make_it() {
        use libc::{O_CREAT, O_PATH, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY};
        for (path, flags, op) in [
            ("/etc/passwd", O_RDONLY, Some(FileOp::Read)),
            ("/etc", O_RDONLY, Some(FileOp::List)),
            ("/etc/passwd", O_RDWR, Some(FileOp::Write)),
            ("/etc/passwd", O_TRUNC, Some(FileOp::Write)),
            ("/etc/passwd", O_CREAT | O_WRONLY, Some(FileOp::Write)),
            ("/etc/no such file", O_CREAT, Some(FileOp::Create)),
            ("/etc", libc::O_TMPFILE | O_RDWR, Some(FileOp::Scratch)),
            ("/etc/passwd", O_PATH, None),
        ] {
            assert_eq!(op_of_open(path.as_ref(), flags), op, "{path} {flags}");
        }
    }

    #[test]
    fn running_a_script_runs_its_interpreter_and_the_loader() {
        let directory = tempfile::tempdir().unwrap();
        let script = directory.path().join("script");
        fs::write(&script, "#! /bin/sh -e\n").unwrap();
        let chain = [
            &script,
            Path::new("/bin/sh"),
            "/lib64/ld-linux-x86-64.so.2".as_ref(),
        ];
        let chain = chain.map(|path| Use::File(FileOp::Execute, path.canonicalize().unwrap()));
        let name = std::ffi::CString::new(script.as_os_str().as_bytes()).unwrap();
        let (call, args) = (Call::from_name("execve").unwrap(), [address(&*name); 6]);
        assert_eq!(of_call(&this_task(), call, &args).unwrap(), chain);
    }

    #[test]
    fn each_way_to_change_attributes_finds_its_file() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        let (file, link) = (top.join("file"), top.join("link"));
        std::os::unix::fs::symlink(&file, &link).unwrap();
        let open = [File::create(&file).unwrap(), File::open(&top).unwrap()];
        let [fd, dirfd] = [0, 1].map(|at| open[at].as_raw_fd().cast_unsigned().into());
        let full = std::ffi::CString::new(link.as_os_str().as_bytes()).unwrap();
        let (full, name) = (address(&*full), address(c"link"));
        let stay = libc::AT_SYMLINK_NOFOLLOW as u64;
        for (call, args, path) in [
            ("chmod", [full, 0, 0, 0, 0, 0], &file),
            ("lsetxattr", [full, 0, 0, 0, 0, 0], &link),
            ("fchown", [fd, 0, 0, 0, 0, 0], &file),
            ("fchmodat", [dirfd, name, 0, stay, 0, 0], &file),
            ("fchownat", [dirfd, name, 0, 0, stay, 0], &link),
            ("utimensat", [dirfd, name, 0, stay, 0, 0], &link),
            ("utimensat", [fd, 0, 0, 0, 0, 0], &file),
            ("ioctl", [fd, libc::FS_IOC_SETFLAGS, 0, 0, 0, 0], &file),
        ] {
            let uses = of_call(&this_task(), Call::from_name(call).unwrap(), &args);
            let expected = vec![Use::File(FileOp::Attributes, path.clone())];
            assert_eq!(uses, Some(expected), "{call}");
        }
    }

    #[test]
    fn a_use_that_cannot_be_seen_differs_from_none() {
        let of = |task, name, args| of_call(&task, Call::from_name(name).unwrap(), &[args; 6]);
        let gone_on = || Task::gone_on(std::process::id());
        assert_eq!(of(this_task(), "mkdir", 8), None);
        assert_eq!(of(gone_on(), "fchmod", 0), None);
        assert_eq!(of(Task::waiting(u32::MAX), "fchmod", 0), None);
        assert_eq!(of(gone_on(), "getpid", 0), Some(Vec::new()));
        assert_eq!(of(this_task(), "sendto", 0), Some(Vec::new()));
    }

    #[test]
    fn a_fifo_is_not_opened() {
        let directory = tempfile::tempdir().unwrap();
        let fifo = directory.path().join("fifo");
        rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
        assert!(open_regular(&fifo).is_none());
    }
}
