//! A trailer with a format version and a digest of the whole file.
//!
//! IGVM's own checksum leaves out the page data. The seal finds damage, not forgery: that is the
//! job of the launch measurement, of which the seal is no part.

use igvm_defs::{IGVM_FIXED_HEADER, IGVM_MAGIC_VALUE};
use sha2::{Digest, Sha384};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 8] = *b"vmplseal";
/// Changes with the layout of the launch parameters, or with what the host must supply.
const VERSION: u64 = 3;
/// Its parameters do not say whose init the initrd holds.
const OLDEST_VERSION: u64 = 2;
const DIGEST_SIZE: usize = 48;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImageError {
    #[error("it is not an IGVM file")]
    NotIgvm,
    #[error("it is cut short, damaged, or not a vmpl image")]
    NoSeal,
    #[error("it is damaged")]
    Damaged,
    #[error("it has format {0}, and this version of vmpl reads {OLDEST_VERSION} to {VERSION}")]
    Version(u64),
}

/// The digest of all that comes before follows it, and ends the file.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Label {
    magic: [u8; 8],
    version: U64,
}

/// Takes a file that the `igvm` crate has just written.
pub fn add(file: &mut Vec<u8>) {
    add_version(file, VERSION);
}

fn add_version(file: &mut Vec<u8>, version: u64) {
    file.extend(
        Label {
            magic: MAGIC,
            version: version.into(),
        }
        .as_bytes(),
    );

    // Loaders insist on the size in the header, so the seal counts as data that no page uses.
    let (mut header, rest) = IGVM_FIXED_HEADER::read_from_prefix(file).expect("it has a header");
    header.total_file_size = (file.len() + DIGEST_SIZE) as u32;
    header.checksum = 0;
    let variable_headers = &rest[..header.variable_header_size as usize];
    header.checksum = crc32fast::hash(&[header.as_bytes(), variable_headers].concat());
    header.write_to_prefix(file).expect("it has a header");

    let digest = Sha384::digest(&file);
    file.extend(digest);
}

pub fn check(file: &[u8]) -> Result<(), ImageError> {
    if !file.starts_with(IGVM_MAGIC_VALUE.as_bytes()) {
        return Err(ImageError::NotIgvm);
    }
    let (body, digest) = file
        .split_last_chunk::<DIGEST_SIZE>()
        .ok_or(ImageError::NoSeal)?;
    let label = Label::read_from_suffix(body).ok().map(|(_, label)| label);
    let label = label
        .filter(|label| label.magic == MAGIC)
        .ok_or(ImageError::NoSeal)?;
    if Sha384::digest(body) != *digest {
        return Err(ImageError::Damaged);
    }
    match label.version.get() {
        OLDEST_VERSION..=VERSION => Ok(()),
        other => Err(ImageError::Version(other)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sealed(version: u64) -> Vec<u8> {
        let mut file = IGVM_MAGIC_VALUE.as_bytes().to_vec();
        file.resize(100, 0);
        add_version(&mut file, version);
        file
    }

    #[test]
    fn another_format_is_named() {
        assert_eq!(check(&sealed(VERSION)), Ok(()));
        assert_eq!(check(&sealed(7)), Err(ImageError::Version(7)));
    }

    #[test]
    fn every_flipped_bit_and_every_truncation_is_found() {
        let file = sealed(VERSION);
        for bit in 0..file.len() * 8 {
            let mut damaged = file.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(check(&damaged).is_err(), "bit {bit}");
            assert!(check(&file[..bit / 8]).is_err(), "{} bytes", bit / 8);
        }
    }
}
