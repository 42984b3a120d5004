//! A job on a worker, against the same enclave with a local server.

mod rig;
mod tables;
mod work;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Options;
use super::results::Results;
use crate::project::Project;
use rig::Rig;

pub const GROUP: &str = "worker";
const INSIDE: &str = "worker::inside";
const COMPUTE: &str = "worker::compute";
const SQLITE: &str = "worker::sqlite3";
const FILES: &str = "worker::files";
const PYTHON: &str = "worker::python";
pub const NAMES: [&str; 5] = [INSIDE, COMPUTE, SQLITE, FILES, PYTHON];

const DELAY: Duration = Duration::from_millis(10);
const FILE_MIB: u32 = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Local,
    /// On the worker, with no added delay.
    Near,
    /// The same, at a round trip of [`DELAY`].
    Far,
}

const PLACES: [Place; 3] = [Place::Local, Place::Near, Place::Far];

#[derive(Clone, Copy)]
enum Kind {
    /// The arguments of `work`, and the milliseconds of a sample.
    Work(&'static str, u64),
    /// The verb of `bundled files`.
    File(&'static str),
    Python,
}

struct Workload {
    /// The one of [`NAMES`] that selects it.
    part: &'static str,
    label: &'static str,
    kind: Kind,
    rounds: usize,
}

const fn workload(part: &'static str, label: &'static str, kind: Kind, rounds: usize) -> Workload {
    Workload {
        part,
        label,
        kind,
        rounds,
    }
}

const SQLITE_WORK: &str = "sqlite3";

#[rustfmt::skip]
const WORKLOADS: [Workload; 10] = [
    workload(INSIDE, "dup", Kind::Work("dup", 400), 3),
    workload(INSIDE, "futex", Kind::Work("futex", 400), 3),
    workload(INSIDE, "pipe", Kind::Work("pipe", 400), 3),
    workload(INSIDE, "mmap", Kind::Work("mmap", 400), 3),
    workload(INSIDE, "tmp", Kind::Work("small-files /tmp", 400), 3),
    workload(COMPUTE, "numeric-sort", Kind::Work("numeric-sort", 500), 9),
    workload(SQLITE, "sqlite3", Kind::Work(SQLITE_WORK, 1000), 5),
    workload(FILES, "read", Kind::File("read"), 3),
    workload(FILES, "write", Kind::File("write"), 3),
    workload(PYTHON, "python", Kind::Python, 5),
];

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
struct Sample {
    /// For a file, its MiB.
    operations: f64,
    seconds: f64,
    /// The TCP segments with data that the worker sent in the middle of a sample of `work`, less a heartbeat's.
    messages: f64,
    round_trips: f64,
}

/// By [`Place`].
type Round = [Sample; 3];

#[derive(Default, Deserialize, Serialize)]
pub struct Workers {
    /// By label.
    rounds: BTreeMap<String, Vec<Round>>,
    /// For each of sqlite3's transactions.
    syncs_and_lock_changes: Option<[f64; 2]>,
}

/// `save` is called after each workload.
pub fn measure(
    project: &Project,
    options: &Options,
    results: &mut Results,
    save: impl Fn(&Results) -> Result<()>,
) -> Result<()> {
    let workloads = Vec::from_iter(WORKLOADS.iter().filter(|it| options.selects(it.part)));
    if workloads.is_empty() {
        return Ok(());
    }
    let rig = Rig::start(project, options.cpus.get())?;
    for workload in workloads {
        let (start, mut rounds) = (Instant::now(), Vec::new());
        for number in 0..options.samples.map_or(workload.rounds, usize::from) {
            let mut round = Round::default();
            for &place in PLACES.iter().cycle().skip(number).take(PLACES.len()) {
                round[place as usize] = work::sample(&rig, place, workload.kind)?;
            }
            rounds.push(round);
        }
        let workers = &mut results.workers;
        workers.rounds.insert(workload.label.into(), rounds);
        if workload.part == SQLITE {
            workers.syncs_and_lock_changes = Some(work::syncs_and_lock_changes(&rig)?);
        }
        let (part, label, seconds) = (workload.part, workload.label, start.elapsed().as_secs_f64());
        eprintln!("xtask: {part}: {label}, in {seconds:.1} s");
        save(results)?;
    }
    Ok(())
}

impl Workers {
    /// Whether some of [`GROUP`] was measured, and some was not.
    pub fn is_partial(&self) -> bool {
        (1..WORKLOADS.len()).contains(&self.rounds.len())
    }
}
