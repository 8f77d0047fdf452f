//! Between frames and the engine: the checks on the way in, and the envelope on the way out.

use std::net::IpAddr;

use rustc_hash::FxHashMap;

use super::Batch;
use crate::rules::Violation;
use crate::rules::framing::{self, Arrival};
use crate::transport::{Outbox, Path, Route, Series};
use crate::wire::{Bth, Envelope, Ethernet, Frame, Mac, Malformed, Roce, Template, Vlans, icrc};

/// What the engine needs of a frame that passes the checks below the BTH.
#[inline]
pub fn unwrap<'a>(
    frame: &Frame<'a>,
    roce: &Roce<'a>,
    arrival: &Arrival,
) -> Result<(Path, &'a [u8]), Violation> {
    framing::apply(frame, roce, arrival)?;
    match roce.ip {
        Some(ip) if roce.covered().is_some() => {
            let path = Path {
                priority: frame.ethernet.map_or(0, |it| it.vlans.priority()),
                ..Path::new(&ip, roce.icrc())
            };
            Ok((path, roce.transport()))
        }
        _ => Err(Malformed::Cut.into()),
    }
}

/// How frames get to one IP address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hop {
    pub own_mac: Mac,
    /// That of the peer, of the router before it, or of a multicast group.
    pub next_mac: Mac,
    pub vlans: Vlans,
}

impl Hop {
    /// The way back to the sender of a unicast frame.
    pub fn back(ethernet: &Ethernet) -> Hop {
        Hop {
            own_mac: ethernet.destination,
            next_mac: ethernet.source,
            vlans: ethernet.vlans,
        }
    }
}

/// What the user has chosen for every packet but a CNP, whatever its queue pair or its peer has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marking {
    /// Its ECN bits are not used.
    pub traffic_class: Option<u8>,
    pub vlan_priority: Option<u8>,
}

impl Marking {
    /// A ConnectX's default, which keeps a CNP out of the queue whose congestion it reports.
    const CNP_PRIORITY: u8 = 6;

    /// The route as the user wants it, for a link that has no envelopes.
    pub(super) fn of(self, route: &Route) -> Route {
        let class = self.traffic_class.filter(|_| !route.is_cnp);
        Route {
            traffic_class: class.map_or(route.traffic_class, Envelope::with_ect_0),
            priority: self.vlan_priority.or(route.priority),
            ..*route
        }
    }

    fn apply(self, route: &Route, envelope: &mut Envelope) {
        let route = self.of(route);
        if let Some(priority) = route.priority {
            envelope.vlans = envelope.vlans.with_priority(priority);
        }
        if route.is_cnp && envelope.vlans != Vlans::NONE {
            envelope.vlans = envelope.vlans.with_priority(Self::CNP_PRIORITY);
        }
        envelope.traffic_class = route.traffic_class;
    }
}

/// The engine's outbox: it turns packets into frames, which wait here for the link.
#[derive(Debug)]
pub struct Framer {
    pub frames: Batch,
    pub marking: Marking,
    pub(super) udp_port: u16,
    hops: FxHashMap<IpAddr, Hop>,
    ip_id: u16,
    as_udp_socket: bool,
    /// For the newest frame. The next most likely goes the same way.
    template: Option<(Route, Marking, Template)>,
    /// The newest frame is not committed yet.
    is_unsealed: bool,
    /// A series that is not committed yet, with its MTU. Its payloads are in `payloads`.
    series: Option<(Series, usize)>,
    payloads: Vec<u8>,
}

impl Framer {
    /// How many frames are built before the link has taken any.
    pub const BATCH: usize = 64;
    /// A series saves work for each packet, and costs a second copy of its payload.
    const LARGEST_SERIES_MTU: usize = 1024;
    /// So that the second copy is from the nearest cache.
    const SERIES_LEN: usize = 16;

    pub fn new(udp_port: u16) -> Framer {
        Framer {
            frames: Batch::new(),
            marking: Marking::default(),
            udp_port,
            hops: FxHashMap::default(),
            ip_id: 0,
            as_udp_socket: false,
            template: None,
            is_unsealed: false,
            series: None,
            payloads: Vec::new(),
        }
    }

    /// Builds frames as the UDP link sends them, so that a recording is true and the ICRC is
    /// computed once.
    pub fn imitate_udp_socket(&mut self) {
        self.as_udp_socket = true;
    }

    /// A frame to an address without a hop gets made-up MACs, which suits a link in memory.
    pub fn set_hop(&mut self, to: IpAddr, hop: Hop) {
        if self.hops.insert(to, hop) != Some(hop) {
            self.template = None;
        }
    }

    pub fn hop(&self, to: IpAddr) -> Option<Hop> {
        self.hops.get(&to).copied()
    }

    pub fn retain_hops(&mut self, mut is_needed: impl FnMut(IpAddr) -> bool) {
        self.template = None;
        self.hops.retain(|to, _| is_needed(*to));
    }

    pub fn hop_count(&self) -> usize {
        self.hops.len()
    }

    #[cold]
    fn template_for(&self, route: &Route) -> Template {
        let mut envelope = Envelope {
            destination_port: self.udp_port,
            ..route.envelope()
        };
        if let Some(hop) = self.hop(route.destination) {
            (envelope.source_mac, envelope.destination_mac) = (hop.own_mac, hop.next_mac);
            envelope.vlans = hop.vlans;
        }
        self.marking.apply(route, &mut envelope);
        envelope.template()
    }

    #[inline]
    fn follow(&mut self, route: &Route) {
        match &mut self.template {
            Some((last, marking, _)) if last.has_way_of(route) && *marking == self.marking => {
                last.source_port = route.source_port;
            }
            _ => self.template = Some((*route, self.marking, self.template_for(route))),
        }
    }

    /// Adds a frame for the route that is followed, and returns the place of its packet.
    #[inline(always)]
    fn begin(&mut self, len: usize) -> &mut [u8] {
        let (route, _, template) = self.template.as_ref().expect("a route is followed");
        // As on a ConnectX: one counter for all queue pairs, and never zero.
        self.ip_id = self.ip_id.checked_add(1).unwrap_or(1);
        let (ip_id, source_port) = match self.as_udp_socket {
            true => (0, self.udp_port),
            false => (self.ip_id, route.source_port),
        };
        let frame = (self.frames).push_blank(template.bth_offset() + len + icrc::LEN);
        template.begin(frame, ip_id, source_port);
        &mut frame[template.bth_offset()..][..len]
    }

    /// Gives the newest frames their ICRCs.
    #[inline(always)]
    fn seal(&mut self, count: usize) {
        if let Some((.., template)) = &self.template {
            (self.frames).change_newest(count, |frame| template.write_icrc(frame));
        }
    }

    fn commit_series(&mut self, series: Series, mtu: usize) {
        let payloads = std::mem::take(&mut self.payloads);
        for (index, payload) in (0..series.count).zip(payloads.chunks(mtu)) {
            let (bth, place) = self.begin(Bth::LEN + mtu).split_at_mut(Bth::LEN);
            bth.copy_from_slice(&series.bth_at(index).to_bytes());
            place.copy_from_slice(payload);
        }
        self.payloads = payloads;
        // Afterwards, since a load waits for stores of another width that are still under way.
        self.seal(series.count as usize);
    }
}

impl Outbox for Framer {
    fn has_room(&self) -> bool {
        self.frames.len() < Self::BATCH
    }

    fn reserve(&mut self, route: &Route, len: usize) -> &mut [u8] {
        self.follow(route);
        self.is_unsealed = true;
        self.begin(len)
    }

    fn reserve_series(&mut self, route: &Route, series: Series, mtu: usize) -> Option<&mut [u8]> {
        let room = Self::BATCH.saturating_sub(self.frames.len());
        if mtu > Self::LARGEST_SERIES_MTU || room == 0 {
            return None;
        }
        self.follow(route);
        let series = series.up_to(room.min(Self::SERIES_LEN) as u32);
        self.series = Some((series, mtu));
        (self.payloads).resize(Self::SERIES_LEN * Self::LARGEST_SERIES_MTU, 0);
        Some(&mut self.payloads[..series.count as usize * mtu])
    }

    fn commit(&mut self) {
        if std::mem::take(&mut self.is_unsealed) {
            self.seal(1);
        } else if let Some((series, mtu)) = self.series.take() {
            self.commit_series(series, mtu);
        }
    }

    fn cancel(&mut self) {
        self.series = None;
        if std::mem::take(&mut self.is_unsealed) {
            self.frames.pop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::Address;
    use crate::wire::{Opcode, Psn, Qpn, ROCE_PORT};

    #[test]
    fn a_series_makes_the_frames_of_its_packets() {
        let ends = [[198, 18, 0, 2].into(), [0xfd; 16].into()];
        for (end, mtu) in ends.into_iter().zip([1024, 256]) {
            let route = Route::new(&Address::new(end, end), Qpn::new(7), 0xc123);
            let mut bth = Bth::new(Opcode::WRITE_MIDDLE, route.dest_qpn, Psn::new(Psn::MAX));
            bth.ack_req = true;
            let [mut whole, mut single] = [0, 1].map(|_| Framer::new(ROCE_PORT));
            // The last but one finds too little room, and the last none.
            for (count, taken) in [(3, 3), (16, 16), (17, 16), (99, 16), (16, 13), (2, 0)] {
                let series = Series { bth, count };
                let payloads = (whole.reserve_series(&route, series, mtu)).unwrap_or_default();
                assert_eq!(payloads.len(), taken * mtu);
                for (index, payload) in (0..).zip(payloads.chunks_mut(mtu)) {
                    payload.fill(index as u8);
                    let packet = [&series.bth_at(index).to_bytes(), &*payload].concat();
                    (single.reserve(&route, packet.len())).copy_from_slice(&packet);
                    single.commit();
                }
                whole.commit();
            }
            assert!(whole.frames.iter().eq(single.frames.iter()));
        }
    }
}
