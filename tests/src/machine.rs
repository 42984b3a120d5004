//! One `vmpl boot` process with the agent in it.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use crate::audit;
use crate::counters::wait_for_fresh;
use crate::extent::stretched;
use crate::process::Outcome;
use crate::runner::Places;
use crate::wire::Request;

/// Far above the usual times: tests share the machine with compilers.
const BOOT_LIMIT: Duration = Duration::from_secs(180);
/// How long after a command's own limit the agent may stay silent.
const GRACE: Duration = Duration::from_secs(30);

/// A bare "WARNING:" would match the notices about CPU flaws.
const COMPLAINTS: &[&str] = &[
    "WARNING: CPU:",
    "BUG:",
    "kernel BUG at",
    "Oops",
    "unchecked MSR access error",
    "Kernel panic",
    "rcu: INFO:",
    "blocked for more than",
    // A debug kernel's. Each report from lockdep or RCU has a rule of these above its title.
    "] =====",
    "DEBUG_LOCKS_WARN_ON",
    "turning off the locking correctness validator",
];

pub(crate) struct Machine {
    vmpl: Child,
    requests: Sender<Request>,
    replies: Receiver<io::Result<Outcome>>,
    /// What it was booted with, beyond what every guest gets.
    pub options: Vec<String>,
    /// Holds the console, the counters and the like.
    files: PathBuf,
    pub agent: PathBuf,
    /// The grant map before any sandbox: the proxies' own pages.
    pub baseline: String,
    /// Kernel messages from before the console showed warnings, until they have been checked.
    boot_log: String,
    console_checked: usize,
    /// The limit of the request that has no reply yet.
    pending: Option<Duration>,
    /// Something may be left running, so no further test should use this guest.
    spoiled: bool,
}

impl Machine {
    pub fn boot(places: &Places, options: &[&str]) -> Result<Self, String> {
        let mut machine = Self::spawn(places, options)
            .map_err(|error| format!("cannot run {}: {error}", places.vmpl().display()))?;
        machine.send(Request {
            dir: "/".into(),
            // A quiet console would leave warnings out.
            script: "dmesg --console-level notice && dmesg".into(),
            input: Vec::new(),
            limit: BOOT_LIMIT,
        });
        match machine.receive() {
            Ok(Outcome { output, .. }) if output.status == 0 => {
                machine.boot_log = output.out();
                machine.baseline = machine.grant_map();
                Ok(machine)
            }
            Ok(Outcome { output, .. }) => Err(format!("dmesg failed in the guest: {output:?}")),
            Err(why) => Err(format!("no guest: {why}\n{}", machine.last_words())),
        }
    }

    fn spawn(places: &Places, options: &[&str]) -> io::Result<Self> {
        let files = tempfile::Builder::new()
            .prefix("guest-")
            .tempdir_in(&places.scratch)?
            .keep();
        let mut vmpl = Command::new(places.vmpl())
            .arg("boot")
            .arg("--counters")
            .arg(files.join("counters.json"))
            .arg("--machine")
            .arg(format!("grant-map={}", files.join("grant-map").display()))
            .arg("--machine")
            .arg(format!("chip={}", places.chip().display()))
            .arg("--console")
            .arg(files.join("console"))
            .args(options.iter().map(|&option| match option {
                crate::TRACED => format!("--machine=trace={}", files.join("trace").display()),
                _ => option.into(),
            }))
            .arg("--")
            .arg(places.agent())
            .current_dir(&places.scratch)
            .env("PATH", crate::SYSTEM_PATH)
            .env("XDG_STATE_HOME", &files)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(files.join("stderr"))?)
            .spawn()?;

        // A hung guest blocks reads and writes alike, so a thread does both.
        let mut stdin = vmpl.stdin.take().expect("stdin is piped");
        let mut stdout = BufReader::new(vmpl.stdout.take().expect("stdout is piped"));
        let (requests, to_send) = mpsc::channel::<Request>();
        let (received, replies) = mpsc::channel();
        thread::spawn(move || {
            to_send.iter().try_for_each(|request| {
                received.send(
                    request
                        .send(&mut stdin)
                        .and_then(|()| Outcome::receive(&mut stdout)),
                )
            })
        });
        Ok(Self {
            vmpl,
            requests,
            replies,
            options: Vec::from_iter(options.iter().map(ToString::to_string)),
            files,
            agent: places.agent(),
            baseline: String::new(),
            boot_log: String::new(),
            console_checked: 0,
            pending: None,
            spoiled: false,
        })
    }

    pub fn files(&self) -> &Path {
        &self.files
    }

    #[track_caller]
    pub fn send(&mut self, mut request: Request) {
        request.limit = stretched(request.limit);
        assert!(
            self.pending.is_none(),
            "the guest runs one command at a time"
        );
        self.pending = Some(request.limit);
        self.requests
            .send(request)
            .expect("the thread lives as long as the machine");
    }

    pub fn receive(&mut self) -> Result<Outcome, String> {
        let limit = self.pending.expect("a request was sent") + GRACE;
        match self.replies.recv_timeout(limit) {
            Ok(Ok(outcome)) => {
                self.pending = None;
                self.spoiled |= outcome.timed_out;
                Ok(outcome)
            }
            Ok(Err(error)) => {
                // Give `vmpl boot` a moment to say why.
                thread::sleep(Duration::from_secs(1));
                Err(match self.vmpl.try_wait() {
                    Ok(Some(status)) => format!("the guest died ({status})"),
                    _ => format!("the agent's reply is broken: {error}"),
                })
            }
            Err(RecvTimeoutError::Timeout) => Err(format!("the guest hangs: silent for {limit:?}")),
            Err(RecvTimeoutError::Disconnected) => Err("the guest's I/O thread died".into()),
        }
    }

    /// Checks, at the end of a test, that the guest still answers, its kernel is content, and the
    /// lower levels have given back all that they were granted.
    pub fn check(&mut self) -> Result<(), String> {
        if self.pending.is_some() {
            return Err("the guest never finished its last command".into());
        }
        self.send(Request {
            dir: "/".into(),
            script: ":".into(),
            input: Vec::new(),
            limit: GRACE,
        });
        self.receive()?;

        let console = fs::read(self.files.join("console")).map_err(|e| format!("console: {e}"))?;
        // A line that is still being written is left for the next check.
        let end = console
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |last| last + 1);
        let new = String::from_utf8_lossy(&console[self.console_checked..end]);
        self.console_checked = end;
        let log = std::mem::take(&mut self.boot_log) + &new;
        match complaint(&log) {
            Some(text) => {
                self.spoiled = true;
                Err(format!("the guest's kernel complained:\n{text}"))
            }
            None => self.check_grants(),
        }
    }

    fn check_grants(&mut self) -> Result<(), String> {
        // The tasks of a sandbox that has ended may still be dying.
        let start = Instant::now();
        while start.elapsed() < stretched(GRACE) {
            if self.grant_map() == self.baseline {
                return Ok(());
            }
        }
        self.spoiled = true;
        let sizes = |map: &str| audit::parse(map).map(|grants| grants.len());
        Err(format!(
            "the grants of VMPL2 and VMPL3 are not as at boot: {:?} pages, and {:?} then",
            sizes(&self.read("grant-map")),
            sizes(&self.baseline)
        ))
    }

    #[track_caller]
    pub fn grant_map(&self) -> String {
        // The map is rewritten only when it changes, but in the same round as the counters.
        wait_for_fresh(&self.files.join("counters.json"));
        self.read("grant-map")
    }

    pub fn reusable(&self) -> bool {
        self.pending.is_none() && !self.spoiled
    }

    pub fn read(&self, file: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.files.join(file)).unwrap_or_default()).into_owned()
    }

    /// The ends of the console and of what `vmpl boot` printed.
    pub fn last_words(&self) -> String {
        let tail = |file: &str| {
            let text = self.read(file);
            let lines: Vec<&str> = text.lines().collect();
            let tail = lines[lines.len().saturating_sub(40)..].join("\n");
            format!("--- end of {}\n{tail}\n", self.files.join(file).display())
        };
        tail("console") + &tail("stderr")
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // The emulator and virtiofsd never outlive `vmpl boot`. Errors mean that it is gone.
        let _ = self.vmpl.kill();
        let _ = self.vmpl.wait();
    }
}

/// The first complaint in a kernel log, with the lines that follow it.
fn complaint(log: &str) -> Option<String> {
    let lines: Vec<&str> = log
        .lines()
        .skip_while(|line| !COMPLAINTS.iter().any(|word| line.contains(word)))
        .take(60)
        .collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use super::complaint;

    #[test]
    fn only_the_kernels_own_trouble_is_a_complaint() {
        let harmless = "Speculative Return Stack Overflow: WARNING: See the manual\n\
                        traps: a.out[90] general protection fault ip:401000\n";
        assert_eq!(complaint(harmless), None);
        let warning = "[ 9.1] WARNING: CPU: 1 PID: 90 at mm/gup.c:229\n[ 9.1] Call Trace:";
        assert_eq!(
            complaint(&format!("{harmless}{warning}\n")).as_deref(),
            Some(warning)
        );
    }
}
