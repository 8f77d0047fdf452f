//! Some records in a row, and all that can be found out about each by itself.

use std::ops::Range;

use super::Consumer;
use crate::capture::{About, Error, Reader, Record, Shape};
use crate::diagnose::{Ahead, Dissected, Vetted};
use crate::inspection::observation_of;
use crate::wire::{Bth, Frame, Icrc, Mtu, Operation, Roce, Start};

/// The headers, and all of a payload that the analyser looks at.
pub const HEAD: usize = 256;
/// A batch goes on to the end of what has been read.
const OVERRUN: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct Size {
    pub bytes: usize,
    pub records: usize,
}

#[derive(Clone, Copy)]
pub struct Plan {
    pub udp_port: u16,
    pub size: Size,
    /// Only the head of bulk data is given.
    pub cuts: bool,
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
    frames: Vec<(Computed, Option<Vetted<'a>>)>,
    /// For each record that is not vetted.
    dissected: Vec<Dissected<'a>>,
}

/// What is known of the ICRC of a record whose end may have been left out.
#[derive(Clone, Copy, Debug, Default)]
pub struct Computed {
    pub result: Option<Icrc>,
    /// Where the end was left out.
    pub on_wire: Option<u32>,
}

impl Computed {
    #[inline(always)]
    fn of_plain(frame: &[u8], shape: Shape, plan: &Plan) -> Computed {
        let (on_wire, correct) = shape.icrcs(frame);
        let is_good = on_wire == correct;
        Computed {
            result: Some(if is_good {
                Icrc::Good
            } else {
                Icrc::Bad { on_wire, correct }
            }),
            on_wire: (plan.cuts && is_good && is_bulk(shape.transport(frame))).then_some(on_wire),
        }
    }

    fn of_other(bytes: &[u8], start: Start, plan: &Plan) -> Computed {
        if start == Start::Ethernet
            && let Some(shape) = Shape::of(bytes, plan.udp_port)
        {
            return Computed::of_plain(bytes, shape, plan);
        }
        let frame = Frame::parse(bytes, start, plan.udp_port);
        let result = frame.roce().map(Roce::icrc);
        let may_cut = |roce: &&Roce<'_>| {
            plan.cuts
                && result == Some(Icrc::Good)
                && roce.offset < HEAD / 2
                && is_bulk(roce.transport())
        };
        let on_wire = frame.roce().filter(may_cut).and_then(Roce::icrc_on_wire);
        Computed { result, on_wire }
    }
}

/// A full packet of a WRITE or a READ response.
#[inline(always)]
fn is_bulk(transport: &[u8]) -> bool {
    let Some(bth) = Bth::parse(transport) else {
        return false;
    };
    let payload_len = transport.len().saturating_sub(bth.overhead());
    matches!(
        bth.opcode.operation(),
        Operation::Write | Operation::ReadResponse
    ) && Mtu::from_bytes(payload_len as u64).is_some()
}

impl Batch {
    /// Copies records. Says whether there may be more.
    pub fn fill(&mut self, reader: &mut Reader<'_>, size: Size) -> Result<bool, Error> {
        self.records.clear();
        self.others.clear();
        self.comments.clear();
        self.copies.clear();
        self.len = 0;
        while !self.has(size) {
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

    /// As [`Self::fill`], but the frames stay where they are read to.
    pub fn fill_in_place(&mut self, reader: &mut Reader<'_>, size: Size) -> Result<bool, Error> {
        (self.input).resize(self.input.len().max(size.bytes + OVERRUN), 0);
        let addresses = self.input.as_ptr_range();
        self.lent = addresses.start.addr()..addresses.end.addr();
        reader.lend(std::mem::take(&mut self.input));
        let has_more = self.fill(reader, size);
        (self.input, self.lent) = (reader.reclaim(), 0..0);
        has_more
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

    /// As much as is given with this ICRC.
    #[inline(always)]
    fn bytes_of(&self, kept: &Kept, icrc: Computed) -> &[u8] {
        let all = if kept.is_copy {
            &self.copies
        } else {
            &self.input
        };
        let bytes = &all[kept.bytes.start as usize..kept.bytes.end as usize];
        match icrc.on_wire {
            Some(_) => &bytes[..HEAD],
            None => bytes,
        }
    }

    /// Calls `take` in two places, so that it is compiled for plain records by itself.
    #[inline(always)]
    fn with_record<'b, T>(
        &'b self,
        kept: &Kept,
        icrc: Computed,
        take: impl FnOnce(&Record<'b>) -> T,
    ) -> T {
        let bytes = self.bytes_of(kept, icrc);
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

    #[inline(always)]
    fn icrc_of(&self, kept: &Kept, plan: &Plan) -> Computed {
        let bytes = self.bytes_of(kept, Computed::default());
        match kept.form {
            Form::Plain(_, shape) => Computed::of_plain(bytes, shape, plan),
            Form::Other(index) => Computed::of_other(bytes, self.others[index].0.start, plan),
        }
    }

    #[inline(never)]
    pub fn parse(&self, plan: &Plan) -> Parsed<'_> {
        let mut frames = Vec::with_capacity(self.records.len());
        for kept in &self.records {
            let icrc = self.icrc_of(kept, plan);
            let (_, vetted) = frames.push_mut((icrc, None));
            self.with_record(
                kept,
                icrc,
                #[inline(always)]
                |record| Vetted::put(vetted, &observation_of(record, icrc), plan.udp_port),
            );
        }
        let all = self.records.iter().zip(&frames);
        let rest =
            all.filter_map(|(kept, (icrc, vetted))| vetted.is_none().then_some((kept, *icrc)));
        let mut dissected = Vec::from_iter(rest.clone().map(|(kept, icrc)| {
            let (bytes, start) =
                self.with_record(kept, icrc, |record| (record.bytes, record.start));
            Dissected::unaddressed(Frame::parse(bytes, start, plan.udp_port), start)
        }));
        for ((_, icrc), frame) in rest.zip(&mut dissected) {
            frame.address();
            if let Some(Icrc::Bad { .. }) = icrc.result {
                frame.segments();
            }
        }
        Parsed { frames, dissected }
    }

    pub fn give(&self, parsed: &Parsed<'_>, consumer: &mut impl Consumer) {
        let mut rest = parsed.dissected.iter();
        for (kept, (icrc, vetted)) in self.records.iter().zip(&parsed.frames) {
            let frame = match vetted {
                Some(vetted) => Ahead::Vetted(vetted),
                None => Ahead::Dissected(rest.next().expect("each frame is one of the two")),
            };
            self.with_record(
                kept,
                *icrc,
                #[inline(always)]
                |record| consumer.take(record, frame, *icrc),
            );
        }
    }
}
