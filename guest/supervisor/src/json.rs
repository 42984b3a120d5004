//! The JSON of the log, the report and the learned entries.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use vmpl_policy::Escaped;

/// Adds `value` to `text`, as one line.
pub fn push_line(text: &mut Vec<u8>, value: &impl Serialize) {
    let written = value.serialize(&mut Serializer::with_formatter(&mut *text, Cautious));
    written.expect("it is plain data");
    text.push(b'\n');
}

/// JSON leaves some control characters alone, and the program chooses the names of its files.
struct Cautious;

impl Formatter for Cautious {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        to: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.bytes().all(|byte| byte < 0x7f) {
            return to.write_all(text.as_bytes());
        }
        write!(to, "{}", Escaped(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_character_is_written_and_none_is_lost() {
        let name = "a\n\u{1b}[2J\u{7f}\u{9b}\u{2028}\u{202e}\"\\é";
        let mut text = Vec::new();
        push_line(&mut text, &name);
        assert_eq!(
            String::from_utf8_lossy(&text).trim_end(),
            r#""a\n\u001b[2J\u007f\u009b\u2028\u202e\"\\é""#
        );
        assert_eq!(serde_json::from_slice::<String>(&text).unwrap(), name);
    }
}
