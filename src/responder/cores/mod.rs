//! `--handshake`: plays the host of an FPGA core, on whatever carries its messages.

mod connections;
mod datagrams;
mod tcp;

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::time::Duration;

use super::host::Host;
use super::streams::Streams;
use crate::connect::handshake::cores::{Agreement, Dialogue, HandshakeSpec, Message, Offer, Step};
use crate::endpoint::Judged;
use crate::endpoint::events::Notice;
use crate::endpoint::stack::ClientId;
use crate::rules::Rule;
use crate::wire::{Bth, Envelope, Mac, Qpn};
use datagrams::{Pending, TIMEOUT};

#[derive(Debug)]
struct Session {
    peer: SocketAddrV4,
    client: Option<ClientId>,
    dialogue: Box<dyn Dialogue>,
    offer: Offer,
    pending: Option<Pending>,
    /// What its TCP client has yet to take.
    unsent: Vec<u8>,
    has_failed: bool,
}

/// The set-ups with the cores of one kind.
#[derive(Debug)]
pub struct Cores {
    pub spec: HandshakeSpec,
    /// For an address of the kernel's, with the interface's MAC. Otherwise we build the frames.
    pub socket: Option<(UdpSocket, Mac)>,
    /// Over UDP there is one at most.
    sessions: Vec<Session>,
    /// When we next try to speak first.
    begins: Option<Duration>,
    lacks_address: bool,
    /// Oldest first.
    connections: Vec<Agreement>,
}

fn ipv4(address: SocketAddr) -> Option<SocketAddrV4> {
    match address.ip().to_canonical() {
        IpAddr::V4(ip) => Some(SocketAddrV4::new(ip, address.port())),
        IpAddr::V6(_) => None,
    }
}

impl Cores {
    pub fn new(spec: HandshakeSpec) -> Cores {
        Cores {
            begins: Some(Duration::ZERO),
            spec,
            lacks_address: false,
            socket: None,
            sessions: Vec::new(),
            connections: Vec::new(),
        }
    }

    pub(super) fn poll_timeout(&self, host: &Host) -> Option<Duration> {
        let pending = self.sessions.iter().filter_map(|it| it.pending.as_ref());
        pending.map(|it| it.due(host)).chain(self.begins).min()
    }

    pub(super) fn handle_timeout(&mut self, now: Duration, host: &mut Host, streams: &mut Streams) {
        if self.begins.take_if(|time| *time <= now).is_some() {
            self.begin(now, host, streams);
        }
        for index in 0..self.sessions.len() {
            if (self.sessions[index].pending.as_ref()).is_some_and(|it| it.due(host) <= now) {
                self.repeat(index, now, host);
            }
        }
    }

    fn begin(&mut self, now: Duration, host: &mut Host, streams: &mut Streams) {
        let Some(core) = self.spec.ip else {
            return;
        };
        let Some(index) = self.open_session(SocketAddrV4::new(core, 0), None, host) else {
            // An interface that is down may get its address back.
            if !std::mem::replace(&mut self.lacks_address, true) {
                let message = format!("we have no IPv4 address from which to set up {core}");
                host.say(Notice::warning(message).with_fix("Give one with --ip."));
            }
            self.begins = Some(now + TIMEOUT);
            return;
        };
        let session = &mut self.sessions[index];
        let steps = session.dialogue.begin(core, &session.offer);
        self.take_steps(index, steps, now, host, streams);
    }

    /// The core may have been programmed anew, and then knows nothing of us.
    pub(super) fn start_again(&mut self, now: Duration) {
        if !self.spec.kind.is_tcp {
            self.sessions.clear();
            self.begins = Some(now);
        }
    }

    /// A packet for one of our queue pairs shows that the core has started.
    pub(super) fn note_packet(&mut self, judged: &Judged<'_>) {
        let is_for_ours = |_: &mut Pending| {
            let qpn = Bth::parse(judged.bytes).map(|bth| bth.dest_qpn);
            self.connections.iter().any(|it| it.host.qpn == qpn)
        };
        for session in &mut self.sessions {
            session.pending.take_if(is_for_ours);
        }
    }

    fn offer(&self, peer: Ipv4Addr, host: &mut Host) -> Option<Offer> {
        let network = &host.target.endpoint.network;
        let IpAddr::V4(address) = network.closest_address(peer.into())? else {
            return None;
        };
        let made_up = Envelope::between(peer.into(), address.into()).destination_mac;
        let (port, mac) = match &self.socket {
            Some((socket, mac)) => (socket.local_addr().ok()?.port(), *mac),
            None => (self.spec.kind.port, network.identity.mac.unwrap_or(made_up)),
        };
        let (roce_port, numbers) = (network.udp_port(), host.pick(Qpn::default()));
        Some(Offer {
            address,
            mac,
            port,
            roce_port,
            qpn: self.spec.qpn.unwrap_or(numbers.qpn),
            psn: self.spec.psn.unwrap_or(numbers.psn),
            rkey: self.spec.rkey.unwrap_or(numbers.rkey),
            va: (self.spec.va).unwrap_or(numbers.va & self.spec.kind.address_mask),
        })
    }

    fn open_session(
        &mut self,
        peer: SocketAddrV4,
        client: Option<ClientId>,
        host: &mut Host,
    ) -> Option<usize> {
        let offer = self.offer(*peer.ip(), host)?;
        self.sessions.push(Session {
            peer,
            client,
            dialogue: self.spec.dialogue(),
            offer,
            pending: None,
            unsent: Vec::new(),
            has_failed: false,
        });
        Some(self.sessions.len() - 1)
    }

    /// Says whether the message meant anything.
    fn receive(
        &mut self,
        index: usize,
        bytes: &[u8],
        now: Duration,
        host: &mut Host,
        streams: &mut Streams,
    ) -> bool {
        let Session {
            peer,
            dialogue,
            offer,
            ..
        } = &mut self.sessions[index];
        let (from, to) = (*peer, SocketAddrV4::new(offer.address, offer.port));
        let steps = dialogue.receive(&Message { from, to, bytes }, offer);
        let has_meaning = !steps.is_empty();
        self.take_steps(index, steps, now, host, streams);
        has_meaning
    }

    fn take_steps(
        &mut self,
        index: usize,
        steps: Vec<Step>,
        now: Duration,
        host: &mut Host,
        streams: &mut Streams,
    ) {
        for step in steps {
            let session = &mut self.sessions[index];
            let peer = *session.peer.ip();
            (session.pending).take_if(|_| !matches!(step, Step::Send(..)));
            match step {
                Step::Send(_, bytes) if session.client.is_some() => session.unsent.extend(bytes),
                Step::Send(port, bytes) => drop(self.send(index, port, &bytes, now, host)),
                Step::Repeat(port, bytes) => {
                    session.pending = Some(Pending::new(port, bytes, now));
                    self.repeat(index, now, host);
                }
                Step::Done => {
                    let title = self.spec.kind.title;
                    host.say(Notice::note(format!(
                        "the {title} core at {peer} is set up"
                    )));
                }
                Step::Connect(agreement) => {
                    let is_used = agreement.host.qpn == Some(session.offer.qpn);
                    self.connect(agreement, host, streams);
                    if is_used && let Some(offer) = self.offer(peer, host) {
                        self.sessions[index].offer = offer;
                    }
                }
                Step::Disconnect(qpn) => self.close(|it| it.host.qpn == Some(qpn), host, streams),
                Step::Fail(why) => {
                    session.has_failed = true;
                    host.say(self.failure(peer, &why));
                }
            }
        }
    }

    fn failure(&self, peer: Ipv4Addr, why: &str) -> Notice {
        let title = self.spec.kind.title;
        let message = format!("the {title} handshake with {peer} failed: {why}");
        Notice::broken(Rule::HandshakeFailed, message)
            .with_fix("Check the core's address, that its link is up and that it is out of reset.")
    }

    /// Tells the cores to stop. Their queue pairs stay, for the packets that are on their way.
    pub(super) fn stop(&mut self, now: Duration, host: &mut Host, streams: &mut Streams) {
        self.begins = None;
        for index in 0..self.sessions.len() {
            let session = &mut self.sessions[index];
            let (peer, steps) = (*session.peer.ip(), session.dialogue.end());
            if let Some(pending) = session.pending.take().filter(|it| it.is_overdue()) {
                host.say(self.failure(peer, &pending.silence()));
            }
            self.take_steps(index, steps, now, host, streams);
        }
        self.sessions.clear();
    }
}
