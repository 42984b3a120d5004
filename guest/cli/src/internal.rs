//! The hidden commands, by which one of our programs starts another: see [`vmpl_handoff`].

#![expect(unsafe_code, reason = "takes over inherited descriptors")]

use std::os::fd::RawFd;

use anyhow::{Context, Result};
use vmpl_doctor::Experiment;
use vmpl_files::destinations::{Destination, Sink};
use vmpl_handoff::library::Supervise;
use vmpl_handoff::{Request, RunPlan, adopt};
use vmpl_policy::Policy;
use vmpl_process::exit::Exit;
use vmpl_supervisor::{Job, Origin, detached};
use vmpl_wire::plan::{Outputs, PolicyText};

#[derive(clap::Subcommand)]
pub enum Internal {
    #[command(name = RunPlan::SUBCOMMAND, hide = true)]
    RunPlan { socket: RawFd },
    #[command(name = Supervise::SUBCOMMAND, hide = true)]
    Supervise { socket: RawFd },
    #[command(name = Experiment::SUBCOMMAND, hide = true)]
    Experiment { socket: RawFd },
}

impl Internal {
    pub fn run(self) -> Result<u8> {
        match self {
            Self::RunPlan { socket } => run_plan(receive(socket)?).map(Exit::conclude),
            Self::Supervise { socket } => detached::main(receive(socket)?),
            Self::Experiment { socket } => receive::<Experiment>(socket)?.run(),
        }
    }
}

fn receive<R: Request>(socket: RawFd) -> Result<R> {
    // SAFETY: this process has only read its command line so far, and owns no descriptor.
    let request = unsafe { adopt(socket) }.and_then(vmpl_handoff::read);
    request.with_context(|| format!("only vmpl itself runs `vmpl {}`", R::SUBCOMMAND))
}

fn run_plan(request: RunPlan) -> Result<Exit> {
    let relay = |fd: Option<RawFd>| {
        // SAFETY: we have still opened nothing, and init makes a pipe for each output.
        let pipe = fd.map(|fd| unsafe { adopt(fd) }).transpose();
        pipe.map(|pipe| pipe.map(Destination::relay))
    };
    let outputs = Outputs {
        log: relay(request.outputs.log)?.map(Sink::lines),
        report: relay(request.outputs.report)?.map(Sink::one_line),
        trace: relay(request.outputs.trace)?.map(Sink::lines),
        learned: relay(request.outputs.learned)?.map(Sink::lines),
    };
    let confinement = request.confinement;
    let policy = confinement.policy.map(PolicyText::parse).transpose()?;
    let job = Job {
        command: request.command,
        policy: policy.unwrap_or_else(Policy::built_in),
        sandbox: confinement.sandbox,
        outputs,
        keep_fds: Vec::new(),
        protected: confinement.protected.into_iter().map(Into::into).collect(),
        work_tree: confinement.work_tree.map(Into::into),
        origin: Origin::Host {
            notice: confinement.notice,
            own_files: confinement.own_files.into_iter().map(Into::into).collect(),
        },
    };
    job.run()
}
