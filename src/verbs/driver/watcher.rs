//! For an owner that has event queues of its own: it is told of each event as it happens.

use std::fmt;
use std::net::IpAddr;

use super::Driver;
use crate::connect::cm;
use crate::transport;
use crate::verbs::error::Result;

/// An event, as a [`Watcher`] gets it.
#[derive(Debug)]
pub enum Notice {
    Engine(transport::Event),
    Cm(cm::Event),
    /// To be given to [`Driver::take_relay`] of the process in this slot.
    Relay(u8, transport::Relay),
    Link {
        is_up: bool,
    },
    /// The outcome of [`Driver::seek`].
    Sought(IpAddr, Result<()>),
}

/// It runs under the device's lock, on whichever thread drives the device.
pub trait Watcher: Send + Sync + fmt::Debug {
    fn notice(&self, driver: &mut Driver, notice: Notice);

    /// Follows the notices of each turn, for a watcher that publishes the counters.
    fn count(&self, _driver: &Driver) {}
}

impl Driver {
    /// From now on events go to `watcher`, and not to the safe API's handles.
    pub fn watch(&mut self, watcher: &'static dyn Watcher) {
        self.watcher = Some(watcher);
    }

    /// Looks for the next hop to `peer`. [`Notice::Sought`] follows.
    pub fn seek(&mut self, peer: IpAddr) {
        self.look_for(peer);
        if !self.sought.contains(&peer) {
            self.sought.push(peer);
        }
    }

    pub(super) fn tell_watcher(&mut self, watcher: &dyn Watcher) {
        while let Some(event) = self.endpoint.engine.poll_event() {
            if let transport::Event::QpError { qpn, violation, .. } = event {
                self.report_failure(qpn, violation);
            }
            watcher.notice(self, Notice::Engine(event));
        }
        for index in (0..self.sought.len()).rev() {
            if let Some(outcome) = self.reach(self.sought[index]) {
                let peer = self.sought.swap_remove(index);
                watcher.notice(self, Notice::Sought(peer, outcome));
            }
        }
        watcher.count(self);
    }
}
