//! Open files of every kind, and the descriptors that name them.

mod control;
mod descriptors;
mod epoll;
mod eventfd;
mod io;
mod pipe;
mod poll;
mod queue;
mod stream;

use core::any::Any;

use linux_raw_sys::general::*;
use vmpl_outside::Span;

pub use descriptors::{Descriptors, MAX_DESCRIPTORS};
pub use epoll::Watch;
pub use io::transferred;
pub use pipe::Pipe;
pub use queue::ByteQueue;
pub use stream::{Stream, Terminal};

use crate::fs::{Body, Location, Volume};
use crate::net::Socket;
use crate::prelude::*;

pub const READABLE: u32 = POLLIN | POLLRDNORM;
pub const WRITABLE: u32 = POLLOUT | POLLWRNORM;

/// What an open file does. No method waits: where it would have to, it fails with EAGAIN, and its
/// [queue](Self::queue) is woken later.
pub trait Object: Any {
    /// Whether `read` and `write` take an offset.
    fn has_offsets(&self) -> bool {
        false
    }

    fn read(&self, _: &Task, _: &File, _into: &mut Buffer, _offset: Option<u64>) -> Result {
        Err(EINVAL)
    }

    fn write(&self, _: &Task, _: &File, _from: &mut Buffer, _offset: Option<u64>) -> Result {
        Err(EINVAL)
    }

    fn seek(&self, _: &Task, _: &File, _offset: i64, _whence: u32) -> Result<u64> {
        Err(ESPIPE)
    }

    /// The `POLL*` bits that hold now.
    fn poll(&self, _: &Task) -> u32 {
        READABLE | WRITABLE
    }

    /// `None` for a file that is always ready.
    fn queue(&self) -> Option<&WaitQueue> {
        None
    }

    /// FIONREAD.
    fn unread(&self, _: &Task, _: &File) -> Result<u64> {
        Err(ENOTTY)
    }

    fn socket(&self) -> Option<&dyn Socket> {
        None
    }
}

/// What `O_PATH` opens.
pub struct PathOnly;

impl Object for PathOnly {}

/// `events` if `condition` holds.
pub fn when(condition: bool, events: u32) -> u32 {
    if condition { events } else { 0 }
}

pub struct File {
    pub inode: Rc<Inode>,
    pub at: Location,
    /// `O_*` bits.
    pub flags: Cell<u32>,
    pub object: Box<dyn Object>,
}

impl File {
    pub fn new(inode: Rc<Inode>, at: Location, flags: u32, object: impl Object) -> Rc<Self> {
        let (flags, object) = (Cell::new(flags), Box::new(object));
        Rc::new(Self {
            inode,
            at,
            flags,
            object,
        })
    }

    /// No other has it while this one is open.
    pub fn id(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    pub fn object_as<T: Object>(&self) -> Option<&T> {
        (&*self.object as &dyn Any).downcast_ref()
    }

    pub fn can_read(&self) -> bool {
        matches!(self.flags.get() & O_ACCMODE, O_RDONLY | O_RDWR)
    }

    pub fn can_write(&self) -> bool {
        matches!(self.flags.get() & O_ACCMODE, O_WRONLY | O_RDWR)
    }

    pub fn is_blocking(&self) -> bool {
        self.flags.get() & O_NONBLOCK == 0
    }

    /// Where it is now, as far as is known: a directory knows when it has been moved.
    pub fn location(&self) -> Location {
        match self.inode.is_directory() {
            true => Location {
                handle: self.at.handle.clone(),
                ..Location::new(&self.inode, b"")
            },
            false => self.at.clone(),
        }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        self.unlock(self.id(), Span::ALL);
        self.unlock_whole();
    }
}

impl Task<'_> {
    /// Gives `object` a descriptor. `flags` may have `O_CLOEXEC` and `O_NONBLOCK`, and no other.
    pub fn install_object(&self, kind: &str, flags: u32, object: impl Object) -> Result<u64> {
        only(flags, O_CLOEXEC | O_NONBLOCK)?;
        let node = self.new_inode(Volume::Unnamed as u64, 0o600, Body::Other);
        let at = Location::nowhere(format!("anon_inode:[{kind}]"));
        self.install(
            File::new(node, at, O_RDWR | flags & O_NONBLOCK, object),
            flags & O_CLOEXEC != 0,
        )
    }
}
