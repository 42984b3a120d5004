//! What the counted exits would cost on hardware. No emulated time enters into it.
//!
//! An operation takes its native time on the host, plus the exits that it causes. Timers run by
//! the clock, however slow the emulator is, so their exits take a share of the whole instead.

use super::catalog::{Config, SPIN, Workload};
use super::counts::{Counters, Timer};
use super::results::Results;
use super::stats::Summary;

/// Half of what a round trip adds to a syscall on Milan, in the data of the Cabin paper
/// (github.com/vmpl-dev/vmpl-bench, bench/plot-syscall.ipynb).
const CYCLES_FOR_AN_EXIT: f64 = 5700.0;
/// What a hotcall adds to `write`, in the same data.
const CYCLES_FOR_A_HOTCALL: f64 = 4816.0 - 623.0;

impl Timer {
    pub fn exits(&self) -> f64 {
        self.exits_in_level + self.switch_exits
    }

    /// How much of a busy processor's time goes to this timer.
    pub fn share(&self, gigahertz: f64) -> f64 {
        self.exits() * CYCLES_FOR_AN_EXIT / (self.period_ns * gigahertz)
    }
}

impl Results {
    /// The time on hardware against unconfined, for one of our configurations.
    pub fn projection(&self, workload: &Workload, config: Config) -> Option<f64> {
        let timer = self.timer(workload.slice.map_or(SPIN, |_| workload.name), config)?;
        let native = self.native_nanoseconds(workload.name)? * self.host.gigahertz;
        let exits = self.count(workload, config, Counters::switch_exits)?
            + self.other_exits_added(workload, config, &timer)?;
        let added =
            exits * CYCLES_FOR_AN_EXIT + self.hotcalls(workload, config)? * CYCLES_FOR_A_HOTCALL;
        Some((native + added) / native / (1.0 - timer.share(self.host.gigahertz)))
    }

    /// Linux's housekeeping causes such exits too, so a difference counts only if every sample shows it.
    fn other_exits_added(&self, workload: &Workload, config: Config, timer: &Timer) -> Option<f64> {
        let under = |config| {
            Summary::of(self.counts(workload, config, |counters| counters.other_exits(timer)))
        };
        let (confined, unconfined) = (under(config)?, under(Config::Unconfined)?);
        Some(match confined.least > unconfined.most {
            true => confined.median - unconfined.median,
            false => 0.0,
        })
    }

    /// The emulator cannot see a hotcall, only the round trip that it saves.
    fn hotcalls(&self, workload: &Workload, config: Config) -> Option<f64> {
        let trips = |config| self.count(workload, config, Counters::round_trips);
        Some(match config.without_hotcalls() {
            Some(without) => (trips(without)? - trips(config)?).max(0.0),
            None => 0.0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::catalog::WORKLOADS;
    use super::*;

    /// Five exits in each 2,000,000 cycles.
    const LEFT_BY_THE_TIMER: f64 = 1.0 - 0.01425;

    /// For 100 operations that natively take the time of one exit each.
    fn project(config: Config, samples: &[(Config, Counters)]) -> Option<f64> {
        let (mut results, workload) = (Results::empty(), &WORKLOADS[0]);
        results.add(SPIN, config, 1.0, 1.0, Counters::of(0, 100));
        results.add_times(workload.name, Config::Unconfined, &[2850.0]);
        let measured = results.workloads.get_mut(workload.name).unwrap();
        measured.native = measured.guest.remove(&Config::Unconfined);
        results.add(workload.name, Config::Unconfined, 100.0, 1.0, halts(100));
        for (config, counters) in samples {
            results.add(workload.name, *config, 100.0, 1e9, *counters);
        }
        let projection = results.projection(workload, config)?;
        Some((projection * LEFT_BY_THE_TIMER * 1e6).round() / 1e6)
    }

    fn halts(count: u64) -> Counters {
        Counters {
            exits: [0, count, 0, 0],
            ..Counters::default()
        }
    }

    #[test]
    fn a_slower_emulator_has_more_slices_and_the_same_projection() {
        for slices in [0, 10, 10_000] {
            let project = |trips| {
                project(
                    Config::Switches,
                    &[(Config::Switches, Counters::of(trips, slices))],
                )
            };
            assert_eq!([project(0), project(100)], [Some(1.0), Some(3.0)]);
        }
    }

    #[test]
    fn linuxs_own_exits_count_when_every_sample_has_more() {
        let project = |counts: [u64; 3]| {
            project(
                Config::Switches,
                &counts.map(|count| (Config::Switches, halts(count))),
            )
        };
        assert_eq!(project([90, 200, 300]), Some(1.0));
        assert_eq!(project([110, 200, 300]), Some(2.0));
    }

    #[test]
    fn a_round_trip_that_a_hotcall_saves_is_not_free() {
        let (with, without) = (
            (Config::Both, Counters::of(0, 0)),
            (Config::Pool, Counters::of(100, 0)),
        );
        assert_eq!(project(Config::Both, &[with, without]), Some(1.735614));
        assert_eq!(project(Config::Both, &[with]), None);
    }
}
