//! An enemy's changes give an error or the right bytes, and never an older state.

use vmpl_crypto::{Cipher, derive_key, sha256};
use vmpl_store::Error;

use crate::*;

/// The file after each commit, and the last state.
fn history() -> (Vec<Vec<u8>>, Snapshot) {
    let mut store = create();
    let mut files = Vec::new();
    for step in WORKLOAD {
        step(&mut store).and_then(|()| store.commit()).unwrap();
        files.push(store.disk().bytes.clone());
    }
    (files, snapshot(&mut store).unwrap())
}

fn is_noticed(bytes: &[u8], right: &Snapshot) -> bool {
    let found = open(bytes).and_then(|mut store| snapshot(&mut store));
    assert!(found.as_ref() == Ok(right) || found == Err(Error::Damaged));
    found.is_err()
}

fn with_block(file: &[u8], number: usize, block: &[u8]) -> Vec<u8> {
    let mut file = file.to_vec();
    file[number * BLOCK..][..BLOCK].copy_from_slice(block);
    file
}

#[test]
fn every_change_of_a_block_in_use_is_noticed() {
    let (files, right) = history();
    let file = files.last().unwrap();
    let blocks = Vec::from_iter(file.chunks(BLOCK));
    let mut in_use = 0;
    for (number, block) in blocks.iter().enumerate() {
        let matters = is_noticed(&with_block(file, number, &[0; BLOCK]), &right);
        assert!(!matters || number >= 2, "one root is enough");
        in_use += usize::from(matters);
        for byte in [0, 8, 12, 44, 76, 108, 120, 136, BLOCK - 1] {
            let mut flipped = file.clone();
            flipped[number * BLOCK + byte] ^= 1;
            assert_eq!(is_noticed(&flipped, &right), matters);
        }
        for older in files.iter().filter_map(|it| it.chunks(BLOCK).nth(number)) {
            let replayed = with_block(file, number, older);
            assert_eq!(is_noticed(&replayed, &right), matters && older != *block);
        }
        for (other, its) in blocks.iter().enumerate().filter(|it| it.0 != number) {
            let swapped = with_block(&with_block(file, number, its), other, block);
            assert!(is_noticed(&swapped, &right) || !matters);
        }
    }
    assert!(in_use > right.values().map(|it| it.blocks.len()).sum());
}

#[test]
fn a_cut_file_is_noticed() {
    let (files, right) = history();
    let file = files.last().unwrap();
    let is_damaged = |length: usize| is_noticed(&file[..length], &right);
    let needed = (0..=file.len()).step_by(BLOCK).find(|it| !is_damaged(*it));
    assert!((0..needed.unwrap()).all(is_damaged));
}

#[test]
fn a_wrong_key_a_damaged_header_and_a_later_version_are_told_apart() {
    let file = create().disk().bytes.clone();
    let wrong = Store::open(Memory::holding(&file), &[1; 32], random());
    assert_eq!(wrong.err(), Some(Error::WrongKey));
    let short = Store::create(Memory::default(), &[1; 15], random());
    assert_eq!(short.err(), Some(Error::WrongKey));
    for byte in 0..140 {
        let mut damaged = file.clone();
        damaged[byte] ^= 1;
        damaged[BLOCK + byte] ^= 1;
        assert_eq!(open(&damaged).err(), Some(Error::Damaged));
    }
    let mut later = file;
    later[8] = 2;
    let checksum = sha256(&later[..76]);
    later[76..108].copy_from_slice(&checksum);
    assert_eq!(open(&later).err(), Some(Error::Version(2)));
}

#[test]
fn a_damaged_file_spares_the_others_and_can_be_removed() {
    let mut store = create();
    WORKLOAD[0](&mut store).unwrap();
    store.commit().unwrap();
    let (file, a, b) = (
        store.disk().bytes.clone(),
        find(&store, "a"),
        find(&store, "b"),
    );
    let mut hits = 0;
    for number in 2..file.len() / BLOCK {
        if let Ok(mut store) = open(&with_block(&file, number, &[0; BLOCK]))
            && read_node(&mut store, a).is_err()
        {
            hits += 1;
            remove(&mut store, "a");
            store.commit().unwrap();
            assert_eq!(snapshot(&mut reopen(&mut store)).unwrap()[&b].blocks[&0], 2);
        }
    }
    assert_eq!(hits, 3 + 1, "its contents and its index");
}

/// A store with one page of catalog, made from the manual's description by someone who has the key.
fn forge(records: &[Vec<u8>]) -> Result<Store> {
    let mut header = create().disk().bytes[..108].to_vec();
    let cipher = Cipher::new(&derive_key(SECRET, &header[12..44], b"vmpl store 1 key"));
    let mut page = records.concat();
    page.resize(BLOCK, 0);
    let tag = cipher.seal(&[1; 12], &[], &mut page);
    let mut root = [&[9; 8][..], &[0, 2, 0, 0, 0], &[1; 12], &tag].concat();
    root.resize(BLOCK - 136, 0);
    let tag = cipher.seal(&[2; 12], &header, &mut root);
    header.extend([&[2; 12][..], &tag, &root].concat());
    open(&[&header[..], &header, &page].concat())
}

#[test]
fn a_catalog_that_is_not_a_tree_is_refused() {
    let node =
        |id: u64, mode: u32| [&[1][..], &id.to_le_bytes(), &mode.to_le_bytes(), &[0; 65]].concat();
    let name = |directory: u64, id: u64, name: &str| {
        let ids = [directory, id].map(u64::to_le_bytes).concat();
        [&[2][..], &ids, &[name.len() as u8], name.as_bytes()].concat()
    };
    let good = [
        node(1, DIRECTORY),
        node(2, DIRECTORY),
        node(3, FILE),
        name(1, 2, "d"),
        name(2, 3, "f"),
    ];
    assert_eq!(snapshot(&mut forge(&good).unwrap()).unwrap().len(), 3);
    assert_eq!(forge(&good[1..3]).err(), Some(Error::Damaged), "no root");
    let mut bad = Vec::from(["", ".", "..", "a/b", "a\0", "d"].map(|it| name(1, 3, it)));
    bad.extend([name(1, 2, "twice"), name(2, 1, "up"), name(2, 2, "itself")]);
    bad.extend([
        name(1, 9, "nothing"),
        name(9, 3, "nowhere"),
        name(3, 3, "in a file"),
    ]);
    bad.extend([
        node(3, FILE),
        node(4, 0o020_666),
        node(u64::MAX, FILE),
        vec![3],
    ]);
    for record in bad {
        let store = forge(&[good.concat(), record.clone()]);
        assert_eq!(store.err(), Some(Error::Damaged), "{record:?}");
    }
}
