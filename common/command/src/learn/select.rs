//! Chooses what a policy gains from a run: few entries, which fit the next run too, wherever it is.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use toml_edit::Table;
use vmpl_policy::{Endpoints, Policy};
use vmpl_wire::learned::{Entry, Finding, Guest, Key};

use super::calls;
use super::paths::{self, Places};

const OTHER_SOCKETS: &str = "the program also asked for a socket that is not TCP, UDP or Unix. \
    Only \"any\" in `connect` allows that, and it was not added";

#[derive(Default)]
pub struct Additions {
    pub entries: Vec<Entry>,
    /// For `[[syscalls.rule]]`.
    pub rules: Vec<Table>,
    /// Each tells the user of something that the run used and the policy does not get.
    pub notes: Vec<String>,
}

/// `policy` lies in `policy_directory`, and the run started in `directory`.
pub fn select(
    policy: &Policy,
    findings: Vec<Finding>,
    policy_directory: &Path,
    directory: &Path,
) -> Additions {
    let (mut guest, mut calls) = (Guest::default(), BTreeSet::new());
    let (mut uses, mut files, mut endpoints) = (Vec::new(), Vec::new(), BTreeMap::new());
    for finding in findings {
        match finding {
            Finding::Guest(found) => guest = found,
            Finding::File(used) => uses.push(used),
            Finding::Program(_) | Finding::Named(_) => {}
            Finding::Lacks(entry) => match entry.key {
                Key::Allow => _ = calls.insert(entry.text),
                Key::Connect | Key::Listen => {
                    let place = (entry.key, entry.text.clone());
                    endpoints.entry(place).or_insert(entry);
                }
                _ => files.push(entry),
            },
        }
    }
    let mut new = Additions::default();
    if let Some(old) = &policy.files {
        let places = Places::new(guest, policy_directory, directory);
        paths::select(old, &uses, &files, &places, &mut new);
    }
    let has_outputs = new.entries.iter().any(|it| it.key == Key::Create);
    calls::select(policy, &calls, has_outputs, &mut new);
    for entry in endpoints.into_values().filter(|it| lacks(policy, it)) {
        match entry.text.as_str() {
            "any" => new.notes.push(OTHER_SOCKETS.to_owned()),
            _ => new.entries.push(entry),
        }
    }
    new
}

fn lacks(policy: &Policy, endpoint: &Entry) -> bool {
    let text = endpoint.text.as_str();
    let has = |endpoints: &Endpoints| endpoints.any || endpoints.entries().any(|it| it == text);
    policy.net.as_ref().is_some_and(|net| match endpoint.key {
        Key::Listen => !has(&net.listen),
        _ => !has(&net.connect),
    })
}
