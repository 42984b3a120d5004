//! Finds out what a program would inherit from this process, so that it gets the same in an enclave.

use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::SigSet;
use rustix::fs::Mode;
use rustix::process::{self, Resource, Rlimit};
use vmpl_files::mount_table;
use vmpl_outside::{Launch, Mount};
use vmpl_process::signals::{self, is_ignored};

const PRIVATE: [&str; 2] = ["/tmp", "/dev/shm"];

/// In the order of their numbers.
#[rustfmt::skip]
const RESOURCES: [Resource; 16] = {
    use Resource::*;
    [Cpu, Fsize, Data, Stack, Core, Rss, Nproc, Nofile, Memlock, As, Locks, Sigpending, Msgqueue, Nice, Rtprio, Rttime]
};

/// All but the command, the streams and the policy. From here on, the umask and the limits are the
/// enclave's to apply, and every signal is its own.
pub fn describe_process() -> io::Result<Launch> {
    let set_of =
        |has: &dyn Fn(i32) -> bool| (1..=64).filter(|&it| has(it)).map(|it| 1 << (it - 1)).sum();
    let (mask, system, memory) = (
        SigSet::thread_get_mask()?,
        rustix::system::uname(),
        rustix::system::sysinfo(),
    );
    let names = [
        system.sysname(),
        system.nodename(),
        system.release(),
        system.version(),
        system.machine(),
        system.domainname(),
    ];
    let launch = Launch {
        directory: std::env::current_dir()?.into_os_string().into_vec(),
        umask: process::umask(Mode::empty()).bits(),
        pid: std::process::id(),
        uid: process::geteuid().as_raw(),
        gid: process::getegid().as_raw(),
        groups: process::getgroups()?
            .into_iter()
            .map(|it| it.as_raw())
            .collect(),
        ignored_signals: set_of(&is_ignored),
        blocked_signals: set_of(&|number| mask.iter().any(|it| it as i32 == number)),
        limits: RESOURCES.map(process::getrlimit).map(|it| {
            (
                it.current.unwrap_or(u64::MAX),
                it.maximum.unwrap_or(u64::MAX),
            )
        }),
        system: names.map(|it| it.to_bytes().into()),
        memory: memory.totalram * u64::from(memory.mem_unit),
        ..Launch::default()
    };
    // As in any job, the terminal may stop us for using it from the background.
    signals::block_only(crate::signals::forwarded());
    for resource in [Resource::Nofile, Resource::Fsize, Resource::Cpu] {
        let maximum = process::getrlimit(resource).maximum;
        process::setrlimit(
            resource,
            Rlimit {
                current: maximum,
                maximum,
            },
        )?;
    }
    process::setrlimit(
        Resource::Core,
        Rlimit {
            current: Some(0),
            maximum: Some(0),
        },
    )?;
    Ok(launch)
}

/// What stays the outside's in the private directories: whatever is mounted there, such as a share,
/// and what the user has `named`, such as the working directory.
pub fn private_exceptions(named: impl Iterator<Item = PathBuf>) -> io::Result<Vec<Mount>> {
    let table = mount_table::read()?;
    let mounts = mount_table::parse(&table).ok_or(io::Error::other("cannot list the mounts"))?;
    let shares = mounts.iter().filter(|it| {
        matches!(it.kind, b"virtiofs" | b"overlay")
            && PRIVATE.iter().any(|private| it.path == Path::new(private))
    });
    let others = mounts
        .iter()
        .map(|it| it.path.clone())
        .chain(named.filter_map(|it| it.canonicalize().ok()));
    let others = others.filter(|path| !PRIVATE.iter().any(|it| path == Path::new(it)));
    Ok(exceptions_among(
        others.chain(shares.map(|it| it.path.clone())),
    ))
}

/// Those of these real paths that are, or lie in, a private directory.
pub fn exceptions_among(paths: impl Iterator<Item = PathBuf>) -> Vec<Mount> {
    let is_private = |path: &PathBuf| PRIVATE.iter().any(|it| path.starts_with(it));
    let mut paths = Vec::from_iter(paths.filter(is_private));
    paths.sort();
    paths.dedup_by(|path, above| path.starts_with(above));
    let mount = |path: PathBuf| Mount {
        is_directory: path.is_dir(),
        path: path.into_os_string().into_vec(),
    };
    paths.into_iter().map(mount).collect()
}
