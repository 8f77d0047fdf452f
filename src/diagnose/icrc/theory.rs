//! What a flow's sender may be doing, and how far its packets bear that out.

use std::cmp::Reverse;

use super::recipe::Recipe;
use super::sample::{Room, Sample};
use crate::rules::Cause;

/// The heaviest recipe that one packet can prove.
pub(super) const PROVEN_BY_ONE: usize = 3;

/// Values that nobody gets from a CRC by chance, in either byte order.
const PLACEHOLDERS: [u32; 6] = [0, !0, 0xdead_beef, 0xcafe_babe, 0x1234_5678, 0xdead_c0de];

/// Of two that fit as many packets, the one that sorts first is the likelier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Theory {
    Computed(Recipe),
    Absent,
    /// One value in every packet, after the datagram if `uncounted`.
    Constant {
        uncounted: bool,
        value: u32,
    },
    /// Four bytes that no recipe gives follow the datagram.
    Uncounted,
}

/// A theory that the samples support.
#[derive(Clone, Copy, Debug)]
pub(super) struct Answer {
    pub theory: Theory,
    /// How many of the samples it fits.
    pub support: usize,
    pub possible: bool,
}

impl Answer {
    /// The lowest is the best.
    pub fn rank(&self) -> impl Ord + use<> {
        let (kind, causes) = match self.theory {
            Theory::Computed(recipe) => (u8::from(recipe.free.is_some()), recipe.causes().len()),
            _ => (2, 0),
        };
        (Reverse(self.support), kind, causes, self.theory)
    }
}

impl Theory {
    /// Those that need no CRC to be computed.
    pub fn by_shape(sample: &Sample<'_>) -> impl Iterator<Item = Theory> + use<> {
        let constant = |uncounted, value| Theory::Constant { uncounted, value };
        let after = sample.trailer().map(|value| constant(true, value));
        [
            Theory::Absent,
            constant(false, sample.on_wire),
            Theory::Uncounted,
        ]
        .into_iter()
        .chain(after)
    }

    pub fn causes(&self) -> Vec<Cause> {
        match *self {
            Theory::Computed(recipe) => recipe.causes(),
            Theory::Absent => vec![Cause::IcrcAbsent],
            Theory::Constant { uncounted, .. } if uncounted => {
                vec![Cause::IcrcConstant, Cause::IcrcNotInLength]
            }
            Theory::Constant { .. } => vec![Cause::IcrcConstant],
            Theory::Uncounted => vec![Cause::IcrcNotInLength],
        }
    }

    /// Whether the datagram ends with the pad, not with an ICRC.
    pub fn ends_at_pad(&self) -> bool {
        match *self {
            Theory::Computed(recipe) => recipe.tail.uncounted,
            Theory::Constant { uncounted, .. } => uncounted,
            Theory::Absent | Theory::Uncounted => true,
        }
    }

    pub fn fits(&self, sample: &Sample<'_>) -> bool {
        let no_room = || sample.room() != Room::Present;
        match *self {
            Theory::Computed(recipe) => recipe.fit(sample).is_some(),
            Theory::Absent => sample.trailer().is_none() && no_room(),
            Theory::Constant { uncounted, value } if uncounted => {
                sample.icrc_at(sample.end) == Some(value) && no_room()
            }
            Theory::Constant { value, .. } => {
                sample.on_wire == value && !matches!(sample.room(), Room::Lacking(_))
            }
            Theory::Uncounted => sample.trailer().is_some() && no_room(),
        }
    }

    /// `None` if chance explains the samples that it fits as well as the theory does.
    pub fn judge(self, samples: &[Sample<'_>]) -> Option<Answer> {
        let fitting: Vec<_> = samples.iter().filter(|sample| self.fits(sample)).collect();
        let evidence = Evidence {
            witnesses: fitting
                .iter()
                .copied()
                .filter(|s| self.shows_on(s))
                .collect(),
            fits_half: fitting.len() * 2 >= samples.len(),
        };
        if evidence.witnesses.is_empty() {
            return None;
        }
        let certainty = match self {
            Theory::Computed(recipe) => evidence.for_recipe(&recipe),
            Theory::Constant { uncounted, value } => evidence
                .for_constant(value)
                .filter(|_| !uncounted || evidence.lacks_room()),
            Theory::Absent | Theory::Uncounted => evidence.for_no_room(),
        }?;
        Some(Answer {
            theory: self,
            support: fitting.len(),
            possible: certainty == Certainty::Possible,
        })
    }

    /// A flipped bit is always the simpler story, and a field that kept its value proves nothing.
    fn shows_on(&self, sample: &Sample<'_>) -> bool {
        sample.flipped.is_none()
            && match self {
                Theory::Computed(recipe) if recipe.free.is_some() => {
                    recipe.fit(sample).is_some_and(|fit| fit.solved.is_some())
                }
                _ => true,
            }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Certainty {
    Firm,
    Possible,
}
use Certainty::*;

struct Evidence<'a> {
    witnesses: Vec<&'a Sample<'a>>,
    fits_half: bool,
}

impl Evidence<'_> {
    fn differ_in<T: PartialEq>(&self, property: impl Fn(&Sample<'_>) -> T) -> bool {
        (self.witnesses.windows(2)).any(|pair| property(pair[0]) != property(pair[1]))
    }

    fn for_recipe(&self, recipe: &Recipe) -> Option<Certainty> {
        let several = self.witnesses.len() > 1;
        let stacked_field = recipe.field_causes().count() > 0 && recipe.causes().len() > 1;
        match recipe.free {
            _ if stacked_field && self.differ_in(|sample| sample.len()) => Some(Firm),
            Some(_) if stacked_field => (several && recipe.weight() <= 2).then_some(Possible),
            Some(_) => (several || self.fits_half).then_some(Firm),
            None if stacked_field => Some(Possible),
            None if recipe.weight() <= PROVEN_BY_ONE => Some(Firm),
            // Packets that are wrong in the same bits are one piece of evidence.
            None if self.differ_in(|sample| sample.difference()) => Some(Firm),
            None => (several && self.fits_half).then_some(Possible),
        }
    }

    fn for_constant(&self, value: u32) -> Option<Certainty> {
        if self.differ_in(|sample| sample.correct) {
            return Some(Firm);
        }
        (PLACEHOLDERS.contains(&value) || PLACEHOLDERS.contains(&value.swap_bytes()))
            .then_some(Possible)
    }

    fn lacks_room(&self) -> bool {
        (self.witnesses.iter()).any(|sample| matches!(sample.room(), Room::Lacking(_)))
    }

    fn for_no_room(&self) -> Option<Certainty> {
        if self.lacks_room() {
            return Some(Firm);
        }
        let doubtful = self.witnesses.iter().filter(|s| s.room() == Room::Doubtful);
        (doubtful.count() > 1 && self.fits_half).then_some(Possible)
    }
}
