//! What each call's arguments are called, how wide they are, and what they mean.

mod constants;
mod headers;
mod literal;
mod sets;

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use syscalls::x86_64::Sysno;

use crate::Call;
use crate::call::TABLE_SIZE;
pub use constants::Constants;
use constants::NO_CHOICE;
pub use literal::parse_number;

const TABLE: &str = include_str!("table.txt");

/// How much of a register the kernel uses, and whether with a sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    U16,
    I32,
    U32,
    I64,
    U64,
}

impl Width {
    pub fn bits(self) -> u32 {
        match self {
            Self::U16 => 16,
            Self::I32 | Self::U32 => 32,
            Self::I64 | Self::U64 => 64,
        }
    }

    pub fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits())
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }

    pub fn range(self) -> RangeInclusive<i128> {
        let count = 1 << self.bits();
        let least = if self.is_signed() { -count / 2 } else { 0 };
        least..=least + count - 1
    }

    /// The bits of `value` that fit.
    pub fn cut(self, value: i128) -> u64 {
        value.cast_unsigned() as u64 & self.mask()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Int,
    /// An address or a word that the call does not follow, or only for some commands.
    Hex,
    Fd,
    /// A descriptor, or `AT_FDCWD`. The next path starts there.
    DirFd,
    Mode,
    Named(&'static Constants),
    Path,
    Str,
    StrArray,
    /// Bytes that the call reads. `len` is the index of the argument that counts them.
    In {
        len: usize,
    },
    /// Bytes that the call writes.
    Out {
        len: usize,
    },
    /// A socket address that the call reads.
    SockAddr {
        len: usize,
    },
    Pointer,
}

impl Kind {
    pub fn is_pointer(self) -> bool {
        use Kind::{DirFd, Fd, Hex, Int, Mode, Named};
        !matches!(self, Int | Hex | Fd | DirFd | Mode | Named(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Param {
    pub name: &'static str,
    /// The name and its aliases, with a slash between them.
    names: &'static str,
    pub width: Width,
    pub kind: Kind,
}

impl Param {
    fn from_table(entry: &'static str) -> Self {
        let (names, form) = entry.split_once(':').unwrap_or((entry, ""));
        let (form, set) = form.split_once('.').unwrap_or((form, ""));
        let integer = match set {
            "" => Kind::Int,
            _ => Kind::Named(Constants::set(set)),
        };
        let (width, kind) = match form {
            "i32" => (Width::I32, integer),
            "u32" => (Width::U32, integer),
            "i64" => (Width::I64, integer),
            "u64" => (Width::U64, integer),
            "fd" => (Width::I32, Kind::Fd),
            "ufd" => (Width::U32, Kind::Fd),
            "dirfd" => (Width::I32, Kind::DirFd),
            "mode" => (Width::U16, Kind::Mode),
            "hex" => (Width::U64, Kind::Hex),
            "path" => (Width::U64, Kind::Path),
            "str" => (Width::U64, Kind::Str),
            "strs" => (Width::U64, Kind::StrArray),
            "" => (Width::U64, Kind::Pointer),
            _ => {
                let (form, len) = form.split_at(form.len() - 1);
                let kind = match (form, len.parse()) {
                    ("in", Ok(len)) => Kind::In { len },
                    ("out", Ok(len)) => Kind::Out { len },
                    ("sa", Ok(len)) => Kind::SockAddr { len },
                    _ => panic!("the table's {entry} has no known type"),
                };
                (Width::U64, kind)
            }
        };
        Self {
            name: names.split_once('/').map_or(names, |(name, _)| name),
            names,
            width,
            kind,
        }
    }

    /// The name, then the others that a policy may use.
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.names.split('/')
    }

    pub fn constants(&self) -> Option<&'static Constants> {
        match self.kind {
            Kind::Named(constants) => Some(constants),
            Kind::DirFd => Some(Constants::set("DIRECTORY")),
            Kind::Mode => Some(Constants::set("MODE")),
            _ => None,
        }
    }

    /// What the kernel makes of `register`.
    pub fn value(&self, register: u64) -> i128 {
        match self.width {
            Width::I32 => (register as u32).cast_signed().into(),
            Width::I64 => register.cast_signed().into(),
            unsigned => (register & unsigned.mask()).into(),
        }
    }

    /// `register` as a programmer would write it. [`Call::show_arg`] knows more.
    pub fn show(&self, register: u64) -> String {
        self.show_as(register, "")
    }

    fn show_as(&self, register: u64, prefix: &str) -> String {
        let (mask, value) = (self.width.mask(), self.value(register));
        let bits = register & mask;
        let named = || self.constants()?.show(bits, mask, prefix);
        match self.kind {
            Kind::Int => value.to_string(),
            Kind::Fd => (bits as u32).cast_signed().to_string(),
            Kind::Named(_) if value > 0xff => named().unwrap_or_else(|| format!("{bits:#x}")),
            Kind::Named(_) | Kind::DirFd => named().unwrap_or_else(|| value.to_string()),
            Kind::Mode | Kind::Hex if bits == 0 => "0".to_owned(),
            Kind::Mode => format!("0{bits:o}"),
            _ if bits == 0 => "NULL".to_owned(),
            _ => format!("{bits:#x}"),
        }
    }
}

impl Call {
    /// Empty too for the calls that Linux numbers and does not have.
    pub fn params(self) -> &'static [Param] {
        static PARAMS: [OnceLock<Vec<Param>>; TABLE_SIZE] = [const { OnceLock::new() }; TABLE_SIZE];
        PARAMS[self.number()].get_or_init(|| {
            let mut rows = TABLE.lines().map(|line| line.split(' '));
            let row = rows.find_map(|mut row| (row.next() == Some(self.name())).then_some(row));
            let row = row.expect("the table has every call");
            row.map(Param::from_table).collect()
        })
    }

    /// The index of the argument that a policy calls `name`, in either case.
    pub fn param_index(self, name: &str) -> Option<usize> {
        let name = name.to_ascii_lowercase();
        let mut params = self.params().iter().enumerate();
        params.position(|(i, p)| p.names().any(|known| known == name) || name == format!("arg{i}"))
    }

    /// Like [`Param::show`], also for an argument whose meaning depends on another.
    pub fn show_arg(self, index: usize, args: &[u64; 6]) -> String {
        let int = |index: usize| (args[index] as u32).cast_signed();
        let prefix = match (self.0, index) {
            (Sysno::socket | Sysno::socketpair, 2) => match int(0) {
                libc::AF_INET | libc::AF_INET6 => "IPPROTO_",
                libc::AF_NETLINK => "NETLINK_",
                _ => NO_CHOICE,
            },
            (Sysno::setsockopt | Sysno::getsockopt, 2) => match int(1) {
                libc::SOL_SOCKET => "SO_",
                libc::SOL_TCP => "TCP_",
                libc::SOL_IP => "IP_",
                libc::SOL_IPV6 => "IPV6_",
                _ => NO_CHOICE,
            },
            _ => "",
        };
        match self.params().get(index) {
            Some(param) => param.show_as(args[index], prefix),
            None => format!("{:#x}", args[index]),
        }
    }
}
