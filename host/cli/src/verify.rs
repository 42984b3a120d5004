//! `vmpl verify`: judges what `vmpl attest` wrote. It needs no guest and no network.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use igvm_build::{Fingerprint, Init, LaunchDigest};
use vmpl_command::doctor::{self, Report};
use vmpl_launcher::payload::{self, INITRD};
use vmpl_policy::Escaped;
use vmpl_process::message::say;
use vmpl_verify::{Certificate, Check, Expectations, Finding, Nonce, RevocationList, Tcb};

use crate::image;

/// Far more than any evidence or certificates have.
const SIZE_LIMIT: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The evidence from `vmpl attest`, or a bare report
    file: PathBuf,

    #[command(flatten)]
    launch: Launch,

    /// The value that you gave to `vmpl attest`
    #[arg(long, value_name = "HEX")]
    nonce: Nonce,

    /// Pass a guest although its host may choose what it runs; never send such a guest a secret
    #[arg(long)]
    launch_only: bool,

    /// The image's initrd, for an image in format 2 [default: the one beside the image]
    #[arg(long, value_name = "FILE", conflicts_with = "digest")]
    initrd: Option<PathBuf>,

    /// The kind of processor to accept, such as Milan, Genoa or Turin
    #[arg(long, value_name = "NAME")]
    product: Option<String>,

    /// The oldest firmware to accept; the parts are bootloader, tee, snp, microcode and fmc
    /// [default: by AMD's security bulletins]
    #[arg(long, value_name = "PART=N,...")]
    min_tcb: Option<Tcb>,

    /// The bits that the report's mitigation vectors must have [default: by AMD's security bulletins]
    #[arg(long, value_name = "HEX", value_parser = parse_bits)]
    mitigations: Option<u64>,

    /// Certificates that the host did not give, such as the chip's VCEK, in PEM or DER
    #[arg(long, value_name = "FILE")]
    certs: Vec<PathBuf>,

    /// AMD's current revocation list for the processor, in PEM or DER
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,

    /// Trust this root certificate in place of AMD's, such as the emulator's ark.pem
    #[arg(long, value_name = "FILE")]
    root: Option<PathBuf>,

    /// Print the checks as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Launch {
    /// The IGVM file that the guest should have been launched from
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,

    /// That file's launch digest, as `vmpl image measure` prints it; passes only with --launch-only
    #[arg(long, value_name = "HEX")]
    digest: Option<LaunchDigest>,
}

fn parse_bits(text: &str) -> Result<u64, &'static str> {
    let digits = text.strip_prefix("0x").unwrap_or(text);
    u64::from_str_radix(digits, 16).map_err(|_| "expected up to 16 hex digits, such as 0x6")
}

/// What is known of the launch before any evidence is read.
struct Expected {
    digests: Vec<[u8; 48]>,
    /// How the host may choose what the guest runs, unless the image rules that out.
    opening: Option<String>,
}

impl Launch {
    fn examine(&self, initrd: Option<&Path>) -> Result<Expected> {
        let Some(path) = &self.image else {
            let why = "a digest, without --image, does not show who chooses what the guest runs";
            return Ok(Expected {
                digests: vec![self.digest.context("give --image or --digest")?.0],
                opening: Some(why.into()),
            });
        };
        let (measured, contents) = image::open(path)?;
        let named = initrd.map(|initrd| named_init(initrd, &contents.initrd));
        let init = named.transpose()?.or(measured.init).or_else(|| {
            let found = payload::search(path, INITRD, &contents.initrd)?;
            named_init(&found, &contents.initrd).ok()
        });
        let digests = [measured.digest]
            .into_iter()
            .chain(measured.digest_as_listed);
        Ok(Expected {
            digests: digests.map(|digest| digest.0).collect(),
            opening: contents.opening(init).map(|why| why.to_string()),
        })
    }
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
fn check_scope(opening: Option<String>, launch_only: bool) -> Check {
    let finding = match opening {
        None => Finding::Ok("the guest starts your own system, and the digest covers it".into()),
        Some(why) if launch_only => Finding::Warning(format!("the launch only: {why}")),
        Some(why) => Finding::Failure(format!("{why}; --launch-only checks the launch alone")),
    };
    let name = "scope";
    Check { name, finding }
}

pub fn main(args: Args) -> Result<u8> {
    let Expected { digests, opening } = args.launch.examine(args.initrd.as_deref())?;
    let expected = Expectations {
        digests,
        nonce: args.nonce,
        minimum_tcb: args.min_tcb,
        mitigations: args.mitigations,
        product: args.product,
        roots: read_all(args.root.as_slice(), Certificate::parse_all)?,
        certificates: read_all(&args.certs, Certificate::parse_all)?,
        revocation_lists: read_all(&args.crl, RevocationList::parse_all)?,
        now: SystemTime::now(),
    };
    let mut checks = vmpl_verify::verify(&read(&args.file)?, &expected);
    // A file that cannot be parsed has had one check, and says nothing of any guest.
    if checks.len() > 1 {
        checks.push(check_scope(opening, args.launch_only));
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

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let len = File::open(path)
        .and_then(|file| file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        len as u64 <= SIZE_LIMIT,
        "{} is too large to be evidence or a certificate",
        path.display()
    );
    Ok(bytes)
}

fn read_all<T>(paths: &[PathBuf], parse: fn(&[u8]) -> Result<Vec<T>, String>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    for path in paths {
        all.extend(parse(&read(path)?).map_err(|why| anyhow!("{}: {why}", path.display()))?);
    }
    Ok(all)
}
