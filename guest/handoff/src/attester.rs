//! How a bundle's server gets evidence, which only root can, and only outside a sandbox.
//!
//! Whoever is still root starts a process for that. It answers on one socket, which has no name, and
//! ends when that is closed. So no other sandbox can reach it.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

use crate::{Handoff, Request};

/// To the new process: answer each nonce that follows.
#[derive(Serialize, Deserialize)]
pub struct Attest {
    /// Visitors are expected, so the driver is loaded at once.
    pub is_eager: bool,
}

impl Request for Attest {
    const SUBCOMMAND: &str = "attester";
}

/// A file of evidence, or why there is none.
pub type Answer = Result<String, String>;

/// What a bundle's server needs, and could not get once it is confined.
#[derive(Serialize, Deserialize)]
pub struct Sockets<T> {
    pub attester: T,
    pub listener: Option<T>,
}

impl<T> Sockets<T> {
    pub fn try_map<U, E>(&self, mut f: impl FnMut(&T) -> Result<U, E>) -> Result<Sockets<U>, E> {
        Ok(Sockets {
            attester: f(&self.attester)?,
            listener: self.listener.as_ref().map(f).transpose()?,
        })
    }
}

impl Sockets<OwnedFd> {
    /// `vmpl` is the program to start. The caller must start nothing else meanwhile.
    pub fn open(vmpl: &Path, listen: Option<SocketAddr>) -> io::Result<Self> {
        let cannot = |what: String, error| io::Error::other(format!("cannot {what}: {error}"));
        let bind = |at| TcpListener::bind(at).map_err(|it| cannot(format!("listen on {at}"), it));
        let listener = listen.map(bind).transpose()?;
        let attester = start(vmpl, listener.is_some());
        Ok(Self {
            attester: (attester.map_err(|it| cannot("start the attester".into(), it))?).into(),
            listener: listener.map(Into::into),
        })
    }
}

fn start(vmpl: &Path, is_eager: bool) -> io::Result<UnixStream> {
    let handoff = Handoff::new(Attest { is_eager })?.inheritable()?;
    let mut command = Command::new(vmpl);
    command.args(handoff.arguments()).env_clear();
    // Out of reach of the signals to the job, and in the way of no pipe's end.
    command.process_group(0).current_dir("/");
    let [input, output, errors] = [(); 3].map(|()| Stdio::null());
    command.stdin(input).stdout(output).stderr(errors).spawn()?;
    Ok(handoff.send_and_keep())
}

pub fn ask(mut attester: &UnixStream, nonce: &[u8; 64]) -> Answer {
    let answer = (attester.write_all(nonce)).and_then(|()| crate::read(attester));
    answer.unwrap_or_else(|_| Err("the attester has ended".into()))
}

/// Returns when the other side has gone.
pub fn serve(mut socket: impl Read + Write, answer: impl Fn([u8; 64]) -> Answer) {
    let mut nonce = [0; 64];
    while socket.read_exact(&mut nonce).is_ok() && crate::write(&mut socket, &answer(nonce)).is_ok()
    {
    }
}
