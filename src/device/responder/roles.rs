//! What a queue pair sends of its own accord, for clients that wait for the server.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::host::Host;
use super::journal::Notice;
use crate::connect::rping;
use crate::device::target::Setup;
use crate::rules::Status;
use crate::transport::{
    Action, Address, Completion, Data, Destination, Remote, Segment, SendRequest, WorkKind,
};
use crate::wire::{GRH_LEN, Operation, Packet, Qpn};

/// A bandwidth test's second SEND follows its first sooner than this.
const SEND_PAUSE: Duration = Duration::from_millis(300);
/// Every other client has sent something by then.
const WRITE_PAUSE: Duration = Duration::from_secs(2);
/// perftest's `-a` goes from the one to the other, doubling.
const SIZES: std::ops::RangeInclusive<u32> = 2..=1 << 23;
const SMALLEST_PAGE: u32 = 4096;
/// Where rping's data goes in the inbox, clear of its messages.
const PING_OFFSET: u64 = 4096;
const LONGEST_PING: u32 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    /// Sends each message back.
    Echo,
    /// An older perftest client has reached the point where a latency test would begin. If it
    /// then sends nothing it is `ib_write_lat`, and if just one message, `ib_send_lat`.
    Undecided {
        deadline: Duration,
        target: Remote,
        write_len: u32,
        first_message: Option<Completion>,
    },
    Writer(Writer),
    /// Waits for the client to describe its source, or with the length that was read, its sink.
    Rping {
        read_len: Option<u32>,
    },
}

/// The server of `ib_write_lat`: each side waits until the last byte of the other's WRITE holds
/// the number of the round.
#[derive(Clone, Copy, Debug)]
pub(super) struct Writer {
    target: Remote,
    len: u32,
    round: u8,
    /// The length of the client's WRITE that is arriving.
    incoming: u32,
    /// When a longer WRITE is tried, if the client may be waiting for one.
    retry_longer: Option<Duration>,
    answered: bool,
    /// The client steps through all sizes.
    doubling: bool,
}

#[derive(Debug, Default)]
struct Part {
    role: Option<Role>,
    /// When a packet last came for the queue pair.
    heard: Option<Duration>,
    /// The role was guessed, and the client has not yet confirmed it.
    guessed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Roles {
    parts: FxHashMap<Qpn, Part>,
}

impl Roles {
    pub fn assign(&mut self, qpn: Qpn, role: Role) {
        self.parts.entry(qpn).or_default().role = Some(role);
    }

    /// From now on the queue pair only answers.
    pub fn dismiss(&mut self, qpn: Qpn) {
        self.parts.entry(qpn).or_default().role = None;
    }

    pub fn forget(&mut self, qpn: Qpn) {
        self.parts.remove(&qpn);
    }

    pub fn last_heard(&self, qpn: Qpn) -> Option<Duration> {
        self.parts.get(&qpn)?.heard
    }

    pub fn has_heard(&self, qpn: Qpn) -> bool {
        self.last_heard(qpn).is_some()
    }

    pub fn guess(&mut self, qpn: Qpn, now: Duration, target: Remote, write_len: u32) {
        self.assign(
            qpn,
            Role::Undecided {
                deadline: now + WRITE_PAUSE,
                target,
                write_len,
                first_message: None,
            },
        );
    }

    /// Also starts to note when the queue pair hears from its peer.
    pub fn stop_guessing(&mut self, qpn: Qpn) {
        self.parts
            .entry(qpn)
            .or_default()
            .role
            .take_if(|role| matches!(role, Role::Undecided { .. }));
    }

    /// A first WRITE that is all ones suits a client of any size up to its length.
    pub fn start_writing(
        &mut self,
        qpn: Qpn,
        now: Duration,
        host: &mut Host,
        target: Remote,
        len: u32,
    ) {
        let writer = Writer {
            target,
            len,
            round: 1,
            incoming: 0,
            retry_longer: Some(now + WRITE_PAUSE),
            answered: false,
            doubling: false,
        };
        writer.write(qpn, host);
        self.assign(qpn, Role::Writer(writer));
    }

    pub fn after_packet(
        &mut self,
        now: Duration,
        host: &mut Host,
        packet: &Packet<'_>,
        executed: bool,
    ) {
        let qpn = packet.headers.bth.dest_qpn;
        let Some(part) = self.parts.get_mut(&qpn) else {
            return;
        };
        let operation = packet.opcode().operation();
        part.heard = Some(now);
        match &mut part.role {
            Some(Role::Undecided {
                first_message: Some(_),
                ..
            }) if executed => part.role = None,
            Some(Role::Undecided { .. }) if operation != Operation::Send => part.role = None,
            Some(Role::Undecided { deadline, .. }) => *deadline = now + SEND_PAUSE,
            Some(Role::Writer(writer)) if executed && operation == Operation::Write => {
                writer.take_part(qpn, now, host, packet)
            }
            _ => {}
        }
    }

    pub fn complete(&mut self, host: &mut Host, completion: Completion) {
        let qpn = completion.qpn;
        let Some(part) = self.parts.get_mut(&qpn).filter(|part| part.role.is_some()) else {
            return;
        };
        if completion.status != Status::Success {
            return part.fail(host, &completion);
        }
        let is_message = completion.kind == WorkKind::Receive;
        part.guessed &= is_message;
        match &mut part.role {
            Some(Role::Undecided { first_message, .. }) if is_message => {
                *first_message = Some(completion)
            }
            // A client that goes on without taking our answer was not waiting for one.
            Some(Role::Echo) if is_message && part.guessed && pending_sends(host, qpn) > 1 => {
                part.role = None
            }
            Some(Role::Echo) if is_message => echo(host, &completion),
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

    pub fn handle_timeout(&mut self, qpn: Qpn, now: Duration, host: &mut Host) {
        let Some(part) = self.parts.get_mut(&qpn) else {
            return;
        };
        match &mut part.role {
            Some(Role::Undecided { deadline, .. }) if now < *deadline => {}
            Some(Role::Undecided {
                first_message: Some(message),
                ..
            }) => {
                host.say(guess_notice(
                    qpn,
                    "has sent one message and waits",
                    "send_lat",
                ));
                echo(host, message);
                (part.role, part.guessed) = (Some(Role::Echo), true);
            }
            Some(Role::Undecided {
                target, write_len, ..
            }) if part.heard.is_none() => {
                let (target, len) = (*target, *write_len);
                part.guessed = true;
                host.say(guess_notice(qpn, "has sent nothing and waits", "write_lat"));
                self.start_writing(qpn, now, host, target, len);
            }
            Some(Role::Writer(writer))
                if writer.retry_longer.is_some_and(|time| now >= time)
                    && pending_sends(host, qpn) == 0 =>
            {
                (writer.len, writer.round) = (next_guess(writer.target, writer.len), 1);
                writer.retry_longer = (writer.len < *SIZES.end()).then_some(now + WRITE_PAUSE);
                writer.write(qpn, host);
            }
            _ => {}
        }
    }
}

impl Part {
    fn fail(&mut self, host: &mut Host, completion: &Completion) {
        let (qpn, status) = (completion.qpn, completion.status);
        let role = self.role.take();
        let is_ours = !matches!(completion.kind, WorkKind::Receive | WorkKind::ReceiveWrite);
        match completion
            .violation
            .filter(|_| is_ours && status != Status::Flushed)
        {
            Some(_) if self.guessed => {
                host.say(Notice::note(format!(
                    "the client of QP {qpn} did not take our message, so it runs no latency test"
                )));
                reopen(host, qpn);
            }
            Some(why) => {
                let kind = completion.kind;
                let message = format!("our {kind:?} on QP {qpn} failed with {status}: {why}");
                let notice = Notice::broken(why.rule(), message);
                host.say(match role {
                    Some(Role::Writer(writer)) if !writer.answered => notice.with_fix(
                        "Give us the client's -s with --size: we may have written past its buffer.",
                    ),
                    _ => notice,
                });
            }
            None => {}
        }
    }
}

/// The smallest size that an `ib_write_lat` client with this buffer can have, or a page.
///
/// Its address lies one message, or at least a page, behind the start of a page.
pub(super) fn first_guess(target: Remote, page: u32) -> u32 {
    page.saturating_add((target.va % u64::from(page.max(1))) as u32)
}

/// A WRITE that is too long ends the test, so only a size of whole pages is taken for a power of two.
fn next_guess(target: Remote, len: u32) -> u32 {
    match target.va.is_multiple_of(SMALLEST_PAGE.into()) {
        true => 2 * len,
        false => len + SMALLEST_PAGE,
    }
}

/// Undoes the error state that a wrong guess of ours has led to.
fn reopen(host: &mut Host, qpn: Qpn) {
    if let Some((mut plan, status)) = host
        .target
        .plan(qpn)
        .cloned()
        .zip(host.target.engine.query_qp(qpn))
    {
        plan.spec.psn = status.expected_psn;
        host.set_up_or_warn(Setup::CloseQp(qpn));
        host.set_up_or_warn(Setup::Qp(plan));
    }
}

fn guess_notice(qpn: Qpn, sign: &str, test: &str) -> Notice {
    Notice::note(format!(
        "the client of QP {qpn} {sign}, so we take it for ib_{test}; --test {test} would spare it the pause"
    ))
}

fn pending_sends(host: &Host, qpn: Qpn) -> usize {
    host.target
        .engine
        .query_qp(qpn)
        .map_or(0, |status| status.sends_pending)
}

impl Writer {
    fn write(&self, qpn: Qpn, host: &mut Host) {
        let data = Data::Inline(vec![self.round; self.len as usize]);
        host.post(qpn, SendRequest::new(0, Action::Write(self.target), data));
    }

    fn take_part(&mut self, qpn: Qpn, now: Duration, host: &mut Host, packet: &Packet<'_>) {
        self.incoming = packet.headers.reth.map_or(self.incoming, |reth| reth.len);
        if !packet.opcode().position().ends() || self.incoming > *SIZES.end() {
            return;
        }
        if self.incoming != self.len {
            self.doubling = self.answered && self.incoming == 2 * self.len;
            (self.len, self.round) = (self.incoming, 1);
        }
        self.answered = true;
        self.round = self.round.wrapping_add(1);
        self.retry_longer = (self.doubling && self.len < *SIZES.end()).then_some(now + WRITE_PAUSE);
        self.write(qpn, host);
    }
}

fn inbox_segment(host: &Host, qpn: Qpn, address: u64, len: u32) -> Segment {
    Segment {
        address,
        len,
        lkey: host.target.inbox(qpn).map_or(0, |(_, key)| key),
    }
}

fn echo(host: &mut Host, message: &Completion) {
    let qpn = message.qpn;
    let header = if message.sender.is_some() {
        GRH_LEN as u32
    } else {
        0
    };
    let qkey = host.target.plan(qpn).map_or(0, |plan| plan.spec.qkey);
    let destination = message.sender.map(|sender| {
        Box::new(Destination {
            address: Address::new(sender.destination, sender.source),
            qpn: sender.qpn,
            qkey,
        })
    });
    let data = inbox_segment(host, qpn, header.into(), message.len - header);
    host.post(
        qpn,
        SendRequest {
            destination,
            ..SendRequest::new(0, Action::Send, data)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guesses_meet_the_size_of_a_latency_client_without_passing_it() {
        for size in [2, 4096, 4097, 10_001, 65_536, 100_000] {
            let len = size.max(SMALLEST_PAGE);
            let va = 0x7f00_0000_0000 + u64::from(len);
            let target = Remote { va, rkey: 1 };
            let first = Some(first_guess(target, SMALLEST_PAGE));
            let mut guesses = std::iter::successors(first, |last| Some(next_guess(target, *last)));
            assert_eq!(guesses.find(|guess| *guess >= size), Some(len));
        }
    }
}
