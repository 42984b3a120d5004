//! The kernel's clock, name, log and modules.

use std::fs::{self, File};
use std::io;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::time::{ClockId, clock_settime};
use vmpl_wire::plan::System;
use vmpl_wire::{self as wire, Sender, ToHost};

// Actions of syslog(2).
const READ_ALL: i32 = 3;
const CONSOLE_LEVEL: i32 = 8;
const ALL_BUT_DEBUG: i32 = 7;

pub fn configure(system: &System, now: Duration, host: &Sender) -> Result<()> {
    // The RTC has only whole seconds, and make compares our time with that of the host's files.
    clock_settime(ClockId::Realtime, now.try_into()?).context("cannot set the clock")?;
    rustix::system::sethostname(wire::HOSTNAME.as_bytes())?;
    // What systemd gives; the kernel's own hard limit is 4096.
    let open_files = Rlimit {
        current: Some(1024),
        maximum: Some(512 * 1024),
    };
    setrlimit(Resource::Nofile, open_files)?;
    if system.kernel_log {
        // The serial port takes an exit to the host for each byte, so the boot log goes this way.
        for chunk in log()?.as_bytes().chunks(wire::CHUNK) {
            host.send(&ToHost::KernelLog(chunk.into()))?;
        }
        turn_up_console()?;
    }
    Ok(())
}

/// A guest that stays falls behind while its host sleeps. `now` was true a while ago.
pub fn catch_up(now: Duration) -> Result<()> {
    if UNIX_EPOCH.elapsed().is_ok_and(|ours| ours < now) {
        clock_settime(ClockId::Realtime, now.try_into()?).context("cannot set the clock")?;
    }
    Ok(())
}

/// Has Linux ask the host again for all that it has cached of the shares.
pub fn refresh_shares() -> io::Result<()> {
    match fs::write("/sys/module/vmpl_shares/parameters/stale", "1") {
        // Without our modules no sandbox starts, and the supervisor says why.
        Err(_) if !fs::exists("/sys/module/vmpl_shares")? => Ok(()),
        result => result,
    }
}

/// The guest has no modules to load on demand. Linux would still run the host's `modprobe`, as root
/// and unconfined, and that obeys files in `/run`, which a sandbox can write.
pub fn forbid_modprobe() -> Result<()> {
    fs::write("/proc/sys/kernel/modprobe", "\n").context("cannot switch modprobe off")
}

pub fn load_network_driver() -> Result<()> {
    let modules = ["failover", "net_failover", "virtio_net"];
    modules.into_iter().try_for_each(load_module)
}

/// A failure quotes what the module logged.
pub fn load_module(name: &str) -> Result<()> {
    let file = File::open(format!("/modules/{name}.ko"))
        .with_context(|| format!("the initrd has no {name}.ko"))?;
    rustix::system::finit_module(&file, c"", 0).or_else(|errno| {
        let (log, prefix) = (log()?, format!("] {name}: "));
        let lines = log.lines().filter_map(|line| line.split_once(&prefix));
        let lines = lines.map(|(_, text)| text);
        let mut reasons: Vec<_> = lines.filter(|text| !text.contains("taint")).collect();
        let errno = errno.to_string();
        reasons.push(&errno);
        Err(anyhow!("{name}.ko did not load: {}", reasons.join("; ")))
    })
}

/// How many processes Linux has killed because the guest's memory ran out, and not a cgroup's.
pub fn out_of_memory_kills() -> u32 {
    let statistics = fs::read_to_string("/proc/vmstat").unwrap_or_default();
    if statistics.lines().any(|line| line == "oom_kill 0") {
        return 0;
    }
    // Only the log tells the two apart.
    let log = log().unwrap_or_default();
    log.matches("] Out of memory: Killed process").count() as u32
}

/// The log so far, as the console would have shown it.
#[expect(unsafe_code, reason = "rustix has no syslog")]
fn log() -> io::Result<String> {
    const SIZE: i32 = 1 << 20;
    let mut buffer = vec![0u8; SIZE as usize];
    // SAFETY: the kernel writes at most SIZE bytes.
    let size = unsafe { libc::klogctl(READ_ALL, buffer.as_mut_ptr().cast(), SIZE) };
    let size = usize::try_from(size).map_err(|_| io::Error::last_os_error())?;
    let text = String::from_utf8_lossy(&buffer[..size]);
    let lines = text.split_inclusive('\n');
    let without_level = lines.map(|line| line.split_once('>').map_or(line, |(_, rest)| rest));
    Ok(without_level.collect())
}

#[expect(unsafe_code, reason = "rustix has no syslog")]
fn turn_up_console() -> io::Result<()> {
    // SAFETY: this action uses no buffer.
    match unsafe { libc::klogctl(CONSOLE_LEVEL, std::ptr::null_mut(), ALL_BUT_DEBUG) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
