//! What gets into a bundle, and what its bytes depend on.

use std::fs;

use vmpl_bundle::Kind;
use vmpl_policy::Policy;

use super::{KEY, OWNER, Project, kind, own};

#[test]
fn the_same_inputs_give_the_same_bytes() {
    let one = Project::new("echo a >a; mkdir d; echo b >d/b; chmod +x d/b; ln -s $PWD/a d/link");
    let other = Project::new(
        "umask 077; mkdir d out .git __pycache__; ln -s $PWD/a d/link; echo b >d/b; chmod u+x d/b
        echo a >a; touch -d 2001-01-01 a; echo x | tee out/x .git/x __pycache__/a.cpython-311.pyc",
    );
    let rest = "untrusted = [{ path = '/out', from = 'out' }]\n[net]\nconnect = ['tcp:1']\n";
    one.build(&format!(
        "trusted = ['.', 'a']\nenv = {{ A = '', B = '' }}\n{rest}"
    ))
    .unwrap();
    let text = format!(
        "\u{feff}# Mine.\nversion = 1\n[enclave]\nenv = {{ B = '', A = '' }}\ncommand = [\"true\"]\n\
         trusted = ['./a', './']\n{rest}"
    );
    other.write("app.toml", text.replace('\n', "\r\n"));
    fs::copy(one.bundle(), other.path.join("earlier")).unwrap();
    for _ in 0..2 {
        other.build_as_it_is().unwrap();
        assert!(fs::read(one.bundle()).unwrap() == fs::read(other.bundle()).unwrap());
    }
    let manifest = vmpl_pack::read_head(&one.bundle()).unwrap().manifest;
    assert_eq!(own(&manifest), ["a", "d", "d/b", "d/link"]);
    assert_eq!(
        kind(&manifest, "/app/d/link"),
        Some(&Kind::Link("/app/a".into()))
    );
    assert_eq!(
        kind(&manifest, "/app/d"),
        Some(&Kind::Directory { is_whole: true })
    );
    let environment = ["A=", "B=", "PATH=/usr/local/bin:/usr/bin:/bin"];
    assert_eq!(manifest.environment, environment.map(str::as_bytes));
}

#[test]
fn a_byte_a_mode_or_debug_changes_the_identity() {
    let project = Project::new("echo a >a");
    let mut seen = Vec::new();
    for change in ["", "echo b >a", "chmod +x a"] {
        project.shell(change);
        seen.push(project.build("trusted = ['a']").unwrap().identity.0);
    }
    let debug = vmpl_pack::build(&project.path.join("app.toml"), &project.bundle(), true);
    seen.push(debug.unwrap().identity.0);
    assert_eq!(std::collections::BTreeSet::from_iter(seen).len(), 4);
}

#[test]
fn the_rules_are_those_of_the_text_that_is_packed() {
    let manifest = Project::new("").packed(
        "[syscalls]\nallow = ['@default']\nrule = [{ names = ['bpf'], action = 'deny' },
        { names = ['mkdir'], action = 'kill' }]
        [net]\nconnect = ['tcp:a.example:1-2']\n[code]\njit = false\n[limits]\ntasks = 3\nmemory = '1G'",
    );
    let rules = manifest.rules;
    assert_eq!(
        (rules.connect, rules.bind),
        (Some(vec![1..=2]), Some(vec![]))
    );
    assert_eq!((rules.refuse_udp, rules.refuse_jit), (false, true));
    assert_eq!((rules.tasks, rules.memory), (Some(3), Some(1 << 30)));
    assert_eq!(
        Policy::parse(&manifest.policy, "").unwrap().compile(),
        rules.filter
    );
}

#[test]
fn a_link_in_a_directory_brings_only_the_systems_public_files() {
    let project = Project::new(
        "mkdir d; echo secret | tee ../private .env; ln -s $(dirname $PWD)/private d/absolute
        ln -s ../../private d/relative; ln -s ../.env d/inside; ln -s /etc/passwd d/settings
        ln -s /usr/share d/tree; ln -s /usr/bin/env d/program; ln -s loop d/loop",
    );
    let notes = project.build("trusted = ['d']").unwrap().notes;
    assert_eq!(notes.len(), 5, "{notes:?}");
    let manifest = project.packed("trusted = ['d']");
    let private = project
        .around
        .path()
        .canonicalize()
        .unwrap()
        .join("private");
    for path in [
        private.as_path(),
        "/app/.env".as_ref(),
        "/etc/passwd".as_ref(),
        "/usr/share".as_ref(),
    ] {
        assert_eq!(kind(&manifest, path), None);
    }
    assert!(kind(&manifest, "/usr/bin/env").is_some());

    assert!(kind(&project.packed("trusted = ['d/absolute']"), &private).is_some());
    project.refuses("trusted = ['d/relative']", "leaves the policy's directory");
    project.refuses("trusted = ['d/loop']", "form a loop");
}

#[test]
fn secrets_and_special_files_are_refused_and_the_old_bundle_stays() {
    let project = Project::new("mkdir d; echo >d/token.py");
    let keys = format!("{OWNER}\nsecrets = ['token']\ntrusted = ['d']");
    let identity = project.build(&keys).unwrap().identity;
    let wide = format!("\u{feff}{KEY}");
    let wide = Vec::from_iter(wide.encode_utf16().flat_map(u16::to_le_bytes));
    for (name, bytes, reason) in [
        ("d/notes", KEY.as_bytes(), "d/notes is an owner's key"),
        ("d/notes", &wide, "d/notes is an owner's key"),
        ("d/token", b"", "named like one of `secrets`"),
        ("d/token.txt", b"", "named like one of `secrets`"),
    ] {
        project.write(name, bytes);
        project.refuses(&keys, reason);
        fs::remove_file(project.path.join(name)).unwrap();
    }
    project.shell("mkfifo d/pipe");
    project.refuses(&keys, "d/pipe is a socket, a FIFO or a device");
    project.refuses(
        "trusted = ['gone']",
        "app.toml:4: cannot pack this entry: gone: No such",
    );
    assert_eq!(
        vmpl_pack::read_head(&project.bundle()).unwrap().identity,
        identity
    );
    assert_eq!(fs::read_dir(&project.path).unwrap().count(), 3);
}

#[test]
fn what_looks_like_a_secret_is_packed_only_by_its_own_name() {
    for (name, text) in [
        ("tls", "-----BEGIN PRIVATE KEY-----"),
        ("db.key", ""),
        (".env", ""),
    ] {
        let project = Project::new("mkdir node_modules; touch node_modules/sample.key");
        project.write(name, text);
        let error = format!("{:#}", project.build("trusted = ['.']").err().unwrap());
        assert!(
            error.contains(&format!("{name} looks like a secret")),
            "{error}"
        );
        project
            .build(&format!("trusted = ['.', '{name}']"))
            .unwrap();
    }
}

#[test]
fn the_output_is_never_an_input_or_a_key() {
    let project = Project::new("mkdir d; echo mine >d/a");
    project.write("key", KEY);
    project.build("trusted = ['d']").unwrap();
    for (name, reason) in [
        ("d/a", "it is a trusted file"),
        ("app.toml", "it is the policy"),
        ("key", "it is an owner's key"),
    ] {
        let (policy, output) = (project.path.join("app.toml"), project.path.join(name));
        let before = fs::read(&output).unwrap();
        let error = vmpl_pack::build(&policy, &output, false).err().unwrap();
        assert!(format!("{error:#}").ends_with(reason), "{error:#}");
        assert_eq!(fs::read(&output).unwrap(), before);
    }
}

#[test]
fn what_is_excluded_can_be_listed_in_part() {
    let project = Project::new("mkdir -p d/big; touch d/a d/big/b d/big/c");
    let manifest = project.packed("trusted = ['d', 'd/big/c']\nexclude = ['d/big']");
    assert_eq!(own(&manifest), ["d", "d/a", "d/big", "d/big/c"]);
    assert_eq!(
        kind(&manifest, "/app/d"),
        Some(&Kind::Directory { is_whole: false })
    );
}

#[test]
fn a_source_has_the_date_that_its_valid_bytecode_expects() {
    let project = Project::new(
        "mkdir ../lib; echo 1 | tee ../lib/valid.py ../lib/stale.py dated.py hashed.py moved.py
        touch -d @1234 ../lib/*.py *.py; compile='python3 -m compileall -q'
        $compile ../lib dated.py; touch ../lib/stale.py; touch -d @1234 ../lib/bare.py
        $compile --invalidation-mode checked-hash -d /app hashed.py
        $compile --invalidation-mode checked-hash -d /home/app moved.py",
    );
    let library = project.path.with_file_name("lib");
    let manifest = project.packed(&format!("trusted = ['.', '{}']", library.display()));
    for (name, date) in [
        ("valid.py", 1234),
        ("stale.py", 0),
        ("bare.py", 0),
        ("/app/dated.py", 0),
    ] {
        let found = kind(&manifest, library.join(name));
        assert!(
            matches!(found, Some(&Kind::File { modified, .. }) if modified == date),
            "{name}"
        );
    }
    let mut compiled = own(&manifest);
    compiled.retain(|it| it.ends_with(".pyc"));
    assert!(
        matches!(compiled[..], [name] if name.contains("hashed")),
        "{compiled:?}"
    );
}
