//! Keeps a sandbox from changing what a path leads to: neither the file, nor the way there.

use std::ffi::CString;
use std::io;
use std::path::Path;

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;
use vmpl_abi::rules::{RULE_ANY_DEPTH, RULE_ENCLOSED, RULE_READ_ONLY};
use vmpl_device::Sandbox;
use vmpl_files::mount_table;

use crate::HANDLE;
use crate::rules::ModuleRules;
use crate::way::{Add, End, kind_of, pin_upwards, pin_way};

/// Makes the file or tree at `path` read-only to the sandbox, which then cannot create it either,
/// nor move a directory or link on the way. A pipe or a device stays writable, and so does
/// whatever a descriptor's link in `/proc` leads to.
pub fn protect(sandbox: &Sandbox, path: &Path) -> io::Result<()> {
    let rules = ModuleRules::of(sandbox);
    add_rules(path, &mut |object, name, kinds| {
        rules.add(object, name, kinds)
    })
}

/// Does the same for whatever has one of `names`, at any depth beneath `directory`.
pub fn protect_names(sandbox: &Sandbox, directory: &Path, names: &[&str]) -> io::Result<()> {
    let (rules, table) = (ModuleRules::of(sandbox), mount_table::read()?);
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

fn add_rules(path: &Path, add: &mut Add) -> io::Result<()> {
    match pin_way(path, add)? {
        End::Found {
            parent,
            name,
            object,
        } => match kind_of(&object)? {
            FileType::RegularFile | FileType::Directory => {
                // By name too, for the file that an editor puts in its place.
                add(&parent, Some(&name), RULE_READ_ONLY)?;
                add(&object, None, RULE_READ_ONLY)
            }
            _ => Ok(()),
        },
        End::Missing { parent, name, .. } => add(&parent, Some(&name), RULE_READ_ONLY),
        End::Closed { .. } => Err(Errno::ACCESS.into()),
        End::Blocked | End::Proc => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use vmpl_abi::rules::RULE_PINNED;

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
            add_rules(&top.join(path), &mut |object, name, kinds| {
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
