//! Sockets. Unix sockets never leave the enclave. TCP and UDP are the outside's.

mod calls;
mod inet;
mod message;
mod unix;

use linux_raw_sys::net::{MSG_DONTWAIT, MSG_NOSIGNAL};
use vmpl_outside::{Ancillary, HandleId};

pub use unix::UnixSocket;

use crate::prelude::*;

#[derive(Default)]
pub struct Network {
    unix: Rc<unix::Registry>,
    /// The port of each outside socket that has one, and whether it has ever listened.
    ports: Rc<RefCell<BTreeMap<HandleId, (u16, bool)>>>,
}

impl Network {
    pub fn listens(&self, handle: HandleId) -> bool {
        self.ports.borrow().get(&handle).is_some_and(|it| it.1)
    }
}

/// The options that mean the same for every family.
#[derive(Clone, Default)]
pub struct Options {
    pub receive_timeout: Cell<Option<u64>>,
    pub send_timeout: Cell<Option<u64>>,
}

/// What goes with the bytes of a message.
#[derive(Default)]
pub struct Envelope {
    /// A `sockaddr`, or empty.
    pub address: Vec<u8>,
    pub ancillary: Vec<Ancillary>,
    pub files: Vec<Rc<File>>,
    /// The length of a datagram that was received, which may be more than fitted.
    pub len: Option<usize>,
}

/// Addresses are the bytes of a `sockaddr`. As with an [`Object`], EAGAIN stands for a wait.
pub trait Socket {
    fn options(&self) -> &Options;
    /// The family, the type and the protocol.
    fn identity(&self) -> [u32; 3];
    fn is_listening(&self) -> bool;
    fn take_error(&self) -> Option<Errno>;
    fn address(&self) -> Vec<u8>;
    fn peer_address(&self) -> Result<Vec<u8>>;

    fn bind(&self, task: &Task, address: &[u8]) -> Result;
    fn listen(&self, task: &Task, backlog: u32) -> Result;
    /// EINPROGRESS or EALREADY while the outcome is open.
    fn connect(&self, task: &Task, address: &[u8]) -> Result;
    /// `flags` are those of the new file.
    fn accept(&self, task: &Task, flags: u32) -> Result<Rc<File>>;
    fn shut_down(&self, task: &Task, reads: bool, writes: bool) -> Result;

    fn send(&self, task: &Task, from: &mut Buffer, envelope: Envelope) -> Result;
    fn receive(&self, task: &Task, into: &mut Buffer, peeks: bool) -> Result<Envelope>;

    fn option(&self, level: u32, name: u32) -> Result<Vec<u8>>;
    fn set_option(&self, level: u32, name: u32, value: &[u8]) -> Result;
}

/// A call with `MSG_DONTWAIT` has no time to wait.
fn timeout(flags: u32, option: &Cell<Option<u64>>) -> Option<u64> {
    if flags & MSG_DONTWAIT != 0 {
        Some(0)
    } else {
        option.get()
    }
}

fn signals(flags: u32) -> bool {
    flags & MSG_NOSIGNAL == 0
}

impl Task<'_> {
    fn socket_file(&self, flags: u32, socket: impl Object) -> Rc<File> {
        use linux_raw_sys::general::{O_NONBLOCK, O_RDWR, S_IFSOCK};

        use crate::fs::{Body, Location, Volume};
        let node = self.new_inode(Volume::Unnamed as u64, S_IFSOCK | 0o777, Body::Other);
        let at = Location::nowhere(format!("socket:[{}]", node.attributes.borrow().inode));
        File::new(node, at, O_RDWR | flags & O_NONBLOCK, socket)
    }
}
