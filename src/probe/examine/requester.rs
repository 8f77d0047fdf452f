//! Sends requests on one connection, and hears what comes back in the time that this peer needs.

use std::time::Duration;

use anyhow::Result;

use super::connect::{Connection, Connector};
use crate::probe::{Answer, Ends, Request, Setup, Tap};
use crate::wire::{Headers, Opcode, Psn, Qpn, Transport};

/// Silence is awaited for this many times as long as a response has taken, and at least so long.
const SILENCE_FACTOR: u32 = 8;
const SHORTEST_SILENCE: Duration = Duration::from_millis(25);
/// The same before it is scaled to a simulator, where no scheduler makes a response late.
const SHORTEST_SIMULATED_SILENCE: Duration = Duration::from_micros(100);
/// Unless the user says otherwise, a response may take so long.
const USUAL_WAIT: Duration = Duration::from_secs(2);
/// Once a simulated design has been timed, it gets this before scaling, or four silences.
const SIMULATED_WAIT: Duration = Duration::from_millis(20);

/// A packet of the peer, or why a requester would drop it.
pub type Heard = Result<Answer, String>;

#[derive(Debug)]
pub struct Requester<'a> {
    pub connection: Connection,
    /// How long a plain request takes, from its sending to its first response.
    pub delay: Duration,
    /// The delay has been measured with every kind of request that the peer allows.
    pub is_timed: bool,
    given_wait: Option<Duration>,
    pub tap: &'a Tap,
    ends: Ends,
}

impl<'a> Requester<'a> {
    pub fn new(connection: Connection, connector: &Connector<'a>) -> Requester<'a> {
        Requester {
            connection,
            delay: connector.usual_delay,
            is_timed: false,
            given_wait: connector.wait,
            tap: connector.tap,
            ends: connector.ends,
        }
    }

    /// The longest that a response may take.
    pub fn wait(&self) -> Duration {
        match self.is_timed && self.tap.device().runtime().is_simulator() {
            true => self.wait_of(SIMULATED_WAIT),
            false => self.longest_wait(),
        }
    }

    /// The same for a peer that has not been timed, or that asks us to wait.
    pub fn longest_wait(&self) -> Duration {
        self.wait_of(USUAL_WAIT)
    }

    fn wait_of(&self, least: Duration) -> Duration {
        let fitted = (self.tap.scaled(least)).max(self.delay * SILENCE_FACTOR * 4);
        self.given_wait.unwrap_or(fitted.min(USUAL_WAIT))
    }

    /// After so long with no response, none is taken to be on its way.
    pub fn silence(&self) -> Duration {
        let shortest = match self.tap.device().runtime().is_simulator() {
            true => self.tap.scaled(SHORTEST_SIMULATED_SILENCE),
            false => SHORTEST_SILENCE,
        };
        let (measured, wait) = (self.delay * SILENCE_FACTOR, self.wait());
        measured.min(wait / 2).max(shortest).min(wait)
    }

    /// Returns the time of sending.
    pub fn send(&self, request: &Request) -> Result<Duration> {
        let (connection, mut request) = (&self.connection, request.clone());
        if let Some(deth) = &mut request.headers.deth {
            deth.qkey ^= Setup::QKEY ^ connection.qkey;
            deth.source_qpn = connection.own_qpn;
        }
        (self.tap).send(&request.frame(&self.ends, &connection.numbers, connection.psn))?;
        Ok(self.tap.now())
    }

    /// The next packet for our queue pair, unless none comes before `deadline`. On RC that is a
    /// response: the peer may send requests of its own at any time.
    pub fn hear(&self, deadline: Duration) -> Result<Option<Heard>> {
        let connection = &self.connection;
        let left = || deadline.saturating_sub(self.tap.now());
        while let Some(frame) = self.tap.receive(&self.ends, left())? {
            let (answer, qpn) = match Answer::read(&frame, &self.ends, connection.psn) {
                Ok(read) => read,
                Err(fault) => return Ok(Some(Err(fault.to_string()))),
            };
            // A NIC may send a CNP with any NAK.
            if qpn == connection.own_qpn && answer.opcode != Opcode::CNP {
                if answer.opcode.operation().is_response() || connection.transport != Transport::Rc
                {
                    return Ok(Some(Ok(answer)));
                }
                self.acknowledge(&answer)?;
            }
            if left().is_zero() {
                break;
            }
        }
        Ok(None)
    }

    /// Without an ACK for its own messages, the peer would end the connection.
    fn acknowledge(&self, request: &Answer) -> Result<()> {
        let opcode = request.opcode;
        let is_owed = opcode.position().ends() && !opcode.operation().needs_own_response();
        if is_owed && !self.connection.has_own_qp() {
            let psn = Psn::new(request.psn as u32);
            self.send(&Request {
                headers: Headers::new(Opcode::ACKNOWLEDGE, Qpn::default(), psn),
                payload: Vec::new(),
                qpn: None,
                quirks: Vec::new(),
            })?;
        }
        Ok(())
    }

    /// Drops all that comes until the peer has been silent, or for as long as a response may take.
    pub fn drain(&self) -> Result<()> {
        let end = self.tap.now() + self.wait();
        while self.tap.now() < end && self.hear(self.tap.now() + self.silence())?.is_some() {}
        Ok(())
    }
}
