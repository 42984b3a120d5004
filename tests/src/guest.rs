//! A running guest, as one test sees it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use crate::audit::{self, Grants};
use crate::counters::{Counters, wait_for_fresh};
use crate::machine::Machine;
use crate::process::Output;
use crate::wire::Request;

const COMMAND_LIMIT: Duration = Duration::from_secs(120);

/// Runs scripts with `sh -c`, as root and unconfined, in the test's directory.
pub struct Guest {
    pub(crate) machine: RefCell<Machine>,
    pub(crate) dir: PathBuf,
}

impl Guest {
    pub(crate) fn new(machine: Machine, dir: PathBuf) -> Self {
        Self {
            machine: RefCell::new(machine),
            dir,
        }
    }

    /// Runs a script until it has exited and its outputs are closed.
    #[track_caller]
    pub fn sh(&self, script: impl AsRef<str>) -> Output {
        self.start(script).wait()
    }

    /// Starts a script, so that the test can watch the counters or the directory meanwhile.
    #[track_caller]
    pub fn start(&self, script: impl AsRef<str>) -> Job<'_> {
        self.start_with(script, b"", COMMAND_LIMIT)
    }

    /// Starts a script with its own standard input and time limit.
    #[track_caller]
    pub fn start_with(&self, script: impl AsRef<str>, input: &[u8], limit: Duration) -> Job<'_> {
        let script = script.as_ref().to_owned();
        self.machine.borrow_mut().send(Request {
            dir: self.dir.clone(),
            script: script.clone().into(),
            input: input.to_vec(),
            limit,
        });
        Job {
            guest: self,
            script,
        }
    }

    /// The emulator's counters since boot, sampled after this call began.
    #[track_caller]
    pub fn counters(&self) -> Counters {
        let path = self.machine.borrow().files().join("counters.json");
        wait_for_fresh(&path);
        Counters::read(path)
    }

    /// The rights of VMPL2 and VMPL3 in the emulator's RMP, sampled after this call began.
    #[track_caller]
    pub fn grants(&self) -> [Grants; 2] {
        audit::parse(&self.machine.borrow().grant_map())
    }

    /// The pages that VMPL1 can neither read nor write, sampled after this call began.
    #[track_caller]
    pub fn closed_to_linux(&self) -> BTreeSet<u64> {
        let mut map: serde_json::Value =
            serde_json::from_str(&self.machine.borrow().grant_map()).expect("a grant map");
        serde_json::from_value(map["closed_to_vmpl1"].take()).expect("a list of pages")
    }

    /// The emulator's trace, if the guest was booted with [`TRACED`](crate::TRACED).
    pub fn trace(&self) -> String {
        self.machine.borrow().read("trace")
    }

    /// Everything on the console since boot.
    pub fn console(&self) -> String {
        self.machine.borrow().read("console")
    }
}

/// A script that is running. The guest takes no other until this one has been waited for.
#[must_use]
pub struct Job<'a> {
    guest: &'a Guest,
    script: String,
}

impl Job<'_> {
    /// Fails the test if the script runs out of time, or the guest hangs or dies.
    #[track_caller]
    pub fn wait(self) -> Output {
        let reply = self.guest.machine.borrow_mut().receive();
        match reply {
            Ok(outcome) => outcome.in_time(&self.script),
            Err(why) => panic!("`{}`: {why}", self.script),
        }
    }
}
