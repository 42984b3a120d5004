//! An encrypted directory behaves as a file system, and what was synced outlives the enclave.

use std::collections::BTreeMap;
use std::fs;

use vmpl_bundle::Encrypted;
use vmpl_channel::Receipt;

use crate::prelude::*;

const KEY: &[u8] = b"sixteen bytes or more";
const STORE: &str = "/data/store";

pub fn data(key: &str) -> Encrypted {
    Encrypted {
        path: b"/data".into(),
        from: b"data".into(),
        key: key.into(),
    }
}

fn waiting(store: Option<&[u8]>) -> Enclave {
    let mut bundle = Bundle::default();
    bundle.manifest.secrets = vec!["key".into()];
    bundle.manifest.encrypted = vec![data("key")];
    let setup = bundle.setup();
    store
        .into_iter()
        .fold(setup, |it, store| it.file(STORE, store))
        .start()
}

fn start(store: Option<&[u8]>) -> Enclave {
    let mut it = waiting(store);
    assert_eq!(it.provision(&[KEY]).0, Receipt::Accepted);
    it
}

/// What would be left if the enclave were killed now.
fn store(it: &Enclave) -> Vec<u8> {
    drop(it.outside());
    fs::read(it.host_path(STORE)).unwrap()
}

fn whole(it: &mut Enclave, path: &str) -> Result<Vec<u8>, Errno> {
    let (fd, mut bytes) = (it.open(path, O_RDONLY)?, Vec::new());
    loop {
        match it.receive(fd, 50_000)? {
            part if part.is_empty() => return it.call(close, &[fd]).map(|_| bytes),
            part => bytes.extend(part),
        }
    }
}

fn create(it: &mut Enclave, path: &str, bytes: &[u8]) -> u64 {
    let fd = it.open(path, O_RDWR | O_CREAT).unwrap();
    assert_eq!(it.send(fd, bytes), Ok(bytes.len() as u64));
    fd
}

/// Makes one random change, in the enclave and in `model`.
fn change(it: &mut Enclave, model: &mut BTreeMap<String, Vec<u8>>, random: &mut fastrand::Rng) {
    let [path, other] = [(); 2].map(|()| format!("/data/{}", random.u8(..4)));
    let fd = it.open(&path, O_RDWR | O_CREAT).unwrap();
    let file = model.entry(path.clone()).or_default();
    let mut amount = |most: usize| random.usize(1..most) & [!0, !4095][random.usize(..2)];
    let (offset, len) = (amount(1_200_000), amount(200_000).max(1));
    let bytes = vec![random.u8(1..); len];
    match random.u8(..8) {
        0..4 => {
            let from = it.put(&bytes[..]);
            let written = it.call(pwrite64, &[fd, from, len as u64, offset as u64]);
            assert_eq!(written, Ok(len as u64));
            file.resize(file.len().max(offset + len), 0);
            file[offset..][..len].copy_from_slice(&bytes);
        }
        4 => {
            it.call(ftruncate, &[fd, offset as u64]).unwrap();
            file.resize(offset, 0);
        }
        5 if offset + len <= file.len() => {
            let size = file.len() as u64;
            let start = it
                .call(mmap, &[0, size, 3, MAP_SHARED.into(), fd, 0])
                .unwrap();
            // Making room unmaps a page that has just been mapped, and a processor would fault again.
            let mut attempts = (0..2).filter_map(|_| it.write(start + offset as u64, &bytes));
            attempts.next().unwrap();
            it.call(munmap, &[start, size]).unwrap();
            file[offset..][..len].copy_from_slice(&bytes);
        }
        6 => {
            let names = [it.text(&path), it.text(&other)];
            it.call(rename, &names).unwrap();
            let moved = model.remove(&path).unwrap();
            model.insert(other, moved);
        }
        _ => assert!(whole(it, &path).unwrap() == *file),
    }
    it.call(close, &[fd]).unwrap();
}

#[test]
fn random_changes_are_there_after_each_sync_and_none_that_came_later() {
    let (mut random, mut model) = (fastrand::Rng::with_seed(14), BTreeMap::new());
    let mut it = start(None);
    for _ in 0..8 {
        (0..30).for_each(|_| change(&mut it, &mut model, &mut random));
        let directory = it.open("/data", O_RDONLY).unwrap();
        it.call(fsync, &[directory]).unwrap();
        let mut lost = model.clone();
        (0..20).for_each(|_| change(&mut it, &mut lost, &mut random));
        it = start(Some(&store(&it)));
        for path in (0..4).map(|it| format!("/data/{it}")) {
            assert!(
                whole(&mut it, &path).ok() == model.get(&path).cloned(),
                "{path}"
            );
        }
    }
}

#[test]
fn names_links_and_modes_are_kept_and_hidden() {
    let it = &mut start(None);
    let [directory, file, second, soft] = [
        "/data/ledgers",
        "/data/ledgers/payroll",
        "/data/second",
        "/data/soft",
    ]
    .map(|p| it.text(p));
    it.call(mkdir, &[directory, 0o750]).unwrap();
    create(it, "/data/ledgers/payroll", b"confidential");
    it.call(link, &[file, second]).unwrap();
    it.call(symlink, &[file, soft]).unwrap();
    it.call(chmod, &[file, 0o640]).unwrap();
    create(it, "/data/gone", b"only open");
    let gone = it.text("/data/gone");
    it.call(unlink, &[gone]).unwrap();
    it.enter(exit_group, &[0]);
    assert_eq!(it.ending(), Some(Ending::Exited(0)));

    let seen = [store(it), it.outside().written.clone()].concat();
    for word in ["ledgers", "payroll", "confidential"].map(str::as_bytes) {
        assert!(!seen.windows(word.len()).any(|it| it == word));
        let listed = format!("{word:?}").replace(['[', ']'], "");
        assert!(!it.outside().requests.iter().any(|it| it.contains(&listed)));
    }
    let it = &mut start(Some(&store(it)));
    assert_eq!(whole(it, "/data/soft").unwrap(), b"confidential");
    assert_eq!(whole(it, "/data/gone"), Err(ENOENT));
    let (second, into) = (it.text("/data/second"), it.map(1));
    it.call(stat, &[second, into]).unwrap();
    let [_, _, links, mode_and_owner]: [u64; 4] = it.get(into);
    assert_eq!((links, mode_and_owner), (2, 1000 << 32 | 0o100640));
}

#[test]
fn a_change_that_nobody_syncs_is_committed_soon() {
    let it = &mut start(None);
    create(it, "/data/a", b"text");
    assert_eq!(whole(&mut start(Some(&store(it))), "/data/a"), Err(ENOENT));
    it.pass(2_100_000_000);
    assert_eq!(
        whole(&mut start(Some(&store(it))), "/data/a").unwrap(),
        b"text"
    );
}

#[test]
fn renaming_or_removing_a_synced_file_needs_no_further_sync() {
    let it = &mut start(None);
    let fd = create(it, "/data/a", b"text");
    it.call(fsync, &[fd]).unwrap();
    let names = [it.text("/data/a"), it.text("/data/b")];
    it.call(rename, &names).unwrap();
    let after_a_kill = |it: &Enclave| whole(&mut start(Some(&store(it))), "/data/b");
    assert_eq!(after_a_kill(it).unwrap(), b"text");
    it.call(unlink, &names[1..]).unwrap();
    assert_eq!(after_a_kill(it), Err(ENOENT));
}

#[test]
fn a_changed_block_gives_eio_and_a_notice_or_is_of_no_use() {
    let (it, text) = (&mut start(None), vec![b'x'; 20_000]);
    let fd = create(it, "/data/a", &text);
    it.call(fsync, &[fd]).unwrap();
    let (good, mut refused) = (store(it), 0);
    for at in (100..good.len()).step_by(4096) {
        let mut changed = good.clone();
        changed[at] ^= 1;
        let it = &mut start(Some(&changed));
        let result = whole(it, "/data/a");
        let is_told = it
            .outside()
            .requests
            .iter()
            .any(|it| it.contains("Damaged"));
        assert!(
            result == Ok(text.clone()) || result == Err(EIO) && is_told,
            "{at}"
        );
        refused += usize::from(result.is_err());
    }
    assert!(refused > text.len() / 4096, "{refused}");
}

#[test]
fn a_wrong_key_is_refused_and_the_right_one_then_works() {
    let good = store(&start(None));
    let it = &mut waiting(Some(&good));
    let receipt = it.provision(&[b"another key, as long"]).0;
    assert_eq!(receipt, Receipt::WrongKey("key".into()));
    assert_eq!(store(it), good);
    assert_eq!(it.provision(&[KEY]).0, Receipt::Accepted);
    create(it, "/data/a", b"text");
}

#[test]
fn a_write_that_fails_is_never_taken_for_stored() {
    let it = &mut start(None);
    let fd = create(it, "/data/a", b"old");
    it.call(fsync, &[fd]).unwrap();
    it.outside().breaks_writes = true;
    it.send(fd, b"new").unwrap();
    assert_eq!(it.call(fsync, &[fd]), Err(EIO));
    it.enter(exit_group, &[0]);
    assert_eq!(it.ending(), Some(Ending::Unsaved(EIO)));
    assert_eq!(
        whole(&mut start(Some(&store(it))), "/data/a").unwrap(),
        b"old"
    );
}

/// A store with `/data/a`, which has two blocks of index.
fn with_large_file() -> Vec<u8> {
    let it = &mut start(None);
    let fd = create(it, "/data/a", b"x");
    (0..8).for_each(|_| _ = it.send(fd, &[b'x'; 100_000]).unwrap());
    it.call(sync, &[]).unwrap();
    store(it)
}

#[test]
fn a_truncation_that_linux_disturbs_leaves_no_zeros_for_data() {
    let good = with_large_file();
    for honest in 0..4 {
        let it = &mut start(Some(&good));
        let (fd, mut reads) = (it.open("/data/a", O_RDWR).unwrap(), 0);
        it.outside().hook = Box::new(move |request, reply| {
            reads += usize::from(matches!(request, Request::Read { .. }));
            match reply.as_reply().filter(|_| reads == honest + 1) {
                Some((call, _)) => vec![Packet::reply(call, Err(EIO))],
                None => vec![reply],
            }
        });
        let result = it.call(ftruncate, &[fd, 0]);
        it.outside().hook = Box::new(|_, reply| vec![reply]);
        let left = whole(it, "/data/a").unwrap();
        assert_eq!(left.len(), result.map_or(800_001, |_| 0));
        assert!(left.iter().all(|&it| it == b'x'));
    }
}

#[test]
fn a_file_with_a_damaged_index_keeps_no_other_from_being_synced() {
    let (good, mut refused) = (with_large_file(), 0);
    // The index is written after the data.
    for at in (good.len() - 8 * 4096..good.len()).step_by(4096) {
        let mut changed = good.clone();
        changed[at] ^= 1;
        let it = &mut start(Some(&changed));
        if let Ok(fd) = it.open("/data/a", O_RDWR) {
            refused += usize::from(it.send(fd, &[0; 4096]) == Err(EIO));
            let other = create(it, "/data/b", b"text");
            assert_eq!(it.call(fsync, &[other]), Ok(0), "{at}");
        }
    }
    assert_ne!(refused, 0);
}
