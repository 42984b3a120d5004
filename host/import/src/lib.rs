//! Turns other sandboxes' syscall filters into policies.
//!
//! An import is exact, or says in a note how it differs, or fails.

#![forbid(unsafe_code)]

mod compare;
mod draft;
mod minijail;
mod oci;
mod systemd;
mod write;

use std::fmt;

use vmpl_policy::Source;

pub use minijail::minijail;
pub use oci::oci;
pub use systemd::systemd;

#[derive(Debug)]
pub struct Import {
    /// A valid policy, with the notes as comments.
    pub text: String,
    /// Each change of meaning, on one line.
    pub notes: Vec<String>,
}

/// One line that names the file, and the place in it if there is one.
#[derive(Debug)]
pub struct Error(String);

impl Error {
    fn at(place: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self(printable(&format!("{place}: {message}")))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// Spells out what could end a comment, command a terminal, or hide or reorder the text around it.
fn printable(text: &str) -> String {
    let shown = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(shown).collect()
}

fn text(source: &Source) -> &str {
    source.text.strip_prefix('\u{feff}').unwrap_or(&source.text)
}

/// The lines that are neither blank nor comments, each with its number, joined where they continue.
/// `code` gives what counts of a line and whether the next continues it, or `None` for a comment.
fn logical_lines(
    source: &Source,
    code: fn(&str) -> Option<(&str, bool)>,
) -> Result<Vec<(usize, String)>, Error> {
    let mut lines: Vec<(usize, String)> = Vec::new();
    let mut continued = false;
    for (number, line) in (1..).zip(text(source).lines()) {
        if line.trim().contains('\r') {
            let message = "a line ends in a bare carriage return; save the file with LF or CRLF";
            return Err(Error::at(format!("{}:{number}", source.name), message));
        }
        let Some((part, continues)) = code(line) else {
            continue;
        };
        match lines.last_mut() {
            Some((_, whole)) if continued => whole.extend([" ", part]),
            _ => lines.push((number, part.to_owned())),
        }
        continued = continues;
    }
    lines.retain(|(_, line)| !line.trim().is_empty());
    Ok(lines)
}
