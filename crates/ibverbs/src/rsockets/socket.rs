//! A socket's states, from its making to its end.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLRDHUP, POLLRDNORM, POLLWRNORM};

use super::options::Options;
use super::stream::Stream;
use super::wire::{Hello, Message};
use super::{Host, checked, descriptor};
use crate::abi::*;
use crate::cm::Id;
use crate::cm::connect::{rdma_accept, rdma_connect, rdma_disconnect};
use crate::cm::resolve::rdma_listen;
use crate::failure::{Result, call, given, quietly, refuse};
use crate::object::Ref;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    New,
    Listening,
    Connecting,
    Connected,
    /// Connecting has failed.
    Failed,
}

pub struct Socket {
    host: &'static Host,
    descriptor: OwnedFd,
    pub id: Ref<Id>,
    /// Stands for the address until it has one.
    pub wildcard: SocketAddr,
    pub options: Options,
    state: State,
    stream: Option<Stream>,
    /// What `SO_ERROR` gives.
    pub error: c_int,
    /// The socket whose request made this one, until the connection is established.
    pub listener: Option<c_int>,
    /// A listener's connections that `raccept` is yet to return.
    pub accepted: VecDeque<c_int>,
    is_read_shut: bool,
    is_write_shut: bool,
}

fn hello_in(private: &[u8]) -> Result<Hello> {
    let not_one = || refuse(libc::EPROTO, "the peer is not an rsocket of version 1");
    Hello::parse(private).map_or_else(not_one, Ok)
}

impl Socket {
    /// It owns the ID, even if this fails.
    pub fn new(
        host: &'static Host,
        id: Ref<Id>,
        wildcard: SocketAddr,
        options: Options,
    ) -> Result<Socket> {
        // SAFETY: nobody else has the ID.
        let descriptor = descriptor().inspect_err(|_| unsafe { Id::destroy(id) })?;
        let fd = descriptor.as_raw_fd() as usize;
        id.c.context.set(ptr::without_provenance_mut(fd));
        Ok(Socket {
            host,
            descriptor,
            id,
            wildcard,
            options,
            state: State::New,
            stream: None,
            error: 0,
            listener: None,
            accepted: VecDeque::new(),
            is_read_shut: false,
            is_write_shut: false,
        })
    }

    pub fn fd(&self) -> c_int {
        self.descriptor.as_raw_fd()
    }

    pub fn is_new(&self) -> bool {
        self.state == State::New
    }

    pub fn is_listening(&self) -> bool {
        self.state == State::Listening
    }

    pub fn is_connecting(&self) -> bool {
        self.state == State::Connecting
    }

    pub fn is_connected(&self) -> bool {
        self.state == State::Connected
    }

    pub fn listen(&mut self) -> Result<()> {
        if !self.is_listening() {
            // SAFETY: the ID is ours.
            checked(unsafe { rdma_listen(self.id, 0) })?;
            self.state = State::Listening;
        }
        Ok(())
    }

    pub fn begin_connecting(&mut self, peer: SocketAddr) -> Result<()> {
        Id::resolve_address(self.id, None, peer)?;
        self.state = State::Connecting;
        Ok(())
    }

    /// Sends the REQ, or with the peer's hello the REP.
    fn offer(&mut self, peer: Option<Hello>) -> Result<()> {
        let stream = Stream::create(self.host, self.id, &self.options)?;
        let stream = self.stream.insert(stream);
        peer.into_iter().for_each(|peer| stream.meet(peer));
        let private = stream.own.to_bytes();
        let param = rdma_conn_param {
            private_data: private.as_ptr(),
            private_data_len: private.len() as u8,
            flow_control: 1,
            retry_count: 7,
            rnr_retry_count: 7,
            ..Default::default()
        };
        // SAFETY: the ID is ours, and the private data outlives the call.
        checked(unsafe {
            match peer {
                None => rdma_connect(self.id, Some(&param)),
                Some(_) => rdma_accept(&self.id, Some(&param)),
            }
        })
    }

    pub fn accept_request(&self, id: Ref<Id>, private: &[u8]) -> Option<Socket> {
        let accept = || {
            let options = Options {
                status_flags: 0,
                ..self.options
            };
            let mut new = Socket::new(self.host, id, self.wildcard, options)?;
            (new.state, new.listener) = (State::Connecting, Some(self.fd()));
            new.offer(Some(hello_in(private)?)).map(|()| new)
        };
        call("raccept", accept).ok()
    }

    pub fn take_event(&mut self, event: u32, status: c_int, private: &[u8]) {
        let step = || match event {
            RDMA_CM_EVENT_ADDR_RESOLVED => Id::resolve_route(self.id),
            RDMA_CM_EVENT_ROUTE_RESOLVED => self.offer(None),
            RDMA_CM_EVENT_ESTABLISHED => {
                if self.listener.is_none() {
                    given(self.stream.as_mut(), "the stream")?.meet(hello_in(private)?);
                }
                self.state = State::Connected;
                Ok(())
            }
            RDMA_CM_EVENT_DISCONNECTED if self.is_connected() => {
                // SAFETY: the ID is ours. The stream learns of it from the flushed receives.
                unsafe { rdma_disconnect(&self.id) };
                Ok(())
            }
            RDMA_CM_EVENT_TIMEWAIT_EXIT => Ok(()),
            RDMA_CM_EVENT_REJECTED => quietly(libc::ECONNREFUSED),
            _ if status < 0 => quietly(-status),
            _ => quietly(libc::ECONNRESET),
        };
        if let Err(errno) = call("rconnect", step) {
            (self.state, self.error, self.stream) = (State::Failed, errno, None);
        }
    }

    /// `None` while it is connecting.
    pub fn stream(&mut self) -> Result<Option<&mut Stream>> {
        match (self.state, std::mem::take(&mut self.error)) {
            (State::Connected, _) => Ok(self.stream.as_mut()),
            (State::Connecting, _) => Ok(None),
            (_, 0) => quietly(libc::ENOTCONN),
            (_, errno) => quietly(errno),
        }
    }

    fn connected_stream(&mut self) -> Option<&mut Stream> {
        (self.stream.as_mut()).filter(|_| self.state == State::Connected)
    }

    /// The errno of a connection that has failed.
    pub fn failure(&self) -> Option<c_int> {
        self.stream.as_ref()?.failure
    }

    pub fn make_progress(&mut self, will_sleep: bool) {
        if let Some(stream) = self.connected_stream() {
            stream.make_progress(will_sleep);
        }
    }

    pub fn keep_alive(&mut self) {
        let (is_on, idle) = (self.options.keeps_alive, self.options.keepalive_seconds);
        if let Some(stream) = self.connected_stream()
            && is_on
            && stream.last_heard.elapsed().as_secs() >= idle.into()
        {
            stream.make_progress(false);
            stream.probe();
        }
    }

    /// Like [`Self::stream`], but fails unless it may still send.
    pub fn sender(&mut self) -> Result<Option<&mut Stream>> {
        let is_shut = self.is_write_shut;
        match self.stream()? {
            Some(_) if is_shut => quietly(libc::EPIPE),
            Some(stream) if !stream.is_open() => {
                quietly(stream.failure.unwrap_or(libc::ECONNRESET))
            }
            stream => Ok(stream),
        }
    }

    /// Whether no more will come than has arrived.
    pub fn is_at_end(&self) -> bool {
        let has_ended = |stream: &Stream| stream.has_eof || !stream.is_open();
        self.is_read_shut || self.stream.as_ref().is_some_and(has_ended)
    }

    pub fn shut(&mut self, reading: bool, writing: bool) -> Result<()> {
        let before = (self.is_read_shut, self.is_write_shut);
        let after = (before.0 || reading, before.1 || writing);
        let Some(stream) = self.connected_stream() else {
            return quietly(libc::ENOTCONN);
        };
        match after {
            _ if after == before => {}
            (_, false) => {}
            (false, true) if !stream.has_eof => stream.last_message = Some(Message::Shutdown),
            (_, true) => stream.last_message = Some(Message::Close),
        }
        stream.send_control();
        (self.is_read_shut, self.is_write_shut) = after;
        Ok(())
    }

    pub fn is_flushed(&self) -> bool {
        self.stream.as_ref().is_none_or(Stream::is_flushed)
    }

    /// As `poll` has them.
    pub fn readiness(&mut self) -> i16 {
        const READABLE: i16 = POLLIN | POLLRDNORM;
        const WRITABLE: i16 = POLLOUT | POLLWRNORM;
        let flag = |is_set: bool, flags| if is_set { flags } else { 0 };
        let (is_at_end, is_shut) = (self.is_at_end(), self.is_write_shut);
        match (self.state, &mut self.stream) {
            (State::Listening, _) => flag(!self.accepted.is_empty(), READABLE),
            (State::Failed, _) => READABLE | WRITABLE | POLLERR | POLLHUP,
            (State::Connected, Some(stream)) => {
                // Programs take a hang-up for an error, so it waits until the data has been read.
                let has_hung_up =
                    (!stream.is_open() || (is_at_end && is_shut)) && stream.unread() == 0;
                flag(stream.unread() > 0, READABLE)
                    | flag(is_at_end, READABLE | POLLRDHUP)
                    | flag(stream.room_in_ring() > 0, WRITABLE)
                    | flag(has_hung_up, POLLHUP)
                    | flag(stream.failure.is_some(), POLLERR)
            }
            _ => 0,
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.stream = None;
        // SAFETY: the ID is ours.
        unsafe { Id::destroy(self.id) };
    }
}
