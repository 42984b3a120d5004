//! The figures of workers, and their targets.

use super::Place::{Far, Local, Near};
use super::{DELAY, INSIDE, Kind, PLACES, Place, Round, Sample, WORKLOADS, Workers, Workload};
use crate::bench::bundles::{cell, rows};
use crate::bench::stats::{figure, median};
use crate::bench::targets::{Bound, Target, target};

impl Sample {
    /// Of one operation.
    fn time(&self) -> f64 {
        self.seconds / self.operations
    }
}

/// The time at `place`, over that at `base` in the same round.
fn ratio(place: Place, base: Place) -> impl Fn(&Round) -> f64 {
    move |round| round[place as usize].time() / round[base as usize].time()
}

fn round_trips(place: Place) -> impl Fn(&Round) -> f64 {
    move |round| round[place as usize].round_trips / round[place as usize].operations
}

/// The round trips that would explain the time which the delay adds.
fn slope(round: &Round) -> f64 {
    (round[Far as usize].time() - round[Near as usize].time()) / DELAY.as_secs_f64()
}

fn inside() -> impl Iterator<Item = &'static Workload> {
    WORKLOADS.iter().filter(|it| it.part == INSIDE)
}

impl Workers {
    fn each(&self, label: &str, figure: impl Fn(&Round) -> f64) -> Vec<f64> {
        Vec::from_iter(self.rounds.get(label).into_iter().flatten().map(figure))
    }

    /// From the samples at either delay.
    fn on_worker(&self, label: &str, figure: fn(&Sample) -> f64) -> Vec<f64> {
        let at = |place| self.each(label, |round| figure(&round[place as usize]));
        [at(Near), at(Far)].concat()
    }

    /// The name of each region of the docs, its title and its text, which is empty if it was not measured.
    pub fn tables(&self) -> [(&'static str, &'static str, String); 3] {
        [
            ("worker-times", "Workers: time", self.times()),
            ("worker-messages", "Workers: messages", self.messages()),
            ("worker-trips", "Workers: round trips", self.trips()),
        ]
    }

    fn times(&self) -> String {
        let row = |&Workload {
                       part, label, kind, ..
                   }: &Workload| {
            let (unit, of_seconds): (_, fn(f64) -> f64) = match kind {
                Kind::File(_) => ("MiB/s", f64::recip),
                _ if part == INSIDE => ("µs", |it| it * 1e6),
                _ => ("ms", |it| it * 1e3),
            };
            let at = |place| cell(self.each(label, |it| of_seconds(it[place as usize].time())));
            let [local, near, far] = PLACES.map(at);
            let ratios = [Near, Far].map(|place| cell(self.each(label, ratio(place, Local))));
            let [near_ratio, far_ratio] = ratios;
            (
                format!("{label}, {unit}"),
                [local, near, far, near_ratio, far_ratio],
            )
        };
        let header = [
            "Emulated",
            "Local server",
            "Worker, no delay",
            "Worker, 10 ms",
            "Time against local, no delay",
            "The same, 10 ms",
        ];
        rows(&header, WORKLOADS.iter().map(row))
    }

    fn messages(&self) -> String {
        let row = |&Workload { label, .. }: &Workload| {
            let messages = self.on_worker(label, |it| it.messages);
            let most = messages.iter().copied().reduce(f64::max);
            let operations = median(self.on_worker(label, |it| it.operations));
            let cells = [operations, median(messages), most];
            (label, cells.map(|it| Some(format!("{:.0}", it?))))
        };
        let header = [
            "A sample on the worker",
            "Operations",
            "Messages",
            "The most in any sample",
        ];
        rows(&header, inside().map(row))
    }

    fn trips(&self) -> String {
        let row = |(name, label)| {
            let counted = [Near, Far].map(|place| cell(self.each(label, round_trips(place))));
            let [near, far] = counted;
            (name, [near, far, cell(self.each(label, slope))])
        };
        let header = [
            "Round trips",
            "Counted, no delay",
            "Counted, 10 ms",
            "Emulated time added by the delay, over 10 ms",
        ];
        let work = [
            ("a transaction of sqlite3", "sqlite3"),
            ("Python's start", "python"),
        ];
        let mut text = rows(&header, work.map(row));
        if let Some([syncs, locks]) = self.syncs_and_lock_changes.map(|it| it.map(figure)) {
            text += &format!("\nA transaction has {syncs} syncs and {locks} lock changes.\n");
        }
        text
    }

    pub fn targets(&self) -> Vec<Target> {
        let one = |label: &str, values: Vec<f64>| (label.to_owned(), median(values));
        let of = |label, figure: &dyn Fn(&Round) -> f64| one(label, self.each(label, figure));
        let messages = |it: &Workload| one(it.label, self.on_worker(it.label, |it| it.messages));
        let compute = |(name, place)| one(name, self.each("numeric-sort", ratio(place, Local)));
        let allowed = self.syncs_and_lock_changes.iter().flatten().sum::<f64>();
        let share = |round: &Round| 100.0 * ratio(Near, Far)(round);
        vec![
            target(
                "What the kernel serves inside sends no message",
                inside().map(messages).collect(),
                0,
                Bound::AtMost(0.0),
            ),
            target(
                "Compute is no slower than with a local server, emulated: the ratio is at most 1",
                [("no delay", Near), ("10 ms", Far)].map(compute).into(),
                2,
                Bound::AtMost(1.0),
            ),
            target(
                "With no delay, sqlite3 takes at most 1.5 times as long, emulated",
                vec![of("sqlite3", &ratio(Near, Local))],
                2,
                Bound::AtMost(1.5),
            ),
            target(
                "At 10 ms, it makes at most 1 round trip for each sync or lock change",
                vec![of("sqlite3", &|round| round_trips(Far)(round) / allowed)],
                2,
                Bound::AtMost(1.0),
            ),
            target(
                "At 10 ms, 100 MiB in order go at 70% or more of the speed with no delay, emulated",
                vec![of("read", &share), of("write", &share)],
                0,
                Bound::AtLeast(70.0),
            ),
            target(
                "At 10 ms, Python's start takes under 100 round trips",
                vec![of("python", &round_trips(Far))],
                0,
                Bound::Under(100.0),
            ),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_measured_has_no_table_and_meets_nothing() {
        let nothing = Workers::default();
        assert!(nothing.tables().iter().all(|it| it.2.is_empty()) && !nothing.is_partial());
        let targets = nothing.targets();
        assert!(targets.iter().all(|it| it.verdict() == "not all measured"));
    }

    #[test]
    fn figures_are_for_an_operation_and_against_the_right_place() {
        let round = [(0.1, 0.0), (0.2, 100.0), (1.4, 130.0)].map(|(seconds, round_trips)| Sample {
            operations: 10.0,
            seconds,
            round_trips,
            messages: 0.0,
        });
        let workers = Workers {
            rounds: ["sqlite3", "read"]
                .map(|it| (it.into(), vec![round]))
                .into(),
            syncs_and_lock_changes: Some([4.0, 6.0]),
        };
        let figures = Vec::from_iter(workers.targets().iter().map(Target::figures));
        assert_eq!(
            figures[2..5],
            ["sqlite3 **2.00**", "sqlite3 **1.30**", "read **14**"]
        );
        assert!(
            workers
                .trips()
                .contains("| 10.0 (once) | 13.0 (once) | 12.0 (once) |")
        );
        assert!(workers.is_partial());
    }
}
