//! The part of the plan that says which bundle runs, and where its operator keeps things.

use std::ffi::{OsStr, OsString};
use std::io;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Paths are real.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bundle {
    pub path: OsString,
    /// As it was when the rest was checked.
    #[serde(with = "serde_bytes")]
    pub head: Vec<u8>,
    /// Where each of the manifest's mounts leads, in their order.
    pub directories: Vec<OsString>,
    /// Where visitors arrive.
    pub listen: Option<SocketAddr>,
    /// The host's address that leads there.
    pub published: Option<SocketAddr>,
}

impl Bundle {
    /// Call it last, so that a run that is refused leaves nothing behind.
    pub fn make_directories(&self) -> io::Result<()> {
        self.directories.iter().map(Path::new).try_for_each(|path| {
            std::fs::create_dir_all(path).map_err(|error| {
                io::Error::other(format!("cannot create {}: {error}", path.display()))
            })
        })
    }
}

/// What `--env` takes.
#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    pub name: OsString,
    /// `None` stands for the caller's value.
    pub value: Option<OsString>,
}

impl Variable {
    pub fn parse(text: OsString) -> Result<Self, &'static str> {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
        let mut next = || parts.next().map(|part| OsStr::from_bytes(part).to_owned());
        match (next(), next()) {
            (Some(name), value) if !name.is_empty() => Ok(Self { name, value }),
            _ => Err("the name is missing"),
        }
    }

    /// `None` if it has no value.
    pub fn resolve(&self) -> Option<(OsString, OsString)> {
        let value = self.value.clone();
        Some((
            self.name.clone(),
            value.or_else(|| std::env::var_os(&self.name))?,
        ))
    }
}
