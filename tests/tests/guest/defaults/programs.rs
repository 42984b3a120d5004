//! A command runs what the caller's shell would run, or says why it cannot.

use std::fs;

use vmpl_tests::{Test, Trial, is_long, trials};

use super::on_host;
use crate::boot::assert_message;

pub fn trials() -> Vec<Trial> {
    trials![
        the_callers_toolchains_run_without_their_credentials,
        the_advice_for_another_program_works,
        only_text_is_handed_to_the_shell,
        names_reach_no_message_with_their_escape_codes;
        long:
        this_machines_own_toolchains_run,
    ]
}

/// A real virtual environment, with a pyenv and an nvm in outline.
const TOOLCHAINS: &str = r##"set -e
    file() { mkdir -p "$(dirname "$1")"; printf "$2" >"$1"; chmod +x "$1"; }
    python3 -m venv --without-pip env; file env/pip.conf token
    file .pyenv/shims/pydoc 'export PYENV_ROOT='; file .pyenv/version 3.9
    for version in 3.9.1 3.10.1; do
        file .pyenv/versions/$version/bin/pydoc "#!/bin/sh\necho $version"
        file .pyenv/versions/$version/lib/python/os.py ''
    done
    file node/bin/node '#!/bin/sh\necho nvm'; file node/lib/node_modules/npm ''; file node/etc/npmrc token
    PATH=$PWD/.pyenv/shims:$PWD/node/bin:$PATH; . env/bin/activate; unset PYENV_VERSION
    mkdir project; cd project
"##;

fn the_callers_toolchains_run_without_their_credentials(t: &Test) {
    let show = "python3 -c \"import sys; print(sys.prefix)\"; pydoc; node
        ls ../env/pip.conf ../env/bin/activate ../node/etc ../.pyenv/versions/3.10.1 2>/dev/null
        ls ../env | grep pip; touch ../env/lib/new 2>/dev/null || echo read-only";
    let policy = r#"version = 1
        [files]
        exec = ["/usr"]
        read = ["/etc"]
        write = ["/dev/null"]"#;
    t.write("system.toml", policy);
    let script = format!("{TOOLCHAINS} vmpl run -p ../system.toml -- sh -c '{show}'");
    let expected = format!("{}/env\n3.9.1\nnvm\nread-only\n", t.dir().display());
    assert_eq!(on_host(t, &script).expect_success(), expected);
}

fn this_machines_own_toolchains_run(t: &Test) {
    let script = "rustc --version; python3 -c 'import sys; print(sys.prefix)'";
    let search_path = std::env::var_os("PATH").unwrap();
    let mut confined = t.vmpl_command();
    confined
        .args(["run", "sh", "-ec", script])
        .env("PATH", &search_path);
    let mut local = super::bash(t, script);
    let expected = t.run(local.env("PATH", search_path), b"").expect_success();
    assert_eq!(t.run(&mut confined, b"").expect_success(), expected);
}

fn the_advice_for_another_program_works(t: &Test) {
    on_host(
        t,
        "mkdir -p project 'my tools'/{bin,lib}; echo mine >'my tools/lib/data'",
    )
    .expect_success();
    t.write_script(
        "my tools/bin/ls",
        "#!/bin/sh\ncat \"${0%/*}/../lib/data\"\n",
    );
    let run = r#"PATH="$PWD/my tools/bin:$PATH"; cd project; vmpl run"#;
    let refused = on_host(t, &format!("{run} -- ls"));
    let advice = refused
        .err()
        .rsplit_once("; add ")
        .unwrap()
        .1
        .trim()
        .to_owned();
    assert_message(refused, 127, "--share");
    assert_eq!(
        on_host(t, &format!("{run} {advice} -- ls")).expect_success(),
        "mine\n"
    );
}

fn only_text_is_handed_to_the_shell(t: &Test) {
    let mut bytes = fs::read("/bin/true").unwrap();
    bytes[18] = 183;
    t.write("arm64", bytes);
    t.write("windows", b"MZ\0\ntouch ran\n");
    t.write("script", "#!./arm64\ntouch ran\n");
    t.write("plain", "echo plain\n");
    t.write(
        "i386.s",
        ".globl _start\n_start: mov $1,%eax; xor %ebx,%ebx; int $0x80\n",
    );
    on_host(
        t,
        "as --32 i386.s -o i386.o; ld -m elf_i386 i386.o -o i386; chmod +x *",
    )
    .expect_success();
    for (name, reason) in [
        ("arm64", "it is built for ARM 64"),
        ("i386", "it is built for Intel 80386"),
        ("script", "its interpreter ./arm64 is built for"),
        ("windows", "it is neither"),
    ] {
        assert_message(t.sh(format!("vmpl run -- ./{name}")), 126, reason);
    }
    if is_long() {
        assert_message(t.vmpl(["boot", "./arm64"]), 126, "it is built for ARM 64");
    }
    assert_eq!(t.sh("vmpl run -- ./plain").expect_success(), "plain\n");
    assert!(!t.dir().join("ran").exists());
}

fn names_reach_no_message_with_their_escape_codes(t: &Test) {
    let name = "a\x1b[2J\nb";
    let inside = format!("{name}/file");
    let outputs = [
        t.vmpl(["run", "--share", name, "true"]),
        t.vmpl(["run", "--log", &inside, "true"]),
        t.vmpl(["run", "-p", name, "true"]),
        t.vmpl(["boot", "--image", name]),
        t.vmpl(["image", "measure", name]),
        t.vmpl([name]),
        t.sh(format!("vmpl run -- '{name}'")),
    ];
    for output in outputs {
        let text = output.err();
        let line = text.strip_suffix('\n').unwrap();
        assert!(
            line.starts_with("vmpl: ") && !line.contains(char::is_control),
            "{text:?}"
        );
    }
}
