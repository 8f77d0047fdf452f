//! One JSON object a line. Every object has `event` and `time`; no field is ever taken away.

use std::io::{self, Write};
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::Arrived;
use super::Totals;
use super::outputs::Sink;
use crate::diagnose::{Finding, Report};
use crate::endpoint::Rate;
use crate::endpoint::events::{Event, Notice};
use crate::endpoint::faults::Mark;
use crate::report::findings::Policy;
use crate::report::findings::json::JsonFinding;
use crate::target::{Identity, News, QpPlan, RegionPlan, Setup};
use crate::transport::{Outcome, Reply};

const VERSION: u32 = 1;

pub(super) struct JsonLines {
    out: Sink,
    is_ready: bool,
}

/// As text, since many JSON readers keep only 53 bits of a number.
fn hex(value: u64) -> String {
    format!("{value:#x}")
}

impl JsonLines {
    pub fn new(out: Sink) -> JsonLines {
        JsonLines {
            out,
            is_ready: false,
        }
    }

    /// Fields that are null are left out.
    fn write(&mut self, event: &str, time: Duration, fields: Value) -> io::Result<()> {
        write!(
            self.out,
            r#"{{"event":"{event}","time":{}.{:06}"#,
            time.as_secs(),
            time.subsec_micros()
        )?;
        for (name, value) in fields
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null())
        {
            write!(self.out, r#","{name}":{value}"#)?;
        }
        self.out.write_all(b"}\n")
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    pub fn packet(&mut self, arrived: &Arrived<'_>) -> io::Result<()> {
        let verdict = arrived.judgement.map(|judgement| judgement.verdict);
        let violation = verdict.and_then(|verdict| verdict.violation);
        let (ip, headers) = (
            arrived.frame.ip,
            arrived.packet.map(|packet| packet.headers),
        );
        let (bth, target) = (
            headers.map(|headers| headers.bth),
            headers.and_then(|headers| headers.target()),
        );
        let evidence = violation.map(|violation| violation.evidence());
        let fields = json!({
            "frame": arrived.number,
            "source": ip.map(|ip| ip.source),
            "destination": ip.map(|ip| ip.destination),
            "opcode": bth.map(|bth| bth.opcode.0),
            "opcode_name": bth.map(|bth| bth.opcode.to_string()),
            "qpn": bth.map(|bth| bth.dest_qpn.value()),
            "psn": bth.map(|bth| bth.psn.value()),
            "va": target.map(|target| hex(target.va)),
            "rkey": target.map(|target| target.rkey),
            "dma_len": target.map(|target| target.len),
            "immediate": headers.and_then(|headers| headers.immediate),
            "syndrome": headers.and_then(|headers| headers.aeth).map(|aeth| aeth.syndrome.byte()),
            "payload_len": arrived.packet.map(|packet| packet.payload_len),
            "outcome": verdict.map(|verdict| verdict.outcome),
            "rule": violation.map(|violation| violation.rule()),
            "subject": evidence.as_ref().map(|evidence| &evidence.subject),
            "expected": evidence.as_ref().map(|evidence| &evidence.expected),
            "actual": evidence.as_ref().map(|evidence| &evidence.actual),
            "reply": verdict.and_then(|verdict| verdict.reply).map(reply),
            "fatal": verdict.is_some_and(|verdict| verdict.fatal).then_some(true),
            "our_loss": arrived.judgement.is_some_and(|judgement| judgement.our_loss).then_some(true),
            "injected": arrived.mark.map(Mark::name),
            "outbound": arrived.is_sent.then_some(true),
        });
        self.write(verdict.map_or("fault", |_| "packet"), arrived.time, fields)
    }

    pub fn gap(&mut self, time: Duration, lost: u64, unlogged: u64) -> io::Result<()> {
        self.write("gap", time, json!({ "lost": lost, "unlogged": unlogged }))
    }

    pub fn event(
        &mut self,
        time: Duration,
        event: &Event,
        notice: Option<&Notice>,
    ) -> io::Result<()> {
        match (event, notice) {
            (Event::Setup(Setup::Identity(identity)), _) => self.identity(time, identity),
            (
                Event::Setup(Setup::Qp(plan))
                | Event::News(News::AdoptedQp(plan) | News::Restarted(plan)),
                _,
            ) => self.write("connected", time, connection(plan)),
            (Event::Setup(Setup::Region(plan)), _) => self.write("region", time, region(plan)),
            (Event::Score(score), _) => self.write("scenario", time, json!(score)),
            (Event::Setup(Setup::CloseQp(qpn)), _) => {
                self.write("closed", time, json!({ "qpn": qpn.value() }))
            }
            (
                _,
                Some(Notice {
                    severity,
                    rule,
                    message,
                    fix,
                }),
            ) => self.write(
                "notice",
                time,
                json!({ "severity": severity, "rule": rule, "message": message, "fix": fix }),
            ),
            (_, None) => Ok(()),
        }
    }

    fn identity(&mut self, time: Duration, identity: &Identity) -> io::Result<()> {
        let event = if std::mem::replace(&mut self.is_ready, true) {
            "addresses"
        } else {
            "ready"
        };
        let mac = identity.mac.map(|mac| mac.to_string());
        self.write(
            event,
            time,
            json!({ "version": VERSION, "mac": mac, "addresses": identity.addresses }),
        )
    }

    pub fn finding(&mut self, time: Duration, finding: &Finding) -> io::Result<()> {
        self.write("finding", time, finding_json(finding))
    }

    pub fn summary(&mut self, time: Duration, totals: &Totals, report: &Report) -> io::Result<()> {
        let tally = &totals.tally;
        let outcome_name = |outcome: Outcome| outcome.to_string().to_lowercase();
        let fields = json!({
            "packets": tally.packets(),
            "bytes": tally.bytes,
            "sent": tally.sent,
            "outcomes": Map::from_iter(Outcome::ALL.map(|outcome| (outcome_name(outcome), tally.of(outcome).into()))),
            "rules": tally.rules,
            "counters": Map::from_iter(totals.counters.named().map(|(name, count)| (name.to_owned(), count.into()))),
            "lost": tally.lost,
            "out_of_sequence_after_loss": tally.after_loss,
            "unlogged": totals.unlogged,
            "not_checked": totals.not_checked(),
            "pause_frames": tally.pause_frames,
            "peak": tally.peak.map(rate),
            "peak_without_loss": tally.peak_without_loss.map(rate),
            "instead_of_roce": totals.instead,
            "stream": totals.stream,
            "findings": report.findings.iter().map(finding_json).collect::<Vec<_>>(),
        });
        self.write("summary", time, fields)
    }
}

fn finding_json(finding: &Finding) -> Value {
    json!(JsonFinding::new(finding, &Policy::default()))
}

fn rate(rate: Rate) -> Value {
    json!({ "packets_per_second": rate.packets_per_second().round(), "bits_per_second": rate.bits_per_second().round() })
}

fn reply(reply: Reply) -> Value {
    match reply {
        Reply::Acknowledge { psn, aeth } => {
            let kind = if aeth.syndrome.is_ack() { "ack" } else { "nak" };
            json!({ "kind": kind, "psn": psn.value(), "syndrome": aeth.syndrome.byte(), "msn": aeth.msn })
        }
        Reply::ReadResponse { psn, len, packets } => {
            json!({ "kind": "read", "psn": psn.value(), "len": len, "packets": packets })
        }
        Reply::AtomicResult { psn, original } => {
            json!({ "kind": "atomic", "psn": psn.value(), "original": hex(original) })
        }
    }
}

fn connection(plan: &QpPlan) -> Value {
    let spec = &plan.spec;
    json!({
        "origin": plan.origin.name(),
        "qpn": spec.qpn.value(),
        "peer_qpn": spec.peer_qpn.value(),
        "peer": spec.peer,
        "psn": spec.psn.value(),
        "send_psn": spec.send_psn.map(|psn| psn.value()),
        "type": plan.transport_known.then(|| spec.transport.to_string().to_lowercase()),
        "mtu": spec.mtu.map(|mtu| mtu.bytes()),
    })
}

fn region(plan: &RegionPlan) -> Value {
    let spec = &plan.spec;
    json!({ "origin": plan.origin.name(), "va": hex(spec.va), "rkey": spec.rkey, "len": plan.len_known.then_some(spec.len) })
}
