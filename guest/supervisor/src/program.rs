//! What the supervisor's child does to become the confined program.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use vmpl_abi::device::{ENTER_ON_EXEC, Ticket};
use vmpl_confine::Restrictions;
use vmpl_device::Device;
use vmpl_error::Error;
use vmpl_process::message::say;
use vmpl_process::{exec, exit, inherited};

use super::{descriptors, resources, tree};

#[derive(Clone)]
pub struct Program {
    pub name: OsString,
    pub args: Vec<OsString>,
    pub keep_fds: Vec<RawFd>,
    /// What the program has in its environment, and the supervisor has not.
    pub variables: Vec<(OsString, OsString)>,
}

impl Program {
    /// The file that will be run, if there is one.
    pub fn path(&self) -> Option<PathBuf> {
        let own = self.variables.iter().rfind(|(name, _)| name == "PATH");
        let search_path = own.map(|(_, value)| value.clone());
        let search_path = search_path.or_else(|| std::env::var_os("PATH"));
        exec::find_program_by(&self.name, search_path.as_deref(), tree::can_run)
    }

    /// Returns only if the program never ran, having said why, with the status to exit with.
    pub(super) fn exec(&self, ticket: Ticket, restrictions: Restrictions) -> u8 {
        if let Err(error) = self.prepare(ticket, restrictions) {
            say(error);
            return exit::FAILURE;
        }
        self.explain(&self.replace_process())
    }

    /// What `execvp` would say of a program that [`Self::path`] does not find.
    pub(super) fn why_not_found(&self) -> io::Error {
        let is_path = self.name.as_encoded_bytes().contains(&b'/');
        let found = is_path.then(|| tree::metadata(self.name.as_ref()));
        found.map_or(ErrorKind::NotFound.into(), |it| {
            it.err()
                .unwrap_or(io::Error::from_raw_os_error(libc::EACCES))
        })
    }

    /// Says why the exec has failed, and returns the status to exit with.
    pub(super) fn explain(&self, error: &io::Error) -> u8 {
        let path = Path::new(&self.name);
        let is_path = self.name.as_encoded_bytes().contains(&b'/');
        let (status, reason) = match error.kind() {
            ErrorKind::NotFound if is_path && tree::exists(path) => {
                (exit::NOT_FOUND, "its interpreter is missing".to_owned())
            }
            ErrorKind::NotFound => (exit::NOT_FOUND, "not found".to_owned()),
            _ if error.raw_os_error() == Some(libc::ENOEXEC) => {
                let found = self
                    .path()
                    .and_then(|it| tree::locate(&it))
                    .unwrap_or_default();
                (exit::CANNOT_RUN, exec::why_unfit(&found))
            }
            _ => (exit::CANNOT_RUN, error.to_string()),
        };
        say(format_args!("cannot run {}: {reason}", path.display()));
        status
    }

    pub(super) fn environment(&self) -> Vec<(OsString, OsString)> {
        let is_replaced = |name: &OsString| self.variables.iter().any(|(it, _)| it == name);
        let ours = std::env::vars_os().filter(|(name, _)| !is_replaced(name));
        ours.chain(BTreeMap::from_iter(self.variables.clone()))
            .collect()
    }

    #[expect(unsafe_code, reason = "set-up before exec")]
    fn replace_process(&self) -> io::Error {
        let (mut command, keep) = (Command::new(&self.name), self.keep_fds.clone());
        // SAFETY: `exec` does not fork, so the closures run in an ordinary process with one thread.
        unsafe {
            command
                .args(&self.args)
                .pre_exec(move || Ok(inherited::restore(&keep)?));
            exec::as_a_shell_does(&mut command, self.environment());
        }
        command.exec()
    }

    fn prepare(&self, ticket: Ticket, mut restrictions: Restrictions) -> Result<(), Error> {
        if (restrictions.files.is_some() || restrictions.refuse_jit)
            && let Some(path) = self.path()
        {
            resources::prepare_launch(&mut restrictions, &path)?;
        }
        descriptors::close_others_on_exec()
            .map_err(|error| Error::os("close descriptors", error))?;
        vmpl_confine::enter(&Device::open()?, ticket, ENTER_ON_EXEC, &restrictions)
    }
}
