//! Building, reviewing and learning, in projects that each test makes.

mod build;
mod learn;
mod programs;
mod review;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use vmpl_bundle::{Kind, Manifest};
use vmpl_pack::Built;

const OWNER: &str = "owner = '0101010101010101010101010101010101010101010101010101010101010101'";
const KEY: &str = "vmpl owner key 1\npublic 00\nsecret 00\n";

struct Project {
    path: PathBuf,
    /// The project lies in it.
    around: tempfile::TempDir,
}

impl Project {
    /// Made by a shell's `script`.
    fn new(script: &str) -> Self {
        let around = tempfile::tempdir().unwrap();
        let path = around.path().canonicalize().unwrap().join("project");
        fs::create_dir(&path).unwrap();
        let project = Self { path, around };
        project.shell(script);
        project
    }

    fn shell(&self, script: &str) {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(&self.path);
        shell.stdout(Stdio::null());
        shell.env_remove("PYTHONDONTWRITEBYTECODE");
        assert!(shell.status().unwrap().success(), "{script}");
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path.join(name), bytes).unwrap();
    }

    fn bundle(&self) -> PathBuf {
        self.path.join("app.bundle")
    }

    fn build_as_it_is(&self) -> Result<Built, String> {
        let built = vmpl_pack::build(&self.path.join("app.toml"), &self.bundle(), false);
        built.map_err(|error| format!("{error:#}"))
    }

    /// `keys` are those of `[enclave]`. Unless they begin with one, the command is `true`.
    fn build(&self, keys: &str) -> Result<Built, String> {
        let command = match keys.starts_with("command") {
            true => "",
            false => "command = ['true']\n",
        };
        self.write(
            "app.toml",
            format!("version = 1\n[enclave]\n{command}{keys}\n"),
        );
        self.build_as_it_is()
    }

    fn packed(&self, keys: &str) -> Manifest {
        self.build(keys).unwrap();
        vmpl_pack::read_head(&self.bundle()).unwrap().manifest
    }

    #[track_caller]
    fn refuses(&self, keys: &str, reason: &str) {
        let error = self.build(keys).err().expect("it was built");
        assert!(error.contains(reason), "{error}");
    }
}

fn kind(manifest: &Manifest, path: impl AsRef<Path>) -> Option<&Kind> {
    let path = path.as_ref().as_os_str().as_encoded_bytes();
    let entry = manifest.files.iter().find(|it| it.path == path);
    entry.map(|it| &it.kind)
}

/// All that lies in `/app`.
fn own(manifest: &Manifest) -> Vec<&str> {
    let names = manifest.files.iter();
    let names = names.filter_map(|it| it.path.strip_prefix(b"/app/"));
    names.map(|it| str::from_utf8(it).unwrap()).collect()
}

fn has_name(manifest: &Manifest, name: &str) -> bool {
    let ending = format!("/{name}");
    (manifest.files.iter()).any(|it| it.path.ends_with(ending.as_bytes()))
}
