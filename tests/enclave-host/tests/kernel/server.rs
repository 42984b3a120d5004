//! The server alone, under requests that no honest kernel makes.
//!
//! Its `[files]` and `[net]` are those of the sandbox that its process enters, which needs a guest.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use vmpl_enclave_host::Silent;
use vmpl_enclave_host::queue::Queue;
use vmpl_outside::{
    Attach, Change, Durability, Launch, LockKind, Locking, MAX_PAYLOAD, OpenFlags, Position, Span,
    Target, Terminal,
};
use vmpl_server::Server;

use crate::prelude::*;

const FILE: HandleId = HandleId(1);
const PIPE: HandleId = HandleId(2);

struct Client {
    server: Server,
    requests: Queue,
    replies: Queue,
    _unread: std::io::PipeReader,
}

impl Client {
    fn new() -> Self {
        let (requests, replies) = (Queue::default(), Queue::default());
        let (_unread, output) = std::io::pipe().unwrap();
        let streams = [tempfile::tempfile().unwrap().into(), OwnedFd::from(output)];
        let (launch, streams) = (Launch::default(), (0..).zip(streams).collect());
        let (sender, receiver) = (replies.sender(), requests.receiver());
        Self {
            server: Server::new(sender, receiver, launch, streams, Box::new(Silent)).unwrap(),
            requests,
            replies,
            _unread,
        }
    }

    fn call(&mut self, request: Request) -> Result<Reply, Errno> {
        self.requests.push(Packet::request(Some(1), request));
        self.server.serve().unwrap();
        let mut packets = std::iter::from_fn(|| self.replies.pop());
        packets.find_map(|it| it.as_reply()).unwrap().1
    }

    fn open(&mut self, path: &[u8]) -> Result<Reply, Errno> {
        self.call(Request::Open {
            target: Target::Path(path),
            flags: OpenFlags::READ,
            mode: u32::MAX,
            ahead: usize::MAX,
        })
    }
}

#[test]
fn a_breach_of_the_protocol_is_named() {
    let post = |request| Packet::request(None, request);
    let write_to = |handle, at| post(Request::Write { handle, at }).with(&vec![0; MAX_PAYLOAD]);
    #[rustfmt::skip]
    let cases = [
        (vec![Packet::raw(&[])], "malformed"),
        (vec![Packet::raw(&[0xff; 64])], "malformed"),
        (vec![Packet::garbled()], "garbled"),
        (vec![post(Request::Launch { version: 0 })], "another version"),
        (vec![write_to(HandleId(9), Position::End)], "not open"),
        (vec![write_to(FILE, Position::Stream)], "as if to a stream"),
        (vec![write_to(PIPE, Position::At(0))], "as if to a stream"),
        (vec![write_to(PIPE, Position::Stream); 20], "more than the window"),
        (vec![post(Request::End(Ending::Exited(0))), post(Request::Poll)], "after the end"),
    ];
    for (packets, reason) in cases {
        let mut client = Client::new();
        packets.into_iter().for_each(|it| client.requests.push(it));
        let breach = client.server.serve().unwrap_err().to_string();
        assert!(breach.contains(reason), "{breach}");
    }
}

#[test]
fn the_server_follows_no_link_and_takes_no_odd_path() {
    let (directory, mut client) = (tempfile::tempdir().unwrap(), Client::new());
    let root = directory.path().canonicalize().unwrap();
    fs::write(root.join("file"), "").unwrap();
    std::os::unix::fs::symlink(".", root.join("link")).unwrap();
    let mut open_below = |name| client.open(root.join(name).as_os_str().as_bytes());
    assert!(open_below("file").is_ok());
    assert_eq!(open_below("link"), Err(ELOOP));
    assert_eq!(open_below("link/file"), Err(ELOOP));
    assert_eq!(open_below("file\0"), Err(EINVAL));
    assert_eq!(client.open(b"Cargo.toml"), Err(EINVAL));
    assert_eq!(client.open(b""), Err(EINVAL));
}

#[test]
fn the_servers_own_process_is_out_of_reach() {
    let path = format!("/proc/{}/status", std::process::id());
    assert_eq!(Client::new().open(path.as_bytes()), Err(EACCES));
}

#[test]
fn a_request_with_wild_numbers_gets_an_error() {
    let mut client = Client::new();
    let (start, end) = (u64::MAX, 1);
    let (span, len) = (Span { start, end }, usize::MAX);
    for handle in [FILE, PIPE, HandleId(0), HandleId(u64::MAX)] {
        let target = Target::Handle(handle);
        #[rustfmt::skip]
        let requests = [
            Request::Read { handle, offset: Some(1 << 63), len },
            Request::Seek { handle, offset: i64::MIN, whence: 1 },
            Request::Seek { handle, offset: 0, whence: u32::MAX },
            Request::Change(target, Change::Size(u64::MAX)),
            Request::Change(target, Change::Allocate { span, keep_size: false }),
            Request::Lock { handle, action: Locking::Bytes(span, Some(LockKind::Shared)) },
            Request::Lock { handle, action: Locking::Test(span, LockKind::Shared) },
            Request::List { handle, restart: true },
            Request::Terminal { handle, action: Terminal::SetMode { when: 255 } },
            Request::Terminal { handle, action: Terminal::Discard(255) },
            Request::Attach { handle, action: Attach::Shutdown },
            Request::Option { handle, level: u32::MAX, name: u32::MAX, set: true },
            Request::Consumed { handle, amount: len },
            Request::Lookup { path: b"/", known: len, siblings: false },
        ];
        for request in requests {
            assert!(client.call(request.clone()).is_err(), "{request:?}");
        }
    }
    let (handle, durability) = (FILE, Durability::All);
    assert_eq!(
        client.call(Request::Flush { handle, durability }),
        Ok(Reply::Done)
    );
}
