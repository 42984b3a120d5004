//! Recognises a toolchain by its files, and tells those that it runs with from the rest.

use std::fs;
use std::path::{Path, PathBuf};

/// All that is shown. Beside these lie `pip.conf`, `.condarc`, `etc/npmrc` and conda's variables.
const PARTS: [&str; 10] = [
    "bin",
    "compiler_compat",
    "include",
    "lib",
    "lib64",
    "libexec",
    "pyvenv.cfg",
    "share",
    "ssl",
    "x86_64-conda-linux-gnu",
];
/// Homebrew's packages. They load each other's libraries, so none can be shown alone.
pub const CELLAR: &str = "Cellar";
const VENV_FILE: &str = "pyvenv.cfg";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    VirtualEnvironment,
    /// With its standard library: from pyenv, conda, uv or source.
    Python,
    /// A conda environment without Python, Node with its packages, or Rust.
    Other,
}

pub struct Installation {
    pub prefix: PathBuf,
    pub kind: Kind,
}

impl Installation {
    /// The nearest one that has `path` among its [`PARTS`].
    pub fn around(path: &Path) -> Option<Self> {
        let is_part = |it: &&Path| PARTS.iter().any(|part| it.ends_with(part));
        let mut prefixes = path.ancestors().filter(is_part).filter_map(Path::parent);
        prefixes.find_map(|prefix| {
            let kind = kind_of(prefix)?;
            let prefix = prefix.into();
            Some(Self { prefix, kind })
        })
    }

    pub fn private_entries(&self) -> Vec<PathBuf> {
        // People add their keys to the scripts that activate an environment.
        let mut scripts = entries(&self.prefix.join("bin"));
        scripts.retain(|path| {
            let stem = path.file_stem().unwrap_or_default().to_string_lossy();
            stem.to_lowercase().ends_with("activate")
        });
        [all_but(&self.prefix, &PARTS), scripts].concat()
    }

    /// The paths by which a virtual environment finds the Python that it was made from.
    pub fn base(&self) -> Vec<PathBuf> {
        if self.kind != Kind::VirtualEnvironment {
            return Vec::new();
        }
        let settings = fs::read_to_string(self.prefix.join(VENV_FILE)).unwrap_or_default();
        let settings = settings.lines().filter_map(|line| line.split_once('='));
        let homes = settings.filter(|(key, _)| key.trim() == "home");
        let homes = homes.map(|(_, value)| PathBuf::from(value.trim()));
        homes.chain([self.prefix.join("bin/python")]).collect()
    }
}

fn kind_of(prefix: &Path) -> Option<Kind> {
    let is_python = |library: &PathBuf| {
        let name = library.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("py") && library.join("os.py").is_file()
    };
    let marks = ["conda-meta", "lib/node_modules", "lib/rustlib"];
    if prefix.join(CELLAR).is_dir() || prefix.iter().any(|name| name == CELLAR) {
        None
    } else if prefix.join(VENV_FILE).is_file() {
        Some(Kind::VirtualEnvironment)
    } else if entries(&prefix.join("lib")).iter().any(is_python) {
        Some(Kind::Python)
    } else {
        let is_marked = marks.iter().any(|mark| prefix.join(mark).is_dir());
        is_marked.then_some(Kind::Other)
    }
}

pub fn entries(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).collect()
}

pub fn all_but(directory: &Path, names: &[&str]) -> Vec<PathBuf> {
    let mut entries = entries(directory);
    entries.retain(|path| !names.iter().any(|name| path.ends_with(name)));
    entries
}
