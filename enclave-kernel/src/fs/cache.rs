//! Keeps the caches of outside names and pages within bounds.

use core::ops::Range;

use vmpl_outside::Attributes;

use super::Body;
use super::inode::Life;
use crate::prelude::*;

/// 128 MiB.
const MAX_PAGES: u64 = 1 << 15;
/// So many names are cached between one pruning and the next.
const MAX_NEW_ENTRIES: usize = 1 << 14;

#[derive(Default)]
pub struct Cache {
    /// When something last came from the outside.
    pub(super) news_at: Cell<u64>,
    /// How many changes the server had told of by the last lookup.
    pub(super) changes_at_lookup: Cell<u64>,
    /// By device and number, so that all names of a file share its pages and locks.
    files: RefCell<BTreeMap<(u64, u64), Weak<Inode>>>,
    new_entries: Cell<usize>,
    /// The pages that have been read, oldest first.
    fills: RefCell<VecDeque<(Weak<Inode>, Range<u64>)>>,
    pages: Cell<u64>,
}

impl Cache {
    pub(super) fn find(&self, attributes: &Attributes) -> Option<Rc<Inode>> {
        self.files
            .borrow()
            .get(&(attributes.device, attributes.inode))?
            .upgrade()
    }

    pub(super) fn remember(&self, node: &Rc<Inode>) {
        let Attributes { device, inode, .. } = *node.attributes.borrow();
        self.files
            .borrow_mut()
            .insert((device, inode), Rc::downgrade(node));
        self.count_entry();
    }

    pub(super) fn count_entry(&self) {
        self.new_entries.update(|it| it + 1);
    }

    /// Now and then, drops every cached name that nothing is using.
    pub(super) fn prune(&self, root: &Rc<Inode>) {
        if self.new_entries.get() < MAX_NEW_ENTRIES {
            return;
        }
        self.new_entries.set(0);
        let (mut directories, mut next) = (vec![root.clone()], 0);
        while let Some(Ok(directory)) = directories
            .get(next)
            .cloned()
            .as_deref()
            .map(Inode::directory)
        {
            let entries = directory.entries.borrow();
            directories.extend(
                entries
                    .values()
                    .filter_map(|it| it.node.clone())
                    .filter(|it| it.is_directory()),
            );
            next += 1;
        }
        let is_used = |node: &Rc<Inode>| {
            Rc::strong_count(node) > 1
                || matches!(&node.body, Body::File(it) if !it.pages.borrow().is_empty())
                || matches!(
                    node.body,
                    Body::Link {
                        is_foreign: false,
                        ..
                    }
                )
                || node
                    .directory()
                    .is_ok_and(|it| !it.entries.borrow().is_empty())
        };
        // Children come before their parents.
        while let Some(node) = directories.pop() {
            if let Body::Directory(directory) = &node.body {
                directory.listed.take();
                let mut entries = directory.entries.borrow_mut();
                entries.retain(|_, it| {
                    !matches!(it.life, Life::Cached(_)) || it.node.as_ref().is_some_and(is_used)
                });
            }
        }
        self.files
            .borrow_mut()
            .retain(|_, it| it.strong_count() > 0);
    }

    pub(super) fn add_pages(&self, node: &Rc<Inode>, pages: Range<u64>) {
        self.shrink(MAX_PAGES);
        self.pages.update(|it| it + (pages.end - pages.start));
        self.fills
            .borrow_mut()
            .push_back((Rc::downgrade(node), pages));
    }

    /// The pages that are cached now are never dropped.
    pub(super) fn keep_pages(&self) {
        self.fills.take();
        self.pages.take();
    }

    /// Drops the oldest pages that can be read again, until at most `limit` are left.
    pub fn shrink(&self, limit: u64) {
        let mut fills = self.fills.borrow_mut();
        for _ in 0..fills.len() {
            let Some((node, pages)) = fills.pop_front_if(|_| self.pages.get() > limit) else {
                return;
            };
            match node.upgrade().as_ref().map(|it| &it.body) {
                Some(Body::File(contents)) if !contents.evict(pages.clone()) && limit == 0 => {
                    fills.push_back((node, pages));
                }
                _ => self.pages.update(|it| it - (pages.end - pages.start)),
            }
        }
    }
}
