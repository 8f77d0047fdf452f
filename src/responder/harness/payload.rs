//! Holds what a sender has stored against a pattern, and sorts the bad bytes.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Range;

use rangemap::RangeMap;

use super::course::{Course, Part};
use super::pattern::Pattern;
use crate::connect::spec::{PatternOrigin, PatternSpec};
use crate::endpoint::events::Notice;
use crate::rules::Rule;
use crate::target::{Cursors, Origin, Target};
use crate::wire::{Operation, Packet, Psn, Qpn};

/// Long enough not to be a piece of a pattern by chance, and no longer than a usual bus word.
const PIECE: usize = 32;
const MAX_REGIONS: usize = 1024;
const MAX_COURSES: usize = 1 << 17;
const MAX_RANGES: usize = 1 << 14;

#[derive(Debug)]
struct Written {
    base: u64,
    ranges: RangeMap<u64, ()>,
}

#[derive(Debug)]
pub struct Payload {
    spec: PatternSpec,
    cursors: Cursors,
    /// By sender, queue pair and a datagram's source, each with its queue pair's incarnation.
    courses: BTreeMap<(IpAddr, Qpn, Option<Qpn>), (u32, Course)>,
    /// Losses, or the space between a ring's frames, explain holes.
    has_gaps: bool,
    /// By R_Key.
    regions: BTreeMap<u32, Written>,
    /// There are too many ranges to say what is unwritten.
    is_scattered: bool,
    right: u64,
    misplaced: u64,
    corrupt: u64,
}

/// A ring and an address that fails to advance look alike, so the user is told.
fn runs_on(psn: Psn, va: Option<u64>) -> Notice {
    let place = va.map_or("into the next SEND".to_owned(), |va| {
        format!("at {va:#x}, as in a ring")
    });
    Notice::note(format!("PSN {psn}: the pattern runs on {place}"))
        .with_fix("If it should not, add from=region to --pattern.")
}

impl Payload {
    pub fn new(spec: PatternSpec) -> Payload {
        Payload {
            spec,
            cursors: Cursors::default(),
            courses: BTreeMap::new(),
            has_gaps: false,
            regions: BTreeMap::new(),
            is_scattered: false,
            right: 0,
            misplaced: 0,
            corrupt: 0,
        }
    }

    /// We have lost packets, and the patterns that run on may have done so meanwhile.
    pub fn lost_frames(&mut self) {
        self.courses
            .values_mut()
            .for_each(|(_, course)| course.lose_track());
    }

    /// Takes a request that was executed. The first bad bytes of each kind get a notice.
    /// `of_stream` is the length of the metadata that its stream is said to have.
    pub fn take(
        &mut self,
        (source, request): (IpAddr, &Packet<'_>),
        of_stream: Option<usize>,
        target: &Target,
    ) -> Option<Notice> {
        let (headers, payload) = (&request.headers, request.payload);
        let stored = self.cursors.advance(headers, payload.len() as u32)?;
        let key = (
            source,
            headers.bth.dest_qpn,
            headers.deth.map(|it| it.source_qpn),
        );
        let incarnation = target.incarnation(key.1)?;
        let known = self.courses.remove(&key).filter(|it| it.0 == incarnation);
        let mut course = known.map(|(_, course)| course).unwrap_or_default();
        self.has_gaps |= course.count(request);
        let place = stored
            .place
            .filter(|_| request.opcode().operation() == Operation::Write);
        let base = place.filter(|_| !payload.is_empty()).map(|place| {
            let region = target.region(place.rkey).map(|region| &region.plan);
            let start = region.filter(|plan| plan.origin != Origin::Adopted);
            let first = (self.spec.va.or(start.map(|plan| plan.spec.va))).unwrap_or(place.va);
            self.has_gaps |= course.is_between_frames() || of_stream.is_some();
            let range = place.va..place.va.saturating_add(payload.len() as u64);
            self.note_written(place.rkey, first, range)
        });
        let (metadata, mut notice) = self.metadata_in(request, of_stream, &mut course);
        let header = self.spec.header as u64;
        let skipped = header.saturating_sub(stored.offset);
        let data = &payload[..payload.len().saturating_sub(metadata)];
        if let Some(data) = data.get(skipped as usize..).filter(|data| !data.is_empty()) {
            let in_message = stored.offset + skipped - header;
            let va = place.map(|place| place.va.wrapping_add(skipped));
            let (base, place) = match va.zip(base) {
                Some((va, _)) if self.spec.origin == PatternOrigin::Message => {
                    (va.wrapping_sub(in_message), in_message)
                }
                Some((va, base)) => (base, va.wrapping_sub(base)),
                None => (0, in_message),
            };
            let part = Part {
                data,
                place,
                // Behind a header, every message is a new start.
                write: (headers.reth.filter(|_| header == 0)).map(|it| (it.va, it.len.into())),
                starts: in_message == 0,
            };
            let (kind, ran_on) = (self.spec.kind, course.runs_on());
            let (pattern, offset) = course.locate(self.spec.origin, Pattern { kind, base }, part);
            let fault = self.sort(pattern, offset, va.unwrap_or(in_message), data);
            let psn = request.psn();
            notice = fault.map(|(rule, words)| Notice::broken(rule, format!("PSN {psn}: {words}")));
            if course.runs_on() && !ran_on {
                notice = notice.or(Some(runs_on(psn, va)));
            }
        }
        course.pass(request);
        if self.courses.len() >= MAX_COURSES {
            self.courses
                .retain(|key, _| target.has_qp(key.1) && key.2.is_none());
        }
        self.courses.insert(key, (incarnation, course));
        notice
    }

    /// How many bytes at the packet's end are metadata, and a note the first time that we guess so.
    fn metadata_in(
        &self,
        request: &Packet<'_>,
        of_stream: Option<usize>,
        course: &mut Course,
    ) -> (usize, Option<Notice>) {
        let (headers, len) = (&request.headers, request.payload.len());
        match (headers.immediate, self.spec.metadata.or(of_stream)) {
            (Some(_), Some(len)) => (len, None),
            (Some(_), None) if headers.reth.is_some() => {
                let (kind, base) = (self.spec.kind, 0);
                let (is_metadata, is_news) =
                    course.is_metadata(Pattern { kind, base }, request.payload);
                let note = is_news.then(|| {
                    let message = format!(
                        "PSN {}: this WRITE with an immediate has nothing of the pattern, so such WRITEs of {len} bytes are taken for metadata",
                        request.psn()
                    );
                    Notice::note(message).with_fix("If they are data, add metadata=0 to --pattern.")
                });
                (if is_metadata { len } else { 0 }, note)
            }
            _ => (0, None),
        }
    }

    /// Returns where the pattern begins.
    fn note_written(&mut self, rkey: u32, base: u64, range: Range<u64>) -> u64 {
        if self.regions.len() >= MAX_REGIONS && !self.regions.contains_key(&rkey) {
            self.regions.pop_first();
            self.is_scattered = true;
        }
        let ranges = RangeMap::new();
        let written = self.regions.entry(rkey).or_insert(Written { base, ranges });
        self.is_scattered |= written.ranges.len() >= MAX_RANGES;
        if !self.is_scattered && !range.is_empty() {
            written.ranges.insert(range, ());
        }
        written.base
    }

    /// Messages say that the data is `at` this address.
    fn sort(
        &mut self,
        pattern: Pattern,
        offset: u64,
        at: u64,
        data: &[u8],
    ) -> Option<(Rule, String)> {
        let (due, mut first) = (pattern.bytes(offset, data.len()), None);
        for start in (0..data.len()).step_by(PIECE) {
            let range = start..data.len().min(start + PIECE);
            let is_wrong = |index: &usize| data[*index] != due[*index];
            let Some(wrong) = range.clone().find(is_wrong) else {
                self.right += range.len() as u64;
                continue;
            };
            // A piece that begins at the first wrong byte, or failing that one that ends the packet.
            let from = wrong.min(data.len().saturating_sub(PIECE));
            let piece = &data[from..data.len().min(from + PIECE)];
            let near = offset.wrapping_add(from as u64);
            let address = at.wrapping_add(wrong as u64);
            let bad = if pattern.has(piece, near) {
                if self.misplaced == 0 && first.is_none() {
                    let home = pattern
                        .find(piece, near)
                        .map_or("far away".to_owned(), |at| {
                            format!("{:+} bytes away", at.wrapping_sub(near).cast_signed())
                        });
                    first = Some((
                        Rule::DataMisplaced,
                        format!("the data at {address:#x} belongs {home}"),
                    ));
                }
                self.misplaced += (range.end - wrong) as u64;
                range.end - wrong
            } else {
                if self.corrupt == 0 && first.is_none() {
                    let words = format!(
                        "the byte at {address:#x} is {:#04x}, not {:#04x}",
                        data[wrong], due[wrong]
                    );
                    first = Some((Rule::DataCorrupt, words));
                }
                let count = range.clone().filter(is_wrong).count();
                self.corrupt += count as u64;
                count
            };
            self.right += (range.len() - bad) as u64;
        }
        first
    }

    /// Without `len`, only the holes between what was written.
    fn unwritten(&self) -> Vec<Range<u64>> {
        let holes = |written: &Written| {
            let last = written
                .ranges
                .last_range_value()
                .map(|(range, ())| range.end);
            let first = written
                .ranges
                .first_range_value()
                .map(|(range, ())| range.start);
            let whole = match self.spec.len {
                Some(len) => written.base..written.base.saturating_add(len),
                None => first.unwrap_or(0)..last.unwrap_or(0),
            };
            written.ranges.gaps(&whole).collect::<Vec<_>>()
        };
        let start = self.spec.va.unwrap_or(0);
        match self.spec.len {
            _ if self.is_scattered => Vec::new(),
            None if self.has_gaps => Vec::new(),
            Some(len) if self.regions.is_empty() => {
                Vec::from_iter(Some(start..start.saturating_add(len)))
            }
            _ => self.regions.values().flat_map(holes).collect(),
        }
    }

    /// What only the end can tell.
    pub fn faults(&self) -> impl Iterator<Item = Notice> {
        let hole = self.unwritten().into_iter().find(|hole| !hole.is_empty());
        hole.into_iter().map(|hole| {
            let words = format!(
                "{} bytes at {:#x} were never written",
                hole.end - hole.start,
                hole.start
            );
            Notice::broken(Rule::DataUnwritten, words)
        })
    }

    pub fn summary(&self) -> String {
        let unwritten = match self.is_scattered {
            true => "too scattered to say what is".to_owned(),
            false => (self.unwritten().iter().map(|hole| hole.end - hole.start))
                .fold(0, u64::saturating_add)
                .to_string(),
        };
        let Payload {
            right,
            misplaced,
            corrupt,
            ..
        } = self;
        format!(
            "payload bytes: {right} right, {misplaced} misplaced, {corrupt} corrupt, {unwritten} unwritten"
        )
    }
}
