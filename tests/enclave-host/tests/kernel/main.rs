//! The enclave kernel and its server, tested on the host.

mod bundles;
mod clock;
mod encrypted;
mod files;
mod lies;
mod loader;
mod memory;
mod policy;
mod random;
mod sealed;
mod server;
mod worker;

mod prelude {
    pub use enclave_kernel::Next;
    pub use linux_raw_sys::general::*;
    pub use syscalls::x86_64::Sysno::*;
    pub use vmpl_enclave_host::queue::Packet;
    pub use vmpl_enclave_host::{Bundle, Enclave, Setup, Visitor, frames};
    pub use vmpl_outside::errno::*;
    pub use vmpl_outside::{Ending, Event, HandleId, News, Reply, Request};

    pub const PAGE: u64 = 4096;

    /// The calls that nearly every test makes.
    pub trait Program {
        fn open(&mut self, path: &str, flags: u32) -> Result<u64, Errno>;
        fn send(&mut self, fd: u64, bytes: &[u8]) -> Result<u64, Errno>;
        fn receive(&mut self, fd: u64, len: usize) -> Result<Vec<u8>, Errno>;
        /// Fresh, private and writable.
        fn map(&mut self, pages: u64) -> u64;
        /// TCP or UDP, and the address of `port` on loopback.
        fn socket(&mut self, kind: u32, port: u16) -> (u64, u64);
    }

    impl Program for Enclave {
        fn open(&mut self, path: &str, flags: u32) -> Result<u64, Errno> {
            let path = self.text(path);
            self.call(open, &[path, flags.into(), 0o700])
        }

        fn send(&mut self, fd: u64, bytes: &[u8]) -> Result<u64, Errno> {
            let from = self.put(bytes);
            self.call(write, &[fd, from, bytes.len() as u64])
        }

        fn receive(&mut self, fd: u64, len: usize) -> Result<Vec<u8>, Errno> {
            let into = self.put(&vec![0u8; len][..]);
            let got = self.call(read, &[fd, into, len as u64])?;
            Ok(self.read(into, got as usize).unwrap())
        }

        fn map(&mut self, pages: u64) -> u64 {
            let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
            self.call(mmap, &[0, pages * PAGE, 3, flags.into()])
                .unwrap()
        }

        fn socket(&mut self, kind: u32, port: u16) -> (u64, u64) {
            let [high, low] = port.to_be_bytes();
            let address = self.put(&[2, 0, high, low, 127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0]);
            (self.call(socket, &[2, kind.into()]).unwrap(), address)
        }
    }
}
