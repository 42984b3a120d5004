//! The tree of files that the program sees, by which its policy is resolved and its refusals are explained.
//!
//! In a guest that is our own. For a program on a worker it is what the server shows, and [`enter`] does
//! for this module what `chroot` would. The worker chooses the paths that are asked about, and can replace
//! a directory by a link at any moment, so Linux is never left to follow one.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use vmpl_files::route::Route;
use vmpl_process::exec;

const HANDLE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// A guest has more in these than a worker's program does. A policy may name any of it.
const SYNTHETIC: [&str; 3] = ["/dev", "/proc", "/sys"];
const STAND_IN: &str = "/dev/null";

static ENTERED: OnceLock<Tree> = OnceLock::new();

#[derive(Debug, Default)]
pub struct Tree {
    /// From the program's real paths to ours. `/` is among them, and has a `dev/null`.
    pub roots: BTreeMap<PathBuf, PathBuf>,
    /// By our paths.
    pub hidden: BTreeSet<PathBuf>,
    pub home: PathBuf,
    pub toolchains: Vec<PathBuf>,
}

impl Tree {
    /// Our name for `path`, which is real but for its last name.
    fn translate(&self, path: &Path) -> io::Result<PathBuf> {
        let mut roots = self.roots.iter().rev();
        let found = roots.find_map(|(top, source)| Some((source, path.strip_prefix(top).ok()?)));
        let (source, rest) = found.ok_or(Errno::NOENT)?;
        let ours = PathBuf::from_iter(source.iter().chain(rest));
        let is_hidden = |it: &PathBuf| ours.starts_with(it) && !source.starts_with(it);
        match self.hidden.iter().any(is_hidden) {
            true => Err(Errno::NOENT.into()),
            false => Ok(ours),
        }
    }

    /// ELOOP if there is a link before the last name.
    fn open_real(&self, path: &Path) -> io::Result<File> {
        let (ours, resolve) = (self.translate(path)?, ResolveFlags::NO_SYMLINKS);
        let is_synthetic = SYNTHETIC.iter().any(|it| path.starts_with(it))
            && !path.starts_with("/dev/shm")
            && path != Path::new(STAND_IN);
        match rustix::fs::openat2(CWD, ours, HANDLE, Mode::empty(), resolve) {
            Err(Errno::NOENT) if is_synthetic => self.open_real(STAND_IN.as_ref()),
            opened => Ok(opened?.into()),
        }
    }

    fn route(&self, path: &Path) -> Option<Route> {
        Route::by(path, &|it| text_of(&self.open_real(it).ok()?).ok())
    }

    fn end(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(self.route(path).ok_or(Errno::LOOP)?.end)
    }

    fn open(&self, path: &Path) -> io::Result<File> {
        let path = std::path::absolute(path)?;
        // Most have no link, and need no walk.
        if !path.components().any(|it| it == Component::ParentDir) {
            match self.open_real(&path) {
                Err(error) if Errno::from_io_error(&error) == Some(Errno::LOOP) => {}
                opened => return opened,
            }
        }
        self.open_real(&match path.parent().zip(path.file_name()) {
            Some((parent, name)) => self.end(parent)?.join(name),
            None => self.end(&path)?,
        })
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        let end = self.end(path)?;
        self.open_real(&end).map(|_| end)
    }
}

fn text_of(link: &File) -> io::Result<PathBuf> {
    let text = rustix::fs::readlinkat(link, c"", Vec::new())?;
    Ok(OsString::from_vec(text.into_bytes()).into())
}

/// It holds for the rest of this process's life, and for its children.
pub fn enter(tree: Tree) -> io::Result<()> {
    ENTERED
        .set(tree)
        .map_err(|_| ErrorKind::AlreadyExists.into())
}

/// Whether the program runs on another machine, so that our `/proc` and our mounts say nothing of it.
pub fn is_remote() -> bool {
    ENTERED.get().is_some()
}

/// The directory that `~` stands for.
pub fn home() -> Option<PathBuf> {
    let own = || std::env::var_os("HOME").map(PathBuf::from);
    let home = ENTERED.get().map(|it| it.home.clone());
    home.or_else(own).filter(|it| it.is_absolute())
}

/// Those that the host shows by itself.
pub fn toolchains() -> Vec<PathBuf> {
    match ENTERED.get() {
        Some(tree) => tree.toolchains.clone(),
        None => Vec::from_iter(vmpl_handoff::toolchains::read().into_iter().map(Into::into)),
    }
}

/// A handle that gives no access. A link at the end of `path` is not followed.
pub fn open(path: &Path) -> io::Result<File> {
    match ENTERED.get() {
        Some(tree) => tree.open(path),
        None => Ok(rustix::fs::open(path, HANDLE, Mode::empty())?.into()),
    }
}

pub fn route(path: &Path) -> Option<Route> {
    match ENTERED.get() {
        Some(tree) => tree.route(path),
        None => Route::to(path),
    }
}

pub fn canonicalize(path: &Path) -> io::Result<PathBuf> {
    match ENTERED.get() {
        Some(tree) => tree.canonicalize(path),
        None => path.canonicalize(),
    }
}

pub fn read_link(path: &Path) -> io::Result<PathBuf> {
    match ENTERED.get() {
        Some(tree) => text_of(&tree.open(path)?),
        None => path.read_link(),
    }
}

pub fn symlink_metadata(path: &Path) -> io::Result<Metadata> {
    match ENTERED.get() {
        Some(tree) => tree.open(path)?.metadata(),
        None => fs::symlink_metadata(path),
    }
}

pub fn metadata(path: &Path) -> io::Result<Metadata> {
    match ENTERED.get() {
        Some(tree) => tree.open_real(&tree.end(path)?)?.metadata(),
        None => fs::metadata(path),
    }
}

pub fn exists(path: &Path) -> bool {
    metadata(path).is_ok()
}

/// Our name for the file that `path` leads to. Only for what the user has named: it is open to a race.
pub fn locate(path: &Path) -> Option<PathBuf> {
    match ENTERED.get() {
        Some(tree) => tree.translate(&tree.end(path).ok()?).ok(),
        None => Some(path.into()),
    }
}

pub fn can_run(path: &Path) -> bool {
    locate(path).is_some_and(|it| exec::can_run(&it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_out_of_what_is_shown() {
        let guard = tempfile::tempdir().unwrap();
        let top = guard.path().canonicalize().unwrap();
        let script = "mkdir -p root/dev root/etc root/work share; cd share
            touch ../root/dev/null ../root/etc/own ../secret file key
            ln -s /etc etc; ln -s $PWD/../secret out; ln -s ../secret up; ln -s key alias";
        let mut shell = std::process::Command::new("sh");
        shell.args(["-ec", script]).current_dir(&top);
        assert!(shell.status().unwrap().success());
        let roots = [("/", "root"), ("/work", "share")];
        let tree = Tree {
            roots: roots.map(|it| (it.0.into(), top.join(it.1))).into(),
            hidden: [top.join("share/key")].into(),
            ..Tree::default()
        };
        let real = |path: &str| tree.canonicalize(path.as_ref()).ok();
        assert_eq!(real("/work/etc/own"), Some("/etc/own".into()));
        assert_eq!(real("/../work/../work/file"), Some("/work/file".into()));
        assert_eq!(real("/dev/zero"), Some("/dev/zero".into()));
        for name in ["etc/passwd", "out", "up", "../secret", "key", "alias"] {
            assert_eq!(real(&format!("/work/{name}")), None, "{name}");
        }
        for path in [
            "/work/etc/passwd",
            "/work/../secret",
            "/work/key",
            "/dev/shm/x",
        ] {
            assert!(tree.open(path.as_ref()).is_err(), "{path}");
        }
        assert!(tree.open("/work/etc/own".as_ref()).is_ok());
        assert!(text_of(&tree.open("/proc/1/cwd".as_ref()).unwrap()).is_err());
    }
}
