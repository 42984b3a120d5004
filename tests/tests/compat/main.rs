//! Other people's suites and real programs, with Linux as the oracle: every program runs
//! unconfined and confined in one guest. `cargo xtask compat` fetches them, and runs this.

mod cases;
mod checks;
mod compare;
mod cpython;
mod expected;
mod expected_in_enclave;
mod guest;
mod selftests;
mod stress;
mod suite;
mod table;
mod work;
mod worker;

use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::guest::Inputs;
use crate::table::Row;

fn main() -> ExitCode {
    let inputs = Arc::new(Inputs::from_env());
    let quick = inputs.selftests.is_none() && !inputs.worker;
    let mut suites = selftests::suites();
    suites.extend([cpython::suite(), stress::suite(), work::suite()]);

    let mut rows = Vec::new();
    let mut trials = checks::trials(&inputs);
    if inputs.worker {
        suites.retain(|suite| worker::SUITES.contains(&suite.name));
        trials.clear();
    }
    for mut suite in suites {
        suite.programs.retain(|program| program.quick || !quick);
        let row = Arc::new(Mutex::new(Row::new(&suite, quick)));
        rows.push(Arc::clone(&row));
        for program in suite.programs {
            let name = format!("{}::{}", suite.name, program.name);
            let (inputs, row) = (Arc::clone(&inputs), Arc::clone(&row));
            trials.push(vmpl_tests::trial(name.clone(), move |t| {
                let start = Instant::now();
                let list = match inputs.enclave {
                    true => expected_in_enclave::of(&name),
                    false => expected::of(&name, inputs.fast),
                };
                let comparison =
                    compare::compare(&list, &expected::flaky(&name), |side, attempt| {
                        let logs = format!("{}.{attempt}", name.replace("::", "/"));
                        guest::run(t, &inputs, &logs, &program, side)
                    });
                eprint!("{comparison}, {} s ", start.elapsed().as_secs());
                row.lock().unwrap().add(&name, &comparison);
                let faults = comparison.faults.join("\n");
                let logs = inputs.logs.display();
                assert!(faults.is_empty(), "{faults}\nThe logs are in {logs}");
            }));
        }
    }

    let agent = env!("CARGO_BIN_EXE_vmpl-test-agent");
    let status = vmpl_tests::main_with(agent, inputs.boot_options(), trials);
    let rows = Vec::from_iter(rows.iter().map(|row| row.lock().unwrap().clone()));
    print!("{}", table::markdown(&rows));
    let mut shortfalls = rows.iter().filter_map(Row::shortfall).peekable();
    if shortfalls.peek().is_none() {
        return status;
    }
    shortfalls.for_each(|shortfall| eprintln!("error: {shortfall}"));
    ExitCode::FAILURE
}
