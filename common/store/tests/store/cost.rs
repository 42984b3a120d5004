//! How much is read and written, and how much room it takes.

use crate::*;

fn blocks(lengths: &[usize]) -> usize {
    lengths.iter().sum::<usize>() / BLOCK
}

fn length(store: &mut Store) -> usize {
    store.disk().bytes.len() / BLOCK
}

#[test]
fn opening_reading_and_an_empty_commit_write_nothing() {
    let mut store = create();
    WORKLOAD[0](&mut store).unwrap();
    let nameless = store.add(metadata(FILE, 0));
    fill(&mut store, nameless, 0, 1, 1).unwrap();
    store.commit().unwrap();
    store = reopen(&mut store);
    snapshot(&mut store).unwrap();
    assert!(!store.is_dirty());
    store.commit().unwrap();
    assert!(store.disk().log.is_empty());
}

#[test]
fn a_commit_among_100_000_files_writes_a_few_blocks() {
    let mut store = create();
    for number in 0..100_000 {
        add(&mut store, Id::ROOT, &format!("file {number}"), FILE);
    }
    store.commit().unwrap();
    assert!(length(&mut store) < 3000);
    store = reopen(&mut store);
    assert!(store.disk().reads.len() < 100);
    remove(&mut store, "file 50000");
    let id = add(&mut store, Id::ROOT, "new", FILE);
    fill(&mut store, id, 0, 1, 1).unwrap();
    store.commit().unwrap();
    assert!(blocks(&store.disk().take_writes()) <= 10);
    assert_eq!(reopen(&mut store).entries(Id::ROOT).count(), 100_000);
}

/// Its index has more blocks than stay in memory.
#[test]
fn the_index_of_a_10_gib_file_is_read_and_written_only_where_it_is_used() {
    let mut store = create();
    let id = add(&mut store, Id::ROOT, "a", FILE);
    let places = (0..(10 << 30) / BLOCK as u64).step_by(1024);
    for block in places.clone() {
        fill(&mut store, id, block, 1, 1).unwrap();
    }
    store.commit().unwrap();
    store = reopen(&mut store);
    assert!(blocks(&store.disk().reads) <= 4);
    fill(&mut store, id, 2048, 1, 2).unwrap();
    store.commit().unwrap();
    assert!(blocks(&store.disk().reads) <= 4 + 4);
    assert!(blocks(&store.disk().take_writes()) <= 9);

    let found = read_node(&mut store, id).unwrap().blocks;
    assert!(found.keys().copied().eq(places) && found[&2048] == 2);
    store.disk().reads.clear();
    store.read(id, 0, &mut [0; BLOCK]).unwrap();
    assert!(
        store.disk().reads.len() > 1,
        "the whole index stayed in memory"
    );
}

#[test]
fn long_reads_and_writes_stay_whole_among_small_gaps() {
    let mut store = create();
    let id = add(&mut store, Id::ROOT, "a", FILE);
    fill(&mut store, id, 0, 512, 1).unwrap();
    for block in (0..512).step_by(8) {
        fill(&mut store, id, block, 1, 2).unwrap();
    }
    store.commit().unwrap();
    store.disk().take_writes();
    let id = add(&mut store, Id::ROOT, "b", FILE);
    fill(&mut store, id, 0, 256, 3).unwrap();
    assert_eq!(store.disk().take_writes(), [128 * BLOCK; 2]);
    store.read(id, 0, &mut vec![0; 256 * BLOCK]).unwrap();
    assert_eq!(store.disk().reads, [128 * BLOCK; 2]);
}

#[test]
fn space_is_reused_and_given_back() {
    let mut store = create();
    let id = add(&mut store, Id::ROOT, "a", FILE);
    for round in 0..100 {
        fill(&mut store, id, 0, 100, 1).unwrap();
        fill(&mut store, id, round, 1, 2).unwrap();
        // As an open file that has been removed, which a crash leaves behind.
        let nameless = store.add(metadata(FILE, 0));
        fill(&mut store, nameless, 0, 20, 3).unwrap();
        store.commit().unwrap();
        store = reopen(&mut store);
        assert!(length(&mut store) < 350);
    }
    remove(&mut store, "a");
    store.commit().unwrap();
    add(&mut store, Id::ROOT, "b", FILE);
    store.commit().unwrap();
    assert!(length(&mut store) < 20);
}
