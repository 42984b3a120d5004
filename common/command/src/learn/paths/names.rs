//! Guesses from one run whether a new file will have another name in the next.
//!
//! A wrong yes opens other names, and a wrong no earns a refusal with advice. So a name counts as
//! fixed unless something speaks against it.

use std::ops::Range;

/// `mkstemp` and its like fill so many places at least,
const RANDOM: usize = 6;
/// Python's fills so many, and uses no capitals,
const RANDOM_IN_PYTHON: usize = 8;
/// and the command `mktemp` fills so many.
const RANDOM_AT_MOST: usize = 10;

/// What the run did with the name.
#[derive(Clone, Copy, Default)]
pub struct History {
    /// It was made as `mkstemp` makes one.
    pub is_private: bool,
    /// It was made, and later removed or renamed.
    pub is_transient: bool,
}

/// The start that the next run's name will share, if the rest will differ.
pub fn fixed_start(name: &str, history: History) -> Option<&str> {
    let words = words(name);
    let numbers = Vec::from_iter(name.split(|c: char| !c.is_ascii_digit()).map(str::len));
    let has_time =
        numbers.iter().any(|&it| it >= 6) || numbers.windows(3).any(|it| it == [4, 2, 2]);
    // It may be a process's id, unlike the numbers in `sha256.o` and `db.sqlite3-journal`.
    let is_number = |it: &Range<usize>| {
        name[it.clone()]
            .trim_start_matches("tmp")
            .parse::<u32>()
            .is_ok()
    };
    let is_random = |it: &Range<usize>| {
        let (word, is_last) = (&name[it.clone()], it.end == name.len());
        let is_odd = |c: char| {
            c.is_ascii_uppercase() || c.is_ascii_digit() && (history.is_private || is_last)
        };
        let is_sure = history.is_private && history.is_transient;
        word.len() >= RANDOM && (is_sure || word[1..].contains(is_odd) || word.starts_with("tmp"))
    };
    let may_be_random = (history.is_private || history.is_transient) && !name.ends_with("lock");
    let random = words.iter().rfind(|it| may_be_random && is_random(it));
    let has_number = has_time || history.is_transient && words.iter().any(is_number);
    let number = name
        .find(|c: char| c.is_ascii_digit())
        .filter(|_| has_number);
    let end = random
        .map(|word| random_from(name, word))
        .into_iter()
        .chain(number)
        .min()?;
    Some(&name[..end])
}

fn words(name: &str) -> Vec<Range<usize>> {
    let mut start = 0;
    let words = name
        .as_bytes()
        .split(|&it| !it.is_ascii_alphanumeric() && it != b'_');
    let ranges = words.map(|word| {
        let range = start..start + word.len();
        start = range.end + 1;
        range
    });
    ranges.filter(|it| !it.is_empty()).collect()
}

fn random_from(name: &str, word: &Range<usize>) -> usize {
    let text = &name[word.clone()];
    match text.contains(|c: char| c.is_ascii_uppercase()) {
        _ if text.starts_with("tmp") => word.start + "tmp".len(),
        _ if word.start > 0 && text.len() <= RANDOM_AT_MOST => word.start,
        true => word.end - RANDOM,
        false => word.end - RANDOM_IN_PYTHON.min(text.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_fixed_unless_it_looks_made_up() {
        for (name, is_private, is_transient, expected) in [
            ("sha256.o", false, true, None),
            ("MyFooBar.class", false, false, None),
            ("app-1.2.30.tgz", false, false, None),
            ("out.tmp", false, true, None),
            ("db.sqlite3-journal", false, true, None),
            ("index.lock", true, true, None),
            (".gnupg", true, false, None),
            ("sedAb12Cd", true, true, Some("sed")),
            ("é.aXk29Lm012", true, false, Some("é.")),
            (".tmpaBcdef", false, true, Some(".tmp")),
            ("targetdL8ufC", false, true, Some("target")),
            ("target9whs41", false, true, Some("targ")),
            (
                "pytest-cache-files-qwertyui",
                true,
                true,
                Some("pytest-cache-files-"),
            ),
            ("out.7", false, true, Some("out.")),
            ("run-2027-01-31.log", false, false, Some("run-")),
            ("1798846705", false, false, Some("")),
        ] {
            let history = History {
                is_private,
                is_transient,
            };
            assert_eq!(fixed_start(name, history), expected, "{name}");
        }
    }
}
