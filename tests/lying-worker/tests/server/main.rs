//! A server with a view, against a worker that has been taken over.

mod ahead;
mod floods;
mod handles;
mod machine;
mod paths;
mod policy;
mod protected;
mod watches;

use vmpl_lying_worker::{Result, Tree, Worker, fuzz};
use vmpl_outside::{
    Change, Durability, HandleId, Listed, NewNode, OpenFlags, RenameMode, Reply, Request, Target,
};

const READ: OpenFlags = OpenFlags::READ;
const WRITE: OpenFlags = OpenFlags::WRITE;
const CREATE: OpenFlags = OpenFlags::WRITE.union(OpenFlags::CREATE);

fn start() -> (Tree, Worker) {
    let tree = Tree::default();
    let worker = Worker::new(tree.view());
    (tree, worker)
}

fn at(path: &str) -> Target<'_> {
    Target::Path(path.as_bytes())
}

fn make<'a>(path: &'a str, node: NewNode<'a>) -> Request<'a> {
    let path = path.as_bytes();
    Request::Make { path, node }
}

fn mkdir(path: &str) -> Request<'_> {
    make(path, NewNode::Directory(0o755))
}

fn link<'a>(old: &'a str, new: &'a str) -> Request<'a> {
    make(new, NewNode::Link(at(old)))
}

fn remove(path: &str, is_directory: bool) -> Request<'_> {
    let path = path.as_bytes();
    Request::Remove { path, is_directory }
}

fn rename<'a>(from: &'a str, to: &'a str) -> Request<'a> {
    Request::Rename {
        from: from.as_bytes(),
        to: to.as_bytes(),
        mode: RenameMode::Replace,
    }
}

fn chmod(target: Target) -> Request {
    Request::Change(target, Change::Mode(0o6777))
}

/// The ways to change a file, or its name, without opening it.
fn changes_of(path: &str) -> [Request<'_>; 5] {
    [
        chmod(at(path)),
        remove(path, false),
        link(path, "/work/new"),
        rename(path, "/work/new"),
        rename("/work/file", path),
    ]
}

fn flush(handle: HandleId) -> Request<'static> {
    let durability = Durability::None;
    Request::Flush { handle, durability }
}

fn list(worker: &mut Worker, handle: HandleId) -> Result<Vec<String>> {
    let restart = true;
    assert_eq!(worker.call(Request::List { handle, restart })?, Reply::Done);
    let (mut rest, mut names) = (&worker.payload[..], Vec::new());
    while let Ok((entry, after)) = postcard::take_from_bytes::<Listed>(rest) {
        names.push(String::from_utf8_lossy(entry.name).into());
        rest = after;
    }
    names.sort();
    Ok(names)
}

#[test]
fn random_requests_do_no_harm() {
    let granted: usize = fuzz::seeds(100).map(|it| fuzz::run(&it)).sum();
    assert!(granted > 1500, "only {granted} requests got anywhere");
}
