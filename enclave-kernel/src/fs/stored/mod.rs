//! A bundle's files whose pages Linux stores: trusted ones, and those in an encrypted directory.
//!
//! They are private files, so their names, attributes, locks and mappings never involve Linux. But a page
//! that is not in memory is no hole. It is fetched, and checked after the copy into private memory.

mod disk;
mod encrypted;
mod trusted;

use core::cell::RefMut;
use core::ops::Range;

use vmpl_outside::MAX_PAYLOAD;

use encrypted::Vault;
use trusted::Trusted;

use super::Volume;
use super::contents::{MAX_FILL, frames_of};
use crate::prelude::*;

#[derive(Default)]
pub struct Stored {
    trusted: RefCell<Option<Rc<Trusted>>>,
    /// By device.
    vaults: RefCell<BTreeMap<u64, Rc<Vault>>>,
    /// Where pages are checked, decrypted and encrypted.
    scratch: RefCell<Vec<u8>>,
}

/// Where the pages of a file come from.
pub enum Backing {
    Trusted(Rc<Trusted>),
    Encrypted(Rc<Vault>),
}

impl Stored {
    pub fn backing(&self, node: &Inode) -> Option<Backing> {
        match node.device() == Volume::Trusted as u64 {
            true => self.trusted.borrow().clone().map(Backing::Trusted),
            false => self.vault(node).map(Backing::Encrypted),
        }
    }

    pub fn vault(&self, node: &Inode) -> Option<Rc<Vault>> {
        self.vaults.borrow().get(&node.device()).cloned()
    }

    pub fn vaults(&self) -> Vec<Rc<Vault>> {
        self.vaults.borrow().values().cloned().collect()
    }

    /// At most [`MAX_PAYLOAD`] bytes, with any contents.
    fn scratch(&self, len: u64) -> RefMut<'_, [u8]> {
        RefMut::map(self.scratch.borrow_mut(), |it| {
            it.resize(MAX_PAYLOAD, 0);
            &mut it[..len as usize]
        })
    }
}

impl Backing {
    /// What is loaded for the sake of `pages`. It has the first of them.
    pub fn widen(&self, pages: Range<u64>) -> Range<u64> {
        let unit = match self {
            Self::Trusted(_) => trusted::CHUNK_PAGES,
            Self::Encrypted(_) => 1,
        };
        let start = pages.start - pages.start % unit;
        start..pages.end.next_multiple_of(unit).min(start + MAX_FILL)
    }
}

impl Kernel {
    /// Adds those of `pages` that the file has and its cache lacks. They come from [`Backing::widen`].
    pub(super) fn load_pages(&self, backing: &Backing, node: &Inode, pages: Range<u64>) -> Result {
        self.reserve_memory()?;
        let bytes = pages.start * PAGE..node.size().min(pages.end * PAGE);
        if bytes.is_empty() {
            return Ok(());
        }
        let frames = match backing {
            Backing::Trusted(files) => files.read(self, node, bytes)?,
            Backing::Encrypted(vault) => match vault.read(self, node, bytes) {
                // A damaged block does not take its neighbours with it.
                Err(_) if pages.end > pages.start + 1 => {
                    return self.load_pages(backing, node, pages.start..pages.start + 1);
                }
                frames => frames?,
            },
        };
        self.add_pages(node, pages.start, frames);
        Ok(())
    }

    /// Makes each of these files an ordinary private one, for which Linux is never needed again.
    pub(crate) fn load_all_files(&self) -> Result {
        let stored = &self.fs.stored;
        self.commit_all()?;
        self.fs.cache.keep_pages();
        let mut nodes = Vec::from_iter(stored.trusted.borrow().iter().flat_map(|it| it.nodes()));
        nodes.extend(stored.vaults().iter().flat_map(|it| it.files()));
        for node in nodes {
            let backing = stored.backing(&node).expect("it is stored");
            for index in 0..node.size().div_ceil(PAGE) {
                if node.contents().get(index).is_none() {
                    self.load_pages(&backing, &node, backing.widen(index..index + MAX_FILL))?;
                }
            }
        }
        drop((stored.trusted.take(), stored.vaults.take()));
        Ok(())
    }
}

fn to_frames(bytes: &mut [u8]) -> Vec<Frame> {
    frames_of(Bytes::from_mut(bytes))
}
