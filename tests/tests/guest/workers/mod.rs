//! `vmpl worker` and `vmpl run --on`, across the test network. The server's own tests have the lying workers.

mod access;
mod failures;
mod files;
mod jobs;
mod programs;
mod running;
mod secrecy;

use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};

use vmpl_tests::{Output, Test, Trial, slowdown, wait_until};

use crate::boot::EMULATED;
use crate::host_shell::{self, read};
use crate::processes::Running;

pub fn trials() -> Vec<Trial> {
    let topics = [
        // These mostly wait, so the others can work meanwhile.
        failures::trials(),
        running::trials(),
        access::trials(),
        files::trials(),
        jobs::trials(),
        programs::trials(),
        secrecy::trials(),
    ];
    topics.into_iter().flatten().collect()
}

/// `vmpl run` with the options that lead to the test's worker.
fn launcher(t: &Test) -> String {
    let (options, limit) = (t.worker().options().join(" "), 200 * slowdown());
    format!("vmpl run {options} --timeout={limit}")
}

/// A shell on the clients' side of the network. `$RUN` in `script` stands for [`launcher`].
fn bash(t: &Test, script: &str) -> Command {
    let mut bash = host_shell::bash(t, &script.replace("$RUN", &launcher(t)));
    t.worker().as_client(&mut bash);
    bash
}

/// Runs [`bash`]. The output lacks the lines which say that the machine is emulated.
#[track_caller]
fn sh(t: &Test, script: &str) -> Output {
    let mut output = t.run(&mut bash(t, script), b"");
    output.stderr = output.err().replace(EMULATED, "").into();
    output
}

/// A client in the background. Its streams are a pipe, `NAME.out` and `NAME.err`.
struct Client<'a> {
    t: &'a Test,
    name: &'a str,
    process: Running,
}

impl<'a> Client<'a> {
    /// `arguments` are those of `vmpl run`, for a shell.
    fn start(t: &'a Test, name: &'a str, arguments: &str) -> Self {
        Self::of(t, name, bash(t, &format!("exec $RUN {arguments}")))
    }

    fn of(t: &'a Test, name: &'a str, mut command: Command) -> Self {
        let file = |stream| File::create(t.dir().join(format!("{name}.{stream}"))).unwrap();
        command.stdin(Stdio::piped());
        command.stdout(file("out")).stderr(file("err"));
        let process = Running::start(command);
        Self { t, name, process }
    }

    fn out(&self) -> String {
        read(self.t, &format!("{}.out", self.name))
    }

    fn err(&self) -> String {
        read(self.t, &format!("{}.err", self.name)).replace(EMULATED, "")
    }

    /// Waits until either stream has `text`.
    #[track_caller]
    fn says(&mut self, text: &str) {
        wait_until(&format!("{} says {text:?}", self.name), || {
            let status = self.process.0.try_wait().unwrap();
            let said = self.out() + &self.err();
            assert!(status.is_none() || said.contains(text), "{status:?} {said}");
            said.contains(text)
        });
    }

    fn send(&mut self, text: &str) {
        let stdin = self.process.0.stdin.as_mut().unwrap();
        stdin.write_all(text.as_bytes()).unwrap();
    }

    /// Returns its stderr.
    #[track_caller]
    fn exits(&mut self, status: i32) -> String {
        assert_eq!(self.process.code(), Some(status), "{}", self.err());
        self.err()
    }
}
