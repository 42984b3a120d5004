//! Which pages of a file can be made execute-only without breaking the program.
//!
//! A page of an executable segment stays readable if it holds anything that is not known to be code
//! or padding. Unwind tables say what is code. They survive `strip`.
//!
//! The file is hostile, and may change while it is read. Time and memory are bounded, and what
//! cannot be understood stays readable: a file can expose only itself that way.

#![forbid(unsafe_code)]

mod exports;
mod filler;
mod go;
mod image;
mod input;
mod pages;
mod scan;
mod unwind;

use image::Image;
pub use input::Input;
pub use pages::{PAGE_SIZE, Pages};

/// Pages are numbered by their offset in the file, since a program can map one at many addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CodeMap {
    /// The pages of the executable segments; all pages, if the file is not an x86-64 ELF file.
    pub code: Pages,
    /// The pages that must stay readable if they are mapped executable.
    pub readable: Pages,
}

impl CodeMap {
    /// Leaves readable every page that may hold data. `size` is the file's, in bytes.
    pub fn auto(file: &(impl Input + ?Sized), size: u64) -> Self {
        let mut map = Self {
            code: Pages::all(size),
            readable: Pages::all(size),
        };
        let Some(image) = Image::read(file, size) else {
            return map;
        };
        map.code = image.code_pages();
        // The loader must write to such code.
        if !image.has_text_relocations() {
            for segment in image.code_segments() {
                map.readable.remove(segment.bytes());
            }
            scan::mark_data(file, &image, &mut map.readable);
        }
        map
    }

    /// Leaves nothing readable.
    pub fn strict(file: &(impl Input + ?Sized), size: u64) -> Self {
        let image = Image::read(file, size);
        Self {
            code: image.map_or_else(|| Pages::all(size), |image| image.code_pages()),
            readable: Pages::none(size),
        }
    }

    /// The number of code pages that are not readable.
    pub fn protected(&self) -> u32 {
        self.code.count_without(&self.readable)
    }
}
