use std::fs::File;

use rustix::process::{Resource, getrlimit, setrlimit};
use vmpl_outside::errno::*;
use vmpl_outside::{Event, Locking, News, Position, SEND_WINDOW};
use vmpl_server::Access;
use vmpl_server::limits::*;

use crate::*;

fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
}

#[test]
fn handles_are_bounded() {
    raise_descriptor_limit();
    let (_tree, mut worker) = start();
    let opened = std::iter::repeat_with(|| worker.open("/work/file", READ));
    let opened = Vec::from_iter(opened.take(MAX_HANDLES + 1).map_while(Result::ok));
    assert_eq!(opened.len(), MAX_HANDLES);
    assert_eq!(worker.open("/work/new", CREATE), Err(EMFILE));
    let (handle, reset) = (opened[0], false);
    worker.call(Request::Close { handle, reset }).unwrap();
    worker.open("/work/file", READ).unwrap();
}

#[test]
fn unfinished_listings_are_bounded() {
    let (tree, mut worker) = start();
    (0..300).for_each(|n| tree.write(&format!("other/{n:0250}"), ""));
    for count in 0..=MAX_LISTINGS {
        let handle = worker.open("/other", READ).unwrap();
        let error = list(&mut worker, handle).err();
        assert_eq!(error, (count == MAX_LISTINGS).then_some(EMFILE));
    }
}

#[test]
fn queued_output_is_bounded() {
    raise_descriptor_limit();
    let (_tree, mut worker) = start();
    (worker.call(make("/work/fifo", NewNode::Plain(0o010_600)))).unwrap();
    let mut queued = 0;
    while !(worker.events.iter()).any(|it| matches!(it, Event::Handle(_, News::Failed(ENOBUFS)))) {
        assert!(queued <= MAX_QUEUED);
        let handle = worker.open("/work/fifo", READ | WRITE).unwrap();
        (0..4).for_each(|_| worker.write(handle, Position::Stream, &[0; SEND_WINDOW / 4]));
        queued += SEND_WINDOW;
    }
    assert!(queued > MAX_QUEUED / 2);
}

#[test]
fn unread_events_are_bounded() {
    let (tree, pipe) = (Tree::default(), std::io::pipe().unwrap());
    let mut worker = Worker::with_streams(tree.view(), vec![pipe.0.into()]);
    // Each failed write is an event, once the last has been asked about.
    let (handle, at) = (HandleId(1), Position::Stream);
    let flood = (0..2 * MAX_EVENTS).try_for_each(|_| {
        worker.send(None, Request::Write { handle, at }, b"x")?;
        worker.send(None, flush(handle), &[])
    });
    assert!(flood.unwrap_err().to_string().contains("reads nothing"));
}

#[test]
fn the_hashes_of_claimed_pages_are_bounded() {
    // A hole in memory can be read without filling a cache.
    let (tree, memory) = (Tree::default(), tempfile::tempdir_in("/dev/shm").unwrap());
    let mut view = tree.view();
    let source = memory.path().to_str().unwrap();
    view.roots
        .push(tree.root("/work", source, Access::ReadWrite));
    let mut worker = Worker::new(view);
    let file = File::create(memory.path().join("sparse")).unwrap();
    file.set_len(MAX_CLAIMED_PAGES as u64 * 4096 * 2).unwrap();
    let (handle, action) = (worker.open("/work/sparse", READ).unwrap(), Locking::Claim);
    worker.call(Request::Lock { handle, action }).unwrap();
    let failure = (0..=MAX_CLAIMED_PAGES).find_map(|page| {
        let (offset, len) = (Some(page as u64 * 4096), 1);
        let error = worker
            .call(Request::Read {
                handle,
                offset,
                len,
            })
            .err();
        error.map(|it| (page, it))
    });
    assert_eq!(failure, Some((MAX_CLAIMED_PAGES, ENOMEM)));
}

#[test]
fn watches_are_bounded() {
    let (tree, mut worker) = start();
    let watched = (0..MAX_WATCHES + 10).filter(|n| {
        std::fs::create_dir(tree.path(&format!("other/{n}"))).unwrap();
        worker.stat(&format!("/other/{n}")).unwrap().is_watched
    });
    assert!((1..MAX_WATCHES).contains(&watched.count()));
}
