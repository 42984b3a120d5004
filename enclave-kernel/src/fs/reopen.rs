//! Outside files that have just been opened to be read. While that is news, opening one again needs no
//! request: a web server opens the same file for each of the requests that have come together, and each
//! command of a script opens the same libraries.

use vmpl_outside::{Attributes, OpenFlags, Stability};

use super::Location;
use super::lease::Stamp;
use crate::outside::Handle;
use crate::prelude::*;

const MAX_FILES: usize = 16;
const MAX_REMOTE_FILES: usize = 128;

struct Opened {
    stamp: Stamp,
    /// It has the handle, which keeps the file open.
    at: Location,
    node: Rc<Inode>,
    flags: OpenFlags,
}

/// Oldest first.
#[derive(Default)]
pub struct Recent(RefCell<VecDeque<Opened>>);

/// Whether such an open changes nothing, and gives the same handle to anyone.
fn only_reads(flags: OpenFlags) -> bool {
    (OpenFlags::READ | OpenFlags::EXECUTE | OpenFlags::DIRECTORY).contains(flags)
}

impl Kernel {
    pub(super) fn note_opened(
        &self,
        at: &Location,
        node: &Rc<Inode>,
        flags: OpenFlags,
        attributes: &Attributes,
    ) {
        let (stamp, most) = match self.link.is_remote {
            true => (self.stamp_of(attributes), MAX_REMOTE_FILES),
            false => (self.stamp(Stability::Changing, false), MAX_FILES),
        };
        if only_reads(flags) {
            let (mut recent, at, node) = (self.fs.recent.0.borrow_mut(), at.clone(), node.clone());
            let excess = (recent.len() + 1).saturating_sub(most);
            recent.drain(..excess);
            recent.push_back(Opened {
                stamp,
                at,
                node,
                flags,
            });
        }
    }

    pub(super) fn recent_handle(
        &self,
        at: &Location,
        node: &Rc<Inode>,
        mut flags: OpenFlags,
    ) -> Option<Rc<Handle>> {
        let (mut recent, now) = (self.fs.recent.0.borrow_mut(), self.clock.now());
        if node.is_directory() {
            flags.remove(OpenFlags::DIRECTORY);
        }
        let place = |it: &Location| it.directory.as_ref().map(Rc::as_ptr);
        let index = recent
            .iter()
            .rposition(|it| Rc::ptr_eq(&it.node, node) && it.flags.contains(flags))?;
        let old = recent
            .remove(index)
            .filter(|it| self.holds(it.stamp, now))?;
        let handle = old
            .at
            .handle
            .clone()
            .filter(|_| place(&old.at) == place(at) && old.at.name == at.name);
        recent.push_back(old);
        handle
    }

    pub(crate) fn close_recent(&self) {
        self.fs.recent.0.take();
    }

    /// For when the program has changed the name or the attributes of `node`. Those of a directory bear on all
    /// that lies beneath it.
    pub(super) fn close_recent_of(&self, node: &Inode) {
        let stays = |it: &Opened| !node.is_directory() && !core::ptr::eq(&*it.node, node);
        self.fs.recent.0.borrow_mut().retain(stays);
    }

    /// For when the program has nothing more to do for now.
    pub(crate) fn close_recent_for_now(&self) {
        let stays = |it: &Opened| self.link.is_remote && self.holds(it.stamp, self.clock.now());
        self.fs.recent.0.borrow_mut().retain(stays);
    }
}
