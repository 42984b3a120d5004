//! The files that the user asks us to write.
//!
//! They often lie where a confined program could write during an earlier run, so no link is
//! followed. Each is first claimed, which checks it and changes nothing, and is written only when
//! there is something to put in its place.

mod destination;
mod sink;

use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use vmpl_error::Error;

pub use destination::{Destination, replace_in};
pub use sink::Sink;

/// The same for every name of a file.
#[derive(Clone, Debug, PartialEq)]
enum Identity {
    File {
        device: u64,
        inode: u64,
    },
    /// It is yet to be made at this real path.
    Missing(PathBuf),
}

impl Identity {
    /// Pipes and devices have none, since writing to them destroys nothing.
    fn of(metadata: &Metadata) -> Option<Self> {
        let (device, inode) = (metadata.dev(), metadata.ino());
        metadata.is_file().then_some(Self::File { device, inode })
    }
}

/// Keeps a command's outputs off its inputs and off each other, in whichever order they are named.
#[derive(Default)]
pub struct Destinations {
    inputs: Vec<(Identity, String)>,
    outputs: Vec<(Identity, PathBuf)>,
    paths: Vec<PathBuf>,
}

impl Destinations {
    /// No output may be the file at `path`. `what` completes "it is …".
    pub fn spare(&mut self, what: &str, path: &Path) -> Result<(), Error> {
        let Some(input) = fs::metadata(path).ok().as_ref().and_then(Identity::of) else {
            return Ok(());
        };
        if let Some((_, output)) = self.outputs.iter().find(|(it, _)| *it == input) {
            return Err(refusal(output, format!("it is {what}")));
        }
        self.inputs.push((input, what.to_owned()));
        Ok(())
    }

    /// Spares what a command can be seen to read: its `programs`, stdin, and any file that it names.
    pub fn spare_command(
        &mut self,
        programs: &[PathBuf],
        command: &[OsString],
    ) -> Result<(), Error> {
        for program in programs {
            self.spare("the program", program)?;
        }
        self.spare("the command's stdin", "/dev/stdin".as_ref())?;
        for argument in command.iter().skip(1) {
            let value = argument.as_bytes().splitn(2, |&byte| byte == b'=').nth(1);
            for path in value
                .map(OsStr::from_bytes)
                .into_iter()
                .chain([&**argument])
            {
                self.spare("an argument of the command", path.as_ref())?;
            }
        }
        Ok(())
    }

    pub fn claim(&mut self, path: &Path) -> Result<Destination, Error> {
        let destination = Destination::open(path).map_err(|error| cannot_write(path, error))?;
        if let Some(ours) = destination.identity.clone() {
            if let Some((_, what)) = self.inputs.iter().find(|(it, _)| *it == ours) {
                return Err(refusal(path, format!("it is {what}")));
            }
            if self.outputs.iter().any(|(it, _)| *it == ours) {
                return Err(refusal(path, "another option writes it too"));
            }
            self.outputs.push((ours, path.into()));
        }
        self.paths.extend(destination.real_path());
        Ok(destination)
    }

    /// Claims an output that a child process opens by itself.
    pub fn claim_for_child(&mut self, path: &Path) -> Result<(), Error> {
        // Its reader would take our closing it for the end.
        let is_fifo = fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_fifo());
        if !is_fifo {
            self.claim(path)?;
        }
        Ok(())
    }

    /// The real paths of the regular files that were claimed.
    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }
}

fn cannot_write(path: &Path, error: io::Error) -> Error {
    Error::os(format_args!("write {}", path.display()), error)
}

fn refusal(path: &Path, reason: impl Into<String>) -> Error {
    cannot_write(path, io::Error::other(reason.into()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn scratch<const N: usize>(names: [&str; N]) -> (tempfile::TempDir, [PathBuf; N]) {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        let paths = names.map(|name| root.join(name));
        for path in &paths {
            fs::write(path, "old\n").unwrap();
        }
        (directory, paths)
    }

    fn read(path: &Path) -> String {
        fs::read_to_string(path).unwrap()
    }

    fn claim(path: &Path) -> Destination {
        Destinations::default().claim(path).unwrap()
    }

    #[test]
    fn a_claim_changes_nothing_and_spares_every_input() {
        let (_guard, [policy, precious, log]) = scratch(["policy", "precious", "log"]);
        let root = log.parent().unwrap();
        symlink(&precious, root.join("link")).unwrap();
        symlink(root, root.join("linked")).unwrap();
        fs::hard_link(&policy, root.join("twin")).unwrap();

        let mut destinations = Destinations::default();
        destinations.spare("the policy", &policy).unwrap();
        destinations.claim(&log).unwrap();
        destinations.claim(&root.join("new")).unwrap();
        for (name, reason) in [
            ("link", "name the real path"),
            ("linked/precious", "name the real path"),
            ("./policy", "it is the policy"),
            ("twin", "it is the policy"),
            ("log", "another option writes it too"),
            ("./new", "another option writes it too"),
            ("other/", "Is a directory"),
            ("missing/log", "No such file"),
        ] {
            let error = destinations.claim(&root.join(name)).err().unwrap();
            assert!(error.to_string().contains(reason), "{name}: {error}");
        }
        let late = destinations.spare("the program", &log).unwrap_err();
        assert!(late.to_string().ends_with("log: it is the program"));
        assert_eq!(destinations.paths(), [log.clone(), root.join("new")]);
        assert_eq!([&policy, &precious, &log].map(|it| read(it)), ["old\n"; 3]);
        assert!(!root.join("new").exists());
    }

    #[test]
    fn a_descriptor_or_a_device_may_be_named_twice() {
        let (_reader, writer) = io::pipe().unwrap();
        let pipe = format!("/dev/fd/{}", writer.as_raw_fd());
        let mut destinations = Destinations::default();
        for path in [&pipe, &pipe, "/dev/null", "/dev/null"] {
            destinations.claim(path.as_ref()).unwrap();
        }
        assert!(destinations.paths().is_empty());
    }

    #[test]
    fn a_file_behind_a_descriptor_is_added_to() {
        let (_guard, [log]) = scratch(["log"]);
        let file = fs::File::options().append(true).open(&log).unwrap();
        let name = format!("/dev/fd/{}", file.as_raw_fd());
        writeln!(Sink::lines(claim(name.as_ref())), "new").unwrap();
        assert_eq!(read(&log), "old\nnew\n");
        let real_path = || claim(name.as_ref()).real_path();
        assert_eq!(real_path(), Some(log.clone()));
        fs::remove_file(&log).unwrap();
        assert_eq!(real_path(), None);
    }

    #[test]
    fn a_log_gets_whole_lines_once_it_is_released() {
        let (_guard, [log]) = scratch(["log"]);
        let mut sink = Sink::lines(claim(&log));
        sink.hold().unwrap();
        write!(sink, "one\ntw").unwrap();
        assert_eq!(read(&log), "old\n");
        sink.release().unwrap();
        assert_eq!(read(&log), "one\n");
        write!(sink, "o\nthr").unwrap();
        drop(sink);
        assert_eq!(read(&log), "one\ntwo\n");
    }

    #[test]
    fn a_run_that_never_starts_leaves_no_file() {
        let (_guard, [log]) = scratch(["log"]);
        fs::remove_file(&log).unwrap();
        let mut sink = Sink::lines(claim(&log));
        sink.hold().unwrap();
        writeln!(sink, "start").unwrap();
        assert_eq!(read(&log), "");
        drop(sink);
        assert!(!log.exists());
    }

    #[test]
    fn a_report_replaces_the_last_one_whole_or_not_at_all() {
        let (guard, [report]) = scratch(["report"]);
        fs::set_permissions(&report, PermissionsExt::from_mode(0o600)).unwrap();
        let mut reader = fs::File::open(&report).unwrap();
        let mut sink = Sink::one_line(claim(&report));
        write!(sink, "ne").unwrap();
        assert_eq!(read(&report), "old\n");
        writeln!(sink, "w").unwrap();
        assert!(writeln!(sink, "more").is_err());
        assert_eq!(read(&report), "new\n");
        assert_eq!(io::read_to_string(&mut reader).unwrap(), "old\n");
        assert_eq!(report.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(guard.path()).unwrap().count(), 1);
    }
}
