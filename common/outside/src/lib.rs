//! The outside protocol: all that an enclave's kernel can ask of the server that does its I/O.
//!
//! No syscall and no pointer crosses, and neither side trusts the other. A message is a header, in
//! postcard's encoding, and a payload of plain bytes. The kernel sends each [`Request`] either as a
//! *call*, which gets a [`Reply`], or *posted*, with no reply. The server obeys them
//! in order. It also sends an [`Event`] when it has news, as far as the [windows](RECEIVE_WINDOW) allow.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod errno;
mod file;
mod launch;
mod report;
pub mod ring;
mod rules;
mod socket;
mod transport;

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

pub use errno::Errno;
pub use file::*;
pub use launch::*;
pub use report::*;
pub use rules::is_within;
pub use socket::*;
pub use transport::{Garbled, Message, Receiver, Sender};

/// Goes first in [`Request::Launch`].
pub const VERSION: u32 = 3;

pub const MAX_PAYLOAD: usize = 96 << 10;
/// Enough for two paths.
pub const MAX_HEADER: usize = 2 * MAX_PATH + 256;
/// With a final NUL, which does not travel.
pub const MAX_PATH: usize = 4096;

/// The most that the server may have pushed to one socket, and not had back in [`Request::Consumed`].
pub const RECEIVE_WINDOW: usize = 256 << 10;
/// What a datagram takes of the window, besides its length.
pub const DATAGRAM_COST: usize = 512;
/// What a connection takes of its listener's.
pub const CONNECTION_COST: usize = RECEIVE_WINDOW / 64;
/// The most that the kernel may have written to one stream, and not had back in [`News::Sent`].
pub const SEND_WINDOW: usize = 256 << 10;

/// An open file or socket of the server's. Each is higher than the last, so none comes twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HandleId(pub u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ToServer<'a> {
    /// Calls count up from 1. `None` for a posted request.
    pub call: Option<u64>,
    #[serde(borrow)]
    pub request: Request<'a>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToKernel {
    Reply {
        call: u64,
        result: Result<Reply, Errno>,
        /// Stands for an [`Event::Changed`] between the request and its reply.
        has_changed: bool,
    },
    Event(Event),
}

/// A path is absolute, and has no link, `.` or `..` before its last component, which is never followed.
/// Unless it says otherwise, a call gets [`Reply::Done`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request<'a> {
    /// The payload is the next part of an encoded [`Launch`], and only the last is short. A worker's Linux
    /// answers with [`Reply::Work`].
    Launch {
        version: u32,
    },
    /// Gets [`Reply::Found`]. The first `known` bytes of `path` name a directory.
    ///
    /// With `siblings`, the payload may go on with a NUL, the [`Attributes`] of the directory in which the
    /// lookup has ended, and a [`Sibling`] for every one of its entries.
    Lookup {
        path: &'a [u8],
        known: usize,
        siblings: bool,
    },
    /// Gets [`Reply::Opened`], and the first `ahead` bytes of a regular file. ELOOP if it meets a link.
    Open {
        target: Target<'a>,
        flags: OpenFlags,
        mode: u32,
        ahead: usize,
    },
    /// With `reset`, a connection ends as one does that has unread data.
    Close {
        handle: HandleId,
        reset: bool,
    },
    /// At an offset, it also gets [`Reply::Attributes`], unless the file is a bulk one. It never waits, and after EAGAIN it acts
    /// as [`Self::Watch`] does.
    Read {
        handle: HandleId,
        offset: Option<u64>,
        len: usize,
    },
    /// Always posted. A failure comes back in [`News::Failed`], and in the next [`Self::Flush`].
    Write {
        handle: HandleId,
        at: Position,
    },
    /// Gets [`Reply::Attributes`] if the file is watched.
    Flush {
        handle: HandleId,
        durability: Durability,
    },
    /// Gets [`Reply::Attributes`].
    Stat(Target<'a>),
    /// Gets [`Reply::Attributes`].
    Change(Target<'a>, Change),
    /// Gets [`Reply::Attributes`].
    Make {
        path: &'a [u8],
        node: NewNode<'a>,
    },
    Remove {
        path: &'a [u8],
        is_directory: bool,
    },
    Rename {
        from: &'a [u8],
        to: &'a [u8],
        mode: RenameMode,
    },
    /// The payload is the next [`Listed`] entries. Only the last is less than half of [`MAX_PAYLOAD`].
    List {
        handle: HandleId,
        restart: bool,
    },
    /// `rights` are the three bits of a mode.
    Access {
        target: Target<'a>,
        rights: u32,
    },
    /// Gets [`Reply::Space`].
    Space(Target<'a>),
    /// Never waits. The enclave as a whole owns the locks, whichever handle of the file took them.
    /// To take one gets [`Reply::Attributes`] if the file is watched.
    Lock {
        handle: HandleId,
        action: Locking,
    },
    /// Gets [`Reply::Number`]. For a stream, whose position is the server's.
    Seek {
        handle: HandleId,
        offset: i64,
        whence: u32,
    },
    Terminal {
        handle: HandleId,
        action: Terminal,
    },
    /// EAGAIN if the stream has nothing to read. [`News::Readable`] then follows when it has.
    Watch(HandleId),
    /// EAGAIN while a FIFO that was opened to read has had no writer.
    AwaitWriter(HandleId),
    /// Gets [`Reply::Socket`].
    Socket {
        is_v6: bool,
        protocol: Protocol,
    },
    /// Gets [`Reply::Endpoint`], with the socket's own address.
    Attach {
        handle: HandleId,
        action: Attach,
    },
    /// Only for those in [`is_socket_option`]. The value is the payload, in one direction or the other.
    Option {
        handle: HandleId,
        level: u32,
        name: u32,
        set: bool,
    },
    /// Sends the payload as one datagram. Gets [`Reply::Endpoint`].
    Send {
        handle: HandleId,
        to: Option<Endpoint>,
        ancillary: Vec<Ancillary>,
    },
    /// Opens the receive window again.
    Consumed {
        handle: HandleId,
        amount: usize,
    },
    /// Has the server send whatever news it has.
    Poll,
    /// A call gets [`Reply::Question`] until the supervisor has seen enough.
    Report(Report<'a>),
    /// The first process has stopped for this signal, and so should the server.
    Suspend(u8),
    /// The payload is a signed statement of 64 bytes. Gets, as a payload, the file that has it and a report
    /// with it as the nonce.
    Attest,
    /// The last request.
    End(Ending),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Number(u64),
    /// So many components after the known ones are directories, and `next` is about the one after
    /// those. It is the last one, or a link, whose text is the payload, or it is missing.
    Found {
        directories: usize,
        next: Result<Attributes, Missing>,
    },
    Opened(HandleId, Attributes),
    Attributes(Attributes),
    Space(Space),
    /// For [`Locking::Test`]: the lock of an outsider.
    Conflict(Span, LockKind),
    Socket(HandleId),
    Endpoint(Endpoint),
    Question(Question),
    /// The enclave is to run a job for another machine. From here on the rings carry only payloads: an empty
    /// one from the kernel once the monitor vouches for it, the public key of whose turn it is, and then the
    /// frames of a channel with that key's holder.
    Work,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    Handle(HandleId, News),
    Signal {
        number: u8,
        to: Recipient,
    },
    Date(Time),
    /// A bundle's owner or client has connected, and has had its evidence. The handle is a TCP connection.
    Visitor(HandleId),
    /// Someone else has changed something that is [watched](Attributes::is_watched).
    Changed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum News {
    /// The payload has come from a TCP peer.
    Data,
    /// The peer will send no more.
    End,
    /// The payload is one.
    Datagram(Endpoint, Vec<Ancillary>),
    Accepted {
        handle: HandleId,
        local: Endpoint,
        peer: Endpoint,
    },
    Connected(Result<(), Errno>),
    Readable,
    Sent(usize),
    Failed(Errno),
}

/// Whom a signal from outside is for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Recipient {
    FirstProcess,
    /// The first process's.
    Group,
    /// The group that has the terminal.
    Foreground,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Exited(u8),
    Signaled(u8),
    /// The first `exec` failed.
    NotStarted(Errno),
    KilledByPolicy,
    OutOfMemory,
    /// A bundle must be the only enclave of its guest, from the boot on.
    NotAlone,
    /// A sealed service's program has ended, with this status, before it read stdin.
    NeverRead(u8),
    /// A trusted or encrypted file is not to be had, and the enclave cannot go on without it. A [`Notice`] has said which.
    NotLoaded,
    /// What the program has written to an encrypted directory could not all be stored.
    Unsaved(Errno),
}
