//! `vmpl run`, once it has reached the guest: from the plan to a sandbox with the program in it.

use std::ffi::OsString;
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use vmpl_files::destinations::Sink;
use vmpl_handoff::attester::Sockets;
use vmpl_policy::{ExecuteOnly, Policy};
use vmpl_process::exit::Exit;
use vmpl_process::message::say;
use vmpl_wire::plan::{self, Mode, Outputs};

use super::enclave::Bundle;
use super::program::Program;
use super::{Supervisor, records, resources};

const AUDITING: &str = "audit: the policy is not enforced, but for its guards and limits";
const LEARNING: &str = "learning: nothing is enforced but the guards and the policy's limits";
const BOUND: &str = "the image's policy is enforced all the same";
pub(super) const SHARE_ADVICE: &str = ". If it is the host's, show it to the guest with --share";

pub struct Job {
    pub command: Vec<OsString>,
    pub policy: Policy,
    pub sandbox: plan::Sandbox,
    pub outputs: Outputs<Sink>,
    /// For a bundle.
    pub sockets: Option<Sockets<OwnedFd>>,
    pub keep_fds: Vec<RawFd>,
    /// What the program must not change, besides repositories.
    pub protected: Vec<PathBuf>,
    /// The module keeps other repositories out of it.
    pub work_tree: Option<PathBuf>,
    pub origin: Origin,
}

/// Where `vmpl run` was typed, which decides who protects the user's files.
pub enum Origin {
    /// The module does.
    Guest,
    /// The host's file servers do, and we only explain their refusals. In a guest that stays they do
    /// not know the run's `own_files`, which the module then protects.
    Host {
        notice: Option<String>,
        own_files: Vec<PathBuf>,
    },
}

pub(super) fn notice_of(mode: Mode) -> Option<&'static str> {
    match mode {
        Mode::Enforce => None,
        Mode::Audit => Some(AUDITING),
        Mode::Learn => Some(LEARNING),
    }
}

impl Job {
    pub fn run(self) -> anyhow::Result<Exit> {
        let (mut policy, mut options) = (self.policy, self.sandbox);
        let bundle = options.bundle.take().zip(self.sockets);
        let bundle = bundle.map(|(plan, sockets)| Bundle::new(plan, sockets));
        let bundle = bundle.transpose().context("cannot start the bundle")?;
        // Its kernel takes no rule from Linux, since a refused call can change a program too.
        ensure!(
            bundle.is_none() || records::image_policy()?.is_none(),
            "this image has a policy, which cannot bind a bundle; use one without"
        );
        // A bundle's files are those that it names.
        policy.files.take_if(|_| bundle.is_some());
        let (name, args) = self.command.split_first().context("no program to run")?;
        let program = Program {
            name: name.clone(),
            args: args.into(),
            keep_fds: self.keep_fds,
            variables: options.variables.clone(),
        };
        // A read of protected code cannot be let through. Learning must meet it, as the next run will.
        let for_audit = (options.mode == Mode::Audit).then_some(ExecuteOnly::Off);
        if let Some(mode) = options
            .execute_only
            .or(for_audit)
            .filter(|_| !options.enclave)
        {
            policy.code.execute_only = mode;
        }
        if let Origin::Host { .. } = self.origin {
            resources::check_paths(&policy, SHARE_ADVICE)?;
        }

        let path = program.path().filter(|_| bundle.is_none());
        let mut supervisor = Supervisor::new(policy, &options, self.outputs, path)?;
        if let Some(enclave) = &mut supervisor.enclave {
            enclave.bundle = bundle.map(Into::into);
        }
        if let Some(top) = &self.work_tree {
            supervisor.protect_work_tree(top)?;
        }
        match self.origin {
            Origin::Guest => supervisor.protect(&self.protected)?,
            Origin::Host { notice, own_files } => {
                supervisor.protect(&own_files)?;
                supervisor.explain_the_hosts_refusals(&self.protected)?;
                notice.into_iter().for_each(say);
            }
        }
        let notice = notice_of(options.mode);
        let bound = notice.and(supervisor.policy.image()).map(|_| BOUND);
        notice.into_iter().chain(bound).for_each(say);
        supervisor.run(&program, options.time_limit)
    }
}
