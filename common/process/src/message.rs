//! What we ourselves say to the user.

use std::fmt::Display;
use std::io::{self, Write};

use vmpl_files::blocking::Blocking;
use vmpl_policy::Escaped;

/// Writes one line in one piece. Nobody may be reading, and that is no failure.
pub fn say(message: impl Display) {
    let _ = Blocking(io::stderr()).write_all(format!("vmpl: {}\n", inert(message)).as_bytes());
}

/// Writes a command's result. A reader that has had enough is no failure.
pub fn print(text: impl AsRef<[u8]>) -> io::Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(io::Error::other(format!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Messages quote paths and command names, which must forge no line and drive no terminal.
pub fn inert(message: impl Display) -> String {
    let show = |c: char| match c {
        '"' | '\\' => c.to_string(),
        _ => Escaped(c.encode_utf8(&mut [0; 4])).to_string(),
    };
    message.to_string().chars().map(show).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_could_mislead_is_escaped() {
        let shown = inert("\"é\\\u{1b}[2J\n\u{9b}\u{202e}");
        assert_eq!(shown, r#""é\\u001b[2J\u000a\u009b\u202e"#);
        assert_eq!(inert(&shown), shown);
    }
}
