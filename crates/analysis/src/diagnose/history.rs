//! The newest requests of a flow, ordered by PSN, and how another request relates to them.
//!
//! The analyser and the recovery judge both rest on it. Judging by PSN and not by place in the file makes a sniffer's loss and reordering harmless.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::time::Duration;

use rustc_hash::FxHasher;
use softroce_proto::prefetch::prefetch;

use super::stream::Seal;
use crate::diagnose::FindingKey;
use crate::diagnose::connection::compatible;
use crate::diagnose::tracker::Arrived;
use crate::rules::OpenMessage;
use crate::wire::{Mtu, Opcode, Operation, Packet, Psn, Reth, icrc};

/// A PSN that goes on counting where the real one wraps.
pub type At = i64;

pub fn psn_of(at: At) -> Psn {
    Psn::new(at as u32)
}

/// The count nearest to `centre` that has this PSN.
#[inline(always)]
pub fn unwrap(psn: Psn, centre: At) -> At {
    match psn.since(psn_of(centre)) {
        ahead if ahead < Psn::WINDOW => centre + At::from(ahead),
        _ => centre - At::from(psn_of(centre).since(psn)),
    }
}

/// What is remembered of one request.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub at: At,
    pub opcode: Opcode,
    pub payload_len: u32,
    pub target: Option<Reth>,
    /// Of the start of the payload, where that is at hand and can be trusted.
    pub digest: Option<u32>,
    pub seal: Option<Seal>,
    pub ip_id: u16,
    /// Differs between the copies of a packet that were captured before and after a router.
    pub vantage: u16,
    pub frame: u64,
    /// It asks for an ACK, or has a response of its own.
    pub needs_response: bool,
    /// Of its newest transmission. Only the recovery judge keeps it.
    pub nanoseconds: u64,
    /// What is open after it.
    pub open: Option<OpenMessage>,
    /// Its first error.
    pub fault: Option<FindingKey>,
    /// How many READs and atomics were unanswered when it was sent.
    pub unanswered: u8,
    /// Its newest transmission was captured twice already.
    pub mirrored: bool,
    /// It is surely a request as first sent, and not the retry of a READ's tail.
    pub original: bool,
    /// A READ that was asked for again in shorter pieces.
    pub reshaped: bool,
}

impl Sent {
    const DIGESTED: usize = 32;

    #[inline(always)]
    pub fn of(arrived: &Arrived<'_>, frame: u64) -> Sent {
        let packet = arrived.packet;
        Sent {
            seal: arrived.seal,
            ip_id: arrived.ip_id.unwrap_or(0),
            vantage: arrived.vantage,
            frame,
            ..Sent::new(
                packet,
                Sent::digested(packet, arrived.ip_id.is_some()).filter(|_| arrived.is_sound),
            )
        }
    }

    /// The part of its payload that a request is told by, if that was captured.
    #[inline(always)]
    pub fn digested<'a>(packet: &Packet<'a>, has_ip: bool) -> Option<&'a [u8]> {
        packet.payload.get(
            ..match has_ip {
                true => packet.payload_len.min(Self::DIGESTED),
                // With no IP header there is no ICRC to go by.
                false => packet.payload_len,
            },
        )
    }

    /// `data` is the part of the payload that retransmissions are compared by.
    #[inline(always)]
    pub fn new(packet: &Packet<'_>, data: Option<&[u8]>) -> Sent {
        let headers = &packet.headers;
        let operands = headers
            .atomic
            .map(|atomic| (atomic.swap_or_add, atomic.compare));
        let in_headers = (headers.immediate.or(headers.invalidate), operands);
        Sent {
            at: packet.psn().value().into(),
            opcode: packet.opcode(),
            payload_len: packet.payload_len as u32,
            target: packet.headers.target(),
            digest: data.map(|bytes| digest(bytes, in_headers)),
            seal: None,
            ip_id: 0,
            vantage: 0,
            frame: 0,
            needs_response: headers.bth.ack_req || packet.opcode().operation().needs_own_response(),
            nanoseconds: 0,
            open: None,
            fault: None,
            unanswered: 0,
            mirrored: false,
            original: false,
            reshaped: false,
        }
    }

    #[inline(always)]
    pub fn psn(&self) -> Psn {
        psn_of(self.at)
    }

    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds)
    }

    #[inline(always)]
    pub fn is_read(&self) -> bool {
        self.opcode.operation() == Operation::Read
    }

    /// The least and the most that the next request's PSN can be.
    #[inline(always)]
    pub fn end(&self, mtu: Option<Mtu>) -> (At, At) {
        let packets = |len, otherwise| At::from(mtu.unwrap_or(otherwise).packets(len));
        let (least, most) = match self.target {
            _ if !self.is_read() => (1, 1),
            Some(read) => (
                packets(read.len, Mtu::Mtu4096),
                packets(read.len, Mtu::Mtu256),
            ),
            None => (1, Psn::WINDOW.into()),
        };
        (self.at + least, self.at + most)
    }

    fn may_end_at(&self, at: At, mtu: Option<Mtu>) -> bool {
        let is_cut = self.is_read() && self.target.is_none();
        is_cut || possible(mtu).any(|mtu| self.end(Some(mtu)).0 == at)
    }

    /// Whether `retry` asks again for this READ, or for a part of it.
    pub fn is_asked_again_by(&self, retry: &Sent, mtu: Option<Mtu>) -> bool {
        let (Some(read), Some(part)) = (self.target, retry.target) else {
            return self.is_read() && retry.is_read() && self.at == retry.at;
        };
        let skipped = (retry.at - self.at) as u64;
        let lines_up = |mtu: Mtu| {
            let offset = skipped.saturating_mul(mtu.bytes().into());
            let inside = offset.saturating_add(part.len.into()) <= read.len.into();
            part.va == read.va.wrapping_add(offset) && (inside || skipped == 0)
        };
        self.is_read() && retry.is_read() && read.rkey == part.rkey && possible(mtu).any(lines_up)
    }

    /// Whether the two, whose headers are alike, surely carry different data.
    pub fn has_other_data(&self, other: &Sent) -> bool {
        let seals = self.seal.zip(other.seal).filter(|_| !self.is_read());
        !compatible(self.digest, other.digest)
            || seals.is_some_and(|(one, other)| !one.has_payload_of(&other))
    }

    /// From the BTH to the ICRC.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.opcode.headers_len() + self.payload_len.next_multiple_of(4) as usize + icrc::LEN
    }

    pub fn has_headers_of(&self, other: &Sent) -> bool {
        (self.opcode, self.payload_len) == (other.opcode, other.payload_len)
            && compatible(self.target, other.target)
    }
}

#[inline(always)]
fn digest(bytes: &[u8], in_headers: (Option<u32>, Option<(u64, u64)>)) -> u32 {
    let mut hasher = FxHasher::default();
    hasher.write(bytes);
    if in_headers != (None, None) {
        in_headers.hash(&mut hasher);
    }
    hasher.finish() as u32
}

impl std::fmt::Display for Sent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} with PSN {}", self.opcode, self.psn())?;
        match self.target {
            Some(Reth { va, rkey, len }) => write!(f, ", {len} bytes at {va:#x}, key {rkey:#x}"),
            None => write!(f, ", {} bytes", self.payload_len),
        }
    }
}

/// Only a First or a Middle is surely full.
#[inline(always)]
pub fn mtu_shown_by(packet: &Packet<'_>) -> Option<Mtu> {
    (!packet.opcode().position().ends()).then(|| Mtu::from_bytes(packet.payload_len as u64))?
}

/// The path MTU, or all of them if it is not known.
pub fn possible(mtu: Option<Mtu>) -> impl Iterator<Item = Mtu> {
    let all = Mtu::ALL.into_iter();
    all.filter(move |each| mtu.is_none_or(|known| known == *each))
}

/// How a request stands to those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// It follows the newest.
    Next,
    /// The PSNs from this one up to it were not seen.
    Ahead(At),
    /// It was not seen before, though later ones were. It belongs at this index.
    Late(usize),
    /// The request at this index, or a part of it, is sent again.
    Repeat(usize),
    /// It has a PSN of the request at this index, and is another request.
    Clash(usize),
    /// Older than all that is remembered.
    Forgotten,
}

/// The newest requests of one flow.
#[derive(Debug, Default)]
pub struct History {
    pub sent: VecDeque<Sent>,
    /// The length of the longest request that is no longer remembered.
    pub longest_forgotten: Option<usize>,
    /// That of the longest of all.
    longest: usize,
}

impl History {
    /// How many requests have PSNs up to `at`.
    #[inline(always)]
    pub fn count_up_to(&self, at: At) -> usize {
        match self.sent.back() {
            Some(newest) if at < newest.at => self.search(at, newest.at - at),
            _ => self.sent.len(),
        }
    }

    /// `behind` is how far the newest request lies beyond `at`.
    fn search(&self, at: At, behind: At) -> usize {
        // Most requests have one PSN each, and a search would visit many that have left the cache.
        match self.sent.len().checked_sub(behind as usize) {
            Some(count @ 1..) if self.sent[count - 1].at <= at && at < self.sent[count].at => count,
            _ => self.sent.partition_point(|sent| sent.at <= at),
        }
    }

    /// The index of the request that has, or may have, this PSN.
    #[inline]
    pub fn owner(&self, at: At, mtu: Option<Mtu>) -> Option<usize> {
        let index = self.count_up_to(at).checked_sub(1)?;
        (at < self.sent[index].end(mtu).1).then_some(index)
    }

    #[inline]
    pub fn next(&self, mtu: Option<Mtu>) -> Option<(At, At)> {
        self.sent.back().map(|newest| newest.end(mtu))
    }

    pub fn relate(&self, new: &Sent, mtu: Option<Mtu>) -> Relation {
        let count = self.count_up_to(new.at);
        let Some(index) = count.checked_sub(1) else {
            return match self.longest_forgotten.is_some() {
                true => Relation::Forgotten,
                false => Relation::Late(0),
            };
        };
        let before = &self.sent[index];
        let (least, most) = before.end(mtu);
        if new.at < most && before.is_asked_again_by(new, mtu)
            || new.at == before.at && before.has_headers_of(new)
        {
            Relation::Repeat(index)
        } else if new.at < least {
            Relation::Clash(index)
        } else if count < self.sent.len() {
            Relation::Late(count)
        } else if new.at == least || before.may_end_at(new.at, mtu) {
            Relation::Next
        } else {
            Relation::Ahead(most.min(new.at - 1))
        }
    }

    /// The request that surely ends right before `at`.
    #[inline(always)]
    pub fn predecessor(&self, at: At, mtu: Option<Mtu>) -> Option<&Sent> {
        let before = &self.sent[self.count_up_to(at - 1).checked_sub(1)?];
        (before.end(mtu) == (at, at)).then_some(before)
    }

    /// The request after this one, if it has one of its PSNs and is no retry.
    #[inline]
    pub fn overlapping(&self, index: usize, mtu: Option<Mtu>) -> Option<&Sent> {
        let (read, next) = (&self.sent[index], self.sent.get(index + 1)?);
        let is_apart =
            next.at >= read.end(mtu).0 || read.is_asked_again_by(next, mtu) || read.reshaped;
        (!is_apart).then_some(next)
    }

    pub fn replace(&mut self, index: usize, sent: Sent) {
        self.longest = self.longest.max(sent.len());
        self.sent[index] = sent;
    }

    #[inline(always)]
    pub fn insert(&mut self, index: usize, sent: Sent, depth: usize) {
        self.longest = self.longest.max(sent.len());
        match index == self.sent.len() {
            true => self.sent.push_back(sent),
            false => self.sent.insert(index, sent),
        }
        self.forget_beyond(depth);
    }

    /// Adds a copy as the newest, and lends it. [`Self::forget_beyond`] must follow.
    #[inline(always)]
    pub fn push(&mut self, sent: &Sent) -> &mut Sent {
        self.longest = self.longest.max(sent.len());
        let kept = self.sent.push_back_mut(*sent);
        // The places ahead were last used a whole history ago, perhaps on another core.
        prefetch(
            std::ptr::from_ref(kept).wrapping_add(3).cast(),
            size_of::<Sent>(),
        );
        kept
    }

    #[inline(always)]
    pub fn forget_beyond(&mut self, depth: usize) {
        while self.sent.len() >= depth {
            // The oldest has long left the cache, so it is read only if it may be the longest.
            if self.longest_forgotten != Some(self.longest) {
                self.longest_forgotten = self.longest_forgotten.max(Some(self.sent[0].len()));
            }
            self.sent.pop_front();
            // The depth falls as flows are added.
            if self.sent.len() < depth && self.sent.capacity() > depth {
                self.sent.shrink_to(depth);
            }
        }
    }
}
