//! `deny` in `[files]`: has the module enforce it, and tells afterwards which entry a path met.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs;
use vmpl_device::Sandbox;
use vmpl_error::Error;
use vmpl_files::route::Route;
use vmpl_policy::{PathEntry, Policy};

use super::paths::{locate, unfit};
use crate::tree;

fn entries(policy: &Policy) -> impl Iterator<Item = &PathEntry> {
    policy.files.iter().flat_map(|files| &files.deny)
}

/// It holds for every task of `sandbox`, however that enters.
pub fn enforce_deny_list(sandbox: &Sandbox, policy: &Policy) -> Result<(), Error> {
    entries(policy).try_for_each(|entry| {
        let denied = vmpl_confine::deny(sandbox, &locate(entry));
        denied.map_err(|error| unfit(policy, entry, &format!("cannot be denied: {error}")))
    })
}

/// Foretells the module's verdicts. Nothing is enforced here.
pub struct DenyList {
    /// Each entry's path, and where that led at the start.
    routes: Vec<(PathBuf, Route)>,
    /// By device and inode, the index of the entry that covers a file with several names.
    linked: OnceCell<BTreeMap<(u64, u64), usize>>,
}

impl DenyList {
    pub fn new(policy: &Policy) -> Self {
        let routes = entries(policy).map(locate);
        let routes = routes.filter_map(|path| tree::route(&path).map(|route| (path, route)));
        Self {
            routes: routes.collect(),
            linked: OnceCell::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.routes.is_empty()
    }

    /// What the entries close, free of links.
    pub fn into_ends(self) -> impl Iterator<Item = PathBuf> {
        self.routes.into_iter().map(|(_, route)| route.end)
    }

    /// The links on the way to that.
    pub fn into_links(self) -> impl Iterator<Item = PathBuf> {
        self.routes.into_iter().flat_map(|(_, route)| route.links)
    }

    /// The entry that closes `resolved`, which is absolute and has no link before its last name.
    pub fn closing(&self, resolved: &Path) -> Option<&Path> {
        let by_path = self.routes.iter().position(|(path, route)| {
            let is_own_link = |it: &PathBuf| it == resolved && it.file_name() == path.file_name();
            resolved.starts_with(&route.end) || route.links.iter().any(is_own_link)
        });
        let by_inode = || {
            let file = (!self.is_empty()).then(|| tree::symlink_metadata(resolved).ok())??;
            (!file.is_dir() && file.nlink() > 1).then_some(())?;
            let linked = self.linked.get_or_init(|| self.find_linked());
            linked.get(&(file.dev(), file.ino())).copied()
        };
        Some(&self.routes[by_path.or_else(by_inode)?].0)
    }

    /// The entry that keeps `resolved` in its place, as a step on its way.
    pub fn pinning(&self, resolved: &Path) -> Option<&Path> {
        let passes = |route: &Route| {
            route
                .links
                .iter()
                .chain([&route.end])
                .any(|it| it.starts_with(resolved))
        };
        Some(&self.routes.iter().find(|(_, route)| passes(route))?.0)
    }

    fn find_linked(&self) -> BTreeMap<(u64, u64), usize> {
        let mut linked = BTreeMap::new();
        for (index, (_, route)) in self.routes.iter().enumerate() {
            let mut note = |object: &OwnedFd| {
                let stat = fs::fstat(object)?;
                linked.insert((stat.st_dev, stat.st_ino), index);
                Ok(())
            };
            if let Ok(top) = tree::open(&route.end).map(OwnedFd::from) {
                // What cannot be examined only goes unexplained.
                let _ = note(&top).and_then(|()| vmpl_confine::for_each_way_in(&top, &mut note));
            }
        }
        linked
    }
}
