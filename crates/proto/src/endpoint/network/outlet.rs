//! Sends each packet that the engine builds on its way.

use std::net::IpAddr;
use std::time::Duration;

use super::{Egress, Network};
use crate::endpoint::framer::{Framer, Marking};
use crate::transport::{Outbox, Route, Series};
use crate::wire::Bth;

/// The sending side of a link that carries packets without Ethernet header or ICRC.
/// It lends its own buffers, so a payload is written once.
pub trait PacketOutbox: Outbox {
    /// Whether packets for this address, which may be one of our own, go this way.
    fn reaches(&self, destination: IpAddr, is_own: bool) -> bool;

    /// Whether a packet of this length may. One that may not is framed, and refused as a frame is.
    fn fits(&self, _route: &Route, _len: usize) -> bool {
        true
    }
}

impl Network {
    pub(in crate::endpoint) fn outlet<'a>(
        &'a mut self,
        now: Duration,
        direct: Option<&'a mut (dyn PacketOutbox + '_)>,
    ) -> Outlet<'a> {
        Outlet {
            network: self,
            direct: direct.map(|direct| direct as _),
            now,
            current: None,
            holding: None,
            reserved: (0, 0),
            sent_directly: 0,
            bytes_sent_directly: 0,
        }
    }
}

/// The engine's outbox for one run of packets.
pub(in crate::endpoint) struct Outlet<'a> {
    network: &'a mut Network,
    direct: Option<&'a mut dyn PacketOutbox>,
    now: Duration,
    /// The way of the newest packet, which the next most likely shares.
    current: Option<(IpAddr, Egress)>,
    holding: Option<(Route, Vec<u8>)>,
    /// The packets that are being built for `direct`, and their bytes.
    reserved: (u64, u64),
    pub sent_directly: u64,
    pub bytes_sent_directly: u64,
}

impl Outlet<'_> {
    #[inline]
    fn find_egress(&mut self, destination: IpAddr) -> Egress {
        let is_own = || self.network.is_own(destination);
        let egress = match (self.current, &self.direct) {
            (Some((peer, egress)), _) if peer == destination => egress,
            (_, Some(direct)) if direct.reaches(destination, is_own()) => Egress::Direct,
            _ => self.network.egress_to(self.now, destination),
        };
        self.current = Some((destination, egress));
        egress
    }
}

impl Outbox for Outlet<'_> {
    fn has_room(&self) -> bool {
        self.network.framer.has_room()
            && self.network.looped.len() < Framer::BATCH
            && self.direct.as_ref().is_none_or(|direct| direct.has_room())
    }

    fn reserve(&mut self, route: &Route, len: usize) -> &mut [u8] {
        let egress = self.find_egress(route.destination);
        if egress == Egress::Direct && self.direct.as_ref().is_some_and(|it| !it.fits(route, len)) {
            self.current = None;
            self.network.egress_to(self.now, route.destination);
            return self.network.framer.reserve(route, len);
        }
        match (egress, &mut self.direct) {
            (Egress::Direct, Some(direct)) => {
                self.reserved = (1, len as u64);
                match self.network.framer.marking {
                    // A copy of the route would make the next loads wait for the last payload's stores.
                    marking if marking == Marking::default() => direct.reserve(route, len),
                    marking => direct.reserve(&marking.of(route), len),
                }
            }
            (Egress::Hold, _) => &mut self.holding.insert((*route, vec![0; len])).1,
            _ => self.network.framer.reserve(route, len),
        }
    }

    fn reserve_series(&mut self, route: &Route, series: Series, mtu: usize) -> Option<&mut [u8]> {
        let (len, egress) = (Bth::LEN + mtu, self.find_egress(route.destination));
        if egress == Egress::Link {
            return self.network.framer.reserve_series(route, series, mtu);
        }
        let is_direct = egress == Egress::Direct;
        let direct =
            (self.direct.as_mut()).filter(|direct| is_direct && direct.fits(route, len))?;
        let payloads =
            direct.reserve_series(&self.network.framer.marking.of(route), series, mtu)?;
        let count = (payloads.len() / mtu) as u64;
        self.reserved = (count, count * len as u64);
        Some(payloads)
    }

    fn commit(&mut self) {
        let network = &mut *self.network;
        if let Some((route, packet)) = self.holding.take() {
            network.overflow += u64::from(!network.neighbours.hold(route, packet));
            return;
        }
        network.framer.commit();
        match (self.current, &mut self.direct) {
            (Some((_, Egress::Direct)), Some(direct)) => {
                direct.commit();
                self.sent_directly += self.reserved.0;
                self.bytes_sent_directly += self.reserved.1;
            }
            (Some((_, egress @ (Egress::Loop | Egress::LinkAndLoop))), _) => {
                if let Some(frame) = network.framer.frames.last_mut() {
                    network.looped.push(frame);
                }
                if egress == Egress::Loop {
                    network.framer.frames.pop();
                }
            }
            _ => {}
        }
    }

    fn cancel(&mut self) {
        self.holding = None;
        match (self.current, &mut self.direct) {
            (Some((_, Egress::Direct)), Some(direct)) => direct.cancel(),
            _ => self.network.framer.cancel(),
        }
    }
}
