//! `--stream KIND,key=value...`: how a sender's data is divided into frames.

use std::str::FromStr;

use super::fields::{Fields, parse_name};
use super::{parse_count, parse_size};
use crate::wire::MAX_MESSAGE;

/// What one frame of a stream is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamSpec {
    /// Each message is one. Otherwise a frame ends with an immediate, or with its slot.
    pub is_per_message: bool,
    pub ring: Option<Ring>,
    /// So many bytes at the end of a packet with an immediate are not data.
    pub metadata: usize,
}

/// Slots in memory, which a sender fills with one frame each, in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    /// The length of a frame's data.
    pub size: u64,
    /// From one slot to the next.
    pub stride: u64,
    pub slots: Option<u64>,
    /// Of the first slot. Without it, the region's start, or an adopted sender's first address.
    pub va: Option<u64>,
    /// Where the metadata gives the length of a frame that may end early: 64 bits, big-endian.
    pub len_in_metadata: Option<usize>,
}

impl StreamSpec {
    pub const FRAMES: StreamSpec = StreamSpec {
        is_per_message: false,
        ring: None,
        metadata: 0,
    };
    pub const MESSAGES: StreamSpec = StreamSpec {
        is_per_message: true,
        ..StreamSpec::FRAMES
    };
}

/// The length of metadata, which lies within one packet.
pub(super) fn parse_metadata(text: &str) -> Result<usize, String> {
    parse_size(text, 4096_u16).map(usize::from)
}

impl FromStr for StreamSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<StreamSpec, String> {
        const KEYS: [&str; 5] = ["metadata", "size", "stride", "slots", "va"];
        let (kind, rest) = text.split_once(',').unwrap_or((text, ""));
        let is_per_message = parse_name(kind, "kinds", &[("messages", true), ("frames", false)])
            .map_err(|why| format!("unknown stream '{}'; {why}", kind.trim()))?;
        let fields = Fields::from_option(rest, if is_per_message { &KEYS[..1] } else { &KEYS })?;
        let metadata = fields.optional("metadata", parse_metadata)?.unwrap_or(0);
        let count = |name, most| fields.optional(name, |text| parse_count(text, most));
        let (stride, slots) = (count("stride", 1 << 40)?, count("slots", 1 << 20)?);
        let va = fields.optional("va", |text| parse_size(text, u64::MAX))?;
        let ring = match count("size", MAX_MESSAGE)? {
            None if stride.or(slots).or(va).is_some() => return Err("size is missing".to_owned()),
            Some(size) if stride.is_some_and(|stride| stride < size) => {
                return Err("stride is less than size, so the slots would overlap".to_owned());
            }
            size => size.map(|size| Ring {
                size,
                stride: stride.unwrap_or(size + metadata as u64),
                slots,
                va,
                len_in_metadata: None,
            }),
        };
        Ok(StreamSpec {
            is_per_message,
            ring,
            metadata,
        })
    }
}
