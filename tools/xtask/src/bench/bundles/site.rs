//! A directory in which bundles are built and run, by the commands that a user would give.

use std::io::{self, BufRead, BufReader, Lines, PipeReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail};

use crate::bench::counts::Counters;
use crate::bench::{SYSTEM_PATH, inputs};
use crate::cache::Entry;
use crate::command::{self, Run};
use crate::files;
use crate::parts::Part;
use crate::project::Project;

/// `tools/bench/bundled.c`, built.
pub const PROGRAM: &str = "./bundled";

pub struct Site<'a> {
    project: &'a Project,
    scratch: Entry,
    /// Has the emulator's test chip, which is slow to make.
    state: Entry,
    cpus: u32,
}

impl<'a> Site<'a> {
    pub fn new(project: &'a Project, cpus: u32) -> Result<Self> {
        let scratch = project.work.lock("bench-bundles")?;
        scratch.clear()?;
        let sources = project.root.join("tools/bench");
        inputs::gcc(
            &sources,
            "bundled.c check.c kernels.c",
            &scratch.path(PROGRAM),
        )
        .arg(Part::Enclave.output(project, "crypto.o"))
        .args(["-z", "noexecstack"])
        .run()?;
        Ok(Self {
            project,
            scratch,
            state: project.work.lock("bench-chip")?,
            cpus,
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path(name)
    }

    /// `arguments` are split at spaces.
    pub fn vmpl(&self, arguments: &str) -> Command {
        let mut vmpl = self.project.vmpl();
        vmpl.args(arguments.split(' '))
            .current_dir(self.scratch.dir())
            .env("PATH", SYSTEM_PATH)
            .env("XDG_STATE_HOME", self.state.dir());
        vmpl
    }

    /// Makes `NAME.bundle`. `settings` follow `[enclave]`.
    pub fn build(&self, name: &str, settings: &str) -> Result<()> {
        let policy = format!("version = 1\n[enclave]\n{settings}\n");
        files::write(&self.path("policy.toml"), policy)?;
        let mut build = self.vmpl(&format!("enclave build policy.toml -o {name}.bundle"));
        build.read().map(drop)
    }

    /// Makes a file that the program can read back.
    pub fn make_file(&self, name: &str, mib: u32) -> Result<()> {
        let mut program = command::new(self.path(PROGRAM));
        let mut program = Talk::start(program.arg("files").arg(self.path(name)))?;
        program.after("ready")?;
        program.seconds("write", mib, 0).map(drop)
    }

    /// Starts `vmpl ARGUMENTS -- COMMAND…`, with the counters in the file `name`.
    pub fn boot(&self, name: &str, arguments: &str, command: &[&str]) -> Result<Talk> {
        let cpus = self.cpus;
        let options = format!("--timeout=30m --cpus={cpus} --counters={name}.json");
        let mut vmpl = self.vmpl(&format!("{arguments} {options}"));
        if !command.is_empty() {
            vmpl.arg("--").args(command);
        }
        Talk::start(&mut vmpl)
    }

    pub fn counters(&self, name: &str) -> Result<Counters> {
        Counters::now(&self.path(&format!("{name}.json")))
    }

    /// All that the enclave has, by the emulator's count.
    pub fn granted_mib(&self, name: &str) -> Result<f64> {
        Ok(self.counters(name)?.granted_pages[2] as f64 / 256.0)
    }

    /// `vmpl enclave VERB`, for a client of `NAME.bundle` in the emulator.
    pub fn visit(&self, verb: &str, name: &str, address: &str) -> Command {
        let mut vmpl = self.vmpl(&format!("enclave {verb} {address} --bundle={name}.bundle"));
        vmpl.arg("--root").arg(self.root());
        vmpl
    }

    /// The certificate with which a client accepts the emulator.
    pub fn root(&self) -> PathBuf {
        self.state.path("vmpl/test-chip/ark.pem")
    }

    /// Returns once `NAME.bundle` takes clients.
    pub fn serve(&self, name: &'a str) -> Result<Service<'_>> {
        let arguments = format!("enclave serve {name}.bundle --listen=127.0.0.1:0");
        let mut guest = self.boot(name, &arguments, &[])?;
        let line = guest.after("serving on ")?;
        let parse = || {
            let (address, rest) = line.split_once(": ")?;
            let (_, time) = rest.split_once("a clone takes ")?;
            Some((address.into(), time.split_once(" ms")?.0.parse().ok()?))
        };
        let (address, cloning_ms) =
            parse().with_context(|| format!("no address and time in `{line}`"))?;
        Ok(Service {
            site: self,
            name,
            address,
            cloning_ms,
            _guest: guest,
        })
    }
}

impl Drop for Site<'_> {
    /// There are gigabytes. The next run clears what this cannot.
    fn drop(&mut self) {
        let _ = self.scratch.clear();
    }
}

pub struct Service<'a> {
    site: &'a Site<'a>,
    name: &'a str,
    address: String,
    /// By the kernel's clock, for the last clone that it made before it took clients.
    pub cloning_ms: f64,
    _guest: Talk,
}

impl Service<'_> {
    /// The reply, and the seconds of the whole `vmpl enclave call`, which must succeed.
    pub fn call(&self, request: &str) -> Result<(String, f64)> {
        let mut call = self.site.visit("call", self.name, &self.address);
        let start = Instant::now();
        let mut talk = Talk::start(&mut call)?;
        talk.send(request)?;
        let reply = talk.finish()?;
        Ok((reply, start.elapsed().as_secs_f64()))
    }
}

/// A process that is spoken to in lines. A guest's own time limit bounds each wait.
pub struct Talk {
    child: Child,
    /// Of stdout and stderr.
    lines: Lines<BufReader<PipeReader>>,
    command: String,
}

impl Talk {
    pub fn start(command: &mut Command) -> Result<Self> {
        let (reader, writer) = io::pipe()?;
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?);
        let child = command.stderr(writer).spawn();
        // Drop the command's copies of the pipe, or it would never end.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let command = command.line();
        Ok(Self {
            child: child.with_context(|| format!("cannot run `{command}`"))?,
            lines: BufReader::new(reader).lines(),
            command,
        })
    }

    pub fn send(&mut self, line: &str) -> Result<()> {
        let stdin = self.child.stdin.as_mut().expect("stdin is piped");
        let sent = stdin.write_all(format!("{line}\n").as_bytes());
        sent.with_context(|| format!("`{}` has ended", self.command))
    }

    /// Waits for the first line that `parse` takes.
    fn find<T>(&mut self, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        let mut said = Vec::new();
        for line in self.lines.by_ref() {
            let line = line?;
            match parse(&line) {
                Some(found) => return Ok(found),
                None => said.push(line),
            }
        }
        bail!("`{}` has ended: {}", self.command, said.join("; "))
    }

    /// Waits for a line with `words`, and returns the rest of it.
    pub fn after(&mut self, words: &str) -> Result<String> {
        self.find(|line| Some(line.split_once(words)?.1.into()))
    }

    /// Sends a line, and waits for one of `N` numbers.
    pub fn ask<const N: usize>(&mut self, line: &str) -> Result<[f64; N]> {
        self.send(line)?;
        self.find(numbers)
    }

    /// One sample from `bundled files`.
    pub fn seconds(&mut self, verb: &str, mib: u32, file: usize) -> Result<f64> {
        let [nanoseconds] = self.ask(&format!("{verb} {mib} {file}"))?;
        Ok(nanoseconds / 1e9)
    }

    /// Ends its input, and returns the rest of what it says. It must succeed.
    pub fn finish(mut self) -> Result<String> {
        drop(self.child.stdin.take());
        let said = self.lines.by_ref().collect::<Result<Vec<_>, _>>()?;
        let (said, status) = (said.join("\n"), self.child.wait()?);
        match status.success() {
            true => Ok(said),
            false => bail!("`{}` failed ({status}): {said}", self.command),
        }
    }
}

impl Drop for Talk {
    /// After SIGTERM, `vmpl` waits for its guest, which then cannot disturb the next sample.
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        if let Ok(None) = self.child.try_wait() {
            let kill = format!("kill {}", self.child.id());
            // Errors mean that it is gone.
            let _ = command::new("sh").args(["-c", &kill]).run();
            let _ = self.child.wait();
        }
    }
}

pub fn numbers<const N: usize>(line: &str) -> Option<[f64; N]> {
    let words = line.split(' ').map(|word| word.parse().ok());
    words.collect::<Option<Vec<_>>>()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sh(script: &str) -> Talk {
        Talk::start(Command::new("sh").args(["-c", script])).unwrap()
    }

    #[test]
    fn an_answer_is_found_among_messages_and_a_failure_has_them() {
        let mut talk = sh("read a; echo note 1 >&2; echo $a 2; read a; echo oh dear >&2");
        assert_eq!(talk.ask("1").unwrap(), [1.0, 2.0]);
        let error = talk.ask::<2>("1").unwrap_err().to_string();
        assert!(error.ends_with("has ended: oh dear"), "{error}");
        assert!(sh("exit 3").finish().is_err());
    }
}
