//! The CM messages that a process leaves behind in case it is killed.
//!
//! A kernel sends the DREQs of a process that dies. Here another process does: the executor. It is
//! given a file in memory with the messages, over a connection that ends when their owner does. It
//! reads the file only then, so a stopped executor holds nobody up.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashMap;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use softroce_proto::connect::cm::{self, Transmit};

use super::descriptors;
use super::share::name;
use crate::link::sys::CloseOnFork;
use crate::wire::Gid;
use crate::wire::cm::{CommId, Mad};

/// The source, the destination and the message. No record crosses a page, so a kill tears none.
const RECORD_LEN: usize = 512;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const NO_TIME: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 0,
};

fn socket() -> io::Result<CloseOnFork> {
    let open = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None);
    Ok(CloseOnFork::open(open)?)
}

fn address_of(executor: &str) -> io::Result<SocketAddrUnix> {
    name(executor, format_args!("wills"))
}

/// The messages that one executor is to send when this is dropped, or the process ends.
#[derive(Debug)]
pub struct Will {
    socket: CloseOnFork,
    file: File,
    offsets: FxHashMap<CommId, u64>,
    free_offsets: Vec<u64>,
}

impl Will {
    /// Fails if there is no executor of that name.
    pub fn give_to(executor: &str) -> io::Result<Will> {
        let socket = socket()?;
        net::connect(&socket, &address_of(executor)?)?;
        let file = File::from(memfd_create("softroce-will", MemfdFlags::CLOEXEC)?);
        descriptors::send(&socket, 0, Some(file.as_fd()))?;
        Ok(Will {
            socket,
            file,
            offsets: FxHashMap::default(),
            free_offsets: Vec::new(),
        })
    }

    /// Whether its executor is still there.
    pub fn is_held(&self) -> bool {
        let mut ended = [PollFd::new(&self.socket, PollFlags::RDHUP)];
        retry_on_intr(|| poll(&mut ended, Some(&NO_TIME))) == Ok(0)
    }

    /// Replaces what it had for that connection.
    pub fn set(&mut self, id: CommId, message: &Transmit) -> io::Result<()> {
        let end = (self.offsets.len() * RECORD_LEN) as u64;
        let unused = || self.free_offsets.pop().unwrap_or(end);
        let offset = *self.offsets.entry(id).or_insert_with(unused);
        let [source, destination] = [message.source, message.destination].map(Gid::from);
        let mut record = [&source.0[..], &destination.0, &message.mad.to_bytes()].concat();
        record.resize(RECORD_LEN, 0);
        self.file.write_all_at(&record, offset)
    }

    pub fn remove(&mut self, id: CommId) -> io::Result<()> {
        let Some(offset) = self.offsets.remove(&id) else {
            return Ok(());
        };
        self.free_offsets.push(offset);
        self.file.write_all_at(&[0; RECORD_LEN], offset)
    }

    /// Nothing is to be sent.
    pub fn revoke(self) -> io::Result<()> {
        self.file.set_len(0)
    }
}

/// Holds other processes' wills. Its descriptor is readable when [`Self::collect`] has work.
#[derive(Debug)]
pub struct Executor {
    listener: CloseOnFork,
    /// An epoll.
    ready: OwnedFd,
    /// By their descriptors. Each has its file waiting in it.
    connections: BTreeMap<u64, CloseOnFork>,
    takes_any_user: bool,
}

impl Executor {
    /// One that will send to other hosts must not do so for any user.
    pub fn open(name: &str, takes_any_user: bool) -> io::Result<Executor> {
        let listener = socket()?;
        net::bind(&listener, &address_of(name)?)?;
        net::listen(&listener, libc::SOMAXCONN)?;
        let ready = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&ready, &listener, key_of(&listener), EventFlags::IN)?;
        Ok(Executor {
            listener,
            ready,
            connections: BTreeMap::new(),
            takes_any_user,
        })
    }

    /// The messages of the processes that have ended since the last call.
    pub fn collect(&mut self, may_block: bool) -> io::Result<Vec<Transmit>> {
        let (mut messages, mut timeout) = (Vec::new(), (!may_block).then_some(&NO_TIME));
        loop {
            let mut events = Vec::with_capacity(16);
            let wait = || epoll::wait(&self.ready, spare_capacity(&mut events), timeout);
            if retry_on_intr(wait)? == 0 {
                return Ok(messages);
            }
            for key in events.iter().map(|event| event.data.u64()) {
                match self.connections.remove(&key) {
                    Some(ended) => messages.extend(read(&ended).into_iter().flatten()),
                    None => self.accept()?,
                }
            }
            timeout = Some(&NO_TIME);
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        let socket = CloseOnFork::open(|| net::accept_with(&self.listener, FLAGS))?;
        let user = net::sockopt::socket_peercred(&socket)?.uid;
        if self.takes_any_user || user.is_root() || user == rustix::process::geteuid() {
            let ending = EventFlags::RDHUP | EventFlags::ONESHOT;
            epoll::add(&self.ready, &socket, key_of(&socket), ending)?;
            self.connections.insert(key_of(&socket).u64(), socket);
        }
        Ok(())
    }
}

impl AsFd for Executor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

fn key_of(socket: &CloseOnFork) -> EventData {
    EventData::new_u64(socket.as_raw_fd() as u64)
}

fn read(connection: &CloseOnFork) -> Option<impl Iterator<Item = Transmit> + use<>> {
    let (_, file) = descriptors::receive(connection).ok()??;
    let file = File::from(file?.ok()?);
    let records = (0..cm::Config::new(0).max_connections).map_while(move |index| {
        let (mut record, offset) = ([0; RECORD_LEN], (index * RECORD_LEN) as u64);
        file.read_exact_at(&mut record, offset).ok()?;
        Some(record)
    });
    Some(records.filter_map(|record| {
        let (source, rest) = record.split_first_chunk()?;
        let (destination, rest) = rest.split_first_chunk()?;
        Some(Transmit {
            source: Gid(*source).ip(),
            destination: Gid(*destination).ip(),
            mad: Mad::parse(&rest[..Mad::LEN]).ok()?,
        })
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::cm::Dreq;

    fn dreq(id: u32) -> Transmit {
        let dreq = Dreq {
            local_id: CommId(id),
            ..Dreq::default()
        };
        Transmit {
            source: [198, 18, 0, 1].into(),
            destination: [198, 18, 0, 2].into(),
            mad: Mad::new(7, dreq),
        }
    }

    #[test]
    fn the_executor_gets_what_a_will_had_at_its_end() {
        let name = format!("test {}", std::process::id());
        assert!(Will::give_to(&name).is_err());
        let mut executor = Executor::open(&name, false).unwrap();
        let [mut will, mut revoked, kept] = [(); 3].map(|()| Will::give_to(&name).unwrap());
        for (id, message) in [(1, 1), (2, 2), (3, 3), (3, 4)] {
            will.set(CommId(id), &dreq(message)).unwrap();
        }
        will.remove(CommId(1)).unwrap();
        will.remove(CommId(2)).unwrap();
        will.set(CommId(5), &dreq(5)).unwrap();
        revoked.set(CommId(6), &dreq(6)).unwrap();
        revoked.revoke().unwrap();
        assert_eq!(executor.collect(false).unwrap(), []);

        drop(will);
        let mut messages = Vec::new();
        while messages.is_empty() {
            messages = executor.collect(true).unwrap();
        }
        assert_eq!(messages, [dreq(5), dreq(4)]);
        assert!(kept.is_held());
        drop(executor);
        while kept.is_held() {
            std::thread::yield_now();
        }
    }
}
