//! The syscalls that send and receive, with their addresses and ancillary data.

use core::mem::offset_of;

use linux_raw_sys::net::*;
use vmpl_outside::Ancillary;

use super::calls::as_socket;
use super::{Envelope, signals, timeout};
use crate::prelude::*;

const MAX_CONTROL: u64 = 20 << 10;
const MAX_FILES: usize = 253;
const MAX_MESSAGES: u32 = 1024;
const MSG_WAITFORONE: u32 = 0x1_0000;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    name: Address,
    name_len: u32,
    padding: u32,
    parts: Address,
    part_count: u64,
    control: Address,
    control_len: u64,
    flags: u32,
    more_padding: u32,
}

/// What comes before each item of ancillary data.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Item {
    len: u64,
    level: u32,
    kind: u32,
}

const ITEM: usize = size_of::<Item>();

impl Task<'_> {
    fn send(
        &self,
        file: &Rc<File>,
        mut from: Buffer,
        mut envelope: Envelope,
        flags: u32,
    ) -> Result<usize> {
        let socket = as_socket(file)?;
        require(flags & MSG_OOB == 0, EOPNOTSUPP)?;
        self.transfer(
            file,
            &mut from,
            timeout(flags, &socket.options().send_timeout),
            |from| {
                // They went with the first part.
                envelope.files.retain(|_| from.done() == 0);
                let result = socket.send(self, from, envelope);
                if signals(flags) && socket.identity()[1] == SOCK_STREAM {
                    self.or_sigpipe(result)
                } else {
                    result
                }
            },
        )
    }

    /// Returns the call's result, and what came with the bytes.
    fn receive(&self, file: &Rc<File>, mut into: Buffer, flags: u32) -> Result<(usize, Envelope)> {
        let (socket, mut envelope, peeks) =
            (as_socket(file)?, Envelope::default(), flags & MSG_PEEK != 0);
        require(flags & MSG_OOB == 0, EINVAL)?;
        require(flags & MSG_ERRQUEUE == 0, EAGAIN)?;
        let done = self.transfer(
            file,
            &mut into,
            timeout(flags, &socket.options().receive_timeout),
            |into| {
                loop {
                    let before = into.done();
                    envelope = socket.receive(self, into, peeks)?;
                    let wants_more = flags & MSG_WAITALL != 0
                        && !peeks
                        && envelope.len.is_none()
                        && envelope.files.is_empty();
                    if !wants_more || into.left() == 0 || into.done() == before {
                        return Ok(());
                    }
                }
            },
        )?;
        let whole = envelope.len.filter(|&it| it > done);
        envelope.len = whole;
        Ok((
            whole.filter(|_| flags & MSG_TRUNC != 0).unwrap_or(done),
            envelope,
        ))
    }

    pub fn sys_sendto(
        &self,
        fd: u32,
        data: Address,
        len: usize,
        flags: u32,
        to: Address,
        to_len: u32,
    ) -> Result<usize> {
        let file = self.file_to_wait_on(fd)?;
        let address = self.get_address(to, if to == Address::NULL { 0 } else { to_len })?;
        self.send(
            &file,
            self.buffer(data, len)?,
            Envelope {
                address,
                ..Envelope::default()
            },
            flags,
        )
    }

    pub fn sys_recvfrom(
        &self,
        fd: u32,
        data: Address,
        len: usize,
        flags: u32,
        from: Address,
        from_len: Address,
    ) -> Result<usize> {
        let (result, envelope) =
            self.receive(&self.file_to_wait_on(fd)?, self.buffer(data, len)?, flags)?;
        from.non_null()
            .map_or(Ok(()), |it| self.put_sized(it, from_len, &envelope.address))?;
        Ok(result)
    }

    pub fn sys_sendmsg(&self, fd: u32, address: Address, flags: u32) -> Result<usize> {
        let file = self.file_to_wait_on(fd)?;
        let header: Header = self.get(address)?;
        require(header.control_len <= MAX_CONTROL, ENOBUFS)?;
        let mut envelope = Envelope {
            address: self.get_address(
                header.name,
                if header.name == Address::NULL {
                    0
                } else {
                    header.name_len
                },
            )?,
            ..Envelope::default()
        };
        let control = self.get_bytes(header.control, header.control_len as usize)?;
        let mut rest = &control[..];
        while let Ok((Item { len, level, kind }, _)) = Item::read_from_prefix(rest) {
            let data = rest.get(ITEM..len as usize).ok_or(EINVAL)?;
            if (level, kind) == (SOL_SOCKET, SCM_RIGHTS) {
                for fd in data.as_chunks().0 {
                    require(envelope.files.len() < MAX_FILES, EINVAL)?;
                    envelope.files.push(self.any_file(u32::from_le_bytes(*fd))?);
                }
            } else {
                envelope.ancillary.push(Ancillary {
                    level,
                    kind,
                    data: data.into(),
                });
            }
            rest = rest
                .get((len as usize).next_multiple_of(8)..)
                .unwrap_or_default();
        }
        self.send(
            &file,
            self.buffers(header.parts, header.part_count as usize)?,
            envelope,
            flags,
        )
    }

    pub fn sys_recvmsg(&self, fd: u32, address: Address, flags: u32) -> Result<usize> {
        let file = self.file_to_wait_on(fd)?;
        let header: Header = self.get(address)?;
        let (result, envelope) = self.receive(
            &file,
            self.buffers(header.parts, header.part_count as usize)?,
            flags,
        )?;
        if header.name != Address::NULL {
            self.put_sized(
                header.name,
                address + offset_of!(Header, name_len) as u64,
                &envelope.address,
            )?;
        }
        let room = if header.control == Address::NULL {
            0
        } else {
            header.control_len as usize
        };
        let mut outcome =
            flags & MSG_CMSG_CLOEXEC | if envelope.len.is_some() { MSG_TRUNC } else { 0 };
        let mut control = Vec::new();
        let mut add = |control: &mut Vec<u8>, level, kind, data: &[u8], is_whole: bool| {
            let fitting = (room - control.len())
                .checked_sub(ITEM)
                .map(|it| &data[..data.len().min(it)]);
            outcome |= if is_whole && fitting == Some(data) {
                0
            } else {
                MSG_CTRUNC
            };
            if let Some(data) = fitting.filter(|_| !data.is_empty()) {
                control.extend(
                    [
                        Item {
                            len: (ITEM + data.len()) as u64,
                            level,
                            kind,
                        }
                        .as_bytes(),
                        data,
                    ]
                    .concat(),
                );
                control.resize(control.len().next_multiple_of(8).min(room), 0);
            }
        };
        for Ancillary { level, kind, data } in &envelope.ancillary {
            add(&mut control, *level, *kind, data, true);
        }
        if !envelope.files.is_empty() {
            let fitting = envelope
                .files
                .iter()
                .take((room - control.len()).saturating_sub(ITEM) / size_of::<u32>());
            let installed = fitting
                .map_while(|it| self.install(it.clone(), flags & MSG_CMSG_CLOEXEC != 0).ok());
            let fds = Vec::from_iter(installed.map(|it| it as u32));
            add(
                &mut control,
                SOL_SOCKET,
                SCM_RIGHTS,
                fds.as_bytes(),
                fds.len() == envelope.files.len(),
            );
        }
        self.put(header.control, &control[..])?;
        self.put(
            address + offset_of!(Header, control_len) as u64,
            &(control.len() as u64),
        )?;
        self.put(address + offset_of!(Header, flags) as u64, &outcome)
            .map(|()| result)
    }

    pub fn sys_sendmmsg(&self, fd: u32, array: Address, count: u32, flags: u32) -> Result<u64> {
        self.each_message(array, count, flags, |header, flags| {
            self.sys_sendmsg(fd, header, flags)
        })
    }

    pub fn sys_recvmmsg(&self, fd: u32, array: Address, count: u32, flags: u32) -> Result<u64> {
        self.each_message(array, count, flags & !MSG_WAITFORONE, |header, flags| {
            self.sys_recvmsg(fd, header, flags)
        })
    }

    /// It waits only for the first.
    fn each_message(
        &self,
        array: Address,
        count: u32,
        flags: u32,
        call: impl Fn(Address, u32) -> Result<usize>,
    ) -> Result<u64> {
        let count = count.min(MAX_MESSAGES).into();
        for index in 0..count {
            let header = array + index * (size_of::<Header>() as u64 + 8);
            let result = call(
                header,
                if index == 0 {
                    flags
                } else {
                    flags | MSG_DONTWAIT
                },
            );
            if !matches!(result, Err(WAIT | WAIT_ONCE)) {
                self.thread.call.borrow_mut().done = 0;
            }
            if let Err(errno) =
                result.and_then(|len| self.put(header + size_of::<Header>() as u64, &(len as u32)))
            {
                return require(index > 0, errno).map(|()| index);
            }
        }
        Ok(count)
    }
}
