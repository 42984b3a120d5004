//! The part of the plan that says how the command is confined.

use std::ffi::OsString;
use std::fmt::{self, Display, Formatter};
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vmpl_abi::LowerLevel;
use vmpl_policy::{ExecuteOnly, Policy, Source};

use super::Bundle;

/// A sandbox that the host has asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Confinement {
    pub sandbox: Sandbox,
    /// The text that the host has checked, since the guest may not see the file. `None` stands for
    /// the built-in policy.
    pub policy: Option<PolicyText>,
    /// The stream that leads to each of the user's files.
    pub outputs: Outputs<u8>,
    /// What the host's file servers keep from change, besides repositories. It only explains refusals.
    pub protected: Vec<OsString>,
    /// The run's own files, if those servers started before it. The module keeps these from change.
    pub own_files: Vec<OsString>,
    /// A work tree that has appeared since then. The module keeps other repositories out of it.
    pub work_tree: Option<OsString>,
    /// The supervisor says it once all is set up, so that a failure on the way is the only message.
    pub notice: Option<String>,
}

/// The options of `vmpl run` that mean the same wherever it is typed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sandbox {
    pub mode: Mode,
    /// The program runs in an enclave, and the sandbox holds only its server.
    pub enclave: bool,
    /// The enclave runs this, and the command only names its file.
    pub bundle: Option<Bundle>,
    #[serde(with = "level")]
    pub level: Option<LowerLevel>,
    /// Overrides the policy's.
    pub execute_only: Option<ExecuteOnly>,
    pub time_limit: Option<Duration>,
    pub trace: bool,
    /// In [`Mode::Learn`], also tell each path that the program looks for, as a bundle needs its links.
    pub learns_names: bool,
    pub probes: Vec<Probe>,
    /// For the program alone. In the supervisor's environment, `LD_PRELOAD` and the like would run
    /// the program's libraries unconfined.
    pub variables: Vec<(OsString, OsString)>,
}

/// In any mode the guards, the limits and the image's policy are enforced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    #[default]
    Enforce,
    /// The summary says what the policy would have stopped.
    Audit,
    /// [`Outputs::learned`] gets that instead.
    Learn,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PolicyText {
    /// What the user calls it.
    pub name: String,
    pub text: String,
    /// Where its relative paths start.
    pub directory: OsString,
}

impl From<Source> for PolicyText {
    fn from(source: Source) -> Self {
        Self {
            name: source.name,
            text: source.text,
            directory: source.directory.into(),
        }
    }
}

impl PolicyText {
    pub fn parse(self) -> Result<Policy, vmpl_policy::Error> {
        let source = Source {
            name: self.name,
            text: self.text,
            directory: self.directory.into(),
        };
        source.parse()
    }
}

/// What a run writes for the user. On the way each is in turn a file, a stream and a descriptor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outputs<T> {
    pub log: Option<T>,
    pub report: Option<T>,
    /// Without it, a trace goes to stderr.
    pub trace: Option<T>,
    /// Takes each [`Entry`](crate::learned::Entry) that the policy lacks.
    pub learned: Option<T>,
    /// Takes each path that a bundle's program has missed, on a line.
    pub missed: Option<T>,
}

impl<T> Outputs<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let all = [
            &self.log,
            &self.report,
            &self.trace,
            &self.learned,
            &self.missed,
        ];
        all.into_iter().flatten()
    }

    /// Goes in the order of [`Outputs::iter`].
    pub fn try_map<U, E>(&self, mut f: impl FnMut(&T) -> Result<U, E>) -> Result<Outputs<U>, E> {
        let mut map = |output: &Option<T>| output.as_ref().map(&mut f).transpose();
        Ok(Outputs {
            log: map(&self.log)?,
            report: map(&self.report)?,
            trace: map(&self.trace)?,
            learned: map(&self.learned)?,
            missed: map(&self.missed)?,
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    pub file: String,
    /// A symbol, or `0x` and an offset in the file.
    pub place: String,
}

impl FromStr for Probe {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.rsplit_once(':');
        let parts = parts.filter(|(file, place)| !file.is_empty() && !place.is_empty());
        let (file, place) = parts.ok_or("expected FILE:SYMBOL or FILE:0xOFFSET")?;
        let (file, place) = (file.into(), place.into());
        Ok(Self { file, place })
    }
}

/// As the user wrote it.
impl Display for Probe {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.place)
    }
}

mod level {
    use serde::de::Error;
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(level: &Option<LowerLevel>, to: S) -> Result<S::Ok, S::Error> {
        level.map(|level| u64::from(level.vmpl())).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<LowerLevel>, D::Error> {
        let check = |vmpl| LowerLevel::new(vmpl).ok_or(Error::custom("no such level"));
        Option::deserialize(from)?.map(check).transpose()
    }
}
