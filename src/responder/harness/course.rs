//! Where in the pattern each packet of one sender belongs.
//!
//! That is its address, or in a SEND its offset, plus a shift. The shift changes only where a
//! pattern may run on: at the start of a SEND, where a ring wraps, and after an immediate.

use super::pattern::Pattern;
use crate::connect::spec::{PatternKind, PatternOrigin};
use crate::wire::{Packet, Psn, Transport};

/// So many bytes of a packet decide between two offsets.
const HEAD: usize = 64;
/// No longer message is taken for metadata unless the user says so.
const MAX_GUESSED_METADATA: usize = 256;

/// The data of one packet.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    pub data: &'a [u8],
    /// Its offset if the pattern does not run on.
    pub place: u64,
    /// The address and the length of the WRITE that it begins.
    pub write: Option<(u64, u64)>,
    pub starts: bool,
}

/// How one sender has gone through the pattern.
#[derive(Debug, Default)]
pub struct Course {
    shift: u64,
    /// The offset after its last data.
    next: Option<u64>,
    /// `None` while the data fits both a pattern that runs on and one that does not.
    runs_on: Option<bool>,
    /// A PRBS that was found again after a gap counts from there.
    reseeded: Option<PatternKind>,
    next_psn: Option<Psn>,
    follows_gap: bool,
    follows_immediate: bool,
    /// The end of its first WRITE. A ring wraps to an address before that.
    first_end: Option<u64>,
    has_plain_writes: bool,
    /// What the first short WRITE with an immediate turned out to be: data, or this much metadata.
    guessed_metadata: Option<usize>,
}

impl Course {
    /// Says whether packets were lost before this one.
    pub fn count(&mut self, packet: &Packet<'_>) -> bool {
        let is_reliable = packet
            .opcode()
            .transport()
            .is_some_and(Transport::is_reliable);
        let expected = self.next_psn.replace(packet.psn() + 1);
        // A sender whose PSN stands still has lost nothing.
        let is_gap =
            !is_reliable && expected.is_some_and(|it| it != packet.psn() && it - 1 != packet.psn());
        self.follows_gap |= is_gap;
        is_gap
    }

    /// We have lost packets ourselves.
    pub fn lose_track(&mut self) {
        self.follows_gap = true;
    }

    /// Whether a whole WRITE with an immediate is metadata. Also says if that is news.
    pub fn is_metadata(&mut self, pattern: Pattern, data: &[u8]) -> (bool, bool) {
        if !self.has_plain_writes || !(16..=MAX_GUESSED_METADATA).contains(&data.len()) {
            return (false, false);
        }
        let (is_first, near) = (self.guessed_metadata.is_none(), self.next.unwrap_or(0));
        let len = *self.guessed_metadata.get_or_insert_with(|| {
            let is_data = data.chunks_exact(16).any(|piece| pattern.has(piece, near));
            if is_data { 0 } else { data.len() }
        });
        (len == data.len(), is_first && len > 0)
    }

    /// Takes note of a packet, after [`Self::locate`] if it had data.
    pub fn pass(&mut self, packet: &Packet<'_>) {
        let has_immediate = packet.headers.immediate.is_some();
        self.follows_immediate =
            has_immediate || self.follows_immediate && packet.payload.is_empty();
        self.has_plain_writes |= packet.headers.reth.is_some() && !has_immediate;
    }

    /// Whether the data has shown that the pattern runs on.
    pub fn runs_on(&self) -> bool {
        self.runs_on == Some(true)
    }

    /// Whether the next WRITE begins a frame, and so may skip addresses.
    pub fn is_between_frames(&self) -> bool {
        self.follows_immediate && (self.has_plain_writes || self.runs_on())
    }

    /// The pattern, and the offset in it at which this data should be.
    pub fn locate(
        &mut self,
        origin: PatternOrigin,
        mut pattern: Pattern,
        part: Part<'_>,
    ) -> (Pattern, u64) {
        let runs_on = match origin {
            _ if matches!(pattern.kind, PatternKind::Address(_)) => Some(false),
            PatternOrigin::Region | PatternOrigin::Message => Some(false),
            PatternOrigin::Frame | PatternOrigin::Stream => Some(true),
            PatternOrigin::Any => self.runs_on,
        };
        if runs_on == Some(false) {
            return (pattern, part.place);
        }
        let follows_gap = std::mem::take(&mut self.follows_gap);
        let is_new_frame = origin == PatternOrigin::Frame && self.follows_immediate;
        let next = self.next.filter(|_| !is_new_frame);
        self.reseeded.take_if(|_| is_new_frame);
        pattern.kind = self.reseeded.unwrap_or(pattern.kind);
        let head = &part.data[..part.data.len().min(HEAD)];
        let errors = |offset: u64| {
            let due = pattern.bytes(offset, head.len());
            due.iter().zip(head).filter(|(due, is)| due != is).count()
        };
        let may_jump = part.starts
            && part.write.is_none_or(|(va, len)| {
                let wraps = self.first_end.is_some_and(|end| va < end);
                self.first_end.get_or_insert(va.saturating_add(len));
                wraps || self.follows_immediate || origin != PatternOrigin::Any
            });
        let mut offset = match (may_jump, next, runs_on) {
            (false, ..) => part.place.wrapping_add(self.shift),
            (_, _, Some(_)) => next.unwrap_or(0),
            (_, Some(next), None) if next != part.place => {
                let (running, standing) = (errors(next), errors(part.place));
                if running.min(standing) == 0 && running != standing && !follows_gap {
                    self.runs_on = Some(running == 0);
                }
                if running < standing { next } else { part.place }
            }
            _ => part.place,
        };
        if follows_gap && errors(offset) > 0 {
            match pattern.resume(head, offset) {
                Some(found) => {
                    (pattern, offset) = found;
                    self.reseeded = Some(pattern.kind);
                }
                None => self.follows_gap = true,
            }
        }
        self.shift = offset.wrapping_sub(part.place);
        self.next = Some(offset.wrapping_add(part.data.len() as u64));
        (pattern, offset)
    }
}
