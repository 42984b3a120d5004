//! The command, its interpreters and its libraries.

use vmpl_bundle::Kind;

use super::{Project, has_name, kind, own};

/// `bin/main` needs `lib/libone.so`, which needs `lib/libtwo.so`. So does `plugins/plugin.so`.
fn compiled(tags: &str) -> Project {
    Project::new(&format!(
        r#"mkdir bin lib plugins; echo 'int two;' >two.c; echo 'int main() {{}}' >main.c
        link='cc -fPIC -Llib -Wl,--no-as-needed,-rpath-link,lib,--{tags}-new-dtags'
        $link -shared two.c -o lib/libtwo.so.2; ln -s libtwo.so.2 lib/libtwo.so
        $link -shared two.c -ltwo -o lib/libone.so; cp lib/libone.so lib/libunused.so
        $link main.c -lone -Wl,-rpath,'$ORIGIN/../lib' -o bin/main; ln -s bin/main start
        $link -shared two.c -ltwo -lm -Wl,-rpath,'${{ORIGIN}}/../lib' -o plugins/plugin.so"#
    ))
}

#[test]
fn libraries_are_found_as_the_loader_finds_them() {
    let project = compiled("disable");
    let manifest = project.packed("command = ['./start']");
    let libraries = ["lib", "lib/libone.so", "lib/libtwo.so", "lib/libtwo.so.2"];
    assert_eq!(
        own(&manifest),
        [&["bin", "bin/main"], &libraries[..], &["start"]].concat()
    );
    assert_eq!(manifest.program, b"/app/start");
    assert!(has_name(&manifest, "libc.so.6") && kind(&manifest, "/lib64").is_some());
    assert!(!has_name(&manifest, "ld.so.cache") && !has_name(&manifest, "libm.so.6"));

    // Unlike an RPATH, a RUNPATH is not passed down.
    let project = compiled("enable");
    project.refuses("command = ['./start']", "libone.so needs libtwo.so");
    project.packed("command = ['./start']\nenv.LD_LIBRARY_PATH = 'lib'");

    let manifest = project.packed("trusted = ['plugins']");
    assert!(has_name(&manifest, "libtwo.so.2") && has_name(&manifest, "libm.so.6"));
    project.shell("rm -r lib");
    let notes = project.build("trusted = ['plugins']").unwrap().notes;
    assert!(
        matches!(&notes[..], [note] if note.contains("needs libtwo.so")),
        "{notes:?}"
    );
}

#[test]
fn a_script_brings_its_interpreters_by_the_policys_path() {
    let project = Project::new(
        r"mkdir bin; printf '#!/usr/bin/env inner\n' >outer; printf '#!/bin/sh\n' >bin/inner
        printf '#!/bin/sh\r\n' >windows; printf '#!./loop\n' >loop; echo true >plain
        printf '#!%s/bin/inner\n' $PWD >full; chmod +x * bin/*; cp outer data; chmod -x data",
    );
    let manifest = project.packed("command = ['outer']\nenv.PATH = '.:/app/bin'");
    assert_eq!(own(&manifest), ["bin", "bin/inner", "outer"]);
    assert!(has_name(&manifest, "env") && has_name(&manifest, "sh"));
    assert_eq!(manifest.environment, [b"PATH=.:/app/bin"]);
    for (command, reason) in [
        ("./outer", "inner is not in /usr/local/bin:/usr/bin:/bin"),
        ("./windows", "sh\\u000d"),
        ("./loop", "form a loop"),
        ("./plain", "neither an ELF file nor a script"),
        ("./data", "not an executable file"),
        ("./bin", "not an executable file"),
    ] {
        project.refuses(&format!("command = ['{command}']"), reason);
    }
    let manifest = project.packed("command = ['./full']");
    assert_eq!(
        kind(&manifest, &project.path),
        Some(&Kind::Link("/app".into()))
    );
    assert_eq!(
        kind(&project.packed("trusted = ['.']"), &project.path),
        None
    );
}
