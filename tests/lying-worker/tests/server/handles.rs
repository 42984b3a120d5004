use std::fs::{self, File};

use vmpl_outside::errno::*;
use vmpl_outside::{LockKind, Locking, Notice, Position, Report, Span};

use crate::*;

fn lock_all(handle: HandleId) -> Request<'static> {
    let action = Locking::Bytes(Span::ALL, Some(LockKind::Exclusive));
    Request::Lock { handle, action }
}

#[test]
fn a_forged_handle_is_refused() {
    let (_tree, mut worker) = start();
    let (handle, reset) = (worker.open("/work/file", WRITE).unwrap(), false);
    worker.call(Request::Close { handle, reset }).unwrap();
    for handle in [handle, HandleId(0), HandleId(2), HandleId(u64::MAX)] {
        let target = Target::Handle(handle);
        assert_eq!(worker.open_target(target, READ), Err(EBADF));
        assert_eq!(list(&mut worker, handle), Err(EBADF));
        let (offset, len) = (Some(0), 1);
        for request in [
            Request::Read {
                handle,
                offset,
                len,
            },
            Request::Stat(target),
            Request::Space(target),
            chmod(target),
            flush(handle),
            lock_all(handle),
            make("/work/new", NewNode::Link(target)),
        ] {
            assert_eq!(worker.call(request.clone()), Err(EBADF), "{request:?}");
        }
    }
    let at = Position::End;
    assert!(
        worker
            .send(None, Request::Write { handle, at }, b"x")
            .is_err()
    );
}

#[test]
fn a_handle_for_reading_changes_nothing() {
    let (tree, mut worker) = start();
    let before = tree.guarded();
    let handle = worker.open("/work/way/policy", READ).unwrap();
    assert_eq!(worker.call(lock_all(handle)), Err(EBADF));
    worker.write(handle, Position::At(0), b"x");
    assert_eq!(worker.call(flush(handle)), Err(EBADF));
    let truncate = Request::Change(Target::Handle(handle), Change::Size(0));
    assert_eq!(worker.call(truncate), Err(EINVAL));
    assert_eq!(tree.guarded(), before);

    let free = worker.open("/work/file", READ).unwrap();
    worker.call(lock_all(free)).unwrap();
}

#[test]
fn an_inherited_stream_is_only_what_it_was_opened_for() {
    let tree = Tree::default();
    let log = File::create(tree.path("work/log")).unwrap();
    let [directory, input] = ["outside", "work/file"].map(|it| File::open(tree.path(it)).unwrap());
    let streams = [log, directory, input].map(Into::into);
    let mut worker = Worker::with_streams(tree.view(), streams.into());
    for handle in [1, 2, 3].map(HandleId) {
        let target = Target::Handle(handle);
        for flags in [READ, WRITE, WRITE | OpenFlags::UNNAMED] {
            assert_eq!(worker.open_target(target, flags), Err(EACCES));
        }
        assert_eq!(list(&mut worker, handle), Err(EACCES));
        for request in [chmod(target), make("/work/new", NewNode::Link(target))] {
            assert_eq!(worker.call(request), Err(EACCES));
        }
        worker.call(Request::Stat(target)).unwrap();
    }
    assert_eq!(worker.call(lock_all(HandleId(3))), Err(EBADF));
    worker.write(HandleId(1), Position::Current, b"line");
    assert_eq!(fs::read(tree.path("work/log")).unwrap(), b"line");
}

#[test]
fn a_fifo_holds_nothing_up_and_is_closed_where_nothing_can_change() {
    let (tree, mut worker) = start();
    (worker.call(make("/work/fifo", NewNode::Plain(0o010_600)))).unwrap();
    assert_eq!(worker.open("/work/fifo", WRITE), Err(ENXIO));
    let handle = worker.open("/work/fifo", READ | WRITE).unwrap();
    let (offset, len) = (None, 1);
    let read = Request::Read {
        handle,
        offset,
        len,
    };
    assert_eq!(worker.call(read), Err(EAGAIN));
    fs::rename(tree.path("work/fifo"), tree.path("system/fifo")).unwrap();
    assert_eq!(worker.open("/system/fifo", READ), Err(EROFS));

    // Nobody but the worker could ever take this out.
    (0..2).for_each(|_| worker.write(handle, Position::Stream, &[0; 64 << 10]));
    let error = worker.server.finish().unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::TimedOut);
}

#[test]
fn what_no_job_says_is_a_breach() {
    for request in [
        Request::Suspend(9),
        Request::Report(Report::Notice(Notice::Attested)),
    ] {
        assert!(start().1.send(None, request, &[]).is_err());
    }
}
