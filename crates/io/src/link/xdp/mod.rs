//! Receives RoCE through AF_XDP, which spares each frame a socket buffer and the kernel's IP stack.
//!
//! The link that it wraps still sends, follows the interface, and receives all else.

mod bpf;
mod program;
mod socket;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::event::epoll::{self, EventData, EventFlags};

use super::sys::ethtool;
use super::{Batch, Filter, Interface, Link, LinkEvent, Problem, Received};
use crate::wire::Mac;
use socket::{CHUNK_LEN, Socket};

const FEWEST_CHUNKS: usize = 256;

/// One thread's AF_XDP sockets, one on each receive queue.
#[derive(Debug)]
pub struct XdpSockets {
    sockets: Vec<Socket>,
    /// The program stays on the interface while any thread has this.
    _attached: Arc<OwnedFd>,
}

impl XdpSockets {
    /// Those of each thread, whose queues share about `ring_bytes`.
    pub fn open(
        interface: &Interface,
        port: u16,
        threads: u32,
        ring_bytes: usize,
    ) -> Result<Vec<Self>, Problem> {
        let open = || {
            if ethtool::strips_vlan_tags(&interface.name)? {
                let fix = format!("ethtool -K {} rxvlan off", interface.name);
                return Err(io::Error::other(format!(
                    "it strips VLAN tags, which XDP then cannot see; run `{fix}`"
                )));
            }
            Self::open_all(interface, port, threads, ring_bytes).map_err(explained)
        };
        open().map_err(Problem::system("use AF_XDP on", &interface.name))
    }

    fn open_all(
        interface: &Interface,
        port: u16,
        threads: u32,
        ring_bytes: usize,
    ) -> io::Result<Vec<Self>> {
        let queues = ethtool::receive_queues(&interface.name);
        let entries = 1
            << (ring_bytes / CHUNK_LEN / queues as usize)
                .max(FEWEST_CHUNKS)
                .ilog2();
        let map = bpf::create_socket_map(queues * threads)?;
        let mut all = Vec::from_iter((0..threads).map(|_| Vec::new()));
        for queue in 0..queues {
            for (thread, socket) in
                (0..).zip(Socket::open_all(interface.index, queue, threads, entries)?)
            {
                bpf::put_socket(&map, queue * threads + thread, &socket)?;
                all[thread as usize].push(socket);
            }
        }
        let program = program::program(port, threads, map.as_fd());
        let attached = Arc::new(bpf::attach(&program, interface.index)?);
        let of_thread = |sockets| XdpSockets {
            sockets,
            _attached: Arc::clone(&attached),
        };
        Ok(all.into_iter().map(of_thread).collect())
    }

    /// `link` is that thread's packet link.
    pub fn beside(self, link: Box<dyn Link>) -> io::Result<Box<dyn Link>> {
        let ready = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for fd in self.sockets.iter().map(AsFd::as_fd).chain(link.fd()) {
            epoll::add(&ready, fd, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Box::new(XdpLink {
            xdp: self,
            link,
            ready,
            next_queue: 0,
        }))
    }
}

fn explained(error: io::Error) -> io::Error {
    let why = match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => "it takes root, or CAP_BPF and CAP_NET_ADMIN",
        Some(libc::EBUSY | libc::EEXIST) => {
            "another program uses XDP there, or did until a moment ago"
        }
        Some(libc::ENOBUFS | libc::ENOMEM) => {
            "its rings are locked in memory; lower --ring, or raise `ulimit -l`"
        }
        _ => "it takes Linux 6.6, and a driver that runs XDP at this MTU",
    };
    io::Error::new(error.kind(), format!("{error}; {why}"))
}

#[derive(Debug)]
struct XdpLink {
    xdp: XdpSockets,
    link: Box<dyn Link>,
    ready: OwnedFd,
    /// They take turns, so that a busy one starves no other.
    next_queue: usize,
}

impl Link for XdpLink {
    fn receive(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(Received<'_>),
    ) -> io::Result<usize> {
        let (mut count, sockets) = (self.link.receive(budget, deliver)?, &mut self.xdp.sockets);
        for _ in 0..sockets.len() {
            if count >= budget {
                break;
            }
            count += sockets[self.next_queue].receive(budget - count, deliver)?;
            self.next_queue = (self.next_queue + 1) % sockets.len();
        }
        Ok(count)
    }

    fn send(&mut self, batch: &Batch) -> io::Result<usize> {
        self.link.send(batch)
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.ready.as_fd())
    }

    fn set_watched(&mut self, is_watched: bool) {
        self.link.set_watched(is_watched);
    }

    fn set_time(&mut self, now: SystemTime) {
        self.link.set_time(now);
    }

    fn take_agreement(&mut self) -> Option<(IpAddr, Duration)> {
        self.link.take_agreement()
    }

    fn mac(&self) -> Mac {
        self.link.mac()
    }

    fn mtu(&self) -> usize {
        self.link.mtu()
    }

    fn lost(&self) -> u64 {
        self.link.lost() + self.xdp.sockets.iter().map(Socket::lost).sum::<u64>()
    }

    fn poll_event(&mut self) -> io::Result<Option<LinkEvent>> {
        let event = self.link.poll_event()?;
        // The rights for a new program are gone by now.
        if event == Some(LinkEvent::Recreated) {
            tracing::warn!("the new interface is read through the packet socket, not AF_XDP");
        }
        Ok(event)
    }

    fn set_filter(&mut self, filter: Filter) -> io::Result<()> {
        self.link.set_filter(filter)
    }

    fn join(&mut self, group: IpAddr) -> Result<(), Problem> {
        self.link.join(group)
    }

    fn leave(&mut self, group: IpAddr) {
        self.link.leave(group);
    }
}
