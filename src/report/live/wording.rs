//! The responder's doings, in words.

use super::Arrived;
use crate::connect::spec::QpSpec;
use crate::diagnose::counted;
use crate::endpoint::events::{Event, Notice};
use crate::target::{News, Origin, QpPlan, RegionPlan, Setup};
use crate::wire::Transport;

pub(super) fn verdict(arrived: &Arrived<'_>) -> String {
    let Some(judgement) = arrived.judgement else {
        let way = if arrived.is_sent {
            "outbound"
        } else {
            "inbound"
        };
        return arrived
            .mark
            .map_or(String::new(), |mark| format!("{way}; {mark}"));
    };
    match arrived.mark {
        Some(mark) => format!("{} ({mark})", judgement.verdict),
        None if judgement.our_loss => {
            format!(
                "{} (we lost frames before it: not the sender's fault)",
                judgement.verdict
            )
        }
        None => judgement.verdict.to_string(),
    }
}

pub(super) fn gap(lost: u64, unlogged: u64) -> String {
    let lost = (lost > 0).then(|| format!("{} lost in our receive ring", counted(lost, "frame")));
    let unlogged =
        (unlogged > 0).then(|| format!("{} handled too fast to log", counted(unlogged, "frame")));
    format!(
        "gap: {}",
        [lost, unlogged]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(", ")
    )
}

/// The numbers that a sender needs.
pub fn describe_qp(plan: &QpPlan) -> String {
    let spec = &plan.spec;
    if spec.transport == Transport::Ud {
        return format!("QP {} (UD): Q_Key {:#010x}", spec.qpn, spec.qkey);
    }
    let transport = if plan.transport_known {
        format!(" ({})", spec.transport)
    } else {
        String::new()
    };
    let peer = spec
        .peer
        .map_or("the first sender".to_owned(), |peer| peer.to_string());
    let mtu = spec.mtu.map_or(
        format!("{} unless its packets show another", QpSpec::DEFAULT_MTU),
        |mtu| mtu.to_string(),
    );
    let psn = match plan.has_first_psn() {
        true => format!("PSN {}", spec.psn),
        false => "any PSN".to_owned(),
    };
    let answers = match spec.transport.is_reliable() || spec.peer_qpn.is_ordinary() {
        true => format!(", answers to QP {}", spec.peer_qpn),
        false => String::new(),
    };
    format!(
        "QP {}{transport}: expects {psn} from {peer}{answers}, path MTU {mtu}",
        spec.qpn
    )
}

pub fn describe_region(plan: &RegionPlan) -> String {
    let spec = &plan.spec;
    let len = if plan.len_known {
        format!("{} bytes", spec.len)
    } else {
        "any length".to_owned()
    };
    format!(
        "region: address {:#x}, rkey {:#010x}, {len}, allows {}",
        spec.va, spec.rkey, spec.access
    )
}

/// `None` for what the banner has said, and for bookkeeping.
pub(super) fn event(event: &Event) -> Option<Notice> {
    Some(match event {
        Event::Notice(notice) => notice.clone(),
        Event::Setup(Setup::Qp(plan)) if plan.origin != Origin::Declared => {
            Notice::note(describe_qp(plan))
        }
        Event::Setup(Setup::Region(plan)) if plan.origin != Origin::Declared => {
            Notice::note(describe_region(plan))
        }
        Event::Score(score) => Notice::note(format!("suite: {score}")),
        Event::Setup(_) | Event::Sender { .. } => return None,
        Event::News(news) => return self::news(news),
    })
}

fn news(news: &News) -> Option<Notice> {
    Some(match news {
        News::AdoptedQp(plan) => {
            let adopted = format!(
                "adopted a sender; these numbers are its own, and so unchecked: {}",
                describe_qp(plan)
            );
            if plan.spec.transport == Transport::Rc && plan.spec.peer_qpn == plan.spec.qpn {
                let message = format!(
                    "{adopted}. The sender's QPN is not on the wire, so answers go to the same number"
                );
                Notice::note(message).with_fix("If it ignores them, give its QPN with --peer-qpn.")
            } else {
                Notice::note(adopted)
            }
        }
        News::AdoptedKey { qpn, rkey } => Notice::note(format!(
            "adopted rkey {rkey:#010x} for QP {qpn}, unchecked and valid at any address; --mr declares regions instead"
        )),
        News::TooManyToAdopt { limit } => {
            Notice::warning(format!("{limit} QPs are adopted, and no more will be"))
        }
        News::TooManyKeys { limit } => {
            Notice::warning(format!("{limit} keys are adopted, and no more will be"))
        }
        News::Settled {
            qpn,
            peer,
            transport,
        } => {
            let facts = [
                peer.map(|peer| format!("its peer is {peer}")),
                transport.map(|transport| format!("it is {transport}")),
            ];
            Notice::note(format!(
                "QP {qpn}: by its first packet, {}",
                facts
                    .into_iter()
                    .flatten()
                    .collect::<Vec<_>>()
                    .join(" and ")
            ))
        }
        News::MtuLearned { qpn, mtu } => {
            Notice::note(format!("QP {qpn}: its packets show a path MTU of {mtu}"))
        }
        News::Restarted(plan) => Notice::note(format!(
            "QP {}: the sender has begun afresh at PSN {} since the link dropped",
            plan.spec.qpn, plan.spec.psn
        )),
        News::Resynchronised { qpn, skipped, psn } => Notice::warning(format!(
            "QP {qpn}: gave up on {} after our own loss, and goes on at PSN {psn}",
            counted((*skipped).into(), "packet")
        )),
        News::CmRefused(peer, refusal @ crate::connect::cm::Refusal::OtherClass(_)) => {
            Notice::note(format!("a datagram from {peer} to QP 1 is {refusal}"))
        }
        News::CmRefused(peer, refusal) => {
            Notice::note(format!("a CM message from {peer}: {refusal}"))
        }
        News::RegionClosed(_) => return None,
    })
}
