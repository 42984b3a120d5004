//! The functions that Go's `.gopclntab` describes.
//!
//! Its function table is sorted and has no holes, and ends with one more address. So the first and
//! the last entry say it all.

use std::ops::Range;

use crate::image::{Extent, Image};
use crate::input::Input;

// The low half of the first word, by the release that brought the format.
const GO_1_2: u32 = 0xffff_fffb;
const GO_1_16: u32 = 0xffff_fffa;
const GO_1_18: u32 = 0xffff_fff0;
const GO_1_20: u32 = 0xffff_fff1;

/// The offset of `text` in the runtime's `moduledata`.
const MODULE_TEXT: u64 = 176;

pub(crate) fn functions(file: &(impl Input + ?Sized), image: &Image) -> Option<Range<u64>> {
    let table = image
        .section(c".gopclntab")
        .or_else(|| image.section(c".data.rel.ro.gopclntab"))?;
    let word = |offset| word_at(file, table, offset);
    let count = word(8)?;
    let ends = |first: u64, entry_size: u64| {
        let last = first.checked_add(count.checked_mul(entry_size)?)?;
        Some(word(first)?..word(last)?)
    };
    match word(0)? as u32 {
        GO_1_2 => ends(16, 16),
        GO_1_16 => ends(word(56)?, 16),
        GO_1_18 | GO_1_20 => {
            // Go 1.26 took the address out of the header.
            let text = match word(24)? {
                0 => word_at(file, image.section(c".go.module")?, MODULE_TEXT)?,
                text => text,
            };
            image.loaded_from(text).filter(|_| text != 0)?;
            let offsets = ends(word(64)?, 8)?;
            let address = |entry: u64| text + u64::from(entry as u32);
            Some(address(offsets.start)..address(offsets.end))
        }
        _ => None,
    }
}

fn word_at(file: &(impl Input + ?Sized), extent: Extent, offset: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    let offset = Some(offset).filter(|&offset| offset < extent.size)?;
    file.fill(&mut bytes, extent.offset + offset)?;
    Some(u64::from_le_bytes(bytes))
}
