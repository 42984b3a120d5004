//! The command-line options that describe a guest.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use vmpl_policy::{Size, SizeError, parse_duration};

const DEFAULT_CPUS: u8 = 2;
/// The monitor's limit.
const MAX_CPUS: i64 = 64;
const DEFAULT_MEMORY_MIB: u64 = 1024;
const MIN_MEMORY_MIB: u64 = 256;

/// Options of `vmpl boot`, and of `vmpl run` when it boots a guest.
#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Guest options", about = None, long_about = None)]
pub struct Options {
    /// Number of virtual CPUs [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_CPUS))]
    pub cpus: Option<u8>,

    /// Memory of the guest, such as 512M or 2G [default: 1G]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub memory: Option<u64>,

    /// Show a host directory to the guest at its usual path
    ///
    /// With :ro it is read-only. With :static it is also cached, and the guest may miss changes.
    #[arg(long, value_name = "DIR[:ro]", value_parser = OsStringValueParser::new().map(parse_share))]
    pub share: Vec<Share>,

    #[command(flatten)]
    pub network: super::network::Options,

    /// Set an environment variable, or pass on the caller's
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(parse_variable))]
    pub env: Vec<Variable>,

    /// Stop the guest after this long, such as 30s or 5m, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,

    /// The image must have the enclave kernel. Each command has its own option for that.
    #[arg(skip)]
    pub enclave: bool,

    /// Boot this IGVM file, from `vmpl image build`
    #[arg(long, value_name = "FILE")]
    pub image: Option<PathBuf>,

    /// The image's kernel [default: the vmlinuz beside it, or the installed one]
    #[arg(long, value_name = "FILE", requires = "image")]
    pub kernel: Option<PathBuf>,

    /// The image's initrd [default: the initrd beside it, or the installed one]
    #[arg(long, value_name = "FILE", requires = "image")]
    pub initrd: Option<PathBuf>,

    /// Launch on this host's SEV-SNP hardware, and not in the emulator
    #[arg(long, conflicts_with_all = ["counters", "machine"])]
    pub kvm: bool,

    /// The QEMU to run [default: the emulator, or with --kvm qemu-system-x86_64]
    #[arg(long, value_name = "PROGRAM")]
    pub qemu: Option<PathBuf>,

    /// Write what the emulator counted, as JSON
    #[arg(long, value_name = "FILE")]
    pub counters: Option<PathBuf>,

    /// Write the guest's kernel log
    #[arg(long, value_name = "FILE")]
    pub console: Option<PathBuf>,

    /// Set a property of the emulated machine
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_property)]
    pub machine: Vec<(String, String)>,
}

impl Options {
    pub(super) fn cpus(&self) -> u8 {
        self.cpus.unwrap_or(DEFAULT_CPUS)
    }

    pub(super) fn memory_mib(&self) -> u64 {
        self.memory.unwrap_or(DEFAULT_MEMORY_MIB)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    pub path: PathBuf,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    /// Read-only, and taken not to change while the guest runs, so that it may cache everything.
    Static,
    ReadOnly,
    ReadWrite,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    pub name: OsString,
    /// `None` stands for the caller's value.
    pub value: Option<OsString>,
}

fn parse_share(text: OsString) -> Share {
    let text = text.as_bytes();
    let modes = [
        (":ro", Access::ReadOnly),
        (":rw", Access::ReadWrite),
        (":static", Access::Static),
    ];
    let named = |(suffix, access): (&str, _)| Some((text.strip_suffix(suffix.as_bytes())?, access));
    let named = modes.into_iter().find_map(named);
    let (path, access) = named.unwrap_or((text, Access::ReadWrite));
    let path = OsStr::from_bytes(path).into();
    Share { path, access }
}

fn parse_variable(text: OsString) -> Result<Variable, &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let mut next = || parts.next().map(|part| OsStr::from_bytes(part).to_owned());
    match (next(), next()) {
        (Some(name), value) if !name.is_empty() => Ok(Variable { name, value }),
        _ => Err("the name is missing"),
    }
}

/// Returns MiB.
pub fn parse_mib(text: &str) -> Result<u64, SizeError> {
    match text.parse()? {
        Size(..0x10_0000) => Err(SizeError::Expected("a size such as 512M or 2G")),
        // The RMP covers memory in pages of 2 MiB.
        Size(bytes) => Ok(bytes.div_ceil(2 << 20) * 2),
    }
}

fn parse_memory(text: &str) -> Result<u64, String> {
    match parse_mib(text).map_err(|error| error.to_string())? {
        ..MIN_MEMORY_MIB => Err(format!("the guest needs at least {MIN_MEMORY_MIB}M")),
        mib => Ok(mib),
    }
}

pub fn parse_property(text: &str) -> Result<(String, String), &'static str> {
    let in_key = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() && key.chars().all(in_key) => {
            Ok((key.into(), value.into()))
        }
        _ => Err("expected KEY=VALUE"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_needs_a_unit_and_a_workable_size() {
        assert_eq!(parse_memory("512M"), Ok(512));
        assert_eq!(parse_memory("2GiB"), Ok(2048));
        assert_eq!(parse_memory("1.5G"), Ok(1536));
        assert_eq!(parse_memory("301m"), Ok(302));
        for bad in ["", "512", "G", "2GB", "-1G", "64M", "99999999999999G"] {
            assert!(parse_memory(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_bare_duration_is_seconds() {
        assert_eq!(parse_duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse_duration("1m 30s"), Ok(Duration::from_secs(90)));
        for bad in ["", "0", "0s", "-1", "nan", "inf", "soon", "5M"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn only_the_last_suffix_of_a_share_is_its_mode() {
        for (text, path, access) in [
            ("/a:b", "/a:b", Access::ReadWrite),
            ("/a:ro", "/a", Access::ReadOnly),
            ("/a:static", "/a", Access::Static),
            ("/a:ro:rw", "/a:ro", Access::ReadWrite),
        ] {
            let path = path.into();
            assert_eq!(parse_share(text.into()), Share { path, access });
        }
    }

    #[test]
    fn a_variable_splits_at_the_first_equals_sign() {
        let value = |text: &str| parse_variable(text.into()).map(|variable| variable.value);
        assert_eq!(value("A=b=c"), Ok(Some("b=c".into())));
        assert_eq!(value("A="), Ok(Some("".into())));
        assert_eq!(value("A"), Ok(None));
        assert!(value("=b").is_err());
    }

    #[test]
    fn a_property_name_cannot_hold_another_property() {
        assert_eq!(parse_property("a-b=c,d"), Ok(("a-b".into(), "c,d".into())));
        assert!(parse_property("a,b=c").is_err());
        assert!(parse_property("a").is_err());
    }
}
