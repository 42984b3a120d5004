//! `vmpl worker` in a guest: keeps the gate, and gives each job a process with a new enclave.
//!
//! It is Linux's, so a client trusts none of it. It sees who connects and when, and never a job's command, data or
//! status.

#![forbid(unsafe_code)]

mod authorized;
pub mod job;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use vmpl_abi::monitor::MAX_VCPUS;
use vmpl_command::bundle::parse_address;
use vmpl_evidence::{Evidence, Nonce};
use vmpl_process::message::say;
use vmpl_remote::gate::{Gate, MAX_QUEUE, Machine, Missed};

pub use authorized::Authorized;
use job::Process;

/// When memory runs out, Linux kills the worker last.
const OOM_SCORE: i16 = -999;
/// How often an enclave may fail to start, one time after another, before the worker gives up.
const MAX_RETRIES: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(id = "worker")]
pub struct Args {
    /// Where clients connect; with port 0, a free one is taken and named
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_address)]
    pub listen: SocketAddr,

    /// The public keys that may run jobs: one on a line, and after it a name for the log
    #[arg(long, value_name = "FILE")]
    pub authorized: PathBuf,

    /// How many jobs may wait; with 0, a busy worker refuses
    #[arg(long, value_name = "N", default_value_t = 16)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=i64::from(MAX_QUEUE)))]
    pub queue: u32,
}

/// The options of the guest's own `vmpl`.
#[derive(clap::Args)]
pub struct Here {
    #[command(flatten)]
    args: Args,

    /// The address that the host leads to --listen, to be named in its place
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_address)]
    published: Option<SocketAddr>,
}

impl From<Args> for Here {
    fn from(args: Args) -> Self {
        let published = None;
        Self { args, published }
    }
}

/// Returns only with an error. A signal ends it as it ends any process, and the job's process follows.
pub fn main(Here { args, published }: Here) -> Result<u8> {
    let authorized = Authorized::read(&args.authorized)?;
    check_guest()?;
    let listener = TcpListener::bind(args.listen);
    let listener = listener.with_context(|| format!("cannot listen on {}", args.listen))?;
    let address = published.unwrap_or(listener.local_addr()?);
    // Root in a container may lack the right. The job still goes first.
    let _ = vmpl_process::set_oom_score(OOM_SCORE);

    let mut process = Process::start()?;
    // The operator should hear of a failure first. And an emulator makes its root certificate only for the first
    // report, while a client needs it beforehand.
    gather(&Nonce([0; 64])).map_err(|why| anyhow!("cannot get evidence: {why}"))?;
    let keys = authorized.keys();
    let gate = Gate::open(listener, keys, args.queue, machine()?, Box::new(gather))?;
    say(format_args!("waiting for jobs on {address}"));

    let mut number = 0_u64;
    loop {
        let turn = match gate.next_turn() {
            Ok(turn) => turn,
            Err(Missed { key, why }) => {
                let name = authorized.name(&key);
                say(format_args!("a job from {name} has lost its turn: {why}"));
                continue;
            }
        };
        number += 1;
        let job = format!("job {number} from {}", authorized.name(&turn.key));
        say(format_args!("{job} has started"));
        match process.run(turn) {
            Ok(()) => say(format_args!("{job} has ended")),
            Err(why) => say(format_args!("{job} has failed: {why}")),
        }
        process = restart()?;
    }
}

fn check_guest() -> Result<()> {
    // First, since it says what is missing outside a guest, and in a sandbox.
    vmpl_device::Device::open()?;
    ensure!(
        rustix::process::geteuid().is_root(),
        "a worker gives each client evidence, which only root can get"
    );
    ensure!(
        vmpl_supervisor::records::image_policy()?.is_none(),
        "this image has a policy, which cannot bind a worker's jobs; use one without"
    );
    Ok(())
}

fn gather(nonce: &Nonce) -> Result<Evidence, String> {
    let _no_spawn = job::SPAWNING.read();
    vmpl_attest::gather(nonce).map_err(|it| format!("{it:#}"))
}

fn machine() -> Result<Machine> {
    let cpus = rustix::thread::sched_getaffinity(None)?.count();
    let system = rustix::system::sysinfo();
    Ok(Machine {
        cpus: cpus.min(MAX_VCPUS as u32),
        memory: system.totalram * u64::from(system.mem_unit),
    })
}

/// A job that has used all memory may leave too little for a moment.
fn restart() -> Result<Process> {
    let mut process = Process::start();
    for _ in 0..MAX_RETRIES {
        process = process.or_else(|_| {
            thread::sleep(RETRY_PAUSE);
            Process::start()
        });
    }
    process.context("cannot start the next job's enclave")
}
