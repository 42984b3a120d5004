//! Finds the data in a file's executable segments.

use std::ffi::CStr;
use std::ops::Range;

use crate::filler::is_filler;
use crate::image::{Extent, Image};
use crate::input::{Input, Window};
use crate::pages::{PAGE_SIZE, Pages};
use crate::{exports, go, unwind};

/// Code that the linker or the C runtime supplies, often without unwind entries.
const STUB_SECTIONS: [&CStr; 6] = [
    c".init",
    c".fini",
    c".plt",
    c".plt.got",
    c".plt.sec",
    c".iplt",
];

/// A longer gap is data, even if it is all zeros.
const MAX_FILLER: u64 = PAGE_SIZE;
/// Nearly every page has a few bytes that align a function. In a segment above this size they are
/// taken for padding unseen, or a start would have to read all of a program that runs little of it.
const LARGE_SEGMENT: u64 = 1 << 20;
const FUNCTION_ALIGNMENT: u64 = 16;
const CHUNK: u64 = 64 << 10;

/// What glibc registers with `rseq`. Linux reads it from before a handler that it aborts to.
const RSEQ_SIGNATURE: [u8; 4] = 0x5305_3053_u32.to_le_bytes();
/// A larger segment is searched only if the file has the section in which such handlers are listed.
const SMALL_SEGMENT: u64 = 128 << 10;

/// GCC's compilers take this function for a section's name, and give it to `strcmp`, whenever they
/// emit a variable. Its parameter changed in GCC 12.
const READ_BY_GCC: [&CStr; 2] = [
    c"_Z21output_section_asm_opPKc",
    c"_Z21output_section_asm_opPKv",
];

/// Bounds the work for a file with many segments and many functions. Linkers make three at most.
const MAX_CODE_SEGMENTS: usize = 16;

pub(crate) fn mark_data(file: &(impl Input + ?Sized), image: &Image, readable: &mut Pages) {
    let mut known = unwind::functions(file, image).unwrap_or_default();
    known.extend(go::functions(file, image));
    let stubs = STUB_SECTIONS.iter().filter_map(|name| image.section(name));
    known.extend(stubs.map(Extent::addresses));
    // The stable sort profits from the long runs that a linker leaves.
    known.sort_by_key(|range| range.start);

    // Where a linker packs segments, a page of code is also part of a mapping of data.
    for segment in image.segments.iter().filter(|segment| !segment.executable) {
        readable.insert(segment.extent.bytes());
    }

    let lists_handlers = image.section(c"__rseq_cs").is_some();
    let mut window = Window::new(file);
    for (index, segment) in image.code_segments().enumerate() {
        if index >= MAX_CODE_SEGMENTS {
            readable.insert(segment.bytes());
            continue;
        }
        mark_declared_data(image, segment, readable);
        mark_gaps(&mut window, &gaps(segment, &known), readable);
        if lists_handlers || segment.size <= SMALL_SEGMENT {
            mark_signatures(&mut window, segment, readable);
        }
    }
    if image.code_segments().any(|code| code.size > LARGE_SEGMENT) {
        mark_what_gcc_reads(file, image, readable);
    }
}

fn mark_what_gcc_reads(file: &(impl Input + ?Sized), image: &Image, readable: &mut Pages) {
    for name in READ_BY_GCC {
        let function = exports::address(file, image, name).and_then(|at| image.loaded_from(at));
        if let Some(Extent { offset, .. }) = function {
            readable.insert(offset..offset + 1);
        }
    }
}

/// What the headers put on the pages of `code` and do not call read-only code.
fn mark_declared_data(image: &Image, code: Extent, readable: &mut Pages) {
    let pages = |extent: Extent| {
        let Range { start, end } = extent.addresses();
        start - start % PAGE_SIZE..end.next_multiple_of(PAGE_SIZE)
    };
    let segments = image.segments.iter();
    let segments = segments.filter(|segment| !segment.executable || segment.writable);
    let sections = image.sections.iter().filter(|section| !section.executable);
    let data = (segments.map(|s| s.extent)).chain(sections.map(|s| s.extent));
    for part in data.filter_map(|extent| code.part(&pages(extent))) {
        readable.insert(part.bytes());
    }
}

/// The offsets in `segment` that no range of `known` addresses covers.
fn gaps(segment: Extent, known: &[Range<u64>]) -> Vec<Range<u64>> {
    let is_alignment = |gap: &Range<u64>| {
        segment.size > LARGE_SEGMENT && gap.end == gap.start.next_multiple_of(FUNCTION_ALIGNMENT)
    };
    let Range { mut start, end } = segment.bytes();
    let covered = known.iter().filter_map(|range| segment.part(range));
    let mut gaps = Vec::new();
    for next in covered.map(Extent::bytes).chain(std::iter::once(end..end)) {
        let gap = start..next.start;
        if !gap.is_empty() && !is_alignment(&gap) {
            gaps.push(gap);
        }
        start = start.max(next.end);
    }
    gaps
}

/// A gap with any data counts whole: a table may well begin or end with what looks like padding.
fn mark_gaps(window: &mut Window<impl Input + ?Sized>, gaps: &[Range<u64>], readable: &mut Pages) {
    for (index, gap) in gaps.iter().enumerate() {
        let ahead = || {
            let near = |pair: &&[Range<u64>]| {
                pair[1].end - pair[0].end <= PAGE_SIZE && pair[1].end - gap.start <= CHUNK
            };
            let last = gaps[index..].windows(2).take_while(near).last();
            last.map_or(gap.end, |pair| pair[1].end)
        };
        let short = gap.end - gap.start <= MAX_FILLER;
        if !(short && window.get(gap.clone(), ahead).is_some_and(is_filler)) {
            readable.insert(gap.clone());
        }
    }
}

fn mark_signatures(window: &mut Window<impl Input + ?Sized>, code: Extent, readable: &mut Pages) {
    let size = RSEQ_SIGNATURE.len() as u64;
    let end = code.bytes().end;
    for start in code.bytes().step_by(CHUNK as usize) {
        let chunk = start..end.min(start + CHUNK + size - 1);
        let Some(bytes) = window.get(chunk, || 0) else {
            return readable.insert(start..end);
        };
        for (at, word) in (start..).zip(bytes.array_windows()) {
            if *word == RSEQ_SIGNATURE {
                readable.insert(at..at + size);
            }
        }
    }
}
