//! Which blocks are free.
//!
//! The map on the disk has a bit for each block of a node's contents or index. It leaves out the
//! catalog's blocks and its own, which every opening visits anyway; so writing it never changes it.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::mem::take;
use core::ops::Range;

use crate::{BLOCK, Error, Result};

/// After the two roots.
const FIRST: u64 = 2;
const LIMIT: u64 = 1 << 32;
const BITS: u64 = 8 * BLOCK as u64;
/// So many blocks in a row are worth a round trip.
const LONG: u64 = 16;

/// Whom a block belongs to.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Node,
    /// The catalog or the map.
    Table,
}

#[derive(Default)]
pub struct Space {
    map: BTreeMap<u64, Box<[u8; BLOCK]>>,
    changed: BTreeSet<u64>,
    /// The start and end of each free run before `end`. No two touch.
    free: BTreeMap<u64, u64>,
    /// The starts of the long ones.
    long: BTreeSet<u64>,
    free_blocks: u64,
    /// Everything from here on is free.
    end: u64,
    /// What is no longer used, but may be part of the last commit.
    retired: Vec<Range<u64>>,
}

impl Space {
    /// `tables` are the blocks that `map` leaves out.
    pub fn new(map: BTreeMap<u64, Box<[u8; BLOCK]>>, tables: BTreeSet<u64>) -> Result<Self> {
        let mut space = Self {
            end: FIRST,
            ..Self::default()
        };
        let mut tables = tables.into_iter().peekable();
        for (page, bits) in &map {
            for bit in (0..BITS).filter(|bit| bits[*bit as usize / 8] & 1 << (bit % 8) != 0) {
                let block = page * BITS + bit;
                while let Some(table) = tables.next_if(|it| *it < block) {
                    space.append(table)?;
                }
                space.append(block)?;
            }
        }
        tables.try_for_each(|block| space.append(block))?;
        Ok(Self { map, ..space })
    }

    fn append(&mut self, used: u64) -> Result<()> {
        if !(self.end..LIMIT).contains(&used) {
            return Err(Error::Damaged);
        }
        self.insert(self.end..used);
        self.end = used + 1;
        Ok(())
    }

    fn insert(&mut self, run: Range<u64>) {
        if run.is_empty() {
            return;
        }
        self.free.insert(run.start, run.end);
        self.free_blocks += run.end - run.start;
        if run.end - run.start >= LONG {
            self.long.insert(run.start);
        }
    }

    /// The free run that begins at `start`, which is empty if there is none.
    fn remove(&mut self, start: u64) -> Range<u64> {
        let end = self.free.remove(&start).unwrap_or(start);
        self.long.remove(&start);
        self.free_blocks -= end - start;
        start..end
    }

    /// From one to `wanted` blocks in a row, as low as may be, so that the file can shrink.
    pub fn allocate(&mut self, wanted: u64, owner: Owner) -> Result<Range<u64>> {
        // A long write passes short gaps by, until they are a quarter of the file.
        let fills_gaps = wanted < LONG || self.free_blocks > self.end / 4;
        let lowest = self.free.keys().next().filter(|_| fills_gaps);
        let long = self.long.first().filter(|_| wanted >= LONG);
        let run = match long.or(lowest) {
            Some(&start) => {
                let free = self.remove(start);
                let end = free.end.min(start + wanted);
                self.insert(end..free.end);
                start..end
            }
            None if self.end + wanted > LIMIT => return Err(Error::Full),
            None => {
                self.end += wanted;
                self.end - wanted..self.end
            }
        };
        if owner == Owner::Node {
            self.mark(run.clone(), true);
        }
        Ok(run)
    }

    fn mark(&mut self, run: Range<u64>, used: bool) {
        for page in run.start / BITS..run.end.div_ceil(BITS) {
            self.changed.insert(page);
            let bits = self.map.entry(page).or_insert_with(|| Box::new([0; BLOCK]));
            for block in run.start.max(page * BITS)..run.end.min((page + 1) * BITS) {
                let byte = &mut bits[(block % BITS / 8) as usize];
                *byte = *byte & !(1 << (block % 8)) | u8::from(used) << (block % 8);
            }
        }
    }

    /// Frees `block` once the next commit is durable.
    pub fn retire(&mut self, block: u64) {
        match self.retired.last_mut() {
            Some(run) if run.end == block => run.end += 1,
            _ => self.retired.push(block..block + 1),
        }
    }

    /// The pages of the map that the next commit must write. Only nodes' blocks are retired so far.
    pub fn changed_pages(&mut self) -> BTreeSet<u64> {
        for index in 0..self.retired.len() {
            self.mark(self.retired[index].clone(), false);
        }
        take(&mut self.changed)
    }

    pub fn page(&self, number: u64) -> [u8; BLOCK] {
        *self.map[&number]
    }

    /// Frees what was retired, and returns how many blocks the file needs.
    pub fn committed(&mut self) -> u64 {
        for mut run in take(&mut self.retired) {
            if let Some((&start, &end)) = self.free.range(..run.start).next_back()
                && end == run.start
            {
                run.start = self.remove(start).start;
            }
            run.end = self.remove(run.end).end;
            if run.end == self.end {
                self.end = run.start;
            } else {
                self.insert(run);
            }
        }
        self.end
    }
}
