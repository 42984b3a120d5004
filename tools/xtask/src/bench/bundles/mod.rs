//! Bundles and sealed services. A bundle needs a guest of its own, so these run apart from the catalog.

mod clients;
mod clone;
mod io;
mod large;
mod sealed;
pub mod site;

use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Options;
use super::report::table;
use super::results::Results;
use super::stats::{Summary, figure};
use super::targets::Target;
use crate::project::Project;
use site::Site;

pub const GROUP: &str = "bundle";
const FILES: &str = "bundle::files";
const SEALED: &str = "bundle::sealed";
const CLIENTS: &str = "bundle::clients";
const CLONE: &str = "bundle::clone";
/// It is slow, so it is not in the group.
pub const LARGE: &str = "large-file";
pub const NAMES: [&str; 5] = [FILES, SEALED, CLIENTS, CLONE, LARGE];

#[derive(Default, Deserialize, Serialize)]
pub struct Bundles {
    files: io::Files,
    sealed: Vec<sealed::Round>,
    clients: Vec<clients::Round>,
    clone: clone::Clones,
    pub large: large::Large,
}

/// `save` is called after each part.
pub fn measure(
    project: &Project,
    options: &Options,
    results: &mut Results,
    save: impl Fn(&Results) -> Result<()>,
) -> Result<()> {
    let rounds = |usual| options.samples.map_or(usual, usize::from);
    for name in NAMES.into_iter().filter(|name| options.selects(name)) {
        let (start, bundles) = (Instant::now(), &mut results.bundles);
        let site = Site::new(project, options.cpus.get())?;
        match name {
            FILES => bundles.files = io::measure(&site, rounds(5))?,
            SEALED => bundles.sealed = sealed::measure(&site, rounds(9))?,
            CLIENTS => bundles.clients = clients::measure(&site, rounds(3))?,
            CLONE => bundles.clone = clone::measure(&site, rounds(5))?,
            _ => bundles.large = large::measure(&site, rounds(3))?,
        }
        eprintln!("xtask: {name}, in {:.1} s", start.elapsed().as_secs_f64());
        save(results)?;
    }
    Ok(())
}

impl Bundles {
    /// The name of each region of the docs, its title and its text, which is empty if it was not measured.
    pub fn tables(&self, gigahertz: f64) -> [(&'static str, &'static str, String); 4] {
        [
            ("bundle-files", "Bundles: files", self.files.table()),
            (
                "bundle-sealed",
                "Bundles: a sealed job",
                sealed::table(&self.sealed, gigahertz),
            ),
            (
                "bundle-clients",
                "Bundles: memory for clients",
                clients::table(&self.clients),
            ),
            ("bundle-clone", "Bundles: a clone", self.clone.table()),
        ]
    }

    /// Whether some of [`GROUP`] was measured, and some was not.
    pub fn is_partial(&self, gigahertz: f64) -> bool {
        let lacking = self.tables(gigahertz).map(|(.., text)| text.is_empty());
        lacking.contains(&true) && lacking.contains(&false)
    }

    pub fn targets(&self, gigahertz: f64) -> Vec<Target> {
        let mut targets = vec![self.files.target()];
        targets.extend(sealed::targets(&self.sealed, gigahertz));
        targets.extend(clients::targets(&self.clients));
        targets.push(self.clone.target());
        targets
    }
}

/// The median and its spread, as in the other tables.
pub fn cell(values: impl IntoIterator<Item = f64>) -> Option<String> {
    let Summary { median, spread, .. } = Summary::of(values)?;
    let sign = if median < 0.0 { "−" } else { "" };
    let median = format!("{sign}{}", figure(median.abs()));
    Some(match spread {
        Some(spread) if spread.is_finite() => format!("{median} ±{:.0}%", 100.0 * spread.abs()),
        Some(_) => median,
        None => format!("{median} (once)"),
    })
}

/// A row for each label that has all of its cells.
pub fn rows<const N: usize>(
    header: &[&str],
    rows: impl IntoIterator<Item = (impl Into<String>, [Option<String>; N])>,
) -> String {
    let rows = rows.into_iter().filter_map(|(label, cells)| {
        let cells = [Some(label.into())].into_iter().chain(cells);
        cells.collect()
    });
    table(&Vec::from_iter(header.iter().map(|&it| it.into())), rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_measured_has_no_table_and_meets_nothing() {
        let nothing = Bundles::default();
        assert!(nothing.tables(2.0).iter().all(|it| it.2.is_empty()));
        assert_eq!(nothing.large.table(), "");
        let targets = nothing.targets(2.0);
        assert!(targets.iter().all(|it| it.verdict() == "not all measured"));
    }

    #[test]
    fn a_cell_keeps_its_sign() {
        assert_eq!(cell([-1.0, -3.0]).unwrap(), "−2.00 ±25%");
        assert_eq!(cell([0.0, 0.0]).unwrap(), "0");
    }
}
