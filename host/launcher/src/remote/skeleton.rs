//! The program's root: a private temporary directory, with what init would make in a guest's memory.
//!
//! Its links are meant for the program. Here they would lead to this machine's own files, so Linux is never
//! left to follow one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access as Rights, access};
use rustix::time::{ClockId, clock_gettime};
use vmpl_files::route::Route;
use vmpl_process::message::say;
use vmpl_server::{Access, Root};
use vmpl_wire::plan::{Node, User};

use super::system;
use crate::etc::Account;
use crate::kept;
use crate::shares::Shares;

/// Where they are made, unless the caller has no home. No run can write there, and so none can plant a link for
/// another's supervisor to follow.
pub fn place() -> Option<PathBuf> {
    Some(kept::state_directory()?.join("vmpl/roots"))
}

/// It is removed when this is dropped.
pub struct Skeleton {
    top: PathBuf,
    /// By the program's paths: where it can write, and whether it may well want what it leaves there.
    scratch: BTreeMap<PathBuf, bool>,
    /// The directories in those that only lead to a share.
    stand_ins: BTreeSet<PathBuf>,
    /// The entries of `scratch` that are not the program's work.
    ours: BTreeSet<PathBuf>,
    made: SystemTime,
}

impl Skeleton {
    /// The program starts in `directory`.
    pub fn make(
        nodes: BTreeMap<PathBuf, Node>,
        shares: &Shares,
        account: &Account,
        user: &User,
        directory: &Path,
    ) -> io::Result<Self> {
        let (mut builder, prefix) = (
            tempfile::Builder::new(),
            format!("vmpl-{}-", std::process::id()),
        );
        let builder = builder
            .prefix(&prefix)
            .permissions(Permissions::from_mode(0o700));
        let own = place()
            .filter(|it| fs::create_dir_all(it).is_ok() && access(it, Rights::WRITE_OK).is_ok());
        // The clock that dates files.
        let now = Duration::try_from(clock_gettime(ClockId::RealtimeCoarse));
        let mut this = Self {
            top: builder
                .tempdir_in(own.unwrap_or_else(std::env::temp_dir).canonicalize()?)?
                .keep(),
            scratch: BTreeMap::new(),
            stand_ins: BTreeSet::new(),
            ours: BTreeSet::new(),
            made: SystemTime::UNIX_EPOCH + now.unwrap_or_default(),
        };
        fs::create_dir(this.source("/".as_ref()))?;
        for path in shares.directories.keys() {
            this.create(path, &Node::Directory)?;
        }
        for (path, node) in nodes.iter().chain(&system::fixed()) {
            this.create(path, node)?;
        }
        let home = this.resolve(account.home.as_ref())?;
        let for_root = (user.uid == 0).then_some("/run");
        let places = for_root.into_iter().chain(["/var/tmp"]).map(PathBuf::from);
        for place in places
            .chain([home.clone()])
            .filter(|it| !shares.contains(it))
        {
            this.create(&place, &Node::Directory)?;
            let mut writable = shares
                .directories
                .keys()
                .filter(|it| shares.is_writable(it));
            let is_near = place == home || writable.any(|it| it.parent() == Some(&place));
            this.scratch.insert(place, is_near);
        }
        this.ours = this.entries()?.into_iter().collect();
        // What is moved to one would be lost. But programs keep caches beside their toolchains, as in ~/.cargo.
        let is_for_caches =
            |it: &Path| is_hidden(it) && it.starts_with(&home) && !directory.starts_with(it);
        let is_directory = |it: &Path| {
            this.source(it)
                .symlink_metadata()
                .is_ok_and(|it| it.is_dir())
        };
        let stand_ins = this
            .ours
            .iter()
            .filter(|it| is_directory(it) && !is_for_caches(it));
        this.stand_ins = stand_ins.cloned().collect();
        Ok(this)
    }

    /// Only its owner may enter it.
    pub fn top(&self) -> &Path {
        &self.top
    }

    /// Our name for the program's real `path`.
    fn source(&self, path: &Path) -> PathBuf {
        let mut source = self.top.join("root");
        source.extend(path.iter().skip(1));
        source
    }

    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let route = Route::by(path, &|it| self.source(it).read_link().ok());
        Ok(route.ok_or(rustix::io::Errno::LOOP)?.end)
    }

    /// What is there already stays. Call it only before the program starts.
    pub fn create(&self, path: &Path, node: &Node) -> io::Result<()> {
        let (parent, name) =
            (path.parent().zip(path.file_name())).ok_or(ErrorKind::InvalidInput)?;
        let parent = self.source(&self.resolve(parent)?);
        let place = parent.join(name);
        let attempt = || match node {
            Node::Directory => fs::create_dir(&place),
            Node::File(bytes) => io::Write::write_all(&mut fs::File::create_new(&place)?, bytes),
            Node::Link(target) => symlink(target, &place),
        };
        match attempt() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir_all(parent).and_then(|()| attempt())
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// Of two at one path, the later counts.
    pub fn roots(&self) -> Vec<Root> {
        let fixed = [Path::new("/")]
            .into_iter()
            .chain(self.stand_ins.iter().map(PathBuf::as_path));
        let scratch = self
            .scratch
            .keys()
            .map(|it| (it.as_path(), Access::ReadWrite));
        let root = |(path, access): (&Path, _)| Root {
            path: path.into(),
            source: self.source(path),
            access,
        };
        fixed
            .map(|it| (it, Access::Static))
            .chain(scratch)
            .map(root)
            .collect()
    }

    /// Those of `scratch`, by the program's paths.
    fn entries(&self) -> io::Result<Vec<PathBuf>> {
        let mut entries = Vec::new();
        for place in self.scratch.keys() {
            for entry in fs::read_dir(self.source(place))? {
                entries.push(place.join(entry?.file_name()));
            }
        }
        entries.sort();
        Ok(entries)
    }

    /// Once the server has ended: saves what a guest's init would send the host, and says where.
    pub fn keep_leftovers(self) -> Result<Option<String>> {
        let is_wanted = |path: &PathBuf| {
            let is_near = path.parent().and_then(|it| self.scratch.get(it)) == Some(&true);
            let modified = self
                .source(path)
                .symlink_metadata()
                .and_then(|it| it.modified());
            let was_moved = modified.is_ok_and(|time| time < self.made);
            !self.ours.contains(path) && (was_moved || is_near && !is_hidden(path))
        };
        let keep = || {
            for source in self.scratch.keys().map(|it| self.source(it)) {
                ensure!(
                    source.canonicalize()? == source,
                    "a link has taken the place of {}",
                    source.display()
                );
                open_up(&source);
            }
            let wanted = self.entries()?.into_iter().filter(is_wanted);
            let names = Vec::from_iter(wanted.map(|it| PathBuf::from_iter(it.iter().skip(1))));
            kept::keep_entries(&self.source("/".as_ref()), &names)
        };
        let (kept, top) = (keep(), self.top.clone());
        if kept.is_err() {
            std::mem::forget(self);
        }
        kept.with_context(|| {
            format!(
                "cannot keep the files that the command left; they are still in {}",
                top.display()
            )
        })
    }
}

fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b".")
}

/// Lets us move or empty every directory from `top` down. Go leaves its cache read-only.
fn open_up(top: &Path) {
    let mut next = vec![top.to_owned()];
    while let Some(directory) = next.pop() {
        if let Ok(found) = directory.symlink_metadata() {
            let opened = Permissions::from_mode(found.permissions().mode() | 0o700);
            let _ = fs::set_permissions(&directory, opened);
        }
        let entries = fs::read_dir(&directory).into_iter().flatten().flatten();
        let below = entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
        next.extend(below.map(|it| it.path()));
    }
}

impl Drop for Skeleton {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.top) {
            say(format_args!(
                "cannot remove {}: {error}",
                self.top.display()
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_of_the_programs_leads_nothing_out_of_the_skeleton() {
        let guard = tempfile::tempdir().unwrap();
        let outside = guard.path().canonicalize().unwrap();
        let nodes = [
            ("/home".into(), Node::Link(outside.clone().into())),
            ("/home/file".into(), Node::File(Vec::new())),
        ];
        let account = Account {
            name: "me".into(),
            home: "/home/me".into(),
        };
        let (shares, user) = (Shares::default(), User::default());
        let skeleton =
            Skeleton::make(nodes.into(), &shares, &account, &user, "/".as_ref()).unwrap();
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
        assert!(skeleton.source(&outside.join("file")).is_file());
        assert_eq!(skeleton.scratch.get(&outside.join("me")), Some(&true));
        let top = skeleton.top().to_owned();
        assert_eq!(skeleton.keep_leftovers().unwrap(), None);
        assert!(!top.exists());
    }
}
