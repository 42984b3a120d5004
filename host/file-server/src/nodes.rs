//! The files that the guest knows (nodes) and has open (handles), on a bounded number of descriptors.
//!
//! The guest remembers far more files than the host lets us keep open. So the descriptors that have
//! gone unused the longest are closed. Such a file is found again by its directory and name, and is
//! accepted only if it is still the same file.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Error, Result};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FileType, OFlags, Statx};
use rustix::io::Errno;
use virtiofsd::fuse::ROOT_ID;
use virtiofsd::passthrough::file_handle::FileHandle;
use vmpl_protection::Place;

use crate::host::{self, Found, Inode, Name};

/// Of a node or a handle. None is used twice.
pub type Id = u64;
const MAX_NAMES: usize = 16;
/// Bounds the host's memory.
const MAX_HANDLES: usize = 1 << 20;

/// A file, and the mount through which it is seen.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(Inode, u64);

impl Key {
    pub fn of(stat: &Statx) -> Self {
        Self(Inode::of(stat), stat.stx_mnt_id)
    }

    pub fn is_on_mount_of(self, other: Self) -> bool {
        (self.0.device, self.1) == (other.0.device, other.1)
    }
}

/// Tells a file from a later one that has got its inode number.
#[derive(PartialEq)]
enum Generation {
    /// Anybody may ask for one. Only opening it would need a capability.
    Handle(Box<FileHandle>),
    Birth((i64, u32)),
    Unknown,
}

impl Generation {
    fn of(file: &File, stat: &Statx) -> Self {
        match FileHandle::from_fd(file) {
            Ok(Some(handle)) => Self::Handle(handle.into()),
            // Overlayfs gives a directory a new birth when something below it changes.
            _ if host::kind(stat) == FileType::Directory => Self::Unknown,
            _ => Self::Birth(host::birth(stat)),
        }
    }
}

pub struct Node {
    pub key: Key,
    pub kind: FileType,
    pub place: Place,
    /// Whether it is known to have no hard link in a protected place.
    pub links_are_free: bool,
    pub handles: BTreeSet<Id>,
    /// Directories and names by which it was reached, the latest last.
    pub names: Vec<(Id, Name)>,
    lookups: u64,
    /// Taken when its descriptor was closed.
    generation: Generation,
}

pub struct Handle {
    pub node: Id,
    pub flags: OFlags,
    /// Closing the descriptor would lose a `flock`.
    pub is_locked: bool,
}

impl Handle {
    pub fn can_write(&self) -> bool {
        self.flags.intersects(OFlags::ACCMODE)
    }
}

type OnLostWrite = dyn Fn(&Path, Errno) + Send;

pub struct Nodes {
    nodes: HashMap<Id, Node>,
    by_key: HashMap<Key, Id>,
    handles: HashMap<Id, Handle>,
    /// The descriptors, each with the time of its last use.
    open: HashMap<Id, (Arc<File>, u64)>,
    budget: usize,
    /// The number of descriptors at which some are closed.
    threshold: usize,
    /// Descriptors that come out of the same budget.
    pub held_by_locks: usize,
    /// Counts uses, and gives the IDs.
    clock: u64,
    /// The first write that failed with no program to tell.
    pub lost_write: Option<(PathBuf, Errno)>,
    /// Hears of each such write at once.
    pub on_lost_write: Box<OnLostWrite>,
}

impl Nodes {
    pub fn new(root: Found, place: Place, budget: usize) -> Self {
        let mut nodes = Self {
            nodes: HashMap::new(),
            by_key: HashMap::new(),
            handles: HashMap::new(),
            open: HashMap::new(),
            budget,
            threshold: budget,
            held_by_locks: 0,
            clock: ROOT_ID - 1,
            lost_write: None,
            on_lost_write: Box::new(|_, _| ()),
        };
        nodes.add(root, None, place);
        nodes
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn node(&mut self, id: Id) -> Result<&mut Node> {
        self.nodes.get_mut(&id).ok_or(Errno::STALE.into())
    }

    pub fn handle(&mut self, id: Id) -> Result<&mut Handle> {
        self.handles.get_mut(&id).ok_or(Errno::BADF.into())
    }

    fn is_same(&self, id: Id, found: &Found) -> bool {
        let node = &self.nodes[&id];
        // While we hold the file, no other can get its number.
        (node.key, node.kind) == (Key::of(&found.stat), host::kind(&found.stat))
            && (self.open.contains_key(&id)
                || node.generation == Generation::of(&found.file, &found.stat))
    }

    pub fn known(&self, found: &Found) -> Option<Id> {
        let id = *self.by_key.get(&Key::of(&found.stat))?;
        self.is_same(id, found).then_some(id)
    }

    /// Counts one lookup, which the guest will [`forget`](Self::forget).
    pub fn add(&mut self, found: Found, name: Option<(Id, Name)>, place: Place) -> Id {
        let id = self.known(&found).unwrap_or_else(|| self.tick());
        let key = Key::of(&found.stat);
        self.by_key.insert(key, id);
        let node = self.nodes.entry(id).or_insert_with(|| Node {
            key,
            kind: host::kind(&found.stat),
            place,
            links_are_free: false,
            handles: BTreeSet::new(),
            names: Vec::new(),
            lookups: 0,
            generation: Generation::Unknown,
        });
        node.lookups += 1;
        node.place = node.place.and(place);
        node.add_name(name);
        self.keep(id, found.file);
        id
    }

    /// Notes that `found` has lost the name `old`, and has got `new`.
    pub fn rename(&mut self, found: Found, old: &(Id, Name), new: Option<(Id, Name)>) {
        let Some(id) = self.known(&found) else { return };
        let node = self.nodes.get_mut(&id).expect("it is known");
        node.names.retain(|name| name != old);
        node.add_name(new);
        // This may be the last way to the file.
        self.keep(id, found.file);
    }

    pub fn forget(&mut self, id: Id, count: u64) {
        let Some(node) = self.nodes.get_mut(&id) else {
            return;
        };
        node.lookups = node.lookups.saturating_sub(count);
        if node.lookups == 0 && node.handles.is_empty() && id != ROOT_ID {
            if self.by_key.get(&node.key) == Some(&id) {
                self.by_key.remove(&node.key);
            }
            self.nodes.remove(&id);
            self.open.remove(&id);
        }
    }

    pub fn add_handle(&mut self, node: Id, file: File, flags: OFlags) -> Result<Id> {
        if self.handles.len() >= MAX_HANDLES {
            return Err(Errno::NFILE.into());
        }
        let id = self.tick();
        self.node(node)?.handles.insert(id);
        let handle = Handle {
            node,
            flags: flags - OFlags::TRUNC,
            is_locked: false,
        };
        self.handles.insert(id, handle);
        self.keep(id, file);
        Ok(id)
    }

    pub fn release(&mut self, id: Id) -> Result<()> {
        self.close(id);
        let node = self.handles.remove(&id).ok_or(Errno::BADF)?.node;
        self.node(node)?.handles.remove(&id);
        self.forget(node, 0);
        Ok(())
    }

    /// A descriptor that names the node's file, and may do no more.
    pub fn file(&mut self, id: Id) -> Result<Arc<File>> {
        self.node(id)?;
        if let Some(file) = self.cached(id) {
            return Ok(file);
        }
        let node = &self.nodes[&id];
        if let Some((file, _)) = node.handles.iter().find_map(|id| self.open.get(id)) {
            return Ok(file.clone());
        }
        let names = node.names.clone();
        let file = names.iter().rev().find_map(|(parent, name)| {
            let directory = self.find_directory(*parent)?;
            self.find_again(id, &directory, name)
        });
        Ok(self.keep(id, file.ok_or(Errno::STALE)?))
    }

    /// The descriptor of a handle.
    pub fn opened(&mut self, id: Id) -> Result<Arc<File>> {
        let &mut Handle { node, flags, .. } = self.handle(id)?;
        if let Some(file) = self.cached(id) {
            return Ok(file);
        }
        let file = host::reopen(&*self.file(node)?, flags)?;
        Ok(self.keep(id, file))
    }

    fn cached(&mut self, id: Id) -> Option<Arc<File>> {
        let now = self.tick();
        let (file, used) = self.open.get_mut(&id)?;
        *used = now;
        Some(file.clone())
    }

    /// `id` and the directories above it, each with its name. The host's renames can make a loop of
    /// what we remember, hence the bound.
    fn ancestry(&self, id: Id) -> impl Iterator<Item = (Id, &(Id, Name))> {
        let step = |id| Some((id, self.nodes.get(&id)?.names.last()?));
        std::iter::successors(step(id), move |(_, (parent, _))| step(*parent))
            .take(self.nodes.len())
    }

    /// Whether the names by which the guest reached `id` still lead to it.
    pub fn is_in_place(&mut self, id: Id) -> bool {
        let mut steps = Vec::from_iter(self.ancestry(id).map(|(id, name)| (id, name.clone())));
        // The guest may have come by any of a file's hard links.
        if let Some(node) = self
            .nodes
            .get(&id)
            .filter(|it| it.kind != FileType::Directory)
        {
            steps.extend(node.names.iter().rev().skip(1).map(|it| (id, it.clone())));
        }
        steps.into_iter().all(|(id, (parent, name))| {
            let stat = self.file(parent).and_then(|it| host::stat_at(&it, &name));
            let found = stat.ok().flatten();
            found.is_some_and(|stat| Key::of(&stat) == self.nodes[&id].key)
        })
    }

    fn find_directory(&mut self, id: Id) -> Option<Arc<File>> {
        let closed = self.ancestry(id);
        let closed = closed.take_while(|(id, _)| !self.open.contains_key(id));
        let closed = Vec::from_iter(closed.map(|(id, name)| (id, name.clone())));
        let mut directory = self.cached(closed.last().map_or(id, |(_, (parent, _))| *parent))?;
        for (id, (_, name)) in closed.iter().rev() {
            let next = self.find_again(*id, &directory, name)?;
            directory = self.keep(*id, next);
        }
        Some(directory)
    }

    fn find_again(&self, id: Id, directory: &File, name: &Name) -> Option<File> {
        let attempt = |name: &Name| {
            let found = host::find(directory, name).ok()??;
            self.is_same(id, &found).then_some(found.file)
        };
        attempt(name).or_else(|| {
            // By its number alone, any later directory could pass for it.
            if self.nodes[&id].generation == Generation::Unknown {
                return None;
            }
            // The host may have given it another name there.
            let (number, mut file) = (self.nodes[&id].key.0.number, None);
            let directory = host::reopen(directory, OFlags::DIRECTORY).ok()?;
            let searched = host::list(&directory, 0, |entry| {
                let name = Name::new(entry.file_name().to_bytes()).ok();
                file = name
                    .filter(|_| entry.ino() == number)
                    .and_then(|name| attempt(&name));
                Ok(file.is_none())
            });
            searched.ok().and(file)
        })
    }

    fn keep(&mut self, id: Id, file: File) -> Arc<File> {
        let (file, now) = (Arc::new(file), self.tick());
        self.open.insert(id, (file.clone(), now));
        if self.open.len() + self.held_by_locks > self.threshold {
            self.make_room();
        }
        file
    }

    fn make_room(&mut self) {
        // Open files go last: while their descriptors stay, nothing that the host does can lose them.
        let is_open = |id| {
            self.nodes
                .get(id)
                .is_none_or(|node| !node.handles.is_empty())
        };
        let idle = self
            .open
            .iter()
            .filter(|(_, (file, _))| Arc::strong_count(file) == 1);
        let mut idle = Vec::from_iter(idle.map(|(id, (_, used))| (is_open(id), *used, *id)));
        idle.sort_unstable();
        for (.., id) in idle {
            if self.open.len() + self.held_by_locks <= self.budget / 4 * 3 {
                break;
            }
            if self.prepare_to_close(id).is_ok_and(|can| can) {
                self.close(id);
            }
        }
        // If little could be closed, do not try again at once.
        self.threshold = self
            .budget
            .max(self.open.len() + self.held_by_locks + self.budget / 16);
    }

    /// Returns whether the descriptor could be opened again.
    fn prepare_to_close(&mut self, id: Id) -> Result<bool> {
        let file = &self.open[&id].0;
        let stat = host::stat(file)?;
        let handle = self.handles.get(&id);
        let node = self.nodes.get_mut(&handle.map_or(id, |handle| handle.node));
        let node = node.expect("a node outlives its handles");
        if node.names.is_empty() || stat.stx_nlink == 0 && !node.handles.is_empty() {
            return Ok(false);
        }
        node.generation = Generation::of(file, &stat);
        // Its mode may no longer allow what it was opened for.
        Ok(handle.is_none_or(|it| !it.is_locked && host::reopen(file, it.flags).is_ok()))
    }

    fn close(&mut self, id: Id) {
        let file = self.open.remove(&id);
        if let Some(handle) = self.handles.get(&id).filter(|handle| handle.can_write())
            && let Some(file) = file.and_then(|(file, _)| Arc::into_inner(file))
            && let Err(error) = host::flush(file)
        {
            self.note_lost_write(handle.node, &error);
        }
    }

    pub fn note_lost_write(&mut self, node: Id, error: &Error) {
        let names = self.ancestry(node).map(|(_, (_, name))| name.bytes());
        let names = Vec::from_iter(names.map(OsStr::from_bytes));
        let path: PathBuf = match names.is_empty() {
            true => "(a deleted file)".into(),
            false => names.into_iter().rev().collect(),
        };
        let errno = Errno::from_io_error(error).unwrap_or(Errno::IO);
        (self.on_lost_write)(&path, errno);
        self.lost_write.get_or_insert((path, errno));
    }
}

impl Node {
    fn add_name(&mut self, name: Option<(Id, Name)>) {
        let Some(name) = name else { return };
        let is_file = self.kind != FileType::Directory;
        self.names.retain(|other| is_file && *other != name);
        if self.names.len() == MAX_NAMES {
            self.names.remove(0);
        }
        self.names.push(name);
    }
}
