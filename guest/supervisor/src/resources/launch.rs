//! The files that Linux opens to start a program. Landlock already applies then, so they get rules.

use std::fs::File;
use std::path::{Path, PathBuf};

use elf::abi::{PF_W, PF_X, PT_GNU_STACK, PT_LOAD};
use vmpl_confine::{FileAccess, Grant, Restrictions};
use vmpl_error::Error;
use vmpl_policy::Escaped;
use vmpl_process::executable::{Executable, MAX_CHAIN};

use crate::tree;

/// What `execvp` runs for a file that Linux does not know how to run.
const SHELL: &str = "/bin/sh";

pub(super) fn grant(path: PathBuf) -> Grant {
    Grant {
        path: std::path::absolute(&path).unwrap_or(path).into(),
        name: None,
        access: FileAccess::Exec,
        optional: true,
    }
}

/// What it takes to start `program`, since that exec is outside the policy.
pub(super) fn grants(program: &Path) -> impl Iterator<Item = Grant> {
    chain(program).map(grant)
}

/// Fits `restrictions` to the exec of `program`.
pub fn prepare_launch(restrictions: &mut Restrictions, program: &Path) -> Result<(), Error> {
    if let Some(listed) = &mut restrictions.files {
        listed.extend(grants(program));
    }
    // Linux makes an executable stack without asking the proxy or PR_SET_MDWE.
    if restrictions.refuse_jit
        && let Some(path) = chain(program).find(|path| has_writable_code(path))
    {
        let message = format!(
            "the policy has jit = false, and \"{}\" asks for writable code, such as an executable stack",
            Escaped(&path.to_string_lossy())
        );
        return Err(Error::new(libc::EOPNOTSUPP, message));
    }
    Ok(())
}

pub(super) fn is_program(path: &Path) -> bool {
    tree::can_run(path) && open(path).is_some()
}

fn open(path: &Path) -> Option<Executable> {
    Executable::open(&tree::locate(path)?)
}

/// `program`, its interpreter, and so on.
fn chain(program: &Path) -> impl Iterator<Item = PathBuf> {
    // The program chooses its interpreter, and must not get to read a secret by naming it.
    let next = |path: &PathBuf| interpreter(path).filter(|it| is_program(it));
    let chain = std::iter::successors(Some(program.to_owned()), next);
    chain.take(MAX_CHAIN)
}

fn interpreter(path: &Path) -> Option<PathBuf> {
    match Executable::new(File::open(tree::locate(path)?).ok()?) {
        Some(executable) => executable.interpreter(),
        None => Some(SHELL.into()),
    }
}

fn has_writable_code(path: &Path) -> bool {
    let segments = open(path).and_then(|executable| executable.segments());
    segments.into_iter().flatten().any(|segment| {
        let writable = match segment.p_type {
            // Linux makes the part that is not in the file writable, whatever the flags say.
            PT_LOAD => segment.p_flags & PF_W != 0 || segment.p_memsz > segment.p_filesz,
            kind => kind == PT_GNU_STACK,
        };
        writable && segment.p_flags & PF_X != 0
    })
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

    fn write(directory: &Path, name: &str, text: &str) -> String {
        let path = directory.join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        path.to_str().unwrap().to_owned()
    }

    fn granted(program: &str) -> Vec<std::ffi::OsString> {
        grants(program.as_ref()).map(|grant| grant.path).collect()
    }

    #[test]
    fn a_script_brings_its_interpreters() {
        let directory = tempfile::tempdir().unwrap();
        let inner = write(directory.path(), "inner", "#! /bin/sh -e\n");
        let outer = write(directory.path(), "outer", &format!("#!{inner}"));
        assert_eq!(granted(&outer), [&outer, &inner, SHELL, LOADER]);
        let bare = write(directory.path(), "bare", "echo\n");
        assert_eq!(granted(&bare), [&bare, SHELL, LOADER]);
    }

    #[test]
    fn only_a_program_counts_as_an_interpreter() {
        let directory = tempfile::tempdir().unwrap();
        let secret = write(directory.path(), "secret", "marked as executable");
        for named in [&secret, "/etc/passwd", "/usr", ""] {
            let script = write(directory.path(), "script", &format!("#!{named}\n"));
            assert_eq!(granted(&script), [script.as_str()]);
        }
    }
}
