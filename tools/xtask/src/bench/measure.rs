//! Takes the samples, by the protocol in `tools/bench/work.c`.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, TcpListener};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::catalog::{Config, Guest, Place, Workload};
use super::counts::Counters;
use super::inputs::Inputs;
use super::results::{IdleEnclave, Measured, Sample, Series};
use super::shell::{Channel, Shell};
use super::startup;
use crate::command;
use crate::project::Project;

/// A configuration gets no further sample of a workload after this long, unless they were asked for.
const ENOUGH: Duration = Duration::from_secs(12);
const WARM_UP_IN_MILLISECONDS: u64 = 20;
const SLICE: &str = "/sys/module/vmpl/parameters/slice_us";
/// A tmpfs, in gVisor too.
const SCRATCH: &str = "/dev/shm";
/// A tmpfs of the guest's that an enclave shares with it, which /dev/shm is not.
const OUTSIDE_SCRATCH: &str = "/var/tmp";
/// An idle gVisor keeps waking, which would disturb the others' samples. It is frozen meanwhile.
const RUNSC_CGROUP: &str = "/sys/fs/cgroup/runsc";

/// The guest, and the host for the native times.
pub struct Bench {
    guest: Machine,
    host: Machine,
    /// Removed after the host's shell has ended.
    _scratch: TempDir,
}

impl Bench {
    pub fn start(project: &Project, inputs: &Inputs, guest: Guest, cpus: u32) -> Result<Self> {
        let counters = project.work.lock("bench-counters")?.path("counters.json");
        let mut boot = project.vmpl();
        boot.args([
            "boot",
            "--memory=2G",
            "--timeout=120m",
            &format!("--cpus={cpus}"),
            "--counters",
        ])
        .arg(&counters)
        .arg("--console")
        .arg(counters.with_file_name("console"))
        .env("PATH", super::SYSTEM_PATH)
        .current_dir(inputs.work.dir());
        for dir in [&inputs.root].into_iter().chain(&inputs.runsc) {
            boot.arg(format!("--share={}:static", dir.display()));
        }
        let scratch = match guest {
            Guest::Stock => SCRATCH,
            Guest::Enclaves => {
                boot.arg("--enclave");
                OUTSIDE_SCRATCH
            }
        };
        let runsc = inputs.runsc.as_deref().unwrap_or(Path::new("/usr/bin"));
        // A page's first use costs the host a fault of its own. dd keeps that out of the samples.
        let set_up = format!(
            "dd if=/dev/zero of=/dev/null bs=1700M count=1 status=none
             cp -R bench /run
             mkdir {RUNSC_CGROUP}
             mount --bind '{}/usr' /usr
             export BENCH=/run/bench SCRATCH={scratch} PRIVATE=/tmp PATH=/run/bench:$PATH:'{}'
             cd $BENCH",
            inputs.root.display(),
            runsc.display()
        );
        let guest = Shell::start(boot.args(["--", "bash"]), &set_up).context("no guest")?;

        let scratch = tempfile::tempdir_in(SCRATCH)?;
        let mut bash = command::new("bash");
        bash.current_dir(inputs.work.dir())
            .env("SCRATCH", scratch.path())
            .env("PRIVATE", scratch.path())
            .env_remove("LD_LIBRARY_PATH");
        let set_up = "export BENCH=$PWD/bench PATH=$PWD/bench:$PWD/host:/usr/bin:/bin";
        Ok(Self {
            guest: Machine::new(guest, Some(counters)),
            host: Machine::new(Shell::start(&mut bash, set_up)?, None),
            _scratch: scratch,
        })
    }

    pub fn measure(
        &mut self,
        workload: &Workload,
        configs: &[Config],
        samples: Option<NonZero<usize>>,
    ) -> Result<Measured> {
        let mut configs = configs.to_vec();
        configs.retain(|config| workload.runs_under(*config));
        let guest = self.guest.measure(workload, &configs, samples);
        let guest = guest.with_context(|| format!("the guest is lost in {}", workload.name))?;
        let mut native = None;
        if workload.has_native_time() {
            let mut series = self.host.measure(workload, &[Config::Unconfined], None)?;
            native = series.remove(&Config::Unconfined);
        }
        Ok(Measured { native, guest })
    }

    pub fn idle_enclave(&mut self) -> Result<IdleEnclave> {
        let counters = self
            .guest
            .counters
            .as_deref()
            .expect("a guest has counters");
        startup::idle_enclave(&mut self.guest.shell, counters)
            .context("cannot measure an idle enclave")
    }
}

struct Machine {
    shell: Shell,
    counters: Option<PathBuf>,
    /// By configuration, and whether the shell is inside its sandbox or beside it.
    channels: BTreeMap<(Config, bool), Channel>,
}

impl Machine {
    fn new(shell: Shell, counters: Option<PathBuf>) -> Self {
        Self {
            shell,
            counters,
            channels: BTreeMap::new(),
        }
    }

    /// Each round takes one sample in every configuration, so that drift hits all alike.
    fn measure(
        &mut self,
        workload: &Workload,
        configs: &[Config],
        samples: Option<NonZero<usize>>,
    ) -> Result<BTreeMap<Config, Series>> {
        let mut runs = Vec::from_iter(
            configs
                .iter()
                .map(|&config| (config, Series::default(), Duration::ZERO)),
        );
        for (config, series, _) in &mut runs {
            self.attempt(*config, series, |machine| machine.begin(workload, *config))?;
        }
        for _ in 0..samples.map_or(workload.samples, NonZero::get) {
            for (config, series, spent) in &mut runs {
                if samples.is_none() && *spent > ENOUGH {
                    continue;
                }
                let start = Instant::now();
                let sample = self.attempt(*config, series, |machine| {
                    machine.sample(workload, *config, workload.milliseconds)
                })?;
                series.samples.extend(sample);
                *spent += start.elapsed();
            }
            runs.rotate_left(1);
        }
        for (config, series, _) in &mut runs {
            self.attempt(*config, series, |machine| machine.finish(workload, *config))?;
        }
        Ok(runs
            .into_iter()
            .map(|(config, series, _)| (config, series))
            .collect())
    }

    /// A step that fails spoils its series and its sandbox, and the run goes on.
    fn attempt<T>(
        &mut self,
        config: Config,
        series: &mut Series,
        step: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        if series.failure.is_some() {
            return Ok(None);
        }
        self.set_frozen(config, false)?;
        let outcome = step(self).and_then(|value| self.set_frozen(config, true).and(Ok(value)));
        let error = match outcome {
            Ok(value) => return Ok(Some(value)),
            Err(error) => format!("{error:#}"),
        };
        for inside in [true, false] {
            if let Some(channel) = self.channels.remove(&(config, inside)) {
                self.shell.close(channel).context(error.clone())?;
            }
        }
        *series = Series {
            samples: Vec::new(),
            failure: Some(error),
        };
        Ok(None)
    }

    fn set_frozen(&mut self, config: Config, frozen: bool) -> Result<()> {
        if config != Config::Runsc {
            return Ok(());
        }
        let state = u8::from(frozen);
        self.shell
            .run(&format!("echo {state} >{RUNSC_CGROUP}/cgroup.freeze"))
    }

    fn tell(&mut self, config: Config, inside: bool, line: &str) -> Result<()> {
        let channel = match self.channels.get(&(config, inside)) {
            Some(channel) => *channel,
            None if inside && config == Config::Runsc => {
                let join = format!("echo 0 >{RUNSC_CGROUP}/cgroup.procs");
                self.shell
                    .open(&format!("{join} && {}", config.launcher()))?
            }
            None if inside => self.shell.open(&config.launcher())?,
            None => self.shell.open("")?,
        };
        self.channels.insert((config, inside), channel);
        self.shell.tell(channel, line)
    }

    fn tell_workload(&mut self, workload: &Workload, config: Config, line: &str) -> Result<()> {
        self.tell(config, workload.place == Place::Inside, line)
    }

    fn begin(&mut self, workload: &Workload, config: Config) -> Result<()> {
        if let Some(microseconds) = workload.slice.filter(|_| config != Config::Unconfined) {
            self.tell(
                config,
                false,
                &format!("echo {microseconds} >{SLICE}; echo @status $?"),
            )?;
            self.expect_success()?;
        }
        let command = workload.command;
        let command = match workload.place {
            Place::UnderRules(count) if config != Config::Unconfined => {
                format!("vmpl run -p $BENCH/{count}.toml -- {command}")
            }
            Place::Inside | Place::UnderRules(_) => command.into(),
            Place::Launching => format!("{command} {} /bin/true", config.launcher()),
            Place::ClientOf(server) => {
                let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
                    .local_addr()?
                    .port();
                self.tell(config, true, &format!("servers.sh {server} {port} &"))?;
                format!("{command} {port}")
            }
        };
        let line = format!("{command}; echo @status $?");
        self.tell_workload(workload, config, &line)?;
        self.shell.expect("ready")?;
        if !workload.slow || config == Config::Unconfined {
            self.sample(workload, config, WARM_UP_IN_MILLISECONDS)?;
        }
        Ok(())
    }

    fn sample(&mut self, workload: &Workload, config: Config, milliseconds: u64) -> Result<Sample> {
        self.tell_workload(workload, config, &format!("{milliseconds}000000"))?;
        let mut mark = || -> Result<Counters> {
            self.shell.expect("mark")?;
            let counters = self.counters.as_deref().map(Counters::now).transpose()?;
            self.tell_workload(workload, config, "")?;
            Ok(counters.unwrap_or_default())
        };
        let (before, after) = (mark()?, mark()?);
        let line = self.shell.expect("sample")?;
        self.shell.expect("ready")?;

        let (operations, nanoseconds) = line.split_once(' ').context("half a sample")?;
        let sample = Sample {
            operations: operations.parse()?,
            nanoseconds: nanoseconds.parse()?,
            counters: after.since(&before),
        };
        ensure!(sample.operations > 0.0, "a sample without an operation");
        Ok(sample)
    }

    fn finish(&mut self, workload: &Workload, config: Config) -> Result<()> {
        self.tell_workload(workload, config, "0")?;
        self.expect_success()?;
        if let Place::ClientOf(_) = workload.place {
            self.tell(config, true, "kill $! && wait $!; echo @status $?")?;
            self.expect_success()?;
        }
        Ok(())
    }

    fn expect_success(&mut self) -> Result<()> {
        let status = self.shell.expect("status")?;
        ensure!(status == "0", "status {status}");
        Ok(())
    }
}
