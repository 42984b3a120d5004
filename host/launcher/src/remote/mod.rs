//! The serving side of `vmpl run --on`.
//!
//! It plans what the program sees as a boot would, and hands that to a supervisor, whose child is the server.
//! The worker is believed no more than a guest is.

mod confine;
pub mod network;
mod options;
mod server;
mod skeleton;
mod system;
mod terminal;
mod view;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::TcpStream;
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::sys::signal::SigSet;
use vmpl_channel::Session;
use vmpl_files::destinations::{Destinations, Sink};
use vmpl_policy::Policy;
use vmpl_process::exit::{self, Exit};
use vmpl_process::inherited;
use vmpl_process::message::say;
use vmpl_remote::gate::Machine;
use vmpl_supervisor::remote::{self as supervisor, StandIn};
use vmpl_wire::plan::{Mode, Outputs, Sandbox, User};

pub use self::options::check_options;
use self::server::Service;
use self::skeleton::Skeleton;
pub(crate) use self::skeleton::place as place_of_roots;
use self::terminal::Terminals;
use crate::etc::Etc;
use crate::shares::Shares;
use crate::{Options, assets, diagnosis, plan, toolchain};

pub struct Job {
    /// It is not empty.
    pub command: Vec<OsString>,
    pub policy: Policy,
    pub sandbox: Sandbox,
    pub outputs: Outputs<Sink>,
    pub keep_fds: Vec<RawFd>,
    /// What the program must not change, besides the outputs and vmpl itself.
    pub protected: Vec<PathBuf>,
    /// The file of the client's key, which it must not see either.
    pub key: PathBuf,
}

/// An attested enclave that has admitted us, and waits for its launch.
pub struct Turn {
    /// The worker's, for messages.
    pub address: String,
    pub stream: TcpStream,
    pub session: Session,
    pub machine: Machine,
    pub is_emulated: bool,
}

/// Runs `job` on this process's standard streams, and returns how to exit. Call it once, while there is one thread.
///
/// `visit` runs in the server's process, once all else has been checked.
pub fn run(
    options: &Options,
    job: Job,
    mut destinations: Destinations,
    visit: impl FnOnce() -> Result<Turn>,
) -> Result<Exit> {
    check_key(&job)?;
    let directory = std::env::current_dir().context("cannot find the working directory")?;
    let mut shares = Shares::plan(&directory, &options.share, None)?;
    shares.add_shell_name();
    shares.keep_out_of_ours()?;
    let asked = Vec::from_iter(options.variables());
    let caller = std::env::vars_os().chain(asked.clone()).collect();
    let tools = toolchain::show(&mut shares, &caller, &directory, &job.command[0]);
    if !tools.missing.is_empty() {
        say(diagnosis::not_shared(&job.command[0], &tools.missing));
        return Ok(Exit::Status(exit::NOT_FOUND));
    }
    destinations.spare_command(&tools.programs, &job.command)?;
    let installed = assets::all_installed()?;
    let files = (job.protected.iter().chain(&installed)).chain(destinations.paths());
    shares.protect_from_program(&directory, files.map(PathBuf::as_path))?;
    shares.hide(&job.key);

    let (user, mut etc) = (
        User::caller()?,
        Etc::gather(Path::new("/etc"), options.network.is_on()),
    );
    let account = etc.account(&user);
    let terminals = Terminals::among((0..3).chain(job.keep_fds.iter().copied()));
    let others = open_descriptors()?;
    let started = network::start(options, &job.policy, job.sandbox.mode == Mode::Enforce)?;
    let network_fds = Vec::from_iter(&open_descriptors()? - &others);
    etc.add_hosts(&started.hosts, started.resolves_only_listed);

    // From here on there is something to clean up. The supervisor takes what has come meanwhile.
    SigSet::all().thread_block()?;
    let mut nodes = etc.into_nodes(&shares);
    nodes.extend(terminals.nodes());
    let skeleton = Skeleton::make(nodes, &shares, &account, &user, &directory);
    let skeleton = skeleton.context("cannot make a directory for the program's root")?;
    let view = view::make(
        &shares,
        &skeleton,
        &terminals,
        &job.key,
        job.policy.limits.disk,
    );
    let names = started.names.into_iter();
    let names = names.flat_map(|(name, found)| found.into_iter().map(move |it| (name.clone(), it)));
    let protected = shares.protected.iter().filter(|it| shares.is_writable(it));
    let supervised = supervisor::Job {
        environment: plan::environment(
            std::env::vars_os(),
            &tools.variables,
            &asked,
            &account,
            &directory,
        ),
        tree: view::tree(&view, account.home.into(), tools.directories),
        protected: protected.cloned().collect(),
        names: names.collect(),
        command: job.command,
        policy: job.policy,
        sandbox: Sandbox {
            time_limit: options.timeout,
            ..job.sandbox
        },
        outputs: job.outputs,
        keep_fds: job.keep_fds,
    };
    let service = Service {
        view,
        skeleton: &skeleton,
        network: started.network,
        network_fds,
    };
    let kept = RefCell::new(Some(started.kept));
    let serve = |stand_in: StandIn| {
        drop(kept.take());
        service.run(&stand_in, visit)
    };
    let ended = supervised.run(serve, || {
        kept.borrow_mut()
            .iter_mut()
            .for_each(network::Kept::publish)
    });

    terminals.restore();
    kept.take()
        .into_iter()
        .flat_map(network::Kept::finish)
        .for_each(say);
    skeleton.keep_leftovers()?.into_iter().for_each(say);
    ended
}

/// The worker can read any of the program's streams, from its start.
fn check_key(job: &Job) -> Result<()> {
    let identity = |path: &Path| {
        path.metadata()
            .ok()
            .filter(|it| it.is_file())
            .map(|it| (it.dev(), it.ino()))
    };
    let key = identity(&job.key);
    let mut streams = (0..3).chain(job.keep_fds.iter().copied());
    match streams
        .find(|fd| key.is_some() && identity(format!("/proc/self/fd/{fd}").as_ref()) == key)
    {
        Some(fd) => bail!("the key is open as descriptor {fd}, which the program would get"),
        None => Ok(()),
    }
}

fn open_descriptors() -> Result<BTreeSet<RawFd>> {
    let entries = std::fs::read_dir("/proc/self/fd").context("cannot list /proc/self/fd")?;
    let numbers = entries.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    // The listing's own is among them.
    let mut numbers = BTreeSet::from_iter(numbers);
    numbers.retain(|&it| inherited::is_open(it));
    Ok(numbers)
}
