//! `execute_only = "auto"`, the default, with its exceptions, `--report` and `--log`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use vmpl_tests::{Link, Test, Trial, amount, trials, variants};

use crate::cases;
use crate::policy::{KILL, assert_never_ran, write_rule};

pub fn trials() -> Vec<Trial> {
    trials![
        code_cannot_be_read_in_the_program_its_libraries_or_its_children,
        the_suggested_exception_allows_the_read_and_no_other,
        libraries_with_tables_in_their_code_give_their_normal_results,
        a_rewritten_program_never_runs_its_old_code,
        exceptions_unwind_however_the_program_is_linked,
        backtraces_are_those_of_an_unconfined_program,
        each_of_many_mappings_is_protected,
        a_library_with_text_relocations_loads,
        code_is_mapped_while_the_supervisor_is_stopped,
        the_library_writes_the_log_and_the_report;
        long:
        gcc_compiles_a_variable,
        python_speaks_tls,
    ]
}

const SIGSEGV: i32 = 139;
pub const LIBC: &str = "/usr/lib/x86_64-linux-gnu/libc.so.6";
const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/programs");

/// Runs a script on the host, in the test's directory.
#[track_caller]
pub fn on_host(t: &Test, script: &str) -> String {
    let mut sh = Command::new("sh");
    t.run(sh.args(["-ec", script]).current_dir(t.dir()), b"")
        .expect_success()
}

pub fn json_lines(t: &Test, name: &str) -> Vec<Value> {
    let text = fs::read_to_string(t.dir().join(name)).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str(line).unwrap());
    lines.collect()
}

/// The protected pages and the code pages of the file whose path ends with `name`.
#[track_caller]
pub fn pages(report: &Value, name: &str) -> (u64, u64) {
    let mut files = report["files"].as_array().unwrap().iter();
    let file = files.find(|file| file["file"].as_str().unwrap().ends_with(name));
    let file = file.unwrap_or_else(|| panic!("no {name} in {report}"));
    let count = |key| file[key].as_u64().unwrap();
    (count("protected_pages"), count("code_pages"))
}

fn code_cannot_be_read_in_the_program_its_libraries_or_its_children(t: &Test) {
    t.compile("peek", Link::Dynamic);
    on_host(t, "strip peek");
    t.sh("vmpl run --report report -- ./peek").exits(SIGSEGV);
    let report = &json_lines(t, "report")[0];
    assert_eq!(report["version"], 1);
    assert_eq!(report["execute_only"], "auto");
    assert_eq!(report["protection"], "rmp");
    assert_eq!(pages(report, "/peek"), (1, 1));
    let (protected, all) = pages(report, LIBC);
    assert!(all > 100 && protected * 100 >= all * 95, "{report}");

    let children = "sh -c './peek; a=$?; ./peek libc.so.6 malloc; b=$?; ./peek libm.so.6 cbrt; \
                    echo $a $b $?' | tail -1";
    let statuses = |options| {
        t.sh(format!("vmpl run {options} -- {children}"))
            .expect_success()
    };
    assert_eq!(statuses(""), "139 139 139\n");
    assert_eq!(statuses("--execute-only off --report report"), "0 0 0\n");
    assert_eq!(json_lines(t, "report")[0]["protection"], "off");
}

fn the_suggested_exception_allows_the_read_and_no_other(t: &Test) {
    let peek = t.compile("peek", Link::Dynamic);
    let output = t
        .sh("vmpl run --log log -- ./peek libc.so.6 malloc")
        .exits(SIGSEGV);
    // In libc, addresses are offsets.
    let symbol = on_host(t, &format!("nm -D {LIBC} | grep ' malloc@'"));
    let offset = u64::from_str_radix(&symbol[..16], 16).unwrap();
    let violation = &json_lines(t, "log")[1];
    assert_eq!(
        violation["code"],
        json!({"address": output.out().trim(), "file": LIBC, "offset": format!("{offset:#x}")})
    );
    assert_eq!(violation["reader"]["file"], peek.to_str().unwrap());
    let entry = violation["readable"].as_str().unwrap();
    assert_eq!(
        output.err(),
        format!(
            "vmpl: blocked a read of the code at {LIBC}+{offset:#x} once (by {}+{})\n\
             vmpl:   to allow it, put in [code]: readable = [{entry}]\n",
            peek.display(),
            violation["reader"]["offset"].as_str().unwrap()
        )
    );

    let policy = format!("version = 1\n[code]\nrequire_rmp = true\nreadable = [{entry}]");
    t.write("p.toml", policy);
    for mode in ["auto", "strict"] {
        let peek = format!("vmpl run -p p.toml --execute-only {mode} -- ./peek libc.so.6");
        t.sh(format!("{peek} malloc")).expect_success();
        t.sh(format!("{peek} printf")).exits(SIGSEGV);
    }
}

fn libraries_with_tables_in_their_code_give_their_normal_results(t: &Test) {
    t.write("data", "0123456789abcdef".repeat(500));
    let key = "000102030405060708090a0b0c0d0e0f";
    on_host(
        t,
        "openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out key
        echo 'cn = test' >template",
    );
    t.write(
        "script",
        format!(
            "export GNUPGHOME=/tmp/$$.gpg
            mkdir -m 700 $GNUPGHOME
            openssl dgst -sha512 data
            openssl enc -chacha20 -K {key}{key} -iv {key} -in data | sha256sum
            certtool --generate-self-signed --load-privkey key --template template \
                --outfile certificate 2>/dev/null
            openssl verify -check_ss_sig -CAfile certificate certificate
            gpg -q --print-mds data
            gpg='gpg -q --batch --no-autostart --passphrase secret --s2k-count 65536'
            # One at a time: two at once complain of each other's lock files.
            $gpg --cipher-algo CAMELLIA256 -c <data >$GNUPGHOME/data
            $gpg -d <$GNUPGHOME/data | cmp - data
            rm -r $GNUPGHOME"
        ),
    );
    let normal = on_host(t, "sh -e script");
    let output = t.sh("vmpl run --report report -- sh -e script").exits(0);
    assert_eq!((output.out(), output.err()), (normal, String::new()));
    let report = &json_lines(t, "report")[0];
    let (protected, all) = pages(report, "/libcrypto.so.3");
    assert!(protected * 100 >= all * 80, "{report}");

    // The control: these programs do read their code.
    t.sh("vmpl run --execute-only strict -- openssl dgst -sha512 data")
        .exits(SIGSEGV);
}

fn gcc_compiles_a_variable(t: &Test) {
    t.write("a.c", "int answer = 42;\n");
    let assembly = t.sh("vmpl run -- gcc -S -o - a.c").expect_success();
    assert!(assembly.contains(".long\t42"), "{assembly}");
}

fn a_rewritten_program_never_runs_its_old_code(t: &Test) {
    t.write("a.c", "int main(void) { return STATUS; }");
    on_host(t, "for n in 3 4; do gcc -DSTATUS=$n -o $n a.c; done");
    let script = "p=$(mktemp -p /dev/shm); chmod +x $p
        run() { cat $1 >$p; vmpl run --execute-only strict -- $p; printf $?; }
        run 3; run 3; run 4; echo 2 >/proc/sys/vm/drop_caches; run 4; run 3; rm $p";
    assert_eq!(t.sh(script).expect_success(), "33443");
}

fn python_speaks_tls(t: &Test) {
    on_host(
        t,
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
            -keyout key -out certificate",
    );
    t.write(
        "tls.py",
        r#"
import socket, ssl, threading
server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
server.load_cert_chain("certificate", "key")
client.load_verify_locations("certificate")
near, far = socket.socketpair()
def serve():
    with server.wrap_socket(far, server_side=True) as tls:
        tls.sendall(tls.recv(9999).upper())
threading.Thread(target=serve).start()
with client.wrap_socket(near, server_hostname="test") as tls:
    tls.sendall(b"a" * 5000)
    print(tls.version(), tls.recv(9999).count(b"A"))
"#,
    );
    let output = t.sh("vmpl run -- /usr/bin/python3 -S tls.py").exits(0);
    assert_eq!(output.out() + &output.err(), "TLSv1.3 5000\n");
}

fn exceptions_unwind_however_the_program_is_linked(t: &Test) {
    on_host(t, &format!("g++ -O2 -c {PROGRAMS}/unwind.cc"));
    let linkings = ["", "-static", "-fuse-ld=gold", "-static -z noseparate-code"];
    // Each has its own name, since the guest takes a moment to see that the host replaced a file.
    for (n, flags) in linkings.into_iter().enumerate() {
        on_host(t, &format!("g++ -s -pthread unwind.o {flags} -o a{n}"));
        let output = t.sh(format!("vmpl run --report report -- ./a{n}")).exits(0);
        assert_eq!(
            output.out() + &output.err(),
            "unwound\ncaught\ntraced\nunwound\n",
            "{flags}"
        );
        // Gold puts so small a program on one page with its headers.
        let (protected, _) = pages(&json_lines(t, "report")[0], &format!("/a{n}"));
        assert_eq!(protected > 0, !flags.contains("gold"), "{flags}");
    }
}

fn backtraces_are_those_of_an_unconfined_program(t: &Test) {
    let cases = cases::build(t, "backtraces").join(" ");
    for flags in variants(1, ["-static", "-static-pie"]) {
        let source = format!("{PROGRAMS}/backtraces.c");
        on_host(t, &format!("gcc -O2 {flags} -o backtraces{flags} {source}"));
    }
    let script = format!("for p in ./backtraces*; do for c in {cases}; do $p $c; done; done");
    t.write("script", script);
    let linux = on_host(t, "sh -e script");
    assert!(linux.contains(" frames\n"));
    // Under "strict", the program's own return from a signal is protected too.
    for mode in variants(1, ["strict", "auto"]) {
        let run = format!("vmpl run --execute-only {mode} -- sh -e script");
        let output = t.sh(run).exits(0);
        assert_eq!(output.out() + &output.err(), linux, "{mode}");
    }
}

fn each_of_many_mappings_is_protected(t: &Test) {
    for case in cases::build(t, "mappings") {
        let run = format!("vmpl run --execute-only strict -- ./mappings {case}");
        // Four threads then map more files than the module remembers.
        let times = if case.ends_with("threads") {
            300
        } else {
            amount(10, 40)
        };
        t.sh(format!("TIMES={times} PROTECTED=1 {run}")).exits(0);
    }
}

fn a_library_with_text_relocations_loads(t: &Test) {
    t.compile("peek", Link::Dynamic);
    t.write("f.c", r#"void f(void) { __asm__("movabs $f, %rax"); }"#);
    on_host(t, "gcc -shared -z notext -o f.so f.c");
    t.sh("vmpl run -- ./peek ./f.so f").expect_success();
}

fn code_is_mapped_while_the_supervisor_is_stopped(t: &Test) {
    let wake = "until read _ _ state _ </proc/$PPID/stat && [ $state = T ]; do :; done; \
                env kill -CONT $$";
    t.sh(format!("vmpl run -- sh -c '({wake}) & kill -STOP $$'"))
        .expect_success();
}

fn the_library_writes_the_log_and_the_report(t: &Test) {
    t.compile("peek", Link::Dynamic);
    write_rule(t, &["mkdir"], &format!("{KILL}\n[code]"));
    let preload = "VMPL_POLICY=p.toml LD_PRELOAD=libvmpl.so";
    let script = "sh -c './peek; mkdir x'";
    t.sh(format!(
        "VMPL_LOG=log VMPL_REPORT=report {preload} {script}"
    ));
    let log = json_lines(t, "log");
    let events = Vec::from_iter(log.iter().map(|line| &line["event"]));
    assert_eq!(events, ["start", "violation", "syscall", "end"]);
    assert_eq!(log[2]["action"], "kill");
    assert_eq!(pages(&json_lines(t, "report")[0], "/peek"), (1, 1));

    for (launcher, reason) in [
        (format!("VMPL_LOG=no/log {preload}"), "cannot write no/log"),
        (format!("VMPL_LOG=/dev/stdout {preload}"), "stdout"),
        ("vmpl run --log /dev/full --".into(), "cannot write the log"),
    ] {
        assert_never_ran(t, t.sh(format!("{launcher} touch ran")), reason);
    }
}
