//! The responder: judges each request, has it executed, and decides the response.

mod execute;
mod receives;
mod responses;
mod xrc;

use receives::Receives;
use responses::{Body, Responses};
pub(super) use xrc::Progress;

use super::group::Group;
use super::keys::Accessor;
use super::qp::{Context, Core, Sent};
use super::{
    CqId, DomainId, Event, Outbox, Outcome, Path, QpConfig, QpErrorKind, ReceiveRequest,
    ReceiveSource, Reply, SrqId, VerbError, Verdict,
};
use crate::rules::request::{REQUEST_CHECKS, keyed_target, psn_in_sequence};
use crate::rules::{self, Facts, OpenMessage, ReadLoad, Refusal, Status, Violation};
use crate::wire::{Aeth, Nak, Operation, Packet, Psn, Reth, SrqNumber, Syndrome};

/// The protection domain, receive queue and completion queue that serve one request. With XRC the
/// request itself names them, so the responder never takes them from its queue pair.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scope {
    pub domain: DomainId,
    /// Without one, the queue pair's own receive queue.
    pub srq: Option<SrqId>,
    pub cq: Option<CqId>,
}

impl Scope {
    pub fn of_qp(config: &QpConfig) -> Scope {
        let srq = match config.receives {
            ReceiveSource::Own { .. } | ReceiveSource::Xrc(_) => None,
            ReceiveSource::Shared(srq) => Some(srq),
        };
        Scope {
            domain: config.domain,
            srq,
            cq: config.receive_cq,
        }
    }

    fn accessor(self, qp: &Core) -> Accessor {
        Accessor {
            domain: self.domain,
            qpn: qp.qpn,
        }
    }
}

#[derive(Debug)]
pub(super) struct Responder {
    /// That of the latest request.
    scope: Scope,
    /// For XRC: what the latest request named.
    srq_number: SrqNumber,
    expected: Psn,
    /// How many messages are finished.
    msn: u32,
    /// Whether any packet has been executed.
    pub has_executed: bool,
    /// The requester has been told to go back to `expected`, and is not told twice.
    gap_reported: bool,
    message: OpenMessage,
    /// The open WRITE's RETH.
    write: Reth,
    receives: Receives,
    responses: Responses,
}

impl Responder {
    pub fn new(config: &QpConfig, expected: Psn) -> Responder {
        Responder {
            scope: Scope::of_qp(config),
            srq_number: SrqNumber::default(),
            expected,
            msn: 0,
            has_executed: false,
            gap_reported: false,
            message: OpenMessage::None,
            write: Reth::default(),
            receives: Receives::new(config.receives),
            responses: Responses::default(),
        }
    }

    pub fn msn(&self) -> u32 {
        self.msn & Psn::MAX
    }

    pub fn expected_psn(&self) -> Psn {
        self.expected
    }

    /// Awaits a new message at `psn`.
    pub fn expect(&mut self, psn: Psn) {
        (self.expected, self.gap_reported, self.message) = (psn, false, OpenMessage::None);
    }

    pub fn post(&mut self, request: ReceiveRequest, times: u64) -> Result<(), VerbError> {
        self.receives.post(request, times)
    }

    pub fn posted(&self) -> impl Iterator<Item = &ReceiveRequest> {
        self.receives.held()
    }

    /// Of its own receive queue.
    pub fn free_slots(&mut self, count: usize) {
        self.receives.free_slots(count);
    }

    pub fn flush(&mut self, qp: &Core, group: &mut Group) {
        self.receives.flush(qp, group);
    }

    /// Drops the READ responses that have not left, since their memory may be about to go.
    pub fn stop_reading(&mut self) {
        self.responses.drop_data();
    }

    pub fn has_responses(&self) -> bool {
        !self.responses.is_empty()
    }

    pub fn send_next(
        &mut self,
        context: &mut Context<'_>,
        most_data: u32,
        outbox: &mut dyn Outbox,
    ) -> Result<Sent, Violation> {
        self.responses
            .send_next(context, most_data, outbox)
            .inspect_err(|violation| raise(context, *violation))
    }

    /// `facts` holds those of the queue pair, and gains the responder's.
    #[inline(always)]
    pub fn handle_request(
        &mut self,
        context: &mut Context<'_>,
        path: &Path,
        packet: &Packet<'_>,
        facts: &mut Facts,
    ) -> Verdict {
        if let Some(number) = packet.headers.srq_number
            && let Err(violation) = self.enter_srq(context, packet, number)
        {
            return self.refuse(context, packet, violation);
        }
        let qp = context.qp;
        // Without retransmission, any new message is as good as the expected one.
        if !qp.is_connected() || (!qp.is_reliable() && packet.opcode().position().starts()) {
            self.expect(packet.psn());
        }
        self.add_facts(context, packet, facts);
        let executed = psn_in_sequence(packet, facts)
            .into_result()
            .and_then(|()| rules::apply(&REQUEST_CHECKS, packet, facts))
            .and_then(|()| self.execute(context, path, packet));
        match executed {
            Ok(body) => self.accept(context, path, packet, body),
            Err(violation) if qp.is_reliable() => self.refuse(context, packet, violation),
            Err(violation) => self.abandon_message(context, packet, violation),
        }
    }

    #[inline(always)]
    fn add_facts(&self, context: &Context<'_>, packet: &Packet<'_>, facts: &mut Facts) {
        facts.expected_psn = Some(self.expected);
        facts.message = Some(self.message);
        let opcode = packet.opcode();
        facts.receive = (opcode.operation() == Operation::Send || opcode.takes_receive())
            .then(|| self.receives.next(context.group, self.scope));
        facts.key = keyed_target(&packet.headers).map(|target| {
            context
                .group
                .keys
                .read()
                .grant(self.scope.accessor(context.qp), target.rkey)
                .key
        });
        facts.reads = packet
            .opcode()
            .operation()
            .needs_own_response()
            .then(|| ReadLoad {
                unanswered: self.responses.unanswered(),
                depth: context.qp.attributes.reads_served(),
            });
    }

    fn ack(&self) -> Aeth {
        Aeth {
            syndrome: Syndrome::Ack(self.receives.credits()),
            msn: self.msn(),
        }
    }

    /// Moves on past a packet that was executed.
    #[inline(always)]
    fn accept(
        &mut self,
        context: &mut Context<'_>,
        path: &Path,
        packet: &Packet<'_>,
        body: Option<Body>,
    ) -> Verdict {
        let (psn, ends) = (packet.psn(), packet.opcode().position().ends());
        let completed = if ends {
            self.finish_message(context, path, packet)
        } else {
            Ok(())
        };
        if let Err(overrun @ Violation::CqOverrun { .. }) = completed {
            raise(context, overrun);
            return Verdict {
                fatal: true,
                ..Verdict::dropped(overrun)
            };
        }
        self.message = self.message.after(packet);
        self.expected = psn + body.map_or(1, |body| body.packets(context.qp.attributes.mtu));
        self.msn = self.msn.wrapping_add((ends && completed.is_ok()).into());
        (self.gap_reported, self.has_executed) = (false, true);

        let aeth = self.ack();
        let reply = match body {
            Some(body) => Some(
                self.responses
                    .respond(context, self.scope, packet, aeth, body),
            ),
            None if packet.headers.bth.ack_req && context.qp.is_reliable() => {
                Some(self.responses.acknowledge(psn, aeth))
            }
            None => None,
        };
        // A key that cannot be invalidated fails the queue pair only after the data has arrived.
        Verdict {
            violation: completed.err(),
            fatal: completed.is_err(),
            ..Verdict::executed(reply)
        }
    }

    #[cold]
    fn refuse(
        &mut self,
        context: &mut Context<'_>,
        packet: &Packet<'_>,
        violation: Violation,
    ) -> Verdict {
        let syndrome = match violation.refusal() {
            Refusal::Repeat => return self.repeat(context, packet, violation),
            Refusal::Silence => return Verdict::dropped(violation),
            Refusal::SequenceNak if self.gap_reported => return Verdict::dropped(violation),
            Refusal::SequenceNak => Syndrome::Nak(Nak::Sequence),
            Refusal::RnrNak => Syndrome::Rnr(context.qp.attributes.rnr_timer),
            Refusal::Fatal(nak) => {
                self.report_fatal(context, packet, violation);
                Syndrome::Nak(nak)
            }
        };
        let reply = self.send_nak(syndrome);
        let fatal = matches!(violation.refusal(), Refusal::Fatal(_));
        Verdict {
            fatal,
            ..Verdict::answered(Outcome::Naked, violation, reply)
        }
    }

    /// Sends this NAK for the expected PSN.
    pub fn send_nak(&mut self, syndrome: Syndrome) -> Reply {
        self.gap_reported = true;
        let aeth = Aeth {
            syndrome,
            ..self.ack()
        };
        self.responses.acknowledge(self.expected, aeth)
    }

    fn repeat(
        &mut self,
        context: &Context<'_>,
        packet: &Packet<'_>,
        duplicate: Violation,
    ) -> Verdict {
        let (opcode, aeth) = (packet.opcode(), self.ack());
        let reply: Option<Reply> = match opcode.operation() {
            operation if operation.needs_own_response() => {
                self.responses.respond_again(context, packet, aeth)
            }
            operation if operation.carries_payload() => {
                Some(self.responses.acknowledge(self.expected - 1, aeth))
            }
            _ => None,
        };
        match reply {
            Some(reply) => Verdict::answered(Outcome::Duplicate, duplicate, reply),
            None => Verdict::dropped(Violation::DuplicateUnmatched {
                opcode,
                psn: packet.psn(),
            }),
        }
    }

    /// UC and UD drop the message and go on, unless the fault is on this side.
    #[cold]
    fn abandon_message(
        &mut self,
        context: &mut Context<'_>,
        packet: &Packet<'_>,
        violation: Violation,
    ) -> Verdict {
        if !matches!(violation, Violation::PsnDuplicate { .. }) {
            self.message = OpenMessage::None;
        }
        let fatal = violation.refusal() == Refusal::Fatal(Nak::RemoteOperation);
        if fatal {
            self.report_fatal(context, packet, violation);
        }
        Verdict {
            fatal,
            ..Verdict::dropped(violation)
        }
    }

    /// Tells the program, through the receive that is involved or else by an event.
    fn report_fatal(
        &mut self,
        context: &mut Context<'_>,
        packet: &Packet<'_>,
        violation: Violation,
    ) {
        // These two are found before a receive is sought.
        let is_early = matches!(
            violation,
            Violation::OpcodeSequence { .. } | Violation::QpAccess { .. }
        );
        let has_receive = matches!(self.message, OpenMessage::Send { .. })
            || (packet.opcode().takes_receive() && !is_early);
        let status = match violation {
            _ if violation.rule() == rules::Rule::SrqUnknown => return raise(context, violation),
            Violation::ReceiveTooSmall { .. } => Status::LocalLength,
            _ if violation.rule() == rules::Rule::LkeyInvalid => Status::LocalProtection,
            Violation::MemoryLost { is_local: true, .. } => Status::LocalProtection,
            _ if !has_receive => return raise(context, violation),
            _ if violation.refusal() == Refusal::Fatal(Nak::RemoteAccess) => Status::RemoteAccess,
            _ => Status::RemoteInvalidRequest,
        };
        self.receives.fail(context, self.scope, status, violation);
    }
}

fn raise(context: &mut Context<'_>, violation: Violation) {
    let kind = match violation.refusal() {
        Refusal::Fatal(nak) => QpErrorKind::of(nak),
        _ => QpErrorKind::Fatal,
    };
    context.group.events.push_back(Event::QpError {
        qpn: context.qp.qpn,
        kind,
        violation,
    });
}
