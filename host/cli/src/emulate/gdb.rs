//! The way in to the emulator's gdb stub.
//!
//! The stub includes QEMU's monitor, which writes files and starts programs. So only the caller's
//! own user may get to it: through a socket that nobody else can open, or a port whose clients are
//! checked.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::{self, Scope};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use rustix::process::{self, PidfdFlags};
use vmpl_process::message::say;

/// Where the stub listens.
#[derive(Clone, Debug, PartialEq)]
pub enum Stub {
    Socket(PathBuf),
    Port(u16),
}

impl Stub {
    pub fn parse(text: OsString) -> Result<Self, &'static str> {
        // gdb takes a name with a colon for a host and a port.
        if text.as_encoded_bytes().contains(&b':') {
            return Err("expected a path without a colon, or a port's number alone");
        }
        if !text.as_encoded_bytes().iter().all(u8::is_ascii_digit) {
            return Ok(Self::Socket(text.into()));
        }
        let port = text.to_str().and_then(|text| text.parse().ok());
        let port = port.filter(|&port| port != 0).map(Self::Port);
        port.ok_or("expected a path, or a port from 1 to 65535")
    }

    /// Returns the socket for QEMU to inherit. There must be no other thread yet.
    pub fn listen(&self) -> Result<OwnedFd> {
        match self {
            Self::Socket(path) => {
                if let Ok(old) = path.symlink_metadata() {
                    let name = path.display();
                    let is_socket = old.file_type().is_socket();
                    ensure!(is_socket, "{name} exists, and is not a socket");
                    fs::remove_file(path).with_context(|| format!("cannot replace {name}"))?;
                }
                private_socket(path).with_context(|| format!("cannot listen on {}", path.display()))
            }
            Self::Port(port) => {
                guarded_port(*port).with_context(|| format!("cannot listen on port {port}"))
            }
        }
    }
}

fn private_socket(path: &Path) -> io::Result<OwnedFd> {
    let socket = net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
    // The file starts with this mode, whatever the umask or a default ACL would add.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    net::listen(&socket, 1)?;
    Ok(socket)
}

/// Leaves a child at the port, which takes the caller's clients to the socket that is returned.
fn guarded_port(port: u16) -> io::Result<OwnedFd> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    // The socket loses its name at once, so that nothing is left behind.
    let (socket, name) = tempfile::Builder::new().make(private_socket)?.into_parts();
    let file = rustix::fs::open(&*name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    name.close()?;

    let emulator = process::pidfd_open(process::getpid(), PidfdFlags::empty())?;
    match vmpl_process::fork()? {
        None => {
            drop(socket);
            let stub = format!("/proc/self/fd/{}", file.as_raw_fd());
            // The threads still deliver the emulator's last words.
            thread::scope(|scope| guard(scope, listener, &emulator, &stub));
            std::process::exit(0)
        }
        Some(_) => Ok(socket),
    }
}

/// Returns when the `emulator` has ended.
fn guard<'a>(scope: &'a Scope<'a, '_>, listener: TcpListener, emulator: &OwnedFd, stub: &str) {
    let mut told = false;
    let mut waiting =
        [emulator.as_fd(), listener.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    while retry_on_intr(|| poll(&mut waiting, None)).is_ok() && waiting[0].revents().is_empty() {
        let Ok((client, _)) = listener.accept() else {
            continue;
        };
        if owner(&client) != Some(process::geteuid().as_raw()) {
            if !std::mem::replace(&mut told, true) {
                say("refused a connection to the gdb port that is not from your own user");
            }
        } else if let Err(error) = join(scope, client, stub) {
            say(format_args!("cannot connect gdb to the emulator: {error}"));
        }
    }
}

fn join<'a>(scope: &'a Scope<'a, '_>, client: TcpStream, stub: &str) -> io::Result<()> {
    client.set_nodelay(true)?;
    let stub = UnixStream::connect(stub)?;
    let (from_client, to_stub) = (client.try_clone()?, stub.try_clone()?);
    scope.spawn(|| match speaks_gdb(&from_client) {
        true => forward(from_client, to_stub),
        false => forward(io::empty(), to_stub),
    });
    scope.spawn(|| forward(stub, client));
    Ok(())
}

/// A web page can make the user's browser post commands, and the stub would skip the headers.
fn speaks_gdb(client: &TcpStream) -> bool {
    const INTERRUPT: u8 = 3;
    let mut first = [0];
    client.peek(&mut first).is_ok() && matches!(first, [b'+' | b'-' | b'$' | INTERRUPT])
}

fn forward(mut from: impl Read, mut to: impl Write + AsFd) {
    let _ = io::copy(&mut from, &mut to);
    let _ = net::shutdown(to, net::Shutdown::Both);
}

/// The user who made the socket at the other end of `client`.
fn owner(client: &TcpStream) -> Option<u32> {
    let ends = [client.peer_addr().ok()?, client.local_addr().ok()?];
    // An IPv6 socket can connect to an IPv4 address, which then has this prefix.
    let tables = [("tcp", ""), ("tcp6", "0000000000000000FFFF0000")];
    tables.into_iter().find_map(|(name, prefix)| {
        let table = fs::read_to_string(Path::new("/proc/net").join(name)).ok()?;
        owner_in(&table, prefix, ends)
    })
}

fn owner_in(table: &str, prefix: &str, ends: [SocketAddr; 2]) -> Option<u32> {
    const ESTABLISHED: &str = "01";
    let [SocketAddr::V4(near), SocketAddr::V4(far)] = ends else {
        return None;
    };
    let ends = [near, far].map(|end| {
        let address = u32::from_ne_bytes(end.ip().octets());
        format!("{prefix}{address:08X}:{:04X}", end.port())
    });
    let owner = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        // A client can write and close before we look. Linux then lists its socket as root's.
        [_, near, far, ESTABLISHED, _, _, _, user, ..] if ends == [near, far] => user.parse().ok(),
        _ => None,
    };
    table.lines().find_map(owner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_a_port_and_no_host_can_be_named() {
        let parse = |text: &str| Stub::parse(text.into());
        assert_eq!(parse("1234"), Ok(Stub::Port(1234)));
        assert_eq!(parse("./1234"), Ok(Stub::Socket("./1234".into())));
        for bad in ["", "0", "65536", ":1234", "tcp::1234"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn the_owner_is_that_of_the_clients_end() {
        let table = "0: 0100007F:04D2 0100007F:9C40 01 0:0 00:0 0  1000 0 71
                     1: 0100007F:9C40 0100007F:04D2 01 0:0 00:0 0  1001 0 72";
        let ends = ["127.0.0.1:40000", "127.0.0.1:1234"].map(|end| end.parse().unwrap());
        assert_eq!(owner_in(table, "", ends), Some(1001));
    }

    #[test]
    fn a_browser_is_not_taken_for_gdb() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        for (start, is_gdb) in [("+$qSupported", true), ("POST / HTTP/1.1", false)] {
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            client.write_all(start.as_bytes()).unwrap();
            assert_eq!(speaks_gdb(&listener.accept().unwrap().0), is_gdb);
        }
    }

    #[test]
    fn a_client_has_an_owner_only_until_it_closes() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (accepted, _) = listener.accept().unwrap();
        assert_eq!(owner(&accepted), Some(process::geteuid().as_raw()));
        client.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!(owner(&accepted), None);
    }
}
