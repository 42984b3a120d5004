//! Guesses from one run whether a new file will have another name in the next.
//!
//! A wrong yes opens the file's directory, and a wrong no earns a refusal with advice. So a name
//! counts as fixed unless something speaks against it.

/// What the run did with the name.
#[derive(Clone, Copy, Default)]
pub struct History {
    /// It was made as `mkstemp` makes one.
    pub is_private: bool,
    /// It was made, and later removed or renamed.
    pub is_transient: bool,
}

pub fn varies(name: &str, history: History) -> bool {
    let numbers = || name.split(|c: char| !c.is_ascii_digit()).map(str::len);
    let has_time = numbers().any(|digits| digits >= 6)
        || Vec::from_iter(numbers())
            .windows(3)
            .any(|it| it == [4, 2, 2]);
    let mut words = name.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let is_scrambled = words.any(|word| {
        let is_odd = |c: char| c.is_ascii_uppercase() || history.is_private && c.is_ascii_digit();
        word.len() >= 6 && (word[1..].contains(is_odd) || word.starts_with("tmp"))
    });
    has_time
        || match (history.is_private, history.is_transient) {
            _ if name.ends_with("lock") => false,
            (true, true) => true,
            (true, false) => is_scrambled,
            // It may have a process's id.
            (false, true) => is_scrambled || has_own_number(name),
            (false, false) => false,
        }
}

/// Unlike the numbers in `sha256.o` and `db.sqlite3-journal`.
fn has_own_number(name: &str) -> bool {
    let mut words = name.split(|c: char| !c.is_ascii_alphanumeric());
    words.any(|word| word.trim_start_matches("tmp").parse::<u32>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_fixed_unless_it_looks_made_up() {
        for (name, is_private, is_transient, expected) in [
            ("sha256.o", false, false, false),
            ("MyFooBar.class", false, false, false),
            ("app-1.2.30.tgz", false, false, false),
            ("out.tmp", false, true, false),
            ("db.sqlite3-journal", false, true, false),
            ("index.lock", true, true, false),
            (".gnupg", true, false, false),
            ("sedqwerty", true, true, true),
            ("tmp.Xk29Lm", true, false, true),
            (".tmpaBcdef", false, true, true),
            ("out.7", false, true, true),
            ("run-2027-01-31.log", false, false, true),
            ("core.1798846705", false, false, true),
        ] {
            let history = History {
                is_private,
                is_transient,
            };
            assert_eq!(varies(name, history), expected, "{name}");
        }
    }
}
