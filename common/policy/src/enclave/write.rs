//! `[enclave]`, written out with its defaults.

use std::fmt::{self, Display, Formatter};
use std::path::Path;
use std::time::Duration;

use vmpl_bundle::{Encrypted, Untrusted};

use super::{Enclave, signal_names};
use crate::{Escaped, List, Size};

fn quoted(bytes: impl AsRef<[u8]>) -> String {
    format!("\"{}\"", Escaped(&String::from_utf8_lossy(bytes.as_ref())))
}

fn path(path: &Path) -> String {
    quoted(path.as_os_str().as_encoded_bytes())
}

impl Display for Enclave {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mount = |path, from| format!("path = {}, from = {}", quoted(path), quoted(from));
        let encrypted = self.encrypted.iter().map(|Encrypted { path, from, key }| {
            format!("{{ {}, key = {} }}", mount(path, from), quoted(key))
        });
        let untrusted = self.untrusted.iter();
        let untrusted =
            untrusted.map(|Untrusted { path, from }| format!("{{ {} }}", mount(path, from)));
        writeln!(f, "[enclave]")?;
        if let Some(owner) = self.owner {
            writeln!(f, "owner = \"{}\"", hex::encode(owner))?;
        }
        for list in [
            List::quoted("command", &self.command),
            List::quoted("pass_env", &self.pass_env),
            List::quoted("signals", signal_names(self.signals)),
            List::quoted("secrets", &self.secrets),
            List::new("trusted", &self.trusted),
            List::new("exclude", self.exclude.iter().map(|it| path(it))),
            List::new("encrypted", encrypted),
            List::new("untrusted", untrusted),
        ] {
            list.fmt(f)?;
        }
        writeln!(f, "\n[enclave.env]")?;
        for (name, value) in &self.env {
            writeln!(f, "{} = {}", quoted(name), quoted(value))?;
        }
        writeln!(f, "\n[enclave.inline]")?;
        for (name, text) in &self.inline {
            writeln!(f, "{} = {}", path(name), quoted(text))?;
        }
        let Some(sealed) = self.sealed else {
            return Ok(());
        };
        let time = |it| humantime::format_duration(Duration::from_nanos(it));
        writeln!(f, "\n[enclave.sealed]")?;
        writeln!(f, "request = \"{}\"", Size(sealed.request.into()))?;
        writeln!(f, "reply = \"{}\"", Size(sealed.reply.into()))?;
        writeln!(f, "time = \"{}\"", time(sealed.time))?;
        if let Some(quantum) = sealed.quantum {
            writeln!(f, "quantum = \"{}\"", time(quantum))?;
        }
        if let Some(bytes) = sealed.memory {
            writeln!(f, "memory = \"{}\"", Size(bytes))?;
        }
        writeln!(f, "clients = {}", sealed.clients)
    }
}
