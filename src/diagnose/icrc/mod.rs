//! Why an ICRC is wrong. docs/icrc.md describes the search and its odds.

mod candidates;
mod detail;
mod field;
#[cfg(test)]
pub mod inject;
mod mend;
mod recipe;
pub mod register;
mod sample;
mod tail;
#[cfg(test)]
mod tests;
mod theory;

use crate::rules::Cause;
use crate::wire::{Frame, Icrc, Roce};
use candidates::Round;
use sample::Sample;
use theory::{Answer, Theory};

/// So many packets that nothing explains are searched at once; later ones ever more rarely.
const EAGER_SEARCHES: u64 = 6;
const MAX_SEARCHES: u8 = 20;
const MAX_SAMPLES: usize = 12;
/// Of the packets that the answer explains, the first few are kept, then only new lengths.
const FIRST_SAMPLES: usize = 3;
const MAX_CONFIRMING_SAMPLES: usize = 8;
/// The most recipes of one round that are tried on the other samples, smallest first.
const MAX_TRIED: usize = 256;

/// The search for one flow's mistakes.
#[derive(Clone, Debug, Default)]
pub struct Search {
    good: u64,
    /// Absent until a packet is bad.
    state: Option<Box<State>>,
}

#[derive(Clone, Debug, Default)]
struct State {
    bad: u64,
    /// How many packets the answer of the moment did not explain when they came.
    surprises: u64,
    searches: u8,
    samples: Vec<Sample<'static>>,
    answer: Option<Answer>,
}

/// Why a flow's ICRCs are wrong.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Explanation {
    /// The smallest set of mistakes that fits, each with its particulars as a clause.
    pub causes: Vec<(Cause, String)>,
    /// The causes fit, but the packets are too few or too alike to rule out chance.
    pub possible: bool,
    /// No cause fits. The clause says what is known.
    pub corruption: Option<String>,
}

impl Search {
    /// Takes a packet with a bad ICRC. Once the flow is understood, this costs two CRCs.
    pub fn observe(&mut self, frame: &Frame<'_>, roce: &Roce<'_>, number: u64) {
        let state = self.state.get_or_insert_default();
        state.bad += 1;
        if let Some(sample) = Sample::new(frame, roce, number) {
            state.observe(&sample);
        }
    }

    pub fn note_good(&mut self) {
        self.good += 1;
    }

    /// Empty until a bad packet was observed.
    pub fn explanation(&self) -> Explanation {
        let Some(state) = &self.state else {
            return Explanation::default();
        };
        let Some(Answer {
            theory, possible, ..
        }) = state.answer
        else {
            return Explanation {
                corruption: Some(detail::corruption(&state.samples, state.bad, self.good)),
                ..Explanation::default()
            };
        };
        let fitting: Vec<_> = state.samples.iter().filter(|s| theory.fits(s)).collect();
        let describe = |cause| (cause, detail::describe(cause, &theory, &fitting));
        Explanation {
            causes: theory.causes().into_iter().map(describe).collect(),
            possible,
            corruption: None,
        }
    }

    fn theory(&self) -> Option<Theory> {
        Some(self.state.as_ref()?.answer?.theory)
    }

    /// The packet's true length from the BTH to the pad, if its ICRC is absent or uncounted.
    pub fn mended_len(&self, frame: &Frame<'_>, roce: &Roce<'_>) -> Option<usize> {
        let theory = self.theory()?;
        let has_room = || match Sample::new(frame, roce, 0) {
            Some(sample) => !theory.fits(&sample) && sample.room() == sample::Room::Present,
            None => roce.icrc() == Icrc::Good,
        };
        (theory.ends_at_pad() && !has_room()).then_some(roce.len)
    }
}

impl State {
    fn observe(&mut self, sample: &Sample<'_>) {
        let same =
            |kept: &Sample<'_>| (kept.on_wire, kept.correct) == (sample.on_wire, sample.correct);
        if self.samples.iter().any(same) {
            return;
        }
        match self.answer {
            // A theory from the shape alone fits much, and gives way to any recipe.
            Some(answer) if answer.theory.fits(sample) => {
                if self.adds_evidence(sample) {
                    self.keep(sample);
                    self.reconsider(!matches!(answer.theory, Theory::Computed(_)));
                }
            }
            _ => {
                self.surprises += 1;
                let due = self.surprises <= EAGER_SEARCHES || self.surprises.is_power_of_two();
                if due && self.searches < MAX_SEARCHES {
                    self.searches += 1;
                    self.keep(sample);
                    self.reconsider(true);
                }
            }
        }
    }

    fn adds_evidence(&self, sample: &Sample<'_>) -> bool {
        let support = self.answer.map_or(0, |answer| answer.support);
        let is_new_length = || self.samples.iter().all(|kept| kept.len() != sample.len());
        support < FIRST_SAMPLES || support < MAX_CONFIRMING_SAMPLES && is_new_length()
    }

    /// When there is no room, the oldest sample that the answer does not rest on goes.
    fn keep(&mut self, sample: &Sample<'_>) {
        if self.samples.len() == MAX_SAMPLES {
            let unexplained = |kept: &Sample<'_>| self.answer.is_none_or(|a| !a.theory.fits(kept));
            let oldest = self.samples.iter().position(unexplained);
            self.samples.remove(oldest.unwrap_or(0));
        }
        self.samples.push(sample.keep());
    }

    /// Judges the answer anew after a sample was kept, and looks for a better one if `search`.
    fn reconsider(&mut self, search: bool) {
        let samples = &self.samples;
        self.answer = self.answer.and_then(|answer| answer.theory.judge(samples));
        let Some(newest) = samples.last().filter(|s| search && s.flipped.is_none()) else {
            return;
        };
        let explicable = samples.iter().filter(|s| s.flipped.is_none()).count();
        let mut best = self.answer;
        for round in Round::ALL {
            best = better(best, best_recipe(round, newest, samples, explicable));
            // No later round has a recipe with fewer than three causes and no free field.
            if best.is_some_and(|best| match best.theory {
                Theory::Computed(recipe) => {
                    best.support >= explicable
                        && (round == Round::Heavy || recipe.causes().len() <= 3)
                }
                _ => false,
            }) {
                break;
            }
        }
        let by_shape = Theory::by_shape(newest).map(|theory| theory.judge(samples));
        self.answer = by_shape.fold(best, better);
    }
}

fn better(one: Option<Answer>, other: Option<Answer>) -> Option<Answer> {
    one.into_iter().chain(other).min_by_key(Answer::rank)
}

/// The best of the recipes that fit `newest`. None can fit more than `explicable` samples.
fn best_recipe(
    round: Round,
    newest: &Sample<'_>,
    samples: &[Sample<'_>],
    explicable: usize,
) -> Option<Answer> {
    let mut recipes = round.recipes(newest);
    recipes.sort_by_cached_key(|recipe| (recipe.causes().len(), *recipe));
    let mut best = None;
    for recipe in recipes.into_iter().take(MAX_TRIED) {
        best = better(best, Theory::Computed(recipe).judge(samples));
        if best.is_some_and(|best| best.support >= explicable) {
            break;
        }
    }
    best
}
