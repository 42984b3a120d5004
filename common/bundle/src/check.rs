//! What every manifest must meet, so that it has one meaning and the kernel can rely on its numbers.

use alloc::collections::BTreeSet;

pub use vmpl_outside::is_within;

use crate::{HASHES_PER_PAGE, Kind, MAX_CLIENTS, MAX_MESSAGE, MAX_SECRETS, Manifest};
use crate::{QUANTUM_AND_TIME, Sealed};

/// The program's working directory, wherever the bundle was built. It always exists.
pub const DIRECTORY: &str = "/app";
pub const SECRETS: &str = "/run/secrets";
/// The kernel's own. `/tmp` may have trusted files and mounts beneath it.
const RESERVED: [&str; 3] = ["/dev", "/proc", SECRETS];
const MAX_MOUNTS: usize = 64;
/// Of all trusted files together.
const MAX_SIZE: u64 = 1 << 40;

type Checked = Result<(), &'static str>;

fn require(condition: bool, otherwise: &'static str) -> Checked {
    condition.then_some(()).ok_or(otherwise)
}

/// Whether an entry of a directory can have it.
pub fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= 255
        && !name.iter().any(|it| matches!(it, 0 | b'/'))
}

fn is_text(text: &[u8]) -> bool {
    (1..4096).contains(&text.len()) && !text.contains(&0)
}

/// Whether a bundle can put something there.
fn is_place(path: &[u8]) -> bool {
    matches!(path, [b'/', rest @ ..] if rest.split(|&it| it == b'/').all(is_name))
        && is_text(path)
        && !RESERVED.iter().any(|it| is_within(path, it.as_bytes()))
}

fn are_distinct<T: Ord>(mut items: impl Iterator<Item = T>) -> bool {
    let mut seen = BTreeSet::new();
    items.all(|it| seen.insert(it))
}

impl Manifest {
    pub(crate) fn check(&self) -> Checked {
        self.check_command()?;
        self.check_secrets()?;
        self.check_mounts()?;
        self.check_files()?;
        self.sealed.iter().try_for_each(Sealed::check)
    }

    fn check_command(&self) -> Checked {
        let mut words = self.arguments.iter().chain(&self.environment);
        require(is_text(&self.program), "it names no program")?;
        require(
            words.all(|it| !it.contains(&0)),
            "an argument or a variable has a NUL",
        )?;
        require(
            (self.pass_env.iter()).all(|it| !it.is_empty() && !it.contains(['=', '\0'])),
            "a name in pass_env cannot be a variable's",
        )?;
        let fixed = (self.environment.iter()).filter_map(|it| it.split(|&it| it == b'=').next());
        require(
            are_distinct(fixed.chain(self.pass_env.iter().map(|it| it.as_bytes()))),
            "a variable is named twice",
        )
    }

    fn check_secrets(&self) -> Checked {
        let secrets = &self.secrets;
        require(secrets.len() <= MAX_SECRETS, "it has over 64 secrets")?;
        require(
            secrets.iter().all(|it| is_name(it.as_bytes())) && are_distinct(secrets.iter()),
            "each secret needs a name of its own that a file could have",
        )?;
        require(
            secrets.is_empty() || self.owner.is_some(),
            "it has secrets, and no owner",
        )?;
        let keys = self.encrypted.iter().map(|it| &it.key);
        // Otherwise the operator could swap two directories.
        require(
            keys.clone().all(|it| secrets.contains(it)) && are_distinct(keys),
            "each encrypted directory needs a secret of its own as its key",
        )
    }

    fn check_mounts(&self) -> Checked {
        let mounts = self.mounts();
        require(
            mounts.clone().count() <= MAX_MOUNTS,
            "it has over 64 encrypted and untrusted directories",
        )?;
        let hides = |path, own: &str| is_within(own.as_bytes(), path);
        require(
            (mounts.clone()).all(|it| {
                is_place(it)
                    && !["/tmp", DIRECTORY, SECRETS]
                        .iter()
                        .any(|own| hides(it, own))
            }),
            "no directory can be put at /, /app, /run or /tmp, nor in /dev, /proc or /run/secrets",
        )?;
        require(
            (mounts.clone()).all(|it| mounts.clone().filter(|top| is_within(it, top)).count() == 1),
            "an encrypted or untrusted directory lies in another",
        )
    }

    fn check_files(&self) -> Checked {
        require(
            self.files.is_sorted_by(|one, next| one.path < next.path),
            "its files are out of order",
        )?;
        let (mut directories, mut size) = (BTreeSet::from([&b""[..]]), 0_u64);
        for entry in &self.files {
            let path = &entry.path[..];
            require(
                is_place(path),
                "no trusted file can lie in /dev, /proc or /run/secrets",
            )?;
            let parent = &path[..path.iter().rposition(|&it| it == b'/').unwrap_or(0)];
            require(directories.contains(parent), "a file has no directory")?;
            require(
                !self.mounts().any(|it| is_within(path, it)),
                "a trusted file lies in an encrypted or untrusted directory",
            )?;
            let own = ["/tmp", DIRECTORY, SECRETS].map(str::as_bytes);
            match &entry.kind {
                Kind::Directory { .. } => _ = directories.insert(path),
                _ if self.mounts().chain(own).any(|it| is_within(it, path)) => {
                    return Err("a trusted file or link lies where a directory must be");
                }
                Kind::File { size: more, .. } => size = size.saturating_add(*more),
                Kind::Link(target) => require(is_text(target), "a link has an impossible text")?,
            }
        }
        require(size <= MAX_SIZE, "its files have more than 1 TiB")?;
        require(
            self.table.len() as u64 == self.chunks().div_ceil(HASHES_PER_PAGE),
            "its hashes do not fit its files",
        )
    }
}

impl Sealed {
    fn check(&self) -> Checked {
        require(
            self.request.max(self.reply) <= MAX_MESSAGE,
            "a request or a reply can have at most 256 MiB",
        )?;
        require(
            QUANTUM_AND_TIME.contains(&self.time)
                && (self.quantum)
                    .is_none_or(|it| QUANTUM_AND_TIME.contains(&it) && it <= self.time),
            "the time must be from 1 ms to a day, and the quantum from 1 ms to the time",
        )?;
        require(
            (1..=MAX_CLIENTS).contains(&self.clients),
            "a service can have 1 to 64 clients at once",
        )?;
        require(
            (self.memory).is_none_or(|it| (1 << 20..=MAX_SIZE).contains(&it)),
            "a clone's memory must be from 1 MiB to 1 TiB",
        )
    }
}
