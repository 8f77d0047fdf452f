//! Follows the interface of one name through link changes, deletion and return.

use super::netlink::Netlink;
use super::{Interface, LinkEvent, LinkState, Problem};
use netlink_packet_core::NetlinkPayload;
use netlink_packet_route::RouteNetlinkMessage as Message;
use rustix::event::epoll;
use rustix::io::Errno;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// Datagrams read in one call, so that a storm of changes cannot hold up the frames.
const READ_BUDGET: usize = 64;

/// Turns the kernel's notifications about one interface into [`LinkEvent`]s.
#[derive(Debug)]
pub struct Watch {
    notifications: Netlink,
    /// The interface as last seen, which outlives its removal.
    interface: Interface,
    present: bool,
    events: VecDeque<LinkEvent>,
    ready: OwnedFd,
}

fn add(ready: &OwnedFd, source: BorrowedFd<'_>) -> io::Result<()> {
    let data = epoll::EventData::new_u64(0);
    Ok(epoll::add(ready, source, data, epoll::EventFlags::IN)?)
}

impl Watch {
    /// Watches `name`. The watch is also readable whenever `frames` is.
    pub fn new(name: &str, frames: BorrowedFd<'_>) -> Result<Self, Problem> {
        let listen = || {
            let notifications = Netlink::subscribe(libc::RTMGRP_LINK as u32)?;
            let ready = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for source in [frames, notifications.as_fd()] {
                add(&ready, source)?;
            }
            io::Result::Ok((notifications, ready))
        };
        // Subscribing before looking leaves no moment in which a change goes unseen.
        let (notifications, ready) = listen().map_err(Problem::system("watch", name))?;
        Ok(Self {
            notifications,
            interface: Interface::find(name)?,
            present: true,
            events: VecDeque::new(),
            ready,
        })
    }

    /// Makes it readable whenever `frames` is.
    pub fn add(&self, frames: BorrowedFd<'_>) -> io::Result<()> {
        add(&self.ready, frames)
    }

    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    pub fn is_up(&self) -> bool {
        self.present && self.interface.state == LinkState::Up
    }

    pub fn next_event(&mut self) -> io::Result<Option<LinkEvent>> {
        for _ in 0..READ_BUDGET {
            if !self.events.is_empty() {
                break;
            }
            match self.notifications.read() {
                Ok(messages) => messages.iter().for_each(|message| self.apply(message)),
                Err(Errno::AGAIN) => break,
                Err(Errno::NOBUFS) => self.resynchronise()?,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(self.events.pop_front())
    }

    /// Notifications were missed, so those still queued are older than the truth.
    fn resynchronise(&mut self) -> io::Result<()> {
        while self.notifications.read().is_ok() {}
        match Interface::by_name(&self.interface.name)? {
            Some(now) => self.update(now),
            None => self.remove(),
        }
        Ok(())
    }

    fn apply(&mut self, payload: &NetlinkPayload<Message>) {
        let NetlinkPayload::InnerMessage(message) = payload else {
            return;
        };
        let Some(now) = Interface::from_message(message) else {
            return;
        };
        if matches!(message, Message::NewLink(_)) && now.name == self.interface.name {
            self.update(now);
        } else if now.index == self.interface.index {
            self.remove();
        }
    }

    fn remove(&mut self) {
        if self.is_up() {
            self.events.push_back(LinkEvent::Down);
        }
        if std::mem::take(&mut self.present) {
            self.events.push_back(LinkEvent::Removed);
        }
    }

    fn update(&mut self, now: Interface) {
        if now.index != self.interface.index {
            self.remove();
        }
        let (was_up, is_up) = (self.is_up(), now.state == LinkState::Up);
        let changes = [
            (!self.present).then_some(LinkEvent::Recreated),
            (now.mtu != self.interface.mtu).then_some(LinkEvent::MtuChanged(now.mtu)),
            (now.mac != self.interface.mac).then_some(LinkEvent::MacChanged(now.mac)),
            (was_up && !is_up).then_some(LinkEvent::Down),
            (is_up && !was_up).then_some(LinkEvent::Up),
        ];
        self.events.extend(changes.into_iter().flatten());
        self.interface = now;
        self.present = true;
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}
