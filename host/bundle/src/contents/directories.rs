//! Packs a directory whole, and decides which of its links bring their targets along.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vmpl_bundle::{Head, Kind};
use vmpl_policy::Enclave;

use super::refusals::start_of;
use super::{Contents, is_own};

/// `files`, and the operator's directories if they lie where the policy does.
pub(super) fn left_out(enclave: &Enclave, project: &Path, files: &[&Path]) -> BTreeSet<PathBuf> {
    let encrypted = enclave.encrypted.iter().map(|it| &it.from);
    let mounted = encrypted.chain(enclave.untrusted.iter().map(|it| &it.from));
    let mounted = mounted.map(|it| project.join(OsStr::from_bytes(it)));
    let all = mounted.chain(files.iter().map(PathBuf::from));
    let with_real = all.flat_map(|it| [it.canonicalize().ok(), Some(it)]);
    with_real.flatten().collect()
}

/// Whether every user of this machine can read the file.
fn is_public(path: &Path) -> bool {
    let allows = |path: &Path, bit| path.metadata().is_ok_and(|it| it.mode() & bit != 0);
    allows(path, 0o4) && path.ancestors().skip(1).all(|it| allows(it, 0o1))
}

impl Contents<'_> {
    /// `top` has been added.
    pub(super) fn add_directory(&mut self, top: &Path) -> Result<()> {
        let mut pending = vec![top.to_owned()];
        while let Some(directory) = pending.pop() {
            if !self.walked.insert(directory.clone()) {
                continue;
            }
            // It does not depend on what exists: a clean checkout must give the same bundle.
            let is_whole = !(self.excluded.iter()).any(|it| it.parent() == Some(&directory));
            let kind = Kind::Directory { is_whole };
            self.files.insert(directory.clone().into(), kind);
            for place in self.entries(&directory)? {
                if self.is_left_out(&place) {
                    continue;
                }
                if is_own(&place) && place.ends_with("__pycache__") {
                    self.add_portable_bytecode(&place)?;
                    continue;
                }
                let kind = self.look(&place)?;
                if matches!(kind, Kind::File { .. }) && self.is_bundle(&place) {
                    continue;
                }
                self.insert(&place, &kind)?;
                match kind {
                    Kind::Directory { .. } => pending.push(place),
                    Kind::File { .. } => self.add_needs(&place, &place, false)?,
                    Kind::Link(_) => self.add_target(&place)?,
                }
            }
        }
        Ok(())
    }

    /// Sorted.
    pub(super) fn entries(&self, directory: &Path) -> Result<BTreeSet<PathBuf>> {
        let list = || -> std::io::Result<_> {
            let entries = fs::read_dir(self.on_host(directory))?;
            entries
                .map(|it| Ok(directory.join(it?.file_name())))
                .collect()
        };
        list().with_context(|| self.name(directory))
    }

    fn is_left_out(&self, place: &Path) -> bool {
        self.is_taken(place)
            || self.excluded.contains(place)
            || self.left_out.contains(&self.on_host(place))
            // It differs between checkouts, and holds all that was ever committed.
            || is_own(place) && place.ends_with(".git")
    }

    /// An earlier build may have left it.
    fn is_bundle(&self, place: &Path) -> bool {
        start_of(&self.on_host(place)).is_ok_and(|it| Head::len_from(&it).is_ok())
    }

    /// Nobody has named the target, and whoever wrote the directory chose it. So it comes along only
    /// if it is a public file in `/usr`, or for one of the system's own links in `/etc`.
    fn add_target(&mut self, link: &Path) -> Result<()> {
        let Ok(way) = self.find(link) else {
            self.unfollowed.insert(link.into());
            return Ok(());
        };
        let is_systems = link.starts_with("/usr") || link.starts_with("/etc");
        let is_installed = way.end.starts_with("/usr") || is_systems && way.end.starts_with("/etc");
        let is_excluded = way.end.ancestors().any(|it| self.excluded.contains(it));
        if way.is_file() && is_installed && !is_excluded && is_public(&way.end) {
            self.keep(&way)?;
            return self.add_needs(link, &way.end, false);
        }
        self.unfollowed.insert(link.into());
        Ok(())
    }

    /// A note for each link that leads somewhere on this machine, and nowhere in the bundle.
    pub(super) fn dead_links(&self) -> Vec<String> {
        let note = |link: &PathBuf| {
            let end = self.on_host(link).canonicalize().ok()?;
            let end = end.strip_prefix(&self.project).unwrap_or(&end);
            let is_dead = !self.has(link) && !self.is_taken(&vmpl_policy::in_bundle(end)?);
            is_dead.then(|| {
                format!(
                    "the link {} leads to {}, which is not packed; if the program needs it, add \
                     the link to `trusted`",
                    self.name(link),
                    crate::shown(end)
                )
            })
        };
        self.unfollowed.iter().filter_map(note).collect()
    }
}
