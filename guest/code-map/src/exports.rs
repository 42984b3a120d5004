//! Looks up one exported symbol, as the loader does. A compiler has megabytes of them.

use std::ffi::CStr;

use elf::abi;
use elf::endian::LittleEndian;
use elf::file::Class;
use elf::hash::{GnuHashHeader, gnu_hash};
use elf::parse::ParseAt;
use elf::symbol::Symbol;

use crate::image::Image;
use crate::input::{Input, read};

const HEADER_SIZE: u64 = 16;
const BLOOM_WORD_SIZE: u64 = 8;
const WORD_SIZE: u64 = 4;
const SYMBOL_SIZE: u64 = 24;
/// A linker puts a handful of symbols in a bucket.
const MAX_CHAIN: u64 = 64;
/// In a chain, the lowest bit of a hash says that it is the last.
const LAST: u32 = 1;

/// The address that `file` gives to `name`, if it has GNU's hash table.
pub(crate) fn address(file: &(impl Input + ?Sized), image: &Image, name: &CStr) -> Option<u64> {
    let load = |table: u64, offset: u64, size: u64| {
        let extent = image.loaded_from(table.checked_add(offset)?)?;
        read(file, extent.bytes(), size)
    };
    let table = image.dynamic_value(abi::DT_GNU_HASH)?;
    let symbols = image.dynamic_value(abi::DT_SYMTAB)?;
    let names = image.dynamic_value(abi::DT_STRTAB)?;

    let header: GnuHashHeader = parse(&load(table, 0, HEADER_SIZE)?)?;
    let buckets = HEADER_SIZE + BLOOM_WORD_SIZE * u64::from(header.nbloom);
    let chains = buckets + WORD_SIZE * u64::from(header.nbucket);
    let hash = gnu_hash(name.to_bytes());
    let bucket = buckets + WORD_SIZE * u64::from(hash.checked_rem(header.nbucket)?);
    let first: u32 = parse(&load(table, bucket, WORD_SIZE)?)?;
    let chain = chains + WORD_SIZE * u64::from(first.checked_sub(header.table_start_idx)?);
    let chain = load(table, chain, WORD_SIZE * MAX_CHAIN)?;

    let name = name.to_bytes_with_nul();
    for (index, word) in (u64::from(first)..).zip(chain.as_chunks().0) {
        let word = u32::from_le_bytes(*word);
        if word | LAST == hash | LAST {
            let symbol: Symbol = parse(&load(symbols, SYMBOL_SIZE * index, SYMBOL_SIZE)?)?;
            if load(names, symbol.st_name.into(), name.len() as u64)? == name {
                return (!symbol.is_undefined()).then_some(symbol.st_value);
            }
        }
        if word & LAST != 0 {
            break;
        }
    }
    None
}

fn parse<T: ParseAt>(bytes: &[u8]) -> Option<T> {
    T::parse_at(LittleEndian, Class::ELF64, &mut 0, bytes).ok()
}
