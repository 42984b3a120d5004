//! What is asked of the outside, and how often.

use std::fs;

use crate::prelude::*;

const CHUNK: usize = 2048;

fn pattern() -> Vec<u8> {
    (0..2 << 20).map(|it: u32| (it % 251) as u8).collect()
}

#[test]
fn what_is_served_inside_sends_no_message() {
    let mut enclave = Setup::default().start();
    enclave.outside().requests.clear();
    enclave.call(getppid, &[]).unwrap();
    let word = enclave.put(&0u64);
    assert_eq!(enclave.call(futex, &[word, FUTEX_WAKE.into(), 1]), Ok(0));
    assert_eq!(enclave.call(futex, &[word, 0, 1]), Err(EAGAIN));

    enclave.call(pipe, &[word]).unwrap();
    let [from, to] = enclave.get::<[u32; 2]>(word).map(u64::from);
    enclave.send(to, b"hello").unwrap();
    assert_eq!(enclave.receive(from, 9).unwrap(), b"hello");

    let area = enclave.map(4);
    enclave.write(area, &[1; 10_000]).unwrap();
    enclave.call(munmap, &[area, 4 * PAGE]).unwrap();

    for path in ["/tmp/file", "/dev/shm/file"] {
        let fd = enclave.open(path, O_CREAT | O_WRONLY).unwrap();
        enclave.send(fd, b"private").unwrap();
        enclave.call(fsync, &[fd]).unwrap();
        enclave.call(close, &[fd]).unwrap();
        let fd = enclave.open(path, O_RDONLY).unwrap();
        assert_eq!(enclave.receive(fd, 99).unwrap(), b"private");
        let path = enclave.text(path);
        enclave.call(unlink, &[path]).unwrap();
    }
    enclave.call(fork, &[]).unwrap();
    enclave.tick();
    assert_eq!(enclave.outside().requests, [""; 0]);
}

#[test]
fn small_reads_in_order_wait_for_few_replies() {
    let contents = pattern();
    let mut enclave = Setup::default().file("/out/file", &contents).start();
    let fd = enclave.open("file", O_RDONLY).unwrap();
    enclave.outside().calls = 0;
    for chunk in contents.chunks(CHUNK) {
        assert_eq!(enclave.receive(fd, CHUNK).unwrap(), chunk);
    }
    assert_eq!(enclave.receive(fd, CHUNK).unwrap(), b"");
    let calls = enclave.outside().calls;
    assert!(calls <= contents.len() / CHUNK / 32, "{calls}");
}

#[test]
fn small_writes_in_order_are_joined_and_wait_only_at_close() {
    let (contents, mut enclave) = (pattern(), Setup::default().start());
    let fd = enclave.open("file", O_CREAT | O_WRONLY).unwrap();
    enclave.outside().calls = 0;
    enclave.outside().requests.clear();
    for chunk in contents.chunks(CHUNK) {
        assert_eq!(enclave.send(fd, chunk), Ok(CHUNK as u64));
    }
    assert_eq!(enclave.call(close, &[fd]), Ok(0));
    assert_eq!(enclave.outside().calls, 1);
    assert!(enclave.outside().requests.len() <= contents.len() / CHUNK / 32);
    assert!(fs::read(enclave.host_path("/out/file")).unwrap() == contents);
}

/// The program has written to the descriptor, and Linux will answer that with EINVAL.
fn with_doomed_write() -> (Enclave, u64) {
    let mut enclave = Setup::default().start();
    let fd = enclave.open("file", O_CREAT | O_RDWR).unwrap();
    enclave.outside().breaks_writes = true;
    assert_eq!(enclave.send(fd, b"lost"), Ok(4));
    (enclave, fd)
}

#[test]
fn fsync_and_close_report_a_posted_write_that_failed() {
    for call in [fsync, fdatasync, close] {
        let (mut enclave, fd) = with_doomed_write();
        assert_eq!(enclave.call(call, &[fd]), Err(EINVAL), "{call}");
        enclave.enter(exit_group, &[0]);
        assert!(enclave.outside().server.finish().is_ok(), "it is told once");
    }
}

#[test]
fn a_later_write_reports_a_posted_write_that_failed() {
    let (mut enclave, fd) = with_doomed_write();
    enclave.tick();
    assert_eq!(enclave.send(fd, b"more"), Err(EINVAL));
    assert_eq!(enclave.call(lseek, &[fd, 0, SEEK_END.into()]), Ok(0));
}

#[test]
fn exit_reports_a_posted_write_that_failed() {
    let (mut enclave, _) = with_doomed_write();
    assert_eq!(enclave.enter(exit_group, &[0]), Next::Ended);
    let error = enclave.outside().server.finish().unwrap_err();
    assert_eq!(error.raw_os_error(), Some(EINVAL.0.into()));
}

#[test]
fn exit_writes_back_a_shared_mapping() {
    let mut enclave = Setup::default().file("/out/file", b"old").start();
    let fd = enclave.open("file", O_RDWR).unwrap();
    let start = enclave.call(mmap, &[0, PAGE, 3, 1, fd]).unwrap();
    enclave.write(start, b"new!").unwrap();
    enclave.enter(exit_group, &[0]);
    assert_eq!(enclave.ending(), Some(Ending::Exited(0)));
    assert_eq!(fs::read(enclave.host_path("/out/file")).unwrap(), b"new");
}

#[test]
fn a_copy_of_a_file_to_its_own_end_stops_at_the_old_end() {
    for path in ["/tmp/file", "/out/file"] {
        let mut enclave = Setup::default().start();
        let fd = enclave.open(path, O_CREAT | O_RDWR).unwrap();
        enclave.send(fd, b"abc").unwrap();
        let start = enclave.put(&0u64);
        let copied = enclave.call(copy_file_range, &[fd, start, fd, 0, 1000]);
        assert_eq!(copied, Ok(3), "{path}");
    }
}

#[test]
fn a_file_is_opened_again_without_a_request_until_anything_may_have_changed() {
    let mut enclave = Setup::default()
        .file("/out/file", b"old")
        .file("/out/next", b"new")
        .start();
    let contents = |enclave: &mut Enclave| {
        enclave.outside().calls = 0;
        let fd = enclave.open("file", O_RDONLY)?;
        let calls = enclave.outside().calls;
        let text = enclave.receive(fd, 9)?;
        enclave.call(close, &[fd]).map(|_| (text, calls > 0))
    };
    assert_eq!(contents(&mut enclave), Ok((b"old".into(), true)));
    assert_eq!(contents(&mut enclave), Ok((b"old".into(), false)));

    fs::rename(
        enclave.host_path("/out/next"),
        enclave.host_path("/out/file"),
    )
    .unwrap();
    let signal = Event::Signal {
        number: SIGWINCH as u8,
        to: vmpl_outside::Recipient::FirstProcess,
    };
    enclave.outside().to_kernel.push(Packet::event(signal));
    enclave.tick();
    assert_eq!(contents(&mut enclave), Ok((b"new".into(), true)));

    let path = enclave.text("file");
    enclave.call(unlink, &[path]).unwrap();
    assert_eq!(contents(&mut enclave), Err(ENOENT));
}

/// Returns where the page of `/out/file` is.
fn map_shared(enclave: &mut Enclave, flags: u32, rights: u64) -> u64 {
    let fd = enclave.open("file", flags).unwrap();
    let start = enclave.call(mmap, &[0, PAGE, rights, 1, fd]).unwrap();
    assert_eq!(enclave.read(start, 3).unwrap(), b"old");
    start
}

#[test]
fn a_mapped_file_can_be_truncated_and_written_anew() {
    let mut enclave = Setup::default().file("/out/file", b"old").start();
    let start = map_shared(&mut enclave, O_RDWR, 3);
    let fd = enclave.open("file", O_WRONLY | O_TRUNC).unwrap();
    enclave.send(fd, b"new").unwrap();
    assert_eq!(enclave.call(close, &[fd]), Ok(0));
    assert_eq!(enclave.read(start, 3).unwrap(), b"new");
}

#[test]
fn an_append_shows_in_a_mapping_and_never_undoes_an_outsiders() {
    let mut enclave = Setup::default().file("/out/file", b"old").start();
    let start = map_shared(&mut enclave, O_RDONLY, 1);
    let fd = enclave.open("file", O_WRONLY | O_APPEND).unwrap();
    enclave.send(fd, b"er").unwrap();
    assert_eq!(enclave.read(start, 5).unwrap(), b"older");

    map_shared(&mut enclave, O_RDWR, 3);
    fs::write(enclave.host_path("/out/file"), "older, and theirs").unwrap();
    assert_eq!(enclave.send(fd, b"ours"), Err(EBUSY));
}

#[test]
fn an_edge_that_epoll_cannot_deliver_is_kept() {
    let mut enclave = Setup::default().start();
    let (set, ready) = (
        enclave.call(epoll_create1, &[0]).unwrap(),
        enclave.call(eventfd, &[1]).unwrap(),
    );
    let event = enclave.put(&[EPOLLIN | EPOLLET, 0, 0]);
    enclave
        .call(epoll_ctl, &[set, EPOLL_CTL_ADD.into(), ready, event])
        .unwrap();
    assert_eq!(enclave.call(epoll_wait, &[set, 8, 1, 0]), Err(EFAULT));
    assert_eq!(enclave.call(epoll_wait, &[set, event, 1, 0]), Ok(1));
    assert_eq!(enclave.call(epoll_wait, &[set, event, 1, 0]), Ok(0));
}
