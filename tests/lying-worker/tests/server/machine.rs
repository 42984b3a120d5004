//! What a guest would never reach: this machine's terminal, its FIFOs, and the files behind the streams.

use std::fs::{self, File};
use std::os::fd::OwnedFd;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::tcgetattr;
use vmpl_outside::Terminal;
use vmpl_outside::errno::*;
use vmpl_server::{Access, Keyboard, View};

use crate::*;

const STREAM: HandleId = HandleId(1);

/// The user's end, and the program's.
fn terminal() -> (OwnedFd, OwnedFd) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY;
    let user = pty::openpt(flags).unwrap();
    pty::unlockpt(&user).unwrap();
    let program = pty::ioctl_tiocgptpeer(&user, flags).unwrap();
    (user, program)
}

#[test]
fn the_keyboard_and_the_modes_are_the_workers_only_as_far_as_it_was_given_them() {
    for (keyboard, reads, sets_modes) in [
        (Keyboard::Closed, false, false),
        (Keyboard::Lines, true, false),
        (Keyboard::Keys, true, true),
    ] {
        let (tree, (user, program)) = (Tree::default(), terminal());
        let view = View {
            keyboard,
            ..tree.view()
        };
        let mut worker = Worker::with_streams(view, vec![program.try_clone().unwrap()]);
        rustix::io::write(&user, b"password\n").unwrap();
        let read = worker.call(Request::Read {
            handle: STREAM,
            offset: None,
            len: 99,
        });
        assert_eq!(read != Err(EIO), reads);
        assert_eq!(worker.call(Request::Watch(STREAM)) != Err(EIO), reads);
        let (handle, action) = (STREAM, Terminal::SetMode { when: 0 });
        worker
            .send(None, Request::Terminal { handle, action }, &[0; 36])
            .unwrap();
        assert_eq!(
            tcgetattr(&program).unwrap().local_modes.is_empty(),
            sets_modes
        );
    }
}

#[test]
fn a_file_that_a_stream_appends_to_keeps_what_it_had() {
    let tree = Tree::default();
    tree.write("outside/log", "earlier");
    let log = File::options().append(true).open(tree.path("outside/log"));
    let mut worker = Worker::with_streams(tree.view(), vec![log.unwrap().into()]);
    let truncate = Request::Change(Target::Handle(STREAM), Change::Size(0));
    assert_eq!(worker.call(truncate), Err(EPERM));
    assert_eq!(fs::read(tree.path("outside/log")).unwrap(), b"earlier");
}

#[test]
fn a_fifo_of_this_machines_cannot_be_opened() {
    let (tree, mut worker) = start();
    rustix::fs::mkfifoat(rustix::fs::CWD, tree.path("work/control"), 0o600.into()).unwrap();
    assert_eq!(worker.open("/work/control", READ | WRITE), Err(EACCES));
    worker.call(link("/work/control", "/work/other")).unwrap();
    assert_eq!(worker.open("/work/other", READ), Err(EACCES));
}

#[test]
fn a_root_that_has_become_a_link_is_not_opened() {
    let tree = Tree::default();
    std::os::unix::fs::symlink("..", tree.path("work/moved")).unwrap();
    for source in ["work/moved", "work/moved/outside"] {
        let opened = tree.root("/share", source, Access::ReadWrite).open();
        assert_eq!(opened.unwrap_err().raw_os_error(), Some(ELOOP.0.into()));
    }
}
