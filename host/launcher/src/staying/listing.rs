//! `vmpl guest list`.

use anyhow::Result;
use serde::Serialize;
use vmpl_policy::Size;
use vmpl_process::message::inert;

use super::registry::{Details, Registry};

#[derive(Serialize)]
struct Listing {
    version: u32,
    guests: Vec<Guest>,
}

#[derive(Serialize)]
struct Guest {
    name: String,
    state: &'static str,
    /// Why it has ended.
    cause: Option<String>,
    #[serde(flatten)]
    details: Details,
}

/// Returns the text to print. A guest that has ended is in it once, and is then cleaned up.
pub fn list(as_json: bool) -> Result<String> {
    let (registry, mut guests) = (Registry::open()?, Vec::new());
    for name in registry.names()? {
        let Some(entry) = registry.find(&name)? else {
            continue;
        };
        let (record, cause) = (entry.read(), (!entry.is_alive()).then(|| entry.cause()));
        let state = match (&cause, record.is_up) {
            (Some(_), _) => "ended",
            (None, true) => "running",
            (None, false) => "starting",
        };
        if cause.is_some() {
            entry.remove();
        }
        let (name, details) = (name.to_string(), record.details);
        guests.push(Guest {
            name,
            state,
            cause,
            details,
        });
    }
    Ok(match as_json {
        true => serde_json::to_string(&Listing { version: 1, guests })? + "\n",
        false => table(&guests),
    })
}

fn table(guests: &[Guest]) -> String {
    let heading = [
        "NAME",
        "STATE",
        "STARTED",
        "CPUS",
        "MEMORY",
        "PORTS",
        "DIRECTORY",
    ];
    let row = |Guest {
                   name,
                   state,
                   details,
                   ..
               }: &Guest| {
        let ports = Some(details.published.join(",")).filter(|it| !it.is_empty());
        [
            name.clone(),
            (*state).into(),
            details.started.clone(),
            details.cpus.to_string(),
            Size(details.memory_bytes).to_string(),
            ports.unwrap_or("-".into()),
            inert(&details.directory),
        ]
    };
    let rows = [heading.map(String::from)].into_iter();
    let rows = Vec::from_iter(rows.chain(guests.iter().map(row)));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let line = |row: &[String; 7]| {
        let cells = row.iter().enumerate();
        let cells = cells.map(|(column, cell)| format!("{cell:0$}  ", width(column)));
        format!("{}\n", String::from_iter(cells).trim_end())
    };
    let causes = guests.iter().filter_map(|guest| {
        let cause = inert(guest.cause.as_ref()?);
        Some(format!("\n{} has ended: {cause}\n", guest.name))
    });
    rows.iter().map(line).chain(causes).collect()
}
