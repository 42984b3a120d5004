//! What a guest must prove: the options that `vmpl verify`, `provision`, `call` and `run --on` share.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use igvm_build::{Contents, LaunchDigest, Measurement};
use vmpl_bundle::Manifest;
use vmpl_launcher::assets::installed;
use vmpl_launcher::payload::{ENCLAVE_IMAGE, IMAGE};
use vmpl_verify::{Certificate, Expectations, ExpectedBundle, Finding, Nonce, Origin};
use vmpl_verify::{RevocationList, Tcb, Verdict};

use crate::image;

const SIZE_LIMIT: u64 = vmpl_evidence::SIZE_LIMIT as u64;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("program").args(["bundle", "identity"])))]
pub struct Trust {
    /// The bundle that the guest should run
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,

    /// That bundle's identity, as `vmpl enclave build` prints it
    #[arg(long, value_name = "HEX", value_parser = parse_identity)]
    identity: Option<[u8; 32]>,

    /// Accept a debug bundle, whose memory Linux may read
    #[arg(long, requires = "program")]
    allow_debug: bool,

    /// The IGVM file that the guest should have been launched from [default, for a bundle: the
    /// installed enclave image]
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,

    #[command(flatten)]
    platform: Platform,
}

/// The rest of the launch, and the machine. `vmpl run --on` takes these too, and has an `--image` of its own.
#[derive(clap::Args)]
#[group(id = "platform")]
pub struct Platform {
    /// That image's launch digest, as `vmpl image measure` prints it
    #[arg(long, value_name = "HEX", conflicts_with = "image")]
    digest: Option<LaunchDigest>,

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
}

fn parse_bits(text: &str) -> Result<u64, &'static str> {
    let digits = text.strip_prefix("0x").unwrap_or(text);
    u64::from_str_radix(digits, 16).map_err(|_| "expected up to 16 hex digits, such as 0x6")
}

fn parse_identity(text: &str) -> Result<[u8; 32], &'static str> {
    hex::FromHex::from_hex(text.trim()).map_err(|_| "expected 64 hex digits")
}

/// What is known before any evidence is read.
#[derive(Clone)]
pub struct Expected {
    pub launch: Expectations,
    pub bundle: Option<ExpectedBundle>,
}

/// What the options name, if they name more than a hash.
pub struct Named {
    pub image: Option<Image>,
    pub manifest: Option<Manifest>,
}

pub struct Image {
    pub path: PathBuf,
    pub measured: Measurement,
    pub contents: Contents,
}

impl Image {
    fn open(path: PathBuf) -> Result<Self> {
        let (measured, contents) = image::open(&path)?;
        Ok(Self {
            path,
            measured,
            contents,
        })
    }

    fn digests(&self) -> Vec<[u8; 48]> {
        let all = [self.measured.digest]
            .into_iter()
            .chain(self.measured.digest_as_listed);
        all.map(|digest| digest.0).collect()
    }
}

impl Trust {
    pub fn of_worker(image: Option<PathBuf>, platform: Platform) -> Self {
        Self {
            bundle: None,
            identity: Some(ExpectedBundle::WORKER.identity),
            allow_debug: false,
            image,
            platform,
        }
    }

    /// Those that [`Self::read`] reads, but for a bundle and what is installed.
    pub fn files(&self) -> Vec<PathBuf> {
        let Platform {
            certs, crl, root, ..
        } = &self.platform;
        let all = self.image.iter().chain(certs).chain(crl).chain(root);
        all.cloned().collect()
    }

    pub fn read(self, nonce: Nonce, origin: Origin) -> Result<(Expected, Named)> {
        let head = self
            .bundle
            .as_deref()
            .map(vmpl_pack::read_head)
            .transpose()?;
        let identity = head.as_ref().map(|it| it.identity.0).or(self.identity);
        let platform = self.platform;
        let image = match (self.image, platform.digest) {
            (Some(path), _) => Some(Image::open(path)?),
            (None, Some(_)) => None,
            (None, None) => {
                ensure!(
                    identity.is_some(),
                    "give --image or --digest, or name a bundle with --bundle"
                );
                Some(Image::open(installed(ENCLAVE_IMAGE)?)?)
            }
        };
        if let (Some(image), Some(identity)) = (&image, identity) {
            ensure!(
                image.contents.has_enclave_kernel,
                "{} is a stock image, which runs no {}; name an enclave image",
                image.path.display(),
                if identity == ExpectedBundle::WORKER.identity {
                    "worker"
                } else {
                    "bundle"
                }
            );
        }
        let by_digest = || Vec::from_iter(platform.digest.map(|it| it.0));
        let launch = Expectations {
            digests: image.as_ref().map_or_else(by_digest, Image::digests),
            nonce,
            minimum_tcb: platform.min_tcb,
            mitigations: platform.mitigations,
            product: platform.product,
            roots: read_all(platform.root.as_slice(), Certificate::parse_all)?,
            certificates: read_all(&platform.certs, Certificate::parse_all)?,
            revocation_lists: read_all(&platform.crl, RevocationList::parse_all)?,
            now: SystemTime::now(),
        };
        let bundle = identity.map(|identity| ExpectedBundle {
            identity,
            allow_debug: self.allow_debug,
            origin,
        });
        let manifest = head.map(|it| it.manifest);
        Ok((Expected { launch, bundle }, Named { image, manifest }))
    }
}

impl Expected {
    pub fn examine(&self, evidence: &[u8]) -> Verdict {
        let mut verdict = vmpl_verify::examine(evidence, &self.launch, self.bundle.as_ref());
        let wrong_image = verdict
            .checks
            .iter_mut()
            .find(|it| it.name == "digest" && it.failed());
        if let (Some(check), Some(digest), Some(_)) =
            (wrong_image, verdict.claimed_digest, self.bundle)
            && installed(IMAGE)
                .and_then(Image::open)
                .is_ok_and(|it| it.digests().contains(&digest))
        {
            let why = "the guest was launched from the stock image, which has no enclave kernel";
            check.finding = Finding::Failure(why.into());
        }
        verdict
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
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
