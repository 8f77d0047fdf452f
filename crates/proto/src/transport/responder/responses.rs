//! The responses that have yet to leave, in PSN order, and those that may be asked for again.

use std::collections::VecDeque;

use super::Scope;
use crate::rules::{Access, Violation};
use crate::transport::keys::Accessor;
use crate::transport::qp::{Context, Sent};
use crate::transport::{Outbox, Reply};
use crate::wire::{
    Aeth, Headers, Mtu, Nak, Opcode, Operation, Packet, Position, Psn, Reth, Syndrome,
};

/// What the response to a READ or an atomic carries.
#[derive(Clone, Copy, Debug)]
pub(super) enum Body {
    /// The bytes still to send. They are read only as they leave.
    Data {
        rest: Reth,
        starts: bool,
    },
    Original(u64),
}

impl Body {
    pub fn data(target: Reth) -> Body {
        Body::Data {
            rest: target,
            starts: true,
        }
    }

    pub fn packets(self, mtu: Mtu) -> u32 {
        match self {
            Body::Data { rest, .. } => mtu.packets(rest.len),
            Body::Original(_) => 1,
        }
    }

    fn reply(self, psn: Psn, mtu: Mtu) -> Reply {
        match self {
            Body::Data { rest, .. } => Reply::ReadResponse {
                psn,
                len: rest.len,
                packets: self.packets(mtu),
            },
            Body::Original(original) => Reply::AtomicResult { psn, original },
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct RequestResult {
    /// The PSN at which the request was first executed.
    request: Psn,
    accessor: Accessor,
    body: Body,
    /// A repeat does not count against the responder's depth.
    repeat: bool,
}

#[derive(Clone, Copy, Debug)]
struct Response {
    psn: Psn,
    aeth: Aeth,
    /// `None` for an ACK or a NAK.
    result: Option<RequestResult>,
}

impl Response {
    /// A repeat may arrive after its READ has completed and the key was rightly withdrawn.
    fn is_outdated(&self, context: &Context<'_>) -> bool {
        self.result.is_some_and(|result| match result.body {
            Body::Data { rest, .. } => {
                result.repeat && !is_readable(context, result.accessor, rest)
            }
            Body::Original(_) => false,
        })
    }
}

#[derive(Clone, Copy, Debug)]
struct Executed {
    psn: Psn,
    operation: Operation,
    accessor: Accessor,
    body: Body,
}

#[derive(Debug, Default)]
pub(super) struct Responses {
    due: VecDeque<Response>,
    /// Set only while `due` is empty. Most often an ACK is all that waits, and needs no queue.
    last_ack: Option<(Psn, Aeth)>,
    /// The latest READs and atomics, as many as the responder's depth.
    history: VecDeque<Executed>,
}

impl Responses {
    /// Past this, a NAK too gives way to the next response, so that a blocked link costs no memory.
    const BACKLOG: usize = 1024;

    pub fn is_empty(&self) -> bool {
        self.due.is_empty() && self.last_ack.is_none()
    }

    /// How many READs and atomics have not been answered in full even once.
    pub fn unanswered(&self) -> u32 {
        self.due
            .iter()
            .filter(|response| response.result.is_some_and(|result| !result.repeat))
            .count() as u32
    }

    pub fn drop_data(&mut self) {
        self.due.retain(|response| {
            !matches!(
                response.result,
                Some(RequestResult {
                    body: Body::Data { .. },
                    ..
                })
            )
        });
    }

    /// Queues an ACK or a NAK. An ACK that has not left yet is covered by the next ACK.
    #[inline]
    pub fn acknowledge(&mut self, psn: Psn, aeth: Aeth) -> Reply {
        match self.due.is_empty() && aeth.syndrome.is_ack() {
            true => self.last_ack = Some((psn, aeth)),
            false => self.queue_acknowledgement(psn, aeth),
        }
        Reply::Acknowledge { psn, aeth }
    }

    /// Comes before anything else is queued.
    fn queue_last_ack(&mut self) {
        let result = None;
        (self.due).extend((self.last_ack.take()).map(|(psn, aeth)| Response { psn, aeth, result }));
    }

    fn queue_acknowledgement(&mut self, psn: Psn, aeth: Aeth) {
        self.queue_last_ack();
        let crowded = self.due.len() >= Self::BACKLOG;
        let is_covered = |last: &mut Response| {
            last.result.is_none()
                && (crowded || (last.aeth.syndrome.is_ack() && aeth.syndrome.is_ack()))
        };
        self.due.pop_back_if(is_covered);
        self.due.push_back(Response {
            psn,
            aeth,
            result: None,
        });
    }

    /// Queues the response to a new request, and remembers it.
    pub fn respond(
        &mut self,
        context: &Context<'_>,
        scope: Scope,
        request: &Packet<'_>,
        aeth: Aeth,
        body: Body,
    ) -> Reply {
        self.queue_last_ack();
        let (psn, accessor) = (request.psn(), scope.accessor(context.qp));
        while self.history.len() >= context.qp.attributes.reads_served() as usize {
            let Some(forgotten) = self.history.pop_front() else {
                break;
            };
            self.withdraw(forgotten.psn);
        }
        self.history.push_back(Executed {
            psn,
            operation: request.opcode().operation(),
            accessor,
            body,
        });
        self.due.push_back(Response {
            psn,
            aeth,
            result: Some(RequestResult {
                request: psn,
                accessor,
                body,
                repeat: false,
            }),
        });
        body.reply(psn, context.qp.attributes.mtu)
    }

    fn withdraw(&mut self, request: Psn) {
        self.due.retain(|response| {
            response
                .result
                .is_none_or(|result| result.request != request)
        });
    }

    /// Queues the response to a duplicate, in place of what is left of the earlier one.
    pub fn respond_again(
        &mut self,
        context: &Context<'_>,
        duplicate: &Packet<'_>,
        aeth: Aeth,
    ) -> Option<Reply> {
        let (psn, mtu) = (duplicate.psn(), context.qp.attributes.mtu);
        let original = *self
            .history
            .iter()
            .rfind(|original| psn.since(original.psn) < original.body.packets(mtu))?;
        let body = match (duplicate.opcode().operation(), original.body) {
            (operation, _) if operation != original.operation => return None,
            (Operation::Read, Body::Data { rest: whole, .. }) => {
                let skipped = psn.since(original.psn);
                let asked = duplicate
                    .headers
                    .reth
                    .filter(|asked| is_part(*asked, whole, skipped, mtu))
                    .filter(|asked| is_readable(context, original.accessor, *asked))?;
                Body::Data {
                    rest: asked,
                    starts: skipped == 0 || context.group.settings.read_retry_restarts,
                }
            }
            (_, body) => body,
        };
        self.queue_last_ack();
        self.withdraw(original.psn);
        let place = self
            .due
            .iter()
            .position(|response| !response.psn.is_before(psn))
            .unwrap_or(self.due.len());
        self.due.insert(
            place,
            Response {
                psn,
                aeth,
                result: Some(RequestResult {
                    request: original.psn,
                    accessor: original.accessor,
                    body,
                    repeat: true,
                }),
            },
        );
        Some(body.reply(psn, mtu))
    }

    /// Sends the next packet, or up to `most_data` Middle packets. If a READ's key has gone
    /// meanwhile, a NAK takes the place of everything that is left, unless this is only a repeat.
    pub fn send_next(
        &mut self,
        context: &Context<'_>,
        most_data: u32,
        outbox: &mut dyn Outbox,
    ) -> Result<Sent, Violation> {
        while self
            .due
            .pop_front_if(|response| response.is_outdated(context))
            .is_some()
        {}
        let (route, transport) = (&context.qp.route, context.qp.config.transport);
        let headers_of = |opcode: Opcode, psn, aeth| Headers {
            aeth: Some(aeth),
            ..Headers::new(opcode.on(transport), route.dest_qpn, psn)
        };
        let Some(response) = self.due.front_mut() else {
            let Some((psn, aeth)) = self.last_ack.take() else {
                return Ok(Sent::Nothing);
            };
            outbox.send_headers(route, &headers_of(Opcode::ACKNOWLEDGE, psn, aeth));
            return Ok(Sent::Control);
        };
        let (psn, aeth) = (response.psn, response.aeth);
        let headers = |opcode| headers_of(opcode, psn, aeth);
        let Some(RequestResult {
            body: Body::Data { rest, starts },
            accessor,
            ..
        }) = &mut response.result
        else {
            let headers = match response.result.map(|result| result.body) {
                Some(Body::Original(original)) => Headers {
                    atomic_ack: Some(original),
                    ..headers(Opcode::ATOMIC_ACKNOWLEDGE)
                },
                _ => headers(Opcode::ACKNOWLEDGE),
            };
            outbox.send_headers(route, &headers);
            self.due.pop_front();
            return Ok(Sent::Control);
        };
        if most_data == 0 {
            return Ok(Sent::Nothing);
        }
        let len = rest.len.min(context.qp.attributes.mtu.bytes());
        let position = Position::new(*starts, len == rest.len);
        let count = match position {
            Position::Middle => most_data.min((rest.len - 1) / len),
            _ => 1,
        };
        let series = (headers(response_opcode(position)), count);
        let sent = outbox.send(route, series, len as usize, |offset, payload| {
            let part = Reth {
                va: rest.va.wrapping_add(offset.into()),
                len: payload.len() as u32,
                ..*rest
            };
            read(context, *accessor, part, payload)
        });
        let count = match sent {
            Ok(count) => count,
            Err(violation) => {
                let syndrome = Syndrome::Nak(Nak::RemoteAccess);
                self.due.clear();
                self.acknowledge(psn, Aeth { syndrome, ..aeth });
                return Err(violation);
            }
        };
        rest.va = rest.va.wrapping_add((count * len).into());
        (rest.len, *starts) = (rest.len - count * len, false);
        response.psn += count;
        if position.ends() {
            self.due.pop_front();
        }
        Ok(Sent::Data(count))
    }
}

fn response_opcode(position: Position) -> Opcode {
    match position {
        Position::First => Opcode::READ_RESPONSE_FIRST,
        Position::Middle => Opcode::READ_RESPONSE_MIDDLE,
        Position::Last => Opcode::READ_RESPONSE_LAST,
        Position::Only => Opcode::READ_RESPONSE_ONLY,
    }
}

fn is_readable(context: &Context<'_>, accessor: Accessor, range: Reth) -> bool {
    let keys = context.group.keys.read();
    range.len == 0 || keys.remote(accessor, range, Access::REMOTE_READ).is_ok()
}

fn read(
    context: &Context<'_>,
    accessor: Accessor,
    part: Reth,
    payload: &mut [u8],
) -> Result<(), Violation> {
    if part.len > 0 {
        let keys = context.group.keys.read();
        let (memory, offset) = keys.remote(accessor, part, Access::REMOTE_READ)?;
        memory.try_read(offset, payload)?;
    }
    Ok(())
}

/// Whether a repeated READ stays within the bytes and the PSNs of the original.
fn is_part(asked: Reth, whole: Reth, skipped: u32, mtu: Mtu) -> bool {
    let end = asked
        .va
        .checked_sub(whole.va)
        .and_then(|offset| offset.checked_add(asked.len.into()));
    let inside = asked.rkey == whole.rkey && end.is_some_and(|end| end <= whole.len.into());
    (inside || (asked.len == 0 && whole.len == 0))
        && skipped + mtu.packets(asked.len) <= mtu.packets(whole.len)
}
