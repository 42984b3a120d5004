//! Opens files, and makes those that have no name.

use linux_raw_sys::general::*;
use vmpl_outside::{
    Attributes, Change, FileOp, Inherited, MAX_PAYLOAD, OpenFlags, Reply, Request, Stability,
};

use super::contents::{Contents, frames_of};
use super::directory::Listing;
use super::inode::kind;
use super::regular::Regular;
use super::walk::{EXECUTE, Follow, Found, READ, WRITE, Walk};
use super::{Body, Location, Volume, proc};
use crate::bundle::Attestation;
use crate::file::{PathOnly, Stream};
use crate::prelude::*;

/// How much of a file comes with the reply to opening it.
const AHEAD: usize = 4 * PAGE as usize;
/// Linux's own flag for an open by `exec`.
const O_EXEC: u32 = 0x20;
/// The flags that an open file keeps.
const STATUS: u32 = O_ACCMODE
    | O_APPEND
    | O_NONBLOCK
    | O_SYNC
    | O_DIRECT
    | O_NOATIME
    | O_PATH
    | O_DIRECTORY
    | O_NOFOLLOW;

fn reads(flags: u32) -> bool {
    flags & O_ACCMODE != O_WRONLY
}

fn writes(flags: u32) -> bool {
    flags & O_ACCMODE != O_RDONLY
}

fn use_of(flags: u32, node: Option<&Rc<Inode>>) -> FileOp {
    match node {
        None => FileOp::Create,
        Some(_) if flags & __O_TMPFILE != 0 => FileOp::Scratch,
        Some(_) if flags & O_EXEC != 0 => FileOp::Execute,
        Some(_) if writes(flags) || flags & O_TRUNC != 0 => FileOp::Write,
        Some(node) if node.is_directory() => FileOp::List,
        Some(_) => FileOp::Read,
    }
}

impl Task<'_> {
    pub fn sys_openat(&self, start: i32, path: Address, flags: u32, mode: u32) -> Result<u64> {
        self.check_free_descriptor()?;
        let waiting = self.thread.call.borrow_mut().file.take();
        let file = waiting.map_or_else(
            || self.open(start, &self.get_path(path)?, flags & !O_EXEC, mode),
            Ok,
        )?;
        self.await_fifo_peer(&file)?;
        self.install(file, flags & O_CLOEXEC != 0)
    }

    pub fn open_to_execute(&self, at: Location, node: Rc<Inode>) -> Result<Rc<File>> {
        require(node.is_regular() && self.kernel.may_execute(&node), EACCES)?;
        let found = Found {
            at,
            node: Some(node),
            wants_directory: false,
        };
        let file = self.open_found(found, O_RDONLY | O_EXEC, 0)?;
        require(matches!(file.inode.body, Body::File(_)), EACCES).map(|()| file)
    }

    pub fn open(&self, start: i32, path: &[u8], mut flags: u32, mode: u32) -> Result<Rc<File>> {
        if flags & O_PATH != 0 {
            flags &= O_PATH | O_DIRECTORY | O_NOFOLLOW;
        }
        require(
            flags & (O_CREAT | O_DIRECTORY) != O_CREAT | O_DIRECTORY,
            EINVAL,
        )?;
        require(
            flags & __O_TMPFILE == 0 || flags & O_DIRECTORY != 0 && writes(flags),
            EINVAL,
        )?;
        let is_exclusive = flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL;
        let follow = if is_exclusive || flags & O_NOFOLLOW != 0 {
            Follow::No
        } else {
            Follow::Yes
        };
        let mode = mode & 0o7777 & !self.process.umask.get();

        // The outside is asked to open it in any case, and refuses if a link is in the way.
        let mut walk = Walk::new(self);
        walk.may_guess =
            self.is_like_server() && flags & (O_PATH | __O_TMPFILE) == 0 && !path.ends_with(b"/");
        walk.creates = flags & O_CREAT != 0;
        let found = walk.run(start, path, follow);
        if !walk.has_guessed {
            return self.open_found(found?, flags, mode);
        }
        let is_allowed = |found: &Found| {
            let ops = [use_of(flags, Some(&self.kernel.fs.root)), FileOp::Create];
            found.at.is_outside()
                && (found.node.is_some() || walk.creates)
                && ops[..1 + usize::from(walk.creates)]
                    .iter()
                    .all(|&op| self.is_permitted(op, &found.at))
        };
        if let Some(found) = found.ok().filter(is_allowed) {
            let op = use_of(flags, found.node.as_ref());
            match self.permitted(op, &found.at, || self.open_outside(&found, flags, mode)) {
                Err(ELOOP | ENXIO) => {}
                result => return result,
            }
        }
        self.open_found(self.walk(start, path, follow)?, flags, mode)
    }

    fn open_found(&self, found: Found, flags: u32, mode: u32) -> Result<Rc<File>> {
        let Found {
            at,
            node,
            wants_directory,
        } = &found;
        let op = use_of(flags, node.as_ref());
        let Some(node) = node else {
            require(flags & O_CREAT != 0, ENOENT)?;
            require(!wants_directory, EISDIR)?;
            return self.permitted(op, at, || {
                let parent = self.directory_to_change(at, None)?;
                if parent.is_outside() {
                    let file = self.open_outside(&found, flags, mode)?;
                    return self.give_to_creator(&file.inode, &file.at).map(|()| file);
                }
                let node = self.add_private(
                    &parent,
                    &at.name,
                    S_IFREG | mode,
                    Body::File(Contents::default()),
                )?;
                Ok(File::new(
                    node,
                    at.clone(),
                    flags & STATUS,
                    Regular::default(),
                ))
            });
        };
        require(flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL, EEXIST)?;
        require(
            node.is_directory() || flags & O_DIRECTORY == 0 && !wants_directory,
            ENOTDIR,
        )?;
        if flags & O_PATH != 0 {
            return Ok(File::new(node.clone(), at.clone(), flags, PathOnly));
        }
        require(node.kind() != S_IFLNK, ELOOP)?;
        require(
            !node.is_directory() || op != FileOp::Write && flags & O_CREAT == 0,
            EISDIR,
        )?;
        self.permitted(op, at, || {
            let rights = match op {
                FileOp::Execute => EXECUTE,
                FileOp::Scratch => WRITE | EXECUTE,
                FileOp::Write if reads(flags) => READ | WRITE,
                FileOp::Write => WRITE,
                _ => READ,
            };
            match &node.body {
                Body::Inherited(handle) => self.reopen_stream(node, at, handle, flags),
                _ if node.is_outside() => {
                    self.check_rights(node, at, rights)?;
                    match self.open_outside(&found, flags, mode) {
                        Err(ENXIO) if node.kind() == S_IFIFO && flags & O_NONBLOCK == 0 => {
                            Err(self.try_again_soon())
                        }
                        result => result,
                    }
                }
                _ => self
                    .check_rights(node, at, rights)
                    .and_then(|()| self.open_private(node.clone(), at.clone(), flags, mode)),
            }
        })
    }

    fn open_private(
        &self,
        node: Rc<Inode>,
        at: Location,
        flags: u32,
        mode: u32,
    ) -> Result<Rc<File>> {
        let status = flags & STATUS;
        Ok(match &node.body {
            Body::Directory(_) if flags & __O_TMPFILE != 0 => {
                self.directory_to_change(&Location::new(&node, b"#"), None)?;
                let device = node.attributes.borrow().device;
                self.unnamed_file(
                    device,
                    mode,
                    Location::new(&node, b"#"),
                    status & !O_DIRECTORY,
                )
            }
            Body::Directory(_) => File::new(
                node.clone(),
                Location::new(&node, b""),
                status,
                Listing::default(),
            ),
            Body::File(_) => {
                if flags & O_TRUNC != 0 {
                    self.change_file(&node, &at, Change::Size(0))?;
                }
                File::new(node, at, status, Regular::default())
            }
            Body::Fifo(_) => self.open_fifo(node, at, status)?,
            &Body::Device(device) => File::new(node, at, status, device),
            Body::Attestation => File::new(node, at, status, Attestation::default()),
            Body::Standard(stream) => File::new(node.clone(), at, status, stream.clone()),
            &Body::Text(tid, render) if !writes(flags) => {
                File::new(node, at, status, proc::Text::new(tid, render))
            }
            Body::Text(..) => return Err(EACCES),
            _ => return Err(ENXIO),
        })
    }

    fn open_outside(&self, found: &Found, flags: u32, mode: u32) -> Result<Rc<File>> {
        let (kernel, at) = (self.kernel, &found.at);
        let mut wanted = OpenFlags::empty();
        for (flag, is_set) in [
            (OpenFlags::READ, reads(flags)),
            (OpenFlags::WRITE, writes(flags)),
            (OpenFlags::EXECUTE, flags & O_EXEC != 0),
            (OpenFlags::CREATE, flags & O_CREAT != 0),
            (OpenFlags::EXCLUSIVE, flags & O_EXCL != 0),
            (OpenFlags::TRUNCATE, flags & O_TRUNC != 0),
            (OpenFlags::DIRECTORY, flags & O_DIRECTORY != 0),
            (OpenFlags::UNNAMED, flags & __O_TMPFILE != 0),
        ] {
            wanted.set(flag, is_set);
        }
        let status = flags & STATUS;
        if let Some(node) = found.node.clone()
            && let handle @ Some(_) = kernel.recent_handle(at, &node, wanted)
        {
            let at = Location {
                handle,
                ..at.clone()
            };
            return Ok(match node.is_directory() {
                true => File::new(node, at, status, Listing::default()),
                false => File::new(node, at, status, Regular::default()),
            });
        }
        let is_cached = |node: &Rc<Inode>| match &node.body {
            Body::File(it) => {
                it.get(0).is_some() && node.attributes.borrow().stability != Stability::Changing
            }
            _ => true,
        };
        let ahead = if writes(flags) || found.node.as_ref().is_some_and(is_cached) {
            0
        } else if kernel.link.is_remote {
            MAX_PAYLOAD
        } else {
            AHEAD
        };
        let (reply, got, frames) = at.as_target(|target| {
            let request = Request::Open {
                target,
                flags: wanted,
                mode,
                ahead,
            };
            kernel.link.exchange(request, &[], ahead, |reply, it| {
                Ok((reply, it.len(), frames_of(it)))
            })
        })?;
        let Reply::Opened(handle, attributes) = reply else {
            return Err(kernel.link.misfit());
        };
        let (handle, attributes) = (kernel.link.adopt(handle), kernel.checked(attributes)?);
        let is_unnamed = wanted.contains(OpenFlags::UNNAMED);
        let is_possible = match kind(attributes.mode) {
            S_IFDIR => !writes(flags),
            S_IFLNK | S_IFSOCK => false,
            _ => is_unnamed || flags & O_DIRECTORY == 0,
        };
        kernel
            .link
            .believe(is_possible, "a file was opened that cannot be")?;
        let node = match (&found.node, &at.directory) {
            (Some(node), _) if !is_unnamed && kernel.update(node, attributes) => node.clone(),
            (_, Some(parent)) if !is_unnamed && at.handle.is_none() && !at.name.is_empty() => {
                if wanted.contains(OpenFlags::CREATE) {
                    parent.touch_outside();
                }
                kernel.learn(parent, &at.name, attributes, Vec::new())
            }
            _ => kernel.outside_file(attributes),
        };
        let at = Location {
            handle: Some(handle.clone()),
            ..at.clone()
        };
        if let Body::Directory(_) | Body::File(_) = node.body {
            kernel.note_opened(&at, &node, wanted, &attributes);
        }
        Ok(match &node.body {
            Body::Directory(_) => File::new(node, at, status, Listing::default()),
            Body::File(contents) => {
                if flags & O_TRUNC != 0 {
                    contents.truncate(kernel, &node, 0, 0);
                }
                if got as u64 == node.size().min(ahead as u64) && got > 0 {
                    kernel.fs.cache.add_pages(&node, 0..frames.len() as u64);
                    kernel.add_pages(&node, 0, frames);
                }
                File::new(node, at, status & !O_DIRECTORY, Regular::default())
            }
            _ => File::new(node, at, status, Stream::new(handle, &attributes)),
        })
    }

    /// One of the streams that the enclave was launched with.
    pub fn inherit(&self, stream: &Inherited) -> Result<Rc<File>> {
        let handle = self.kernel.link.adopt_inherited();
        let node = self
            .kernel
            .outside_node(stream.attributes, Body::Inherited(Rc::downgrade(&handle)));
        let flags = match (
            stream.flags.contains(OpenFlags::READ),
            stream.flags.contains(OpenFlags::WRITE),
        ) {
            (true, true) => O_RDWR,
            (false, true) => O_WRONLY,
            _ => O_RDONLY,
        };
        self.reopen_stream(
            &node,
            &Location::nowhere(stream.name.clone()),
            &Rc::downgrade(&handle),
            flags,
        )
    }

    fn reopen_stream(
        &self,
        node: &Rc<Inode>,
        at: &Location,
        handle: &Weak<crate::outside::Handle>,
        flags: u32,
    ) -> Result<Rc<File>> {
        let handle = handle.upgrade().ok_or(ENXIO)?;
        let at = Location {
            handle: Some(handle.clone()),
            ..at.clone()
        };
        let attributes: Attributes = *node.attributes.borrow();
        Ok(File::new(
            node.clone(),
            at,
            flags & STATUS,
            Stream::new(handle, &attributes),
        ))
    }

    fn unnamed_file(&self, device: u64, mode: u32, at: Location, flags: u32) -> Rc<File> {
        let node = self.new_inode(device, S_IFREG | mode, Body::File(Contents::default()));
        node.attributes.borrow_mut().links = 0;
        File::new(node, at, flags, Regular::default())
    }

    /// What is behind a shared, anonymous mapping.
    pub fn shared_memory(&self, size: u64) -> Rc<File> {
        let file = self.unnamed_file(
            Volume::Unnamed as u64,
            0o600,
            Location::nowhere("/dev/zero"),
            O_RDWR,
        );
        file.inode.attributes.borrow_mut().size = size;
        file
    }

    pub fn sys_memfd_create(&self, name: Address, flags: u32) -> Result<u64> {
        only(
            flags,
            MFD_CLOEXEC | MFD_ALLOW_SEALING | MFD_EXEC | MFD_NOEXEC_SEAL,
        )?;
        let name = self
            .get_string(name, 250)
            .map_err(|it| if it == EFAULT { it } else { EINVAL })?;
        let mode = if flags & MFD_NOEXEC_SEAL == 0 {
            0o777
        } else {
            0o666
        };
        let file = self.unnamed_file(
            Volume::Unnamed as u64,
            mode,
            Location::nowhere([b"/memfd:", &name[..]].concat()),
            O_RDWR,
        );
        self.install(file, flags & MFD_CLOEXEC != 0)
    }

    pub fn sys_truncate(&self, path: Address, size: i64) -> Result {
        require(size >= 0, EINVAL)?;
        let file = self.open(AT_FDCWD, &self.get_path(path)?, O_WRONLY | O_NONBLOCK, 0)?;
        self.truncate(&file, size)
    }
}
