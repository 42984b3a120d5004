//! What the supervisor's child does to become the confined program.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{bail, ensure};
use vmpl_abi::device::{ENTER_ON_EXEC, Ticket};
use vmpl_device::{Device, Error, Restrictions};

use super::{resources, say, sys};
use crate::exit;

pub struct Program {
    name: OsString,
    args: Vec<OsString>,
    keep_fds: Vec<RawFd>,
    /// What the program has in its environment, and the supervisor has not.
    pub variables: Vec<(OsString, OsString)>,
}

impl Program {
    /// Call it before opening anything, so that `keep_fds` cannot name one of our own.
    pub fn new(mut argv: Vec<OsString>, keep_fds: Vec<RawFd>) -> anyhow::Result<Self> {
        ensure!(!argv.is_empty(), "no program to run");
        if let Some(fd) = keep_fds.iter().find(|&&fd| !sys::is_open(fd)) {
            bail!("--keep-fd {fd}: that descriptor is not open");
        }
        Ok(Self {
            name: argv.remove(0),
            args: argv,
            keep_fds,
            variables: Vec::new(),
        })
    }

    /// The file that will be run, if there is one.
    pub fn path(&self) -> Option<PathBuf> {
        let own = self.variables.iter().rfind(|(name, _)| name == "PATH");
        let search_path = own.map(|(_, value)| value.clone());
        let search_path = search_path.or_else(|| std::env::var_os("PATH"));
        resources::find_program(&self.name, search_path.as_deref())
    }

    /// Returns only if the program never ran, having said why, with the status to exit with.
    pub(super) fn exec(&self, ticket: Ticket, restrictions: Restrictions) -> u8 {
        if let Err(error) = self.prepare(ticket, restrictions) {
            say(error);
            return exit::FAILURE;
        }
        let mut command = Command::new(&self.name);
        let is_replaced = |name: &OsString| self.variables.iter().any(|(it, _)| it == name);
        let inherited = std::env::vars_os().filter(|(name, _)| !is_replaced(name));
        let own = BTreeMap::from_iter(self.variables.clone());
        let environment = inherited.chain(own).collect();
        let error = sys::exec(command.args(&self.args), environment, &self.keep_fds);
        let path = Path::new(&self.name);
        let is_path = self.name.as_encoded_bytes().contains(&b'/');
        let (status, reason) = match error.kind() {
            ErrorKind::NotFound if is_path && path.exists() => {
                (exit::NOT_FOUND, "its interpreter is missing".to_owned())
            }
            ErrorKind::NotFound => (exit::NOT_FOUND, "not found".to_owned()),
            _ if error.raw_os_error() == Some(libc::ENOEXEC) => {
                let found = self.path().unwrap_or_default();
                (exit::CANNOT_RUN, crate::exec::why_unfit(&found))
            }
            _ => (exit::CANNOT_RUN, error.to_string()),
        };
        say(format_args!("cannot run {}: {reason}", path.display()));
        status
    }

    fn prepare(&self, ticket: Ticket, mut restrictions: Restrictions) -> Result<(), Error> {
        if (restrictions.files.is_some() || restrictions.refuse_jit)
            && let Some(path) = self.path()
        {
            resources::prepare_launch(&mut restrictions, &path)?;
        }
        sys::close_others_on_exec().map_err(|error| Error::os("close descriptors", error))?;
        Device::open()?.enter(ticket, ENTER_ON_EXEC, &restrictions)
    }
}
