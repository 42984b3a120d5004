//! Decides which host directories the guest sees.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use vmpl_files::repository::{GIT, Repository};
use vmpl_files::route::Route;
use vmpl_wire::plan::Bundle;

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
    /// Entries within read-only shares that the guest may not see.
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

    /// Shows only the bundle and its directories. Those lie in the share that `vmpl run` would have, so
    /// that the same is protected.
    pub fn plan_bundle(working_directory: &Path, asked: &[Share], bundle: &Bundle) -> Result<Self> {
        let mut shares = Self {
            homes: homes().collect(),
            ..Self::default()
        };
        shares.add_asked(asked, working_directory)?;
        let directories = bundle.directories.iter().map(Path::new);
        let is_here = |path: &Path| path.starts_with(working_directory);
        let is_named =
            |path: &Path| (shares.asked.iter()).any(|it| is_here(it) && path.starts_with(it));
        if directories.clone().any(|it| is_here(it) && !is_named(it)) {
            shares.add_working_directory(working_directory)?;
        }
        let file = Path::new(&bundle.path);
        if let Some(parent) = file.parent().filter(|_| !shares.contains(file)) {
            ensure!(
                !belongs_to_guest(parent),
                "the guest needs its own {}, so move the bundle to another directory",
                parent.display()
            );
            shares.directories.insert(parent.into(), Access::ReadOnly);
        }
        let wanted = directories.chain([file]).map(PathBuf::from);
        shares.only = wanted.chain(shares.asked.clone()).collect();
        shares.check_served()?;
        Ok(shares)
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

    /// What git would run in `directory`, and the file servers may leave open: they spare a repository
    /// that their guest has made, though for a later run it is the user's.
    pub fn unprotected_repository(&self, directory: &Path) -> Result<Repository> {
        let is_known = self.work_trees.iter().any(|it| directory.starts_with(it));
        if is_known || !self.is_writable(directory) || directory.iter().any(|name| name == GIT) {
            return Ok(Repository::default());
        }
        let mut repository = Repository::around(directory)?;
        for named in &self.asked {
            repository.release(named);
        }
        Ok(repository)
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

    /// Keeps the guest from changing the file at `path`, or where that name leads.
    pub fn protect(&mut self, path: &Path) {
        let stops = Route::to(path).into_iter().flat_map(Route::stops);
        // A file that lies elsewhere may have a hard link in a share.
        let stops = Vec::from_iter(
            stops.filter(|it| self.is_writable(it) || it.is_file() && !it.is_symlink()),
        );
        self.protected.extend(stops);
    }

    /// Protects a directory of vmpl's own, even from a guest that is trusted with the rest.
    pub fn keep_out_of(&mut self, directory: &Path) -> Result<()> {
        let real = Route::to(directory).map_or(directory.into(), |route| route.end);
        let is_exposed = |path: &&PathBuf| path.starts_with(&real) && self.is_writable(path);
        if let Some(path) = self.directories.keys().find(is_exposed) {
            bail!(
                "cannot share {}: vmpl keeps its own files there",
                path.display()
            );
        }
        // Otherwise the guest could not make a directory on the way, such as `.cache`, for its own use.
        if let Some(parent) = real.parent().filter(|it| self.is_writable(it)) {
            let _ = std::fs::DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(parent);
        }
        self.protect(directory);
        Ok(())
    }

    /// Keeps the guest from what git would run later, but for what `--share` names.
    pub fn protect_repositories(&mut self, working_directory: &Path) -> Result<()> {
        let is_in_git = |path: &Path| path.iter().any(|name| name == GIT);
        self.protect_git = true;
        if is_in_git(working_directory)
            && self.is_writable(working_directory)
            && !self
                .asked
                .iter()
                .any(|it| is_in_git(it) && working_directory.starts_with(it))
        {
            self.directories
                .insert(working_directory.into(), Access::ReadOnly);
        }
        let writable = self.directories.keys().filter(|it| self.is_writable(it));
        let starts = BTreeSet::from_iter(writable.map(PathBuf::as_path).chain([working_directory]));
        let starts = starts.into_iter().filter(|it| !is_in_git(it));
        let repositories: Vec<_> = starts.map(Repository::around).collect::<Result<_>>()?;
        for mut repository in repositories {
            for named in &self.asked {
                repository.release(named);
            }
            repository
                .protected
                .iter()
                .for_each(|path| self.protect(path));
            self.work_trees.extend(repository.work_tree);
        }
        Ok(())
    }

    /// Keeps the guest from planting a command that the caller's shell would run in place of `ls`
    /// or `git`: in the project's part of the `PATH`, unless `--share` names that.
    pub fn protect_commands(&mut self, working_directory: &Path, directories: &[PathBuf]) {
        if self.holds_home(working_directory) {
            return;
        }
        let is_within = |it: &Path| it.starts_with(working_directory) && it != working_directory;
        let named = Vec::from_iter(self.asked.iter().filter(|it| is_within(it)));
        // It need not exist yet, and a link of the project's may lead out of it.
        let routes = directories.iter().filter_map(|path| Route::to(path));
        let mut stops = Vec::from_iter(routes.flat_map(Route::stops));
        stops.retain(|it| {
            is_within(it) && self.is_writable(it) && !named.iter().any(|name| it.starts_with(name))
        });
        self.protected.extend(stops);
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn share(path: impl Into<PathBuf>, access: Access) -> Share {
        let path = path.into();
        Share { path, access }
    }

    fn plan(directory: impl AsRef<Path>, asked: &[Share]) -> Result<Shares> {
        Shares::plan_for(directory.as_ref(), asked, None, Vec::new())
    }

    fn scratch() -> (tempfile::TempDir, PathBuf, PathBuf) {
        let guard = tempfile::tempdir().unwrap();
        let outer = guard.path().canonicalize().unwrap();
        let inner = outer.join("inner");
        fs::create_dir(&inner).unwrap();
        (guard, outer, inner)
    }

    #[test]
    fn only_the_working_directory_is_writable_by_default() {
        let shares = plan("/home/me/project", &[]).unwrap();
        for (path, access) in &shares.directories {
            match SYSTEM.contains(&path.to_str().unwrap()) {
                true => assert_eq!(*access, Access::Static),
                false => assert_eq!(path, Path::new("/home/me/project")),
            }
        }
        assert!(shares.contains(Path::new("/usr/bin/env")));
        assert!(shares.contains(Path::new("/home/me/project/a")));
        assert!(!shares.contains(Path::new("/home/me/project2")));
        assert!(!shares.contains(Path::new("/etc/shadow")));
    }

    #[test]
    fn a_system_directory_is_no_working_directory() {
        for path in [
            "/", "/usr", "/usr/bin", "/etc/ssh", "/proc/1", "/run", "/var",
        ] {
            assert!(plan(path, &[]).is_err(), "{path}");
        }
        for path in ["/usr/src/app", "/var/tmp", "/dev/shm/x", "/run/user/7"] {
            let shares = plan(path, &[]).unwrap();
            assert_eq!(shares.directories[Path::new(path)], Access::ReadWrite);
        }
    }

    #[test]
    fn the_home_directory_is_shared_only_by_name() {
        let (_guard, outer, home) = scratch();
        let plan = |directory: &Path, asked: &[Share]| {
            let shares = Shares::plan_for(directory, asked, None, vec![home.clone()]);
            shares.map(|it| it.is_writable(directory)).ok()
        };
        assert_eq!([plan(&home, &[]), plan(&outer, &[])], [None; 2]);
        assert_eq!(plan(&home.join("project"), &[]), Some(true));
        assert_eq!(plan(&home, &[share(&home, Access::ReadWrite)]), Some(true));
        assert_eq!(plan(&home, &[share(&outer, Access::ReadOnly)]), Some(false));
    }

    #[test]
    fn git_is_writable_only_by_name() {
        let (_guard, outer, _) = scratch();
        let (git, hooks) = (outer.join(".git"), outer.join(".git/hooks"));
        fs::create_dir_all(&hooks).unwrap();
        let may_write_hooks = |directory: &Path, asked: &[Share]| {
            let mut shares = plan(directory, asked).unwrap();
            shares.protect_repositories(directory).unwrap();
            shares.is_writable(&hooks) && !shares.protected.contains(&hooks)
        };
        for directory in [&outer, &hooks] {
            assert!(!may_write_hooks(directory, &[]));
            assert!(!may_write_hooks(
                directory,
                &[share(&outer, Access::ReadWrite)]
            ));
            assert!(may_write_hooks(
                directory,
                &[share(&git, Access::ReadWrite)]
            ));
        }
    }

    #[test]
    fn a_system_directory_that_was_asked_for_stays_read_only() {
        let shares = plan("/usr/share", &[share("/usr", Access::ReadOnly)]).unwrap();
        assert!(!shares.directories.values().any(|a| *a == Access::ReadWrite));
    }

    #[test]
    fn the_working_directory_is_read_only_only_by_name() {
        let (_guard, outer, inner) = scratch();
        let access = |asked| plan(&inner, &[asked]).unwrap().directories[&inner];
        assert_eq!(access(share(&inner, Access::ReadOnly)), Access::ReadOnly);
        assert_eq!(access(share(&outer, Access::ReadOnly)), Access::ReadWrite);
        let shares = plan(&inner, &[share(&outer, Access::Scratch)]).unwrap();
        assert_eq!(shares.nearest(&inner), Some((&*outer, Access::Scratch)));
    }

    #[test]
    fn vmpls_own_directory_is_not_writable_even_by_name() {
        let (_guard, outer, inner) = scratch();
        let mut shares = plan(&outer, &[]).unwrap();
        shares.keep_out_of(&inner).unwrap();
        assert!(shares.protected.contains(&inner));
        assert!(plan(&inner, &[]).unwrap().keep_out_of(&inner).is_err());
    }

    #[test]
    fn a_writable_parent_exposes_a_read_only_share() {
        let (_guard, outer, inner) = scratch();
        let shares = plan(&outer, &[share(&inner, Access::ReadOnly)]).unwrap();
        assert_eq!(shares.exposed_by(&outer), [&inner]);
        assert!(shares.exposed_by(&inner).is_empty());
    }

    #[test]
    fn a_share_keeps_the_name_it_was_given() {
        let (_guard, outer, inner) = scratch();
        let link = outer.join("link");
        std::os::unix::fs::symlink("inner", &link).unwrap();
        let shares = plan("/home/me", &[share(&link, Access::ReadWrite)]).unwrap();
        assert_eq!(shares.links[&link], inner);
        assert_eq!(shares.directories[&inner], Access::ReadWrite);

        fs::create_dir(inner.join("below")).unwrap();
        let shares = plan("/home/me", &[share(link.join("below/"), Access::Static)]).unwrap();
        assert_eq!(shares.links[&link], inner);
        assert!(!shares.links.contains_key(&link.join("below")));
    }

    #[test]
    fn a_link_in_the_project_shares_nothing_outside_it() {
        let (_guard, outer, inner) = scratch();
        std::os::unix::fs::symlink("..", inner.join("data")).unwrap();
        assert!(plan(&inner, &[share(inner.join("data"), Access::ReadOnly)]).is_err());
        assert!(plan(&inner, &[share(outer, Access::ReadOnly)]).is_ok());
    }

    #[test]
    fn the_projects_commands_are_writable_only_by_name() {
        let (_guard, outer, inner) = scratch();
        let protected = |asked: &[Share]| {
            let mut shares = plan(&outer, asked).unwrap();
            shares.protect_commands(&outer, &[outer.clone(), inner.clone(), "/usr/bin".into()]);
            Vec::from_iter(shares.protected)
        };
        assert_eq!(
            protected(&[share(&outer, Access::ReadWrite)]),
            [inner.as_path()]
        );
        assert!(protected(&[share(&inner, Access::ReadWrite)]).is_empty());

        let (missing, link) = (outer.join("missing/bin"), outer.join("tools"));
        std::os::unix::fs::symlink("/usr", &link).unwrap();
        let mut shares = plan(&outer, &[]).unwrap();
        shares.protect_commands(&outer, &[missing.clone(), link.join("bin")]);
        assert_eq!(Vec::from_iter(shares.protected), [missing, link]);

        let venv = outer.join(".venv");
        std::os::unix::fs::symlink(&inner, &venv).unwrap();
        let mut shares = plan(&outer, &[share(&venv, Access::ReadWrite)]).unwrap();
        shares.protect_commands(&outer, &[venv.join("bin")]);
        assert_eq!(Vec::from_iter(shares.protected), [venv]);
    }

    #[test]
    fn what_cannot_be_shared_is_named() {
        for path in ["/", "/proc", "/dev", "/etc/passwd", "/no/such/directory"] {
            let error = plan("/home/me", &[share(path, Access::ReadOnly)]).unwrap_err();
            assert_eq!(error.to_string(), format!("cannot share {path}"));
        }
    }
}
