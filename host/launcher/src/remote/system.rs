//! What the program learns of the system that it runs on. None of it is this machine's.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};
use vmpl_remote::gate::Machine;
use vmpl_wire::HOSTNAME;
use vmpl_wire::plan::Node;

/// That of the program's first process.
pub const PID: u32 = 100;
/// The Linux whose calls the enclave kernel has.
const RELEASE: &str = "6.12.0-vmpl";
const VERSION: &str = "#1 SMP";
/// What every processor with SEV-SNP has, as far as programs look for it here and not with CPUID.
const FLAGS: &str = "fpu tsc cx8 cmov clflush mmx fxsr sse sse2 syscall nx rdtscp lm pni pclmulqdq ssse3 fma \
    cx16 sse4_1 sse4_2 movbe popcnt aes xsave avx f16c rdrand hypervisor lahf_lm abm bmi1 avx2 bmi2 rdseed adx \
    sha_ni";
#[rustfmt::skip]
const SETTINGS: [(&str, &str); 9] = [
    ("fs/nr_open", "1048576"),
    ("kernel/hostname", HOSTNAME), ("kernel/osrelease", RELEASE), ("kernel/ostype", "Linux"),
    ("kernel/ngroups_max", "65536"), ("kernel/pid_max", "4194304"),
    ("net/core/somaxconn", "4096"),
    ("vm/max_map_count", "65530"), ("vm/overcommit_memory", "1"),
];

pub fn uname() -> [Vec<u8>; 6] {
    ["Linux", HOSTNAME, RELEASE, VERSION, "x86_64", "(none)"].map(Into::into)
}

fn file(path: impl Into<PathBuf>, text: impl Into<String>) -> (PathBuf, Node) {
    (path.into(), Node::File((text.into() + "\n").into()))
}

/// The same on any worker. The kernel has its own `/tmp`, `/dev` and `/proc`: these are for a policy to name.
pub fn fixed() -> BTreeMap<PathBuf, Node> {
    let directories = [
        "/dev/pts",
        "/dev/shm",
        "/run",
        "/sys",
        "/tmp",
        &format!("/proc/{PID}"),
    ];
    let mut nodes = BTreeMap::from(directories.map(|it| (it.into(), Node::Directory)));
    let links = [
        ("/var/run", "/run"),
        ("/proc/self", &PID.to_string()),
        ("/proc/mounts", "self/mounts"),
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ];
    nodes.extend(links.map(|(path, target)| (path.into(), Node::Link(target.into()))));
    nodes.extend(SETTINGS.map(|(name, value)| file(format!("/proc/sys/{name}"), value)));
    nodes.extend([
        file("/dev/null", ""),
        file(
            "/proc/version",
            format!("Linux version {RELEASE} {VERSION}"),
        ),
        file("/proc/filesystems", "nodev\ttmpfs\nnodev\tproc"),
        file("/proc/loadavg", format!("0.00 0.00 0.00 1/1 {PID}")),
    ]);
    nodes
}

/// What depends on the worker, as it is at the start.
pub fn of(Machine { cpus, memory }: Machine) -> BTreeMap<PathBuf, Node> {
    let processor = |n| {
        format!(
            "processor\t: {n}\nvendor_id\t: AuthenticAMD\nmodel name\t: AMD EPYC Processor\n\
             physical id\t: 0\nsiblings\t: {cpus}\ncore id\t\t: {n}\ncpu cores\t: {cpus}\nflags\t\t: {FLAGS}\n"
        )
    };
    let size = |names: &[&str], bytes: u64| {
        Vec::from_iter(
            names
                .iter()
                .map(|it| format!("{:16}{:8} kB", format!("{it}:"), bytes >> 10)),
        )
    };
    #[rustfmt::skip]
    let unused = ["Buffers", "Cached", "SwapCached", "Active", "Inactive", "SwapTotal", "SwapFree", "Shmem"];
    let sizes = [
        size(&["MemTotal", "MemFree", "MemAvailable"], memory),
        size(&unused, 0),
    ];
    // The enclave's clocks go on from ours.
    let uptime = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    let boot = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .saturating_sub(uptime);
    let names = [" ".to_owned()]
        .into_iter()
        .chain((0..cpus).map(|it| it.to_string()));
    let times = String::from_iter(names.map(|it| format!("cpu{it}{}\n", " 0".repeat(10))));
    let counts = format!(
        "intr 0\nctxt 0\nbtime {}\nprocesses 1\nprocs_running 1\nprocs_blocked 0",
        boot.as_secs()
    );
    let mut nodes = BTreeMap::from([
        file(
            "/proc/cpuinfo",
            Vec::from_iter((0..cpus).map(processor)).join("\n"),
        ),
        file("/proc/meminfo", sizes.concat().join("\n")),
        file("/proc/stat", times + &counts),
        file("/proc/uptime", format!("{:.2} 0.00", uptime.as_secs_f64())),
    ]);
    let top = PathBuf::from("/sys/devices/system/cpu");
    let all = match cpus {
        1 => "0".to_owned(),
        _ => format!("0-{}", cpus - 1),
    };
    nodes.extend(["online", "possible", "present"].map(|it| file(top.join(it), &all)));
    nodes.extend((0..cpus).map(|n| (top.join(format!("cpu{n}")), Node::Directory)));
    nodes
}
