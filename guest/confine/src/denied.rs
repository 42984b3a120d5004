//! `deny` in `[files]`: closes a file or a tree to a sandbox, by whichever path it is reached.

use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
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
        let names = CString::new(names.into_os_string().into_vec())?;
        match names.is_empty() {
            true => Ok(()),
            false => rules.add(parent, Some(&names), RULE_DENIED),
        }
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
            rules.add(parent, Some(&name), RULE_DENIED)?;
            deny(&object)?;
            for_each_way_in(&object, &mut |it| deny(it))?;
            let table = mount_table::read()?;
            let mounts = mount_table::parse(&table).ok_or(io::ErrorKind::InvalidData)?;
            mounted_beneath(&path_of(&object)?, &mounts).try_for_each(|top| deny(&top))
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
