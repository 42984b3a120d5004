//! One line of a policy. The grammar is that of minijail0(5) and of Minijail's policy compiler.

use vmpl_filter::Action;
use vmpl_policy::{Call, Constants, parse_number, quote};

use crate::compare::{Comparison, Relation};
use crate::draft::denial;

const MAX_NESTING: usize = 16;

/// Longer ones first, where they begin alike.
const RELATIONS: [(&str, Relation); 8] = [
    ("==", Relation::Equal),
    ("!=", Relation::NotEqual),
    ("<=", Relation::AtMost),
    (">=", Relation::AtLeast),
    ("<", Relation::Less),
    (">", Relation::Greater),
    ("&", Relation::AnyBits),
    ("in", Relation::OnlyBits),
];

/// `TEST`, `TEST; ACTION` or `ACTION`.
pub(super) struct Filter {
    /// One of the lists must hold whole. Without a test, there are none.
    pub test: Vec<Vec<Comparison>>,
    pub action: Action,
    /// It is `TEST; return…` outside braces, which Minijail's two parsers read in opposite ways.
    pub two_readings: bool,
}

/// The names before a line's colon, but for those that `[arch=…]` gives to other machines.
pub(super) fn names(text: &str) -> Result<Vec<&str>, String> {
    let (mut rest, listed) = in_braces(text)?;
    let mut names = Vec::new();
    loop {
        let name;
        (name, rest) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        let mut ours = true;
        if take(&mut rest, '[') {
            let metadata;
            (metadata, rest) = rest.split_once(']').ok_or("a `]` is missing")?;
            ours = is_for_x86_64(metadata)?;
        }
        let name = name.trim();
        if name.contains('@') {
            return Err(format!(
                "the group {} is defined outside the policy; list its calls",
                quote(name)
            ));
        }
        let numbered = name.parse().ok().and_then(Call::from_number);
        names.extend(ours.then_some(numbered.map_or(name, |call| call.name())));
        if rest.trim().is_empty() {
            return Ok(names);
        }
        if !(listed && take(&mut rest, ',')) {
            return Err(format!(
                "expected a call or a list like `{{read, write}}`, not {}",
                quote(text.trim())
            ));
        }
    }
}

fn is_for_x86_64(metadata: &str) -> Result<bool, String> {
    match metadata.split_once('=') {
        Some((key, arches)) if key.trim() == "arch" && !arches.contains([';', '=']) => {
            Ok(arches.split(',').any(|arch| arch.trim() == "x86_64"))
        }
        _ => Err(format!(
            "expected `[arch=x86_64]` or the like, not {}",
            quote(metadata)
        )),
    }
}

/// What follows a line's colon.
pub(super) fn filters(text: &str) -> Result<Vec<Filter>, String> {
    match in_braces(text)? {
        (list, true) => list.split(',').map(|one| filter(one, true)).collect(),
        (one, false) => Ok(vec![filter(one, false)?]),
    }
}

/// The text without its braces, and whether it had them.
fn in_braces(text: &str) -> Result<(&str, bool), String> {
    let unclosed = || format!("a `}}` is missing at the end of {}", quote(text.trim()));
    match text.trim().strip_prefix('{') {
        Some(rest) => Ok((rest.strip_suffix('}').ok_or_else(unclosed)?, true)),
        None => Ok((text, false)),
    }
}

fn filter(text: &str, listed: bool) -> Result<Filter, String> {
    let text = text.trim();
    let (test, then) = match text.split_once(';') {
        Some((test, then)) => (Some(test), then.trim()),
        None if text.starts_with("arg") => (Some(text), "allow"),
        None => (None, text),
    };
    let all = |clause: &str| clause.split("&&").map(comparison).collect();
    let clauses = test.iter().flat_map(|test| test.split("||"));
    Ok(Filter {
        test: clauses.map(all).collect::<Result<_, _>>()?,
        action: action(then)?,
        two_readings: !listed && test.is_some() && then.starts_with("return"),
    })
}

pub(super) fn action(text: &str) -> Result<Action, String> {
    match Vec::from_iter(text.split_whitespace())[..] {
        ["1" | "allow"] => Ok(Action::Allow),
        ["log"] => Ok(Action::Log),
        ["return" | "kill" | "kill-process" | "kill-thread"] => Ok(Action::Kill),
        ["return", errno] => match parse_number(errno) {
            Some(number) => denial(&number.to_string()),
            None => denial(errno),
        },
        [action @ ("trap" | "trace" | "user-notify")] => Err(format!(
            "`{action}` cannot be imported, as a policy has nothing like it; use an errno or `kill`"
        )),
        _ => Err(format!(
            "{} cannot be imported; expected `1`, `return ERRNO` or a test like `arg0 == 1`",
            quote(text)
        )),
    }
}

fn comparison(atom: &str) -> Result<Comparison, String> {
    let malformed = || {
        format!(
            "expected a test like `arg0 == 1`, not {}",
            quote(atom.trim())
        )
    };
    let rest = atom.trim().strip_prefix("arg").ok_or_else(malformed)?;
    let (index, rest) = rest.split_at_checked(1).ok_or_else(malformed)?;
    let mut relations = RELATIONS.into_iter();
    let found = relations.find_map(|(sign, r)| Some((r, rest.trim_start().strip_prefix(sign)?)));
    let (relation, mut rest) = found.ok_or_else(malformed)?;
    let value = expression(&mut rest, 0)?;
    match index.parse() {
        Ok(index) if rest.is_empty() => Ok(Comparison {
            index,
            relation,
            value,
        }),
        _ => Err(malformed()),
    }
}

/// Takes terms with `|` between them from the start of `rest`.
fn expression(rest: &mut &str, depth: usize) -> Result<u64, String> {
    let mut value = term(rest, depth)?;
    while take(rest, '|') {
        value |= term(rest, depth)?;
    }
    Ok(value)
}

fn term(rest: &mut &str, depth: usize) -> Result<u64, String> {
    if depth > MAX_NESTING {
        return Err("this value is nested too deeply".to_owned());
    }
    if take(rest, '~') {
        return Ok(!term(rest, depth + 1)?);
    }
    if take(rest, '(') {
        let value = expression(rest, depth + 1)?;
        return take(rest, ')')
            .then_some(value)
            .ok_or_else(|| "a `)` is missing".to_owned());
    }
    let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-');
    let word;
    (word, *rest) = rest.split_at(end.unwrap_or(rest.len()));
    let named = || Some(Constants::any(word).filter(|c| c.0 == word)?.1);
    let value = parse_number(word).or_else(named);
    let value =
        value.ok_or_else(|| format!("unknown constant {}; give its number", quote(word)))?;
    Ok(value.cast_unsigned() as u64)
}

/// Skips blanks, and then `sign` if it is next.
fn take(rest: &mut &str, sign: char) -> bool {
    *rest = rest.trim_start();
    rest.strip_prefix(sign)
        .inspect(|after| *rest = after)
        .is_some()
}
