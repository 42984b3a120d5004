//! Keeps the caller's descriptors from the program, and the program's from the supervisor.

#![expect(unsafe_code, reason = "neither nix nor rustix has close_range")]

use std::io;
use std::os::fd::RawFd;

use nix::errno::Errno;

/// Marks every descriptor from 3 up to be closed on exec.
pub fn close_others_on_exec() -> io::Result<()> {
    let flags = libc::CLOSE_RANGE_CLOEXEC.cast_signed();
    // SAFETY: nothing is closed yet.
    Errno::result(unsafe { libc::close_range(3, u32::MAX, flags) })?;
    Ok(())
}

/// Closes every descriptor from 3 up, except those in `keep`.
///
/// # Safety
///
/// No owner of one may use or drop it afterwards.
pub unsafe fn close_others(mut keep: Vec<RawFd>) -> io::Result<()> {
    keep.sort_unstable();
    let mut first = 3;
    for kept in keep.into_iter().map(RawFd::cast_unsigned).chain([u32::MAX]) {
        if first < kept {
            // SAFETY: the caller's promise.
            Errno::result(unsafe { libc::close_range(first, kept - 1, 0) })?;
        }
        first = first.max(kept.saturating_add(1));
    }
    Ok(())
}
