//! The files and sockets that the enclave has open.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::epoll;
use rustix::fs::{Dir, FileType, OFlags};
use rustix::io::{Errno, Result};
use vmpl_outside::{Attributes, Event, HandleId, Inherited, OpenFlags, Target};

use crate::attributes::Mounts;
use crate::channel::Channel;
use crate::locks::{Identity, Locks};
use crate::network::Sockets;
use crate::places::Places;
use crate::view::Namespace;

pub type Table = BTreeMap<HandleId, Handle>;
/// A directory, and a path from there.
pub type At<'a> = (BorrowedFd<'a>, &'a [u8]);

pub struct Handle {
    pub fd: OwnedFd,
    /// `None` for a socket of the enclave's own.
    pub identity: Option<Identity>,
    /// Why a posted write has failed, until the enclave has asked.
    pub failure: Option<Errno>,
    /// For what can make a reader or a writer wait.
    pub channel: Option<Channel>,
    pub listing: Option<Dir>,
    /// It is a bundle or a store.
    pub is_bulk: bool,
}

pub struct Handles {
    /// How much has been read from and written to bulk files.
    pub bulk_bytes: u64,
    pub all: Table,
    last: u64,
    pub mounts: Mounts,
    pub places: Places,
    /// For a worker. It takes the place of `places`.
    pub namespace: Option<Box<Namespace>>,
    /// Of each file that is open.
    pub locks: HashMap<Identity, Locks>,
    pub sockets: Sockets,
    pub epoll: OwnedFd,
    /// News that waits for room.
    pub events: VecDeque<Event>,
    /// Connections that wait for room. Each gets its handle only then.
    pub visitors: VecDeque<OwnedFd>,
    /// Sockets that may have something to take in.
    pub active: VecDeque<HandleId>,
    /// The first failure of a write that was closed unasked.
    pub lost_write: Option<Errno>,
}

/// A name for an open file, whatever has become of its own.
pub fn path_of(fd: BorrowedFd) -> Vec<u8> {
    format!("/proc/thread-self/fd/{}", fd.as_raw_fd()).into()
}

/// NFS reports a failed write only now.
pub fn close(fd: OwnedFd) -> Result<()> {
    nix::unistd::close(fd).map_err(|errno| Errno::from_raw_os_error(errno as i32))
}

impl Handles {
    pub fn new() -> Result<Self> {
        Ok(Self {
            all: BTreeMap::new(),
            bulk_bytes: 0,
            last: 0,
            mounts: Mounts::default(),
            places: Places::default(),
            namespace: None,
            locks: HashMap::new(),
            sockets: Sockets::Plain,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            events: VecDeque::new(),
            visitors: VecDeque::new(),
            active: VecDeque::new(),
            lost_write: None,
        })
    }

    pub fn get(&mut self, id: HandleId) -> Result<&mut Handle> {
        self.all.get_mut(&id).ok_or(Errno::BADF)
    }

    /// A path for `target`, and whether its last link is to be followed. It is not for a worker's targets.
    pub fn path(&self, target: Target) -> Result<(Vec<u8>, bool)> {
        Ok(match target {
            Target::Path(path) => (self.places.translate(path)?, false),
            Target::Handle(id) => (
                path_of(self.all.get(&id).ok_or(Errno::BADF)?.fd.as_fd()),
                true,
            ),
        })
    }

    pub fn add(
        &mut self,
        fd: OwnedFd,
        identity: Option<Identity>,
        channel: Option<Channel>,
    ) -> HandleId {
        self.last += 1;
        if let Some(identity) = identity {
            self.locks.entry(identity).or_default().handles += 1;
        }
        self.all.insert(
            HandleId(self.last),
            Handle {
                fd,
                identity,
                failure: None,
                channel,
                listing: None,
                is_bulk: false,
            },
        );
        HandleId(self.last)
    }

    pub fn add_file(&mut self, fd: OwnedFd, attributes: &Attributes) -> HandleId {
        let never_waits = [
            FileType::RegularFile,
            FileType::Directory,
            FileType::BlockDevice,
        ];
        let channel = (!never_waits.contains(&FileType::from_raw_mode(attributes.mode)))
            .then(Channel::stream);
        self.add(fd, Some((attributes.device, attributes.inode)), channel)
    }

    pub fn remove(&mut self, id: HandleId) {
        let Some(handle) = self.all.remove(&id) else {
            return;
        };
        self.lost_write = self.lost_write.or(handle.failure);
        self.namespace.iter_mut().for_each(|it| it.forget(id));
        if let Some(identity) = handle.identity {
            // Another process may have the same description, which would keep it in the set.
            if handle.channel.is_some_and(|it| it.is_registered) {
                let _ = epoll::delete(&self.epoll, &handle.fd);
            }
            let locks = self.locks.entry(identity).or_default();
            locks.handles -= 1;
            if locks.handles == 0 {
                self.locks.remove(&identity);
            }
            if self.namespace.is_some() {
                self.lost_write = self.lost_write.or(close(handle.fd).err());
            }
        }
    }

    /// Two descriptors of one pipe or terminal become one stream, so that their writes stay in order.
    pub fn inherit(&mut self, streams: Vec<(RawFd, OwnedFd)>) -> Result<Vec<Inherited>> {
        let mut inherited = Vec::<Inherited>::new();
        for (number, fd) in streams {
            let (number, attributes) = (number.cast_unsigned(), self.mounts.of_fd(fd.as_fd())?);
            let flags = match rustix::fs::fcntl_getfl(&fd)? & OFlags::RWMODE {
                OFlags::RDONLY => OpenFlags::READ,
                OFlags::WRONLY => OpenFlags::WRITE,
                _ => OpenFlags::READ | OpenFlags::WRITE,
            };
            let key = |it: &Attributes, flags| (it.device, it.inode, flags);
            let is_file = FileType::from_raw_mode(attributes.mode) == FileType::RegularFile;
            match inherited
                .iter_mut()
                .find(|it| !is_file && key(&it.attributes, it.flags) == key(&attributes, flags))
            {
                Some(same) => same.descriptors.push(number),
                None => {
                    let name = rustix::fs::readlink(path_of(fd.as_fd()), Vec::new())?.into_bytes();
                    self.add_file(fd, &attributes);
                    inherited.push(Inherited {
                        descriptors: vec![number],
                        flags,
                        attributes,
                        name,
                    });
                }
            }
        }
        Ok(inherited)
    }
}
