//! `--report`: how the run ended, what it used and was refused, and how well its code was protected.

use std::io::{self, Write};

use serde::Serialize;
use vmpl_abi::device::{PROTECTION_KEYS, PROTECTION_RMP};
use vmpl_policy::ExecuteOnly;

use super::denials::Listing;
use super::json::push_line;
use super::mapper::{CodeFile, Files};
use super::outcome::Outcome;

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    #[serde(flatten)]
    outcome: &'a Outcome,
    #[serde(flatten)]
    denials: Listing<'a>,
    execute_only: &'a str,
    protection: &'a str,
    files: Vec<&'a CodeFile>,
    unlisted_files: u64,
}

pub fn write(
    mut to: impl Write,
    outcome: &Outcome,
    denials: Listing,
    mode: ExecuteOnly,
    reached: u32,
    files: &Files,
) -> io::Result<()> {
    let report = Report {
        version: VERSION,
        outcome,
        denials,
        execute_only: mode.name(),
        protection: match reached {
            PROTECTION_RMP => "rmp",
            PROTECTION_KEYS => "keys",
            _ => "off",
        },
        files: files.listed.values().collect(),
        unlisted_files: files.unlisted,
    };
    let mut text = Vec::new();
    push_line(&mut text, &report);
    to.write_all(&text)
}
