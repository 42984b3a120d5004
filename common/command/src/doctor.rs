//! What `vmpl doctor` prints. The host's checks and the guest's make one report.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::Output;

use vmpl_evidence::LaunchDigest;
use vmpl_policy::Escaped;

/// The exit status if a check has failed.
pub const UNHEALTHY: u8 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// Outside a guest: check only this machine, and boot no guest
    #[arg(long)]
    pub no_boot: bool,

    /// The launch digest that the guest should have [default: outside a guest, the image's]
    #[arg(long, value_name = "HEX")]
    pub digest: Option<LaunchDigest>,
}

/// What was found and, unless all is well, what to do.
pub enum Finding {
    Ok(String),
    /// Sandboxes work, but one of their features does not.
    Warning(String),
    Failure(String),
    /// Why it could not be tried.
    Skipped(String),
}

pub type Check = (&'static str, fn() -> Finding);

#[derive(Default)]
pub struct Report {
    pub failed: bool,
    pub passed: Vec<&'static str>,
}

impl Report {
    pub fn add(&mut self, name: &'static str, finding: Finding) {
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

    pub fn run(&mut self, checks: &[Check]) {
        checks
            .iter()
            .for_each(|(name, check)| self.add(name, check()));
    }

    pub fn status(&self) -> u8 {
        if self.failed { UNHEALTHY } else { 0 }
    }

    /// The status must come out right even if nobody reads.
    pub fn print(&self, line: impl Display) {
        let _ = writeln!(io::stdout(), "{}", vmpl_process::message::inert(line));
    }
}

/// What a bug report needs to know of any machine.
pub fn system() -> Finding {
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

pub fn read(path: &str) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    Some(text.trim().to_owned())
}

/// How a program ended, with its last words, on one line.
pub fn last_words(output: &Output) -> String {
    let errors = String::from_utf8_lossy(&output.stderr);
    match errors.lines().next_back() {
        Some(line) => Escaped(line.trim_start_matches("vmpl: ")).to_string(),
        None => output.status.to_string(),
    }
}
