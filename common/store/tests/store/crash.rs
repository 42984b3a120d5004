//! Power cuts, and disks that fail.

use vmpl_outside::errno::{EIO, ENOSPC};
use vmpl_store::Error;

use crate::disk::Change;
use crate::*;

/// What the disk may hold if the power fails after `log`. Of the changes since the last sync, it may
/// have kept any, in any order, and of a write any sectors.
fn after_power_cut(start: &[u8], log: &[Change]) -> Vec<Vec<u8>> {
    let synced = log.iter().rposition(|it| matches!(it, Change::Sync));
    let (durable, pending) = log.split_at(synced.map_or(0, |at| at + 1));
    let mut base = start.to_vec();
    durable.iter().for_each(|change| change.apply(&mut base));
    let mut disks = Vec::new();
    let mut keep = |changes: &mut dyn Iterator<Item = &Change>| {
        let mut bytes = base.clone();
        changes.for_each(|change| change.apply(&mut bytes));
        disks.push(bytes);
    };
    for subset in 0..1u32 << pending.len().min(8) {
        let kept = (0..)
            .zip(pending)
            .filter(|it| subset >> (it.0 % 8) & 1 == 1);
        keep(&mut kept.map(|it| it.1));
    }
    keep(&mut pending.iter().rev());
    for torn in 0..2 {
        let tear = |change: &Change| match change {
            Change::Write(offset, bytes) => {
                let sectors = (*offset..).step_by(512).zip(bytes.chunks(512));
                let kept = sectors.skip(torn).step_by(2);
                Vec::from_iter(kept.map(|(at, bytes)| Change::Write(at, bytes.to_vec())))
            }
            other => vec![other.clone()],
        };
        keep(&mut Vec::from_iter(pending.iter().flat_map(tear)).iter());
    }
    disks
}

fn state(bytes: &[u8]) -> Snapshot {
    snapshot(&mut open(bytes).unwrap()).unwrap()
}

#[test]
fn a_power_cut_leaves_the_last_commit_or_the_one_in_progress() {
    let mut store = reopen(&mut create());
    let start = store.disk().bytes.clone();
    for step in WORKLOAD {
        let (old, first) = (snapshot(&mut store).unwrap(), store.disk().log.len());
        step(&mut store).unwrap();
        store.commit().unwrap();
        let (new, log) = (snapshot(&mut store).unwrap(), &store.disk().log);
        for cut in first..=log.len() {
            for bytes in after_power_cut(&start, &log[..cut]) {
                let found = state(&bytes);
                assert!(found == new || found == old && cut < log.len(), "at {cut}");
            }
        }
    }
    let log = &store.disk().log;
    assert!(log.iter().any(|it| matches!(it, Change::SetLen(_))));
}

/// A killed process leaves its unsynced writes in the cache, where the next one takes them for durable.
#[test]
fn a_power_cut_after_an_earlier_crash_loses_no_more() {
    let mut store = create();
    WORKLOAD[0](&mut store).unwrap();
    store.commit().unwrap();
    store = reopen(&mut store);
    let (start, a) = (store.disk().bytes.clone(), find(&store, "a"));
    fill(&mut store, a, 0, 3, 20).unwrap();
    store.commit().unwrap();
    let log = store.disk().log.clone();

    for first in 0..=log.len() {
        let mut cached = start.clone();
        log[..first].iter().for_each(|it| it.apply(&mut cached));
        let killed = (cached, start.clone(), &log[..first]);
        let cut = after_power_cut(&start, &log[..first]).into_iter();
        for (seen, disk, earlier) in cut.map(|it| (it.clone(), it, &[][..])).chain([killed]) {
            let mut store = open(&seen).unwrap();
            let mut allowed = vec![state(&seen)];
            allowed.extend(after_power_cut(&disk, earlier).iter().map(|it| state(it)));
            fill(&mut store, a, 0, 3, 21).unwrap();
            store.commit().unwrap();
            allowed.push(snapshot(&mut store).unwrap());
            let both = [earlier, &store.disk().log].concat();
            for second in earlier.len()..=both.len() {
                for bytes in after_power_cut(&disk, &both[..second]) {
                    assert!(allowed.contains(&state(&bytes)), "at {first}, {second}");
                }
            }
        }
    }
}

#[test]
fn after_a_failed_change_nothing_is_committed_and_the_last_commit_is_whole() {
    let mut store = reopen(&mut create());
    let (start, mut states) = (
        store.disk().bytes.clone(),
        vec![snapshot(&mut store).unwrap()],
    );
    for step in WORKLOAD {
        step(&mut store).and_then(|()| store.commit()).unwrap();
        states.push(snapshot(&mut store).unwrap());
    }
    let changes = store.disk().log.len();
    for (at, is_posted) in (0..changes).flat_map(|at| [(at, false), (at, true)]) {
        let mut store = open(&start).unwrap();
        (store.disk().fails_at, store.disk().is_posted) = (Some(at), is_posted);
        let works = |step: &&fn(&mut Store) -> Result<()>| {
            step(&mut store).and_then(|()| store.commit()).is_ok()
        };
        let done = WORKLOAD.iter().take_while(works).count();
        // The last write of a commit is only its spare root, whose loss shows at the next.
        add(&mut store, Id::ROOT, "later", FILE);
        for _ in 0..2 {
            assert_eq!(store.commit(), Err(Error::Io(ENOSPC)), "at {at}");
        }
        assert_ne!(snapshot(&mut store), Err(Error::Damaged));
        let found = state(&store.disk().bytes);
        assert!(
            states[done..].iter().take(2).any(|it| *it == found),
            "at {at}"
        );
    }
}

#[test]
fn a_failed_read_can_be_tried_again() {
    let mut store = create();
    WORKLOAD[0](&mut store).unwrap();
    store.commit().unwrap();
    store = reopen(&mut store);
    let a = find(&store, "a");
    store.disk().reads_fail = true;
    assert_eq!(store.read(a, 0, &mut [0; BLOCK]), Err(Error::Io(EIO)));
    remove(&mut store, "a");
    assert_eq!(store.commit(), Err(Error::Io(EIO)));
    store.disk().reads_fail = false;
    store.commit().unwrap();
    assert_eq!(state(&store.disk().bytes).len(), 2);
}
