//! `/init` of the guest: builds the file system that the host's plan describes, runs one command in it,
//! and relays its streams, signals and exit status. The host then stops the machine.
//!
//! It runs as root and obeys the host, so with it the guest keeps no secret from the host. Sandboxes do
//! rest on it: it loads the module, and seals what root would run later, before any command starts.
//!
//! With `root=` in the command line, it starts the system on that [`disk`] instead.

mod cgroup;
mod command;
mod disk;
mod kernel;
mod leftovers;
mod network;
mod root;
mod stdio;
mod watchdog;

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::BufReader;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use vmpl_abi::boot::parameter;
use vmpl_abi::device::MODULE_ERROR;
use vmpl_process::exit;
use vmpl_wire::plan::Plan;
use vmpl_wire::streams::Streams;
use vmpl_wire::{self as wire, Sender, ToGuest, ToHost};

use crate::command::Running;
use crate::leftovers::Leftovers;

const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    // Anywhere else, this program would mount over the root and kill every process.
    // `vmpl verify` knows this program by the sentence (igvm-build/src/initrd.rs), so it must not change.
    ensure!(
        rustix::process::getpid().is_init(),
        "vmpl-init runs only as the first process of a vmpl guest"
    );
    root::mount_devices()?;
    let command_line = root::command_line().context("cannot read the command line")?;
    if let Some(device) = parameter(&command_line, "root") {
        match disk::start(device, &command_line)? {}
    }
    let port = open_port().context("cannot open the port to the host")?;
    let host = Sender::new(port.try_clone()?);
    host.send(&ToHost::Hello(wire::VERSION))?;
    let mut port = BufReader::with_capacity(wire::CHUNK, port);
    let ToGuest::Plan(plan) = wire::receive(&mut port)? else {
        bail!("the host sent no command");
    };
    if let Err(error) = serve(&plan, port, &host) {
        report(&host, &error);
    }
    // Returning would panic the kernel while the last output is still on its way.
    loop {
        thread::park();
    }
}

fn report(host: &Sender, error: &anyhow::Error) {
    let text = format!("{error:#}");
    eprintln!("vmpl-init: {text}");
    let _ = host.send(&ToHost::Failed(text.chars().take(1000).collect()));
}

/// Polls for something that the kernel does in the background.
fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(result) = attempt()? {
            return Ok(result);
        }
        ensure!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

fn open_port() -> Result<File> {
    let path = wait_for("the device", || {
        let mut paths = fs::read_dir("/dev")?.flatten().map(|entry| entry.path());
        Ok(paths.find(|path| path.to_string_lossy().starts_with("/dev/vport")))
    })?;
    Ok(File::options().read(true).write(true).open(path)?)
}

fn serve(plan: &Plan, port: BufReader<File>, host: &Sender) -> Result<()> {
    kernel::configure(plan, host)?;
    if plan.network {
        kernel::load_network_driver()?;
    }
    let module = kernel::load_module("vmpl");
    // A kernel of the user's own takes neither.
    if module.is_ok() {
        kernel::load_module("vmpl-shares")?;
    }
    root::build(plan)?;
    network::configure(plan.network).context("cannot set up the network")?;
    kernel::forbid_modprobe()?;
    cgroup::delegate(plan).context("cannot delegate a cgroup")?;
    if let Err(error) = module {
        fs::write(MODULE_ERROR, format!("{error:#}\n"))?;
    }
    let (ours, theirs) = stdio::create(plan).context("cannot create the standard streams")?;
    vmpl_handoff::toolchains::publish(&plan.toolchains)?;
    root::seal(plan)?;
    let leftovers = Leftovers::watch(plan);

    let running = match command::start(plan, theirs)? {
        Ok(running) => running,
        Err(errno) => return Ok(host.send(&ToHost::CannotRun(errno))?),
    };
    host.send(&ToHost::Started)?;
    let mut streams = Streams::new({
        let host = host.clone();
        move |packet| drop(host.send(&ToHost::Stream(packet)))
    });
    let (terminal, held_open) = ours.connect(&mut streams);
    thread::spawn({
        let host = host.clone();
        let shares = plan
            .mounts
            .iter()
            .map(|it| PathBuf::from(&it.path))
            .collect();
        move || {
            let Err(error) = listen(port, &host, &streams, running, terminal, shares);
            report(&host, &error);
        }
    });

    let status = running.wait(|| host.send(&ToHost::Suspended))?;
    command::kill_the_rest()?;
    drop(held_open);
    root::flush();
    if let victims @ 1.. = kernel::out_of_memory_kills() {
        host.send(&ToHost::OutOfMemory(victims))?;
    }
    (leftovers.send(host)).context("cannot keep the files that the command left")?;
    Ok(host.send(&match status.signal() {
        Some(libc::SIGINT) => ToHost::Interrupted,
        _ => ToHost::Exited(exit::of(status)),
    })?)
}

fn listen(
    mut port: BufReader<File>,
    host: &Sender,
    streams: &Streams,
    running: Running,
    terminal: Option<File>,
    shares: Vec<PathBuf>,
) -> Result<Infallible> {
    loop {
        match wire::receive(&mut port)? {
            ToGuest::Stream(packet) => streams.receive(packet)?,
            ToGuest::Signal {
                number,
                whole_group,
            } => running.signal(number, whole_group),
            ToGuest::Resize(size) => {
                if let Some(terminal) = &terminal {
                    stdio::resize(terminal, size)?;
                }
            }
            // It follows a signal, so the user now waits for the command to end.
            ToGuest::Ping => {
                host.send(&ToHost::Pong)?;
                let (host, shares) = (host.clone(), shares.clone());
                thread::spawn(move || {
                    if let Err(error) = watchdog::check(&shares) {
                        report(&host, &error);
                    }
                });
            }
            ToGuest::Plan(_) => {
                bail!("the host sent a second command")
            }
        }
    }
}
