//! What an audit finds that a policy lacks. For `vmpl policy learn`, each is a line of JSON.

use std::fmt::{self, Display, Formatter};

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
    Exec,
    Connect,
    Listen,
}

impl Key {
    pub const ALL: [Self; 6] = {
        use Key::*;
        [Allow, Read, Write, Exec, Connect, Listen]
    };

    pub fn section(self) -> &'static str {
        match self {
            Self::Allow => "syscalls",
            Self::Read | Self::Write | Self::Exec => "files",
            Self::Connect | Self::Listen => "net",
        }
    }

    pub fn name(self) -> &'static str {
        ["allow", "read", "write", "exec", "connect", "listen"][self as usize]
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

/// As a remedy.
impl Display for Entry {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (text, name) = (Escaped(&self.text), self.key.name());
        write!(f, "add \"{text}\" to `{name}` in [{}]", self.key.section())
    }
}
