//! `--probe`: finds the instruction that `FILE:SYMBOL` or `FILE:0xOFFSET` names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use elf::ElfBytes;
use elf::abi;
use elf::endian::LittleEndian;
use elf::symbol::Symbol;
use vmpl_policy::Escaped;
use vmpl_wire::plan::Probe;

const LIBRARY_PATH: &str = "/usr/local/lib:/usr/lib/x86_64-linux-gnu:/usr/lib64:/usr/lib";

type Elf<'a> = ElfBytes<'a, LittleEndian>;

/// Each file, and the instruction's offset in it.
pub fn find_all(probes: &[Probe]) -> Result<Vec<(File, u64)>> {
    let mut places = BTreeMap::new();
    let find_once = |probe| {
        let (file, offset) = find(probe)?;
        let metadata = file.metadata()?;
        match places.insert((metadata.dev(), metadata.ino(), offset), probe) {
            Some(other) => {
                let both = format!("{other} and {probe}");
                bail!("the probes {} name the same instruction", Escaped(&both))
            }
            None => Ok((file, offset)),
        }
    };
    probes.iter().map(find_once).collect()
}

fn find(probe: &Probe) -> Result<(File, u64)> {
    let attempt = || {
        let mut options = File::options();
        // A FIFO must not hold us up.
        options.read(true).custom_flags(libc::O_NONBLOCK);
        let mut file = options.open(path(probe))?;
        ensure!(file.metadata()?.is_file(), "it is not a regular file");
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok((file, offset(&bytes, &probe.place)?))
    };
    attempt().with_context(|| format!("cannot probe {}", Escaped(&probe.to_string())))
}

/// A bare name is looked for here, among the programs, and among the libraries.
fn path(probe: &Probe) -> PathBuf {
    let name = Path::new(&probe.file);
    if probe.file.contains('/') || name.is_file() {
        return name.into();
    }
    let lists = ["PATH", "LD_LIBRARY_PATH"].map(std::env::var_os);
    let mut lists = lists.into_iter().flatten().chain([LIBRARY_PATH.into()]);
    let search = |list| {
        let mut candidates = std::env::split_paths(&list).map(|dir| dir.join(name));
        candidates.find(|path| path.is_file())
    };
    lists.find_map(search).unwrap_or_else(|| name.into())
}

fn offset(bytes: &[u8], place: &str) -> Result<u64> {
    let elf = Elf::minimal_parse(bytes).ok();
    let elf = elf.filter(|elf| elf.ehdr.e_machine == abi::EM_X86_64);
    let elf = elf.context("it is not a sound x86-64 ELF file")?;
    let segments = elf.segments().into_iter().flatten();
    let code = segments.filter(|it| it.p_type == abi::PT_LOAD && it.p_flags & abi::PF_X != 0);
    let code = Vec::from_iter(code);
    let offset_of = |address: u64| {
        code.iter().find_map(|segment| {
            let within = address.checked_sub(segment.p_vaddr)?;
            let offset = segment.p_offset.checked_add(within);
            offset.filter(|_| within < segment.p_filesz)
        })
    };
    let Some(digits) = place.strip_prefix("0x").or(place.strip_prefix("0X")) else {
        let addresses = addresses(&elf, place)?.into_iter();
        let offsets = Vec::from_iter(addresses.filter_map(offset_of));
        return match offsets[..] {
            [] => bail!("that symbol is not code"),
            [offset] => Ok(offset),
            [first, second, ..] => bail!(
                "{} functions have that name; give an offset, such as {first:#x} or {second:#x}",
                offsets.len()
            ),
        };
    };
    let offset = u64::from_str_radix(digits, 16).ok();
    let offset = offset.context("that is not a hexadecimal offset")?;
    let mut within = code.iter().map(|it| (offset.checked_sub(it.p_offset), it));
    if within.any(|(within, it)| within.is_some_and(|within| within < it.p_filesz)) {
        return Ok(offset);
    }
    match offset_of(offset) {
        Some(meant) => bail!("that is an address; its offset in the file is {meant:#x}"),
        None => bail!("that offset is not in the file's code"),
    }
}

/// Of the symbols that `wanted` names: `NAME`, `NAME@VERSION` or `NAME@@VERSION`.
fn addresses(elf: &Elf, wanted: &str) -> Result<BTreeSet<u64>> {
    let mut found = exported(elf, wanted).context("its dynamic symbols are damaged")?;
    let table = elf.symbol_table().context("its symbols are damaged")?;
    if let (Some((symbols, names)), []) = (&table, &found[..]) {
        let is_wanted = |it: &Symbol| names.get(it.st_name as usize).is_ok_and(|it| it == wanted);
        found.extend(symbols.iter().filter(is_wanted));
    }
    let is_named = !found.is_empty();
    found.retain(|symbol| !symbol.is_undefined());
    match (&found[..], is_named, table) {
        ([], true, _) => bail!("the file only imports that symbol; probe the library that has it"),
        ([], _, None) => bail!("no such symbol, and the file is stripped; use FILE:0xOFFSET"),
        ([], ..) => bail!("no such symbol"),
        _ => {}
    }
    ensure!(
        found.iter().all(|it| it.st_symtype() != abi::STT_GNU_IFUNC),
        "it is an IFUNC, for which the loader picks one of several functions; \
         probe that one, by its name or offset"
    );
    found.retain(|it| matches!(it.st_symtype(), abi::STT_FUNC | abi::STT_NOTYPE));
    Ok(found.iter().map(|symbol| symbol.st_value).collect())
}

/// Without a version, the default one, as the linker would take; failing that, the old ones.
fn exported(elf: &Elf, wanted: &str) -> Result<Vec<Symbol>, elf::ParseError> {
    let Some((symbols, names)) = elf.dynamic_symbol_table()? else {
        return Ok(Vec::new());
    };
    let (name, version) = match wanted.split_once('@') {
        Some((name, version)) => (name, Some(version.trim_start_matches('@'))),
        None => (wanted, None),
    };
    let versions = elf.symbol_version_table()?;
    let (mut current, mut old) = (Vec::new(), Vec::new());
    for (index, symbol) in symbols.iter().enumerate() {
        if names.get_raw(symbol.st_name as usize)? != name.as_bytes() {
            continue;
        }
        let definition = versions.as_ref().map(|it| it.get_definition(index));
        let (is_old, its_version) = match definition.transpose()?.flatten() {
            Some(mut it) => (it.hidden, it.names.next().transpose()?),
            None => (false, None),
        };
        if version.is_none() || version == its_version {
            if is_old { &mut old } else { &mut current }.push(symbol);
        }
    }
    Ok(if current.is_empty() { old } else { current })
}

#[cfg(test)]
mod tests {
    use super::super::task::tests::this_task;
    use super::*;

    fn find(text: &str) -> Result<u64, String> {
        let found = super::find(&text.parse()?);
        found.map(|it| it.1).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_symbol_is_where_the_loader_put_it() {
        // This one has an old version too.
        let loaded = this_task().mapped_at(libc::realpath as *const () as u64);
        let offset = loaded.unwrap().1;
        assert_eq!(find("libc.so.6:realpath"), Ok(offset));
        assert_eq!(find("libc.so.6:realpath@@GLIBC_2.3"), Ok(offset));
        assert_eq!(find(&format!("libc.so.6:{offset:#x}")), Ok(offset));
        assert_ne!(find("libc.so.6:realpath@GLIBC_2.2.5").unwrap(), offset);
    }

    #[test]
    fn what_cannot_be_probed_is_explained() {
        for (probe, reason) in [
            ("libc.so.6", "expected FILE:SYMBOL"),
            ("libc.so.6:", "expected FILE:SYMBOL"),
            ("libc.so.6:strlen", "IFUNC"),
            ("libc.so.6:environ", "not code"),
            ("libc.so.6:realpath@GLIBC_0", "no such symbol"),
            ("libc.so.6:0x10", "not in the file's code"),
            ("libc.so.6:0xfg", "not a hexadecimal offset"),
            ("sh:malloc", "only imports"),
            ("/etc/passwd:main", "not a sound x86-64 ELF"),
            ("/dev/zero:main", "not a regular file"),
            ("no-such-file:main", "No such file"),
        ] {
            let message = find(probe).unwrap_err();
            assert!(message.contains(reason), "{probe}: {message}");
        }
    }
}
