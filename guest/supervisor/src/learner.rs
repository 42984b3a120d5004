//! For `vmpl policy learn`: writes all that the policy lacks, as a line of JSON.
//!
//! They go out at once, so that a run which is killed still leaves what it found.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use vmpl_abi::device::Event;
use vmpl_files::destinations::Sink;
use vmpl_policy::{Call, Origin, Policy};
use vmpl_wire::learned::{Entry, FileUse, Finding, Guest, Key, MAX_SIZE, Named, Op, Widened};

use super::incident::Verdict;
use super::json::push_line;
use super::task::Task;
use super::tree;
use super::uses::FileOp;

/// How far beneath what the run has made a path still matters, as in `.local/share/NAME/FILE`. An
/// installer makes more files than there is room for.
const DEPTH_IN_MADE: usize = 3;

pub struct Learner {
    file: Sink,
    known: BTreeSet<Finding>,
    text: Vec<u8>,
    flushed: usize,
    learns_names: bool,
    /// Entries for which there was no room.
    pub dropped: u64,
}

impl Learner {
    pub fn new(file: Sink, learns_names: bool, program: Option<&Path>) -> Self {
        let mut learner = Self {
            file,
            known: BTreeSet::new(),
            text: Vec::new(),
            flushed: 0,
            learns_names,
            dropped: 0,
        };
        let real = |path: PathBuf| {
            tree::canonicalize(&path)
                .ok()
                .filter(|it| it.to_str().is_some())
        };
        let toolchains = tree::toolchains().into_iter();
        learner.note(Finding::Guest(Guest {
            home: tree::home().and_then(real),
            toolchains: toolchains.filter_map(real).collect(),
        }));
        let own = Task::waiting(std::process::id());
        let program = program.filter(|_| learns_names);
        if let Some(named) = program.and_then(|it| named(&own, libc::AT_FDCWD, it)) {
            learner.note(Finding::Program(named));
        }
        learner
    }

    pub fn add(&mut self, entry: Entry) {
        self.note(Finding::Lacks(entry));
    }

    /// `remedy` would allow it on this machine. The call of `event` has made the use.
    pub fn add_file(&mut self, op: FileOp, path: &Path, remedy: &Entry, event: &Event) {
        let used = file_use(op, path, remedy, event);
        self.note(used.map_or_else(|| Finding::Lacks(remedy.clone()), Finding::File));
    }

    fn note(&mut self, finding: Finding) {
        if self.known.contains(&finding) {
            return;
        }
        let size = self.text.len();
        push_line(&mut self.text, &finding);
        if self.text.len() <= MAX_SIZE {
            self.known.insert(finding);
        } else {
            self.text.truncate(size);
            self.dropped += 1;
        }
    }

    /// Returns whether learning settles it. What the user has written a rule for is left to them.
    pub fn add_verdict(&mut self, verdict: Verdict, policy: &Policy) -> bool {
        match (verdict.call, policy.origin(verdict.rule)) {
            (Some(call), Some(Origin::Default)) if !policy.has_rule_for(call) => {
                self.add(Entry::exact(Key::Allow, call.name()));
                true
            }
            (Some(call), Some(Origin::Net)) => ["socket", "listen"].contains(&call.name()),
            _ => false,
        }
    }

    /// The kinds of socket, whatever the verdict: while `allow` lacks the call, `[net]` is not asked.
    pub fn add_call(&mut self, task: &Task, call: Call, args: &[u64; 6]) {
        const TYPE_MASK: i32 = 0xf;
        if let Some(named) = self
            .learns_names
            .then(|| sought(task, call, args))
            .flatten()
        {
            self.note(Finding::Named(named));
        }
        let [first, kind, protocol, ..] = args.map(|arg| (arg as u32).cast_signed());
        let (key, text) = match (call.name(), first, kind & TYPE_MASK) {
            ("socket", libc::AF_INET | libc::AF_INET6, libc::SOCK_STREAM) => return,
            ("socket", libc::AF_INET | libc::AF_INET6, libc::SOCK_DGRAM) => {
                // One that blocks is free until it is used.
                if kind & libc::SOCK_NONBLOCK == 0 {
                    return;
                }
                (Key::Connect, "udp")
            }
            ("socket", libc::AF_NETLINK, _) if protocol == libc::NETLINK_ROUTE => return,
            ("socket", libc::AF_UNIX, _) => (Key::Connect, "unix"),
            ("socket", ..) => (Key::Connect, "any"),
            ("listen", fd, _) => match task.protocol(fd) {
                Some(name) if name.starts_with("UNIX") => (Key::Listen, "unix"),
                _ => return,
            },
            _ => return,
        };
        self.add(Entry::exact(key, text));
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let flushed = std::mem::replace(&mut self.flushed, self.text.len());
        self.file.write_all(&self.text[flushed..])
    }
}

/// The file that the call opens, runs or asks about.
fn sought(task: &Task, call: Call, args: &[u64; 6]) -> Option<Named> {
    let (dirfd, address) = match call.name() {
        "open" | "stat" | "lstat" | "access" | "readlink" | "execve" | "chdir" => {
            (libc::AT_FDCWD, args[0])
        }
        "openat" | "openat2" | "newfstatat" | "statx" | "faccessat" | "faccessat2"
        | "readlinkat" | "execveat" => ((args[0] as u32).cast_signed(), args[1]),
        _ => return None,
    };
    let path = task.path(address)?;
    (!path.as_os_str().is_empty()).then(|| named(task, dirfd, &path))?
}

fn named(task: &Task, dirfd: i32, path: &Path) -> Option<Named> {
    let whole = match path.is_absolute() {
        true => path.to_owned(),
        false => task.descriptor(dirfd)?.join(path),
    };
    let real = task.resolve(dirfd, path, true);
    whole.to_str().is_some().then(|| Named {
        path: whole,
        real: real.filter(|it| it.to_str().is_some() && tree::exists(it)),
    })
}

/// `None` where nothing but `remedy` will do.
fn file_use(op: FileOp, path: &Path, remedy: &Entry, event: &Event) -> Option<FileUse> {
    let depth = Path::new(&remedy.text).iter().count();
    let cut = |depth| PathBuf::from_iter(path.iter().take(depth));
    let (path, made) = match remedy.widened {
        Some(Widened::MadeByTheRun) if is_gone(path) && cut(depth + 1) == path => return None,
        Some(Widened::MadeByTheRun) => (cut(depth + 1 + DEPTH_IN_MADE), Some(cut(depth + 1))),
        None | Some(Widened::Listed | Widened::EntriesChanged) => (path.into(), None),
        Some(_) => return None,
    };
    let (op, key) = match op {
        FileOp::Read => (Op::Read, Key::Read),
        FileOp::List => (Op::List, Key::Read),
        FileOp::Execute => (Op::Execute, Key::Exec),
        FileOp::Attributes => (Op::Attributes, Key::Write),
        FileOp::Create if is_private(event) => (Op::CreatePrivate, Key::Write),
        // A link takes the same right to its source as to its name.
        FileOp::Create | FileOp::Link => (Op::Create, Key::Write),
        FileOp::Remove => (Op::Remove, Key::Write),
        FileOp::Scratch if made.is_none() => return None,
        FileOp::Write | FileOp::Scratch => (Op::Write, Key::Write),
    };
    (key == remedy.key && path.to_str().is_some()).then_some(FileUse { op, path, made })
}

/// Linux shows a file so once it has no name.
fn is_gone(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)")
}

/// Whether the call makes its file as `mkstemp` or `mkdtemp` would.
fn is_private(event: &Event) -> bool {
    let [_, second, third, fourth, ..] = event.args;
    let is_new = |flags: u64| flags & libc::O_EXCL as u64 != 0;
    let mode = match i64::from(event.number) {
        libc::SYS_open if is_new(second) => third,
        libc::SYS_openat if is_new(third) => fourth,
        libc::SYS_mkdir => second,
        libc::SYS_mkdirat => third,
        _ => return false,
    };
    mode & 0o077 == 0
}
