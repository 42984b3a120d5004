//! The process of one job, and the worker's hold on it.
//!
//! The enclave lasts exactly as long as the process. So whatever a job does, the worker survives it, and the next
//! job finds nothing of it.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::RwLock;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};
use vmpl_handoff::{Handoff, Request, descriptor};
use vmpl_process::exit;
use vmpl_remote::gate::Turn;

/// When memory runs out, Linux kills the job first.
const OOM_SCORE: i16 = 1000;

/// A new process has all our descriptors until its exec. Linux takes the nonce for a report only at the last close
/// of its file, and without it the report fails. So nothing is spawned while evidence is gathered.
pub(crate) static SPAWNING: RwLock<()> = RwLock::new(());

/// To the new process: start an enclave, and wait for a client's connection and key.
#[derive(Serialize, Deserialize)]
pub struct AwaitJob;

impl Request for AwaitJob {
    const SUBCOMMAND: &str = "await-job";
}

/// From the process.
#[derive(Serialize, Deserialize)]
enum Progress {
    /// The monitor vouches for its enclave.
    Ready,
    Concluded(Result<(), String>),
}

/// One whose enclave is ready.
pub(crate) struct Process {
    child: Child,
    socket: UnixStream,
}

impl Process {
    /// Call it on the main thread, whose end kills the process.
    pub fn start() -> Result<Self> {
        let spawn = || {
            let _alone = SPAWNING.write();
            let handoff = Handoff::new(AwaitJob)?.inheritable()?;
            let mut command = Command::new("/proc/self/exe");
            command.arg0("vmpl").args(handoff.arguments()).env_clear();
            let child = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
            let socket = handoff.send_and_keep();
            io::Result::Ok(Self { child, socket })
        };
        let process = spawn().context("cannot start a process for the next job")?;
        match vmpl_handoff::read(&process.socket) {
            Ok(Progress::Ready) => Ok(process),
            last => Err(anyhow!(process.reap(last).err().unwrap_or_default())),
        }
    }

    /// Returns once the enclave has been destroyed.
    pub fn run(self, turn: Turn) -> Result<(), String> {
        let sent = descriptor::send(&self.socket, &turn.stream)
            .and_then(|()| (&self.socket).write_all(&turn.key));
        let last = sent.and_then(|()| vmpl_handoff::read(&self.socket));
        // The client need not wait for the enclave's memory to be wiped.
        drop(turn);
        self.reap(last)
    }

    /// `last` is the last that the process has said.
    fn reap(mut self, last: io::Result<Progress>) -> Result<(), String> {
        // That ends one which still waits for a connection.
        drop(self.socket);
        let status = self.child.wait().map_err(|it| it.to_string())?;
        match last {
            Ok(Progress::Concluded(result)) => result,
            _ if status.signal() == Some(Signal::KILL.as_raw()) => {
                Err("its process was killed, probably for want of memory".into())
            }
            _ => Err(format!("its process ended early ({status})")),
        }
    }
}

/// The process's side of `socket`. Returns the status to exit with, if it returns.
pub fn main(socket: UnixStream) -> Result<u8> {
    let worker = socket.try_clone()?;
    let Err(error) = serve(socket);
    Ok(conclude(&worker, Err(format!("{error:#}"))))
}

fn serve(mut worker: UnixStream) -> Result<std::convert::Infallible> {
    // If the worker has ended before this, its socket says so.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    vmpl_process::set_oom_score(OOM_SCORE).context("cannot set oom_score_adj")?;
    let enclave = vmpl_device::Device::open()?.open_enclave()?.start();
    let enclave = enclave.context("cannot start an enclave")?;
    let listener = worker.try_clone()?;
    let next = move || {
        vmpl_handoff::write(&worker, &Progress::Ready)?;
        let (connection, mut key) = (descriptor::receive(&worker)?, [0; 32]);
        worker.read_exact(&mut key)?;
        Ok((connection.into(), key))
    };
    let conclude = move |result| conclude(&listener, result);
    Ok(vmpl_enclave::relay(enclave, next, conclude)?)
}

fn conclude(worker: &UnixStream, result: Result<(), String>) -> u8 {
    let status = result.as_ref().map_or(exit::FAILURE, |()| 0);
    // A worker that has gone needs no reason.
    let _ = vmpl_handoff::write(worker, &Progress::Concluded(result));
    status
}
