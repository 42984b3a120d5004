//! `vmpl doctor`: says what works on this machine, and what to do about the rest.
//!
//! A check is a function that returns a [`Finding`], listed in [`host`], [`guest`] or [`hardware`].

mod experiments;
mod guest;
mod hardware;
mod host;
mod self_test;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::Output;

use igvm_build::LaunchDigest;
use vmpl_policy::Escaped;

/// The exit status if a check has failed.
const UNHEALTHY: u8 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// Outside a guest: check only this machine, and boot no guest
    #[arg(long)]
    no_boot: bool,

    /// The launch digest that the guest should have [default: outside a guest, the image's]
    #[arg(long, value_name = "HEX", value_parser = crate::verify::parse_digest)]
    digest: Option<[u8; 48]>,

    /// From `vmpl doctor` itself.
    #[arg(long, hide = true)]
    role: Option<Role>,

    /// From `vmpl doctor` itself.
    #[arg(long, hide = true)]
    experiment: Option<experiments::Experiment>,

    #[command(flatten)]
    guest: crate::boot::Options,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Role {
    /// Boots a guest and runs the checks in it.
    Boot,
    /// The program of the self-test.
    Probe,
}

/// What was found and, unless all is well, what to do.
enum Finding {
    Ok(String),
    /// Sandboxes work, but one of their features does not.
    Warning(String),
    Failure(String),
    /// Why it could not be tried.
    Skipped(String),
}

type Check = (&'static str, fn() -> Finding);

#[derive(Default)]
struct Report {
    failed: bool,
    passed: Vec<&'static str>,
}

impl Report {
    fn add(&mut self, name: &'static str, finding: Finding) {
        let (verdict, text) = match &finding {
            Finding::Ok(text) => ("ok", text),
            Finding::Warning(text) => ("warn", text),
            Finding::Failure(text) => ("FAIL", text),
            Finding::Skipped(text) => ("skip", text),
        };
        self.failed |= matches!(finding, Finding::Failure(_));
        self.passed
            .extend(matches!(finding, Finding::Ok(_)).then_some(name));
        self.print(format_args!("{verdict:4}  {name:10}  {text}"));
    }

    fn run(&mut self, checks: &[Check]) {
        checks
            .iter()
            .for_each(|(name, check)| self.add(name, check()));
    }

    /// The status must come out right even if nobody reads.
    fn print(&self, line: impl Display) {
        let _ = writeln!(io::stdout(), "{}", crate::message::inert(line));
    }
}

pub fn main(args: Args) -> anyhow::Result<u8> {
    if let Some(experiment) = args.experiment {
        return experiments::run(experiment);
    }
    let (mut report, digest) = (Report::default(), args.digest.map(LaunchDigest));
    match args.role {
        Some(Role::Probe) => return Ok(self_test::probe()),
        Some(Role::Boot) => return host::boot(&args.guest, digest),
        None if vmpl_device::in_snp_guest() => {
            anyhow::ensure!(
                args.guest == crate::boot::Options::default(),
                "this is already an SEV-SNP guest, so the guest options do not apply"
            );
            guest::examine(&mut report);
            hardware::examine(&mut report, digest);
        }
        None => host::examine(&mut report, &args.guest, !args.no_boot),
    }
    Ok(if report.failed { UNHEALTHY } else { 0 })
}

/// What a bug report needs to know of any machine.
fn system() -> Finding {
    let processors = read("/proc/cpuinfo").unwrap_or_default();
    let field = |name| {
        let mut pairs = processors.lines().filter_map(|line| line.split_once(':'));
        let found = pairs.find(|(key, _)| key.trim() == name);
        found.map_or("?", |(_, value)| value.trim())
    };
    Finding::Ok(format!(
        "vmpl {}, Linux {}, {} (family {}, model {}), user {}",
        env!("CARGO_PKG_VERSION"),
        rustix::system::uname().release().to_string_lossy(),
        field("model name"),
        field("cpu family"),
        field("model"),
        rustix::process::geteuid().as_raw(),
    ))
}

fn read(path: &str) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    Some(text.trim().to_owned())
}

/// How a program ended, with its last words, on one line.
fn last_words(output: &Output) -> String {
    let errors = String::from_utf8_lossy(&output.stderr);
    match errors.lines().next_back() {
        Some(line) => Escaped(line.trim_start_matches("vmpl: ")).to_string(),
        None => output.status.to_string(),
    }
}
