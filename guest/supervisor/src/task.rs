//! What `/proc`, or an enclave's kernel, shows of a confined thread that is waiting for us.
//!
//! Its other threads run on and can change all of this, so it describes and never decides.

use std::cell::{Cell, OnceCell};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use vmpl_code_map::PAGE_SIZE;
use vmpl_outside::Question;

use super::enclave::Informant;
use super::tree;

pub const MAX_PATH: usize = libc::PATH_MAX as usize;
/// As in Linux.
const MAX_LINKS: u32 = 40;
const MAX_COMMAND: u64 = 64 << 10;

pub struct Task {
    pub tid: u32,
    /// Unlike `process_vm_readv`, it fails on a page that a userfaultfd would make us wait for.
    memory: OnceCell<Option<File>>,
    /// A read of memory has failed.
    has_missed: Cell<bool>,
    place: Place,
}

enum Place {
    Sandbox,
    /// The thread's id means nothing to Linux. Only the informant can tell us of it.
    Enclave(Option<Informant>),
}

impl Task {
    pub fn waiting(tid: u32) -> Self {
        Self {
            tid,
            memory: OnceCell::new(),
            has_missed: Cell::new(false),
            // A worker's numbers must not lead us to this machine's processes.
            place: match tree::is_remote() {
                true => Place::Enclave(None),
                false => Place::Sandbox,
            },
        }
    }

    pub fn in_enclave(tid: u32, informant: Option<Informant>) -> Self {
        let task = if informant.is_some() {
            Self::waiting(tid)
        } else {
            Self::gone_on(tid)
        };
        Self {
            place: Place::Enclave(informant),
            ..task
        }
    }

    /// Asks the enclave's kernel `question`, or else gives `from_linux` the thread's directory.
    fn find(
        &self,
        question: Question,
        from_linux: impl FnOnce(&Path) -> Option<Vec<u8>>,
    ) -> Option<Vec<u8>> {
        match &self.place {
            Place::Enclave(informant) => informant.as_ref()?.ask(question),
            Place::Sandbox => from_linux(format!("/proc/{}", self.tid).as_ref()),
        }
    }

    fn link(&self, name: &str) -> Option<PathBuf> {
        let read = |own: &Path| {
            Some(
                fs::read_link(own.join(name))
                    .ok()?
                    .into_os_string()
                    .into_vec(),
            )
        };
        let text = self.find(Question::Entry(name.into()), read)?;
        (text.len() <= MAX_PATH).then(|| OsString::from_vec(text).into())
    }

    /// At most `limit` bytes of it.
    fn text(&self, name: &str, limit: u64) -> Option<Vec<u8>> {
        self.find(Question::Entry(name.into()), |own| {
            let mut text = Vec::new();
            File::open(own.join(name))
                .ok()?
                .take(limit)
                .read_to_end(&mut text)
                .ok()
                .map(|_| text)
        })
    }

    /// One that has gone on since the event: its memory says nothing about that.
    pub fn gone_on(tid: u32) -> Self {
        Self {
            memory: OnceCell::from(None),
            ..Self::waiting(tid)
        }
    }

    /// What `look` finds, or `None` if the task has gone on, has died or is closed to us.
    pub fn examine<T>(&self, look: impl FnOnce() -> Vec<T>) -> Option<Vec<T>> {
        if self.memory.get().is_some_and(Option::is_none) {
            return None;
        }
        self.has_missed.set(false);
        let found = look();
        let is_blind = || self.has_missed.get() || self.executable().is_none();
        (!found.is_empty() || !is_blind()).then_some(found)
    }

    pub fn bytes(&self, address: u64, len: usize) -> Option<Vec<u8>> {
        if address == 0 {
            return None;
        }
        let bytes = self.find(Question::Memory { address, len }, |own| {
            let memory = self.memory.get_or_init(|| File::open(own.join("mem")).ok());
            let mut bytes = vec![0; len];
            memory
                .as_ref()?
                .read_exact_at(&mut bytes, address)
                .ok()
                .map(|()| bytes)
        });
        let bytes = bytes
            .or((len == 0).then(Vec::new))
            .filter(|it| it.len() == len);
        self.has_missed.update(|it| it || bytes.is_none());
        bytes
    }

    pub fn words<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let bytes = self.bytes(address, N * size_of::<u64>())?;
        let words = bytes.as_chunks().0;
        Some(std::array::from_fn(|at| u64::from_le_bytes(words[at])))
    }

    /// Up to `limit` bytes before the NUL, and whether there are more.
    pub fn string(&self, address: u64, limit: usize) -> Option<(Vec<u8>, bool)> {
        let mut text = Vec::new();
        while text.len() <= limit {
            let at = address.checked_add(text.len() as u64)?;
            // The next page may not be there.
            let size = (limit + 1 - text.len()).min((PAGE_SIZE - at % PAGE_SIZE) as usize);
            let piece = self.bytes(at, size)?;
            if let Some(end) = piece.iter().position(|&byte| byte == 0) {
                text.extend(&piece[..end]);
                return Some((text, false));
            }
            text.extend(piece);
        }
        text.truncate(limit);
        Some((text, true))
    }

    pub fn path(&self, address: u64) -> Option<PathBuf> {
        let (bytes, is_cut) = self.string(address, MAX_PATH)?;
        (!is_cut).then(|| OsStr::from_bytes(&bytes).into())
    }

    pub fn executable(&self) -> Option<PathBuf> {
        self.link("exe")
    }

    /// The start of the command line.
    pub fn command(&self) -> Vec<u8> {
        self.text("cmdline", MAX_COMMAND).unwrap_or_default()
    }

    /// A path, or something like `pipe:[7]`.
    pub fn descriptor(&self, fd: i32) -> Option<PathBuf> {
        let name = match fd {
            libc::AT_FDCWD => "cwd".to_owned(),
            _ => format!("fd/{fd}"),
        };
        self.link(&name)
    }

    /// Linux's name for a socket's protocol, such as `TCPv6` or `UNIX-STREAM`.
    pub fn protocol(&self, fd: i32) -> Option<String> {
        let name = self.find(Question::Protocol(fd.cast_unsigned()), |own| {
            let (socket, mut name) = (own.join(format!("fd/{fd}")), [0; 32]);
            let size = rustix::fs::getxattr(socket, "system.sockprotoname", &mut name).ok()?;
            Some(name[..size].into())
        })?;
        Some(
            str::from_utf8(&name)
                .ok()?
                .trim_end_matches('\0')
                .to_owned(),
        )
    }

    /// Whether the socket has no port yet.
    pub fn is_unbound(&self, fd: i32) -> Option<bool> {
        matches!(self.place, Place::Sandbox).then_some(())?;
        let thread = PidfdFlags::from_bits_retain(libc::PIDFD_THREAD);
        let task = pidfd_open(Pid::from_raw(self.tid.try_into().ok()?)?, thread).ok()?;
        let socket = pidfd_getfd(task, fd, PidfdGetfdFlags::empty()).ok()?;
        Some(TcpListener::from(socket).local_addr().ok()?.port() == 0)
    }

    /// The file that is mapped at `address`, and the offset in it.
    pub fn mapped_at(&self, address: u64) -> Option<(PathBuf, u64)> {
        let maps = self.text("maps", u64::MAX)?;
        let mut lines = maps.split(|&byte| byte == b'\n');
        lines.find_map(|line| {
            let mut fields = line.splitn(6, |&byte| byte == b' ');
            let hex = |text| u64::from_str_radix(text, 16).ok();
            let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
            let start = hex(start).filter(|&start| start <= address)?;
            let offset = hex(str::from_utf8(fields.nth(1)?).ok()?)?;
            let name = fields.nth(2)?.trim_ascii_start();
            let place = (
                OsStr::from_bytes(name).into(),
                offset.checked_add(address - start)?,
            );
            (address < hex(end)? && !name.is_empty()).then_some(place)
        })
    }

    /// Only an enclave's kernel knows the links in its own `/proc`.
    fn read_link(&self, path: &Path) -> Option<PathBuf> {
        let own = path.strip_prefix(format!("/proc/{}", self.tid)).ok();
        match own.and_then(Path::to_str) {
            Some(name) if name.starts_with("fd/") || ["cwd", "exe", "root"].contains(&name) => {
                self.link(name)
            }
            _ => tree::read_link(path).ok(),
        }
    }

    /// Where `path` leads for this task, from the directory `dirfd`. The last component need not
    /// exist, and is followed only with `follow`. `None` for a pipe or the like. It opens nothing.
    pub fn resolve(&self, dirfd: i32, path: &Path, follow: bool) -> Option<PathBuf> {
        let root = self.link("root")?;
        let mut reached = match path.is_absolute() {
            true => root.clone(),
            false => self.descriptor(dirfd).filter(|it| !is_nameless(it))?,
        };
        let (mut rest, mut links) = (path.to_owned(), 0);
        loop {
            let mut components = rest.components();
            let Some(component) = components.next() else {
                // Links can make a path longer than any that we could look at.
                let is_too_long = reached.as_os_str().len() >= MAX_PATH;
                self.has_missed.update(|it| it || is_too_long);
                return (!is_too_long).then_some(reached);
            };
            let mut after = components.as_path().to_owned();
            match component {
                Component::RootDir => reached.clone_from(&root),
                Component::ParentDir if reached != root => drop(reached.pop()),
                Component::Normal(name)
                    if reached == Path::new("/proc")
                        && (name == "self" || name == "thread-self") =>
                {
                    reached.push(self.tid.to_string());
                }
                Component::Normal(name) => {
                    reached.push(name);
                    if (follow || !after.as_os_str().is_empty())
                        && let Some(target) = self.read_link(&reached)
                    {
                        links += 1;
                        if links > MAX_LINKS || reached.starts_with("/proc") && is_nameless(&target)
                        {
                            return None;
                        }
                        reached.pop();
                        after = target.join(after);
                    }
                }
                _ => {}
            }
            rest = after;
        }
    }
}

/// Whether a link in `/proc` leads to something like `pipe:[7]`, which is in no directory.
fn is_nameless(target: &Path) -> bool {
    let target = target.as_os_str().as_bytes();
    !target.starts_with(b"/") && target.contains(&b':') || target.starts_with(b"/memfd:")
}

#[cfg(test)]
pub mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::symlink;

    use super::*;

    pub fn this_task() -> Task {
        Task::waiting(std::process::id())
    }

    pub fn address<T: ?Sized>(value: &T) -> u64 {
        std::ptr::from_ref(value).expose_provenance() as u64
    }

    #[test]
    fn a_string_ends_at_its_nul_or_at_the_limit() {
        let (task, text) = (this_task(), address(c"abc"));
        assert_eq!(task.string(text, 3), Some((b"abc".into(), false)));
        assert_eq!(task.string(text, 2), Some((b"ab".into(), true)));
        assert_eq!(task.string(8, 2), None);
        assert_eq!(task.string(u64::MAX, 2), None);
        assert_eq!(Task::gone_on(task.tid).string(text, 3), None);
    }

    #[test]
    fn a_path_resolves_as_it_would_in_linux() {
        let guard = tempfile::tempdir().unwrap();
        let top = guard.path().canonicalize().unwrap();
        fs::create_dir_all(top.join("a/b")).unwrap();
        symlink("a/b", top.join("link")).unwrap();
        symlink("loop", top.join("loop")).unwrap();
        let (directory, (pipe, _)) = (File::open(&top).unwrap(), std::io::pipe().unwrap());
        let fd = directory.as_raw_fd();
        let resolve = |path: &str, follow| this_task().resolve(fd, path.as_ref(), follow);
        assert_eq!(resolve("link/../new", false), Some(top.join("a/new")));
        assert_eq!(resolve("link", true), Some(top.join("a/b")));
        assert_eq!(resolve("./link", false), Some(top.join("link")));
        assert_eq!(resolve("", true), Some(top.clone()));
        assert_eq!(resolve("loop", true), None);
        let through = format!("/../proc/self/fd/{fd}/a");
        assert_eq!(resolve(&through, true), Some(top.join("a")));
        let pipe = format!("/proc/self/fd/{}", pipe.as_raw_fd());
        assert_eq!(resolve(&pipe, true), None);
    }
}
