//! Messages between the processes of a device. They arrive in order, or their sender hears that
//! the other process has ended. Only processes of one user talk to each other.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::sockopt::socket_peercred;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::share::{SLOTS, Share, datagram_socket, name, take};
use crate::Flag;
use crate::link::sys::CloseOnFork;
use crate::sync::Mutex;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const LONGEST_MESSAGE: usize = 1 << 16;

/// One process's end. One thread calls [`Mesh::receive`], and any may send.
#[derive(Debug)]
pub struct Mesh {
    share: Arc<Share>,
    listener: CloseOnFork,
    /// Raised when `receive` has more to watch.
    wake: Flag,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Each is used one way. A message begins with the slot of its sender.
    connections: Vec<Connection>,
    /// The slots whose end is yet to be reported.
    ended: Vec<u8>,
}

#[derive(Debug)]
struct Connection {
    socket: Arc<CloseOnFork>,
    /// Of an incoming one, it is known from its first message.
    slot: Option<u8>,
    is_outgoing: bool,
    backlog: VecDeque<Vec<u8>>,
}

/// Shows the other processes that this one has something, until it is dropped.
#[derive(Debug)]
pub struct Tag {
    _name: CloseOnFork,
}

fn socket() -> io::Result<CloseOnFork> {
    let open = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
    Ok(CloseOnFork::open(open)?)
}

impl Connection {
    fn new(socket: CloseOnFork, slot: Option<u8>) -> Connection {
        Connection {
            socket: Arc::new(socket),
            slot,
            is_outgoing: slot.is_some(),
            backlog: VecDeque::new(),
        }
    }

    /// A failure shows when the socket is read.
    fn flush(&mut self) {
        let send =
            |message: &mut Vec<u8>| net::send(&*self.socket, message, SendFlags::NOSIGNAL).is_ok();
        while self.backlog.pop_front_if(send).is_some() {}
    }

    /// Says whether the other end is still open.
    fn read(&mut self, buffer: &mut [u8], messages: &mut Vec<(u8, Option<Vec<u8>>)>) -> bool {
        loop {
            match net::recv(&*self.socket, &mut *buffer, RecvFlags::empty()) {
                Ok((len @ 1.., _)) => {
                    self.slot = Some(buffer[0]);
                    messages.push((buffer[0], Some(buffer[1..len].to_vec())));
                }
                outcome => return matches!(outcome, Err(Errno::AGAIN | Errno::INTR)),
            }
        }
    }
}

impl Mesh {
    pub fn open(share: Arc<Share>) -> io::Result<Mesh> {
        let listener = socket()?;
        net::bind(&listener, &Mesh::address(&share, share.slot())?)?;
        net::listen(&listener, 2 * SLOTS.len() as i32)?;
        Ok(Mesh {
            share,
            listener,
            wake: Flag::new()?,
            state: Mutex::default(),
        })
    }

    fn address(share: &Share, slot: u8) -> io::Result<SocketAddrUnix> {
        name(&share.place, format_args!("mesh/{slot}"))
    }

    fn is_of_our_user(&self, socket: &OwnedFd) -> bool {
        socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
    }

    fn connect(&self, slot: u8) -> Option<Connection> {
        let socket = socket().ok()?;
        net::connect(&socket, &Mesh::address(&self.share, slot).ok()?).ok()?;
        (self.is_of_our_user(&socket)).then(|| Connection::new(socket, Some(slot)))
    }

    /// It never waits.
    pub fn send(&self, slot: u8, message: &[u8]) {
        let State { connections, ended } = &mut *self.state.lock();
        let leads_there = |it: &Connection| it.is_outgoing && it.slot == Some(slot);
        if !connections.iter().any(leads_there) {
            match self.connect(slot) {
                Some(connection) => connections.push(connection),
                None => ended.push(slot),
            }
            self.wake.set(true);
        }
        if let Some(connection) = connections.iter_mut().find(|it| leads_there(it)) {
            (connection.backlog).push_back([&[self.share.slot()], message].concat());
            if connection.backlog.len() == 1 {
                connection.flush();
                if !connection.backlog.is_empty() {
                    self.wake.set(true);
                }
            }
        }
    }

    fn wait(&self) {
        let watched = Vec::from_iter(self.state.lock().connections.iter().map(|it| {
            let mut events = PollFlags::IN;
            events.set(PollFlags::OUT, !it.backlog.is_empty());
            (Arc::clone(&it.socket), events)
        }));
        let own = [self.listener.as_fd(), self.wake.as_fd()].map(|fd| (fd, PollFlags::IN));
        let all = (watched
            .iter()
            .map(|(socket, events)| (socket.as_fd(), *events)))
        .chain(own);
        let mut fds = Vec::from_iter(all.map(|(fd, events)| PollFd::from_borrowed_fd(fd, events)));
        // A signal only ends it early.
        _ = poll(&mut fds, None);
        self.wake.set(false);
    }

    /// Waits, and returns the messages that have come, each with its sender's slot. `None` follows
    /// the last message of a process that has ended, and answers one for a slot that has none.
    pub fn receive(&self) -> Vec<(u8, Option<Vec<u8>>)> {
        self.wait();
        let (mut messages, mut buffer) = (Vec::new(), vec![0; LONGEST_MESSAGE]);
        let State { connections, ended } = &mut *self.state.lock();
        // After an end, all is read once more: its last messages are on another connection.
        loop {
            let known = ended.len();
            while let Ok(socket) = CloseOnFork::open(|| net::accept_with(&self.listener, FLAGS)) {
                connections.extend(
                    self.is_of_our_user(&socket)
                        .then(|| Connection::new(socket, None)),
                );
            }
            connections.retain_mut(|connection| {
                connection.flush();
                let is_open = connection.read(&mut buffer, &mut messages);
                ended.extend(connection.slot.filter(|_| !is_open));
                is_open
            });
            if ended.len() == known {
                break;
            }
        }
        messages.extend(ended.drain(..).map(|slot| (slot, None)));
        messages
    }

    fn tag_name(&self, what: u64, slot: u8) -> io::Result<SocketAddrUnix> {
        name(&self.share.place, format_args!("tag/{what:x}/{slot}"))
    }

    /// Tags this process with `what`, which it may not be yet, if `decide` agrees. That is told
    /// whether another process has the tag, and no other decides at the same time.
    pub fn tag<E: From<io::Error>>(
        &self,
        what: u64,
        decide: impl FnOnce(bool) -> Result<(), E>,
    ) -> Result<Tag, E> {
        const TIMEOUT: Duration = Duration::from_secs(10);
        let (lock, start) = (self.tag_name(what, u8::MAX)?, Instant::now());
        let _lock = loop {
            match take(&lock)? {
                Some(lock) => break lock,
                None if start.elapsed() < TIMEOUT => std::thread::sleep(Duration::from_micros(200)),
                None => return Err(io::Error::from(Errno::TIMEDOUT).into()),
            }
        };
        let knock = |slot| {
            io::Result::Ok(net::connect(
                datagram_socket()?,
                &self.tag_name(what, slot)?,
            )?)
        };
        decide({ SLOTS }.any(|slot| knock(slot).is_ok()))?;
        let own = take(&self.tag_name(what, self.share.slot())?)?;
        Ok(Tag {
            _name: own.ok_or(io::Error::from(Errno::ADDRINUSE))?,
        })
    }
}
