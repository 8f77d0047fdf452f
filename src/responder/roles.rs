//! What a queue pair sends of its own accord, for clients that wait for the server.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::host::Host;
use super::perftest::{Requests, Stream, Work, Writer};
use crate::connect::rping;
use crate::endpoint::events::Notice;
use crate::rules::{Status, Violation};
use crate::transport::{
    Action, Address, Completion, Data, Destination, Remote, Segment, SendRequest, WorkKind,
};
use crate::wire::{GRH_LEN, Headers, Qpn};

/// Where rping's data goes in the inbox, clear of its messages.
const PING_OFFSET: u64 = 4096;
const LONGEST_PING: u32 = 1 << 20;

#[derive(Clone, Debug)]
pub(super) enum Role {
    /// Answers so many messages in kind. A WRITE with immediate is answered at the target.
    Echo {
        remaining: u64,
        target: Remote,
    },
    Writer(Writer),
    Stream(Stream),
    /// Waits for the client to describe its source, or with the length that was read, its sink.
    Rping {
        read_len: Option<u32>,
    },
}

impl Role {
    /// For a client that only SENDs.
    pub const ECHO: Role = Role::Echo {
        remaining: u64::MAX,
        target: Remote { va: 0, rkey: 0 },
    };
}

/// A request of ours that failed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Failure {
    pub qpn: Qpn,
    pub kind: WorkKind,
    pub status: Status,
    pub why: Violation,
}

impl Failure {
    pub fn notice(&self) -> Notice {
        let Failure {
            qpn,
            kind,
            status,
            why,
        } = self;
        Notice::broken(
            why.rule(),
            format!("our {kind:?} on QP {qpn} failed with {status}: {why}"),
        )
    }
}

#[derive(Debug, Default)]
pub(super) struct Part {
    pub role: Option<Role>,
    /// When a request packet last came for the queue pair.
    pub heard: Option<Duration>,
    /// Those of a perftest client. Its test then also deals with `failure`.
    pub requests: Option<Requests>,
    pub failure: Option<Failure>,
    /// The client has taken a request of ours.
    pub confirmed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Roles {
    parts: FxHashMap<Qpn, Part>,
    /// Something has happened that a perftest test must see before the next tick.
    pub has_news: bool,
    /// How many packets, of any sender, were not executed.
    pub not_executed: u64,
}

impl Roles {
    pub fn part(&self, qpn: Qpn) -> Option<&Part> {
        self.parts.get(&qpn)
    }

    pub fn part_mut(&mut self, qpn: Qpn) -> Option<&mut Part> {
        self.parts.get_mut(&qpn)
    }

    /// Starts to count the requests of a perftest client.
    pub fn observe(&mut self, qpn: Qpn, is_first: bool) {
        let requests = Some(Requests::new(is_first));
        self.parts.insert(
            qpn,
            Part {
                requests,
                ..Part::default()
            },
        );
    }

    pub fn assign(&mut self, qpn: Qpn, role: Role) {
        self.parts.entry(qpn).or_default().role = Some(role);
    }

    /// From now on the queue pair only answers.
    pub fn dismiss(&mut self, qpn: Qpn) {
        self.part_mut(qpn)
            .into_iter()
            .for_each(|part| part.role = None);
    }

    pub fn forget(&mut self, qpn: Qpn) {
        self.parts.remove(&qpn);
    }

    pub fn last_heard(&self, qpn: Qpn) -> Option<Duration> {
        self.parts.get(&qpn)?.heard
    }

    pub fn after_packet(
        &mut self,
        now: Duration,
        host: &mut Host,
        headers: &Headers,
        executed: bool,
    ) {
        let qpn = headers.bth.dest_qpn;
        let is_request = !headers.bth.opcode.operation().is_response();
        let Some(part) = self.parts.get_mut(&qpn).filter(|_| is_request) else {
            return;
        };
        part.heard = Some(now);
        let requests = part.requests.as_mut().filter(|_| executed);
        if let Some(work) = requests.and_then(|requests| requests.ended_by(headers)) {
            self.has_news |= part.take_request(qpn, now, host, work);
        }
    }

    pub fn complete(&mut self, now: Duration, host: &mut Host, completion: Completion) {
        let qpn = completion.qpn;
        let Some(part) = self.parts.get_mut(&qpn) else {
            return;
        };
        let is_message = matches!(completion.kind, WorkKind::Receive | WorkKind::ReceiveWrite);
        if completion.status != Status::Success {
            let is_ours = part.role.take().is_some() && !is_message;
            return part.fail(host, &completion, is_ours);
        }
        if is_message {
            self.has_news |= part.take_request(qpn, now, host, Work::received(&completion));
        } else {
            part.confirmed = true;
        }
        match &mut part.role {
            Some(Role::Echo {
                remaining: remaining @ 1..,
                target,
            }) if is_message => {
                *remaining -= 1;
                echo(host, &completion, *target);
            }
            Some(Role::Stream(stream)) if !is_message => {
                self.has_news |= stream.complete(now, host);
            }
            Some(Role::Rping { read_len }) => {
                if let Err(why) = ping(host, read_len, &completion) {
                    host.say(Notice::warning(format!(
                        "QP {qpn} stops serving rping: {why}"
                    )));
                    part.role = None;
                }
            }
            _ => {}
        }
    }
}

impl Part {
    /// Says whether it may decide which test the client runs.
    fn take_request(&mut self, qpn: Qpn, now: Duration, host: &mut Host, work: Work) -> bool {
        match &mut self.role {
            Some(Role::Writer(writer)) => writer.answer(qpn, now, host, work),
            Some(Role::Stream(stream)) => stream.mirror(host, work),
            _ => {}
        }
        (self.requests.as_mut()).is_some_and(|requests| requests.add(now, work))
    }

    fn fail(&mut self, host: &mut Host, completion: &Completion, is_ours: bool) {
        let &Completion {
            qpn, kind, status, ..
        } = completion;
        if let Some(why) = completion
            .violation
            .filter(|_| is_ours && status != Status::Flushed)
        {
            let failure = Failure {
                qpn,
                kind,
                status,
                why,
            };
            match self.requests {
                Some(_) => self.failure = Some(failure),
                None => host.say(failure.notice()),
            }
        }
    }
}

pub(super) fn pending_sends(host: &Host, qpn: Qpn) -> usize {
    host.query_qp(qpn).map_or(0, |status| status.sends_pending)
}

pub(super) fn inbox_segment(host: &Host, qpn: Qpn, address: u64, len: u32) -> Segment {
    Segment {
        address,
        len,
        lkey: host.look_at(qpn, |target| target.inbox(qpn).map_or(0, |(_, key)| key)),
    }
}

fn echo(host: &mut Host, message: &Completion, target: Remote) {
    let qpn = message.qpn;
    let header = message.sender.map_or(0, |_| GRH_LEN as u32);
    let destination = message.sender.map(|sender| {
        Box::new(Destination {
            address: Address::new(sender.destination, sender.source),
            qpn: sender.qpn,
            qkey: host.plan(qpn).map_or(0, |plan| plan.spec.qkey),
        })
    });
    let action = match (message.kind, message.immediate) {
        (WorkKind::ReceiveWrite, Some(value)) => Action::WriteWithImmediate(target, value),
        (_, Some(value)) => Action::SendWithImmediate(value),
        (_, None) => Action::Send,
    };
    let data = inbox_segment(host, qpn, header.into(), message.len - header);
    host.post(
        qpn,
        SendRequest {
            destination,
            ..SendRequest::new(0, action, data)
        },
    );
}

/// Whether a connection's first message is an rping client's.
pub(super) fn is_ping(message: &[u8]) -> bool {
    rping::parse_buffer(message)
        .is_some_and(|buffer| buffer.va != 0 && (1..=LONGEST_PING).contains(&buffer.len))
}

fn ping(
    host: &mut Host,
    read_len: &mut Option<u32>,
    completion: &Completion,
) -> Result<(), &'static str> {
    let qpn = completion.qpn;
    let go_ahead = SendRequest::new(0, Action::Send, Data::Inline(vec![0; rping::MESSAGE_LEN]));
    match completion.kind {
        WorkKind::Read => host.post(qpn, go_ahead),
        WorkKind::Receive => {
            let message = host.read_inbox(qpn, 0, completion.len.min(PING_OFFSET as u32));
            let buffer = rping::parse_buffer(&message)
                .filter(|_| is_ping(&message))
                .ok_or("a message describes no buffer")?;
            let remote = Remote {
                va: buffer.va,
                rkey: buffer.rkey,
            };
            if let Some(len) = read_len.take() {
                let data = host.read_inbox(qpn, PING_OFFSET, len.min(buffer.len));
                host.post(
                    qpn,
                    SendRequest::new(
                        0,
                        Action::Write(remote),
                        Data::Inline(rping::echo(&data).to_vec()),
                    ),
                );
                host.post(qpn, go_ahead);
            } else {
                *read_len = Some(buffer.len);
                host.post(
                    qpn,
                    SendRequest::new(
                        0,
                        Action::Read(remote),
                        inbox_segment(host, qpn, PING_OFFSET, buffer.len),
                    ),
                );
            }
        }
        _ => {}
    }
    Ok(())
}
