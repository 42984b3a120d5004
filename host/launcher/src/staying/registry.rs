//! The user's guests, each a directory with a socket, a record and a lock.
//!
//! A daemon holds its lock for as long as it lives, so a free one means that the guest has ended, however
//! that came about. Its last words are in that file, which whoever has it open can still read after
//! another has cleaned up.

use std::fmt;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use vmpl_process::message::say;

use crate::kept::state_directory;

const RECORD_VERSION: u32 = 1;
const MAX_NAME: usize = 64;
const MAX_CAUSE: usize = 4096;
const UNKNOWN_CAUSE: &str = "its process was killed, or the host went down";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(String);

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let fits = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
        match starts_well && text.len() <= MAX_NAME && text.chars().all(fits) {
            true => Ok(Self(text.into())),
            false => Err("expected a letter or digit, and then up to 63 of those or of - _ ."),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What `vmpl guest list` shows. A later release may add keys.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub is_up: bool,
    pub protocol: u32,
    pub details: Details,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    pub pid: u32,
    /// RFC 3339.
    pub started: String,
    pub cpus: u8,
    pub memory_bytes: u64,
    pub enclave: bool,
    pub network: bool,
    pub directory: String,
    pub rootfs: Option<String>,
    /// As `--share` takes them.
    pub shares: Vec<String>,
    pub published: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<R> {
    version: u32,
    #[serde(flatten)]
    record: R,
}

/// Where the registry may be. The first counts.
pub fn places() -> impl Iterator<Item = PathBuf> {
    // After `su`, the variable may name another user's.
    let is_own = |it: &PathBuf| {
        it.is_absolute() && it.metadata().is_ok_and(|it| it.uid() == geteuid().as_raw())
    };
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let places = runtime.filter(is_own).into_iter().chain(state_directory());
    places.map(|place| place.join("vmpl/guests"))
}

#[derive(Clone)]
pub struct Registry(PathBuf);

impl Registry {
    pub fn open() -> Result<Self> {
        let place = places().next();
        Self::at(place.context("guests need XDG_RUNTIME_DIR or a home directory")?)
    }

    fn at(path: PathBuf) -> Result<Self> {
        let check = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)?;
            let found = path.symlink_metadata()?;
            let is_private = found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0;
            ensure!(is_private, "it must be a directory of yours with mode 0700");
            Ok(())
        };
        check().with_context(|| format!("cannot keep guests in {}", path.display()))?;
        Ok(Self(path))
    }

    /// Held while an entry is made, opened or removed.
    fn lock(&self) -> io::Result<File> {
        let file = open_lock(&self.0.join(".lock"))?;
        file.lock().map(|()| file)
    }

    pub fn names(&self) -> Result<Vec<Name>> {
        let entries = fs::read_dir(&self.0)?.flatten();
        let mut names =
            Vec::from_iter(entries.filter_map(|it| it.file_name().to_str()?.parse().ok()));
        names.sort();
        Ok(names)
    }

    pub fn find(&self, name: &Name) -> Result<Option<Entry>> {
        let _turn = self.lock()?;
        match self.entry(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            entry => Ok(Some(
                entry.with_context(|| format!("cannot open guest {name}"))?,
            )),
        }
    }

    fn entry(&self, name: &Name) -> io::Result<Entry> {
        let path = self.0.join(&name.0);
        Ok(Entry {
            directory: File::open(&path)?,
            lock: open_lock(&path.join("lock"))?,
            registry: self.clone(),
            name: name.clone(),
        })
    }

    /// The guest counts as alive until the entry is dropped.
    pub fn create(&self, name: &Name) -> Result<Entry> {
        if let Some(old) = self.find(name)?.filter(|old| !old.is_alive()) {
            say(old.bury());
        }
        let _turn = self.lock()?;
        match fs::create_dir(self.0.join(&name.0)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("guest {name} is running already; `vmpl guest stop {name}` ends it")
            }
            made => made.with_context(|| format!("cannot register guest {name}"))?,
        }
        let entry = self.entry(name)?;
        entry.lock.lock()?;
        Ok(entry)
    }
}

fn open_lock(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
}

pub struct Entry {
    pub name: Name,
    registry: Registry,
    directory: File,
    lock: File,
}

impl Entry {
    /// It is short enough for a socket, and never leads to a later guest of the same name.
    fn path(&self, file: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{file}", self.directory.as_raw_fd()).into()
    }

    pub fn socket(&self) -> PathBuf {
        self.path("socket")
    }

    pub fn write(&self, record: &Record) -> Result<()> {
        let version = RECORD_VERSION;
        fs::write(
            self.path("draft"),
            serde_json::to_vec(&Versioned { version, record })?,
        )?;
        Ok(fs::rename(self.path("draft"), self.path("record.json"))?)
    }

    /// It is empty at first, and for a version that this release does not know.
    pub fn read(&self) -> Record {
        let text = fs::read(self.path("record.json")).unwrap_or_default();
        let found = serde_json::from_slice::<Versioned<Record>>(&text).ok();
        let found = found.filter(|it| it.version == RECORD_VERSION);
        found.map(|it| it.record).unwrap_or_default()
    }

    /// Not for the daemon, whose lock it would release.
    pub fn is_alive(&self) -> bool {
        matches!(self.lock.try_lock_shared(), Err(TryLockError::WouldBlock))
    }

    pub fn leave_cause(&self, cause: &str) {
        // On a full disk, the guest is still seen to have ended.
        let _ = self.lock.write_all_at(cause.as_bytes(), 0);
    }

    pub fn cause(&self) -> String {
        let mut text = [0; MAX_CAUSE];
        match self.lock.read_at(&mut text, 0) {
            Ok(size @ 1..) => String::from_utf8_lossy(&text[..size]).into(),
            _ => UNKNOWN_CAUSE.into(),
        }
    }

    /// Cleans up after a guest that has ended, and returns the line that says why it did.
    pub fn bury(&self) -> String {
        self.remove();
        format!("guest {} has ended: {}", self.name, self.cause())
    }

    pub fn remove(&self) {
        let (path, _turn) = (self.registry.0.join(&self.name.0), self.registry.lock());
        let inode = |found: io::Result<fs::Metadata>| found.ok().map(|it| it.ino());
        if inode(path.metadata()) == inode(self.directory.metadata()) {
            // Whoever comes next tries again.
            let _ = fs::remove_dir_all(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    #[test]
    fn a_name_leads_nowhere_else() {
        for good in ["g", "7", "build-1.2_b", &"x".repeat(MAX_NAME)] {
            assert!(good.parse::<Name>().is_ok(), "{good}");
        }
        for bad in [
            "",
            "..",
            ".lock",
            "a/b",
            "-x",
            "a b",
            "é",
            &"x".repeat(MAX_NAME + 1),
        ] {
            assert!(bad.parse::<Name>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_registry_that_others_could_enter_is_refused() {
        let top = tempfile::tempdir().unwrap();
        let (path, link) = (top.path().join("guests"), top.path().join("link"));
        Registry::at(path.clone()).unwrap();
        std::os::unix::fs::symlink(&path, &link).unwrap();
        assert!(Registry::at(link).is_err());
        fs::set_permissions(&path, PermissionsExt::from_mode(0o710)).unwrap();
        assert!(Registry::at(path).is_err());
    }

    #[test]
    fn a_late_burial_spares_the_next_guest_of_that_name() {
        let top = tempfile::tempdir().unwrap();
        let registry = Registry::at(top.path().join("long".repeat(40))).unwrap();
        let name = "g".parse().unwrap();
        let first = registry.create(&name).unwrap();
        let seen = registry.find(&name).unwrap().unwrap();
        let _listener = UnixListener::bind(first.socket()).unwrap();
        UnixStream::connect(seen.socket()).unwrap();
        assert!(seen.is_alive() && registry.create(&name).is_err());

        first.leave_cause("why");
        // A drop would do, but for the children that other tests are forking.
        first.lock.unlock().unwrap();
        let _second = registry.create(&name).unwrap();
        assert_eq!(seen.bury(), "guest g has ended: why");
        assert!(registry.find(&name).unwrap().unwrap().is_alive());
    }
}
