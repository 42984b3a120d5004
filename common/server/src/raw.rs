//! The syscalls that rustix cannot make on memory that someone else may be writing.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::net::SocketAddrAny;
use vmpl_outside::Ancillary;
use vmpl_shared::Bytes;

/// What comes before each item of ancillary data: its length, level and kind.
const ITEM: usize = size_of::<libc::cmsghdr>();

fn checked(result: isize) -> Result<usize> {
    result
        .try_into()
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

fn part(bytes: &Bytes) -> libc::iovec {
    libc::iovec {
        iov_base: bytes.as_ptr().cast(),
        iov_len: bytes.len(),
    }
}

/// No offset stands for the descriptor's own position.
fn position(offset: Option<u64>) -> Result<i64> {
    offset
        .map_or(Ok(-1), i64::try_from)
        .map_err(|_| Errno::INVAL)
}

pub fn read(fd: BorrowedFd, into: &Bytes, offset: Option<u64>) -> Result<usize> {
    let (fd, start) = (fd.as_raw_fd(), into.as_ptr().cast());
    // SAFETY: Linux writes within `into`, which anyone may.
    checked(unsafe {
        match position(offset)? {
            -1 => libc::read(fd, start, into.len()),
            offset => libc::pread(fd, start, into.len(), offset),
        }
    })
}

/// `flags` are `RWF_*` bits.
pub fn write(
    fd: BorrowedFd,
    from: &Bytes,
    offset: Option<u64>,
    flags: libc::c_int,
) -> Result<usize> {
    // SAFETY: Linux reads within `from`.
    checked(unsafe { libc::pwritev2(fd.as_raw_fd(), &part(from), 1, position(offset)?, flags) })
}

/// The option must hold no pointer.
pub fn set_option(fd: BorrowedFd, level: u32, name: u32, value: &Bytes) -> Result<()> {
    let (level, name, len) = (level.cast_signed(), name.cast_signed(), value.len() as u32);
    // SAFETY: Linux reads within `value`.
    let result =
        unsafe { libc::setsockopt(fd.as_raw_fd(), level, name, value.as_ptr().cast(), len) };
    checked(result as isize).map(drop)
}

pub fn get_option(fd: BorrowedFd, level: u32, name: u32, into: &Bytes) -> Result<usize> {
    let (level, name, mut len) = (level.cast_signed(), name.cast_signed(), into.len() as u32);
    // SAFETY: Linux writes within `into`.
    let result =
        unsafe { libc::getsockopt(fd.as_raw_fd(), level, name, into.as_ptr().cast(), &mut len) };
    checked(result as isize)?;
    Ok(into.len().min(len as usize))
}

/// # Safety
///
/// `request` must touch no memory but `argument`.
pub unsafe fn ioctl(fd: BorrowedFd, request: libc::Ioctl, argument: &mut [u8]) -> Result<()> {
    // SAFETY: the caller's promise.
    checked(unsafe { libc::ioctl(fd.as_raw_fd(), request, argument.as_mut_ptr()) } as isize)
        .map(drop)
}

fn message(
    name: (*mut libc::c_void, u32),
    part: &mut libc::iovec,
    control: &mut [u8],
) -> libc::msghdr {
    libc::msghdr {
        msg_name: name.0,
        msg_namelen: name.1,
        msg_iov: part,
        msg_iovlen: 1,
        msg_control: control.as_mut_ptr().cast(),
        msg_controllen: control.len(),
        msg_flags: 0,
    }
}

pub fn send_message(
    fd: BorrowedFd,
    to: Option<SocketAddrAny>,
    ancillary: &[Ancillary],
    bytes: &Bytes,
) -> Result<()> {
    let mut control = Vec::new();
    for Ancillary { level, kind, data } in ancillary {
        control.extend(
            [
                &(ITEM + data.len()).to_ne_bytes()[..],
                &level.to_ne_bytes(),
                &kind.to_ne_bytes(),
                data,
            ]
            .concat(),
        );
        control.resize(control.len().next_multiple_of(size_of::<usize>()), 0);
    }
    let name = to.as_ref().map_or((std::ptr::null_mut(), 0), |it| {
        (it.as_ptr().cast_mut().cast(), it.addr_len())
    });
    let mut part = part(bytes);
    // SAFETY: Linux reads within what the message names, all of which outlives the call.
    checked(unsafe { libc::sendmsg(fd.as_raw_fd(), &message(name, &mut part, &mut control), 0) })
        .map(drop)
}

/// The length, the sender and what came with it.
pub fn receive_message(
    fd: BorrowedFd,
    into: &Bytes,
) -> Result<(usize, Option<SocketAddrAny>, Vec<Ancillary>)> {
    let (mut name, mut control, mut part) = ([0_u64; 16], [0; 256], part(into));
    let mut message = message(
        (name.as_mut_ptr().cast(), size_of_val(&name) as u32),
        &mut part,
        &mut control,
    );
    // SAFETY: Linux writes within what the message names, and leaves a whole address of that length.
    let (len, from) = unsafe {
        let len = checked(libc::recvmsg(fd.as_raw_fd(), &mut message, 0))?;
        (
            len,
            (message.msg_namelen > 0)
                .then(|| SocketAddrAny::read(name.as_ptr().cast(), message.msg_namelen)),
        )
    };
    let (mut rest, mut ancillary) = (&control[..message.msg_controllen], Vec::new());
    while let Some(([len, _, level, kind], _)) = rest.as_chunks().0.split_first_chunk() {
        let [len, level, kind] = [len, level, kind].map(|it| u32::from_ne_bytes(*it));
        ancillary.extend(rest.get(ITEM..len as usize).map(|data| Ancillary {
            level,
            kind,
            data: data.into(),
        }));
        rest = rest
            .get(
                (len as usize)
                    .max(ITEM)
                    .next_multiple_of(size_of::<usize>())..,
            )
            .unwrap_or_default();
    }
    Ok((len, from, ancillary))
}
