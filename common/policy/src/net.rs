//! The `[net]` section.

use std::ops::RangeInclusive;

use crate::error::quote;
use crate::value::{Result, Value};

const FORMS: &str = r#""tcp:PORT", "tcp:PORT-PORT", "udp", "unix" or "any""#;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Net {
    pub connect: Endpoints,
    pub listen: Endpoints,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Endpoints {
    /// In `listen`, port 0 stands for one that Linux picks.
    pub tcp: Vec<RangeInclusive<u16>>,
    pub udp: bool,
    pub unix: bool,
    /// Everything, whatever the other fields say.
    pub any: bool,
}

impl Net {
    pub(crate) fn accepts(&self) -> bool {
        self.listen.any || self.listen.unix || !self.listen.tcp.is_empty()
    }

    fn either(&self, has: fn(&Endpoints) -> bool) -> bool {
        [&self.connect, &self.listen]
            .into_iter()
            .any(|list| list.any || has(list))
    }

    pub fn allows_udp(&self) -> bool {
        self.either(|list| list.udp)
    }

    pub(crate) fn allows_unix(&self) -> bool {
        self.either(|list| list.unix)
    }

    /// Whether a socket of another kind could do nothing that the lists forbid.
    pub fn allows_any_socket(&self) -> bool {
        self.connect.any && (self.listen.any || !self.accepts())
    }
}

impl Endpoints {
    /// As a policy writes them, without the quotes.
    pub fn entries(&self) -> impl Iterator<Item = String> {
        let ports = self
            .tcp
            .iter()
            .map(|ports| match ports.clone().into_inner() {
                (first, last) if first == last => format!("tcp:{first}"),
                (first, last) => format!("tcp:{first}-{last}"),
            });
        let words = [("udp", self.udp), ("unix", self.unix), ("any", self.any)];
        ports.chain(words.into_iter().filter(|w| w.1).map(|w| w.0.to_owned()))
    }
}

pub(crate) fn section(section: Value) -> Result<Net> {
    let [connect, listen] = section.table()?.fields("in [net]", ["connect", "listen"])?;
    Ok(Net {
        connect: endpoints(connect, 1)?,
        listen: endpoints(listen, 0)?,
    })
}

fn endpoints(list: Option<Value>, lowest_port: u16) -> Result<Endpoints> {
    let mut endpoints = Endpoints::default();
    let Some(list) = list else {
        return Ok(endpoints);
    };
    for item in list.list("a list like [\"tcp:443\", \"udp\"]")? {
        let written = item.string().ok_or_else(|| item.expected(FORMS))?;
        let text = written.trim().to_ascii_lowercase();
        let refuse = |why: &str| item.mistake(format!("{} {why}", quote(written)));
        let numeric = |c: char| c.is_ascii_digit() || matches!(c, '-' | ' ');
        match text.split_once(':').unwrap_or((&text, "")) {
            _ if text == "udp" => endpoints.udp = true,
            _ if text == "unix" => endpoints.unix = true,
            _ if text == "any" => endpoints.any = true,
            ("tcp", "" | "*") => return Err(refuse("needs ports; \"tcp:1-65535\" has all")),
            ("tcp", range) if range.chars().all(numeric) => {
                let range = ports(range).filter(|range| *range.start() >= lowest_port);
                let why = format!("needs a port from {lowest_port} to 65535, or two that rise");
                endpoints.tcp.push(range.ok_or_else(|| refuse(&why))?);
            }
            ("udp", _) => {
                return Err(refuse(
                    "cannot be enforced: only TCP's ports are judged; \"udp\" allows all of UDP",
                ));
            }
            ("unix", _) => {
                return Err(refuse(
                    "cannot be enforced: a socket's path is not judged; \"unix\" allows all",
                ));
            }
            _ if text.contains(['.', ':']) || text == "localhost" => {
                return Err(refuse(
                    "cannot be enforced: addresses and host names are not judged; \
                     \"tcp:PORT\" allows that port on every host",
                ));
            }
            _ => return Err(item.expected(FORMS)),
        }
    }
    Ok(endpoints)
}

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|ports| !ports.is_empty())
}
