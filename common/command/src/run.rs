//! `vmpl run`: turns the options into a sandbox's plan, and opens the files that they name.
//!
//! Who carries the plan out is for a [`Place`] to say: the launcher on a host, or in a guest the
//! supervisor.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use vmpl_abi::LowerLevel;
use vmpl_abi::device::MAX_PROBES;
use vmpl_files::destinations::{Destinations, Sink};
use vmpl_policy::{ExecuteOnly, Policy, Source};
use vmpl_process::exit::Exit;
use vmpl_wire::plan::{Mode, Outputs, Probe, Sandbox};

/// Where a sandbox is made, with the options that only this place has.
pub trait Place: clap::Args {
    /// Whether a root file system may name the program, so that CMD can be left out.
    fn may_have_command(&self) -> bool {
        false
    }

    /// Comes before any file is opened, so that `keep_fds` cannot name one of our own.
    fn check(&self, keep_fds: &[RawFd]) -> Result<()>;

    fn start(self, run: Run) -> Result<Exit>;
}

/// All that the user has asked for, checked.
pub struct Run {
    pub command: Vec<OsString>,
    pub sandbox: Sandbox,
    pub keep_fds: Vec<RawFd>,
    pub policy: Policy,
    /// `None` for the built-in policy.
    pub policy_file: Option<PolicyFile>,
    pub outputs: Outputs<Sink>,
    /// Knows the outputs, and the inputs that they must not be.
    pub destinations: Destinations,
}

pub struct PolicyFile {
    pub path: PathBuf,
    pub source: Source,
}

#[derive(clap::Args)]
pub struct Args<P: Place> {
    /// The policy [default: $VMPL_POLICY, or else the built-in one]
    #[arg(short, long, value_name = "FILE")]
    policy: Option<PathBuf>,

    /// Also hide the program's memory from the guest's Linux
    #[arg(long, conflicts_with_all = ["level", "probe"])]
    enclave: bool,

    /// Enforce only the guards and the limits, and say what the policy would have stopped
    #[arg(long)]
    audit: bool,

    /// Show every syscall, signal and fault, on stderr or in FILE
    #[arg(long, value_name = "FILE", require_equals = true)]
    trace: Option<Option<PathBuf>>,

    /// Show the argument registers whenever the program reaches FILE:SYMBOL or FILE:0xOFFSET
    #[arg(long, value_name = "FILE:SYMBOL")]
    probe: Vec<Probe>,

    #[command(flatten)]
    common: CommonArgs<P>,
}

/// What `vmpl policy learn` takes too.
#[derive(clap::Args)]
pub(crate) struct CommonArgs<P: Place> {
    /// The VMPL to run at [default: the one with fewer sandboxes]
    #[arg(long, value_name = "2|3", value_parser = parse_level)]
    level: Option<LowerLevel>,

    /// Override the policy's execute_only; a debugger needs "off" to read code
    #[arg(long, value_name = "MODE", value_parser = execute_only_parser())]
    execute_only: Option<ExecuteOnly>,

    /// Write denied and logged calls and reads of protected code, as JSON lines [default: $VMPL_LOG]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,

    /// Write how the run ended, what it used and what was refused, as JSON [default: $VMPL_REPORT]
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,

    /// Let the program inherit this descriptor, besides 0 to 2
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(RawFd).range(0..))]
    keep_fd: Vec<RawFd>,

    /// The program and its arguments
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    command: Vec<OsString>,

    #[command(flatten)]
    place: P,
}

fn parse_level(text: &str) -> Result<LowerLevel, &'static str> {
    let level = text.parse().ok().and_then(LowerLevel::new);
    level.ok_or("expected 2 or 3")
}

fn execute_only_parser() -> impl TypedValueParser<Value = ExecuteOnly> {
    PossibleValuesParser::new(ExecuteOnly::ALL.map(ExecuteOnly::name)).try_map(|name| {
        let mode = ExecuteOnly::ALL.into_iter().find(|m| m.name() == name);
        mode.ok_or("unknown mode")
    })
}

pub fn main<P: Place>(args: Args<P>) -> Result<u8> {
    args.common.check()?;
    ensure!(
        args.probe.len() <= MAX_PROBES,
        "there can be at most {MAX_PROBES} probes, as the CPU has no more debug registers"
    );
    let path = (args.policy).or_else(|| std::env::var_os("VMPL_POLICY").map(PathBuf::from));
    let read = |path: PathBuf| Source::read(&path).map(|source| PolicyFile { path, source });
    let (place, mut run) = args.common.prepare(path.map(read).transpose()?)?;

    for probe in &args.probe {
        (run.destinations).spare("the file of a probe", probe.file.as_ref())?;
    }
    run.trace(args.trace)?;
    if args.audit {
        run.sandbox.mode = Mode::Audit;
    }
    run.sandbox.enclave = args.enclave;
    run.sandbox.probes = args.probe;
    place.start(run).map(Exit::conclude)
}

impl<P: Place> CommonArgs<P> {
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            !self.command.is_empty() || self.place.may_have_command(),
            "the program to run is missing: give CMD after --; try --help"
        );
        self.place.check(&self.keep_fd)
    }

    pub(crate) fn prepare(self, policy_file: Option<PolicyFile>) -> Result<(P, Run)> {
        let mut run = Run::new(policy_file, "the policy", self.log, self.report)?;
        (run.command, run.keep_fds) = (self.command, self.keep_fd);
        (run.sandbox.level, run.sandbox.execute_only) = (self.level, self.execute_only);
        Ok((self.place, run))
    }
}

/// The output that `variable` names.
pub(crate) fn implied(variable: &str) -> Option<PathBuf> {
    let path = std::env::var_os(variable).filter(|path| !path.is_empty());
    path.map(PathBuf::from)
}

impl Run {
    /// It has no command yet. Messages say that the policy's file is `what`.
    pub(crate) fn new(
        policy_file: Option<PolicyFile>,
        what: &str,
        log: Option<PathBuf>,
        report: Option<PathBuf>,
    ) -> Result<Self> {
        let (mut policy, mut destinations) = (None, Destinations::default());
        if let Some(file) = &policy_file {
            policy = Some(file.source.parse_for_sandbox()?);
            destinations.spare(what, &file.path)?;
        }
        let mut claim = |named: Option<PathBuf>, variable| {
            let path = named.or_else(|| implied(variable));
            path.map(|path| destinations.claim(&path)).transpose()
        };
        let outputs = Outputs {
            log: claim(log, "VMPL_LOG")?.map(Sink::lines),
            report: claim(report, "VMPL_REPORT")?.map(Sink::one_line),
            trace: None,
            learned: None,
            missed: None,
        };
        Ok(Self {
            command: Vec::new(),
            sandbox: Sandbox::default(),
            keep_fds: Vec::new(),
            policy: policy.unwrap_or_else(Policy::built_in),
            policy_file,
            outputs,
            destinations,
        })
    }

    /// Takes the value of `--trace`.
    pub(crate) fn trace(&mut self, option: Option<Option<PathBuf>>) -> Result<()> {
        if let Some(Some(path)) = &option {
            self.outputs.trace = Some(Sink::lines(self.destinations.claim(path)?));
        }
        self.sandbox.trace = option.is_some();
        Ok(())
    }
}
