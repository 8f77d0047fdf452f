//! The messages of a test on one queue pair: the client's as we count them, and our own.

use std::time::Duration;

use crate::connect::handshake::{QpRecord, Verb};
use crate::responder::host::Host;
use crate::responder::roles::inbox_segment;
use crate::transport::{Action, Address, Completion, Destination, Remote, SendRequest, WorkKind};
use crate::wire::{GRH_LEN, Headers, MAX_MESSAGE, Operation, Qpn, Transport};

/// How many of a stream's messages are outstanding.
const WINDOW: u64 = 32;

/// One message of a test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    pub verb: Verb,
    pub size: u32,
    /// Else an atomic fetches and adds.
    pub swaps: bool,
}

impl Work {
    pub fn new(verb: Verb, size: u64) -> Work {
        Work {
            verb,
            size: if verb == Verb::Atomic { 8 } else { size as u32 },
            swaps: false,
        }
    }

    pub fn received(completion: &Completion) -> Work {
        let verb = match (completion.kind, completion.immediate) {
            (WorkKind::ReceiveWrite, _) => Verb::WriteWithImmediate,
            (_, Some(_)) => Verb::SendWithImmediate,
            (_, None) => Verb::Send,
        };
        let header = completion.sender.map_or(0, |_| GRH_LEN as u32);
        Work::new(verb, (completion.len - header).into())
    }
}

/// What the client has sent since the count was last cleared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Requests {
    pub count: u64,
    pub first_at: Duration,
    pub last_at: Duration,
    /// Clearing keeps it.
    pub last: Option<Work>,
    /// The length of the WRITE that is arriving.
    incoming: u32,
    /// The test is told from its first queue pair.
    is_first_qp: bool,
}

impl Requests {
    pub fn new(is_first_qp: bool) -> Requests {
        Requests {
            is_first_qp,
            ..Requests::default()
        }
    }

    /// The request that an executed packet ends, unless a completion will tell of it.
    pub fn ended_by(&mut self, headers: &Headers) -> Option<Work> {
        self.incoming = headers.reth.map_or(self.incoming, |reth| reth.len);
        let operation = headers.bth.opcode.operation();
        let verb = match operation {
            _ if !headers.bth.opcode.position().ends() => return None,
            Operation::Write if headers.immediate.is_none() => Verb::Write,
            Operation::Read => Verb::Read,
            Operation::CompareSwap | Operation::FetchAdd => Verb::Atomic,
            _ => return None,
        };
        Some(Work {
            swaps: operation == Operation::CompareSwap,
            ..Work::new(verb, self.incoming.into())
        })
    }

    /// Says whether it is one of the first two, which tell most about the test.
    pub fn add(&mut self, now: Duration, work: Work) -> bool {
        if self.count == 0 {
            self.first_at = now;
        }
        (self.count, self.last_at, self.last) = (self.count + 1, now, Some(work));
        self.is_first_qp && self.count <= 2
    }
}

/// A queue pair of ours, and the client's record for it.
#[derive(Clone, Copy, Debug)]
pub struct Lane {
    pub qpn: Qpn,
    pub peer: QpRecord,
}

impl Lane {
    pub fn target(&self) -> Remote {
        Remote {
            va: self.peer.va,
            rkey: self.peer.rkey,
        }
    }

    /// From the far end of the inbox, where arriving SENDs do not change what may be sent again.
    pub fn post(&self, host: &mut Host, work: Work) {
        self.post_from(MAX_MESSAGE.saturating_sub(work.size.into()), host, work);
    }

    /// With the data of the client's latest SEND.
    pub fn echo(&self, host: &mut Host, work: Work) {
        let plan = host.plan(self.qpn);
        let is_datagram = plan.is_some_and(|plan| plan.spec.transport == Transport::Ud);
        self.post_from(if is_datagram { GRH_LEN as u64 } else { 0 }, host, work);
    }

    fn post_from(&self, address: u64, host: &mut Host, work: Work) {
        let at = self.target();
        let action = match work.verb {
            Verb::Send => Action::Send,
            Verb::SendWithImmediate => Action::SendWithImmediate(0),
            Verb::Write => Action::Write(at),
            Verb::WriteWithImmediate => Action::WriteWithImmediate(at, 0),
            Verb::Read => Action::Read(at),
            Verb::Atomic if work.swaps => Action::CompareSwap {
                at,
                compare: 0,
                swap: 0,
            },
            Verb::Atomic => Action::FetchAdd { at, add: 1 },
        };
        let plan = host.plan(self.qpn);
        let destination = plan
            .filter(|plan| plan.spec.transport == Transport::Ud)
            .and_then(|plan| {
                Some(Box::new(Destination {
                    address: Address::new(
                        plan.local?,
                        plan.spec.peer.unwrap_or(self.peer.gid.ip()),
                    ),
                    qpn: self.peer.qpn,
                    qkey: plan.spec.qkey,
                }))
            });
        let data = inbox_segment(host, self.qpn, address, work.size);
        host.post(
            self.qpn,
            SendRequest {
                destination,
                ..SendRequest::new(0, action, data)
            },
        );
    }
}

/// Our half of a bandwidth test, on one queue pair.
#[derive(Clone, Debug)]
pub struct Stream {
    lane: Lane,
    work: Work,
    /// How many messages are yet to be posted.
    pub owed: u64,
    /// Each message of the client's adds one of the same kind, so `-b` needs no option known.
    pub mirrors: bool,
    /// One at a time, as in a latency test.
    pub is_serial: bool,
    outstanding: u64,
    pub done: u64,
    pub last_done: Duration,
}

impl Stream {
    pub fn new(lane: Lane, work: Work, owed: u64) -> Stream {
        Stream {
            lane,
            work,
            owed,
            mirrors: false,
            is_serial: false,
            outstanding: 0,
            done: 0,
            last_done: Duration::ZERO,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.owed == 0 && self.outstanding == 0
    }

    /// The first message goes alone, since the client may not want any.
    pub fn fill(&mut self, host: &mut Host) {
        let window = if self.is_serial || self.done == 0 {
            1
        } else {
            WINDOW
        };
        while self.owed > 0 && self.outstanding < window {
            self.lane.post(host, self.work);
            (self.owed, self.outstanding) = (self.owed - 1, self.outstanding + 1);
        }
    }

    pub fn mirror(&mut self, host: &mut Host, work: Work) {
        if self.mirrors && work.verb == self.work.verb {
            (self.work, self.owed) = (work, self.owed + 1);
            self.fill(host);
        }
    }

    /// Says whether that was its last message.
    pub fn complete(&mut self, now: Duration, host: &mut Host) -> bool {
        self.outstanding = self.outstanding.saturating_sub(1);
        (self.done, self.last_done) = (self.done + 1, now);
        self.fill(host);
        !self.mirrors && self.is_idle()
    }
}
