//! Shows bytes that the program chose, so that they can forge no line and drive no terminal.

use std::fmt::{self, Display, Formatter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use vmpl_policy::Escaped;

/// In quotes, with C's escapes for all but printable ASCII.
pub struct Quoted<'a>(pub &'a [u8]);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.iter().try_for_each(|&byte| match byte {
            b'\'' => f.write_char('\''),
            _ => byte.escape_ascii().fmt(f),
        })?;
        f.write_char('"')
    }
}

/// A path within a sentence.
pub fn show_path(path: &Path) -> impl Display {
    fmt::from_fn(|f| {
        let mut chunks = path.as_os_str().as_bytes().utf8_chunks();
        chunks
            .try_for_each(|it| write!(f, "{}{}", Escaped(it.valid()), it.invalid().escape_ascii()))
    })
}

/// For JSON, which escapes the rest: `\xNN` for what is not UTF-8, and so `\\` for a backslash.
pub fn as_unicode(bytes: &[u8]) -> String {
    let chunks = bytes.utf8_chunks();
    let chunks = chunks.map(|it| (it.valid().replace('\\', r"\\"), it.invalid().escape_ascii()));
    chunks.map(|(good, bad)| format!("{good}{bad}")).collect()
}

pub fn path_as_unicode(path: &Path) -> String {
    as_unicode(path.as_os_str().as_bytes())
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    #[test]
    fn hostile_bytes_are_escaped_and_none_is_lost() {
        let bytes = b"'\"\\\n\x1b\xc2\x9b\xc3\xa9\xff";
        let quoted = r#""'\"\\\n\x1b\xc2\x9b\xc3\xa9\xff""#;
        assert_eq!(Quoted(bytes).to_string(), quoted);
        let path = show_path(OsStr::from_bytes(bytes).as_ref()).to_string();
        assert_eq!(path, r#"'\"\\\u000a\u001b\u009bé\xff"#);
        assert_eq!(as_unicode(bytes), "'\"\\\\\n\u{1b}\u{9b}é\\xff");
    }
}
