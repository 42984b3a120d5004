//! The memory of a service with much data, for one client and for several at once.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::site::{PROGRAM, Site};
use super::{cell, rows};
use crate::bench::stats::median;
use crate::bench::targets::{Bound, Target, target};

const CLIENTS: u32 = 8;
const HELD_MIB: f64 = 256.0;
const WRITTEN_MIB: f64 = 4.0;
/// What a clone may write.
const MEMORY_MIB: f64 = 8.0;

/// The most that each enclave had while it served, in MiB.
#[derive(Deserialize, Serialize)]
pub struct Round {
    one: f64,
    all: f64,
}

pub fn measure(site: &Site, rounds: usize) -> Result<Vec<Round>> {
    for (name, clients) in [("one", 1), ("all", CLIENTS)] {
        // The long quantum keeps the first client there until the last has come.
        let settings = format!(
            "command = ['{PROGRAM}', 'hold', '{HELD_MIB}', '{WRITTEN_MIB}']
             [enclave.sealed]
             request = '1KiB'
             reply = '1KiB'
             time = '300s'
             quantum = '5s'
             clients = {clients}
             memory = '{MEMORY_MIB}MiB'"
        );
        site.build(name, &settings)?;
    }
    let round = |_| {
        Ok(Round {
            one: most_granted(site, "one", 1)?,
            all: most_granted(site, "all", CLIENTS)?,
        })
    };
    (0..rounds).map(round).collect()
}

fn most_granted(site: &Site, name: &'static str, clients: u32) -> Result<f64> {
    let service = site.serve(name)?;
    thread::scope(|scope| {
        let calls = Vec::from_iter((0..clients).map(|_| scope.spawn(|| service.call(""))));
        let mut most = site.granted_mib(name)?;
        while !calls.iter().all(|call| call.is_finished()) {
            thread::sleep(Duration::from_millis(100));
            most = most.max(site.granted_mib(name)?);
        }
        for call in calls {
            call.join().expect("a call does not panic")?;
        }
        Ok(most)
    })
}

impl Round {
    fn clone_mib(&self) -> f64 {
        (self.all - self.one) / f64::from(CLIENTS - 1)
    }

    fn snapshot_mib(&self) -> f64 {
        self.one - self.clone_mib()
    }
}

pub fn table(rounds: &[Round]) -> String {
    let row = |label, figure: fn(&Round) -> f64| (label, [cell(rounds.iter().map(figure))]);
    rows(
        &["Granted to VMPL2", "MiB"],
        [
            row("the snapshot, with its 256 MiB", Round::snapshot_mib),
            row("reserved for each clone", Round::clone_mib),
            row("of that, beyond its `memory` of 8 MiB", |it| {
                it.clone_mib() - MEMORY_MIB
            }),
            row("of that, beyond the 4 MiB that it writes", |it| {
                it.clone_mib() - WRITTEN_MIB
            }),
            row("in all, with one client", |it| it.one),
            row("in all, with eight at once", |it| it.all),
            row("eight separate services of one client", |it| {
                it.one * f64::from(CLIENTS)
            }),
        ],
    )
}

pub fn targets(rounds: &[Round]) -> [Target; 2] {
    let figure = |label: &str, figure: fn(&Round) -> f64| {
        vec![(label.into(), median(rounds.iter().map(figure)))]
    };
    [
        target(
            "Eight clients share a service's 256 MiB: the whole enclave is smaller than 2 copies",
            figure("copies", |it| it.all / HELD_MIB),
            2,
            Bound::Under(2.0),
        ),
        target(
            "A clone adds only what it may write, here 8 MiB",
            figure("reserved", Round::clone_mib),
            1,
            Bound::AtMost(MEMORY_MIB),
        ),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seven_more_clones_tell_a_clone_from_the_snapshot() {
        let rounds = [Round {
            one: 270.0,
            all: 340.0,
        }];
        assert_eq!(rounds[0].snapshot_mib(), 260.0);
        assert_eq!(
            targets(&rounds).map(|it| it.figures()),
            ["copies 1.33", "reserved **10.0**"]
        );
    }
}
