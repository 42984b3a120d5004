//! What the monitor tells user space, in `setup_data` records of Linux's boot protocol.
//!
//! Any user can read them, and nobody can change them. A new layout gets a new type.

/// It has a directory for each record, with the files `type` and `data`.
pub const RECORDS: &str = "/sys/kernel/boot_params/setup_data";

/// The text of the policy that binds every sandbox. Absent if the image has none.
pub const RECORD_POLICY: u32 = 0x564d_0001;
/// A [`MaskResults`]. It is always there.
pub const RECORD_MASKS: u32 = 0x564d_0002;

/// What RMPADJUST returned at VMPL0 for each permission mask. Zero is success.
pub type MaskResults = [u32; 16];

pub const MAX_POLICY_SIZE: u64 = 1 << 20;

/// The last value of `key` in a kernel command line. A word without `=` has an empty one.
pub fn parameter<'a>(command_line: &'a str, key: &str) -> Option<&'a str> {
    let words = command_line.split_whitespace();
    let pairs = (words.take_while(|&word| word != "--"))
        .map(|word| word.split_once('=').unwrap_or((word, "")));
    Some(pairs.filter(|pair| pair.0 == key).last()?.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parameter_is_a_whole_word_before_those_of_init() {
        let line = "root=a rdinit=/init rw root=b=c -- init=x";
        let values = ["root", "rw", "init"].map(|key| parameter(line, key));
        assert_eq!(values, [Some("b=c"), Some(""), None]);
    }
}
