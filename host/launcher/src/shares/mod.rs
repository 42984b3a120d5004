//! Decides which host directories the guest sees, or a program on a worker.

mod bundle;
mod protection;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use vmpl_files::route::Route;

use super::options::{Access, Share};

pub const SYSTEM: [&str; 7] = [
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32",
];
/// Each share takes a slot on the PCI bus.
const MAX_SHARES: usize = 24;

/// A client of a guest that stays gets only what it needs to judge a path.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shares {
    /// By real path, so parents come first.
    pub directories: BTreeMap<PathBuf, Access>,
    /// The real path of a root file system, which takes the place of the system's directories.
    #[serde(skip)]
    root: Option<PathBuf>,
    /// Symbolic links that give the directories their usual names.
    #[serde(skip)]
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// Entries within writable shares that the guest may not change, move or replace, nor create if
    /// they are missing. The last part of a path may be a symbolic link, and no other.
    #[serde(with = "any_paths")]
    pub protected: BTreeSet<PathBuf>,
    /// Whether the same holds for every `.git` that the guest has not made itself.
    pub protect_git: bool,
    /// Beneath these real paths, the guest may make no repository either.
    #[serde(with = "any_paths")]
    pub work_trees: BTreeSet<PathBuf>,
    /// Entries that the guest may not see.
    #[serde(with = "any_paths")]
    pub hidden: BTreeSet<PathBuf>,
    /// For a bundle: all that the guest sees of the directories that `--share` does not name.
    #[serde(skip)]
    pub only: Vec<PathBuf>,
    /// The guest is up, so no directory can be added.
    is_fixed: bool,
    /// The real paths of what `--share` names.
    asked: Vec<PathBuf>,
    /// The device and inode of each directory, once the guest stays. Its server keeps hold of that one.
    identities: Vec<Option<(u64, u64)>>,
    /// The real paths of the caller's home directories.
    #[serde(with = "any_paths")]
    homes: BTreeSet<PathBuf>,
}

/// serde refuses a `Path` that is not Unicode.
mod any_paths {
    use std::ffi::OsString;

    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(paths: &BTreeSet<PathBuf>, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(paths.iter().map(|path| path.as_os_str()))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeSet<PathBuf>, D::Error> {
        let paths = Vec::<OsString>::deserialize(from)?;
        Ok(paths.into_iter().map(Into::into).collect())
    }
}

impl Shares {
    pub fn plan(working_directory: &Path, asked: &[Share], root: Option<PathBuf>) -> Result<Self> {
        Self::plan_for(working_directory, asked, root, homes().collect())
    }

    fn add_asked(&mut self, asked: &[Share], working_directory: &Path) -> Result<()> {
        for share in asked {
            let context = || format!("cannot share {}", share.path.display());
            let path = self.add(share, working_directory).with_context(context)?;
            self.asked.push(path);
        }
        Ok(())
    }

    fn check_served(&self) -> Result<()> {
        ensure!(
            self.served().count() <= MAX_SHARES,
            "the guest has room for only {MAX_SHARES} shared directories; share a parent of some"
        );
        match self.served().find(|it| it.0.to_str().is_none()) {
            Some((path, _)) => bail!("cannot share {}: its name is not UTF-8", path.display()),
            None => Ok(()),
        }
    }

    pub fn plan_for(
        working_directory: &Path,
        asked: &[Share],
        root: Option<PathBuf>,
        homes: Vec<PathBuf>,
    ) -> Result<Self> {
        let system = SYSTEM.map(Path::new).into_iter().filter(|_| root.is_none());
        let mut shares = Self {
            root: root.clone(),
            homes: homes.into_iter().collect(),
            ..Self::default()
        };
        for path in system {
            if let Ok(target) = path.read_link() {
                shares.links.insert(path.into(), target);
            } else if path.is_dir() {
                shares.directories.insert(path.into(), Access::Static);
            }
        }
        shares.add_asked(asked, working_directory)?;
        shares.add_working_directory(working_directory)?;
        let is_in_root = |path: &&PathBuf| root.as_ref().is_some_and(|it| path.starts_with(it));
        if let Some(path) = shares
            .directories
            .keys()
            .filter(is_in_root)
            .find(|it| shares.is_writable(it))
        {
            bail!(
                "{0} is part of the root, which must not change under the guest; \
                 start elsewhere, or pass --share {0}:scratch",
                path.display()
            );
        }
        shares.check_served()?;
        for share in asked {
            shares.add_name(&share.path);
        }
        Ok(shares)
    }

    fn identities(&self) -> impl Iterator<Item = Option<(u64, u64)>> {
        let found = self.directories.keys().map(|path| path.metadata().ok());
        found.map(|it| it.map(|it| (it.dev(), it.ino())))
    }

    /// For a guest that stays: no directory is added from now on.
    pub fn fix(&mut self) {
        (self.is_fixed, self.identities) = (true, self.identities().collect());
    }

    /// A directory that has been moved or replaced since [`Self::fix`].
    pub fn replaced(&self) -> Option<&PathBuf> {
        let mut all = self
            .directories
            .keys()
            .zip(self.identities().zip(&self.identities));
        all.find(|(_, (now, then))| now != *then).map(|it| it.0)
    }

    /// Each directory that has a file server, in the order of their tags.
    pub fn served(&self) -> impl Iterator<Item = (&Path, Access)> {
        let shares = self
            .directories
            .iter()
            .map(|(path, access)| (&**path, *access));
        shares.chain(self.root.as_deref().map(|root| (root, Access::Static)))
    }

    /// Copies the symbolic links along `name`, if it leads into a share.
    pub fn add_name(&mut self, name: &Path) {
        let route = Route::to(name).filter(|route| self.contains(&route.end));
        for link in route.into_iter().flat_map(|route| route.links) {
            if let Ok(target) = link.canonicalize()
                && !self.contains(&link)
                && !belongs_to_guest(&link)
            {
                self.links.entry(link).or_insert(target);
            }
        }
    }

    /// Copies those by which the caller's shell has reached the working directory.
    pub fn add_shell_name(&mut self) {
        if let Some(name) = std::env::var_os("PWD") {
            self.add_name(name.as_ref());
        }
    }

    /// Shows the real path `directory` read-only, without its `hidden` entries, if there is room.
    pub fn add_toolchain(&mut self, directory: &Path, hidden: Vec<PathBuf>) -> bool {
        let fits = self.directories.len() < MAX_SHARES && directory.to_str().is_some();
        if !fits || self.is_fixed || belongs_to_guest(directory) {
            return false;
        }
        self.directories.insert(directory.into(), Access::Static);
        self.links.retain(|link, _| !link.starts_with(directory));
        self.hidden.extend(hidden);
        // A share within a hidden directory needs a way to it.
        let leads_to_share =
            |path: &&PathBuf| self.directories.keys().any(|it| it.starts_with(path));
        while let Some(way) = self.hidden.iter().find(leads_to_share).cloned() {
            self.hidden.remove(&way);
            if !self.directories.contains_key(&way) {
                let entries = way.read_dir().into_iter().flatten().flatten();
                self.hidden.extend(entries.map(|entry| entry.path()));
            }
        }
        true
    }

    /// Returns the real path.
    fn add(&mut self, share: &Share, working_directory: &Path) -> Result<PathBuf> {
        let path = share.path.canonicalize()?;
        ensure!(path.is_dir(), "it is not a directory");
        ensure!(!belongs_to_guest(&path), "the guest needs its own");
        refuse_planted_link(&share.path, working_directory)?;
        self.directories.insert(path.clone(), share.access);
        Ok(path)
    }

    fn add_working_directory(&mut self, path: &Path) -> Result<()> {
        let holds_home = self.holds_home(path);
        let name = path.display();
        match self.nearest(path) {
            Some((_, Access::ReadWrite | Access::Scratch)) => {}
            Some((found, _))
                if self.is_named(found) && (found == path || is_system(path) || holds_home) => {}
            _ if belongs_to_guest(path) => bail!(
                "the working directory is shared with the guest, and {name} cannot be; \
                 change to another directory"
            ),
            _ if is_system(path) => bail!(
                "the guest could write to the working directory, and {name} is a system \
                 directory; change to another, or pass --share .:ro"
            ),
            _ if holds_home => bail!(
                "the working directory is shared with the guest, and {name} has your keys and \
                 settings in it; change to a project's directory, or pass --share . to mean it"
            ),
            _ => {
                self.directories.insert(path.into(), Access::ReadWrite);
            }
        }
        Ok(())
    }

    fn nearest<'a>(&self, path: &'a Path) -> Option<(&'a Path, Access)> {
        path.ancestors()
            .find_map(|parent| Some((parent, *self.directories.get(parent)?)))
    }

    /// Whether the guest sees the host's file at this real path.
    pub fn contains(&self, path: &Path) -> bool {
        let mut parents = path.ancestors();
        let decisive =
            parents.find(|it| self.directories.contains_key(*it) || self.hidden.contains(*it));
        decisive.is_some_and(|it| self.directories.contains_key(it))
    }

    fn holds_home(&self, directory: &Path) -> bool {
        self.homes.iter().any(|home| home.starts_with(directory))
    }

    pub fn is_named(&self, directory: &Path) -> bool {
        self.asked.iter().any(|path| path == directory)
    }

    pub fn is_writable(&self, path: &Path) -> bool {
        matches!(self.nearest(path), Some((_, Access::ReadWrite)))
    }

    /// Whether the real path `prefix` holds much else beside any programs in it.
    pub fn is_personal(&self, prefix: &Path) -> bool {
        let below = |home: &PathBuf| ["", ".local", ".local/share"].map(|name| home.join(name));
        let places = self.homes.iter().flat_map(below);
        let places = places.chain(std::env::var_os("XDG_DATA_HOME").map(PathBuf::from));
        let mut places = places.filter_map(|place| Route::to(&place));
        prefix.ends_with(".local") || places.any(|place| place.end.starts_with(prefix))
    }

    /// The read-only shares that the guest could write by way of `parent`.
    pub fn exposed_by(&self, parent: &Path) -> Vec<&Path> {
        if self.directories.get(parent) != Some(&Access::ReadWrite) {
            return Vec::new();
        }
        let read_only = self.directories.iter();
        let read_only = read_only.filter(|(_, access)| **access != Access::ReadWrite);
        let paths = read_only.map(|(path, _)| path.as_path());
        paths.filter(|path| path.starts_with(parent)).collect()
    }
}

fn homes() -> impl Iterator<Item = PathBuf> {
    let homes = super::etc::homes().into_iter();
    homes.filter_map(|home| home.canonicalize().ok())
}

/// Fails if `name` leaves the working directory by a link in it.
pub fn refuse_planted_link(name: &Path, working_directory: &Path) -> Result<()> {
    let is_ours = |it: &PathBuf| it.starts_with(working_directory);
    match Route::to(name) {
        Some(route) if !is_ours(&route.end) && route.links.iter().any(is_ours) => bail!(
            "a link in the working directory leads to {}, and an earlier run could have left it; \
             if you mean that directory, name it",
            route.end.display()
        ),
        _ => Ok(()),
    }
}

fn is_within(path: &Path, parents: &[&str]) -> bool {
    parents.iter().any(|parent| path.starts_with(parent))
}

/// Whether a share at `path` would hide something that init sets up.
pub fn belongs_to_guest(path: &Path) -> bool {
    Path::new(vmpl_wire::PREFIX).starts_with(path)
        || is_within(path, &[vmpl_wire::PREFIX, "/proc", "/sys", "/dev"])
            && !path.starts_with("/dev/shm")
}

/// Whether `path` is too important to be writable just because the caller happens to be in it.
fn is_system(path: &Path) -> bool {
    let whole = ["/var", "/var/lib", "/home", "/opt"].map(Path::new);
    whole.contains(&path)
        || is_within(path, &["/etc", "/boot"])
        || is_within(path, &SYSTEM) && !is_within(path, &["/usr/src", "/usr/local/src"])
}
