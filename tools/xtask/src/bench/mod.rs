//! `cargo xtask bench`: what confinement costs, beside the alternatives.
//!
//! The workloads themselves are the C programs in `tools/bench/`. docs/performance.md has the method.

mod bundles;
mod catalog;
mod chart;
mod counts;
mod inputs;
mod measure;
mod projection;
mod report;
mod results;
mod shell;
mod start;
mod startup;
mod stats;
mod targets;
mod workers;

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::project::Project;
use crate::{dist, files};
use catalog::{Config, ENCLAVE, Guest};
use inputs::Inputs;
use measure::Bench;
use results::Results;

/// Filters select these as they do workloads.
const BOOT: &str = "boot";
const START: &str = "run-start";
const POLICY: &str = "policy-check";
const FOOTPRINT: &str = "footprint";
const IDLE_ENCLAVE: &str = "enclave::idle";
/// The guest follows the caller's `PATH`, and a virtual environment there would change the figures.
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(clap::Args)]
pub struct Options {
    /// Run only the workloads whose names contain one of these, such as `call::` or `redis`
    filters: Vec<String>,
    /// Run only these configurations, beside `unconfined`
    #[arg(short, long, value_delimiter = ',')]
    config: Vec<Config>,
    /// Take this many samples of each workload, not its own number
    #[arg(long)]
    samples: Option<NonZero<usize>>,
    /// The guest's vCPUs. The host should have as many idle cores
    #[arg(long, default_value = "2")]
    cpus: NonZero<u32>,
    /// How often to time `vmpl run -- true`
    #[arg(long, default_value = "9")]
    runs: NonZero<usize>,
    /// Also time a first run, with an empty cache and an empty target directory
    #[arg(long)]
    cold: bool,
    /// Name the workloads, and run nothing
    #[arg(long, exclusive = true)]
    list: bool,
    /// Run nothing, and report on the results.json of an earlier run
    #[arg(long, value_name = "FILE", conflicts_with_all = ["filters", "config", "samples", "cpus", "runs", "cold"])]
    from: Option<PathBuf>,
    /// Rewrite the figures of docs/performance.md, and its chart. With the filter `enclave::`, `bundle::`, `worker::`, `large-file` or `run-start`, only those
    #[arg(long, conflicts_with = "config")]
    update_docs: bool,
}

impl Options {
    fn selects(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }

    /// Empty if those asked for give no reason to boot `guest`.
    fn configs(&self, guest: Guest) -> Vec<Config> {
        let mut configs = guest.configs().to_vec();
        if !self.config.is_empty() {
            let is_wanted =
                |config: &Config| (*config == Config::Enclave) == (guest == Guest::Enclaves);
            let boots = self.config.iter().any(is_wanted);
            configs.retain(|config| {
                boots && (self.config.contains(config) || *config == Config::Unconfined)
            });
        }
        configs
    }
}

pub fn run(project: &Project, options: &Options) -> Result<()> {
    let names = catalog::WORKLOADS.iter().map(|workload| workload.name);
    let names = names.chain([IDLE_ENCLAVE]).chain(bundles::NAMES);
    let names = names.chain(workers::NAMES);
    let names = Vec::from_iter(names.chain([BOOT, START, POLICY, FOOTPRINT]));
    if options.list {
        println!("{}", names.join("\n"));
        return Ok(());
    }
    for filter in &options.filters {
        ensure!(
            names.iter().any(|name| name.contains(filter)),
            "no workload's name contains `{filter}`: `cargo xtask bench --list` names them"
        );
    }
    let alone = [
        ENCLAVE,
        bundles::GROUP,
        workers::GROUP,
        bundles::LARGE,
        START,
    ];
    ensure!(
        !options.update_docs
            || options
                .filters
                .iter()
                .all(|filter| alone.contains(&filter.trim_end_matches(':'))),
        "--update-docs takes a whole run, or the filter `{ENCLAVE}::`, `{}::`, `{}::`, `{}` or `{START}`",
        bundles::GROUP,
        workers::GROUP,
        bundles::LARGE
    );

    let out = project.target.join("bench");
    let results = match &options.from {
        Some(file) => Results::read(file)?,
        None => take(project, options, &out.join("results.json"))?,
    };
    let (sections, chart) = (report::sections(&results), chart::draw(&results));
    let mut parts = report::enclave_sections(&results);
    parts.extend(report::bundle_sections(&results));
    parts.extend(report::worker_sections(&results));
    parts.extend(report::start_sections(&results));
    let markdown = report::markdown(sections.iter().chain(&parts));
    print!("{markdown}");
    files::write(&out.join("results.md"), markdown)?;
    files::write(&out.join("performance.svg"), &chart)?;
    eprintln!("xtask: the results are in {}", out.display());

    let failed = results.our_failures();
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    if options.update_docs {
        let enclaves = results.enclaves.as_deref();
        let only_parts = !parts.is_empty() && results.workloads.is_empty();
        ensure!(
            (only_parts || results.is_whole(Guest::Stock))
                && enclaves.is_none_or(|part| part.is_whole(Guest::Enclaves))
                && !results.bundles.is_partial(results.host.gigahertz)
                && !results.workers.is_partial(),
            "the docs take only the results of a whole run, or of all of `{ENCLAVE}::`, `{}::` or `{}::`",
            bundles::GROUP,
            workers::GROUP
        );
        let page = project.root.join("docs/performance.md");
        let mut text = report::splice(&files::read_text(&page)?, &parts)?;
        if !only_parts {
            text = report::splice(&text, &sections)?;
            files::write(&page.with_extension("svg"), chart)?;
        }
        files::write(&page, text)?;
    }
    Ok(())
}

/// Measures. `file` is kept up to date, so that a run which breaks off loses nothing.
fn take(project: &Project, options: &Options, file: &Path) -> Result<Results> {
    dist::build(project, &[])?;
    let mut results = Results::new(options.cpus.get())?;
    for guest in [Guest::Stock, Guest::Enclaves] {
        take_in(guest, project, options, &mut results, file)?;
    }
    bundles::measure(project, options, &mut results, |it| it.write(file))?;
    workers::measure(project, options, &mut results, |it| it.write(file))?;
    if options.selects(BOOT) {
        eprintln!("xtask: {BOOT}");
        results.boot = startup::warm(project, options.runs.get())?;
    }
    if options.selects(START) {
        eprintln!("xtask: {START}");
        results.starts = start::measure(project, options.runs.get())?;
    }
    if options.selects(POLICY) {
        results.policy_checks = startup::policy_checks(project, options.runs.get())?;
    }
    if options.selects(FOOTPRINT) {
        eprintln!("xtask: {FOOTPRINT}");
        results.footprints = startup::memory(project)?;
    }
    results.write(file)?;
    if options.cold {
        results.cold = Some(startup::cold(project)?);
        results.write(file)?;
    }
    Ok(results)
}

/// Boots `guest`, if anything is to be measured there.
fn take_in(
    guest: Guest,
    project: &Project,
    options: &Options,
    results: &mut Results,
    file: &Path,
) -> Result<()> {
    let configs = options.configs(guest);
    let workloads = Vec::from_iter(
        guest
            .workloads()
            .filter(|workload| options.selects(workload.name)),
    );
    let idle_enclave = guest == Guest::Enclaves && options.selects(IDLE_ENCLAVE);
    if configs.is_empty() || (workloads.is_empty() && !idle_enclave) {
        return Ok(());
    }
    let inputs = Inputs::get(project, &workloads, &configs)?;
    let mut bench = Bench::start(project, &inputs, guest, options.cpus.get())?;
    for workload in catalog::REFERENCES.iter().chain(workloads) {
        let start = Instant::now();
        let measured = bench.measure(workload, &configs, options.samples)?;
        let part = results.part(guest)?;
        part.workloads.insert(workload.name.into(), measured);
        eprintln!(
            "xtask: {}, in {:.1} s",
            workload.name,
            start.elapsed().as_secs_f64()
        );
        eprint!("{}", report::progress(part, workload));
        results.write(file)?;
    }
    if idle_enclave {
        eprintln!("xtask: {IDLE_ENCLAVE}");
        results.part(guest)?.idle_enclave = Some(bench.idle_enclave()?);
        results.write(file)?;
    }
    Ok(())
}
