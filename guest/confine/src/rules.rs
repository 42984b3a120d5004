//! Tells the module what it is to refuse, where Landlock has no say: see [`vmpl_abi::rules`].

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{self, CWD, Mode, ResolveFlags, StatVfsMountFlags};
use vmpl_abi::device::Ticket;
use vmpl_abi::rules::{IOC_ADD_RULE, IOC_RESTRICT, Restrict, Rule};

use super::{HANDLE, mount_table, path_of};
use crate::Device;

/// The module's rules for one sandbox.
#[derive(Clone, Copy)]
pub(super) struct ModuleRules<'a> {
    pub device: &'a Device,
    pub ticket: Ticket,
}

impl ModuleRules<'_> {
    /// `flags` are `RESTRICT_*` bits.
    pub(super) fn restrict(self, flags: u32) -> io::Result<()> {
        let mut request = Restrict {
            ticket: self.ticket,
            flags,
            reserved: 0,
        };
        self.device.ioctl(IOC_RESTRICT, &mut request)
    }

    /// For `object` or, with `name`, for that entry of it. `kinds` are `RULE_*` bits.
    pub(super) fn add(self, object: impl AsFd, name: Option<&CStr>, kinds: u32) -> io::Result<()> {
        let mut rule = Rule {
            ticket: self.ticket,
            name: name.map_or(0, |name| name.as_ptr().expose_provenance() as u64),
            fd: object.as_fd().as_raw_fd().cast_unsigned(),
            kinds,
        };
        self.device.ioctl(IOC_ADD_RULE, &mut rule)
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
