//! Pause frames (802.3x) and priority flow control, and the flows that they hold up.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::findings::{Claim, Tally};
use super::flows::{Flow, FlowId};
use super::judge::Judge;
use super::tracker::Tracker;
use super::{MAX_EXCHANGES, Place, counted};
use crate::rules::{Rule, Severity};
use crate::wire::{Ethernet, Frame, Ip, Mac, Vlan};

pub const ETHER_TYPE: u16 = 0x8808;
/// A pause is counted in times of 512 bits. This is one at 1 Gb/s.
const LONGEST_QUANTUM: Duration = Duration::from_nanos(512);
/// Every priority of several ports. Pause frames do not leave their link.
const MAX_GATES: usize = 64;
/// A shorter wait is what flow control is for.
const SHORTEST_STALL: Duration = Duration::from_millis(1);

/// What one frame asks of the port at the other end of the link.
#[derive(Debug)]
struct Pause {
    source: Mac,
    /// The quanta for each priority, or with `None` for all. Zero lets the traffic go on.
    times: Vec<(Option<u8>, u16)>,
}

impl Pause {
    fn parse(frame: &Frame<'_>) -> Option<Pause> {
        let ethernet = frame.ethernet.filter(|e| e.ether_type == ETHER_TYPE)?;
        let body = frame
            .bytes
            .get(14 + Vlan::LEN * ethernet.vlans.as_slice().len()..)?;
        let times = match *body {
            [0, 1, high, low, ..] => vec![(None, u16::from_be_bytes([high, low]))],
            [1, 1, _, enabled, ref times @ ..] => (0..8)
                .zip(times.chunks_exact(2))
                .filter(|(priority, _)| enabled >> priority & 1 == 1)
                .map(|(priority, time)| (Some(priority), u16::from_be_bytes([time[0], time[1]])))
                .collect(),
            _ => return None,
        };
        Some(Pause {
            source: ethernet.source,
            times,
        })
    }
}

fn in_words(priorities: &[Option<u8>]) -> String {
    let each: Vec<_> = priorities.iter().flatten().map(u8::to_string).collect();
    match &each[..] {
        [] => "all traffic".to_owned(),
        [one] => format!("priority {one}"),
        _ => format!("priorities {}", each.join(", ")),
    }
}

/// How many frames have stopped one priority since the input began, and for how long in all.
#[derive(Clone, Copy, Debug, Default)]
struct Total {
    frames: u64,
    time: Duration,
}

/// What one port has asked for one priority, or with `None` for all.
#[derive(Debug)]
struct Gate {
    source: Mac,
    priority: Option<u8>,
    total: Total,
    /// Where it was closed and for how long at most, unless a later frame has opened it.
    closed: Option<(Place, Duration)>,
}

/// How a flow's frames leave its sender.
#[derive(Clone, Copy, Debug, Default)]
pub struct Egress {
    link: Option<Ethernet>,
    traffic_class: Option<u8>,
}

impl Egress {
    pub fn new(link: Option<Ethernet>, ip: Option<Ip>) -> Egress {
        Egress {
            link,
            traffic_class: ip.map(|ip| ip.traffic_class),
        }
    }

    /// A port goes by the VLAN priority or by the DSCP, whose upper bits count by default.
    fn may_have(&self, priority: u8) -> bool {
        let mut tags = self.link.iter().flat_map(|link| link.vlans.as_slice());
        let by_dscp = |class: u8| [class >> 5, class >> 2].contains(&priority);
        tags.any(|tag| tag.tci >> 13 == u16::from(priority))
            || self.traffic_class.is_none_or(by_dscp)
    }
}

/// What pause frames had come to at a flow's newest packet.
#[derive(Debug, Default)]
pub struct Paused {
    egress: Egress,
    frames: u64,
    /// Of each gate.
    totals: Vec<Total>,
}

#[derive(Debug, Default)]
pub struct Pauses {
    frames: u64,
    gates: Vec<Gate>,
    /// The MACs that send RoCE.
    senders: FxHashSet<Mac>,
}

impl Pauses {
    /// Whether no pause frame has come since a packet of the flow.
    #[inline(always)]
    pub fn are_known_to(&self, flow: &Flow) -> bool {
        flow.packets > 0 && flow.paused.frames == self.frames
    }

    pub fn observe(&mut self, frame: &Frame<'_>, judge: &mut Judge<'_>) {
        let Some(pause) = Pause::parse(frame) else {
            return;
        };
        self.frames += 1;
        for &(priority, quanta) in &pause.times {
            let Some(gate) = self.gate(pause.source, priority, quanta > 0) else {
                continue;
            };
            let held = (gate.closed.take()).and_then(|(since, longest)| {
                judge.place.since(since).filter(|held| *held <= longest)
            });
            gate.total.time += held.unwrap_or_default();
            if quanta > 0 {
                gate.total.frames += 1;
                gate.closed = Some((judge.place, LONGEST_QUANTUM * quanta.into()));
            }
        }
        let stopped = pause.times.iter().filter(|(_, quanta)| *quanta > 0);
        let stopped: Vec<_> = stopped.map(|(priority, _)| *priority).collect();
        if !stopped.is_empty() {
            let bits = stopped.iter().flatten().map(|priority| 1 << priority).sum();
            judge.tally(Rule::PfcPause, bits, 1, || {
                let text = format!("stopped {}", in_words(&stopped));
                Claim::new(Tally::Of("pause frame"), text)
                    .remark(format!("the first came from {}", pause.source))
            });
        }
    }

    fn gate(&mut self, source: Mac, priority: Option<u8>, may_add: bool) -> Option<&mut Gate> {
        let is_it = |gate: &Gate| (gate.source, gate.priority) == (source, priority);
        if may_add && self.gates.len() < MAX_GATES && !self.gates.iter().any(is_it) {
            self.gates.push(Gate {
                source,
                priority,
                total: Total::default(),
                closed: None,
            });
        }
        self.gates.iter_mut().find(|gate| is_it(gate))
    }

    /// What to say of a flow that has been quiet since `last`, if it was paused for most of that
    /// time.
    pub fn stall(&self, before: &Paused, last: Place, now: Place) -> Option<Claim> {
        let quiet = now.since(last).filter(|quiet| *quiet >= SHORTEST_STALL)?;
        let egress = before.egress;
        let is_next_hop = |gate: &Gate| egress.link.is_some_and(|it| it.destination == gate.source);
        // A switch pauses from a MAC that shows nowhere else. No host but the next hop can.
        let applies = |gate: &Gate| {
            gate.priority
                .is_none_or(|priority| egress.may_have(priority))
                && (is_next_hop(gate) || !self.senders.contains(&gate.source))
        };
        let closed = self.gates.iter().enumerate().filter_map(|(index, gate)| {
            let then = before.totals.get(index).copied().unwrap_or_default();
            (applies(gate) && 2 * (gate.total.time - then.time) >= quiet)
                .then_some((gate, gate.total.frames - then.frames))
        });
        let (gate, frames) = closed.max_by_key(|(gate, _)| is_next_hop(gate))?;
        let (frames, source) = (counted(frames, "pause frame"), gate.source);
        let stopped = in_words(&[gate.priority]);
        let claim = Claim::new(Tally::Of("stall"), "coincided with pause frames").remark(format!(
            "the first lasted {quiet:.1?} from {last}, in which {frames} from {source} stopped {stopped}"
        ));
        Some(match is_next_hop(gate) {
            true => claim,
            false => claim.remark(
                "they are its cause only if that MAC is the switch port of this flow's sender; if not, the sender stopped by itself",
            ),
        })
    }
}

impl Tracker {
    /// Relates the time since a flow's last packet to the pause frames in it.
    #[inline]
    pub fn follow_pauses(
        &mut self,
        id: FlowId,
        egress: impl FnOnce() -> Egress,
        judge: &mut Judge<'_>,
    ) -> Option<()> {
        let flow = self.flows.get(id)?;
        if self.pauses.are_known_to(flow) {
            return None;
        }
        let stall = self.pauses.stall(&flow.paused, flow.last, judge.place);
        match stall.filter(|_| flow.packets > 0) {
            Some(claim) if self.was_waiting(flow, judge.place) => {
                judge.blame(Rule::PfcStall, None, || claim);
            }
            Some(claim) => judge.tally(Rule::PfcStall, 0, 1, || Claim {
                tally: Tally::Of("idle time"),
                ..(claim.severity(Severity::Note))
                    .remark("nothing was outstanding, so the sender may have had nothing to send")
            }),
            None => {}
        }
        let (egress, pauses) = (egress(), &mut self.pauses);
        if pauses.senders.len() < MAX_EXCHANGES {
            pauses.senders.extend(egress.link.map(|link| link.source));
        }
        self.flows.get_mut(id)?.paused = Paused {
            egress,
            frames: pauses.frames,
            totals: pauses.gates.iter().map(|gate| gate.total).collect(),
        };
        Some(())
    }

    /// Whether the flow had work under way, or owed a response, while it was quiet.
    fn was_waiting(&self, flow: &Flow, now: Place) -> bool {
        let requester = flow.partner.and_then(|partner| self.flows.get(partner));
        flow.stream.is_unfinished()
            || flow.stream.awaits_response()
            || requester.is_some_and(|requester| {
                requester.stream.awaits_response()
                    && now.is_later_by(SHORTEST_STALL, requester.last)
            })
    }
}
