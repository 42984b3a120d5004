mod cost;
mod crash;
mod disk;
mod model;
mod secrecy;
mod tampering;
mod version_1;

use std::collections::BTreeMap;

use disk::Memory;
use linux_raw_sys::general::{S_IFDIR, S_IFREG};
use vmpl_outside::Time;
use vmpl_store::{BLOCK, Id, Metadata, Result};

type Store = vmpl_store::Store<Memory>;

const SECRET: &[u8] = b"sixteen bytes or more";
const FILE: u32 = S_IFREG | 0o644;
const DIRECTORY: u32 = S_IFDIR | 0o755;

fn random<const N: usize>() -> [u8; N] {
    use std::hash::{BuildHasher, RandomState};
    std::array::from_fn(|_| RandomState::new().hash_one(0) as u8)
}

fn create() -> Store {
    Store::create(Memory::default(), SECRET, random()).unwrap()
}

fn open(bytes: &[u8]) -> Result<Store> {
    Store::open(Memory::holding(bytes), SECRET, random())
}

fn reopen(store: &mut Store) -> Store {
    open(&store.disk().bytes).unwrap()
}

fn metadata(mode: u32, size: u64) -> Metadata {
    let time = |seconds| Time {
        seconds,
        nanoseconds: 7,
    };
    Metadata {
        mode,
        size,
        modified: time(-5),
        changed: time(1 << 40),
    }
}

fn add(store: &mut Store, directory: Id, name: &str, mode: u32) -> Id {
    let id = store.add(metadata(mode, 0));
    store.link(directory, name.as_bytes(), id);
    id
}

fn find(store: &Store, name: &str) -> Id {
    let mut entries = store.entries(Id::ROOT);
    entries.find(|it| it.0 == name.as_bytes()).unwrap().1
}

fn remove(store: &mut Store, name: &str) {
    let id = find(store, name);
    store.unlink(Id::ROOT, name.as_bytes());
    store.release(id);
}

/// What `fill` puts in a block.
fn pattern(seed: u8, block: u64) -> Vec<u8> {
    let mut bytes = vec![seed; BLOCK];
    bytes[..8].copy_from_slice(&block.to_le_bytes());
    bytes
}

fn fill(store: &mut Store, id: Id, first: u64, count: u64, seed: u8) -> Result<()> {
    let blocks = Vec::from_iter((first..first + count).map(|block| pattern(seed, block)));
    store.write(id, first, &mut blocks.concat())
}

#[derive(Clone, Debug, PartialEq)]
struct Node {
    metadata: Metadata,
    entries: BTreeMap<Vec<u8>, Id>,
    /// The seed of each block that is not a hole.
    blocks: BTreeMap<u64, u8>,
}

/// All that can be reached from the root.
type Snapshot = BTreeMap<Id, Node>;

fn read_node(store: &mut Store, id: Id) -> Result<Node> {
    let (mut blocks, mut next) = (BTreeMap::new(), 0);
    while let Some(run) = store.next_data(id, next)? {
        let mut bytes = vec![0; (run.end - run.start) as usize * BLOCK];
        store.read(id, run.start, &mut bytes)?;
        next = run.end;
        for (block, bytes) in run.zip(bytes.chunks(BLOCK)) {
            assert!(bytes == pattern(bytes[8], block), "wrong bytes");
            blocks.insert(block, bytes[8]);
        }
    }
    Ok(Node {
        metadata: store.metadata(id),
        entries: store.entries(id).map(|it| (it.0.to_vec(), it.1)).collect(),
        blocks,
    })
}

fn snapshot(store: &mut Store) -> Result<Snapshot> {
    let (mut nodes, mut waiting) = (Snapshot::new(), vec![Id::ROOT]);
    while let Some(id) = waiting.pop() {
        let node = read_node(store, id)?;
        waiting.extend(node.entries.values());
        nodes.insert(id, node);
    }
    Ok(nodes)
}

/// Each step is followed by a commit. Together they reuse blocks, grow an index and shrink the file.
const WORKLOAD: [fn(&mut Store) -> Result<()>; 6] = [
    |store| {
        let (a, b) = (
            add(store, Id::ROOT, "a", FILE),
            add(store, Id::ROOT, "b", FILE),
        );
        fill(store, a, 0, 3, 1)?;
        fill(store, b, 0, 1, 2)
    },
    |store| {
        let directory = add(store, Id::ROOT, "directory", DIRECTORY);
        for number in 0..20 {
            store.link(
                directory,
                format!("{number:250}").as_bytes(),
                find(store, "a"),
            );
        }
        fill(store, find(store, "a"), 1, 1, 3)?;
        fill(store, find(store, "b"), 127, 2, 4)
    },
    |store| {
        let big = add(store, Id::ROOT, "big", FILE);
        fill(store, big, 0, 30, 5)?;
        store.truncate(find(store, "a"), 2)
    },
    |store| {
        remove(store, "big");
        fill(store, find(store, "a"), 0, 1, 6)
    },
    |store| {
        let b = find(store, "b");
        store.unlink(Id::ROOT, b"b");
        store.link(Id::ROOT, b"c", b);
        store.truncate(b, 128)?;
        fill(store, find(store, "a"), 0, 2, 7)
    },
    |store| fill(store, find(store, "c"), 0, 2, 8),
];
