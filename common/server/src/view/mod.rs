//! What a worker may see and change of this machine's files.

use std::collections::BTreeSet;
use std::path::PathBuf;

use vmpl_outside::Rules;

/// All that a worker can reach. Paths are absolute and free of links.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub roots: Vec<Root>,
    /// Entries that cannot be found, by our paths.
    pub hidden: BTreeSet<PathBuf>,
    /// Entries that cannot be changed, moved or replaced, nor made if they are missing, by our paths.
    pub protected: BTreeSet<PathBuf>,
    /// Whether the same holds for every `.git` that the worker has not made itself.
    pub protect_git: bool,
    /// Beneath these paths of ours, the worker may make no repository either.
    pub work_trees: BTreeSet<PathBuf>,
    /// `[files]`, by the program's paths. All must allow.
    pub rules: Vec<Rules>,
    /// How many bytes may be written.
    pub disk: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Root {
    /// The program's.
    pub path: PathBuf,
    /// Ours: a directory, or a single file such as `/dev/tty`.
    pub source: PathBuf,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// Read-only, and taken not to change while the program runs.
    Static,
    ReadOnly,
    ReadWrite,
}
