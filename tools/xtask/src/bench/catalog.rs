//! What is measured, and under what.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use Config::{Both, Enclave, Pool, Runsc, Seccomp, Strace, Switches, Unconfined, Vmpl};

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Config {
    Unconfined,
    /// A seccomp filter that lists the calls allowed
    Seccomp,
    /// `vmpl run` with the built-in policy
    Vmpl,
    /// The same with `hotcalls = false`, as when no vCPU is spare
    Switches,
    /// No hotcalls either, and `memory_pool = "16MiB"`
    Pool,
    /// Hotcalls and the pool
    Both,
    /// `strace -f`, writing to /dev/null
    Strace,
    /// gVisor, on its systrap platform and the guest's network
    Runsc,
    /// `vmpl run --enclave`, for the workloads of `enclave::`
    Enclave,
}

/// Enclaves need another image, so a run has two parts, each with a guest of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Guest {
    Stock,
    Enclaves,
}

impl Guest {
    pub fn configs(self) -> &'static [Config] {
        match self {
            Self::Stock => &[
                Unconfined, Seccomp, Vmpl, Switches, Pool, Both, Strace, Runsc,
            ],
            Self::Enclaves => &[Unconfined, Vmpl, Enclave],
        }
    }

    pub fn workloads(self) -> impl Iterator<Item = &'static Workload> {
        WORKLOADS
            .iter()
            .filter(move |workload| (workload.group() == ENCLAVE) == (self == Self::Enclaves))
    }
}

impl Config {
    pub const OURS: [Self; 5] = [Vmpl, Switches, Pool, Both, Enclave];

    /// What stands before a command to run it so.
    pub fn launcher(self) -> String {
        match self {
            Unconfined => String::new(),
            Seccomp => "filter".into(),
            Vmpl => "vmpl run --".into(),
            Enclave => "vmpl run --enclave --".into(),
            Switches | Pool | Both => format!("vmpl run -p $BENCH/{self}.toml --"),
            Strace => "strace -f -qq -o /dev/null".into(),
            // Only the rootless mode leaves it in the guest's network namespace.
            Runsc => {
                "runsc --rootless --root=/run/runsc --platform=systrap --network=host --ignore-cgroups do"
                    .into()
            }
        }
    }

    /// The policy that the launcher names.
    pub fn policy(self) -> Option<String> {
        let speed = match self {
            Switches => "hotcalls = false",
            Pool => "hotcalls = false\nmemory_pool = \"16MiB\"",
            Both => "memory_pool = \"16MiB\"",
            _ => return None,
        };
        Some(format!("version = 1\n[speed]\n{speed}\n"))
    }

    /// The configuration that differs from this one only in having no hotcalls.
    pub fn without_hotcalls(self) -> Option<Self> {
        match self {
            Vmpl => Some(Switches),
            Both => Some(Pool),
            _ => None,
        }
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().expect("none is hidden");
        f.pad(value.get_name())
    }
}

/// Where a workload's command runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Inside,
    /// Outside, with the port of this server of `tools/bench/servers.sh`, which runs inside.
    ClientOf(&'static str),
    /// Outside, with a command that starts an empty sandbox.
    Launching,
    /// In a sandbox of its own, whose policy has this many rules about `ioctl`.
    UnderRules(usize),
}

#[derive(Clone, Copy)]
pub struct Workload {
    /// `GROUP::NAME`.
    pub name: &'static str,
    /// What one operation is.
    pub operation: &'static str,
    pub command: &'static str,
    pub place: Place,
    pub samples: usize,
    pub milliseconds: u64,
    /// A sample takes seconds, so only the unconfined run gets one to warm up with.
    pub slow: bool,
    /// The module's `slice_us`. Nothing sets it back, so workloads that have one come last in their guest.
    pub slice: Option<u32>,
    /// Empty for all of its guest's.
    only: &'static [Config],
}

impl Workload {
    pub fn runs_under(&self, config: Config) -> bool {
        config == Unconfined || self.only.is_empty() || self.only.contains(&config)
    }

    pub fn group(&self) -> &'static str {
        self.name.split_once("::").map_or("", |(group, _)| group)
    }

    pub fn computes(&self) -> bool {
        COMPUTE.contains(&self.group())
    }

    /// Whether it is timed on the host too, for the projection.
    pub fn has_native_time(&self) -> bool {
        self.place != Place::Launching && !["", "scale"].contains(&self.group())
    }

    const fn paced(self, samples: usize, milliseconds: u64) -> Self {
        Self {
            samples,
            milliseconds,
            ..self
        }
    }

    const fn slow(self) -> Self {
        Self {
            slow: true,
            ..self.paced(3, 200)
        }
    }

    const fn only(self, only: &'static [Config]) -> Self {
        Self { only, ..self }
    }

    const fn at(self, place: Place) -> Self {
        Self { place, ..self }
    }
}

const fn work(name: &'static str, operation: &'static str, command: &'static str) -> Workload {
    Workload {
        name,
        operation,
        command,
        place: Place::Inside,
        samples: 5,
        milliseconds: 100,
        slow: false,
        slice: None,
        only: &[],
    }
}

/// The differences are a few percent, so these take more samples and closer together.
const fn compute(name: &'static str, command: &'static str) -> Workload {
    work(name, "a pass", command).paced(11, 35)
}

/// A lone thread would have a spare vCPU, and so seem cheaper than several.
const fn threads(name: &'static str, command: &'static str) -> Workload {
    work(name, "a getppid", command)
        .paced(5, 300)
        .only(&[Switches])
}

const fn pages(name: &'static str, command: &'static str) -> Workload {
    work(name, "a page", command).slow().only(&[Vmpl])
}

const fn mappings(name: &'static str, command: &'static str) -> Workload {
    work(name, "a mapping of code", command)
        .paced(11, 200)
        .only(&[Switches])
}

const fn rules(name: &'static str, count: usize) -> Workload {
    work(name, "a getpid", "work getpid")
        .at(Place::UnderRules(count))
        .only(&[Vmpl])
}

const fn sliced(workload: Workload, microseconds: u32) -> Workload {
    Workload {
        slice: Some(microseconds),
        ..workload.only(&[Vmpl, Switches])
    }
}

pub const MANY_RULES: usize = 1000;

pub fn policy_with_rules(count: usize) -> String {
    let rule = |cmd| {
        format!(
            "[[syscalls.rule]]\nnames = [\"ioctl\"]\nargs = {{ cmd = {cmd} }}\naction = \"deny\"\n"
        )
    };
    let rules: String = (0..count)
        .map(|index| rule(0x7000_0000 + 2 * index))
        .collect();
    format!("version = 1\n[syscalls]\ndefault = \"allow\"\n{rules}")
}

/// The groups of workloads that only compute.
pub const COMPUTE: [&str; 3] = ["nbench", "openssl", "wolfssl"];

/// The group of workloads that run in [`Guest::Enclaves`].
pub const ENCLAVE: &str = "enclave";

pub const NOTHING: &str = "nothing";
pub const SPIN: &str = "spin";

/// What the counts of every other workload are read against.
pub const REFERENCES: [Workload; 2] = [
    work(NOTHING, "a sample", "work nothing").only(&Config::OURS),
    work(SPIN, "a loop", "work spin")
        .paced(3, 200)
        .only(&Config::OURS),
];

#[rustfmt::skip]
pub const WORKLOADS: &[Workload] = &[
    work("call::getppid", "a forwarded call", "work getppid"),
    work("call::getpid", "a call that the proxy answers", "work getpid"),
    work("call::denied", "a denied call", "work denied"),
    work("call::vdso", "a `clock_gettime`", "work vdso"),
    work("call::write", "64 bytes to /dev/null", "work write"),
    work("call::pread", "4 KiB from tmpfs", "work pread"),
    work("call::pwrite", "4 KiB to tmpfs", "work pwrite"),
    work("call::open", "an `open` or a `close`", "work open"),
    work("call::fstat", "an `fstat`", "work fstat"),
    work("call::fcntl", "taking or releasing a lock", "work fcntl"),
    work("call::epoll_wait", "one that finds an event", "work epoll_wait"),
    work("call::accept", "a call of the five that make and end a connection", "work accept"),
    work("memory::touch", "a first touch, without huge pages", "work touch 256 small"),
    work("memory::touch-huge", "the same with them, per 4 KiB", "work touch 256 huge"),
    work("memory::mmap", "mapping, touching and unmapping 64 KiB", "work mmap"),
    work("memory::mprotect", "two calls and a write, beside a busy thread", "work mprotect"),
    work("task::exec", "a fork and exec of `true`", "work run /bin/true").paced(5, 200),
    work("task::futex", "a turn there and back", "work futex"),
    work("task::pipe", "a byte there and back", "work pipe"),
    work("task::start", "a new sandbox for `true`", "work run").at(Place::Launching).slow(),
    work("app::sqlite3", "a transaction of 25 rows", "work sqlite3").paced(5, 300),
    work("app::redis", "an INCR", "work redis").at(Place::ClientOf("redis")).paced(5, 300),
    work("app::nginx", "a GET of 4 KiB", "work nginx").at(Place::ClientOf("nginx")).paced(5, 300),
    work("app::build", "`make -j2` of two C files", "work build $BENCH/build.mk").slow(),
    compute("nbench::numeric-sort", "work numeric-sort"),
    compute("nbench::string-sort", "work string-sort"),
    compute("nbench::bitfield", "work bitfield"),
    compute("nbench::soft-float", "work soft-float"),
    compute("nbench::fourier", "work fourier"),
    compute("nbench::assignment", "work assignment"),
    compute("nbench::cipher", "work cipher"),
    compute("nbench::huffman", "work huffman"),
    compute("nbench::neural-net", "work neural-net"),
    compute("nbench::lu", "work lu"),
    work("openssl::sha256", "16 KiB", "work openssl sha256").slow(),
    compute("wolfssl::aes-gcm", "wolfssl aes-gcm"),
    compute("wolfssl::chacha", "wolfssl chacha"),
    compute("wolfssl::sha256", "wolfssl sha256"),
    compute("wolfssl::rsa", "wolfssl rsa").paced(5, 35),
    threads("scale::1-thread", "work threads 1"),
    threads("scale::4-threads", "work threads 4"),
    threads("scale::16-threads", "work threads 16"),
    threads("scale::64-threads", "work threads 64"),
    pages("scale::100-mib", "work touch 100 small whole"),
    pages("scale::1-gib", "work touch 1024 small whole"),
    mappings("scale::400-mappings", "work code 400"),
    mappings("scale::4000-mappings", "work code 4000"),
    rules("scale::1-rule", 1),
    rules("scale::1000-rules", MANY_RULES),
    sliced(compute("slice::250-compute", "work numeric-sort"), 250),
    sliced(work("slice::250-mprotect", "", "work mprotect"), 250),
    sliced(work("slice::250-redis", "", "work redis").at(Place::ClientOf("redis")).paced(5, 300), 250),
    sliced(work("slice::250-build", "", "work build $BENCH/build.mk").slow(), 250),
    sliced(compute("slice::750-compute", "work numeric-sort"), 750),
    sliced(work("slice::750-mprotect", "", "work mprotect"), 750),
    sliced(work("slice::750-redis", "", "work redis").at(Place::ClientOf("redis")).paced(5, 300), 750),
    sliced(work("slice::750-build", "", "work build $BENCH/build.mk").slow(), 750),
    sliced(compute("slice::1250-compute", "work numeric-sort"), 1250),
    sliced(work("slice::1250-mprotect", "", "work mprotect"), 1250),
    sliced(work("slice::1250-redis", "", "work redis").at(Place::ClientOf("redis")).paced(5, 300), 1250),
    sliced(work("slice::1250-build", "", "work build $BENCH/build.mk").slow(), 1250),
    sliced(compute("slice::2000-compute", "work numeric-sort"), 2000),
    sliced(work("slice::2000-mprotect", "", "work mprotect"), 2000),
    sliced(work("slice::2000-redis", "", "work redis").at(Place::ClientOf("redis")).paced(5, 300), 2000),
    sliced(work("slice::2000-build", "", "work build $BENCH/build.mk").slow(), 2000),
    work("enclave::getppid", "a call", "work getppid"),
    work("enclave::futex", "a turn there and back", "work futex"),
    work("enclave::pipe", "a byte there and back", "work pipe"),
    work("enclave::mmap", "mapping, touching and unmapping 64 KiB", "work mmap"),
    work("enclave::tmp", "making, writing, reading and removing a file in /tmp", "work small-files $PRIVATE"),
    work("enclave::read", "the next 2 KiB of an outside file", "work read-in-order").paced(5, 300),
    work("enclave::write", "the same, written", "work write-in-order").paced(5, 300),
    work("enclave::sqlite3", "a transaction of 25 rows", "work sqlite3").paced(5, 300),
    work("enclave::redis", "an INCR", "work redis").at(Place::ClientOf("redis")).paced(5, 300),
    work("enclave::nginx", "a GET of 4 KiB", "work nginx").at(Place::ClientOf("nginx")).paced(5, 300),
    work("enclave::1-thread", "a pass of numeric-sort", "work sorters 1").paced(11, 100),
    work("enclave::2-threads", "the same, in each of two threads", "work sorters 2").paced(11, 100),
    work("enclave::start", "a new sandbox or enclave for `true`", "work run").at(Place::Launching).paced(5, 200),
];

pub fn group(name: &str) -> impl Iterator<Item = &'static Workload> {
    WORKLOADS
        .iter()
        .filter(move |workload| workload.group() == name)
}
