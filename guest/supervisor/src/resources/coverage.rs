//! Foretells the verdicts of Landlock and the module, for tools that explain them. Nothing is enforced here.

use std::path::{Path, PathBuf};

use vmpl_confine::{FileAccess, Grant};
use vmpl_policy::{Policy, covers_by_name};

use super::{launch, restrictions};
use crate::tree;

const SELF: &str = "/proc/self";

/// A grant, with links followed.
struct Resolved {
    path: PathBuf,
    /// For a grant with a name, the directory above it that Landlock is given.
    directory: Option<PathBuf>,
    has_any_ending: bool,
    access: FileAccess,
}

impl Resolved {
    fn covers(&self, path: &Path) -> bool {
        path.starts_with(&self.path) || self.has_any_ending && covers_by_name(&self.path, path)
    }
}

/// What a policy allows of files and Unix sockets.
pub struct Coverage {
    files: Option<Vec<Resolved>>,
    outside_sockets: bool,
}

impl Coverage {
    /// Links are followed now.
    pub fn new(policy: &Policy) -> Self {
        let restrictions = restrictions(policy);
        let files = restrictions.files;
        Self {
            files: files.map(|grants| grants.into_iter().filter_map(resolve).collect()),
            outside_sockets: !restrictions.scope_unix_sockets,
        }
    }

    /// Adds what `vmpl run` allows in order to start `program`.
    pub fn with_program(mut self, program: &Path) -> Self {
        if let Some(files) = &mut self.files {
            files.extend(launch::grants(program).filter_map(resolve));
        }
        self
    }

    /// `resolved` is absolute and free of links. To create, remove or rename an entry takes
    /// [`FileAccess::Write`] on its directory. Any process counts as `/proc/self`.
    pub fn file(&self, resolved: &Path, access: FileAccess) -> bool {
        let as_self = as_self(resolved);
        let is_beneath = |it: &Resolved| {
            it.covers(resolved) || as_self.as_ref().is_some_and(|own| it.covers(own))
        };
        self.files.as_ref().is_none_or(|files| {
            let mut files = files.iter();
            files.any(|it| it.access.implies(access) && is_beneath(it))
        })
    }

    /// Whether `create` lets `resolved` be made and removed, whatever holds for its directory.
    pub fn name(&self, resolved: &Path) -> bool {
        self.names().any(|(_, it)| it.covers(resolved))
    }

    /// Whether it is a directory that may be made and listed, since it leads to such a name.
    pub fn way_to_name(&self, resolved: &Path) -> bool {
        self.names().any(|(directory, it)| {
            it.path.starts_with(resolved) && !directory.starts_with(resolved)
        })
    }

    fn names(&self) -> impl Iterator<Item = (&Path, &Resolved)> {
        let writable = self
            .files
            .iter()
            .flatten()
            .filter(|it| it.access == FileAccess::Write);
        writable.filter_map(|it| Some((it.directory.as_deref()?, it)))
    }

    /// Whether Landlock by itself would let `resolved` be executed.
    pub fn landlock_runs(&self, resolved: &Path) -> bool {
        let runs = |it: &Resolved| {
            it.access == FileAccess::Exec
                && resolved.starts_with(it.directory.as_ref().unwrap_or(&it.path))
        };
        self.files
            .as_ref()
            .is_none_or(|files| files.iter().any(runs))
    }

    /// Whether Unix sockets that were made outside the sandbox are in reach.
    pub fn outside_sockets(&self) -> bool {
        self.outside_sockets
    }
}

fn resolve(grant: Grant) -> Option<Resolved> {
    let (real, has_any_ending) = (
        grant.resolved_by(tree::canonicalize)?,
        grant.has_any_ending(),
    );
    let directory = grant
        .name
        .and_then(|_| tree::canonicalize(grant.path.as_ref()).ok());
    let own = tree::canonicalize(SELF.as_ref());
    let real = match own.ok().and_then(|own| real.strip_prefix(own).ok()) {
        Some(rest) => Path::new(SELF).join(rest),
        None => real,
    };
    Some(Resolved {
        path: real,
        directory,
        has_any_ending,
        access: grant.access,
    })
}

fn as_self(path: &Path) -> Option<PathBuf> {
    let mut inside = path.strip_prefix("/proc").ok()?.iter();
    inside.next()?.to_str()?.parse::<u32>().ok()?;
    Some(Path::new(SELF).join(inside.as_path()))
}

#[cfg(test)]
mod tests {
    use FileAccess::{Exec, Read, Write};

    use super::*;

    fn coverage(text: &str) -> Coverage {
        Coverage::new(&Policy::parse(&format!("version = 1\n{text}"), "p.toml").unwrap())
    }

    #[test]
    fn an_entry_covers_what_lies_beneath_its_real_path() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        std::fs::create_dir(top.join("out")).unwrap();
        std::os::unix::fs::symlink("out", top.join("link")).unwrap();
        let link = top.join("link");
        let files = coverage(&format!(
            "files = {{ write = [{link:?}], read = ['/proc/self'] }}"
        ));
        for (name, access, covered) in [
            ("out/a/b", Write, true),
            ("out", Read, true),
            ("out/a", Exec, false),
            ("outer", Read, false),
            (".", Write, false),
            ("/proc/12/maps", Read, true),
            ("/proc/meminfo", Read, false),
        ] {
            assert_eq!(files.file(&top.join(name), access), covered, "{name}");
        }
        let shell = Path::new("/bin/sh").canonicalize().unwrap();
        assert!(!files.file(&shell, Exec));
        assert!(files.with_program("/bin/sh".as_ref()).file(&shell, Exec));
        assert!(coverage("").file(&shell, Write));
    }
}
