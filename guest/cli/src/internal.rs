//! The hidden commands, by which one of our programs starts another: see [`vmpl_handoff`].

#![expect(unsafe_code, reason = "takes over inherited descriptors")]

use std::fs::File;
use std::os::fd::{OwnedFd, RawFd};

use anyhow::{Context, Result};
use vmpl_doctor::Experiment;
use vmpl_evidence::Nonce;
use vmpl_files::destinations::{Destination, Sink};
use vmpl_handoff::attester::{self, Attest};
use vmpl_handoff::library::Supervise;
use vmpl_handoff::{Request, RunPlan, adopt};
use vmpl_policy::Policy;
use vmpl_process::exit::Exit;
use vmpl_supervisor::{Job, Origin, detached};
use vmpl_wire::plan::{Outputs, PolicyText};
use vmpl_worker::job::AwaitJob;

#[derive(clap::Subcommand)]
pub enum Internal {
    #[command(name = RunPlan::SUBCOMMAND, hide = true)]
    RunPlan { socket: RawFd },
    #[command(name = Supervise::SUBCOMMAND, hide = true)]
    Supervise { socket: RawFd },
    #[command(name = Attest::SUBCOMMAND, hide = true)]
    Attester { socket: RawFd },
    #[command(name = Experiment::SUBCOMMAND, hide = true)]
    Experiment { socket: RawFd },
    #[command(name = AwaitJob::SUBCOMMAND, hide = true)]
    AwaitJob { socket: RawFd },
}

impl Internal {
    pub fn run(self) -> Result<u8> {
        match self {
            Self::RunPlan { socket } => run_plan(receive(socket)?).map(Exit::conclude),
            Self::Supervise { socket } => detached::main(receive(socket)?),
            Self::Attester { socket } => attest(socket),
            Self::Experiment { socket } => receive::<Experiment>(socket)?.run(),
            Self::AwaitJob { socket } => {
                let (AwaitJob, socket) = receive_and_keep(socket)?;
                vmpl_worker::job::main(OwnedFd::from(socket).into())
            }
        }
    }
}

fn receive<R: Request>(socket: RawFd) -> Result<R> {
    receive_and_keep(socket).map(|it| it.0)
}

fn receive_and_keep<R: Request>(socket: RawFd) -> Result<(R, File)> {
    // SAFETY: this process has only read its command line so far, and owns no descriptor.
    let request = unsafe { adopt(socket) }.and_then(|it| Ok((vmpl_handoff::read(&it)?, it)));
    request.with_context(|| format!("only vmpl itself runs `vmpl {}`", R::SUBCOMMAND))
}

fn attest(socket: RawFd) -> Result<u8> {
    let (Attest { is_eager }, socket) = receive_and_keep(socket)?;
    if is_eager {
        // A failure comes again with the first nonce, and then there is someone to tell.
        let _ = vmpl_attest::prepare();
    }
    attester::serve(socket, |nonce| match vmpl_attest::gather(&Nonce(nonce)) {
        Ok(evidence) => Ok(evidence.to_json()),
        Err(error) => Err(format!("{error:#}")),
    });
    Ok(0)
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
        missed: relay(request.outputs.missed)?.map(Sink::lines),
    };
    // SAFETY: the same holds for these.
    let take = |&fd: &RawFd| unsafe { adopt(fd) }.map(OwnedFd::from);
    let sockets = request.sockets.map(|it| it.try_map(take)).transpose()?;
    let confinement = request.confinement;
    let policy = confinement.policy.map(PolicyText::parse).transpose()?;
    let job = Job {
        command: request.command,
        policy: policy.unwrap_or_else(Policy::built_in),
        sandbox: confinement.sandbox,
        outputs,
        sockets,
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
