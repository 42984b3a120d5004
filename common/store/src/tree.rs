//! A sparse array of blocks: a node's contents, the catalog or the map.
//!
//! Its index is a radix tree, which is read as it is needed, and changed in memory until a flush.

use alloc::boxed::Box;
use alloc::collections::btree_map::Entry;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec;
use alloc::vec::Vec;
use core::mem::replace;
use core::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::blocks::{Blocks, Pointer};
use crate::space::Owner;
use crate::{BLOCK, Disk, Error, Result};

const FAN_OUT: usize = BLOCK / size_of::<Pointer>();
const MAX_HEIGHT: u8 = 5;
pub const MAX_BLOCKS: u64 = span(MAX_HEIGHT);

/// How many blocks lie under a pointer of this height. One of height 0 points to contents.
const fn span(height: u8) -> u64 {
    (FAN_OUT as u64).pow(height as u32)
}

/// A tree, as its parent records it.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Top {
    height: u8,
    pointer: Pointer,
}

/// A block of the index.
struct Branch {
    pointers: Vec<Pointer>,
    /// Those that are in memory. The pointer to a changed one is out of date.
    children: BTreeMap<usize, Branch>,
    is_changed: bool,
}

pub struct Tree {
    height: u8,
    /// Has one pointer, and no block.
    top: Branch,
    /// How many branches have been brought into memory.
    pub branches: usize,
}

enum Found<'a> {
    /// The pointers from the block that was sought to the end of its branch.
    Pointers(&'a mut [Pointer]),
    /// So many blocks, at least.
    Hole(u64),
}

impl Branch {
    fn new(pointers: Vec<Pointer>) -> Self {
        Self {
            pointers,
            children: BTreeMap::new(),
            is_changed: false,
        }
    }

    fn has(&self, slot: usize) -> bool {
        !self.pointers[slot].is_hole() || self.children.contains_key(&slot)
    }

    fn child(&mut self, blocks: &mut Blocks<impl Disk>, slot: usize) -> Result<&mut Self> {
        Ok(match self.children.entry(slot) {
            Entry::Occupied(child) => child.into_mut(),
            Entry::Vacant(child) => {
                let mut pointers = vec![Pointer::default(); FAN_OUT];
                blocks.read(&self.pointers[slot..=slot], pointers.as_mut_bytes())?;
                // No writer makes one, and a forest of them could keep a search busy for ever.
                if !self.pointers[slot].is_hole() && pointers.iter().all(Pointer::is_hole) {
                    return Err(Error::Damaged);
                }
                child.insert(Self::new(pointers))
            }
        })
    }

    fn flush(&mut self, blocks: &mut Blocks<impl Disk>, owner: Owner) -> Result<()> {
        for (&slot, child) in self.children.iter_mut().filter(|it| it.1.is_changed) {
            child.flush(blocks, owner)?;
            blocks.queue(&mut self.pointers[slot], child.pointers.as_bytes(), owner)?;
        }
        self.is_changed = false;
        Ok(())
    }

    /// Drops all but the first `keep` blocks under this branch, whose pointers have `height`.
    fn cut(
        &mut self,
        blocks: &mut Blocks<impl Disk>,
        height: u8,
        keep: u64,
        is_live: bool,
    ) -> Result<()> {
        for slot in (keep / span(height)) as usize..self.pointers.len() {
            if !self.has(slot) {
                continue;
            }
            self.is_changed = true;
            let keep = keep.saturating_sub(slot as u64 * span(height));
            if height > 0 {
                match self.child(blocks, slot) {
                    // The blocks under it are lost. But a damaged file can be removed, and the cut of a live
                    // one never fails half way, which would leave holes where it still has data.
                    Err(error) if keep == 0 && (is_live || error == Error::Damaged) => {}
                    child => child?.cut(blocks, height - 1, keep, is_live)?,
                }
            }
            if keep == 0 {
                self.children.remove(&slot);
                blocks.clear(&mut self.pointers[slot]);
            }
        }
        Ok(())
    }

    /// Reads everything under this branch, which starts at block `first` of the table.
    fn load(&mut self, table: &mut Table<impl Disk>, height: u8, first: u64) -> Result<()> {
        for slot in 0..self.pointers.len() {
            let pointer = self.pointers[slot];
            if !pointer.is_hole() && !table.used.insert(pointer.block()) {
                return Err(Error::Damaged);
            }
            if !pointer.is_hole() && height > 0 {
                let first = first + slot as u64 * span(height);
                (self.child(table.blocks, slot)?).load(table, height - 1, first)?;
            }
        }
        if height == 0 {
            let (numbers, pointers): (Vec<_>, Vec<Pointer>) = (first..)
                .zip(&self.pointers)
                .filter(|it| !it.1.is_hole())
                .unzip();
            let mut pages = vec![[0; BLOCK]; pointers.len()];
            table.blocks.read(&pointers, pages.as_flattened_mut())?;
            let pages = pages.into_iter().map(Box::new);
            table.pages.extend(numbers.into_iter().zip(pages));
        }
        Ok(())
    }
}

pub type Pages = BTreeMap<u64, Box<[u8; BLOCK]>>;

/// A table that is being read.
struct Table<'a, D> {
    blocks: &'a mut Blocks<D>,
    used: &'a mut BTreeSet<u64>,
    pages: Pages,
}

impl Tree {
    pub fn new(top: Top) -> Result<Self> {
        let tree = Self {
            height: top.height,
            top: Branch::new(vec![top.pointer]),
            branches: 1,
        };
        (top.height <= MAX_HEIGHT)
            .then_some(tree)
            .ok_or(Error::Damaged)
    }

    pub fn is_changed(&self) -> bool {
        self.top.is_changed
    }

    /// `index` is below `MAX_BLOCKS`. A search in order to change finds no hole.
    fn find(
        &mut self,
        blocks: &mut Blocks<impl Disk>,
        index: u64,
        change: bool,
    ) -> Result<Found<'_>> {
        while index >= span(self.height) {
            if !change {
                return Ok(Found::Hole(u64::MAX));
            }
            let mut old = replace(&mut self.top, Branch::new(vec![Pointer::default()]));
            old.pointers.resize(FAN_OUT, Pointer::default());
            old.is_changed = true;
            self.top.children.insert(0, old);
            self.top.is_changed = true;
            self.height += 1;
            self.branches += 1;
        }
        let mut branch = &mut self.top;
        branch.is_changed |= change;
        for height in (1..=self.height).rev() {
            let slot = (index / span(height)) as usize % FAN_OUT;
            if !change && !branch.has(slot) {
                return Ok(Found::Hole(span(height) - index % span(height)));
            }
            self.branches += usize::from(!branch.children.contains_key(&slot));
            branch = branch.child(blocks, slot)?;
            branch.is_changed |= change;
        }
        let pointers = &mut branch.pointers[index as usize % FAN_OUT..];
        Ok(Found::Pointers(pointers))
    }

    pub fn load_index(&mut self, blocks: &mut Blocks<impl Disk>, index: u64) -> Result<()> {
        self.find(blocks, index, false).map(drop)
    }

    /// The pointers from `index` to the end of its branch, to be changed.
    pub fn pointers(
        &mut self,
        blocks: &mut Blocks<impl Disk>,
        index: u64,
    ) -> Result<&mut [Pointer]> {
        match self.find(blocks, index, true)? {
            Found::Pointers(pointers) => Ok(pointers),
            Found::Hole(_) => unreachable!("a change fills holes"),
        }
    }

    pub fn read(
        &mut self,
        blocks: &mut Blocks<impl Disk>,
        mut index: u64,
        mut into: &mut [u8],
    ) -> Result<()> {
        while !into.is_empty() {
            let wanted = into.len() / BLOCK;
            let count = match self.find(blocks, index, false)? {
                Found::Pointers(pointers) => {
                    let count = wanted.min(pointers.len());
                    blocks.read(&pointers[..count], into)?;
                    count
                }
                Found::Hole(length) => {
                    let count = length.min(wanted as u64) as usize;
                    into[..count * BLOCK].fill(0);
                    count
                }
            };
            index = index.saturating_add(count as u64);
            into = &mut into[count * BLOCK..];
        }
        Ok(())
    }

    pub fn write(
        &mut self,
        blocks: &mut Blocks<impl Disk>,
        mut index: u64,
        mut from: &mut [u8],
    ) -> Result<()> {
        if index.saturating_add((from.len() / BLOCK) as u64) > MAX_BLOCKS {
            return Err(Error::Full);
        }
        while !from.is_empty() {
            // A tree of height 0 would split the write after its first block.
            if index == 0 && self.height == 0 && from.len() > BLOCK {
                self.pointers(blocks, 1)?;
            }
            let pointers = self.pointers(blocks, index)?;
            let count = pointers.len().min(from.len() / BLOCK);
            blocks.write(&mut pointers[..count], from)?;
            index += count as u64;
            from = &mut from[count * BLOCK..];
        }
        Ok(())
    }

    pub fn next_data(
        &mut self,
        blocks: &mut Blocks<impl Disk>,
        mut index: u64,
    ) -> Result<Option<Range<u64>>> {
        while index < MAX_BLOCKS {
            let holes = match self.find(blocks, index, false)? {
                Found::Hole(length) => length,
                Found::Pointers(pointers) => {
                    let data = pointers.iter().take_while(|it| !it.is_hole()).count();
                    if data > 0 {
                        return Ok(Some(index..index + data as u64));
                    }
                    pointers.iter().take_while(|it| it.is_hole()).count() as u64
                }
            };
            index = index.saturating_add(holes);
        }
        Ok(None)
    }

    pub fn truncate(&mut self, blocks: &mut Blocks<impl Disk>, keep: u64) -> Result<()> {
        self.top.cut(blocks, self.height, keep, true)?;
        if keep == 0 {
            self.height = 0;
        }
        Ok(())
    }

    /// For a tree that nobody reads again. After a failure it can be tried again.
    pub fn free(&mut self, blocks: &mut Blocks<impl Disk>) -> Result<()> {
        self.top.cut(blocks, self.height, 0, false)
    }

    /// Queues the changed blocks of the index.
    pub fn flush(&mut self, blocks: &mut Blocks<impl Disk>, owner: Owner) -> Result<Top> {
        self.top.flush(blocks, owner)?;
        Ok(Top {
            height: self.height,
            pointer: self.top.pointers[0],
        })
    }

    /// Reads a whole table, and adds its blocks to `used`, where none may be already.
    pub fn load(
        top: Top,
        blocks: &mut Blocks<impl Disk>,
        used: &mut BTreeSet<u64>,
    ) -> Result<(Self, Pages)> {
        let (mut tree, pages) = (Self::new(top)?, Pages::new());
        let mut table = Table {
            blocks,
            used,
            pages,
        };
        tree.top.load(&mut table, top.height, 0)?;
        Ok((tree, table.pages))
    }
}
