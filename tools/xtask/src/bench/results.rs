//! All that a run measured, as `results.json` holds it.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::catalog::{Config, Guest, Workload};
use super::counts::Counters;
use super::stats::{Summary, median};
use crate::files;

const VERSION: u32 = 2;

/// In version 1 the built-in policy had no hotcalls, and a configuration of that name had them.
fn upgrade(results: &mut Value) {
    results["version"] = VERSION.into();
    let workloads = results["workloads"].as_object_mut();
    for measured in workloads.into_iter().flat_map(|all| all.values_mut()) {
        let Some(series) = measured["guest"].as_object_mut() else {
            continue;
        };
        for (old, new) in [("vmpl", "switches"), ("hotcalls", "vmpl")] {
            if let Some(samples) = series.remove(old) {
                series.insert(new.into(), samples);
            }
        }
    }
}

#[derive(Default, Deserialize, Serialize)]
pub struct Results {
    version: u32,
    pub host: Host,
    pub vcpus: u32,
    pub workloads: BTreeMap<String, Measured>,
    /// The seconds of each `vmpl run -- true`.
    pub boot: Vec<f64>,
    /// The seconds of each `vmpl policy check` of many rules.
    pub policy_checks: Vec<f64>,
    #[serde(default)]
    pub starts: Vec<super::start::Start>,
    #[serde(default)]
    pub bundles: super::bundles::Bundles,
    #[serde(default)]
    pub workers: super::workers::Workers,
    pub footprints: Vec<Footprint>,
    pub cold: Option<Cold>,
    /// What was measured in the guest for enclaves, which has references of its own.
    pub enclaves: Option<Box<Results>>,
    /// Only within [`Self::enclaves`].
    pub idle_enclave: Option<IdleEnclave>,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Host {
    pub processor: String,
    pub cores: usize,
    /// Of the time-stamp counter, which is what published cycles count.
    pub gigahertz: f64,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Measured {
    /// On the host, unconfined.
    pub native: Option<Series>,
    pub guest: BTreeMap<Config, Series>,
}

/// One sample from each round, or why there is none.
#[derive(Default, Deserialize, Serialize)]
pub struct Series {
    pub samples: Vec<Sample>,
    pub failure: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Sample {
    pub operations: f64,
    pub nanoseconds: f64,
    /// For the whole guest, between the sample's marks.
    pub counters: Counters,
}

#[derive(Deserialize, Serialize)]
pub struct Footprint {
    pub mapped_mib: i64,
    pub default_kib: i64,
    pub strict_kib: i64,
}

#[derive(Deserialize, Serialize)]
pub struct IdleEnclave {
    /// To its cgroup: its pages, and its processes in Linux.
    pub charged_kib: u64,
    /// To VMPL2, by the emulator's count.
    pub granted_kib: u64,
}

/// In seconds.
#[derive(Deserialize, Serialize)]
pub struct Cold {
    pub set_up: f64,
    pub digest: f64,
}

impl Sample {
    pub fn time(&self) -> f64 {
        self.nanoseconds / self.operations
    }
}

impl Host {
    fn describe() -> Result<Self> {
        let info = files::read_text(Path::new("/proc/cpuinfo"))?;
        let field = |name: &str| {
            let line = info.lines().find(|line| line.starts_with(name));
            let (_, value) = line
                .and_then(|line| line.split_once(": "))
                .with_context(|| format!("/proc/cpuinfo has no {name}"))?;
            anyhow::Ok(value)
        };
        Ok(Self {
            processor: field("model name")?.into(),
            cores: thread::available_parallelism()?.get(),
            // Unlike "cpu MHz", this does not follow the load.
            gigahertz: field("bogomips")?.parse::<f64>()? / 2000.0,
        })
    }
}

impl Results {
    pub fn new(vcpus: u32) -> Result<Self> {
        Ok(Self {
            version: VERSION,
            host: Host::describe()?,
            vcpus,
            ..Self::default()
        })
    }

    pub fn read(file: &Path) -> Result<Self> {
        let bytes = files::read(file)?;
        let parse = || {
            let mut json: Value = serde_json::from_slice(&bytes)?;
            if json["version"] == 1 {
                upgrade(&mut json);
            }
            let version = &json["version"];
            ensure!(
                *version == VERSION,
                "its version is {version}, not {VERSION}"
            );
            Ok(Self::deserialize(json)?)
        };
        parse().with_context(|| format!("{} holds no results", file.display()))
    }

    pub fn write(&self, file: &Path) -> Result<()> {
        files::write(file, serde_json::to_vec(self)?)
    }

    /// Where the figures from `guest` go.
    pub fn part(&mut self, guest: Guest) -> Result<&mut Self> {
        Ok(match guest {
            Guest::Stock => self,
            Guest::Enclaves => {
                let empty = Box::new(Self::new(self.vcpus)?);
                self.enclaves.get_or_insert(empty)
            }
        })
    }

    pub fn series(&self, workload: &str, config: Config) -> Option<&Series> {
        self.workloads.get(workload)?.guest.get(&config)
    }

    pub fn samples(&self, workload: &str, config: Config) -> &[Sample] {
        self.series(workload, config)
            .map_or(&[], |series| &series.samples)
    }

    /// The time of an operation under `config`, over that under `base` in the same round.
    pub fn ratio(&self, workload: &str, config: Config, base: Config) -> Option<Summary> {
        let rounds = self
            .samples(workload, config)
            .iter()
            .zip(self.samples(workload, base));
        Summary::of(rounds.map(|(sample, base)| sample.time() / base.time()))
    }

    /// The median time against unconfined.
    pub fn slowdown(&self, workload: &str, config: Config) -> Option<f64> {
        Some(self.ratio(workload, config, Config::Unconfined)?.median)
    }

    /// The fastest of our configurations.
    pub fn best(&self, workload: &str) -> Option<Config> {
        let timed = Config::OURS
            .into_iter()
            .filter_map(|config| Some((config, self.slowdown(workload, config)?)));
        timed
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(config, _)| config)
    }

    pub fn native_nanoseconds(&self, workload: &str) -> Option<f64> {
        median(
            self.workloads
                .get(workload)?
                .native
                .as_ref()?
                .samples
                .iter()
                .map(Sample::time),
        )
    }

    /// The workload, the configuration unless it is the host, and the reason.
    pub fn failures(&self) -> impl Iterator<Item = (&str, Option<Config>, &str)> {
        self.workloads.iter().flat_map(|(name, measured)| {
            let guest = measured
                .guest
                .iter()
                .map(|(config, series)| (Some(*config), series));
            let all = guest.chain(measured.native.iter().map(|series| (None, series)));
            all.filter_map(|(config, series)| {
                Some((name.as_str(), config, series.failure.as_deref()?))
            })
        })
    }

    /// That strace or gVisor cannot run something is a result. Any other failure is a bug.
    pub fn our_failures(&self) -> Vec<&str> {
        let ours = self
            .failures()
            .filter(|(_, config, _)| !matches!(config, Some(Config::Strace | Config::Runsc)));
        let mut names = Vec::from_iter(ours.map(|(name, ..)| name));
        names.dedup();
        names.extend(self.enclaves.iter().flat_map(|part| part.our_failures()));
        names
    }

    /// Whether these, the figures from `guest`, have all that runs there.
    pub fn is_whole(&self, guest: Guest) -> bool {
        let has = |workload: &Workload| {
            guest.configs().iter().all(|&config| {
                !workload.runs_under(config) || self.series(workload.name, config).is_some()
            })
        };
        guest.workloads().all(has) && (guest == Guest::Stock || self.idle_enclave.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Results {
        pub fn empty() -> Self {
            let host = Host {
                gigahertz: 2.0,
                ..Host::default()
            };
            Self {
                version: VERSION,
                host,
                ..Self::default()
            }
        }

        pub fn add(
            &mut self,
            name: &str,
            config: Config,
            operations: f64,
            nanoseconds: f64,
            counters: Counters,
        ) {
            let guest = &mut self.workloads.entry(name.into()).or_default().guest;
            let sample = Sample {
                operations,
                nanoseconds,
                counters,
            };
            guest.entry(config).or_default().samples.push(sample);
        }

        pub fn add_times(&mut self, name: &str, config: Config, times: &[f64]) {
            for time in times {
                self.add(name, config, 10.0, 10.0 * time, Counters::default());
            }
        }
    }

    #[test]
    fn drift_that_hits_a_whole_round_leaves_the_ratio_alone() {
        let mut results = Results::empty();
        results.add_times("w", Config::Unconfined, &[1.0, 5.0, 9.0]);
        results.add_times("w", Config::Vmpl, &[3.0, 15.0, 27.0]);
        results.add_times("w", Config::Pool, &[2.0]);
        let ratio = results
            .ratio("w", Config::Vmpl, Config::Unconfined)
            .unwrap();
        assert_eq!((ratio.median, ratio.spread), (3.0, Some(0.0)));
        assert_eq!(results.best("w"), Some(Config::Pool));
    }

    #[test]
    fn results_from_before_enclaves_are_read() {
        let mut results = Results::empty();
        results.add_times("w", Config::Vmpl, &[7.0]);
        let json = serde_json::to_string(&results).unwrap();
        let bundles = serde_json::to_string(&results.bundles).unwrap();
        let old = json
            .replace(&format!(r#","bundles":{bundles}"#), "")
            .replace(r#","enclaves":null,"idle_enclave":null"#, "")
            .replace(r#","granted_pages":[0,0,0,0]"#, "");
        assert!(
            !old.contains("enclave") && !old.contains("granted"),
            "{old}"
        );
        let read: Results = serde_json::from_str(&old).unwrap();
        assert_eq!(serde_json::to_string(&read).unwrap(), json);
    }

    #[test]
    fn results_of_this_version_and_the_first_are_read() {
        let dir = tempfile::tempdir().unwrap();
        let (file, mut results) = (dir.path().join("results.json"), Results::empty());
        results.add_times("w", Config::Runsc, &[7.0]);
        results.write(&file).unwrap();
        assert_eq!(
            Results::read(&file).unwrap().samples("w", Config::Runsc)[0].time(),
            7.0
        );

        let old = files::read_text(&file).unwrap();
        for (then, now) in [("vmpl", Config::Switches), ("hotcalls", Config::Vmpl)] {
            let old = old.replace(r#""version":2"#, r#""version":1"#);
            files::write(&file, old.replace("runsc", then)).unwrap();
            assert_eq!(Results::read(&file).unwrap().samples("w", now).len(), 1);
        }

        files::write(&file, r#"{"version":3}"#).unwrap();
        let error = format!("{:#}", Results::read(&file).err().unwrap());
        assert!(error.ends_with("its version is 3, not 2"), "{error}");
    }
}
