//! The project's targets for speed, each with the figures that decide it.

use super::catalog::{self, COMPUTE, Config, WORKLOADS, Workload};
use super::counts::Counters;
use super::results::{IdleEnclave, Results};
use super::stats::{mean_ratio, median};

/// The calls that gVisor and we must both do something for.
const SYSCALLS: [&str; 6] = [
    "call::getppid",
    "call::getpid",
    "call::write",
    "call::pread",
    "call::pwrite",
    "call::open",
];
const FREQUENT_CALLS: [&str; 9] = [
    "call::getppid",
    "call::write",
    "call::pread",
    "call::pwrite",
    "call::open",
    "call::fstat",
    "call::fcntl",
    "call::epoll_wait",
    "call::accept",
];
const PROGRAMS: [&str; 4] = ["app::sqlite3", "app::redis", "app::nginx", "app::build"];
const IO: [&str; 9] = [
    "call::write",
    "call::pread",
    "call::pwrite",
    "call::open",
    "task::pipe",
    "app::sqlite3",
    "app::redis",
    "app::nginx",
    "app::build",
];

/// What "flat" allows.
const FLAT: f64 = 1.25;

#[derive(Clone, Copy)]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
    Under(f64),
}

/// A label, and a figure unless it was not measured.
pub type Figure = (String, Option<f64>);

pub struct Target {
    pub claim: &'static str,
    figures: Vec<Figure>,
    /// The figures are judged as they are written, with this many decimals.
    decimals: usize,
    bound: Bound,
}

impl Target {
    fn written(&self, value: f64) -> String {
        format!("{value:.*}", self.decimals)
    }

    fn holds(&self, value: f64) -> bool {
        let value: f64 = self.written(value).parse().expect("it was a number");
        match self.bound {
            Bound::AtMost(most) => value <= most,
            Bound::AtLeast(least) => value >= least,
            Bound::Under(limit) => value < limit,
        }
    }

    /// Those that miss are in bold.
    pub fn figures(&self) -> String {
        let show = |(label, value): &Figure| {
            let value = (*value)?;
            let stress = if self.holds(value) { "" } else { "**" };
            Some(format!("{label} {stress}{}{stress}", self.written(value)))
        };
        Vec::from_iter(self.figures.iter().filter_map(show)).join(", ")
    }

    pub fn verdict(&self) -> &'static str {
        let values = || self.figures.iter().map(|(_, value)| *value);
        if values().flatten().any(|value| !self.holds(value)) {
            "**missed**"
        } else if values().all(|value| value.is_some()) {
            "met"
        } else {
            "not all measured"
        }
    }
}

fn workload(name: &str) -> &'static Workload {
    let found = WORKLOADS.iter().find(|workload| workload.name == name);
    found.expect("targets name workloads of the catalog")
}

fn each(names: &[&str], figure: impl Fn(&str) -> Option<f64>) -> Vec<Figure> {
    let label = |name: &str| name.rsplit("::").next().unwrap_or(name).to_owned();
    names
        .iter()
        .map(|name| (label(name), figure(name)))
        .collect()
}

pub fn target(claim: &'static str, figures: Vec<Figure>, decimals: usize, bound: Bound) -> Target {
    Target {
        claim,
        figures,
        decimals,
        bound,
    }
}

pub fn sandboxes(results: &Results) -> Vec<Target> {
    use Bound::{AtLeast, AtMost};
    use Config::{Pool, Runsc, Switches, Vmpl};

    let trips =
        |config| move |name: &str| results.count(workload(name), config, Counters::round_trips);
    let forwarded = |label: &str, count| {
        (
            label.into(),
            results.count(workload("call::getppid"), Switches, count),
        )
    };
    let suites = |figure: &dyn Fn(&Workload) -> Option<f64>| {
        each(&COMPUTE, |group| {
            mean_ratio(catalog::group(group).map(figure))
        })
    };
    let against_runsc = |name: &str| Some(results.ratio(name, Runsc, Vmpl)?.median);
    // Two workloads run at different moments, so each is first set against its own unconfined samples.
    let time = |name: &str| results.slowdown(name, Vmpl);
    let against = |base, config| {
        move |name: &str| Some(results.slowdown(name, config)? / results.slowdown(base, config)?)
    };
    vec![
        target(
            "With no vCPU spare, a forwarded call makes 1 round trip",
            each(&["call::getppid"], trips(Switches)),
            2,
            AtMost(1.0),
        ),
        target(
            "It makes no monitor entry and no RMPADJUST",
            vec![
                forwarded("entries", Counters::monitor_entries),
                forwarded("RMPADJUSTs", Counters::rmpadjusts),
            ],
            2,
            AtMost(0.0),
        ),
        target(
            "A denied, proxy-answered or vDSO call makes no round trip",
            each(&["call::denied", "call::getpid", "call::vdso"], trips(Vmpl)),
            2,
            AtMost(0.0),
        ),
        target(
            "With a vCPU spare, a frequent call makes 0.02 or fewer",
            each(&FREQUENT_CALLS, trips(Vmpl)),
            3,
            AtMost(0.02),
        ),
        target(
            "A sqlite3 transaction makes 5 or fewer",
            each(&["app::sqlite3"], trips(Vmpl)),
            2,
            AtMost(5.0),
        ),
        target(
            "An nginx request makes 0.5 or fewer",
            each(&["app::nginx"], trips(Vmpl)),
            2,
            AtMost(0.5),
        ),
        target(
            "With no vCPU spare, a fork and exec make 60 or fewer",
            each(&["task::exec"], trips(Switches)),
            1,
            AtMost(60.0),
        ),
        target(
            "They enter the monitor at most 20 times",
            each(&["task::exec"], |name| {
                results.count(workload(name), Switches, Counters::monitor_entries)
            }),
            1,
            AtMost(20.0),
        ),
        target(
            "With no vCPU spare, mmap, touch and munmap of 64 KiB make 3 round trips or fewer",
            each(&["memory::mmap"], trips(Switches)),
            1,
            AtMost(3.0),
        ),
        target(
            "Sequential first touch makes 1 or fewer for 32 pages",
            each(&["memory::touch", "memory::touch-huge"], |name| {
                Some(32.0 * trips(Switches)(name)?)
            }),
            2,
            AtMost(1.0),
        ),
        target(
            "mmap, touch and munmap of 64 KiB from the pool make 0.05 or fewer",
            each(&["memory::mmap"], trips(Pool)),
            3,
            AtMost(0.05),
        ),
        target(
            "Compute takes at most 1.03 times unconfined",
            suites(&|workload| results.slowdown(workload.name, Vmpl)),
            3,
            AtMost(1.03),
        ),
        target(
            "Projected to hardware, at most 1.01 times",
            suites(&|workload| results.projection(workload, Vmpl)),
            3,
            AtMost(1.01),
        ),
        target(
            "sqlite3, Redis, nginx and `make -j2` take at most 1.5 times unconfined",
            each(&PROGRAMS, time),
            2,
            AtMost(1.5),
        ),
        target(
            "Projected to hardware, they take at most 1.3 times",
            each(&PROGRAMS, |name| results.projection(workload(name), Vmpl)),
            2,
            AtMost(1.3),
        ),
        target(
            "`mprotect` beside a busy thread takes at most 10 times unconfined",
            each(&["memory::mprotect"], time),
            1,
            AtMost(10.0),
        ),
        target(
            "Syscalls take runsc at least 10 times as long",
            each(&SYSCALLS, against_runsc),
            1,
            AtLeast(10.0),
        ),
        target(
            "Every workload with I/O takes runsc longer",
            each(&IO, against_runsc),
            2,
            AtLeast(1.01),
        ),
        target(
            "Starting a sandbox adds at most the time of 20 fork-and-execs",
            each(&["task::start"], |name| {
                Some(results.slowdown(name, Vmpl)? - 1.0)
            }),
            1,
            AtMost(20.0),
        ),
        target(
            "The cost of a call is flat: at most 1.25 times that with one thread",
            each(
                &["scale::4-threads", "scale::16-threads", "scale::64-threads"],
                against("scale::1-thread", Switches),
            ),
            2,
            AtMost(FLAT),
        ),
        target(
            "The cost of a page is flat: at most 1.25 times that at 100 MiB",
            each(&["scale::1-gib"], against("scale::100-mib", Vmpl)),
            2,
            AtMost(FLAT),
        ),
        target(
            "The cost of mapping code is flat: at most 1.25 times that among 400 mappings",
            each(
                &["scale::4000-mappings"],
                against("scale::400-mappings", Switches),
            ),
            2,
            AtMost(FLAT),
        ),
        target(
            "The cost of a call is flat in rules about others: at most 1.25 times that with one rule",
            each(&["scale::1000-rules"], against("scale::1-rule", Vmpl)),
            2,
            AtMost(FLAT),
        ),
        target(
            "A policy of 1,000 rules compiles within 50 ms, on the host",
            vec![(
                "`vmpl policy check`".into(),
                median(results.policy_checks.iter().map(|seconds| seconds * 1e3)),
            )],
            1,
            AtMost(50.0),
        ),
    ]
}

/// `results` are those from the guest for enclaves.
pub fn enclaves(results: &Results) -> Vec<Target> {
    use Bound::{AtMost, Under};
    use Config::{Enclave, Vmpl};

    const INSIDE: [&str; 5] = [
        "enclave::getppid",
        "enclave::futex",
        "enclave::pipe",
        "enclave::mmap",
        "enclave::tmp",
    ];
    const FILES: [&str; 2] = ["enclave::read", "enclave::write"];
    const SERVERS: [&str; 3] = ["enclave::sqlite3", "enclave::redis", "enclave::nginx"];
    const THREADS: [&str; 2] = ["enclave::1-thread", "enclave::2-threads"];

    let trips = |name: &str| results.count(workload(name), Enclave, Counters::round_trips);
    let time = |name: &str| results.slowdown(name, Enclave);
    let added_seconds = |name: &str| {
        let rounds = results
            .samples(name, Enclave)
            .iter()
            .zip(results.samples(name, Vmpl));
        median(rounds.map(|(enclave, sandbox)| (enclave.time() - sandbox.time()) / 1e9))
    };
    let mib =
        |kib: fn(&IdleEnclave) -> u64| Some(kib(results.idle_enclave.as_ref()?) as f64 / 1024.0);
    vec![
        target(
            "getppid, futexes, pipes, mmap and files in /tmp make no round trip",
            each(&INSIDE, trips),
            2,
            AtMost(0.0),
        ),
        target(
            "A sequential 2 KiB read or write of an outside file makes 0.05 or fewer",
            each(&FILES, trips),
            3,
            AtMost(0.05),
        ),
        target(
            "It takes at most 2 times unconfined",
            each(&FILES, time),
            2,
            AtMost(2.0),
        ),
        target(
            "sqlite3, Redis and nginx take at most 1.5 times unconfined",
            each(&SERVERS, time),
            2,
            AtMost(1.5),
        ),
        target(
            "Compute on one vCPU and on two is no slower than in a sandbox: the ratio is at most 1",
            each(&THREADS, |name| {
                Some(results.ratio(name, Enclave, Vmpl)?.median)
            }),
            2,
            AtMost(1.0),
        ),
        target(
            "Starting `true` takes under 0.5 s more than in a sandbox",
            each(&["enclave::start"], added_seconds),
            3,
            Under(0.5),
        ),
        target(
            "An idle enclave takes under 8 MiB",
            vec![
                ("charged to its cgroup".into(), mib(|idle| idle.charged_kib)),
                ("granted to VMPL2".into(), mib(|idle| idle.granted_kib)),
            ],
            2,
            Under(8.0),
        ),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn servers(slowdowns: &[f64]) -> (String, &'static str) {
        let mut results = Results::empty();
        for (name, slowdown) in PROGRAMS.iter().zip(slowdowns) {
            results.add_times(name, Config::Unconfined, &[1.0]);
            results.add_times(name, Config::Vmpl, &[*slowdown]);
            results.add_times(name, Config::Both, &[1.0]);
        }
        let targets = sandboxes(&results);
        let target = targets
            .iter()
            .find(|target| target.claim.starts_with("sqlite3"))
            .unwrap();
        (target.figures(), target.verdict())
    }

    #[test]
    fn a_target_is_met_only_if_every_figure_is_there_and_holds() {
        assert_eq!(servers(&[1.0, 1.2, 1.3, 1.504]).1, "met");
        assert_eq!(servers(&[1.0, 1.2]).1, "not all measured");
        assert_eq!(
            servers(&[1.0, 1.51]),
            ("sqlite3 1.00, redis **1.51**".into(), "**missed**")
        );
    }

    #[test]
    fn an_enclaves_start_is_judged_by_the_seconds_that_it_adds_to_a_sandboxs() {
        let judge = |seconds: f64| {
            let mut results = Results::empty();
            results.add_times("enclave::start", Config::Vmpl, &[1e9]);
            results.add_times("enclave::start", Config::Enclave, &[seconds * 1e9]);
            let target = enclaves(&results)
                .into_iter()
                .find(|target| target.claim.starts_with("Starting"))
                .unwrap();
            (target.figures(), target.verdict())
        };
        assert_eq!(judge(1.25), ("start 0.250".into(), "met"));
        assert_eq!(judge(1.5).1, "**missed**");
    }

    #[test]
    fn nothing_measured_meets_nothing() {
        assert!(
            [sandboxes, enclaves]
                .iter()
                .flat_map(|targets| targets(&Results::empty()))
                .all(|target| target.verdict() == "not all measured")
        );
    }
}
