//! `vmpl doctor` on a host: checks it, and then a guest on it.

use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Output};

use anyhow::{Context, Result, ensure};
use igvm_build::LaunchDigest;
use rustix::process::{WaitOptions, waitpid};
use vmpl_command::doctor::{self, Finding, Report, UNHEALTHY, last_words, system};
use vmpl_launcher::assets::Assets;
use vmpl_launcher::payload::{self, Payload};
use vmpl_launcher::{Job, Options, kvm};
use vmpl_process::exit::{self, Exit};
use vmpl_process::message::say;
use vmpl_wire::GUEST_VMPL;
use vmpl_wire::plan::User;

const REBUILD: &str = "run `cargo xtask build`, and keep target/dist whole when you move it";
const NEEDED_QEMU: &str = "hardware.md in the manual says which QEMU --kvm needs";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    common: doctor::Args,

    #[command(flatten)]
    guest: Options,
}

pub fn main(args: &Args) -> Result<u8> {
    if vmpl_device::in_snp_guest() {
        ensure!(
            args.guest == Options::default(),
            "this is already an SEV-SNP guest, so the guest options do not apply"
        );
        return Ok(vmpl_doctor::main(&args.common));
    }
    let mut report = Report::new(args.common.json);
    examine(&mut report, &args.guest);
    if !args.common.no_boot && !report.failed {
        examine_guest(&mut report, args);
    }
    Ok(report.finish())
}

fn examine(report: &mut Report, options: &Options) {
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
fn examine_guest(report: &mut Report, args: &Args) {
    let mut attempt = || {
        let ((lines, stdout), (mut errors, stderr)) = (io::pipe()?, io::pipe()?);
        let Some(child) = vmpl_process::fork()? else {
            drop((lines, errors));
            let redirect_and_boot = || {
                rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
                rustix::stdio::dup2_stdout(stdout)?;
                rustix::stdio::dup2_stderr(stderr)?;
                boot(&args.guest, args.common.digest)
            };
            let status = redirect_and_boot().map_err(|error| say(format_args!("{error:#}")));
            vmpl_process::exit_child(status.unwrap_or(exit::FAILURE));
        };
        drop((stdout, stderr));
        // Each as it comes, since a later check may hang the guest.
        for line in BufReader::new(lines).split(b'\n') {
            report.relay(&String::from_utf8_lossy(&line?));
        }
        let mut stderr = Vec::new();
        errors.read_to_end(&mut stderr)?;
        let (_, status) = waitpid(Some(child), WaitOptions::empty())?.expect("it has waited");
        io::Result::Ok(Output {
            status: ExitStatus::from_raw(status.as_raw()),
            stdout: Vec::new(),
            stderr,
        })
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
fn boot(options: &Options, digest: Option<LaunchDigest>) -> Result<u8> {
    let digest = match digest {
        Some(digest) => digest,
        None => crate::image::open(&Payload::find(options)?.image)?.0.digest,
    };
    let digest = format!("--digest={digest}");
    let job = Job {
        command: vec![GUEST_VMPL.into(), "doctor".into(), digest.into()],
        user: User::caller().context("cannot read the caller's groups")?,
        needs_cgroup: true,
        ..Job::default()
    };
    vmpl_launcher::run(options, job, Default::default()).map(Exit::conclude)
}
