//! How printed bytes relate to the wire: their order, and the header that comes first.

use super::row::{Keep, Row};
use super::score::{FCS_LEN, MIN_ETHERNET_LEN};
use super::trial::Shape;
use crate::capture::link_layer::{LinkLayer, claimed_len};
use crate::capture::{Options, Record};
use crate::wire::Start;

const NO_ICRC: &str = "packets have no ICRC, as their lengths show";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    AsPrinted,
    /// Each line is one word with its first byte on the right.
    RowReversed,
    /// Each printed word has its first byte on the right.
    WordsReversed,
    /// Each word reads from the left, but the first word is on the right.
    LastWordFirst,
    /// Each stretch of this many bytes has its first on the right.
    Reversed(usize),
}

impl Order {
    /// Where the byte that is sent `index`th is printed in the row.
    fn printed_index(self, index: usize, row: &Row) -> usize {
        let len = row.bytes.len();
        let mirror = |index: usize, unit: usize| {
            let start = index - index % unit.max(1);
            (start + unit.max(1)).min(len) - 1 - (index - start)
        };
        match self {
            Self::AsPrinted => index,
            Self::RowReversed => len - 1 - index,
            Self::WordsReversed => mirror(index, row.group),
            Self::LastWordFirst => mirror(len - 1 - index, row.group),
            Self::Reversed(unit) => mirror(index, unit),
        }
    }
}

/// What a packet begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lead {
    Header(Start),
    /// The preamble of GMII or XGMII, then Ethernet.
    Preamble,
    /// What `tcpdump -i any -xx` prints.
    CookedV1,
    CookedV2,
}

impl Lead {
    /// How many bytes come before a header that `wire` knows, and which that is.
    pub fn skip(self) -> (usize, Start) {
        match self {
            Self::Header(start) => (0, start),
            Self::Preamble => (8, Start::Ethernet),
            Self::CookedV1 => (16, Start::Ip),
            Self::CookedV2 => (20, Start::Ip),
        }
    }

    pub fn claimed_len(self, bytes: &[u8]) -> Option<usize> {
        let (skip, start) = self.skip();
        Some(skip + claimed_len(bytes.get(skip..)?, start)?)
    }

    /// A frame ends with a right FCS. What follows in its last word is old data in unused lanes.
    pub fn up_to_fcs(self, bytes: &[u8], claimed: usize) -> Option<&[u8]> {
        /// The CRC of any bytes and their own CRC.
        const RESIDUE: u32 = 0x2144_df1c;
        /// A pad and an ICRC that the lengths leave out.
        const MAX_UNCOUNTED: usize = 7;
        let (skip, start) = self.skip();
        if start != Start::Ethernet || claimed == 0 || bytes.len() <= claimed + FCS_LEN {
            return None;
        }
        let longest = (claimed + MAX_UNCOUNTED).max(skip + MIN_ETHERNET_LEN) + FCS_LEN;
        (claimed + FCS_LEN..=longest.min(bytes.len()))
            .find(|&end| crc32fast::hash(&bytes[skip..end]) == RESIDUE)
            .map(|end| &bytes[..end])
    }

    pub fn open(self, bytes: &mut [u8], original_len: usize) -> Record<'_> {
        match self {
            Self::CookedV1 => LinkLayer::CookedV1.open(bytes, original_len),
            Self::CookedV2 => LinkLayer::CookedV2.open(bytes, original_len),
            Self::Header(_) | Self::Preamble => {
                let (skip, start) = self.skip();
                let mut record = Record {
                    original_len,
                    ..Record::new(start, bytes)
                };
                record.strip(skip, start);
                record
            }
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Header(Start::Ethernet) => "the Ethernet header",
            Self::Header(Start::Ip) => "the IP header",
            Self::Header(Start::Grh) => "the GRH",
            Self::Header(Start::Bth) => "the BTH",
            Self::Preamble => "the Ethernet preamble",
            Self::CookedV1 | Self::CookedV2 => "a Linux cooked header",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub order: Order,
    /// Bit 0 of tkeep belongs to the byte that is sent last.
    pub keep_from_end: bool,
    pub lead: Lead,
    /// The packets begin at the BTH and end with their pad. Zeros stand for the ICRC.
    pub lacks_icrc: bool,
}

impl Layout {
    /// What was guessed, and the option that overrides it.
    pub fn sentences(self, shape: Shape, options: &Options) -> Vec<String> {
        let order = match self.order {
            Order::AsPrinted if !shape.has_lanes => None,
            Order::AsPrinted => Some("each word has its first byte on the left"),
            Order::RowReversed => Some("each line has its first byte on the right"),
            Order::WordsReversed | Order::Reversed(_) => {
                Some("each word has its first byte on the right")
            }
            Order::LastWordFirst => Some("each line has its first word on the right"),
        };
        let order = order.filter(|_| options.lane_order.is_none());
        let lead = options.start.is_none().then(|| self.lead.name());
        let sentences = [
            order.map(|order| format!("{order} (--first-byte overrides this)")),
            lead.map(|lead| format!("packets begin with {lead} (--starts-at overrides this)")),
            (self.lacks_icrc).then(|| NO_ICRC.to_owned()),
        ];
        sentences.into_iter().flatten().collect()
    }

    /// The same for a bus of a waveform, in one sentence, and only where that is not the usual.
    pub fn summary(self, shape: Shape, options: &Options) -> Option<String> {
        let is_reversed = shape.has_lanes && shape.beat_len > 1 && self.order == Order::AsPrinted;
        let lead = Some(self.lead).filter(|&lead| lead != Lead::Header(Start::Ethernet));
        let parts = [
            (is_reversed && options.lane_order.is_none()).then(|| {
                "the first byte is in the top lane (--first-byte overrides this)".to_owned()
            }),
            (lead.filter(|_| options.start.is_none())).map(|lead| {
                format!(
                    "packets begin with {} (--starts-at overrides this)",
                    lead.name()
                )
            }),
            self.lacks_icrc.then(|| NO_ICRC.to_owned()),
        ];
        parts
            .into_iter()
            .flatten()
            .reduce(|a, b| format!("{a}; {b}"))
    }

    /// Appends the usual row, whose bytes are all valid and known. Returns whether it is one.
    #[inline]
    pub fn append_whole(self, row: &Row, out: &mut Vec<u8>) -> bool {
        let bytes = &row.bytes[..];
        let is_whole = row.unknown.is_empty()
            && match &row.keep {
                None => true,
                Some(Keep::Count(count)) => *count >= bytes.len(),
                Some(Keep::Mask(bits)) => bits.iter().all(|&bit| bit),
            };
        match self.order {
            _ if !is_whole => {}
            Order::AsPrinted => out.extend_from_slice(bytes),
            Order::RowReversed => out.extend(bytes.iter().rev()),
            order => out.extend((0..bytes.len()).map(|at| bytes[order.printed_index(at, row)])),
        }
        is_whole
    }

    /// The valid bytes of a row in wire order; `None` for one that the simulator did not know.
    pub fn bytes(self, row: &Row) -> impl Iterator<Item = Option<u8>> {
        let len = row.bytes.len();
        let is_kept = move |&index: &usize| match &row.keep {
            None => true,
            Some(Keep::Count(count)) => index < *count,
            Some(Keep::Mask(bits)) => {
                bits[if self.keep_from_end {
                    len - 1 - index
                } else {
                    index
                }]
            }
        };
        (0..len).filter(is_kept).map(move |index| {
            let printed = self.order.printed_index(index, row);
            (!row.unknown.contains(&printed)).then(|| row.bytes[printed])
        })
    }
}
