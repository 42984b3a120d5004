//! The `[limits]` and `[speed]` sections, and their units.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use crate::value::{Result, Value};

/// Linux has no more process ids.
const MAX_TASKS: u32 = 1 << 22;
/// Far from where adding it to a clock could overflow.
const MAX_TIME: Duration = Duration::from_hours(24 * 3650);
const MAX_POOL: u64 = 64 << 20;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// None is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// In bytes.
    pub memory: Option<u64>,
    pub wall_time: Option<Duration>,
    pub tasks: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Speed {
    pub hotcalls: bool,
    /// In bytes, at most 64 MiB.
    pub memory_pool: u64,
}

/// Bytes. Displays exactly, as a policy writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl Display for Size {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let power = match self.0 {
            0 => 0,
            bytes => (bytes.trailing_zeros() as usize / 10).min(UNITS.len() - 1),
        };
        write!(f, "{}{}", self.0 >> (10 * power), UNITS[power])
    }
}

pub(crate) fn limits(section: Value) -> Result<Limits> {
    let keys = ["memory", "wall_time", "tasks"];
    let [memory, wall_time, tasks] = section.table()?.fields("in [limits]", keys)?;
    let memory = memory.map(|value| match size(value)? {
        0 => Err(value.mistake("nothing can run in no memory; for no limit, leave `memory` out")),
        bytes => Ok(bytes),
    });
    let tasks = tasks.map(|value| {
        let count = value.integer().and_then(|count| count.try_into().ok());
        let count = count.filter(|count| (1..=MAX_TASKS).contains(count));
        count.ok_or_else(|| value.expected(&format!("an integer from 1 to {MAX_TASKS}")))
    });
    Ok(Limits {
        memory: memory.transpose()?,
        wall_time: wall_time.map(time).transpose()?,
        tasks: tasks.transpose()?,
    })
}

pub(crate) fn speed(section: Value) -> Result<Speed> {
    let keys = ["hotcalls", "memory_pool"];
    let [hotcalls, pool] = section.table()?.fields("in [speed]", keys)?;
    let pool = pool.map(|value| match size(value)? {
        bytes @ ..=MAX_POOL => Ok(bytes),
        _ => Err(value.expected(&format!("at most {}", Size(MAX_POOL)))),
    });
    Ok(Speed {
        hotcalls: hotcalls.map_or(Ok(false), Value::boolean)?,
        memory_pool: pool.unwrap_or(Ok(0))?,
    })
}

fn size(value: Value) -> Result<u64> {
    let malformed = || value.expected("a size with its unit, like \"512MiB\"");
    let text = value.string().ok_or_else(malformed)?.trim();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let (written, number) = (&text[number.len()..], number.trim_end());
    let is = |unit: &str| written.eq_ignore_ascii_case(unit);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    if whole.is_empty() || digits.len() > 20 || !digits.bytes().all(|b| b.is_ascii_digit()) {
        return Err(malformed());
    }
    if let Some(unit) = UNITS[1..].iter().find(|unit| is(&unit.replace('i', ""))) {
        return Err(value.mistake(format!(
            "{written} may count in 1000s or in 1024s; write \"{number}{unit}\", or a size in B"
        )));
    }
    let mut units = UNITS.iter();
    let power = units.position(|unit| is(unit) || is(&unit[..1]) || is(&unit.replace('B', "")));
    let power = power
        .filter(|_| !written.is_empty())
        .ok_or_else(malformed)?;
    let scaled = digits.parse::<u128>().map_err(|_| malformed())? << (10 * power);
    let bytes = scaled / 10u128.pow(fraction.len() as u32);
    let bytes = i64::try_from(bytes).map_err(|_| value.expected("a size below 8 EiB"))?;
    Ok(bytes.cast_unsigned())
}

fn time(value: Value) -> Result<Duration> {
    // In version 1 of the format, units have no case: "5M" is five minutes.
    let text = value.string().unwrap_or_default();
    time_with_unit(text).map_err(|wanted| value.expected(wanted))
}

/// The error says what was expected.
fn time_with_unit(text: &str) -> std::result::Result<Duration, &'static str> {
    // To humantime, a capital M is a month.
    match humantime::parse_duration(text.to_ascii_lowercase().trim()) {
        Ok(time) if !time.is_zero() && time <= MAX_TIME => Ok(time),
        Ok(_) | Err(humantime::DurationError::NumberOverflow) => {
            Err("a time above 0 and below ten years")
        }
        Err(_) => Err("a time with its unit, like \"30s\" or \"1h 30m\""),
    }
}

/// Reads a time limit on a command line. As for `timeout`, a bare number counts seconds.
pub fn parse_duration(text: &str) -> std::result::Result<Duration, String> {
    let mut units = text.split(|c: char| !c.is_alphabetic());
    if units.any(|unit| unit == "M") {
        return Err(
            "M may mean minutes or months; write m for minutes, or a number of days, like 30d"
                .into(),
        );
    }
    let text = text.trim();
    let is_bare = text
        .bytes()
        .all(|byte| byte.is_ascii_digit() || byte == b'.');
    let unit = if is_bare { "s" } else { "" };
    time_with_unit(&format!("{text}{unit}")).map_err(|wanted| format!("expected {wanted}"))
}
