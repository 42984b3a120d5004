//! Turns what `--rootfs` names into a directory: a directory itself, an OCI image layout, or a tar
//! archive of such a layout or from `docker save`. Archives and layers may be compressed with gzip or zstd.
//!
//! An image is hostile, and is unpacked outside any guest. `tar` and `cap-std` keep every name and
//! link within the new tree. A tree is cached under the digests of its layers, which are checked, so no
//! image can take another's place there.

#![forbid(unsafe_code)]

pub mod archive;
mod image;
mod layer;
mod store;
mod stream;

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use image::Image;
use store::Store;
use stream::{Hashing, digest_of};

/// It changes with the way that a tree is made, so that no older one is taken for it.
const CACHE_FORMAT: &str = "1";
/// Of all layers together, so that a small archive cannot fill any disk.
const MAX_SIZE: u64 = 64 << 30;
const TOO_LARGE: &str = "the image is larger than 64 GiB, the limit";

#[derive(Debug)]
pub struct Rootfs {
    /// A real path. All in it belongs to the caller, unless the caller brought it.
    pub directory: PathBuf,
    pub config: Config,
}

/// What an image says of its program. A directory says nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub entry_point: Vec<String>,
    pub command: Vec<String>,
    pub environment: Vec<(String, String)>,
    pub directory: Option<String>,
}

/// Where the caller's unpacked images are kept. It need not exist.
pub fn cache() -> Result<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let top = named
        .filter(|it| it.is_absolute())
        .or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(top
        .context("there is no home directory to unpack images in; set XDG_CACHE_HOME")?
        .join("vmpl/rootfs"))
}

pub fn open(source: &Path, cache: &Path) -> Result<Rootfs> {
    try_open(source, cache).with_context(|| format!("cannot use {} as the root", source.display()))
}

fn try_open(source: &Path, cache: &Path) -> Result<Rootfs> {
    let directory = source.canonicalize()?;
    if directory.is_dir() && !directory.join("oci-layout").is_file() {
        return Ok(Rootfs {
            directory,
            config: Config::default(),
        });
    }
    ensure!(
        directory.is_dir() || directory.is_file(),
        "it is neither a directory nor a regular file"
    );
    // Others could change what an image leaves open to all.
    let cache = cache.join(CACHE_FORMAT);
    let made = fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&cache);
    let cache = made
        .and_then(|()| cache.canonicalize())
        .with_context(|| format!("cannot create {}", cache.display()))?;
    if directory.is_dir() {
        return unpack(&Store::directory(&directory)?, &cache);
    }
    let file = File::open(source)?;
    match stream::is_compressed(&file)? {
        true => open_compressed(file, &cache),
        false => unpack(&Store::archive(file)?, &cache),
    }
}

/// To find the manifest in such an archive takes all of it, so the result is kept by the file's digest.
fn open_compressed(mut file: File, cache: &Path) -> Result<Rootfs> {
    let note = |digest: String| cache.join(digest + ".json");
    let known = fs::read(note(Hashing::new(&file).finish()?))
        .ok()
        .and_then(|it| serde_json::from_slice::<(String, Config)>(&it).ok());
    if let Some((name, config)) = known.filter(|it| cache.join(&it.0).is_dir()) {
        return Ok(Rootfs {
            directory: cache.join(name),
            config,
        });
    }
    file.rewind()?;
    let mut plain = tempfile::tempfile_in(cache)?;
    // It may have changed since, and the note is for what we have read.
    let mut file = Hashing::new(file);
    let size = io::copy(
        &mut stream::decompress(&mut file)?.take(MAX_SIZE + 1),
        &mut plain,
    )?;
    ensure!(size <= MAX_SIZE, TOO_LARGE);
    let found = unpack(&Store::archive(plain)?, cache)?;
    let name = found.directory.strip_prefix(cache)?;
    fs::write(
        note(file.finish()?),
        serde_json::to_vec(&(name, &found.config))?,
    )?;
    Ok(found)
}

fn unpack(store: &Store, cache: &Path) -> Result<Rootfs> {
    let Image { layers, config } = Image::read(store)?;
    let name = digest_of(
        Vec::from_iter(layers.iter().map(|it| it.digest.as_str()))
            .join(" ")
            .as_bytes(),
    );
    let (directory, partial) = (cache.join(&name), cache.join(format!("{name}.partial")));
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !directory.is_dir() {
        // A run that was killed may have left it.
        let _ = fs::remove_dir_all(&partial);
        layer::apply_all(store, &layers, &partial)
            .inspect_err(|_| drop(fs::remove_dir_all(&partial)))?;
        // After a crash, the name must not stand for files that never reached the disk.
        rustix::fs::syncfs(&lock)?;
        fs::rename(partial, &directory)?;
    }
    Ok(Rootfs { directory, config })
}
