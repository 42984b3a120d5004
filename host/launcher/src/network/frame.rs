//! Reads where a frame from the guest is going, and writes the answer that refuses it.
//!
//! The guest can send any bytes. A frame that the user-mode network might read differently from us
//! is not understood, and so never passed on.

use std::net::Ipv4Addr;

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{
    EtherType, Ethernet2Header, Icmpv4Type, IpNumber, Ipv4Header, PacketBuilder, TcpHeaderSlice,
};
use vmpl_wire::slirp::GATEWAY;

use super::rules::Service;

/// The unit of fragments. The first one holds the ports, and an ICMP error quotes as much.
const BLOCK: usize = 8;
const TIME_TO_LIVE: u8 = 64;

pub enum Frame<'a> {
    /// Goes no further than the user-mode network.
    Arp,
    Ip(Packet<'a>),
}

pub struct Packet<'a> {
    link: Ethernet2Header,
    header: Ipv4Header,
    payload: &'a [u8],
    pub service: Service,
}

impl<'a> Frame<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (link, rest) = Ethernet2Header::from_slice(bytes).ok()?;
        match link.ether_type {
            EtherType::ARP => Some(Self::Arp),
            EtherType::IPV4 => Packet::parse(link, rest).map(Self::Ip),
            _ => None,
        }
    }
}

impl<'a> Packet<'a> {
    fn parse(link: Ethernet2Header, bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = Ipv4Header::from_slice(bytes).ok()?;
        let payload = rest.get(..header.payload_len().ok()?.into())?;
        let offset = usize::from(header.fragment_offset.value()) * BLOCK;
        // Either could put other bytes in the place of the ports when fragments are joined: headers
        // that differ in length, or an offset that wraps around.
        if !header.options.is_empty() || offset + usize::from(header.total_len) > u16::MAX.into() {
            return None;
        }
        let port = || {
            let [_, _, high, low, ..] = *payload.first_chunk::<BLOCK>()?;
            Some(u16::from_be_bytes([high, low]))
        };
        let service = match header.protocol {
            IpNumber::TCP | IpNumber::UDP if offset > 0 => Service::Fragment,
            IpNumber::TCP => Service::Tcp(port()?),
            IpNumber::UDP => Service::Udp(port()?),
            IpNumber::ICMP => Service::Icmp,
            _ => return None,
        };
        Some(Self {
            link,
            header,
            payload,
            service,
        })
    }

    pub fn destination(&self) -> Ipv4Addr {
        self.header.destination.into()
    }

    /// The frame that makes the sender fail at once, if the packet is one that may be answered.
    pub fn refusal(&self) -> Option<Vec<u8>> {
        let Self { link, header, .. } = self;
        let to_many = self.destination().is_multicast() || self.destination().is_broadcast();
        if to_many || header.fragment_offset.value() > 0 {
            return None;
        }
        let from = |address| {
            let link = PacketBuilder::ethernet2(link.destination, link.source);
            link.ipv4(address, header.source, TIME_TO_LIVE)
        };
        let mut frame = Vec::new();
        let reason = match self.service {
            Service::Tcp(port) => {
                let tcp = TcpHeaderSlice::from_slice(self.payload).ok();
                let tcp = tcp.filter(|tcp| !tcp.rst())?;
                let sequence = tcp.acknowledgment_number();
                let reset = from(header.destination).tcp(port, tcp.source_port(), sequence, 0);
                let reset = reset.rst().ack(tcp.sequence_number().wrapping_add(1));
                return reset.write(&mut frame, &[]).ok().map(|()| frame);
            }
            Service::Udp(_) => DestUnreachableHeader::Port,
            _ => DestUnreachableHeader::FilterProhibited,
        };
        let quote = [&header.to_bytes()[..], self.payload.get(..BLOCK)?].concat();
        let error = from(GATEWAY.octets()).icmpv4(Icmpv4Type::DestinationUnreachable(reason));
        error.write(&mut frame, &quote).ok().map(|()| frame)
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;
    use vmpl_wire::slirp::GUEST;

    // Offsets in a frame.
    const ETHER_TYPE: usize = 12;
    const VERSION_AND_LENGTH: usize = 14;
    const TOTAL_LENGTH: usize = 16;
    const FRAGMENT: usize = 20;
    const PROTOCOL: usize = 23;

    pub fn datagram(to: Ipv4Addr, port: u16) -> Vec<u8> {
        let link = PacketBuilder::ethernet2([2; 6], [4; 6]);
        let udp = link.ipv4(GUEST.octets(), to.octets(), 64).udp(999, port);
        let mut frame = Vec::new();
        udp.write(&mut frame, &[0; 16]).unwrap();
        frame
    }

    fn service_with(offset: usize, bytes: &[u8]) -> Option<Service> {
        let mut frame = datagram(GATEWAY, 80);
        frame[offset..][..bytes.len()].copy_from_slice(bytes);
        match Frame::parse(&frame)? {
            Frame::Ip(packet) => Some(packet.service),
            Frame::Arp => panic!("taken for ARP"),
        }
    }

    #[test]
    fn the_first_fragment_is_judged_by_its_port() {
        assert_eq!(service_with(FRAGMENT, &[0x20, 0]), Some(Service::Udp(80)));
        assert_eq!(service_with(FRAGMENT, &[0x20, 1]), Some(Service::Fragment));
        assert_eq!(service_with(PROTOCOL, &[6]), Some(Service::Tcp(80)));
    }

    #[test]
    fn what_could_hide_its_destination_is_not_understood() {
        for (what, offset, bytes) in [
            ("IPv6", ETHER_TYPE, &[0x86, 0xdd][..]),
            ("a VLAN", ETHER_TYPE, &[0x81, 0]),
            ("another version", VERSION_AND_LENGTH, &[0x65]),
            ("options", VERSION_AND_LENGTH, &[0x46]),
            ("a short header", VERSION_AND_LENGTH, &[0x44]),
            ("ports beyond the end", TOTAL_LENGTH, &[0, 22]),
            ("an end beyond the frame", TOTAL_LENGTH, &[1, 0]),
            ("an offset that wraps", FRAGMENT, &[0x1f, 0xff]),
            ("a tunnel", PROTOCOL, &[4]),
        ] {
            assert_eq!(service_with(offset, bytes), None, "{what}");
        }
    }

    proptest! {
        #[test]
        fn damage_anywhere_is_survived(
            damage in prop::collection::vec((0..58usize, any::<u8>()), 0..6), size in 0..80usize,
        ) {
            let mut frame = datagram(GATEWAY, 80);
            damage.into_iter().for_each(|(at, byte)| frame[at] = byte);
            frame.resize(size, 0);
            if let Some(Frame::Ip(packet)) = Frame::parse(&frame) {
                prop_assert_eq!(&packet.destination().octets(), &frame[30..34]);
                prop_assert!(packet.refusal().is_none_or(|answer| answer[..6] == frame[6..12]));
            }
        }
    }
}
