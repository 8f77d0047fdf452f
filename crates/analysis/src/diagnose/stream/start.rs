//! Where a sender's PSNs begin: at the agreed one, elsewhere, or anew.

use super::history::{At, Relation, Sent, psn_of, unwrap};
use super::{FAR, Setting, Stream};
use crate::diagnose::findings::Tally;
use crate::diagnose::judge::Judge;
use crate::diagnose::parameters::Parameters;
use crate::diagnose::{FindingKey, Origin, Place, causes};
use crate::rules::{Cause, Violation};
use crate::wire::{Psn, Transport};

pub const OR_OTHER_DATA: &str =
    "or else the sender retransmitted with other data (recovery.other-data)";
const UC_START_LOST: u32 = 64;

#[derive(Clone, Copy, Debug)]
pub struct WrongStart {
    pub key: FindingKey,
    violation: Violation,
    is_behind: bool,
    /// Of the newest ACK among the wrong PSNs.
    msn: Option<u32>,
}

impl Stream {
    /// Holds the first request against the agreed PSN.
    pub(super) fn begin(
        &mut self,
        at: At,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) -> Relation {
        self.first = Some(at);
        let (params, actual) = (setting.params, psn_of(at));
        // UC takes any PSN at the start of a message.
        let is_uc = params.connection.transport == Some(Transport::Uc);
        // A start that is only a little ahead is likelier to be a loss.
        let is_binding = |psn: &Psn| match (self.numbering.is_restarted, is_uc) {
            (true, _) => *psn == actual,
            (_, true) => actual.since(*psn) <= UC_START_LOST,
            _ => true,
        };
        let Some(expected) = params.sender().first_psn.filter(is_binding) else {
            return Relation::Next;
        };
        let agreed = unwrap(expected, at);
        self.numbering.agreed = Some(agreed);
        self.numbering.start = Some(agreed);
        if at == agreed {
            return Relation::Next;
        }
        let (is_behind, causes) = (at < agreed, causes::first_psn(actual, expected, params));
        let is_reliable = judge.is_reliable()
            || params
                .connection
                .transport
                .is_some_and(Transport::is_reliable);
        if !is_behind && causes.is_empty() || !is_reliable {
            self.numbering.start = self.numbering.start.filter(|_| !is_behind);
            return if is_behind {
                Relation::Next
            } else {
                Relation::Ahead(agreed)
            };
        }
        let violation = match is_behind {
            true => Violation::PsnDuplicate { expected, actual },
            false => Violation::PsnAhead { expected, actual },
        };
        let is_surely_first =
            [Some(Psn::new(0)), params.receiver().first_psn].contains(&Some(actual));
        self.numbering.start = is_surely_first.then_some(at);
        self.numbering.wrong_start = judge.error(violation, || causes).map(|key| WrongStart {
            key,
            violation,
            is_behind,
            msn: None,
        });
        Relation::Next
    }

    /// Counts the requests that a wrong start spoils, until the sender finds the agreed PSN.
    pub(super) fn follow_wrong_start(&mut self, psn: Psn, judge: &mut Judge<'_>) {
        let Some((wrong, agreed)) = self.numbering.wrong_start.zip(self.numbering.agreed) else {
            return;
        };
        let at = self.at(psn);
        let has_walked_there = self
            .history
            .next(None)
            .is_some_and(|(least, most)| (least..=most).contains(&at));
        if at == agreed && !has_walked_there {
            *self = Stream::default();
        } else if !wrong.is_behind || at < agreed {
            judge.error(wrong.violation, Vec::new);
        }
    }

    /// An ACK may show that the responder does execute what seemed to start wrongly.
    pub(super) fn doubt_wrong_start(
        &mut self,
        at: At,
        msn: u32,
        params: &Parameters,
        judge: &mut Judge<'_>,
    ) {
        let (Some(wrong), Some(agreed), Some(first)) = (
            &mut self.numbering.wrong_start,
            self.numbering.agreed,
            self.first,
        ) else {
            return;
        };
        if at < first || at > first + FAR * 16 || wrong.is_behind && at >= agreed - 1 {
            return;
        }
        // Some responders answer a duplicate with its own PSN, but none counts it.
        let has_counted = wrong.msn.replace(msn).is_some_and(|before| before != msn);
        if !wrong.is_behind || has_counted || msn > 0 && !params.stated {
            judge.findings.withdraw(wrong.key);
            self.numbering.wrong_start = None;
            self.numbering.agreed = None;
            self.numbering.start = None;
        }
    }

    /// Whether a response is a late one, for a request before the last of the sender's earlier life.
    pub(super) fn is_from_before_restart(&self, at: At) -> bool {
        let distance = |expected: Psn| At::from(expected.since(psn_of(at)));
        (self.numbering.before_restart).is_some_and(|next| (2..FAR).contains(&distance(next)))
            && self.first.is_some_and(|first| (at - first).abs() > FAR)
    }

    /// A request from before the agreed first PSN was never sent, so it is no retransmission.
    pub(super) fn judge_jump_back(
        &mut self,
        sent: &Sent,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) -> Option<()> {
        let (agreed, params) = (self.numbering.agreed?, setting.params);
        let is_known =
            params.connection.origin != Origin::Inferred && !params.sender().start_is_inferred;
        let has_begun_right = self.first >= Some(agreed) && self.numbering.wrong_start.is_none();
        (sent.at < agreed && is_known && has_begun_right && judge.is_reliable()).then_some(())?;
        let (expected, actual) = (self.next_psn(setting.mtu)?, sent.psn());
        self.numbering.reuse = judge.error(Violation::PsnDuplicate { expected, actual }, Vec::new);
        let draft = (judge.findings.get(self.numbering.reuse?)).filter(|draft| draft.count == 1)?;
        let first = psn_of(agreed);
        (draft.claim.remarks).push(format!(
            "the connection began at PSN {first}, so this is no retransmission"
        ));
        None
    }

    /// After a restart, the first response shows whether the responder began anew too.
    pub(super) fn judge_restart(
        &mut self,
        at: At,
        is_nak: bool,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let (Some(expected), Some(first), Some((_, next))) = (
            self.numbering.before_restart.take(),
            self.history.sent.front(),
            self.history.next(setting.mtu),
        ) else {
            return;
        };
        let is_where_it_was = psn_of(at + At::from(!is_nak)) == expected;
        // One ACK for a whole rerun looks the same, but nothing resets a stated queue pair unseen.
        let may_be_new = (first.at..next).contains(&at) && !setting.params.stated;
        if !is_where_it_was || may_be_new || self.has_rival {
            return;
        }
        let (actual, frame) = (first.psn(), first.frame);
        let violation = match actual.is_before(expected) {
            true => Violation::PsnDuplicate { expected, actual },
            false => Violation::PsnAhead { expected, actual },
        };
        let answer = judge.place;
        let mut judge = judge.back_at(Place {
            frame,
            ..Place::default()
        });
        self.numbering.reuse = judge.error(violation, || vec![Cause::PsnRestarted.into()]);
        if let Some(draft) = self.numbering.reuse.and_then(|key| judge.findings.get(key)) {
            draft.claim.tally = Tally::Uncounted;
            draft.claim.text = "from here on the requests are not executed".into();
            let remark = format!(
                "the response at {answer} shows that the responder still expects {expected}"
            );
            draft.claim.remarks.push(remark);
            if self.numbering.may_be_retransmission && (at - first.at).abs() < FAR {
                draft.claim.possible = true;
                draft.claim.remarks.push(OR_OTHER_DATA.to_owned());
            }
        }
    }
}
