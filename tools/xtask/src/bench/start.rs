//! How long it takes to run `true` in a guest that stays, beside bubblewrap and runsc.
//!
//! Those two are timed on the host, where a user would otherwise run them, and in an emulated guest,
//! where they bear the same cost of emulation as we do.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::catalog::Config;
use super::startup::vmpl_with_time_limit;
use super::stats::Summary;
use super::{SYSTEM_PATH, inputs};
use crate::command::{self, Run};
use crate::project::Project;
use crate::setup::packages;

const BUBBLEWRAP: &str = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev --tmpfs /tmp";
const AT_ONCE: usize = 50;
/// `bash -c TIMER bash RUNS COMMAND…` prints the microseconds of each run but the first. A pause before
/// each lets the last one's leftovers be cleared away, as between a user's commands.
const TIMER: &str = r#"runs=$1; shift; "$@" >/dev/null || exit
    for _ in $(seq "$runs"); do
        sleep 0.5; start=${EPOCHREALTIME/[.,]}; "$@" >/dev/null || exit; echo $((${EPOCHREALTIME/[.,]} - start))
    done"#;

#[derive(Deserialize, Serialize)]
pub struct Start {
    what: String,
    place: String,
    /// Empty if it does not run there.
    seconds: Vec<f64>,
}

pub fn measure(project: &Project, runs: usize) -> Result<Vec<Start>> {
    packages::install(&project.cache, &["bubblewrap"])?;
    let runsc = inputs::runsc(&project.cache)?;
    let scratch = project.work.lock("start")?;
    let directory = scratch.path("");
    let name = format!("bench-{}", std::process::id());
    let vmpl = |arguments: &[&str]| {
        let mut vmpl = vmpl_with_time_limit(project);
        vmpl.args(arguments).current_dir(&directory);
        vmpl
    };
    let on_host = || {
        let mut timeout = command::new("timeout");
        timeout
            .arg("300")
            .env("PATH", SYSTEM_PATH)
            .current_dir(&directory);
        timeout
    };
    let ours = project.vmpl().get_program().to_string_lossy().into_owned();
    let mut starts = Vec::new();
    let mut add = |what: &str, place: &str, seconds| {
        starts.push(Start {
            what: what.into(),
            place: place.into(),
            seconds,
        })
    };

    for (what, option) in [
        ("`vmpl run --guest`", &[][..]),
        ("`vmpl run --guest --enclave`", &["--enclave"]),
    ] {
        vmpl(&["guest", "start", &name, "--timeout=10m"])
            .args(option)
            .run()?;
        let words = [&[&ours, "run", "--guest", &name][..], option, &["--"]].concat();
        let timed = time(on_host(), runs, &words);
        let together = option
            .is_empty()
            .then(|| all_at_once(|| vmpl(&["run", "--guest", &name, "--", "true"])));
        vmpl(&["guest", "stop", &name]).run()?;
        add(what, "from the host, in an emulated guest", timed?);
        if let Some(seconds) = together {
            add(
                &format!("{AT_ONCE} of those at once, until the last has ended"),
                "the same",
                vec![seconds?],
            );
        }
    }
    let in_guest = || vmpl(&["boot", &format!("--share={}:static", runsc.display()), "--"]);
    let launcher = Config::Runsc.launcher();
    let launcher = Path::new(&runsc)
        .join(&*launcher)
        .to_string_lossy()
        .into_owned();
    for (what, launcher) in [("bubblewrap", BUBBLEWRAP), ("runsc", &launcher)] {
        let words = Vec::from_iter(launcher.split(' '));
        // A host that is itself a container may not let them run.
        add(
            what,
            "on the host, natively",
            time(on_host(), runs, &words).unwrap_or_default(),
        );
        add(
            what,
            "within an emulated guest",
            time(in_guest(), runs, &words)?,
        );
    }
    add(
        "`vmpl run`",
        "within an emulated guest",
        time(in_guest(), runs, &["vmpl", "run", "--"])?,
    );
    Ok(starts)
}

/// `place` runs the command that follows it.
fn time(mut place: Command, runs: usize, launcher: &[&str]) -> Result<Vec<f64>> {
    place
        .args(["bash", "-c", TIMER, "bash", &runs.to_string()])
        .args(launcher)
        .arg("/bin/true");
    let seconds =
        |line: &str| Ok(line.parse::<f64>().context("the timer printed no number")? / 1e6);
    place.read()?.lines().map(seconds).collect()
}

fn all_at_once(run: impl Fn() -> Command) -> Result<f64> {
    let start = Instant::now();
    let children: Vec<_> = (0..AT_ONCE)
        .map(|_| run().stdin(std::process::Stdio::null()).spawn())
        .collect::<Result<_, _>>()?;
    for mut child in children {
        ensure!(
            child.wait()?.success(),
            "one of {AT_ONCE} runs at once failed"
        );
    }
    Ok(start.elapsed().as_secs_f64())
}

pub fn table(starts: &[Start]) -> String {
    let row = |start: &Start| {
        let figures = match Summary::of(start.seconds.iter().copied()) {
            Some(it) => format!(
                "{:.3} | {:.3} to {:.3} | {}",
                it.median,
                it.least,
                it.most,
                start.seconds.len()
            ),
            None => "does not run | | ".into(),
        };
        format!("| {} | {} | {figures} |\n", start.what, start.place)
    };
    let rows = String::from_iter(starts.iter().map(row));
    match rows.is_empty() {
        true => rows,
        false => format!(
            "| `true` under | Where | Median, s | Range | Samples |\n|---|---|---|---|---|\n{rows}"
        ),
    }
}
