//! The second half of a recipe: where the covered bytes end, and what becomes of the register.

use super::recipe::BitOrder;
use super::register;
use super::sample::Sample;
use crate::rules::Cause;
use crate::wire::icrc;

/// Where a bus's words are counted from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    Ip,
    Frame,
    Bth,
}

/// The CRC takes whole bus words only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Beat {
    pub bytes: u8,
    pub origin: Origin,
    /// The prefix goes over the bus too, ahead of the origin.
    pub prefixed: bool,
    /// The last, partial word is left out, not filled with zeros.
    pub dropped: bool,
}

impl Beat {
    pub fn all() -> impl Iterator<Item = Beat> {
        [4, 8, 16, 32, 64, 128].into_iter().flat_map(|bytes| {
            [Origin::Ip, Origin::Frame, Origin::Bth]
                .into_iter()
                .flat_map(move |origin| {
                    (0..4).map(move |bits| Beat {
                        bytes,
                        origin,
                        prefixed: bits & 2 != 0,
                        dropped: bits & 1 != 0,
                    })
                })
        })
    }

    fn round(self, sample: &Sample<'_>, end: usize) -> usize {
        let counted = match self.origin {
            Origin::Ip => end - sample.ip,
            Origin::Frame => end,
            Origin::Bth => end - sample.bth,
        } + if self.prefixed { icrc::PREFIX.len() } else { 0 };
        match counted % usize::from(self.bytes) {
            0 => end,
            partial if self.dropped => end.saturating_sub(partial),
            partial => end + usize::from(self.bytes) - partial,
        }
    }
}

/// Where the covered bytes end, and where the result is put.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tail {
    pub beat: Option<Beat>,
    pub uncounted: bool,
    pub before_pad: bool,
    pub without_pad: bool,
}

/// A [`Tail`] on one packet: the CRC takes the frame up to `end`, then some zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Extent {
    pub end: usize,
    pub zeros: usize,
    pub on_wire: u32,
}

impl Extent {
    /// The register after the bytes that follow the BTH.
    pub fn feed(self, register: u32, sample: &Sample<'_>, order: BitOrder) -> u32 {
        const ZEROS: [u8; 256] = [0; 256];
        let rest = &sample.bytes[sample.bth_end().min(self.end)..self.end];
        register::feed(order.feed(register, rest), &ZEROS[..self.zeros])
    }
}

impl Tail {
    pub fn causes(self) -> impl Iterator<Item = Cause> {
        present([
            (self.without_pad && !self.before_pad, Cause::IcrcPadExcluded),
            (self.beat.is_some(), Cause::IcrcLastBeat),
            (self.before_pad, Cause::IcrcBeforePad),
            (self.uncounted, Cause::IcrcNotInLength),
        ])
    }

    pub fn extent(self, sample: &Sample<'_>) -> Option<Extent> {
        let pad_end = sample.end - if self.uncounted { 0 } else { icrc::LEN };
        let payload_end = Some(pad_end - sample.pad).filter(|&end| end >= sample.bth_end())?;
        let icrc_offset = if self.before_pad {
            payload_end
        } else {
            pad_end
        };
        let wanted = if self.without_pad {
            payload_end
        } else {
            pad_end
        };
        let fed = self.beat.map_or(wanted, |beat| beat.round(sample, wanted));
        let end = fed.min(wanted).min(icrc_offset);
        Some(Extent {
            end,
            zeros: fed - end,
            on_wire: sample.icrc_at(icrc_offset)?,
        })
    }
}

/// How the register becomes four bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Output {
    pub not_inverted: bool,
    pub bit_reversed: bool,
    pub byte_swapped: bool,
}

impl Output {
    pub fn all() -> [Output; 8] {
        std::array::from_fn(|bits| Output {
            not_inverted: bits & 1 != 0,
            bit_reversed: bits & 2 != 0,
            byte_swapped: bits & 4 != 0,
        })
    }

    pub fn causes(self) -> impl Iterator<Item = Cause> {
        present([
            (self.not_inverted, Cause::IcrcNotInverted),
            (self.bit_reversed, Cause::IcrcBitReversed),
            (self.byte_swapped, Cause::IcrcByteSwapped),
        ])
    }

    /// The register from which the sender made `on_wire`.
    pub fn register(self, mut on_wire: u32, order: BitOrder) -> u32 {
        if self.bit_reversed {
            on_wire = on_wire.reverse_bits().swap_bytes();
        }
        if self.byte_swapped {
            on_wire = on_wire.swap_bytes();
        }
        order.word(if self.not_inverted { on_wire } else { !on_wire })
    }
}

pub(super) fn present<const N: usize>(causes: [(bool, Cause); N]) -> impl Iterator<Item = Cause> {
    causes
        .into_iter()
        .filter_map(|(present, cause)| present.then_some(cause))
}
