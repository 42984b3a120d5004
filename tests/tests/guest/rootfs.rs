//! `--rootfs`. The formats are the business of the crate that unpacks them.

use vmpl_tests::{Test, Trial, trials};

use crate::boot::assert_message;
use crate::host_shell::{Staying, read, sh};

pub fn trials() -> Vec<Trial> {
    trials![
        a_debian_image_runs_as_its_settings_say,
        a_musl_program_runs_in_a_tree_whose_links_redirect_nothing;
        long:
        a_root_shell_starts_in_an_oci_layout,
    ]
}

/// Makes `debian` of the files of some installed packages.
const DEBIAN: &str = r#"mkdir debian
    dpkg -L base-files dash coreutils libc6 libselinux1 libpcre2-8-0 libacl1 libattr1 |
        grep '^/' | grep -v -e /share/ -e /gconv/ | while read -r path; do
            if [ -f "$path" ]; then echo "${path#/}"; fi
        done | tar -C / -cT - | tar -C debian -x
    ln -sf dash debian/bin/sh; ln -s / debian/trap; ln -s / debian/etc/trap
    ln -s ../etc/passwd debian/usr/users; for id in $(seq 20); do ln -s /proc/$id/root debian/id$id; done
    echo daemon:x:1:1::/:/bin/false >debian/etc/passwd
    tar -C debian -cf layer.tar .
    sum() { sha256sum <$1 | cut -c-64; }
    cat >config.json <<END
{"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sum layer.tar)"]},
 "config": {"Entrypoint": ["sh", "-ec"], "Cmd": ["echo usual; pwd"], "WorkingDir": "/srv/app",
            "Env": ["PATH=/usr/bin:/bin", "A=image", "B=image"]}}
END
"#;

fn a_debian_image_runs_as_its_settings_say(t: &Test) {
    let save = r#"echo '[{"Config": "config.json", "Layers": ["layer.tar"]}]' >manifest.json
        tar -cf image.tar manifest.json config.json layer.tar
        vmpl guest start g --enclave --rootfs image.tar"#;
    let g = Staying::start(t, &[DEBIAN, save].concat());
    let run = |rest: &str| sh(t, &format!("vmpl run --guest g {rest}")).expect_success();
    assert_eq!(run(""), "usual\n/srv/app\n");
    let script =
        "'echo $A $B; test ! -e mine -a ! -e /usr/bin/perl; : >mine; cat /etc/hostname; id -un 1'";
    for options in ["", "--enclave"] {
        let output = run(&format!("{options} --env B=run -- {script}"));
        assert_eq!(output, "image run\nvmpl\ndaemon\n");
    }
    assert_eq!(run("--entrypoint echo -- one"), "one\n");
    let under = |name: &str, read: &str| {
        let lists = format!("exec = ['/bin', '/lib', '/usr/bin', '/usr/lib'], read = [{read}]");
        t.write(name, format!("version = 1\nfiles = {{ {lists} }}"));
        g.run(
            &format!("--entrypoint '' --workdir . -p {name}"),
            "head -c 1 /usr/users config.json",
        )
    };
    assert_message(under("1.toml", "'/trap'"), 125, "the image's link");
    assert_message(under("2.toml", "'/etc/trap'"), 125, "the image's link");
    // This link leads nowhere until the program has its id, and then to its root.
    let id = run("-- 'printf $$'");
    let output = under("3.toml", &format!("'?/id{id}', '/usr/users'")).exits(1);
    assert!(
        output.out().contains("users")
            && output
                .err()
                .contains("'config.json' for reading: Permission denied"),
        "{output:?}"
    );
    assert_message(
        sh(t, "vmpl run --guest g --entrypoint ''"),
        125,
        "no usual command",
    );

    let output = sh(t, "vmpl run --guest g --workdir /proc/self/root");
    assert_message(output, 125, "cannot enter /proc/self/root");

    let script = "for path in image.tar cache/vmpl/rootfs/x free; do
        (echo forged >$path) 2>/dev/null && echo $path; done";
    let output = g.run("--entrypoint '' --workdir .", script);
    assert_eq!([output.out(), read(t, "free")], ["free\n", "forged\n"]);
    sh(t, "vmpl guest stop g").exits(0);
}

/// The tree has no glibc, which shows that the supervisor loads nothing from it.
fn a_musl_program_runs_in_a_tree_whose_links_redirect_nothing(t: &Test) {
    t.write(
        "show.c",
        r#"#include <pwd.h>
        #include <stdio.h>
        #include <unistd.h>
        int main(int count, char **paths) {
            char line[99];
            printf("%d\n", getpwuid(getuid()) != NULL);
            while (*++paths) {
                FILE *file = fopen(*paths, "r");
                fputs(file && fgets(line, sizeof line, file) ? line : "none\n", stdout);
            }
            return fclose(fopen("made", "w")) | fclose(fopen("/made", "w"));
        }"#,
    );
    let script = r#"mkdir -p tree/{lib,bin,etc,trap} work; musl-gcc show.c -o tree/bin/show
        cp -L /lib/ld-musl-x86_64.so.1 tree/lib
        for name in proc run dev var root home tmp etc/hostname etc/passwd "$(echo $PWD | cut -d/ -f2)"; do
            ln -sfn /trap/x tree/$name
        done
        mkdir tree/trap/x tree/etc/hosts; cp -a tree before; cd work; echo shared >file
        vmpl run --timeout 200 --rootfs ../tree -- show file /etc/hostname /proc/self/comm \
            /trap/x/self/comm /trap/x/vmpl/bin/vmpl /etc/debian_version
        cd ..; diff -r --no-dereference before tree; ls work"#;
    let output = sh(t, script).expect_success();
    assert_eq!(
        output,
        "1\nshared\nvmpl\nshow\nnone\nnone\nnone\nfile\nmade\n"
    );
    assert_message(
        sh(t, "vmpl run --workdir / true"),
        125,
        "need a guest with --rootfs",
    );
    assert_message(sh(t, "vmpl run --rootfs missing true"), 125, "missing");
    assert_message(
        sh(t, "ln -s / planted; vmpl run --rootfs planted true"),
        125,
        "an earlier run could have left",
    );
    assert_message(
        sh(t, "cd tree/bin; vmpl run --rootfs .. true"),
        125,
        "is part of the root",
    );
}

fn a_root_shell_starts_in_an_oci_layout(t: &Test) {
    let layout = r#"mkdir -p oci/blobs/sha256; echo '{"imageLayoutVersion": "1.0.0"}' >oci/oci-layout
        blob() {
            cp $1 oci/blobs/sha256/$(sum $1)
            echo "{\"mediaType\": \"application/vnd.oci.image.$2\", \"digest\": \"sha256:$(sum $1)\", \"size\": $(wc -c <$1)}"
        }
        gzip -1 layer.tar
        echo "{\"schemaVersion\": 2, \"config\": $(blob config.json config.v1+json),
            \"layers\": [$(blob layer.tar.gz layer.v1.tar+gzip)]}" >manifest
        echo "{\"schemaVersion\": 2, \"manifests\": [$(blob manifest manifest.v1+json)]}" >oci/index.json
        # Process 2 starts the kernel's helpers.
        echo 'echo $A; id -u; ! (: >/etc/hosts) && test -e /bin/sh -a ! -e /proc/2/root/bin/sh' |
            vmpl boot --timeout 200 --rootfs oci --entrypoint ''"#;
    assert_eq!(
        sh(t, &[DEBIAN, layout].concat()).expect_success(),
        "image\n0\n"
    );
}
