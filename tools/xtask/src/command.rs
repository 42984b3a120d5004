//! Runs other programs. Our stdin and stdout are kept for the program of `cargo xtask run`.

use std::env;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};

/// A command that does not inherit what `cargo run` said about this package.
pub fn new(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

pub fn cargo() -> Command {
    new(env::var_os("CARGO").unwrap_or("cargo".into()))
}

pub trait Run {
    /// Runs to success, with all output on our stderr.
    fn run(&mut self) -> Result<()>;
    /// As `run`, for cargo, which then says nothing if it has nothing to do.
    fn build(&mut self) -> Result<()>;
    /// Runs to success, and returns its stdout.
    fn read_bytes(&mut self) -> Result<Vec<u8>>;
    /// The program and its arguments, for messages.
    fn line(&self) -> String;

    fn read(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.read_bytes()?).into_owned())
    }

    fn succeeded(&self, status: io::Result<ExitStatus>) -> Result<()> {
        let status = status.with_context(|| format!("cannot run `{}`", self.line()))?;
        ensure!(status.success(), "`{}` failed ({status})", self.line());
        Ok(())
    }
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.stdin(Stdio::null()).stdout(io::stderr()).status();
        self.succeeded(status)
    }

    fn build(&mut self) -> Result<()> {
        let child = self
            .stdin(Stdio::null())
            .stdout(io::stderr())
            .stderr(Stdio::piped())
            .spawn();
        let status = child.and_then(|mut child| {
            for line in BufReader::new(child.stderr.take().expect("stderr is piped")).lines() {
                let line = line?;
                if !line.contains("Finished") || !line.contains("target(s) in") {
                    eprintln!("{line}");
                }
            }
            child.wait()
        });
        self.succeeded(status)
    }

    fn read_bytes(&mut self) -> Result<Vec<u8>> {
        let mut stdout = Vec::new();
        let status = self
            .stdin(Stdio::null())
            .stderr(Stdio::inherit())
            .output()
            .map(|output| {
                stdout = output.stdout;
                output.status
            });
        self.succeeded(status).map(|()| stdout)
    }

    fn line(&self) -> String {
        let words = [self.get_program()].into_iter().chain(self.get_args());
        words
            .map(OsStr::to_string_lossy)
            .collect::<Vec<_>>()
            .join(" ")
    }
}
