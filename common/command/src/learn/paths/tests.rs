use std::fs;

use vmpl_policy::Source;
use vmpl_wire::learned::Guest;

use super::*;
use Op::{Attributes, Create, CreatePrivate, Execute, List, Read, Remove, Write};

/// A project in a git work tree. Its user's home is `/home/me`.
struct Project {
    top: tempfile::TempDir,
    /// From the top.
    policy_directory: &'static str,
    old: &'static str,
}

impl Project {
    fn with(files: &[&str]) -> Self {
        let top = tempfile::tempdir_in("/tmp").unwrap();
        for file in files.iter().chain(&[".git/HEAD"]) {
            let path = top.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        Self {
            top,
            policy_directory: "",
            old: "",
        }
    }

    /// The new entries, list by list, and then the notes.
    fn learn(&self, run: &[(Op, &str)]) -> String {
        let top = self.top.path();
        let mut created = BTreeSet::<PathBuf>::new();
        let uses = Vec::from_iter(run.iter().map(|&(op, path)| {
            let path: PathBuf = top.join(path).components().collect();
            let made = path.ancestors().filter(|it| created.contains(*it)).last();
            let made = made.map(PathBuf::from);
            created.extend(matches!(op, Create | CreatePrivate).then(|| path.clone()));
            FileUse { op, path, made }
        }));
        let guest = Guest {
            home: Some("/home/me".into()),
            toolchains: vec!["/home/me/.pyenv/versions/3.12".into()],
        };
        let source = Source {
            name: "p".into(),
            text: format!("version = 1\n[files]\n{}", self.old),
            directory: top.join(self.policy_directory).components().collect(),
        };
        let (old, mut new) = (source.parse().unwrap().files.unwrap(), Additions::default());
        select(
            &old,
            &uses,
            &[],
            &Places::new(guest, &source.directory, top),
            &mut new,
        );
        let lists = new.entries.chunk_by(|a, b| a.key == b.key).map(|list| {
            let texts = Vec::from_iter(list.iter().map(|it| it.text.as_str()));
            format!("{}: {}", list[0].key.name(), texts.join(" "))
        });
        Vec::from_iter(lists.chain(new.notes)).join("; ")
    }
}

#[test]
fn paths_start_at_the_policy_or_the_home_directory() {
    let mut project = Project::with(&[]);
    let run = ["a", "ci/b", "?c", "~", "/home/me/.gitconfig", "/srv/d"].map(|it| (Read, it));
    let outside = "?~/.gitconfig ?/srv/d";
    assert_eq!(
        project.learn(&run),
        format!("read: {outside} ?./?c ?a ?ci/b ?./~")
    );
    project.policy_directory = "ci";
    assert_eq!(
        project.learn(&run),
        format!("read: {outside} ?../?c ?../a ?b ?../~")
    );
    assert_eq!(project.learn(&[(List, ".")]), "read: ..");
    project.policy_directory = "/etc/policies";
    let absolute = format!("read: ?{}/a", project.top.path().display());
    assert_eq!(project.learn(&[(Read, "a")]), absolute);
}

#[test]
fn what_is_installed_is_folded_and_what_lies_beside_it_is_not() {
    let project = Project::with(&[]);
    let toolchain = [
        (Read, "/home/me/.pyenv/versions/3.12/lib/os.py"),
        (Execute, "/home/me/.pyenv/versions/3.12/bin/python"),
    ];
    assert_eq!(project.learn(&toolchain), "read: /usr/lib; exec: /usr/bin");
    let reads = [
        "/etc/passwd",
        "/etc/ssl/certs/a.pem",
        "/home/me/.cargo/config.toml",
        "/home/me/.cargo/registry/src/a/lib.rs",
        "/opt/go/lib/a",
        "/sys/devices/system/cpu/online",
        "/usr/include/sys/types.h",
        "/usr/local/etc/token",
        "/var/lib/db",
    ];
    let expected = "read: ?/etc/passwd ?/etc/ssl/certs ?~/.cargo/config.toml ?~/.cargo/registry \
        ?/opt/go/lib ?/sys/devices/system/cpu ?/usr/include ?/usr/local/etc/token ?/var/lib/db";
    assert_eq!(project.learn(&reads.map(|it| (Read, it))), expected);
}

#[test]
fn a_folded_directory_keeps_its_unread_secrets() {
    let mut project = Project::with(&[
        ".env",
        ".env.example",
        ".npmrc",
        "src/app/tls.key",
        "node_modules/a/test.key",
        "secrets/d",
    ]);
    let several = ["src/app/a", "src/app/b", "src/app/c/d", "doc/a", "doc/b"].map(|it| (Read, it));
    let expected = "read: ?doc/a ?doc/b ?src/app; deny: src/app/tls.key";
    assert_eq!(project.learn(&several), expected);
    let secrets = ["secrets/a", "secrets/b", "secrets/c"].map(|it| (Read, it));
    assert_eq!(
        project.learn(&secrets),
        "read: ?secrets/a ?secrets/b ?secrets/c"
    );
    let all = [(List, "."), (Read, ".npmrc")];
    assert_eq!(
        project.learn(&all),
        "read: .; deny: .env secrets src/app/tls.key"
    );
    let expected = "create: src/app/tls.Ab12Cd";
    assert_eq!(
        project.learn(&[(CreatePrivate, "src/app/tls.Ab12Cd")]),
        expected
    );
    project.old = "read = ['src']\ndeny = ['.env']";
    assert_eq!(project.learn(&all), "read: .; deny: secrets");
    let expected = "read: ?~/.cargo; deny: ~/.cargo/credentials.toml";
    assert_eq!(project.learn(&[(List, "/home/me/.cargo")]), expected);
}

#[test]
fn a_home_directory_is_never_opened() {
    let project = Project::with(&[]);
    for (op, path) in [
        (List, "/home/me"),
        (List, "/"),
        (Create, "/home/me/.1798846705"),
    ] {
        let found = project.learn(&[(op, path), (Read, "/home/me/a")]);
        assert!(
            found.starts_with("read: ?~/a; the program also needed"),
            "{found}"
        );
    }
}

#[test]
fn a_write_gets_its_name_unless_that_varies() {
    let mut project = Project::with(&["src/a.c"]);
    let run = [
        (Create, "/home/me/.cache"),
        (Create, "/home/me/.cache/pip"),
        (Create, "/home/me/.cache/pip/a"),
        (Create, "/tmp/fixed"),
        (Write, "/dev/null"),
        (Create, "build"),
        (Create, "build/app"),
        (Read, "build/app"),
        (Execute, "build/app"),
        (CreatePrivate, "doc/sedAb12Cd"),
        (Write, "log"),
        (Create, "src/a.o"),
        (Attributes, "stamp"),
        (Remove, "stale"),
    ];
    let expected = "write: /dev/null /tmp ?stamp; \
        create: ~/.cache/pip build doc/sed* log src/a.o stale; exec: build";
    assert_eq!(project.learn(&run), expected);
    let beside = [
        (CreatePrivate, "XkAb12"),
        (Create, "app"),
        (Create, "a.o"),
        (Execute, "app"),
    ];
    assert_eq!(project.learn(&beside), "write: .; create: app; exec: app");
    let temporary = [
        (CreatePrivate, "tmpAb12Cd"),
        (Create, "tmpAb12Cd/x"),
        (Execute, "tmpAb12Cd/x"),
    ];
    assert_eq!(project.learn(&temporary), "create: tmp*; exec: tmp*");
    assert_eq!(project.learn(&[(Create, "sr123456")]), "create: sr123456");
    project.old = "create = ['build']";
    assert_eq!(project.learn(&[(Execute, "build/app")]), "exec: build");
}

#[test]
fn only_a_directory_of_outputs_stands_for_them() {
    let outputs = ["out/a", "out/b", "out/c", "out/d/e"];
    let run = outputs.map(|it| (Write, it));
    assert_eq!(Project::with(&outputs).learn(&run), "create: out");
    let mixed = Project::with(&[&outputs[..], &["out/d/source"]].concat());
    assert_eq!(mixed.learn(&run), "create: out/a out/b out/c out/d/e");
    let cache = Project::with(&["target/CACHEDIR.TAG", "target/debug/a"]);
    assert_eq!(cache.learn(&[(Write, "target/debug/b")]), "create: target");
}
