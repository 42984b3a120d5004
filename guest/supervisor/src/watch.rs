//! The options of `vmpl run` that look into the program: `--audit`, `--trace` and `--probe`.

use std::path::PathBuf;

use anyhow::ensure;
use vmpl_abi::device::MAX_PROBES;

use super::Enforcement;
use super::probe::Probe;
use crate::destinations::{Destinations, Sink};

#[derive(clap::Args)]
pub struct WatchOptions {
    /// Enforce only the guards and the limits, and say what the policy would have stopped
    #[arg(long)]
    audit: bool,

    /// Show every syscall, signal and fault, on stderr or in FILE
    #[arg(long, value_name = "FILE", require_equals = true)]
    trace: Option<Option<PathBuf>>,

    /// Show the argument registers whenever the program reaches FILE:SYMBOL or FILE:0xOFFSET
    #[arg(long, value_name = "FILE:SYMBOL")]
    probe: Vec<Probe>,

    /// From the `vmpl policy learn` that booted this guest.
    #[arg(long, hide = true, value_name = "FILE")]
    lessons: Option<PathBuf>,
}

#[derive(Default)]
pub struct Watch {
    pub audit: bool,
    pub trace: bool,
    /// Instead of stderr.
    pub trace_file: Option<Sink>,
    pub probes: Vec<Probe>,
    /// Takes what the audit finds, instead of the summary.
    pub lessons: Option<Sink>,
    /// What `vmpl run` starts, which needs no entry in `[files]`.
    pub program: Option<PathBuf>,
}

impl WatchOptions {
    pub fn claim(self, destinations: &mut Destinations) -> anyhow::Result<Watch> {
        ensure!(
            self.probe.len() <= MAX_PROBES,
            "there can be at most {MAX_PROBES} probes, as the CPU has no more debug registers"
        );
        for probe in self.probe.iter().map(Probe::to_string) {
            let (file, _) = probe.rsplit_once(':').unwrap_or_default();
            destinations.spare("the file of a probe", file.as_ref())?;
        }
        let mut claim = |path: Option<PathBuf>| {
            let claimed = path.map(|path| destinations.claim(&path).map(Sink::lines));
            claimed.transpose()
        };
        Ok(Watch {
            audit: self.audit,
            trace: self.trace.is_some(),
            trace_file: claim(self.trace.flatten())?,
            probes: self.probe,
            lessons: claim(self.lessons)?,
            program: None,
        })
    }
}

impl Watch {
    pub fn enforcement(&self) -> Enforcement {
        match self.audit {
            true => Enforcement::Audit,
            false => Enforcement::Full,
        }
    }

    /// The options that ask another `vmpl run` for the same, but for the files.
    pub fn options(&self) -> impl Iterator<Item = String> {
        let on_stderr = self.trace && self.trace_file.is_none();
        let flags = [(self.audit, "--audit"), (on_stderr, "--trace")].into_iter();
        let flags = flags.filter(|it| it.0).map(|it| it.1.to_owned());
        flags.chain(self.probes.iter().map(|probe| format!("--probe={probe}")))
    }
}
