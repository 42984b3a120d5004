//! Locks hold between the host and a guest, and what they guard is fresh.

use vmpl_tests::{Test, Trial, is_long, trials};

use super::files::writes_land_where_they_would_on_the_host;
use super::peer::Peer;

pub fn trials() -> Vec<Trial> {
    trials![locks_and_writes_cross_a_share]
}

pub const HELPERS: &str = r#"
def record(fd, command, kind, start=0, size=0):
    answer = fcntl(fd, command, struct.pack('hhqqi4x', kind, 0, start, size, 0))
    return struct.unpack('hhqqi4x', answer)
def posix(fd, how): lockf(fd, how)
def ofd(fd, how):
    kind = {LOCK_SH: F_RDLCK, LOCK_EX: F_WRLCK, LOCK_UN: F_UNLCK}[how & ~LOCK_NB]
    record(fd, F_OFD_SETLK if how & LOCK_NB else F_OFD_SETLKW, kind)
def child(work):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        os.write(writer, str(attempt(work)).encode())
        os._exit(0)
    os.close(writer)
    return pid, reader
def outcome(child):
    os.waitpid(child[0], 0)
    return os.read(child[1], 999).decode()
def until_waiting(pid):
    while not any(word in read(f'/proc/{pid}/wchan') for word in ('lock', 'wait_for')): time.sleep(0.01)
def until_queued(fd):
    while not re.search(f'-> .*:{os.fstat(fd).st_ino} ', read('/proc/locks')): time.sleep(0.01)
def unnoticed(fd, data):
    before = os.fstat(fd)
    os.pwrite(fd, data, 0)
    os.utime(fd, ns=(before.st_atime_ns, before.st_mtime_ns))
def copy_size(fd):
    with open('copy', 'w') as copy: return os.copy_file_range(fd, copy.fileno(), 99, 0)
def ring(*_): raise OSError(errno.EINTR, '')
signal.signal(signal.SIGALRM, ring)
def connect(name, timeout): return sqlite3.connect(name, timeout, isolation_level=None)
def insert(name, count):
    db = connect(name, 200)
    db.execute('pragma synchronous = off')
    for _ in range(count):
        db.execute('insert into t select count(*), randomblob(900) from t')
        time.sleep(0.002)
    db.close()
def rows(db):
    count = db.execute('select count(distinct n) from t').fetchone()
    return count + db.execute('pragma integrity_check').fetchone()
"#;

fn locks_and_writes_cross_a_share(t: &Test) {
    let guest = &mut Peer::in_guest(t.vmpl_command().arg("run"));
    let host = &mut Peer::on_host(t);
    writes_land_where_they_would_on_the_host(host, guest);
    host.does(HELPERS);
    guest.does(HELPERS);
    for (index, kind) in ["posix", "flock", "ofd"].into_iter().enumerate() {
        host.does(&format!("lock = {kind}"));
        guest.does(&format!("lock = {kind}"));
        one_side_excludes_the_other(host, guest);
        one_side_excludes_the_other(guest, host);
        what_a_lock_guards_is_fresh(host, guest);
        if index == 0 || is_long() {
            a_wait_ends_with_the_lock_or_a_signal(host, guest);
        }
    }
    // The host is the oracle.
    processes_follow_the_rules_of_linux(host);
    processes_follow_the_rules_of_linux(guest);
    a_mapping_keeps_the_second_comer_out(host, guest);
    sqlite_loses_no_row(host, guest);
    a_write_ahead_log_is_for_the_first_comer(t, host, guest, "host.db");
    a_write_ahead_log_is_for_the_first_comer(t, guest, host, "guest.db");

    guest.does("flock(os.open('.', 0), LOCK_EX); flock(rw('guests'), LOCK_EX)");
    host.gets("flock(os.open('.', 0), LOCK_SH | LOCK_NB)", "EAGAIN");
    t.sh("flock -w 0.2 guests true").exits(1);
    // A process that still waits does not hold up the end of the run.
    host.does("flock(rw('for ever'), LOCK_EX)");
    guest.does("until_waiting(child('flock(rw(\"for ever\"), LOCK_EX)')[0])");
    assert_eq!(guest.finish().0, Some(0));
    t.sh("flock -n guests true").expect_success();
}

pub fn one_side_excludes_the_other(holder: &mut Peer, other: &mut Peer) {
    holder.does("fd = rw('lock'); lock(fd, LOCK_EX)");
    other.does("fd = rw('lock')");
    other.gets("lock(fd, LOCK_SH | LOCK_NB)", "EAGAIN");
    holder.does("lock(fd, LOCK_SH)");
    other.gets("lock(fd, LOCK_EX | LOCK_NB)", "EAGAIN");
    other.does("lock(fd, LOCK_SH | LOCK_NB)");
    holder.does("os.close(fd)");
    other.does("lock(fd, LOCK_EX | LOCK_NB); os.close(fd)");
}

fn a_wait_ends_with_the_lock_or_a_signal(host: &mut Peer, guest: &mut Peer) {
    host.does("fd = rw('lock'); lock(fd, LOCK_EX)");
    guest.does("fd = rw('lock')");
    guest.gets("signal.setitimer(0, 0.2); lock(fd, LOCK_EX)", "EINTR");
    guest.does("doomed, patient = [child('lock(rw(\"lock\"), LOCK_EX)') for _ in range(2)]");
    guest.does("until_waiting(doomed[0]); until_waiting(patient[0]); os.kill(doomed[0], 9)");
    guest.gets("outcome(doomed)", "");
    guest.does("write('meanwhile', 'the share is served'); os.close(fd)");
    host.does("os.close(fd)");
    guest.gets("outcome(patient)", "None");
}

/// The guest has just cached all that it reads, and neither size nor time shows the change of `same`.
fn what_a_lock_guards_is_fresh(host: &mut Peer, guest: &mut Peer) {
    let files = "names = ['lock', 'same', 'grows', 'copied', 'mapped', 'replaced', 'removed']";
    let open =
        "fd, same, grows, copied, mapped = map(rw, names[:5]); memory = mmap.mmap(mapped, 3)";
    let look = "(os.pread(fd, 9, 0), os.pread(same, 9, 0), os.fstat(grows).st_size, memory[:], \
                read('replaced'), os.path.exists('removed'), copy_size(copied))";
    host.does(&format!(
        "{files}\nfor name in names: write(name, 'old')\n{open}"
    ));
    guest.does(&format!(
        "{files}; lock(fd := rw('lock'), LOCK_SH); os.close(fd); {open}"
    ));
    host.does("lock(fd, LOCK_EX)");
    guest.gets(look, "(b'old', b'old', 3, b'old', 'old', True, 3)");
    host.does(
        "for file in fd, same, mapped: unnoticed(file, b'new')\n\
         for file in grows, copied: os.pwrite(file, b'longer', 0)\n\
         write('next', 'new'); os.rename('next', 'replaced')\n\
         os.remove('removed'); lock(fd, LOCK_UN)",
    );
    guest.does("lock(fd, LOCK_EX)");
    guest.gets(look, "(b'new', b'new', 6, b'new', 'new', False, 6)");
    guest.does("memory[:] = b'own'; lock(fd, LOCK_UN)");
    host.gets("memory[:]", "b'own'");
    for peer in [host, guest] {
        peer.does("memory.close()\nfor file in fd, same, grows, copied, mapped: os.close(file)");
    }
}

fn processes_follow_the_rules_of_linux(peer: &mut Peer) {
    peer.does("fd = rw('rules'); record(fd, F_SETLK, F_WRLCK, 5, 2); me = os.getpid()");
    let ask = "outcome(child('record(fd, F_GETLK, F_RDLCK) == (F_WRLCK, 0, 5, 2, me)'))";
    peer.gets(ask, "True");
    peer.does(
        "other = child('record(fd, F_SETLK, F_WRLCK, 9, 1), record(fd, F_SETLKW, F_WRLCK, 5, 1)')",
    );
    peer.does("until_queued(fd)");
    peer.gets("record(fd, F_SETLKW, F_WRLCK, 9, 1)", "EDEADLOCK");
    // Closing any descriptor of the file ends a POSIX lock, and only the last ends an OFD lock.
    peer.does(
        "os.close(rw('rules')); outcome(other); ofd(fd, LOCK_EX | LOCK_NB); os.close(os.dup(fd))",
    );
    let take = "outcome(child('posix(rw(\"rules\"), LOCK_EX | LOCK_NB)'))";
    peer.gets(take, "EAGAIN");
    peer.does("os.close(fd)");
    peer.gets(take, "None");
}

fn a_mapping_keeps_the_second_comer_out(host: &mut Peer, guest: &mut Peer) {
    host.does("write('table', 'x'); fd = rw('table'); record(fd, F_SETLK, F_RDLCK, 3, 4)");
    guest.does("fd = rw('table')");
    guest.gets("record(fd, F_GETLK, F_WRLCK)", "(0, 0, 3, 4, 0)");
    guest.gets("posix(fd, LOCK_SH); mmap.mmap(fd, 1)", "EBUSY");
    host.does("posix(fd, LOCK_UN)");
    guest.does("posix(fd, LOCK_SH); memory = mmap.mmap(fd, 1)");
    host.gets("posix(fd, LOCK_SH | LOCK_NB)", "EAGAIN");
    guest.does("posix(fd, LOCK_UN)");
    host.does("posix(fd, LOCK_SH | LOCK_NB)");
    guest.gets("posix(fd, LOCK_SH | LOCK_NB)", "EAGAIN");
}

pub fn sqlite_loses_no_row(host: &mut Peer, guest: &mut Peer) {
    host.does("db = connect('both.db', 0); db.execute('create table t (n, data)')");
    guest.send("insert('both.db', 30)");
    // The host starts once the guest is at work. It is much faster, so it pauses.
    host.does(
        "db.execute('pragma busy_timeout = 200000')\n\
         while rows(db)[0] == 0: time.sleep(0.05)\n\
         for _ in range(10): insert('both.db', 3); time.sleep(0.1)",
    );
    assert_eq!(guest.answer(), "None");
    host.gets("rows(db)", "(60, 'ok')");
}

fn a_write_ahead_log_is_for_the_first_comer(
    t: &Test,
    first: &mut Peer,
    second: &mut Peer,
    name: &str,
) {
    first.does(&format!(
        "name = '{name}'; db = connect(name, 200)\n\
         db.executescript('pragma journal_mode = wal; create table t (n, data)'); db.close()\n\
         writers = [child('insert(name, 10)') for _ in range(2)]"
    ));
    first.gets("list(map(outcome, writers))", "['None', 'None']");
    first.gets("rows(db := connect(name, 0))", "(20, 'ok')");
    second.send(&format!("connect('{name}', 0).execute('delete from t')"));
    // SQLite tries for ten seconds.
    let refusal = t.idly(|| second.answer());
    assert!(
        refusal.contains("OperationalError") && refusal.contains("lock"),
        "{refusal}"
    );
    first.does("insert(name, 1); db.close()");
    second.does(&format!("insert('{name}', 1)"));
    first.gets("rows(connect(name, 0))", "(22, 'ok')");
}
