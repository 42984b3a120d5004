//! Decides what the guest may not change or see.
//!
//! A file's [`Place`] follows from its directory's and from its name, when the guest looks it up.
//! The guest can move nothing into or out of a protected place, so the answer lasts.
//!
//! A worker is a guest here too: the server of its jobs asks the same questions.

pub mod host;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{ErrorKind, Result};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags};
use rustix::io::Errno;

use crate::host::{Found, Inode, Name};

/// Set-user-ID and set-group-ID.
pub const SET_ID: u32 = 0o6000;
/// Bounds the host's memory. A further `.git` or `HEAD` of the guest's is protected like any other.
const MAX_MADE: usize = 1 << 16;

/// From the least to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Restriction {
    #[default]
    Free,
    /// A directory on the way to something protected, which must keep its name.
    Pinned,
    Protected,
    /// Not to be read.
    Closed,
    /// Not to be found.
    Hidden,
}

/// Where git, if the user ran it, would look for a repository.
#[derive(Clone, Copy, PartialEq)]
pub enum WorkTree {
    /// One that the launcher named, so the guest has started no repository anywhere in it.
    Named,
    /// One that seemed to hold a `.git`, by its top. The guest can make a directory seem so, after
    /// it has put a repository there. So each is kept apart from all others, even those around it.
    Found(Inode),
}

#[derive(Clone, Copy, Default)]
pub struct Place {
    pub restriction: Restriction,
    pub work_tree: Option<WorkTree>,
    /// The index of its [`Rule`].
    rule: Option<usize>,
}

impl Place {
    /// What holds for a file that is in both places.
    pub fn and(self, other: Self) -> Self {
        Self {
            restriction: self.restriction.max(other.restriction),
            work_tree: other.work_tree.or(self.work_tree),
            rule: self.rule.or(other.rule),
        }
    }
}

/// What the launcher asks for, by real paths.
#[derive(Default)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
pub struct Paths {
    /// A path that the guest may not change, move or create
    #[cfg_attr(feature = "clap", arg(long))]
    pub protect: Vec<PathBuf>,
    /// A path that the guest may not see
    #[cfg_attr(feature = "clap", arg(long))]
    pub hide: Vec<PathBuf>,
    /// A path that the guest may see, if it may not see all
    #[cfg_attr(feature = "clap", arg(long))]
    pub only: Vec<PathBuf>,
    /// A directory below which the guest may not start a repository
    #[cfg_attr(feature = "clap", arg(long))]
    pub work_tree: Vec<PathBuf>,
    /// Protect every .git that the guest has not made
    #[cfg_attr(feature = "clap", arg(long))]
    pub protect_git: bool,
    /// Protect every HEAD that the guest has not made, and the configuration beside it
    #[cfg_attr(feature = "clap", arg(long))]
    pub protect_bare: bool,
}

/// One component of those paths.
struct Rule {
    place: Place,
    entries: Vec<(Name, usize)>,
    /// If there are any, the directory's other entries are hidden.
    shown: Vec<Name>,
}

impl Rule {
    fn new(index: usize) -> Self {
        let place = Place {
            restriction: Restriction::Pinned,
            work_tree: None,
            rule: Some(index),
        };
        Self {
            place,
            entries: Vec::new(),
            shown: Vec::new(),
        }
    }
}

pub struct Protection {
    /// A tree, with the share's root first.
    rules: Vec<Rule>,
    /// `.git`, if it is protected.
    git: Option<Name>,
    /// `HEAD`, if it is. It marks a bare repository.
    head: Option<Name>,
    /// Each of those that the guest made, with the time that tells it from a later use of its number.
    made: HashSet<(Inode, (i64, u32))>,
    /// Protected files that have further hard links.
    linked: HashSet<Inode>,
    /// Whether the search for those has found them all. It is put off until it is needed.
    is_complete: Option<bool>,
}

impl Protection {
    pub fn new(root: &Path, paths: &Paths) -> Self {
        let mut protection = Self {
            rules: vec![Rule::new(0)],
            git: Name::new(b".git").ok().filter(|_| paths.protect_git),
            head: Name::new(b"HEAD").ok().filter(|_| paths.protect_bare),
            made: HashSet::new(),
            linked: HashSet::new(),
            is_complete: None,
        };
        for path in &paths.protect {
            match path.strip_prefix(root) {
                // It was shared by name.
                Ok(_) if path == root => {}
                Ok(below) => protection.add(below).restriction = Restriction::Protected,
                Err(_) => {
                    let stat = fs::statx(fs::CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::INO);
                    protection.linked.extend(stat.iter().map(Inode::of));
                }
            }
        }
        for below in paths.hide.iter().flat_map(|path| path.strip_prefix(root)) {
            protection.add(below).restriction = Restriction::Hidden;
        }
        let only = paths.only.iter().flat_map(|path| path.strip_prefix(root));
        let is_outermost = |path: &&Path| {
            let mut above = only.clone().filter(|it| it != path);
            !above.any(|it| path.starts_with(it))
        };
        for below in only.clone().filter(is_outermost) {
            for (directory, name) in below
                .ancestors()
                .flat_map(|it| it.parent().zip(it.file_name()))
            {
                let rule = protection.add(directory).rule.expect("it has been added");
                protection.rules[rule]
                    .shown
                    .extend(Name::new(name.as_bytes()));
            }
        }
        // A `.git` that is shared by name is no part of its work tree.
        let is_git = root.iter().any(|name| name == ".git");
        for path in paths.work_tree.iter().filter(|_| !is_git) {
            let path = if root.starts_with(path) { root } else { path };
            if let Ok(below) = path.strip_prefix(root) {
                protection.add(below).work_tree = Some(WorkTree::Named);
            }
        }
        protection
    }

    fn add(&mut self, path: &Path) -> &mut Place {
        let mut at = 0;
        for name in path.iter().flat_map(|name| Name::new(name.as_bytes())) {
            let known = self.rules[at]
                .entries
                .iter()
                .find(|(other, _)| *other == name);
            at = known.map(|(_, next)| *next).unwrap_or_else(|| {
                let next = self.rules.len();
                self.rules[at].entries.push((name, next));
                self.rules.push(Rule::new(next));
                next
            });
        }
        &mut self.rules[at].place
    }

    pub fn root(&self) -> Place {
        self.rules[0].place
    }

    fn rules_in(&self, directory: Place) -> impl Iterator<Item = (&Name, Place)> {
        let entries = directory
            .rule
            .into_iter()
            .flat_map(|index| &self.rules[index].entries);
        entries.map(|(name, index)| (name, self.rules[*index].place))
    }

    fn is_left_out(&self, directory: Place, name: &[u8]) -> bool {
        let shown = directory
            .rule
            .map_or(&[][..], |index| &self.rules[index].shown);
        !shown.is_empty() && shown.iter().all(|it| it.bytes() != name)
    }

    /// Whether a listing of `directory` must leave out `name`.
    pub fn hides(&self, directory: Place, name: &[u8]) -> bool {
        let mut rules = self.rules_in(directory);
        rules
            .any(|(other, place)| place.restriction == Restriction::Hidden && other.bytes() == name)
            || !matches!(name, b"." | b"..") && self.is_left_out(directory, name)
    }

    /// The place of the entry `name`, which is `found` or does not exist, in `directory`.
    fn place(
        &self,
        (directory, around): (&File, Place),
        name: &Name,
        found: Option<&Statx>,
    ) -> Result<Place> {
        let mut place = Place::default();
        for (other, its_place) in self.rules_in(around) {
            if is_same_entry(directory, name, found, other)? {
                place = place.and(its_place);
            }
        }
        let inherited = match found {
            _ if self.is_left_out(around, name.bytes()) => Restriction::Hidden,
            _ if around.restriction >= Restriction::Protected => around.restriction,
            Some(stat) if self.is_mark(directory, name, stat)? && !self.was_made(stat) => {
                Restriction::Protected
            }
            _ => Restriction::Free,
        };
        place.restriction = place.restriction.max(inherited);
        place.work_tree = place.work_tree.or(around.work_tree);
        // A work tree may hold a `HEAD` already, and a configuration would make it a repository.
        if is_configuration(name)
            && (place.work_tree.is_some() && holds_head(directory)?
                || self.holds(directory, &self.head)?)
        {
            place.restriction = place.restriction.max(Restriction::Protected);
        }
        Ok(place)
    }

    /// The place of `found`, which is the entry `name` of `directory`, and of all that it holds.
    pub fn enter(
        &self,
        directory: (&File, Place),
        name: &Name,
        found: &Found,
        is_mount: bool,
    ) -> Result<Place> {
        let mut place = self.place(directory, name, Some(&found.stat))?;
        if place.restriction == Restriction::Hidden {
            return Err(Errno::NOENT.into());
        }
        if is_mount && host::is_kernel_interface(&found.file)? {
            place.restriction = Restriction::Closed;
        }
        if host::kind(&found.stat) == FileType::Directory
            && place.restriction < Restriction::Protected
            && place.work_tree != Some(WorkTree::Named)
            // If we cannot look inside, the guest may be hiding a repository.
            && self.holds_git(&found.file).unwrap_or(true)
        {
            place.work_tree = Some(WorkTree::Found(Inode::of(&found.stat)));
        }
        Ok(place)
    }

    /// Whether the guest may take `name` from `found`, or give it to another file.
    pub fn check_free(
        &self,
        (directory, around): (&File, Place),
        name: &Name,
        found: Option<&Statx>,
    ) -> Result<()> {
        if self.place((directory, around), name, found)?.restriction != Restriction::Free
            || around.work_tree.is_some()
                && found.is_none()
                && would_start_repository(directory, name)?
        {
            return Err(Errno::ROFS.into());
        }
        Ok(())
    }

    /// Whether a rename between directories in these places may move or replace `found`.
    pub fn check_move(&self, found: &Found, from: Place, to: Place) -> Result<()> {
        if host::kind(&found.stat) != FileType::Directory {
            return Ok(());
        }
        if self.is_repository(&found.file)? {
            return Err(Errno::ROFS.into());
        }
        // It may hold a repository. `mv` then copies it, and each entry is judged.
        if from.work_tree != to.work_tree {
            return Err(Errno::XDEV.into());
        }
        // In a named work tree, no repository could take its place.
        if from.work_tree != Some(WorkTree::Named) && self.encloses_git(&found.file)? {
            return Err(Errno::ROFS.into());
        }
        Ok(())
    }

    fn marks(&self) -> impl Iterator<Item = &Name> {
        self.git.iter().chain(&self.head)
    }

    fn is_mark(&self, directory: &File, name: &Name, stat: &Statx) -> Result<bool> {
        for mark in self.marks() {
            if is_same_entry(directory, name, Some(stat), mark)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn was_made(&self, stat: &Statx) -> bool {
        self.made.contains(&(Inode::of(stat), host::birth(stat)))
    }

    /// Notes that the guest has just given a file this name.
    pub fn named(&mut self, directory: &File, name: &Name, stat: &Statx) -> Result<()> {
        if self.made.len() < MAX_MADE && self.is_mark(directory, name, stat)? {
            self.made.insert((Inode::of(stat), host::birth(stat)));
        }
        Ok(())
    }

    /// Notes that the guest has removed one name of a file, which was `stat` before.
    pub fn removed(&mut self, stat: &Statx) {
        if stat.stx_nlink < 2 || host::kind(stat) == FileType::Directory {
            self.made.remove(&(Inode::of(stat), host::birth(stat)));
        }
    }

    fn holds(&self, directory: &File, mark: &Option<Name>) -> Result<bool> {
        let Some(mark) = mark else {
            return Ok(false);
        };
        Ok(host::stat_at(directory, mark)?.is_some_and(|stat| !self.was_made(&stat)))
    }

    /// Whether `directory` is the top of a work tree that the guest has not made.
    fn holds_git(&self, directory: &File) -> Result<bool> {
        self.holds(directory, &self.git)
    }

    /// Whether it is that, or a bare repository.
    fn is_repository(&self, directory: &File) -> Result<bool> {
        Ok(self.holds_git(directory)? || self.holds(directory, &self.head)?)
    }

    /// Whether such a repository lies anywhere below `top`. Moving it would free its path for another.
    fn encloses_git(&self, top: &File) -> Result<bool> {
        let mut pending = Vec::from_iter(self.git.iter().map(|_| PathBuf::from(".")));
        while let Some(path) = pending.pop() {
            let (flags, how) = (OFlags::DIRECTORY, ResolveFlags::NO_SYMLINKS);
            let directory: File = match fs::openat2(top, &path, flags, Mode::empty(), how) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => continue,
                opened => opened?.into(),
            };
            if self.is_repository(&directory)? {
                return Ok(true);
            }
            host::list(&directory, 0, |entry| {
                if let FileType::Directory | FileType::Unknown = entry.file_type()
                    && let Ok(name) = Name::new(entry.file_name().to_bytes())
                {
                    pending.push(path.join(OsStr::from_bytes(name.bytes())));
                }
                Ok(true)
            })?;
        }
        Ok(false)
    }

    /// Whether a file in a free place may have a hard link in a protected one.
    pub fn has_protected_link(&mut self, root: &File, stat: &Statx) -> bool {
        if stat.stx_nlink < 2 || host::kind(stat) == FileType::Directory {
            return false;
        }
        if self.is_complete.is_none() {
            self.is_complete = Some(self.find_links(root).is_ok());
        }
        self.is_complete == Some(false) || self.linked.contains(&Inode::of(stat))
    }

    fn find_links(&mut self, root: &File) -> Result<()> {
        let mut pending = vec![(PathBuf::from("."), self.root(), host::stat(root)?)];
        while let Some((path, place, stat)) = pending.pop() {
            let mut search = || {
                let (flags, how) = (OFlags::DIRECTORY, ResolveFlags::NO_SYMLINKS);
                let directory = fs::openat2(root, &path, flags, Mode::empty(), how)?.into();
                for (name, place, stat) in self.entries(&directory, place)? {
                    if host::kind(&stat) == FileType::Directory {
                        pending.push((path.join(OsStr::from_bytes(name.bytes())), place, stat));
                    } else if place.restriction >= Restriction::Protected && stat.stx_nlink > 1 {
                        self.linked.insert(Inode::of(&stat));
                    }
                }
                Result::Ok(())
            };
            // The guest can close a directory of the caller's in order to hide it, but no other.
            let is_foreign = stat.stx_uid != rustix::process::geteuid().as_raw();
            match search() {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) if error.kind() == ErrorKind::PermissionDenied && is_foreign => {}
                other => other?,
            }
        }
        Ok(())
    }

    /// The entries of `directory` that are protected, or below which something may be.
    fn entries(&self, directory: &File, around: Place) -> Result<Vec<(Name, Place, Statx)>> {
        let mut entries = Vec::new();
        if host::is_kernel_interface(directory)? {
            return Ok(entries);
        }
        host::list(directory, 0, |entry| {
            let Ok(name) = Name::new(entry.file_name().to_bytes()) else {
                return Ok(true);
            };
            let is_plain = entry.file_type() == FileType::RegularFile
                && !is_configuration(&name)
                && !self.marks().any(|mark| resembles(&name, mark));
            if !(is_plain && around.restriction == Restriction::Free)
                && let Some(stat) = host::stat_at(directory, &name)?
            {
                let place = self.place((directory, around), &name, Some(&stat))?;
                if place.restriction != Restriction::Free || self.git.is_some() {
                    entries.push((name, place, stat));
                }
            }
            Ok(true)
        })?;
        Ok(entries)
    }
}

/// Whether a new entry `name` could make git take `directory` for a repository, bare or not, and run
/// the commands in its configuration.
fn would_start_repository(directory: &File, name: &Name) -> Result<bool> {
    for mark in [Name::new(b".git")?, Name::new(b"HEAD")?] {
        if *name == mark {
            return Ok(true);
        }
        // Only a trial tells whether this directory ignores case.
        if folded(name) == folded(&mark) {
            fs::mknodat(
                directory,
                name.get(),
                FileType::RegularFile,
                Mode::empty(),
                0,
            )?;
            let found = host::stat_at(directory, name);
            let is_mark = found.and_then(|it| is_same_entry(directory, name, it.as_ref(), &mark));
            fs::unlinkat(directory, name.get(), AtFlags::empty())?;
            return is_mark;
        }
    }
    Ok(false)
}

/// Whether git would obey an entry `name` beside a `HEAD`. A `.git` there takes the repository's place.
fn is_configuration(name: &Name) -> bool {
    ["config", "config.worktree", "commondir", "hooks", ".git"].contains(&folded(name).as_str())
}

fn holds_head(directory: &File) -> Result<bool> {
    Ok(host::stat_at(directory, &Name::new(b"HEAD")?)?.is_some())
}

/// Whether `name` stands for the entry `other`, as it can where the file system ignores case.
fn is_same_entry(
    directory: &File,
    name: &Name,
    found: Option<&Statx>,
    other: &Name,
) -> Result<bool> {
    if name == other || !resembles(name, other) {
        return Ok(name == other);
    }
    Ok(match (found, host::stat_at(directory, other)?) {
        (Some(stat), Some(others)) => Inode::of(stat) == Inode::of(&others),
        // Only creating the one would show whether it is the other.
        (None, None) => folded(name) == folded(other),
        _ => false,
    })
}

/// Whether any file system could take one name for the other: by its case, by Unicode's rules, or
/// as a short name of FAT.
fn resembles(name: &Name, other: &Name) -> bool {
    let is_odd = |name: &[u8]| !name.is_ascii() || name.contains(&b'~') || name.ends_with(b".");
    let (name, other) = (name.bytes(), other.bytes());
    name.eq_ignore_ascii_case(other) || is_odd(name) || is_odd(other)
}

fn folded(name: &Name) -> String {
    let name = String::from_utf8_lossy(name.bytes());
    let name = name.trim_end_matches('.').to_uppercase().to_lowercase();
    // Unicode's folding drops the characters that do not print.
    name.replace(|c: char| !c.is_ascii() && !c.is_alphanumeric(), "")
}
