//! Serves one directory of the host to a guest, as the back end of a virtio-fs device.
//!
//! Nothing that the guest sends is trusted, its kernel included. A request passes from [`device`]
//! through [`protocol`] to [`share`], one at a time. The crate `virtiofsd` supplies the protocol's
//! structures and the sandbox.

mod confine;
mod device;
mod host;
mod locks;
mod nodes;
mod owners;
mod protocol;
mod share;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::Write;
use std::os::fd::{FromRawFd, RawFd};
use std::path::Path;
use std::process;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use clap::Parser;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use vhost::vhost_user::Listener;
use vmpl_protection::{Paths, Protection};

use crate::confine::Sandbox;
use crate::owners::Owners;
use crate::share::{Access, Share};

/// Descriptors that the connection to the machine needs.
const RESERVED: u64 = 32;
/// More would only cost the host memory.
const MAX_CACHED: u64 = 1 << 16;

#[derive(Parser)]
#[command(version, about)]
struct Args {
    /// The directory, by its real path
    #[arg(long)]
    shared_dir: String,
    /// A listening socket, on which QEMU's connection waits
    #[arg(long)]
    fd: RawFd,
    /// A pipe that never blocks, which gets a line for each lost write
    #[arg(long)]
    losses: Option<RawFd>,
    #[arg(long)]
    access: Access,
    #[arg(long)]
    sandbox: Sandbox,
    #[command(flatten)]
    paths: Paths,
}

fn main() {
    // If only the serving thread died, the guest would wait for ever.
    std::panic::set_hook(Box::new(|panic| fail(panic.to_string().replace('\n', " "))));
    if let Err(error) = serve(&Args::parse()) {
        fail(format!("{error:#}"));
    }
}

/// The launcher shows the last line of a server that fails.
fn fail(reason: String) -> ! {
    eprintln!("{reason}");
    process::exit(1)
}

fn serve(args: &Args) -> Result<()> {
    #[expect(unsafe_code, reason = "an inherited descriptor")]
    // SAFETY: the launcher has passed it for this use alone.
    let listener = unsafe { Listener::from_raw_fd(args.fd) };
    // The guest has applied its own.
    rustix::process::umask(Mode::empty());
    // Past `ulimit -f`, a write is to fail, not to end the server.
    let _ = vmm_sys_util::signal::block_signal(libc::SIGXFSZ);

    let budget = descriptor_budget()?;
    let owners = Owners::of_caller(args.sandbox == Sandbox::Namespace)?;
    let protection = Protection::new(args.shared_dir.as_ref(), &args.paths);
    let (listener, root) = confine::enter(args.sandbox, &args.shared_dir, args.access, listener)?;
    let mut share = Share::new(root, args.access, protection, owners, budget)?;
    if let Some(fd) = args.losses {
        #[expect(unsafe_code, reason = "an inherited descriptor")]
        // SAFETY: the launcher has passed it for this use alone.
        let (pipe, top) = (unsafe { File::from_raw_fd(fd) }, args.shared_dir.clone());
        share.nodes.on_lost_write = Box::new(move |path, errno| {
            // If the pipe is full, the lines in it tell of a loss as well.
            let line = format!("{}: {errno}\n", lost(&top, path));
            let _ = (&pipe).write(line.as_bytes());
        });
    }
    let share = Arc::new(Mutex::new(share));
    device::run(listener, share.clone())?;

    let share = share.lock().expect("a panic ends the process");
    match share.lost_write() {
        None => Ok(()),
        Some((path, errno)) => Err(errno).with_context(|| lost(&args.shared_dir, path)),
    }
}

fn lost(top: &str, path: &Path) -> String {
    format!("a write to {:?} was lost", Path::new(top).join(path))
}

/// How many descriptors to keep open for the guest's files.
fn descriptor_budget() -> Result<usize> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    // Refused if the limit is above what the kernel allows by now.
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let budget = limit.saturating_sub(RESERVED) / 4 * 3;
    anyhow::ensure!(budget >= 8, "a limit of {limit} open files is too low");
    Ok(budget.min(MAX_CACHED).try_into()?)
}
