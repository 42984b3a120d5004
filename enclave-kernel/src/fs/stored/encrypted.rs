//! An encrypted directory: a private tree, whose changes are mirrored in a store.
//!
//! Names reach the store at once, and pages and attributes when they are written out. A commit comes only
//! after all of those, so what survives a crash is the whole directory as it was at one moment.

use alloc::collections::BTreeSet;
use core::ops::Range;

use linux_raw_sys::general::{S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG};
use vmpl_outside::{Attributes, Change, MAX_PATH, Notice, Span};
use vmpl_store::{Error, Id, Metadata, Store};

use super::disk::{Disk, Opened};
use super::to_frames;
use crate::fs::contents::{Contents, MAX_FILL};
use crate::fs::inode::{Directory, Entry, Kind, Life, kind};
use crate::fs::{Body, Volume};
use crate::prelude::*;
use crate::time::SECOND;

/// A change that nobody syncs is committed after so long.
const COMMIT_DELAY: u64 = 2 * SECOND;
/// So many changed pages wait in memory.
const MAX_UNWRITTEN: u64 = 8 * MAX_FILL;
const _: () = assert!(vmpl_store::BLOCK as u64 == PAGE);

pub struct Vault {
    pub path: Vec<u8>,
    store: RefCell<Store<Disk>>,
    nodes: RefCell<BTreeMap<Id, Weak<Inode>>>,
    /// Those that the store has an older state of, and those that are only open.
    changed: RefCell<BTreeSet<Id>>,
    /// Those that the program has synced.
    synced: RefCell<BTreeSet<Id>>,
    unwritten: Cell<u64>,
    /// When to commit.
    due: Cell<Option<u64>>,
    has_told_of_damage: Cell<bool>,
}

/// A store that a key has been tried on, and that is not mounted yet.
pub struct Unlocked(Opened);

fn id_of(node: &Inode) -> Id {
    Id(node.attributes.borrow().inode)
}

fn metadata_of(node: &Inode) -> Metadata {
    let it = node.attributes.borrow();
    Metadata {
        mode: it.mode,
        size: match &node.body {
            Body::Link { target, .. } => target.len() as u64,
            _ => it.size,
        },
        modified: it.modified,
        changed: it.changed,
    }
}

impl Vault {
    /// Takes a new inode in, and gives it its number.
    pub fn add(&self, kernel: &Kernel, node: &Rc<Inode>) {
        let id = self.store.borrow_mut().add(metadata_of(node));
        node.attributes.borrow_mut().inode = id.0;
        self.nodes.borrow_mut().insert(id, Rc::downgrade(node));
        self.note_change(kernel, node);
    }

    /// With no `node`, the name goes.
    pub fn set_name(&self, parent: &Inode, name: &[u8], node: Option<&Inode>) {
        let mut store = self.store.borrow_mut();
        match node {
            Some(node) => store.link(id_of(parent), name, id_of(node)),
            None => store.unlink(id_of(parent), name),
        }
    }

    pub fn note_change(&self, kernel: &Kernel, node: &Inode) {
        self.changed.borrow_mut().insert(id_of(node));
        if self.due.get().is_none() {
            self.due.set(Some(kernel.clock.now() + COMMIT_DELAY));
        }
    }

    /// Page `index` is about to change.
    pub fn note_dirty(&self, kernel: &Kernel, node: &Inode, index: u64) {
        if node.contents().dirty.borrow_mut().insert(index) {
            self.unwritten.update(|it| it + 1);
            self.note_change(kernel, node);
        }
    }

    /// Does the store's part of `change`, which can fail, before the inode's.
    pub fn prepare(&self, kernel: &Kernel, node: &Inode, change: Change) -> Result {
        self.note_change(kernel, node);
        match change {
            Change::Size(size) if size < node.size() => {
                // Its tail is about to be zeroed.
                if !size.is_multiple_of(PAGE) {
                    kernel.page_to_write(node, size / PAGE)?;
                }
                let done = (self.store.borrow_mut()).truncate(id_of(node), size.div_ceil(PAGE));
                done.map_err(|it| self.explain(kernel, it))
            }
            Change::Size(end)
            | Change::Allocate {
                span: Span { end, .. },
                ..
            } => require(end <= vmpl_store::MAX_SIZE, EFBIG),
            _ => Ok(()),
        }
    }

    /// Before a page changes: one that could not be written out would make every commit fail.
    pub fn check_writable(&self, kernel: &Kernel, node: &Inode, index: u64) -> Result {
        let done = self.store.borrow_mut().check_writable(id_of(node), index);
        done.map_err(|it| self.explain(kernel, it))
    }

    pub(super) fn files(&self) -> Vec<Rc<Inode>> {
        let nodes = self.nodes.borrow();
        let alive = nodes.values().filter_map(Weak::upgrade);
        alive.filter(|it| it.is_regular()).collect()
    }

    /// `bytes` start with a page.
    pub(super) fn read(
        &self,
        kernel: &Kernel,
        node: &Inode,
        bytes: Range<u64>,
    ) -> Result<Vec<Frame>> {
        let len = (bytes.end - bytes.start).next_multiple_of(PAGE);
        let mut buffer = kernel.fs.stored.scratch(len);
        let done = (self.store.borrow_mut()).read(id_of(node), bytes.start / PAGE, &mut buffer);
        done.map_err(|it| self.explain(kernel, it))?;
        Ok(to_frames(&mut buffer))
    }

    /// Linux must not choose an error that a program takes for an answer, such as ENOENT.
    fn explain(&self, kernel: &Kernel, error: Error) -> Errno {
        match error {
            Error::Full | Error::Io(ENOSPC | EDQUOT | EFBIG) => ENOSPC,
            Error::Io(_) => EIO,
            _ => {
                if !self.has_told_of_damage.replace(true) {
                    kernel.notify(Notice::Damaged(&self.path));
                }
                EIO
            }
        }
    }

    /// Keeps the changed pages within bounds.
    pub fn make_room(&self, kernel: &Kernel) -> Result {
        match self.unwritten.get() {
            ..MAX_UNWRITTEN => Ok(()),
            _ => self.write_out(kernel),
        }
    }

    pub fn sync(&self, kernel: &Kernel, node: &Inode) -> Result {
        self.synced.borrow_mut().insert(id_of(node));
        self.commit(kernel)
    }

    fn commit(&self, kernel: &Kernel) -> Result {
        self.due.set(None);
        self.write_out(kernel)?;
        let done = self.store.borrow_mut().commit();
        done.map_err(|it| self.explain(kernel, it))
    }

    fn write_out(&self, kernel: &Kernel) -> Result {
        let changed = self.changed.borrow().clone();
        for id in changed {
            let node = self.nodes.borrow()[&id].upgrade();
            if let Some(node) = &node {
                let done = self.write_node(kernel, node);
                done.map_err(|it| self.explain(kernel, it))?;
            } else {
                self.nodes.borrow_mut().remove(&id);
                self.synced.borrow_mut().remove(&id);
                self.store.borrow_mut().release(id);
            }
            if node.is_none_or(|it| it.attributes.borrow().links > 0) {
                self.changed.borrow_mut().remove(&id);
            }
            kernel.machine.relax();
        }
        self.unwritten.set(0);
        Ok(())
    }

    fn write_node(&self, kernel: &Kernel, node: &Rc<Inode>) -> core::result::Result<(), Error> {
        let (mut store, id) = (self.store.borrow_mut(), id_of(node));
        store.set_metadata(id, metadata_of(node));
        let contents = match &node.body {
            Body::File(contents) => contents,
            Body::Link { target, .. } => {
                let mut block = kernel.fs.stored.scratch(PAGE);
                block.fill(0);
                block[..target.len()].copy_from_slice(target);
                return store.write(id, 0, &mut block);
            }
            _ => return Ok(()),
        };
        while let Some(run) = contents.first_dirty_run() {
            let bytes = run.start * PAGE..run.end * PAGE;
            // So the next store through a mapping marks its page again.
            contents.unmap(kernel, node, bytes.clone(), false);
            let mut buffer = kernel.fs.stored.scratch(bytes.end - bytes.start);
            for (index, page) in run.clone().zip(buffer.chunks_mut(PAGE as usize)) {
                contents.get(index).expect("a dirty page stays").read(page);
            }
            // A mapping can write past the end.
            let within = node.size().saturating_sub(bytes.start) as usize;
            buffer.get_mut(within..).unwrap_or_default().fill(0);
            store.write(id, run.start, &mut buffer)?;
            (contents
                .dirty
                .borrow_mut()
                .extract_if(run.clone(), |_| true))
            .for_each(drop);
            // What is written in bulk is seldom read again soon.
            if run.end - run.start < MAX_FILL || !contents.evict(run.clone()) {
                kernel.fs.cache.add_pages(node, run);
            }
            kernel.machine.relax();
        }
        Ok(())
    }
}

impl Kernel {
    /// `None` if `key` is not the directory's.
    pub(crate) fn unlock(&self, path: &[u8], key: &[u8]) -> Option<Unlocked> {
        Some(Unlocked(self.open_store(path, key)))
            .filter(|it| !matches!(it.0, Err(Error::WrongKey)))
    }

    /// One that does not exist is made. One that cannot be had gives EIO.
    pub(crate) fn mount_encrypted(&self, number: u64, path: &[u8], key: &[u8], store: Unlocked) {
        let device = Volume::Encrypted as u64 + number;
        let store = match store.0 {
            Err(Error::Io(ENOENT)) => self.create_store(path, key),
            store => store,
        };
        let root = store.and_then(|mut store| {
            let nodes = self.read_tree(&mut store, device)?;
            if nodes
                .values()
                .any(|it| matches!(it.body, Body::DamagedLink))
            {
                self.notify(Notice::Damaged(path));
            }
            let vault = Vault {
                path: path.into(),
                store: RefCell::new(store),
                nodes: RefCell::new(
                    nodes
                        .iter()
                        .map(|it| (*it.0, Rc::downgrade(it.1)))
                        .collect(),
                ),
                changed: RefCell::default(),
                synced: RefCell::default(),
                unwritten: Cell::new(0),
                due: Cell::new(None),
                has_told_of_damage: Cell::new(false),
            };
            (self.fs.stored.vaults.borrow_mut()).insert(device, Rc::new(vault));
            Ok(nodes[&Id::ROOT].clone())
        });
        let root = root.unwrap_or_else(|error| {
            self.notify(match error {
                Error::Io(errno) => Notice::Unopened(path, errno),
                Error::Version(_) => Notice::Unopened(path, EPROTONOSUPPORT),
                _ => Notice::Damaged(path),
            });
            let attributes = (self.fs).attributes(device, S_IFDIR | 0o777, self.clock.date());
            Inode::private(attributes, Body::Directory(Directory::new(Kind::Damaged)))
        });
        self.fs.mount(path, root);
    }

    fn read_tree(
        &self,
        store: &mut Store<Disk>,
        device: u64,
    ) -> core::result::Result<BTreeMap<Id, Rc<Inode>>, Error> {
        let root = self.read_node(store, device, Id::ROOT)?;
        root.attributes.borrow_mut().links += 1;
        let mut nodes = BTreeMap::from([(Id::ROOT, root.clone())]);
        let mut unread = vec![root];
        while let Some(parent) = unread.pop() {
            let entries = store.entries(id_of(&parent));
            for (name, id) in Vec::from_iter(entries.map(|(name, id)| (name.to_vec(), id))) {
                self.reserve_memory().map_err(Error::Io)?;
                let known = nodes.get(&id).cloned();
                let node = known.map_or_else(|| self.read_node(store, device, id), Ok)?;
                node.attributes.borrow_mut().links += 1;
                parent.attach(&name, Entry::of(&node, Life::Private));
                if node.is_directory() {
                    parent.attributes.borrow_mut().links += 1;
                    unread.push(node.clone());
                }
                nodes.insert(id, node);
            }
        }
        Ok(nodes)
    }

    /// Its names are not counted yet.
    fn read_node(
        &self,
        store: &mut Store<Disk>,
        device: u64,
        id: Id,
    ) -> core::result::Result<Rc<Inode>, Error> {
        let stored = store.metadata(id);
        let body = match kind(stored.mode) {
            S_IFDIR => Body::Directory(Directory::new(Kind::Memory)),
            S_IFREG => Body::File(Contents::default()),
            S_IFLNK => {
                let mut block = self.fs.stored.scratch(PAGE);
                let len = stored.size.min(MAX_PATH as u64 - 1) as usize;
                match store.read(id, 0, &mut block) {
                    Ok(()) => Body::link(&block[..len]),
                    Err(_) => Body::DamagedLink,
                }
            }
            S_IFIFO => Body::Fifo(RefCell::default()),
            _ => Body::Socket(RefCell::default()),
        };
        let attributes = Attributes {
            inode: id.0,
            links: (kind(stored.mode) == S_IFDIR).into(),
            uid: self.system.owner.0,
            gid: self.system.owner.1,
            size: stored.size,
            changed: stored.changed,
            ..self.fs.attributes(device, stored.mode, stored.modified)
        };
        Ok(Inode::private(attributes, body))
    }

    /// `node` has just lost a name. If the program has synced it, that is committed at once: SQLite ends a
    /// transaction by removing its journal, and counts on Linux to remember that if the process is killed.
    pub(in crate::fs) fn settle_names(&self, node: &Inode) -> Result {
        let vault = self.fs.stored.vault(node);
        let vault = vault.filter(|it| it.synced.borrow().contains(&id_of(node)));
        vault.map_or(Ok(()), |it| it.commit(self))
    }

    /// When an encrypted directory is next to be committed.
    pub(crate) fn next_commit(&self) -> Option<u64> {
        let vaults = self.fs.stored.vaults.borrow();
        vaults.values().filter_map(|it| it.due.get()).min()
    }

    /// Nobody waits for this. After a failure the changes stay, for a sync or the program's end to report.
    pub(crate) fn commit_if_due(&self) {
        let _ = match self.next_commit() {
            Some(due) if due <= self.clock.now() => self.commit_all(),
            // Stores through a mapping cannot make room themselves.
            Some(_) => {
                (self.fs.stored.vaults.borrow().values()).try_for_each(|it| it.make_room(self))
            }
            None => Ok(()),
        };
    }

    pub(crate) fn commit_all(&self) -> Result {
        let vaults = self.fs.stored.vaults();
        (vaults.iter().map(|it| it.commit(self))).fold(Ok(()), Result::and)
    }
}
