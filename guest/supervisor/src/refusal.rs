//! A use of a file or a port that is not allowed, and how to tell the user about it.

use std::fmt::{self, Display, Formatter};
use std::net::SocketAddr;
use std::path::PathBuf;

use vmpl_wire::learned::Entry;

use super::text::show_path;
use super::uses::{FileOp, Peer, Use};

/// What refuses a use.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Lacks(Entry),
    /// This entry of `deny`.
    Denied(PathBuf),
    /// The path is on the way to this entry of `deny`, and so stays as it is.
    OnTheWay(PathBuf),
    /// `jit = false` keeps `/proc` and the entries of `/` from being written.
    Jit,
    /// No policy opens this path, which is the run's own or a repository's.
    Protected(PathBuf),
    /// It would start a repository within a work tree.
    NewRepository,
}

/// A use that a policy does not allow.
#[derive(Clone)]
pub struct Refusal {
    pub used: Use,
    pub cause: Cause,
    /// Then no change to the sandbox's own policy can help.
    pub by_image: bool,
    pub is_enforced: bool,
    pub is_harmless: bool,
}

impl Refusal {
    /// Completes "to allow it, ".
    pub fn remedy(&self) -> Option<String> {
        match &self.cause {
            _ if self.by_image => None,
            Cause::Lacks(entry) => Some(entry.to_string()),
            Cause::Jit => Some("set `jit = true` in [code]".to_owned()),
            Cause::Protected(_) | Cause::NewRepository => None,
            // The user has asked for just this.
            Cause::Denied(_) | Cause::OnTheWay(_) => None,
        }
    }

    /// Where there is no remedy to show it.
    pub fn reason(&self) -> Option<String> {
        let section = if self.by_image {
            "the image's policy"
        } else {
            "[files]"
        };
        match &self.cause {
            Cause::Denied(path) => Some(format!("`deny` in {section} has {}", show_path(path))),
            Cause::OnTheWay(path) => Some(format!(
                "it leads to {}, which `deny` in {section} has",
                show_path(path)
            )),
            Cause::Protected(path) if path.ends_with(".git") => Some(format!(
                "{} is read-only unless --share names it",
                show_path(path)
            )),
            Cause::Protected(path) => Some(format!("vmpl keeps {} read-only", show_path(path))),
            Cause::NewRepository => Some("a repository in a work tree needs --share .git".into()),
            _ if !self.by_image => None,
            Cause::Lacks(it) => Some(format!("not in `{}` in the image's policy", it.key.name())),
            Cause::Jit => Some("`jit = false` in the image's policy".to_owned()),
        }
    }

    pub fn decided_by(&self) -> &'static str {
        match &self.cause {
            _ if self.by_image => "image",
            Cause::Lacks(entry) => entry.key.section(),
            Cause::Denied(_) | Cause::OnTheWay(_) => "deny",
            Cause::Jit => "jit",
            Cause::Protected(_) | Cause::NewRepository => "guard",
        }
    }
}

/// Completes "denied …".
impl Display for Use {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (op, path) = match self {
            Self::Connect(Peer {
                address: Some(address),
                port,
            }) => return write!(f, "connecting to {}", SocketAddr::new(*address, *port)),
            Self::Udp(Peer {
                address: Some(address),
                port,
            }) => return write!(f, "sending UDP to {}", SocketAddr::new(*address, *port)),
            Self::Name(name) => return write!(f, "resolving {name}"),
            Self::Connect(Peer { port, .. }) => return write!(f, "connecting to TCP port {port}"),
            Self::Bind(port) => return write!(f, "binding TCP port {port}"),
            Self::Udp(Peer { port: 0, .. }) | Self::UdpBind(0) => return write!(f, "using UDP"),
            Self::Udp(Peer { port, .. }) | Self::UdpBind(port) => {
                return write!(f, "using UDP port {port}");
            }
            Self::Unix(path) => return write!(f, "connecting to the socket {}", show_path(path)),
            Self::File(op, path) => (op, show_path(path)),
        };
        let doing = match op {
            FileOp::Read => "reading",
            FileOp::List => "listing",
            FileOp::Write => "writing",
            FileOp::Create => "creating",
            FileOp::Scratch => "making an unnamed file in",
            FileOp::Remove => "removing",
            FileOp::Link => "linking to",
            FileOp::Execute => "executing",
            FileOp::Attributes => "changing the attributes of",
        };
        write!(f, "{doing} {path}")
    }
}
