//! Takes one sample. Each is a run of its own, so that TCP and the kernel know only one delay.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use vmpl_test_network::{Recording, Side};

use super::rig::{Rig, WORK};
use super::{FILE_MIB, Kind, Place, SQLITE_WORK, Sample};
use crate::bench::SYSTEM_PATH;
use crate::bench::bundles::site::{PROGRAM, Talk, numbers};
use crate::{command, files};

pub fn sample(rig: &Rig, place: Place, kind: Kind) -> Result<Sample> {
    match kind {
        Kind::Work(arguments, milliseconds) => {
            let duration = Duration::from_millis(milliseconds);
            let mut work = Talk::start(&mut rig.run(place, &format!("{WORK} {arguments}")))?;
            // The emulator has the code yet to translate.
            repeat(rig, &mut work, duration / 4)?;
            let sample = repeat(rig, &mut work, duration)?;
            quit(work).map(|()| sample)
        }
        Kind::File(verb) => file(rig, place, verb),
        Kind::Python => python(rig, place),
    }
}

/// tools/bench/work.c has the protocol.
fn repeat(rig: &Rig, work: &mut Talk, duration: Duration) -> Result<Sample> {
    work.after("@ready")?;
    work.send(&duration.as_nanos().to_string())?;
    work.after("@mark")?;
    let start = Instant::now();
    let between_marks = || work.send("").and_then(|()| work.after("@mark"));
    let (marked, recording) = rig.network.line.record(between_marks);
    marked?;
    work.send("")?;
    let line = work.after("@sample ")?;
    let [operations, nanoseconds] = numbers(&line).with_context(|| format!("no sample: {line}"))?;
    Ok(Sample {
        operations,
        seconds: nanoseconds / 1e9,
        messages: messages(&recording, start, duration),
        // The marks' own is no part of the work.
        round_trips: recording.round_trips().saturating_sub(1) as f64,
    })
}

fn quit(mut work: Talk) -> Result<()> {
    work.after("@ready")?;
    work.send("0")?;
    work.finish().map(drop)
}

/// The marks' own messages lie in the first and the last tenth. What is left is shorter than a second, and so has
/// at most one heartbeat, which the client sends and the worker answers.
fn messages(recording: &Recording, start: Instant, duration: Duration) -> f64 {
    let middle = start + duration / 10..start + duration * 9 / 10;
    let [client, worker] = [Side::Client, Side::Worker].map(|side| {
        let segments = recording.segments(side);
        segments.filter(|it| middle.contains(&it.sent)).count()
    });
    worker.saturating_sub(client.min(1)) as f64
}

fn file(rig: &Rig, place: Place, verb: &str) -> Result<Sample> {
    // A new one, which no guest has cached.
    let file = tempfile::NamedTempFile::new_in(rig.site.path("."))?.into_temp_path();
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    if verb == "read" {
        rig.site.make_file(&name, FILE_MIB)?;
    }
    let mut program = Talk::start(&mut rig.run(place, &format!("{PROGRAM} files {name}")))?;
    program.after("ready")?;
    let seconds = program.seconds(verb, FILE_MIB, 0)?;
    program.finish()?;
    let size = file.metadata()?.len();
    ensure!(size == u64::from(FILE_MIB) << 20, "{size} bytes arrived");
    Ok(Sample {
        operations: FILE_MIB.into(),
        seconds,
        ..Sample::default()
    })
}

fn python(rig: &Rig, place: Place) -> Result<Sample> {
    let mut command = rig.run(place, "python3 -c pass");
    let start = Instant::now();
    let (ended, recording) = (rig.network.line).record(|| Talk::start(&mut command)?.finish());
    ended?;
    Ok(Sample {
        operations: 1.0,
        seconds: start.elapsed().as_secs_f64(),
        round_trips: recording.round_trips() as f64,
        ..Sample::default()
    })
}

/// For each transaction, by strace on the host.
pub fn syncs_and_lock_changes(rig: &Rig) -> Result<[f64; 2]> {
    let mut strace = command::new("strace");
    strace
        .args([
            "-f",
            "-o",
            "calls",
            "-e",
            "trace=fsync,fdatasync,fcntl,write",
        ])
        .args([WORK, SQLITE_WORK])
        .current_dir(rig.site.path("."))
        .envs([("PATH", SYSTEM_PATH), ("SCRATCH", ".")]);
    let mut work = Talk::start(&mut strace)?;
    let transactions = repeat(rig, &mut work, Duration::from_secs(1))?.operations;
    quit(work)?;
    let calls = files::read_text(&rig.site.path("calls"))?;
    Ok(count_between_marks(&calls).map(|count| count as f64 / transactions))
}

fn count_between_marks(calls: &str) -> [usize; 2] {
    let calls = calls.split("\"@mark").nth(1).unwrap_or_default();
    ["sync(", "F_SETLK"].map(|word| calls.matches(word).count())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_samples_syncs_and_changes_of_locks_count() {
        let calls = r#"7 fsync(3) = 0
            6 write(1, "@mark\n", 6) = 6
            7 fcntl(3, F_SETLK, {l_type=F_RDLCK}) = 0
            7 fcntl(3, F_GETLK, {l_type=F_UNLCK}) = 0
            7 fdatasync(3 <unfinished ...>
            7 <... fdatasync resumed>) = 0
            7 fcntl(3, F_SETLK, {l_type=F_UNLCK}) = 0
            6 write(1, "@mark\n", 6) = 6
            7 fsync(3) = 0"#;
        assert_eq!(super::count_between_marks(calls), [1, 2]);
    }
}
