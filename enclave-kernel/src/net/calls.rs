//! The syscalls that make, connect and configure sockets.

use linux_raw_sys::general::{O_CLOEXEC, O_NONBLOCK};
use linux_raw_sys::net::*;
use vmpl_outside::{MAX_OPTION, Protocol};

use super::Socket;
use crate::prelude::*;
use crate::time::Timeval;

/// Of a `sockaddr_storage`.
const MAX_ADDRESS: u32 = 128;
const MAX_BACKLOG: u32 = 4096;
const TYPE_MASK: u32 = 0xf;
const UDP_LITE: u32 = Protocol::UdpLite as u32;

pub(super) fn as_socket(file: &File) -> Result<&dyn Socket> {
    file.object.socket().ok_or(ENOTSOCK)
}

impl Task<'_> {
    pub(super) fn get_address(&self, address: Address, len: u32) -> Result<Vec<u8>> {
        require(len <= MAX_ADDRESS, EINVAL)?;
        self.get_bytes(address, len as usize)
    }

    /// Writes as much as the number at `len` allows, and puts the whole length there.
    pub(super) fn put_sized(&self, into: Address, len: Address, bytes: &[u8]) -> Result {
        let room = usize::try_from(self.get::<i32>(len)?).map_err(|_| EINVAL)?;
        self.put(into, &bytes[..bytes.len().min(room)])?;
        self.put(len, &(bytes.len() as u32))
    }

    pub fn sys_socket(&self, family: u32, flags: u32, protocol: u32) -> Result<u64> {
        only(flags, TYPE_MASK | O_CLOEXEC | O_NONBLOCK)?;
        self.check_free_descriptor()?;
        let file = match (family, flags & TYPE_MASK) {
            (AF_UNIX, kind) => self.socket_file(flags, self.unix_socket(kind, protocol)?),
            (AF_INET | AF_INET6, kind) => {
                let protocol = match (kind, protocol) {
                    (SOCK_STREAM, 0 | 6) => Protocol::Tcp,
                    (SOCK_DGRAM, 0 | 17) => Protocol::Udp,
                    (SOCK_DGRAM, UDP_LITE) => Protocol::UdpLite,
                    (SOCK_STREAM | SOCK_DGRAM, _) => return Err(EPROTONOSUPPORT),
                    _ => return Err(ESOCKTNOSUPPORT),
                };
                self.socket_file(flags, self.inet_socket(family == AF_INET6, protocol)?)
            }
            _ => return Err(EAFNOSUPPORT),
        };
        self.install(file, flags & O_CLOEXEC != 0)
    }

    pub fn sys_socketpair(&self, family: u32, flags: u32, protocol: u32, into: Address) -> Result {
        only(flags, TYPE_MASK | O_CLOEXEC | O_NONBLOCK)?;
        require(family == AF_UNIX, EOPNOTSUPP)?;
        let pair = self.unix_pair(flags & TYPE_MASK, protocol)?;
        self.install_pair(
            pair.map(|it| self.socket_file(flags, it)),
            into,
            flags & O_CLOEXEC != 0,
        )
    }

    pub fn sys_bind(&self, fd: u32, address: Address, len: u32) -> Result {
        as_socket(&*self.file(fd)?)?.bind(self, &self.get_address(address, len)?)
    }

    pub fn sys_listen(&self, fd: u32, backlog: u32) -> Result {
        as_socket(&*self.file(fd)?)?.listen(self, backlog.min(MAX_BACKLOG))
    }

    pub fn sys_connect(&self, fd: u32, address: Address, len: u32) -> Result {
        let file = self.file_to_wait_on(fd)?;
        let socket = as_socket(&file)?;
        match socket.connect(self, &self.get_address(address, len)?) {
            Err(errno @ (EINPROGRESS | EALREADY | EAGAIN)) => {
                let waited = self.or_wait(&file, socket.options().send_timeout.get(), Err(EAGAIN));
                waited.map_err(|it| if it == EAGAIN { errno } else { it })
            }
            result => result,
        }
    }

    pub fn sys_accept4(&self, fd: u32, address: Address, len: Address, flags: u32) -> Result<u64> {
        only(flags, O_CLOEXEC | O_NONBLOCK)?;
        let file = self.file_to_wait_on(fd)?;
        let socket = as_socket(&file)?;
        self.check_free_descriptor()?;
        let new = self.or_wait(
            &file,
            socket.options().receive_timeout.get(),
            socket.accept(self, flags),
        )?;
        if address != Address::NULL {
            self.put_sized(address, len, &as_socket(&new)?.peer_address()?)?;
        }
        self.install(new, flags & O_CLOEXEC != 0)
    }

    pub fn sys_shutdown(&self, fd: u32, how: u32) -> Result {
        let file = self.file(fd)?;
        let socket = as_socket(&file)?;
        require(how <= SHUT_RDWR, EINVAL)?;
        socket.shut_down(self, how != SHUT_WR, how != SHUT_RD)
    }

    pub fn sys_getsockname(&self, fd: u32, into: Address, len: Address) -> Result {
        self.put_sized(into, len, &as_socket(&*self.file(fd)?)?.address())
    }

    pub fn sys_getpeername(&self, fd: u32, into: Address, len: Address) -> Result {
        self.put_sized(into, len, &as_socket(&*self.file(fd)?)?.peer_address()?)
    }

    pub fn sys_getsockopt(
        &self,
        fd: u32,
        level: u32,
        name: u32,
        into: Address,
        len: Address,
    ) -> Result {
        let file = self.file(fd)?;
        let socket = as_socket(&file)?;
        let (options, [family, kind, protocol]) = (socket.options(), socket.identity());
        let number = |it: u32| it.as_bytes().to_vec();
        let time =
            |it: &Cell<Option<u64>>| Timeval::from(it.get().unwrap_or(0)).as_bytes().to_vec();
        let mut value = match (level, name) {
            (SOL_SOCKET, SO_DOMAIN) => number(family),
            (SOL_SOCKET, SO_TYPE) => number(kind),
            (SOL_SOCKET, SO_PROTOCOL) => number(protocol),
            (SOL_SOCKET, SO_ACCEPTCONN) => number(socket.is_listening().into()),
            (SOL_SOCKET, SO_ERROR) => number(socket.take_error().map_or(0, |it| it.0.into())),
            (SOL_SOCKET, SO_RCVTIMEO_OLD | SO_RCVTIMEO_NEW) => time(&options.receive_timeout),
            (SOL_SOCKET, SO_SNDTIMEO_OLD | SO_SNDTIMEO_NEW) => time(&options.send_timeout),
            _ => socket.option(level, name)?,
        };
        value.truncate(self.get::<u32>(len)? as usize);
        self.put_sized(into, len, &value)
    }

    pub fn sys_setsockopt(
        &self,
        fd: u32,
        level: u32,
        name: u32,
        value: Address,
        len: i32,
    ) -> Result {
        let file = self.file(fd)?;
        let socket = as_socket(&file)?;
        let len = usize::try_from(len).map_err(|_| EINVAL)?;
        let timeout = match (level, name) {
            (SOL_SOCKET, SO_RCVTIMEO_OLD | SO_RCVTIMEO_NEW) => &socket.options().receive_timeout,
            (SOL_SOCKET, SO_SNDTIMEO_OLD | SO_SNDTIMEO_NEW) => &socket.options().send_timeout,
            _ => {
                return socket.set_option(
                    level,
                    name,
                    &self.get_bytes(value, len.min(MAX_OPTION))?,
                );
            }
        };
        require(len >= size_of::<Timeval>(), EINVAL)?;
        timeout.set(Some(self.get::<Timeval>(value)?.carried()?).filter(|&it| it > 0));
        Ok(())
    }

    pub fn protocol_name(&self, fd: u32) -> Result<&'static str> {
        Ok(match as_socket(&*self.file(fd)?)?.identity() {
            [AF_UNIX, SOCK_STREAM, _] => "UNIX-STREAM",
            [AF_UNIX, ..] => "UNIX",
            [_, SOCK_STREAM, _] => "TCP",
            _ => "UDP",
        })
    }
}
