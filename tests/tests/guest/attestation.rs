//! Reports, from the emulator's security processor through Linux to `vmpl verify`.

use std::fs;
use std::path::Path;
use std::process::Command;

use vmpl_tests::{Link, Output, Test, Trial, trials};

use crate::machines;

pub fn trials() -> Vec<Trial> {
    trials![
        the_monitors_report_verifies_only_as_what_it_is,
        only_a_guest_that_starts_its_own_system_passes_whole,
        what_version_0_1_stored_still_opens,
        linuxs_own_report_is_for_vmpl1,
        a_sandbox_gets_no_report_and_no_key,
        a_host_without_certificates_that_drops_requests_costs_no_key,
        bad_arguments_are_no_verdict;
        long:
        certificates_can_be_named_when_the_host_has_none,
        old_or_unmitigated_firmware_fails_the_floor,
    ]
}

const NONCE: &str = "00112233445566778899aabbccddeeff";
const REPORTS: &str = "/sys/kernel/config/tsm/report";

fn attest(file: &str) -> String {
    format!("vmpl attest --nonce {NONCE} -o {file}")
}

fn image(t: &Test) -> String {
    t.dist().join("share/vmpl/vmpl.igvm").display().to_string()
}

/// `vmpl verify --launch-only` on the host. The options stand in for those that would be right.
fn verify(t: &Test, file: &str, options: &[(&str, Option<&str>)]) -> Output {
    verify_as(t, &["verify", file, "--launch-only"], options)
}

fn verify_whole(t: &Test, file: &str, options: &[(&str, Option<&str>)]) -> Output {
    verify_as(t, &["verify", file], options)
}

fn verify_as(t: &Test, start: &[&str], options: &[(&str, Option<&str>)]) -> Output {
    let (image, root) = (image(t), t.chip().join("ark.pem").display().to_string());
    let right = [("--image", &*image), ("--nonce", NONCE), ("--root", &root)];
    let kept = right
        .into_iter()
        .filter(|(name, _)| options.iter().all(|(other, _)| name != other));
    let given = (options.iter()).filter_map(|&(name, value)| Some((name, value?)));
    let options = kept.chain(given).flat_map(<[&str; 2]>::from);
    t.vmpl(start.iter().copied().chain(options))
}

#[track_caller]
fn assert_fails(output: Output, checks: &str) {
    let errors = output.exits(1).err();
    assert!(
        errors.ends_with(&format!("refused: {checks}\n")),
        "{errors}"
    );
}

fn the_monitors_report_verifies_only_as_what_it_is(t: &Test) {
    let (first, second) = (attest("first"), attest("evidence"));
    t.sh(format!("taskset 1 {first} & taskset 2 {second} && wait $!"))
        .expect_success();
    assert_eq!(t.sh(format!("ls {REPORTS}")).expect_success(), "");
    verify(t, "first", &[]).expect_success();

    let with = |name, value| verify(t, "evidence", &[(name, value)]);
    let verdict = with("--min-tcb", None).expect_success();
    assert!(verdict.contains("\nwarn  tcb "), "{verdict}");
    let verdict = with("--min-tcb", Some("snp=31,microcode=225")).expect_success();
    assert!(verdict.contains("\nok    tcb "), "{verdict}");
    let digest = t
        .vmpl(["image", "measure", "--digest", &image(t)])
        .expect_success();
    assert!(
        verdict.contains(&format!("ok    digest     {digest}")),
        "{verdict}"
    );
    assert!(
        verdict.contains("TEST-ARK, which is NOT AMD's root"),
        "{verdict}"
    );
    let by_digest = [
        ("--product", Some("Milan")),
        ("--image", None),
        ("--digest", Some(digest.trim())),
    ];
    verify(t, "evidence", &by_digest).expect_success();
    assert_fails(verify_whole(t, "evidence", &by_digest), "scope");
    assert_fails(verify_whole(t, "evidence", &[]), "scope");
    let json = verify_as(t, &["verify", "evidence", "--json"], &[])
        .exits(1)
        .out();
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    let failed = json["checks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["verdict"] == "fail");
    assert_eq!(Vec::from_iter(failed.map(|it| &it["name"])), ["scope"]);
    assert_eq!(json["ok"], false);

    let other_image = t.test_file("no-keys.igvm");
    assert_fails(with("--root", None), "chain");
    assert_fails(with("--image", other_image.to_str()), "digest");
    assert_fails(with("--nonce", Some("01")), "nonce");
    assert_fails(with("--product", Some("Genoa")), "product");
    assert_fails(with("--min-tcb", Some("snp=32")), "tcb");
    assert_fails(with("--mitigations", Some("0x10")), "fixes");
    // Naming the test root as a mere certificate does not make it trusted.
    let root = t.chip().join("ark.pem");
    let as_certificate = [("--root", None), ("--certs", root.to_str())];
    assert_fails(verify(t, "evidence", &as_certificate), "chain");

    let evidence = fs::read_to_string(t.dir().join("evidence")).unwrap();
    t.write(
        "altered",
        evidence.replace("87bb1800000000", "87bb1800000001"),
    );
    assert_fails(verify(t, "altered", &[]), "nonce");
    t.write("marked", format!("\u{feff}{evidence}"));
    verify(t, "marked", &[]).expect_success();
    t.write("truncated", &evidence[..evidence.len() / 2]);
    assert_fails(verify(t, "truncated", &[]), "format");
}

/// An archive of `root`.
fn own_initrd(t: &Test, root: &Path) -> Vec<u8> {
    let mut initrd = Vec::new();
    let mut find = Command::new("find");
    let names = t.run(find.arg(".").current_dir(root), b"").expect_success();
    for name in names.lines() {
        let (path, entry) = (root.join(name), cpio::NewcBuilder::new(name));
        let (mode, contents) = match fs::read_link(&path) {
            Ok(target) => (0o120_777, target.into_os_string().into_encoded_bytes()),
            Err(_) if path.is_dir() => (0o040_755, Vec::new()),
            Err(_) => (0o100_755, fs::read(path).unwrap()),
        };
        let mut writer = entry.mode(mode).write(&mut initrd, contents.len() as u32);
        std::io::Write::write_all(&mut writer, &contents).unwrap();
        writer.finish().unwrap();
    }
    cpio::newc::trailer(initrd).unwrap()
}

fn only_a_guest_that_starts_its_own_system_passes_whole(t: &Test) {
    let root = t.dir().join("root");
    for directory in ["dev", "proc", "run", "sys"] {
        fs::create_dir_all(root.join(directory)).unwrap();
    }
    let installed = t.dist().join("share/vmpl/initrd");
    let mut cpio = Command::new("cpio");
    cpio.args(["-id", "--quiet", "-F"]).arg(&installed);
    t.run(cpio.current_dir(&root), b"").expect_success();
    std::os::unix::fs::symlink("/vmpl", root.join("run/vmpl")).unwrap();
    let vmpl = t.dist().join("bin/vmpl").display().to_string();
    for program in ["/bin/sh", "/bin/mount", "/bin/cat", "/bin/stty", &vmpl] {
        crate::image::copy_program(t, program.as_ref(), &root);
    }
    // The installed initrd has it already.
    fs::remove_file(root.join(&vmpl[1..])).unwrap();
    let init = format!(
        "#!/bin/sh
        export PATH=/bin:/vmpl/bin
        mount -t devtmpfs dev /dev; mount -t proc proc /proc; mount -t sysfs sys /sys
        {}; cat /evidence
        # That waits until the console has sent it all.
        stty sane; echo o >/proc/sysrq-trigger; cat /proc/kmsg >/dev/null",
        attest("/evidence")
    );
    t.write_script("root/init", &init);
    t.write("own", own_initrd(t, &root));
    let build = |options: &[&str]| {
        let command = [&["image", "build", "-o", "my.igvm"], options].concat();
        t.vmpl(command).expect_success()
    };
    build(&["--initrd=own"]);
    let chip = format!("--machine=chip={}", t.chip().display());
    let options = ["--standalone", "--image=my.igvm", "--initrd=own", &chip];
    let console = t.vmpl([&["boot"], &options[..]].concat()).expect_success();
    let (start, end) = console.find('{').zip(console.rfind('}')).expect(&console);
    t.write("evidence", &console[start..=end]);
    let whole = || verify_whole(t, "evidence", &[("--image", Some("my.igvm"))]);
    let verdict = whole().expect_success();
    assert!(verdict.contains("\nok    scope "), "{verdict}");

    t.write("policy.toml", "version = 1");
    t.write("small", cpio::newc::trailer(Vec::new()).unwrap());
    let stock = fs::read(&installed).unwrap();
    t.write("padded", [&stock[..], &[0; 4]].concat());
    t.write("replaced", [stock, own_initrd(t, &root)].concat());
    for (options, reason) in [
        (&["--policy=policy.toml"][..], "runs the host's command"),
        (&["--cmdline=no5lvl"], "runs the host's command"),
        (&["--initrd=padded"], "runs the host's command"),
        (&["--initrd=replaced"], "runs the host's command"),
        (&["--append=root=/dev/vda"], "not measured"),
        (
            &["--append=root=/dev/vda", "--initrd=small"],
            "not measured",
        ),
        (&["--initrd=policy.toml"], "may hold vmpl's init"),
        (&["--initrd=/dev/null"], "has no initrd"),
    ] {
        build(options);
        let output = whole();
        assert!(output.out().contains(reason), "{options:?}: {output:?}");
        assert_fails(output, "digest, scope");
    }
}

/// Has a fresh guest, on the chip in the test's directory, write `evidence`.
fn attest_on_own_chip(t: &Test) {
    let chip = format!("--machine=chip={}/chip", t.dir().display());
    let command = attest("evidence");
    t.vmpl(["boot", &chip].into_iter().chain(command.split(' ')))
        .expect_success();
}

fn copy(t: &Test, from: &Path, to: &str) {
    let mut cp = Command::new("cp");
    t.run(cp.arg("-rT").arg(from).arg(t.dir().join(to)), b"")
        .expect_success();
}

/// The chip of release 0.1 has old firmware too, and the usual run tests that.
fn old_or_unmitigated_firmware_fails_the_floor(t: &Test) {
    t.sh(attest("/dev/null")).expect_success();
    copy(t, &t.chip(), "chip");
    for (firmware, checks) in [("unmitigated", "fixes"), ("old", "tcb, fixes")] {
        t.write("chip/firmware", firmware);
        attest_on_own_chip(t);
        assert_fails(verify(t, "evidence", &[]), checks);
    }
    let verdict = verify(t, "evidence", &[("--min-tcb", Some("snp=24"))]).expect_success();
    assert!(verdict.contains("\nwarn  tcb "), "{verdict}");
}

fn what_version_0_1_stored_still_opens(t: &Test) {
    copy(
        t,
        concat!(env!("CARGO_MANIFEST_DIR"), "/data/0.1").as_ref(),
        ".",
    );
    let mut gzip = Command::new("gzip");
    gzip.args(["-d", "vmpl.igvm.gz", "own.igvm.gz"]);
    t.run(gzip.current_dir(t.dir()), b"").expect_success();
    let root = ("--root", Some("chip/ark.pem"));
    let floor = ("--min-tcb", Some("snp=24"));
    let stored = [root, floor, ("--image", Some("vmpl.igvm"))];
    verify(t, "evidence.json", &stored).expect_success();
    assert_fails(verify_whole(t, "evidence.json", &stored), "scope");
    assert_fails(verify(t, "evidence.json", &[root, stored[2]]), "tcb, fixes");

    // Such an image does not say what its initrd holds, so that has to be at hand.
    let scope = |initrd| {
        let options = [root, ("--image", Some("own.igvm")), ("--initrd", initrd)];
        let verdict = verify_whole(t, "evidence.json", &options).out();
        verdict.lines().last().unwrap().to_owned()
    };
    assert!(scope(None).starts_with("FAIL  scope      the image does not say"));
    assert!(scope(Some("own.cpio")).starts_with("ok    scope"));
    fs::rename(t.dir().join("own.cpio"), t.dir().join("initrd")).unwrap();
    assert!(scope(None).starts_with("ok    scope"));

    // QEMU does not load it in the file's order. With no kernel, its monitor stops at once.
    t.vmpl(["emulate", "vmpl.igvm", "--trace", "trace"]);
    let trace = fs::read_to_string(t.dir().join("trace")).unwrap();
    let digest = t
        .vmpl(["image", "measure", "--digest", "vmpl.igvm"])
        .expect_success();
    assert!(
        trace.contains(&format!("launch digest {digest}")),
        "{trace}"
    );
    let evidence = fs::read_to_string(t.dir().join("evidence.json")).unwrap();
    assert!(!evidence.contains(digest.trim()));

    attest_on_own_chip(t);
    verify(t, "evidence", &[root, floor]).expect_success();
    assert_fails(verify(t, "evidence", &[root]), "tcb, fixes");
}

fn linuxs_own_report_is_for_vmpl1(t: &Test) {
    let script = format!(
        "set -e; {}; r={REPORTS}/direct; mkdir $r; trap 'rmdir $r' EXIT
        head -c 64 /dev/zero >$r/inblob
        if cat $r/outblob; then exit 1; fi
        echo 1 >$r/privlevel; cat $r/outblob >report; cat $r/provider; grep -ac TEST-VCEK $r/auxblob",
        attest("/dev/null")
    );
    assert_eq!(t.sh(script).expect_success(), "sev_guest\n1\n");
    let [ask, vcek] = ["ask.pem", "vcek.pem"].map(|name| t.chip().join(name));
    let options = [
        ("--nonce", Some("00")),
        ("--certs", ask.to_str()),
        ("--certs", vcek.to_str()),
    ];
    assert_fails(verify(t, "report", &options), "vmpl");
}

fn a_sandbox_gets_no_report_and_no_key(t: &Test) {
    t.compile("sev_guest", Link::Dynamic);
    t.write("all.toml", "version = 1\n[syscalls]\ndefault = 'allow'\n");
    // The second run finds configfs as another program would have mounted it.
    let load = attest("/dev/null");
    t.sh(format!("{load} && chmod 755 {REPORTS} && {load}"))
        .expect_success();
    let answers = |entry: &str| -> Vec<String> {
        let script = format!(
            "set -e; mkdir {REPORTS}/other; trap 'rmdir {REPORTS}/other' EXIT
            cp sev_guest all.toml /tmp; cd /tmp; {entry} ./sev_guest; rm sev_guest all.toml"
        );
        let output = t.sh(script).expect_success();
        let answers = output.lines().filter_map(|line| line.split_once(": "));
        answers.map(|(_, answer)| answer.into()).collect()
    };
    assert_eq!(answers(""), ["yes"; 7]);

    let (denied, not_permitted) = ("Permission denied", "Operation not permitted");
    let (read_only, hidden) = ("Read-only file system", "No such file or directory");
    let as_root = [
        denied,
        denied,
        read_only,
        not_permitted,
        hidden,
        hidden,
        hidden,
    ];
    assert_eq!(answers("vmpl run -p all.toml --"), as_root);
    assert_eq!(
        answers("VMPL_POLICY=all.toml LD_PRELOAD=libvmpl.so"),
        as_root
    );
    let as_user = [
        denied,
        denied,
        denied,
        not_permitted,
        denied,
        denied,
        denied,
    ];
    assert_eq!(
        answers("setpriv --reuid 12 vmpl run -p all.toml --"),
        as_user
    );

    t.write("kept", "kept");
    let confined = t.sh(format!("vmpl run -p all.toml -- {}", attest("kept")));
    assert!(confined.exits(125).err().contains("outside a sandbox"));
    assert_eq!(fs::read(t.dir().join("kept")).unwrap(), b"kept");
}

/// The sandbox starts before the driver is loaded, too.
fn a_host_without_certificates_that_drops_requests_costs_no_key(t: &Test) {
    let attest = attest("evidence");
    let script = format!(
        "set -e; test ! -e /dev/sev-guest; mkfifo /tmp/started /tmp/loaded
        vmpl run -- sh -c 'echo >/tmp/started; read line </tmp/loaded
            ls -A /sys/kernel/config; true </dev/sev-guest' 2>&1 &
        read line </tmp/started
        while {attest}; do :; done; until {attest}; do :; done
        echo >/tmp/loaded; wait"
    );
    let output = machines::short_changed(t).sh(script);
    assert!(output.err().contains("got no report"), "{output:?}");
    assert_eq!(
        output.expect_success(),
        "sh: 2: cannot open /dev/sev-guest: Permission denied\n"
    );
    assert_certificates_must_be_named(t);
}

fn certificates_can_be_named_when_the_host_has_none(t: &Test) {
    let guest = t.boot(&["--machine", "certificates=off"]);
    guest.sh(attest("evidence")).expect_success();
    assert_certificates_must_be_named(t);
}

fn assert_certificates_must_be_named(t: &Test) {
    assert_fails(verify(t, "evidence", &[]), "chain, signature, tcb");
    let [ask, vcek] = ["ask.pem", "vcek.pem"].map(|name| t.chip().join(name));
    let named = [("--certs", ask.to_str()), ("--certs", vcek.to_str())];
    verify(t, "evidence", &named).expect_success();
}

fn bad_arguments_are_no_verdict(t: &Test) {
    t.write("zeros", [0; 1184]);
    let unrooted = ("--root", None);
    assert_fails(verify(t, "zeros", &[unrooted]), "format");
    t.write("a\x1b[2J", "");
    let refusal = verify(t, "a\x1b[2J", &[unrooted]).exits(1).err();
    assert!(refusal.contains("a\\u001b[2J is refused"), "{refusal:?}");
    for (file, option, complaint) in [
        ("missing", unrooted, "cannot read missing"),
        ("/dev/zero", unrooted, "too large"),
        ("zeros", ("--image", None), "--image"),
        ("zeros", ("--image", Some("zeros")), "zeros: "),
        ("zeros", ("--image", Some("/dev/zero")), "64 MiB or more"),
        ("zeros", ("--initrd", Some("zeros")), "not the initrd that"),
        ("zeros", ("--crl", Some("zeros")), "not a revocation list"),
        ("zeros", ("--nonce", Some("xyz")), "1 to 64 bytes"),
        ("zeros", ("--root", Some("zeros")), "not a certificate"),
        ("zeros", ("--min-tcb", Some("8")), "PART=NUMBER"),
    ] {
        let output = verify(t, file, &[unrooted, option]).exits(125);
        assert!(output.err().contains(complaint), "{output:?}");
    }
    let outside = t.vmpl(["attest", "--nonce", NONCE, "-o", "evidence"]);
    assert!(outside.exits(125).err().contains("not an SEV-SNP guest"));
    assert!(!t.dir().join("evidence").exists());
}
