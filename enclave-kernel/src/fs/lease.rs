//! What the kernel has been told about outside files, and for how long it goes by that.
//!
//! A program can learn that a file has changed only from the outside, or by waiting. So whatever comes
//! from there (data, a signal, a lock, another changed file) ends every lease, and so does a short
//! time. Only what is [`Stability::Fixed`] goes by time alone.

use linux_raw_sys::general::*;
use vmpl_outside::{Attributes, MAX_PATH, Reply, Request, Stability};

use super::contents::Contents;
use super::inode::{Directory, Entry, Kind, Life, kind};
use super::{Body, Location, Volume};
use crate::prelude::*;

const LEASE: u64 = 20_000_000;
const FIXED_LEASE: u64 = 1_000_000_000;

/// When the outside was asked. The default has expired.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Stamp {
    at: u64,
    is_fixed: bool,
}

#[derive(Default)]
pub struct Lease {
    stamp: Cell<Stamp>,
    /// The enclave has changed the file itself. Its cached bytes and size are right, and its times not.
    is_touched: Cell<bool>,
}

pub fn are_possible(it: &Attributes) -> bool {
    matches!(
        kind(it.mode),
        0 | S_IFREG | S_IFDIR | S_IFLNK | S_IFCHR | S_IFBLK | S_IFIFO | S_IFSOCK
    ) && it.mode <= 0xffff
        && it.size.cast_signed() >= 0
        && !Volume::has(it.device)
        && [it.accessed, it.modified, it.changed]
            .iter()
            .all(|time| time.nanoseconds < 1_000_000_000)
}

impl Inode {
    /// Notes that the enclave has changed an outside file.
    pub(super) fn touch_outside(&self) {
        self.lease.iter().for_each(|it| it.is_touched.set(true));
    }

    pub(super) fn end_lease(&self) {
        self.lease
            .iter()
            .for_each(|it| it.stamp.set(Stamp::default()));
    }
}

impl Kernel {
    /// Something has come from the outside, after which the program may look for its effects.
    pub(crate) fn expect_changes(&self) {
        self.fs.cache.news_at.set(self.clock.now());
    }

    pub(super) fn stamp(&self, stability: Stability) -> Stamp {
        Stamp {
            at: self.clock.now(),
            is_fixed: stability == Stability::Fixed,
        }
    }

    /// What was asked after `now` always holds, so that a slow call gets to its end.
    pub(super) fn holds(&self, Stamp { at, is_fixed }: Stamp, now: u64) -> bool {
        let is_young = |lease| at > 0 && now - at < lease;
        at >= now
            || is_fixed && is_young(FIXED_LEASE)
            || at > self.fs.cache.news_at.get() && is_young(LEASE)
    }

    /// Whether the cached bytes and size of `node` can be used.
    pub(super) fn has_lease(&self, node: &Inode) -> bool {
        node.lease
            .as_ref()
            .is_none_or(|it| self.holds(it.stamp.get(), self.clock.now()))
    }

    /// Up to date.
    pub(crate) fn attributes(&self, node: &Inode, at: &Location) -> Result<Attributes> {
        if node.lease.as_ref().is_some_and(|it| it.is_touched.get()) || !self.has_lease(node) {
            let attributes = at.as_target(|target| self.ask_attributes(Request::Stat(target)))?;
            // The name has gone to another file.
            if !self.update(node, attributes) {
                return Ok(attributes);
            }
        }
        Ok(*node.attributes.borrow())
    }

    pub(super) fn ask_attributes(&self, request: Request) -> Result<Attributes> {
        match self.link.call(request)? {
            Reply::Attributes(attributes) => self.checked(attributes),
            _ => Err(self.link.misfit()),
        }
    }

    pub(super) fn checked(&self, attributes: Attributes) -> Result<Attributes> {
        self.link.believe(
            are_possible(&attributes),
            "a file has impossible attributes",
        )?;
        Ok(attributes)
    }

    /// Renews the lease of `node`, unless `new` is about another file.
    pub(super) fn update(&self, node: &Inode, new: Attributes) -> bool {
        let old = *node.attributes.borrow();
        let is_same = kind(old.mode) == kind(new.mode)
            && (node.is_directory() || (old.device, old.inode) == (new.device, new.inode));
        let Some(lease) = node.lease.as_ref().filter(|_| is_same) else {
            return false;
        };
        node.attributes.replace(new);
        let has_changed =
            (old.size, old.modified, old.changed) != (new.size, new.modified, new.changed);
        if let Body::File(contents) = &node.body
            && (has_changed || old.stability == Stability::Changing)
        {
            contents.forget(self, node);
        }
        if !lease.is_touched.take() && has_changed && new.stability == Stability::Changing {
            self.expect_changes();
        }
        lease.stamp.set(self.stamp(new.stability));
        true
    }

    /// The one inode of an outside file that is neither a directory nor a link.
    pub(super) fn outside_file(&self, attributes: Attributes) -> Rc<Inode> {
        let known = self
            .fs
            .cache
            .find(&attributes)
            .filter(|it| self.update(it, attributes));
        known.unwrap_or_else(|| {
            let body = match kind(attributes.mode) {
                S_IFREG if attributes.stability != Stability::Generated => {
                    Body::File(Contents::default())
                }
                S_IFSOCK => Body::Socket(RefCell::default()),
                _ => Body::Other,
            };
            if attributes.stability == Stability::Changing {
                self.expect_changes();
            }
            let node = self.outside_node(attributes, body);
            self.fs.cache.remember(&node);
            node
        })
    }

    pub(super) fn outside_node(&self, attributes: Attributes, body: Body) -> Rc<Inode> {
        let lease = Lease {
            stamp: Cell::new(self.stamp(attributes.stability)),
            is_touched: Cell::new(false),
        };
        Inode::new(attributes, body, Some(lease))
    }

    /// Caches what the outside has said is in `parent`. `target` is for a link.
    pub(super) fn learn(
        &self,
        parent: &Rc<Inode>,
        name: &[u8],
        attributes: Attributes,
        target: Vec<u8>,
    ) -> Rc<Inode> {
        let old = parent.directory().ok().and_then(|it| it.child(name));
        let node = match (kind(attributes.mode), old) {
            (S_IFDIR, Some(old)) if self.update(&old, attributes) => old,
            (S_IFDIR, _) => {
                self.outside_node(attributes, Body::Directory(Directory::new(Kind::Outside)))
            }
            (S_IFLNK, old) => {
                let is_ours = |old: Rc<Inode>| matches!(&old.body, Body::Link { target: it, is_foreign: false } if *it == target);
                let is_foreign = !old.is_some_and(is_ours);
                self.outside_node(attributes, Body::Link { target, is_foreign })
            }
            _ => self.outside_file(attributes),
        };
        self.cache_entry(parent, name, Some(node.clone()), attributes.stability);
        node
    }

    /// It never hides a mount.
    pub(super) fn cache_entry(
        &self,
        parent: &Rc<Inode>,
        name: &[u8],
        node: Option<Rc<Inode>>,
        stability: Stability,
    ) {
        if parent.is_outside() && !parent.is_mount(name) {
            self.fs.cache.count_entry();
            let life = Life::Cached(self.stamp(stability));
            parent.attach(name, Entry { node, life });
        }
    }

    /// Asks what `names` are, each within the one before, and the first within `parent`. The answer
    /// goes to the cache.
    pub(super) fn look_up(&self, parent: &Rc<Inode>, names: &[&[u8]]) -> Result {
        let mut path = parent.path()?;
        let known = path.len();
        for name in names {
            path.extend(
                b"/".iter()
                    .filter(|_| path.len() > 1)
                    .chain(*name)
                    .copied()
                    .collect::<Vec<_>>(),
            );
        }
        require(path.len() < MAX_PATH, ENAMETOOLONG)?;
        let request = Request::Lookup {
            path: &path,
            known,
            siblings: false,
        };
        let (reply, target) = self
            .link
            .exchange(request, &[], MAX_PATH - 1, |reply, it| {
                Ok((reply, it.to_vec()))
            })?;
        let Reply::Found { directories, next } = reply else {
            return Err(self.link.misfit());
        };
        self.link.believe(
            directories < names.len(),
            "a path has more components than were asked about",
        )?;
        let stability = next.map_or_else(|it| it.stability, |it| it.stability);
        let mut parent = parent.clone();
        for name in &names[..directories] {
            let old = parent
                .directory()?
                .child(name)
                .filter(|it| it.is_directory());
            let child = old.unwrap_or_else(|| Inode::unseen(S_IFDIR));
            self.cache_entry(&parent, name, Some(child.clone()), stability);
            parent = child;
        }
        match next.map_err(|it| self.link.checked(it.errno)) {
            Ok(attributes) => {
                let is_whole =
                    (kind(attributes.mode) == S_IFLNK) != target.is_empty() && !target.contains(&0);
                self.link
                    .believe(is_whole, "a link has an impossible text")?;
                self.learn(
                    &parent,
                    names[directories],
                    self.checked(attributes)?,
                    target,
                );
            }
            Err(ENOENT) => self.cache_entry(&parent, names[directories], None, stability),
            Err(errno) => return Err(errno),
        }
        Ok(())
    }
}
