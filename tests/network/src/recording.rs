//! The TCP segments that have crossed the line, and what can be counted from them.

use std::time::Instant;

use crate::Side;

const TCP: u8 = 6;
const SYN: u8 = 2;

/// One that carries data or a SYN. Mere acknowledgements hold nobody up.
pub struct Segment {
    pub from: Side,
    pub sent: Instant,
    pub arrived: Instant,
    pub data: Vec<u8>,
}

impl Segment {
    /// `packet` is IPv4, and is arriving now.
    pub(crate) fn parse(from: Side, sent: Instant, packet: &[u8]) -> Option<Self> {
        let tcp = packet.get(4 * usize::from(packet.first()? & 15)..)?;
        let data = tcp.get(4 * usize::from(tcp.get(12)? >> 4)..)?;
        let counts = *packet.get(9)? == TCP && (tcp.get(13)? & SYN != 0 || !data.is_empty());
        counts.then(|| Self {
            from,
            sent,
            arrived: Instant::now(),
            data: data.into(),
        })
    }
}

/// In the order of arrival.
#[derive(Default)]
pub struct Recording(pub(crate) Vec<Segment>);

impl Recording {
    pub fn segments(&self, from: Side) -> impl Iterator<Item = &Segment> {
        self.0.iter().filter(move |it| it.from == from)
    }

    /// All that `from` has sent, end to end.
    pub fn bytes(&self, from: Side) -> Vec<u8> {
        Vec::from_iter(self.segments(from).map(|it| &*it.data)).concat()
    }

    /// Half the length, rounded up, of the longest chain of segments in which each was sent after the one before
    /// it had arrived at its sender. So requests that travel together count once. Nobody can have waited for more
    /// round trips than this, but an answer counts also if nobody waited for it.
    pub fn round_trips(&self) -> u64 {
        // For each sender: when its segments arrived, and the longest chain that has ended by then.
        let mut chains: [Vec<(Instant, u64)>; 2] = Default::default();
        let longest = |chains: &[(Instant, u64)]| chains.last().map_or(0, |it| it.1);
        for segment in &self.0 {
            let (own, other) = (segment.from as usize, 1 - segment.from as usize);
            let known = chains[other].partition_point(|it| it.0 <= segment.sent);
            let length = longest(&chains[own]).max(longest(&chains[other][..known]) + 1);
            chains[own].push((segment.arrived, length));
        }
        longest(&chains[0]).max(longest(&chains[1])).div_ceil(2)
    }
}
