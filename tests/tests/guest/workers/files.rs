//! Files that the serving machine uses too, and writes that do not arrive.

use std::time::Duration;

use vmpl_tests::{Test, Trial, private_mounts, trials, variants};

use super::{bash, sh};
use crate::host_shell::read;
use crate::shares::locks::{HELPERS, one_side_excludes_the_other, sqlite_loses_no_row};
use crate::shares::peer::Peer;

pub fn trials() -> Vec<Trial> {
    trials![
        the_serving_machines_changes_are_seen_and_its_locks_hold,
        a_run_that_lost_a_write_does_not_exit_with_0;
        long:
        they_are_seen_and_hold_at_a_distance,
        fsync_reaches_the_serving_machines_disk,
    ]
}

/// `look` sees a file that stays open, one that is replaced, one that goes, one that comes, and the listing.
const LOOK: &str = r#"
held = rw('d/held')
def look():
    return os.pread(held, 9, 0), read('d/replaced'), os.path.exists('d/gone'), os.path.exists('d/come'), sorted(os.listdir('d'))
"#;
const CHANGES: &str = r#"
os.mkdir('d'); held = rw('d/held')
def change(text, old, new):
    unnoticed(held, text.encode()); write('next', text); os.rename('next', 'd/replaced'); os.rename(old, new)
def reset(): write('d/come', ''); change('old', 'd/come', 'd/gone')
def renew(): change('new', 'd/gone', 'd/come')
"#;
const WAIT: &str = "
def until_there(name):
    while not os.path.exists(name): time.sleep(0.01)
";
const OLD: &str = "(b'old', 'old', True, False, ['gone', 'held', 'replaced'])";
const NEW: &str = "(b'new', 'new', False, True, ['come', 'held', 'replaced'])";

fn the_serving_machines_changes_are_seen_and_its_locks_hold(t: &Test) {
    let mut vmpl = t.vmpl_command();
    vmpl.arg("run").args(t.worker().options());
    vmpl.env("XDG_STATE_HOME", t.dir().join("state"));
    let job = &mut Peer::in_guest(t.worker().as_client(&mut vmpl));
    let host = &mut Peer::on_host(t);
    host.does(&format!("{HELPERS}{WAIT}{CHANGES}reset()"));
    job.does(&format!("{HELPERS}{WAIT}{LOOK}"));

    // After input.
    job.gets("look()", OLD);
    host.does("renew()");
    job.gets("look()", NEW);

    // After a lock. From here on the job gets no input between its two looks.
    host.does("reset(); fd = rw('turn'); flock(fd, LOCK_EX)");
    job.send("look(), write('looked', ''), flock(rw('turn'), LOCK_SH), look()");
    host.does("until_there('looked'); renew(); os.close(fd)");
    assert_eq!(job.answer(), format!("({OLD}, None, None, {NEW})"));

    // After a wait.
    host.does("reset()");
    job.send("look(), write('again', ''), until_there('done'), time.sleep(2), look()");
    host.does("until_there('again'); renew(); write('done', '')");
    assert_eq!(job.answer(), format!("({OLD}, None, None, None, {NEW})"));

    for kind in variants(1, ["posix", "flock", "ofd"]) {
        host.does(&format!("lock = {kind}"));
        job.does(&format!("lock = {kind}"));
        one_side_excludes_the_other(host, job);
        one_side_excludes_the_other(job, host);
    }
    sqlite_loses_no_row(host, job);
    assert_eq!(job.finish().0, Some(0));
}

fn they_are_seen_and_hold_at_a_distance(t: &Test) {
    let line = &t.worker().network.line;
    line.set_round_trip(Duration::from_millis(10));
    the_serving_machines_changes_are_seen_and_its_locks_hold(t);
}

/// Each ends at once, and so may never hear of a failure.
const WRITERS: [&str; 2] = [
    "exec perl -MPOSIX -e 'open F, q(>file); syswrite(F, q(x) x 20000) == 20000 or die; _exit 0'",
    "exec python3 -c \"import mmap, os; fd = os.open('file', os.O_RDWR | os.O_CREAT); os.ftruncate(fd, 20000)
(memory := mmap.mmap(fd, 0)).write(b'x' * 20000); os._exit(0)\"",
];

fn a_run_that_lost_a_write_does_not_exit_with_0(t: &Test) {
    let lost = sh(t, "$RUN -- sh -c 'echo text' >/dev/full").exits(125);
    assert!(lost.err().contains("No space left on device"), "{lost:?}");

    let option = private_mounts();
    std::fs::create_dir(t.dir().join("disk")).unwrap();
    for writer in variants(1, WRITERS) {
        let run = |size: &str| {
            let script = format!(
                "unshare {option} bash -ec 'mount -t tmpfs -o size={size} none disk; cd disk
                $RUN -- sh -c \"$WRITER\"; wc -c <file'"
            );
            t.run(bash(t, &script).env("WRITER", writer), b"")
        };
        assert_eq!(run("1M").exits(0).out(), "20000\n");
        let full = run("4k");
        assert!(
            full.status != 0 && full.err().contains("No space left"),
            "{full:?}"
        );
    }
}

fn fsync_reaches_the_serving_machines_disk(t: &Test) {
    let program = "dd if=/dev/zero of=synced count=1 conv=fsync status=none";
    sh(
        t,
        &format!("strace -fy -o calls -e trace=fsync,fdatasync $RUN {program}"),
    )
    .exits(0);
    let calls = read(t, "calls");
    assert!(calls.contains("/synced>) = 0"), "{calls}");
}
