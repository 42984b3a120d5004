//! What `vmpl doctor` prints. The host's checks and the guest's make one report. `vmpl verify`
//! prints the like.

use std::io::{self, Write};
use std::process::Output;

use serde_json::{Value, json};
use vmpl_evidence::LaunchDigest;
use vmpl_policy::Escaped;
use vmpl_process::message::inert;

/// The exit status if a check has failed.
pub const UNHEALTHY: u8 = 1;
const JSON_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// Outside a guest: check only this machine, and boot no guest
    #[arg(long)]
    pub no_boot: bool,

    /// The launch digest that the guest should have [default: outside a guest, the image's]
    #[arg(long, value_name = "HEX")]
    pub digest: Option<LaunchDigest>,

    /// Print the checks as one JSON object, at the end
    #[arg(long)]
    pub json: bool,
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

pub struct Report {
    pub failed: bool,
    pub passed: Vec<&'static str>,
    /// Of the column of names.
    pub width: usize,
    /// `None` if each check is printed as it comes.
    json: Option<Vec<Value>>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self {
            failed: false,
            passed: Vec::new(),
            width: 10,
            json: json.then(Vec::new),
        }
    }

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
        self.print(verdict, name, text);
    }

    pub fn run(&mut self, checks: &[Check]) {
        checks
            .iter()
            .for_each(|(name, check)| self.add(name, check()));
    }

    /// Takes a line of another report's text, such as a guest's.
    pub fn relay(&mut self, line: &str) {
        let (verdict, rest) = line.split_once(' ').unwrap_or((line, ""));
        let (name, text) = rest.trim_start().split_once("  ").unwrap_or((rest, ""));
        self.print(verdict, name.trim(), text.trim_start());
    }

    /// Returns the exit status, which must come out right even if nobody reads.
    pub fn finish(self) -> u8 {
        if let Some(checks) = self.json {
            let all = json!({"version": JSON_VERSION, "ok": !self.failed, "checks": checks});
            let _ = writeln!(io::stdout(), "{all}");
        }
        if self.failed { UNHEALTHY } else { 0 }
    }

    fn print(&mut self, verdict: &str, name: &str, text: &str) {
        let ([verdict, name, text], width) = (
            [verdict, name, text].map(|it| inert(it).to_string()),
            self.width,
        );
        match &mut self.json {
            Some(checks) => {
                checks.push(json!({"name": name, "verdict": verdict.to_lowercase(), "text": text}))
            }
            None => drop(writeln!(io::stdout(), "{verdict:4}  {name:width$}  {text}")),
        }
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
