//! The outside file that holds an encrypted directory. It only ever gets ciphertext.

use vmpl_outside::{Change, Durability, LockKind, Locking, OpenFlags, RenameMode, Request, Target};
use vmpl_store::{Error, FILE, Store};

use crate::outside::BulkFile;
use crate::prelude::*;

pub struct Disk(BulkFile);

impl vmpl_store::Disk for Disk {
    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<usize> {
        self.0.read_at(offset, into)
    }

    fn write(&mut self, offset: u64, from: &[u8]) -> Result {
        self.0.write_at(offset, from);
        self.0.handle.error.get().map_or(Ok(()), Err)
    }

    fn sync(&mut self) -> Result {
        self.0.handle.flush(Durability::Data)
    }

    fn set_len(&mut self, len: u64) -> Result {
        let change = Request::Change(Target::Handle(self.0.handle.id), Change::Size(len));
        self.0.handle.link.call(change).map(drop)
    }
}

fn path_in(directory: &[u8], ending: &str) -> Vec<u8> {
    [directory, b"/", FILE.as_bytes(), ending.as_bytes()].concat()
}

impl Kernel {
    /// The lock only keeps an honest operator from running two enclaves on one store.
    fn open_disk(&self, path: &[u8], flags: OpenFlags) -> Result<Disk> {
        let file = self.link.open(path, flags)?;
        self.link.order(Request::Lock {
            handle: file.handle.id,
            action: Locking::File(Some(LockKind::Exclusive)),
        })?;
        Ok(Disk(file))
    }

    pub(super) fn open_store(&self, directory: &[u8], key: &[u8]) -> Opened {
        let path = path_in(directory, "");
        let disk = match self.open_disk(&path, OpenFlags::WRITE) {
            Err(EROFS | EACCES) => self.open_disk(&path, OpenFlags::empty()),
            disk => disk,
        };
        Store::open(disk.map_err(Error::Io)?, key, self.random())
    }

    /// It gets its name once it is whole, so a crash leaves none that is damaged.
    pub(super) fn create_store(&self, directory: &[u8], key: &[u8]) -> Opened {
        let (from, to) = (&path_in(directory, ".new"), &path_in(directory, ""));
        let disk = self.open_disk(from, OpenFlags::WRITE | OpenFlags::CREATE);
        let mut disk = disk.map_err(Error::Io)?;
        vmpl_store::Disk::set_len(&mut disk, 0).map_err(Error::Io)?;
        let store = Store::create(disk, key, self.random())?;
        let mode = RenameMode::Keep;
        (self.link.order(Request::Rename { from, to, mode }))
            .and_then(|()| self.link.open(directory, OpenFlags::empty()))
            .and_then(|it| it.handle.flush(Durability::All))
            .map_err(Error::Io)?;
        Ok(store)
    }
}

pub type Opened = core::result::Result<Store<Disk>, Error>;
