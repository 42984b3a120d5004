//! The part of the plan that holds for the whole guest, however many commands run in it.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::User;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct System {
    pub user: User,
    pub home: OsString,
    /// The caller's working directory.
    pub directory: OsString,
    /// Parents come first. The virtiofs tag of each is [`tag`] of its index.
    pub mounts: Vec<Mount>,
    /// Its tag follows theirs.
    pub root: Option<Root>,
    /// The mounts that the user did not name, and no policy can know of.
    pub toolchains: Vec<OsString>,
    /// Absolute paths, parents first.
    pub nodes: Vec<(OsString, Node)>,
    pub network: bool,
    pub kernel_log: bool,
    pub runs: Runs,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Runs {
    /// Its plan follows on the port.
    #[default]
    One,
    /// The guest stays, and each comes on a channel.
    Many { share_network: bool },
}

pub fn tag(index: usize) -> String {
    format!("share{index}")
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    pub path: OsString,
    pub writes: Writes,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Writes {
    Refused,
    ToHost,
    /// They stay in the guest's memory, in a layer of the run's own.
    ToLayer,
}

/// A root file system in place of the host's `/usr` and `/etc`. Its contents are hostile.
#[derive(Debug, Serialize, Deserialize)]
pub struct Root {
    /// The user's line for its `/etc/passwd`.
    pub account: String,
    /// Where its programs start. It is made if it is missing.
    pub directory: Option<OsString>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Node {
    Directory,
    File(#[serde(with = "serde_bytes")] Vec<u8>),
    Link(OsString),
}
