//! Reads `/proc/PID/mountinfo`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::{fs, io};

#[derive(Debug, PartialEq, Eq)]
pub struct Mount<'a> {
    pub id: u64,
    /// It shows its file system from the top, and not one file or directory of it.
    pub whole: bool,
    pub path: PathBuf,
    pub kind: &'a [u8],
}

/// Where this thread has file systems of one type mounted, the oldest mount first.
pub fn mount_points(kind: &str) -> io::Result<Vec<PathBuf>> {
    let table = read()?;
    let mut mounts = parse(&table).ok_or(io::ErrorKind::InvalidData)?;
    mounts.retain(|mount| mount.kind == kind.as_bytes());
    Ok(mounts.into_iter().map(|mount| mount.path).collect())
}

/// This thread's table.
pub fn read() -> io::Result<Vec<u8>> {
    fs::read("/proc/thread-self/mountinfo")
}

/// `None` if any line is malformed.
pub fn parse(table: &[u8]) -> Option<Vec<Mount<'_>>> {
    let lines = table.split(|&byte| byte == b'\n');
    lines.filter(|line| !line.is_empty()).map(mount).collect()
}

fn mount(line: &[u8]) -> Option<Mount<'_>> {
    let mut fields = line.split(|&byte| byte == b' ');
    Some(Mount {
        id: str::from_utf8(fields.next()?).ok()?.parse().ok()?,
        whole: fields.nth(2)? == b"/",
        path: unescape(fields.next()?)?,
        kind: fields.skip_while(|field| field != b"-").nth(1)?,
    })
}

fn unescape(field: &[u8]) -> Option<PathBuf> {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next()?.to_vec();
    for piece in pieces {
        let (octal, rest) = piece.split_at_checked(3)?;
        path.push(u8::from_str_radix(str::from_utf8(octal).ok()?, 8).ok()?);
        path.extend(rest);
    }
    Some(OsString::from_vec(path).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_paths_and_optional_fields_are_read() {
        let table = b"21 1 0:5 / /proc rw - proc proc rw\n\
            30 21 0:5 /sys /a\\040-\\040\\134\xff ro shared:1 master:2 - sysfs - rw\n";
        let odd = OsString::from_vec(b"/a - \\\xff".to_vec());
        let expected = [
            (21, true, "/proc".into(), "proc"),
            (30, false, odd, "sysfs"),
        ];
        let expected = expected.map(|(id, whole, path, kind)| Mount {
            id,
            whole,
            path: path.into(),
            kind: kind.as_bytes(),
        });
        assert_eq!(parse(table).unwrap(), expected);
    }

    #[test]
    fn a_malformed_line_spoils_the_table() {
        for line in [
            "x 1 0:5 / /p rw - proc",
            "2 1 0:5 / /p rw",
            "2 1 0:5 / /\\04 rw - proc",
        ] {
            assert_eq!(parse(line.as_bytes()), None, "{line}");
        }
    }
}
