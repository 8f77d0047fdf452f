//! The responder program: a target, the ways to connect to it, and its account of every packet.
//!
//! [`Responder`] does no I/O. [`Live`] runs it on a link.

mod census;
mod connections;
mod expectation;
mod handshake;
mod host;
pub mod journal;
mod live;
mod numbers;
mod roles;
mod sessions;
mod tally;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use census::Census;
pub use expectation::{Expectation, TestName};
pub use host::{HopFinder, Host};
pub use live::{Handshakes, Limits, Live, Stop};
pub use sessions::Sessions;
pub use tally::{Rate, Tally};

use super::framer::Hop;
use crate::link::Received;
use crate::transport::{Counters, Outcome};
use crate::wire::{Content, Frame, Roce};
use journal::Seen;

/// What is known for certain at the end, whatever the log has lost.
#[derive(Clone, Debug)]
pub struct Totals {
    pub tally: Tally,
    pub counters: Counters,
    /// What came instead, if no RoCE did.
    pub instead: Vec<String>,
    /// How many entries the log had no room for.
    pub unlogged: u64,
}

#[derive(Debug)]
pub struct Responder {
    pub host: Host,
    pub sessions: Sessions,
    pub tally: Tally,
    pub census: Census,
}

impl Responder {
    pub fn new(host: Host, sessions: Sessions) -> Responder {
        Responder {
            host,
            sessions,
            tally: Tally::default(),
            census: Census::default(),
        }
    }

    pub fn handle_frame(&mut self, now: Duration, frame: &Frame<'_>, received: &Received<'_>) {
        self.lost_frames(received.lost_before);
        match frame.roce() {
            Some(roce) if !self.host.target.is_for_another(frame) => {
                self.handle_roce(now, frame, roce, received)
            }
            _ => self.handle_other(frame, received),
        }
    }

    /// Frames were lost on our side just before the next one.
    pub fn lost_frames(&mut self, count: u64) {
        if count > 0 {
            self.host.target.lost_frames();
            self.host.journal.lost(count);
            self.tally.count_lost(count);
        }
    }

    fn handle_roce(
        &mut self,
        now: Duration,
        frame: &Frame<'_>,
        roce: &Roce<'_>,
        received: &Received<'_>,
    ) {
        let wire_len = received.cut_from.unwrap_or(frame.bytes.len());
        let judgement = self.host.target.handle_frame(now, frame, roce, wire_len);
        let is_first_of_kind = self.tally.count_packet(now, &judgement, wire_len);
        self.host.pass_news();
        self.host
            .journal
            .received(received, Seen::Roce(judgement), is_first_of_kind);
        let executed = judgement.verdict.outcome == Outcome::Executed;
        self.sessions
            .after_packet(now, &mut self.host, roce, executed);
    }

    fn handle_other(&mut self, frame: &Frame<'_>, received: &Received<'_>) {
        if self.tally.packets() == 0 {
            self.census.count(frame, self.host.target.identity());
        }
        let own_mac = self.host.target.identity().mac;
        let Some((ethernet, ip)) = frame
            .ethernet
            .filter(|ethernet| Some(ethernet.destination) == own_mac)
            .zip(frame.ip)
        else {
            return;
        };
        match frame.content {
            // It may have been meant for the RoCE port.
            Content::Udp(_) => self.host.journal.received(received, Seen::Udp, false),
            // A server that must send first has no other way to know the client's MAC and VLAN.
            Content::Tcp(tcp) if tcp.syn && !tcp.ack => {
                self.host.target.learn_hop(ip.source, Hop::back(&ethernet))
            }
            _ => {}
        }
    }

    pub fn handle_timeout(&mut self, now: Duration) {
        self.host.target.handle_timeout(now);
        self.sessions.after_engine(now, &mut self.host);
    }

    pub fn totals(&self) -> Totals {
        let mut tally = self.tally.clone();
        tally.close_window();
        Totals {
            tally,
            counters: *self.host.target.engine.counters(),
            instead: if self.tally.packets() == 0 {
                self.census.lines()
            } else {
                Vec::new()
            },
            unlogged: self.host.journal.unlogged(),
        }
    }
}
