//! The checks outside a guest.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use igvm_build::LaunchDigest;

use super::{Finding, Report, UNHEALTHY, last_words, system};
use crate::boot::assets::Assets;
use crate::boot::payload::{self, Payload};
use crate::boot::{self, Job, Options, User, kvm};
use crate::run::WANTS_CGROUP;

const REBUILD: &str = "run `cargo xtask build`, and keep target/dist whole when you move it";
const NEEDED_QEMU: &str = "hardware.md in the manual says which QEMU --kvm needs";

pub(super) fn examine(report: &mut Report, options: &Options, boot: bool) {
    report.add("host", system());
    report.add("hardware", hardware(options));
    let assets = match assets(options) {
        Ok(assets) => assets,
        Err(error) => {
            return report.add("files", Finding::Failure(format!("{error:#}; {REBUILD}")));
        }
    };
    let whole = format!(
        "{}, with its kernel and initrd",
        assets.payload.image.display()
    );
    report.add("files", Finding::Ok(whole));
    let remedy = if options.kvm { NEEDED_QEMU } else { REBUILD };
    report.add("emulator", version(&assets.emulator, remedy));
    report.add("virtiofsd", version(&assets.virtiofsd, REBUILD));
    if boot && !report.failed {
        examine_guest(report);
    }
}

fn hardware(options: &Options) -> Finding {
    let qemu = options.qemu.as_deref().filter(|_| options.kvm);
    let missing = kvm::missing(qemu.unwrap_or(kvm::QEMU.as_ref())).join("; ");
    match (missing.is_empty(), options.kvm) {
        (true, _) => Finding::Ok("KVM, SEV-SNP and QEMU are there for --kvm".into()),
        (false, true) => Finding::Failure(missing),
        (false, false) => Finding::Ok(format!(
            "guests are emulated, which gives no confidentiality; for --kvm, {missing}"
        )),
    }
}

fn assets(options: &Options) -> Result<Assets> {
    let assets = Assets::find(options)?;
    let Payload {
        contents,
        kernel,
        initrd,
        ..
    } = &assets.payload;
    let initrd = initrd.iter().map(|path| (path, contents.initrd));
    for (path, measured) in [(kernel, contents.kernel)].into_iter().chain(initrd) {
        let fits = payload::fits(path, &measured);
        ensure!(fits, "{} is not the one in the image", path.display());
    }
    Ok(assets)
}

fn version(program: &Path, remedy: &str) -> Finding {
    let reason = match Command::new(program).arg("--version").output() {
        Ok(output) if output.status.success() => {
            let text = String::from_utf8_lossy(&output.stdout);
            return Finding::Ok(text.lines().next().unwrap_or_default().to_owned());
        }
        Ok(output) => last_words(&output),
        Err(error) => error.to_string(),
    };
    let program = program.display();
    Finding::Failure(format!("{program} does not run: {reason}; {remedy}"))
}

/// In a second process, since a boot takes over the standard streams.
fn examine_guest(report: &mut Report) {
    let attempt = || {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(std::env::args_os().skip(1)).arg("--role=boot");
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        let mut child = command.stderr(Stdio::piped()).spawn()?;
        // Each as it comes, since a later check may hang the guest.
        for line in BufReader::new(child.stdout.take().expect("it is piped")).split(b'\n') {
            report.print(String::from_utf8_lossy(&line?));
        }
        child.wait_with_output()
    };
    let reason = match attempt() {
        Ok(output) => {
            report.failed |= !output.status.success();
            if output.status.success() || output.status.code() == Some(UNHEALTHY.into()) {
                return;
            }
            last_words(&output)
        }
        Err(error) => error.to_string(),
    };
    let advice = "`--console FILE` keeps the guest's log";
    report.add("boot", Finding::Failure(format!("{reason}; {advice}")));
}

/// Boots as `vmpl run` does: from this directory, for this user.
pub(super) fn boot(options: &Options, digest: Option<LaunchDigest>) -> Result<u8> {
    let digest = match digest {
        Some(digest) => digest,
        None => crate::image::open(&Payload::find(options)?.image)?.0.digest,
    };
    let digest = format!("--digest={digest}");
    let job = Job {
        command: vec![boot::GUEST_VMPL.into(), "doctor".into(), digest.into()],
        user: User::caller().context("cannot read the caller's groups")?,
        files: vec![(WANTS_CGROUP.to_owned(), Vec::new())],
        ..Job::default()
    };
    boot::run(options, job, Default::default()).map(crate::exit::Exit::conclude)
}
