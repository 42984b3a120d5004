//! What no honest server could say ends the enclave, with the reason.

use std::net::Ipv4Addr;
use std::os::unix::fs::symlink as make_link;

use syscalls::x86_64::Sysno;
use vmpl_outside::{Ancillary, Attributes, Endpoint, Listed, MAX_PAYLOAD, Recipient, Time};

use crate::prelude::*;

const STDIN: HandleId = HandleId(1);
const PEER: Endpoint = Endpoint {
    address: std::net::IpAddr::V4(Ipv4Addr::LOCALHOST),
    port: 1,
    scope: 0,
};

fn start() -> Enclave {
    Setup::default().file("/out/file", b"contents").start()
}

/// From now on, `forge` gets the number of each call and its honest reply.
fn forge(enclave: &Enclave, forge: impl Fn(u64, Reply, Packet) -> Vec<Packet> + 'static) {
    enclave.outside().hook = Box::new(move |_, honest| {
        let (call, result) = honest.as_reply().unwrap();
        forge(call, result.unwrap(), honest)
    });
}

/// What comes of a call on `/out/file`.
fn after(call: Sysno, lie: impl Fn(u64, Reply, Packet) -> Vec<Packet> + 'static) -> Next {
    let mut enclave = start();
    let (path, room) = (enclave.text("file"), enclave.put(&[0u8; 256]));
    forge(&enclave, lie);
    enclave.enter(call, &[path, if call == open { 0 } else { room }])
}

fn hear(enclave: &mut Enclave, packets: &[Packet]) -> Next {
    for packet in packets {
        enclave.outside().to_kernel.push(packet.clone());
    }
    enclave.tick()
}

fn news(handle: HandleId, news: News) -> Packet {
    Packet::event(Event::Handle(handle, news))
}

#[test]
fn the_honest_reply_is_believed() {
    for call in [open, stat] {
        assert_eq!(after(call, |_, _, honest| vec![honest]), Next::Run);
    }
}

#[test]
fn a_reply_to_another_call_is_caught() {
    for by in [1, u64::MAX] {
        let next = after(stat, move |call, reply, _| {
            vec![Packet::reply(call.wrapping_add(by), Ok(reply))]
        });
        assert_eq!(next, Next::Fooled("a reply is out of turn"));
    }
}

#[test]
fn a_repeated_or_unasked_reply_is_caught() {
    let unasked = Next::Fooled("a reply came unasked");
    assert_eq!(after(stat, |_, _, honest| vec![honest; 2]), unasked);
    let reply = Packet::reply(99, Ok(Reply::Done));
    assert_eq!(hear(&mut start(), &[reply]), unasked);
}

#[test]
fn no_program_code_runs_while_a_reply_is_withheld() {
    // The harness breaks the transport in the end.
    let next = after(stat, |_, _, _| Vec::new());
    assert_eq!(next, Next::Fooled("the ring is garbled"));
}

#[test]
fn a_reply_of_the_wrong_kind_is_caught() {
    let misfit = Next::Fooled("a reply does not fit its request");
    for wrong in [Reply::Done, Reply::Number(0), Reply::Socket(HandleId(99))] {
        let lie = move |call, _, _| vec![Packet::reply(call, Ok(wrong.clone()))];
        assert_eq!(after(stat, lie), misfit);
    }
    for (call, first) in [(fsync, 2), (getdents64, 3), (socket, 2)] {
        let mut enclave = start();
        assert_eq!(enclave.open("file", O_RDWR), Ok(2));
        assert_eq!(enclave.open(".", O_RDONLY), Ok(3));
        forge(&enclave, |call, _, _| {
            vec![Packet::reply(call, Ok(Reply::Endpoint(PEER)))]
        });
        assert_eq!(enclave.enter(call, &[first, 1, 0]), misfit, "{call}");
    }
}

#[test]
fn a_read_that_brings_more_than_was_asked_is_caught() {
    for (len, next) in [
        (4, Next::Run),
        (5, Next::Fooled("a reply is longer than its buffer")),
    ] {
        let mut enclave = start();
        let into = enclave.put(&0u64);
        std::io::Write::write_all(&mut enclave.outside().stdin, b"abcd").unwrap();
        forge(&enclave, move |_, _, it| vec![it.with(&vec![1; len])]);
        assert_eq!(enclave.enter(read, &[0, into, 4]), next);
    }
}

#[test]
fn a_handle_that_is_given_twice_is_caught() {
    let twice = Next::Fooled("a handle came twice");
    let next = after(open, |call, reply, honest| match reply {
        Reply::Opened(_, it) => vec![Packet::reply(call, Ok(Reply::Opened(STDIN, it)))],
        _ => vec![honest],
    });
    assert_eq!(next, twice);

    let mut enclave = start();
    let (fd, _) = enclave.socket(1, 0);
    enclave.call(listen, &[fd, 1]).unwrap();
    let handle = enclave.outside().newest_socket();
    let (local, peer) = (PEER, PEER);
    let accepted = news(
        handle,
        News::Accepted {
            handle,
            local,
            peer,
        },
    );
    assert_eq!(hear(&mut enclave, &[accepted]), twice);
}

#[test]
fn an_impossible_error_number_is_caught() {
    let impossible = Next::Fooled("a reply has an impossible error number");
    // 512 is the kernel's own code for a call that waits.
    for errno in [0, EFAULT.0, 134, 512, 4096, u16::MAX].map(Errno) {
        let next = after(stat, move |call, _, _| {
            vec![Packet::reply(call, Err(errno))]
        });
        assert_eq!(next, impossible, "{errno:?}");
        for event in [News::Failed(errno), News::Connected(Err(errno))] {
            assert_eq!(hear(&mut start(), &[news(STDIN, event)]), impossible);
        }
    }
}

#[test]
fn impossible_attributes_are_caught() {
    let changes: [fn(&mut Attributes); _] = [
        |it| it.size = 1 << 63,
        |it| it.mode = S_IFMT,
        |it| it.mode |= 1 << 16,
        |it| it.modified.nanoseconds = 1_000_000_000,
        // That of the private /tmp.
        |it| it.device = 0xffff_00f1,
    ];
    for change in changes {
        let next = after(stat, move |call, mut reply, _| {
            if let Reply::Found { next: Ok(it), .. } = &mut reply {
                change(it);
            }
            vec![Packet::reply(call, Ok(reply))]
        });
        assert_eq!(next, Next::Fooled("a file has impossible attributes"));
    }
}

#[test]
fn a_lookup_that_does_not_fit_its_path_is_caught() {
    let next = after(stat, |call, mut reply, _| {
        if let Reply::Found { directories, .. } = &mut reply {
            *directories += 1;
        }
        vec![Packet::reply(call, Ok(reply))]
    });
    let reason = "a path has more components than were asked about";
    assert_eq!(next, Next::Fooled(reason));
    let next = after(stat, |_, _, honest| vec![honest.with(b"/tmp")]);
    assert_eq!(next, Next::Fooled("a link has an impossible text"));
}

#[test]
fn a_directory_that_lists_an_impossible_name_is_caught() {
    let list = |name: &[u8], kind| {
        let mut enclave = start();
        let (fd, room) = (enclave.open(".", 0).unwrap(), enclave.put(&[0u8; 512]));
        let inode = 1;
        let entry = postcard::to_stdvec(&Listed { inode, kind, name }).unwrap();
        forge(&enclave, move |_, _, honest| vec![honest.with(&entry)]);
        enclave.enter(getdents64, &[fd, room, 512])
    };
    let impossible = Next::Fooled("a directory lists an impossible name");
    assert_eq!(list(&[b'x'; 255], 8), Next::Run);
    assert_eq!(list(b"x", 99), impossible);
    for name in [&b""[..], b".", b"..", b"../x", b"a\0b", &[b'x'; 256]] {
        assert_eq!(list(name, 8), impossible, "{name:?}");
    }
}

#[test]
fn bytes_that_are_no_message_are_caught() {
    let malformed = Next::Fooled("a message is malformed");
    for header in [&[][..], &[0], &[2, 0, 0], &[0xff; 100]] {
        assert_eq!(after(stat, |_, _, _| vec![Packet::raw(header)]), malformed);
        assert_eq!(hear(&mut start(), &[Packet::raw(header)]), malformed);
    }
    let next = hear(&mut start(), &[Packet::garbled()]);
    assert_eq!(next, Next::Fooled("the ring is garbled"));
}

#[test]
fn each_impossible_event_is_caught() {
    let signal = |number, to| vec![Packet::event(Event::Signal { number, to })];
    let (seconds, nanoseconds) = (-1, 0);
    let rights = Ancillary {
        level: 1,
        kind: 1,
        data: vec![0; 4],
    };
    let (handle, local, peer) = (HandleId(99), PEER, PEER);
    #[rustfmt::skip]
    let cases = [
        (vec![news(handle, News::Data)], "there is news of a handle that was never given"),
        (vec![news(STDIN, News::Accepted { handle, local, peer })], "a connection came where none is awaited"),
        (vec![news(STDIN, News::End), news(STDIN, News::Data)], "data came after the end of a stream"),
        (vec![news(STDIN, News::Data).with(&vec![0; MAX_PAYLOAD]); 3], "more came than the window allows"),
        (vec![news(STDIN, News::Sent(1))], "more was sent than was written"),
        (vec![news(STDIN, News::Datagram(PEER, vec![rights]))], "a datagram has forged ancillary data"),
        (signal(0, Recipient::Group), "there is no such signal"),
        (signal(65, Recipient::FirstProcess), "there is no such signal"),
        (signal(11, Recipient::Foreground), "no terminal sends that signal"),
        (vec![Packet::event(Event::Date(Time { seconds, nanoseconds }))], "the date is impossible"),
    ];
    for (packets, reason) in cases {
        assert_eq!(hear(&mut start(), &packets), Next::Fooled(reason));
    }
}

#[test]
fn an_impossible_launch_is_refused() {
    let changes: [fn(&mut vmpl_outside::Launch); _] = [
        |it| it.pid = 0,
        |it| it.umask = 0o1000,
        |it| it.limits[0] = (2, 1),
        |it| {
            it.mounts.push(vmpl_outside::Mount {
                path: "/dev/urandom".into(),
                is_directory: false,
            })
        },
    ];
    for change in changes {
        let mut setup = Setup::default();
        change(&mut setup.launch);
        let lie = setup.start_with(|_| ()).err();
        assert_eq!(lie, Some("the launch is malformed"));
    }
    let endless = Setup::default().start_with(|outside| {
        outside.hook = Box::new(|_, honest| vec![honest.with(&vec![0; MAX_PAYLOAD])]);
    });
    assert_eq!(endless.err(), Some("the launch has no end"));
}

#[test]
fn after_a_lie_nothing_runs_and_nothing_is_sent() {
    let mut enclave = start();
    let fooled = hear(&mut enclave, &[Packet::raw(&[])]);
    let sent = enclave.outside().requests.len();
    assert!(matches!(fooled, Next::Fooled(_)));
    assert_eq!(enclave.tick(), fooled);
    assert_eq!(enclave.outside().requests.len(), sent);
}

#[test]
fn an_outside_link_does_not_lead_into_what_is_private() {
    let mut enclave = start();
    enclave.open("/tmp/key", O_CREAT | O_WRONLY).unwrap();
    #[rustfmt::skip]
    let targets = [
        "/tmp/key", "../tmp/key", "/tmp/missing", "/tmp", "/tmp/../tmp/key", "/dev/shm/x", "/dev/stdin",
        "/dev/fd/2", "/proc/self/maps", "/proc/self/fd/2", "/proc/self/cwd/file",
    ];
    for (n, target) in targets.into_iter().enumerate() {
        let name = format!("/out/link{n}");
        make_link(target, enclave.host_path(&name)).unwrap();
        for flags in [O_RDONLY, O_WRONLY | O_CREAT] {
            assert_eq!(enclave.open(&name, flags), Err(EXDEV), "{target}");
        }
    }
    make_link("/", enclave.host_path("/out/root")).unwrap();
    assert_eq!(enclave.open("root/tmp/key", 0), Err(EXDEV));
    assert_eq!(enclave.open("/tmp/missing", 0), Err(ENOENT));
    let fd = enclave.open("root/out/file", 0).unwrap();
    assert_eq!(enclave.receive(fd, 99).unwrap(), b"contents");
}

#[test]
fn a_stream_that_is_read_with_the_wrong_kind_of_reply_is_caught() {
    let mut enclave = start();
    let into = enclave.put(&0u64);
    std::io::Write::write_all(&mut enclave.outside().stdin, b"abcd").unwrap();
    forge(&enclave, |call, _, _| {
        vec![Packet::reply(call, Ok(Reply::Number(4)))]
    });
    let next = enclave.enter(read, &[0, into, 4]);
    assert_eq!(next, Next::Fooled("a reply does not fit its request"));
}
