//! One packet of a capture.

use std::time::Duration;

use super::Place;
use crate::wire::Start;

/// Which way a packet went, seen from the host that captured it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Inbound,
    Outbound,
}

/// The first byte of a packet that a simulator had as X or Z. All such bytes are read as zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnknownByte {
    pub offset: usize,
    /// Of its beat.
    pub place: Place,
}

/// A packet and what its file says about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    /// The frame number as Wireshark counts it, from 1.
    pub number: u64,
    /// In a text dump, the line that holds the packet's first bytes, from 1.
    pub line: Option<u64>,
    /// Since 1970, or since midnight in a text dump that prints only the time of day.
    pub time: Option<Duration>,
    pub start: Start,
    /// The packet, with whatever follows it on the wire (padding, FCS). Empty in a gap record.
    pub bytes: &'a [u8],
    /// The length of `bytes` had nothing been cut off by a snap length or the end of the file.
    pub original_len: usize,
    /// Where `bytes` begin in the frame as Wireshark shows it: past a cooked or tunnel header.
    pub offset: usize,
    /// The Ethernet header was rebuilt from a cooked one, which has no destination.
    pub made_up_macs: bool,
    /// It may hold RoCE, in a tunnel that cannot be opened.
    pub unreadable: bool,
    /// It begins at the BTH and had no ICRC. Four zeros in `bytes` stand for one.
    pub has_no_icrc: bool,
    /// It was decoded from the signals of a bus, so no sniffer can have cut it.
    pub is_from_bus: bool,
    pub unknown: Option<UnknownByte>,
    /// The pcapng interface, or the kernel's interface index in a cooked v2 capture.
    pub interface: u32,
    pub direction: Option<Direction>,
    pub comment: Option<&'a str>,
    /// How many packets the capturing side says it lost just before this one.
    pub dropped_before: u64,
}

impl<'a> Record<'a> {
    /// A whole packet about which nothing else is known.
    pub fn new(start: Start, bytes: &'a [u8]) -> Self {
        Self {
            number: 0,
            line: None,
            time: None,
            start,
            bytes,
            original_len: bytes.len(),
            offset: 0,
            made_up_macs: false,
            unreadable: false,
            has_no_icrc: false,
            is_from_bus: false,
            unknown: None,
            interface: 0,
            direction: None,
            comment: None,
            dropped_before: 0,
        }
    }

    /// A frame without bytes that marks where `dropped` packets were lost, or only comments.
    pub fn gap(time: Duration, dropped: u64, comment: &'a str) -> Self {
        Record {
            time: Some(time),
            comment: Some(comment),
            dropped_before: dropped,
            ..Record::new(Start::Ethernet, &[])
        }
    }

    /// Whether the capture holds less than was on the wire.
    pub fn is_cut(&self) -> bool {
        self.bytes.len() < self.original_len
    }

    /// Whether this only marks a place in the capture, with a comment or a drop count.
    pub fn is_gap(&self) -> bool {
        self.original_len == 0
    }

    /// Leaves out an outer header of `len` bytes.
    pub(super) fn strip(&mut self, len: usize, start: Start) {
        self.bytes = self.bytes.get(len..).unwrap_or_default();
        self.original_len = self.original_len.saturating_sub(len);
        self.offset += len;
        self.start = start;
    }
}
