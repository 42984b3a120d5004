//! From what a supervisor reports to a policy.

use std::path::{Path, PathBuf};

use vmpl_pack::learn::{Asked, Learned, revise};
use vmpl_policy::{Enclave, Policy, Source};
use vmpl_wire::learned::{Entry, FileUse, Finding, Key, Named, Op};

use super::{KEY, Project};

/// `steps` are words such as `read:a.py`, and the first names the program.
fn findings(project: &Project, steps: &str) -> Vec<Finding> {
    let step = |step: &str| {
        let (verb, name) = step.split_once(':').unwrap();
        let path = project.path.join(name);
        let real = path.canonicalize().ok();
        let used = |op| {
            let (path, made) = (real.clone().unwrap_or(path.clone()), None);
            Some(Finding::File(FileUse { op, path, made }))
        };
        let second = match verb {
            "read" => used(Op::Read),
            "list" => used(Op::List),
            "write" => used(Op::Write),
            _ => None,
        };
        let first = match verb {
            "start" => Finding::Program(Named { path, real }),
            "call" => Finding::Lacks(Entry::exact(Key::Allow, name)),
            "listen" => Finding::Lacks(Entry::exact(Key::Listen, name)),
            _ => Finding::Named(Named { path, real }),
        };
        [first].into_iter().chain(second)
    };
    steps.split_whitespace().flat_map(step).collect()
}

fn asked(command: &[&str]) -> Asked {
    Asked {
        command: command.iter().map(|&it| it.into()).collect(),
        owner: Some([1; 32]),
        ..Asked::default()
    }
}

fn try_learn(project: &Project, old: &str, asked: &Asked, steps: &str) -> anyhow::Result<Learned> {
    let source = Source {
        name: "app.toml".into(),
        text: old.into(),
        directory: project.path.clone(),
    };
    revise(
        &source,
        asked,
        findings(project, steps),
        !steps.contains("fail:"),
    )
}

/// Checks that it builds, and that learning it again changes nothing.
fn learn(project: &Project, old: &str, asked: &Asked, steps: &str) -> (String, Enclave) {
    let text = try_learn(project, old, asked, steps).unwrap().text;
    project.write("app.toml", &text);
    project.build_as_it_is().unwrap();
    assert_eq!(try_learn(project, &text, asked, steps).unwrap().text, text);
    let enclave = Policy::parse(&text, "p").unwrap().enclave.unwrap();
    (text, enclave)
}

fn trusted(enclave: &Enclave) -> Vec<&str> {
    let paths = enclave.trusted.iter().map(|it| it.path.to_str().unwrap());
    paths.map(|it| it.trim_start_matches("/app/")).collect()
}

#[test]
fn packages_are_trusted_whole_and_the_users_files_one_by_one() {
    let project = Project::new(
        "l=v/lib/python3.11; mkdir -p v/bin $l/site-packages/used $l/site-packages/other $l/test
        mkdir -p all some/__pycache__ empty; ln -s /bin/sh v/bin/python; ln -s some/b link
        touch v/pyvenv.cfg $l/os.py $l/site-packages/used/a.py $l/site-packages/other/a.py app.py
        touch all/a all/b some/a.py some/b some/c some/d some/__pycache__/a.cpython-311.pyc",
    );
    let script = project.path.join("app.py");
    let steps = "start:v/bin/python read:/etc/ld.so.cache read:/lib/x86_64-linux-gnu/libc.so.6
        stat:v/pyvenv.cfg stat:v/lib/python3.11/os.py read:v/lib/python3.11/site-packages/used/a.py
        list:. read:app.py list:all read:all/a read:all/b list:some stat:empty read:link stat:some/c
        read:some/__pycache__/a.cpython-311.pyc read:/etc/passwd read:/proc/cpuinfo stat:missing";
    let (text, enclave) = learn(
        &project,
        "",
        &asked(&["python", script.to_str().unwrap()]),
        steps,
    );
    assert_eq!(enclave.command, ["v/bin/python", "/app/app.py"]);
    #[rustfmt::skip]
    let expected = [
        "all", "app.py", "empty", "link", "some/a.py", "v/lib/python3.11",
        "v/lib/python3.11/site-packages/used", "v/pyvenv.cfg",
    ];
    assert_eq!(trusted(&enclave), expected);
    let excluded = ["site-packages", "test"].map(|it| Path::new("/app/v/lib/python3.11").join(it));
    assert_eq!(enclave.exclude, excluded.into());
    assert!(enclave.inline[&PathBuf::from("/etc/passwd")].contains(":1000:"));
    assert!(text.contains("left out: some/c\n"), "{text}");
    assert!(!text.contains(project.path.to_str().unwrap()));
}

#[test]
fn secrets_are_listed_and_never_trusted() {
    let project = Project::new(
        "mkdir d; touch .env d/a d/sample token.txt; echo '-----BEGIN PRIVATE KEY-----' >tls",
    );
    project.write("mine", KEY);
    let mut asked = asked(&["true"]);
    asked.stand_ins.insert(project.path.join("d/sample"));
    asked.secrets.insert("named".into());
    let steps = "start:/bin/true stat:/run/secrets/token read:.env list:d read:d/a read:d/sample
        read:token.txt read:tls read:mine";
    let (text, enclave) = learn(&project, "", &asked, steps);
    assert_eq!(Vec::from_iter(&enclave.secrets), ["named", "token"]);
    assert_eq!(trusted(&enclave), ["d/a"]);
    let text = text.replace("\n#  ", "");
    assert!(
        text.contains(": .env, d/sample, mine, tls, token.txt\n"),
        "{text}"
    );

    let asked = Asked {
        owner: None,
        secrets: [].into(),
        ..asked
    };
    let learned = try_learn(
        &project,
        "",
        &asked,
        "start:/bin/true stat:/run/secrets/token",
    )
    .unwrap();
    assert!(!learned.text.contains("token") && learned.notes[0].contains("need an owner"));
}

#[test]
fn a_directory_that_was_written_is_the_operators_unless_it_has_code() {
    let project = Project::new("mkdir -p out/deep src; touch out/a out/deep/b out/in src/a.py db");
    let steps =
        "start:/bin/true write:out/deep/b write:out/a read:out/in read:src/a.py write:src/log
        write:db read:db write:/tmp/scratch write:/dev/null write:__pycache__/a.pyc";
    let (text, enclave) = learn(&project, "", &asked(&["true"]), steps);
    let mounts = Vec::from_iter(enclave.untrusted.iter().map(|it| [&it.path, &it.from]));
    assert_eq!(mounts, [[&b"/app/out"[..], b"out"]]);
    assert_eq!(trusted(&enclave), ["src/a.py"]);
    assert!(
        text.contains("# The operator can read") && text.contains("db, src/log\n"),
        "{text}"
    );
}

#[test]
fn a_program_that_was_found_on_the_path_will_be_found_again() {
    let project = Project::new("mkdir tools; cp /bin/true tools/tool");
    let steps = "start:/bin/sh stat:/run/vmpl/bin/tool stat:/bin/tool read:tools/tool";
    let (_, enclave) = learn(&project, "", &asked(&["sh"]), steps);
    assert_eq!(
        enclave.env["PATH"],
        "/app/tools:/usr/local/bin:/usr/bin:/bin"
    );
}

#[test]
fn rules_wait_for_a_run_that_had_its_secrets_and_the_users_text_stays() {
    let (project, asked) = (Project::new("touch a"), asked(&["true"]));
    let steps = "start:/bin/true call:read stat:/run/secrets/token fail:";
    let (first, _) = learn(&project, "", &asked, steps);
    let policy = Policy::parse(&first, "p").unwrap();
    assert!(policy.net.is_none() && policy.has_built_in_syscalls());

    let old = format!("\u{feff}{first}signals = ['SIGHUP'] # mine\n").replace('\n', "\r\n");
    let (second, _) = learn(
        &project,
        &old,
        &asked,
        "start:/bin/true call:read read:a listen:tcp:80",
    );
    let mut rest = second.chars();
    assert!(old.chars().all(|c| rest.any(|it| it == c)), "{second}");
    assert!(second.contains("\"tcp:80\"") && second.contains("\"getuid\""));

    let refused = try_learn(&project, "version = 1", &asked, "start:/bin/true");
    assert!(
        refused
            .err()
            .unwrap()
            .to_string()
            .contains("without [enclave]")
    );
}
