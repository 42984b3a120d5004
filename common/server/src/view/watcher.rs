//! Finds out when someone else changes a file, so that the kernel can cache until then.
//!
//! inotify does not say who made a change. So its queue is emptied before each request, and what the request
//! is [expected](Watcher::expect) to cause is left out afterwards. Everything else is foreign.

use std::collections::HashMap;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{self, Statx};
use rustix::io::Errno;
use vmpl_protection::host::{Inode, Name};

use crate::handles::path_of;
use crate::limits::MAX_WATCHES;

/// More at a time count as a change, so that a busy neighbour cannot hold the server up.
const MAX_BATCH: usize = 1 << 15;
const ZFS: i64 = 0x2fc1_2fc1;
const BCACHEFS: i64 = 0xca45_1a4e;
/// Those whose files change only through this kernel.
const LOCAL: [i64; 8] = [
    libc::EXT4_SUPER_MAGIC,
    libc::XFS_SUPER_MAGIC,
    libc::BTRFS_SUPER_MAGIC,
    libc::F2FS_SUPER_MAGIC,
    libc::TMPFS_MAGIC,
    libc::OVERLAYFS_SUPER_MAGIC,
    ZFS,
    BCACHEFS,
];
const CHANGES: WatchFlags = WatchFlags::MODIFY
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::EXCL_UNLINK);

#[derive(Clone, Copy, PartialEq)]
pub struct Watch(i32);

/// Where the changes of a file show. It has neither part unless the whole way from its root is watched.
#[derive(Clone, Default)]
pub struct Sight {
    pub entry: Option<(Watch, Name)>,
    /// Only a directory has one.
    pub own: Option<Watch>,
}

pub struct Watcher {
    /// Without it nothing is watched.
    inotify: Option<OwnedFd>,
    watches: HashMap<Inode, Watch>,
    expected: Vec<(Sight, ReadFlags)>,
    /// Goes up whenever a name may have come to mean another file.
    pub generation: u64,
    /// The kernel may have cached something since it was last told.
    is_armed: bool,
    has_news: bool,
}

impl Sight {
    fn shows(&self, event: &inotify::Event) -> bool {
        let watch = Watch(event.wd());
        match (event.file_name(), &self.entry) {
            (Some(name), Some((directory, own))) => (watch, name) == (*directory, own.get()),
            (Some(_), None) => false,
            (None, _) => self.own == Some(watch),
        }
    }
}

impl Watcher {
    pub fn new() -> Self {
        Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            watches: HashMap::new(),
            expected: Vec::new(),
            generation: 0,
            is_armed: false,
            has_news: false,
        }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    pub fn existing(&self, directory: &Statx) -> Option<Watch> {
        self.watches.get(&Inode::of(directory)).copied()
    }

    /// What was read of `directory` before this call is not covered.
    pub fn watch(&mut self, directory: &File, stat: &Statx) -> Option<Watch> {
        self.existing(stat).or_else(|| {
            let has_room = self.watches.len() < MAX_WATCHES;
            let inotify = self.inotify.as_ref().filter(|_| has_room)?;
            let kind = fs::fstatfs(directory).ok()?.f_type;
            LOCAL.contains(&kind).then_some(())?;
            let watch = inotify::add_watch(inotify, path_of(directory.as_fd()), CHANGES).ok()?;
            self.watches.insert(Inode::of(stat), Watch(watch));
            Some(Watch(watch))
        })
    }

    /// The request that is being obeyed has made such `changes`. One that failed has not.
    pub fn expect(&mut self, sight: &Sight, changes: ReadFlags) {
        self.expected.push((sight.clone(), changes));
    }

    /// Comes before each request.
    pub fn begin(&mut self) {
        self.drain();
        self.is_armed = true;
    }

    pub fn drain(&mut self) {
        let Some(inotify) = &self.inotify else {
            return self.expected.clear();
        };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        let (mut is_foreign, mut count) = (false, 0);
        loop {
            let event = match events.next() {
                Ok(event) => event,
                Err(errno) => break is_foreign |= errno != Errno::AGAIN,
            };
            let flags = event.events() - ReadFlags::ISDIR;
            if flags == ReadFlags::IGNORED {
                // Its parent has told of the removal.
                self.watches.retain(|_, it| it.0 != event.wd());
            } else if flags == ReadFlags::QUEUE_OVERFLOW {
                // The end of a watch may be among what was lost, and its inode's number be used again.
                for (_, watch) in self.watches.drain() {
                    let _ = inotify::remove_watch(inotify, watch.0);
                }
                is_foreign = true;
            } else {
                let mut expected = self.expected.iter();
                is_foreign |= !expected.any(|it| it.1.contains(flags) && it.0.shows(&event));
            }
            count += 1;
            if count >= MAX_BATCH && events.is_buffer_empty() {
                break is_foreign = true;
            }
        }
        self.expected.clear();
        self.generation += u64::from(is_foreign);
        self.has_news |= is_foreign && self.is_armed;
    }

    pub fn has_news(&self) -> bool {
        self.has_news
    }

    /// Whether the kernel must be told of a change, which the caller then does.
    pub fn take_news(&mut self) -> bool {
        self.is_armed &= !self.has_news;
        std::mem::take(&mut self.has_news)
    }
}
