//! Where a bundle's paths lead. Its kernel names them as the program sees them.

use rustix::io::{Errno, Result};

/// Pairs of paths: the program's, and ours. Without any, the two are the same.
#[derive(Default)]
pub struct Places(Vec<(Vec<u8>, Vec<u8>)>);

/// A lookup, in our terms.
#[derive(Debug, PartialEq)]
pub struct Lookup {
    pub path: Vec<u8>,
    pub known: usize,
    /// How many directories the program's path has between its own known part and ours.
    pub passed: usize,
}

/// Where each component of `path` ends that comes after the first `known` bytes.
pub fn ends(path: &[u8], known: usize) -> impl Iterator<Item = usize> {
    (known + 1..=path.len()).filter(|&at| path.get(at).is_none_or(|&it| it == b'/'))
}

impl Places {
    pub fn add(&mut self, inside: &[u8], outside: &[u8]) {
        self.0.push((inside.into(), outside.into()));
    }

    /// The pair that `path` starts with, and the rest of it.
    fn split<'a>(&'a self, path: &'a [u8]) -> Result<[&'a [u8]; 3]> {
        path.starts_with(b"/").then_some(()).ok_or(Errno::INVAL)?;
        if self.0.is_empty() {
            return Ok([b"", b"", path]);
        }
        let stays = |rest: &&[u8]| {
            matches!(rest, [] | [b'/', ..]) && rest.split(|&it| it == b'/').all(|it| it != b"..")
        };
        let mut found = self.0.iter().filter_map(|(inside, outside)| {
            let rest = path.strip_prefix(&inside[..]).filter(stays)?;
            Some([inside, outside, rest])
        });
        found.next().ok_or(Errno::NOENT)
    }

    pub fn translate(&self, path: &[u8]) -> Result<Vec<u8>> {
        let [_, outside, rest] = self.split(path)?;
        Ok([outside, rest].concat())
    }

    pub fn translate_lookup(&self, path: &[u8], known: usize) -> Result<Lookup> {
        let [inside, outside, rest] = self.split(path)?;
        (known < path.len()).then_some(()).ok_or(Errno::INVAL)?;
        let passed = ends(inside, known).count();
        let (known, passed) = match rest {
            // The mount itself is what is looked for.
            [] => {
                let parent = outside.iter().rposition(|&it| it == b'/');
                (parent.unwrap_or(0), passed - 1)
            }
            _ => (outside.len() + known.saturating_sub(inside.len()), passed),
        };
        Ok(Lookup {
            path: [outside, rest].concat(),
            known,
            passed,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places() -> Places {
        let mut places = Places::default();
        places.add(b"/var/out", b"/home/me/o");
        places
    }

    #[test]
    fn only_what_lies_in_a_mount_is_found() {
        assert_eq!(places().translate(b"/var/out/a").unwrap(), b"/home/me/o/a");
        assert_eq!(places().translate(b"/var/out").unwrap(), b"/home/me/o");
        for path in ["/var", "/var/outer", "/home/me/o", "/var/out/../x"] {
            assert_eq!(places().translate(path.as_bytes()), Err(Errno::NOENT));
        }
        assert_eq!(Places::default().translate(b"/var").unwrap(), b"/var");
        assert_eq!(Places::default().translate(b"var"), Err(Errno::INVAL));
    }

    #[test]
    fn a_lookup_counts_the_directories_of_the_programs_path() {
        for (path, known, ours, passed) in [
            ("/var/out/a/b", "", "/home/me/o", 2),
            ("/var/out/a/b", "/", "/home/me/o", 2),
            ("/var/out/a/b", "/var", "/home/me/o", 1),
            ("/var/out/a/b", "/var/out", "/home/me/o", 0),
            ("/var/out/a/b", "/var/out/a", "/home/me/o/a", 0),
            ("/var/out", "", "/home/me", 1),
            ("/var/out", "/var", "/home/me", 0),
        ] {
            let found = places().translate_lookup(path.as_bytes(), known.len());
            let found = found.unwrap();
            let start = &found.path[..found.known];
            assert_eq!((start, found.passed), (ours.as_bytes(), passed), "{known}");
        }
        assert_eq!(places().translate_lookup(b"/var/out", 8), Err(Errno::INVAL));
    }
}
