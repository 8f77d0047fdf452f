//! Some records in a row, and all that can be found out about each by itself.

use std::ops::Range;

use super::{BATCH, Consumer};
use crate::capture::{About, Error, Reader, Record, Shape, Share};
use crate::diagnose::{Ahead, Dissected, Vetted};
use crate::inspection::observation_of;
use crate::wire::{Frame, Icrc, Roce};

/// A batch goes on to the end of what has been read.
const OVERRUN: usize = 256 << 10;
/// A share may have more records than were expected.
const MOST: Size = Size {
    bytes: BATCH.bytes + OVERRUN,
    records: 2 * BATCH.records,
};
const PREFETCH_DISTANCE: usize = 6;
/// The least that a file adds to a frame.
const RECORD_HEADER: usize = 16;

#[derive(Clone, Copy)]
pub struct Size {
    pub bytes: usize,
    pub records: usize,
}

#[derive(Default)]
pub struct Batch {
    records: Vec<Kept>,
    /// Those that are not plain, without their bytes, and with their comments.
    others: Vec<(Record<'static>, Option<Range<usize>>)>,
    comments: String,
    /// The input as it was read, and the addresses that this has while the reader holds it.
    input: Vec<u8>,
    lent: Range<usize>,
    /// What the start of `input` holds for the next turn.
    share: Option<Share>,
    /// Of the frames that do not lie in `input`.
    copies: Vec<u8>,
    /// Of all frames.
    len: usize,
}

struct Kept {
    bytes: Range<u32>,
    is_copy: bool,
    form: Form,
}

enum Form {
    Plain(About, Shape),
    /// With this index among the others.
    Other(usize),
}

/// The frames of a batch.
pub struct Parsed<'a> {
    /// For each record.
    frames: Vec<(Option<Icrc>, Option<Vetted<'a>>)>,
    /// For each record that is not vetted.
    dissected: Vec<Dissected<'a>>,
}

impl Batch {
    /// Copies records. Says whether there may be more.
    pub fn fill(&mut self, reader: &mut Reader<'_>, size: Size) -> Result<bool, Error> {
        self.records.clear();
        self.others.clear();
        self.comments.clear();
        self.copies.clear();
        self.len = 0;
        while !self.has(size) && !reader.is_in_share() {
            let Some(record) = &reader.next_record()? else {
                return Ok(false);
            };
            self.keep_other(record);
            // A batch that ends with what has been read leaves little to move to the next buffer.
            while !(self.lent.is_empty() && self.has(size))
                && let Some(plain) = reader.next_plain()
            {
                self.keep(plain.bytes, Form::Plain(plain.about, plain.shape));
            }
        }
        Ok(true)
    }

    /// As [`Self::fill`], but the frames stay where they are read to. A batch that was read ahead
    /// has the size that was given the time before.
    pub fn fill_in_place(&mut self, reader: &mut Reader<'_>, size: Size) -> Result<bool, Error> {
        (self.input).resize(self.input.len().max(size.bytes + OVERRUN), 0);
        let addresses = self.input.as_ptr_range();
        self.lent = addresses.start.addr()..addresses.end.addr();
        reader.lend(std::mem::take(&mut self.input), self.share.as_ref());
        // To stop within a share would waste the other thread's.
        let most = self.share.as_ref().map_or(size, |_| MOST);
        let has_more = self.fill(reader, most);
        (self.input, self.lent) = (reader.reclaim(), 0..0);
        let record_len = self.len / self.records.len().max(1) + RECORD_HEADER;
        self.share = reader.deal(size.bytes.min(size.records * record_len));
        has_more
    }

    /// Once the frames are no longer needed.
    pub fn read_ahead(&mut self) {
        if let Some(share) = &mut self.share {
            share.read_into(&mut self.input);
        }
    }

    fn has(&self, size: Size) -> bool {
        self.len >= size.bytes || self.records.len() >= size.records
    }

    fn keep_other(&mut self, record: &Record<'_>) {
        self.keep(record.bytes, Form::Other(self.others.len()));
        let bare = Record {
            bytes: &[],
            comment: None,
            ..*record
        };
        let comment = record.comment.map(|comment| {
            self.comments.push_str(comment);
            self.comments.len() - comment.len()..self.comments.len()
        });
        self.others.push((bare, comment));
    }

    #[inline(always)]
    fn keep(&mut self, bytes: &[u8], form: Form) {
        let is_copy = !self.lent.contains(&bytes.as_ptr().addr());
        let start = if is_copy {
            self.copies.extend_from_slice(bytes);
            self.copies.len() - bytes.len()
        } else {
            bytes.as_ptr().addr() - self.lent.start
        };
        self.len += bytes.len();
        let bytes = start as u32..(start + bytes.len()) as u32;
        self.records.push(Kept {
            bytes,
            is_copy,
            form,
        });
    }

    #[inline(always)]
    fn bytes_of(&self, kept: &Kept) -> &[u8] {
        let all = if kept.is_copy {
            &self.copies
        } else {
            &self.input
        };
        &all[kept.bytes.start as usize..kept.bytes.end as usize]
    }

    /// Calls `take` in two places, so that it is compiled for plain records by itself.
    #[inline(always)]
    fn with_record<'b, T>(&'b self, kept: &Kept, take: impl FnOnce(&Record<'b>) -> T) -> T {
        let bytes = self.bytes_of(kept);
        match kept.form {
            Form::Plain(about, _) => take(&about.record(bytes)),
            Form::Other(index) => {
                let (record, comment) = &self.others[index];
                take(&Record {
                    bytes,
                    comment: comment.clone().map(|range| &self.comments[range]),
                    ..*record
                })
            }
        }
    }

    /// `None` unless it is RoCE.
    #[inline(always)]
    fn icrc_of(&self, kept: &Kept, udp_port: u16) -> Option<Icrc> {
        let bytes = self.bytes_of(kept);
        match kept.form {
            Form::Plain(_, shape) => Some(shape.icrc(bytes)),
            Form::Other(index) => {
                let frame = Frame::parse(bytes, self.others[index].0.start, udp_port);
                frame.roce().map(Roce::icrc)
            }
        }
    }

    #[inline(never)]
    pub fn parse(&self, udp_port: u16) -> Parsed<'_> {
        let mut frames = Vec::with_capacity(self.records.len());
        for kept in &self.records {
            let icrc = self.icrc_of(kept, udp_port);
            let (_, vetted) = frames.push_mut((icrc, None));
            self.with_record(
                kept,
                #[inline(always)]
                |record| Vetted::put(vetted, &observation_of(record, icrc), udp_port),
            );
        }
        let all = self.records.iter().zip(&frames);
        let rest =
            all.filter_map(|(kept, (icrc, vetted))| vetted.is_none().then_some((kept, *icrc)));
        let mut dissected = Vec::from_iter(rest.clone().map(|(kept, _)| {
            let (bytes, start) = self.with_record(kept, |record| (record.bytes, record.start));
            Dissected::unaddressed(Frame::parse(bytes, start, udp_port), start)
        }));
        for ((_, icrc), frame) in rest.zip(&mut dissected) {
            frame.address();
            if let Some(Icrc::Bad { .. }) = icrc {
                frame.segments();
            }
        }
        Parsed { frames, dissected }
    }

    pub fn give(&self, parsed: &Parsed<'_>, consumer: &mut impl Consumer) {
        let mut rest = parsed.dissected.iter();
        let mut upcoming = parsed.frames.iter().skip(PREFETCH_DISTANCE);
        for (kept, (icrc, vetted)) in self.records.iter().zip(&parsed.frames) {
            if let Some((_, Some(vetted))) = upcoming.next() {
                vetted.prefetch();
            }
            let frame = match vetted {
                Some(vetted) => Ahead::Vetted(vetted),
                None => Ahead::Dissected(rest.next().expect("each frame is one of the two")),
            };
            self.with_record(
                kept,
                #[inline(always)]
                |record| consumer.take(record, frame, *icrc),
            );
        }
    }
}
