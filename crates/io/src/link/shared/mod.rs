//! A link that several processes use under the same addresses, and on which they reach each other.

mod descriptors;
mod inbox;
mod mesh;
mod packets;
mod record;
mod ring;
mod router;
mod share;
mod siblings;
mod steering;
#[cfg(test)]
mod tests;
mod will;

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use rustix::event::epoll::{self, EventData, EventFlags};

use inbox::Inbox;
pub use mesh::{Mesh, Tag};
use packets::Building;
use record::{Kind, Record};
use router::{Addressee, Router};
pub use share::{Claim, Share};
use siblings::Siblings;
use steering::{Probe, Steering};
pub use will::{Executor, Will};

use super::{
    Batch, Filter, Link, LinkEvent, PacketLink, Packets, Problem, Received, UdpLink, check_fits,
};
use crate::wire::{Frame, Mac, Mtu, ROCE_PORT, Start};

/// Room for the probes of a new link, however many processes there are.
const FIRST_BUDGET: usize = 1024;
/// How often a link that is busy reads its socket, which costs a system call.
const SOCKET_INTERVAL: Duration = Duration::from_micros(100);
const LIVENESS_INTERVAL: Duration = Duration::from_millis(10);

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
    #[inline(always)]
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

#[inline(always)]
fn parse(frame: &[u8]) -> Frame<'_> {
    Frame::parse(frame, Start::Ethernet, ROCE_PORT)
}

fn is_for_group(frame: &[u8]) -> bool {
    frame.first().is_some_and(|byte| byte & 1 == 1)
}

/// One process's end of a link that several use.
pub struct SharedLink {
    /// With a UDP uplink that other processes have too.
    steering: Option<Steering>,
    uplink: Uplink,
    router: Router,
    inbox: Inbox,
    building: Building,
    /// For the frames of a mixed batch that go to the uplink.
    outward: Batch,
    is_watched: bool,
    /// When the socket is next read, and when we next look for processes that have ended. Until
    /// the link is told the time, it reads the socket whenever it receives.
    due: Option<(SystemTime, SystemTime)>,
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
            inbox: Inbox::new(Arc::clone(&share)),
            router: Router {
                siblings: Siblings::greet(Arc::clone(&share), ready),
                share,
            },
            building: Building::default(),
            outward: Batch::new(),
            is_watched: true,
            due: None,
        };
        // Our probes have come back by now. Nothing else can be for us yet.
        if link.steering.is_some() {
            link.receive_from_uplink(FIRST_BUDGET, &mut |_| ())?;
            link.router.siblings.flush();
        }
        Ok(link)
    }

    fn read_socket(&mut self) {
        let Router { siblings, share } = &mut self.router;
        self.inbox.read_socket(|slot| _ = siblings.renew(slot));
        // The datagram that was to wake our owner may have been among them.
        if self.is_watched && self.inbox.set_alarms() {
            siblings.renew(share.slot());
        }
    }

    fn receive_local(&mut self, budget: usize, deliver: &mut dyn FnMut(Received<'_>)) -> usize {
        let (mut count, mut time) = (0, None);
        self.inbox.take(Kind::Frame, budget, |[frame, _]| {
            if self.router.takes(Addressee::of_frame(&parse(frame))) {
                count += 1;
                let time = *time.get_or_insert_with(SystemTime::now);
                deliver(Received::whole(frame, time));
            }
            1
        });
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
                    if !is_echo && router.is_ours(Addressee::of_frame(&parse(received.frame))) {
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
                            let to = Addressee::of_frame(&frame);
                            router.pass_on(to, Record::frame(received.frame)) && router.takes(to)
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
                let Router { siblings, share } = &mut self.router;
                siblings.add_for_others(Record::frame(frame));
                siblings.add(share.slot(), Record::frame(frame));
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
            (self.router).send(Addressee::of_frame(&parse(frame)), Record::frame(frame));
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
        if self.due.is_none() {
            self.read_socket();
        }
        let local = self.receive_local(budget, deliver);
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

    fn set_watched(&mut self, is_watched: bool) {
        self.is_watched = is_watched;
        match is_watched {
            true => self.read_socket(),
            false => self.inbox.clear_alarms(),
        }
    }

    #[inline]
    fn set_time(&mut self, now: SystemTime) {
        if let Uplink::Packet(link) = &mut self.uplink {
            link.set_time(now);
        }
        let (socket, mut liveness) = self.due.unwrap_or((now, now));
        if now >= socket {
            self.read_socket();
            if now >= liveness {
                self.router.siblings.look_for_ended();
                liveness = now + LIVENESS_INTERVAL;
            }
            self.due = Some((now + SOCKET_INTERVAL, liveness));
        }
    }

    fn expect_traffic(&mut self) {
        self.uplink
            .get_mut()
            .into_iter()
            .for_each(Link::expect_traffic);
    }

    fn take_agreement(&mut self) -> Option<(IpAddr, Duration)> {
        self.uplink.get_mut()?.take_agreement()
    }

    fn packets(&mut self) -> Option<&mut dyn Packets> {
        self.router.siblings.make_room();
        Some(self)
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
