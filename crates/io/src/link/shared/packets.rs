//! Between the processes of a host, packets go with no frame and no ICRC.

use std::net::IpAddr;

use super::SharedLink;
use super::record::{Kind, PATH_LEN, Record, path_of, split_packet};
use super::router::Addressee;
use crate::endpoint::PacketOutbox;
use crate::link::{ETHERNET_HEADER_LEN, Link, MAX_FRAMING_LEN, Packets};
use crate::transport::{Outbox, Path, Route};
use crate::wire::{Ip, Udp, icrc};

/// How many packets are built before the link is read again.
const BATCH: usize = 64;

/// Where the packet that is being built lies.
#[derive(Clone, Copy, Debug)]
enum Place {
    Ring(u8),
    /// Its recipients are known only once it is built. It has this length and destination.
    Room(usize, IpAddr),
}

#[derive(Debug, Default)]
pub struct Building {
    place: Option<Place>,
    /// Never shortened, so that nothing is cleared for each packet.
    room: Vec<u8>,
    /// That of the last packet, as it stands in a record.
    path: Option<(Route, [u8; PATH_LEN])>,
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
        let (
            Building {
                place, room, path, ..
            },
            len,
        ) = (&mut self.building, PATH_LEN + len);
        path.take_if(|(last, _)| last != route);
        let (_, path) = path.get_or_insert_with(|| (*route, path_of(route)));
        let slot = self.router.sole_recipient(route);
        let record = match slot
            .zip(slot.and_then(|it| self.router.siblings.reserve(it, Kind::Packet, len)))
        {
            Some((slot, record)) => {
                *place = Some(Place::Ring(slot));
                record
            }
            None => {
                *place = Some(Place::Room(len, route.destination));
                room.resize(len.max(room.len()), 0);
                &mut room[..len]
            }
        };
        record[..PATH_LEN].copy_from_slice(path);
        &mut record[PATH_LEN..]
    }

    fn commit(&mut self) {
        let building = &mut self.building;
        match building.place.take() {
            None => return,
            Some(Place::Ring(slot)) => self.router.siblings.commit(slot),
            Some(Place::Room(len, destination)) => {
                let (kind, bytes) = (Kind::Packet, &building.room[..len]);
                let to = Addressee::of_packet(destination, &bytes[PATH_LEN..]);
                self.router.send(to, Record { kind, bytes });
            }
        }
        building.count += 1;
    }

    fn cancel(&mut self) {
        self.building.place = None;
    }
}
