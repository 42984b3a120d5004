//! Trusted and encrypted files, against their hash and their cipher alone.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::site::{PROGRAM, Site, Talk};
use super::{cell, rows};
use crate::bench::stats::median;
use crate::bench::targets::{Bound, Target, target};
use crate::command::Run;
use crate::files;

/// Twice what an enclave may cache.
const FILE_MIB: u32 = 256;
/// The hash or the cipher does this much before a sample, and again after it.
const ALONE_MIB: u32 = 32;

/// The label, the verb of `bundled files`, the index of the bundle's file, and the verb for the baseline.
const WORK: [(&str, &str, usize, &str); 3] = [
    ("trusted read", "read", 0, "sha256"),
    ("encrypted write", "write", 1, "seal"),
    ("encrypted read", "read", 1, "open"),
];

#[derive(Default, Deserialize, Serialize)]
pub struct Files {
    /// By label. The first round warms the guests up, and is not judged.
    samples: BTreeMap<String, Vec<Speeds>>,
    /// The most that the enclave had before a read.
    granted_mib: f64,
}

/// In MiB/s.
#[derive(Deserialize, Serialize)]
struct Speeds {
    bundle: f64,
    alone: f64,
    plain: f64,
}

impl Speeds {
    fn percent(&self) -> f64 {
        100.0 * self.bundle / self.alone
    }
}

pub fn measure(site: &Site, rounds: usize) -> Result<Files> {
    let mut bundle = start_bundle(site)?;
    let command = [PROGRAM, "files", "plain"];
    site.make_file("plain", FILE_MIB)?;
    let mut unconfined = site.boot("unconfined", "boot --enclave --memory=2G", &command)?;
    unconfined.after("ready")?;

    let mut files = Files::default();
    for _ in 0..=rounds {
        for (label, verb, file, alone) in WORK {
            let before = unconfined.seconds(alone, ALONE_MIB, 0)?;
            if verb == "read" {
                files.granted_mib = files.granted_mib.max(site.granted_mib("files")?);
            }
            let inside = bundle.seconds(verb, FILE_MIB, file)?;
            let after = unconfined.seconds(alone, ALONE_MIB, 0)?;
            let speeds = Speeds {
                bundle: f64::from(FILE_MIB) / inside,
                alone: f64::from(2 * ALONE_MIB) / (before + after),
                plain: f64::from(FILE_MIB) / unconfined.seconds(verb, FILE_MIB, 0)?,
            };
            files.samples.entry(label.into()).or_default().push(speeds);
        }
    }
    Ok(files)
}

fn start_bundle(site: &Site) -> Result<Talk> {
    site.make_file("trusted", FILE_MIB)?;
    files::write(&site.path("key"), "0123456789abcdef".repeat(2))?;
    let owner = site.vmpl("enclave keygen -o owner.key").read()?;
    let settings = format!(
        "command = ['{PROGRAM}', 'files', 'trusted', '/data/file']
         trusted = ['trusted']
         owner = '{}'
         secrets = ['key']
         encrypted = [{{ path = '/data', from = 'data', key = 'key' }}]",
        owner.trim()
    );
    site.build("files", &settings)?;
    let arguments = "enclave run files.bundle --memory=2G --listen=127.0.0.1:0";
    let mut bundle = site.boot("files", arguments, &[])?;
    let address = bundle.after("waiting for the secrets on ")?;
    site.visit("provision", "files", &address)
        .args(["--key=owner.key", "--secret=key=key"])
        .run()?;
    bundle.after("ready")?;
    Ok(bundle)
}

impl Files {
    /// All samples but the first.
    fn of(&self, label: &str) -> &[Speeds] {
        let samples = self.samples.get(label).and_then(|it| it.get(1..));
        samples.unwrap_or_default()
    }

    pub fn table(&self) -> String {
        let cells = |samples: &[Speeds]| {
            let columns: [fn(&Speeds) -> f64; 4] = [
                |it| it.bundle,
                |it| it.alone,
                Speeds::percent,
                |it| it.plain,
            ];
            columns.map(|column| cell(samples.iter().map(column)))
        };
        let all = WORK.map(|(label, ..)| (label, cells(self.of(label))));
        let header = [
            "Emulated",
            "In a bundle, MiB/s",
            "Hash or cipher alone, MiB/s",
            "Share, %",
            "A plain file, unconfined, MiB/s",
        ];
        match rows(&header, all) {
            table if table.is_empty() => table,
            table => format!(
                "{table}\nBefore a read of {FILE_MIB} MiB, the whole enclave had at most {:.1} MiB.\n",
                self.granted_mib
            ),
        }
    }

    pub fn target(&self) -> Target {
        let share = |label| median(self.of(label).iter().map(Speeds::percent));
        target(
            "Files go at 70% or more of the speed of their hash or cipher alone, emulated",
            WORK.map(|(label, ..)| (label.into(), share(label))).into(),
            0,
            Bound::AtLeast(70.0),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_of_the_same_round_and_the_first_is_not_judged() {
        let speeds = |(bundle, alone)| Speeds {
            bundle,
            alone,
            plain: 1.0,
        };
        let mut files = Files::default();
        let samples = [(1.0, 100.0), (6.0, 10.0), (60.0, 100.0), (9.0, 10.0)];
        let samples = samples.map(speeds).into();
        files.samples.insert("encrypted read".into(), samples);
        assert_eq!(files.target().figures(), "encrypted read **60**");
    }
}
