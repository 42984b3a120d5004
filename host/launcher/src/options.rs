//! The command-line options that describe a guest.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use serde::{Deserialize, Serialize};
use vmpl_policy::{Size, SizeError, parse_duration};
use vmpl_wire::plan::Variable;

use super::publish::Publication;

const DEFAULT_CPUS: u8 = 2;
/// The monitor's limit.
const MAX_CPUS: i64 = 64;
const DEFAULT_MEMORY_MIB: u64 = 1024;
const MIN_MEMORY_MIB: u64 = 256;
/// What a guest needs beside a sandbox, and beside the eighth of that which keeps track of its pages.
const OVERHEAD_MIB: u64 = 384;

/// Options of `vmpl boot` and `vmpl guest start`, and of `vmpl run` when it boots a guest.
#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Guest options", about = None, long_about = None)]
pub struct Options {
    /// Number of virtual CPUs [default: 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_CPUS))]
    pub cpus: Option<u8>,

    /// Memory of the guest, such as 512M or 2G [default: 1G, or more to fit the policy's limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    pub memory: Option<u64>,

    /// Show a host directory to the guest at its usual path
    ///
    /// With :ro it is read-only. With :static it is also cached, and the guest may miss changes.
    /// With :scratch the guest writes to its own memory, and the host's files stay as they are.
    #[arg(long, value_name = "DIR[:ro|:scratch]", value_parser = OsStringValueParser::new().map(parse_share))]
    pub share: Vec<Share>,

    /// Keep what was written to the scratch shares in this new or empty directory
    #[arg(long, value_name = "DIR")]
    pub changes: Option<PathBuf>,

    /// Take the system from a directory, an OCI image layout or an archive of `docker save`
    #[arg(long, value_name = "PATH")]
    pub rootfs: Option<PathBuf>,

    /// Replace the entry point of --rootfs; "" removes it
    #[arg(long, value_name = "PROGRAM")]
    pub entrypoint: Option<String>,

    /// Replace the working directory of --rootfs
    #[arg(long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,

    #[command(flatten)]
    pub network: super::network::Options,

    /// Lead a TCP port of this host to one of the guest; on 127.0.0.1, unless ADDR is given
    #[arg(long, value_name = "[ADDR:]HOST:GUEST")]
    pub publish: Vec<Publication>,

    /// Set an environment variable, or pass on the caller's
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(Variable::parse))]
    pub env: Vec<Variable>,

    /// Stop the guest after this long, such as 30s or 5m, and exit with 124
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,

    /// The image must have the enclave kernel. Each command has its own option for that.
    #[arg(skip)]
    pub enclave: bool,

    /// Files that a new guest starts with, by their paths there.
    #[arg(skip)]
    pub files: std::collections::BTreeMap<PathBuf, Vec<u8>>,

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

    /// Unless `--memory` says otherwise, makes room for a sandbox that may use `limit` bytes.
    pub(super) fn fitted_to(&self, limit: Option<u64>) -> Self {
        let host = rustix::system::sysinfo();
        let host_mib = (host.totalram * u64::from(host.mem_unit)) >> 20;
        Self {
            memory: self.memory.or(limit.map(|limit| fit(limit, host_mib))),
            ..self.clone()
        }
    }

    /// Those of `--env` that have a value.
    pub(super) fn variables(&self) -> impl Iterator<Item = (OsString, OsString)> {
        self.env.iter().filter_map(Variable::resolve)
    }

    /// The first given option that one run cannot change in a guest that is up.
    pub(super) fn first_for_machine(&self) -> Option<&'static str> {
        // With no `..`, a new option cannot be overlooked.
        let Self {
            cpus,
            memory,
            share,
            rootfs,
            network,
            image,
            kvm,
            qemu,
            counters,
            console,
            machine,
            kernel: _,
            initrd: _,
            changes: _,
            entrypoint: _,
            workdir: _,
            publish: _,
            env: _,
            timeout: _,
            enclave: _,
            files: _,
        } = self;
        let given = [
            ("--cpus", cpus.is_some()),
            ("--memory", memory.is_some()),
            ("--share", !share.is_empty()),
            ("--rootfs", rootfs.is_some()),
            ("--net", network.net),
            ("--net-open", network.is_on()),
            ("--image", image.is_some()),
            ("--kvm", *kvm),
            ("--qemu", qemu.is_some()),
            ("--counters", counters.is_some()),
            ("--console", console.is_some()),
            ("--machine", !machine.is_empty()),
        ];
        given.into_iter().find(|it| it.1).map(|it| it.0)
    }
}

/// Returns MiB, in whole pages of the RMP.
fn fit(limit: u64, host_mib: u64) -> u64 {
    let limit = limit.div_ceil(1 << 20);
    let wanted = (limit + limit / 8 + OVERHEAD_MIB).next_multiple_of(2);
    wanted.min(host_mib & !1).max(DEFAULT_MEMORY_MIB)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    pub path: PathBuf,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Access {
    /// Read-only, and taken not to change while the guest runs, so that it may cache everything.
    Static,
    ReadOnly,
    ReadWrite,
    /// Read-only on the host. The guest keeps the writes in its memory.
    Scratch,
}

impl Access {
    pub(super) fn suffix(self) -> &'static str {
        match self {
            Self::Static => ":static",
            Self::ReadOnly => ":ro",
            Self::ReadWrite => ":rw",
            Self::Scratch => ":scratch",
        }
    }
}

fn parse_share(text: OsString) -> Share {
    let text = text.as_bytes();
    let modes = [
        Access::ReadOnly,
        Access::ReadWrite,
        Access::Static,
        Access::Scratch,
    ];
    let named = |access: Access| Some((text.strip_suffix(access.suffix().as_bytes())?, access));
    let named = modes.into_iter().find_map(named);
    let (path, access) = named.unwrap_or((text, Access::ReadWrite));
    let path = OsStr::from_bytes(path).into();
    Share { path, access }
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
    fn the_guest_grows_with_the_limit_as_far_as_the_host_allows() {
        assert_eq!(fit(64 << 20, 8000), DEFAULT_MEMORY_MIB);
        assert_eq!(fit(2 << 30, 8000), 2688);
        assert_eq!(fit(u64::MAX, 8001), 8000);
        let asked = Options {
            memory: Some(512),
            ..Options::default()
        };
        assert_eq!(asked.fitted_to(Some(2 << 30)), asked);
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
            ("/a:scratch", "/a", Access::Scratch),
            ("/a:static", "/a", Access::Static),
            ("/a:ro:rw", "/a:ro", Access::ReadWrite),
        ] {
            let path = path.into();
            assert_eq!(parse_share(text.into()), Share { path, access });
        }
    }

    #[test]
    fn a_variable_splits_at_the_first_equals_sign() {
        let value = |text: &str| Variable::parse(text.into()).map(|variable| variable.value);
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
