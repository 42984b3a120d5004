//! Sends the host the files that the command left in the guest's memory, and may well want.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};
use vmpl_wire::plan::{System, Writes};
use vmpl_wire::{Sender, ToHost};
use walkdir::WalkDir;

use crate::{archive, root};

#[derive(PartialEq)]
enum Keep {
    /// Only what is older than the run, and so was moved there. The rest are temporary files.
    Moved,
    /// Also what has no dot before its name, as a cache has.
    MovedOrVisible,
}

pub struct Leftovers {
    /// Directories that look like the host's. Some cannot be read-only.
    places: BTreeMap<PathBuf, Keep>,
    /// What init has put there.
    ours: HashSet<(u64, u64)>,
    start: SystemTime,
}

impl Leftovers {
    /// Call it before the command starts.
    pub fn watch(system: &System) -> Self {
        // `mv result ..` must not lose the file, even where `..` is /tmp.
        let shares = system
            .mounts
            .iter()
            .filter(|it| it.writes == Writes::ToHost);
        let shares = Vec::from_iter(shares.map(|share| Path::new(&share.path)));
        let mut places = BTreeMap::new();
        for share in &shares {
            places.extend(share.ancestors().map(|it| (it.into(), Keep::Moved)));
        }
        let parents = shares.iter().filter_map(|it| Some(it.parent()?.into()));
        let near = parents.chain([root::home(system)]);
        places.extend(near.map(|it| (it, Keep::MovedOrVisible)));
        places.retain(|it: &PathBuf, _| !system.mounts.iter().any(|m| it.starts_with(&m.path)));
        // The clock that dates files.
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let mut leftovers = Self {
            places,
            ours: HashSet::new(),
            start: SystemTime::UNIX_EPOCH + Duration::try_from(now).unwrap_or_default(),
        };
        leftovers.ours = leftovers.entries().map(|(_, it)| identity(&it)).collect();
        leftovers
    }

    fn entries(&self) -> impl Iterator<Item = (PathBuf, Metadata)> {
        let entries = self
            .places
            .keys()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
    }

    fn is_wanted(&self, path: &Path, metadata: &Metadata) -> bool {
        let is_hidden = path
            .file_name()
            .is_some_and(|it| it.as_encoded_bytes().starts_with(b"."));
        let was_moved = metadata.modified().is_ok_and(|time| time < self.start);
        let parent = path.parent().and_then(|it| it.metadata().ok());
        let is_mounted = parent.is_none_or(|parent| parent.dev() != metadata.dev());
        let keep = path.parent().and_then(|it| self.places.get(it));
        let is_shown = keep == Some(&Keep::MovedOrVisible) && !is_hidden;
        !self.ours.contains(&identity(metadata)) && !is_mounted && (was_moved || is_shown)
    }

    pub fn send(&self, host: &Sender) -> io::Result<()> {
        let wanted = self.entries().filter(|(path, it)| self.is_wanted(path, it));
        let trees = wanted.map(|(path, _)| WalkDir::new(path).follow_root_links(false));
        let mut archive = None;
        for entry in trees.flat_map(|tree| tree.same_file_system(true)) {
            let entry = entry?;
            if entry.file_type().is_file() || entry.file_type().is_symlink() {
                let archive = archive.get_or_insert_with(|| archive::new(host, ToHost::Leftovers));
                archive.follow_symlinks(false);
                let name = entry.path().strip_prefix("/").unwrap_or(entry.path());
                archive.append_path_with_name(entry.path(), name)?;
            }
        }
        archive.map_or(Ok(()), archive::finish)
    }
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}
