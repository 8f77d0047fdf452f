//! What the live responder writes into the comments of its recording, so that it can be replayed.
//!
//! A comment's first line is the packet's verdict. Each further line that begins with `softroce/1`
//! is something that the target was told before that packet. Users keep recordings: a later
//! release may add to this format, and must read all of it.

use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::target::{Identity, News, Origin, Policy, QpPlan, RegionPlan, Sending, Setup};
use crate::connect::spec::{QpSpec, RegionSpec, SenderSpec};
use crate::rules::Rule;
use crate::transport::Outcome;
use crate::wire::{Mtu, Nak, Qpn};

const PREFIX: &str = "softroce/1 ";

/// One thing that the recorder knew and the packets do not show.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    Policy(Policy),
    Setup(Setup),
    /// The target never got the frames that are missing here.
    Lost,
    /// It did get them.
    Unlogged,
    /// The responder judged recovery by these settings, from here on.
    Sender {
        spec: SenderSpec,
        is_suite: bool,
    },
    /// The recorder saw this rule broken in a way that packets need not show: a sender stalled in
    /// the suite, or a queue pair failed.
    Failed {
        rule: Rule,
        message: String,
    },
    /// The target made this queue pair for a sender that just started sending.
    Adopted(QpPlan),
    /// It made a region for the key that such a sender used.
    AdoptedKey {
        qpn: Qpn,
        rkey: u32,
    },
    /// After a loss of its own, it went on from the next message.
    Resynchronised,
}

/// Queue pairs and regions are written as for `--qp` and `--mr`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Stored {
    Policy {
        udp_port: u16,
        adopts_senders: bool,
        adopts_keys: bool,
        #[serde(default)]
        adopts_several_keys: bool,
        peer_qpn: Option<u32>,
        mtu: Option<u32>,
        resynchronises: bool,
        read_retry_restarts: bool,
        max_memory: u64,
    },
    Identity {
        mac: Option<String>,
        addresses: Vec<IpAddr>,
    },
    Qp {
        spec: String,
        origin: String,
        local: Option<IpAddr>,
        transport_known: bool,
        domain: u32,
        sends: bool,
        peer_memory: Option<(u64, u32)>,
    },
    Mr {
        spec: String,
        origin: String,
        domain: u32,
        len_known: bool,
    },
    CloseQp(u32),
    CloseMr(u32),
    Introduced(IpAddr),
    LinkDropped,
    Lost,
    Unlogged,
    Sender {
        retry: Option<u8>,
        rnr_retry: Option<u8>,
        timeout_ns: Option<u64>,
        adaptive: bool,
        patience_ns: u64,
        suite: bool,
    },
    Failed {
        rule: String,
        message: String,
    },
    Adopted(Box<Stored>),
    AdoptedKey {
        qpn: u32,
        rkey: u32,
    },
    Resynchronised,
}

impl Note {
    /// What a recording must say of this news, for `check` to know what the target knew.
    pub fn of_news(news: &News) -> Vec<Note> {
        match *news {
            News::AdoptedQp(ref plan) => vec![Note::Adopted(plan.clone())],
            News::AdoptedKey { qpn, rkey } => vec![Note::AdoptedKey { qpn, rkey }],
            News::Resynchronised { .. } => vec![Note::Resynchronised],
            News::Restarted(ref plan) => [Setup::CloseQp(plan.spec.qpn), Setup::Qp(plan.clone())]
                .map(Note::Setup)
                .into(),
            _ => Vec::new(),
        }
    }

    /// As a line of a comment.
    pub fn line(&self) -> String {
        let json = serde_json::to_string(&Stored::from(self)).expect("every key is a string");
        format!("{PREFIX}{json}")
    }

    /// The notes of a comment, and `None` for each that cannot be read.
    pub fn all_in(comment: &str) -> impl Iterator<Item = Option<Note>> {
        let lines = comment.lines().filter_map(|line| line.strip_prefix(PREFIX));
        lines.map(|json| serde_json::from_str::<Stored>(json).ok()?.note())
    }
}

/// The part of a recorded verdict whose wording never changes: `dropped [icrc.mismatch] ...`.
pub fn verdict_in(comment: &str) -> Option<(Outcome, Option<Rule>)> {
    let mut words = comment.lines().next()?.split([' ', ';']);
    let first = words.next()?;
    static NAMES: LazyLock<Vec<(Outcome, String)>> = LazyLock::new(|| {
        Outcome::ALL
            .map(|outcome| (outcome, outcome.to_string()))
            .into()
    });
    let &(outcome, _) = NAMES.iter().find(|(_, name)| name == first)?;
    let id = (words.next()).and_then(|word| word.strip_prefix('[')?.strip_suffix(']'));
    Some((outcome, id.and_then(Rule::from_id)))
}

/// The NAK for a rule that rests on a program's memory or receives, which no recording holds.
pub fn nak_by_program(rule: Rule) -> Option<Nak> {
    match rule {
        Rule::RkeyUnknown | Rule::AccessMr | Rule::VaOutOfRange => Some(Nak::RemoteAccess),
        Rule::LengthReceive => Some(Nak::InvalidRequest),
        _ => None,
    }
}

impl From<&Note> for Stored {
    fn from(note: &Note) -> Stored {
        match note {
            Note::Policy(policy) => Stored::Policy {
                udp_port: policy.udp_port,
                adopts_senders: policy.adopts_senders,
                adopts_keys: policy.adopts_keys,
                adopts_several_keys: !policy.adopts_one_key,
                peer_qpn: policy.peer_qpn.map(Qpn::value),
                mtu: policy.mtu.map(Mtu::bytes),
                resynchronises: policy.resynchronises,
                read_retry_restarts: policy.read_retry_restarts,
                max_memory: policy.max_memory,
            },
            Note::Setup(Setup::Identity(identity)) => Stored::Identity {
                mac: identity.mac.map(|mac| mac.to_string()),
                addresses: identity.addresses.clone(),
            },
            Note::Setup(Setup::Qp(plan)) => Stored::Qp {
                spec: plan.spec.to_string(),
                origin: plan.origin.name().to_owned(),
                local: plan.local,
                transport_known: plan.transport_known,
                domain: plan.domain,
                sends: plan.sending.is_some(),
                peer_memory: plan.peer_memory,
            },
            Note::Setup(Setup::Region(plan)) => Stored::Mr {
                spec: plan.spec.to_string(),
                origin: plan.origin.name().to_owned(),
                domain: plan.domain,
                len_known: plan.len_known,
            },
            Note::Setup(Setup::CloseQp(qpn)) => Stored::CloseQp(qpn.value()),
            Note::Setup(Setup::CloseRegion(rkey)) => Stored::CloseMr(*rkey),
            Note::Setup(Setup::Introduced(peer)) => Stored::Introduced(*peer),
            Note::Setup(Setup::LinkDropped) => Stored::LinkDropped,
            Note::Lost => Stored::Lost,
            Note::Unlogged => Stored::Unlogged,
            Note::Sender { spec, is_suite } => Stored::Sender {
                retry: spec.retries,
                rnr_retry: spec.rnr_retries,
                timeout_ns: spec.timeout.map(|timeout| timeout.as_nanos() as u64),
                adaptive: spec.adaptive,
                patience_ns: spec.patience.as_nanos() as u64,
                suite: *is_suite,
            },
            Note::Adopted(plan) => Stored::Adopted(Box::new(Stored::from(&Note::Setup(
                Setup::Qp(plan.clone()),
            )))),
            Note::AdoptedKey { qpn, rkey } => Stored::AdoptedKey {
                qpn: qpn.value(),
                rkey: *rkey,
            },
            Note::Resynchronised => Stored::Resynchronised,
            Note::Failed { rule, message } => Stored::Failed {
                message: message.clone(),
                rule: rule.id().to_owned(),
            },
        }
    }
}

impl Stored {
    fn note(self) -> Option<Note> {
        let step = match self {
            Stored::Policy {
                udp_port,
                adopts_senders,
                adopts_keys,
                adopts_several_keys,
                peer_qpn,
                mtu,
                resynchronises,
                read_retry_restarts,
                max_memory,
            } => {
                return Some(Note::Policy(Policy {
                    udp_port,
                    adopts_senders,
                    adopts_keys,
                    adopts_one_key: !adopts_several_keys,
                    peer_qpn: peer_qpn.map(Qpn::new),
                    mtu: mtu.and_then(|bytes| Mtu::from_bytes(bytes.into())),
                    resynchronises,
                    read_retry_restarts,
                    max_memory,
                }));
            }
            Stored::Lost => return Some(Note::Lost),
            Stored::Unlogged => return Some(Note::Unlogged),
            Stored::Sender {
                retry,
                rnr_retry,
                timeout_ns,
                adaptive,
                patience_ns,
                suite,
            } => {
                let spec = SenderSpec {
                    retries: retry.map(|count| count.min(7)),
                    rnr_retries: rnr_retry.filter(|count| *count < 7),
                    timeout: timeout_ns.map(Duration::from_nanos),
                    adaptive,
                    patience: Duration::from_nanos(patience_ns),
                };
                return Some(Note::Sender {
                    spec,
                    is_suite: suite,
                });
            }
            Stored::Failed { rule, message } => {
                let message = message.replace(char::is_control, " ");
                return Rule::from_id(&rule).map(|rule| Note::Failed { rule, message });
            }
            Stored::Adopted(qp) => match qp.note()? {
                Note::Setup(Setup::Qp(plan)) => return Some(Note::Adopted(plan)),
                _ => return None,
            },
            Stored::AdoptedKey { qpn, rkey } => {
                return Some(Note::AdoptedKey {
                    qpn: Qpn::new(qpn),
                    rkey,
                });
            }
            Stored::Resynchronised => return Some(Note::Resynchronised),
            Stored::Identity { mac, addresses } => Setup::Identity(Identity {
                mac: mac.map(|mac| mac.parse()).transpose().ok()?,
                addresses,
            }),
            Stored::Qp {
                spec,
                origin,
                local,
                transport_known,
                domain,
                sends,
                peer_memory,
            } => Setup::Qp(QpPlan {
                spec: QpSpec::with_any_peer_qpn(&spec).ok()?,
                origin: Origin::named(&origin)?,
                local,
                transport_known,
                domain,
                sending: sends.then(Sending::default),
                peer_memory,
            }),
            Stored::Mr {
                spec,
                origin,
                domain,
                len_known,
            } => Setup::Region(RegionPlan {
                // A recording must never name a file to read or write.
                spec: RegionSpec {
                    load: None,
                    dump: None,
                    ..spec.parse().ok()?
                },
                origin: Origin::named(&origin)?,
                domain,
                len_known,
            }),
            Stored::CloseQp(qpn) => Setup::CloseQp(Qpn::new(qpn)),
            Stored::CloseMr(rkey) => Setup::CloseRegion(rkey),
            Stored::Introduced(peer) => Setup::Introduced(peer),
            Stored::LinkDropped => Setup::LinkDropped,
        };
        Some(Note::Setup(step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::connect::spec::Declared;
    use crate::wire::{Mac, Psn};

    fn read(comment: &str) -> Vec<Option<Note>> {
        Note::all_in(comment).collect()
    }

    #[test]
    fn every_note_reads_back() {
        let peer = "fd18::2".parse().unwrap();
        let full = "qpn=17,peer-qpn=34,psn=9,peer=fd18::2,type=uc,mtu=512,recv=3,access=none,\
                    recv-len=7,send-psn=5,qkey=6,read-depth=2,rnr-timer=1";
        let odd_peer = QpSpec::new(Qpn::new(17), Qpn::new(0), Psn::new(0));
        let steps = [
            Setup::Identity(Identity {
                mac: Some(Mac([2, 0, 0, 0, 0, 1])),
                addresses: vec![peer],
            }),
            Setup::Qp(QpPlan::new(full.parse().unwrap(), Origin::Cm)),
            Setup::Qp(QpPlan::new(odd_peer, Origin::Perftest)),
            Setup::Region(RegionPlan::declared(
                "va=8,len=1K,rkey=3,access=ra".parse().unwrap(),
            )),
            Setup::CloseQp(Qpn::new(17)),
            Setup::CloseRegion(3),
            Setup::Introduced(peer),
            Setup::LinkDropped,
        ];
        let policy = Note::Policy(Policy::around(&Declared::default()));
        let sender = Note::Sender {
            spec: "retry=3,rnr-retry=2,timeout=9,timer=fixed".parse().unwrap(),
            is_suite: true,
        };
        let failed = Note::Failed {
            message: "a \"quote\"".to_owned(),
            rule: Rule::RecoveryStalled,
        };
        let spec = QpSpec::new(Qpn::new(17), Qpn::new(17), Psn::new(5));
        let adopted = Note::Adopted(QpPlan::new(spec, Origin::Adopted));
        let key = Note::AdoptedKey {
            qpn: Qpn::new(17),
            rkey: 3,
        };
        let others = [
            policy,
            Note::Lost,
            Note::Unlogged,
            sender,
            failed,
            adopted,
            key,
            Note::Resynchronised,
        ];
        for note in (steps.into_iter().map(Note::Setup)).chain(others) {
            assert_eq!(read(&format!("executed\n{}", note.line())), [Some(note)]);
        }
        assert_eq!(read("softroce/1 {\"qp\""), [None]);
    }

    #[test]
    fn a_recording_cannot_name_a_file() {
        let plan = RegionPlan::declared("va=8,len=8,rkey=3".parse().unwrap());
        let note = Note::Setup(Setup::Region(plan));
        let forged = note.line().replace("va=", "load=a,dump=b,va=");
        assert_eq!(read(&forged), [Some(note)]);
    }

    #[test]
    fn a_verdict_is_read_by_its_outcome_and_rule() {
        assert_eq!(
            verdict_in("executed; sent"),
            Some((Outcome::Executed, None))
        );
        let naked = Some((Outcome::Naked, Some(Rule::PsnAhead)));
        assert_eq!(verdict_in("NAKed [psn.ahead] any words"), naked);
        assert_eq!(verdict_in("a user's remark"), None);
    }
}
