//! How the server reaches the host's files: by [`vmpl_protection::host`], and by their descriptors.

use std::fs::File;
use std::io::Result;
use std::os::fd::{AsRawFd, IntoRawFd};

use rustix::fs::{self, Mode, OFlags};
pub use vmpl_protection::host::*;

/// The server's working directory.
pub const DESCRIPTORS: &str = "/proc/self/fd";

/// A path, from [`DESCRIPTORS`], for calls that take no descriptor. It leads to `file` itself, even
/// if that is a symbolic link.
pub fn path(file: &File) -> String {
    file.as_raw_fd().to_string()
}

pub fn reopen(file: &File, flags: OFlags) -> Result<File> {
    Ok(fs::open(path(file), flags, Mode::empty())?.into())
}

/// Has a network file system send the writes that it holds back, which it does at each close.
#[expect(unsafe_code, reason = "dropping a file ignores the error")]
pub fn flush(file: File) -> Result<()> {
    // SAFETY: the descriptor is ours, and is not used again.
    match unsafe { libc::close(file.into_raw_fd()) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}
