//! Values by name, and names by value.

use super::headers::{self, DEFINES, Define};
use super::sets::SETS;

/// A prefix that no name has.
pub(super) const NO_CHOICE: &str = "?";

pub(super) type Named = (&'static str, i128);

/// The names for an argument's values: a choice in some of its bits, and flags in the others.
#[derive(Debug, PartialEq, Eq)]
pub struct Constants {
    pub(super) name: &'static str,
    /// The bits that hold the choice.
    pub(super) field: u64,
    pub(super) choices: &'static [Named],
    pub(super) flags: &'static [Named],
    /// Beside those usual names, it has every name in Linux's headers that begins with one of these.
    pub(super) prefixes: &'static [&'static str],
}

impl Constants {
    pub(super) fn set(name: &str) -> &'static Self {
        let set = SETS.iter().find(|set| set.name == name);
        set.expect("the table names only sets that exist")
    }

    /// Every name that has a value. Some come more than once.
    pub fn all() -> impl Iterator<Item = Named> {
        let defined = DEFINES.iter().map(|define| define.named);
        SETS.iter().flat_map(Self::usual).chain(defined)
    }

    /// One of [`Self::all`], by its name in either case.
    pub fn any(name: &str) -> Option<Named> {
        let mut usual = SETS.iter().flat_map(Self::usual);
        let usual = usual.find(|member| member.0.eq_ignore_ascii_case(name));
        usual.or_else(|| Some(headers::find(name)?.named))
    }

    pub fn members(&self) -> impl Iterator<Item = Named> {
        self.usual().chain(self.defined())
    }

    /// One of [`Self::members`], by its name in either case.
    pub fn member(&self, name: &str) -> Option<Named> {
        let usual = self.usual().find(|m| m.0.eq_ignore_ascii_case(name));
        usual.or_else(|| Some(headers::find(name).filter(|d| self.has(d))?.named))
    }

    fn usual(&self) -> impl Iterator<Item = Named> + use<> {
        self.choices.iter().chain(self.flags).copied()
    }

    fn defined(&self) -> impl Iterator<Item = Named> {
        DEFINES.iter().filter(|d| self.has(d)).map(|d| d.named)
    }

    fn has(&self, define: &Define) -> bool {
        // Requests have no prefix in common.
        define.is_ioctl && self.name == "IOCTL"
            || !define.is_ioctl && self.prefixes.iter().any(|p| define.named.0.starts_with(p))
    }

    /// The headers' name for a whole argument, if they have just one. Drivers share numbers, and the
    /// names of a command's own values begin like those of the commands.
    fn only_name(&self, bits: u64, prefix: &str) -> Option<&'static str> {
        if self.field != u64::MAX || self.prefixes.is_empty() || prefix == NO_CHOICE {
            return None;
        }
        let equal = DEFINES.iter().filter(|d| d.named.1 == bits.into());
        let mut names = equal.filter(|d| self.has(d) && d.named.0.starts_with(prefix));
        let first = names.next()?;
        names.next().is_none().then_some(first.named.0)
    }

    /// Like `show`, but with no name for the choice.
    pub(super) fn show_flags(&self, bits: u64, width: u64) -> Option<String> {
        self.show(bits, width, NO_CHOICE)
    }

    /// `bits`, of an argument with the bits `width`, with a choice that begins with `prefix`. What
    /// has no name comes last, as a number. `None` if nothing has one.
    pub(super) fn show(&self, bits: u64, width: u64, prefix: &str) -> Option<String> {
        let cut = |&(name, value): &Named| (name, value.cast_unsigned() as u64 & width);
        let mut names = Vec::new();
        let mut rest = bits;
        let mut choices = self.choices.iter().map(cut);
        let chosen = choices.find(|c| c.1 == bits & self.field && c.0.starts_with(prefix));
        let chosen = chosen.or_else(|| Some((self.only_name(bits, prefix)?, bits)));
        if let Some((name, value)) = chosen {
            names.push(name);
            rest &= !value;
        }
        for (name, flag) in self.flags.iter().map(cut) {
            let set = if flag == 0 {
                bits == 0
            } else {
                rest & flag == flag
            };
            if set && flag & self.field == 0 {
                names.push(name);
                rest &= !flag;
            }
        }
        let names = Some(names.join("|")).filter(|names| !names.is_empty())?;
        Some(match rest {
            0 => names,
            _ => format!("{names}|{rest:#x}"),
        })
    }
}
