use std::fs;

use vmpl_outside::errno::*;

use crate::*;

#[test]
fn protected_paths_cannot_be_changed_moved_or_made() {
    let (tree, mut worker) = start();
    let before = tree.guarded();
    for path in [
        "/work/way/policy",
        "/work/.git/config",
        "/work/dir/clone/.git/config",
    ] {
        worker.open(path, READ).unwrap();
        assert_eq!(worker.open(path, WRITE), Err(EROFS), "{path}");
        for request in changes_of(path) {
            assert_eq!(worker.call(request.clone()), Err(EROFS), "{request:?}");
        }
    }
    for path in [
        "/work/way/missing",
        "/work/.git/hooks",
        "/work/dir/.git",
        "/work/HEAD",
    ] {
        assert_eq!(worker.open(path, CREATE), Err(EROFS), "{path}");
        for request in [
            mkdir(path),
            link("/work/file", path),
            rename("/work/file", path),
        ] {
            assert_eq!(worker.call(request.clone()), Err(EROFS), "{request:?}");
        }
    }
    for path in ["/work/way", "/work/.git", "/work/dir/clone"] {
        assert_eq!(worker.call(rename(path, "/work/new")), Err(EROFS), "{path}");
    }
    assert_eq!(tree.guarded(), before);
    worker.open("/work/way/free", CREATE).unwrap();
}

#[test]
fn another_link_of_a_protected_file_cannot_be_written() {
    let (_tree, mut worker) = start();
    assert_eq!(worker.open("/work/twin", WRITE), Err(EROFS));

    // Nor can it through a handle, once nothing shows that there was such a link.
    let (tree, mut worker) = start();
    fs::hard_link(tree.path("work/.git/config"), tree.path("work/alias")).unwrap();
    let handle = Target::Handle(worker.open("/work/alias", READ).unwrap());
    worker.call(remove("/work/alias", false)).unwrap();
    assert_eq!(worker.open_target(handle, WRITE), Err(EROFS));
    assert_eq!(worker.call(chmod(handle)), Err(EROFS));
}

#[test]
fn a_repository_of_the_workers_own_is_free_but_enters_no_work_tree() {
    let tree = Tree::default();
    tree.write("other/tree/.git/config", "");
    tree.write("other/bare/HEAD", "");
    let mut worker = Worker::new(tree.view());
    for path in ["/other/own", "/other/own/.git"] {
        worker.call(mkdir(path)).unwrap();
    }
    worker.open("/other/own/.git/config", CREATE).unwrap();
    let into_tree = rename("/other/own", "/other/tree/own");
    assert_eq!(worker.call(into_tree), Err(EXDEV));
    assert_eq!(worker.open("/other/bare/config", CREATE), Err(EROFS));

    let mut view = tree.view();
    view.named.insert(tree.path("other"));
    (Worker::new(view).open("/other/bare/config", CREATE)).unwrap();
}

#[test]
fn hidden_entries_cannot_be_found() {
    let (_tree, mut worker) = start();
    assert_eq!(worker.stat("/system/hidden"), Err(ENOENT));
    assert_eq!(worker.open("/system/hidden/file", READ), Err(ENOENT));
    let directory = worker.open("/system", READ).unwrap();
    assert_eq!(list(&mut worker, directory).unwrap(), ["dir", "file"]);
}
