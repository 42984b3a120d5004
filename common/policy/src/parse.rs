//! From TOML to a checked policy.

use toml::de::DeTable;

use crate::error::{Lines, Mistake};
use crate::source::{MAX_SIZE, TOO_LARGE};
use crate::value::{Result, Table};
use crate::{Error, Policy, code, enclave, files, limits, net, syscalls_section};

pub(crate) fn policy(text: &str, name: &str) -> std::result::Result<Policy, Error> {
    if text.len() > MAX_SIZE {
        return Err(Error::invalid(name, None, TOO_LARGE.to_owned()));
    }
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let lines = Lines::new(text);
    DeTable::parse(text)
        .map_err(|error| syntax_mistake(&error, text))
        .and_then(|root| document(Table(root.get_ref()), name, &lines))
        .map_err(|m| Error::invalid(name, Some(lines.position(m.offset)), m.message))
}

fn syntax_mistake(error: &toml::de::Error, text: &str) -> Mistake {
    let offset = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
    let start = text[..offset].rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let code = line.split('#').next().unwrap_or_default();
    let message = if line.contains('\r') {
        "a line ends in a bare carriage return; save the file with LF or CRLF".to_owned()
    } else if code.contains(['“', '”', '‘', '’']) {
        "these are typographic quotes; use \" or '".to_owned()
    } else if let Some(odd) = code.chars().find(|c| !c.is_ascii()) {
        format!("not valid TOML; the line holds U+{:04X}", u32::from(odd))
    } else {
        format!("not valid TOML: {}", error.message())
    };
    Mistake { offset, message }
}

fn document(root: Table, name: &str, lines: &Lines) -> Result<Policy> {
    // First, because another version may have other keys.
    if let Some(version) = root.get("version") {
        match version.integer() {
            Some(1) => {}
            Some(other) => return Err(version.unsupported(&format!("format version {other}"))),
            None => return Err(version.expected("the integer 1")),
        }
    }
    let keys = [
        "version", "syscalls", "files", "net", "code", "limits", "speed", "enclave",
    ];
    let [version, syscalls, files, net, code, limits, speed, enclave] =
        root.fields("at the top level", keys)?;
    if version.is_none() {
        let message = "the format version is missing; begin the file with `version = 1`".to_owned();
        return Err(Mistake { offset: 0, message });
    }
    let mut policy = Policy {
        name: name.to_owned(),
        image: None,
        own_syscalls: syscalls
            .map(|s| syscalls_section::read(s, lines))
            .transpose()?,
        files: files.map(|s| files::section(s, lines)).transpose()?,
        net: net.map(net::section).transpose()?,
        code: code.map(code::section).transpose()?.unwrap_or_default(),
        limits: limits.map(limits::limits).transpose()?.unwrap_or_default(),
        speed: speed.map(limits::speed).transpose()?.unwrap_or_default(),
        enclave: enclave.map(|s| enclave::section(s, lines)).transpose()?,
    };
    if policy.enclave.is_some() {
        enclave::reconcile(&mut policy, files, code)?;
    }
    match syscalls {
        // Each rule that allows a call with closures gets its own copy of them.
        Some(section) if policy.compile().len() > vmpl_filter::MAX_SIZE => Err(section.mistake(
            "these rules compile to more than 2 MiB, the limit; merge those that differ in one value",
        )),
        _ => Ok(policy),
    }
}
