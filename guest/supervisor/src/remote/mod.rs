//! `vmpl run --on`: supervises an enclave that runs on another machine.
//!
//! There is no sandbox here. The supervisor's child waits for the worker and then serves it, and stands in
//! for the program as an enclave's server does in a guest. All that it passes on is the worker's word.

mod stand_in;
mod watch;

use std::ffi::OsString;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Context as _;
use rustix::process::getpid;
use vmpl_files::destinations::Sink;
use vmpl_policy::{ExecuteOnly, Policy};
use vmpl_process::exit::{self, Exit};
use vmpl_process::message::say;
use vmpl_wire::plan::{self, Outputs};

use crate::enclave::{self, Enclave, Reports};
use crate::foreground::{Child, take_over_signals};
use crate::job::SHARE_ADVICE;
use crate::log::Context;
use crate::mapper::Files;
use crate::net::resolver::News;
use crate::observer::Observer;
use crate::program::Program;
use crate::signal_witness::Witness;
pub use crate::tree::Tree;
use crate::{compile, resources, toolchains, tree};
pub use stand_in::StandIn;
use watch::Watch;

pub struct Job {
    pub command: Vec<OsString>,
    /// All of the program's.
    pub environment: Vec<(OsString, OsString)>,
    pub policy: Policy,
    pub sandbox: plan::Sandbox,
    pub outputs: Outputs<Sink>,
    pub keep_fds: Vec<RawFd>,
    pub tree: Tree,
    /// What the server keeps from being changed, besides repositories. We only explain its refusals.
    pub protected: Vec<PathBuf>,
    /// The names of `[net]`, with each address that they have led to.
    pub names: Vec<(String, IpAddr)>,
}

impl Job {
    /// Call it once, while this process has one thread. It takes over the signals for good.
    ///
    /// The child runs `serve`, and exits with the status that this gives. We run `on_start` when the worker has
    /// taken the job, and fork no more.
    pub fn run(
        self,
        serve: impl FnOnce(StandIn) -> anyhow::Result<u8>,
        on_start: impl FnOnce(),
    ) -> anyhow::Result<Exit> {
        let (mut policy, options, outputs) = (self.policy, self.sandbox, self.outputs);
        let deadline = (options.time_limit).and_then(|it| Instant::now().checked_add(it));
        tree::enter(self.tree)?;
        enclave::check_code(&policy, options.execute_only)?;
        (policy.code.execute_only, policy.speed) = (ExecuteOnly::Off, vmpl_policy::Speed::PLAIN);
        toolchains::admit(&mut policy);
        resources::check_paths(&policy, SHARE_ADVICE)?;

        let (name, args) = self.command.split_first().context("no program to run")?;
        let program = Program {
            name: name.clone(),
            args: args.into(),
            keep_fds: self.keep_fds,
            variables: self.environment,
        };
        let Some(path) = program.path() else {
            return Ok(Exit::Status(program.explain(&program.why_not_found())));
        };
        let mut restrictions = resources::enforced(&policy, options.mode);
        resources::prepare_launch(&mut restrictions, &path)?;

        outputs.iter().try_for_each(Sink::hold)?;
        let mut observer = Observer::new(&policy, &options, outputs.clone(), Some(path.clone()))?;
        observer.protect(&self.protected);
        observer.protect_repositories("/".as_ref());
        let files = Files::default();
        for (name, address) in self.names {
            let (policy, files) = (&policy, &files);
            observer.hear(News::Found(name, address), Context { policy, files });
        }
        let (reports, reporter) = Reports::pair().context("cannot start the server")?;
        let (filter, disclosure) = (compile(&policy, options.mode), observer.disclosure());
        let mut enclave = Enclave::new(&policy, filter, disclosure, reporter);
        enclave.resolve(&restrictions);

        let signals = take_over_signals().context("cannot take over signals")?;
        let supervisor = getpid();
        let Some(pid) = vmpl_process::fork().context("cannot start the server")? else {
            drop((reports, signals));
            let stand_in = StandIn::new(supervisor, enclave, program, path, &policy, options.mode);
            let status = stand_in.and_then(serve);
            vmpl_process::exit_child(status.unwrap_or_else(|error| {
                say(format_args!("{error:#}"));
                exit::FAILURE
            }));
        };
        // Or a question to a server that has died would never end.
        drop((enclave, serve));
        let watch = Watch::new(pid, policy, observer, outputs, reports)?;
        let (witness, ()) =
            Witness::start(pid, ()).context("cannot start the supervisor's helper")?;
        watch.follow(Child::new(pid, witness), &signals, deadline, on_start)
    }
}
