//! Between the processes of a host, packets go with no frame and no ICRC.

use std::net::IpAddr;

use super::SharedLink;
use super::record::{Kind, PATH_LEN, Record, split_packet, write_path};
use super::router::Addressee;
use crate::endpoint::PacketOutbox;
use crate::link::{ETHERNET_HEADER_LEN, Link, MAX_FRAMING_LEN, Packets};
use crate::transport::{Outbox, Path, Route};
use crate::wire::{Ip, Udp, icrc};

/// How many packets are built before the link is read again.
const BATCH: usize = 64;

/// The packet that is being built. Its ring is known only once it has its BTH.
#[derive(Debug, Default)]
pub struct Building {
    /// Never shortened, so that nothing is cleared for each packet.
    room: Vec<u8>,
    len: usize,
    destination: Option<IpAddr>,
    /// Since the last were sent.
    count: usize,
}

impl Packets for SharedLink {
    fn receive_packets(&mut self, budget: usize, deliver: &mut dyn FnMut(&Path, &[u8])) -> usize {
        self.inbox.take(Kind::Packet, budget, |record| {
            if let Some((path, packet)) = split_packet(record)
                && (self.router).takes(Addressee::of_packet(path.destination, packet))
            {
                deliver(&path, packet);
            }
        })
    }

    fn send_packets(&mut self) -> usize {
        self.router.siblings.flush();
        std::mem::take(&mut self.building.count)
    }
}

impl PacketOutbox for SharedLink {
    fn reaches(&self, _: IpAddr, is_own: bool) -> bool {
        is_own
    }

    fn fits(&self, route: &Route, len: usize) -> bool {
        let headers = Ip::plain_header_len(route.destination.is_ipv4()) + Udp::LEN + icrc::LEN;
        ETHERNET_HEADER_LEN + headers + len <= self.mtu() + MAX_FRAMING_LEN
    }
}

impl Outbox for SharedLink {
    fn has_room(&self) -> bool {
        self.building.count < BATCH && self.router.siblings.has_room()
    }

    fn reserve(&mut self, route: &Route, len: usize) -> &mut [u8] {
        let building = &mut self.building;
        (building.len, building.destination) = (PATH_LEN + len, Some(route.destination));
        if building.room.len() < building.len {
            building.room.resize(building.len, 0);
        }
        let (path, packet) = building.room[..building.len].split_at_mut(PATH_LEN);
        write_path(route, path);
        packet
    }

    fn commit(&mut self) {
        let building = &mut self.building;
        if let Some(destination) = building.destination.take() {
            let (kind, bytes) = (Kind::Packet, &building.room[..building.len]);
            let to = Addressee::of_packet(destination, &bytes[PATH_LEN..]);
            self.router.send(to, Record { kind, bytes });
            building.count += 1;
        }
    }

    fn cancel(&mut self) {
        self.building.destination = None;
    }
}
