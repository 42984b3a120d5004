use std::fs;

use vmpl_outside::errno::*;
use vmpl_outside::{Grant, Position, Rules, Span};
use vmpl_server::View;

use crate::*;

fn grant(path: &str, rights: &str) -> Grant {
    Grant {
        path: path.into(),
        made_from: rights.contains('c').then_some("/other/".len()),
        write: rights.contains('w'),
        execute: rights.contains('x'),
    }
}

fn under(tree: &Tree, grants: &[Grant]) -> Worker {
    let mut view = tree.view();
    view.rules.push(Rules {
        files: Some(grants.into()),
        ..Rules::default()
    });
    Worker::new(view)
}

#[test]
fn only_what_files_lists_is_allowed() {
    let tree = Tree::default();
    let mut worker = under(&tree, &[grant("/work/dir", "r"), grant("/work/file", "w")]);
    worker.stat("/other/file").unwrap();
    assert_eq!(worker.open("/other/file", READ), Err(EACCES));
    assert_eq!(worker.open("/work", READ), Err(EACCES));
    worker.open("/work/file", WRITE).unwrap();
    assert_eq!(worker.call(remove("/work/file", false)), Err(EACCES));

    let handle = Target::Handle(worker.open("/work/dir/file", READ).unwrap());
    for target in [at("/work/dir/file"), handle] {
        for flags in [WRITE, READ | OpenFlags::TRUNCATE, OpenFlags::EXECUTE] {
            assert_eq!(worker.open_target(target, flags), Err(EACCES));
        }
        assert_eq!(worker.call(chmod(target)), Err(EACCES));
    }
    for flags in [CREATE, READ | OpenFlags::CREATE] {
        assert_eq!(worker.open("/work/dir/new", flags), Err(EACCES));
    }
    let unnamed = WRITE | OpenFlags::UNNAMED;
    assert_eq!(worker.open("/work/dir", unnamed), Err(EACCES));
}

#[test]
fn create_gives_a_name_and_the_directories_on_its_way() {
    let tree = Tree::default();
    let grants = [grant("/other/cache/pip", "cw"), grant("/other/tmp.*", "cw")];
    let mut worker = under(&tree, &grants);
    worker.open("/other/tmp.1", CREATE).unwrap();
    for request in [
        make("/other/cache", NewNode::Symlink(b"file")),
        rename("/other/tmp.1", "/other/cache"),
        mkdir("/other/else"),
    ] {
        assert_eq!(worker.call(request.clone()), Err(EACCES), "{request:?}");
    }
    worker.call(mkdir("/other/cache")).unwrap();
    worker.call(mkdir("/other/cache/pip")).unwrap();
    worker.call(remove("/other/cache/pip", true)).unwrap();
    assert_eq!(worker.call(remove("/other/cache", true)), Err(EACCES));
}

#[test]
fn nothing_gains_a_right_by_a_new_name() {
    let tree = Tree::default();
    let grants = [
        grant("/work/file", "r"),
        grant("/work/dir", "w"),
        grant("/other", "w"),
        grant("/other/out/new/bin", "x"),
    ];
    let mut worker = under(&tree, &grants);
    assert_eq!(worker.call(link("/work/file", "/work/dir/a")), Err(EACCES));
    assert_eq!(
        worker.call(rename("/work/file", "/work/dir/a")),
        Err(EACCES)
    );
    for path in ["/other/out", "/other/staged"] {
        worker.call(mkdir(path)).unwrap();
    }
    let with_directory = rename("/other/staged", "/other/out/new");
    assert_eq!(worker.call(with_directory), Err(EXDEV));
    worker.call(mkdir("/other/out/new")).unwrap();
    for request in [link, rename].map(|it| it("/other/file", "/other/out/new/bin")) {
        assert_eq!(worker.call(request), Err(EXDEV));
    }
    worker.call(rename("/other/file", "/other/out/a")).unwrap();
}

#[test]
fn a_denied_path_is_closed_by_every_way() {
    let (tree, mut worker) = start();
    for path in ["/work/keys/denied", "/work/keys/denied/file", "/work/spare"] {
        worker.stat(path).unwrap();
        assert_eq!(worker.open(path, READ), Err(EACCES), "{path}");
        for request in changes_of(path) {
            assert_eq!(worker.call(request.clone()), Err(EACCES), "{request:?}");
        }
    }
    assert_eq!(worker.open("/work/keys/denied/new", CREATE), Err(EACCES));
    assert_eq!(worker.call(rename("/work/keys", "/work/new")), Err(EBUSY));

    fs::rename(tree.path("work/keys"), tree.path("work/moved")).unwrap();
    assert_eq!(worker.open("/work/moved/denied/file", READ), Err(EACCES));
    let elsewhere = make("/work/keys", NewNode::Symlink(b"dir"));
    assert_eq!(worker.call(elsewhere), Err(EBUSY));
    worker.call(mkdir("/work/keys")).unwrap();
    assert_eq!(worker.call(mkdir("/work/keys/denied")), Err(EACCES));
}

#[test]
fn what_would_pass_the_disk_limit_is_not_done() {
    type Pass = fn(&mut Worker, HandleId) -> Result<Reply>;
    let passes: [Pass; 5] = [
        |worker, file| {
            worker.write(file, Position::At(0), &[1; 91]);
            worker.call(flush(file))
        },
        |worker, file| {
            worker.write(file, Position::At(100), &[1]);
            worker.call(flush(file))
        },
        |worker, file| worker.call(Request::Change(Target::Handle(file), Change::Size(101))),
        |worker, file| {
            let (span, keep_size) = (Span { start: 0, end: 91 }, true);
            let change = Change::Allocate { span, keep_size };
            worker.call(Request::Change(Target::Handle(file), change))
        },
        |worker, _| worker.call(mkdir("/work/more")),
    ];
    for pass in passes {
        let tree = Tree::default();
        let view = View {
            disk: Some(4096 + 100),
            ..tree.view()
        };
        let stdout = fs::File::create(tree.path("stdout")).unwrap();
        let mut worker = Worker::with_streams(view, vec![stdout.into()]);
        worker.write(HandleId(1), Position::Current, &[0; 5000]);
        let file = worker.open("/work/new", CREATE).unwrap();
        worker.write(file, Position::End, &[0; 10]);
        assert!(!worker.server.is_over_disk());
        assert_eq!(pass(&mut worker, file), Err(EDQUOT));
        assert!(worker.server.is_over_disk() && !tree.path("work/more").exists());
        assert_eq!(fs::read(tree.path("work/new")).unwrap(), [0; 10]);
    }
}

#[test]
fn a_link_on_the_way_to_a_denied_path_stays() {
    let tree = Tree::default();
    std::os::unix::fs::symlink("../keys", tree.path("work/dir/keys")).unwrap();
    let mut view = tree.view();
    view.denied_links.insert("/work/dir/keys".into());
    let mut worker = Worker::new(view);
    for request in [
        remove("/work/dir/keys", false),
        rename("/work/file", "/work/dir/keys"),
        rename("/work/dir", "/work/new"),
    ] {
        assert_eq!(worker.call(request.clone()), Err(EBUSY), "{request:?}");
    }
}
