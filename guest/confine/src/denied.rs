//! `deny` in `[files]`: closes a file or a tree to a sandbox, by whichever path it is reached.

use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, Dir, FileType, FsWord, Mode, OFlags};
use rustix::io::Errno;
use vmpl_abi::rules::RULE_DENIED;
use vmpl_device::Sandbox;
use vmpl_files::mount_table;

use crate::rules::{ModuleRules, mounted_beneath};
use crate::way::{End, kind_of, open_entry, pin_way};
use crate::{HANDLE, path_of};

const WITHOUT_LINKS: [FsWord; 2] = [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC];

/// The rule is on the name as well as on the inode, so it holds for a file that appears later.
pub fn deny(sandbox: &Sandbox, path: &Path) -> io::Result<()> {
    let rules = ModuleRules::of(sandbox);
    let deny = |object: &OwnedFd| rules.add(object, None, RULE_DENIED);
    let deny_name = |parent: &OwnedFd, name: &Path| {
        // Where `..` follows a missing directory, that directory is closed.
        let names = name.components().filter(|it| *it != Component::CurDir);
        let names = PathBuf::from_iter(names.take_while(|it| *it != Component::ParentDir));
        if names.as_os_str().is_empty() {
            return Ok(());
        }
        let add = |directory: &OwnedFd, names: &Path| {
            let names = CString::new(names.as_os_str().as_bytes())?;
            rules.add(directory, Some(&names), RULE_DENIED)
        };
        // The host may replace any directory on the way, as `git checkout` does.
        let (real, device) = (path_of(parent)?, fs::fstat(parent)?.st_dev);
        for above in real.ancestors().skip(1) {
            match (
                fs::open(above, HANDLE, Mode::empty()),
                real.strip_prefix(above),
            ) {
                (Ok(directory), Ok(way)) if fs::fstat(&directory)?.st_dev == device => {
                    add(&directory, &way.join(&names))?
                }
                _ => break,
            }
        }
        add(parent, &names)
    };
    if let (true, Some(parent), Some(name)) = (path.is_symlink(), path.parent(), path.file_name()) {
        deny_name(&fs::open(parent, HANDLE, Mode::empty())?, name.as_ref())?;
    }
    match pin_way(path, &mut |object, name, kinds| {
        rules.add(object, name, kinds)
    })? {
        End::Found {
            parent,
            name,
            object,
        } => {
            deny_name(&parent, OsStr::from_bytes(name.as_bytes()).as_ref())?;
            deny(&object)?;
            for_each_way_in(&object, &mut |it| deny(it))?;
            let table = mount_table::read()?;
            let mounts = mount_table::parse(&table).ok_or(io::ErrorKind::InvalidData)?;
            mounted_beneath(&path_of(&object)?, &mounts).try_for_each(|top| deny(&top))
        }
        // An earlier run may have closed it, to hide where a link there leads. This one could open it.
        End::Closed { parent, .. }
            if fs::fstat(&parent)?.st_uid == rustix::process::geteuid().as_raw() =>
        {
            Err(io::Error::other(format!(
                "{} is yours, and cannot be searched",
                path_of(&parent)?.display()
            )))
        }
        End::Missing { parent, rest, .. } | End::Closed { parent, rest } => {
            deny_name(&parent, &rest)
        }
        End::Blocked => Ok(()),
        End::Proc => Err(io::Error::other(
            "no rule holds in /proc; list in `read` only the parts that are needed",
        )),
    }
}

/// Visits what lies beneath `top` and escapes a rule on it: each file that has another name, and the
/// top of each other file system. It skips what this user may not list.
pub fn for_each_way_in(
    top: &OwnedFd,
    visit: &mut dyn FnMut(&OwnedFd) -> io::Result<()>,
) -> io::Result<()> {
    if kind_of(top)? != FileType::Directory || WITHOUT_LINKS.contains(&fs::fstatfs(top)?.f_type) {
        return Ok(());
    }
    let listing = match fs::openat(
        top,
        c".",
        OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    ) {
        Err(Errno::NOENT | Errno::ACCESS) => return Ok(()),
        listing => Dir::new(listing?)?,
    };
    let names = listing.map(|entry| entry.map(|it| it.file_name().to_owned()));
    let (names, device) = (
        names.collect::<Result<Vec<_>, _>>()?,
        fs::fstat(top)?.st_dev,
    );
    for name in names
        .iter()
        .filter(|it| ![c".", c".."].contains(&it.as_c_str()))
    {
        let object = match open_entry(top, name) {
            Err(Errno::NOENT | Errno::ACCESS) => continue,
            object => object?,
        };
        let stat = fs::fstat(&object)?;
        if FileType::from_raw_mode(stat.st_mode) == FileType::Directory {
            if stat.st_dev != device {
                visit(&object)?;
            }
            for_each_way_in(&object, visit)?;
        } else if stat.st_nlink > 1 {
            visit(&object)?;
        }
    }
    Ok(())
}
