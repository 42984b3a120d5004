//! The input as the lies that a server tells to a program that uses every kind of request.

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};

use enclave_kernel::Next;
use syscalls::x86_64::Sysno::*;
use vmpl_outside::{
    Ancillary, Attributes, Disclosure, Ending, Endpoint, Errno, Event, HandleId, Launch, LockKind,
    MAX_PAYLOAD, Missing, News, Question, Recipient, Reply, Request, Space, Span, Stability, Time,
};

use super::choices::Choices;
use crate::queue::Packet;
use crate::{Enclave, Setup};

/// The program keeps it in `/tmp`, and never writes it out.
const SECRET: &[u8] = b"the program's secret";

fn time(choices: &mut Choices) -> Time {
    Time {
        seconds: choices.number().cast_signed(),
        nanoseconds: choices.number() as u32,
    }
}

fn errno(choices: &mut Choices) -> Errno {
    Errno(choices.pick(&[
        0, 1, 2, 4, 5, 11, 13, 14, 17, 20, 21, 32, 40, 115, 512, 4096,
    ]))
}

fn endpoint(choices: &mut Choices) -> Endpoint {
    Endpoint {
        address: choices.pick(&[Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]),
        port: choices.number() as u16,
        scope: choices.number() as u32,
    }
}

fn stability(choices: &mut Choices) -> Stability {
    use Stability::*;
    choices.pick(&[Generated, Changing, Settled, Fixed])
}

fn alter(it: &mut Attributes, choices: &mut Choices) {
    for _ in 0..=choices.below(3) {
        match choices.below(8) {
            0 | 1 => it.size = choices.number(),
            2 => it.mode = (choices.below(17) as u32) << 12 | 0o755,
            3 => (it.device, it.inode) = (choices.below(2), choices.below(2)),
            4 => it.modified = time(choices),
            5 => (it.links, it.uid) = (choices.number() as u32, choices.number() as u32),
            6 => (it.blocks, it.special_device) = (choices.number(), choices.number()),
            _ => it.stability = stability(choices),
        }
    }
}

fn any_reply(choices: &mut Choices) -> Result<Reply, Errno> {
    Ok(match choices.below(10) {
        0 => Reply::Done,
        1 => Reply::Number(choices.number()),
        2 => Reply::Found {
            directories: choices.number() as usize,
            next: Err(Missing {
                errno: errno(choices),
                stability: stability(choices),
                is_watched: choices.below(2) == 0,
            }),
        },
        3 => Reply::Opened(HandleId(choices.number()), Attributes::default()),
        4 => Reply::Space(Space {
            blocks: choices.number(),
            ..Space::default()
        }),
        5 => {
            let (start, end) = (choices.number(), choices.number());
            Reply::Conflict(Span { start, end }, LockKind::Shared)
        }
        6 => Reply::Socket(HandleId(choices.number())),
        7 => Reply::Endpoint(endpoint(choices)),
        8 => Reply::Question(Question::Memory {
            address: choices.number(),
            len: choices.number() as usize,
        }),
        _ => return Err(errno(choices)),
    })
}

fn any_event(choices: &mut Choices) -> Event {
    use Recipient::*;
    let news = match choices.below(10) {
        0 => News::Data,
        1 => News::End,
        2 => {
            let item = Ancillary {
                level: choices.below(2) as u32,
                kind: choices.below(4) as u32,
                data: vec![0; choices.byte().into()],
            };
            News::Datagram(endpoint(choices), vec![item; choices.below(3) as usize])
        }
        3 => News::Accepted {
            handle: HandleId(choices.number()),
            local: endpoint(choices),
            peer: endpoint(choices),
        },
        4 => News::Connected(Err(errno(choices))),
        5 => News::Readable,
        6 => News::Sent(choices.number() as usize),
        7 => News::Failed(errno(choices)),
        8 => return Event::Date(time(choices)),
        _ => {
            let (number, to) = (
                choices.byte(),
                choices.pick(&[FirstProcess, Group, Foreground]),
            );
            return Event::Signal { number, to };
        }
    };
    Event::Handle(HandleId(choices.below(12)), news)
}

fn any_payload(choices: &mut Choices) -> Vec<u8> {
    match choices.byte() {
        ..64 => Vec::new(),
        64..96 => choices
            .pick(&["/tmp/key", "../tmp", "/proc/self/fd/2"])
            .into(),
        96..128 => vec![1; choices.pick(&[4095, 4096, 65_536, MAX_PAYLOAD])],
        len => choices.bytes(usize::from(len) % 64).into(),
    }
}

fn lie(mut honest: Packet, choices: &mut Choices) -> Vec<Packet> {
    let (call, mut result) = honest.as_reply().unwrap();
    match choices.below(32) {
        ..12 => {
            if let Ok(
                Reply::Attributes(it) | Reply::Opened(_, it) | Reply::Found { next: Ok(it), .. },
            ) = &mut result
            {
                alter(it, choices);
            }
            honest.header = Packet::reply(call, result).header;
        }
        12..16 => honest = Packet::reply(call, Err(errno(choices))),
        16..19 => honest = Packet::reply(call, any_reply(choices)),
        19..22 => honest.payload = any_payload(choices),
        22..28 => {
            let event = Packet::event(any_event(choices));
            return vec![event.with(&any_payload(choices)), honest];
        }
        28 | 29 => {
            let part = match honest.payload.is_empty() || choices.below(2) == 0 {
                true => &mut honest.header,
                false => &mut honest.payload,
            };
            let at = (usize::from(choices.byte()) << 8 | usize::from(choices.byte())) % part.len();
            part[at] = choices.byte();
        }
        30 => return vec![honest; choices.below(3) as usize],
        _ => honest.header = any_payload(choices),
    }
    vec![honest]
}

fn alter_launch(launch: &mut Launch, choices: &mut Choices) {
    let stream = &mut launch.streams[choices.below(2) as usize];
    match choices.below(16) {
        0 => alter(&mut stream.attributes, choices),
        1 => stream.descriptors.push(choices.number() as u32),
        2 => launch.limits[choices.below(16) as usize].0 = choices.number(),
        3 => (launch.uptime, launch.date) = (choices.number(), time(choices)),
        4 => (launch.pid, launch.uid) = (choices.number() as u32, choices.number() as u32),
        5 => (launch.blocked_signals, launch.memory) = (choices.number(), choices.number()),
        6 => launch.directory = choices.pick(&["", "/", "/tmp", "/proc/self", "a"]).into(),
        7 => launch.arguments = vec![any_payload(choices); choices.below(2) as usize],
        8 => launch.system[0] = vec![b'x'; choices.byte().into()],
        9 => launch.policy.disclosure = Disclosure::Everything,
        _ => {}
    }
}

/// Stops where the program ends, or waits for what never comes.
fn work(enclave: &mut Enclave) -> Option<()> {
    let [key, file, new, other, folder, here, shortcut, program] = [
        "/tmp/key", "file", "d/new", "other", "d", ".", "link", "/program",
    ]
    .map(|it| enclave.text(it));
    let (secret, room) = (enclave.put(SECRET), enclave.put(&[0u8; 8192]));
    let (peer, lock) = (
        enclave.put(&[0x5000_0002u64, 0]),
        enclave.put(&[1u64, 0, 0, 0]),
    );
    let len = enclave.put(&16u32);
    let mut call = |call, arguments: &[u64]| {
        (enclave.next == Next::Run && enclave.pass(5_000_000) == Next::Run).then_some(())?;
        (enclave.enter(call, arguments) == Next::Run).then_some(enclave.regs.gprs.rax)
    };
    let private = call(open, &[key, 0o102, 0o600])?;
    call(write, &[private, secret, SECRET.len() as u64])?;
    call(uname, &[room])?;
    call(mkdir, &[folder, 0o755])?;
    call(symlink, &[file, shortcut])?;
    for (path, flags) in [(file, 2), (new, 0o2102), (shortcut, 0)] {
        let fd = call(open, &[path, flags, 0o644])?;
        call(read, &[fd, room, 8192])?;
        call(write, &[1, room, 64])?;
        call(write, &[fd, room, 5000])?;
        call(lseek, &[fd, 0, 2])?;
        call(read, &[fd, room, 100])?;
        call(fcntl, &[fd, 5, lock])?;
        let mapped = call(mmap, &[0, 8192, 3, 1, fd])?;
        call(pread64, &[fd, mapped, 5000, 100_000])?;
        call(ftruncate, &[fd, 6000])?;
        call(munmap, &[mapped, 8192])?;
        call(fsync, &[fd])?;
        call(close, &[fd])?;
    }
    call(link, &[file, other])?;
    call(rename, &[other, new])?;
    call(stat, &[new, room])?;
    call(readlink, &[shortcut, room, 100])?;
    call(statfs, &[here, room])?;
    let listing = call(open, &[here])?;
    call(getdents64, &[listing, room, 8192])?;
    call(unlink, &[new])?;
    call(rmdir, &[folder])?;
    let [stream, datagrams, listener] = [1, 2, 1].map(|kind| call(socket, &[2, kind | 0o4000]));
    call(bind, &[listener?, peer, 16])?;
    call(listen, &[listener?, 1])?;
    for fd in [stream?, datagrams?] {
        call(connect, &[fd, peer, 16])?;
        call(write, &[fd, room, 100])?;
        call(getsockopt, &[fd, 1, 2, room, len])?;
        call(recvfrom, &[fd, room, 100, 0, room, len])?;
    }
    call(accept, &[listener?, room, len])?;
    call(read, &[0, room, 100])?;
    call(execve, &[program])?;
    call(exit_group, &[0]).map(drop)
}

/// Returns how the program has ended, if it has.
pub fn run(input: &[u8]) -> Option<Ending> {
    let mut choices = Choices(input);
    // So many replies are honest before the next lie.
    let (mut gap, mut rest) = (choices.below(128), choices.0.to_vec());
    let hook = Box::new(move |request: &Request, mut honest: Packet| {
        let mut choices = Choices(&rest);
        let is_launch = matches!(request, Request::Launch { .. }) && !honest.payload.is_empty();
        if is_launch && !rest.is_empty() {
            let mut launch = postcard::from_bytes(&honest.payload).unwrap();
            alter_launch(&mut launch, &mut choices);
            honest.payload = postcard::to_stdvec(&launch).unwrap();
        }
        let packets = if gap > 0 || choices.0.is_empty() {
            gap = gap.saturating_sub(1);
            vec![honest]
        } else {
            gap = choices.pick(&[0, 0, 1, 2, 3, 5, 8, 20]);
            lie(honest, &mut choices)
        };
        rest = choices.0.to_vec();
        packets
    });
    let setup = Setup::default().file("/out/file", &[7; 200_000]);
    let started = setup.start_with(|outside| {
        outside.stdin.write_all(b"input").unwrap();
        outside.hook = hook;
    });
    let mut enclave = started.ok()?;
    work(&mut enclave);
    let outside = enclave.outside();
    assert!(!outside.written.windows(SECRET.len()).any(|it| it == SECRET));
    outside.server.ending()
}
