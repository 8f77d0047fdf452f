//! Judges how a sender recovers from injected faults.
//!
//! It takes only what a recording holds: packets, times, verdicts and fault marks. So the live
//! responder and `check` come to the same findings.

mod episode;
pub(super) mod naks;
mod requests;
mod timer;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use super::counted;
use crate::connect::spec::{Class, SenderSpec};
use crate::endpoint::faults::Mark;
use crate::rules::Rule;
use crate::transport::Outcome;
use crate::wire::{Nak, Operation, Packet, Psn, Qpn, Syndrome};
use episode::{Ending, Episode, Need};
use naks::Repeats;
use requests::Requests;
use timer::Waits;

const MAX_FLOWS: usize = 1024;
/// A flow that is idle for this long makes way for a new one: its sender may have been killed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_EPISODES: usize = 64;
/// Of each kind of ending. The summary counts the rest.
const MOST_SAID: u64 = 8;

/// What a sender did after one fault.
#[derive(Clone, Debug)]
pub struct Reaction {
    /// The queue pair that it sends to.
    pub qpn: Qpn,
    /// The rule that it broke, if any.
    pub rule: Option<Rule>,
    /// A clause with the fault and the reaction.
    pub message: String,
    /// It is among the first few with this rule.
    pub is_worth_saying: bool,
}

/// The requests to one of our RC queue pairs.
#[derive(Debug, Default)]
struct Flow {
    /// Where its responses go.
    sender: Option<(IpAddr, Qpn)>,
    requests: Requests,
    last_request: Duration,
    episodes: Vec<Episode>,
    /// The highest PSN whose ACK or response has left unharmed.
    answered: Option<Psn>,
    /// Out-of-order packets are our doing until this PSN is executed.
    disturbed_until: Option<Psn>,
    /// The newest sequence or RNR NAK that left, and when, until the sender has gone back.
    nak: Option<(Psn, Syndrome, Duration)>,
    waits: Waits,
    repeats: Repeats,
}

/// Follows each injected fault until the sender has recovered from it, or has failed to.
///
/// It sees what the sender sees: requests before the faults, and responses after them. For each
/// request call [`Self::arrived`], then [`Self::lost`] if a fault dropped or corrupted it, then
/// [`Self::judged`] when it gets its verdict.
#[derive(Debug)]
pub struct Recovery {
    spec: SenderSpec,
    /// A suite is running, which can inject a fault again.
    can_repeat: bool,
    /// In a simulator: the patience that would suit the bus.
    pub brief_patience: Option<Duration>,
    flows: BTreeMap<Qpn, Flow>,
    /// The request that came last, and whether we still need it.
    latest: Option<(Qpn, Psn, bool)>,
    endings: BTreeMap<Option<Rule>, u64>,
    reactions: VecDeque<Reaction>,
    /// How often a sender has gone back.
    pub resends: u64,
    /// How often a reaction could not be judged, so that its fault is worth another try.
    pub undecided: u64,
}

impl Recovery {
    /// `can_repeat` says that a suite is running, which can inject a fault again.
    pub fn new(spec: SenderSpec, can_repeat: bool) -> Recovery {
        Recovery {
            spec,
            can_repeat,
            brief_patience: None,
            flows: BTreeMap::new(),
            latest: None,
            endings: BTreeMap::new(),
            reactions: VecDeque::new(),
            resends: 0,
            undecided: 0,
        }
    }

    /// Frames were lost on our side, so nothing that is open can be held against a sender.
    pub fn forget(&mut self) {
        self.flows.clear();
    }

    /// Whether packets that are out of order on this queue pair are the result of a fault.
    pub fn is_disturbed(&self, qpn: Qpn) -> bool {
        (self.flows.get(&qpn)).is_some_and(|flow| flow.disturbed_until.is_some())
    }

    /// No fault is waiting for a reaction.
    pub fn is_calm(&self) -> bool {
        self.flows.values().all(|flow| flow.episodes.is_empty())
    }

    /// The next reaction that has been judged.
    pub fn poll_reaction(&mut self) -> Option<Reaction> {
        self.reactions.pop_front()
    }

    /// A packet with a good ICRC has arrived.
    pub fn arrived(&mut self, now: Duration, packet: &Packet<'_>) {
        let (qpn, psn) = (packet.headers.bth.dest_qpn, packet.psn());
        self.latest = None;
        if !is_reliable_request(packet) {
            return;
        }
        if !self.flows.contains_key(&qpn) {
            let has_room = self.flows.len() < MAX_FLOWS;
            self.flows.retain(|_, flow| {
                !flow.episodes.is_empty() || (has_room && now < flow.last_request + IDLE_TIMEOUT)
            });
        }
        let flow = self.flows.entry(qpn).or_default();
        flow.last_request = now;
        self.latest = Some((qpn, psn, !flow.requests.is_executed(psn)));
        let arrival = flow.requests.take(now, packet);
        let was_asked = flow.nak.is_some_and(|(asked, ..)| !psn.is_before(asked));
        // A READ is also asked for again as soon as a later response shows a gap.
        let shows_gap = arrival.has_own_response
            && flow.episodes.iter().any(|open| open.need == Need::Response);
        if let Some(wait) = arrival
            .since_last
            .filter(|_| arrival.goes_back && !was_asked && !shows_gap)
        {
            flow.waits.add(wait);
        }
        let is_adaptive = flow.waits.are_adaptive(&self.spec);
        // Without a fault of ours, an old PSN may be a sender that has begun afresh.
        if flow.disturbed_until.is_none() {
            return;
        }
        self.resends += u64::from(arrival.goes_back);
        let nak = flow.nak.take_if(|_| arrival.goes_back);
        let mut endings = Vec::new();
        if let Some(change) = &arrival.change {
            endings.push(Ending::failed(
                Rule::RecoveryOtherData,
                format!("PSN {psn} came again with {change}"),
            ));
        }
        if arrival.goes_back && !flow.episodes.is_empty() {
            let mut ending = naks::judge_going_back(&self.spec, now, psn, &arrival, nak);
            let rule = ending.as_ref().and_then(|ending| ending.rule);
            let excuse = nak.and_then(|(_, nak, _)| {
                flow.repeats.excuse(nak, rule, is_adaptive, self.can_repeat)
            });
            if let Some((ending, excuse)) = ending.as_mut().zip(excuse) {
                ending.rule = None;
                ending.words += excuse;
                self.undecided += 1;
            }
            endings.extend(ending);
        }
        let spec_of = flow.specs(self.spec, self.brief_patience);
        flow.episodes.retain_mut(|episode| {
            let ending = episode.request_came(&spec_of(episode), now, (psn, &arrival), is_adaptive);
            endings.extend(ending.clone());
            ending.is_none()
        });
        endings.into_iter().for_each(|ending| self.end(qpn, ending));
    }

    /// A fault has kept the request that came last from the engine.
    pub fn lost(&mut self, now: Duration, mark: Mark) {
        match self.latest {
            Some((qpn, psn, true)) => self.begin(qpn, Episode::new(mark, Need::Request, psn, now)),
            // Losing a needless copy asks nothing of the sender.
            Some(_) if self.is_calm() => self.undecided += 1,
            _ => {}
        }
    }

    fn begin(&mut self, qpn: Qpn, episode: Episode) {
        let Some(flow) = self.flows.get_mut(&qpn) else {
            return;
        };
        flow.disturb();
        let is_new = !flow.episodes.iter().any(|open| open.is_about(&episode));
        if is_new && flow.episodes.len() < MAX_EPISODES {
            flow.episodes.push(episode);
        }
    }

    /// A packet with a good ICRC has got its verdict. `sender` is where the responses of its queue
    /// pair go.
    pub fn judged(
        &mut self,
        now: Duration,
        request: &Packet<'_>,
        (outcome, mark): (Outcome, Option<Mark>),
        sender: (IpAddr, Qpn),
    ) {
        let (qpn, psn) = (request.headers.bth.dest_qpn, request.psn());
        let flow = self.flows.get_mut(&qpn);
        let is_taken = is_reliable_request(request) && outcome != Outcome::Dropped;
        let Some(flow) = flow.filter(|_| is_taken) else {
            return;
        };
        // Only a queue pair that was reset executes a PSN a second time.
        if outcome == Outcome::Executed && flow.requests.is_executed(psn) {
            *flow = Flow::default();
            flow.requests.take(now, request);
        }
        flow.sender = Some(sender);
        if let Some(mark @ Mark::Refusal(syndrome)) = mark {
            let need = match syndrome {
                Syndrome::Rnr(_) | Syndrome::Nak(Nak::Sequence) => Need::Request,
                _ => Need::Stop,
            };
            self.begin(qpn, Episode::new(mark, need, psn, now));
        } else if outcome == Outcome::Executed {
            flow.requests.execute(request);
            flow.nak.take_if(|(asked, ..)| *asked == psn);
            if flow.episodes.is_empty() {
                flow.disturbed_until.take_if(|until| until.is_before(psn));
            }
            self.settle(qpn, now, |episode| {
                episode.need == Need::Request && episode.psn == psn
            });
        }
    }

    /// A packet of ours goes to this address. With a mark, it may never get there.
    pub fn leaves(&mut self, now: Duration, to: IpAddr, packet: &Packet<'_>, mark: Option<Mark>) {
        let (headers, psn) = (&packet.headers, packet.psn());
        let sender = Some((to, headers.bth.dest_qpn));
        let found = (self.flows.iter_mut()).find(|(_, flow)| flow.sender == sender);
        let Some((&qpn, flow)) = found.filter(|_| Class::Answer.holds(headers)) else {
            return;
        };
        flow.requests.learn_mtu(packet);
        let is_plain = headers.bth.opcode.operation() == Operation::Acknowledge;
        let nak = (headers.aeth.map(|aeth| aeth.syndrome)).filter(|syndrome| !syndrome.is_ack());
        if mark.is_some() {
            flow.disturb();
        }
        let is_repeat = flow.answered.is_some_and(|highest| !highest.is_before(psn));
        match (mark, nak) {
            // An early retransmission drew it, and the sender may have the first copy.
            (Some(Mark::Drop | Mark::Corrupt), None) if is_repeat => {
                self.undecided += u64::from(flow.episodes.is_empty());
            }
            (Some(Mark::Coalesce), _) | (Some(Mark::Drop | Mark::Corrupt), Some(_)) => {}
            (Some(mark @ (Mark::Drop | Mark::Corrupt)), None) => {
                let need = if is_plain { Need::Ack } else { Need::Response };
                self.begin(qpn, Episode::new(mark, need, psn, now));
            }
            // A late NAK asks for what has come meanwhile.
            (_, Some(_)) if flow.requests.is_executed(psn) => {}
            (_, Some(syndrome)) => {
                flow.nak = Some((psn, syndrome, now));
                let about = flow
                    .episodes
                    .iter_mut()
                    .filter(|episode| episode.psn == psn);
                about.for_each(|episode| episode.nak_left(now, syndrome));
            }
            (_, None) => {
                flow.answered = flow.answered.filter(|_| is_repeat).or(Some(psn));
                self.settle(qpn, now, |episode| match episode.need {
                    Need::Ack => !psn.is_before(episode.psn),
                    Need::Response => !is_plain && psn == episode.psn,
                    Need::Request | Need::Stop => false,
                });
            }
        }
    }

    fn settle(&mut self, qpn: Qpn, now: Duration, is_recovered: impl Fn(&Episode) -> bool) {
        let flow = self.flows.get_mut(&qpn).into_iter();
        let recovered = flow.flat_map(|flow| {
            flow.episodes
                .extract_if(.., |episode| is_recovered(episode))
        });
        for episode in recovered.collect::<Vec<_>>() {
            self.end(qpn, episode.recovered(now));
        }
    }

    /// When [`Self::handle_timeout`] is next due.
    pub fn poll_timeout(&self) -> Option<Duration> {
        let deadlines = self.flows.values().flat_map(|flow| {
            let spec_of = flow.specs(self.spec, self.brief_patience);
            (flow.episodes.iter()).map(move |episode| episode.deadline(&spec_of(episode)))
        });
        deadlines.min()
    }

    /// Judges the senders that have been silent for too long.
    pub fn handle_timeout(&mut self, now: Duration) {
        let (spec, mut endings) = (self.spec, Vec::new());
        for (qpn, flow) in &mut self.flows {
            let spec_of = flow.specs(spec, self.brief_patience);
            // The sender could not recover from later faults before the first.
            if let Some(first) = flow
                .episodes
                .iter()
                .find(|open| open.deadline(&spec_of(open)) <= now)
            {
                endings.push((*qpn, first.timed_out(&spec)));
                flow.episodes.clear();
            }
        }
        endings
            .into_iter()
            .for_each(|(qpn, ending)| self.end(qpn, ending));
    }

    fn end(&mut self, qpn: Qpn, ending: Ending) {
        let count = self.endings.entry(ending.rule).or_default();
        *count += 1;
        self.reactions.push_back(Reaction {
            qpn,
            rule: ending.rule,
            message: ending.words,
            is_worth_saying: *count <= MOST_SAID,
        });
    }

    /// How many reactions there were of each kind.
    pub fn summary(&self) -> Option<String> {
        let words = |(rule, count): (&Option<Rule>, &u64)| match rule {
            Some(rule) => format!("{count} {rule}"),
            None => format!("{count} right"),
        };
        let mut parts: Vec<_> = self.endings.iter().map(words).collect();
        let open: usize = self.flows.values().map(|flow| flow.episodes.len()).sum();
        parts.extend(
            (open > 0).then(|| format!("{} too late to judge", counted(open as u64, "fault"))),
        );
        (!parts.is_empty()).then(|| format!("the sender's reactions: {}", parts.join(", ")))
    }
}

impl Flow {
    /// The settings by which each of its episodes is judged.
    fn specs(
        &self,
        spec: SenderSpec,
        brief_patience: Option<Duration>,
    ) -> impl Fn(&Episode) -> SenderSpec + use<> {
        let waits = self.waits;
        move |episode| match episode.need {
            Need::Stop => waits.hasten(spec, brief_patience),
            _ => spec,
        }
    }

    fn disturb(&mut self) {
        self.disturbed_until = self.requests.highest();
    }
}

fn is_reliable_request(packet: &Packet<'_>) -> bool {
    Class::Request.holds(&packet.headers) && packet.opcode().is_reliable()
}
