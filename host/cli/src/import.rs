//! `vmpl policy import`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use vmpl_policy::Source;

#[derive(clap::Args)]
pub struct Args {
    /// What FILE holds
    format: Format,

    /// The profile, unit or policy to translate
    file: PathBuf,

    /// Read an OCI profile as for a container with this capability; may be repeated
    #[arg(long = "cap", value_name = "CAP", value_delimiter = ',')]
    capabilities: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// A seccomp profile of Docker, Podman or another OCI runtime
    Oci,
    /// A unit with SystemCallFilter or like settings
    Systemd,
    /// A seccomp policy of Minijail
    Minijail,
}

pub fn run(args: &Args) -> Result<String> {
    ensure!(
        args.format == Format::Oci || args.capabilities.is_empty(),
        "--cap applies only to an OCI profile"
    );
    let source = Source::read(&args.file)?;
    let import = match args.format {
        Format::Oci => vmpl_import::oci(&source, &args.capabilities),
        Format::Systemd => vmpl_import::systemd(&source),
        Format::Minijail => vmpl_import::minijail(&source, read_included),
    }?;
    for note in &import.notes {
        // The policy has them too.
        let _ = writeln!(io::stderr(), "vmpl: note: {note}");
    }
    Ok(import.text)
}

fn read_included(path: &Path) -> Result<Option<Source>, String> {
    match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        // The policy chose the path, and a pipe or a terminal would keep us waiting.
        Ok(found) if !found.is_file() => Err(format!("{} is not a file", path.display())),
        _ => Source::read(path).map(Some).map_err(|e| e.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn includes_are_found_in_a_source_tree_and_must_be_files() {
        let tree = tempfile::tempdir().unwrap();
        let path = |name| tree.path().join(name);
        let import = |text: &str| {
            fs::write(path("app.policy"), text).unwrap();
            run(&Args {
                format: Format::Minijail,
                file: path("app.policy"),
                capabilities: Vec::new(),
            })
        };
        fs::create_dir(path("sub")).unwrap();
        fs::write(path("sub/io.policy"), "@include ../base.policy").unwrap();
        fs::write(path("sub/loop.policy"), "@include ../sub/../app.policy").unwrap();
        fs::write(path("base.policy"), "read: 1").unwrap();
        let installed = format!("@include {}", path("installed/base.policy").display());
        for text in ["@include ./sub/io.policy", &installed] {
            assert!(import(text).unwrap().contains("allow = [\"read\"]"));
        }
        for (text, expected) in [
            ("@include ./sub/loop.policy", "app.policy includes itself"),
            ("@include /dev/null", "/dev/null is not a file"),
        ] {
            let message = import(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
