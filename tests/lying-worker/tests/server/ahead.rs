use std::collections::BTreeMap;
use std::fs;

use vmpl_outside::errno::*;
use vmpl_outside::{Attributes, MAX_SIBLINGS, Missing, Rules, Sibling, Stability};

use crate::*;

type Found = (usize, std::result::Result<Attributes, Missing>);
type Entries = BTreeMap<String, (Attributes, Vec<u8>)>;

fn look_up(worker: &mut Worker, known: &str, rest: &str) -> Result<Found> {
    let request = Request::Lookup {
        path: &[known, rest].concat().into_bytes(),
        known: known.len(),
        siblings: true,
    };
    match worker.call(request)? {
        Reply::Found { directories, next } => Ok((directories, next)),
        other => panic!("{other:?}"),
    }
}

fn siblings(worker: &mut Worker, path: &str) -> Option<(Attributes, Entries)> {
    let _ = look_up(worker, "/", &path[1..]).unwrap();
    let listing = worker.payload.splitn(2, |&it| it == 0).nth(1)?;
    let (directory, mut rest) = postcard::take_from_bytes(listing).unwrap();
    let mut entries = Entries::new();
    while !rest.is_empty() {
        let (it, after) = postcard::take_from_bytes::<Sibling>(rest).unwrap();
        let name = String::from_utf8_lossy(it.name).into();
        assert!(
            entries
                .insert(name, (it.attributes, it.text.into()))
                .is_none()
        );
        rest = after;
    }
    Some((directory, entries))
}

#[test]
fn a_lookup_counts_directories_across_roots() {
    let (_tree, mut worker) = start();
    for (known, rest, count, last) in [
        ("/", "work", 0, Ok("/work")),
        ("/", "work/ro/file", 2, Ok("/work/ro/file")),
        ("/work", "/ro", 0, Ok("/work/ro")),
        ("/work", "/dir/file", 1, Ok("/work/dir/file")),
        ("/", "work/out/file", 1, Ok("/work/out")),
        ("/", "work/file/more", 1, Ok("/work/file")),
        ("/", "work/dir/none/more", 2, Err(ENOENT)),
        ("/", "system/hidden/file", 1, Err(ENOENT)),
        ("/work/gone", "/file", 0, Err(ENOENT)),
        ("/work/out", "/file", 0, Err(ENOTDIR)),
    ] {
        let (directories, next) = look_up(&mut worker, known, rest).unwrap();
        let next = next.map(|it| it.inode).map_err(|it| it.errno);
        let last = last.map(|it| worker.stat(it).unwrap().inode);
        assert_eq!((directories, next), (count, last), "{known} {rest}");
    }
    assert_eq!(look_up(&mut worker, "/wo", "rk/file"), Err(EINVAL));
    assert_eq!(look_up(&mut worker, "/work", ""), Err(EINVAL));
    let mut missing = |path| look_up(&mut worker, "/", path).unwrap().1.unwrap_err();
    assert!(missing("work/dir/none").is_watched);
    assert_eq!(missing("system/none").stability, Stability::Static);
}

#[test]
fn siblings_are_what_lookups_would_find() {
    let (tree, mut worker) = start();
    let (directory, entries) = siblings(&mut worker, "/work/none").unwrap();
    assert_eq!(directory.inode, worker.stat("/work").unwrap().inode);
    assert_eq!(entries.len(), tree.path("work").read_dir().unwrap().count());
    assert_eq!(entries["out"].1, b"../outside");
    assert!(entries["file"].0.is_watched && !entries["dir"].0.is_watched);

    let (_, entries) = siblings(&mut worker, "/system/file").unwrap();
    assert_eq!(Vec::from_iter(entries.keys()), ["dir", "file"]);
    let (_, entries) = siblings(&mut worker, "/other").unwrap();
    for (name, (attributes, _)) in entries {
        let alone = worker.stat(&format!("/{name}")).unwrap();
        assert_eq!(attributes.inode, alone.inode);
    }
}

#[test]
fn siblings_are_absent_where_they_may_not_be_listed_or_do_not_fit() {
    let (tree, mut worker) = start();
    assert_eq!(siblings(&mut worker, "/work/keys/denied/file"), None);
    (1..MAX_SIBLINGS).for_each(|n| tree.write(&format!("other/{n}"), ""));
    let (_, entries) = siblings(&mut worker, "/other/file").unwrap();
    assert_eq!(entries.len(), MAX_SIBLINGS);
    tree.write("other/more", "");
    assert_eq!(siblings(&mut worker, "/other/file"), None);
    fs::remove_file(tree.path("other/more")).unwrap();
    assert_eq!(siblings(&mut worker, "/other/file"), None);
    (0..400).for_each(|n| tree.write(&format!("work/dir/{n:0250}"), ""));
    assert_eq!(siblings(&mut worker, "/work/dir/file"), None);

    let mut view = tree.view();
    view.rules.push(Rules {
        files: Some(Vec::new()),
        ..Rules::default()
    });
    assert_eq!(siblings(&mut Worker::new(view), "/system/file"), None);
}
