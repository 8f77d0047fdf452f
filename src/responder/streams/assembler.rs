//! Puts one stream's packets together as frames, and works out which frames a gap has hit.
//!
//! A gap's PSNs say how many packets are missing. Where they belong follows from the ring's
//! addresses if those are known, and otherwise from the frames that came whole.

use std::time::Duration;

use super::frame::{Cause, Frame, Source, State};
use super::partial::Open;
use crate::connect::spec::{Ring, StreamSpec};
use crate::wire::{Mtu, Position, Psn, PsnOrder};

/// A packet this little behind is late or repeated. Further back, the sender has begun again.
pub const LATE: u32 = 64;
/// A jump this far to the stream's first PSN is a new start, and not a loss.
const FAR: u32 = 1 << 16;

/// One packet of a SEND or a WRITE.
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    pub psn: Psn,
    pub position: Position,
    /// `None` in a SEND, and in a packet that was refused.
    pub va: Option<u64>,
    /// From its RETH.
    pub message_len: Option<u64>,
    pub data: &'a [u8],
    pub metadata: &'a [u8],
    pub immediate: Option<u32>,
    /// A NIC would have stored none of it.
    pub is_refused: bool,
    /// What a gap before it would come of.
    pub gap_cause: Cause,
}

impl Piece<'_> {
    fn len(&self) -> u64 {
        self.data.len() as u64
    }
}

/// Where frames go, and on what terms.
pub struct Outlet<'a> {
    pub time: Duration,
    /// How many bytes of a frame may be kept. `None` if nobody takes the data.
    pub room: Option<u64>,
    pub frames: &'a mut Vec<Frame>,
}

/// Of a whole frame. Each is `None` if the one before was different.
#[derive(Clone, Copy, Debug, Default)]
struct Shape {
    len: Option<u64>,
    packets: Option<u64>,
}

/// How a frame has ended.
#[derive(Clone, Copy)]
enum End<'a> {
    With(&'a Piece<'a>),
    InGap(Cause),
    /// The next has begun, or its slot is full.
    Silently,
    Stopped,
}

/// The frames of one stream.
#[derive(Debug)]
pub struct Assembler {
    source: Source,
    spec: StreamSpec,
    /// `None` where any PSN may come next.
    pub next_psn: Option<Psn>,
    first_psn: Option<Psn>,
    /// The PSN has moved, which on UC and UD it need not.
    counts_psns: bool,
    open: Option<Open>,
    number: u64,
    next_slot: Option<u64>,
    /// The length and the packets of the last whole frame.
    last_whole: Option<(u64, u64)>,
    shape: Shape,
    packet_len: u64,
    /// Whether frames end with an immediate. `None` until one has ended.
    pub has_immediates: Option<bool>,
    pub packets_lost: u64,
    /// Packets that came again, or after their frame had ended.
    pub packets_late: u64,
    /// Packets whose data is in no slot of the ring.
    pub packets_outside: u64,
}

impl Assembler {
    pub fn new(source: Source, spec: StreamSpec, first_psn: Option<Psn>) -> Assembler {
        Assembler {
            source,
            spec,
            next_psn: first_psn,
            first_psn,
            counts_psns: false,
            open: None,
            number: 0,
            next_slot: None,
            last_whole: None,
            shape: Shape::default(),
            packet_len: 0,
            has_immediates: None,
            packets_lost: 0,
            packets_late: 0,
            packets_outside: 0,
        }
    }

    pub fn metadata_len(&self) -> usize {
        self.spec.metadata
    }

    pub fn ring(&mut self) -> Option<&mut Ring> {
        self.spec.ring.as_mut()
    }

    /// How many bytes it holds.
    pub fn held(&self) -> u64 {
        let data = self.open.as_ref().and_then(|open| open.data.as_ref());
        data.map_or(0, |data| data.len() as u64)
    }

    pub fn take(&mut self, piece: &Piece<'_>, out: &mut Outlet<'_>) {
        self.packet_len = self.packet_len.max(piece.len());
        if self.first_psn.is_none() && self.has_counted_from_zero(piece) {
            (self.first_psn, self.next_psn) = (Some(Psn::new(0)), Some(Psn::new(0)));
        }
        let first_psn = *self.first_psn.get_or_insert(piece.psn);
        let order = self.next_psn.map(|next| piece.psn.relative_to(next));
        self.counts_psns |= piece.psn != first_psn;
        match order {
            Some(PsnOrder::Behind(..=LATE)) if self.counts_psns => {
                // A NIC completes a late message like any other.
                if self.spec.is_per_message && !piece.is_refused {
                    self.packets_late += 1;
                    return self.add(piece, out);
                }
                return self.fill_in(piece, out);
            }
            Some(PsnOrder::Ahead(gap)) if gap < FAR || piece.psn != first_psn => {
                self.pass_gap(gap.into(), piece, out)
            }
            Some(PsnOrder::Expected | PsnOrder::Behind(..=LATE)) | None => {}
            Some(_) => self.close(End::Stopped, out),
        }
        self.next_psn = Some(piece.psn + 1);
        self.add(piece, out);
    }

    /// No more of the open frame will come.
    pub fn stop(&mut self, out: &mut Outlet<'_>) {
        self.close(End::Stopped, out);
    }

    /// Whether a first packet lies where a sender that began at PSN 0 would have put it.
    fn has_counted_from_zero(&self, piece: &Piece<'_>) -> bool {
        let offset = u64::from(piece.psn.value()) * piece.len();
        self.place_of(piece) == Some((0, offset)) && offset > 0
    }

    /// Its slot, and its offset in that.
    fn place_of(&self, piece: &Piece<'_>) -> Option<(u64, u64)> {
        let ring = self.spec.ring?;
        let is_empty = piece.data.is_empty() && piece.metadata.is_empty();
        let offset = piece.va.filter(|_| !is_empty)?.checked_sub(ring.va?)?;
        let slot = offset / ring.stride;
        (ring.slots.is_none_or(|slots| slot < slots)).then_some((slot, offset % ring.stride))
    }

    fn ends_frame(&self, piece: &Piece<'_>) -> bool {
        match self.spec.is_per_message {
            true => piece.position.ends(),
            false => piece.immediate.is_some(),
        }
    }

    fn open_frame(&mut self, out: &Outlet<'_>) -> &mut Open {
        self.open.get_or_insert_with(|| {
            let likely = self.shape.len.unwrap_or(0);
            let data = (out.room).map(|room| Vec::with_capacity(likely.min(room) as usize));
            Open::new(data, self.number == 0)
        })
    }

    fn add(&mut self, piece: &Piece<'_>, out: &mut Outlet<'_>) {
        let is_per_message = self.spec.is_per_message;
        if is_per_message && piece.position.starts() {
            self.close(End::Silently, out);
        }
        match (self.spec.ring, self.place_of(piece)) {
            (Some(ring), Some(place)) => self.add_to_ring(ring, place, piece, out),
            // A WRITE to another place, such as a pointer or a doorbell.
            (Some(_), None) if piece.is_refused => {}
            (Some(_), None) if self.open.is_some() => {
                self.packets_outside += u64::from(piece.va.is_some() && piece.len() > 0);
            }
            (Some(_), None) => {
                self.packets_outside += u64::from(piece.len() > 0);
                self.has_immediates = piece.immediate.map(|_| true).or(self.has_immediates);
                return;
            }
            (None, _) => {
                let open = self.open_frame(out);
                if is_per_message && let Some(len) = piece.message_len {
                    open.announced = Some((len, len.div_ceil(piece.len().max(1)).max(1)));
                }
                open.va = (open.va).or(piece.va.map(|va| va.wrapping_sub(open.cursor)));
                if !piece.is_refused {
                    open.store(open.cursor, piece.data, out.room.unwrap_or(0));
                }
                open.cursor += piece.len();
                open.next_va = piece.va.map(|va| va.wrapping_add(piece.len()));
            }
        }
        let open = self.open_frame(out);
        open.packets += 1;
        if piece.is_refused {
            open.refuse(piece.position.starts(), piece.gap_cause);
        }
        if self.ends_frame(piece) {
            self.close(End::With(piece), out);
        } else if self.has_immediates == Some(false) && self.is_slot_full() {
            self.close(End::Silently, out);
        }
    }

    fn is_slot_full(&self) -> bool {
        (self.open.as_ref().zip(self.spec.ring))
            .is_some_and(|(it, ring)| it.has_all_up_to(ring.size))
    }

    /// Whether bytes at this place cannot be of the open frame.
    fn is_elsewhere(&self, ring: Ring, (slot, offset): (u64, u64), len: u64) -> bool {
        self.open.as_ref().is_some_and(|open| {
            open.slot.is_some_and(|own| own != slot)
                || open.has_any_of(&(offset..ring.size.min(offset + len)))
        })
    }

    fn add_to_ring(
        &mut self,
        ring: Ring,
        (mut slot, mut offset): (u64, u64),
        piece: &Piece<'_>,
        out: &mut Outlet<'_>,
    ) {
        let (mut rest, mut is_outside) = (piece.data, piece.len() > 0);
        loop {
            let (part, beyond) = rest.split_at(rest.len().min((ring.stride - offset) as usize));
            if self.is_elsewhere(ring, (slot, offset), part.len() as u64) {
                self.close(End::Silently, out);
            }
            let open = self.open_frame(out);
            open.slot = Some(slot);
            open.va = ring.va.map(|va| va.wrapping_add(slot * ring.stride));
            let in_frame = part.len().min(ring.size.saturating_sub(offset) as usize);
            open.store(offset, &part[..in_frame], out.room.unwrap_or(0));
            is_outside &= in_frame == 0;
            (slot, offset, rest) = (slot + 1, 0, beyond);
            if rest.is_empty() || ring.slots == Some(slot) {
                self.packets_outside += u64::from(is_outside || !rest.is_empty());
                return;
            }
        }
    }

    /// A packet that was overtaken may still mend the open frame.
    fn fill_in(&mut self, piece: &Piece<'_>, out: &Outlet<'_>) {
        let (place, ring) = (self.place_of(piece), self.spec.ring);
        let hole = self.open.as_mut().and_then(|open| {
            let (offset, end) = match ring {
                Some(ring) => (place.filter(|it| Some(it.0) == open.slot)?.1, ring.size),
                None => (piece.va?.checked_sub(open.va?)?, open.cursor),
            };
            let range = offset..offset.checked_add(piece.len())?;
            let fits = !range.is_empty() && range.end <= end && !open.has_any_of(&range);
            fits.then_some((open, offset))
        });
        match hole {
            Some((open, offset)) => {
                open.store(offset, piece.data, out.room.unwrap_or(0));
                self.packets_lost = self.packets_lost.saturating_sub(1);
            }
            None => self.packets_late += 1,
        }
    }

    fn packets_per_frame(&self, next: &Piece<'_>) -> Option<u64> {
        let packets_of = |len: u64| len.div_ceil(self.packet_len.max(1)).max(1);
        self.shape.packets.or(match self.spec.ring {
            Some(ring) => Some(packets_of(ring.size) + u64::from(self.spec.metadata > 0)),
            None if !self.spec.is_per_message => None,
            None if next.position == Position::Only => Some(1),
            None => next.message_len.map(packets_of),
        })
    }

    /// How many frames end within a gap, and how many of its packets belong to the frame after.
    fn divide_gap(&self, gap: u64, next: &Piece<'_>) -> (u64, u64) {
        let usual = self.packets_per_frame(next);
        let left = self.open.as_ref().map_or(usual, |open| {
            let all = open.announced.map(|(_, packets)| packets).or(usual)?;
            all.checked_sub(open.packets).filter(|left| *left > 0)
        });
        let (ended, rest) = match (left, usual) {
            (Some(left), _) if gap < left => (0, gap),
            (Some(left), Some(usual)) => (1 + (gap - left) / usual, (gap - left) % usual),
            (Some(left), None) => (1, gap - left),
            (None, _) if self.distance_to(next, gap) == Some(None) && !self.ends_frame(next) => {
                (1, gap - 1)
            }
            (None, _) => (0, gap),
        };
        match (
            self.spec.ring.zip(self.place_of(next)),
            self.spec.is_per_message,
        ) {
            (Some((ring, place)), _) => (self.slots_passed(ring, place, next, ended, gap), rest),
            (_, true) if next.position.starts() => (ended + u64::from(rest > 0), 0),
            (_, true) => (ended, rest.max(1)),
            _ => (ended, rest),
        }
    }

    /// The slots tell exactly but for whole turns of the ring, and the `estimate` tells those.
    fn slots_passed(
        &self,
        ring: Ring,
        place: (u64, u64),
        next: &Piece<'_>,
        estimate: u64,
        gap: u64,
    ) -> u64 {
        let least = u64::from(self.is_elsewhere(ring, place, next.len()));
        let most = gap + u64::from(self.open.is_some());
        let current = (self.open.as_ref().and_then(|open| open.slot)).or(self.next_slot);
        let passed = current.and_then(|current| match ring.slots {
            Some(slots) => {
                let ahead = (place.0 + slots - current % slots) % slots;
                Some(ahead + (estimate.saturating_sub(ahead) + (slots - 1) / 2) / slots * slots)
            }
            None => (place.0.checked_sub(current)).filter(|_| self.shape.packets.is_none()),
        });
        (passed.filter(|passed| *passed <= most).unwrap_or(estimate)).max(least)
    }

    /// The bytes from the open frame's last WRITE to this one. The inner `None` says that the
    /// packets of the gap cannot have held those.
    fn distance_to(&self, next: &Piece<'_>, gap: u64) -> Option<Option<u64>> {
        let distance = next.va?.checked_sub(self.open.as_ref()?.next_va?);
        Some(distance.filter(|it| *it <= gap * u64::from(Mtu::Mtu4096.bytes())))
    }

    fn pass_gap(&mut self, gap: u64, next: &Piece<'_>, out: &mut Outlet<'_>) {
        self.packets_lost += gap;
        let ((ended, rest), cause) = (self.divide_gap(gap, next), next.gap_cause);
        if ended > 0 {
            let lost = ended - u64::from(self.open.is_some());
            self.close(End::InGap(cause), out);
            if lost > 0 {
                self.next_slot = self.next_slot.map(|slot| slot + lost);
                let frame = self.frame(State::Lost, Some(cause), lost, out);
                let data = out.room.map(|_| Vec::new());
                out.frames.push(Frame { data, ..frame });
            }
        }
        let has_hole = self.place_of(next).is_some_and(|(_, offset)| offset > 0);
        if rest == 0 && !has_hole {
            return;
        }
        let (distance, shape, packet_len) =
            (self.distance_to(next, rest), self.shape, self.packet_len);
        let is_last = self.ends_frame(next);
        let open = self.open_frame(out);
        open.blame(cause);
        open.packets += rest;
        let by_shape = (shape
            .len
            .filter(|_| is_last && shape.packets == Some(open.packets + 1)))
        .and_then(|len| len.checked_sub(open.cursor + next.len()));
        open.cursor += by_shape.or(distance.flatten()).unwrap_or(rest * packet_len);
    }

    fn frame(&mut self, state: State, cause: Option<Cause>, count: u64, out: &Outlet<'_>) -> Frame {
        self.number += count;
        Frame {
            source: self.source,
            number: self.number - count,
            count,
            state,
            cause,
            time: out.time,
            va: None,
            len: 0,
            immediate: None,
            missing: Vec::new(),
            lacks_end: false,
            discarded: 0,
            metadata: Vec::new(),
            data: None,
        }
    }

    fn len_of(&self, open: &Open, last: Option<&Piece<'_>>) -> u64 {
        match (self.spec.ring, last) {
            (Some(ring), _) => {
                let field = |(at, last): (usize, &Piece<'_>)| {
                    last.metadata.get(at..)?.first_chunk().copied()
                };
                let stated = ring.len_in_metadata.zip(last).and_then(field);
                stated.map_or(ring.size, |len| ring.size.min(u64::from_be_bytes(len)))
            }
            (None, Some(_)) => open.cursor,
            (None, None) => {
                let announced = open.announced.map(|(len, _)| len);
                announced.or(self.shape.len).unwrap_or(0).max(open.cursor)
            }
        }
    }

    fn close(&mut self, end: End<'_>, out: &mut Outlet<'_>) {
        let Some(mut open) = self.open.take() else {
            return;
        };
        let last = match end {
            End::With(piece) => Some(piece),
            _ => None,
        };
        let len = self.len_of(&open, last);
        let missing = open.missing(len);
        let may_end_silently = self.spec.ring.is_some() && self.spec.metadata == 0;
        let lacks_end = match end {
            End::With(piece) => piece.is_refused,
            End::Silently => !may_end_silently,
            End::InGap(_) | End::Stopped => !may_end_silently || self.has_immediates == Some(true),
        };
        if let End::InGap(cause) = end {
            open.blame(cause);
        }
        let is_cut = |gap: &std::ops::Range<u64>| {
            gap.start == 0 && open.is_first || gap.end == len && matches!(end, End::Stopped)
        };
        let is_partial = missing.iter().all(is_cut) && (!lacks_end || matches!(end, End::Stopped));
        let (state, cause) = match open.cause {
            _ if missing.is_empty() && !lacks_end => (State::Whole, None),
            None if is_partial => (State::Partial, None),
            cause => (State::Damaged, cause.or(Some(Cause::NotSent))),
        };
        if state == State::Whole {
            let before = self.last_whole.replace((len, open.packets));
            let (len_before, packets_before) = before.unwrap_or((len, open.packets));
            self.shape = Shape {
                len: (len == len_before).then_some(len),
                packets: (open.packets == packets_before).then_some(open.packets.max(1)),
            };
        }
        match end {
            End::With(_) => self.has_immediates = Some(true),
            End::Silently => self.has_immediates = self.has_immediates.or(Some(false)),
            _ => {}
        }
        self.next_slot = open.slot.or(self.next_slot).map(|slot| slot + 1);
        let mut data = open
            .data
            .filter(|_| out.room.is_some_and(|room| len <= room));
        data.iter_mut()
            .for_each(|data| data.resize(len as usize, 0));
        let frame = self.frame(state, cause, 1, out);
        out.frames.push(Frame {
            va: open.va,
            len,
            immediate: last.and_then(|piece| piece.immediate),
            missing,
            lacks_end: lacks_end && (last.is_none() || open.discarded == 0),
            discarded: open.discarded,
            metadata: last.map_or(Vec::new(), |piece| piece.metadata.to_vec()),
            data,
            ..frame
        });
    }
}
