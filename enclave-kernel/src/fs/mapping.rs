//! A file that is mapped.
//!
//! An outside file that is mapped shared and writable is coherent within the enclave, and cannot be with
//! anyone else. So the enclave *claims* it: the claim fails if an outsider has a lock on the file, keeps
//! outsiders from getting one, and makes a write fail that would undo an outsider's.

use core::ops::Range;

use vmpl_outside::{Durability, Locking, Request};

use super::contents::MAX_FILL;
use super::{Body, ahead};
use crate::memory::Rights;
use crate::outside::Handle;
use crate::prelude::*;

pub struct Mapping {
    pub file: Rc<File>,
    pub is_shared: bool,
    claim: RefCell<Option<Rc<Claim>>>,
}

/// Dropping it writes the changed pages back.
pub struct Claim {
    node: Rc<Inode>,
    handle: Rc<Handle>,
}

impl Mapping {
    pub fn new(task: &Task, file: Rc<File>, is_shared: bool, rights: Rights) -> Result<Rc<Self>> {
        require(file.can_read(), EACCES)?;
        let Body::File(contents) = &file.inode.body else {
            return Err(ENODEV);
        };
        task.kernel.attributes(&file.inode, &file.at)?;
        contents.mappings.update(|it| it + 1);
        let claim = RefCell::default();
        let mapping = Rc::new(Self {
            file,
            is_shared,
            claim,
        });
        if is_shared && rights.contains(Rights::WRITE) {
            mapping.allow_writes(task.kernel)?;
        }
        Ok(mapping)
    }

    /// For a shared one.
    pub fn allow_writes(&self, kernel: &Kernel) -> Result {
        require(self.file.can_write(), EACCES)?;
        let (node, Some(handle)) = (&self.file.inode, &self.file.at.handle) else {
            return Ok(());
        };
        if !node.is_claimed() {
            let claimed = handle.link.order_on_file(Request::Lock {
                handle: handle.id,
                action: Locking::Claim,
            });
            claimed.map_err(|errno| if errno == EAGAIN { EBUSY } else { errno })?;
            // The server must see each page that we might later write back.
            node.contents().forget(kernel, node);
        }
        let existing = node.contents().claim.borrow().upgrade();
        let claim = existing.unwrap_or_else(|| {
            Rc::new(Claim {
                node: node.clone(),
                handle: handle.clone(),
            })
        });
        node.contents().claim.replace(Rc::downgrade(&claim));
        self.claim.replace(Some(claim));
        Ok(())
    }

    /// The frame that holds page `index` of the file.
    pub fn page(&self, kernel: &Kernel, index: u64) -> Result<Frame> {
        const CLUSTER: u64 = 16;
        let (node, contents) = (&self.file.inode, self.file.inode.contents());
        let is_within = || index < node.size().div_ceil(PAGE);
        let (handle, backing) = (&self.file.at.handle, kernel.fs.stored.backing(node));
        if handle.is_none() && backing.is_none() {
            return require(is_within(), EFAULT).and_then(|()| kernel.private_page(node, index));
        }
        if let Some(handle) = handle
            .as_ref()
            .filter(|_| kernel.link.is_remote && contents.get(index).is_none())
        {
            // Programs run all over their files, so one and a half MiB each way is soon needed.
            kernel.fs.cache.add_pages(node, ahead::part_around(index));
            kernel.fill_ahead(node, handle, index, 16, 16)?;
        }
        if contents.get(index).is_none() {
            let first = (index - index % CLUSTER..index)
                .find(|&it| contents.get(it).is_none())
                .unwrap_or(index);
            let pages = first..first + MAX_FILL;
            let pages = backing.as_ref().map_or(pages.clone(), |it| it.widen(pages));
            kernel.fs.cache.add_pages(node, pages.clone());
            match (handle, backing) {
                (Some(handle), _) => kernel.fill(node, handle, pages, false)?,
                // Only this page's own failure counts.
                (_, backing) => {
                    let _ = backing.map(|it| kernel.load_pages(&it, node, pages));
                    return require(is_within(), EFAULT)
                        .and_then(|()| kernel.private_page(node, index));
                }
            }
        }
        contents.get(index).filter(|_| is_within()).ok_or(EFAULT)
    }

    pub fn holds(&self, index: u64, frame: &Frame) -> bool {
        self.file
            .inode
            .contents()
            .get(index)
            .is_some_and(|it| it.as_ptr() == frame.as_ptr())
    }

    pub fn each_cached(&self, pages: Range<u64>, mut visit: impl FnMut(u64, &Frame)) {
        let cached = self.file.inode.contents().pages.borrow();
        cached
            .range(pages)
            .for_each(|(&index, frame)| visit(index, frame));
    }

    /// The frame for page `index`, which is mapped or has just been fetched, and is about to become writable.
    pub fn page_to_write(&self, kernel: &Kernel, index: u64) -> Result<Frame> {
        let (node, contents) = (&self.file.inode, self.file.inode.contents());
        kernel.note_write(node);
        if !node.is_outside() {
            return kernel.page_to_write(node, index);
        }
        contents.dirty.borrow_mut().insert(index);
        contents.get_own(kernel, node, index).ok_or(EFAULT)
    }

    pub fn sync(&self, kernel: &Kernel, waits: bool) -> Result {
        kernel.write_back(
            &self.file.inode,
            if waits {
                Durability::Data
            } else {
                Durability::None
            },
        )
    }
}

impl Kernel {
    /// Writes what mappings have changed of `node`, if it is claimed. An encrypted one is synced with its
    /// whole directory.
    pub(super) fn write_back(&self, node: &Inode, durability: Durability) -> Result {
        if let Some(vault) = self
            .fs
            .stored
            .vault(node)
            .filter(|_| durability != Durability::None)
        {
            return vault.sync(self, node);
        }
        if !node.is_claimed() {
            return Ok(());
        }
        let contents = node.contents();
        // So the next store marks its page again.
        contents.unmap(self, node, 0..u64::MAX, false);
        let claim = contents.claim.borrow().upgrade().expect("it is claimed");
        contents.write_back(node.size(), &claim.handle)?;
        claim.handle.flush(durability)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.file.inode.contents().mappings.update(|it| it - 1);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Nobody is left to hear of a failure but the server, which then fails the run.
        let _ = self
            .node
            .contents()
            .write_back(self.node.size(), &self.handle);
        self.node.touch_outside();
        let (handle, action) = (self.handle.id, Locking::Unclaim);
        self.handle.link.post(Request::Lock { handle, action });
        self.node.locks.restore(&self.handle);
    }
}
