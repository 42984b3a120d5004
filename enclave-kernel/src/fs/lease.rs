//! What the kernel has been told about outside files, and for how long it goes by that.
//!
//! A program can learn that a file has changed only from the outside, or by waiting. So whatever comes
//! from there (data, a signal, a lock, another changed file) ends every lease, and so does a short
//! time. Only what is [`Stability::Fixed`] goes by time alone.
//!
//! That would cost a remote server many round trips. So it watches its files where it can, and says when one has
//! changed. Then nothing else ends a lease, but for a longer time, since Linux's watches miss a few changes.

use linux_raw_sys::general::*;
use vmpl_outside::{Attributes, Reply, Request, Stability};

use super::contents::Contents;
use super::inode::kind;
use super::{Body, Location, Volume};
use crate::prelude::*;

const LEASE: u64 = 20_000_000;
const FIXED_LEASE: u64 = 1_000_000_000;
const WATCHED_LEASE: u64 = 5_000_000_000;

/// When the outside was asked. The default has expired.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Stamp {
    at: u64,
    term: Term,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Term {
    #[default]
    Short,
    Fixed,
    Static,
    /// Until the server has told of more changes than so many.
    Watched(u64),
}

impl Stamp {
    pub fn is_watched(self) -> bool {
        matches!(self.term, Term::Watched(_))
    }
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

    /// For what the last call has told.
    pub(super) fn stamp(&self, stability: Stability, is_watched: bool) -> Stamp {
        let term = match stability {
            Stability::Static => Term::Static,
            _ if is_watched => Term::Watched(self.link.changes_at_call.get()),
            Stability::Fixed => Term::Fixed,
            _ => Term::Short,
        };
        let at = self.clock.now();
        Stamp { at, term }
    }

    pub(super) fn stamp_of(&self, attributes: &Attributes) -> Stamp {
        self.stamp(attributes.stability, attributes.is_watched)
    }

    /// What was asked after `now` always holds, so that a slow call gets to its end.
    pub(super) fn holds(&self, Stamp { at, term }: Stamp, now: u64) -> bool {
        let is_young = |lease| at > 0 && now - at < lease;
        at >= now
            || match term {
                Term::Short => at > self.fs.cache.news_at.get() && is_young(LEASE),
                Term::Fixed => is_young(FIXED_LEASE),
                Term::Static => true,
                Term::Watched(changes) => {
                    changes == self.link.changes.get() && is_young(WATCHED_LEASE)
                }
            }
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
        let stamp = lease.stamp.get();
        let is_watched = stamp.is_watched() && self.holds(stamp, self.clock.now());
        let is_stale = match is_watched {
            // The cache has followed the enclave's own writes, and there have been no others.
            true => has_changed && !lease.is_touched.get(),
            false => has_changed || old.stability == Stability::Changing,
        };
        if let Body::File(contents) = &node.body
            && is_stale
        {
            contents.forget(self, node);
        }
        if !lease.is_touched.take() && has_changed && new.stability == Stability::Changing {
            self.expect_changes();
        }
        let mut renewed = self.stamp_of(&new);
        // Times that prove nothing must not put off the end of the lease, which catches what a watch has missed.
        if is_watched && !is_stale && (has_changed || old.stability == Stability::Changing) {
            renewed.at = stamp.at;
        }
        lease.stamp.set(renewed);
        true
    }

    /// Takes the attributes that have come with a flush or a lock, if any. Returns whether they did.
    pub(super) fn renew(&self, node: &Inode, attributes: Option<Attributes>) -> Result<bool> {
        let attributes = attributes.map(|it| self.checked(it)).transpose()?;
        Ok(attributes.is_some_and(|it| self.update(node, it)))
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
            stamp: Cell::new(self.stamp_of(&attributes)),
            is_touched: Cell::new(false),
        };
        Inode::new(attributes, body, Some(lease))
    }
}
