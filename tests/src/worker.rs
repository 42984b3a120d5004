//! One `vmpl worker` on the host, with a test network between it and its clients.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use vmpl_test_network::{Network, Side};

use crate::runner::Places;
use crate::test::{Test, wait_until};

/// Ends a worker whose tests were killed.
const LIFETIME: &str = "--timeout=2h";
const PORT: u16 = 7000;

/// The workers that no test is using.
pub(crate) fn idle_workers() -> MutexGuard<'static, Vec<Worker>> {
    static IDLE: Mutex<Vec<Worker>> = Mutex::new(Vec::new());
    IDLE.lock().expect("nothing panics under this lock")
}

/// It lists one key, under the name `tester`, and has one place in its queue.
pub struct Worker {
    vmpl: Mutex<Child>,
    pub network: Network,
    /// Holds the key, the log and the console.
    files: PathBuf,
    root: PathBuf,
}

impl Worker {
    pub(crate) fn start(t: &Test, places: &Places) -> Self {
        let files = tempfile::Builder::new()
            .prefix("worker-")
            .tempdir_in(&places.scratch);
        let files = files.expect("the scratch directory is ours").keep();
        let vmpl = || {
            let mut vmpl = t.vmpl_command();
            vmpl.current_dir(&files).env("XDG_STATE_HOME", &files);
            vmpl
        };
        let key = t.run(vmpl().args(["enclave", "keygen", "-o", "key"]), b"");
        let line = format!("{} tester\n", key.exits(0).out().trim());
        fs::write(files.join("authorized"), line).expect("the directory is ours");

        let network = Network::new(Duration::ZERO).unwrap_or_else(|error| panic!("{error}"));
        let mut command = vmpl();
        (network.worker.enter(&mut command))
            .args(["worker", "--authorized=authorized", "--queue=1", LIFETIME])
            .arg(format!("--listen={}", address()))
            .arg(format!("--machine=chip={}", places.chip().display()))
            .arg("--console=console")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(files.join("log")).expect("the directory is ours"));
        let worker = Self {
            vmpl: command.spawn().expect("keygen has run").into(),
            network,
            files,
            root: places.chip().join("ark.pem"),
        };
        wait_until("the worker takes jobs", || {
            assert!(worker.is_running(), "no worker: {}", worker.log());
            worker.log().contains("waiting for jobs")
        });
        worker
    }

    /// The options of `vmpl run` that lead here, for a command in the client's namespace.
    pub fn options(&self) -> [String; 3] {
        [
            format!("--on={}", address()),
            format!("--key={}", self.key().display()),
            format!("--root={}", self.root.display()),
        ]
    }

    pub fn key(&self) -> PathBuf {
        self.files.join("key")
    }

    /// Has `command` run on the clients' side of the network.
    pub fn as_client<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        self.network.client.enter(command)
    }

    /// All that it has told its operator.
    pub fn log(&self) -> String {
        fs::read_to_string(self.files.join("log")).unwrap_or_default()
    }

    pub fn id(&self) -> u32 {
        self.process().id()
    }

    pub fn kill(&self) {
        // The emulator never outlives `vmpl`. Errors mean that it is gone.
        let _ = self.process().kill();
        let _ = self.process().wait();
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(self.process().try_wait(), Ok(None))
    }

    pub(crate) fn last_words(&self) -> String {
        let log = self.log();
        let lines = Vec::from_iter(log.lines());
        let tail = lines[lines.len().saturating_sub(6)..].join("\n");
        format!("--- end of {}/log\n{tail}\n", self.files.display())
    }

    fn process(&self) -> MutexGuard<'_, Child> {
        self.vmpl.lock().expect("nothing panics under this lock")
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

fn address() -> String {
    format!("{}:{PORT}", Side::Worker.address())
}
