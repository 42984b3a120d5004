//! Keeps a sandbox from changing what a path leads to: neither the file, nor the way there.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use vmpl_abi::rules::{RULE_ANY_DEPTH, RULE_ENCLOSED, RULE_PINNED, RULE_READ_ONLY};
use vmpl_device::Sandbox;
use vmpl_files::mount_table;

use crate::HANDLE;
use crate::rules::ModuleRules;

/// Linux follows no more for one path.
const MAX_LINKS: u32 = 40;

/// Makes the file or tree at `path` read-only to the sandbox, which then cannot create it either,
/// nor move a directory or link on the way. A pipe or a device stays writable, and so does
/// whatever a descriptor's link in `/proc` leads to.
pub fn protect(sandbox: &Sandbox, path: &Path) -> io::Result<()> {
    let rules = rules(sandbox);
    walk(path, &mut |object, name, kinds| {
        rules.add(object, name, kinds)
    })
}

/// Does the same for whatever has one of `names`, at any depth beneath `directory`.
pub fn protect_names(sandbox: &Sandbox, directory: &Path, names: &[&str]) -> io::Result<()> {
    let (rules, table) = (rules(sandbox), mount_table::read()?);
    let mounts = mount_table::parse(&table).ok_or(io::ErrorKind::InvalidData)?;
    let top = fs::open(directory, HANDLE | OFlags::DIRECTORY, Mode::empty())?;
    pin_upwards(&top, &mut |object, name, kinds| {
        rules.add(object, name, kinds)
    })?;
    for &name in names {
        let kinds = RULE_READ_ONLY | RULE_ANY_DEPTH;
        rules.add_across_mounts(&top, &mounts, Some(&CString::new(name)?), kinds)?;
    }
    rules.add_across_mounts(&top, &mounts, None, RULE_ENCLOSED)
}

fn rules(sandbox: &Sandbox) -> ModuleRules<'_> {
    let (device, ticket) = (&sandbox.device, sandbox.ticket);
    ModuleRules { device, ticket }
}

type Add<'a> = dyn FnMut(&OwnedFd, Option<&CStr>, u32) -> io::Result<()> + 'a;

/// Resolves `path` as Linux does, and calls `add` with each rule.
fn walk(path: &Path, add: &mut Add) -> io::Result<()> {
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
        let object = match fs::openat(&parent, &name, HANDLE | OFlags::NOFOLLOW, Mode::empty()) {
            Err(Errno::NOENT) => return add(&parent, Some(&name), RULE_READ_ONLY),
            // The file that is in the way has been pinned.
            Err(Errno::NOTDIR) => return Ok(()),
            object => object?,
        };
        if fs::fstatfs(&object)?.f_type == fs::PROC_SUPER_MAGIC {
            return Ok(());
        }
        add(&object, None, RULE_PINNED)?;
        directory = match FileType::from_raw_mode(fs::fstat(&object)?.st_mode) {
            FileType::Symlink if links == MAX_LINKS => return Err(Errno::LOOP.into()),
            FileType::Symlink => {
                links += 1;
                let target = fs::readlinkat(&object, c"", [])?;
                after = Path::new(OsStr::from_bytes(target.as_bytes())).join(after);
                Ok(parent)
            }
            _ if !after.as_os_str().is_empty() => Ok(object),
            FileType::RegularFile | FileType::Directory => {
                // By name too, for the file that an editor puts in its place.
                add(&parent, Some(&name), RULE_READ_ONLY)?;
                return add(&object, None, RULE_READ_ONLY);
            }
            _ => return Ok(()),
        };
        rest = after;
    }
}

/// Stops at the root, or at a directory that this user may not search.
fn pin_upwards(start: &OwnedFd, add: &mut Add) -> io::Result<()> {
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn every_step_is_pinned_and_the_last_is_read_only() {
        let guard = tempfile::tempdir().unwrap();
        let top = guard.path().canonicalize().unwrap();
        std::fs::create_dir(top.join("d")).unwrap();
        std::fs::write(top.join("d/file"), "").unwrap();
        for (link, target) in [("link", "d"), ("dangling", "d/new"), ("loop", "loop")] {
            symlink(target, top.join(link)).unwrap();
        }
        let rules = |path: &str| {
            let mut found = Vec::new();
            walk(&top.join(path), &mut |object, name, kinds| {
                let path = crate::path_of(object)?;
                let name = name.map_or(String::new(), |it| format!("+{}", it.to_str().unwrap()));
                let mark = if kinds == RULE_READ_ONLY { "!" } else { "" };
                match path.strip_prefix(&top) {
                    Ok(path) => found.push(format!("./{}{name}{mark}", path.display())),
                    Err(_) => assert_eq!(kinds, RULE_PINNED),
                }
                Ok(())
            })
            .map(|()| found.join(" "))
        };
        for (path, expected) in [
            ("link/file", "./ ./link ./d ./d/file ./d+file! ./d/file!"),
            ("link", "./ ./link ./d ./+d! ./d!"),
            ("dangling", "./ ./dangling ./d ./d+new!"),
            ("absent/file", "./ ./+absent!"),
            ("d/file/x", "./ ./d ./d/file"),
            ("/dev/null", ""),
            ("/dev/stderr", ""),
        ] {
            assert_eq!(rules(path).unwrap(), expected, "{path}");
        }
        assert_eq!(rules("loop").unwrap_err().raw_os_error(), Some(libc::ELOOP));
    }
}
