//! What the keeper of the disk sees.

use std::collections::BTreeSet;

use crate::disk::Change;
use crate::*;

#[test]
fn no_name_or_contents_is_ever_written() {
    const MARKER: &[u8; 8] = b"a marker";
    let mut store = create();
    let id = add(&mut store, Id::ROOT, "a marker", FILE);
    store.write(id, 0, &mut MARKER.repeat(BLOCK)).unwrap();
    store.commit().unwrap();
    for change in &store.disk().log {
        if let Change::Write(offset, bytes) = change {
            // Any padding, index or map in clear would show as zeros.
            let shows = |it: &[u8]| it == MARKER || it == [0; 8];
            assert!(!bytes.windows(8).any(shows), "at {offset}");
        }
    }
}

/// With a repeated nonce, equal plaintext would give equal ciphertext.
#[test]
fn no_nonce_repeats_after_a_rollback_or_in_a_copy() {
    let mut store = create();
    let id = add(&mut store, Id::ROOT, "a", FILE);
    store.commit().unwrap();
    let (file, mut seen) = (store.disk().bytes.clone(), BTreeSet::new());
    for mut store in [store, open(&file).unwrap(), open(&file).unwrap()] {
        for _ in 0..3 {
            let mut zeros = vec![0; 200 * BLOCK];
            store.write(id, 0, &mut zeros).unwrap();
            assert!(zeros.chunks(BLOCK).all(|it| seen.insert(it[..16].to_vec())));
            store.commit().unwrap();
            assert!(seen.insert(store.disk().bytes[108..120].to_vec()));
        }
    }
}

#[test]
fn one_secret_gives_each_store_a_key_of_its_own() {
    let sealed = [1, 2].map(|salt| {
        let mut random = [0; 44];
        random[0] = salt;
        let mut store = Store::create(Memory::default(), SECRET, random).unwrap();
        let mut block = [0; BLOCK];
        store.write(Id::ROOT, 0, &mut block).unwrap();
        block
    });
    assert!(sealed[0] != sealed[1]);
}
