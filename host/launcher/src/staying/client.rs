//! `vmpl run --guest` and `vmpl guest stop`.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use vmpl_files::destinations::Destinations;
use vmpl_files::route::Route;
use vmpl_process::exit::{self, Exit};
use vmpl_process::message::say;
use vmpl_wire::{self as wire, ANSWER_LIMIT, Message};

use super::protocol::{self, ASK, Admission, News, RUN, STOP, STOPPED};
use super::registry::{Entry, Name, Registry};
use crate::boot::Setting;
use crate::helper::within;
use crate::plan::Unserved;
use crate::run::Run;
use crate::session::BOOT_LIMIT;
use crate::{Job, Options, rootfs};

/// How long a daemon may take to stop its machine and its file servers.
const STOP_LIMIT: Duration = Duration::from_secs(30);

/// Runs `job` in the guest `name`, as [`crate::run`] does in a new one.
pub fn run(
    name: &Name,
    options: &Options,
    job: Job,
    mut destinations: Destinations,
) -> Result<Exit> {
    if let Some(option) = options.first_for_machine() {
        bail!("{option} describes a whole guest, so give it to `vmpl guest start`");
    }
    let guest = find(name)?;
    let (socket, mut setting, losses) = admission(&guest)?;
    ensure!(
        setting.has_enclaves || !options.enclave,
        "guest {name} cannot run enclaves; start it with --enclave"
    );
    rootfs::adjust(setting.image.as_mut(), options)?;
    let directory = std::env::current_dir().context("cannot find the working directory")?;
    ensure!(
        setting.shares.contains(&directory)
            || setting.image.as_ref().and_then(rootfs::directory).is_some(),
        "guest {name} does not share {}; change to a directory that it does, or start it with --share",
        directory.display()
    );
    if let Some(path) = setting.shares.replaced() {
        bail!(
            "{} has been moved or replaced since guest {name} started; start that again",
            path.display()
        );
    }
    let mut run = Run::new(options, job, &mut setting, &directory)?;
    if let Some(message) = run.not_shared() {
        say(format_args!("{message} to `vmpl guest start`"));
        return Ok(Exit::Status(exit::NOT_FOUND));
    }
    run.claim(options, &setting, &mut destinations)?;
    let mut own_files = run.own_files(&destinations);
    let repository = setting.shares.unprotected_repository(&directory)?;
    own_files.extend(repository.protected);
    let routes = own_files.iter().filter_map(|path| Route::to(path));
    let stops = routes.flat_map(Route::stops);
    let unserved = Unserved {
        files: stops.filter(|it| setting.shares.is_writable(it)).collect(),
        work_tree: repository
            .work_tree
            .filter(|it| setting.shares.contains(it)),
    };

    let ended = run
        .take_over(&setting, &unserved)?
        .follow(socket, None, None)?;
    let (loss, cause) = match request::<News>(&guest, ASK, ANSWER_LIMIT) {
        Ok((_, news)) => {
            news.advice.iter().for_each(say);
            let loss = format!("the file server failed: {}", news.last_loss);
            let cause = format!("guest {name} has killed the run, perhaps for want of memory");
            ((news.losses > losses).then_some(loss), cause)
        }
        // Nobody can say any more whether the run's writes have arrived.
        Err(error) => (Some(format!("{error:#}")), format!("{error:#}")),
    };
    ended.conclude(loss, || cause)
}

pub fn stop(name: &Name) -> Result<()> {
    let guest = find(name)?;
    let socket = connect(&guest, STOP).map_err(|error| explain(&guest, error))?;
    let daemon = protocol::peer(&socket).and_then(|pid| Ok(pidfd_open(pid, PidfdFlags::empty())?));
    if !ends_within(&guest, STOP_LIMIT) {
        // Its machine and its file servers die with it.
        let killed = daemon.and_then(|it| Ok(pidfd_send_signal(it, Signal::KILL)?));
        killed.with_context(|| format!("guest {name} does not stop, and cannot be killed"))?;
        ensure!(
            ends_within(&guest, ANSWER_LIMIT),
            "guest {name} does not die"
        );
    }
    let line = guest.bury();
    ensure!(guest.cause() == STOPPED, line);
    Ok(())
}

/// Fails for a guest that has ended, and cleans it up.
fn find(name: &Name) -> Result<Entry> {
    let guest = Registry::open()?.find(name)?;
    let guest = guest
        .with_context(|| format!("there is no guest {name}; `vmpl guest list` shows yours"))?;
    ensure!(guest.is_alive(), guest.bury());
    Ok(guest)
}

fn admission(guest: &Entry) -> Result<(UnixStream, Setting, u64)> {
    let (name, record) = (&guest.name, guest.read());
    ensure!(
        record.protocol == protocol::VERSION,
        "guest {name} is still being set up, or is of another version of vmpl"
    );
    let limit = if record.is_up {
        ANSWER_LIMIT
    } else {
        BOOT_LIMIT
    };
    match request(guest, RUN, limit)? {
        (socket, Admission::Granted(setting, losses)) => Ok((socket, *setting, losses)),
        (_, Admission::Refused(reason)) => bail!("guest {name} {reason}"),
    }
}

fn connect(guest: &Entry, what: u8) -> io::Result<UnixStream> {
    let mut socket = UnixStream::connect(guest.socket())?;
    protocol::peer(&socket)?;
    socket.write_all(&[what]).map(|()| socket)
}

fn request<M: Message>(guest: &Entry, what: u8, limit: Duration) -> Result<(UnixStream, M)> {
    let attempt = || {
        let mut socket = connect(guest, what)?;
        socket.set_read_timeout(Some(limit))?;
        let answer = wire::receive(&mut socket)?;
        socket.set_read_timeout(None).map(|()| (socket, answer))
    };
    attempt().map_err(|error| explain(guest, error))
}

/// A daemon that is ending closes its sockets before its lock.
fn explain(guest: &Entry, error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => anyhow!("guest {} has stopped answering", guest.name),
        _ if ends_within(guest, ANSWER_LIMIT) => anyhow!(guest.bury()),
        _ => anyhow!("cannot reach guest {}: {error}", guest.name),
    }
}

fn ends_within(guest: &Entry, limit: Duration) -> bool {
    within(limit, || (!guest.is_alive()).then_some(())).is_some()
}
