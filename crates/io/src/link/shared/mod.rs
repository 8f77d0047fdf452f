//! A link that several processes use under the same addresses, and on which they reach each other.

mod mesh;
mod share;
mod siblings;
mod steering;
#[cfg(test)]
mod tests;
mod will;

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, io};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{self, RecvFlags};

pub use mesh::{Mesh, Tag};
use share::REST;
pub use share::{Claim, Share};
use siblings::{LONGEST_DATAGRAM, Siblings, records};
use steering::{Probe, Steering};
pub use will::{Executor, Will};

use super::{Batch, Filter, Link, LinkEvent, PacketLink, Problem, Received, UdpLink, check_fits};
use crate::wire::cm::{Mad, Message, ServiceId};
use crate::wire::{Frame, Mac, Mtu, Qpn, ROCE_PORT, Start};

/// Room for the probes of a new link, however many processes there are.
const FIRST_BUDGET: usize = 1024;

/// The way to other hosts.
#[derive(Debug)]
pub enum Uplink {
    None,
    /// Every process is given every frame.
    Packet(Box<PacketLink>),
    /// The kernel gives a datagram for one of these addresses to one process. That is the right one
    /// if it is known, and otherwise one that passes it on.
    Udp(Box<UdpLink>, Vec<IpAddr>),
}

impl Uplink {
    fn get(&self) -> Option<&dyn Link> {
        match self {
            Uplink::None => None,
            Uplink::Packet(link) => Some(&**link),
            Uplink::Udp(link, _) => Some(&**link),
        }
    }

    fn get_mut(&mut self) -> Option<&mut dyn Link> {
        match self {
            Uplink::None => None,
            Uplink::Packet(link) => Some(&mut **link),
            Uplink::Udp(link, _) => Some(&mut **link),
        }
    }

    /// Whether a frame that we send stays on this host.
    fn is_local(&self, frame: &[u8]) -> bool {
        match self {
            Uplink::None => true,
            Uplink::Packet(link) => frame.starts_with(&link.mac().0),
            Uplink::Udp(_, own) => parse(frame)
                .ip
                .is_some_and(|ip| own.contains(&ip.destination)),
        }
    }
}

/// Whom a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Addressee {
    /// By its QPN.
    Slot(u8),
    /// A CM message, by the comm ID of its recipient.
    Connection(u8),
    /// A CM request.
    Port(ServiceId),
    Everyone,
    Nobody,
}

fn parse(frame: &[u8]) -> Frame<'_> {
    Frame::parse(frame, Start::Ethernet, ROCE_PORT)
}

fn is_for_group(frame: &[u8]) -> bool {
    frame.first().is_some_and(|byte| byte & 1 == 1)
}

fn addressee(frame: &Frame<'_>) -> Addressee {
    if super::is_pause(frame) {
        return Addressee::Everyone;
    }
    let Some(packet) = frame.roce().and_then(|roce| roce.packet().ok()) else {
        return Addressee::Nobody;
    };
    match packet.headers.bth.dest_qpn {
        _ if frame.ip.is_some_and(|ip| ip.destination.is_multicast()) => Addressee::Everyone,
        Qpn::MANAGEMENT => match Mad::parse(packet.payload).map(|mad| mad.message) {
            Ok(Message::Req(request)) => Addressee::Port(request.service),
            Ok(Message::SidrReq(request)) => Addressee::Port(request.service),
            // A peer that gives up before it has our ID.
            Ok(message) if message.ids().1.0 == 0 => Addressee::Everyone,
            Ok(message) => Addressee::Connection(message.ids().1.0.to_be_bytes()[0]),
            Err(_) => Addressee::Nobody,
        },
        qpn => Addressee::Slot(qpn.slot()),
    }
}

/// One process's end of a link that several use.
pub struct SharedLink {
    /// With a UDP uplink that other processes have too.
    steering: Option<Steering>,
    uplink: Uplink,
    router: Router,
    datagram: Box<[u8]>,
    /// For the frames of a mixed batch that go to the uplink.
    outward: Batch,
    /// A responder that is alone reads its inbox only when told to, since that costs a system call.
    may_have_mail: bool,
}

#[derive(Debug)]
struct Router {
    share: Arc<Share>,
    siblings: Siblings,
}

impl Router {
    /// Of a frame that every process is given.
    fn is_ours(&mut self, to: Addressee) -> bool {
        let is_for_another = match to {
            Addressee::Everyone => return true,
            Addressee::Slot(slot) | Addressee::Connection(slot) if slot == self.share.slot() => {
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

    /// Queues a frame that only we have for the others whom it may concern, and says whether it
    /// may concern us. We ourselves report one for a queue pair that nobody has.
    fn pass_on(&mut self, to: Addressee, frame: &[u8]) -> bool {
        match to {
            Addressee::Slot(slot) if slot != self.share.slot() && self.siblings.find(slot) => {
                self.siblings.add(slot, frame);
                return false;
            }
            // The last packets of a connection come after its other end has gone.
            Addressee::Slot(slot) if slot != self.share.slot() => {
                let has_ended = self.siblings.has_ever_had(slot);
                let is_for_rest = !has_ended && !self.is_rest() && self.siblings.has(REST);
                if is_for_rest {
                    self.siblings.add(REST, frame);
                }
                return !has_ended && !is_for_rest;
            }
            Addressee::Nobody if !self.is_rest() && self.siblings.has(REST) => {
                self.siblings.add(REST, frame);
                return false;
            }
            Addressee::Slot(_) | Addressee::Nobody => return true,
            // Its listener may have started so lately that its greeting is still unread.
            Addressee::Port(_) => self.siblings.look_for_new(),
            _ => {}
        }
        self.siblings.add_for_others(frame);
        true
    }

    fn is_rest(&self) -> bool {
        self.share.slot() == REST
    }

    /// Queues a frame of ours for this host. A responder does not talk to itself, so what it sends
    /// to a QPN of no other process is for one that was given that QPN by hand.
    fn send(&mut self, to: Addressee, frame: &[u8]) {
        let is_unclaimed = self.pass_on(to, frame);
        let taker = match (self.is_rest(), to) {
            (false, _) => Some(self.share.slot()),
            (true, Addressee::Slot(_)) => self.siblings.others().next(),
            (true, _) => None,
        };
        if let Some(slot) = taker.filter(|_| is_unclaimed) {
            self.siblings.add(slot, frame);
        }
    }

    /// Of a frame that was passed on to us.
    fn takes(&mut self, to: Addressee) -> bool {
        matches!(to, Addressee::Slot(_) | Addressee::Nobody) || self.is_ours(to)
    }
}

impl SharedLink {
    pub fn new(share: Arc<Share>, mut uplink: Uplink) -> io::Result<SharedLink> {
        let steering = match &mut uplink {
            // On the local device only the responder has sockets.
            Uplink::Udp(link, _) if !share.is_local() => {
                Some(Steering::new(Arc::clone(&share), link)?)
            }
            _ => None,
        };
        let ready = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for fd in uplink
            .get()
            .and_then(Link::fd)
            .into_iter()
            .chain([share.inbox.as_fd()])
            .chain(steering.as_ref().map(|steering| steering.timer.as_fd()))
        {
            epoll::add(&ready, fd, EventData::new_u64(0), EventFlags::IN)?;
        }
        let mut link = SharedLink {
            steering,
            uplink,
            router: Router {
                siblings: Siblings::greet(Arc::clone(&share), ready),
                share,
            },
            datagram: vec![0; LONGEST_DATAGRAM].into(),
            outward: Batch::new(),
            may_have_mail: true,
        };
        // Our probes have come back by now. Nothing else can be for us yet.
        if link.steering.is_some() {
            link.receive_from_uplink(FIRST_BUDGET, &mut |_| ())?;
            link.router.siblings.flush();
        }
        Ok(link)
    }

    fn receive_local(&mut self, budget: usize, deliver: &mut dyn FnMut(Received<'_>)) -> usize {
        let mut count = 0;
        for _ in 0..budget {
            let inbox = &self.router.share.inbox;
            let Ok((len, _)) = net::recv(inbox, &mut *self.datagram, RecvFlags::empty()) else {
                break;
            };
            let time = SystemTime::now();
            for record in records(&self.datagram[..len]) {
                if let [slot] = *record {
                    self.router.siblings.welcome(slot);
                } else if self.router.takes(addressee(&parse(record))) {
                    count += 1;
                    deliver(Received::whole(record, time));
                }
            }
            if count >= budget {
                break;
            }
        }
        count
    }

    fn receive_from_uplink(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(Received<'_>),
    ) -> io::Result<usize> {
        let router = &mut self.router;
        match &mut self.uplink {
            Uplink::None => Ok(0),
            Uplink::Packet(link) if router.is_rest() && router.siblings.are_we_alone() => {
                link.receive(budget, deliver)
            }
            Uplink::Packet(link) => {
                if std::mem::take(&mut router.siblings.has_changed) && !router.is_rest() {
                    link.set_filter(Filter::RoceWithout(router.siblings.foreign_slots()))?;
                }
                let own = link.mac().0;
                link.receive(budget, &mut |received| {
                    let is_echo =
                        is_for_group(received.frame) && received.frame.get(6..12) == Some(&own);
                    if !is_echo && router.is_ours(addressee(&parse(received.frame))) {
                        deliver(received);
                    }
                })
            }
            Uplink::Udp(link, own) => {
                let steering = &mut self.steering;
                let count = link.receive(budget, &mut |received| {
                    let frame = parse(received.frame);
                    if let Some((steering, probe)) = steering.as_mut().zip(Probe::parse(&frame)) {
                        return steering.receive(probe);
                    }
                    let is_ours = match frame.ip.filter(|ip| ip.destination.is_multicast()) {
                        // Each member has a socket, and has had this host's own frames already.
                        Some(ip) => !own.contains(&ip.source),
                        None => {
                            let to = addressee(&frame);
                            router.siblings.make_room();
                            router.pass_on(to, received.frame) && router.takes(to)
                        }
                    };
                    if is_ours {
                        deliver(received);
                    }
                })?;
                steering.iter_mut().try_for_each(|it| it.maintain(link))?;
                Ok(count)
            }
        }
    }

    /// Sends the frames at the front of `batch` that are for other hosts.
    fn send_outward(&mut self, batch: &Batch) -> io::Result<usize> {
        let run = batch
            .iter()
            .take_while(|frame| !self.uplink.is_local(frame))
            .count();
        let frames = if run == batch.len() {
            batch
        } else {
            self.outward.clear();
            batch
                .iter()
                .take(run)
                .for_each(|frame| self.outward.push(frame));
            &self.outward
        };
        let sent = self
            .uplink
            .get_mut()
            .map_or(Ok(0), |link| link.send(frames))?;
        for frame in batch.iter().take(sent) {
            if is_for_group(frame) {
                self.router.siblings.make_room();
                self.router.siblings.add_for_others(frame);
                self.router.siblings.add(self.router.share.slot(), frame);
            }
        }
        Ok(sent)
    }

    fn send_locally(&mut self, batch: &Batch) -> io::Result<usize> {
        let (mut sent, mtu) = (0, self.mtu());
        for frame in batch.iter().take_while(|frame| self.uplink.is_local(frame)) {
            let has_room = self.router.siblings.make_room();
            match check_fits(frame, mtu) {
                Err(error) if sent == 0 => return Err(error),
                Ok(()) if has_room => sent += 1,
                _ => break,
            }
            self.router.send(addressee(&parse(frame)), frame);
        }
        match sent {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            sent => Ok(sent),
        }
    }
}

impl Link for SharedLink {
    fn receive(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(Received<'_>),
    ) -> io::Result<usize> {
        let is_alone = self.router.is_rest() && self.router.siblings.are_we_alone();
        let local = match std::mem::take(&mut self.may_have_mail) || !is_alone {
            true => self.receive_local(budget, deliver),
            false => 0,
        };
        let outcome = self.receive_from_uplink(budget, deliver);
        self.router.siblings.flush();
        outcome.map(|count| local + count)
    }

    fn send(&mut self, batch: &Batch) -> io::Result<usize> {
        let outcome = match batch.iter().next() {
            None => Ok(0),
            Some(first) if self.uplink.is_local(first) => self.send_locally(batch),
            Some(_) => self.send_outward(batch),
        };
        self.router.siblings.flush();
        outcome
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.router.siblings.ready.as_fd())
    }

    fn mac(&self) -> Mac {
        self.uplink.get().map_or(UdpLink::MAC, Link::mac)
    }

    fn mtu(&self) -> usize {
        (self.uplink.get()).map_or(Mtu::Mtu4096.link_mtu_needed() as usize, Link::mtu)
    }

    fn lost(&self) -> u64 {
        self.uplink.get().map_or(0, Link::lost)
    }

    fn poll_event(&mut self) -> io::Result<Option<LinkEvent>> {
        self.may_have_mail = true;
        self.uplink.get_mut().map_or(Ok(None), Link::poll_event)
    }

    fn set_filter(&mut self, filter: Filter) -> io::Result<()> {
        (self.uplink.get_mut()).map_or(Ok(()), |link| link.set_filter(filter))
    }

    fn join(&mut self, group: IpAddr) -> Result<(), Problem> {
        self.uplink
            .get_mut()
            .map_or(Ok(()), |link| link.join(group))
    }

    fn leave(&mut self, group: IpAddr) {
        self.uplink
            .get_mut()
            .into_iter()
            .for_each(|link| link.leave(group));
    }
}

impl fmt::Debug for SharedLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedLink")
            .field(&self.router.share)
            .field(&self.uplink)
            .finish()
    }
}
