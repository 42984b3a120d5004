//! The parts of requests and replies that are about files.

use serde::{Deserialize, Serialize};

use crate::{Errno, HandleId};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Target<'a> {
    Path(&'a [u8]),
    Handle(HandleId),
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
    pub struct OpenFlags: u16 {
        const READ = 1 << 0;
        const WRITE = 1 << 1;
        /// Fail unless it may be executed.
        const EXECUTE = 1 << 2;
        const CREATE = 1 << 3;
        const EXCLUSIVE = 1 << 4;
        const TRUNCATE = 1 << 5;
        const DIRECTORY = 1 << 6;
        /// Make a file with no name in this directory.
        const UNNAMED = 1 << 7;
        /// It is a bundle or a store, which the kernel moves in large parts and caches itself.
        const BULK = 1 << 8;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Position {
    At(u64),
    End,
    /// The server's own, in a file that it has inherited.
    Current,
    /// In a pipe, a terminal or a socket. Only such writes count against [`crate::SEND_WINDOW`].
    Stream,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Durability {
    /// Only report what has failed.
    None,
    Data,
    All,
}

/// Since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub device: u64,
    pub inode: u64,
    /// With the type.
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub special_device: u64,
    pub size: u64,
    pub blocks: u64,
    pub block_size: u32,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    pub stability: Stability,
    /// If anyone else changes the file, or a name on the way to it or in it, the server will send
    /// [`Changed`](crate::Event::Changed) before it says anything that has happened later.
    pub is_watched: bool,
}

/// How far the kernel may rely on what it has cached of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stability {
    /// Made up at each read, as in `/sys`. Even its size means nothing.
    Generated,
    /// It changed so lately that the next change might leave its times as they are.
    #[default]
    Changing,
    /// Any change will show in its times.
    Settled,
    /// And it is on a read-only mount, and has not changed for a long time.
    Fixed,
    /// It is taken not to change while the program runs.
    Static,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Missing {
    pub errno: Errno,
    /// Those of its directory.
    pub stability: Stability,
    pub is_watched: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Change {
    Mode(u32),
    Owner(Option<u32>, Option<u32>),
    /// Of access, and of modification.
    Times([NewTime; 2]),
    Size(u64),
    Allocate {
        span: Span,
        keep_size: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NewTime {
    Keep,
    Now,
    At(Time),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum NewNode<'a> {
    Directory(u32),
    /// The mode has the type: a file, a FIFO or a socket.
    Plain(u32),
    Symlink(&'a [u8]),
    Link(Target<'a>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RenameMode {
    Replace,
    Keep,
    Exchange,
}

/// An entry of a directory, other than `.` and `..`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Listed<'a> {
    pub inode: u64,
    /// A `DT_*` value.
    pub kind: u8,
    pub name: &'a [u8],
}

/// What a lookup of this entry of a directory would find.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sibling<'a> {
    pub name: &'a [u8],
    pub attributes: Attributes,
    /// Empty unless it is a link.
    pub text: &'a [u8],
}

/// A directory with more entries is looked up name by name, which is then the cheaper way.
pub const MAX_SIBLINGS: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Space {
    pub kind: u64,
    pub block_size: u32,
    pub blocks: u64,
    pub free_blocks: u64,
    pub available_blocks: u64,
    pub files: u64,
    pub free_files: u64,
    pub id: u64,
    pub flags: u64,
}

/// Bytes of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub const ALL: Self = Self {
        start: 0,
        end: 1 << 63,
    };

    pub fn is_valid(self) -> bool {
        self.start < self.end && self.end <= Self::ALL.end
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockKind {
    Shared,
    Exclusive,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Locking {
    /// As `fcntl` does. `None` unlocks.
    Bytes(Span, Option<LockKind>),
    /// As `flock` does.
    File(Option<LockKind>),
    Test(Span, LockKind),
    /// The file is mapped, shared and writable. This locks all its bytes, and from then on a write
    /// fails that would undo an outsider's.
    Claim,
    /// It no longer is. The lock stays.
    Unclaim,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Terminal {
    /// The payload is a `termios2`.
    GetMode,
    /// The payload is a `termios` or a `termios2`. `when` is 0 to 2, as for `tcsetattr`.
    SetMode {
        when: u8,
    },
    /// The payload is a `winsize`.
    GetSize,
    SetSize,
    Drain,
    /// 0 to 2, as for `tcflush`.
    Discard(u8),
    /// The payload is an `int`: how much there is to read.
    Unread,
}
