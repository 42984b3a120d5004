//! The resolver's side of DNS: the program's queries, our replies, and `/etc/resolv.conf`.

use std::net::{IpAddr, Ipv4Addr};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

pub const PORT: u16 = 53;
/// For how long an answer holds.
pub const SECONDS_TO_LIVE: u32 = 30;
/// With the longest name, so many fit the 512 bytes beyond which a client would need TCP.
const MAX_ANSWERS: usize = 8;
/// libc asks no more.
const MAX_SERVERS: usize = 3;

pub struct Settings {
    /// Every server that a program may ask.
    pub servers: Vec<IpAddr>,
    /// What a program appends to a name that it has not found.
    pub search: Vec<String>,
}

impl Settings {
    pub fn read() -> Self {
        let path = crate::tree::locate("/etc/resolv.conf".as_ref());
        let bytes = path
            .and_then(|it| std::fs::read(it).ok())
            .unwrap_or_default();
        Self::parse(&String::from_utf8_lossy(&bytes))
    }

    fn parse(text: &str) -> Self {
        let values = |keys: &'static [&str]| {
            let lines = text.lines().map(str::split_whitespace);
            lines.filter_map(|mut words| keys.contains(&words.next()?).then_some(words))
        };
        let servers =
            values(&["nameserver"]).filter_map(|mut it| it.next()?.split('%').next()?.parse().ok());
        let servers = servers.map(|it: IpAddr| vmpl_policy::real_address(it));
        let mut servers = Vec::from_iter(servers.take(MAX_SERVERS));
        // Where a program asks if the file names nobody, or the policy does not let it read the file.
        if !servers.contains(&Ipv4Addr::LOCALHOST.into()) {
            servers.push(Ipv4Addr::LOCALHOST.into());
        }
        let search = values(&["search", "domain"]).flatten();
        let search = search.map(|it| it.trim_end_matches('.').to_ascii_lowercase());
        Self {
            servers,
            search: search.collect(),
        }
    }

    /// What `name` may have been before a domain was appended to it.
    pub fn stems<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.search
            .iter()
            .filter_map(|domain| name.strip_suffix(domain.as_str())?.strip_suffix('.'))
    }
}

pub struct Query {
    id: u16,
    question: Question<'static>,
}

impl Query {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let packet = Packet::parse(bytes)
            .ok()
            .filter(|it| !it.has_flags(PacketFlag::RESPONSE))?;
        let id = packet.id();
        let [question] = packet.questions.try_into().ok()?;
        Some(Self {
            id,
            question: Question::into_owned(question),
        })
    }

    /// In lower case and printable, so that only a name that a policy can list is equal to one.
    pub fn name(&self) -> String {
        let label = |it: &[u8]| {
            it.to_ascii_lowercase()
                .escape_ascii()
                .to_string()
                .replace('.', r"\.")
        };
        Vec::from_iter(self.question.qname.as_bytes().map(label)).join(".")
    }

    pub fn reply(&self, code: RCODE, addresses: &[IpAddr]) -> Vec<u8> {
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        *reply.rcode_mut() = code;
        let data = addresses
            .iter()
            .filter_map(|&address| match (address, self.question.qtype) {
                (IpAddr::V4(it), QTYPE::TYPE(TYPE::A)) => Some(RData::A(it.into())),
                (IpAddr::V6(it), QTYPE::TYPE(TYPE::AAAA)) => Some(RData::AAAA(it.into())),
                _ => None,
            });
        let name = &self.question.qname;
        let record = |data| ResourceRecord::new(name.clone(), CLASS::IN, SECONDS_TO_LIVE, data);
        reply.answers = data.take(MAX_ANSWERS).map(record).collect();
        reply.questions.push(self.question.clone());
        reply.build_bytes_vec_compressed().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(labels: &[&[u8]], kind: u8) -> Vec<u8> {
        let labels = labels
            .iter()
            .flat_map(|it| [&[it.len() as u8], *it].concat());
        let header = [0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        header
            .into_iter()
            .chain(labels)
            .chain([0, 0, kind, 0, 1])
            .collect()
    }

    #[test]
    fn a_name_cannot_pass_for_another_or_drive_a_terminal() {
        let name = |labels| Query::parse(&query(labels, 1)).unwrap().name();
        assert_eq!(name(&[b"DB", b"example"]), "db.example");
        assert_eq!(name(&[b"db.example"]), r"db\.example");
        assert_eq!(name(&[b"\x1b\n\xff"]), r"\x1b\n\xff");
    }

    #[test]
    fn the_longest_reply_needs_no_tcp() {
        let labels: [&[u8]; 4] = [&[b'a'; 63], &[b'b'; 63], &[b'c'; 63], &[b'd'; 61]];
        let many = Vec::from_iter((1..99).map(|n| IpAddr::from([n; 16])));
        let reply = |kind| {
            Query::parse(&query(&labels, kind))
                .unwrap()
                .reply(RCODE::NoError, &many)
        };
        let answers = |bytes: &[u8]| Packet::parse(bytes).unwrap().answers.len();
        assert!(reply(28).len() <= 512);
        assert_eq!((answers(&reply(28)), answers(&reply(1))), (MAX_ANSWERS, 0));
    }

    #[test]
    fn the_default_server_is_always_among_them() {
        let settings = Settings::parse(
            "#nameserver 1.1.1.1\r\nnameserver fe80::1%eth0\r\nsearch A.example. b\n",
        );
        assert_eq!(format!("{:?}", settings.servers), "[fe80::1, 127.0.0.1]");
        assert_eq!(Vec::from_iter(settings.stems("db.a.example")), ["db"]);
    }

    proptest::proptest! {
        #[test]
        fn no_query_makes_it_panic(changes: Vec<(usize, u8)>, cut: usize) {
            let mut bytes = query(&[b"db", b"example"], 1);
            let size = bytes.len();
            changes.iter().take(4).for_each(|&(at, byte)| bytes[at % size] = byte);
            for bytes in [&bytes[..], &bytes[..cut % size]] {
                if let Some(query) = Query::parse(bytes) {
                    assert!(query.name().bytes().all(|it| it == b' ' || it.is_ascii_graphic()));
                    assert_eq!(query.reply(RCODE::NameError, &[])[..2], bytes[..2]);
                }
            }
        }
    }
}
