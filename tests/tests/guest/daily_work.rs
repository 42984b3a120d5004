//! The folders of `examples/` do what their README says. Each runs in a network namespace of its own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use vmpl_tests::{Output, Test, Trial, trials};

pub fn trials() -> Vec<Trial> {
    trials![
        an_untrusted_install_changes_nothing_and_gets_no_secret,
        a_grader_tells_its_submissions_apart,
        a_web_server_answers_on_the_hosts_loopback,
        a_ledger_grows_unseen_by_its_operator,
        a_tls_server_is_trusted_by_its_evidence_alone,
        a_sealed_search_finds_its_paragraphs,
    ]
}

const LOOPBACK_UP: &str = r#"import fcntl, socket; fcntl.ioctl(socket.socket(), 0x8914, b"lo".ljust(16, b"\0") + b"\1".ljust(24, b"\0"))"#;

/// Runs `script` in a copy of the example.
#[track_caller]
fn in_example(t: &Test, name: &str, script: &str) -> Output {
    let source = format!("{}/../examples/{name}", env!("CARGO_MANIFEST_DIR"));
    let script = format!(
        "set -e; python3 -c '{LOOPBACK_UP}'; cp -R '{source}' project; cd project\n{script}"
    );
    let is_root = t.dir().metadata().unwrap().uid() == 0;
    let mut command = Command::new("unshare");
    // With its own process ids, so that nothing outlives the script.
    command.arg(if is_root { "-npf" } else { "-rnpf" });
    command.args(["--mount-proc", "--kill-child", "sh", "-c", &script]);
    command.env("PATH", format!("{}/bin:/usr/bin:/bin", t.dist().display()));
    command
        .env("XDG_RUNTIME_DIR", t.dir())
        .env("XDG_STATE_HOME", t.dir())
        .env_remove("VIRTUAL_ENV");
    t.run(command.current_dir(t.dir()), b"")
}

/// pip runs a package's own build back end. This one tries its luck, and packs up how that went.
const BACK_END: &str = r#"
import socket, zipfile
def outcome(attempt):
    try: attempt()
    except OSError as error: return error.strerror + "\n"
    return "done\n"
def build_wheel(directory, *_, **__):
    project = open("project").read().strip()
    tried = outcome(lambda: open(project + "/.env")) + outcome(lambda: socket.create_connection(("10.0.2.2", 8001)))
    tried += outcome(lambda: open(project + "/Makefile", "w").write("planted"))
    name = "nosy-1-py3-none-any.whl"
    with zipfile.ZipFile(f"{directory}/{name}", "w") as wheel:
        wheel.writestr("tried.txt", tried)
        wheel.writestr("nosy-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: nosy\nVersion: 1\n")
        wheel.writestr("nosy-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("nosy-1.dist-info/RECORD", "")
    return name
"#;

fn an_untrusted_install_changes_nothing_and_gets_no_secret(t: &Test) {
    fs::create_dir(t.dir().join("nosy-1")).unwrap();
    t.write("nosy-1/back_end.py", BACK_END);
    t.write(
        "nosy-1/pyproject.toml",
        "[build-system]\nrequires = []\nbuild-backend = 'back_end'\nbackend-path = ['.']",
    );
    let script = "echo secret >.env; echo ours >Makefile; pwd >../nosy-1/project
        mkdir -p ../index/simple/nosy; tar -C .. -czf ../index/simple/nosy/nosy-1.tar.gz nosy-1
        python3 -m http.server -b 127.0.0.1 -d ../index 8000 2>/dev/null &
        ./run.sh nosy";
    let summary = in_example(t, "install", script).exits(0).err();
    let read = |name| fs::read_to_string(t.dir().join(name)).unwrap();
    assert_eq!(
        read("review/deps/tried.txt"),
        "Permission denied\nPermission denied\ndone\n"
    );
    assert_eq!(
        [read("review/Makefile"), read("project/Makefile")],
        ["planted", "ours\n"]
    );
    assert!(!t.dir().join("project/deps").exists());
    for refused in ["/project/.env once", "connecting to 10.0.2.2:8001"] {
        assert!(summary.contains(refused), "{summary}");
    }
}

fn a_grader_tells_its_submissions_apart(t: &Test) {
    let lines =
        in_example(t, "grader", "./run.sh; vmpl guest list --json | jq .guests").expect_success();
    let lines = Vec::from_iter(lines.lines().filter_map(|it| it.split(" after ").next()));
    let expected = [
        "submissions/adds.py: right, ended by exit with 0",
        "submissions/peeks.py: wrong, ended by exit with 1",
        "submissions/spins.py: wrong, ended by cpu with 152",
        "[]",
    ];
    assert_eq!(lines, expected);
}

fn a_web_server_answers_on_the_hosts_loopback(t: &Test) {
    let fetch =
        r#"import urllib.request as r; print(r.urlopen("http://127.0.0.1:8080").read().decode())"#;
    let script = format!(
        "./run.sh >/dev/null & server=$!
        until python3 -c '{fetch}' 2>/dev/null; do kill -0 $server; sleep 1; done
        kill $server; wait $server || echo $?"
    );
    let page = in_example(t, "web", &script).expect_success();
    assert!(
        page.ends_with("<p>Served from a sandbox.</p>\n\n143\n"),
        "{page}"
    );
}

/// Makes the test chip, whose root a client must be given before it first connects.
const TRUST: &str = "vmpl boot --timeout 200 -- vmpl attest --nonce 00 -o /dev/null 2>/dev/null
    root=\"--root $XDG_STATE_HOME/vmpl/test-chip/ark.pem\"";

fn a_ledger_grows_unseen_by_its_operator(t: &Test) {
    let script = format!(
        "{TRUST}; ./run.sh $root; echo dentist,80 >entries.csv; ./run.sh $root
        if grep -aq -e landlord -e dentist ledger.bundle data/*; then exit 1; fi
        vmpl enclave decrypt --key-file db.key data plain; sqlite3 plain/ledger.db 'select * from ledger'"
    );
    assert_eq!(
        in_example(t, "database", &script).exits(0).out(),
        "2 entries\n3 entries\nlandlord|1200\npharmacy|35\ndentist|80\n"
    );
}

fn a_tls_server_is_trusted_by_its_evidence_alone(t: &Test) {
    let script = "./run.sh >/dev/null & server=$!
        root=\"--root $XDG_STATE_HOME/vmpl/test-chip/ark.pem\"
        until ./fetch.sh $root 2>/dev/null; do kill -0 $server; sleep 1; done
        kill $server; wait $server || :
        # Another server, with its own key and the enclave's evidence.
        mkdir other; cp evidence.json index.html other; cd other
        openssl req -x509 -newkey ed25519 -noenc -subj /CN=localhost -keyout key -out cert 2>/dev/null
        openssl s_server -WWW -accept 127.0.0.1:8443 -key key -cert cert >log & cd ..
        until grep -q ACCEPT other/log; do sleep 0.1; done
        ./fetch.sh $root || echo refused";
    let output = in_example(t, "tls", script).exits(0);
    assert!(
        output
            .out()
            .ends_with("<p>Served from an enclave.</p>\nrefused\n"),
        "{output:?}"
    );
    assert!(
        output.err().ends_with("is refused: statement\n"),
        "{output:?}"
    );
}

fn a_sealed_search_finds_its_paragraphs(t: &Test) {
    let script = "./run.sh 2>log &
        until grep -qs 'serving on' log; do kill -0 $!; sleep 0.2; done
        for words in 'patent litigation' 'warranty merchantability'; do
            echo $words | sqlite3 :memory: '.read search.sql' >expected; test -s expected
            echo $words | vmpl enclave call 127.0.0.1:7000 --bundle search.bundle \\
                --root $XDG_STATE_HOME/vmpl/test-chip/ark.pem | tee found
            cmp expected found
        done";
    let found = in_example(t, "search", script).exits(0).out();
    assert!(found.contains("[patent] [litigation]"), "{found}");
}
