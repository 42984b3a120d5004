//! A worker across the test network, and a local guest of the same size. Both serve one directory.

use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use vmpl_test_network::{Network, Side};

use super::{DELAY, Place};
use crate::bench::bundles::site::{Site, Talk};
use crate::bench::inputs;
use crate::command::Run;
use crate::files;
use crate::project::Project;

/// `tools/bench/work.c`, built.
pub const WORK: &str = "./work";
const GUEST: &str = "xtask-bench";
/// In which the worker starts its next enclave, and either guest takes the last one's memory back.
const REST: Duration = Duration::from_millis(300);

pub struct Rig<'a> {
    _worker: Talk,
    pub network: Network,
    pub site: Site<'a>,
    address: String,
}

impl<'a> Rig<'a> {
    pub fn start(project: &'a Project, cpus: u32) -> Result<Self> {
        let (site, network) = (Site::new(project, cpus)?, Network::new(Duration::ZERO)?);
        let sources = project.root.join("tools/bench");
        inputs::gcc(&sources, inputs::WORK, &site.path(WORK)).run()?;
        let key = site.vmpl("enclave keygen -o key").read()?;
        files::write(&site.path("authorized"), key)?;

        let machine = format!("--cpus={cpus} --memory=1G --timeout=30m");
        let address = Side::Worker.address();
        let arguments = format!("worker --listen={address}:0 --authorized=authorized {machine}");
        let mut worker = Talk::start(network.worker.enter(&mut site.vmpl(&arguments)))?;
        let rig = Self {
            address: worker.after("waiting for jobs on ")?,
            _worker: worker,
            network,
            site,
        };
        // A run that was killed leaves its guest.
        rig.stop_guest();
        let arguments = format!("guest start {GUEST} --enclave {machine}");
        rig.site.vmpl(&arguments).run()?;
        Ok(rig)
    }

    /// Readies `place` for a run, and returns the `vmpl run` for `command`, which is split at spaces.
    pub fn run(&self, place: Place, command: &str) -> Command {
        let is_far = place == Place::Far;
        self.network.line.set_round_trip(DELAY * is_far.into());
        thread::sleep(REST);
        let mut vmpl = self.site.vmpl("run --timeout=5m --env=SCRATCH=.");
        match place {
            Place::Local => vmpl.args(["--enclave", "--guest", GUEST]),
            Place::Near | Place::Far => (self.network.client.enter(&mut vmpl))
                .args(["--on", &self.address, "--key=key", "--root"])
                .arg(self.site.root()),
        };
        vmpl.arg("--").args(command.split(' '));
        vmpl
    }

    /// An error means that there is none.
    fn stop_guest(&self) {
        let _ = self.site.vmpl(&format!("guest stop {GUEST}")).output();
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        self.stop_guest();
    }
}
