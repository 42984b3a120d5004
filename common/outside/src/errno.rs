//! Linux's error numbers.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Errno(pub u16);

impl Errno {
    /// Whether Linux has it. Any other could pass for a result, or for one of a kernel's own codes.
    pub fn is_real(self) -> bool {
        (1..=linux_raw_sys::errno::EHWPOISON).contains(&self.0.into())
    }
}

macro_rules! errnos {
    ($($name:ident)*) => { $(pub const $name: Errno = Errno(linux_raw_sys::errno::$name as u16);)* };
}

errnos! {
    E2BIG EACCES EADDRINUSE EAFNOSUPPORT EAGAIN EALREADY EBADF EBUSY ECHILD ECONNREFUSED ECONNRESET
    EDEADLK EDESTADDRREQ EDQUOT EEXIST EFAULT EFBIG EINPROGRESS EINTR EINVAL EIO EISCONN EISDIR ELIBBAD ELOOP
    EMFILE EMSGSIZE ENAMETOOLONG ENOBUFS ENODEV ENOENT ENOEXEC ENOLCK ENOMEM ENOPROTOOPT ENOSPC ENOSYS
    ENOTCONN ENOTDIR ENOTEMPTY ENOTSOCK ENOTTY ENXIO EOPNOTSUPP EOVERFLOW EPERM EPIPE EPROTONOSUPPORT
    EPROTOTYPE ERANGE EROFS ESOCKTNOSUPPORT ESPIPE ESRCH ETIMEDOUT EXDEV
}
