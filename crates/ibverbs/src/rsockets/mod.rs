//! rsockets: stream sockets on RC queue pairs, with librdmacm's interface and its protocol.
//!
//! A process's sockets share one lock, which is taken before the device's. A call makes progress on
//! its own socket. One thread takes the connection manager's events, and wakes the calls that sleep.

pub mod calls;
pub mod options;
pub mod poll;
mod socket;
mod stream;
mod wire;

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use softroce_proto::sync::{Mutex, MutexGuard};

use crate::abi::*;
use crate::adapter::Adapter;
use crate::cm::EventChannel;
use crate::cm::id::default_domain;
use crate::failure::{Result, quietly, void};
use crate::object::Ref;
use crate::signals::without_signals;
use crate::verbs::events::ibv_create_comp_channel;
use crate::verbs::{CompChannel, Pd};
use socket::Socket;

/// How long a call polls before it sleeps.
const SPIN: Duration = Duration::from_micros(50);
/// Keepalive times are whole seconds.
const TICK: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};

/// What a process's rsockets have in common.
pub struct Host {
    adapter: &'static Adapter,
    domain: Ref<Pd>,
    events: Ref<EventChannel>,
    completions: Ref<CompChannel>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    sockets: BTreeMap<c_int, Socket>,
    epolls: BTreeMap<c_int, poll::Epoll>,
    /// An eventfd for each call that sleeps.
    sleepers: Vec<Weak<OwnedFd>>,
}

impl Table {
    fn socket(&mut self, fd: c_int) -> Result<&mut Socket> {
        self.sockets.get_mut(&fd).map_or(quietly(libc::EBADF), Ok)
    }

    /// The result becomes readable at the next change to any socket.
    fn add_sleeper(&mut self) -> Result<Arc<OwnedFd>> {
        let bell = Arc::new(descriptor()?);
        self.sleepers.retain(|other| other.strong_count() > 0);
        self.sleepers.push(Arc::downgrade(&bell));
        Ok(bell)
    }

    fn wake_sleepers(&mut self) {
        for bell in self.sleepers.drain(..).filter_map(|bell| bell.upgrade()) {
            // It is written once, so it has room.
            let _ = rustix::io::write(&bell, &1_u64.to_ne_bytes());
        }
    }
}

/// Also gives a socket a number that no file has.
fn descriptor() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
}

/// For a call of librdmacm's that has explained its failure already.
fn checked(result: c_int) -> Result<()> {
    match result {
        0 => Ok(()),
        _ => last_error(),
    }
}

fn last_error<T>() -> Result<T> {
    quietly(io::Error::last_os_error().raw_os_error().unwrap_or(0))
}

impl Host {
    /// `None` until the process has made an rsocket.
    fn current() -> Option<&'static Host> {
        Adapter::current()?.registry().cm.rsockets
    }

    fn of_socket() -> Result<&'static Host> {
        Host::current().map_or(quietly(libc::EBADF), Ok)
    }

    fn get() -> Result<&'static Host> {
        if let Some(host) = Host::current() {
            return Ok(host);
        }
        let adapter = Adapter::get()?;
        let domain = default_domain(adapter)?;
        let mut registry = adapter.registry();
        if let Some(host) = registry.cm.rsockets {
            return Ok(host);
        }
        // SAFETY: the default context is never closed.
        let completions = unsafe { ibv_create_comp_channel(domain.context) };
        let host: &'static Host = Box::leak(Box::new(Host {
            adapter,
            domain,
            completions: completions.map_or_else(last_error, Ok)?,
            events: EventChannel::create(domain.context)?,
            table: Mutex::default(),
        }));
        let thread = std::thread::Builder::new().name("softroce-rsockets".into());
        without_signals(|| thread.spawn(|| host.serve()))?;
        Ok(registry.cm.rsockets.insert(host))
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock()
    }

    fn serve(&'static self) {
        let fds = [self.events.queue.fd(), self.completions.queue.fd()];
        // SAFETY: neither channel is ever destroyed.
        let fds = fds.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let (mut fds, mut ticked) = (
            fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)),
            Instant::now(),
        );
        while let Ok(count) =
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&TICK)))
        {
            // The program has closed our descriptors.
            if fds.iter().any(|fd| fd.revents().contains(PollFlags::NVAL)) {
                return;
            }
            void("rsockets", || {
                let mut table = self.table();
                self.completions.queue.change(VecDeque::clear);
                while let Some(event) = self.events.queue.pop(|_| ()) {
                    table.take_event(&event.c);
                    // SAFETY: it has left its queue.
                    unsafe { event.free() };
                }
                if ticked.elapsed().as_secs() > 0 {
                    ticked = Instant::now();
                    table.sockets.values_mut().for_each(Socket::keep_alive);
                }
                if count > 0 {
                    table.wake_sleepers();
                }
            });
        }
    }

    /// Repeats `attempt` until it gives something.
    /// Signals interrupt the sleep as they do a `read`.
    fn wait_for<T>(
        &self,
        fd: c_int,
        may_block: bool,
        mut attempt: impl FnMut(&mut Socket) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut since = Instant::now();
        loop {
            let will_sleep = since.elapsed() > SPIN;
            let mut table = self.table();
            let socket = table.socket(fd)?;
            socket.make_progress(will_sleep);
            match attempt(socket)? {
                Some(result) => return Ok(result),
                None if may_block && will_sleep => {}
                None => {
                    drop(table);
                    std::thread::yield_now();
                    match may_block {
                        true => continue,
                        false => return quietly(libc::EAGAIN),
                    }
                }
            }
            let bell = table.add_sleeper()?;
            drop(table);
            self.adapter.launched.device.hand_over();
            rustix::io::read(&bell, &mut [0; 8]).or_else(|errno| quietly(errno.raw_os_error()))?;
            since = Instant::now();
        }
    }
}

impl Table {
    fn take_event(&mut self, event: &rdma_cm_event) {
        // SAFETY: both kinds of parameters begin with the private data, which the event owns.
        let private = unsafe {
            let param = event.param.conn;
            crate::object::slice(param.private_data, param.private_data_len.into())
        };
        let Some(id) = event.id else { return };
        let fd = event.listen_id.unwrap_or(id).c.context.get().addr() as c_int;
        let Some(socket) = self.sockets.get_mut(&fd) else {
            return;
        };
        if event.event == RDMA_CM_EVENT_CONNECT_REQUEST {
            // Dropping the new socket rejects the request.
            if let Some(new) = socket.accept_request(id, private) {
                self.sockets.insert(new.fd(), new);
            }
            return;
        }
        socket.take_event(event.event, event.status, private);
        // The program has not seen a socket that has a listener.
        if let Some(listener) = socket.listener.filter(|_| !socket.is_connecting()) {
            let has_failed = socket.error != 0;
            socket.listener = None;
            match self.sockets.get_mut(&listener) {
                Some(listener) if !has_failed => listener.accepted.push_back(fd),
                _ => drop(self.sockets.remove(&fd)),
            }
        }
    }

    fn remove(&mut self, fd: c_int) {
        if let Some(socket) = self
            .sockets
            .remove(&fd)
            .filter(|socket| socket.is_listening())
        {
            (self.sockets)
                .retain(|other, it| it.listener != Some(fd) && !socket.accepted.contains(other));
        }
        self.epolls.remove(&fd);
        self.epolls.values_mut().for_each(|epoll| epoll.forget(fd));
        self.wake_sleepers();
    }
}
