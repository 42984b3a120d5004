//! `vmpl guest start`: the process that owns a guest that stays.

use std::os::unix::net::UnixListener;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use vmpl_files::destinations::{Destinations, Sink};
use vmpl_process::background::{self, Caller, Side};
use vmpl_process::message::say;
use vmpl_process::signals;
use vmpl_wire::plan::{Runs, System, User};
use vmpl_wire::{self as wire, Sender, ToGuest, ToHost};

use super::losses::Losses;
use super::registry::{Details, Entry, Name, Record, Registry};
use super::switchboard::{Event, Switchboard};
use super::{protocol, resident};
use crate::boot::Boot;
use crate::diagnosis::quote;
use crate::machine::Machine;
use crate::publish::Listeners;
use crate::session::{BOOT_LIMIT, NOT_UP};
use crate::{EMULATED, Options, toolchain};

const TICK: Duration = Duration::from_millis(500);

/// Returns the status to exit with: in the caller once the guest is up, and in the daemon once it has ended.
///
/// This process must have one thread.
pub fn start(name: &Name, options: &Options) -> Result<u8> {
    ensure!(
        options.changes.is_none(),
        "--changes is for one run, so give it to `vmpl run --guest`"
    );
    let caller = match background::fork().context("cannot start the guest's process")? {
        Side::Caller(status) => return Ok(status),
        Side::Background(caller) => caller,
    };
    let mut boot = Boot::plan(options, &User::caller()?, None, None)?;
    let entry = Registry::open()?.create(name)?;
    let mut record = record(&boot);
    match serve(&mut boot, &entry, &mut record, caller) {
        Err(error) if !record.is_up => {
            entry.leave_cause(&format!("{error:#}"));
            entry.remove();
            return Err(error);
        }
        Err(error) => entry.leave_cause(&format!("{error:#}")),
        Ok(cause) => entry.leave_cause(&cause),
    }
    Ok(0)
}

fn record(boot: &Boot) -> Record {
    let Boot {
        options, setting, ..
    } = boot;
    let named = setting.shares.directories.iter();
    let named = named.filter(|(path, _)| setting.shares.is_named(path) || **path == boot.directory);
    let rootfs = options.rootfs.as_ref().map(|it| boot.directory.join(it));
    Record {
        is_up: false,
        protocol: protocol::VERSION,
        details: Details {
            pid: std::process::id(),
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            cpus: options.cpus(),
            memory_bytes: setting.memory_mib << 20,
            enclave: setting.has_enclaves,
            network: options.network.is_on(),
            directory: boot.directory.display().to_string(),
            rootfs: rootfs.map(|it| it.display().to_string()),
            shares: named
                .map(|(path, it)| format!("{}{}", path.display(), it.suffix()))
                .collect(),
            published: options.publish.iter().map(ToString::to_string).collect(),
        },
    }
}

/// Returns why the guest has ended.
fn serve(boot: &mut Boot, entry: &Entry, record: &mut Record, caller: Caller) -> Result<String> {
    let socket = UnixListener::bind(entry.socket()).context("cannot make the guest's socket")?;
    entry
        .write(record)
        .context("cannot write the guest's record")?;
    let listeners = Listeners::bind(&boot.options.publish)?;
    let (system, log) = complete(boot, !listeners.is_empty())?;

    let (events, inbox) = mpsc::sync_channel(64);
    let notify = |events: &SyncSender<Event>| {
        let events = events.clone();
        move |event| drop(events.send(event))
    };
    let on_signal = notify(&events);
    signals::catch(move |signal| {
        if ![libc::SIGWINCH, libc::SIGTSTP].contains(&signal.number) {
            on_signal(Event::End(format!(
                "its process got signal {}",
                signal.number
            )));
        }
    });
    let on_leaving = notify(&events);
    caller.watch(move || on_leaving(Event::CallerLeft))?;
    let (losses, for_losses) = Losses::new()?;
    let on_end = notify(&events);
    let lost_server = move || on_end(Event::MachineStopped);
    let Boot {
        options,
        assets,
        setting,
        ..
    } = &*boot;
    let (machine, port) = Machine::start(
        options,
        assets,
        &setting.shares,
        log.clone(),
        Some(for_losses),
        lost_server,
    )?;
    let sender = Sender::new(port.try_clone()?);
    let (link, sources) = ((port, sender.clone()), (losses, machine.relay()));
    let board = Switchboard::start(setting, link, socket, sources, log.clone(), events);

    let live = || {
        if !await_start(&inbox, &sender, system)? {
            return Ok(None);
        }
        let _resident = resident::start(setting, &board.opener)?;
        board.open();
        listeners.serve(&board.opener);
        record.is_up = true;
        entry.write(record)?;
        if setting.is_emulated {
            say(EMULATED);
        }
        caller.release()?;
        Ok(await_end(&inbox, entry, options.timeout))
    };
    let ending: Result<_> = live();
    drop(inbox);
    let remains = machine.stop();
    let logged = log.map(Sink::finish).transpose();
    let cause = ending?.with_context(|| remains.cause())?;
    logged?;
    Ok(remains
        .loss()
        .map_or(cause.clone(), |loss| format!("{cause}, and {loss}")))
}

/// Settles what no later run can add. Returns the console's log too.
fn complete(boot: &mut Boot, is_published: bool) -> Result<(System, Option<Sink>)> {
    let setting = &mut boot.setting;
    setting.variables = boot.options.variables().collect();
    let search_path = setting.variables.iter().filter(|(name, _)| name == "PATH");
    let caller = std::env::vars_os().chain(search_path.cloned()).collect();
    let show = || toolchain::show(&mut setting.shares, &caller, &boot.directory, "sh".as_ref());
    let tools = setting.image.is_none().then(show).unwrap_or_default();
    let mut destinations = Destinations::default();
    let log = boot.claim_outputs(&mut destinations)?;
    boot.protect(destinations.paths())?;
    let share_network = is_published || boot.options.network.is_on();
    Ok((boot.system(&tools, Runs::Many { share_network }), log))
}

/// False if the machine has stopped.
fn await_start(inbox: &Receiver<Event>, sender: &Sender, system: System) -> Result<bool> {
    let (deadline, mut system) = (Instant::now() + BOOT_LIMIT, Some(Box::new(system)));
    loop {
        let event = inbox.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        match (event.map_err(|_| anyhow!(NOT_UP))?, system.take()) {
            (Event::Guest(ToHost::Hello(version)), Some(system)) => {
                ensure!(
                    version == wire::VERSION,
                    "the image is of another version of vmpl (protocol {version}, not {}), \
                     so its guest cannot stay; build it again",
                    wire::VERSION
                );
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                // A guest that does not read must not hold up this thread.
                let sender = sender.clone();
                thread::spawn(move || sender.send(&ToGuest::System(system, now)));
            }
            (Event::Guest(ToHost::Started), None) => return Ok(true),
            (Event::Guest(message), _) => bail!(complaint(message)),
            (Event::MachineStopped, _) => return Ok(false),
            (Event::End(cause), _) => bail!("the guest did not come up: {cause}"),
            (Event::CallerLeft, _) => bail!("`vmpl guest start` was interrupted"),
        }
    }
}

/// Returns the cause, or `None` if the machine has stopped.
fn await_end(inbox: &Receiver<Event>, entry: &Entry, lifetime: Option<Duration>) -> Option<String> {
    let start = Instant::now();
    loop {
        match inbox.recv_timeout(TICK) {
            Ok(Event::Guest(message)) => return Some(complaint(message)),
            Ok(Event::MachineStopped) => return None,
            Ok(Event::End(cause)) => return Some(cause),
            Ok(Event::CallerLeft) | Err(_) => {}
        }
        if lifetime.is_some_and(|limit| start.elapsed() > limit) {
            return Some("it reached its time limit".into());
        }
        // As when the user logs out. Nobody could reach the guest again, even to stop it.
        if !entry.socket().exists() {
            return Some("its socket was removed".into());
        }
    }
}

fn complaint(message: ToHost) -> String {
    match message {
        ToHost::Failed(reason) => format!("in the guest: {}", quote(&reason)),
        _ => "the guest sent a message out of turn".into(),
    }
}
