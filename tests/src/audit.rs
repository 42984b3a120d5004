//! Compares the emulator's RMP with what Linux says that confined tasks map.
//!
//! A right must be the proxy's own, or no more than some confined task has on that page. Any other
//! must be on a page of the module's, and there must be no more of those than the tasks need. Linux
//! does not say which level a task is on, so each level is held against all of them.

use std::collections::BTreeMap;
use std::fs;

use crate::census::{Census, publish};
use crate::{Guest, wait_until};

pub const READ: u8 = 1;
pub const WRITE: u8 = 2;
pub const EXECUTE: u8 = 4;

/// The RMP mask of each page on which a level has a right.
pub type Grants = BTreeMap<u64, u8>;

/// In `/proc/kpageflags`: on an LRU list, slab, free, mapped, anonymous, swap cache or swap-backed,
/// huge, or Linux's own page table. A page that the module has allocated is none of these.
const NOT_THE_MODULES: u64 = 1 << 5 | 1 << 7 | 0x1f << 10 | 1 << 17 | 1 << 26;

/// What the rights of one level are for, in pages, leaving out the proxy's own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Account {
    /// Mapped by a confined task.
    pub program: usize,
    /// Those of them that the level may write.
    pub writable: usize,
    pub tables: usize,
    /// Compiled policies, and vvar, whose frame Linux does not tell.
    pub read_only: usize,
    pub code_copies: usize,
}

pub(crate) fn parse(grant_map: &str) -> [Grants; 2] {
    let mut map: serde_json::Value = serde_json::from_str(grant_map).expect("a grant map");
    ["vmpl2", "vmpl3"].map(|level| {
        let pages = serde_json::from_value::<Vec<(u64, u8)>>(map[level].take());
        pages.expect("a list of pages").into_iter().collect()
    })
}

impl Guest {
    /// Stops all confined tasks for a moment, and fails the test if VMPL2 or VMPL3 has a right that
    /// they do not explain. It runs a command, so start the sandboxes in the background.
    #[track_caller]
    pub fn audit(&self) -> [Account; 2] {
        let dir = tempfile::tempdir_in(&self.dir).expect("the directory is ours");
        let (dir, agent) = (dir.path(), self.machine.borrow().agent.clone());
        let job = self.start(format!("{agent:?} {dir:?} || touch {dir:?}/census"));
        wait_until("the census is taken", || dir.join("census").exists());
        let census = fs::read(dir.join("census")).expect("it exists");
        let Ok(census) = serde_json::from_slice::<Census>(&census) else {
            panic!("no census: {}", job.wait().err());
        };

        let mut levels = self.grants();
        let baselines = parse(&self.machine.borrow().baseline);
        for (grants, baseline) in levels.iter_mut().zip(baselines) {
            grants.retain(|page, mask| baseline.get(page) != Some(mask));
        }
        let pages = levels.iter().flat_map(Grants::keys).copied();
        let unmapped: Vec<u64> = pages.filter(|p| !census.mapped.contains_key(p)).collect();
        publish(&dir.join("pages"), &unmapped).expect("the directory is ours");
        let flags: Vec<u64> =
            serde_json::from_str(&job.wait().expect_success()).expect("the pages' flags");
        let flags = unmapped.into_iter().zip(flags).collect();

        match levels.map(|grants| account(&grants, &census, &flags)) {
            [Ok(two), Ok(three)] => [two, three],
            [Err(why), _] => panic!("VMPL2 {why}"),
            [_, Err(why)] => panic!("VMPL3 {why}"),
        }
    }
}

/// `flags` are those of each granted page that no task maps.
fn account(
    grants: &Grants,
    census: &Census,
    flags: &BTreeMap<u64, u64>,
) -> Result<Account, String> {
    const TABLE: u8 = READ | WRITE;

    let mut account = Account::default();
    for (page, &mask) in grants {
        let refuse = |why: String| Err(format!("has mask {mask:#x} on {page:#x}, {why}"));
        match (census.mapped.get(page), mask) {
            (Some(allowed), _) if mask & !allowed != 0 => {
                return refuse(format!("where its tasks have {allowed:#x}"));
            }
            (Some(_), _) => {
                account.program += 1;
                account.writable += usize::from(mask & WRITE != 0);
            }
            (None, _) if flags[page] & NOT_THE_MODULES != 0 => {
                return refuse(format!("which Linux has, with flags {:#x}", flags[page]));
            }
            (None, TABLE) => account.tables += 1,
            (None, READ) => account.read_only += 1,
            (None, _) if mask & !READ == EXECUTE => account.code_copies += 1,
            (None, _) => return refuse("which no task maps".into()),
        }
    }
    // A sandbox has a page of policy, and may need a table to map it.
    let fits = account.tables <= census.tables + census.sandboxes
        && account.read_only <= census.sandboxes + census.processes.min(1)
        && account.code_copies <= census.protected_pages;
    if !fits {
        return Err(format!(
            "has {account:?}: too much for {} sandboxes with {} tables and {} protected pages",
            census.sandboxes, census.tables, census.protected_pages
        ));
    }
    Ok(account)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOUND: [(u64, u8); 5] = [(1, READ), (2, 3), (3, 3), (4, READ), (5, EXECUTE)];
    const PAGE_CACHE: u64 = 9;

    fn audit(more: &[(u64, u8)]) -> Result<Account, String> {
        let census = Census {
            processes: 1,
            sandboxes: 1,
            mapped: [(1, READ), (2, READ | WRITE)].into(),
            tables: 1,
            protected_pages: 1,
        };
        let flags = (0..=PAGE_CACHE).map(|page| (page, u64::from(page == PAGE_CACHE) << 5));
        let grants = SOUND.iter().chain(more).copied().collect();
        account(&grants, &census, &flags.collect())
    }

    #[test]
    fn every_kind_of_missed_revocation_is_found() {
        assert_eq!(audit(&[]).map(|account| account.program), Ok(2));
        for (more, complaint) in [
            (&[(1, READ | WRITE)][..], "where its tasks have 0x1"),
            (&[(PAGE_CACHE, READ)], "which Linux has"),
            (&[(6, READ | WRITE | EXECUTE)], "which no task maps"),
            (&[(5, 8)], "which no task maps"),
            (&[(6, 3), (7, 3)], "too much"),
            (&[(6, READ), (7, READ)], "too much"),
            (&[(6, EXECUTE)], "too much"),
        ] {
            let why = audit(more).unwrap_err();
            assert!(why.contains(complaint), "{more:?}: {why}");
        }
    }
}
