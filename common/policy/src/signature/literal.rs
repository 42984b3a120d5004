//! An argument's value as a policy writes it.

use super::{Constants, Kind, Param};
use crate::error::{advise, quote};

/// An integer as C or TOML writes it, without separators.
pub fn parse_number(text: &str) -> Option<i128> {
    let text = text.to_ascii_lowercase();
    let (sign, text) = text
        .strip_prefix('-')
        .map_or((1, &*text), |rest| (-1, rest));
    let mut prefixes = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)].into_iter();
    let prefixed = prefixes.find_map(|(prefix, radix)| Some((text.strip_prefix(prefix)?, radix)));
    let (digits, radix) = prefixed.filter(|p| !p.0.is_empty()).unwrap_or((text, 10));
    Some(sign * i128::from(u64::from_str_radix(digits, radix).ok()?))
}

impl Param {
    /// The value of numbers and constants with `|` between them. It may not fit.
    pub fn parse(&self, text: &str) -> Result<i128, String> {
        let mut terms = text.split('|').map(str::trim);
        terms.try_fold(0, |value, term| Ok(value | self.term(term)?))
    }

    /// An argument that has no constants of its own takes any: it may belong to a command.
    fn term(&self, term: &str) -> Result<i128, String> {
        if let Some(number) = parse_number(term) {
            return Ok(number);
        }
        let null = || term.eq_ignore_ascii_case("NULL").then_some(("NULL", 0));
        let anywhere = || null().or_else(|| Constants::any(term));
        let found = self
            .constants()
            .map_or_else(anywhere, |own| own.member(term));
        found.map(|member| member.1).ok_or_else(|| {
            let members = match self.constants() {
                Some(own) => Vec::from_iter(own.members()),
                None => Vec::from_iter(Constants::all()),
            };
            let advice = advise(term, members.iter().map(|m| m.0), "give its number");
            match anywhere() {
                Some(_) => format!(
                    "{} is not a value of `{}`; {advice}",
                    quote(term),
                    self.name
                ),
                None => format!("unknown constant {}; {advice}", quote(term)),
            }
        })
    }

    /// The bits of `value`, if it fits with or without a sign: -1 is the usual name of all ones.
    pub fn fit(&self, value: i128) -> Option<u64> {
        let count = 1 << self.width.bits();
        (-count / 2..count)
            .contains(&value)
            .then(|| self.width.cut(value))
    }

    /// In TOML: `shown` if all its bits have names, and else the number.
    pub(crate) fn literal(&self, bits: u64, shown: &str) -> String {
        let value = self.value(bits);
        match self.kind {
            _ if bits == 0 && self.kind.is_pointer() => "0".to_owned(),
            _ if shown.contains("|0x") => hex(bits),
            _ if shown.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') => {
                format!("\"{shown}\"")
            }
            Kind::Mode => format!("{bits:#o}"),
            _ if value <= 0xffff => value.to_string(),
            _ => hex(bits),
        }
    }

    /// In TOML, for a mask.
    pub(crate) fn bits_literal(&self, bits: u64) -> String {
        match self.kind {
            Kind::Mode => format!("{bits:#o}"),
            Kind::Named(constants) if bits != 0 => {
                let names = constants.show_flags(bits, self.width.mask());
                names.map_or_else(|| hex(bits), |names| format!("\"{names}\""))
            }
            _ => hex(bits),
        }
    }
}

/// TOML's integers are signed.
fn hex(bits: u64) -> String {
    match i64::try_from(bits) {
        Ok(_) => format!("{bits:#x}"),
        Err(_) => format!("\"{bits:#x}\""),
    }
}
