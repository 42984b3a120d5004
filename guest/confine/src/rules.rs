//! Tells the module what it is to refuse, where Landlock has no say: see [`vmpl_abi::rules`].

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, CWD, Mode, ResolveFlags, StatVfsMountFlags};
use vmpl_abi::device::Ticket;
use vmpl_device::Device;
use vmpl_files::mount_table;

use crate::{HANDLE, path_of};

/// The module's rules for one sandbox.
#[derive(Clone, Copy)]
pub(super) struct ModuleRules<'a> {
    pub device: &'a Device,
    pub ticket: Ticket,
}

impl ModuleRules<'_> {
    /// For `object` or, with `name`, for that entry of it. `kinds` are `RULE_*` bits.
    pub(super) fn add(self, object: impl AsFd, name: Option<&CStr>, kinds: u32) -> io::Result<()> {
        (self.device).add_rule(self.ticket, object.as_fd(), name, kinds)
    }

    /// For `object` and the writable mounts beneath it, since a rule ends with its file system.
    pub(super) fn add_across_mounts(
        self,
        object: &OwnedFd,
        mounts: &[mount_table::Mount],
        name: Option<&CStr>,
        kinds: u32,
    ) -> io::Result<()> {
        self.add(object, name, kinds)?;
        let path = path_of(object)?;
        for mount in mounts.iter().filter(|it| it.path.starts_with(&path)) {
            let direct = ResolveFlags::NO_SYMLINKS;
            // One that we cannot reach stays closed.
            if let Ok(top) = fs::openat2(CWD, &mount.path, HANDLE, Mode::empty(), direct)
                && fs::fstatvfs(&top).is_ok_and(|it| !it.f_flag.contains(StatVfsMountFlags::RDONLY))
            {
                self.add(top, name, kinds)?;
            }
        }
        Ok(())
    }
}
