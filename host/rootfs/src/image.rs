//! Finds the one image for this processor in a store, and reads what it says of itself.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Config;
use crate::store::{NO_IMAGE, Store};

const MAX_JSON: u64 = 4 << 20;
/// Docker's limit is 125.
const MAX_LAYERS: usize = 256;
const MAX_INDEXES: usize = 64;
const PLATFORM: (&str, &str) = ("linux", "amd64");

pub struct Image {
    /// The lowest first.
    pub layers: Vec<Layer>,
    pub config: Config,
}

pub struct Layer {
    /// In the store.
    pub name: String,
    /// Of its tar archive, uncompressed.
    pub digest: String,
}

/// An entry of the `manifest.json` of `docker save`. Both are names in the store.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Vec<String>,
}

/// An OCI index has the first, and a manifest the others.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Node {
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Process>,
    rootfs: Digests,
}

#[derive(Deserialize)]
struct Digests {
    diff_ids: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    working_dir: Option<String>,
}

impl Platform {
    fn is_ours(&self) -> bool {
        (&*self.os, &*self.architecture) == PLATFORM
    }
}

fn hexadecimal(digest: &str) -> Result<&str> {
    let digits = digest.strip_prefix("sha256:");
    let digits =
        digits.filter(|it| it.len() == 64 && it.bytes().all(|byte| byte.is_ascii_hexdigit()));
    digits.with_context(|| format!("{digest:?} is no SHA-256 digest"))
}

impl Descriptor {
    fn name(&self) -> Result<String> {
        Ok(format!("blobs/sha256/{}", hexadecimal(&self.digest)?))
    }
}

fn read<T: DeserializeOwned>(store: &Store, name: &str) -> Result<T> {
    let mut bytes = Vec::new();
    store
        .open(name)?
        .take(MAX_JSON + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_JSON,
        "{name:?} is larger than 4 MiB, the limit"
    );
    serde_json::from_slice(&bytes).with_context(|| format!("cannot read {name:?}"))
}

/// The images that an OCI index leads to, but for those that it says are for other machines.
fn indexed(store: &Store) -> Result<Vec<Saved>> {
    let (mut found, mut seen, mut next) =
        (Vec::new(), BTreeSet::new(), vec!["index.json".to_owned()]);
    while let Some(name) = next.pop() {
        let node: Node = read(store, &name)?;
        if let Some(config) = node.config {
            let layers = node
                .layers
                .iter()
                .map(Descriptor::name)
                .collect::<Result<_>>()?;
            found.push(Saved {
                config: config.name()?,
                layers,
            });
        }
        for child in node
            .manifests
            .iter()
            .filter(|it| it.platform.as_ref().is_none_or(Platform::is_ours))
        {
            let name = child.name()?;
            next.extend(seen.insert(name.clone()).then_some(name));
            ensure!(
                seen.len() <= MAX_INDEXES,
                "it has more than {MAX_INDEXES} manifests; save just one image"
            );
        }
    }
    Ok(found)
}

impl Image {
    pub fn read(store: &Store) -> Result<Self> {
        let saved = match ["manifest.json", "index.json"].map(|name| store.has(name)) {
            [true, _] => read(store, "manifest.json")?,
            [_, true] => indexed(store)?,
            _ => bail!(NO_IMAGE),
        };
        // Several tags may name one image.
        let mut images = BTreeMap::from_iter(saved.into_iter().map(|it| (it.config, it.layers)));
        ensure!(
            images.len() <= 1,
            "it holds {} images; save just one",
            images.len()
        );
        let (config, names) = images
            .pop_first()
            .context("it holds no image for linux/amd64")?;
        let Configuration {
            platform,
            config,
            rootfs,
        } = read(store, &config)?;
        ensure!(
            platform.is_ours(),
            "the image is for {:?}, and the guest is linux/amd64",
            format!("{}/{}", platform.os, platform.architecture)
        );
        ensure!(
            names.len() <= MAX_LAYERS,
            "it has more than {MAX_LAYERS} layers, the limit"
        );
        ensure!(
            names.len() == rootfs.diff_ids.len(),
            "its manifest and its configuration list different layers"
        );
        let layer = |(name, digest): (_, &String)| {
            Ok(Layer {
                name,
                digest: hexadecimal(digest)?.to_ascii_lowercase(),
            })
        };
        Ok(Self {
            layers: names
                .into_iter()
                .zip(&rootfs.diff_ids)
                .map(layer)
                .collect::<Result<_>>()?,
            config: config.unwrap_or_default().try_into()?,
        })
    }
}

impl TryFrom<Process> for Config {
    type Error = anyhow::Error;

    fn try_from(process: Process) -> Result<Self> {
        let words = [&process.entrypoint, &process.cmd, &process.env]
            .into_iter()
            .flatten()
            .flatten();
        ensure!(
            !words
                .chain(&process.working_dir)
                .any(|it| it.contains('\0')),
            "its configuration has a NUL in a string"
        );
        let variables = process
            .env
            .iter()
            .flatten()
            .filter_map(|it| it.split_once('='));
        // An image drops the entry point of its base with `[""]`.
        let entry_point = process.entrypoint.filter(|it| *it != [""]);
        let directory = process.working_dir.filter(|it| !it.is_empty());
        Ok(Self {
            entry_point: entry_point.unwrap_or_default(),
            command: process.cmd.unwrap_or_default(),
            environment: variables
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            directory: directory.map(|it| format!("/{}", it.trim_start_matches('/'))),
        })
    }
}
