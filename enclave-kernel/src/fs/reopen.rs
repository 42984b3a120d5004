//! Outside files that have just been opened to be read. While that is news, opening one again needs no
//! request: a web server opens the same file for each of the requests that have come together.

use vmpl_outside::Stability;

use super::Location;
use super::lease::Stamp;
use crate::outside::Handle;
use crate::prelude::*;

const MAX_FILES: usize = 16;

/// Oldest first. Each location has its handle, which keeps the file open.
#[derive(Default)]
pub struct Recent(RefCell<VecDeque<(Stamp, Location, Rc<Inode>)>>);

impl Kernel {
    pub(super) fn note_opened(&self, at: &Location, node: &Rc<Inode>) {
        let mut recent = self.fs.recent.0.borrow_mut();
        let excess = (recent.len() + 1).saturating_sub(MAX_FILES);
        recent.drain(..excess);
        recent.push_back((self.stamp(Stability::Changing), at.clone(), node.clone()));
    }

    pub(super) fn recent_handle(&self, at: &Location, node: &Rc<Inode>) -> Option<Rc<Handle>> {
        let (recent, now) = (self.fs.recent.0.borrow(), self.clock.now());
        let place = |it: &Location| it.directory.as_ref().map(Rc::as_ptr);
        let (stamp, old, _) = recent.iter().rfind(|it| Rc::ptr_eq(&it.2, node))?;
        let is_same = place(old) == place(at) && old.name == at.name && self.holds(*stamp, now);
        old.handle.clone().filter(|_| is_same)
    }

    /// For when the program changes anything outside, or has nothing more to do for now.
    pub(crate) fn close_recent(&self) {
        self.fs.recent.0.take();
    }
}
