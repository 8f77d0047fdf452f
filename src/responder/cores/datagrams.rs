//! Set-ups over UDP: through a socket of the kernel's, or in frames that we build.

use std::net::SocketAddrV4;
use std::time::Duration;

use etherparse::PacketBuilder;

use super::{Cores, Host, Session, Streams, ipv4};
use crate::connect::handshake::cores::Message;
use crate::diagnose::counted;
use crate::endpoint::Batch;
use crate::endpoint::events::Notice;
use crate::endpoint::framer::Hop;
use crate::link::{Interface, Problem, udp_socket_on};
use crate::wire::{Content, Envelope, Frame, Mac, Vlans};

/// The first wait for a reply, and how often it doubles.
pub const TIMEOUT: Duration = Duration::from_millis(250);
const DOUBLINGS: u32 = 3;
/// After so many tries we say that there is no reply, and go on trying.
const TRIES_BEFORE_WARNING: u32 = 5;

/// A message that is sent until something comes of it.
#[derive(Debug)]
pub struct Pending {
    port: u16,
    bytes: Vec<u8>,
    tries: u32,
    sent: Duration,
    /// We have asked for the core's MAC, and send as soon as we have it.
    awaits_mac: bool,
}

impl Pending {
    pub fn new(port: u16, bytes: Vec<u8>, now: Duration) -> Pending {
        Pending {
            port,
            bytes,
            tries: 0,
            sent: now,
            awaits_mac: false,
        }
    }

    pub fn is_overdue(&self) -> bool {
        self.tries > 1
    }

    pub fn due(&self, host: &Host) -> Duration {
        let timeout = host.target.endpoint.pace().scale(TIMEOUT);
        let factor = self
            .tries
            .checked_sub(1)
            .map_or(0, |it| 1 << it.min(DOUBLINGS));
        self.sent + timeout * factor
    }

    pub fn silence(&self) -> String {
        let tries = self.tries.into();
        match self.awaits_mac {
            true => format!("no reply to {}", counted(tries, "ARP request")),
            false => {
                let sent = counted(tries, "datagram");
                format!("nothing came of {sent} to UDP port {}", self.port)
            }
        }
    }
}

impl Cores {
    /// For an address of the kernel's. Where we speak first, any port will do.
    pub(in crate::responder) fn open_socket(
        &mut self,
        interface: &Interface,
    ) -> Result<(), Problem> {
        if !self.spec.kind.is_tcp {
            let port = self.spec.ip.map_or(self.spec.kind.port, |_| 0);
            self.socket = Some((udp_socket_on(&interface.name, port)?, interface.mac));
        }
        Ok(())
    }

    /// Takes a frame that is not RoCE. Says whether it was for the handshake.
    pub(in crate::responder) fn take_frame(
        &mut self,
        frame: &Frame<'_>,
        host: &mut Host,
        streams: &mut Streams,
    ) -> bool {
        let now = host.target.endpoint.events.clock();
        let network = &mut host.target.endpoint.network;
        for session in &mut self.sessions {
            let has_mac = network.framer.hop((*session.peer.ip()).into()).is_some();
            if let Some(pending) = (session.pending.as_mut()).filter(|it| it.awaits_mac && has_mac)
            {
                pending.tries = 0;
            }
        }
        let (Content::Udp(_), Some(Message { from, to, bytes }), Some(ethernet), None) = (
            frame.content,
            Message::in_frame(frame),
            frame.ethernet,
            &self.socket,
        ) else {
            return false;
        };
        let is_for_us = network.is_own((*to.ip()).into()) || ethernet.destination == Mac::BROADCAST;
        if !is_for_us || to.port() != self.spec.kind.port {
            return false;
        }
        network.learn(now, (*from.ip()).into(), Hop::back(&ethernet));
        self.take_datagram(from, bytes, now, host, streams);
        true
    }

    pub(in crate::responder) fn serve_socket(
        &mut self,
        now: Duration,
        host: &mut Host,
        streams: &mut Streams,
    ) {
        let mut buffer = [0; 2048];
        // A flood must not hold up the data path.
        for _ in 0..64 {
            let Some(Ok((len, from))) = self.socket.as_ref().map(|it| it.0.recv_from(&mut buffer))
            else {
                return;
            };
            if let Some(from) = ipv4(from) {
                self.take_datagram(from, &buffer[..len], now, host, streams);
            }
        }
    }

    fn take_datagram(
        &mut self,
        from: SocketAddrV4,
        bytes: &[u8],
        now: Duration,
        host: &mut Host,
        streams: &mut Streams,
    ) {
        let is_newcomer = self.sessions.is_empty() && self.spec.ip.is_none();
        let may_open = !self.spec.kind.is_tcp && !from.ip().is_unspecified();
        if is_newcomer && may_open && host.admits((*from.ip()).into()) {
            self.open_session(from, None, host);
        }
        let is_theirs = |it: &Session| it.peer.ip() == from.ip() && it.client.is_none();
        if self.sessions.first().is_some_and(is_theirs) {
            self.sessions[0].peer = from;
            if !self.receive(0, bytes, now, host, streams) && is_newcomer {
                self.sessions.clear();
            }
        }
    }

    pub(super) fn repeat(&mut self, index: usize, now: Duration, host: &mut Host) {
        let Some(mut pending) = self.sessions[index].pending.take() else {
            return;
        };
        if pending.tries == TRIES_BEFORE_WARNING {
            let (peer, why) = (self.sessions[index].peer.ip(), pending.silence());
            host.say(Notice::warning(format!("{peer}: {why}; we go on trying")));
        }
        pending.awaits_mac = !self.send(index, pending.port, &pending.bytes, now, host);
        pending.sent = now;
        pending.tries = pending.tries.saturating_add(1);
        self.sessions[index].pending = Some(pending);
    }

    /// Sends a datagram. Without the core's MAC it asks for that, and says so by `false`.
    pub(super) fn send(
        &self,
        index: usize,
        port: u16,
        bytes: &[u8],
        now: Duration,
        host: &mut Host,
    ) -> bool {
        let (peer, offer) = (*self.sessions[index].peer.ip(), &self.sessions[index].offer);
        if let Some((socket, _)) = &self.socket {
            // It is as good as lost, which the silence shows.
            socket.send_to(bytes, (peer, port)).ok();
            return true;
        }
        let network = &mut host.target.endpoint.network;
        let hop = network.framer.hop(peer.into());
        if let Some(stack) = network.stack().filter(|_| hop.is_none()) {
            let mut question = Batch::new();
            stack.ask_for(
                peer.into(),
                offer.address.into(),
                Vlans::NONE,
                &mut question,
            );
            (question.iter()).for_each(|frame| network.framer.frames.push(frame));
            network.prepare(now, peer.into());
            return false;
        }
        let made_up = Envelope::between(offer.address.into(), peer.into()).destination_mac;
        let builder =
            PacketBuilder::ethernet2(offer.mac.0, hop.map_or(made_up, |it| it.next_mac).0)
                .ipv4(offer.address.octets(), peer.octets(), 64)
                .udp(offer.port, port);
        network.framer.frames.push_with(|frames| {
            let after_macs = frames.len() + 12;
            builder
                .write(frames, bytes)
                .expect("a handshake's message fits a datagram");
            let vlans = hop.map_or(Vlans::NONE, |it| it.vlans);
            let tags = vlans.as_slice().iter().flat_map(|it| [it.tpid, it.tci]);
            frames.splice(after_macs..after_macs, tags.flat_map(u16::to_be_bytes));
        });
        true
    }
}
