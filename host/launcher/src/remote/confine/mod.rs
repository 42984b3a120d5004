//! Shuts the server's process into its view, in case a worker finds a flaw in it.
//!
//! The server enforces the view by itself, so whatever this machine's kernel lacks is left out in silence.
//! Landlock does not govern `chmod`, `chown` or times, and cannot close a part of what it opens: for those, and
//! for what is hidden or protected, there is only the server's own check.

mod calls;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, Scope,
};
use rustix::fs::{self, FileType, OFlags};
use rustix::thread::{self, CapabilitySet};
use vmpl_outside::{Grant, is_within};
use vmpl_server::{Access, Root, View};

const ABI: ABI = ABI::V6;

pub struct Confinement(Option<RulesetCreated>);

impl Confinement {
    /// The program may open its `streams` again, as by `/dev/stdout`.
    pub fn plan<'a>(view: &View, streams: impl Iterator<Item = BorrowedFd<'a>>) -> Self {
        Self(ruleset(view, streams).ok())
    }

    /// It binds the calling thread, which should be the only one.
    pub fn enter(self) {
        let _ = thread::set_no_new_privs(true);
        let _ = drop_capabilities();
        let _ = self.0.map(RulesetCreated::restrict_self);
        let _ = calls::restrict();
    }
}

fn ruleset<'a>(
    view: &View,
    streams: impl Iterator<Item = BorrowedFd<'a>>,
) -> anyhow::Result<RulesetCreated> {
    let mut ruleset = Ruleset::default()
        // The first version lets no file move to another directory.
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V2))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(ABI))?
        .scope(Scope::from_all(ABI))?
        .create()?;
    for root in &view.roots {
        let top = root.open()?;
        let rights = rights(top.as_fd(), true, may_write(view, root))?;
        ruleset = ruleset.add_rule(PathBeneath::new(top, rights))?;
    }
    for stream in streams {
        let mode = fs::fcntl_getfl(stream)? & OFlags::RWMODE;
        let rights = rights(stream, mode != OFlags::WRONLY, mode != OFlags::RDONLY)?;
        // Landlock neither knows nor governs a pipe or a socket.
        let _ =
            (&mut ruleset).add_rule(PathBeneath::new(stream, rights & AccessFs::from_file(ABI)));
    }
    Ok(ruleset)
}

fn rights(file: BorrowedFd, reads: bool, writes: bool) -> std::io::Result<BitFlags<AccessFs>> {
    let is_directory = FileType::from_raw_mode(fs::fstat(file)?.st_mode).is_dir();
    let mut rights = BitFlags::empty();
    rights.set(AccessFs::ReadFile, reads);
    if writes {
        rights |= AccessFs::from_write(ABI) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
    }
    Ok(match is_directory {
        true => (rights | AccessFs::ReadDir) & !AccessFs::IoctlDev,
        false => (rights | AccessFs::IoctlDev) & AccessFs::from_file(ABI),
    })
}

/// Whether `[files]` leaves anything in `root` to be written.
fn may_write(view: &View, root: &Root) -> bool {
    let top = root.path.as_os_str().as_bytes();
    let touches = |it: &Grant| {
        let path = &it.path[..it.made_from.unwrap_or(it.path.len())];
        let path = path
            .strip_suffix(b"/")
            .filter(|it| !it.is_empty())
            .unwrap_or(path);
        it.write && (is_within(top, path) || is_within(path, top))
    };
    let mut lists = view.rules.iter().filter_map(|it| it.files.as_ref());
    root.access == Access::ReadWrite && lists.all(|it| it.iter().any(touches))
}

/// Root's program keeps what it could do to files and ports in a guest.
fn drop_capabilities() -> rustix::io::Result<()> {
    let needed = CapabilitySet::CHOWN
        | CapabilitySet::DAC_OVERRIDE
        | CapabilitySet::FOWNER
        | CapabilitySet::NET_BIND_SERVICE;
    let mut sets = thread::capabilities(None)?;
    (sets.effective, sets.permitted) = (sets.effective & needed, sets.permitted & needed);
    sets.inheritable = CapabilitySet::empty();
    thread::set_capabilities(None, sets)
}
