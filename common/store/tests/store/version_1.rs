//! A store from the first release of the format, which must open for ever. Never make it anew.

use crate::*;

#[test]
fn a_version_1_store_opens_and_can_be_changed() {
    let mut store = open(include_bytes!("version-1.store")).unwrap();
    let nodes = snapshot(&mut store).unwrap();
    let [a, b, directory] = ["a", "b", "directory"].map(|name| find(&store, name));
    assert_eq!(nodes[&a].metadata, metadata(FILE, 0));
    assert_eq!(nodes[&a].blocks, [(0, 1), (1, 3), (2, 1)].into());
    assert_eq!(nodes[&b].blocks, [(0, 2), (127, 4), (128, 4)].into());
    assert!(nodes[&directory].entries.values().eq(&[a; 20]));

    let new = add(&mut store, Id::ROOT, "new", FILE);
    fill(&mut store, new, 0, 10, 9).unwrap();
    store.commit().unwrap();
    let after = snapshot(&mut reopen(&mut store)).unwrap();
    assert!([a, b, directory].iter().all(|id| after[id] == nodes[id]));
}
