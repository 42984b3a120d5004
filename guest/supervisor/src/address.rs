//! Socket addresses in a task's memory.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, SocketAddr};

use super::task::Task;
use super::text::Quoted;

#[derive(Debug, PartialEq)]
pub enum Address {
    Inet(SocketAddr),
    /// An abstract name keeps its leading NUL.
    Unix(Vec<u8>),
    Other {
        family: u16,
    },
}

impl Address {
    /// Linux takes the size as an `int`.
    pub fn read(task: &Task, address: u64, size: u64) -> Option<Self> {
        let size = (size as u32 as usize).min(size_of::<libc::sockaddr_storage>());
        Self::parse(&task.bytes(address, size)?)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (&family, rest) = bytes.split_first_chunk()?;
        let family = u16::from_le_bytes(family);
        let inet = |ip| {
            Some(Self::Inet(
                (ip, u16::from_be_bytes(*rest.first_chunk()?)).into(),
            ))
        };
        match family.into() {
            libc::AF_INET => inet(IpAddr::from(*rest.get(2..)?.first_chunk::<4>()?)),
            libc::AF_INET6 => inet(IpAddr::from(*rest.get(6..)?.first_chunk::<16>()?)),
            libc::AF_UNIX if rest.starts_with(&[0]) => Some(Self::Unix(rest.into())),
            libc::AF_UNIX => Some(Self::Unix(rest.split(|&byte| byte == 0).next()?.into())),
            _ => Some(Self::Other { family }),
        }
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inet(address) => write!(f, "{address}"),
            Self::Unix(name) => write!(f, "unix:{}", Quoted(name)),
            Self::Other { family } => write!(f, "{{family={family}}}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_shown_as_people_write_them_and_short_ones_not_at_all() {
        let show = |bytes: &[u8]| Address::parse(bytes).map(|it| it.to_string());
        assert_eq!(show(b"\x02\0\0\x50\x7f\0\0\x01").unwrap(), "127.0.0.1:80");
        let six = [&b"\x0a\0\x01\xbb"[..], &[0; 19], &[1]].concat();
        assert_eq!(show(&six).unwrap(), "[::1]:443");
        assert_eq!(show(b"\x01\0/a\0junk").unwrap(), r#"unix:"/a""#);
        assert_eq!(show(b"\x01\0\0a\n").unwrap(), r#"unix:"\x00a\n""#);
        assert_eq!(show(b"\x10\0").unwrap(), "{family=16}");
        assert_eq!(show(&six[..23]), None);
    }
}
