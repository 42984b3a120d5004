//! A bash, in the guest or on the host, that keeps one more shell open in each sandbox.
//!
//! Starting a sandbox is slow, so each lives for the whole run. They share one output, which is
//! enough because only one is spoken to at a time. Lines that begin with `@` are answers.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::command::Run;

/// For any one answer. Far above the usual times, so that a busy host gives noise and no failure.
const LIMIT: Duration = Duration::from_secs(180);
/// For ending by itself, once its input has.
const GRACE: Duration = Duration::from_secs(20);

/// Each shell leads a process group, so that nothing outlives the run however that ends.
const FUNCTIONS: &str = r#"
    open() { exec {fd}> >(exec setsid sh -c "$2 sh; echo @gone"); input[$1]=$fd; group[$1]=$!; }
    tell() { echo "$2" >&${input[$1]}; }
    close() { kill -KILL -- -${group[$1]} 2>/dev/null; unset "group[$1]"; }
    trap 'for i in ${!group[@]}; do close $i; done' EXIT
    trap : PIPE
"#;

/// One of the inner shells.
#[derive(Clone, Copy)]
pub struct Channel(usize);

pub struct Shell {
    child: Child,
    lines: Receiver<String>,
    opened: usize,
}

impl Shell {
    /// `bash` is a command that runs one. It runs `set_up` first, which must succeed.
    pub fn start(bash: &mut Command, set_up: &str) -> Result<Self> {
        let (reader, writer) = io::pipe()?;
        bash.stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        let child = bash.spawn();
        // Drop the command's copies of the pipe, or it would never end.
        bash.stdout(Stdio::null()).stderr(Stdio::null());
        let child = child.with_context(|| format!("cannot run `{}`", bash.line()))?;

        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
            lines
                .map(|line| String::from_utf8_lossy(&line).into_owned())
                .try_for_each(|line| sender.send(line))
        });
        let mut shell = Self {
            child,
            lines,
            opened: 0,
        };
        shell.send(&format!(
            "exec 2>&1; set -e\n{set_up}\nset +e{FUNCTIONS}echo @up"
        ))?;
        shell.expect("up")?;
        Ok(shell)
    }

    /// Starts a shell behind `launcher`, and waits for it.
    pub fn open(&mut self, launcher: &str) -> Result<Channel> {
        let channel = Channel(self.opened);
        self.opened += 1;
        self.send(&format!("open {} '{launcher}'", channel.0))?;
        self.tell(channel, "echo @up")?;
        self.expect("up")
            .map(|_| channel)
            .or_else(|error| self.close(channel).and(Err(error)))
    }

    /// Runs a command of the outer shell, which must succeed.
    pub fn run(&mut self, command: &str) -> Result<()> {
        self.send(&format!("{command} && echo @ran || echo @failed"))?;
        self.expect("ran").map(drop)
    }

    /// The one line that a command of the outer shell prints.
    pub fn read(&mut self, command: &str) -> Result<String> {
        self.send(&format!(
            "said=$({command}) && echo @said $said || echo @failed"
        ))?;
        self.expect("said")
    }

    /// Sends a line, which has no single quote, to a shell or to the program that it is running.
    pub fn tell(&mut self, channel: Channel, line: &str) -> Result<()> {
        self.send(&format!("tell {} '{line}'", channel.0))
    }

    /// Kills a shell with all that it started, and forgets what they have said.
    pub fn close(&mut self, channel: Channel) -> Result<()> {
        self.send(&format!(
            "close {}; sleep 0.2; echo; echo @closed",
            channel.0
        ))?;
        let deadline = Instant::now() + LIMIT;
        while self.line(deadline)? != "@closed" {}
        Ok(())
    }

    /// Waits for the answer `@word`, and returns the rest of its line.
    pub fn expect(&mut self, word: &str) -> Result<String> {
        let deadline = Instant::now() + LIMIT;
        let mut said = Vec::new();
        let trouble = loop {
            match self.line(deadline) {
                Ok(line) => match line
                    .strip_prefix('@')
                    .map(|answer| answer.strip_prefix(word))
                {
                    Some(Some(rest)) => return Ok(rest.trim().into()),
                    Some(None) => break line[1..].into(),
                    None => said.push(line),
                },
                Err(error) => break error.to_string(),
            }
        };
        said.truncate(5);
        said.push(trouble);
        bail!("{}", said.join("; "))
    }

    fn line(&mut self, deadline: Instant) -> Result<String> {
        match self
            .lines
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            Ok(line) => Ok(line),
            Err(RecvTimeoutError::Timeout) => bail!("no answer in {} s", LIMIT.as_secs()),
            Err(RecvTimeoutError::Disconnected) => bail!("the shell has ended"),
        }
    }

    fn send(&mut self, text: &str) -> Result<()> {
        let stdin = self.child.stdin.as_mut().expect("stdin is piped");
        let sent = stdin.write_all(format!("{text}\n").as_bytes());
        sent.with_context(|| {
            format!(
                "the shell has ended: {}",
                Vec::from_iter(self.lines.try_iter()).join("; ")
            )
        })
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        let deadline = Instant::now() + GRACE;
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
        // Errors mean that it is gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_says_what_was_printed_and_spares_the_other_shells() {
        let mut shell = Shell::start(&mut Command::new("bash"), "export WORD=hello").unwrap();
        let (good, bad) = (shell.open("").unwrap(), shell.open("env").unwrap());
        shell.tell(bad, "echo oh dear >&2; exit").unwrap();
        assert_eq!(
            shell.expect("said").unwrap_err().to_string(),
            "oh dear; gone"
        );
        shell.close(bad).unwrap();
        shell.tell(good, "echo @said $WORD").unwrap();
        assert_eq!(shell.expect("said").unwrap(), "hello");
    }
}
