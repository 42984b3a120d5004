//! The file of `--authorized`: the public keys that may run jobs.
//!
//! A secret may be in it by mistake, so no error quotes it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use hex::FromHex;

/// Enough for ten thousand keys with their names.
const SIZE_LIMIT: u64 = 1 << 20;
/// In characters.
const MAX_NAME: usize = 100;

const SECRET: &str = "this is from a secret key's file, which must stay with its owner; \
    list what `vmpl enclave keygen --public FILE` prints";
const FOREIGN: &str = "this is an SSH or PEM key; list what `vmpl enclave keygen` prints";
const MALFORMED: &str = "expected the 64 hex digits that `vmpl enclave keygen` prints, \
    and then a name or nothing";
const WEAK: &str = "this key has small order, so anyone could pose as its owner";
const IMPOSSIBLE: &str = "this is no public key that `vmpl enclave keygen` could print";

pub struct Authorized {
    /// A name may be empty.
    names: BTreeMap<[u8; 32], String>,
    file: Vec<u8>,
}

impl Authorized {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut file = Vec::new();
            (File::open(path)?.take(SIZE_LIMIT + 1)).read_to_end(&mut file)?;
            Self::parse(file)
        };
        read().with_context(|| format!("cannot use {} as the authorized keys", path.display()))
    }

    fn parse(file: Vec<u8>) -> Result<Self> {
        ensure!(
            file.len() as u64 <= SIZE_LIMIT,
            "it has more than {} MiB",
            SIZE_LIMIT >> 20
        );
        let mut names = BTreeMap::new();
        let text = encoding_rs::UTF_8.decode(&file).0.replace("\r\n", "\n");
        for (line, number) in text.split(['\n', '\r']).zip(1..) {
            let entry = parse_line(line).map_err(|why| anyhow!("line {number}: {why}"))?;
            if let Some((key, name)) = entry {
                names.entry(key).or_insert(name);
            }
        }
        ensure!(
            !names.is_empty(),
            "it lists no key; add what `vmpl enclave keygen` prints"
        );
        Ok(Self { names, file })
    }

    /// The bytes that were checked.
    pub fn into_file(self) -> Vec<u8> {
        self.file
    }

    pub(crate) fn keys(&self) -> BTreeSet<[u8; 32]> {
        self.names.keys().copied().collect()
    }

    /// For the log.
    pub(crate) fn name(&self, key: &[u8; 32]) -> String {
        let name = self.names.get(key).filter(|it| !it.is_empty());
        name.cloned().unwrap_or_else(|| hex::encode(&key[..4]))
    }
}

/// `None` for a line with nothing but a comment.
fn parse_line(line: &str) -> Result<Option<([u8; 32], String)>, String> {
    // Files that were joined with `cat` may each have brought a byte order mark.
    let words = line.trim_start_matches('\u{feff}').split_whitespace();
    let words = Vec::from_iter(words.take_while(|it| !it.starts_with('#')));
    let is_foreign = |word: &&str| {
        let starts = ["ssh-", "ecdsa-", "sk-", "-----BEGIN"];
        starts.iter().any(|it| word.starts_with(it))
    };
    let (key, name) = match words[..] {
        [] => return Ok(None),
        ["vmpl", "owner", "key", ..] | ["public" | "secret", ..] => return Err(SECRET.into()),
        [key, ref name @ ..] => (<[u8; 32]>::from_hex(key), name),
    };
    // A second key would be taken for a name, and logged.
    let has_key = name.iter().any(|it| <[u8; 32]>::from_hex(it).is_ok());
    let name = name.join(" ");
    Err(match key {
        Err(_) if words.iter().any(is_foreign) => FOREIGN.into(),
        Err(_) => MALFORMED.into(),
        Ok(key) if vmpl_channel::has_small_order(&key) => WEAK.into(),
        // X25519 has 255 bits.
        Ok(key) if key[31] >= 0x80 => IMPOSSIBLE.into(),
        Ok(_) if has_key => "expected one key on a line".into(),
        Ok(_) if name.chars().count() > MAX_NAME => {
            format!("a name may have {MAX_NAME} characters at most")
        }
        Ok(key) => return Ok(Some((key, name))),
    })
}

#[cfg(test)]
mod tests {
    use vmpl_channel::public_key;

    use super::*;

    fn refusal(text: &str) -> String {
        let parsed = Authorized::parse(text.into());
        parsed.err().expect("it is refused").to_string()
    }

    #[test]
    fn keys_have_names_or_digits_in_any_editors_file() {
        let keys = [1, 2].map(|it| public_key(&[it; 32]));
        let [ada, other] = keys.map(hex::encode);
        let upper = other.to_uppercase();
        let text = format!("# us\n\n {ada}\tAda  L. # left in May\n{upper}\n{ada} again");
        let utf16 = "\u{feff}".encode_utf16().chain(text.encode_utf16());
        for file in [
            text.clone().into_bytes(),
            format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
            text.replace('\n', "\r").into_bytes(),
            utf16.flat_map(u16::to_le_bytes).collect(),
        ] {
            let authorized = Authorized::parse(file).unwrap();
            assert_eq!(authorized.keys(), keys.into());
            assert_eq!(keys.map(|it| authorized.name(&it)), ["Ada L.", &other[..8]]);
        }
    }

    #[test]
    fn a_bad_line_is_named_and_never_quoted() {
        let [secret, public] = [[7; 32], public_key(&[7; 32])].map(hex::encode);
        let key_file = format!("vmpl owner key 1\npublic {public}\nsecret {secret}\n");
        for (line, why) in [
            (key_file, SECRET),
            (format!("secret {secret}"), SECRET),
            ("ssh-ed25519 AAAAC3Nz ada@here".into(), FOREIGN),
            ("-----BEGIN OPENSSH PRIVATE KEY-----".into(), FOREIGN),
            (public[1..].into(), MALFORMED),
            (format!("ada {public}"), MALFORMED),
            ("00".repeat(32), WEAK),
            (format!("01{}", "00".repeat(31)), WEAK),
            (format!("{}ff", &public[..62]), IMPOSSIBLE),
            (format!("{public} {secret}"), "expected one key on a line"),
            (
                format!("{public} {}", "x".repeat(MAX_NAME + 1)),
                "a name may have 100 characters at most",
            ),
        ] {
            let text = format!("{public}\r\n\n{line}");
            assert_eq!(refusal(&text), format!("line 3: {why}"));
        }
    }

    #[test]
    fn an_empty_list_and_an_endless_one_are_refused() {
        assert!(refusal("# nobody yet\n").starts_with("it lists no key"));
        let endless = Authorized::read("/dev/zero".as_ref()).err().unwrap();
        assert_eq!(endless.root_cause().to_string(), "it has more than 1 MiB");
    }
}
