//! Starts a machine, sends its init the plan, and serves it until the command has ended.
//!
//! This is the user's protection from the whole guest: a program that has escaped its sandbox there
//! still reaches only the shares, the network rules and the bounded messages of the wire. Nothing
//! that the guest says is believed.

pub mod assets;
mod diagnosis;
mod etc;
mod helper;
mod kept;
pub mod kvm;
mod link;
pub mod machine;
mod network;
pub mod options;
pub mod payload;
mod plan;
mod print;
mod session;
mod shares;
mod standalone;
mod stdio;
mod terminal;
mod toolchain;
mod version_1;
mod virtiofs;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Result, bail, ensure};
use vmpl_files::destinations::{Destinations, Sink};
use vmpl_policy::Policy;
use vmpl_process::exit::{self, Exit};
use vmpl_process::message::say;
use vmpl_process::signals;
use vmpl_wire::plan::{Outputs, PolicyText, Sandbox, User};

use self::assets::Assets;
use self::kept::Keeper;
use self::link::{Endpoints, Event, Link};
use self::machine::Machine;
pub use self::options::Options;
pub use self::print::print;
use self::session::{Ending, Session};
use self::shares::Shares;
pub use self::standalone::Disk;
use self::stdio::Stdio;
use self::terminal::Terminal;
use self::toolchain::{Toolchains, Variables};

const EMULATED: &str =
    "this SEV-SNP machine is emulated, and gives no confidentiality from its host";
/// The properties of `--machine` that name a file for the emulator to write.
const MACHINE_OUTPUTS: [&str; 3] = ["counters", "grant-map", "trace"];

/// What to run in the guest.
#[derive(Default)]
pub struct Job {
    pub command: Vec<OsString>,
    /// `None` for a command that is trusted.
    pub confined: Option<Confined>,
    pub user: User,
    /// Whether a policy that the job runs under may have limits. We see to the image's.
    pub needs_cgroup: bool,
}

pub struct Confined {
    pub sandbox: Sandbox,
    pub policy: Option<PolicyText>,
    /// The host's files, wherever they lie. A stream leads to each.
    pub outputs: Outputs<Sink>,
    /// What the command must not change, besides the outputs and what boots the guest.
    pub protected: Vec<PathBuf>,
}

/// Boots an image that starts its own system, and returns how to exit.
pub fn run_standalone(options: &Options, disks: &[Disk]) -> Result<u8> {
    let assets = prepare(options)?;
    ensure!(
        !standalone::takes_orders(&assets.payload),
        "this image starts no system of its own; make one with \
         `vmpl image build --append root=/dev/vda -o FILE`, and give --image FILE"
    );
    standalone::run(options, &assets, disks)
}

fn prepare(options: &Options) -> Result<Assets> {
    let assets = Assets::find(options)?;
    if options.kvm {
        kvm::check(&assets.emulator)?;
    }
    Ok(assets)
}

/// What a boot reads, each with its name in a message.
fn inputs(assets: &Assets) -> impl Iterator<Item = (&'static str, &Path)> {
    let payload = &assets.payload;
    let files = [
        ("the image", Some(&payload.image)),
        ("the kernel", Some(&payload.kernel)),
        ("the initrd", payload.initrd.as_ref()),
        ("the emulator", Some(&assets.emulator)),
        ("the file server", Some(&assets.virtiofsd)),
    ];
    (files.into_iter()).filter_map(|(what, path)| Some((what, path?.as_path())))
}

/// Keeps every output off the boot's inputs, and checks those that the emulator writes by itself.
fn claim_machine_outputs(
    options: &Options,
    assets: &Assets,
    destinations: &mut Destinations,
) -> Result<()> {
    inputs(assets).try_for_each(|(what, path)| destinations.spare(what, path))?;
    for path in machine::output_files(&options.machine).chain(options.counters.as_deref()) {
        destinations.claim_for_child(path)?;
    }
    Ok(())
}

/// Decides what the guest sees of the host's files.
fn plan_shares(options: &Options, job: &Job, directory: &Path) -> Result<(Shares, Toolchains)> {
    let mut shares = Shares::plan(directory, &options.share)?;
    if let Some(name) = std::env::var_os("PWD") {
        shares.add_name(name.as_ref());
    }
    let mut caller = Variables::from_iter(std::env::vars_os());
    for variable in &options.env {
        caller.extend((variable.value.clone()).map(|value| (variable.name.clone(), value)));
    }
    let tools = toolchain::show(&mut shares, &caller, directory, &job.command[0]);
    Ok((shares, tools))
}

/// Boots a guest, runs `job` in it on this process's standard streams, and returns how to exit.
///
/// Call it once, on the main thread and before there are others: it takes over the process's
/// signals, stdin and stdout for good.
pub fn run(options: &Options, mut job: Job, mut destinations: Destinations) -> Result<Exit> {
    let assets = prepare(options)?;
    ensure!(
        !standalone::has_root(&assets.payload),
        "this image has root= in its command line, so it runs no command for the host; \
         start it with `vmpl boot --disk FILE`"
    );
    if let Some(text) = assets.payload.contents.policy.clone() {
        job.needs_cgroup |= Policy::of_image(text.into())?.limits.need_cgroup();
    }
    let directory = std::env::current_dir().context("cannot find the working directory")?;
    let (mut shares, tools) = plan_shares(options, &job, &directory)?;
    if !tools.missing.is_empty() {
        say(diagnosis::not_shared(&job.command[0], &tools.missing));
        return Ok(Exit::Status(exit::NOT_FOUND));
    }
    destinations.spare_command(&tools.programs, &job.command)?;
    claim_machine_outputs(options, &assets, &mut destinations)?;
    let console = options.console.as_deref().map(|it| destinations.claim(it));
    let console = console.transpose()?;
    if let Some(confined) = &job.confined {
        shares.protect_repositories(&directory)?;
        shares.protect_commands(&directory, &toolchain::command_directories());
        let ours = std::env::current_exe().context("cannot find the vmpl executable")?;
        let paths = confined
            .protected
            .iter()
            .chain(destinations.paths())
            .chain([&ours]);
        let paths = paths
            .map(PathBuf::as_path)
            .chain(inputs(&assets).map(|it| it.1));
        paths.for_each(|path| shares.protect(path));
    }
    let (stdio, guest_stdio) = Stdio::take().context("cannot use the standard streams")?;
    let mut plan = plan::make(options, &job, &directory, &shares, &tools, guest_stdio)?;
    plan.unreadable_stdin = stdio.unreadable;
    let files = job
        .confined
        .iter()
        .flat_map(|it| it.outputs.iter().cloned());
    let files = Vec::from_iter(files);
    let log = console.map(Sink::lines);

    let (events, inbox) = mpsc::sync_channel(64);
    signals::catch({
        let events = events.clone();
        move |signal| drop(events.send(Event::Signal(signal)))
    });
    let lost_daemon = {
        let events = events.clone();
        move || drop(events.send(Event::DaemonEnded))
    };
    let (mut machine, port) = Machine::start(options, &assets, &shares, log.clone(), lost_daemon)?;
    let (keeper, leftovers) = Keeper::start(options.memory_mib() << 20)?;
    let open_outputs = stdio.outputs.len() + files.len();
    let ends = Endpoints {
        input: stdio.input,
        keys: stdio.terminal.iter().flat_map(Terminal::keys).collect(),
        outputs: stdio.outputs,
        files,
        log: log.clone(),
        leftovers,
        // A supervisor says it, once its own set-up has succeeded.
        notice: (!options.kvm && job.confined.is_none()).then_some(EMULATED),
    };
    let link = Link::start(port, ends, &events)?;
    let mut session = Session::new(&mut machine, link, stdio.terminal, plan, open_outputs);
    let ending = session.run(inbox, options.timeout);
    let (victims, is_keeping) = (session.out_of_memory, session.is_keeping);
    drop(session);
    let remains = machine.stop();
    let logged = log.map(Sink::finish).transpose();

    if victims > 0 {
        say(diagnosis::out_of_memory(victims, options.memory_mib()));
    }
    if is_keeping {
        keeper.finish()?.into_iter().for_each(say);
    }
    let failed_server = remains.failed_daemon.as_deref().map(diagnosis::last_line);
    let failed_server = failed_server.map(|reason| format!("the file server failed: {reason}"));
    let (status, message) = match ending? {
        // It may have lost a write that the command took for done.
        Ending::Finished(_) if let Some(message) = failed_server => bail!(message),
        Ending::Finished(_) if let Some(message) = remains.lost_output() => bail!(message),
        Ending::Finished(exit) => return Ok(logged.map(|_| exit)?),
        Ending::Abandoned(exit) => return Ok(exit),
        Ending::MachineStopped => bail!(remains.cause()),
        Ending::CannotRun(errno) => diagnosis::cannot_run(&job.command[0], errno, &tools.programs),
        Ending::TimedOut => {
            failed_server.into_iter().for_each(say);
            (exit::TIMED_OUT, "the time limit was reached".into())
        }
    };
    say(message);
    Ok(Exit::Status(status))
}
