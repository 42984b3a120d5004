//! Shuts this process into the shared directory, in case the guest finds a flaw in it.
//!
//! Landlock does not govern `chmod`, `utimensat` or attributes. What keeps those inside is that
//! [`crate::host`] never resolves more than one name, and never follows a link.

use std::fs::File;
use std::io;

use anyhow::{Context, Result, anyhow};
use landlock::{
    ABI, Access as _, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
};
use rustix::process::{self, Signal};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use vhost::vhost_user::Listener;
use virtiofsd::sandbox::{self, SandboxMode};
use virtiofsd::seccomp::{SeccompAction, enable_seccomp};

use crate::host;
use crate::share::Access;

/// Landlock, where the kernel has it, and seccomp are added to each.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Sandbox {
    Namespace,
    Chroot,
    Landlock,
}

/// Returns the shared directory. The process must have one thread.
pub fn enter(
    sandbox: Sandbox,
    directory: &str,
    access: Access,
    listener: Listener,
) -> Result<(Listener, File)> {
    let mode = match sandbox {
        Sandbox::Namespace => SandboxMode::Namespace,
        Sandbox::Chroot => SandboxMode::Chroot,
        Sandbox::Landlock => SandboxMode::None,
    };
    let mut jail = sandbox::Sandbox::new(directory.into(), mode, Vec::new(), Vec::new());
    let listener = match sandbox {
        Sandbox::Landlock => listener,
        _ => jail.enter(listener).context("cannot enter the sandbox")?,
    };
    // The first process of a PID namespace ignores any other signal.
    process::set_parent_process_death_signal(Some(Signal::KILL))?;

    let root = host::open_root(jail.get_root_dir().as_ref())?;
    match jail.get_proc_self_fd() {
        Some(descriptors) => process::fchdir(descriptors)?,
        None => process::chdir(host::DESCRIPTORS)?,
    }
    drop(jail);
    if let Err(error) = landlock(&root, access)
        && sandbox == Sandbox::Landlock
    {
        return Err(anyhow!("Landlock of Linux 5.19 is missing: {error}"));
    }
    drop_capabilities()?;
    enable_seccomp(SeccompAction::Kill, false)?;
    Ok((listener, root))
}

fn landlock(root: &File, access: Access) -> Result<(), RulesetError> {
    let all = AccessFs::from_all(ABI::V6);
    let devices = AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev;
    let allowed = match access {
        Access::ReadWrite => all & !devices & !AccessFs::Execute,
        _ => AccessFs::ReadFile | AccessFs::ReadDir,
    };
    Ruleset::default()
        // The first version lets no file move to another directory.
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V2))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(all)?
        .handle_access(AccessNet::from_all(ABI::V6))?
        .scope(Scope::from_all(ABI::V6))?
        .create()?
        .add_rule(PathBeneath::new(root, allowed))?
        .restrict_self()
        .map(drop)
}

/// Without `CAP_FSETID` in effect, Linux takes the set-ID bits from a file that we write.
fn drop_capabilities() -> io::Result<()> {
    let mut sets = capabilities(None)?;
    let needed = CapabilitySet::CHOWN | CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
    sets.effective &= needed;
    sets.permitted &= needed | CapabilitySet::FSETID;
    sets.inheritable = CapabilitySet::empty();
    Ok(set_capabilities(None, sets)?)
}

/// Lets root keep the set-group-ID bit of a directory that belongs to another group.
pub fn with_fsetid<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    let usual = capabilities(None)?;
    let mut raised = usual;
    raised.effective |= usual.permitted & CapabilitySet::FSETID;
    set_capabilities(None, raised)?;
    let result = work();
    set_capabilities(None, usual).expect("a capability can always be dropped");
    Ok(result)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn landlock_alone_keeps_the_server_in_its_directory() {
        let place = tempfile::tempdir().unwrap();
        let [inside, outside] = ["share/file", "file"].map(|name| place.path().join(name));
        fs::create_dir(place.path().join("share")).unwrap();
        fs::write(&outside, "").unwrap();
        let root = host::open_root(&place.path().join("share")).unwrap();
        for access in [Access::ReadWrite, Access::ReadOnly] {
            // It binds only the thread that asks.
            let confined = || {
                landlock(&root, access).unwrap();
                assert_eq!(fs::write(&inside, "").is_ok(), access == Access::ReadWrite);
                fs::read(&inside).unwrap();
                assert!(fs::read(&outside).is_err() && fs::remove_file(&outside).is_err());
            };
            std::thread::scope(|scope| scope.spawn(confined).join()).unwrap();
        }
    }
}
