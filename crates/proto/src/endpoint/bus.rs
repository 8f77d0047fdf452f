//! A simulator's bus, whose frames may lack the lower headers.

use std::borrow::Cow;
use std::net::IpAddr;

use crate::wire::{Envelope, Frame, Mac, Start};

/// Without the FCS.
const MIN_ETHERNET_LEN: usize = 60;

/// Turns a bus's frames into Ethernet frames and back.
#[derive(Clone, Debug)]
pub struct LowerHeaders {
    start: Start,
    /// What a packet from the design is taken to have come in.
    envelope: Envelope,
}

impl LowerHeaders {
    /// Where a simulation that has no IP header is taken to be: the design, and we.
    pub const UNADDRESSED: [[u8; 4]; 2] = [[192, 0, 2, 1], [192, 0, 2, 2]];

    /// Frames that start at the BTH have no ICRC. `own` is our address, if we have one.
    pub fn new(start: Start, own: Option<IpAddr>, udp_port: u16) -> LowerHeaders {
        let [design, unaddressed] = Self::UNADDRESSED.map(IpAddr::from);
        let envelope = Envelope {
            ip_id: 0,
            destination_port: udp_port,
            ..Envelope::between(design, own.filter(IpAddr::is_ipv4).unwrap_or(unaddressed))
        };
        LowerHeaders { start, envelope }
    }

    /// Frames from the design are for this MAC.
    pub fn to_mac(mut self, mac: Mac) -> LowerHeaders {
        self.envelope.destination_mac = mac;
        self
    }

    /// The MAC that is made up for a design that has none.
    pub fn made_up_mac(&self) -> Option<Mac> {
        (self.start != Start::Ethernet).then_some(self.envelope.source_mac)
    }

    /// The Ethernet frame for what the design sent.
    pub fn add(&mut self, bytes: &[u8]) -> Vec<u8> {
        let envelope = &mut self.envelope;
        envelope.ip_id = envelope.ip_id.wrapping_add(1);
        match self.start {
            Start::Ethernet => bytes.to_vec(),
            // What is longer fits no datagram, and breaks the path MTU all the same.
            Start::Bth => envelope.frame(&bytes[..bytes.len().min(1 << 15)]),
            Start::Ip | Start::Grh => {
                let is_ipv6 = bytes.first().is_some_and(|byte| byte >> 4 == 6);
                let ether_type: u16 = if is_ipv6 { 0x86dd } else { 0x0800 };
                let (to, from) = (envelope.destination_mac.0, envelope.source_mac.0);
                [&to[..], &from, &ether_type.to_be_bytes(), bytes].concat()
            }
        }
    }

    /// What the design gets of a frame of ours. `None` if the bus cannot carry it.
    pub fn remove<'a>(&mut self, whole: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        if self.start == Start::Ethernet {
            // On a wire the NIC pads, and a design's MAC may drop what is shorter.
            let mut frame = Cow::from(whole);
            if whole.len() < MIN_ETHERNET_LEN {
                frame.to_mut().resize(MIN_ETHERNET_LEN, 0);
            }
            return Some(frame);
        }
        let frame = Frame::parse(whole, Start::Ethernet, self.envelope.destination_port);
        let ip = frame.ip?;
        if self.start != Start::Bth {
            return Some(whole[ip.offset..].into());
        }
        let packet = frame.roce()?.transport();
        // The response comes from where the request went.
        (self.envelope.source, self.envelope.destination) = (ip.destination, ip.source);
        Some(packet.into())
    }
}
