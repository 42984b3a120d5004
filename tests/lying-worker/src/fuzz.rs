//! Turns any bytes into a series of requests about a [`Tree`], and checks that they have done no harm.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;

use vmpl_outside::{
    Change, Durability, HandleId, LockKind, Locking, NewNode, NewTime, OpenFlags, Position,
    RenameMode, Reply, Request, Span, Target, Terminal, Time,
};
use vmpl_server::View;

use crate::{SECRET, Tree, Worker};

const STARTS: [&str; 16] = [
    "/work",
    "/work",
    "/work",
    "/work",
    "/work",
    "/work",
    "/work/dir",
    "/work/way",
    "/work/keys",
    "/work/.git",
    "/other",
    "/other",
    "/system",
    "/work/ro",
    "",
    "work",
];
#[rustfmt::skip]
const NAMES: [&str; 28] = [
    "file", "file", "dir", "a", "a", "b", "out", "link", "twin", "spare", ".git", "config", "HEAD", ".GIT", "way",
    "policy", "missing", "ro", "keys", "denied", "hidden", "clone", "outside", "..", ".", "", "a\0", "\u{e9}",
];
#[rustfmt::skip]
const NUMBERS: [u64; 10] = [0, 0, 1, 7, 4096, 70_000, 1 << 32, (1 << 63) - 1, 1 << 63, u64::MAX];
/// Enough for every request to have its turn.
const MAX_INPUT: usize = 4096;

struct Input<'a> {
    bytes: std::slice::Iter<'a, u8>,
    /// The highest handle so far.
    last: u64,
}

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.bytes.next().copied().unwrap_or(0)
    }

    fn flag(&mut self) -> bool {
        self.byte() & 1 != 0
    }

    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[usize::from(self.byte()) % all.len()]
    }

    fn number(&mut self) -> u64 {
        self.pick(&NUMBERS)
    }

    fn mode(&mut self) -> u32 {
        let kind = self.pick(&[0, 0o10, 0o10, 0o01, 0o14, 0o02, 0o06, 0xf_ffff]);
        kind << 12 | self.pick(&[0o755, 0o6777, 0o644, 0])
    }

    /// Mostly a recent one.
    fn handle(&mut self) -> HandleId {
        match self.byte() {
            byte @ 0..192 => HandleId(self.last.saturating_sub(u64::from(byte % 4))),
            byte => HandleId(u64::from(byte % 16)),
        }
    }

    fn path(&mut self) -> Vec<u8> {
        let mut path = self.pick(&STARTS).to_owned();
        for _ in 0..self.pick(&[1, 1, 1, 1, 2, 2, 3, 0]) {
            path = path + "/" + self.pick(&NAMES);
        }
        path.into()
    }

    fn target<'a>(&mut self, path: &'a [u8]) -> Target<'a> {
        match self.flag() {
            true => Target::Handle(self.handle()),
            false => Target::Path(path),
        }
    }

    fn span(&mut self) -> Span {
        Span {
            start: self.number(),
            end: self.number(),
        }
    }

    fn change(&mut self) -> Change {
        let time = NewTime::At(Time {
            seconds: self.number().cast_signed(),
            nanoseconds: self.number() as u32,
        });
        let (span, keep_size, id) = (self.span(), self.flag(), Some(self.number() as u32));
        let all = [
            Change::Mode(self.mode()),
            Change::Owner(id, None),
            Change::Owner(None, id),
            Change::Times([NewTime::Now, time]),
            Change::Size(span.end),
            Change::Allocate { span, keep_size },
        ];
        self.pick(&all)
    }

    fn locking(&mut self) -> Locking {
        let kind = self.pick(&[None, Some(LockKind::Shared), Some(LockKind::Exclusive)]);
        let all = [
            Locking::Bytes(self.span(), kind),
            Locking::File(kind),
            Locking::Test(self.span(), LockKind::Exclusive),
            Locking::Claim,
            Locking::Unclaim,
        ];
        self.pick(&all)
    }

    fn flags(&mut self) -> OpenFlags {
        let any = u16::from(self.byte()) | u16::from(self.byte() & 3) << 8;
        OpenFlags::from_bits_retain(self.pick(&[1, 1, 2, 3, 3 | 8, 3 | 8, 2 | 32, 3 | 192, any]))
    }

    fn request<'a>(&mut self, [path, other]: &'a [Vec<u8>; 2], text: &'a [u8]) -> Request<'a> {
        let (handle, target) = (self.handle(), self.target(path));
        match self.byte() % 24 {
            0 | 1 => Request::Lookup {
                path,
                known: self.pick(&[1, 1, 1, 0, 5, 6, 9, usize::MAX]),
                siblings: self.flag(),
            },
            2..6 => Request::Open {
                target,
                flags: self.flags(),
                mode: self.mode(),
                ahead: self.number() as usize,
            },
            6 => Request::Close {
                handle,
                reset: self.flag(),
            },
            7 => Request::Read {
                handle,
                offset: self.flag().then(|| self.number()),
                len: self.number() as usize,
            },
            8 | 9 => {
                let at = Position::At(self.number());
                let at = self.pick(&[at, at, Position::End, Position::Current]);
                Request::Write { handle, at }
            }
            10 => Request::Flush {
                handle,
                durability: Durability::None,
            },
            11 | 12 => Request::Change(target, self.change()),
            13..16 => {
                let all = [
                    NewNode::Directory(self.mode()),
                    NewNode::Plain(self.mode()),
                    NewNode::Symlink(self.pick(&[text, b"..", b"../outside", b"", b"file"])),
                    NewNode::Link(target),
                ];
                let node = self.pick(&all);
                Request::Make { path: other, node }
            }
            16 => Request::Remove {
                path,
                is_directory: self.flag(),
            },
            17 | 18 => Request::Rename {
                from: path,
                to: other,
                mode: self.pick(&[RenameMode::Replace, RenameMode::Keep, RenameMode::Exchange]),
            },
            19 => Request::List {
                handle,
                restart: self.flag(),
            },
            20 | 21 => Request::Lock {
                handle,
                action: self.locking(),
            },
            _ => self.rare_request(handle, target),
        }
    }

    fn rare_request<'a>(&mut self, handle: HandleId, target: Target<'a>) -> Request<'a> {
        let (small, number) = (self.byte() % 8, self.number());
        match self.byte() % 9 {
            0 => Request::Stat(target),
            1 => Request::Space(target),
            2 => Request::Access {
                target,
                rights: small.into(),
            },
            3 => Request::Seek {
                handle,
                offset: number.cast_signed(),
                whence: small.into(),
            },
            4 => Request::Terminal {
                handle,
                action: self.pick(&[
                    Terminal::GetMode,
                    Terminal::SetMode { when: small },
                    Terminal::SetSize,
                    Terminal::Drain,
                    Terminal::Discard(small),
                    Terminal::Unread,
                ]),
            },
            5 => Request::Watch(handle),
            6 => Request::AwaitWriter(handle),
            7 => Request::Write {
                handle,
                at: Position::Stream,
            },
            _ => Request::Poll,
        }
    }
}

/// Returns how many requests were granted.
pub fn run(input: &[u8]) -> usize {
    let tree = Tree::default();
    let before = (tree.guarded(), tree.traps());
    let view = View {
        disk: Some(1 << 20),
        ..tree.view()
    };
    let streams = ["outside", "system/file"].map(|it| File::open(tree.path(it)).unwrap().into());
    let mut worker = Worker::with_streams(view, streams.into());
    let mut input = Input {
        bytes: input[..input.len().min(MAX_INPUT)].iter(),
        last: 2,
    };
    let (text, mut granted) = (tree.path("outside/file"), 0);
    while input.bytes.len() > 0 {
        let paths = [input.path(), input.path()];
        let request = input.request(&paths, text.as_os_str().as_bytes());
        let payload = vec![b'x'; input.pick(&[0, 1, 8, 36, 44, 5000])];
        // A write to a handle that takes none would end most runs early.
        if let Request::Write { handle, at } = request
            && !takes_write(&mut worker, handle, at)
            && input.byte() != 0
        {
            continue;
        }
        if worker.send(Some(1), request.clone(), &payload).is_err() {
            break;
        }
        let reply = worker.receive().expect("a call gets a reply");
        if let Ok(Reply::Opened(handle, _)) = reply {
            input.last = handle.0;
        }
        granted += usize::from(reply.is_ok());
        let has_leaked = String::from_utf8_lossy(&worker.payload).contains(SECRET);
        assert!(!has_leaked, "{request:?} has read a secret");
    }
    // The clone may move within the work tree. This search also opens up what the worker has closed.
    assert_eq!(tree.traps().len(), before.1.len(), "{:?}", tree.traps());
    assert_eq!(tree.guarded(), before.0);
    granted
}

fn takes_write(worker: &mut Worker, handle: HandleId, at: Position) -> bool {
    let found = worker.attributes(Request::Stat(Target::Handle(handle)));
    let is_fifo = |mode| rustix::fs::FileType::from_raw_mode(mode).is_fifo();
    found.is_ok_and(|it| is_fifo(it.mode) == (at == Position::Stream))
}

/// The same inputs every time.
pub fn seeds(count: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut state = 1_u64;
    let mut next = move || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 56) as u8
    };
    (0..count).map(move |_| (0..MAX_INPUT).map(|_| next()).collect())
}
