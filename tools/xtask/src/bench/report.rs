//! The results as Markdown.

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::catalog::{self, Config, SPIN, WORKLOADS, Workload};
use super::counts::Counters;
use super::results::Results;
use super::stats::{Summary, figure};
use super::targets::{self, Target};

/// A part of the report, and the region of the docs that has its name.
pub struct Section {
    name: &'static str,
    title: &'static str,
    text: String,
}

/// All but those about enclaves.
pub fn sections(results: &Results) -> Vec<Section> {
    with_figures([
        ("machine", "Machine", machine(results)),
        ("times", "Emulated time against unconfined", times(results)),
        (
            "counts",
            "Round trips / monitor entries / RMPADJUSTs for an operation",
            counts(results),
        ),
        (
            "projection",
            "Projection to hardware, against unconfined",
            projection(results),
        ),
        ("slices", "Slice length", slices(results)),
        ("targets", "Targets", verdicts(&targets::sandboxes(results))),
        ("boot", "Start-up", boot(results)),
        ("cold", "First run", cold(results)),
        ("footprint", "Memory", footprints(results)),
    ])
}

/// It can be measured and updated by itself.
pub fn start_sections(results: &Results) -> Vec<Section> {
    with_figures([(
        "start",
        "The start of a run",
        super::start::table(&results.starts),
    )])
}

pub fn enclave_sections(results: &Results) -> Vec<Section> {
    let Some(results) = results.enclaves.as_deref() else {
        return Vec::new();
    };
    with_figures([
        ("enclave-machine", "Enclaves: machine", machine(results)),
        (
            "enclave-times",
            "Enclaves: emulated time against unconfined",
            times(results),
        ),
        (
            "enclave-counts",
            "Enclaves: round trips / monitor entries / RMPADJUSTs for an operation",
            counts(results),
        ),
        (
            "enclave-projection",
            "Enclaves: projection to hardware, against unconfined",
            projection(results),
        ),
        (
            "enclave-targets",
            "Enclaves: targets",
            verdicts(&targets::enclaves(results)),
        ),
    ])
}

pub fn bundle_sections(results: &Results) -> Vec<Section> {
    let (bundles, gigahertz) = (&results.bundles, results.host.gigahertz);
    let mut sections = with_figures(bundles.tables(gigahertz));
    if !sections.is_empty() {
        let verdicts = verdicts(&bundles.targets(gigahertz));
        sections.extend(with_figures([
            ("bundle-machine", "Bundles: machine", machine(results)),
            ("bundle-targets", "Bundles: targets", verdicts),
        ]));
    }
    let large = ("large-file", "A large trusted file", bundles.large.table());
    sections.extend(with_figures([large]));
    sections
}

pub fn worker_sections(results: &Results) -> Vec<Section> {
    let mut sections = with_figures(results.workers.tables());
    if !sections.is_empty() {
        let verdicts = verdicts(&results.workers.targets());
        sections.extend(with_figures([
            ("worker-machine", "Workers: machine", machine(results)),
            ("worker-targets", "Workers: targets", verdicts),
        ]));
    }
    sections
}

/// Keeps those that the run has figures for.
fn with_figures(
    sections: impl IntoIterator<Item = (&'static str, &'static str, String)>,
) -> Vec<Section> {
    sections
        .into_iter()
        .map(|(name, title, text)| Section { name, title, text })
        .filter(|section| !section.text.is_empty())
        .collect()
}

pub fn markdown<'a>(sections: impl IntoIterator<Item = &'a Section>) -> String {
    let part = |Section { title, text, .. }: &Section| format!("## {title}\n\n{text}");
    Vec::from_iter(sections.into_iter().map(part)).join("\n")
}

/// Puts each section between `<!-- bench:NAME -->` and the next `<!-- /bench -->`.
pub fn splice(page: &str, sections: &[Section]) -> Result<String> {
    const END: &str = "<!-- /bench -->";
    sections
        .iter()
        .try_fold(page.to_owned(), |page, Section { name, text, .. }| {
            let start = format!("<!-- bench:{name} -->");
            let parts = page.split_once(&start).and_then(|(before, rest)| {
                let (old, after) = rest.split_once(END)?;
                (!old.contains("<!-- bench:")).then_some((before, after))
            });
            let (before, after) =
                parts.with_context(|| format!("the page lacks {start} or its {END}"))?;
            Ok(format!("{before}{start}\n\n{text}\n{END}{after}"))
        })
}

/// All that is known of one workload, for somebody who is watching.
pub fn progress(results: &Results, workload: &Workload) -> String {
    let mut text = String::new();
    for &config in Config::value_variants() {
        let count = |count| {
            results
                .count(workload, config, count)
                .map(figure)
                .unwrap_or_default()
        };
        match results
            .series(workload.name, config)
            .map(|series| &series.failure)
        {
            Some(Some(why)) => text += &format!("  {config:<10} failed: {why}\n"),
            Some(None) if !workload.group().is_empty() => {
                text += &format!(
                    "  {config:<10} {:<11} {:>6} round trips {:>6} slices {:>6} monitor entries {:>6} RMPADJUSTs {:>6} exits\n",
                    time(results, workload, config),
                    count(Counters::round_trips),
                    count(Counters::slices),
                    count(Counters::monitor_entries),
                    count(Counters::rmpadjusts),
                    count(Counters::all_exits),
                );
            }
            _ => {}
        }
    }
    text
}

/// Nothing, if there is no row.
pub fn table(header: &[String], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let body: String = rows.into_iter().map(|row| line(&row)).collect();
    match body.is_empty() {
        true => body,
        false => format!("{}|{}\n{body}", line(header), "---|".repeat(header.len())),
    }
}

/// A row for each workload that has any cell. `detail` is its second column.
fn by_config(
    configs: &[Config],
    heading: &str,
    detail: impl Fn(&Workload) -> Option<String>,
    cell: impl Fn(&Workload, Config) -> Option<String>,
) -> String {
    let listed = || WORKLOADS.iter().filter(|workload| workload.slice.is_none());
    let mut configs = configs.to_vec();
    configs.retain(|&config| listed().any(|workload| cell(workload, config).is_some()));
    let mut header = vec!["Workload".into(), heading.into()];
    header.extend(configs.iter().map(Config::to_string));
    let row = |workload: &Workload| {
        let cells = Vec::from_iter(configs.iter().map(|&config| cell(workload, config)));
        cells.iter().any(Option::is_some).then(|| {
            let cells = [Some(workload.name.into()), detail(workload)]
                .into_iter()
                .chain(cells);
            cells.map(Option::unwrap_or_default).collect()
        })
    };
    table(&header, listed().filter_map(row))
}

fn machine(results: &Results) -> String {
    let host = &results.host;
    format!(
        "{}, {} cores at {:.1} GHz. The emulated guest has {} vCPUs.\n",
        host.processor, host.cores, host.gigahertz, results.vcpus
    )
}

fn time(results: &Results, workload: &Workload, config: Config) -> String {
    match results.ratio(workload.name, config, Config::Unconfined) {
        Some(Summary {
            median,
            spread: Some(spread),
            ..
        }) => format!("{} ±{:.0}%", figure(median), 100.0 * spread),
        Some(Summary { median, .. }) => format!("{} (once)", figure(median)),
        None => "failed".into(),
    }
}

fn times(results: &Results) -> String {
    let mut text = by_config(
        &Config::value_variants()[1..],
        "An operation is",
        |workload| Some(workload.operation.into()),
        |workload, config| {
            results
                .series(workload.name, config)
                .map(|_| time(results, workload, config))
        },
    );
    for (workload, config, why) in results.failures() {
        let place = config.map_or("on the host".into(), |config| format!("under {config}"));
        text += &format!("\n{workload} failed {place}: `{}`\n", why.replace('`', "'"));
    }
    text
}

fn counts(results: &Results) -> String {
    let slices = |workload: &Workload| {
        results
            .count(workload, Config::Vmpl, Counters::slices)
            .map(figure)
    };
    by_config(
        &Config::OURS,
        "Timer slices under vmpl",
        slices,
        |workload, config| {
            let counts = [
                Counters::round_trips,
                Counters::monitor_entries,
                Counters::rmpadjusts,
            ];
            let counts = counts.map(|count| results.count(workload, config, count).map(figure));
            let counts: Vec<String> = counts.into_iter().collect::<Option<_>>()?;
            (!workload.computes()).then(|| counts.join(" / "))
        },
    )
}

fn projection(results: &Results) -> String {
    let native =
        |workload: &Workload| Some(figure(results.native_nanoseconds(workload.name)? / 1000.0));
    let table = by_config(&Config::OURS, "Native µs", native, |workload, config| {
        let ratio = results.projection(workload, config)?;
        let unpriced = results.count(workload, config, Counters::rmpadjusts)? >= 0.1;
        let ratio = if ratio < 1.1 {
            format!("{ratio:.3}")
        } else {
            figure(ratio)
        };
        Some(ratio + if unpriced { " †" } else { "" })
    });
    let timer = |(config, kernel): (Config, &str)| {
        let timer = results.timer(SPIN, config).filter(|_| !table.is_empty())?;
        Some(format!(
            "The {kernel}'s timer causes {:.1} exits every {:.2} ms, which would take {:.2}% of a processor.\n\n",
            timer.exits(),
            timer.period_ns / 1e6,
            100.0 * timer.share(results.host.gigahertz)
        ))
    };
    let kernels = [(Config::Vmpl, "proxy"), (Config::Enclave, "enclave kernel")];
    String::from_iter(kernels.into_iter().filter_map(timer)) + &table
}

fn slices(results: &Results) -> String {
    let workloads = Vec::from_iter(catalog::group("slice"));
    let row = |row: &[&Workload; 4]| {
        let times = row.map(|workload| {
            results
                .series(workload.name, Config::Vmpl)
                .map(|_| time(results, workload, Config::Vmpl))
        });
        let projection = results
            .projection(row[0], Config::Vmpl)
            .map(|ratio| format!("{ratio:.3}"));
        let length = row[0]
            .slice
            .map(|microseconds| format!("{microseconds} µs"));
        let is_measured = times.iter().any(Option::is_some);
        let [compute, mprotect, redis, build] = times;
        is_measured.then(|| {
            [length, compute, projection, mprotect, redis, build]
                .map(Option::unwrap_or_default)
                .into()
        })
    };
    table(
        &[
            "Slice",
            "nbench::numeric-sort",
            "The same, projected",
            "memory::mprotect",
            "app::redis",
            "app::build",
        ]
        .map(String::from),
        workloads.as_chunks().0.iter().filter_map(row),
    )
}

fn verdicts(targets: &[Target]) -> String {
    let rows = targets.iter().filter(|target| !target.figures().is_empty());
    table(
        &["Target", "Figures", "Verdict"].map(String::from),
        rows.map(|target| {
            vec![
                target.claim.into(),
                target.figures(),
                target.verdict().into(),
            ]
        }),
    )
}

fn boot(results: &Results) -> String {
    let describe = |Summary {
                        median,
                        least,
                        most,
                        ..
                    }| {
        format!(
            "A warm `vmpl run -- true`, the guest's boot included, takes {median:.2} s: the median of {} runs, from {least:.2} to {most:.2} s.\n",
            results.boot.len()
        )
    };
    Summary::of(results.boot.iter().copied())
        .map(describe)
        .unwrap_or_default()
}

fn cold(results: &Results) -> String {
    let Some(cold) = &results.cold else {
        return String::new();
    };
    format!(
        "From an empty cache and target directory, set-up takes {:.0} s, and then the right digest from a confined python3 takes {:.1} s.\n",
        cold.set_up, cold.digest
    )
}

fn footprints(results: &Results) -> String {
    table(
        &[
            "The program maps",
            "The sandbox costs",
            "With `--execute-only strict`",
        ]
        .map(String::from),
        results.footprints.iter().map(|footprint| {
            vec![
                format!("{} MiB", footprint.mapped_mib),
                format!("{} KiB", footprint.default_kib),
                format!("{} KiB", footprint.strict_kib),
            ]
        }),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn section(name: &'static str) -> Section {
        Section {
            name,
            title: "",
            text: "new\n".into(),
        }
    }

    #[test]
    fn a_section_replaces_its_own_region_and_nothing_else() {
        let page = "a\n<!-- bench:x -->old<!-- /bench -->\nb\n<!-- bench:y -->old<!-- /bench -->\n";
        let spliced = splice(page, &[section("x")]).unwrap();
        assert_eq!(spliced, page.replacen("old", "\n\nnew\n\n", 1));
        assert_eq!(splice(&spliced, &[section("x")]).unwrap(), spliced);
        assert!(splice(page, &[section("z")]).is_err());
        assert!(splice(&page.replacen("<!-- /bench -->", "", 1), &[section("x")]).is_err());
    }

    #[test]
    fn the_docs_have_a_region_for_every_section() {
        let names = "machine times counts projection slices targets boot start cold footprint \
                     enclave-machine enclave-times enclave-counts enclave-projection enclave-targets \
                     bundle-machine bundle-targets bundle-files bundle-sealed bundle-clients bundle-clone \
                     large-file worker-machine worker-targets worker-times worker-messages worker-trips";
        let page = include_str!("../../../../docs/performance.md");
        splice(page, &Vec::from_iter(names.split(' ').map(section))).unwrap();
    }

    #[test]
    fn times_are_ratios_and_a_failure_has_its_reason() {
        let mut results = Results::empty();
        results.add_times("call::vdso", Config::Unconfined, &[100.0, 100.0]);
        results.add_times("call::vdso", Config::Vmpl, &[100.0, 300.0]);
        let guest = &mut results.workloads.get_mut("call::vdso").unwrap().guest;
        guest.entry(Config::Runsc).or_default().failure = Some("no clock".into());
        assert_eq!(
            times(&results),
            "| Workload | An operation is | vmpl | runsc |\n|---|---|---|---|\n\
             | call::vdso | a `clock_gettime` | 2.00 ±25% | failed |\n\n\
             call::vdso failed under runsc: `no clock`\n"
        );
        assert!(results.our_failures().is_empty());
    }
}
