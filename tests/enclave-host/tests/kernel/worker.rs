//! A job for another machine: what the worker's Linux can do to it, and how often it waits for its server.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;

use vmpl_channel::{Answer, Purpose};
use vmpl_enclave_host::Relay;
use vmpl_outside::Recipient;

use crate::prelude::*;

const FORGED: Next = Next::Fooled("a frame is not authentic, or is malformed");

fn job(mut setup: Setup) -> Enclave {
    // What the relay records counts too.
    setup.memory = 1 << 30;
    setup.start_job(Relay::default()).unwrap()
}

fn with_relay<T>(enclave: &Enclave, action: impl FnOnce(&mut Relay) -> T) -> T {
    action(enclave.outside().relay.as_mut().unwrap())
}

fn round_trips(enclave: &mut Enclave, work: impl FnOnce(&mut Enclave)) -> usize {
    with_relay(enclave, |it| it.round_trips = 0);
    work(enclave);
    with_relay(enclave, |it| it.round_trips)
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|it| (it % 251) as u8).collect()
}

/// Without `.` and `..`.
fn listing(enclave: &mut Enclave, path: &str) -> BTreeSet<Vec<u8>> {
    let (fd, into) = (
        enclave.open(path, O_DIRECTORY).unwrap(),
        enclave.put(&[0u8; 4096]),
    );
    let len = enclave.call(getdents64, &[fd, into, 4096]).unwrap();
    enclave.call(close, &[fd]).unwrap();
    let records = enclave.read(into, len as usize).unwrap();
    let (mut rest, mut names) = (&records[..], BTreeSet::new());
    while let Some(record) = rest
        .get(16)
        .copied()
        .and_then(|len| rest.split_off(..len.into()))
    {
        names.extend(record[19..].split(|&it| it == 0).next().map(Vec::from));
    }
    names
        .into_iter()
        .filter(|it| !it.starts_with(b"."))
        .collect()
}

fn signal() -> Packet {
    let (number, to) = (SIGKILL as u8, Recipient::FirstProcess);
    Packet::event(Event::Signal { number, to })
}

#[test]
fn only_the_key_whose_turn_it_is_gets_a_job() {
    let refused = "the handshake is not by the key whose turn it is";
    let changes: [fn(&mut Relay); 2] = [|it| it.key = [8; 32], |it| it.purpose = Purpose::Sealed];
    for change in changes {
        let mut relay = Relay::default();
        change(&mut relay);
        assert_eq!(Setup::default().start_job(relay).err(), Some(refused));
    }
    let answer = with_relay(&job(Setup::default()), |it| it.answer.clone());
    assert_eq!(answer, Some(Answer::Admitted));
}

#[test]
fn a_job_cannot_be_a_bundle() {
    let started = Bundle::default().setup().start_job(Relay::default());
    assert_eq!(started.err(), Some("the launch is no job"));
}

#[test]
fn linux_carries_nothing_in_clear() {
    let mut setup = Setup::default().file("/out/marked-name", b"marked contents");
    setup.launch.arguments.push(b"marked argument".into());
    let mut enclave = job(setup);
    let fd = enclave.open("marked-name", O_RDONLY).unwrap();
    let text = enclave.receive(fd, 99).unwrap();
    assert_eq!(enclave.send(1, &text), Ok(15));
    enclave.enter(exit_group, &[7]);
    assert_eq!(enclave.ending(), Some(Ending::Exited(7)));
    let carried = with_relay(&enclave, |it| it.carried.clone());
    assert!(carried.len() > 1000 && !carried.windows(6).any(|it| it == b"marked"));
}

#[test]
fn what_linux_says_before_the_job_does_not_reach_it() {
    let relay = Relay::default();
    let work = relay.inwards.pop().unwrap();
    relay.inwards.push(signal());
    relay.inwards.push(work);
    let mut enclave = Setup::default().start_job(relay).unwrap();
    assert_eq!(enclave.tick(), Next::Run);
}

#[test]
fn a_frame_that_is_forged_changed_repeated_or_dropped_ends_the_job() {
    let attacks: [fn(Packet, Packet) -> Vec<Packet>; 4] = [
        |_, _| vec![signal()],
        |mut first, _| {
            first.payload[0] ^= 1;
            vec![first]
        },
        |first, _| vec![first.clone(), first],
        |_, second| vec![second],
    ];
    for attack in attacks {
        let mut enclave = job(Setup::default());
        let [first, second] = [(); 2].map(|()| {
            enclave.outside().server.tell(Event::Changed);
            enclave.outside().send_news();
            with_relay(&enclave, |it| it.inwards.pop().unwrap())
        });
        for frame in attack(first, second) {
            with_relay(&enclave, |it| it.inwards.push(frame));
        }
        assert_eq!(enclave.tick(), FORGED);
    }
}

#[test]
fn the_kernel_answers_the_date_and_is_otherwise_silent_about_what_it_serves() {
    let mut enclave = job(Setup::default());
    enclave.tick();
    enclave.outside().requests.clear();
    let fd = enclave.call(dup, &[1]).unwrap();
    enclave.call(close, &[fd]).unwrap();
    enclave.pass(1000);
    assert_eq!(enclave.outside().requests, [""; 0]);
    enclave
        .outside()
        .server
        .tell(Event::Date(Default::default()));
    enclave.tick();
    enclave.tick();
    let requests = enclave.outside().requests.clone();
    assert!(
        matches!(&requests[..], [it] if it.contains("Usage") && !it.contains(": 0")),
        "{requests:?}"
    );
}

#[test]
fn the_kernel_holds_a_job_to_its_memory() {
    let mut setup = Setup::default();
    setup.launch.memory = 4 << 20;
    let mut enclave = job(setup);
    let area = enclave.map(2048);
    let refused = (0..2048).position(|page| enclave.write(area + page * PAGE, &[1]).is_none());
    assert!(matches!(refused, Some(512..1024)), "{refused:?}");
    assert_eq!(enclave.ending(), Some(Ending::OutOfMemory));
}

#[test]
fn a_lost_write_counts_even_if_close_has_reported_it() {
    let mut enclave = job(Setup::default());
    let fd = enclave.open("file", O_CREAT | O_WRONLY).unwrap();
    enclave.outside().breaks_writes = true;
    assert_eq!(enclave.send(fd, b"lost"), Ok(4));
    assert_eq!(enclave.call(close, &[fd]), Err(EINVAL));
    enclave.enter(exit_group, &[0]);
    assert!(enclave.outside().server.finish().is_err());
}

#[test]
fn a_large_file_is_read_and_written_with_few_waits() {
    let contents = pattern(6 << 20);
    let mut enclave = job(Setup::default().file("/out/file", &contents));
    let from = enclave.open("file", O_RDONLY).unwrap();
    let to = enclave.open("copy", O_CREAT | O_WRONLY).unwrap();
    let waits = round_trips(&mut enclave, |enclave| {
        for _ in 0..contents.len() >> 12 {
            let bytes = enclave.receive(from, 1 << 12).unwrap();
            enclave.send(to, &bytes).unwrap();
        }
        enclave.call(close, &[to]).unwrap();
    });
    assert!(waits <= 10, "{waits}");
    assert!(fs::read(enclave.host_path("/out/copy")).unwrap() == contents);
}

#[test]
fn one_wait_tells_all_names_of_a_directory_for_as_long_as_they_stay() {
    let setup = (0..50).fold(Setup::default(), |it, number| {
        it.file(&format!("/lib/{number}"), b"")
    });
    let mut enclave = job(setup.file("/out/sub/0", b""));
    for directory in ["/lib", "/out/sub"] {
        let waits = round_trips(&mut enclave, |enclave| {
            for number in 0..100 {
                let (path, into) = (
                    enclave.text(&format!("{directory}/{number}")),
                    enclave.put(&[0u64; 18]),
                );
                let exists = number == 0 || number < 50 && directory == "/lib";
                assert_eq!(
                    enclave.call(stat, &[path, into]),
                    if exists { Ok(0) } else { Err(ENOENT) }
                );
                enclave.pass(30_000_000);
            }
        });
        assert_eq!(waits, 1, "{directory}");
        let to_list = round_trips(&mut enclave, |it| {
            assert!(listing(it, directory).contains(&b"0"[..]))
        });
        assert_eq!(to_list, 1, "it is only opened");
    }
    fs::write(enclave.host_path("/out/sub/1"), "new").unwrap();
    enclave.tick();
    assert!(enclave.open("sub/1", O_RDONLY).is_ok());
}

#[test]
fn a_lock_shows_what_its_last_holder_wrote_and_costs_one_wait_if_that_was_nothing() {
    let mut enclave = job(Setup::default().file("/out/file", b"0"));
    let (fd, path) = (
        enclave.open("file", O_RDWR).unwrap(),
        enclave.host_path("/out/file"),
    );
    let locked_read = |enclave: &mut Enclave| {
        enclave.call(flock, &[fd, LOCK_EX.into()]).unwrap();
        enclave.call(lseek, &[fd, 0, 0]).unwrap();
        let text = enclave.receive(fd, 9).unwrap();
        enclave
            .call(flock, &[fd, LOCK_UN.into()])
            .map(|_| text)
            .unwrap()
    };
    for digit in b'1'..=b'9' {
        // So quick that the file's times may not tell.
        File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .write_all_at(&[digit], 0)
            .unwrap();
        assert_eq!(locked_read(&mut enclave), [digit]);
    }
    assert_eq!(round_trips(&mut enclave, |it| drop(locked_read(it))), 1);
}

#[test]
fn input_is_read_ahead_and_none_is_lost() {
    let mut enclave = job(Setup::default());
    enclave
        .outside()
        .stdin
        .write_all(b"one byte at a time")
        .unwrap();
    let mut text = Vec::new();
    let waits = round_trips(&mut enclave, |it| {
        (0..18).for_each(|_| text.extend(it.receive(0, 1).unwrap()))
    });
    assert_eq!((waits, &text[..]), (1, &b"one byte at a time"[..]));
}

#[test]
fn a_file_on_stdin_is_read_whole_and_left_where_the_program_stopped() {
    let contents = pattern(300_000);
    let mut input = tempfile::tempfile().unwrap();
    input.write_all_at(&contents, 0).unwrap();
    let mut setup = Setup::default();
    setup.stdin = Some(File::open(format!("/proc/self/fd/{}", input.as_raw_fd())).unwrap());
    input = setup.stdin.as_ref().unwrap().try_clone().unwrap();
    let mut enclave = job(setup);
    for part in contents.chunks(1000).take(200) {
        assert_eq!(enclave.receive(0, 1000).unwrap(), part);
    }
    enclave.enter(exit_group, &[0]);
    assert_eq!(enclave.ending(), Some(Ending::Exited(0)));
    assert_eq!(input.stream_position().unwrap(), 200_000);
}

#[test]
fn a_file_that_is_rewritten_as_it_is_read_crosses_once() {
    let contents = pattern(3 << 20);
    let mut enclave = job(Setup::default().file("/out/file", &contents));
    let fd = enclave.open("file", O_RDWR).unwrap();
    for (offset, part) in (0..).step_by(1 << 12).zip(contents.chunks(1 << 12)) {
        assert_eq!(enclave.receive(fd, part.len()).unwrap(), part);
        let from = enclave.put(&0u64);
        enclave.call(pwrite64, &[fd, from, 8, offset]).unwrap();
    }
    let carried = with_relay(&enclave, |it| it.carried.len());
    assert!(carried < contents.len() * 5 / 4, "{carried}");
}

#[test]
fn a_long_call_gives_signs_of_life() {
    let mut enclave = job(Setup::default());
    let into = enclave.put(&0u64);
    enclave.pass(4_000_000_000);
    enclave.outside().requests.clear();
    enclave.call(getrandom, &[into, 8, 0]).unwrap();
    assert!(enclave.outside().requests.concat().contains("Usage"));
}

/// The program and an outsider take turns with a few files. Linux is the oracle: once the outsider has said so
/// on stdin, the program sees what is there.
#[test]
fn the_caches_never_show_what_the_program_has_been_told_is_gone() {
    const NAMES: [&str; 4] = ["a", "b", "sub/a", "sub/b"];
    const LARGE: usize = 500_000;
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut enclave = job(Setup::default().file("/out/sub/a", &pattern(LARGE)));
        for step in 0..120 {
            let [name, other] = [(); 2].map(|()| NAMES[random.usize(..NAMES.len())]);
            let [path, other_path] =
                [name, other].map(|it| enclave.host_path(&format!("/out/{it}")));
            let (bytes, offset) = (
                vec![random.u8(..); random.usize(1..5000)],
                random.u64(..LARGE as u64),
            );
            let (action, is_ours) = (random.u8(..5), random.bool());
            // A reader that has begun has parts on their way.
            let reader = enclave.open(name, O_RDONLY).ok().filter(|_| action < 3);
            reader.inspect(|&fd| (0..40).for_each(|_| drop(enclave.receive(fd, 4096))));
            if is_ours {
                let [name, other, from] = [
                    enclave.text(name),
                    enclave.text(other),
                    enclave.put(&bytes[..]),
                ];
                let flags = O_CREAT | O_WRONLY | if action == 1 { O_APPEND } else { 0 };
                let fd =
                    (action < 3).then(|| enclave.call(open, &[name, flags.into(), 0o600]).unwrap());
                let _ = match (action, fd) {
                    (2, Some(fd)) => enclave.call(ftruncate, &[fd, offset]),
                    (_, Some(fd)) => {
                        enclave.call(pwrite64, &[fd, from, bytes.len() as u64, offset])
                    }
                    (3, _) => enclave.call(unlink, &[name]),
                    _ => enclave.call(rename, &[name, other]),
                };
                fd.inspect(|&fd| assert_eq!(enclave.call(close, &[fd]), Ok(0)));
            } else {
                let file = || {
                    File::options()
                        .write(true)
                        .create(true)
                        .truncate(false)
                        .open(&path)
                };
                let _ = match action {
                    0 | 1 => file().and_then(|it| it.write_all_at(&bytes, offset)),
                    2 => file().and_then(|it| it.set_len(offset)),
                    3 => fs::remove_file(&path),
                    _ => fs::rename(&path, other_path),
                };
                enclave.outside().stdin.write_all(b"!").unwrap();
                assert_eq!(enclave.receive(0, 1).unwrap(), b"!");
            }
            let fd = reader
                .ok_or(ENOENT)
                .or_else(|_| enclave.open(name, O_RDONLY));
            let seen = fd.ok().map(|fd| {
                enclave.call(lseek, &[fd, 0, 0]).unwrap();
                let parts = std::iter::from_fn(|| {
                    enclave
                        .receive(fd, 1 << 14)
                        .ok()
                        .filter(|it| !it.is_empty())
                });
                (parts.flatten().collect(), enclave.call(close, &[fd])).0
            });
            assert!(seen == fs::read(path).ok(), "seed {seed}, step {step}");
            let real = fs::read_dir(enclave.host_path("/out/sub")).unwrap();
            let real = BTreeSet::from_iter(real.map(|it| it.unwrap().file_name().into_vec()));
            assert_eq!(
                listing(&mut enclave, "sub"),
                real,
                "seed {seed}, step {step}"
            );
        }
    }
}
