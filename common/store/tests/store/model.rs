//! Random changes, made both to a store and to a plain tree.

use proptest::prelude::*;
use proptest::sample::Index;
use vmpl_store::MAX_SIZE;

use crate::*;

#[derive(Clone, Debug)]
enum Step {
    Add(Index, u8, u32),
    /// A second name for a file, or a new one for a directory.
    Link(Index, u8, Index),
    Unlink(Index, u8),
    /// If it has no name.
    Release(Index),
    Resize(Index, u64),
    Write(Index, u64, u64, u8),
    Read(Index, u64, u64),
    Truncate(Index, u64),
    Commit,
    Reopen,
}

fn step() -> impl Strategy<Value = Step> {
    let node = any::<Index>;
    // Around each place where the index changes its shape.
    let block = || {
        let places = vec![0, 0, 0, 124, 16_380, (1 << 28) - 4, (1 << 35) - 300];
        (prop::sample::select(places), 0..8u64).prop_map(|(base, offset)| base + offset)
    };
    let count = || prop_oneof![8 => 0..6u64, 1 => 0..200u64];
    let mode = prop_oneof![2 => Just(FILE), 1 => Just(DIRECTORY)];
    prop_oneof![
        4 => (node(), 0..6u8, mode).prop_map(|(a, b, c)| Step::Add(a, b, c)),
        3 => (node(), 0..6u8, node()).prop_map(|(a, b, c)| Step::Link(a, b, c)),
        2 => (node(), 0..6u8).prop_map(|(a, b)| Step::Unlink(a, b)),
        3 => node().prop_map(Step::Release),
        1 => (node(), 0..=MAX_SIZE).prop_map(|(a, b)| Step::Resize(a, b)),
        8 => (node(), block(), count(), any::<u8>()).prop_map(|(a, b, c, d)| Step::Write(a, b, c, d)),
        3 => (node(), block(), count()).prop_map(|(a, b, c)| Step::Read(a, b, c)),
        3 => (node(), block()).prop_map(|(a, b)| Step::Truncate(a, b)),
        4 => Just(Step::Commit),
        1 => Just(Step::Reopen),
    ]
}

fn under(model: &Snapshot, top: Id) -> Snapshot {
    let children = model[&top].entries.values();
    let mut nodes = Snapshot::from_iter(children.flat_map(|id| under(model, *id)));
    nodes.insert(top, model[&top].clone());
    nodes
}

fn name_of(model: &Snapshot, id: Id) -> Option<(Id, Vec<u8>)> {
    model.iter().find_map(|(directory, node)| {
        let entry = node.entries.iter().find(|it| *it.1 == id)?;
        Some((*directory, entry.0.clone()))
    })
}

fn node(model: &mut Snapshot, id: Id) -> &mut Node {
    model.get_mut(&id).unwrap()
}

fn apply(step: Step, store: &mut Store, model: &mut Snapshot, committed: &mut Snapshot) {
    let ids = Vec::from_iter(model.keys().copied());
    let mut directories = ids.clone();
    directories.retain(|id| model[id].metadata.mode & S_IFDIR != 0);
    let name = |number: u8| vec![b'a' + number; [1, 2, 100, 255, 255, 255][usize::from(number)]];
    match step {
        Step::Add(directory, number, mode) => {
            let (directory, id) = (*directory.get(&directories), store.add(metadata(mode, 0)));
            let new = Node {
                metadata: metadata(mode, 0),
                entries: BTreeMap::new(),
                blocks: BTreeMap::new(),
            };
            assert!(model.insert(id, new).is_none());
            store.link(directory, &name(number), id);
            node(model, directory).entries.insert(name(number), id);
        }
        Step::Link(directory, number, id) => {
            let (directory, id) = (*directory.get(&directories), *id.get(&ids));
            if id == Id::ROOT || under(model, id).contains_key(&directory) {
                return;
            }
            if let Some((old, name)) = name_of(model, id).filter(|_| directories.contains(&id)) {
                store.unlink(old, &name);
                node(model, old).entries.remove(&name);
            }
            store.link(directory, &name(number), id);
            node(model, directory).entries.insert(name(number), id);
        }
        Step::Unlink(directory, number) => {
            let directory = *directory.get(&directories);
            store.unlink(directory, &name(number));
            node(model, directory).entries.remove(&name(number));
        }
        Step::Release(id) => {
            let id = *id.get(&ids);
            store.release(id);
            if id != Id::ROOT && name_of(model, id).is_none() {
                model.remove(&id);
            }
        }
        Step::Resize(id, size) => {
            let id = *id.get(&ids);
            node(model, id).metadata.size = size;
            store.set_metadata(id, model[&id].metadata);
        }
        Step::Write(id, first, count, seed) => {
            let id = *id.get(&ids);
            fill(store, id, first, count, seed).unwrap();
            let blocks = (first..first + count).map(|block| (block, seed));
            node(model, id).blocks.extend(blocks);
        }
        Step::Read(id, first, count) => {
            let (id, mut bytes) = (*id.get(&ids), vec![0xff; count as usize * BLOCK]);
            store.read(id, first, &mut bytes).unwrap();
            for (block, bytes) in (first..).zip(bytes.chunks(BLOCK)) {
                let seed = model[&id].blocks.get(&block);
                assert!(bytes == seed.map_or(vec![0; BLOCK], |seed| pattern(*seed, block)));
            }
        }
        Step::Truncate(id, blocks) => {
            let id = *id.get(&ids);
            store.truncate(id, blocks).unwrap();
            node(model, id).blocks.split_off(&blocks);
        }
        Step::Commit => {
            store.commit().unwrap();
            *committed = under(model, Id::ROOT);
        }
        Step::Reopen => {
            *store = reopen(store);
            model.clone_from(committed);
            assert_eq!(snapshot(store).unwrap(), *model);
        }
    }
}

proptest! {
    #[test]
    fn a_store_behaves_as_a_plain_tree(steps in prop::collection::vec(step(), 1..100)) {
        let mut store = create();
        let mut model = snapshot(&mut store).unwrap();
        let mut committed = model.clone();
        for step in steps {
            apply(step, &mut store, &mut model, &mut committed);
        }
        for (id, node) in &model {
            assert_eq!(read_node(&mut store, *id).unwrap(), *node);
        }
        for step in [Step::Commit, Step::Reopen] {
            apply(step, &mut store, &mut model, &mut committed);
        }

        // No block has leaked: emptied, the file shrinks to its roots, its catalog and some slack.
        for name in model[&Id::ROOT].entries.keys() {
            store.unlink(Id::ROOT, name);
        }
        store.truncate(Id::ROOT, 0).unwrap();
        store.commit().unwrap();
        for size in 0..3 {
            store = reopen(&mut store);
            store.set_metadata(Id::ROOT, metadata(DIRECTORY, size));
            store.commit().unwrap();
        }
        assert!(store.disk().bytes.len() <= 6 * BLOCK);
    }
}

#[test]
fn nothing_is_written_past_the_largest_size() {
    let mut store = create();
    let (id, last) = (
        add(&mut store, Id::ROOT, "a", FILE),
        MAX_SIZE / BLOCK as u64 - 1,
    );
    assert_eq!(
        fill(&mut store, id, last, 2, 1),
        Err(vmpl_store::Error::Full)
    );
    fill(&mut store, id, last, 1, 1).unwrap();
    store.commit().unwrap();
    let node = read_node(&mut reopen(&mut store), id).unwrap();
    assert_eq!(node.blocks, [(last, 1)].into());
    store.read(id, u64::MAX, &mut [0; 2 * BLOCK]).unwrap();
    store.truncate(id, u64::MAX).unwrap();
}
