//! Our addresses, and the way to each peer: over the link, back to ourselves, or into a queue
//! until the next hop is known.

use std::net::IpAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::framer::{Framer, Hop};
use super::neighbours::{Neighbours, Unreachable};
use super::setup::Identity;
use super::stack::OwnStack;
use super::{Batch, Received};
use crate::pace::Pace;
use crate::transport::{Outbox, Path};
use crate::wire::{Content, Envelope, Frame, Mac, Vlans};

mod outlet;
mod search;

pub use outlet::PacketOutbox;

/// How many next hops are remembered. They are learned again from the next request.
const MAX_HOPS: usize = 1 << 17;

/// What kind of link it is, and so where next hops come from.
#[derive(Debug)]
pub enum Medium {
    /// Ethernet with the kernel's addresses. The runtime asks the kernel for next hops.
    Kernel,
    /// Ethernet with addresses of our own.
    Own { stack: Box<OwnStack>, vlans: Vlans },
    /// UDP sockets: the kernel finds the way.
    Udp,
    /// Only this host is reached.
    Local,
    /// All frames reach one peer. Until its MAC is known, one is made up.
    PointToPoint { peer: Option<Mac> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Egress {
    Link,
    Direct,
    Loop,
    /// To a group that we are in.
    LinkAndLoop,
    Hold,
}

/// The endpoint's place in the network.
#[derive(Debug)]
pub struct Network {
    pub framer: Framer,
    pub identity: Identity,
    /// The multicast groups that we are in, with how many queue pairs are in each.
    pub groups: FxHashMap<IpAddr, usize>,
    /// Set if other processes share the link: it then brings our own frames back.
    pub slot: Option<u8>,
    /// A response goes back the way its request came, whatever the kernel's routes say.
    pub is_responder: bool,
    /// The next hop to every peer, for hardware that answers no ARP.
    pub peer_mac: Option<Mac>,
    medium: Medium,
    /// The tags of a stack that is lent.
    lent_with: Vlans,
    neighbours: Neighbours,
    /// Frames from us to us.
    looped: Batch,
    spare: Batch,
    /// The newest hop to be learned, which the next frame most likely repeats.
    learned: Option<(IpAddr, Hop)>,
    /// When our own IP stack has something to do.
    stack_due: Option<Duration>,
    /// Packets that found the queue of held ones full, since the last report.
    overflow: u64,
    /// Packets that were given up, and why.
    unsent: Vec<(Unreachable, u64)>,
    /// The IPv4 ID of the last frame that was made up for a packet.
    made_up_id: u16,
}

impl Network {
    pub(super) fn new(udp_port: u16) -> Network {
        Network {
            framer: Framer::new(udp_port),
            identity: Identity::default(),
            groups: FxHashMap::default(),
            slot: None,
            is_responder: false,
            peer_mac: None,
            medium: Medium::PointToPoint { peer: None },
            lent_with: Vlans::NONE,
            neighbours: Neighbours::default(),
            looped: Batch::new(),
            spare: Batch::new(),
            learned: None,
            stack_due: None,
            overflow: 0,
            unsent: Vec::new(),
            made_up_id: 0,
        }
    }

    /// The UDP port of RoCE.
    #[inline]
    pub fn udp_port(&self) -> u16 {
        self.framer.udp_port
    }

    /// Set once, before the first packet.
    pub fn set_medium(&mut self, medium: Medium) {
        if matches!(medium, Medium::Udp) {
            self.framer.imitate_udp_socket();
        }
        self.medium = medium;
    }

    pub(super) fn set_pace(&mut self, pace: Pace) {
        self.neighbours.pace = pace;
    }

    pub(super) fn pace(&self) -> Pace {
        self.neighbours.pace
    }

    /// What it was set to.
    pub fn medium(&self) -> &Medium {
        &self.medium
    }

    /// Our own IP stack, if we have addresses of our own.
    pub fn stack(&self) -> Option<&OwnStack> {
        match &self.medium {
            Medium::Own { stack, .. } => Some(stack),
            _ => None,
        }
    }

    /// Sends what that stack has written.
    fn poll_stack(&mut self, now: Duration) {
        if let Medium::Own { stack, .. } = &mut self.medium {
            stack.poll(now, &mut self.framer.frames);
            self.stack_due = stack.poll_delay(now).map(|delay| now + delay);
        }
    }

    /// Takes that stack out, for one who serves it and needs the whole endpoint meanwhile.
    /// [`Self::take_back_stack`] must follow before the next frame.
    pub fn lend_stack(&mut self) -> Option<Box<OwnStack>> {
        match std::mem::replace(&mut self.medium, Medium::Kernel) {
            Medium::Own { stack, vlans } => {
                self.lent_with = vlans;
                Some(stack)
            }
            other => {
                self.medium = other;
                None
            }
        }
    }

    /// Sends what it has written.
    pub fn take_back_stack(&mut self, now: Duration, stack: Box<OwnStack>) {
        let vlans = self.lent_with;
        self.medium = Medium::Own { stack, vlans };
        self.poll_stack(now);
    }

    /// Whether it is one of our addresses.
    #[inline]
    pub fn is_own(&self, address: IpAddr) -> bool {
        self.identity.addresses.contains(&address)
    }

    /// Hops that have the old MAC are forgotten.
    pub fn set_mac(&mut self, mac: Mac) {
        if self.identity.mac.replace(mac) != Some(mac) {
            self.forget_hops(|_| false);
        }
    }

    /// The address of ours that has most in common with the peer's.
    pub fn closest_address(&self, peer: IpAddr) -> Option<IpAddr> {
        let distance = |own: &IpAddr| match (own, peer) {
            (IpAddr::V4(own), IpAddr::V4(peer)) => {
                Some((false, u128::from(own.to_bits() ^ peer.to_bits())))
            }
            (IpAddr::V6(own), IpAddr::V6(peer)) => {
                let is_link_scope =
                    peer.is_unicast_link_local() || peer.segments()[0] & 0xff0f == 0xff02;
                Some((
                    own.is_unicast_link_local() != is_link_scope,
                    own.to_bits() ^ peer.to_bits(),
                ))
            }
            _ => None,
        };
        let candidates = self
            .identity
            .addresses
            .iter()
            .filter_map(|own| Some((distance(own)?, *own)));
        candidates.min().map(|(_, own)| own)
    }

    /// Whether a RoCE frame is ours to judge, or somebody else's on the same wire.
    #[inline]
    pub(super) fn is_for_us(&self, frame: &Frame<'_>, is_looped: bool) -> bool {
        let (Some(ethernet), Some(ip), Some(mac)) = (&frame.ethernet, &frame.ip, self.identity.mac)
        else {
            return true;
        };
        if ip.destination.is_multicast() && !self.is_responder {
            // The kernel's copy of our own send would be the second.
            let is_echo = !is_looped && self.slot.is_none() && self.is_own(ip.source);
            return self.groups.contains_key(&ip.destination) && !is_echo;
        }
        ethernet.destination == mac || self.identity.answers_to(ip.destination)
    }

    /// ARP, neighbour discovery, ping and TCP. Says whether the frame was for our own stack.
    pub(super) fn give_to_stack(
        &mut self,
        now: Duration,
        frame: &Frame<'_>,
        received: &Received<'_>,
    ) -> bool {
        let Medium::Own { stack, .. } = &mut self.medium else {
            return false;
        };
        let is_ours = stack.receive(
            frame,
            received.checksum_offloaded,
            now,
            &mut self.framer.frames,
        );
        self.stack_due = stack.poll_delay(now).map(|delay| now + delay);
        if let (true, Content::Arp(arp), Some(ethernet)) = (is_ours, frame.content, frame.ethernet)
        {
            let hop = Hop {
                own_mac: self.own_mac(),
                next_mac: arp.mac.unwrap_or(ethernet.source),
                vlans: ethernet.vlans,
            };
            self.learn(
                now,
                if arp.is_request {
                    arp.asker
                } else {
                    arp.wanted
                },
                hop,
            );
        }
        is_ours
    }

    /// The frame in which a packet would have come.
    pub(super) fn frame_of(&mut self, path: &Path, packet: &[u8]) -> Vec<u8> {
        /// What is longer fits no datagram, and breaks the path MTU all the same.
        const LONGEST: usize = 1 << 15;
        self.made_up_id = self.made_up_id.wrapping_add(1);
        let mut envelope = Envelope {
            ip_id: self.made_up_id,
            source_port: path.source_port,
            destination_port: self.udp_port(),
            traffic_class: path.traffic_class,
            hop_limit: path.hop_limit,
            flow_label: path.flow_label,
            ..Envelope::between(path.source, path.destination)
        };
        envelope.vlans = envelope.vlans.with_priority(path.priority);
        envelope.destination_mac = match self.identity.mac {
            _ if path.destination.is_multicast() => Mac::of_group(path.destination),
            mac => mac.unwrap_or(envelope.destination_mac),
        };
        envelope.source_mac = match self.medium {
            Medium::PointToPoint { peer: Some(peer) } => peer,
            _ if self.is_own(path.source) => self.own_mac(),
            _ => envelope.source_mac,
        };
        envelope.frame(&packet[..packet.len().min(LONGEST)])
    }

    pub(super) fn take_looped(&mut self) -> Batch {
        std::mem::replace(&mut self.looped, std::mem::take(&mut self.spare))
    }

    pub(super) fn recycle_looped(&mut self, mut frames: Batch) {
        frames.clear();
        self.spare = frames;
    }

    pub(super) fn poll_timeout(&self) -> Option<Duration> {
        (!self.looped.is_empty())
            .then_some(Duration::ZERO)
            .or(self.stack_due)
    }

    pub(super) fn handle_timeout(&mut self, now: Duration) {
        if self.stack_due.is_some_and(|due| due <= now) {
            self.poll_stack(now);
        }
    }

    pub(super) fn holds_packets(&self) -> bool {
        !self.looped.is_empty() || self.neighbours.holds_packets()
    }

    fn own_mac(&self) -> Mac {
        self.identity.mac.unwrap_or(Mac::ZERO)
    }

    fn set_hop(&mut self, to: IpAddr, next_mac: Mac) {
        let vlans = match self.medium {
            Medium::Own { vlans, .. } => vlans,
            _ => Vlans::NONE,
        };
        let own_mac = self.own_mac();
        self.learned = None;
        self.framer.set_hop(
            to,
            Hop {
                own_mac,
                next_mac,
                vlans,
            },
        );
    }

    fn forget_hops(&mut self, is_needed: impl FnMut(IpAddr) -> bool) {
        self.learned = None;
        self.framer.retain_hops(is_needed);
    }

    /// Takes note of the way that a frame from `peer` came.
    #[inline]
    pub fn learn(&mut self, now: Duration, peer: IpAddr, back: Hop) {
        if self.learned != Some((peer, back)) {
            self.learn_anew(now, peer, back);
            self.learned = Some((peer, back));
        }
    }

    fn learn_anew(&mut self, now: Duration, peer: IpAddr, mut back: Hop) {
        match self.medium {
            _ if self.is_responder => self.neighbours.end_search(peer),
            _ if back.next_mac.is_multicast() => return,
            Medium::Kernel if !self.neighbours.touch(now, peer).is_routed => {}
            Medium::Own { .. } => self.neighbours.found(now, peer),
            _ => return,
        }
        back.own_mac = self.identity.mac.unwrap_or(back.own_mac);
        if self.framer.hop_count() >= MAX_HOPS {
            self.forget_hops(|_| false);
        }
        self.framer.set_hop(peer, back);
        self.send_held(peer);
    }

    fn send_held(&mut self, peer: IpAddr) {
        for (route, packet) in self.neighbours.release(peer) {
            (self.framer.reserve(&route, packet.len())).copy_from_slice(&packet);
            self.framer.commit();
        }
    }

    /// Finds the way, or starts the search for it.
    fn egress_to(&mut self, now: Duration, peer: IpAddr) -> Egress {
        let (next_mac, egress) = match self.medium {
            _ if self.is_responder && self.framer.hop(peer).is_some() => return Egress::Link,
            Medium::PointToPoint { peer: None } => return Egress::Link,
            _ if self.slot.is_some() && self.is_own(peer) => (self.own_mac(), Egress::Link),
            _ if self.slot.is_none() && self.groups.contains_key(&peer) => {
                (Mac::of_group(peer), Egress::LinkAndLoop)
            }
            _ if peer.is_multicast() => (Mac::of_group(peer), Egress::Link),
            _ if self.is_own(peer) => (self.own_mac(), Egress::Loop),
            Medium::PointToPoint { peer: Some(mac) } => (mac, Egress::Link),
            Medium::Local => {
                self.neighbours.touch(now, peer).problem = Some(Unreachable {
                    message: format!(
                        "{peer} is not an address of this host, and without --iface the device reaches no other"
                    ),
                    fix: None,
                    is_silent: false,
                });
                return Egress::Hold;
            }
            Medium::Udp => {
                // The kernel finds the way. We only look in order to name a silent neighbour.
                if !peer.is_loopback() {
                    self.neighbours.want(now, peer, true);
                }
                (self.own_mac(), Egress::Link)
            }
            Medium::Kernel | Medium::Own { .. } if let Some(mac) = self.peer_mac => {
                (mac, Egress::Link)
            }
            Medium::Kernel | Medium::Own { .. } => {
                let has_hop = self.framer.hop(peer).is_some();
                self.neighbours.want(now, peer, has_hop);
                return if has_hop { Egress::Link } else { Egress::Hold };
            }
        };
        self.neighbours.touch(now, peer);
        self.set_hop(peer, next_mac);
        egress
    }
}
