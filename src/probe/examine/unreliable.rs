//! UC and UD, which never respond. An RC queue pair reads back what WRITEs did, and a peer that
//! replies to each SEND shows which of them arrived.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::connect::Connector;
use super::mistakes::{self, Departure};
use super::play::{Played, Session, refused};
use super::requester::Requester;
use crate::probe::{Case, Fit, Script, Side, script};
use crate::rules::{Access, Rule};
use crate::wire::{Operation, Transport};

/// Until a reply or a READ has been timed, the response time is taken to be this share of the wait.
const UNMEASURED_SHARE: u32 = 128;
/// Nothing orders a READ behind the WRITEs of another queue pair, so it is tried so often.
const READS: usize = 3;

/// What the peer does with a SEND.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Replies {
    Never,
    Always,
    /// With the same data.
    Echoes,
}

/// The UC or UD queue pair of the responder under test.
#[derive(Debug)]
pub struct Unreliable<'a> {
    pub fit: Fit,
    requester: Requester<'a>,
    replies: Replies,
    /// How many replies have come in all.
    replied: u64,
}

/// What the peer sent.
#[derive(Debug, Default)]
struct Replied {
    messages: Vec<Vec<u8>>,
    open: Vec<u8>,
    /// The first packet that must not have come.
    wrong: Option<String>,
}

impl<'a> Unreliable<'a> {
    pub fn open(connector: &mut Connector<'a>, transport: Transport) -> Result<Unreliable<'a>> {
        let connection = connector.connect_unreliable(transport)?;
        let fit = Fit {
            region_len: connection.offer.usable_len(),
            ..Fit::new(connection.mtu)
        };
        let mut requester = Requester::new(connection, connector);
        if requester.delay.is_zero() {
            requester.delay = requester.wait() / UNMEASURED_SHARE;
        }
        let mut peer = Unreliable {
            fit,
            requester,
            replies: Replies::Never,
            replied: 0,
        };
        if peer.requester.connection.offer.has_receives == Some(true) {
            // The second is timed, since a server may still be starting at the first.
            for _ in 0..2 {
                let start = peer.requester.tap.now();
                let (sent, Some(reply)) = peer.ping()? else {
                    break;
                };
                peer.requester.delay = peer.requester.tap.now() - start;
                peer.replies = match reply == sent {
                    true => Replies::Echoes,
                    false => Replies::Always,
                };
            }
        }
        ensure!(
            peer.replies != Replies::Never || peer.requester.connection.messages_awaited() == 0,
            "the server does not reply to a SEND; is it ib_send_lat -c {transport}, with -s 8192 on UC and the MTU on UD?"
        );
        Ok(peer)
    }

    /// Sends one valid message. Returns it and the reply.
    fn ping(&mut self) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
        let transport = self.requester.connection.transport.to_string();
        let line = format!("{}-send-only data=p[0..8]", transport.to_lowercase());
        let request = script([line.as_str()], &self.fit)?.steps.remove(0).request;
        self.requester.send(&request)?;
        self.requester.connection.psn += 1;
        let mut replied = Replied::default();
        self.listen(&mut replied, 1, self.requester.wait())?;
        Ok((request.payload, replied.messages.pop()))
    }

    /// Listens until there are `enough` messages, or for so long.
    fn listen(&mut self, replied: &mut Replied, enough: usize, time: Duration) -> Result<()> {
        let deadline = self.requester.tap.now() + time;
        while replied.messages.len() < enough
            && let Some(heard) = self.requester.hear(deadline)?
        {
            match heard {
                Ok(packet) if packet.opcode.operation() == Operation::Send => {
                    replied.open.extend(packet.data.0);
                    if packet.opcode.position().ends() {
                        replied.messages.push(std::mem::take(&mut replied.open));
                        self.replied += 1;
                    }
                }
                Ok(packet) if !packet.opcode.operation().is_response() => {}
                Ok(response) => _ = replied.wrong.get_or_insert(response.to_string()),
                Err(fault) => _ = replied.wrong.get_or_insert(fault),
            }
            if self.requester.tap.now() >= deadline {
                break;
            }
        }
        Ok(())
    }

    /// `reader` is an RC connection to the same region.
    pub fn play(&mut self, case: &Case<'_>, reader: Option<&mut Session<'_>>) -> Result<Played> {
        let (mut played, mut fit) = (Played::default(), self.fit.clone());
        let writes = case.script(Side::Ours, &fit)?.writes();
        let mut reader = reader.filter(|it| writes && it.allows(Access::REMOTE_READ));
        if let Some(reader) = &mut reader {
            reader.is_used = true;
            fit.contents = reader.refill(Fit::WINDOW_PACKETS * fit.mtu.bytes() as usize)?;
        }
        let script = case.script(Side::Ours, &fit)?;
        self.requester.tap.comment(format!("case {}", case.name));
        let replied = self.send_steps(&script)?;
        self.requester.tap.comment(format!("after {}", case.name));
        played.is_unsound = replied.wrong.is_some();
        played.answers = match self.replies {
            Replies::Never => "silence".to_owned(),
            _ => format!("replies to {} of the SENDs", replied.messages.len()),
        };
        played.unseen = match (writes, &reader, self.replies) {
            (true, None, _) => Some("to check the memory, also give an RC --qp that may read"),
            (false, _, Replies::Never) => Some("only a peer that replies shows what arrived"),
            _ => None,
        };
        played.departure = self.judge_replies(&script, replied);
        if let Some(reader) = reader.filter(|_| played.departure.is_none()) {
            for _ in 0..READS {
                played.departure = match reader.read(fit.contents.len()) {
                    Ok(held) => mistakes::in_memory(&script, &held),
                    Err(error) => Some(refused("after the case", &error)),
                };
                if played.departure.is_none() || !reader.is_in_step() {
                    break;
                }
                self.requester.drain()?;
            }
        }
        Ok(played)
    }

    fn send_steps(&mut self, script: &Script) -> Result<Replied> {
        let mut replied = Replied::default();
        for step in &script.steps {
            self.requester.send(&step.request)?;
            self.listen(&mut replied, usize::MAX, self.requester.silence())?;
        }
        if let Some(last) = script.steps.last() {
            self.requester.connection.psn += last.request.headers.bth.psn.value() + 1;
        }
        let due = sends(script).len();
        if self.replies != Replies::Never && replied.messages.len() < due {
            self.listen(&mut replied, due, self.requester.wait())?;
            self.listen(&mut replied, usize::MAX, self.requester.silence())?;
        }
        Ok(replied)
    }

    fn judge_replies(&self, script: &Script, replied: Replied) -> Option<Departure> {
        let (due, came) = (sends(script), replied.messages);
        let count = format!("{} SENDs drew a reply, not {}", came.len(), due.len());
        let (mistake, words) = match replied.wrong {
            Some(packet) => (Rule::ResponderWrongResponse, format!("it drew {packet}")),
            None if self.replies == Replies::Never => return None,
            None if came.len() < due.len() => (Rule::ResponderRefusesValid, count),
            // The peer may reply to a WRITE with immediate too.
            None if came.len() > script.completions.len() => {
                (mistakes::of_accepting(script), count)
            }
            None if self.replies == Replies::Echoes && !due.iter().all(|it| came.contains(*it)) => {
                let words = "a SEND came back with other data".to_owned();
                (Rule::ResponderData, words)
            }
            None => return None,
        };
        Some(Departure { mistake, words })
    }
}

/// The data of the SENDs that must arrive.
fn sends(script: &Script) -> Vec<&Vec<u8>> {
    let all = script.completions.iter().map(|done| &done.data.0);
    all.filter(|data| !data.is_empty()).collect()
}

impl Drop for Unreliable<'_> {
    /// A stock latency server ends only when it has had all its messages.
    fn drop(&mut self) {
        let awaited = self.requester.connection.messages_awaited();
        while self.replies != Replies::Never
            && self.replied < awaited
            && self.ping().is_ok_and(|(_, reply)| reply.is_some())
        {}
    }
}
