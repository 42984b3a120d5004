//! The functions that `.eh_frame` describes.

use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, LittleEndian, Pointer, UnwindSection};

use crate::image::{Extent, Image};
use crate::input::{Input, read};

/// Room for about half a million functions.
const MAX_SIZE: u64 = 32 << 20;
/// Linkers merge these, and leave a handful.
const MAX_COMMON_ENTRIES: usize = 4096;
/// `.eh_frame_hdr` without its search table.
const MAX_HEADER_SIZE: u64 = 32;

/// Their addresses, as far as the table is sound.
pub(crate) fn functions(file: &(impl Input + ?Sized), image: &Image) -> Option<Vec<Range<u64>>> {
    let table = image
        .section(c".eh_frame")
        .or_else(|| find_by_header(file, image))?;
    let bytes = read(file, table.bytes(), MAX_SIZE)?;
    let bases = BaseAddresses::default().set_eh_frame(table.address);
    let mut section = EhFrame::new(&bytes, LittleEndian);
    section.set_address_size(8);

    // Kept, because parsing one again for each function could take quadratic time.
    let mut common = Vec::new();
    let mut functions = Vec::new();
    let mut entries = section.entries(&bases);
    while let Ok(Some(entry)) = entries.next() {
        match entry {
            CieOrFde::Cie(_) if common.len() == MAX_COMMON_ENTRIES => {}
            CieOrFde::Cie(cie) => common.push(cie),
            CieOrFde::Fde(partial) => {
                let parsed = partial.parse(|_, _, offset| {
                    let index = common.binary_search_by_key(&offset.0, |cie| cie.offset());
                    let index = index.map_err(|_| gimli::Error::OffsetOutOfBounds)?;
                    Ok(common[index].clone())
                });
                functions.extend(parsed.map(|fde| fde.initial_address()..fde.end_address()));
            }
        }
    }
    // With no header, libgcc knows only the entries from crtbegin.o on, and `_start` comes before.
    // An exception that nothing catches gets that far. C has one personality routine and throws
    // nothing, so it keeps the protection of this page, which a small program's `main` shares.
    let mut personalities = common.iter().filter_map(|cie| cie.personality());
    let first = personalities.next();
    if image.eh_frame_hdr.is_none() && personalities.any(|other| Some(other) != first) {
        functions.retain(|function| !function.contains(&image.entry));
    }
    Some(functions)
}

/// The header gives no size, but the table ends with an empty entry.
fn find_by_header(file: &(impl Input + ?Sized), image: &Image) -> Option<Extent> {
    let header = image.eh_frame_hdr?;
    let bytes = read(file, header.bytes(), MAX_HEADER_SIZE)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(header.address);
    let parsed = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8);
    match parsed.ok()?.eh_frame_ptr() {
        Pointer::Direct(address) => image.loaded_from(address),
        Pointer::Indirect(_) => None,
    }
}
