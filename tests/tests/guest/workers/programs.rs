//! Programs do on a worker what they do here. `cargo xtask compat --worker` has the large ones.

use std::time::Duration;

use vmpl_tests::{Link, Test, Trial, trials};

use super::sh;
use crate::enclaves::oracle;

pub fn trials() -> Vec<Trial> {
    trials![
        threads_processes_and_libraries_work_at_a_distance;
        long:
        every_case_that_passes_in_an_enclave_passes,
        make_and_gcc_build_a_program,
    ]
}

const PYTHON: &str = r#"
import concurrent.futures, hashlib, multiprocessing, sqlite3, subprocess
def insert(n):
    with sqlite3.connect("db", timeout=100) as db: db.execute("INSERT INTO t VALUES (?)", [n])
sqlite3.connect("db").executescript("PRAGMA journal_mode = WAL; CREATE TABLE t(n)").connection.close()
with multiprocessing.Pool(2) as pool: pool.map(insert, [1, 2, 3])
with concurrent.futures.ThreadPoolExecutor(2) as threads:
    print(*threads.map(lambda n: int(subprocess.check_output(["expr", n, "+", "1"])), "12"))
print(hashlib.sha256(b"abc").hexdigest())
"#;

fn threads_processes_and_libraries_work_at_a_distance(t: &Test) {
    t.compile("enclosed", Link::Dynamic);
    t.write("main.py", PYTHON);
    let line = &t.worker().network.line;
    line.set_round_trip(Duration::from_millis(10));
    let script = "$RUN sh -ec './enclosed threads_use_both_cpus; python3 main.py'
        sqlite3 db 'SELECT sum(n) FROM t'";
    assert_eq!(
        sh(t, script).expect_success(),
        "2 3\nba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad\n6\n"
    );
}

fn every_case_that_passes_in_an_enclave_passes(t: &Test) {
    let mut failed = Vec::new();
    for program in ["tasks", "signals", "registers", "memory"] {
        for case in oracle::prepare(t, program) {
            let output = sh(t, &format!("exec $RUN -p all.toml ./{program} {case}"));
            failed.extend((output.status != 0).then(|| format!("{program} {case}: {output:?}")));
        }
    }
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}

fn make_and_gcc_build_a_program(t: &Test) {
    t.write(
        "main.c",
        "int answer(void); int main(void) { return answer(); }",
    );
    t.write("answer.c", "int answer(void) { return 42; }");
    t.write("Makefile", "main: main.o answer.o");
    sh(t, "$RUN make -j2 CC=gcc; make -q; ./main").exits(42);
}
