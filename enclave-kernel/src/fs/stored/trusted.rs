//! The files of the bundle. All but their contents is in its manifest.
//!
//! One that Linux changes or withholds ends the enclave. With an error in its place, Linux could choose
//! which of its files a program goes without.

use core::ops::Range;

use linux_raw_sys::general::{S_IFDIR, S_IFLNK, S_IFREG};
use vmpl_bundle::{CHUNK, HASHES_PER_PAGE, Hash, Head, Kind as Packed};
use vmpl_crypto::sha256;
use vmpl_outside::{BUNDLE_PATH, Ending, MAX_PAYLOAD, Notice, OpenFlags, Time};

use super::to_frames;
use crate::fs::contents::{Contents, MAX_FILL};
use crate::fs::inode::{Directory, Kind};
use crate::fs::{Body, Volume};
use crate::outside::BulkFile;
use crate::prelude::*;

pub const CHUNK_PAGES: u64 = CHUNK / PAGE;
const _: () = assert!(MAX_FILL.is_multiple_of(CHUNK_PAGES));

pub struct Trusted {
    bundle: BulkFile,
    /// By the number of the inode.
    files: BTreeMap<u64, Extent>,
    /// Where the table of hashes starts, and how many it has.
    table: (u64, u64),
    /// For each page of the table: its own hash, and its hashes once they have been checked against that.
    pages: RefCell<Vec<(Hash, Vec<Hash>)>>,
}

struct Extent {
    node: Rc<Inode>,
    path: Vec<u8>,
    offset: u64,
    first_chunk: u64,
}

impl Trusted {
    pub fn nodes(&self) -> impl Iterator<Item = Rc<Inode>> {
        self.files.values().map(|it| it.node.clone())
    }

    /// `bytes` start and end with chunks.
    pub fn read(&self, kernel: &Kernel, node: &Inode, bytes: Range<u64>) -> Result<Vec<Frame>> {
        let mut buffer = kernel.fs.stored.scratch(bytes.end - bytes.start);
        self.fetch(kernel, node, bytes.start, &mut buffer)?;
        Ok(to_frames(&mut buffer))
    }

    fn fetch(&self, kernel: &Kernel, node: &Inode, start: u64, into: &mut [u8]) -> Result {
        let file = &self.files[&node.attributes.borrow().inode];
        let is_true = self.bundle.read_at(file.offset + start, into) == Ok(into.len())
            && (file.first_chunk + start / CHUNK..)
                .zip(into.chunks(CHUNK as usize))
                .all(|(index, chunk)| self.hash(index) == Some(sha256(chunk)));
        if !is_true {
            kernel.notify(Notice::Changed(&file.path));
            kernel.end(Ending::NotLoaded);
        }
        require(is_true, EIO)
    }

    /// `None` if Linux does not give the true one.
    fn hash(&self, chunk: u64) -> Option<Hash> {
        let (mut pages, within) = (self.pages.borrow_mut(), chunk % HASHES_PER_PAGE);
        let (expected, hashes) = &mut pages[(chunk / HASHES_PER_PAGE) as usize];
        if hashes.is_empty() {
            let (first, (start, count)) = (chunk - within, self.table);
            let mut page = vec![Hash::default(); HASHES_PER_PAGE.min(count - first) as usize];
            let offset = start + first * size_of::<Hash>() as u64;
            self.bundle.read_at(offset, page.as_mut_bytes()).ok()?;
            *hashes = (sha256(page.as_bytes()) == *expected).then_some(page)?;
        }
        Some(hashes[within as usize])
    }
}

impl Kernel {
    pub(crate) fn mount_trusted(&self, head: &Head) -> Result {
        let bundle = self.link.open(BUNDLE_PATH.as_bytes(), OpenFlags::empty())?;
        let (mut files, mut offset, mut first_chunk) = (BTreeMap::new(), head.contents_start(), 0);
        for entry in head.manifest.files.iter().filter(|it| it.path != b"/tmp") {
            self.reserve_memory()?;
            let (mode, body) = match &entry.kind {
                &Packed::Directory { is_whole } => {
                    let kind = if is_whole { Kind::Fixed } else { Kind::Partial };
                    (S_IFDIR | 0o755, Body::Directory(Directory::new(kind)))
                }
                Packed::Link(target) => (S_IFLNK | 0o777, Body::link(target)),
                &Packed::File { is_executable, .. } => (
                    S_IFREG | if is_executable { 0o755 } else { 0o644 },
                    Body::File(Contents::default()),
                ),
            };
            // They are root's, and the program is not root.
            let attributes = (self.fs).attributes(Volume::Trusted as u64, mode, Time::default());
            let node = Inode::private(attributes, body);
            self.fs.mount(&entry.path, node.clone());
            if let Packed::File { size, modified, .. } = entry.kind {
                let mut it = node.attributes.borrow_mut();
                (it.size, it.modified.seconds) = (size, modified.into());
                drop(it);
                let path = entry.path.clone();
                let extent = Extent {
                    node,
                    path,
                    offset,
                    first_chunk,
                };
                files.insert(attributes.inode, extent);
                (offset, first_chunk) = (offset + size, first_chunk + size.div_ceil(CHUNK));
            }
        }
        let pages = head.manifest.table.iter().map(|it| (*it, Vec::new()));
        self.fs.stored.trusted.replace(Some(Rc::new(Trusted {
            bundle,
            files,
            table: (head.len, first_chunk),
            pages: RefCell::new(pages.collect()),
        })));
        Ok(())
    }

    /// Reads the smallest files, up to `budget` bytes, to find early what would be found in any case.
    pub(crate) fn check_small_files(&self, mut budget: u64) -> Result {
        let trusted = self.fs.stored.trusted.borrow().clone().ok_or(EIO)?;
        let mut nodes = Vec::from_iter(trusted.nodes());
        nodes.sort_by_key(|it| it.size());
        for node in nodes {
            let Some(left) = budget.checked_sub(node.size().next_multiple_of(CHUNK)) else {
                break;
            };
            budget = left;
            for start in (0..node.size()).step_by(MAX_PAYLOAD) {
                let len = (node.size() - start).min(MAX_PAYLOAD as u64);
                trusted.fetch(self, &node, start, &mut self.fs.stored.scratch(len))?;
            }
        }
        Ok(())
    }
}
