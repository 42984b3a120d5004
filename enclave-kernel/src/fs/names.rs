//! The syscalls that add, remove and move names, and those about the working directory.

use linux_raw_sys::general::*;
use vmpl_outside::{Change, FileOp, NewNode, RenameMode, Request};

use super::contents::Contents;
use super::inode::{Directory, Entry, Kind, Life, kind};
use super::walk::{EXECUTE, Follow, Found};
use super::{Body, Location};
use crate::prelude::*;

impl Kernel {
    /// Notes that `node` has gained or lost names, or only moved.
    fn relink(&self, node: &Inode, links: i32) {
        self.note_change(node);
        let mut attributes = node.attributes.borrow_mut();
        attributes.links = attributes.links.saturating_add_signed(links);
        if !node.is_outside() {
            attributes.changed = self.clock.date();
        }
    }

    fn add_name(&self, parent: &Rc<Inode>, name: &[u8], node: &Rc<Inode>) {
        match parent.is_outside() {
            true => self.cache_own_entry(parent, name, Some(node.clone())),
            false => parent.attach(name, Entry::of(node, Life::Private)),
        }
        if let Some(vault) = self.fs.stored.vault(parent) {
            vault.set_name(parent, name, Some(node));
        }
        self.relink(parent, node.is_directory().into());
        self.note_write(parent);
    }

    fn remove_name(&self, parent: &Rc<Inode>, name: &[u8], node: &Inode) {
        parent.directory().iter().for_each(|it| it.detach(name));
        if let Some(vault) = self.fs.stored.vault(parent) {
            vault.set_name(parent, name, None);
        }
        self.close_recent_of(node);
        self.cache_own_entry(parent, name, None);
        self.relink(parent, -i32::from(node.is_directory()));
        self.note_write(parent);
    }
}

fn is_empty(node: &Inode) -> bool {
    node.is_outside()
        || node
            .directory()
            .is_ok_and(|it| it.entries.borrow().is_empty())
}

/// Linux itself tells its own mounts apart.
fn is_same_volume(one: &Inode, other: &Inode) -> bool {
    let device = |it: &Inode| (!it.is_outside()).then(|| it.attributes.borrow().device);
    device(one) == device(other)
}

impl Task<'_> {
    fn find_name(&self, start: i32, path: Address) -> Result<Found> {
        self.walk(start, &self.get_path(path)?, Follow::Never)
    }

    pub(super) fn add_private(
        &self,
        parent: &Rc<Inode>,
        name: &[u8],
        mode: u32,
        body: Body,
    ) -> Result<Rc<Inode>> {
        self.kernel.reserve_memory()?;
        let device = parent.attributes.borrow().device;
        let node = self.new_inode(device, mode, body);
        self.kernel.add_name(parent, name, &node);
        Ok(node)
    }

    /// The server has made it as itself.
    pub(super) fn give_to_creator(&self, node: &Inode, at: &Location) -> Result {
        if self.is_like_server() {
            return Ok(());
        }
        let ids = self.process.credentials.borrow().clone();
        let change = Change::Owner(Some(ids.user.effective), Some(ids.group.effective));
        // A share may not allow it, and neither would it have for the process itself.
        match self.change_file(node, at, change) {
            Err(EPERM) => Ok(()),
            result => result,
        }
    }

    /// Makes anything but a further name of an existing file.
    pub fn make(&self, start: i32, path: &[u8], new: NewNode) -> Result<Rc<Inode>> {
        let Found {
            at,
            node,
            wants_directory,
        } = self.walk(start, path, Follow::Never)?;
        require(node.is_none(), EEXIST)?;
        require(
            !wants_directory || matches!(new, NewNode::Directory(_)),
            ENOENT,
        )?;
        let (mode, body) = match new {
            NewNode::Directory(mode) => (
                S_IFDIR | mode,
                Body::Directory(Directory::new(Kind::Memory)),
            ),
            NewNode::Symlink(target) => (S_IFLNK | 0o777, Body::link(target)),
            NewNode::Plain(mode) if kind(mode) == S_IFREG => {
                (mode, Body::File(Contents::default()))
            }
            NewNode::Plain(mode) if kind(mode) == S_IFIFO => (mode, Body::Fifo(RefCell::default())),
            NewNode::Plain(mode) if kind(mode) == S_IFSOCK => {
                (mode, Body::Socket(RefCell::default()))
            }
            _ => return Err(EPERM),
        };
        self.permitted(FileOp::Create, &at, || {
            let (kernel, parent) = (self.kernel, self.directory_to_change(&at, None)?);
            if !parent.is_outside() {
                return self.add_private(&parent, &at.name, mode, body);
            }
            let attributes = kernel.ask_attributes(Request::Make {
                path: &at.path()?,
                node: new,
            })?;
            kernel.link.believe(
                kind(attributes.mode) == kind(mode),
                "another kind of file was made",
            )?;
            let node = match body {
                Body::Link { .. } => kernel.outside_node(attributes, body),
                _ => kernel.learn(&parent, &at.name, attributes, Vec::new()),
            };
            kernel.add_name(&parent, &at.name, &node);
            self.give_to_creator(&node, &at).map(|()| node)
        })
    }

    pub fn sys_mkdirat(&self, start: i32, path: Address, mode: u32) -> Result {
        let new = NewNode::Directory(mode & 0o1777 & !self.process.umask.get());
        self.make(start, &self.get_path(path)?, new).map(drop)
    }

    pub fn sys_mknodat(&self, start: i32, path: Address, mode: u32) -> Result {
        let kind = if kind(mode) == 0 { S_IFREG } else { kind(mode) };
        let new = NewNode::Plain(kind | mode & 0o7777 & !self.process.umask.get());
        self.make(start, &self.get_path(path)?, new).map(drop)
    }

    pub fn sys_symlinkat(&self, target: Address, start: i32, path: Address) -> Result {
        let target = self.get_path(target)?;
        require(!target.is_empty(), ENOENT)?;
        self.make(start, &self.get_path(path)?, NewNode::Symlink(&target))
            .map(drop)
    }

    pub fn sys_linkat(
        &self,
        old_start: i32,
        old: Address,
        start: i32,
        path: Address,
        flags: u32,
    ) -> Result {
        only(flags, AT_SYMLINK_FOLLOW | AT_EMPTY_PATH)?;
        let follow = if flags & AT_SYMLINK_FOLLOW == 0 {
            AT_SYMLINK_NOFOLLOW
        } else {
            0
        };
        let (old, node) = self.find(old_start, old, follow | flags & AT_EMPTY_PATH)?;
        let new = self.find_name(start, path)?;
        require(new.node.is_none(), EEXIST)?;
        require(!new.wants_directory, ENOENT)?;
        self.permitted(FileOp::Link, &old, || Ok(()))?;
        self.permitted(FileOp::Create, &new.at, || {
            let parent = self.directory_to_change(&new.at, None)?;
            require(
                is_same_volume(&parent, &node) && old.directory.is_some(),
                EXDEV,
            )?;
            require(!node.is_directory(), EPERM)?;
            if parent.is_outside() {
                let path = &new.at.path()?;
                old.as_target(|it| {
                    self.kernel.ask_attributes(Request::Make {
                        path,
                        node: NewNode::Link(it),
                    })
                })?;
            }
            self.kernel.relink(&node, 1);
            self.kernel.add_name(&parent, &new.at.name, &node);
            Ok(())
        })
    }

    pub fn sys_unlinkat(&self, start: i32, path: Address, flags: u32) -> Result {
        only(flags, AT_REMOVEDIR)?;
        let (found, is_directory) = (self.find_name(start, path)?, flags != 0);
        require(
            !found.at.name.is_empty(),
            if is_directory { EINVAL } else { EISDIR },
        )?;
        let (at, node) = found.existing()?;
        self.permitted(FileOp::Remove, &at, || {
            let parent = self.directory_to_change(&at, Some(&node))?;
            require(
                node.is_directory() == is_directory,
                if is_directory { ENOTDIR } else { EISDIR },
            )?;
            require(!is_directory || is_empty(&node), ENOTEMPTY)?;
            if parent.is_outside() {
                self.kernel.link.order(Request::Remove {
                    path: &at.path()?,
                    is_directory,
                })?;
            }
            self.kernel.remove_name(&parent, &at.name, &node);
            self.kernel
                .relink(&node, if is_directory { -2 } else { -1 });
            self.kernel.settle_names(&node)
        })
    }

    pub fn sys_renameat2(
        &self,
        old_start: i32,
        old: Address,
        start: i32,
        path: Address,
        flags: u32,
    ) -> Result {
        let mode = match flags {
            0 => RenameMode::Replace,
            RENAME_NOREPLACE => RenameMode::Keep,
            RENAME_EXCHANGE => RenameMode::Exchange,
            _ => return Err(EINVAL),
        };
        let (old, new) = (
            self.find_name(old_start, old)?,
            self.find_name(start, path)?,
        );
        let (old, node) = old.existing()?;
        require(!new.wants_directory || node.is_directory(), ENOTDIR)?;
        let source = self.permitted(FileOp::Remove, &old, || {
            self.directory_to_change(&old, Some(&node))
        })?;
        let target = self.permitted(FileOp::Create, &new.at, || {
            self.directory_to_change(&new.at, new.node.as_ref())
        })?;
        require(is_same_volume(&source, &target), EXDEV)?;
        // Checked here for the outside too: its word could otherwise make a loop of the tree.
        let holds = |above: &Rc<Inode>, below: &Rc<Inode>| {
            below.ancestors().any(|it| Rc::ptr_eq(&it, above))
        };
        require(!holds(&node, &target), EINVAL)?;
        match (&new.node, mode) {
            (None, RenameMode::Exchange) => return Err(ENOENT),
            (None, _) => {}
            (Some(_), RenameMode::Keep) => return Err(EEXIST),
            (Some(other), _) if Rc::ptr_eq(other, &node) => return Ok(()),
            (Some(other), RenameMode::Exchange) => require(!holds(other, &source), EINVAL)?,
            (Some(other), _) if other.is_directory() => {
                require(node.is_directory(), EISDIR)?;
                require(is_empty(other) && !holds(other, &source), ENOTEMPTY)?;
            }
            (Some(_), _) => require(!node.is_directory(), ENOTDIR)?,
        }
        let kernel = self.kernel;
        if source.is_outside() {
            let request = Request::Rename {
                from: &old.path()?,
                to: &new.at.path()?,
                mode,
            };
            let renamed = kernel.link.order(request);
            // Either name may be the one that is protected.
            let _ = self.permitted(FileOp::Remove, &old, || renamed);
            self.permitted(FileOp::Create, &new.at, || renamed)?;
        }
        kernel.remove_name(&source, &old.name, &node);
        if let Some(other) = &new.node {
            kernel.remove_name(&target, &new.at.name, other);
            match mode {
                RenameMode::Exchange => kernel.add_name(&source, &old.name, other),
                _ => kernel.relink(other, if other.is_directory() { -2 } else { -1 }),
            }
        }
        kernel.add_name(&target, &new.at.name, &node);
        kernel.relink(&node, 0);
        kernel.settle_names(&node)
    }

    pub fn sys_readlinkat(
        &self,
        start: i32,
        path: Address,
        into: Address,
        size: i32,
    ) -> Result<usize> {
        let size = usize::try_from(size)
            .ok()
            .filter(|&it| it > 0)
            .ok_or(EINVAL)?;
        let is_empty = self.get::<u8>(path)? == 0;
        let (_, node) = self.find(start, path, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)?;
        match &node.body {
            Body::DamagedLink => return Err(EIO),
            // A program that resolves a path itself must not be led out of the mount either.
            Body::Link {
                target,
                is_foreign: true,
            } if self.kernel.bundle.is_some() => {
                let climbs = target.split(|&it| it == b'/').any(|it| it == b"..");
                require(!climbs && !target.starts_with(b"/"), EXDEV)?;
            }
            _ => {}
        }
        let mut text = node
            .link_text()
            .ok_or(if is_empty { ENOENT } else { EINVAL })?;
        text.truncate(size);
        self.put(into, &text[..]).map(|()| text.len())
    }

    pub fn sys_getcwd(&self, into: Address, size: usize) -> Result<usize> {
        let mut path = self.process.directory.borrow().path()?;
        path.push(0);
        require(path.len() <= size, ERANGE)?;
        self.put(into, &path[..]).map(|()| path.len())
    }

    pub fn sys_chdir(&self, path: Address) -> Result {
        self.change_directory(&self.get_path(path)?)
    }

    pub fn change_directory(&self, path: &[u8]) -> Result {
        let (at, node) = self.walk(AT_FDCWD, path, Follow::Yes)?.existing()?;
        self.enter_directory(node, &at)
    }

    pub fn sys_fchdir(&self, fd: u32) -> Result {
        let file = self.any_file(fd)?;
        self.enter_directory(file.inode.clone(), &file.location())
    }

    fn enter_directory(&self, node: Rc<Inode>, at: &Location) -> Result {
        node.directory()?;
        let attributes = self.kernel.attributes(&node, at)?;
        require(
            self.process
                .credentials
                .borrow()
                .may(&attributes, EXECUTE, false),
            EACCES,
        )?;
        self.process.directory.replace(node);
        Ok(())
    }

    pub fn sys_umask(&self, mask: u32) -> Result<u64> {
        Ok(self.process.umask.replace(mask & 0o777).into())
    }
}

impl Inode {
    pub(super) fn link_text(&self) -> Option<Vec<u8>> {
        match &self.body {
            Body::Link { target, .. } => Some(target.clone()),
            Body::Jump(at, node) => Some(at.describe(node)),
            _ => None,
        }
    }
}

impl Location {
    /// As `/proc` shows it.
    pub fn describe(&self, node: &Rc<Inode>) -> Vec<u8> {
        let path = if node.is_directory() {
            node.path()
        } else {
            self.path()
        };
        let is_gone = path.is_err() || node.is_regular() && node.attributes.borrow().links == 0;
        [
            &path.as_ref().unwrap_or(&self.name)[..],
            if is_gone { &b" (deleted)"[..] } else { b"" },
        ]
        .concat()
    }
}
