//! Closes the ways out of a sandbox that lead through Linux, and that a syscall's name does not show.
//!
//! Root needs all three parts. The mounts take away what user 0 may do as the owner of the kernel's
//! files, the lost capabilities keep it from changing those mounts, and the Landlock domain makes
//! useless any that it creates in a user namespace. The module refuses what none of them can.

mod capabilities;
mod denied;
mod directories;
mod domain;
mod files;
mod mounts;
mod protected;
mod restrictions;
mod rules;
mod way;

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use nix::unistd::{Uid, getresuid, setfsuid};
use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use vmpl_abi::device::Ticket;
use vmpl_abi::rules::{
    RESTRICT_NAMED_SOCKETS, RESTRICT_ROUTING, RESTRICT_UDP, RESTRICT_UNBOUND_LISTEN, RULE_READ_ONLY,
};
use vmpl_device::Device;
use vmpl_error::Error;

pub use denied::{deny, for_each_way_in};
pub use protected::{protect, protect_names};
pub use restrictions::{FileAccess, Grant, Ports, Restrictions};
use rules::ModuleRules;

/// Opens an object only in order to name it.
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Confines the calling thread; `flags` are `ENTER_*` bits. After success this makes no syscall, as
/// the policy may already apply. After a failure the thread may keep its guards.
pub fn enter(
    device: &Device,
    ticket: Ticket,
    flags: u32,
    restrictions: &Restrictions,
) -> Result<(), Error> {
    // First, because the policy may deny their calls.
    restrict_self(restrictions, device, ticket)?;
    device.enter(ticket, flags)
}

/// Restricts the calling thread and all that it starts, for good.
fn restrict_self(
    restrictions: &Restrictions,
    device: &Device,
    ticket: Ticket,
) -> Result<(), Error> {
    let module = ModuleRules { device, ticket };
    let sockets = restrictions.layers().map(socket_flags);
    let restricted = device.restrict(ticket, sockets.fold(0, |all, flags| all | flags));
    restricted.map_err(|error| match error.raw_os_error() {
        Some(libc::ESRCH) => ended(),
        _ => cannot("restrict the sockets")(error),
    })?;
    // Before root's cgroup namespace, so that it starts there.
    if let Some(cgroup) = restrictions.cgroup.as_ref().or(restrictions.meter.as_ref()) {
        join(cgroup.as_ref())?;
    }
    let root = can_act_as_root().map_err(cannot("read the user ids"))?;
    let held = capabilities::held().map_err(cannot("read the capabilities"))?;
    if root {
        capabilities::raise(held).map_err(cannot("raise the capabilities"))?;
        let isolated = mounts::isolate();
        // Even after a failure, so that none stays raised.
        let limited = capabilities::limit_root(held, restrictions);
        isolated?;
        limited.map_err(cannot("drop capabilities"))?;
        guard_own_program(module).map_err(cannot("guard the program's file"))?;
    } else {
        capabilities::limit_user(held, restrictions).map_err(cannot("drop capabilities"))?;
    }
    if restrictions.refuse_jit {
        refuse_jit().map_err(cannot("refuse writable code"))?;
    }
    domain::enter(restrictions, root, module)
}

fn socket_flags(layer: &Restrictions) -> u32 {
    let has_picked_ports = |ports: &Ports| ports.iter().any(|range| range.contains(&0));
    let flags = [
        (layer.refuse_udp, RESTRICT_UDP),
        (layer.refuse_routing, RESTRICT_ROUTING),
        (layer.scope_unix_sockets, RESTRICT_NAMED_SOCKETS),
        (
            !layer.bind.as_ref().is_none_or(has_picked_ports),
            RESTRICT_UNBOUND_LISTEN,
        ),
    ];
    flags.iter().filter(|it| it.0).map(|it| it.1).sum()
}

/// Until the next exec, `/proc/self/exe` leads to the mounts that root has left.
fn guard_own_program(module: ModuleRules) -> io::Result<()> {
    const LINK: &str = "/proc/thread-self/exe";
    match rustix::fs::statvfs(fs::read_link(LINK)?) {
        Ok(mount) if mount.f_flag.contains(StatVfsMountFlags::RDONLY) => {
            let program = rustix::fs::open(LINK, HANDLE, Mode::empty())?;
            module.add(program, None, RULE_READ_ONLY)
        }
        _ => Ok(()),
    }
}

fn path_of(object: &OwnedFd) -> io::Result<PathBuf> {
    fs::read_link(format!("/proc/thread-self/fd/{}", object.as_raw_fd()))
}

fn ended() -> Error {
    Error::new(libc::ESRCH, "the sandbox has already ended")
}

fn join(cgroup: &Path) -> Result<(), Error> {
    fs::write(cgroup.join("cgroup.procs"), "0").map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => ended(),
        _ => cannot(format_args!("join {}", cgroup.display()))(error),
    })
}

/// The proxy judges the arguments of `mmap`. This also covers the mappings that exec makes.
#[expect(unsafe_code, reason = "rustix has no PR_SET_MDWE")]
fn refuse_jit() -> io::Result<()> {
    let flags = libc::c_ulong::from(libc::PR_MDWE_REFUSE_EXEC_GAIN);
    // SAFETY: the arguments are plain numbers.
    match unsafe { libc::prctl(libc::PR_SET_MDWE, flags, 0_u64, 0_u64, 0_u64) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn can_act_as_root() -> nix::Result<bool> {
    let ids = getresuid()?;
    // Given no valid id, setfsuid only returns the current one.
    let for_files = setfsuid(Uid::from_raw(libc::uid_t::MAX));
    Ok([ids.real, ids.effective, ids.saved, for_files]
        .into_iter()
        .any(Uid::is_root))
}

/// One errno for every step, since EPERM tells a C caller that it is confined already.
fn cannot<E: Into<io::Error>>(attempt: impl fmt::Display) -> impl FnOnce(E) -> Error {
    move |error| {
        let message = format!("cannot {attempt} for the sandbox: {}", error.into());
        Error::new(libc::EOPNOTSUPP, message)
    }
}
