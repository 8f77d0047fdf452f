//! Between the processes of a host, packets go with no frame and no ICRC.

use std::net::IpAddr;

use softroce_proto::prefetch::prefetch;

use super::SharedLink;
use super::record::{COUNT_AT, Kind, PATH_LEN, Record, SERIES_HEAD_LEN, path_of, split_packet};
use super::ring::LONGEST_RECORD;
use super::router::Addressee;
use crate::endpoint::PacketOutbox;
use crate::link::{ETHERNET_HEADER_LEN, Link, MAX_FRAMING_LEN, Packets};
use crate::transport::{Outbox, Parts, Path, Route, Series};
use crate::wire::{Bth, Ip, Udp, icrc};

/// How many packets are built before the link is read again.
const BATCH: usize = 64;

/// Where the packet that is being built lies.
#[derive(Clone, Copy, Debug)]
enum Place {
    /// That of this slot, with so many packets.
    Ring(u8, usize),
    /// Its recipients are known only once it is built. It has this length and destination.
    Room(usize, IpAddr),
}

#[derive(Debug, Default)]
pub struct Building {
    place: Option<Place>,
    /// Never shortened, so that nothing is cleared for each packet.
    room: Vec<u8>,
    path: LastPath,
    /// Since the last were sent.
    count: usize,
}

/// That of the last packet, as it stands in a record.
#[derive(Debug, Default)]
struct LastPath(Option<(Route, [u8; PATH_LEN])>);

impl LastPath {
    #[inline]
    fn of(&mut self, route: &Route) -> &[u8; PATH_LEN] {
        self.0.take_if(|(last, _)| last != route);
        &self.0.get_or_insert_with(|| (*route, path_of(route))).1
    }
}

impl Packets for SharedLink {
    fn receive_packets(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(&Path, Parts<'_>),
    ) -> usize {
        self.inbox.take(Kind::Packet, budget, |[record, payloads]| {
            let Some((path, packet)) = split_packet(record).filter(|(path, packet)| {
                (self.router).takes(Addressee::of_packet(path.destination, packet))
            }) else {
                return 1;
            };
            let Some(bth) = Bth::parse(packet).filter(|_| !payloads.is_empty()) else {
                deliver(&path, Parts::whole(packet));
                return 1;
            };
            let count = u32::from(record[COUNT_AT]).max(1);
            let (series, mtu) = (
                Series { bth, count },
                payloads.len().div_ceil(count as usize),
            );
            for (index, rest) in (0..).zip(payloads.chunks(mtu)) {
                prefetch(
                    rest.as_ptr_range().end,
                    if index + 1 < count { mtu } else { 0 },
                );
                let head = &series.bth_at(index).to_bytes();
                deliver(&path, Parts { head, rest });
            }
            count as usize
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
        let (building, len) = (&mut self.building, PATH_LEN + len);
        let (slot, path) = (self.router.sole_recipient(route), building.path.of(route));
        let record = match slot
            .zip(slot.and_then(|it| self.router.siblings.reserve(it, Kind::Packet, len)))
        {
            Some((slot, record)) => {
                building.place = Some(Place::Ring(slot, 1));
                record
            }
            None => {
                building.place = Some(Place::Room(len, route.destination));
                building.room.resize(len.max(building.room.len()), 0);
                &mut building.room[..len]
            }
        };
        record[..PATH_LEN].copy_from_slice(path);
        &mut record[PATH_LEN..]
    }

    /// One long copy into the ring takes much less than several short ones, each of which waits for
    /// the other core.
    fn reserve_series(&mut self, route: &Route, series: Series, mtu: usize) -> Option<&mut [u8]> {
        let most = ((LONGEST_RECORD - SERIES_HEAD_LEN) / mtu).min(u8::MAX.into());
        let Series { bth, count } = series.up_to(most as u32);
        let (slot, len) = (
            self.router.sole_recipient(route)?,
            SERIES_HEAD_LEN + count as usize * mtu,
        );
        let record = self.router.siblings.reserve(slot, Kind::Series, len)?;
        self.building.place = Some(Place::Ring(slot, count as usize));
        record[..PATH_LEN].copy_from_slice(self.building.path.of(route));
        record[COUNT_AT] = count as u8;
        record[PATH_LEN..SERIES_HEAD_LEN].copy_from_slice(&bth.to_bytes());
        Some(&mut record[SERIES_HEAD_LEN..])
    }

    fn commit(&mut self) {
        let building = &mut self.building;
        match building.place.take() {
            None => {}
            Some(Place::Ring(slot, count)) => {
                self.router.siblings.commit(slot);
                building.count += count;
            }
            Some(Place::Room(len, destination)) => {
                let (kind, bytes) = (Kind::Packet, &building.room[..len]);
                let to = Addressee::of_packet(destination, &bytes[PATH_LEN..]);
                self.router.send(to, Record { kind, bytes });
                building.count += 1;
            }
        }
    }

    fn cancel(&mut self) {
        self.building.place = None;
    }
}
