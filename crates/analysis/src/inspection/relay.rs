//! Two threads take turns to read a batch of records and to analyse it.
//!
//! A batch stays on the core that read it. Only the reader and the analyser change sides, which
//! costs much less than handing over every packet, and neither core waits for the slower job.

use std::ops::Range;
use std::thread;

use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded};

use crate::capture::{About, Error, Plain, Reader, Record};
use crate::diagnose::Dissected;
use crate::wire::{Frame, Icrc, Mtu, Operation, Packet, Roce, Start};

/// A capture that fits needs no second thread.
const FIRST_BATCH: Size = Size {
    bytes: 256 << 10,
    records: 1024,
};
/// Enough to pay for moving the analyser to the other core.
const BATCH: Size = Size {
    bytes: 1 << 20,
    records: 2048,
};
/// A turn usually comes sooner than a thread wakes up. Threads that sleep also end up on one core.
const YIELDS: usize = 512;
/// The headers, and all of a payload that the analyser looks at.
const HEAD: usize = 256;

#[derive(Clone, Copy)]
struct Size {
    bytes: usize,
    records: usize,
}

#[derive(Default)]
struct Batch {
    records: Vec<Kept>,
    /// Those that are not plain, without their bytes, and with their comments.
    others: Vec<(Record<'static>, Option<String>)>,
    bytes: Vec<u8>,
}

struct Kept {
    bytes: Range<u32>,
    icrc: Computed,
    form: Form,
}

enum Form {
    Plain(About),
    /// With this index among the others.
    Other(usize),
}

/// What is known of the ICRC of a record whose end may have been left out.
#[derive(Clone, Copy, Debug, Default)]
pub struct Computed {
    pub result: Option<Icrc>,
    /// Where the end was left out.
    pub on_wire: Option<u32>,
}

/// Takes records in their order.
pub trait Consumer: Send {
    fn take(&mut self, record: &Record<'_>, frame: &Dissected<'_>, icrc: Computed);

    /// It is asked once, after the first records.
    fn needs_payloads(&self) -> bool;
}

/// A full packet of a WRITE or a READ response.
#[inline(always)]
fn is_bulk(transport: &[u8]) -> bool {
    Packet::parse(transport).is_ok_and(|packet| {
        matches!(
            packet.opcode().operation(),
            Operation::Write | Operation::ReadResponse
        ) && Mtu::from_bytes(packet.payload.len() as u64).is_some()
    })
}

/// How batches are read.
#[derive(Clone, Copy)]
struct Plan {
    udp_port: u16,
    size: Size,
    /// Only the head of bulk data is kept.
    cuts: bool,
}

impl Batch {
    /// Says whether there may be more.
    fn fill(&mut self, reader: &mut Reader<'_>, plan: Plan) -> Result<bool, Error> {
        self.records.clear();
        self.others.clear();
        self.bytes.clear();
        while self.bytes.len() < plan.size.bytes && self.records.len() < plan.size.records {
            if let Some(plain) = reader.next_plain() {
                self.keep_plain(plain, plan);
            } else if let Some(record) = &reader.next_record()? {
                self.keep_other(record, plan);
            } else {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline(always)]
    fn keep_plain(&mut self, plain: Plain<'_>, plan: Plan) {
        let (on_wire, correct) = plain.icrcs();
        let is_good = on_wire == correct;
        let icrc = Computed {
            result: Some(if is_good {
                Icrc::Good
            } else {
                Icrc::Bad { on_wire, correct }
            }),
            on_wire: (plan.cuts && is_good && is_bulk(plain.transport())).then_some(on_wire),
        };
        self.keep(plain.bytes, icrc, Form::Plain(plain.about));
    }

    fn keep_other(&mut self, record: &Record<'_>, plan: Plan) {
        let frame = Frame::parse(record.bytes, record.start, plan.udp_port);
        let result = frame.roce().map(Roce::icrc);
        let may_cut = |roce: &&Roce<'_>| {
            plan.cuts
                && result == Some(Icrc::Good)
                && roce.offset < HEAD / 2
                && is_bulk(roce.transport())
        };
        let on_wire = frame.roce().filter(may_cut).and_then(Roce::icrc_on_wire);
        self.keep(
            record.bytes,
            Computed { result, on_wire },
            Form::Other(self.others.len()),
        );
        let bare = Record {
            bytes: &[],
            comment: None,
            ..*record
        };
        self.others.push((bare, record.comment.map(str::to_owned)));
    }

    #[inline(always)]
    fn keep(&mut self, bytes: &[u8], icrc: Computed, form: Form) {
        let start = self.bytes.len() as u32;
        match icrc.on_wire {
            Some(_) => self.bytes.extend_from_slice(&bytes[..HEAD]),
            None => self.bytes.extend_from_slice(bytes),
        }
        let bytes = start..self.bytes.len() as u32;
        self.records.push(Kept { bytes, icrc, form });
    }

    #[inline(always)]
    fn bytes_of(&self, kept: &Kept) -> &[u8] {
        &self.bytes[kept.bytes.start as usize..kept.bytes.end as usize]
    }

    /// It needs neither the reader nor the analyser, so the other thread can have both meanwhile.
    fn dissect(&self, udp_port: u16) -> Vec<Dissected<'_>> {
        let mut frames = Vec::from_iter(self.records.iter().map(|kept| {
            let start = match kept.form {
                Form::Plain(_) => Start::Ethernet,
                Form::Other(index) => self.others[index].0.start,
            };
            Dissected::unaddressed(Frame::parse(self.bytes_of(kept), start, udp_port), start)
        }));
        for (kept, frame) in self.records.iter().zip(&mut frames) {
            frame.address();
            match (kept.icrc.result, &kept.form) {
                (Some(Icrc::Bad { .. }), _) => _ = frame.segments(),
                (Some(Icrc::Good), form) => {
                    let wire_len = match *form {
                        Form::Plain(about) => about.record(&[]).original_len,
                        Form::Other(index) => self.others[index].0.original_len,
                    };
                    frame.vet(wire_len, kept.icrc.on_wire);
                }
                _ => {}
            }
        }
        frames
    }

    fn give(&self, frames: &[Dissected<'_>], consumer: &mut impl Consumer) {
        for (kept, frame) in self.records.iter().zip(frames) {
            let bytes = self.bytes_of(kept);
            match kept.form {
                Form::Plain(about) => consumer.take(&about.record(bytes), frame, kept.icrc),
                Form::Other(index) => {
                    let (record, comment) = &self.others[index];
                    let comment = comment.as_deref();
                    consumer.take(
                        &Record {
                            bytes,
                            comment,
                            ..*record
                        },
                        frame,
                        kept.icrc,
                    );
                }
            }
        }
    }
}

/// One thread's ends of the way on which something goes to the other thread and back.
struct Turns<T> {
    own: Receiver<T>,
    other: Sender<T>,
}

impl<T> Turns<T> {
    /// The first of the two has the first turn.
    fn pair(shared: T) -> [Turns<T>; 2] {
        let [(to_first, first), (to_second, second)] = [bounded(1), bounded(1)];
        to_first.send(shared).ok();
        [(first, to_second), (second, to_first)].map(|(own, other)| Turns { own, other })
    }

    /// `None` if the other thread has ended.
    fn wait(&self) -> Option<T> {
        for _ in 0..YIELDS {
            match self.own.try_recv() {
                Err(TryRecvError::Empty) => thread::yield_now(),
                turn => return turn.ok(),
            }
        }
        self.own.recv().ok()
    }
}

/// Ends with the input, or when the other thread has ended.
fn work<C: Consumer>(
    readers: Turns<&mut Reader<'_>>,
    consumers: Turns<&mut C>,
    plan: Plan,
) -> Result<(), Error> {
    let mut batch = Batch::default();
    while let Some(reader) = readers.wait() {
        let has_more = batch.fill(reader, plan)?;
        if has_more {
            readers.other.send(reader).ok();
        }
        let frames = batch.dissect(plan.udp_port);
        let Some(consumer) = consumers.wait() else {
            break;
        };
        batch.give(&frames, consumer);
        if !has_more {
            break;
        }
        consumers.other.send(consumer).ok();
    }
    Ok(())
}

/// Gives every record to `consumer`, in order, with its ICRC if it is RoCE.
pub fn relay(
    reader: &mut Reader<'_>,
    udp_port: u16,
    consumer: &mut impl Consumer,
) -> Result<(), Error> {
    let mut plan = Plan {
        udp_port,
        size: FIRST_BATCH,
        cuts: false,
    };
    let mut batch = Batch::default();
    let has_more = batch.fill(reader, plan)?;
    batch.give(&batch.dissect(udp_port), consumer);
    if !has_more {
        return Ok(());
    }
    drop(batch);
    (plan.size, plan.cuts) = (BATCH, !consumer.needs_payloads());
    let [own_readers, other_readers] = Turns::pair(reader);
    let [own_consumers, other_consumers] = Turns::pair(consumer);
    thread::scope(|scope| {
        let other = scope.spawn(move || work(other_readers, other_consumers, plan));
        let own = work(own_readers, own_consumers, plan);
        own.and((other.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

#[cfg(test)]
mod tests;
