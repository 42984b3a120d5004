//! Follows a path.
//!
//! A link of the outside's stays outside. Otherwise Linux could answer that `out/log` leads to
//! `/tmp/key`, and have the program read its own secret aloud.

use linux_raw_sys::general::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, S_ISVTX};
use vmpl_bundle::is_name;
use vmpl_outside::{Attributes, MAX_PATH};

use super::inode::{Kind, Life};
use super::{Body, Location, Volume};
use crate::prelude::*;

const MAX_NAME: usize = 255;
const MAX_LINKS: u32 = 40;

// The bits of a mode.
pub const READ: u32 = 4;
pub const WRITE: u32 = 2;
pub const EXECUTE: u32 = 1;

/// Whether a link at the end of a path is followed.
#[derive(Clone, Copy, PartialEq)]
pub enum Follow {
    Yes,
    /// Only if a slash comes after it.
    No,
    /// The call is about the name itself.
    Never,
}

/// Where a path leads. Its directory exists, and its last component may not.
pub struct Found {
    pub at: Location,
    pub node: Option<Rc<Inode>>,
    /// The path ends with a slash.
    pub wants_directory: bool,
}

impl Found {
    pub fn existing(self) -> Result<(Location, Rc<Inode>)> {
        let node = self.node.ok_or(ENOENT)?;
        require(!self.wants_directory || node.is_directory(), ENOTDIR)?;
        Ok((self.at, node))
    }
}

pub(super) struct Walk<'a> {
    task: &'a Task<'a>,
    started: u64,
    /// The caller will have the outside confirm the result, so an old entry will do.
    pub may_guess: bool,
    /// So will no entry, at the end.
    pub creates: bool,
    pub has_guessed: bool,
    /// The directory of the first link of the outside's that has been followed.
    led_from: Option<Rc<Inode>>,
}

impl<'a> Walk<'a> {
    pub fn new(task: &'a Task<'a>) -> Self {
        task.kernel.fs.cache.prune(&task.kernel.fs.root);
        Self {
            task,
            started: task.kernel.clock.now(),
            may_guess: false,
            creates: false,
            has_guessed: false,
            led_from: None,
        }
    }

    pub fn run(&mut self, start: i32, path: &[u8], follow: Follow) -> Result<Found> {
        let root = &self.task.kernel.fs.root;
        require(!path.is_empty(), ENOENT)?;
        let mut directory = match (path[0], start) {
            (b'/', _) => root.clone(),
            (_, AT_FDCWD) => self.task.process.directory.borrow().clone(),
            (_, fd) => self.task.any_file(fd.cast_unsigned())?.inode.clone(),
        };
        let (mut path, mut position, mut links) = (path.to_vec(), 0, 0);
        let found = loop {
            position += path[position..]
                .iter()
                .take_while(|&&it| it == b'/')
                .count();
            let rest = &path[position..];
            let (name, after) =
                rest.split_at(rest.iter().position(|&it| it == b'/').unwrap_or(rest.len()));
            let (is_last, wants_directory) =
                (after.iter().all(|&it| it == b'/'), !after.is_empty());
            let (at, node) = self.step(&directory, rest, name, is_last)?;
            let follows =
                !is_last || follow == Follow::Yes || follow == Follow::No && wants_directory;
            let (at, node) = match node.as_ref().map(|it| &it.body) {
                Some(Body::Link { target, is_foreign }) if follows => {
                    links += 1;
                    require(links <= MAX_LINKS && !self.has_guessed, ELOOP)?;
                    if *is_foreign {
                        self.led_from.get_or_insert_with(|| directory.clone());
                    }
                    if target.starts_with(b"/") {
                        directory = root.clone();
                    }
                    (path, position) = ([target, after].concat(), 0);
                    continue;
                }
                Some(Body::DamagedLink) if follows => return Err(EIO),
                Some(Body::Jump(at, node)) if follows => (at.clone(), Some(node.clone())),
                _ => (at, node),
            };
            if is_last {
                break Found {
                    at,
                    node,
                    wants_directory,
                };
            }
            directory = node.ok_or(ENOENT)?;
            position += name.len();
        };
        if let Some(from) = self
            .led_from
            .as_ref()
            .filter(|_| self.task.kernel.bundle.is_some())
        {
            // Or what is written to one untrusted directory could turn up in another.
            let directory = found.node.as_ref().filter(|it| it.is_directory());
            let to = directory.or(found.at.directory.as_ref()).and_then(mount_of);
            require(to.is_some() && to == mount_of(from), EXDEV)?;
        }
        if let Some(node) = found.node.as_ref().filter(|_| self.led_from.is_some()) {
            // The private directories are one step from the root, in whatever call comes next.
            let is_harmless = node.is_outside() || matches!(node.body, Body::Device(_));
            require(is_harmless && !Rc::ptr_eq(node, root), EXDEV)?;
            if let Ok(directory) = node.directory()
                && node.ancestors().any(|it| !it.is_outside())
            {
                directory.is_led_to.set(true);
            }
        }
        Ok(found)
    }

    /// `rest` starts with `name`.
    fn step(
        &mut self,
        parent: &Rc<Inode>,
        rest: &[u8],
        name: &[u8],
        is_last: bool,
    ) -> Result<(Location, Option<Rc<Inode>>)> {
        let (task, directory) = (self.task, parent.directory()?);
        task.check_rights(parent, &Location::new(parent, b""), EXECUTE)?;
        if matches!(name, b"" | b"." | b"..") {
            require(!self.has_guessed, ELOOP)?;
            if name == b".." && directory.is_led_to.get() {
                self.led_from.get_or_insert_with(|| parent.clone());
            }
            let is_root = Rc::ptr_eq(parent, &task.kernel.fs.root);
            let node = if name == b".." && !is_root {
                directory.parent().ok_or(ENOENT)?
            } else {
                parent.clone()
            };
            return Ok((Location::new(&node, b""), Some(node)));
        }
        require(name.len() <= MAX_NAME, ENAMETOOLONG)?;
        let entry = directory.entry(name);
        let node = match (entry.as_ref().map(|it| it.life), &directory.kind) {
            (Some(Life::Mounted), _) => entry.and_then(|it| it.node),
            (Some(Life::Cached(stamp)), _) if task.kernel.holds(stamp, self.started) => {
                entry.and_then(|it| it.node)
            }
            (None, Kind::Outside)
                if directory
                    .listed
                    .get()
                    .is_some_and(|it| task.kernel.holds(it, self.started)) =>
            {
                None
            }
            (_, Kind::Outside) => match entry.and_then(|it| it.node) {
                Some(old)
                    if self.may_guess && matches!(old.body, Body::Directory(_) | Body::File(_)) =>
                {
                    self.has_guessed = true;
                    Some(old)
                }
                None if self.may_guess && self.creates && is_last => {
                    self.has_guessed = true;
                    None
                }
                old => {
                    // What follows a link may be private.
                    let is_link = old.is_some_and(|it| matches!(it.body, Body::Link { .. }));
                    let names = if is_link { name } else { rest }
                        .split(|&it| it == b'/')
                        .filter(|it| !it.is_empty());
                    task.kernel
                        .look_up(parent, &Vec::from_iter(names.take_while(|it| is_name(it))))?;
                    directory.child(name)
                }
            },
            // Whether or not the name exists, since that is private too.
            _ if self.led_from.is_some() => return Err(EXDEV),
            (_, Kind::Damaged) => return Err(EIO),
            (_, Kind::Partial) => {
                task.kernel.note_missed(parent, rest);
                None
            }
            (_, Kind::Proc(listing)) => task.proc_child(parent, listing, name),
            _ => entry.and_then(|it| it.node),
        };
        if node
            .as_ref()
            .is_some_and(|it| Volume::is_confidential(it.device()))
        {
            task.kernel.note_private_input();
        }
        Ok((Location::new(parent, name), node))
    }
}

/// What tells the mount of an outside directory from the others.
fn mount_of(directory: &Rc<Inode>) -> Option<*const Inode> {
    let outside = directory.ancestors().take_while(|it| it.is_outside());
    outside.last().map(|it| Rc::as_ptr(&it))
}

impl Task<'_> {
    pub fn get_path(&self, address: Address) -> Result<Vec<u8>> {
        self.get_string(address, MAX_PATH)
    }

    /// `start` is a descriptor, or `AT_FDCWD`.
    pub fn walk(&self, start: i32, path: &[u8], follow: Follow) -> Result<Found> {
        require(!path.contains(&0), ENOENT)?;
        Walk::new(self).run(start, path, follow)
    }

    /// The existing file that the arguments of a `*at` call name. `flags` are `AT_*` bits.
    pub fn find(&self, start: i32, path: Address, flags: u32) -> Result<(Location, Rc<Inode>)> {
        let may_be_empty = flags & AT_EMPTY_PATH != 0;
        let path = if may_be_empty && path == Address::NULL {
            Vec::new()
        } else {
            self.get_path(path)?
        };
        let follow = if flags & AT_SYMLINK_NOFOLLOW == 0 {
            Follow::Yes
        } else {
            Follow::No
        };
        match (path.is_empty() && may_be_empty, start) {
            (false, _) => self.walk(start, &path, follow)?.existing(),
            (true, AT_FDCWD) => self.walk(start, b".", follow)?.existing(),
            (true, fd) => self
                .any_file(fd.cast_unsigned())
                .map(|it| (it.location(), it.inode.clone())),
        }
    }

    /// Whether the process has the ids that the server has, so that Linux judges outside files for it.
    pub(super) fn is_like_server(&self) -> bool {
        let ids = self.process.credentials.borrow();
        (ids.user.effective, ids.group.effective) == self.kernel.system.owner
    }

    /// The attributes by which the kernel must judge an access, if Linux cannot.
    pub(super) fn attributes_to_judge(
        &self,
        node: &Inode,
        at: &Location,
    ) -> Result<Option<Attributes>> {
        match node.is_outside() && self.is_like_server() {
            true => Ok(None),
            false => self.kernel.attributes(node, at).map(Some),
        }
    }

    /// `rights` are bits of a mode.
    pub fn check_rights(&self, node: &Inode, at: &Location, rights: u32) -> Result {
        let attributes = self.attributes_to_judge(node, at)?;
        let ids = self.process.credentials.borrow();
        require(
            attributes.is_none_or(|it| ids.may(&it, rights, false)),
            EACCES,
        )
    }

    /// The directory in which the name at `at` may be added or, if it is that of `old`, taken away.
    pub(super) fn directory_to_change(
        &self,
        at: &Location,
        old: Option<&Rc<Inode>>,
    ) -> Result<Rc<Inode>> {
        let parent = at
            .directory
            .clone()
            .filter(|it| !at.name.is_empty() && !it.is_mount(&at.name))
            .ok_or(EBUSY)?;
        let (directory, itself) = (parent.directory()?, Location::new(&parent, b""));
        require(
            matches!(directory.kind, Kind::Outside | Kind::Memory),
            EACCES,
        )?;
        require(directory.name.borrow().is_some(), ENOENT)?;
        self.check_rights(&parent, &itself, WRITE | EXECUTE)?;
        if let Some((attributes, old)) = self.attributes_to_judge(&parent, &itself)?.zip(old)
            && attributes.mode & S_ISVTX != 0
        {
            let owner = self.kernel.attributes(old, at)?.uid;
            let ids = self.process.credentials.borrow();
            require(ids.owns(attributes.uid) || ids.owns(owner), EPERM)?;
        }
        Ok(parent)
    }
}
