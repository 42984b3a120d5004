//! The emulator's counters, and what they say about one operation.

use std::array;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::catalog::{Config, NOTHING, Place, Workload};
use super::results::{Results, Sample};
use super::stats::median;
use crate::files;

/// Linux's tick is an interrupt, its EOI, and the write that asks for the next.
const EXITS_FOR_LINUXS_TICK: f64 = 3.0;

/// Arrays are indexed by VMPL. docs/emulator.md says what each counts.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Counters {
    pub entries: [u64; 4],
    pub exits: [u64; 4],
    pub slices: [u64; 4],
    pub ticks: [u64; 4],
    pub tick_ns: [u64; 4],
    pub timer_writes: [u64; 4],
    pub rmpadjust: u64,
    /// Older results lack it.
    #[serde(default)]
    pub granted_pages: [u64; 4],
    /// Since the boot. It is no part of a sample.
    #[serde(default, skip_serializing)]
    pub granted_peak: [u64; 4],
}

fn lower(counts: [u64; 4]) -> f64 {
    (counts[2] + counts[3]) as f64
}

impl Counters {
    /// Has the emulator write `file` anew, and reads it.
    pub fn now(file: &Path) -> Result<Self> {
        let start = Instant::now();
        // The first new version may hold numbers that were taken before the call.
        for _ in 0..2 {
            files::remove(file)?;
            while !file.exists() {
                ensure!(
                    start.elapsed().as_secs() < 30,
                    "the emulator writes no counters"
                );
                thread::sleep(Duration::from_micros(100));
            }
        }
        Ok(serde_json::from_slice(&files::read(file)?)?)
    }

    pub fn since(&self, before: &Self) -> Self {
        let growth =
            |field: fn(&Self) -> [u64; 4]| array::from_fn(|i| field(self)[i] - field(before)[i]);
        Self {
            entries: growth(|counters| counters.entries),
            exits: growth(|counters| counters.exits),
            slices: growth(|counters| counters.slices),
            ticks: growth(|counters| counters.ticks),
            tick_ns: growth(|counters| counters.tick_ns),
            timer_writes: growth(|counters| counters.timer_writes),
            rmpadjust: self.rmpadjust - before.rmpadjust,
            // This one can also fall.
            granted_pages: array::from_fn(|i| {
                self.granted_pages[i].saturating_sub(before.granted_pages[i])
            }),
            granted_peak: self.granted_peak,
        }
    }

    /// Out of the lower levels and back, timer slices aside.
    pub fn round_trips(&self) -> f64 {
        lower(self.entries) - self.slices()
    }

    pub fn slices(&self) -> f64 {
        lower(self.slices)
    }

    pub fn monitor_entries(&self) -> f64 {
        self.entries[0] as f64
    }

    pub fn rmpadjusts(&self) -> f64 {
        self.rmpadjust as f64
    }

    pub fn all_exits(&self) -> f64 {
        self.exits.iter().sum::<u64>() as f64
    }

    /// The exits that take work to a lower level or to the monitor, and back.
    pub fn switch_exits(&self) -> f64 {
        2.0 * self.round_trips() + self.monitor_entries() + self.exits[0] as f64
    }

    /// The exits of neither a switch nor a timer: IPIs, halts and devices.
    pub fn other_exits(&self, timer: &Timer) -> f64 {
        let ticks = timer.exits_in_level.round() * lower(self.ticks)
            + EXITS_FOR_LINUXS_TICK * self.timer_writes[1] as f64;
        self.all_exits() - self.switch_exits() - 2.0 * self.slices() - ticks
    }
}

/// What each tick of a lower level's timer costs a program that does nothing but compute.
#[derive(Debug, Default, PartialEq)]
pub struct Timer {
    pub period_ns: f64,
    /// The interrupt, and what the level's kernel does about it.
    pub exits_in_level: f64,
    /// To Linux and back.
    pub switch_exits: f64,
}

impl Results {
    /// A count for one operation in each sample, less what the marks of a sample cost.
    pub fn counts(
        &self,
        workload: &Workload,
        config: Config,
        count: impl Fn(&Counters) -> f64,
    ) -> Vec<f64> {
        let marker = match workload.place {
            Place::Inside | Place::UnderRules(_) => config,
            Place::ClientOf(_) | Place::Launching => Config::Unconfined,
        };
        let marks = self.samples(NOTHING, marker).iter();
        let marks = median(marks.map(|sample| count(&sample.counters))).unwrap_or(0.0);
        let each = |sample: &Sample| (count(&sample.counters) - marks) / sample.operations;
        self.samples(workload.name, config)
            .iter()
            .map(each)
            .collect()
    }

    /// The median of [`Self::counts`].
    pub fn count(
        &self,
        workload: &Workload,
        config: Config,
        count: fn(&Counters) -> f64,
    ) -> Option<f64> {
        median(self.counts(workload, config, count)).map(|count| count.max(0.0))
    }

    /// From the samples of `name`, a workload that only computes.
    pub fn timer(&self, name: &str, config: Config) -> Option<Timer> {
        let total = |field: fn(&Counters) -> [u64; 4]| -> f64 {
            self.samples(name, config)
                .iter()
                .map(|sample| lower(field(&sample.counters)))
                .sum()
        };
        let ticks = total(|counters| counters.ticks);
        let (entries, exits) = (total(|c| c.entries), total(|c| c.exits));
        (ticks > 0.0).then(|| Timer {
            period_ns: total(|counters| counters.tick_ns) / ticks,
            exits_in_level: (exits - entries) / ticks,
            switch_exits: 2.0 * total(|counters| counters.slices) / ticks,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::catalog::{SPIN, WORKLOADS};
    use super::*;

    impl Counters {
        /// Round trips, and slices of a millisecond that cost five exits each.
        pub fn of(round_trips: u64, slices: u64) -> Self {
            let entries = round_trips + slices;
            Self {
                entries: [0, entries, entries, 0],
                exits: [0, entries, entries + 3 * slices, 0],
                slices: [0, 0, slices, 0],
                ticks: [0, 0, slices, 0],
                tick_ns: [0, 0, slices * 1_000_000, 0],
                ..Self::default()
            }
        }
    }

    #[test]
    fn the_marks_and_the_slices_are_not_an_operations() {
        let (mut results, workload) = (Results::empty(), &WORKLOADS[0]);
        results.add(NOTHING, Config::Vmpl, 1.0, 1.0, Counters::of(2, 0));
        results.add(workload.name, Config::Vmpl, 10.0, 1.0, Counters::of(12, 5));
        let count = |count| results.count(workload, Config::Vmpl, count);
        assert_eq!(count(Counters::round_trips), Some(1.0));
        assert_eq!(count(Counters::slices), Some(0.5));
        assert_eq!(
            results.count(workload, Config::Pool, Counters::slices),
            None
        );
    }

    #[test]
    fn every_exit_is_a_switchs_or_a_timers_or_another() {
        let mut results = Results::empty();
        results.add(SPIN, Config::Vmpl, 1.0, 1.0, Counters::of(2, 100));
        let timer = results.timer(SPIN, Config::Vmpl).unwrap();
        assert_eq!(
            timer,
            Timer {
                period_ns: 1e6,
                exits_in_level: 3.0,
                switch_exits: 2.0
            }
        );

        // Besides: 4 calls of the monitor, 5 ticks of Linux's, and 7 halts.
        let mut counters = Counters::of(10, 20);
        (
            counters.entries[0],
            counters.exits[0],
            counters.timer_writes[1],
        ) = (4, 4, 5);
        counters.exits[1] += 4 + 3 * 5 + 7;
        assert_eq!(
            (counters.switch_exits(), counters.other_exits(&timer)),
            (28.0, 7.0)
        );
    }
}
