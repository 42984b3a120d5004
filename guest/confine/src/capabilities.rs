//! The capabilities that a sandbox keeps. One that Linux adds later is lost.

use rustix::io::{Errno, Result};
use rustix::thread::{
    CapabilitySet as Set, CapabilitySets as Sets, capabilities,
    remove_capability_from_bounding_set, set_capabilities,
};

use crate::Restrictions;

/// These lead neither to user 0 nor to its files, and change nothing that the whole guest shares.
const FOR_ANY_USER: Set = Set::NET_BIND_SERVICE
    .union(Set::IPC_LOCK)
    .union(Set::SYS_CHROOT)
    // su and sshd fail without it. Linux stamps each record with its sender.
    .union(Set::AUDIT_WRITE)
    // The module keeps these two inside the sandbox.
    .union(Set::SYS_NICE)
    .union(Set::SYS_RESOURCE)
    // Landlock keeps these two inside the sandbox.
    .union(Set::KILL)
    .union(Set::SYS_PTRACE);

/// Read-only mounts hold against these. `DAC_READ_SEARCH` is missing because it opens files by
/// handle, past whatever is mounted over them.
const FOR_ROOT: Set = FOR_ANY_USER
    .union(Set::CHOWN)
    .union(Set::DAC_OVERRIDE)
    .union(Set::FOWNER)
    .union(Set::FSETID)
    .union(Set::SETUID)
    .union(Set::SETGID)
    .union(Set::SETPCAP)
    .union(Set::SETFCAP);

pub(super) fn held() -> Result<Sets> {
    capabilities(None)
}

/// For a caller that has set its privileges aside with `seteuid`.
pub(super) fn raise(held: Sets) -> Result<()> {
    let effective = held.permitted;
    set_capabilities(None, Sets { effective, ..held })
}

/// With `SYS_RESOURCE`, a process could exempt itself from being killed at the memory limit. With either,
/// it could take a real-time priority, and keep the module's worker from checking its processor time.
fn lost(restrictions: &Restrictions) -> Set {
    match restrictions {
        it if it.limits_cpu_time => Set::SYS_RESOURCE | Set::SYS_NICE,
        it if it.cgroup.is_some() => Set::SYS_RESOURCE,
        _ => Set::empty(),
    }
}

pub(super) fn limit_user(held: Sets, restrictions: &Restrictions) -> Result<()> {
    keep(held, FOR_ANY_USER - lost(restrictions))
}

pub(super) fn limit_root(held: Sets, restrictions: &Restrictions) -> Result<()> {
    let kept = FOR_ROOT - lost(restrictions);
    let bounded = limit_bounding_set(kept);
    keep(held, kept).and(bounded)
}

/// Exec would give nothing back in any case. But it would try to, and for that reset the
/// personality, which debuggers use to switch address randomisation off.
fn limit_bounding_set(kept: Set) -> Result<()> {
    let all = (0..u64::BITS).map(|bit| Set::from_bits_retain(1 << bit));
    for capability in all.filter(|&capability| !kept.contains(capability)) {
        match remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel has.
            Err(Errno::INVAL) => break,
            result => result?,
        }
    }
    Ok(())
}

/// Linux trims the ambient set to match.
fn keep(held: Sets, kept: Set) -> Result<()> {
    let limited = Sets {
        effective: held.effective & kept,
        permitted: held.permitted & kept,
        inheritable: held.inheritable & kept,
    };
    set_capabilities(None, limited)
}
