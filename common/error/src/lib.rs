//! The error of whatever may run for `libvmpl.so`, whose callers get an errno.

use std::{fmt, io};

/// A failure, as an errno for C callers and as a sentence for people.
#[derive(Debug)]
pub struct Error {
    pub errno: i32,
    message: String,
}

impl Error {
    pub fn new(errno: i32, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { errno, message }
    }

    /// `attempt` completes "cannot …".
    pub fn os(attempt: impl fmt::Display, error: io::Error) -> Self {
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        Self::new(errno, format!("cannot {attempt}: {error}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
