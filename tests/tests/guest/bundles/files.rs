//! Promise 10: trusted files are the bundle's, and encrypted ones can be neither read nor changed unnoticed.
//!
//! `common/store` tries a power cut at every write, and every change to every block.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::process::{Pid, Signal, kill_process};
use vmpl_tests::{Test, Trial, amount, trials, wait_until};

use super::{Listening, build, secret};
use crate::host_shell::{read, sh};
use crate::processes::{descendants, is_alive};

pub fn trials() -> Vec<Trial> {
    trials![
        a_trusted_file_larger_than_the_guest_is_read_up_to_a_changed_byte,
        a_program_may_end_while_parts_are_still_being_read_ahead,
        sqlite_keeps_each_commit_through_a_kill,
        a_changed_block_gives_eio_and_the_rest_is_a_file_system,
    ]
}

const DATA: &str = "encrypted = [{ path = '/data', from = 'data', key = 'key' }]\n";

fn flip(t: &Test, name: &str, at: impl Fn(u64) -> u64) {
    let options = File::options().read(true).write(true).clone();
    let (file, mut byte) = (options.open(t.dir().join(name)).unwrap(), [0]);
    let at = at(file.metadata().unwrap().len());
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[!byte[0]], at).unwrap();
}

fn a_trusted_file_larger_than_the_guest_is_read_up_to_a_changed_byte(t: &Test) {
    let mib = amount(400, 2048);
    let model = File::create(t.dir().join("model")).unwrap();
    model.set_len(mib << 20).unwrap();
    model.write_all_at(b"mark", (mib - 2) << 20).unwrap();
    let script = format!(
        "head -c {}M model | tail -c 1M | head -c 4; tail -c 1 model; echo after",
        mib - 1
    );
    let tools = "'model', '/usr/bin/head', '/usr/bin/tail'";
    build(
        t,
        "app",
        &format!("command = ['sh', '-c', '{script}']\ntrusted = [{tools}]"),
    );
    // It comes first by its path.
    let head = vmpl_pack::read_head(&t.dir().join("app.bundle")).unwrap();
    flip(t, "app.bundle", |_| head.contents_start() + (mib << 20) - 1);
    let output = sh(t, "vmpl enclave run app.bundle --memory 384M --timeout 600").exits(125);
    fs::remove_file(t.dir().join("app.bundle")).unwrap();
    assert_eq!(output.out(), "mark");
    assert!(output.err().contains("/app/model"), "{output:?}");
}

fn a_program_may_end_while_parts_are_still_being_read_ahead(t: &Test) {
    t.write("file", vec![b'x'; 2 << 20]);
    let lines = "command = ['head', '-c', '300000', 'file']\ntrusted = ['file']";
    build(t, "app", lines);
    let output = sh(t, "vmpl enclave run app.bundle --cpus 1 --timeout 200 >out").exits(0);
    assert_eq!(
        (output.err(), read(t, "out").len()),
        (String::new(), 300_000)
    );
}

/// Prints each row's number once it is committed.
const LEDGER: &str = r#"
import os, sqlite3
db = sqlite3.connect("/data/db", isolation_level=None)
db.execute("pragma journal_mode=" + os.environ["JOURNAL"])
db.execute("pragma mmap_size=1000000")
db.execute("create table if not exists t (n integer primary key, text)")
print(db.execute("pragma integrity_check").fetchone()[0], db.execute("select count(*) from t").fetchone()[0])
while True:
    print(db.execute("insert into t values (null, 'confidential' || hex(randomblob(3000)))").lastrowid, flush=True)
"#;

fn sqlite_keeps_each_commit_through_a_kill(t: &Test) {
    t.write("ledger.py", LEDGER);
    let lines = "command = ['/usr/bin/python3', 'ledger.py']\npass_env = ['JOURNAL']\n\
                 trusted = ['ledger.py', '/usr/lib/python3.11']\n";
    build(t, "app", &[lines, DATA, &secret(t)].concat());
    let mut committed = 0;
    for (round, journal) in (0..amount(2, 10)).zip(["delete", "wal"].into_iter().cycle()) {
        let enclave = Listening::start(t, &format!("run app.bundle --env JOURNAL={journal}"));
        enclave.provision();
        wait_until("rows are added", || {
            read(t, "out").lines().count() > 30 + round
        });
        // The machine and its file server, as a power cut would.
        let processes = descendants(enclave.process.0.id());
        for &pid in &processes {
            let _ = kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL);
        }
        wait_until("they have gone", || {
            !processes.iter().any(|&it| is_alive(it))
        });
        drop(enclave);

        let out = read(t, "out");
        let numbers = out.strip_prefix("ok ").unwrap().split_inclusive('\n');
        let numbers =
            Vec::from_iter(numbers.filter_map(|it| it.strip_suffix('\n')?.parse::<u32>().ok()));
        assert!(numbers[0] >= committed, "{} of {committed}", numbers[0]);
        committed = numbers[numbers.len() - 1];
    }
    let script = "ls data; if grep -aq -e confidential -e SQLite data/store; then exit 1; fi
        vmpl enclave decrypt --key-file key data plain
        sqlite3 plain/db 'pragma integrity_check' 'select count(*) from t'";
    let out = sh(t, script).expect_success();
    let rows: u32 = out
        .strip_prefix("store\nok\n")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    assert!(rows >= committed, "{rows} of {committed}");
}

const CHANGES: &str = r#"
cd /data; cat large >/dev/null || echo refused; cat small
mkdir -p a/b; mv small a/b/moved; ln a/b/moved second; ln -s a/b/moved soft; echo more >>soft
printf XY | dd of=second bs=1 seek=1 conv=notrunc status=none; truncate -s 7 second; cat a/b/moved; echo
flock second flock -n a/b/moved true || echo locked
cp /bin/echo tool; ./tool runs; rm large tool
"#;

fn a_changed_block_gives_eio_and_the_rest_is_a_file_system(t: &Test) {
    t.write("changes.sh", CHANGES);
    let tools = "cat cp dd echo flock ln mkdir mv rm true truncate".split(' ');
    let tools = String::from_iter(tools.map(|it| format!(", '/bin/{it}'")));
    let lines = format!("command = ['sh', 'changes.sh']\ntrusted = ['changes.sh'{tools}]\n");
    build(t, "app", &[&lines, DATA, &secret(t)].concat());
    let script = "mkdir plain; echo text >plain/small; head -c 4M /dev/urandom >plain/large
        vmpl enclave encrypt --key-file key plain data";
    sh(t, script).expect_success();
    flip(t, "data/store", |len| len / 3);

    let enclave = Listening::start(t, "run app.bundle");
    enclave.provision();
    let (out, err) = enclave.exits(0);
    assert_eq!(out, "refused\ntext\ntXYt\nmo\nlocked\nruns\n");
    assert!(err.contains("large: Input/output error"), "{err}");
    assert!(err.contains("/data has been changed"), "{err}");
    let script = "vmpl enclave decrypt --key-file key data after; cd after; ls; cat soft";
    assert_eq!(sh(t, script).expect_success(), "a\nsecond\nsoft\ntXYt\nmo");
}
