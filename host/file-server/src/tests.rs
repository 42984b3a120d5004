//! Drives a [`Share`] as a guest's kernel would, an honest one or not.

use std::fs::{self, File};
use std::io::Result;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use rustix::fs::{AtFlags, OFlags, RenameFlags};
use rustix::io::Errno;
use virtiofsd::fuse::{ROOT_ID, SetattrIn, SetattrValid};
use vmpl_protection::{Paths, Protection};

use crate::host::{self, Name};
use crate::locks::{END, Kind, Lock};
use crate::nodes::Id;
use crate::owners::Owners;
use crate::share::{Access, New, Share};

const BUDGET: usize = 16;

/// A directory of the host.
struct Tree(tempfile::TempDir);

impl Tree {
    /// Each file holds its own path.
    fn with(files: &[&str]) -> Self {
        std::env::set_current_dir(host::DESCRIPTORS).unwrap();
        let tree = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|file| tree.add(file));
        tree
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn add(&self, file: &str) {
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        fs::write(self.path(file), file).unwrap();
    }

    fn paths(&self, names: &[&str]) -> Vec<PathBuf> {
        names.iter().map(|name| self.path(name)).collect()
    }

    fn serve(&self, access: Access, fill: impl FnOnce(&mut Paths)) -> Guest {
        let (root, mut paths) = (self.0.path(), Paths::default());
        paths.protect_git = true;
        fill(&mut paths);
        let protection = Protection::new(root, &paths);
        let (root, owners) = (host::open_root(root), Owners::of_caller(false));
        Guest(Share::new(root.unwrap(), access, protection, owners.unwrap(), BUDGET).unwrap())
    }

    fn writable(&self) -> Guest {
        self.serve(Access::ReadWrite, |_| ())
    }
}

struct Guest(Share);

impl Guest {
    fn node(&mut self, path: &str) -> Result<Id> {
        let mut names = path.split_terminator('/');
        names.try_fold(ROOT_ID, |parent, name| {
            Ok(self.0.look_up(parent, &Name::new(name.as_bytes())?)?.node)
        })
    }

    fn entry(&mut self, path: &str) -> (Id, Name) {
        let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
        (
            self.node(parent).unwrap(),
            Name::new(name.as_bytes()).unwrap(),
        )
    }

    fn new_file(&self, mode: u32) -> New {
        let Owners { uid, gid, .. } = self.0.owners;
        New { mode, uid, gid }
    }

    fn open(&mut self, path: &str, flags: OFlags) -> Result<Id> {
        let node = self.node(path)?;
        self.0.open(node, flags)
    }

    fn create(&mut self, path: &str, mode: u32) -> Result<Id> {
        let ((parent, name), new) = (self.entry(path), self.new_file(mode));
        Ok(self.0.create(parent, &name, OFlags::RDWR, new)?.1)
    }

    fn mkdir(&mut self, path: &str) -> Result<Id> {
        let ((parent, name), new) = (self.entry(path), self.new_file(0o755));
        Ok(self.0.make_directory(parent, &name, new)?.node)
    }

    fn chmod(&mut self, path: &str, mode: u32) -> Result<()> {
        let (node, valid) = (self.node(path)?, SetattrValid::MODE.bits());
        let new = SetattrIn {
            valid,
            mode,
            ..Default::default()
        };
        self.0.set_attributes(node, &new)
    }

    fn link(&mut self, old: &str, new: &str) -> Result<Id> {
        let (node, (parent, name)) = (self.node(old)?, self.entry(new));
        Ok(self.0.link(node, parent, &name)?.node)
    }

    fn unlink(&mut self, path: &str) -> Result<()> {
        let (parent, name) = self.entry(path);
        self.0.remove(parent, name, AtFlags::empty())
    }

    fn rename(&mut self, old: &str, new: &str, flags: RenameFlags) -> Result<()> {
        let (old, new) = (self.entry(old), self.entry(new));
        self.0.rename(old, new, flags)
    }

    fn mv(&mut self, old: &str, new: &str) -> Result<()> {
        self.rename(old, new, RenameFlags::empty())
    }

    fn read(&mut self, handle: Id) -> String {
        let mut bytes = [0; 100];
        let size = self.0.nodes.opened(handle).unwrap().read_at(&mut bytes, 0);
        String::from_utf8_lossy(&bytes[..size.unwrap()]).into()
    }

    fn contents(&mut self, node: Id) -> Result<String> {
        let handle = self.0.open(node, OFlags::RDONLY)?;
        let text = self.read(handle);
        self.0.release(handle).map(|()| text)
    }

    /// Opens so many other files that every descriptor that can be closed is.
    fn crowd_out(&mut self) {
        let directory = self.mkdir("crowd").unwrap();
        for number in 0..4 * BUDGET {
            self.create(&format!("crowd/{number}"), 0o644).unwrap();
        }
        self.0.nodes.forget(directory, 1);
    }

    fn lock(&mut self, handle: Id, owner: u64, kind: Kind, bytes: (u64, u64)) -> Result<()> {
        let bytes = bytes.0..=bytes.1;
        self.0.lock(handle, Lock { owner, kind, bytes }, false)
    }

    #[track_caller]
    fn cannot_change(&mut self, path: &str) {
        let node = self.node(path).unwrap();
        fails(self.open(path, OFlags::WRONLY), Errno::ROFS);
        fails(self.open(path, OFlags::TRUNC), Errno::ROFS);
        fails(self.chmod(path, 0o777), Errno::ROFS);
        fails(self.0.set_xattr(node, c"user.a", b"", 0), Errno::ROFS);
        fails(self.0.remove_xattr(node, c"user.a"), Errno::ROFS);
        fails(self.link(path, "another"), Errno::ROFS);
    }

    #[track_caller]
    fn cannot_move(&mut self, path: &str) {
        fails(self.unlink(path), Errno::ROFS);
        fails(self.mv(path, "aside"), Errno::ROFS);
        fails(self.mv("free", path), Errno::ROFS);
        fails(
            self.rename("free", path, RenameFlags::EXCHANGE),
            Errno::ROFS,
        );
    }
}

#[track_caller]
fn fails<T>(result: Result<T>, errno: Errno) {
    let found = result.err().and_then(|error| Errno::from_io_error(&error));
    assert_eq!(found, Some(errno));
}

#[test]
fn no_request_leads_out_of_the_share() {
    for name in ["", ".", "..", "a/b", "/etc"] {
        fails(Name::new(name.as_bytes()), Errno::INVAL);
    }
    let (tree, outside) = (Tree::with(&[]), Tree::with(&["secret"]));
    symlink(outside.path("secret"), tree.path("file")).unwrap();
    symlink(outside.path(""), tree.path("directory")).unwrap();
    let before = outside.path("secret").metadata().unwrap();
    let mut guest = tree.writable();
    fails(guest.node("directory/secret"), Errno::NOTDIR);
    fails(guest.create("directory/new", 0o644), Errno::NOTDIR);
    fails(guest.open("file", OFlags::RDONLY), Errno::ACCESS);
    fails(guest.create("file", 0o644), Errno::ACCESS);
    fails(guest.chmod("file", 0o777), Errno::OPNOTSUPP);
    let link = guest.node("file").unwrap();
    fails(guest.0.set_xattr(link, c"user.a", b"", 0), Errno::PERM);
    let mut change = |valid: SetattrValid| {
        let valid = valid.bits();
        guest.0.set_attributes(
            link,
            &SetattrIn {
                valid,
                ..Default::default()
            },
        )
    };
    fails(change(SetattrValid::SIZE), Errno::INVAL);
    change(SetattrValid::MTIME).unwrap();
    guest.link("file", "second").unwrap();
    assert_eq!(tree.path("second").symlink_metadata().unwrap().mtime(), 0);
    let state = |file: fs::Metadata| (file.mode(), file.mtime(), file.len(), file.nlink());
    assert_eq!(
        state(outside.path("secret").metadata().unwrap()),
        state(before)
    );
}

#[test]
fn the_kernels_own_file_systems_are_closed() {
    let _working_directory = Tree::with(&[]);
    let (root, owners) = (host::open_root("/".as_ref()), Owners::of_caller(false));
    let protection = Protection::new("/".as_ref(), &Paths::default());
    let share = Share::new(
        root.unwrap(),
        Access::ReadOnly,
        protection,
        owners.unwrap(),
        BUDGET,
    );
    let mut guest = Guest(share.unwrap());
    fails(guest.node("proc/self"), Errno::ACCESS);
    fails(guest.open("proc", OFlags::RDONLY), Errno::ACCESS);
    guest.open("usr", OFlags::RDONLY).unwrap();
}

#[test]
fn nothing_is_made_that_gives_rights() {
    let tree = Tree::with(&["old", "directory/file"]);
    let mut guest = tree.writable();
    guest.create("new", 0o6700).unwrap();
    guest.chmod("old", 0o6700).unwrap();
    guest.chmod("directory", 0o2700).unwrap();
    let mode = |name| tree.path(name).metadata().unwrap().permissions().mode() & 0o7777;
    assert_eq!(
        ["new", "old", "directory"].map(mode),
        [0o700, 0o700, 0o2700]
    );

    let ((parent, name), device) = (guest.entry("device"), guest.new_file(libc::S_IFCHR));
    fails(guest.0.make_node(parent, &name, device), Errno::PERM);
    fails(
        guest.rename("old", "new", RenameFlags::WHITEOUT),
        Errno::INVAL,
    );
    let node = guest.node("old").unwrap();
    for name in [
        c"security.capability",
        c"trusted.a",
        c"system.posix_acl_access",
    ] {
        fails(guest.0.set_xattr(node, name, b"", 0), Errno::OPNOTSUPP);
    }
}

#[test]
fn a_file_is_found_again_after_its_descriptor_was_closed() {
    let tree = Tree::with(&[
        "a/b/moved",
        "by host",
        "first",
        "left",
        "right",
        "gone",
        "replaced",
    ]);
    let mut guest = tree.writable();
    let paths = ["a/b/moved", "by host", "first", "left", "right"];
    let nodes = paths.map(|path| guest.node(path).unwrap());
    let replaced = guest.node("replaced").unwrap();
    let unlinked = guest.open("gone", OFlags::RDONLY).unwrap();
    guest.unlink("gone").unwrap();
    guest.mv("a", "z").unwrap();
    guest.link("first", "second").unwrap();
    guest.unlink("second").unwrap();
    guest
        .rename("left", "right", RenameFlags::EXCHANGE)
        .unwrap();
    guest.crowd_out();

    fs::rename(tree.path("by host"), tree.path("renamed")).unwrap();
    // Most file systems give the new file the same inode number.
    fs::remove_file(tree.path("replaced")).unwrap();
    tree.add("replaced");
    assert_eq!(nodes.map(|node| guest.contents(node).unwrap()), paths);
    assert_eq!(guest.read(unlinked), "gone");
    fails(guest.contents(replaced), Errno::STALE);
    assert_ne!(guest.node("replaced").unwrap(), replaced);
    assert_eq!(guest.node("z/b/moved").unwrap(), nodes[0]);
}

#[test]
fn open_files_and_their_locks_outlast_the_budget() {
    let tree = Tree::with(&["plain", "locked"]);
    let mut guest = tree.writable();
    let [plain, locked] = ["plain", "locked"].map(|path| guest.open(path, OFlags::RDWR).unwrap());
    guest.0.flock(locked, Kind::Write).unwrap();
    guest.crowd_out();
    guest.unlink("plain").unwrap();
    assert_eq!(guest.read(plain), "plain");
    let hosts = File::open(tree.path("locked")).unwrap();
    assert!(hosts.try_lock().is_err());
    guest.0.release(locked).unwrap();
    hosts.try_lock().unwrap();
}

#[test]
fn the_host_holds_the_union_of_a_guests_locks() {
    let tree = Tree::with(&["file"]);
    let (mut guest, mut other) = (tree.writable(), tree.writable());
    let reader = guest.open("file", OFlags::RDONLY).unwrap();
    let [writer, others] =
        [&mut guest, &mut other].map(|it| it.open("file", OFlags::RDWR).unwrap());
    guest.lock(reader, 1, Kind::Read, (0, 5)).unwrap();
    guest.lock(writer, 2, Kind::Read, (2, 3)).unwrap();
    fails(guest.lock(writer, 2, Kind::Write, (5, END)), Errno::AGAIN);
    guest.lock(writer, 2, Kind::Write, (6, END)).unwrap();
    guest.lock(writer, 2, Kind::Unlock, (7, 7)).unwrap();
    guest.lock(reader, 1, Kind::Unlock, (1, END)).unwrap();

    let mut seen = |byte| {
        let (owner, kind, bytes) = (1, Kind::Write, byte..=byte);
        match other
            .0
            .obstacle(others, &Lock { owner, kind, bytes })
            .unwrap()
        {
            None => '-',
            Some(lock) if lock.kind == Kind::Read => 'r',
            Some(_) => 'w',
        }
    };
    assert_eq!(
        String::from_iter((0..9).chain([END]).map(&mut seen)),
        "r-rr--w-ww"
    );
    guest.lock(reader, 1, Kind::Unlock, (0, END)).unwrap();
    guest.lock(writer, 2, Kind::Unlock, (0, END)).unwrap();
    other.lock(others, 1, Kind::Write, (0, END)).unwrap();
}

#[test]
fn one_side_at_a_time_shares_the_index_of_a_write_ahead_log() {
    let tree = Tree::with(&["db-shm"]);
    let mut guests = [Access::ReadWrite, Access::ReadOnly].map(|access| {
        let mut guest = tree.serve(access, |_| ());
        let handle = guest.open("db-shm", OFlags::RDONLY).unwrap();
        move |owner, kind| guest.lock(handle, owner, kind, (128, 128))
    });
    for (first, second) in [(0, 1), (1, 0)] {
        for owner in [1, 2] {
            guests[first](owner, Kind::Read).unwrap();
        }
        for owner in [1, 2] {
            fails(guests[second](1, Kind::Read), Errno::AGAIN);
            guests[first](owner, Kind::Unlock).unwrap();
        }
    }
}

#[test]
fn protected_paths_cannot_be_changed_moved_or_made() {
    let tree = Tree::with(&["free", "policy", "a/b/log", "a/other", "whole/below/file"]);
    symlink("free", tree.path("link")).unwrap();
    fs::hard_link(tree.path("policy"), tree.path("alias")).unwrap();
    fs::hard_link(tree.path("whole/below/file"), tree.path("a/alias")).unwrap();
    fs::hard_link(tree.path("free"), tree.path("free too")).unwrap();
    let protected = ["policy", "a/b/log", "whole", "link", "a/missing"];
    let mut guest = tree.serve(Access::ReadWrite, |paths| {
        paths.protect = tree.paths(&protected)
    });
    for path in [
        "alias",
        "a/alias",
        "policy",
        "a/b/log",
        "whole",
        "whole/below/file",
    ] {
        guest.cannot_change(path);
    }
    for path in ["a", "a/b", "whole/below/file"].iter().chain(&protected) {
        guest.cannot_move(path);
    }
    for path in ["a/missing", "a/MISSING", "whole/new", "policy"] {
        fails(guest.create(path, 0o644), Errno::ROFS);
        fails(guest.mkdir(path), Errno::ROFS);
        fails(guest.link("free", path), Errno::ROFS);
    }
    let (whole, new) = (guest.node("whole").unwrap(), guest.new_file(0o600));
    fails(
        guest.0.create_unnamed(whole, OFlags::RDWR, new),
        Errno::ROFS,
    );

    guest.open("policy", OFlags::RDONLY).unwrap();
    guest.open("free too", OFlags::RDWR).unwrap();
    guest.mv("a/other", "a/b/new").unwrap();
    guest.create("POLICY", 0o644).unwrap();
}

#[test]
fn only_the_guests_own_repositories_can_be_changed() {
    let tree = Tree::with(&["free", ".git/config", "deep/sub/.git", "deep/sub/source"]);
    fs::hard_link(tree.path(".git/config"), tree.path("alias")).unwrap();
    let mut guest = tree.writable();
    tree.add("later/.git/config");
    for path in [
        "alias",
        ".git",
        ".git/config",
        "deep/sub/.git",
        "later/.git/config",
    ] {
        guest.cannot_change(path);
    }
    for path in [".git", ".git/config", "deep/sub/.git"] {
        guest.cannot_move(path);
    }
    fails(guest.mv("deep/sub", "aside"), Errno::ROFS);
    fails(
        guest.rename("free", "later", RenameFlags::EXCHANGE),
        Errno::ROFS,
    );
    guest.open("deep/sub/source", OFlags::RDWR).unwrap();

    guest.mkdir("new").unwrap();
    guest.mkdir("new/.git").unwrap();
    guest.mv("new", "clone").unwrap();
    guest.create("clone/.git/config", 0o644).unwrap();
    guest.mv("free", "deep/.git").unwrap();
    guest.unlink("deep/.git").unwrap();
    tree.add("deep/.git");
    guest.cannot_change("deep/.git");
}

#[test]
fn no_repository_can_be_started_in_a_work_tree() {
    let tree = Tree::with(&["free", "project/src/main.c", "bare/HEAD"]);
    let serve = |path| tree.serve(Access::ReadWrite, |paths| paths.work_tree = vec![path]);
    fails(serve("/".into()).mkdir(".git"), Errno::ROFS);
    let mut guest = serve(tree.path("project"));
    guest.mkdir("project/src/new").unwrap();
    for path in ["project/HEAD", "project/src/.git", "project/src/new/HEAD"] {
        fails(guest.create(path, 0o644), Errno::ROFS);
        fails(guest.mkdir(path), Errno::ROFS);
        fails(guest.link("free", path), Errno::ROFS);
        fails(guest.mv("free", path), Errno::ROFS);
    }
    fails(guest.mv("bare", "project/bare"), Errno::XDEV);
    fails(
        guest.rename("project/src/main.c", "bare", RenameFlags::EXCHANGE),
        Errno::XDEV,
    );
    guest.mv("free", "project/src/head").unwrap();
    guest.mv("project/src", "project/source").unwrap();
    guest.mkdir("bare/.git").unwrap();
}

#[test]
fn a_protected_file_stays_so_when_its_other_link_is_gone() {
    let tree = Tree::with(&["free", ".git/a", ".git/b"]);
    let mut guest = tree.writable();
    let nodes = ["a", "b"].map(|name| {
        fs::hard_link(tree.path(".git").join(name), tree.path(name)).unwrap();
        guest.node(name).unwrap()
    });
    guest.unlink("a").unwrap();
    guest.mv("free", "b").unwrap();
    for node in nodes {
        fails(guest.0.open(node, OFlags::WRONLY), Errno::ROFS);
    }
}

#[test]
fn a_work_tree_is_known_by_its_git_and_a_head_in_it_gets_no_configuration() {
    let tree = Tree::with(&[
        "free",
        "a/.git/config",
        "a/src/config",
        "a/data/HEAD",
        "a/data/config",
    ]);
    let mut guest = tree.writable();
    fails(guest.mkdir("a/src/.git"), Errno::ROFS);
    fails(guest.create("a/data/commondir", 0o644), Errno::ROFS);
    guest.cannot_change("a/data/config");
    guest.open("a/src/config", OFlags::RDWR).unwrap();
}

#[test]
fn a_directory_that_only_seems_a_work_tree_gains_nothing() {
    let tree = Tree::with(&["team/group/project/.git/config", "other/.git/config"]);
    let mut guest = tree.writable();
    guest.mkdir("team/own").unwrap();
    guest.mkdir("team/own/.git").unwrap();
    // For a moment. A guest does the same by closing the directory to a server that is not root.
    tree.add("team/.git");
    guest.node("team").unwrap();
    fs::remove_file(tree.path("team/.git")).unwrap();

    fails(guest.mv("team/own", "other/tools"), Errno::XDEV);
    fails(
        guest.mv("team/own", "team/group/project/tools"),
        Errno::XDEV,
    );
    fails(guest.mv("team/group", "team/old"), Errno::ROFS);
    guest.mkdir("other/new").unwrap();
    guest.mv("other/new", "other/newer").unwrap();
}

#[test]
fn the_guests_own_git_stays_its_own_when_another_link_goes() {
    let tree = Tree::with(&[]);
    let mut guest = tree.writable();
    guest.create(".git", 0o644).unwrap();
    guest.link(".git", "twin").unwrap();
    guest.unlink("twin").unwrap();
    guest.unlink(".git").unwrap();
}

#[test]
fn a_repository_deep_in_a_share_keeps_its_path_and_its_hooks() {
    let tree = Tree::with(&[
        "free",
        "plain/deep/file",
        "team/one/.git",
        "team/one/.bare/HEAD",
        "team/one/.bare/hooks/pre-commit",
    ]);
    let mut guest = tree.writable();
    fails(
        guest.rename("team", "old", RenameFlags::empty()),
        Errno::ROFS,
    );
    guest.cannot_change("team/one/.bare/hooks/pre-commit");
    guest.rename("plain", "old", RenameFlags::empty()).unwrap();
}

#[test]
fn a_bare_repository_keeps_its_configuration_and_takes_new_objects() {
    let tree = Tree::with(&[
        "free",
        "all/store/HEAD",
        "all/store/config",
        "all/store/objects/a",
    ]);
    fs::hard_link(tree.path("all/store/config"), tree.path("twin")).unwrap();
    let mut guest = tree.serve(Access::ReadWrite, |paths| paths.protect_bare = true);
    for path in ["all/store/HEAD", "all/store/config"] {
        guest.cannot_change(path);
        guest.cannot_move(path);
    }
    fails(guest.mkdir("all/store/hooks"), Errno::ROFS);
    fails(guest.mkdir("all/store/.git"), Errno::ROFS);
    fails(guest.mv("free", "all/store/.git"), Errno::ROFS);
    fails(guest.open("twin", OFlags::WRONLY), Errno::ROFS);
    fails(guest.mv("all/store", "old"), Errno::ROFS);
    fails(guest.mv("all", "old"), Errno::ROFS);
    guest.create("all/store/objects/b", 0o644).unwrap();

    guest.mkdir("own").unwrap();
    guest.mv("free", "own/HEAD").unwrap();
    guest.create("own/config", 0o644).unwrap();
    guest.mv("own", "moved").unwrap();
}

#[test]
fn a_read_only_share_changes_nothing_and_can_hide_entries() {
    let tree = Tree::with(&["free", "etc/pip.conf", "etc/other"]);
    let mut guest = tree.serve(Access::ReadOnly, |paths| {
        paths.hide = tree.paths(&["etc/pip.conf"])
    });
    guest.cannot_change("etc/other");
    guest.cannot_move("etc/other");
    fails(guest.node("etc/pip.conf"), Errno::NOENT);
    let etc = guest.node("etc").unwrap();
    assert!(guest.0.hides(etc, b"pip.conf").unwrap());
    assert!(!guest.0.hides(etc, b"other").unwrap());
}

#[test]
fn a_share_can_show_only_some_paths() {
    let tree = Tree::with(&["key", "a/key", "a/out/old", "a/out/deep/file"]);
    let mut guest = tree.serve(Access::ReadWrite, |paths| {
        paths.only = tree.paths(&["a/out", "a/out/deep"])
    });
    for hidden in ["key", "a/key"] {
        fails(guest.node(hidden), Errno::NOENT);
    }
    fails(guest.create("a/new", 0o644), Errno::ROFS);
    guest.create("a/out/new", 0o644).unwrap();
    guest.node("a/out/old").unwrap();
    let a = guest.node("a").unwrap();
    assert!(guest.0.hides(a, b"key").unwrap());
    assert!(!guest.0.hides(a, b"out").unwrap());
}

#[test]
fn a_group_that_a_namespace_hides_is_left_to_the_host() {
    let mut stat = host::stat(File::open("/").unwrap()).unwrap();
    (stat.stx_uid, stat.stx_gid) = (65534, 65534);
    let mut shown = |groups: &[u32], mode| {
        let (uid, gid, groups, hidden) = (7, 8, groups.to_vec(), true);
        stat.stx_mode = mode;
        Owners {
            uid,
            gid,
            groups,
            hidden,
        }
        .shown(&stat)
    };
    assert_eq!(shown(&[9], 0o660), (0, 8));
    assert_eq!(shown(&[9], 0o644), (0, 0));
    assert_eq!(shown(&[], 0o660), (0, 0));
}
