//! `cargo xtask bench`: what confinement costs, beside the alternatives.
//!
//! The workloads themselves are the C programs in `tools/bench/`. docs/performance.md has the method.

mod catalog;
mod chart;
mod counts;
mod inputs;
mod measure;
mod projection;
mod report;
mod results;
mod shell;
mod startup;
mod stats;
mod targets;

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::project::Project;
use crate::{dist, files};
use catalog::{Config, Workload};
use inputs::Inputs;
use measure::Bench;
use results::Results;

/// Filters select these as they do workloads.
const BOOT: &str = "boot";
const POLICY: &str = "policy-check";
const FOOTPRINT: &str = "footprint";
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
    /// Rewrite the figures of docs/performance.md, and its chart
    #[arg(long, conflicts_with_all = ["filters", "config"])]
    update_docs: bool,
}

impl Options {
    fn selects(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }
}

pub fn run(project: &Project, options: &Options) -> Result<()> {
    let names = catalog::WORKLOADS.iter().map(|workload| workload.name);
    let names = Vec::from_iter(names.chain([BOOT, POLICY, FOOTPRINT]));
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

    let out = project.target.join("bench");
    let results = match &options.from {
        Some(file) => Results::read(file)?,
        None => take(project, options, &out.join("results.json"))?,
    };
    let (sections, chart) = (report::sections(&results), chart::draw(&results));
    let markdown = report::markdown(&sections);
    print!("{markdown}");
    files::write(&out.join("results.md"), markdown)?;
    files::write(&out.join("performance.svg"), &chart)?;
    eprintln!("xtask: the results are in {}", out.display());

    let failed = results.our_failures();
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    if options.update_docs {
        ensure!(
            results.is_whole(),
            "the docs take only the results of a whole run"
        );
        let page = project.root.join("docs/performance.md");
        files::write(&page, report::splice(&files::read_text(&page)?, &sections)?)?;
        files::write(&page.with_extension("svg"), chart)?;
    }
    Ok(())
}

/// Measures. `file` is kept up to date, so that a run which breaks off loses nothing.
fn take(project: &Project, options: &Options, file: &Path) -> Result<Results> {
    dist::build(project, &[])?;
    let mut results = Results::new(options.cpus.get())?;
    let mut configs = Config::value_variants().to_vec();
    configs.retain(|config| {
        options.config.is_empty()
            || options.config.contains(config)
            || *config == Config::Unconfined
    });
    let mut workloads: Vec<&Workload> = catalog::WORKLOADS.iter().collect();
    workloads.retain(|workload| options.selects(workload.name));

    if !workloads.is_empty() {
        let inputs = Inputs::get(project, &workloads, &configs)?;
        let mut bench = Bench::start(project, &inputs, options.cpus.get())?;
        for workload in catalog::REFERENCES.iter().chain(workloads) {
            let start = Instant::now();
            let measured = bench.measure(workload, &configs, options.samples)?;
            results.workloads.insert(workload.name.into(), measured);
            results.write(file)?;
            eprintln!(
                "xtask: {}, in {:.1} s",
                workload.name,
                start.elapsed().as_secs_f64()
            );
            eprint!("{}", report::progress(&results, workload));
        }
    }
    if options.selects(BOOT) {
        eprintln!("xtask: {BOOT}");
        results.boot = startup::warm(project, options.runs.get())?;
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
