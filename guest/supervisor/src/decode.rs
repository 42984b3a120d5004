//! A call's arguments, with what they point to.

use std::fmt::{self, Display, Formatter};

use serde::{Serialize, Serializer};
use vmpl_policy::{Call, Kind};

use super::address::Address;
use super::task::{MAX_PATH, Task};
use super::text::{Quoted, as_unicode};

/// Of a buffer.
const MAX_DATA: usize = 64;
/// Of a string that is no path.
const MAX_TEXT: usize = 256;
const MAX_ITEMS: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Of our own making: a number, constants, an address.
    Plain(String),
    Bytes {
        bytes: Vec<u8>,
        is_cut: bool,
    },
    List(Vec<Value>),
}

impl Value {
    fn plain(text: impl Display) -> Self {
        Self::Plain(text.to_string())
    }

    fn string(task: &Task, address: u64, limit: usize) -> Option<Self> {
        let (bytes, is_cut) = task.string(address, limit)?;
        Some(Self::Bytes { bytes, is_cut })
    }

    fn data(task: &Task, address: u64, size: u64) -> Option<Self> {
        let bytes = task.bytes(address, size.min(MAX_DATA as u64) as usize)?;
        let is_cut = size > MAX_DATA as u64;
        Some(Self::Bytes { bytes, is_cut })
    }

    fn list(items: impl Iterator<Item = Option<Self>>) -> Option<Self> {
        let mut items = items.take(MAX_ITEMS + 1).collect::<Option<Vec<_>>>()?;
        if let Some(last) = items.get_mut(MAX_ITEMS) {
            *last = Self::plain("...");
        }
        Some(Self::List(items))
    }

    fn strings(task: &Task, address: u64) -> Option<Self> {
        let pointers = (0..).map(|at| task.words(address.checked_add(8 * at)?));
        let pointers = pointers.take_while(|pointer| *pointer != Some([0]));
        Self::list(pointers.map(|pointer| Self::string(task, pointer?[0], MAX_TEXT)))
    }

    /// The first `total` bytes of `count` iovecs.
    fn buffers(task: &Task, address: u64, count: u64, mut total: u64) -> Option<Self> {
        Self::list((0..count).map(|at| {
            let [base, size] = task.words(address.checked_add(16 * at)?)?;
            let size = size.min(total);
            total -= size;
            Self::data(task, base, size)
        }))
    }

    /// A `msghdr`: the peer, if it names one, and the data.
    fn message(task: &Task, address: u64, total: u64) -> Option<Self> {
        let [name, name_size, buffers, count] = task.words(address)?;
        let peer = Address::read(task, name, name_size).map(Self::plain);
        let data = Self::buffers(task, buffers, count, total)?;
        Some(Self::List(peer.into_iter().chain([data]).collect()))
    }

    /// A register of unknown type, if it points to what looks like text.
    pub fn guess(task: &Task, register: u64) -> Option<Self> {
        let is_text = |byte: &u8| byte.is_ascii_graphic() || b" \t\r\n".contains(byte);
        let (bytes, is_cut) = task.string(register, MAX_DATA)?;
        (bytes.len() > 1 && bytes.iter().all(is_text)).then_some(Self::Bytes { bytes, is_cut })
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(text) => f.write_str(text),
            Self::Bytes { bytes, is_cut } => write!(f, "{}{}", Quoted(bytes), dots(*is_cut)),
            Self::List(items) => write!(f, "[{}]", commas(items)),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Plain(text) => serializer.serialize_str(text),
            Self::Bytes { bytes, is_cut } => {
                serializer.serialize_str(&(as_unicode(bytes) + dots(*is_cut)))
            }
            Self::List(items) => serializer.collect_seq(items),
        }
    }
}

fn dots(is_cut: bool) -> &'static str {
    if is_cut { "..." } else { "" }
}

pub fn commas(items: &[impl Display]) -> String {
    Vec::from_iter(items.iter().map(ToString::to_string)).join(", ")
}

/// A call as the program made it. Memory that cannot be read shows as its address.
#[derive(Clone, PartialEq)]
pub struct Decoded {
    pub call: Call,
    args: [u64; 6],
    values: Vec<Value>,
}

impl Decoded {
    pub fn new(task: &Task, call: Call, args: [u64; 6]) -> Self {
        let value = |at| {
            let plain = || Value::Plain(call.show_arg(at, &args));
            input(task, call, &args, at).unwrap_or_else(plain)
        };
        let values = (0..call.params().len()).map(value).collect();
        Self { call, args, values }
    }

    /// Fills in what Linux has written, for a call that has succeeded with `result`.
    pub fn complete(&mut self, task: &Task, result: u64) {
        for (at, value) in self.values.iter_mut().enumerate() {
            if let Some(written) = output(task, self.call, &self.args, at, result) {
                *value = written;
            }
        }
    }
}

fn input(task: &Task, call: Call, args: &[u64; 6], at: usize) -> Option<Value> {
    let (params, address) = (call.params(), args[at]);
    let size = |at: usize| u64::try_from(params[at].value(args[at])).ok();
    match (params[at].kind, call.name(), at) {
        // The environment is long, and may hold secrets that a log should not.
        (_, "execve", 2) | (_, "execveat", 3) => None,
        (Kind::Path, ..) => Value::string(task, address, MAX_PATH),
        (Kind::Str, ..) => Value::string(task, address, MAX_TEXT),
        (Kind::StrArray, ..) => Value::strings(task, address),
        (Kind::In { len }, ..) => Value::data(task, address, size(len)?),
        (Kind::SockAddr { len }, ..) => Address::read(task, address, size(len)?).map(Value::plain),
        (_, "writev" | "pwritev" | "pwritev2", 1) => {
            Value::buffers(task, address, args[2], u64::MAX)
        }
        (_, "sendmsg", 1) => Value::message(task, address, u64::MAX),
        (_, "nanosleep", 0) | (_, "clock_nanosleep" | "ppoll", 2) => {
            let [seconds, nanoseconds] = task.words(address)?;
            Some(Value::Plain(format!("{seconds}.{nanoseconds:09}s")))
        }
        _ => None,
    }
}

fn output(task: &Task, call: Call, args: &[u64; 6], at: usize, result: u64) -> Option<Value> {
    let address = args[at];
    match (call.params()[at].kind, call.name(), at) {
        (_, "getcwd", 0) => Value::string(task, address, MAX_PATH),
        (_, "getdents" | "getdents64", _) => None,
        (Kind::Out { len }, ..) => Value::data(task, address, result.min(args[len])),
        (_, "readv" | "preadv" | "preadv2", 1) => Value::buffers(task, address, args[2], result),
        (_, "recvmsg", 1) => Value::message(task, address, result),
        (_, "pipe" | "pipe2", 0) | (_, "socketpair", 3) => {
            let [both] = task.words(address)?;
            let ends = [both as u32, (both >> 32) as u32];
            Some(Value::List(ends.map(Value::plain).into()))
        }
        (_, "accept" | "accept4" | "getsockname" | "getpeername", 1) | (_, "recvfrom", 4) => {
            let size = u32::from_le_bytes(task.bytes(args[at + 1], 4)?.try_into().ok()?);
            Address::read(task, address, size.into()).map(Value::plain)
        }
        _ => None,
    }
}

/// As in C.
impl Display for Decoded {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.call, commas(&self.values))
    }
}

/// The arguments by name.
impl Serialize for Decoded {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let names = self.call.params().iter().map(|param| param.name);
        serializer.collect_map(names.zip(&self.values))
    }
}

#[cfg(test)]
mod tests {
    use super::super::task::tests::{address, this_task};
    use super::*;

    fn decode<const N: usize>(name: &str, given: [u64; N]) -> Decoded {
        let args = std::array::from_fn(|at| given.get(at).copied().unwrap_or(0));
        Decoded::new(&this_task(), Call::from_name(name).unwrap(), args)
    }

    #[test]
    fn pointers_are_followed_where_they_can_be() {
        let argv = [address(c"sh"), address(c"a\nb"), 0];
        let exec = decode("execve", [address(c"/bin/sh"), address(&argv), 0]);
        assert_eq!(
            exec.to_string(),
            r#"execve("/bin/sh", ["sh", "a\nb"], NULL)"#
        );
        assert_eq!(decode("chdir", [8]).to_string(), "chdir(0x8)");
        let buffers = [address(b"one"), 3, address(b"two"), 2];
        let write = decode("writev", [1, address(&buffers), 2]);
        assert_eq!(write.to_string(), r#"writev(1, ["one", "tw"], 2)"#);
    }

    #[test]
    fn huge_sizes_show_a_beginning() {
        let write = decode("write", [1, address(&[b'x'; MAX_DATA]), u64::MAX]);
        let shown = format!("\"{}\"...,", "x".repeat(MAX_DATA));
        assert!(write.to_string().contains(&shown), "{write}");
        let argv = [address(c""); 2 * MAX_ITEMS];
        let exec = decode("execve", [0, address(&argv), 0]).to_string();
        assert!(exec.ends_with(r#""", ...], NULL)"#), "{exec}");
    }

    #[test]
    fn a_buffer_that_linux_fills_shows_as_much_as_it_wrote() {
        let mut read = decode("read", [0, address(b"abcdef"), 6]);
        assert!(!read.to_string().contains("ab\""));
        read.complete(&this_task(), 2);
        assert_eq!(read.to_string(), r#"read(0, "ab", 6)"#);
    }
}
