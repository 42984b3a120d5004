use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vmpl_outside::Event::Changed;
use vmpl_outside::{Event, LockKind, Locking, NewTime, News, Position, Stability};

use crate::*;

fn is_watched(worker: &mut Worker, handle: HandleId) -> bool {
    let stat = Request::Stat(Target::Handle(handle));
    worker.attributes(stat).unwrap().is_watched
}

fn has_news(worker: &Worker) -> bool {
    let news = PollFd::from_borrowed_fd(worker.server.news(), PollFlags::IN);
    poll(&mut [news], Some(&Timespec::default())) == Ok(1)
}

#[test]
fn only_what_inotify_sees_is_watched() {
    let (_tree, mut worker) = start();
    for path in [
        "/work",
        "/work/dir",
        "/work/dir/file",
        "/work/link",
        "/work/ro/file",
    ] {
        assert!(worker.stat(path).unwrap().is_watched, "{path}");
    }
    assert!(!worker.stat("/work/twin").unwrap().is_watched);
    let fixed = worker.stat("/system/file").unwrap();
    assert_eq!(
        (fixed.stability, fixed.is_watched),
        (Stability::Static, false)
    );
}

#[test]
fn the_workers_own_changes_are_no_news() {
    let (_tree, mut worker) = start();
    worker.call(mkdir("/work/a")).unwrap();
    let file = worker.open("/work/a/file", CREATE).unwrap();
    let unnamed = worker.open("/work/a", WRITE | OpenFlags::UNNAMED).unwrap();
    (worker.open("/work/file", WRITE | OpenFlags::TRUNCATE)).unwrap();
    for request in [
        Request::Change(Target::Handle(file), Change::Size(9)),
        Request::Change(at("/work/a"), Change::Times([NewTime::Keep, NewTime::Now])),
        chmod(at("/work/a")),
        chmod(at("/work")),
        rename("/work/a/file", "/work/a/moved"),
        mkdir("/work/b"),
        rename("/work/a", "/work/b"),
        link("/work/b/moved", "/work/b/twin"),
        make("/work/named", NewNode::Link(Target::Handle(unnamed))),
        remove("/work/b/twin", false),
        remove("/work/b/moved", false),
        remove("/work/b", true),
    ] {
        worker.call(request.clone()).unwrap();
        worker.write(file, Position::End, b"x");
        worker.write(unnamed, Position::End, b"x");
        assert_eq!(worker.news(), [], "{request:?}");
    }
}

#[test]
fn a_foreign_change_is_told_once_until_the_next_request() {
    let (tree, mut worker) = start();
    worker.stat("/work/dir/file").unwrap();
    fs::read(tree.path("work/dir/file")).unwrap();
    assert_eq!(worker.news(), []);

    tree.write("work/dir/file", "1");
    assert!(has_news(&worker));
    assert_eq!(worker.news(), [Changed]);
    tree.write("work/dir/file", "2");
    assert_eq!(worker.news(), []);
    tree.write("work/dir/file", "3");
    worker.stat("/work/dir/file").unwrap();
    assert_eq!(worker.news(), []);

    // The reply tells of it, even that to a request which changes the same file.
    tree.write("work/dir/file", "4");
    worker.call(chmod(at("/work/dir/file"))).unwrap();
    assert_eq!(worker.events, [Changed]);
}

#[test]
fn a_change_is_told_before_what_came_after_it() {
    let (tree, (reader, mut writer)) = (Tree::default(), std::io::pipe().unwrap());
    let mut worker = Worker::with_streams(tree.view(), vec![reader.into()]);
    worker.stat("/work/file").unwrap();
    worker.call(Request::Watch(HandleId(1))).unwrap_err();
    writer.write_all(b"x").unwrap();
    worker.server.collect_news(None);
    tree.write("work/file", "new");
    worker.server.serve().unwrap();
    worker.receive();
    let readable = Event::Handle(HandleId(1), News::Readable);
    assert_eq!(worker.events, [Changed, readable]);
}

#[test]
fn a_write_to_an_inherited_stream_is_foreign() {
    let tree = Tree::default();
    let log = File::create(tree.path("work/log")).unwrap();
    let mut worker = Worker::with_streams(tree.view(), vec![log.into()]);
    assert!(worker.stat("/work/log").unwrap().is_watched);
    worker.write(HandleId(1), Position::Current, b"x");
    assert_eq!(worker.news(), [Changed]);
}

#[test]
fn a_handle_is_watched_while_its_name_is() {
    let (tree, mut worker) = start();
    let handle = worker.open("/work/file", WRITE).unwrap();
    let lock = |kind| Request::Lock {
        handle,
        action: Locking::File(kind),
    };
    worker.call(rename("/work/file", "/work/dir/a")).unwrap();
    for request in [flush(handle), lock(Some(LockKind::Shared))] {
        assert!(worker.attributes(request).unwrap().is_watched);
    }
    assert_eq!(worker.call(lock(None)), Ok(Reply::Done));

    fs::rename(tree.path("work/dir/a"), tree.path("outside/a")).unwrap();
    tree.write("work/dir/a", "another");
    assert!(!is_watched(&mut worker, handle));
    assert_eq!(worker.call(flush(handle)), Ok(Reply::Done));
}

#[test]
fn a_directory_that_is_made_again_is_watched_again() {
    let (tree, mut worker) = start();
    for _ in 0..3 {
        tree.write("other/new/file", "");
        assert!(worker.stat("/other/new/file").unwrap().is_watched);
        worker.stat("/other/new/file").unwrap();
        worker.news();
        tree.write("other/new/file", "changed");
        assert_eq!(worker.news(), [Changed]);
        fs::remove_dir_all(tree.path("other/new")).unwrap();
    }
}

#[test]
fn a_peers_data_follows_the_change_whole() {
    let ((tree, mut worker), (ours, mut theirs)) = (start(), UnixStream::pair().unwrap());
    worker.server.introduce(ours.into());
    worker.stat("/work/file").unwrap();
    assert_eq!(worker.news(), [Event::Visitor(HandleId(1))]);
    theirs.write_all(b"done").unwrap();
    worker.server.collect_news(None);
    tree.write("work/file", "new");
    worker.server.serve().unwrap();
    worker.receive();
    let data = Event::Handle(HandleId(1), News::Data);
    assert_eq!(worker.events, [Changed, data]);
    assert_eq!(worker.data, b"done");
}

#[test]
fn watching_goes_on_after_an_overflow() {
    let (tree, mut worker) = start();
    let handle = worker.open("/work/dir/file", READ).unwrap();
    let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let mut files = ["work/a", "work/b"].map(|it| File::create(tree.path(it)).unwrap());
    // Two alike in a row would be merged.
    (0..=limit.trim().parse().unwrap()).for_each(|n: usize| files[n % 2].write_all(b"x").unwrap());
    assert_eq!(worker.news(), [Changed]);
    while has_news(&worker) {
        worker.news();
    }
    assert!(is_watched(&mut worker, handle));
    assert_eq!(worker.news(), []);
    tree.write("work/dir/file", "new");
    assert_eq!(worker.news(), [Changed]);
}
