//! The closing lines about what was refused.

/// A program can try addresses without end.
const MAX_ADVICE: usize = 5;
const MORE: &str = "kept the guest from more addresses and ports than these";

#[derive(Default)]
pub struct Advice(pub(super) Vec<String>);

impl Advice {
    /// Returns the line that it has added, if any.
    pub fn note(&mut self, line: String) -> Option<&String> {
        match self.0.len() {
            _ if self.0.contains(&line) => return None,
            ..MAX_ADVICE => self.0.push(line),
            MAX_ADVICE => self.0.push(MORE.into()),
            _ => return None,
        }
        self.0.last()
    }
}
