//! Real programs at real work. What each must print is worked out here, not recorded from a run.

use crate::cases::Format;
use crate::suite::{Program, Suite};

/// FIPS 180's example: the SHA-256 of a million times `a`.
const MILLION_A: &str = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0";

pub fn suite() -> Suite {
    let mut quick = [sqlite(), redis()];
    quick.iter_mut().for_each(|program| program.quick = true);
    let rest = [
        shells(),
        python(),
        gcc(),
        git(),
        nginx(),
        node(),
        go(),
        java(),
    ];
    Suite {
        name: "work",
        title: "Real work",
        floor: 2 * (quick.len() + rest.len()),
        quick_floor: 2 * quick.len(),
        least_percent: 100,
        programs: quick.into_iter().chain(rest).collect(),
    }
}

fn script(name: &str, files: &[(&'static str, &'static str)], output: String) -> Program {
    Program {
        files: files.into(),
        also_by_default: true,
        ..Program::new(name, "sh -e script", Format::Exactly(output))
    }
}

fn sum_to(n: u64) -> u64 {
    (1..=n).sum()
}

fn primes_below(n: u32) -> usize {
    let is_prime = |&k: &u32| (2..=k.isqrt()).all(|d| k % d != 0);
    (2..n).filter(is_prime).count()
}

/// Pipelines, jobs, traps and FIFOs, with coreutils on a small tree.
fn shells() -> Program {
    const SCRIPT: &str = r#"seq 1000 | sort -rn | head -3 | tr '\n' ' ' | cut -d' ' -f2
        mkdir -p tree/a/b && seq 5 >tree/a/b/f && ln -s a/b tree/link && ln tree/a/b/f tree/hard
        cp -a tree copy && mv copy/a copy/c && chmod 640 copy/hard && touch -d @86400 copy/hard
        stat -c '%a %h %s %Y' copy/c/b/f
        cat tree/link/f | wc -l && rm -r tree copy
        mkfifo fifo && { echo through >fifo & cat fifo; wait; }
        timeout 0.2 sleep 5 || echo $?
        bash -c 'trap "echo caught" USR1; kill -USR1 $$; diff <(seq 3) <(seq 3) && yes | head -1; echo ${PIPESTATUS[0]}'"#;
    let output = "999\n640 2 10 86400\n5\nthrough\n124\ncaught\ny\n141\n";
    script("shells", &[("script", SCRIPT)], output.into())
}

/// Threads, child processes, a TLS server under asyncio, SQLite's shared-memory log, and numpy.
fn python() -> Program {
    const SOURCE: &str = r#"
import asyncio, concurrent.futures, glob, multiprocessing, numpy, sqlite3, ssl, subprocess

def insert(first):
    with sqlite3.connect("db", timeout=100) as db:
        db.executemany("INSERT INTO t VALUES (?)", [(n,) for n in range(first, 1001, 2)])

async def echo_over_tls():
    ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl._create_unverified_context()
    ours.load_cert_chain(glob.glob("/usr/lib/python3*/test/**/keycert.pem", recursive=True)[0])
    async def echo(reader, writer):
        writer.write((await reader.readexactly(10**6)).upper())
    server = await asyncio.start_server(echo, "127.0.0.1", 0, ssl=ours)
    reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=theirs)
    writer.write(b"a" * 10**6)
    return (await reader.readexactly(10**6)).count(b"A")

sqlite3.connect("db").executescript("PRAGMA journal_mode = WAL; CREATE TABLE t(n)").connection.close()
with multiprocessing.Pool(2) as pool:
    pool.map(insert, [1, 2])
print(*sqlite3.connect("db").execute("SELECT sum(n) FROM t").fetchone())
with concurrent.futures.ThreadPoolExecutor(4) as threads:
    print(sum(threads.map(lambda n: int(subprocess.check_output(["expr", str(n), "+", "1"])), range(10))))
print(asyncio.run(echo_over_tls()))
print(round(numpy.linalg.solve(2 * numpy.eye(100), numpy.arange(2, 202, 2)).sum()))
"#;
    // Unpacked packages lack the links that choose a BLAS.
    const SCRIPT: &str =
        "lib=/usr/lib/x86_64-linux-gnu; LD_LIBRARY_PATH=$lib/blas:$lib/lapack python3 main.py";
    let output = format!(
        "{}\n{}\n1000000\n{}\n",
        sum_to(1000),
        sum_to(10),
        sum_to(100)
    );
    script("python", &[("main.py", SOURCE), ("script", SCRIPT)], output)
}

/// Builds two of zlib's example programs. One undoes what the other does.
fn gcc() -> Program {
    const MAKEFILE: &str = "VPATH = /usr/share/doc/zlib1g-dev/examples
CC = gcc
CFLAGS = -O1 -w
LDLIBS = -lz
all: minigzip gun
minigzip: minigzip.o
gun: gun.o
";
    const SCRIPT: &str = r"make -s -j2
        head -c 1000000 /dev/zero | tr '\0' a | ./minigzip >a.gz
        test $(wc -c <a.gz) -lt 2000
        ./gun <a.gz | sha256sum";
    let files = [("Makefile", MAKEFILE), ("script", SCRIPT)];
    script("gcc_and_make", &files, format!("{MILLION_A}  -\n"))
}

fn git() -> Program {
    const SCRIPT: &str = r"export HOME=$PWD
        git config --global user.name Tester
        git config --global user.email tester@localhost
        git init -q -b main origin
        cd origin
        seq 1000 >numbers
        git add numbers
        git commit -q -m Count
        git checkout -q -b side
        sed -i '1s/.*/first/' numbers
        git commit -q -a -m First
        git checkout -q main
        sed -i '$s/.*/last/' numbers
        git commit -q -a -m Last
        git merge -q --no-edit side >/dev/null
        git gc -q
        git clone -q --no-local . ../clone
        cd ../clone
        git fsck --strict
        git rev-list --count HEAD
        cat numbers";
    let middle: String = (2..1000).map(|n| format!("{n}\n")).collect();
    script(
        "git",
        &[("script", SCRIPT)],
        format!("4\nfirst\n{middle}last\n"),
    )
}

/// Two processes write one database through its shared-memory log, and a third maps it.
fn sqlite() -> Program {
    const SCRIPT: &str = r#"sqlite3 db 'PRAGMA journal_mode = WAL; CREATE TABLE t(n, text); CREATE INDEX i ON t(text)'
        fill() {
            sqlite3 -cmd '.timeout 100000' db "INSERT INTO t SELECT value, hex(value) FROM generate_series($1, 20000, 2)"
        }
        fill 1 &
        fill 2
        wait $!
        sqlite3 -mmap 100000000 db 'PRAGMA integrity_check; SELECT count(DISTINCT text), sum(n) FROM t'"#;
    let output = format!("wal\nok\n20000|{}\n", sum_to(20000));
    script("sqlite3", &[("script", SCRIPT)], output)
}

/// The count comes back from a snapshot, which a forked child of the first server writes.
fn redis() -> Program {
    const SCRIPT: &str = r#"start() {
            redis-server --bind 127.0.0.1 --save '' --logfile log &
            until [ "$(redis-cli ping 2>&1)" = PONG ]; do kill -0 $!; sleep 0.2; done
        }
        stop() { redis-cli shutdown nosave; wait $!; }
        start
        redis-benchmark -n 1000 -c 8 incr count >/dev/null
        redis-cli eval 'local s = 0 for i = 1, 10000 do s = s + i end return s' 0
        redis-cli bgsave >/dev/null
        until [ -e dump.rdb ]; do sleep 0.2; done
        stop
        start
        redis-cli get count
        stop"#;
    let output = format!("{}\n1000\n", sum_to(10000));
    script("redis", &[("script", SCRIPT)], output)
}

/// Two workers serve a file by sendfile and gzipped, before and after a reload replaces them.
fn nginx() -> Program {
    const CONFIG: &str = "daemon off; worker_processes 2; pid pid; events {}
        http {
            client_body_temp_path temp; fastcgi_temp_path temp; proxy_temp_path temp;
            scgi_temp_path temp; uwsgi_temp_path temp;
            access_log off; sendfile on; gzip on; gzip_types *;
            server { listen 127.0.0.1:8080; root .; }
        }";
    const SCRIPT: &str = r#"head -c 1000000 /dev/zero | tr '\0' a >large
        echo small >small
        /usr/sbin/nginx -p "$PWD" -c nginx.conf -e stderr &
        url=http://127.0.0.1:8080
        until curl -s -o /dev/null $url/small; do kill -0 $!; sleep 0.2; done
        curl -sS $url/large | sha256sum
        ab -q -n 300 -c 8 $url/small | grep -E '^(Complete|Failed|Non-2xx)' | tr -s ' '
        kill -HUP $!
        curl -sS --compressed $url/large | sha256sum
        kill -QUIT $!
        wait $!"#;
    let digest = format!("{MILLION_A}  -\n");
    let output = format!("{digest}Complete requests: 300\nFailed requests: 0\n{digest}");
    script(
        "nginx",
        &[("nginx.conf", CONFIG), ("script", SCRIPT)],
        output,
    )
}

/// A hot loop in a worker thread, then a download over loopback, hashed by OpenSSL.
fn node() -> Program {
    const SOURCE: &str = r#"const { Worker, isMainThread, parentPort } = require("worker_threads");
        if (isMainThread) {
            new Worker(__filename).on("message", primes => {
                console.log(primes);
                const http = require("http"), hash = require("crypto").createHash("sha256");
                const server = http.createServer((_, reply) => reply.end("a".repeat(1e6)));
                server.listen(8080, "127.0.0.1", () => http.get("http://127.0.0.1:8080", reply => {
                    reply.on("data", data => hash.update(data));
                    reply.on("end", () => { console.log(hash.digest("hex")); server.close(); });
                }));
            });
        } else {
            const prime = n => { for (let d = 2; d * d <= n; d++) if (n % d == 0) return 0; return 1; };
            let primes = 0;
            for (let n = 2; n < 200000; n++) primes += prime(n);
            parentPort.postMessage(primes);
        }"#;
    let output = format!("{}\n{MILLION_A}\n", primes_below(200_000));
    script(
        "node",
        &[("main.js", SOURCE), ("script", "node main.js")],
        output,
    )
}

/// Compiled in the guest. The collector can stop the spinning goroutine only with a signal, and
/// the nil pointer is a SIGSEGV that becomes a panic.
fn go() -> Program {
    const SOURCE: &str = r#"package main
        import ("crypto/sha256"; "fmt"; "runtime"; "strings")
        type link struct { n int; next *link }
        func main() {
            go func() { for {} }()
            sums := make(chan int)
            for i := 0; i < 8; i++ {
                go func() {
                    var list *link
                    for n := 1; n <= 20000; n++ { list = &link{n, list} }
                    runtime.GC()
                    sum := 0
                    defer func() { recover(); sums <- sum }()
                    for { sum += list.n; list = list.next }
                }()
            }
            total := 0
            for i := 0; i < 8; i++ { total += <-sums }
            fmt.Printf("%d\n%x\n", total, sha256.Sum256([]byte(strings.Repeat("a", 1e6))))
        }"#;
    const SCRIPT: &str = "export GOROOT=/usr/lib/go-1.19
        $GOROOT/pkg/tool/linux_amd64/compile -p main main.go
        $GOROOT/pkg/tool/linux_amd64/link -o main main.o
        ./main";
    let output = format!("{}\n{MILLION_A}\n", 8 * sum_to(20000));
    script("go", &[("main.go", SOURCE), ("script", SCRIPT)], output)
}

/// Compiled in the guest. The JVM catches the stack overflow as a SIGSEGV on a guard page.
fn java() -> Program {
    const SOURCE: &str = r#"public class Main {
            static boolean prime(int n) {
                for (int d = 2; d * d <= n; d++) if (n % d == 0) return false;
                return true;
            }
            static int descend(int depth) { return descend(depth + 1) + 1; }
            public static void main(String[] args) throws Exception {
                System.out.println(java.util.stream.IntStream.range(2, 200000).parallel().filter(Main::prime).count());
                try { descend(0); } catch (StackOverflowError e) { System.out.println("overflow"); }
                System.gc();
                byte[] digest = java.security.MessageDigest.getInstance("SHA-256").digest("a".repeat(1000000).getBytes());
                System.out.println(java.util.HexFormat.of().formatHex(digest));
            }
        }"#;
    const SCRIPT: &str = "/usr/lib/jvm/java-17-openjdk-amd64/bin/java Main.java";
    let output = format!("{}\noverflow\n{MILLION_A}\n", primes_below(200_000));
    script("java", &[("Main.java", SOURCE), ("script", SCRIPT)], output)
}
