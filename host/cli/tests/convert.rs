//! `vmpl enclave encrypt` and `decrypt`.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const KEY: &str = "a key of more than sixteen bytes\n";

/// Holds `key`, and `plain` with one file.
struct Place(TempDir);

impl Place {
    fn new() -> Self {
        let place = Self(TempDir::new().unwrap());
        fs::create_dir(place.path("plain")).unwrap();
        place.write("key", KEY);
        place.write("plain/note", "hello");
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    fn chmod(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).unwrap();
    }

    fn stat(&self, name: &str) -> fs::Metadata {
        fs::symlink_metadata(self.path(name)).unwrap()
    }

    fn names(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).unwrap();
        let names = entries.map(|it| it.unwrap().file_name().into_string().unwrap());
        let mut names = Vec::from_iter(names);
        names.sort();
        names
    }

    fn command(&self, line: &str) -> Command {
        let mut vmpl = Command::new(env!("CARGO_BIN_EXE_vmpl"));
        vmpl.arg("enclave").args(line.split(' '));
        vmpl.arg("--key-file=key").current_dir(self.0.path());
        vmpl
    }

    fn run(&self, line: &str) {
        let output = self.command(line).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    fn fail(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        assert_eq!(output.status.code(), Some(125), "{line}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// It must fail with one line, and leave nothing behind.
    fn refuses(&self, line: &str, reason: &str) {
        let before = self.names(".");
        let message = self.fail(line);
        assert!(message.contains(reason), "{line}: {message}");
        assert_eq!(message.lines().count(), 1, "{message}");
        assert_eq!(self.names("."), before);
    }
}

fn assert_same(a: &Path, b: &Path) {
    let [first, second] = [a, b].map(|it| fs::symlink_metadata(it).unwrap());
    let facts = |it: &fs::Metadata| (it.mode(), it.nlink(), it.modified().unwrap());
    assert_eq!(facts(&first), facts(&second), "{}", a.display());
    assert_eq!(fs::read_link(a).ok(), fs::read_link(b).ok());
    if first.is_file() {
        assert!(fs::read(a).unwrap() == fs::read(b).unwrap());
    } else if first.is_dir() {
        let [ours, theirs] = [a, b].map(|it| fs::read_dir(it).unwrap().count());
        assert_eq!(ours, theirs);
        for name in fs::read_dir(a).unwrap().map(|it| it.unwrap().file_name()) {
            assert_same(&a.join(&name), &b.join(&name));
        }
    }
}

#[test]
fn a_tree_comes_back_as_it_was() {
    let place = Place::new();
    fs::create_dir_all(place.path("plain/closed/empty")).unwrap();
    for size in [0_u32, 1, 4096, 4097, 1_300_000] {
        let bytes = Vec::from_iter((0..size).map(|it| (it % 251) as u8));
        place.write(&format!("plain/closed/{size}"), bytes);
    }
    fs::write(place.path("plain").join(OsStr::from_bytes(b"\xff\n")), "x").unwrap();
    fs::hard_link(place.path("plain/note"), place.path("plain/closed/again")).unwrap();
    symlink("../nowhere", place.path("plain/link")).unwrap();
    mknodat(CWD, place.path("plain/fifo"), FileType::Fifo, Mode::RUSR, 0).unwrap();
    UnixListener::bind(place.path("plain/socket")).unwrap();
    let note = File::open(place.path("plain/note")).unwrap();
    note.set_modified(UNIX_EPOCH - Duration::new(5, 7)).unwrap();
    place.chmod("plain/note", 0o404);
    place.chmod("plain/closed", 0o1550);

    place.run("encrypt plain data");
    assert_eq!(place.names("data"), ["store"]);
    place.run("decrypt data/ out/");
    assert_same(&place.path("plain"), &place.path("out"));
    assert_eq!(place.names("."), ["data", "key", "out", "plain"]);
    place.chmod("plain/closed", 0o700);
    place.chmod("out/closed", 0o700);
}

#[test]
fn holes_take_no_room() {
    let place = Place::new();
    let file = File::create(place.path("plain/sparse")).unwrap();
    file.write_all_at(b"middle", (1 << 39) - 3).unwrap();
    file.set_len(1 << 40).unwrap();
    place.run("encrypt plain data");
    place.run("decrypt data out");
    let sparse = place.stat("out/sparse");
    assert!(place.stat("data/store").len() < 1 << 20);
    assert!(sparse.len() == 1 << 40 && sparse.blocks() < 2048);
    let (file, mut bytes) = (File::open(place.path("out/sparse")).unwrap(), [1; 8]);
    file.read_exact_at(&mut bytes, (1 << 39) - 4).unwrap();
    assert_eq!(&bytes, b"\0middle\0");
}

#[test]
fn an_empty_directory_is_filled_and_not_replaced() {
    let place = Place::new();
    for (name, line) in [("data", "encrypt plain data"), ("out", "decrypt data out")] {
        fs::create_dir(place.path(name)).unwrap();
        place.chmod(name, 0o710);
        let before = place.stat(name);
        place.run(line);
        let after = place.stat(name);
        assert_eq!((after.ino(), after.mode()), (before.ino(), before.mode()));
    }
    assert_eq!(place.names("data"), ["store"]);
    assert_eq!(place.names("out"), ["note"]);
}

#[test]
fn decrypting_sets_no_id_bit_and_follows_no_link() {
    let place = Place::new();
    place.chmod("plain/note", 0o6755);
    place.chmod("key", 0o600);
    symlink(place.path("key"), place.path("plain/link")).unwrap();
    let modified = place.stat("key").modified().unwrap();
    place.run("encrypt plain data");
    place.run("decrypt data out");
    assert_eq!(place.stat("out/note").mode() & 0o7777, 0o755);
    assert_eq!(place.stat("key").mode() & 0o7777, 0o600);
    assert_eq!(place.stat("key").modified().unwrap(), modified);
}

#[test]
fn bad_places_and_keys_are_refused() {
    let place = Place::new();
    place.run("encrypt plain data");
    symlink("plain", place.path("alias")).unwrap();
    symlink("nowhere", place.path("dangling")).unwrap();
    place.refuses("encrypt plain data", "data is not empty");
    place.refuses("decrypt data plain", "plain is not empty");
    place.refuses("encrypt plain key", "cannot write to key");
    place.refuses("encrypt plain dangling", "cannot write to dangling");
    place.refuses("encrypt plain no/such", "cannot write to no/such");
    place.refuses("encrypt plain alias/new", "lies inside plain");
    place.refuses("decrypt data data/new", "lies inside data");
    place.refuses("encrypt key new", "key is not a directory");
    place.refuses("encrypt missing new", "cannot read missing");
    place.refuses("decrypt plain new", "cannot read plain/store");
    mknodat(
        CWD,
        place.path("plain/store"),
        FileType::Fifo,
        Mode::RUSR,
        0,
    )
    .unwrap();
    place.refuses("decrypt plain new", "not a regular file");

    let store = File::open(place.path("data/store")).unwrap();
    store.lock().unwrap();
    place.refuses("decrypt data new", "data is in use");
    store.unlock().unwrap();

    place.write("key", KEY.trim());
    place.refuses("decrypt data new", "key is not the key of data");
    place.write("key", "short");
    place.refuses("encrypt plain new", "has 5 bytes, and needs at least 16");
    place.write("key", vec![0; (1 << 20) + 1]);
    place.refuses("encrypt plain new", "more than 1 MiB");
    place.write("key", KEY);
    place.write("data/store", "");
    place.refuses("decrypt data new", "damaged");
}

#[test]
fn each_damaged_file_is_named_and_the_rest_can_be_salvaged() {
    let place = Place::new();
    place.write("plain/a", [1; 100 * 4096]);
    place.write("plain/b\n", [2; 100 * 4096]);
    place.run("encrypt plain data");
    let mut store = fs::read(place.path("data/store")).unwrap();
    store[50 * 4096] ^= 1;
    store[150 * 4096] ^= 1;
    place.write("data/store", store);

    let named = "vmpl: a is damaged\nvmpl: b\\u000a is damaged\n";
    assert!(place.fail("decrypt data out").starts_with(named));
    assert_eq!(place.names("."), ["data", "key", "plain"]);
    assert!(place.fail("decrypt data out --salvage").starts_with(named));
    assert_eq!(place.names("out"), ["note"]);
}

#[test]
fn a_signal_leaves_nothing_behind() {
    let place = Place::new();
    place.write("plain/large", vec![1; 128 << 20]);
    let mut child = place.command("encrypt plain data").spawn().unwrap();
    while place.names(".").len() == 2 {
        assert!(child.try_wait().unwrap().is_none());
    }
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
    assert_eq!(place.names("."), ["key", "plain"]);
}
