//! Which process of a host a packet is for.

use std::net::IpAddr;
use std::sync::Arc;

use super::record::Record;
use super::share::{REST, Share};
use super::siblings::Siblings;
use crate::endpoint::management::destination_qpn;
use crate::transport::Route;
use crate::wire::cm::{Mad, Message, ServiceId};
use crate::wire::{Frame, Packet, Qpn};

/// Whom a packet is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressee {
    /// By its QPN.
    Slot(u8),
    /// A CM message, by the comm ID of its recipient.
    Connection(u8),
    /// A CM request.
    Port(ServiceId),
    Everyone,
    Nobody,
}

impl Addressee {
    #[inline(always)]
    pub fn of_frame(frame: &Frame<'_>) -> Addressee {
        let roce = frame.roce().filter(|roce| roce.packet().is_ok());
        match roce.zip(frame.ip) {
            _ if crate::link::is_pause(frame) => Addressee::Everyone,
            Some((roce, ip)) => Addressee::of_packet(ip.destination, roce.transport()),
            None => Addressee::Nobody,
        }
    }

    #[inline]
    pub fn of_packet(destination: IpAddr, packet: &[u8]) -> Addressee {
        match destination_qpn(packet) {
            _ if destination.is_multicast() => Addressee::Everyone,
            Some(Qpn::MANAGEMENT) => Addressee::of_message(packet),
            Some(qpn) => Addressee::Slot(qpn.slot()),
            None => Addressee::Nobody,
        }
    }

    fn of_message(packet: &[u8]) -> Addressee {
        let mad = Packet::parse(packet).ok();
        match mad.and_then(|it| Some(Mad::parse(it.payload).ok()?.message)) {
            Some(Message::Req(request)) => Addressee::Port(request.service),
            Some(Message::SidrReq(request)) => Addressee::Port(request.service),
            // A peer that gives up before it has our ID.
            Some(message) if message.ids().1.0 == 0 => Addressee::Everyone,
            Some(message) => Addressee::Connection(message.ids().1.0.to_be_bytes()[0]),
            None => Addressee::Nobody,
        }
    }
}

#[derive(Debug)]
pub struct Router {
    pub share: Arc<Share>,
    pub siblings: Siblings,
}

impl Router {
    /// Of a frame that every process is given.
    #[inline]
    pub fn is_ours(&mut self, to: Addressee) -> bool {
        to == Addressee::Slot(self.share.slot()) || self.is_ours_otherwise(to)
    }

    fn is_ours_otherwise(&mut self, to: Addressee) -> bool {
        let is_for_another = match to {
            Addressee::Everyone => return true,
            Addressee::Connection(slot) if slot == self.share.slot() => {
                return true;
            }
            Addressee::Port(service) if self.share.holds(service) => return true,
            Addressee::Slot(slot) => self.siblings.find(slot) || self.siblings.has_ever_had(slot),
            Addressee::Connection(slot) => self.siblings.find(slot) && self.siblings.renew(slot),
            Addressee::Port(service) => self.share.is_claimed(service),
            Addressee::Nobody => false,
        };
        !is_for_another && self.siblings.are_we_first()
    }

    /// Queues a record that only we have for the others whom it may concern, and says whether it
    /// may concern us. We ourselves report one for a queue pair that nobody has.
    pub fn pass_on(&mut self, to: Addressee, record: Record<'_>) -> bool {
        match to {
            Addressee::Slot(slot) if slot != self.share.slot() && self.siblings.find(slot) => {
                self.siblings.add(slot, record);
                return false;
            }
            // The last packets of a connection come after its other end has gone.
            Addressee::Slot(slot) if slot != self.share.slot() => {
                let has_ended = self.siblings.has_ever_had(slot);
                let is_for_rest = !has_ended && !self.is_rest() && self.siblings.has(REST);
                if is_for_rest {
                    self.siblings.add(REST, record);
                }
                return !has_ended && !is_for_rest;
            }
            Addressee::Nobody if !self.is_rest() && self.siblings.has(REST) => {
                self.siblings.add(REST, record);
                return false;
            }
            Addressee::Slot(_) | Addressee::Nobody => return true,
            // Its listener may have started so lately that its greeting is still unread.
            Addressee::Port(_) => self.siblings.look_for_new(),
            _ => {}
        }
        self.siblings.add_for_others(record);
        true
    }

    pub fn is_rest(&self) -> bool {
        self.share.slot() == REST
    }

    /// Queues a record of ours for this host. A responder does not talk to itself, so what it sends
    /// to a QPN of no other process is for one that was given that QPN by hand.
    pub fn send(&mut self, to: Addressee, record: Record<'_>) {
        let is_unclaimed = self.pass_on(to, record);
        let taker = match (self.is_rest(), to) {
            (false, _) => Some(self.share.slot()),
            (true, Addressee::Slot(_)) => self.siblings.others().next(),
            (true, _) => None,
        };
        if let Some(slot) = taker.filter(|_| is_unclaimed) {
            self.siblings.add(slot, record);
        }
    }

    /// The process that [`Self::send`] would give such a packet to, where its route alone tells.
    #[inline]
    pub fn sole_recipient(&self, route: &Route) -> Option<u8> {
        let slot = route.dest_qpn.slot();
        let is_plain = route.dest_qpn != Qpn::MANAGEMENT && !route.destination.is_multicast();
        let is_to_self = slot == self.share.slot();
        (is_plain && self.siblings.has(slot) && !(is_to_self && self.is_rest())).then_some(slot)
    }

    /// Of a record that was passed on to us.
    pub fn takes(&mut self, to: Addressee) -> bool {
        matches!(to, Addressee::Slot(_) | Addressee::Nobody) || self.is_ours(to)
    }
}
