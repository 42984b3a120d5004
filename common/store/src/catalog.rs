//! The nodes and their names, all in memory.
//!
//! Each has a record in some page of the catalog, and stays in that page, so that a change costs one
//! page however large the tree is.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec;
use alloc::vec::Vec;

use vmpl_outside::Time;
use zerocopy::little_endian::{I64, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::tree::{Pages, Top};
use crate::{BLOCK, Error, Id, MAX_NAME, Metadata, Result};

const NODE: u8 = 1;
const NAME: u8 = 2;
/// A page with no more than this in it has room for any record.
const ROOMY: usize = BLOCK - size_of::<NameRecord>() - MAX_NAME;
const MAX_PAGES: u64 = 1 << 21;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct NodeRecord {
    kind: u8,
    id: U64,
    mode: U32,
    size: U64,
    modified: TimeRecord,
    changed: TimeRecord,
    contents: Top,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TimeRecord(I64, U32);

/// The name follows it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct NameRecord {
    kind: u8,
    directory: U64,
    id: U64,
    length: u8,
}

pub struct Node {
    pub metadata: Metadata,
    pub contents: Top,
    /// With the page of each.
    pub entries: BTreeMap<Box<[u8]>, (Id, usize)>,
    names: usize,
    page: usize,
}

#[derive(Default)]
struct Page {
    /// A directory and a name in it, or a node and an empty name.
    records: Vec<(Id, Box<[u8]>)>,
    length: usize,
}

#[derive(Default)]
pub struct Catalog {
    pub nodes: BTreeMap<Id, Node>,
    pub changed: BTreeSet<usize>,
    /// The contents of removed nodes, whose blocks the next commit frees.
    pub removed: Vec<Top>,
    pages: Vec<Page>,
    roomy: BTreeSet<usize>,
    last_id: u64,
}

fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= MAX_NAME
        && !name.iter().any(|byte| matches!(byte, 0 | b'/'))
}

fn record_length(name: &[u8]) -> usize {
    match name.len() {
        0 => size_of::<NodeRecord>(),
        length => size_of::<NameRecord>() + length,
    }
}

fn require(condition: bool) -> Result<()> {
    condition.then_some(()).ok_or(Error::Damaged)
}

impl From<Time> for TimeRecord {
    fn from(time: Time) -> Self {
        Self(time.seconds.into(), time.nanoseconds.into())
    }
}

impl From<TimeRecord> for Time {
    fn from(TimeRecord(seconds, nanoseconds): TimeRecord) -> Self {
        Self {
            seconds: seconds.get(),
            nanoseconds: nanoseconds.get().min(999_999_999),
        }
    }
}

impl Catalog {
    pub fn parse(pages: Pages) -> Result<Self> {
        let count = pages.keys().next_back().map_or(0, |last| last + 1);
        require(count <= MAX_PAGES)?;
        let mut catalog = Self::default();
        catalog.pages.resize_with(count as usize, Page::default);
        catalog.roomy.extend(0..count as usize);
        let mut names = Vec::new();
        for (&page, bytes) in &pages {
            let mut rest = &bytes[..];
            while let [kind @ 1..=u8::MAX, ..] = rest {
                if *kind == NODE {
                    let record;
                    (record, rest) = NodeRecord::read_from_prefix(rest).or(Err(Error::Damaged))?;
                    catalog.parse_node(record, page as usize)?;
                } else {
                    let (record, name);
                    (record, rest) = NameRecord::read_from_prefix(rest).or(Err(Error::Damaged))?;
                    (name, rest) =
                        (rest.split_at_checked(record.length.into())).ok_or(Error::Damaged)?;
                    names.push((record, name, page as usize));
                }
            }
        }
        for (record, name, page) in names {
            let (directory, id) = (Id(record.directory.get()), Id(record.id.get()));
            require(record.kind == NAME && catalog.can_link(directory, name, id))?;
            catalog.insert_name(directory, name, id, page);
        }
        catalog.changed.clear();
        catalog.keep_reachable()?;
        Ok(catalog)
    }

    fn parse_node(&mut self, record: NodeRecord, page: usize) -> Result<()> {
        let id = Id(record.id.get());
        let metadata = Metadata {
            mode: record.mode.get(),
            size: record.size.get(),
            modified: record.modified.into(),
            changed: record.changed.into(),
        };
        require(metadata.is_valid() && id.0 < 1 << 63 && !self.nodes.contains_key(&id))?;
        self.insert_node(id, metadata, record.contents, page);
        Ok(())
    }

    /// Checks that the directories form a tree, and removes what was only open at the last commit.
    fn keep_reachable(&mut self) -> Result<()> {
        let root = self.nodes.get(&Id::ROOT);
        require(root.is_some_and(|it| it.metadata.is_directory()))?;
        let (mut reached, mut waiting) = (BTreeSet::new(), vec![Id::ROOT]);
        while let Some(id) = waiting.pop() {
            let node = &self.nodes[&id];
            require(reached.insert(id) || !node.metadata.is_directory())?;
            waiting.extend(node.entries.values().map(|it| it.0));
        }
        let lost = Vec::from_iter(
            self.nodes
                .keys()
                .copied()
                .filter(|id| !reached.contains(id)),
        );
        lost.iter().for_each(|id| self.empty(*id));
        lost.iter().for_each(|id| _ = self.remove(*id));
        Ok(())
    }

    pub fn page(&self, number: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(BLOCK);
        for (id, name) in &self.pages[number].records {
            let node = &self.nodes[id];
            if name.is_empty() {
                let record = NodeRecord {
                    kind: NODE,
                    id: id.0.into(),
                    mode: node.metadata.mode.into(),
                    size: node.metadata.size.into(),
                    modified: node.metadata.modified.into(),
                    changed: node.metadata.changed.into(),
                    contents: node.contents,
                };
                bytes.extend(record.as_bytes());
            } else {
                let record = NameRecord {
                    kind: NAME,
                    directory: id.0.into(),
                    id: node.entries[name].0.0.into(),
                    length: name.len() as u8,
                };
                bytes.extend(record.as_bytes().iter().chain(name));
            }
        }
        bytes.resize(BLOCK, 0);
        bytes
    }

    pub fn check_size(&self) -> Result<()> {
        require(self.pages.len() as u64 <= MAX_PAGES).or(Err(Error::Full))
    }

    fn roomy_page(&mut self) -> usize {
        if self.roomy.is_empty() {
            self.roomy.insert(self.pages.len());
            self.pages.push(Page::default());
        }
        *self.roomy.first().expect("it is not empty")
    }

    fn insert_record(&mut self, number: usize, id: Id, name: &[u8]) {
        let page = &mut self.pages[number];
        page.records.push((id, name.into()));
        page.length += record_length(name);
        if page.length > ROOMY {
            self.roomy.remove(&number);
        }
        self.changed.insert(number);
    }

    fn remove_record(&mut self, number: usize, id: Id, name: &[u8]) {
        let page = &mut self.pages[number];
        page.records.retain(|it| it.0 != id || *it.1 != *name);
        page.length -= record_length(name);
        if page.length <= ROOMY {
            self.roomy.insert(number);
        }
        self.changed.insert(number);
    }

    fn insert_node(&mut self, id: Id, metadata: Metadata, contents: Top, page: usize) {
        let node = Node {
            metadata,
            contents,
            entries: BTreeMap::new(),
            names: 0,
            page,
        };
        self.nodes.insert(id, node);
        self.last_id = self.last_id.max(id.0);
        self.insert_record(page, id, b"");
    }

    fn insert_name(&mut self, directory: Id, name: &[u8], id: Id, page: usize) {
        self.node(directory).entries.insert(name.into(), (id, page));
        self.node(id).names += 1;
        self.insert_record(page, directory, name);
    }

    fn node(&mut self, id: Id) -> &mut Node {
        self.nodes.get_mut(&id).expect("the node is not released")
    }

    /// A node whose record is about to change.
    pub fn change(&mut self, id: Id) -> &mut Node {
        self.changed.insert(self.nodes[&id].page);
        self.node(id)
    }

    pub fn add(&mut self, metadata: Metadata) -> Id {
        let (id, page) = (Id(self.last_id + 1), self.roomy_page());
        self.insert_node(id, metadata, Top::default(), page);
        id
    }

    fn can_link(&self, directory: Id, name: &[u8], id: Id) -> bool {
        let has_room = |it: &Node| it.metadata.is_directory() && !it.entries.contains_key(name);
        is_name(name)
            && self.nodes.contains_key(&id)
            && self.nodes.get(&directory).is_some_and(has_room)
    }

    pub fn link(&mut self, directory: Id, name: &[u8], id: Id) {
        self.unlink(directory, name);
        assert!(self.can_link(directory, name, id));
        let page = self.roomy_page();
        self.insert_name(directory, name, id, page);
    }

    pub fn unlink(&mut self, directory: Id, name: &[u8]) {
        if let Some((id, page)) = self.node(directory).entries.remove(name) {
            self.node(id).names -= 1;
            self.remove_record(page, directory, name);
        }
    }

    fn empty(&mut self, directory: Id) {
        while let Some(name) = self.nodes[&directory].entries.keys().next().cloned() {
            self.unlink(directory, &name);
        }
    }

    /// Removes a node unless it has a name, and says whether it did.
    pub fn remove(&mut self, id: Id) -> bool {
        if id == Id::ROOT || self.nodes.get(&id).is_none_or(|it| it.names > 0) {
            return false;
        }
        self.empty(id);
        let node = self.nodes.remove(&id).expect("it was just found");
        self.remove_record(node.page, id, b"");
        self.removed.push(node.contents);
        true
    }
}
