//! `vmpl boot`: starts the machine and runs one command in it.

pub(crate) mod assets;
mod diagnosis;
mod etc;
mod helper;
mod kept;
pub(crate) mod kvm;
mod launch;
mod link;
pub(crate) mod machine;
pub mod network;
pub(crate) mod options;
pub mod path_list;
pub mod payload;
mod print;
mod session;
mod shares;
pub mod signals;
mod standalone;
mod stdio;
pub mod streams;
mod terminal;
pub mod toolchain;
mod virtiofs;
pub mod wire;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};

use self::assets::Assets;
use self::kept::Keeper;
use self::link::{Endpoints, Event, Link};
use self::machine::Machine;
pub use self::options::Options;
use self::path_list::{HOST_PROTECTS, TOOLCHAINS};
use self::session::{Ending, Session};
use self::shares::Shares;
use self::standalone::Disk;
use self::stdio::Stdio;
use self::terminal::Terminal;
use self::toolchain::{Toolchains, Variables};
use crate::destinations::{Destinations, Sink};
use crate::exit::Exit;
use crate::message::{EMULATED, say};
use crate::run::WANTS_CGROUP;
use crate::supervisor::resources::needs_cgroup;
use crate::{exit, records};

/// Where the guest has `bin/vmpl` and `lib/libvmpl.so`.
pub const PREFIX: &str = "/run/vmpl";
pub const GUEST_VMPL: &str = "/run/vmpl/bin/vmpl";
/// Says why `vmpl.ko` did not load, if it did not.
pub const MODULE_ERROR: &str = "/run/vmpl/module-error";
/// Where a [`Job`]'s files appear in the guest.
pub const FILES_DIR: &str = "/run/vmpl/files";
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The properties of `--machine` that name a file for the emulator to write.
const MACHINE_OUTPUTS: [&str; 3] = ["counters", "grant-map", "trace"];

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments [default: a shell]
    #[arg(value_name = "CMD", trailing_var_arg = true)]
    command: Vec<OsString>,

    /// Let the image start its own system, with its serial console here; Ctrl-A x ends it
    #[arg(long, conflicts_with_all = ["command", "share", "env"])]
    standalone: bool,

    /// Attach a raw disk image, as /dev/vda and so on; implies --standalone
    #[arg(long, value_name = "FILE[:ro]", conflicts_with_all = ["command", "share", "env"])]
    #[arg(value_parser = OsStringValueParser::new().map(Disk::parse))]
    disk: Vec<Disk>,

    /// Print the QEMU command, and start nothing
    #[arg(long)]
    print: bool,

    #[command(flatten)]
    options: Options,
}

/// What to run in the guest.
#[derive(Default)]
pub struct Job {
    /// What starts the command and confines it. Empty for a command that is trusted.
    pub wrapper: Vec<OsString>,
    pub command: Vec<OsString>,
    /// Files that a confined command must not change, besides the outputs and what boots the guest.
    pub protected: Vec<PathBuf>,
    pub user: User,
    /// Names and contents of read-only files in [`FILES_DIR`].
    pub files: Vec<(String, Vec<u8>)>,
    /// Host files that the job may write, wherever they lie: [`output_path`] of the index is a pipe
    /// that leads to each.
    pub outputs: Vec<Sink>,
}

/// Holds links to descriptors.
pub const OUTPUTS_DIR: &str = "/run/vmpl/outputs";

/// The path in the guest of `Job::outputs[index]`.
pub fn output_path(index: usize) -> String {
    format!("{OUTPUTS_DIR}/{index}")
}

/// The default is root.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl User {
    pub fn caller() -> std::io::Result<Self> {
        let groups = rustix::process::getgroups()?;
        Ok(Self {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            groups: groups.iter().map(|gid| gid.as_raw()).collect(),
        })
    }
}

pub fn main(args: Args) -> Result<u8> {
    let (options, standalone) = (&args.options, args.standalone || !args.disk.is_empty());
    if args.print {
        return print::print(&args, standalone).map(|()| 0);
    }
    if standalone {
        let assets = prepare(options)?;
        ensure!(
            !standalone::takes_orders(&assets.payload),
            "this image starts no system of its own; make one with \
             `vmpl image build --append root=/dev/vda -o FILE`, and give --image FILE"
        );
        return standalone::run(options, &assets, &args.disk);
    }
    let job = Job {
        command: match args.command.is_empty() {
            true => vec![launch::shell().into()],
            false => args.command,
        },
        ..Job::default()
    };
    run(options, job, Destinations::default()).map(Exit::conclude)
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
        destinations.claim_for_emulator(path)?;
    }
    Ok(())
}

/// Decides what the guest sees of the host's files.
fn plan_shares(options: &Options, job: &mut Job, directory: &Path) -> Result<(Shares, Toolchains)> {
    let mut shares = Shares::plan(directory, &options.share)?;
    if let Some(name) = std::env::var_os("PWD") {
        shares.add_name(name.as_ref());
    }
    let mut caller = Variables::from_iter(std::env::vars_os());
    for variable in &options.env {
        caller.extend((variable.value.clone()).map(|value| (variable.name.clone(), value)));
    }
    let tools = toolchain::show(&mut shares, &caller, directory, &job.command[0]);
    job.files.push(TOOLCHAINS.file(&tools.directories));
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
    if let Some(text) = assets.payload.contents.policy.clone()
        && needs_cgroup(&records::parse_image_policy(text.into())?.limits)
    {
        job.files.push((WANTS_CGROUP.to_owned(), Vec::new()));
    }
    let directory = std::env::current_dir().context("cannot find the working directory")?;
    let (mut shares, tools) = plan_shares(options, &mut job, &directory)?;
    if !tools.missing.is_empty() {
        say(diagnosis::not_shared(&job.command[0], &tools.missing));
        return Ok(Exit::Status(exit::NOT_FOUND));
    }
    destinations.spare_command(&tools.programs, &job.command)?;
    claim_machine_outputs(options, &assets, &mut destinations)?;
    let console = options.console.as_deref().map(|it| destinations.claim(it));
    let console = console.transpose()?;
    let is_confined = !job.wrapper.is_empty();
    if is_confined {
        shares.protect_repositories(&directory)?;
        shares.protect_commands(&directory, &toolchain::command_directories());
        let ours = std::env::current_exe().context("cannot find the vmpl executable")?;
        let paths = job
            .protected
            .iter()
            .chain(destinations.paths())
            .chain([&ours]);
        let paths = paths
            .map(PathBuf::as_path)
            .chain(inputs(&assets).map(|it| it.1));
        paths.for_each(|path| shares.protect(path));
        let seen = shares.protected.iter().filter(|it| shares.is_writable(it));
        job.files.push(HOST_PROTECTS.file(seen));
    }
    let (stdio, guest_stdio) = Stdio::take().context("cannot use the standard streams")?;
    let launch = launch::describe(
        options,
        &job,
        &directory,
        &shares,
        &tools.variables,
        guest_stdio,
    )?;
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
    let open_outputs = stdio.outputs.len() + job.outputs.len();
    let ends = Endpoints {
        input: stdio.input,
        keys: stdio.terminal.iter().flat_map(Terminal::keys).collect(),
        outputs: stdio.outputs,
        files: job.outputs,
        log: log.clone(),
        leftovers,
        // A wrapper says it, once its own set-up has succeeded.
        notice: (!options.kvm && !is_confined).then_some(EMULATED),
    };
    let link = Link::start(port, ends, &events)?;
    let mut session = Session::new(
        &mut machine,
        link,
        stdio.terminal,
        launch,
        stdio.unreadable,
        open_outputs,
    );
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
