//! What a bundle holds, for whoever must decide to trust it. Its maker may be hostile.

use std::fmt::{self, Display, Formatter, Write};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use vmpl_bundle::{Entry, Kind, Manifest};
use vmpl_policy::{Escaped, Policy, Size, is_unsafe_to_pass, signal_names};

use crate::read::{Checked, check};
use crate::rules;

const MISMATCH: &str = "the bundle's policy does not compile to the rules that its kernel enforces, \
    so it is not shown, and its syscall filter cannot be reviewed";

/// Displays as text.
pub struct Review {
    bundle: Checked,
    /// As we write it, if it is what the kernel enforces.
    policy: Option<String>,
}

/// No two byte strings look alike, and none has an effect on a terminal. Unlike [`Escaped`], it also
/// exposes what is invisible or looks like another letter.
fn plain(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '\'' => text.push(c),
                _ => text.extend(c.escape_default()),
            }
        }
        text.extend(chunk.invalid().iter().map(|it| format!("\\x{it:02x}")));
    }
    text
}

fn quoted(bytes: impl AsRef<[u8]>) -> String {
    format!("\"{}\"", plain(bytes))
}

/// A string, or else the bytes as numbers.
fn to_json(bytes: &[u8]) -> Value {
    str::from_utf8(bytes).map_or_else(|_| json!(bytes), |text| json!(text))
}

fn ports(ranges: &[RangeInclusive<u16>]) -> Vec<String> {
    let range = |it: &RangeInclusive<u16>| match it.start() == it.end() {
        true => it.start().to_string(),
        false => format!("{}-{}", it.start(), it.end()),
    };
    ranges.iter().map(range).collect()
}

fn mode(kind: &Kind) -> &'static str {
    match kind {
        Kind::File { is_executable, .. } if !is_executable => "0644",
        Kind::Link(_) => "0777",
        _ => "0755",
    }
}

impl Review {
    /// Fails unless every byte is the one that the identity stands for.
    pub fn of(path: &Path) -> Result<Self> {
        let bundle = check(path)?;
        let Manifest { policy, rules, .. } = &bundle.head.manifest;
        let is_enforced = rules::compile(policy).is_ok_and(|it| it == *rules);
        // Written anew, since comments could claim anything. No bundle's kernel enforces `[files]`.
        let policy = Policy::parse(policy, "").ok();
        let policy = policy.filter(|it| is_enforced && it.files.is_none());
        let policy = policy.map(|it| it.text_for_bundle());
        Ok(Self { bundle, policy })
    }

    pub fn has_true_policy(&self) -> bool {
        self.policy.is_some()
    }

    /// What a reviewer must not overlook.
    pub fn warnings(&self) -> Vec<String> {
        const DEBUG: &str = "this is a debug bundle: its operator can read all of its memory";
        let manifest = &self.bundle.head.manifest;
        let passed = manifest.pass_env.iter().filter(|it| is_unsafe_to_pass(it));
        let passed = passed.map(|it| format!("by {} the operator can take control", quoted(it)));
        let fixed = [
            (manifest.is_debug, DEBUG),
            (self.policy.is_none(), MISMATCH),
        ];
        let fixed = fixed.into_iter().filter(|it| it.0).map(|it| it.1.into());
        fixed.chain(passed).collect()
    }

    /// Each with its SHA-256, if it is a regular file.
    fn files(&self) -> impl Iterator<Item = (&Entry, Option<String>)> {
        let mut digests = self.bundle.digests.iter().map(hex::encode);
        (self.bundle.head.manifest.files.iter()).map(move |it| match it.kind {
            Kind::File { .. } => (it, digests.next()),
            _ => (it, None),
        })
    }

    pub fn to_json(&self) -> String {
        let (head, manifest) = (&self.bundle.head, &self.bundle.head.manifest);
        let list = |list: &[Vec<u8>]| Value::from_iter(list.iter().map(|it| to_json(it)));
        let mount = |path, from| json!({ "path": to_json(path), "from": to_json(from) });
        let encrypted = manifest.encrypted.iter().map(|it| {
            let mut mount = mount(&it.path, &it.from);
            mount["key"] = json!(it.key);
            mount
        });
        let untrusted = manifest
            .untrusted
            .iter()
            .map(|it| mount(&it.path, &it.from));
        let files = self.files().map(|(Entry { path, kind }, digest)| {
            let mut file = match kind {
                Kind::Directory { is_whole } => json!({ "kind": "directory", "whole": is_whole }),
                Kind::Link(target) => json!({ "kind": "link", "target": to_json(target) }),
                Kind::File { size, modified, .. } => {
                    json!({ "kind": "file", "size": size, "modified": modified, "sha256": digest })
                }
            };
            (file["path"], file["mode"]) = (to_json(path), mode(kind).into());
            file
        });
        let sealed = manifest.sealed.map(|it| {
            json!({
                "request": it.request, "reply": it.reply, "time_ns": it.time,
                "quantum_ns": it.quantum, "clients": it.clients, "memory": it.memory,
            })
        });
        let rules = &manifest.rules;
        let all = json!({
            "version": vmpl_bundle::VERSION,
            "identity": hex::encode(head.identity.0),
            "debug": manifest.is_debug,
            "program": to_json(&manifest.program),
            "command": list(&manifest.arguments),
            "environment": list(&manifest.environment),
            "pass_env": manifest.pass_env,
            "signals": signal_names(manifest.signals),
            "owner": manifest.owner.map(hex::encode),
            "secrets": manifest.secrets,
            "encrypted": Value::from_iter(encrypted),
            "untrusted": Value::from_iter(untrusted),
            "sealed": sealed,
            "rules": {
                "connect": rules.connect.as_deref().map(ports),
                "listen": rules.bind.as_deref().map(ports),
                "udp": !rules.refuse_udp,
                "jit": !rules.refuse_jit,
                "tasks": rules.tasks,
                "memory": rules.memory,
                "filter_sha256": hex::encode(vmpl_crypto::sha256(&rules.filter)),
            },
            "policy": self.policy,
            "warnings": self.warnings(),
            "files": Value::from_iter(files),
        });
        // JSON lets some control characters stand as they are. They occur only in strings.
        let mut text = String::new();
        for c in format!("{all:#}\n").chars() {
            match c {
                ..='~' => text.push(c),
                _ => _ = write!(text, "{}", Escaped(c.encode_utf8(&mut [0; 4]))),
            }
        }
        text
    }

    /// A name, and its values.
    fn rows(&self) -> Vec<(&'static str, Vec<String>)> {
        let (head, manifest) = (&self.bundle.head, &self.bundle.head.manifest);
        let rules = &manifest.rules;
        let one = |text: &str| vec![text.to_owned()];
        let either = |is_so, yes, no| one(if is_so { yes } else { no });
        let time = |it| humantime::format_duration(Duration::from_nanos(it));
        let encrypted = manifest.encrypted.iter().map(|it| {
            let [path, from] = [&it.path, &it.from].map(quoted);
            format!("{path} from {from}, under {}", quoted(&it.key))
        });
        let untrusted = manifest.untrusted.iter();
        let untrusted =
            untrusted.map(|it| format!("{} from {}", quoted(&it.path), quoted(&it.from)));
        let sealed = manifest.sealed.iter().flat_map(|it| {
            let always = [
                format!("request {}", Size(it.request.into())),
                format!("reply {}", Size(it.reply.into())),
                format!("time {}", time(it.time)),
                format!("clients {}", it.clients),
            ];
            let quantum = it.quantum.map(|it| format!("quantum {}", time(it)));
            let memory = it.memory.map(|it| format!("memory {}", Size(it)));
            always.into_iter().chain(quantum).chain(memory)
        });
        let tcp = |list: &Option<Vec<_>>| list.as_deref().map_or(one("any port"), ports);
        let limit = |it: Option<String>| one(it.as_deref().unwrap_or("no limit"));
        let command = Vec::from_iter(manifest.arguments.iter().map(quoted));
        vec![
            ("identity", one(&hex::encode(head.identity.0))),
            ("warning", self.warnings()),
            ("debug", either(manifest.is_debug, "yes", "no")),
            ("program", one(&quoted(&manifest.program))),
            ("command", one(&command.join(" "))),
            ("env", manifest.environment.iter().map(quoted).collect()),
            ("pass_env", manifest.pass_env.iter().map(quoted).collect()),
            ("signals", signal_names(manifest.signals)),
            ("owner", manifest.owner.iter().map(hex::encode).collect()),
            ("secrets", manifest.secrets.iter().map(quoted).collect()),
            ("encrypted", encrypted.collect()),
            ("untrusted", untrusted.collect()),
            ("sealed", sealed.collect()),
            ("connect", tcp(&rules.connect)),
            ("listen", tcp(&rules.bind)),
            ("udp", either(rules.refuse_udp, "refused", "allowed")),
            ("jit", either(rules.refuse_jit, "refused", "allowed")),
            ("tasks", limit(rules.tasks.map(|it| it.to_string()))),
            ("memory", limit(rules.memory.map(|it| Size(it).to_string()))),
        ]
    }
}

impl Display for Review {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (name, values) in self.rows() {
            if values.is_empty() && name != "warning" {
                writeln!(f, "{name:10} none")?;
            }
            for (index, value) in values.iter().enumerate() {
                writeln!(f, "{:10} {value}", if index == 0 { name } else { "" })?;
            }
        }
        if let Some(policy) = &self.policy {
            writeln!(
                f,
                "\npolicy (the kernel enforces [syscalls] and the rows above; the rest is left to Linux)"
            )?;
            for line in policy.lines().filter(|it| !it.is_empty()) {
                writeln!(f, "  {}", vmpl_process::message::inert(line))?;
            }
        }
        writeln!(f, "\nfiles")?;
        for (Entry { path, kind }, digest) in self.files() {
            let (mode, path, digest) = (mode(kind), quoted(path), digest.unwrap_or_default());
            let (kind, size, more) = match kind {
                Kind::Directory { .. } => ("dir", String::new(), String::new()),
                Kind::File { size, .. } => ("file", size.to_string(), String::new()),
                Kind::Link(target) => ("link", String::new(), format!(" -> {}", quoted(target))),
            };
            writeln!(f, "  {kind:4} {mode} {size:>11} {digest:64} {path}{more}")?;
        }
        Ok(())
    }
}
