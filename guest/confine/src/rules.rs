//! Tells the module what it is to refuse, where Landlock has no say: see [`vmpl_abi::rules`].

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, CWD, Mode, ResolveFlags, StatVfsMountFlags};
use vmpl_abi::device::Ticket;
use vmpl_abi::rules::{
    RESTRICT_ATTRIBUTES, RESTRICT_FILES, RULE_ANY_ENDING, RULE_EXECUTABLE, RULE_READABLE,
    RULE_WRITABLE,
};
use vmpl_device::{Device, Sandbox};
use vmpl_files::mount_table::Mount;

use crate::{FileAccess, Grant, HANDLE, path_of};

/// The module's rules for one sandbox.
#[derive(Clone, Copy)]
pub(super) struct ModuleRules<'a> {
    pub device: &'a Device,
    pub ticket: Ticket,
}

impl<'a> ModuleRules<'a> {
    pub(super) fn of(sandbox: &'a Sandbox) -> Self {
        let (device, ticket) = (&sandbox.device, sandbox.ticket);
        Self { device, ticket }
    }

    /// For `object` or, with `name`, for that path beneath it. `kinds` are `RULE_*` bits.
    pub(super) fn add(self, object: impl AsFd, name: Option<&CStr>, kinds: u32) -> io::Result<()> {
        (self.device).add_rule(self.ticket, object.as_fd(), name, kinds)
    }

    /// For `object` and the writable mounts beneath it, since a rule ends with its file system.
    pub(super) fn add_across_mounts(
        self,
        object: &OwnedFd,
        mounts: &[Mount],
        name: Option<&CStr>,
        kinds: u32,
    ) -> io::Result<()> {
        self.add(object, name, kinds)?;
        let path = path_of(object)?;
        let mut tops = mounted_beneath(&path, mounts).filter(is_writable);
        tops.try_for_each(|top| self.add(top, name, kinds))
    }
}

/// The module's part in one policy's `[files]`.
///
/// It always judges changes of attributes. Landlock cannot name what does not exist, so for a grant
/// with a name it gets the whole directory. Then the module judges every use of a file as well.
pub(super) struct ModuleGrants<'a> {
    module: ModuleRules<'a>,
    mounts: Vec<Mount<'a>>,
    judges_all: bool,
    /// Each bit for the image's policy lies just above that for the sandbox's own.
    shift: u32,
}

impl<'a> ModuleGrants<'a> {
    pub(super) fn begin(
        module: ModuleRules<'a>,
        grants: &[Grant],
        mounts: Vec<Mount<'a>>,
        is_image: bool,
    ) -> io::Result<Self> {
        let (judges_all, shift) = (grants.iter().any(|it| it.name.is_some()), is_image.into());
        let flags = RESTRICT_ATTRIBUTES | if judges_all { RESTRICT_FILES } else { 0 };
        module.device.restrict(module.ticket, flags << shift)?;
        Ok(Self {
            module,
            mounts,
            judges_all,
            shift,
        })
    }

    /// `object` is what the path of `grant` leads to.
    pub(super) fn add(&self, object: &OwnedFd, grant: &Grant) -> io::Result<()> {
        let writable = if grant.access == FileAccess::Write {
            RULE_WRITABLE
        } else {
            0
        };
        let readable = match grant.access {
            _ if !self.judges_all => 0,
            FileAccess::Exec => RULE_READABLE | RULE_EXECUTABLE,
            _ => RULE_READABLE,
        };
        if writable | readable == 0 {
            return Ok(());
        }
        let name = grant.name.as_ref().map(|it| CString::new(it.as_bytes()));
        let all = (writable | readable) << self.shift;
        let ending = if grant.has_any_ending() {
            RULE_ANY_ENDING
        } else {
            0
        };
        self.module
            .add(object, name.transpose()?.as_deref(), all | ending)?;
        let mut path = path_of(object)?;
        path.extend(&grant.name);
        mounted_beneath(&path, &self.mounts).try_for_each(|top| match is_writable(&top) {
            true => self.module.add(top, None, all),
            // It may show a directory that is writable elsewhere.
            false if readable != 0 => self.module.add(top, None, readable << self.shift),
            false => Ok(()),
        })
    }
}

/// The top of each mount at or beneath `path`, but for those that we cannot reach.
pub(super) fn mounted_beneath(path: &Path, mounts: &[Mount]) -> impl Iterator<Item = OwnedFd> {
    let direct = ResolveFlags::NO_SYMLINKS;
    let beneath = mounts.iter().filter(move |it| it.path.starts_with(path));
    beneath.filter_map(move |it| fs::openat2(CWD, &it.path, HANDLE, Mode::empty(), direct).ok())
}

fn is_writable(object: &OwnedFd) -> bool {
    fs::fstatvfs(object).is_ok_and(|it| !it.f_flag.contains(StatVfsMountFlags::RDONLY))
}
