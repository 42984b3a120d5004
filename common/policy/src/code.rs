//! The `[code]` section.

use std::fmt::{self, Display, Formatter, Write};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::value::{Result, Value};

const MAX_EXCEPTIONS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Code {
    pub execute_only: ExecuteOnly,
    /// The file asks for it, and does not merely get the default.
    pub is_named: bool,
    /// Refuse to start where only protection keys guard the code.
    pub require_rmp: bool,
    pub readable: Vec<Readable>,
    /// The program may execute memory that is or was writable.
    pub jit: bool,
}

impl Default for Code {
    fn default() -> Self {
        Self {
            execute_only: ExecuteOnly::default(),
            is_named: false,
            require_rmp: false,
            readable: Vec::new(),
            jit: true,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExecuteOnly {
    /// Protect the pages that hold nothing but code.
    #[default]
    Auto,
    /// Protect every file-backed executable page.
    Strict,
    Off,
}

impl ExecuteOnly {
    pub const ALL: [Self; 3] = [Self::Auto, Self::Strict, Self::Off];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Strict => "strict",
            Self::Off => "off",
        }
    }
}

/// Code that stays readable. It displays as it is written in a policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Readable {
    /// An absolute path.
    pub file: String,
    /// Offsets in the file. `None` stands for all of it.
    pub range: Option<Range<u64>>,
}

impl Display for Readable {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{{ file = \"{}\"", Escaped(&self.file))?;
        if let Some(Range { start, end }) = self.range {
            write!(f, ", range = \"{start:#x}-{end:#x}\"")?;
        }
        f.write_str(" }")
    }
}

/// Displays as the inside of a TOML or JSON string, and is harmless to a terminal.
pub struct Escaped<'a>(pub &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // Line separators, and what changes the direction of the text.
        let misleads = |c| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        self.0.chars().try_for_each(|c| match c {
            '"' | '\\' => write!(f, "\\{c}"),
            _ if c.is_control() || misleads(c) => write!(f, "\\u{:04x}", u32::from(c)),
            _ => f.write_char(c),
        })
    }
}

pub(crate) fn section(section: Value) -> Result<Code> {
    let keys = ["execute_only", "require_rmp", "readable", "jit"];
    let [execute_only, require_rmp, readable, jit] = section.table()?.fields("in [code]", keys)?;
    let mut code = Code {
        is_named: execute_only.is_some(),
        ..Code::default()
    };
    if let Some(mode) = execute_only {
        code.execute_only = mode.one_of(&ExecuteOnly::ALL.map(|mode| (mode.name(), mode)))?;
    }
    if let Some(required) = require_rmp {
        code.require_rmp = required.boolean()?;
        code.is_named |= code.require_rmp;
        if code.require_rmp && code.execute_only == ExecuteOnly::Off {
            return Err(required.mistake(
                "`require_rmp` protects nothing while `execute_only` is \"off\"; \
                 set `execute_only = \"auto\"`",
            ));
        }
    }
    if let Some(list) = readable {
        let entries =
            list.list("a list like [{ file = \"/bin/x\", range = \"0x1000-0x3000\" }]")?;
        if entries.len() > MAX_EXCEPTIONS {
            let message = format!("`readable` has more than {MAX_EXCEPTIONS} entries, the limit");
            return Err(list.mistake(message));
        }
        code.readable = entries.map(exception).collect::<Result<_>>()?;
    }
    if let Some(jit) = jit {
        code.jit = jit.boolean()?;
    }
    Ok(code)
}

fn exception(entry: Value) -> Result<Readable> {
    let [file, range] = entry.table()?.fields("in `readable`", ["file", "range"])?;
    let file = file.ok_or_else(|| entry.mistake("this entry needs a `file`"))?;
    let path = file.string().filter(|path| path.starts_with('/'));
    let range = range.map(|range| {
        let wanted = "two rising offsets in the file, like \"0x1000-0x3000\"";
        let offsets = range.string().and_then(offsets);
        offsets.ok_or_else(|| range.expected(wanted))
    });
    Ok(Readable {
        file: path
            .ok_or_else(|| file.expected("an absolute path"))?
            .into(),
        range: range.transpose()?,
    })
}

fn offsets(text: &str) -> Option<Range<u64>> {
    let offset = |text: &str| {
        let text = text.trim().to_ascii_lowercase();
        u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
    };
    let (start, end) = text.split_once('-')?;
    Some(offset(start)?..offset(end)?).filter(|range| !range.is_empty())
}
