//! An enclave, as its server holds it. [`vmpl_abi::enclave`] defines the requests.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};

use rustix::mm::{MapFlags, ProtFlags, mmap};
use vmpl_abi::enclave::{Carry, IOC_CARRY, IOC_OPEN_ENCLAVE, IOC_START, Outcome, RUN_SIZE};
use vmpl_abi::monitor::MAX_VCPUS;
use vmpl_error::Error;
use vmpl_shared::Bytes;
use zerocopy::FromZeros;

use crate::{Device, ioctl};

/// An enclave that has no memory yet.
pub struct NewEnclave(File);

/// It lasts as long as this process.
pub struct Enclave {
    file: File,
    pub carriers: u32,
    /// To the server, and from it.
    pub rings: [&'static Bytes; 2],
}

impl Device {
    #[expect(unsafe_code, reason = "the ioctl returns a descriptor")]
    pub fn open_enclave(&self) -> Result<NewEnclave, Error> {
        let fd = ioctl(&self.0, IOC_OPEN_ENCLAVE, &mut ()).map_err(|error| match error.raw_os_error() {
            Some(libc::EOPNOTSUPP) => Error::new(
                libc::EOPNOTSUPP,
                "this guest's image has no enclave kernel; start it with `vmpl boot --enclave`, or build its image with --enclave",
            ),
            Some(libc::ENOSPC) => Error::new(libc::ENOSPC, "cannot create an enclave: the guest has too many"),
            _ => Error::os("create an enclave", error),
        })?;
        // SAFETY: the module has just opened it for us, and nothing else owns it.
        Ok(NewEnclave(unsafe { File::from_raw_fd(fd) }))
    }
}

impl NewEnclave {
    /// It gets a carrier for each CPU that this process may use.
    #[expect(unsafe_code, reason = "maps the rings")]
    pub fn start(self) -> io::Result<Enclave> {
        let mut carriers = rustix::thread::sched_getaffinity(None)?
            .count()
            .min(MAX_VCPUS as u32);
        ioctl(&self.0, IOC_START, &mut carriers)?;
        let (size, rights) = (RUN_SIZE as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: it is a new mapping, which is never removed.
        let both = unsafe {
            let start = mmap(
                std::ptr::null_mut(),
                2 * size,
                rights,
                MapFlags::SHARED,
                &self.0,
                0,
            )?;
            Bytes::from_raw(start.cast(), 2 * size)
        };
        Ok(Enclave {
            file: self.0,
            carriers,
            rings: [both.part(..size), both.part(size..)],
        })
    }
}

impl Enclave {
    /// Lends this thread to a carrier, until the server is needed or `news` is readable.
    pub fn carry(&self, carrier: u32, news: BorrowedFd) -> io::Result<Outcome> {
        let mut request = Carry {
            carrier,
            news: news.as_raw_fd().cast_unsigned(),
            ..Carry::new_zeroed()
        };
        ioctl(&self.file, IOC_CARRY, &mut request).map(|_| request.outcome)
    }
}
