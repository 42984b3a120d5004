//! Starts a program as a shell does.
//!
//! `execvp` hands `sh` every file that Linux cannot run, even a binary for another processor, whose
//! bytes are then taken for commands. A shell does that only with text.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::Access;

use crate::executable::{Executable, MAX_CHAIN};

/// What `execvp` searches without a `PATH`.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// Gives `command` exactly this `environment`, and keeps `sh` from all but text. Call it after any
/// other `pre_exec`.
///
/// # Safety
///
/// This process must have one thread, since the child allocates.
#[expect(unsafe_code, reason = "runs between fork and exec")]
pub unsafe fn as_a_shell_does(command: &mut Command, environment: Vec<(OsString, OsString)>) {
    command.env_clear().envs(environment.iter().cloned());
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let argv = Vec::from_iter(words.map(OsStr::to_owned));
    let start = move || {
        let search_path = environment.iter().find(|(name, _)| name == "PATH");
        match find_program(&argv[0], search_path.map(|(_, value)| &**value)) {
            Some(path) if !is_plain_script(&path) => execve(&path, &argv, &environment),
            // `execvp` follows, and gives `sh` the script or finds the right error.
            _ => Ok(()),
        }
    };
    // SAFETY: no other thread can hold the allocator's lock, by the caller's promise.
    unsafe { command.pre_exec(start) };
}

/// The file that `execvp` would run.
pub fn find_program(name: &OsStr, search_path: Option<&OsStr>) -> Option<PathBuf> {
    find_program_by(name, search_path, can_run)
}

/// The same in another tree, of whose files `can_run` knows.
pub fn find_program_by(
    name: &OsStr,
    search_path: Option<&OsStr>,
    can_run: impl Fn(&Path) -> bool,
) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(PathBuf::from(name)).filter(|path| can_run(path));
    }
    let directories = std::env::split_paths(search_path.unwrap_or(DEFAULT_PATH.as_ref()));
    let mut candidates = directories.map(|directory| directory.join(name));
    candidates.find(|path| can_run(path))
}

pub fn can_run(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok()
}

/// Text without a `#!` line.
fn is_plain_script(path: &Path) -> bool {
    let mut head = Vec::new();
    let read = File::open(path).and_then(|file| file.take(256).read_to_end(&mut head));
    let mut first_line = head.iter().take_while(|&&byte| byte != b'\n');
    let is_marked = head.starts_with(b"#!") || head.starts_with(&elf::abi::ELFMAGIC);
    read.is_ok() && !is_marked && first_line.all(|&byte| byte != 0)
}

fn execve(path: &Path, argv: &[OsString], environment: &[(OsString, OsString)]) -> io::Result<()> {
    let variables = environment.iter();
    let variables = variables.map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'='));
    let variables: Vec<_> = variables.map(CString::new).collect::<Result<_, _>>()?;
    let argv = argv.iter().map(|word| CString::new(word.as_bytes()));
    let argv: Vec<_> = argv.collect::<Result<_, _>>()?;
    let path = CString::new(path.as_os_str().as_bytes())?;
    match nix::unistd::execve(&path, &argv, &variables)? {}
}

/// Why Linux gave ENOEXEC for `program`.
pub fn why_unfit(program: &Path) -> String {
    let (mut subject, mut path) = ("it".to_owned(), program.to_owned());
    for _ in 0..MAX_CHAIN {
        let Some(executable) = Executable::open(&path) else {
            break;
        };
        if let Some(processor) = executable.foreign_processor() {
            return format!("{subject} is built for {processor}, and only x86-64 programs run");
        }
        match executable.interpreter() {
            Some(next) if executable.is_script() => path = next,
            _ => break,
        }
        subject = format!("its interpreter {}", path.display());
    }
    format!("{subject} is neither a whole x86-64 program nor a script (Exec format error)")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_text_is_for_the_shell_and_the_rest_is_explained() {
        let directory = tempfile::tempdir().unwrap();
        let write = |name: &str, bytes: &[u8]| {
            fs::write(directory.path().join(name), bytes).unwrap();
            directory.path().join(name)
        };
        assert!(is_plain_script(&write("archive", b"echo\n\0\0")));
        assert!(is_plain_script(&write("empty", b"")));

        let mut bytes = fs::read("/bin/sh").unwrap();
        let cut = write("cut", &bytes[..100]);
        bytes[18] = 183;
        let foreign = write("foreign", &bytes);
        let script = write("script", format!("#!{}\n", foreign.display()).as_bytes());
        for (path, reason) in [
            (foreign, "it is built for ARM 64"),
            (script, "foreign is built for ARM 64"),
            (cut, "it is neither"),
            (write("windows", b"MZ\x90\0"), "it is neither"),
        ] {
            assert!(!is_plain_script(&path));
            assert!(why_unfit(&path).contains(reason), "{}", why_unfit(&path));
        }
    }

    #[test]
    fn the_search_skips_what_cannot_be_run() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("sh"), "").unwrap();
        let search_path = format!("{}:/bin", directory.path().display());
        let found = find_program("sh".as_ref(), Some(search_path.as_ref()));
        assert_eq!(found, Some("/bin/sh".into()));
        assert_eq!(find_program("/usr".as_ref(), None), None);
    }
}
