//! `vmpl verify`: judges what `vmpl attest` or `/dev/attestation` gave. It needs no guest and no network.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use igvm_build::{Fingerprint, Init};
use vmpl_command::doctor::{self, Report};
use vmpl_launcher::payload::{self, INITRD};
use vmpl_policy::Escaped;
use vmpl_process::message::say;
use vmpl_verify::{Check, Finding, Nonce, Origin};

use crate::image;
use crate::trust::{self, Image, Trust};

#[derive(clap::Args)]
pub struct Args {
    /// The evidence from `vmpl attest` or /dev/attestation, or a bare report
    file: PathBuf,

    /// The value that you gave to `vmpl attest`, or the bytes that the bundle's program wrote
    #[arg(long, value_name = "HEX")]
    nonce: Nonce,

    #[command(flatten)]
    trust: Trust,

    /// Pass a guest although its host may choose what it runs; never send such a guest a secret
    #[arg(long, conflicts_with = "program")]
    launch_only: bool,

    /// The image's initrd, for an image in format 2 [default: the one beside the image]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["digest", "program"])]
    initrd: Option<PathBuf>,

    /// Print the checks as one JSON object
    #[arg(long)]
    json: bool,
}

/// How the host may choose what the guest runs, unless the image rules that out.
fn opening(image: Option<Image>, initrd: Option<&Path>) -> Result<Option<String>> {
    let Some(Image {
        path,
        measured,
        contents,
    }) = image
    else {
        let why = "a digest, without --image, does not show who chooses what the guest runs";
        return Ok(Some(why.into()));
    };
    let named = initrd.map(|initrd| named_init(initrd, &contents.initrd));
    let init = named.transpose()?.or(measured.init).or_else(|| {
        let found = payload::search(&path, INITRD, &contents.initrd)?;
        named_init(&found, &contents.initrd).ok()
    });
    Ok(contents.opening(init).map(|why| why.to_string()))
}

fn named_init(initrd: &Path, wanted: &Fingerprint) -> Result<Init> {
    let bytes = payload::read("initrd", initrd, image::PART_LIMIT)?;
    ensure!(
        Fingerprint::of(&bytes) == *wanted,
        "{} is not the initrd that the image was built for",
        initrd.display()
    );
    Ok(Init::of(&bytes))
}

/// A report shows how a guest was launched. That says what it runs only if the host has no say later.
fn judge_scope(opening: Option<String>, launch_only: bool) -> Finding {
    match opening {
        None => Finding::Ok("the guest starts your own system, and the digest covers it".into()),
        Some(why) if launch_only => Finding::Warning(format!("the launch only: {why}")),
        Some(why) => Finding::Failure(format!("{why}; --launch-only checks the launch alone")),
    }
}

pub fn main(args: Args) -> Result<u8> {
    let (expected, named) = args.trust.read(args.nonce, Origin::Program)?;
    let finding = match expected.bundle {
        Some(_) => Finding::Ok("an enclave does not trust Linux, whatever that runs".into()),
        None => judge_scope(
            opening(named.image, args.initrd.as_deref())?,
            args.launch_only,
        ),
    };
    let mut checks = expected.examine(&trust::read(&args.file)?).checks;
    // A file that cannot be parsed has had one check, and says nothing of any guest.
    if checks.len() > 1 {
        let name = "scope";
        checks.push(Check { name, finding });
    }

    let mut report = Report::new(args.json);
    report.width = "signature".len();
    for check in &checks {
        let (finding, text): (fn(_) -> _, _) = match &check.finding {
            Finding::Ok(text) => (doctor::Finding::Ok, text),
            Finding::Warning(text) => (doctor::Finding::Warning, text),
            Finding::Failure(text) => (doctor::Finding::Failure, text),
        };
        report.add(check.name, finding(Escaped(text).to_string()));
    }
    let status = report.finish();
    let failed = checks.iter().filter(|check| check.failed());
    let failed: Vec<_> = failed.map(|check| check.name).collect();
    if !failed.is_empty() {
        let (file, failed) = (args.file.display(), failed.join(", "));
        say(format_args!("{file} is refused: {failed}"));
    }
    Ok(status)
}
