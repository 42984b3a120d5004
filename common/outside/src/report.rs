//! What the kernel tells the supervisor, by way of the server.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{Endpoint, Errno};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Report<'a> {
    /// The payload is a `vmpl_abi::device::Event`.
    Event,
    /// The payload answers the last [`Question`]. It is empty if there is no such thing.
    Answer,
    /// A call has failed in a way that a policy may be behind.
    Refused {
        tid: u32,
        call: u32,
        #[serde(borrow)]
        used: Used<'a>,
        errno: Errno,
    },
    /// This call got ENOSYS from the kernel.
    Unimplemented(u32),
    /// A process or thread was refused for `[limits] tasks`.
    TaskLimit,
    Notice(#[serde(borrow)] Notice<'a>),
    /// A worker's kernel answers each [`Date`](crate::Event::Date) with it, and sends it before the end.
    Usage(Usage),
}

/// Of the whole enclave, so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_nanoseconds: u64,
    pub peak_memory: u64,
}

/// What a bundle's operator is told. Paths are the program's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice<'a> {
    /// The monitor vouches for the bundle from now on, so visitors can be given evidence.
    Attested,
    /// The secrets are in, and the program starts.
    Provisioned,
    /// The snapshot is taken, and clients are served.
    Serving {
        /// In bytes: the snapshot, and what is reserved for each clone.
        shared: u64,
        each: u64,
        /// In nanoseconds: how long it took to make the last clone.
        cloning: u64,
    },
    /// The program has looked for this, and the bundle lacks it. It may not exist outside either.
    Missed(&'a [u8]),
    /// This trusted file is not what the bundle says. The enclave ends.
    Changed(&'a [u8]),
    /// Something in this encrypted directory is not what was stored. The program has got EIO.
    Damaged(&'a [u8]),
    /// This encrypted directory cannot be opened, and gives EIO. With EAGAIN another process has it, and with
    /// EPROTONOSUPPORT it has a later format.
    Unopened(&'a [u8], Errno),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Used<'a> {
    /// Of a private file, the path ends with the private directory.
    File(FileOp, &'a [u8]),
    Connect(Endpoint),
    Bind(u16),
    Udp(Endpoint),
    UdpBind(u16),
}

/// What a program does with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FileOp {
    Read,
    List,
    Write,
    Create,
    /// Makes a file with no name in this directory.
    Scratch,
    Remove,
    /// Gives it another name.
    Link,
    Execute,
    /// Changes its mode, owner, times or extended attributes.
    Attributes,
}

/// About the thread whose event was reported last. The kernel answers only as far as
/// [`crate::Disclosure`] allows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    Memory {
        address: u64,
        len: usize,
    },
    /// The text of the link or the file that has this name in the thread's directory of `/proc`.
    Entry(Vec<u8>),
    /// Linux's name for the protocol of this descriptor.
    Protocol(u32),
}
