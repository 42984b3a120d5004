//! How long a clone of Python takes, with numpy loaded.

use std::thread;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::sealed::REST;
use super::site::Site;
use super::{cell, rows};
use crate::bench::stats::median;
use crate::bench::targets::{Bound, Target, target};
use crate::command::{self, Run};

const SETTINGS: &str = "
    command = ['/usr/bin/python3', '-c', 'import numpy, sys; sys.stdin.buffer.read()']
    sealed = { request = '1KiB', reply = '1KiB', time = '60s', quantum = '1ms' }";
const NUMPY: &str = "/usr/lib/python3/dist-packages/numpy";
const CALLS_IN_A_BOOT: usize = 3;

/// In milliseconds.
#[derive(Default, Deserialize, Serialize)]
pub struct Clones {
    /// One from each boot.
    cloning: Vec<f64>,
    /// The first of each boot, for which the emulator has much to translate.
    first_calls: Vec<f64>,
    calls: Vec<f64>,
}

pub fn measure(site: &Site, boots: usize) -> Result<Clones> {
    let library = "import os; print(os.path.dirname(os.__file__), end='')";
    let mut python = command::new("/usr/bin/python3");
    let library = python.args(["-Ic", library]).read()?;
    let trusted = format!("trusted = ['{library}', '{NUMPY}']");
    site.build("python", &format!("{SETTINGS}\n{trusted}"))?;

    let mut clones = Clones::default();
    for _ in 0..boots {
        let service = site.serve("python")?;
        let call = || {
            thread::sleep(REST);
            anyhow::Ok(service.call("")?.1 * 1e3)
        };
        clones.cloning.push(service.cloning_ms);
        clones.first_calls.push(call()?);
        for _ in 0..CALLS_IN_A_BOOT {
            clones.calls.push(call()?);
        }
    }
    Ok(clones)
}

impl Clones {
    pub fn table(&self) -> String {
        let figures = [
            ("making a clone", &self.cloning),
            ("a call that does nothing", &self.calls),
            ("the first such call of a boot", &self.first_calls),
        ];
        rows(
            &["Python with numpy", "Emulated ms"],
            figures.map(|(label, times)| (label, [cell(times.iter().copied())])),
        )
    }

    pub fn target(&self) -> Target {
        target(
            "A clone of Python with numpy loaded takes under 20 ms, emulated",
            vec![("clone".into(), median(self.cloning.iter().copied()))],
            1,
            Bound::Under(20.0),
        )
    }
}
