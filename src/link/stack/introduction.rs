//! Tells smoltcp where a peer is, in the only way it can be told: by an ARP request or a neighbour
//! solicitation in the peer's name. These frames never reach the wire.

use crate::wire::Mac;
use etherparse::{ArpEthIpv4Packet, ArpOperation, Icmpv6Type, PacketBuilder};
use std::net::IpAddr;

const SOURCE_MAC_OPTION: [u8; 2] = [1, 1];

/// `None` if the two addresses are of different families.
pub fn frame(peer: (IpAddr, Mac), own: (IpAddr, Mac)) -> Option<Vec<u8>> {
    let (peer_mac, own_mac) = (peer.1.0, own.1.0);
    let ethernet = PacketBuilder::ethernet2(peer_mac, own_mac);
    let mut frame = Vec::new();
    let written = match (peer.0, own.0) {
        (IpAddr::V4(peer), IpAddr::V4(own)) => {
            let request = ArpEthIpv4Packet {
                operation: ArpOperation::REQUEST,
                sender_mac: peer_mac,
                sender_ipv4: peer.octets(),
                target_mac: own_mac,
                target_ipv4: own.octets(),
            };
            ethernet.arp(request.into()).write(&mut frame)
        }
        (IpAddr::V6(peer), IpAddr::V6(own)) => {
            let body = [&own.octets()[..], &SOURCE_MAC_OPTION, &peer_mac].concat();
            let ip = ethernet.ipv6(peer.octets(), own.octets(), u8::MAX);
            let solicitation = ip.icmpv6(Icmpv6Type::NeighborSolicitation);
            solicitation.write(&mut frame, &body)
        }
        _ => return None,
    };
    written.ok().map(|()| frame)
}
