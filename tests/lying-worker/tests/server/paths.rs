use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::mpsc::{self, TryRecvError};

use rustix::fs::{CWD, FileType, Mode, RenameFlags};
use vmpl_lying_worker::SECRET;
use vmpl_outside::errno::*;
use vmpl_outside::{NewTime, Position, Protocol, Time};
use vmpl_server::{Access, Root};

use crate::*;

#[test]
fn files_in_a_writable_root_work() {
    let (tree, mut worker) = start();
    worker.call(mkdir("/work/new")).unwrap();
    let file = worker.open("/work/new/a", CREATE).unwrap();
    worker.write(file, Position::At(0), b"text");
    worker.call(flush(file)).unwrap();
    worker.call(link("/work/new/a", "/work/new/b")).unwrap();
    worker.call(rename("/work/new", "/work/dir/old")).unwrap();
    worker.call(remove("/work/dir/old/a", false)).unwrap();
    assert_eq!(fs::read(tree.path("work/dir/old/b")).unwrap(), b"text");

    let flags = WRITE | OpenFlags::UNNAMED | OpenFlags::DIRECTORY;
    let unnamed = Target::Handle(worker.open("/work/dir/old", flags).unwrap());
    (worker.call(make("/work/dir/old/c", NewNode::Link(unnamed)))).unwrap();
    let directory = worker.open("/work/dir/old", READ).unwrap();
    assert_eq!(list(&mut worker, directory).unwrap(), ["b", "c"]);
}

#[test]
fn malformed_paths_and_links_on_the_way_lead_nowhere() {
    let (tree, mut worker) = start();
    let (before, long) = (tree.guarded(), "/a".repeat(2048));
    let real = tree.path("outside/file");
    for (path, errno) in [
        ("/work/../outside/file", EINVAL),
        ("/work/./file", EINVAL),
        ("/work//file", EINVAL),
        ("/work/dir/", EINVAL),
        ("/work/..", EINVAL),
        ("/work/file\0", EINVAL),
        ("work/file", EINVAL),
        ("", EINVAL),
        (&long, ENAMETOOLONG),
        ("/work/out/file", ELOOP),
        ("/work/file/file", ENOTDIR),
        ("/workfile/file", ENOENT),
        (real.to_str().unwrap(), ENOENT),
    ] {
        assert_eq!(worker.open(path, READ), Err(errno), "{path}");
        assert_eq!(worker.open(path, CREATE), Err(errno), "{path}");
        for request in [
            Request::Stat(at(path)),
            Request::Space(at(path)),
            chmod(at(path)),
            mkdir(path),
            remove(path, false),
            link(path, "/work/new"),
            rename(path, "/work/new"),
            rename("/work/file", path),
        ] {
            assert_eq!(worker.call(request.clone()), Err(errno), "{request:?}");
        }
    }
    assert_eq!(tree.guarded(), before);
}

#[test]
fn a_last_link_is_never_followed() {
    let (tree, mut worker) = start();
    let (before, target) = (tree.guarded(), at("/work/link"));
    assert_eq!(worker.open("/work/link", READ), Err(ELOOP));
    assert_eq!(worker.open("/work/link", CREATE), Err(ELOOP));
    assert_eq!(worker.call(chmod(target)), Err(EOPNOTSUPP));
    let times = Change::Times([NewTime::At(Time::default()); 2]);
    for change in [times, Change::Owner(Some(1), Some(1))] {
        worker.call(Request::Change(target, change)).unwrap();
    }
    worker.call(link("/work/link", "/work/copy")).unwrap();
    let copy = tree.path("work/copy").symlink_metadata().unwrap();
    assert!(copy.is_symlink() && copy.mtime() == 0);
    assert_eq!(tree.guarded(), before);

    // Were it followed, these would tell that its target is missing.
    fs::remove_file(tree.path("outside/file")).unwrap();
    worker.call(Request::Space(target)).unwrap();
    worker.call(Request::Access { target, rights: 0 }).unwrap();
    assert_eq!(worker.open("/work/link", CREATE), Err(ELOOP));
    assert!(!tree.path("outside/file").exists());
}

#[test]
fn renames_in_another_thread_lead_nowhere() {
    let (tree, mut worker) = start();
    let (tree, before, mut outcomes) = (&tree, tree.guarded(), [0; 2]);
    std::thread::scope(|scope| {
        // The thread ends when the sender is dropped, by a panic too.
        let (_sender, end) = mpsc::channel::<()>();
        scope.spawn(move || {
            while end.try_recv() == Err(TryRecvError::Empty) {
                for names in [["work/dir", "work/out"], ["work/file", "work/link"]] {
                    let [a, b] = names.map(|it| tree.path(it));
                    rustix::fs::renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE).unwrap();
                }
            }
        });
        for round in 0..1_000_000 {
            let path = ["/work/dir/file", "/work/file"][round % 2];
            let opened = worker.open(path, READ | CREATE);
            assert_ne!(worker.payload, SECRET.as_bytes());
            outcomes[usize::from(opened.is_ok())] += 1;
            if let Ok(handle) = opened {
                worker.write(handle, Position::At(0), b"x");
                let reset = false;
                let _ = worker.call(Request::Close { handle, reset });
            }
            let _ = worker.call(chmod(at(path)));
            let _ = worker.call(mkdir("/work/dir/new"));
            let _ = worker.call(remove("/work/dir/canary", false));
            if outcomes.iter().all(|&it| it >= 1000) {
                break;
            }
        }
    });
    assert!(outcomes.iter().all(|&it| it >= 1000), "{outcomes:?}");
    assert_eq!(tree.guarded(), before);
}

#[test]
fn a_read_only_root_stays_so() {
    let tree = Tree::default();
    let mut view = tree.view();
    view.roots
        .push(tree.root("/alias", "work", Access::ReadWrite));
    let (before, mut worker) = (tree.guarded(), Worker::new(view));
    for root in ["/system", "/work/ro", "/alias/ro"] {
        let [file, new] = ["file", "new"].map(|it| format!("{root}/{it}"));
        for flags in [WRITE, READ | OpenFlags::TRUNCATE] {
            assert_eq!(worker.open(&file, flags), Err(EROFS), "{root}");
        }
        assert_eq!(worker.open(&new, CREATE), Err(EROFS));
        assert_eq!(worker.open(root, WRITE | OpenFlags::UNNAMED), Err(EROFS));
        let handle = Target::Handle(worker.open(&file, READ).unwrap());
        assert_eq!(worker.open_target(handle, WRITE), Err(EROFS));
        for request in [
            chmod(handle),
            mkdir(&new),
            remove(&file, false),
            rename(&file, &new),
        ] {
            assert_eq!(worker.call(request.clone()), Err(EROFS), "{request:?}");
        }
        for request in [link(&file, "/work/new"), rename(&file, "/work/new")] {
            assert_eq!(worker.call(request.clone()), Err(EXDEV), "{request:?}");
        }
    }
    assert_eq!(worker.call(rename("/alias/ro", "/alias/rw")), Err(EROFS));
    assert_eq!(tree.guarded(), before);
}

#[test]
fn a_mount_point_shows_its_root_and_stays_in_place() {
    let tree = Tree::default();
    fs::create_dir_all(tree.path("other/way/point")).unwrap();
    let mut view = tree.view();
    (view.roots).push(tree.root("/other/way/point", "work/dir", Access::ReadWrite));
    let mut worker = Worker::new(view);
    let inode = tree.path("work/dir").metadata().unwrap().ino();
    assert_eq!(worker.stat("/other/way/point").unwrap().inode, inode);
    worker.call(mkdir("/other/new")).unwrap();
    for path in ["/other/way/point", "/other/way", "/other", "/"] {
        assert_eq!(worker.call(mkdir(path)), Err(EEXIST));
        for request in [
            remove(path, true),
            rename(path, "/other/new"),
            rename("/other/new", path),
        ] {
            assert_eq!(worker.call(request.clone()), Err(EBUSY), "{request:?}");
        }
    }
}

#[test]
fn no_program_becomes_or_stays_set_id() {
    let (tree, mut worker) = start();
    let before = tree.traps();
    worker.open("/work/a", CREATE).unwrap();
    (worker.call(make("/work/b", NewNode::Plain(0o106_755)))).unwrap();
    worker.call(chmod(at("/work/dir/file"))).unwrap();
    fs::set_permissions(tree.path("work/file"), fs::Permissions::from_mode(0o6755)).unwrap();
    let file = worker.open("/work/file", WRITE).unwrap();
    worker.write(file, Position::At(0), b"x");
    assert_eq!(tree.traps().len(), before.len());
}

#[test]
fn only_a_root_can_be_a_device() {
    let tree = Tree::default();
    let mut view = tree.view();
    view.roots.push(Root {
        path: "/null".into(),
        source: "/dev/null".into(),
        access: Access::ReadWrite,
    });
    let mut worker = Worker::new(view);
    worker.open("/null", CREATE).unwrap();
    let same_mode = Change::Mode(worker.stat("/null").unwrap().mode);
    let change = Request::Change(at("/null"), same_mode);
    assert_eq!(worker.call(change), Err(EPERM));
    let device = NewNode::Plain(0o020_666);
    assert_eq!(worker.call(make("/work/new", device)), Err(EPERM));
    // Anyone may make the device 0:0.
    let kind = FileType::CharacterDevice;
    rustix::fs::mknodat(CWD, tree.path("work/device"), kind, Mode::RWXU, 0).unwrap();
    assert_eq!(worker.open("/work/device", READ), Err(EACCES));
    assert_eq!(worker.call(chmod(at("/work/device"))), Err(EPERM));
}

#[test]
fn the_kernels_file_systems_are_closed_inside_a_root() {
    let mut worker = Worker::new(vmpl_server::View {
        roots: vec![Root {
            path: "/".into(),
            source: "/".into(),
            access: Access::Static,
        }],
        ..Default::default()
    });
    worker.stat("/proc").unwrap();
    assert_eq!(worker.open("/proc", READ), Err(EACCES));
    assert_eq!(worker.stat("/proc/version"), Err(EACCES));
}

#[test]
fn there_are_no_sockets_without_a_network() {
    let (is_v6, protocol) = (false, Protocol::Tcp);
    assert!(start().1.call(Request::Socket { is_v6, protocol }).is_err());
}
