//! Sizes and durations, as a policy and a command line write them.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;
use std::time::Duration;

/// Far from where adding it to a clock could overflow.
const MAX_TIME: Duration = Duration::from_hours(24 * 3650);
const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Bytes. Displays exactly, as a policy writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SizeError {
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("{unit} may count in 1000s or in 1024s; write \"{binary}\", or a size in B")]
    Ambiguous { unit: String, binary: String },
}

impl Display for Size {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let power = match self.0 {
            0 => 0,
            bytes => (bytes.trailing_zeros() as usize / 10).min(UNITS.len() - 1),
        };
        write!(f, "{}{}", self.0 >> (10 * power), UNITS[power])
    }
}

/// The crates for this read `512M` as 512,000,000, where QEMU, systemd and our format mean MiB.
impl FromStr for Size {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        const MALFORMED: SizeError = SizeError::Expected("a size with its unit, like \"512MiB\"");
        let text = text.trim();
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let (written, number) = (&text[number.len()..], number.trim_end());
        let is = |unit: &str| written.eq_ignore_ascii_case(unit);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = format!("{whole}{fraction}");
        if whole.is_empty() || digits.len() > 20 || !digits.bytes().all(|b| b.is_ascii_digit()) {
            return Err(MALFORMED);
        }
        if let Some(unit) = UNITS[1..].iter().find(|unit| is(&unit.replace('i', ""))) {
            return Err(SizeError::Ambiguous {
                unit: written.into(),
                binary: format!("{number}{unit}"),
            });
        }
        let mut units = UNITS.iter();
        let power = units.position(|unit| is(unit) || is(&unit[..1]) || is(&unit.replace('B', "")));
        let power = power.filter(|_| !written.is_empty()).ok_or(MALFORMED)?;
        let scaled = digits.parse::<u128>().map_err(|_| MALFORMED)? << (10 * power);
        let bytes = i64::try_from(scaled / 10u128.pow(fraction.len() as u32));
        let bytes = bytes.map_err(|_| SizeError::Expected("a size below 8 EiB"))?;
        Ok(Self(bytes.cast_unsigned()))
    }
}

/// The error says what was expected.
pub(crate) fn time_with_unit(text: &str) -> Result<Duration, &'static str> {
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
pub fn parse_duration(text: &str) -> Result<Duration, String> {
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
