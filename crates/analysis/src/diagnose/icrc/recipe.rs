//! A way to compute an ICRC. The default is the right one; each departure from it is a cause.
//!
//! A recipe is split at the end of the BTH, so that its halves can be searched apart.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::field::{Change, Edit, Field};
use super::sample::Sample;
use super::tail::{Extent, Output, Tail, present};
use crate::rules::Cause;
use crate::wire::icrc::{self, Variant};
use crate::wire::register::Polynomial;

/// The register after the prefix. rxe starts from it and feeds no prefix.
pub(super) const RXE_SEED: u32 = 0xdebb_20e3;
const MACS_LEN: usize = 12;
const ETHER_TYPE_LEN: usize = 2;

/// In the order of the headers.
pub(super) const VARIANTS: [(Variant, Cause); 6] = [
    (Variant::Tos, Cause::IcrcUnmaskedTos),
    (Variant::FlowLabel, Cause::IcrcUnmaskedFlowLabel),
    (Variant::Ttl, Cause::IcrcUnmaskedTtl),
    (Variant::IpChecksum, Cause::IcrcUnmaskedIpChecksum),
    (Variant::UdpChecksum, Cause::IcrcUnmaskedUdpChecksum),
    (Variant::BthCongestion, Cause::IcrcUnmaskedBth),
];

pub(super) const fn variant_bit(field: Variant) -> u8 {
    1 << field as u8
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cover {
    #[default]
    Ip,
    Bth,
    Ethernet,
    /// The Ethernet header as it was before a VLAN tag was added.
    UntaggedEthernet,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Prefix {
    #[default]
    Ones,
    None,
    Zeros,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Seed {
    #[default]
    Ones,
    Zero,
    Rxe,
}

impl Seed {
    pub fn value(self) -> u32 {
        [u32::MAX, 0, RXE_SEED][self as usize]
    }
}

/// What goes in up to the end of the BTH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Head {
    pub from: Cover,
    pub prefix: Prefix,
    pub seed: Seed,
    /// The other variant fields are zeros, not ones.
    pub zeros: bool,
    /// The variant fields that go in as sent, by [`variant_bit`].
    pub unmasked: u8,
}

impl Head {
    /// Marks an FCS, which is one mistake and not one for each mask.
    pub const NO_MASKS: u8 = u8::MAX;

    pub fn is_fcs(self) -> bool {
        self.unmasked == Self::NO_MASKS
    }

    /// How many separate decisions went wrong. Leaving out masks is one, however many.
    pub fn weight(self) -> usize {
        usize::from(self.from != Cover::Ip)
            + usize::from(self.prefix_cause().is_some())
            + usize::from(self.seed != Seed::Ones)
            + usize::from(self.zeros)
            + usize::from(self.blamed_masks() != 0)
    }

    /// A plain CRC of the frame or of the UDP payload has no masks to forget.
    fn blamed_masks(self) -> u8 {
        if self.is_fcs() || self.from == Cover::Bth {
            0
        } else {
            self.unmasked
        }
    }

    /// Whoever starts at another header cannot be said to have forgotten the prefix as well.
    fn prefix_cause(self) -> Option<Cause> {
        match self.prefix {
            Prefix::None if self.from == Cover::Ip => Some(Cause::IcrcNoPrefix),
            Prefix::Zeros => Some(Cause::IcrcZeroPrefix),
            _ => None,
        }
    }

    fn causes(self) -> impl Iterator<Item = Cause> {
        let from = match self.from {
            Cover::Ip => None,
            Cover::Bth => Some(Cause::IcrcStartsAtBth),
            _ if self.is_fcs() => Some(Cause::IcrcIsFcs),
            _ => Some(Cause::IcrcIncludesEthernet),
        };
        let seed = (self.seed != Seed::Ones).then_some(Cause::IcrcWrongSeed);
        let zeros = self.zeros.then_some(Cause::IcrcMaskedWithZeros);
        let unmasked = VARIANTS
            .into_iter()
            .filter(move |(field, _)| self.blamed_masks() & variant_bit(*field) != 0);
        [seed, self.prefix_cause(), from, zeros]
            .into_iter()
            .flatten()
            .chain(unmasked.map(|(_, cause)| cause))
    }

    /// The register after the frame's bytes up to `end`, which is at most the end of the BTH.
    pub fn register(self, sample: &Sample<'_>, edits: Edits, engine: Engine, end: usize) -> u32 {
        let mut bytes = SmallVec::<[u8; 96]>::from_slice(&sample.bytes[..sample.bth_end()]);
        for (field, value) in edits.changes(sample) {
            if let Some(offset) = field.offset(sample) {
                bytes[offset..offset + 2].copy_from_slice(&value.to_be_bytes());
            }
        }
        for mask in sample.layout.masks() {
            let byte = &mut bytes[sample.ip + mask.offset];
            if self.unmasked & variant_bit(mask.field) == 0 {
                *byte = *byte & !mask.bits | if self.zeros { 0 } else { mask.bits };
            }
        }
        let prefix: &[u8] = match self.prefix {
            Prefix::Ones => &icrc::PREFIX,
            Prefix::None => &[],
            Prefix::Zeros => &[0; icrc::PREFIX.len()],
        };
        let mut register = engine.feed(engine.word(self.seed.value()), prefix);
        let start = match self.from {
            Cover::Ip => sample.ip,
            Cover::Bth => sample.bth,
            Cover::Ethernet => 0,
            Cover::UntaggedEthernet => {
                register = engine.feed(register, &bytes[..MACS_LEN]);
                sample.ip.saturating_sub(ETHER_TYPE_LEN)
            }
        };
        engine.feed(register, &bytes[start.min(end)..end])
    }
}

/// A kind of CRC. One that is not reflected is the reflected one in a mirror.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Engine {
    pub polynomial: Polynomial,
    pub not_reflected: bool,
}

impl Engine {
    pub fn all() -> impl Iterator<Item = Engine> {
        [Polynomial::Ethernet, Polynomial::Castagnoli]
            .into_iter()
            .flat_map(|polynomial| {
                [false, true].map(|not_reflected| Engine {
                    polynomial,
                    not_reflected,
                })
            })
    }

    pub fn causes(self) -> impl Iterator<Item = Cause> {
        present([
            (self.polynomial == Polynomial::Castagnoli, Cause::IcrcCrc32c),
            (self.not_reflected, Cause::IcrcNotReflected),
        ])
    }

    pub fn word(self, word: u32) -> u32 {
        if self.not_reflected {
            word.reverse_bits()
        } else {
            word
        }
    }

    fn bytes(self, bytes: &[u8]) -> Cow<'_, [u8]> {
        match self.not_reflected {
            false => bytes.into(),
            true => bytes.iter().map(|byte| byte.reverse_bits()).collect(),
        }
    }

    pub fn feed(self, register: u32, bytes: &[u8]) -> u32 {
        self.polynomial.feed(register, &self.bytes(bytes))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Edits(pub [Option<Edit>; 2]);

impl Edits {
    pub fn iter(self) -> impl Iterator<Item = Edit> {
        self.0.into_iter().flatten()
    }

    pub fn changes(self, sample: &Sample<'_>) -> impl Iterator<Item = Change> {
        self.iter().flat_map(|edit| edit.changes(sample))
    }
}

/// Of two recipes with as many causes, the one that sorts first is the likelier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Recipe {
    /// A field that may have had any value, and another in each packet.
    pub free: Option<Field>,
    pub edits: Edits,
    pub tail: Tail,
    pub head: Head,
    pub engine: Engine,
    pub output: Output,
}

/// How a recipe gives a packet's ICRC.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fit {
    /// The free field's value, unless it is the one that was sent.
    pub solved: Option<Change>,
}

impl Recipe {
    /// In the order in which a sender's logic meets them.
    pub fn causes(&self) -> Vec<Cause> {
        let fields = self.field_causes();
        let mut causes: Vec<_> = self
            .engine
            .causes()
            .chain(self.head.causes())
            .chain(fields)
            .collect();
        causes.dedup();
        causes.extend(self.tail.causes().chain(self.output.causes()));
        causes
    }

    pub fn field_causes(&self) -> impl Iterator<Item = Cause> {
        // The CRC was computed over the right lengths, and then wrong ones were sent: one mistake.
        let counts_icrc =
            |edit: &Edit| self.tail.uncounted && matches!(edit, Edit::Lengths(0 | 4, 0 | 4));
        let edits = self.edits.iter().filter(move |edit| !counts_icrc(edit));
        edits.map(Edit::cause).chain(self.free.map(Field::cause))
    }

    /// How many separate decisions went wrong: the measure of how wide a search finds it.
    pub fn weight(&self) -> usize {
        self.head.weight()
            + self.engine.causes().count()
            + self.field_causes().count()
            + self.tail.causes().count()
            + self.output.causes().count()
    }

    /// Together these two fields can give any ICRC, so only agreement between packets counts.
    pub fn solves_id_and_port(&self) -> bool {
        self.edits
            .iter()
            .any(|edit| matches!(edit, Edit::Solved(..)))
    }

    /// A register that is fed its own bytes only shifts. So an ICRC that is not inverted and sits
    /// before the pad also reads as one in the right place, after a pad that is not zero.
    pub fn before_pad_twin(&self) -> Option<Recipe> {
        let tail = Tail {
            before_pad: true,
            without_pad: true,
            ..self.tail
        };
        (self.output.not_inverted && !self.tail.before_pad).then_some(Recipe { tail, ..*self })
    }

    pub fn fit(&self, sample: &Sample<'_>) -> Option<Fit> {
        let extent = self.tail.extent(sample, self.engine)?;
        let head_end = extent.end.min(sample.bth_end());
        let head = self
            .head
            .register(sample, self.edits, self.engine, head_end);
        let sent = self.output.register(extent.on_wire, self.engine);
        match extent.feed(head, sample, self.engine) ^ sent {
            0 => Some(Fit { solved: None }),
            difference => self.solve(sample, extent, difference),
        }
    }

    /// Run back to the start of the field, the difference is the bits that were changed in it.
    fn solve(&self, sample: &Sample<'_>, extent: Extent, difference: u32) -> Option<Fit> {
        let field = self.free.filter(|_| self.head.from != Cover::Bth)?;
        let offset = field.offset(sample).filter(|at| at + 2 <= extent.end)?;
        let changed = self
            .engine
            .polynomial
            .rewind(extent.end + extent.filled - offset)
            .apply(difference);
        let changed = u16::try_from(changed).ok()?.to_le_bytes();
        let changed = self.engine.bytes(&changed);
        let sent = sample.word(offset);
        let value = sent ^ u16::from_be_bytes([changed[0], changed[1]]);
        field.is_plausible(value, sent).then_some(Fit {
            solved: Some((field, value)),
        })
    }
}
