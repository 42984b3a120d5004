//! What callers see. Misuse that would commit a store which cannot be opened is a panic.

use alloc::boxed::Box;
use alloc::collections::btree_map::Entry;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::mem::take;
use core::ops::Range;

use linux_raw_sys::general::{S_IFDIR, S_IFMT};
use vmpl_outside::Time;

use crate::blocks::Blocks;
use crate::catalog::Catalog;
use crate::root::{Header, Root};
use crate::space::{Owner, Space};
use crate::tree::{Top, Tree};
use crate::{BLOCK, Disk, Error, Id, Metadata, Result};

/// So many blocks of nodes' indexes stay in memory: 4 MiB, for 512 MiB of contents.
const MAX_BRANCHES: usize = 1024;

pub struct Store<D: Disk> {
    blocks: Blocks<D>,
    commits: u64,
    catalog: Catalog,
    catalog_tree: Tree,
    map_tree: Tree,
    /// The indexes that are in memory. The catalog lags behind a changed one.
    trees: BTreeMap<Id, Tree>,
    branches: usize,
    /// The indexes of released nodes, whose blocks the next commit frees.
    released: Vec<Tree>,
    is_dirty: bool,
}

impl<D: Disk> Store<D> {
    /// Commits an empty directory. `random` must be fresh.
    pub fn create(disk: D, secret: &[u8], random: [u8; 44]) -> Result<Self> {
        let header = Header::new(secret, core::array::from_fn(|index| random[index]));
        let blocks = Blocks::new(disk, header, secret, &random[32..])?;
        let mut store = Self::load(blocks, None)?;
        store.add(Metadata {
            mode: S_IFDIR | 0o700,
            size: 0,
            modified: Time::default(),
            changed: Time::default(),
        });
        store.commit()?;
        Ok(store)
    }

    /// Writes nothing. `random` must be fresh, unless nothing will be written.
    pub fn open(mut disk: D, secret: &[u8], random: [u8; 12]) -> Result<Self> {
        let mut copies = [[0; BLOCK]; 2];
        disk.read(0, copies.as_flattened_mut()).map_err(Error::Io)?;
        let (latest, (header, root)) = Root::latest(&copies, secret)?;
        let mut blocks = Blocks::new(disk, header, secret, &random)?;
        if copies[0] != copies[1] {
            blocks.stale = Some((1 - latest as u64, Box::new(copies[latest])));
        }
        Self::load(blocks, Some(root))
    }

    fn load(mut blocks: Blocks<D>, found: Option<Root>) -> Result<Self> {
        let (root, mut used) = (found.unwrap_or_default(), BTreeSet::new());
        let (catalog_tree, pages) = Tree::load(root.catalog, &mut blocks, &mut used)?;
        let (map_tree, map) = Tree::load(root.map, &mut blocks, &mut used)?;
        blocks.space = Space::new(map, used)?;
        Ok(Self {
            blocks,
            commits: root.commits.get(),
            catalog: found.map_or(Ok(Catalog::default()), |_| Catalog::parse(pages))?,
            catalog_tree,
            map_tree,
            trees: BTreeMap::new(),
            branches: 0,
            released: Vec::new(),
            is_dirty: false,
        })
    }

    pub fn disk(&mut self) -> &mut D {
        &mut self.blocks.disk
    }

    pub fn is_dirty(&self) -> bool {
        self.is_dirty
    }

    pub fn metadata(&self, id: Id) -> Metadata {
        self.catalog.nodes[&id].metadata
    }

    /// In the order of their names.
    pub fn entries(&self, directory: Id) -> impl Iterator<Item = (&[u8], Id)> {
        let entries = self.catalog.nodes[&directory].entries.iter();
        entries.map(|(name, (id, _))| (&**name, *id))
    }

    /// A node with no name and no contents. Its size is at most `MAX_SIZE`.
    pub fn add(&mut self, metadata: Metadata) -> Id {
        assert!(metadata.is_valid());
        self.is_dirty = true;
        self.catalog.add(metadata)
    }

    /// The type cannot change.
    pub fn set_metadata(&mut self, id: Id, metadata: Metadata) {
        let old = self.metadata(id);
        assert!(metadata.is_valid() && metadata.mode & S_IFMT == old.mode & S_IFMT);
        if metadata != old {
            self.is_dirty = true;
            self.catalog.change(id).metadata = metadata;
        }
    }

    /// Replaces any entry of that name. By the next commit, no directory may have two names.
    pub fn link(&mut self, directory: Id, name: &[u8], id: Id) {
        self.is_dirty = true;
        self.catalog.link(directory, name, id);
    }

    pub fn unlink(&mut self, directory: Id, name: &[u8]) {
        self.is_dirty = true;
        self.catalog.unlink(directory, name);
    }

    /// Frees a node, unless it has a name. One that is never released is gone at the next opening.
    pub fn release(&mut self, id: Id) {
        if self.catalog.remove(id) {
            self.is_dirty = true;
            if let Some(tree) = self.trees.remove(&id) {
                // It takes the place of the catalog's version, which may be out of date.
                self.catalog.removed.pop();
                self.released.push(tree);
            }
        }
    }

    fn with_tree<T>(
        &mut self,
        id: Id,
        work: impl FnOnce(&mut Tree, &mut Blocks<D>) -> Result<T>,
    ) -> Result<T> {
        if self.branches > MAX_BRANCHES {
            // After a failed write, changed indexes have nowhere to go, but reading carries on.
            let is_saved = self.blocks.check().is_ok() && self.flush_trees().is_ok();
            self.trees.retain(|_, tree| !is_saved && tree.is_changed());
            self.branches = 0;
        }
        let (tree, before) = match self.trees.entry(id) {
            Entry::Occupied(tree) => {
                let before = tree.get().branches;
                (tree.into_mut(), before)
            }
            Entry::Vacant(tree) => (tree.insert(Tree::new(self.catalog.nodes[&id].contents)?), 0),
        };
        let result = work(tree, &mut self.blocks);
        self.branches += tree.branches - before;
        self.is_dirty |= tree.is_changed();
        result
    }

    /// Reads whole blocks. Holes, and what lies past the last block, are zeros.
    pub fn read(&mut self, id: Id, first_block: u64, into: &mut [u8]) -> Result<()> {
        assert!(into.len().is_multiple_of(BLOCK));
        self.with_tree(id, |tree, blocks| tree.read(blocks, first_block, into))
    }

    /// Writes whole blocks, and leaves ciphertext in `from`. It does not change the node's size.
    pub fn write(&mut self, id: Id, first_block: u64, from: &mut [u8]) -> Result<()> {
        assert!(from.len().is_multiple_of(BLOCK));
        self.blocks.check()?;
        self.with_tree(id, |tree, blocks| tree.write(blocks, first_block, from))
    }

    /// Fails if damage to the index would keep `block` from being written.
    pub fn check_writable(&mut self, id: Id, block: u64) -> Result<()> {
        self.with_tree(id, |tree, blocks| tree.load_index(blocks, block))
    }

    /// Drops all but the first `blocks` blocks.
    pub fn truncate(&mut self, id: Id, blocks: u64) -> Result<()> {
        self.with_tree(id, |tree, disk| tree.truncate(disk, blocks))
    }

    /// The first blocks from `block` on that are not holes: up to 128 in a row.
    pub fn next_data(&mut self, id: Id, block: u64) -> Result<Option<Range<u64>>> {
        self.with_tree(id, |tree, blocks| tree.next_data(blocks, block))
    }

    fn flush_trees(&mut self) -> Result<()> {
        for (&id, tree) in self.trees.iter_mut().filter(|it| it.1.is_changed()) {
            self.catalog.change(id).contents = tree.flush(&mut self.blocks, Owner::Node)?;
        }
        self.blocks.drain()
    }

    /// Makes all changes durable, or none. Once a write or a sync has failed, so does every commit.
    pub fn commit(&mut self) -> Result<()> {
        self.blocks.check()?;
        if !self.is_dirty {
            // Whoever was killed between the two copies of the root may not have synced the first.
            return match self.blocks.stale {
                Some(_) => self.blocks.sync(),
                None => Ok(()),
            };
        }
        self.catalog.check_size()?;
        let removed = take(&mut self.catalog.removed).into_iter();
        self.released.extend(removed.flat_map(Tree::new));
        while let Some(tree) = self.released.last_mut() {
            tree.free(&mut self.blocks)?;
            self.released.pop();
        }
        self.flush_trees()?;

        self.commits = self.commits.saturating_add(1);
        let root = Root {
            commits: self.commits.into(),
            map: self.write_map()?,
            catalog: self.write_catalog()?,
        };
        self.blocks.commit(&root)?;
        self.is_dirty = false;
        Ok(())
    }

    fn write_map(&mut self) -> Result<Top> {
        let blocks = &mut self.blocks;
        for number in blocks.space.changed_pages() {
            let pointer = &mut self.map_tree.pointers(blocks, number)?[0];
            blocks.queue(pointer, &blocks.space.page(number), Owner::Table)?;
        }
        self.map_tree.flush(blocks, Owner::Table)
    }

    fn write_catalog(&mut self) -> Result<Top> {
        let blocks = &mut self.blocks;
        for number in take(&mut self.catalog.changed) {
            let pointer = &mut self.catalog_tree.pointers(blocks, number as u64)?[0];
            blocks.queue(pointer, &self.catalog.page(number), Owner::Table)?;
        }
        self.catalog_tree.flush(blocks, Owner::Table)
    }
}
