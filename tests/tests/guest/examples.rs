//! The policies in `policies/` do what their comments say.

use std::fs;
use std::time::Duration;

use vmpl_tests::{Test, Trial, trials, variants};

use crate::resources::attempt;

pub fn trials() -> Vec<Trial> {
    trials![
        a_script_reads_its_directory_and_writes_out,
        a_web_server_serves_its_pages_and_nothing_else,
        the_others_let_ordinary_work_pass,
        the_others_keep_a_program_from_files_and_ports;
        long:
        a_script_can_use_the_standard_library,
        a_node_server_serves_its_pages,
    ]
}

fn copy(t: &Test, name: &str) {
    let path = format!("{}/../policies/{name}", env!("CARGO_MANIFEST_DIR"));
    t.write(name, fs::read(path).unwrap());
}

fn a_script_reads_its_directory_and_writes_out(t: &Test) {
    copy(t, "python.toml");
    t.write("input", "abc");
    t.write(
        "script.py",
        r#"
open("out/result", "w").write(open("input").read().upper())
for path, mode in ("script.py", "a"), ("/etc/hostname", "r"):
    try: open(path, mode)
    except PermissionError: print("refused")
"#,
    );
    let output = t.sh("mkdir out; vmpl run -p python.toml -- python3 script.py");
    assert_eq!(output.expect_success(), "refused\nrefused\n");
    assert_eq!(fs::read(t.dir().join("out/result")).unwrap(), b"ABC");
}

fn a_script_can_use_the_standard_library(t: &Test) {
    copy(t, "python.toml");
    t.write("script.py", STANDARD_LIBRARY);
    // It starts Python several times, and imports much.
    let script = "mkdir out; vmpl run -p python.toml -- python3 script.py";
    let job = t.guest().start_with(script, b"", Duration::from_secs(600));
    let output = job.wait();
    assert!(!output.err().contains("Error"), "{output:?}");
    assert_eq!(output.expect_success(), "done\n");
}

const STANDARD_LIBRARY: &str = r#"
import math, multiprocessing, os, sys

def main():
    import asyncio, ctypes, datetime, getpass, grp, mimetypes, platform, pty, shutil, socket
    import sqlite3, ssl, subprocess, tempfile, uuid, venv, zoneinfo
    from multiprocessing import shared_memory

    for method in "fork", "forkserver":
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(math.isqrt, [4, 9]) == [2, 3]
    with multiprocessing.get_context("fork").Manager() as manager:
        assert manager.dict(a=1)["a"] == 1
    shared_memory.SharedMemory(create=True, size=1).unlink()

    assert subprocess.check_output("echo b a | tr ' ' '\\n' | sort", shell=True) == b"a\nb\n"
    async def child():
        return await (await asyncio.create_subprocess_exec("false")).wait()
    assert asyncio.run(child()) == 1

    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile():
        shutil.copy2("script.py", scratch)
        shutil.copytree(scratch, "out/copy")
        shutil.unpack_archive(shutil.make_archive("out/all", "gztar", scratch), "out/unpacked")
        shutil.move(scratch + "/script.py", "out/moved")
    database = sqlite3.connect("out/db")
    database.executescript("pragma journal_mode=wal; create table t(a); insert into t values(7); vacuum")
    assert database.execute("select a from t").fetchall() == [(7,)]
    venv.create("out/env", symlinks=True)
    assert subprocess.call(["out/env/bin/python", "-c", "exit(3)"]) == 3

    numbers, item = (ctypes.c_int * 2)(2, 1), ctypes.POINTER(ctypes.c_int)
    compare = ctypes.CFUNCTYPE(ctypes.c_int, item, item)(lambda a, b: a[0] - b[0])
    ctypes.CDLL(None).qsort(numbers, 2, 4, compare)
    assert list(numbers) == [1, 2]

    assert ssl.create_default_context().get_ca_certs()
    assert datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")).tzname() == "JST"
    assert mimetypes.guess_type("a.html")[0] == "text/html"
    assert uuid.uuid1() != uuid.uuid4()
    os.environ.clear()
    assert getpass.getuser() == grp.getgrgid(0).gr_name == "root"
    assert platform.freedesktop_os_release()["ID"] and os.cpu_count() and os.getloadavg()
    assert socket.gethostbyname("localhost") == "127.0.0.1" and (1, "lo") in socket.if_nameindex()
    assert os.isatty(os.open(os.ttyname(pty.openpty()[1]), os.O_RDWR | os.O_NOCTTY))
    print("done")

if __name__ == "__main__":
    main()
"#;

const SITE: &str = r#"mkdir www; echo page >www/index.html; echo secret >secret; ln -s ../secret www/link
    mkfifo /tmp/serving; trap 'rm /tmp/serving' EXIT
    get() { bash -c "exec 3<>/dev/tcp/127.0.0.1/8080; printf 'GET $1 HTTP/1.0\r\n\r\n' >&3; cat <&3"; }
    "#;

fn a_web_server_serves_its_pages_and_nothing_else(t: &Test) {
    copy(t, "web-server.toml");
    let output = t.sh(format!(
        r#"{SITE}
        vmpl run -p web-server.toml -- python3 -um http.server -d www 8080 >/tmp/serving &
        read _ </tmp/serving
        get / | tail -1; get /link | head -1; kill $!; wait"#
    ));
    assert_eq!(
        output.expect_success(),
        "page\nHTTP/1.0 404 File not found\r\n"
    );
}

fn a_node_server_serves_its_pages(t: &Test) {
    copy(t, "web-server.toml");
    let output = t.sh([SITE, r#"mkdir app; echo 'require("http").createServer((_, to) => to.end(require("fs").readFileSync("www/index.html")))
            .listen(8080, () => console.log())' >app/server.js
        vmpl run -p web-server.toml -- node app/server.js >/tmp/serving &
        read _ </tmp/serving; get / | tail -1; kill $!; wait"#].concat());
    assert_eq!(output.expect_success(), "page\n");
}

fn the_others_let_ordinary_work_pass(t: &Test) {
    let filters = [
        "sort -r",
        "awk '{ print \"b\"; print \"a\"; exit }'",
        "perl -e 'print reverse <>'",
        "python3 -c 'import hashlib, sys; sys.stdout.writelines(sorted(sys.stdin)[::-1])'",
    ];
    let script = "sh -c 'cd /var/tmp; d=$(mktemp -dp .); cat >$d/f; chmod 600 $d/f; touch $d/f
        tac $d/f >/dev/stdout; rm -r $d'";
    let helper =
        "python3 -c 'import multiprocessing as m; print(*m.Manager().list(\"ba\"), sep=\"\\n\")'";
    for (name, commands) in [
        ("compute.toml", &filters[..]),
        ("watch.toml", &[script]),
        ("no-network.toml", &[script, helper]),
    ] {
        copy(t, name);
        for command in variants(1, commands) {
            let output = t.sh(format!(
                "printf 'a\\nb\\n' | vmpl run -p {name} -- {command}"
            ));
            assert!(!output.err().contains("Error"), "{output:?}");
            assert_eq!(output.expect_success(), "b\na\n", "{command}");
        }
    }
}

fn the_others_keep_a_program_from_files_and_ports(t: &Test) {
    let attempt = attempt(t);
    t.write("mine", "");
    for (name, results) in [
        ("compute.toml", "EACCES EACCES EACCES EPERM EACCES"),
        ("watch.toml", "EACCES EACCES EACCES ok ok"),
        ("no-network.toml", "ok ok EACCES ok ok"),
    ] {
        copy(t, name);
        // The program is linked against libvmpl, which it gets to read here.
        let output = t.sh(format!(
            "sed -i '/^read = /s|\\[|[\"/run/vmpl/lib\", |' {name}
            {attempt} serve=7001 -- vmpl run -p {name} -- {attempt} \
            read=mine write=mine connect=7001 exec=/bin/true writable-code"
        ));
        let found = Vec::from_iter(output.expect_success().lines().skip(1).map(str::to_owned));
        assert_eq!(found.join(" "), results, "{name}");
    }
}
