//! Why an ICRC is wrong. docs/icrc.md describes the search and its odds.

mod beat;
mod candidates;
mod detail;
mod field;
#[cfg(any(test, feature = "testing"))]
pub mod inject;
mod mend;
mod recipe;
mod room;
mod sample;
mod sender;
mod state;
mod tail;
#[cfg(test)]
mod tests;
mod theory;

use std::borrow::Cow;

use crate::rules::Cause;
use crate::wire::{Bth, Frame, Icrc, Roce};
use room::Room;
use sample::Sample;
pub use sender::Senders;
use state::State;
use theory::{Answer, Theory};

/// So many of a flow's good packets are remembered before any is bad.
const FIRST_GOOD: u64 = 8;

/// The search for one flow's mistakes.
#[derive(Clone, Debug, Default)]
pub struct Search {
    good: u64,
    /// Absent until a packet is bad.
    state: Option<Box<State>>,
}

/// Why a flow's ICRCs are wrong.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Explanation {
    /// The smallest set of mistakes that fits, each with its particulars as a clause.
    pub causes: Vec<(Cause, String)>,
    /// The causes do not explain every packet, or the packets are too few or too alike to rule out
    /// chance.
    pub possible: bool,
    /// At least so many of the packets are wrong in a way that the causes do not explain.
    pub unexplained: u64,
    /// Why the causes are only possible, where more packets may not settle it.
    pub doubt: Option<String>,
    /// No cause fits. The clause says what is known.
    pub corruption: Option<String>,
}

impl Search {
    /// Takes a packet with a bad ICRC. Once the flow is understood, this costs two CRCs.
    pub fn observe(
        &mut self,
        senders: &mut Senders,
        frame: &Frame<'_>,
        roce: &Roce<'_>,
        number: u64,
    ) {
        let state = self.state.get_or_insert_default();
        state.bad += 1;
        let Some(sender) = senders.of_bad(roce) else {
            return;
        };
        if let Some(sample) = Sample::new(frame, roce, number) {
            let history = Cow::Borrowed(&sender.history);
            state.observe(&Sample { history, ..sample }, &mut sender.findings);
        }
        sender.remember(frame.bytes, roce);
    }

    #[inline]
    pub fn note_good(&mut self, senders: &mut Senders, frame: &[u8], roce: &Roce<'_>) {
        if self.is_young() || senders.remember_all() {
            senders.note_good(frame, roce);
        }
        self.count_good();
    }

    /// Healthy traffic pays for the first packets of each flow only.
    #[inline]
    pub fn is_young(&self) -> bool {
        self.good < FIRST_GOOD
    }

    #[inline(always)]
    pub fn count_good(&mut self) {
        self.good += 1;
    }

    /// For frame `chosen` of some numbered frames in their order: its flow's explanation where that
    /// holds for it, and otherwise its own.
    pub fn around(frames: &[(u64, Frame<'_>)], chosen: u64) -> Search {
        let flow = |frame: &Frame<'_>| {
            let (roce, ip) = (frame.roce()?, frame.ip?);
            let qpn = Bth::parse(roce.transport()).map(|bth| bth.dest_qpn);
            Some((ip.source, ip.destination, qpn))
        };
        let found = frames.iter().find(|(number, _)| *number == chosen);
        let Some(chosen_flow) = found.and_then(|(_, frame)| flow(frame)) else {
            return Search::default();
        };
        let (mut sender, mut samples) = (sender::Sender::default(), Vec::new());
        for (number, frame) in frames {
            let Some(roce) = frame
                .roce()
                .filter(|_| frame.ip.is_some_and(|ip| ip.source == chosen_flow.0))
            else {
                continue;
            };
            sender.findings.has_good |= roce.icrc() == Icrc::Good;
            if let Some(sample) =
                Sample::new(frame, roce, *number).filter(|_| flow(frame) == Some(chosen_flow))
            {
                let history = Cow::Owned(sender.history.clone());
                samples.push(Sample { history, ..sample });
            }
            sender.remember(frame.bytes, roce);
        }
        samples.sort_by_key(|sample| sample.number != chosen);
        let Some((own, others)) = samples
            .split_first()
            .filter(|(own, _)| own.number == chosen)
        else {
            let is_bad = |roce: &Roce<'_>| matches!(roce.icrc(), Icrc::Bad { .. });
            let is_bad = found
                .and_then(|(_, frame)| frame.roce())
                .is_some_and(is_bad);
            return Search {
                good: 0,
                state: is_bad.then(|| {
                    Box::new(State {
                        bad: 1,
                        ..State::default()
                    })
                }),
            };
        };
        let mut alone = State {
            bad: 1,
            ..State::default()
        };
        alone.observe(own, &mut sender.findings);
        let mut together = alone.clone();
        for sample in others {
            together.observe(sample, &mut sender.findings);
        }
        let holds = together
            .answer
            .is_some_and(|answer| answer.theory.fits(own));
        Search {
            good: 0,
            state: Some(Box::new(if holds { together } else { alone })),
        }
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
                corruption: Some(detail::corruption(
                    &state.samples,
                    state.bad,
                    self.good,
                    state.has_searched_widely || state.samples.is_empty(),
                )),
                ..Explanation::default()
            };
        };
        let fitting: Vec<_> = state.samples.iter().filter(|s| theory.fits(s)).collect();
        let describe = |cause| (cause, detail::describe(cause, &theory, &fitting));
        let all = state.samples.iter().chain(&state.set_aside);
        let others: Vec<_> = all
            .filter(|sample| theory.is_contradicted_by(sample))
            .collect();
        let doubt = match others.first() {
            Some(other) => Some(format!(
                "this does not explain the ICRC of frame {}",
                other.number
            )),
            None => detail::alternative(&theory)
                .filter(|_| possible)
                .map(str::to_owned),
        };
        Explanation {
            causes: theory.causes().into_iter().map(describe).collect(),
            possible: possible || !others.is_empty() || state.misfits > 0,
            unexplained: others.len() as u64 + state.misfits,
            doubt,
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
            Some(sample) => !theory.fits(&sample) && sample.room() == Room::Present,
            None => roce.icrc() == Icrc::Good,
        };
        (theory.ends_at_pad() && !has_room()).then_some(roce.len)
    }
}
