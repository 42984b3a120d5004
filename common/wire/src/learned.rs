//! What an audit finds that a policy lacks. For `vmpl policy learn`, each [`Finding`] is a line of JSON.

use std::fmt::{self, Display, Formatter};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vmpl_policy::Escaped;

/// Of all lines together. It is far more than a policy can hold.
pub const MAX_SIZE: usize = 16 << 20;

/// A list in a policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Key {
    Allow,
    Read,
    Write,
    Create,
    Exec,
    Deny,
    Connect,
    Listen,
}

impl Key {
    pub const ALL: [Self; 8] = {
        use Key::*;
        [Allow, Read, Write, Create, Exec, Deny, Connect, Listen]
    };

    pub fn section(self) -> &'static str {
        match self {
            Self::Allow => "syscalls",
            Self::Read | Self::Write | Self::Create | Self::Exec | Self::Deny => "files",
            Self::Connect | Self::Listen => "net",
        }
    }

    pub fn name(self) -> &'static str {
        let names = [
            "allow", "read", "write", "create", "exec", "deny", "connect", "listen",
        ];
        names[self as usize]
    }
}

/// Why an entry allows more than the program used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Widened {
    Listed,
    EntriesChanged,
    MadeByTheRun,
    NameVaries,
    NotUnicode,
    Timing,
    Fallback,
    Leftovers,
    Toolchain,
    Installed,
    Several,
    Outputs,
    Cache,
    EndingVaries,
    /// For `deny`, which takes back what another entry allows.
    Secret,
    InBundle,
}

/// What a policy lacks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entry {
    pub key: Key,
    pub text: String,
    pub widened: Option<Widened>,
}

impl Entry {
    pub fn exact(key: Key, text: impl Into<String>) -> Self {
        Self {
            key,
            text: text.into(),
            widened: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Finding {
    /// It comes first.
    Guest(Guest),
    Lacks(Entry),
    /// The policy lacks an entry for it. Which one is best shows only when the run is over.
    File(FileUse),
    /// What was started. Like the next, it comes only for a sandbox that `learns_names`.
    Program(Named),
    /// A call has looked for it, with success or not.
    Named(Named),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Named {
    /// Absolute, but otherwise as the program gave it.
    pub path: PathBuf,
    /// Free of links. `None` if nothing is there.
    pub real: Option<PathBuf>,
}

/// What only the guest knows about its paths. Links are resolved.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Guest {
    pub home: Option<PathBuf>,
    pub toolchains: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileUse {
    pub op: Op,
    /// Absolute, and free of links.
    pub path: PathBuf,
    /// The outermost of `path` and its directories that the run has made earlier.
    pub made: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Op {
    Read,
    List,
    Execute,
    Write,
    Attributes,
    Create,
    /// Creates it as `mkstemp` and `mkdtemp` do: only if it is new, and for its owner alone.
    CreatePrivate,
    Remove,
}

/// As a remedy.
impl Display for Entry {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (text, name) = (Escaped(&self.text), self.key.name());
        write!(f, "add \"{text}\" to `{name}` in [{}]", self.key.section())
    }
}
