//! The syscalls that format version 1 knows: those of Linux 6.12 on x86-64.

use std::fmt;
use std::ops::BitOrAssign;

use syscalls::x86_64::Sysno;

/// Later calls stay unknown, so that `default = "allow"` never admits one that has had no review
/// against the guards.
const LAST: Sysno = Sysno::mseal;

/// One more than the highest number.
pub(crate) const TABLE_SIZE: usize = LAST as usize + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call(pub(crate) Sysno);

impl Call {
    pub const CLOSE: Self = Self(Sysno::close);

    /// Linux 6.12 has a gap in its numbers, which later versions have begun to fill.
    pub fn from_number(number: usize) -> Option<Self> {
        let known = number <= Sysno::uretprobe as usize
            || (Sysno::pidfd_send_signal as usize..TABLE_SIZE).contains(&number);
        Sysno::new(number).filter(|_| known).map(Self)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        let call: Sysno = name.parse().ok()?;
        Self::from_number(call as usize)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..TABLE_SIZE).filter_map(Self::from_number)
    }

    pub fn number(self) -> usize {
        self.0 as usize
    }

    pub fn name(self) -> &'static str {
        self.0.name()
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The table that a call's number is from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Abi {
    Native,
    /// With the call, if it has the same number in both.
    X32(Option<Call>),
}

impl Abi {
    pub fn of(number: u32) -> Self {
        const X32_SYSCALL_BIT: u32 = 1 << 30;
        const X32_CALLS: u32 = 548;
        match number ^ X32_SYSCALL_BIT {
            number @ ..X32_CALLS => Self::X32(Call::from_number(number as usize)),
            _ => Self::Native,
        }
    }
}

/// A bit for each call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CallSet([u64; TABLE_SIZE.div_ceil(64)]);

impl CallSet {
    pub fn insert(&mut self, call: Call) {
        self.0[call.number() / 64] |= 1 << (call.number() % 64);
    }

    pub fn contains(&self, call: Call) -> bool {
        self.0[call.number() / 64] & 1 << (call.number() % 64) != 0
    }

    pub fn iter(&self) -> impl Iterator<Item = Call> {
        let words = self
            .0
            .into_iter()
            .enumerate()
            .filter(|&(_, word)| word != 0);
        let numbers = words.flat_map(|(index, word)| {
            (0..64)
                .filter(move |bit| word >> bit & 1 == 1)
                .map(move |bit| index * 64 + bit)
        });
        numbers.filter_map(Call::from_number)
    }
}

impl BitOrAssign for CallSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(a, b)| *a |= b);
    }
}

impl FromIterator<Call> for CallSet {
    fn from_iter<I: IntoIterator<Item = Call>>(calls: I) -> Self {
        let mut set = Self::default();
        calls.into_iter().for_each(|call| set.insert(call));
        set
    }
}
