//! What goes into the analyser for one frame, and what comes back.

use std::fmt;
use std::time::Duration;

use super::{EndId, FindingKey};
use crate::capture::UnknownByte;
use crate::connect::spec::Declared;
use crate::wire::{Ethernet, Frame, Icrc, Mac, ROCE_PORT, Start};

/// What the user has stated about the traffic.
#[derive(Clone, Debug)]
pub struct Options {
    pub declared: Declared,
    /// The UDP destination port that counts as RoCE v2.
    pub udp_port: u16,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            declared: Declared::default(),
            udp_port: ROCE_PORT,
        }
    }
}

/// Where and when a frame was seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// From 1.
    pub frame: u64,
    /// In a text dump.
    pub line: Option<u64>,
    pub time: Option<Duration>,
}

impl Place {
    /// Zero if a sniffer's clock ran backwards.
    pub(super) fn since(self, earlier: Place) -> Option<Duration> {
        Some(self.time?.saturating_sub(earlier.time?))
    }

    pub(super) fn is_later_by(self, wait: Duration, earlier: Place) -> bool {
        self.since(earlier).is_some_and(|elapsed| elapsed >= wait)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "frame {}", self.frame)?;
        self.line.map_or(Ok(()), |line| write!(f, " (line {line})"))
    }
}

/// How often a question was asked, without the copies that a sniffer makes of each try.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tries {
    pub first: Place,
    last: Place,
    pub count: u64,
}

impl Tries {
    pub fn new(first: Place) -> Tries {
        Tries {
            first,
            last: first,
            count: 1,
        }
    }

    pub fn add(&mut self, place: Place) {
        /// No timer of ARP or of the connection manager is shorter.
        const APART: Duration = Duration::from_millis(1);
        if place.since(self.last).is_none_or(|wait| wait >= APART) {
            (self.last, self.count) = (place, self.count + 1);
        }
    }
}

/// One frame, with all that its source knows of it.
#[derive(Clone, Copy, Debug)]
pub struct Observation<'a> {
    pub place: Place,
    pub start: Start,
    /// With a good `icrc`, the headers are enough. `icrc_value`, or failing that the first 32
    /// bytes of the payload, tell new data from a retransmission.
    pub bytes: &'a [u8],
    /// More than `bytes` holds if the frame was cut.
    pub wire_len: usize,
    /// Where `bytes` begin in the frame as the user's tools show it.
    pub offset: usize,
    /// The result that the caller already has. Without it, the ICRC is computed.
    pub icrc: Option<Icrc>,
    /// The ICRC on the wire, from a caller that has found it good and cut it from `bytes`.
    pub icrc_value: Option<u32>,
    /// The receiver's MAC, from a caller that is the receiver.
    pub own_mac: Option<Mac>,
    /// Captured on its way out of the sending host, perhaps before its checksums were filled in.
    pub outbound: bool,
    /// The reader made its Ethernet header from another, such as Linux's cooked one.
    pub made_up_macs: bool,
    /// It begins at the BTH and never had an ICRC. Its last four bytes only stand for one.
    pub has_no_icrc: bool,
    /// It was decoded from the signals of a bus, so no sniffer can have cut it.
    pub is_from_bus: bool,
    pub unknown: Option<UnknownByte>,
}

impl<'a> Observation<'a> {
    /// A whole frame about which nothing else is known.
    pub fn new(frame: u64, start: Start, bytes: &'a [u8]) -> Observation<'a> {
        Observation {
            place: Place {
                frame,
                ..Place::default()
            },
            start,
            bytes,
            wire_len: bytes.len(),
            offset: 0,
            icrc: None,
            icrc_value: None,
            own_mac: None,
            outbound: false,
            made_up_macs: false,
            has_no_icrc: false,
            is_from_bus: false,
            unknown: None,
        }
    }

    /// The frame's length on the wire, as far as the input tells.
    pub(super) fn len(&self) -> usize {
        self.wire_len.max(self.bytes.len())
    }

    /// Its Ethernet header, if the MACs can be judged.
    #[inline]
    pub(super) fn link_of<'f>(&self, frame: &'f Frame<'_>) -> Option<&'f Ethernet> {
        frame.ethernet.as_ref().filter(|_| !self.made_up_macs)
    }
}

/// What the analyser made of one frame.
#[derive(Clone, Copy, Debug)]
pub struct Annotation<'a> {
    /// The end that sent it. `None` for CM messages and for what is not RoCE. Two inferred
    /// connections may later prove to be one: see `Analyser::settled_end_id`.
    pub sender: Option<EndId>,
    /// The findings that it counts toward. Later frames may disprove one, and a report then
    /// does not have it.
    pub findings: &'a [FindingKey],
    /// Its length on the wire, if a mirror or a tap has cut it and the input does not say so.
    pub uncut_len: Option<usize>,
}
