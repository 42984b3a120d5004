//! Looks names up, lists them, and makes and removes them.

use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags, RenameFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use vmpl_outside::{
    HandleId, Listed, MAX_PAYLOAD, Missing, NewNode, RenameMode, Reply, Stability, Target,
};
use vmpl_shared::Bytes;

use crate::handles::{At, Handles};
use crate::limits::MAX_LISTINGS;
use crate::{Answer, errno, places};

/// For a hard link, `source` gives a path of the file, and whether its last link is to be followed.
pub fn make_at<'a>(
    (directory, path): At,
    node: NewNode<'a>,
    source: impl FnOnce(Target<'a>) -> Result<(Vec<u8>, bool)>,
) -> Result<()> {
    match node {
        NewNode::Directory(mode) => fs::mkdirat(directory, path, Mode::from_bits_truncate(mode)),
        NewNode::Symlink(target) => fs::symlinkat(target, directory, path),
        NewNode::Plain(mode) => match FileType::from_raw_mode(mode) {
            kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) => {
                fs::mknodat(directory, path, kind, Mode::from_raw_mode(mode), 0)
            }
            _ => Err(Errno::PERM),
        },
        NewNode::Link(old) => {
            let (old, follows) = source(old)?;
            let mut flags = AtFlags::empty();
            flags.set(AtFlags::SYMLINK_FOLLOW, follows);
            fs::linkat(CWD, old, directory, path, flags)
        }
    }
}

impl Handles {
    pub fn unlink(&mut self, path: &[u8], is_directory: bool) -> Result<()> {
        let flags = if is_directory {
            AtFlags::REMOVEDIR
        } else {
            AtFlags::empty()
        };
        let act = |(directory, path): At| fs::unlinkat(directory, path, flags);
        match &mut self.namespace {
            Some(namespace) => namespace.remove(path, act),
            None => act((CWD, &self.places.translate(path)?)),
        }
    }

    pub fn rename(&mut self, from: &[u8], to: &[u8], mode: RenameMode) -> Result<()> {
        let flags = match mode {
            RenameMode::Replace => RenameFlags::empty(),
            RenameMode::Keep => RenameFlags::NOREPLACE,
            RenameMode::Exchange => RenameFlags::EXCHANGE,
        };
        let act = |from: At, to: At| fs::renameat_with(from.0, from.1, to.0, to.1, flags);
        if let Some(namespace) = &mut self.namespace {
            return namespace.rename((from, to), mode, act);
        }
        let (from, to) = (self.places.translate(from)?, self.places.translate(to)?);
        act((CWD, &from), (CWD, &to))
    }

    pub fn look_up(&mut self, path: &[u8], known: usize, siblings: bool, room: &Bytes) -> Answer {
        if let Some(namespace) = &mut self.namespace {
            return namespace.look_up((path, known), siblings, &mut self.mounts, room);
        }
        let lookup = self.places.translate_lookup(path, known)?;
        let (path, start) = (&lookup.path[..], lookup.known);
        let ends = Vec::from_iter(places::ends(path, start));
        // Most paths exist and have no link on the way, which one look shows.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let whole = (ends.len() > 2)
            .then(|| fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS));
        let first = if matches!(whole, Some(Ok(_))) {
            ends.len() - 1
        } else {
            0
        };

        let mut parent = None;
        for (directories, &end) in ends.iter().enumerate().skip(first) {
            let found = match &whole {
                Some(Ok(fd)) => self.mounts.of_fd(fd.as_fd()),
                _ => self.mounts.of_path(&path[..end]),
            };
            let kind = found.map(|it| FileType::from_raw_mode(it.mode));
            if kind == Ok(FileType::Directory) && end < path.len() {
                parent = found.ok();
                continue;
            }
            let target = (kind == Ok(FileType::Symlink))
                .then(|| fs::readlink(&path[..end], Vec::new()))
                .transpose()?;
            let target = target.unwrap_or_default().into_bytes();
            let next = found.map_err(|error| {
                let parent = parent.or_else(|| self.mounts.of_path(&path[..start]).ok());
                Missing {
                    errno: errno(error),
                    stability: parent.map_or(Stability::Changing, |it| it.stability),
                    is_watched: false,
                }
            });
            (target.len() <= room.len())
                .then(|| room.write(&target))
                .ok_or(Errno::NAMETOOLONG)?;
            let directories = lookup.passed + directories;
            return Ok((Reply::Found { directories, next }, target.len()));
        }
        Err(Errno::INVAL)
    }

    pub fn make(&mut self, path: &[u8], node: NewNode) -> Answer {
        match &mut self.namespace {
            Some(namespace) => namespace.make(path, node, &self.all)?,
            None => make_at((CWD, &self.places.translate(path)?), node, |it| {
                self.path(it)
            })?,
        }
        self.stat(Target::Path(path))
    }

    pub fn list(&mut self, id: HandleId, restart: bool, room: &Bytes) -> Answer {
        let is_first = self.get(id)?.listing.is_none();
        let hidden = self.namespace.as_ref().map(|it| it.hidden_in(id));
        let hidden = hidden.transpose()?;
        let listings = || self.all.values().filter(|it| it.listing.is_some()).count();
        if hidden.is_some() && restart && is_first && listings() >= MAX_LISTINGS {
            return Err(Errno::MFILE);
        }
        let handle = self.all.get_mut(&id).ok_or(Errno::BADF)?;
        if restart {
            // Opening it anew would ask for the right to list it again.
            handle.listing = Some(Dir::new(rustix::io::fcntl_dupfd_cloexec(&handle.fd, 0)?)?);
            handle.listing.iter_mut().for_each(Dir::rewind);
        }
        let mut batch = Vec::new();
        while batch.len() < MAX_PAYLOAD / 2 {
            let Some(entry) = handle.listing.as_mut().and_then(Dir::read).transpose()? else {
                handle.listing = None;
                break;
            };
            let (name, kind) = (entry.file_name().to_bytes(), entry.file_type());
            let kind = if kind == FileType::Unknown {
                0
            } else {
                (kind.as_raw_mode() >> 12) as u8
            };
            if !matches!(name, b"." | b"..") && !hidden.as_ref().is_some_and(|it| it(name)) {
                batch = postcard::to_extend(
                    &Listed {
                        inode: entry.ino(),
                        kind,
                        name,
                    },
                    batch,
                )
                .expect("it is plain data");
            }
        }
        (batch.len() <= room.len())
            .then(|| room.write(&batch))
            .ok_or(Errno::INVAL)?;
        Ok((Reply::Done, batch.len()))
    }
}
