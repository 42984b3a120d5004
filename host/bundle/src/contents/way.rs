//! Follows a path as the enclave's kernel will, and remembers each directory and link on the way.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use vmpl_bundle::{DIRECTORY, Kind};
use vmpl_policy::in_bundle;

use super::{Contents, PART, is_own};

/// Linux's limit.
const MAX_LINKS: usize = 40;

pub struct Way {
    pub steps: Vec<(PathBuf, Kind)>,
    /// It is free of links.
    pub end: PathBuf,
}

impl Way {
    fn root() -> Self {
        let (steps, end) = (Vec::new(), "/".into());
        Self { steps, end }
    }

    /// Of the end.
    pub fn kind(&self) -> &Kind {
        let step = self.steps.iter().rfind(|it| it.0 == self.end);
        step.map_or(&PART, |it| &it.1)
    }

    pub fn is_file(&self) -> bool {
        matches!(self.kind(), Kind::File { .. })
    }

    pub fn is_executable(&self) -> bool {
        matches!(self.kind(), Kind::File { is_executable, .. } if *is_executable)
    }
}

impl Contents<'_> {
    /// Adds nothing. A relative `path` starts at `/app`.
    pub(super) fn find(&self, path: &Path) -> Result<Way> {
        let mut way = Way::root();
        self.follow(&Path::new(DIRECTORY).join(path), &mut way, &mut 0)?;
        Ok(way)
    }

    /// The way to the innermost directory above `place` that exists, and the rest of `place`.
    pub(super) fn find_start<'p>(&self, place: &'p Path) -> (Way, &'p Path) {
        let start = |above| {
            let way = self.find(above).ok().filter(|it| !it.is_file())?;
            Some((way, place.strip_prefix(above).ok()?))
        };
        let found = place.ancestors().skip(1).find_map(start);
        found.unwrap_or((Way::root(), place))
    }

    fn follow(&self, path: &Path, way: &mut Way, links: &mut usize) -> Result<()> {
        for component in path.components() {
            ensure!(!way.is_file(), "{} is no directory", self.name(&way.end));
            let name = match component {
                Component::Normal(name) => name,
                Component::CurDir => continue,
                Component::ParentDir => {
                    way.end.pop();
                    continue;
                }
                _ => {
                    way.end = "/".into();
                    continue;
                }
            };
            let place = way.end.join(name);
            let kind = self.look(&place)?;
            way.steps.push((place.clone(), kind.clone()));
            let Kind::Link(target) = kind else {
                way.end = place;
                continue;
            };
            let target = Path::new(OsStr::from_bytes(&target));
            *links += 1;
            ensure!(*links <= MAX_LINKS, "its links form a loop");
            let directory = way.end.strip_prefix(DIRECTORY);
            ensure!(
                !directory.is_ok_and(|it| in_bundle(&it.join(target)).is_none()),
                "the link {} leaves the policy's directory by `..`, and so would lead elsewhere in \
                 a bundle; copy the file, or link to its full path",
                self.name(&place)
            );
            self.follow(target, way, links)?;
        }
        Ok(())
    }

    /// What the bundle has or would have at `place`, which has no link before its last name.
    pub(super) fn look(&self, place: &Path) -> Result<Kind> {
        if let Some(kind) = self.files.get(place.as_os_str()) {
            return Ok(kind.clone());
        }
        let name = || self.name(place);
        ensure!(
            !self.is_taken(place),
            "{} lies where no trusted file can",
            name()
        );
        if self.stands_for_project(place) {
            return Ok(Kind::Link(DIRECTORY.into()));
        }
        let path = self.on_host(place);
        let metadata = fs::symlink_metadata(&path).with_context(name)?;
        Ok(if metadata.is_file() {
            Kind::File {
                size: metadata.len(),
                // The other two bits depend on the umask.
                is_executable: metadata.mode() & 0o100 != 0,
                modified: 0,
            }
        } else if metadata.is_dir() {
            PART
        } else if metadata.is_symlink() {
            let mut target = fs::read_link(&path).with_context(name)?;
            if let Ok(rest) = target.strip_prefix(&self.project)
                && self.stands_for_project(&self.project)
            {
                target = Path::new(DIRECTORY).iter().chain(rest).collect();
            }
            Kind::Link(target.into_os_string().into_vec())
        } else {
            bail!(
                "{} is a socket, a FIFO or a device, which no bundle can hold; remove it, or add \
                 it to `exclude`",
                name()
            )
        })
    }

    /// Something may name a file of the project by its full path, as the `#!` lines of a virtual
    /// environment do. That path then becomes a link to `/app`, where a bundle can have a link.
    fn stands_for_project(&self, place: &Path) -> bool {
        let is_fixed = ["/", "/tmp", "/run"].iter().any(|it| place == *it);
        place == self.project && !is_fixed && !is_own(place)
    }

    pub(super) fn keep(&mut self, way: &Way) -> Result<()> {
        let mut steps = way.steps.iter();
        steps.try_for_each(|(place, kind)| self.insert(place, kind))
    }

    pub(super) fn insert(&mut self, place: &Path, kind: &Kind) -> Result<()> {
        if self.files.contains_key(place.as_os_str()) {
            return Ok(());
        }
        if let Kind::File { .. } = kind {
            self.refuse_secret(place)?;
        }
        if self.stands_for_project(place) {
            self.notes.insert(
                "the policy or a trusted file names the policy's directory by its full path, so \
                 the bundle holds that path, and its identity depends on it"
                    .into(),
            );
        }
        self.files.insert(place.into(), kind.clone());
        Ok(())
    }
}
