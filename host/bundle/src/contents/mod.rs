//! Chooses the files of a bundle: those that the policy lists, and all that they need.
//!
//! A *place* is a path in the bundle. It is the same on this machine, but for `/app`, which stands for
//! the policy's directory, the *project*. Nothing is ever run, and the builder's environment, umask and
//! clock play no part.

mod directories;
mod dynamic;
mod libraries;
mod programs;
mod python;
mod refusals;
mod way;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vmpl_bundle::{DIRECTORY, Kind};
use vmpl_policy::{Enclave, is_kernels};

use crate::shown;
pub use libraries::CACHE;
pub use programs::DEFAULT_PATH;
pub use python::source_of;
pub use refusals::{holds_key, is_owner_key};

const PART: Kind = Kind::Directory { is_whole: false };

pub struct Contents<'a> {
    enclave: &'a Enclave,
    /// With links resolved.
    project: PathBuf,
    /// By place, in the order of the format.
    pub files: BTreeMap<OsString, Kind>,
    /// The texts of `inline`.
    pub inline: BTreeMap<PathBuf, &'a str>,
    /// The places of `exclude`, with links resolved.
    excluded: BTreeSet<PathBuf>,
    /// Paths on this machine that no directory is packed with.
    left_out: BTreeSet<PathBuf>,
    walked: BTreeSet<PathBuf>,
    /// The links in directories that were packed without what they lead to.
    unfollowed: BTreeSet<PathBuf>,
    loader: libraries::Loader,
    notes: BTreeSet<String>,
}

/// Whether `place` is part of the project.
fn is_own(place: &Path) -> bool {
    place.starts_with(DIRECTORY)
}

impl<'a> Contents<'a> {
    /// Holds only `inline` so far. `left_out` are the policy and the output.
    pub fn new(enclave: &'a Enclave, project: &Path, left_out: &[&Path]) -> Result<Self> {
        let mut contents = Self {
            enclave,
            project: project.into(),
            files: BTreeMap::from([(DIRECTORY.into(), PART)]),
            inline: BTreeMap::new(),
            excluded: BTreeSet::new(),
            left_out: directories::left_out(enclave, project, left_out),
            walked: BTreeSet::new(),
            unfollowed: BTreeSet::new(),
            loader: libraries::Loader::new(enclave),
            notes: BTreeSet::new(),
        };
        for place in &enclave.exclude {
            let (way, rest) = contents.find_start(place);
            contents.excluded.insert(way.end.join(rest));
        }
        for (place, text) in &enclave.inline {
            contents.add_text(place, text)?;
        }
        Ok(contents)
    }

    fn add_text(&mut self, place: &Path, text: &'a str) -> Result<()> {
        let (way, rest) = self.find_start(place);
        let place = way.end.join(rest);
        self.keep(&way)?;
        for directory in place.ancestors().skip(1).filter(|it| it.parent().is_some()) {
            self.files.entry(directory.into()).or_insert(PART);
        }
        let file = Kind::File {
            size: text.len() as u64,
            is_executable: false,
            modified: 0,
        };
        self.files.insert(place.clone().into(), file);
        self.inline.insert(place, text);
        Ok(())
    }

    /// Adds an entry of `trusted`.
    pub fn add(&mut self, place: &Path) -> Result<()> {
        let way = self.find(place)?;
        self.keep(&way)?;
        let is_listed = || (self.enclave.trusted.iter()).any(|it| way.end.starts_with(&it.path));
        if is_own(place) && !is_own(&way.end) && !way.end.starts_with("/usr") && !is_listed() {
            self.notes.insert(format!(
                "{} leads to {}, which is packed too",
                self.name(place),
                shown(&way.end)
            ));
        }
        match way.kind() {
            Kind::Directory { .. } => self.add_directory(&way.end),
            _ => self.add_needs(place, &way.end, true),
        }
    }

    /// Whether the program would find something at `place`.
    pub fn has(&self, place: &Path) -> bool {
        self.find(place).is_ok_and(|way| {
            let mut steps = way.steps.iter();
            steps.all(|(place, _)| self.files.contains_key(place.as_os_str()))
        })
    }

    /// Whether the directory at `place` has been packed with its entries.
    pub fn has_whole(&self, place: &Path) -> bool {
        self.walked.contains(place)
    }

    /// Call it last. Returns what the user should know.
    pub fn finish(&mut self) -> Result<Vec<String>> {
        self.date_sources().context("cannot read compiled Python")?;
        let (links, libraries) = (self.dead_links(), self.missing_libraries());
        let notes = std::mem::take(&mut self.notes).into_iter();
        Ok(notes.chain(few(links)).chain(few(libraries)).collect())
    }

    pub fn on_host(&self, place: &Path) -> PathBuf {
        match place.strip_prefix(DIRECTORY) {
            Ok(rest) => self.project.iter().chain(rest).collect(),
            Err(_) => place.into(),
        }
    }

    /// As a policy would have it, for a message.
    fn name(&self, place: &Path) -> String {
        match place.strip_prefix(DIRECTORY) {
            Ok(rest) if rest.as_os_str().is_empty() => ".".into(),
            rest => shown(rest.unwrap_or(place)),
        }
    }

    /// Whether something other than a trusted file will be at `place`.
    fn is_taken(&self, place: &Path) -> bool {
        is_kernels(place) || self.enclave.is_mounted(place)
    }
}

fn few(mut notes: Vec<String>) -> Vec<String> {
    const SHOWN: usize = 5;
    let more = notes.split_off(SHOWN.min(notes.len())).len();
    notes.extend((more > 0).then(|| format!("and {more} more like these")));
    notes
}
