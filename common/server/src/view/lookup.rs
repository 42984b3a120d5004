//! Answers lookups, with the whole directory where the kernel can keep it.

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};
use vmpl_outside::{
    Attributes, FileOp, HandleId, MAX_SIBLINGS, Missing, Reply, Sibling, Stability,
};
use vmpl_protection::host::{self, Inode, Name};
use vmpl_shared::Bytes;

use super::walk::{Node, join, names, split};
use super::{Namespace, os};
use crate::attributes::Mounts;
use crate::limits::MAX_REMEMBERED;
use crate::{Answer, errno};

/// Empty unless it is a link.
fn text(node: &Node) -> Result<Vec<u8>> {
    Ok(match node.spot.kind() {
        FileType::Symlink => fs::readlinkat(&node.file, c"", Vec::new())?.into_bytes(),
        _ => Vec::new(),
    })
}

/// Where a lookup has ended.
struct End {
    /// With its path. A root has none, and neither has what lies in no root.
    directory: Option<(Node, Vec<u8>)>,
    /// How many components lead to that.
    depth: usize,
    next: Result<Node>,
}

impl Namespace {
    fn walk_to_end(&mut self, path: &[u8]) -> Result<End> {
        let (mount, rest) = self.mount_of(path)?;
        let mut at = self.mounts[mount].path.clone();
        let mut end = End {
            directory: None,
            depth: names(&at).count().saturating_sub(1),
            next: self.root(mount),
        };
        for (depth, name) in (names(&at).count()..).zip(names(rest)) {
            let directory = match end.next {
                Ok(node) if node.spot.kind().is_dir() => node,
                _ => break,
            };
            let below = join(&at, name);
            end = End {
                next: self.step(&directory, name),
                depth,
                directory: Some((directory, std::mem::replace(&mut at, below))),
            };
        }
        Ok(end)
    }

    pub fn look_up(
        &mut self,
        (path, known): (&[u8], usize),
        wants_siblings: bool,
        mounts: &mut Mounts,
        room: &Bytes,
    ) -> Answer {
        let (start, rest) = path.split_at_checked(known).ok_or(Errno::INVAL)?;
        let is_boundary = start.ends_with(b"/") || rest.starts_with(b"/");
        (is_boundary && !rest.is_empty())
            .then_some(())
            .ok_or(Errno::INVAL)?;
        let mut end = match self.walk_to_end(path) {
            // It is in no root.
            Err(Errno::NOENT) => End {
                directory: None,
                depth: names(start).count(),
                next: Err(Errno::NOENT),
            },
            end => end?,
        };
        let Some(directories) = end.depth.checked_sub(names(start).count()) else {
            // What the kernel took for a directory is none any more.
            let next = Err(missing(end.next.err().unwrap_or(Errno::NOTDIR), None));
            let directories = 0;
            return Ok((Reply::Found { directories, next }, 0));
        };
        let (mut payload, next) = match &end.next {
            Ok(node) => (text(node)?, Ok(self.describe(node, mounts)?)),
            &Err(error) => {
                let directory = end.directory.as_ref();
                let around = directory.and_then(|it| self.describe(&it.0, mounts).ok());
                (Vec::new(), Err(missing(error, around)))
            }
        };
        if wants_siblings && matches!(end.next, Ok(_) | Err(Errno::NOENT)) {
            if end.directory.is_none() && end.next.is_ok() {
                let around = names(path).take(end.depth);
                let around = around.fold(b"/".to_vec(), |at, name| join(&at, name));
                end.directory = self.find(&around).ok().map(|it| (it, around));
            }
            let space = room.len().saturating_sub(payload.len());
            let siblings = (end.directory).map(|it| self.siblings(&it.0, &it.1, mounts, space));
            payload.extend(siblings.and_then(Result::ok).unwrap_or_default());
        }
        (payload.len() <= room.len())
            .then(|| room.write(&payload))
            .ok_or(Errno::NAMETOOLONG)?;
        Ok((Reply::Found { directories, next }, payload.len()))
    }

    /// A NUL, the attributes of `directory` and all its entries, or else nothing at all.
    fn siblings(
        &mut self,
        directory: &Node,
        path: &[u8],
        mounts: &mut Mounts,
        space: usize,
    ) -> Result<Vec<u8>> {
        let inode = Inode::of(&directory.spot.stat);
        let attributes = self.describe(directory, mounts)?;
        let lasts = attributes.is_watched || attributes.stability == Stability::Static;
        if !lasts || self.large.contains(&inode) {
            return Ok(Vec::new());
        }
        (self.policy).check(FileOp::List, path, directory.spot.is_closed)?;
        let encoded = self.encode_entries(directory, path, attributes, mounts, space);
        if encoded == Err(Errno::TOOBIG) && space > 0 {
            if self.large.len() >= MAX_REMEMBERED {
                self.large.clear();
            }
            self.large.insert(inode);
        }
        encoded
    }

    /// E2BIG if there are too many, or they need more `space`.
    fn encode_entries(
        &mut self,
        directory: &Node,
        path: &[u8],
        attributes: Attributes,
        mounts: &mut Mounts,
        space: usize,
    ) -> Result<Vec<u8>> {
        let points = self.mounts.iter().enumerate().filter_map(|(index, it)| {
            let (_, name) = split(&it.path).filter(|it| it.0 == path)?;
            Some((Name::new(name).ok()?, Some(index)))
        });
        let mut entries = Vec::from_iter(points);
        let points = entries.len();
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let listed = fs::openat(directory.as_directory()?.0, c".", flags, Mode::empty())?;
        host::list(&listed.into(), 0, |entry| {
            let name = Name::new(entry.file_name().to_bytes()).ok();
            let name = name.filter(|name| entries[..points].iter().all(|it| it.0 != *name));
            entries.extend(name.map(|it| (it, None)));
            Ok(entries.len() <= MAX_SIBLINGS)
        })
        .map_err(os)?;
        if entries.len() > MAX_SIBLINGS {
            return Err(Errno::TOOBIG);
        }
        let mut encoded = postcard::to_extend(&attributes, vec![0]).expect("it is plain data");
        for (name, mount) in entries {
            let found = match mount {
                Some(index) => self.root(index),
                None => self.peek(directory, &name),
            };
            let node = match found {
                // It is hidden, or the watch has seen it go.
                Err(Errno::NOENT) => continue,
                found => found?,
            };
            let sibling = Sibling {
                name: name.bytes(),
                attributes: self.describe(&node, mounts)?,
                text: &text(&node)?,
            };
            encoded = postcard::to_extend(&sibling, encoded).expect("it is plain data");
            if encoded.len() > space {
                break;
            }
        }
        (encoded.len() <= space)
            .then_some(encoded)
            .ok_or(Errno::TOOBIG)
    }

    /// Tells which names a listing through `id` must leave out. An inherited directory cannot be listed.
    pub fn hidden_in(&self, id: HandleId) -> Result<impl Fn(&[u8]) -> bool> {
        let spot = &self.opened.get(&id).ok_or(Errno::ACCESS)?.spot;
        let protection = &self.mounts[spot.mount].protection;
        Ok(|name: &[u8]| protection.hides(spot.place, name))
    }
}

fn missing(error: Errno, directory: Option<Attributes>) -> Missing {
    Missing {
        errno: errno(error),
        stability: directory.map_or(Stability::Changing, |it| it.stability),
        is_watched: directory.is_some_and(|it| it.is_watched),
    }
}
