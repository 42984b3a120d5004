//! One job of numeric-sort: sealed, in a sandbox, and unconfined.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::site::{PROGRAM, Site, numbers};
use super::{cell, rows};
use crate::bench::counts::{Counters, Timer};
use crate::bench::results::Sample;
use crate::bench::stats::median;
use crate::bench::targets::{Bound, Target, target};

const JOB_IN_MILLISECONDS: &str = "2000";
/// For the service to replace the clone that it has used.
pub const REST: Duration = Duration::from_millis(500);

#[derive(Deserialize, Serialize)]
pub struct Round {
    /// Its counters cover the whole call.
    sealed: Sample,
    sandbox: Sample,
    unconfined: Sample,
    call_seconds: f64,
}

pub fn measure(site: &Site, rounds: usize) -> Result<Vec<Round>> {
    let settings = format!(
        "command = ['{PROGRAM}', 'sort']
         sealed = {{ request = '1KiB', reply = '1KiB', time = '60s', quantum = '1ms', memory = '8MiB' }}"
    );
    site.build("sort", &settings)?;
    let service = site.serve("sort")?;
    let script = format!("while read time how; do echo $time | $how {PROGRAM} sort || exit; done");
    let mut guest = site.boot("other", "boot --enclave", &["sh", "-c", &script])?;

    let sample = |name, job: &mut dyn FnMut() -> Result<[f64; 2]>| {
        thread::sleep(REST);
        let before = site.counters(name)?;
        let [operations, nanoseconds] = job()?;
        anyhow::Ok(Sample {
            operations,
            nanoseconds,
            counters: site.counters(name)?.since(&before),
        })
    };
    let mut round = |time: &str, is_sealed_first: bool| {
        let mut call_seconds = 0.0;
        let mut call = || {
            let reply;
            (reply, call_seconds) = service.call(time)?;
            let found = reply.lines().find_map(numbers);
            found.with_context(|| format!("the service replied {reply:?}"))
        };
        let mut beside = |how| sample("other", &mut || guest.ask(&format!("{time} {how}")));
        let unconfined = beside("")?;
        let (sealed, sandbox) = if is_sealed_first {
            (sample("sort", &mut call)?, beside("vmpl run --")?)
        } else {
            let sandbox = beside("vmpl run --")?;
            (sample("sort", &mut call)?, sandbox)
        };
        ensure!(sealed.counters.ticks[2] > 0, "VMPL2's timer never expired");
        Ok(Round {
            sealed,
            sandbox,
            unconfined,
            call_seconds,
        })
    };
    // The emulator translates everything once.
    round("100", true)?;
    (0..rounds)
        .map(|index| round(JOB_IN_MILLISECONDS, index % 2 == 0))
        .collect()
}

impl Round {
    fn against_sandbox(&self) -> f64 {
        self.sealed.time() / self.sandbox.time()
    }

    /// A clone asks nothing of the outside, so every exit is charged to the timer: those of the
    /// handshake too, and those of Linux's that the unconfined job lacks.
    fn timer(&self) -> Timer {
        let counters = &self.sealed.counters;
        let ticks = counters.ticks[2] as f64;
        let mut timer = Timer {
            period_ns: counters.tick_ns[2] as f64 / ticks,
            exits_in_level: (counters.exits[2] as f64 - counters.entries[2] as f64) / ticks,
            switch_exits: (counters.switch_exits() + 2.0 * counters.slices()) / ticks,
        };
        let linuxs = |counters: &Counters| counters.other_exits(&timer);
        let added = linuxs(counters) - linuxs(&self.unconfined.counters);
        timer.switch_exits += added.max(0.0) / ticks;
        timer
    }

    fn projected_percent(&self, gigahertz: f64) -> f64 {
        100.0 * (1.0 / (1.0 - self.timer().share(gigahertz)) - 1.0)
    }
}

pub fn table(rounds: &[Round], gigahertz: f64) -> String {
    let row = |label, figure: &dyn Fn(&Round) -> f64| (label, [cell(rounds.iter().map(figure))]);
    rows(
        &["Figure", "Median"],
        [
            row("a pass, sealed against a sandbox, emulated", &|it| {
                it.against_sandbox()
            }),
            row("a pass, sealed against unconfined, emulated", &|it| {
                it.sealed.time() / it.unconfined.time()
            }),
            row("`vmpl enclave call` less the job, emulated ms", &|it| {
                it.call_seconds * 1e3 - it.sealed.nanoseconds / 1e6
            }),
            row("a slice, ms", &|it| it.timer().period_ns / 1e6),
            row("exits for each slice", &|it| it.timer().exits()),
            row("time added to unconfined, projected %", &|it| {
                it.projected_percent(gigahertz)
            }),
        ],
    )
}

pub fn targets(rounds: &[Round], gigahertz: f64) -> [Target; 2] {
    let figure = |figure: &dyn Fn(&Round) -> f64| {
        vec![("numeric-sort".into(), median(rounds.iter().map(figure)))]
    };
    [
        target(
            "A sealed job is no slower than in a sandbox, emulated: the ratio is at most 1",
            figure(&Round::against_sandbox),
            2,
            Bound::AtMost(1.0),
        ),
        target(
            "Projected to hardware, it adds under 3% to the unconfined time",
            figure(&|it| it.projected_percent(gigahertz)),
            2,
            Bound::Under(3.0),
        ),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_exit_that_the_unconfined_job_lacks_is_charged_to_a_slice() {
        let sample = |mut counters: Counters, halts| {
            counters.exits[1] += halts;
            Sample {
                operations: 1.0,
                nanoseconds: 1.0,
                counters,
            }
        };
        let round = |trips, halts| Round {
            sealed: sample(Counters::of(trips, 100), halts),
            sandbox: sample(Counters::default(), 0),
            unconfined: sample(Counters::default(), 50),
            call_seconds: 0.0,
        };
        let rounds = [round(0, 0), round(100, 50), round(100, 450)];
        assert_eq!(
            rounds.each_ref().map(|it| it.timer().exits()),
            [5.0, 7.0, 11.0]
        );
        let [_, projected] = targets(&rounds[2..], 2.0);
        assert_eq!(projected.figures(), "numeric-sort **3.24**");
    }
}
