//! Pins the directories and links that a path passes, so that it leads to the same place next time.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use vmpl_abi::rules::RULE_PINNED;

use crate::HANDLE;

/// Linux follows no more for one path.
const MAX_LINKS: u32 = 40;

pub(super) type Add<'a> = dyn FnMut(&OwnedFd, Option<&CStr>, u32) -> io::Result<()> + 'a;

/// Where a path leads.
pub(super) enum End {
    /// It is no link.
    Found {
        parent: OwnedFd,
        name: CString,
        object: OwnedFd,
    },
    /// `parent` lacks `name`, which begins the `rest` of the path.
    Missing {
        parent: OwnedFd,
        name: CString,
        rest: PathBuf,
    },
    /// This user may not search `parent`.
    Closed { parent: OwnedFd, rest: PathBuf },
    /// A file is in the way, and has been pinned.
    Blocked,
    /// Into `/proc`, whose inodes come and go.
    Proc,
}

/// Resolves `path` as Linux does, and calls `add` to pin each step.
pub(super) fn pin_way(path: &Path, add: &mut Add) -> io::Result<End> {
    let mut directory = fs::open(".", HANDLE, Mode::empty());
    if let Ok(start) = &directory
        && path.is_relative()
    {
        pin_upwards(start, add)?;
    }
    let (mut rest, mut links) = (path.to_owned(), 0);
    loop {
        let mut components = rest.components();
        let component = components.next().ok_or(Errno::NOENT)?;
        let name = CString::new(component.as_os_str().as_bytes())?;
        let mut after = components.as_path().to_owned();
        if name.as_c_str() == c"/" {
            directory = fs::open("/", HANDLE, Mode::empty());
        }
        let parent = directory?;
        let object = match open_entry(&parent, &name) {
            Err(Errno::NOENT) => return Ok(End::Missing { parent, name, rest }),
            Err(Errno::ACCESS) => return Ok(End::Closed { parent, rest }),
            Err(Errno::NOTDIR) => return Ok(End::Blocked),
            object => object?,
        };
        if fs::fstatfs(&object)?.f_type == fs::PROC_SUPER_MAGIC {
            return Ok(End::Proc);
        }
        add(&object, None, RULE_PINNED)?;
        directory = match kind_of(&object)? {
            FileType::Symlink if links == MAX_LINKS => return Err(Errno::LOOP.into()),
            FileType::Symlink => {
                links += 1;
                let target = fs::readlinkat(&object, c"", [])?;
                after = Path::new(OsStr::from_bytes(target.as_bytes())).join(after);
                Ok(parent)
            }
            _ if !after.as_os_str().is_empty() => Ok(object),
            _ => {
                return Ok(End::Found {
                    parent,
                    name,
                    object,
                });
            }
        };
        rest = after;
    }
}

/// Stops at the root, or at a directory that this user may not search.
pub(super) fn pin_upwards(start: &OwnedFd, add: &mut Add) -> io::Result<()> {
    let identity = |object: &OwnedFd| fs::fstat(object).map(|stat| (stat.st_dev, stat.st_ino));
    let mut directory = start.try_clone()?;
    loop {
        add(&directory, None, RULE_PINNED)?;
        directory = match fs::openat(&directory, c"..", HANDLE, Mode::empty()) {
            Err(Errno::ACCESS) => return Ok(()),
            Ok(parent) if identity(&parent)? == identity(&directory)? => return Ok(()),
            parent => parent?,
        };
    }
}

/// Follows no link. A share mounts the host's inner file systems only when it is asked for a directory.
pub(super) fn open_entry(parent: &OwnedFd, name: &CStr) -> Result<OwnedFd, Errno> {
    let open = |flags| {
        fs::openat(
            parent,
            name,
            HANDLE | OFlags::NOFOLLOW | flags,
            Mode::empty(),
        )
    };
    match open(OFlags::DIRECTORY) {
        Err(Errno::NOTDIR) => open(OFlags::empty()),
        result => result,
    }
}

pub(super) fn kind_of(object: &OwnedFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(fs::fstat(object)?.st_mode))
}
