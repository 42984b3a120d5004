//! What a trusted file that is far larger than its guest does to the start, and how long it takes to read.

use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::site::{PROGRAM, Site};
use super::{cell, rows};

const FILE_MIB: u32 = 2048;
/// The label, and what follows `vmpl enclave run`.
const STARTS: [(&str, &str); 3] = [
    ("without the file", "small.bundle --memory=512M"),
    ("with it", "large.bundle --memory=512M"),
    ("with it, in a guest of the default size", "large.bundle"),
];

#[derive(Default, Deserialize, Serialize)]
pub struct Large {
    /// In seconds, for each of [`STARTS`].
    starts: [Vec<f64>; 3],
    read_seconds: Option<f64>,
    /// The most that the enclave had, up to the end of that read.
    peak_mib: Option<f64>,
}

pub fn measure(site: &Site, rounds: usize) -> Result<Large> {
    site.make_file("large", FILE_MIB)?;
    site.build("small", &format!("command = ['{PROGRAM}', 'files']"))?;
    let settings = format!("command = ['{PROGRAM}', 'files', 'large']\ntrusted = ['large']");
    site.build("large", &settings)?;
    let run = |arguments| {
        let mut guest = site.boot("run", &format!("enclave run {arguments}"), &[])?;
        guest.after("ready").map(|_| guest)
    };

    // This also fills the host's cache with what every boot needs.
    let mut guest = run(STARTS[1].1)?;
    let mut large = Large {
        read_seconds: Some(guest.seconds("read", FILE_MIB, 0)?),
        peak_mib: Some(site.counters("run")?.granted_peak[2] as f64 / 256.0),
        ..Large::default()
    };
    drop(guest);
    for round in 0..rounds {
        for index in (0..STARTS.len()).map(|it| (it + round) % STARTS.len()) {
            let start = Instant::now();
            let _guest = run(STARTS[index].1)?;
            large.starts[index].push(start.elapsed().as_secs_f64());
        }
    }
    Ok(large)
}

impl Large {
    pub fn table(&self) -> String {
        let start = |((label, _), seconds): (&(&str, &str), &Vec<f64>)| {
            let label = format!("seconds to the first output, {label}");
            (label, [cell(seconds.iter().copied())])
        };
        let read = [
            ("seconds to read all of it", self.read_seconds),
            ("the most MiB that the enclave had", self.peak_mib),
        ];
        let read = read.map(|(label, figure)| (label.into(), [cell(figure)]));
        rows(
            &["A file of 2 GiB, and a guest of 512 MiB", "Emulated"],
            STARTS.iter().zip(&self.starts).map(start).chain(read),
        )
    }
}
