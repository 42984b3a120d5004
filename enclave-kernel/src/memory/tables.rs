//! The page tables of one address space.
//!
//! They own a count on each frame that they map, and give it up only once no TLB has the entry. So a
//! program can reach no memory but frames that are its own. Nobody but this kernel ever writes them.

use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use vmpl_shared::Page;

use super::{Rights, physical};
use crate::Machine;
use crate::prelude::*;

const ENTRIES: usize = 512;
const LEAF_SHIFT: u32 = 21;

const PRESENT: u64 = 1 << 0;
const WRITABLE: u64 = 1 << 1;
/// With the accessed and dirty bits, so that the processor has nothing to write.
const USER: u64 = 1 << 2 | 1 << 5 | 1 << 6;
const NO_EXECUTE: u64 = 1 << 63;

pub struct Tables {
    machine: Rc<dyn Machine>,
    root: Box<Page>,
    /// The two levels below the root, by the shift that gives their key, and that key.
    upper: BTreeMap<(u32, u64), Box<Page>>,
    leaves: BTreeMap<u64, Leaf>,
    /// Those that have loaded the root.
    pub carriers: u64,
    pub resident: u64,
    pub peak: u64,
}

struct Leaf {
    entries: Box<Page>,
    frames: Box<[Option<Frame>]>,
}

fn index(address: u64, shift: u32) -> usize {
    (address >> shift) as usize % ENTRIES
}

fn store(table: &Page, index: usize, entry: u64) {
    table.u64_at(8 * index).store(entry, Relaxed);
}

fn link(table: &Page, index: usize, child: &Page) {
    store(
        table,
        index,
        physical(child.as_ptr()) | PRESENT | WRITABLE | USER,
    );
}

fn entry(frame: &Frame, rights: Rights) -> u64 {
    let bit = |right, bit| if rights.contains(right) { bit } else { 0 };
    let rest = bit(Rights::WRITE, WRITABLE) | bit(Rights::EXECUTE, NO_EXECUTE) ^ NO_EXECUTE;
    if rights.is_empty() {
        0
    } else {
        physical(frame.as_ptr()) | PRESENT | USER | rest
    }
}

impl Leaf {
    fn rights(&self, index: usize) -> Rights {
        let entry = self.entries.u64_at(8 * index).load(Relaxed);
        let mut rights = Rights::READ;
        rights.set(Rights::WRITE, entry & WRITABLE != 0);
        rights.set(Rights::EXECUTE, entry & NO_EXECUTE == 0);
        if entry & PRESENT == 0 {
            Rights::empty()
        } else {
            rights
        }
    }
}

/// The entries of the leaf with `key` that lie in `range`.
fn within(key: u64, range: &Range<u64>) -> Range<usize> {
    let start = key << LEAF_SHIFT;
    let position = |address: u64| ((address.saturating_sub(start) / PAGE) as usize).min(ENTRIES);
    position(range.start)..position(range.end)
}

fn keys(range: &Range<u64>) -> Range<u64> {
    range.start >> LEAF_SHIFT..range.end.div_ceil(1 << LEAF_SHIFT)
}

impl Tables {
    pub fn new(machine: Rc<dyn Machine>) -> Self {
        let root = Page::zeroed();
        root.part(PAGE as usize / 2..)
            .copy_from(machine.kernel_half());
        Self {
            machine,
            root,
            upper: BTreeMap::new(),
            leaves: BTreeMap::new(),
            carriers: 0,
            resident: 0,
            peak: 0,
        }
    }

    /// Gives a clone tables of its own, in which nothing is writable. Returns whether it had none.
    pub fn thaw(&mut self) -> bool {
        if !self.machine.is_frozen(&self.root) {
            return false;
        }
        let frozen = core::mem::replace(self, Self::new(self.machine.clone()));
        (self.resident, self.peak) = (frozen.resident, frozen.peak);
        for (key, Leaf { entries, frames }) in frozen.leaves {
            let entries = Page::with(&entries);
            for at in (0..entries.len()).step_by(8) {
                let entry = entries.u64_at(at);
                entry.store(entry.load(Relaxed) & !WRITABLE, Relaxed);
            }
            self.add_leaf(key << LEAF_SHIFT, Leaf { entries, frames });
            self.machine.relax();
        }
        true
    }

    pub fn root(&self) -> u64 {
        physical(self.root.as_ptr())
    }

    pub fn get(&self, page: u64) -> Option<(&Frame, Rights)> {
        let (leaf, index) = (self.leaves.get(&(page >> LEAF_SHIFT))?, index(page, 12));
        Some((leaf.frames[index].as_ref()?, leaf.rights(index)))
    }

    /// Every mapped page in `range`.
    pub fn iter(&self, range: Range<u64>) -> impl Iterator<Item = (u64, &Frame, Rights)> {
        self.leaves
            .range(keys(&range))
            .flat_map(move |(&key, leaf)| {
                within(key, &range).filter_map(move |index| {
                    let page = (key << LEAF_SHIFT) + index as u64 * PAGE;
                    Some((page, leaf.frames[index].as_ref()?, leaf.rights(index)))
                })
            })
    }

    /// Maps `frame` at `page`, in place of any other.
    pub fn set(&mut self, page: u64, frame: Frame, rights: Rights) {
        assert!(page < super::TOP);
        // Or one clone could write to all others.
        assert!(!(rights.contains(Rights::WRITE) && self.machine.is_frozen(&frame)));
        if !self.leaves.contains_key(&(page >> LEAF_SHIFT)) {
            let (entries, frames) = (Page::zeroed(), vec![None; ENTRIES].into());
            self.add_leaf(page, Leaf { entries, frames });
        }
        let (leaf, index) = (
            self.leaves
                .get_mut(&(page >> LEAF_SHIFT))
                .expect("it was added"),
            index(page, 12),
        );
        match &leaf.frames[index] {
            // A TLB with fewer rights only causes a needless fault.
            Some(old)
                if old.as_ptr() == frame.as_ptr()
                    && rights.contains(leaf.rights(index) - Rights::READ) => {}
            // No carrier may use the new frame while another still uses the old.
            Some(_) => {
                leaf.entries.u64_at(8 * index).store(0, SeqCst);
                self.machine.flush(self.carriers, Some(page));
            }
            None => self.resident += 1,
        }
        store(&leaf.entries, index, entry(&frame, rights));
        leaf.frames[index] = Some(frame);
        self.peak = self.peak.max(self.resident);
    }

    fn add_leaf(&mut self, page: u64, leaf: Leaf) {
        for shift in [39, 30] {
            if !self.upper.contains_key(&(shift, page >> shift)) {
                let table = Page::zeroed();
                link(
                    self.upper
                        .get(&(shift + 9, page >> (shift + 9)))
                        .unwrap_or(&self.root),
                    index(page, shift),
                    &table,
                );
                self.upper.insert((shift, page >> shift), table);
            }
        }
        let table = &self.upper[&(30, page >> 30)];
        link(table, index(page, LEAF_SHIFT), &leaf.entries);
        self.leaves.insert(page >> LEAF_SHIFT, leaf);
    }

    /// Replaces the rights of each mapped page in `range` by what `change` makes of them.
    pub fn change_rights(&mut self, range: Range<u64>, change: impl Fn(Rights) -> Rights) {
        let mut is_stale = false;
        for (&key, leaf) in self.leaves.range(keys(&range)) {
            for index in within(key, &range) {
                if let Some(frame) = &leaf.frames[index] {
                    let (old, new) = (leaf.rights(index), change(leaf.rights(index)));
                    store(&leaf.entries, index, entry(frame, new));
                    is_stale |= !old.is_empty() && !new.allow(old);
                }
            }
            self.machine.relax();
        }
        if is_stale {
            let is_one_page = range.end - range.start == PAGE;
            self.machine
                .flush(self.carriers, is_one_page.then_some(range.start));
        }
    }

    /// Nothing is mapped at `to`, which lies apart from `range`.
    pub fn move_pages(&mut self, range: Range<u64>, to: u64) {
        let mut rest = range.clone();
        loop {
            let owned = self
                .iter(rest.clone())
                .map(|(page, frame, rights)| (page, frame.clone(), rights));
            let batch = Vec::from_iter(owned.take(ENTRIES));
            let Some((last, ..)) = batch.last() else {
                return;
            };
            self.unmap(rest.start..last + PAGE);
            rest.start = last + PAGE;
            for (page, frame, rights) in batch {
                self.set(page - range.start + to, frame, rights);
            }
        }
    }

    pub fn unmap(&mut self, range: Range<u64>) {
        self.change_rights(range.clone(), |_| Rights::empty());
        let (mut freed, mut unlinked) = (0, Vec::new());
        let is_covered = |&key: &u64, leaf: &mut Leaf| {
            let indexes = within(key, &range);
            freed += leaf.frames[indexes.clone()]
                .iter_mut()
                .filter_map(Option::take)
                .count();
            self.machine.relax();
            indexes.len() == ENTRIES
        };
        for (key, leaf) in self.leaves.extract_if(keys(&range), is_covered) {
            store(&self.upper[&(30, key >> 9)], key as usize % ENTRIES, 0);
            unlinked.push(leaf.entries);
        }
        self.resident -= freed as u64;
        // The processor caches the way to a table too.
        if !unlinked.is_empty() {
            self.machine.flush(self.carriers, None);
        }
    }
}
