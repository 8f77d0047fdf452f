//! Reads the statements of a case. docs/interop.md describes them.

use anyhow::{Context, Result, ensure};

use super::bench::SENDER_QPN;
use super::case::{Fit, HealthCheck};
use super::fields::{Fields, bytes, number, offset};
use super::script::{Answer, Completion, Data, Quirk, Request, Script, Setup, Step, WORD};
use crate::connect::spec::parse_access;
use crate::rules::{Access, QpState};
use crate::wire::{
    AtomicEth, Deth, Extension, GRH_LEN, Headers, Opcode, Psn, Qpn, Reth, Transport,
};

/// What `bad-rkey` XORs into the key: both its index and its variable byte.
const KEY_SPOILER: u32 = 0x00ab_cd5a;

pub fn script<'a>(lines: impl IntoIterator<Item = &'a str>, fit: &Fit) -> Result<Script> {
    let mut script = Script {
        setup: Setup::usual(fit),
        steps: Vec::new(),
        changes: Vec::new(),
        word: None,
        completions: Vec::new(),
        ends_in_error: false,
        rules: Vec::new(),
        needs_bounds: false,
        counts_messages: false,
        is_first: false,
        other_nak: None,
    };
    for line in lines {
        read_line(&mut script, line, fit).with_context(|| format!("in '{line}'"))?;
    }
    ensure!(!script.steps.is_empty(), "nothing is sent");
    script.rules.sort();
    Ok(script)
}

fn read_line(script: &mut Script, line: &str, fit: &Fit) -> Result<()> {
    let mut parts = line.split("->").map(str::trim);
    let first = parts.next().unwrap_or_default();
    if !first.is_empty() {
        statement(script, first, fit)?;
    }
    for text in parts.filter(|text| *text != "silence") {
        let step = script.steps.last_mut().context("an answer to nothing")?;
        step.answers.push(answer(text, fit)?);
    }
    Ok(())
}

fn statement(script: &mut Script, text: &str, fit: &Fit) -> Result<()> {
    let (word, mut fields) = Fields::of(text, fit);
    match word {
        "setup" => setup(script, &mut fields)?,
        "cites" => (script.rules).extend(fields.rest().iter().map(|(rule, _)| rule.to_string())),
        "memory" => memory(script, &mut fields, fit)?,
        "completes" => (script.completions).push(completion(script.setup.transport, &mut fields)?),
        "counts-messages" => script.counts_messages = true,
        "also-right" => script.other_nak = Some(fields.required("code")?),
        "touch" => return statement(script, &text.replacen(word, &touch(fit), 1), fit),
        // The queue pair answers after all that went before, which also proves its silences.
        "alive" => {
            let line = health_check(fit, fields.required("psn")?, fields.required("msn")?);
            close_with(script, &line, fit)?;
        }
        // A working queue pair always answers a duplicate.
        "dead" => {
            close_with(script, "write-only psn=-1 -> silence", fit)?;
            script.ends_in_error = true;
        }
        _ => {
            script.needs_bounds |= text.contains("va=start") || text.contains("va=end");
            let request = request(opcode(word)?, &mut fields, fit)?;
            script.steps.push(Step {
                text: as_sent(text, &request),
                request,
                answers: Vec::new(),
                is_closing: false,
            });
        }
    }
    fields.all_used()
}

/// The statement, with the lengths and the offset that the packet really has.
fn as_sent(text: &str, request: &Request) -> String {
    let fitted = |word: &str| match (word.split_once('='), request.headers.target()) {
        (Some(("data", _)), _) => format!("payload={}", request.payload.len()),
        (Some(("len", _)), Some(target)) => format!("len={}", target.len),
        (Some(("va", _)), Some(target)) => format!("va={}", target.va.cast_signed()),
        _ => word.to_owned(),
    };
    Vec::from_iter(text.split_whitespace().map(fitted)).join(" ")
}

fn close_with(script: &mut Script, line: &str, fit: &Fit) -> Result<()> {
    read_line(script, line, fit)?;
    let closing = script.steps.last_mut().context("nothing is sent")?;
    closing.is_closing = true;
    Ok(())
}

/// A request of one packet that draws an ACK and changes no memory.
fn touch(fit: &Fit) -> String {
    let (at, end) = (fit.pulse_offset(), fit.pulse_offset() + Fit::WIDEST_WORD);
    match fit.health_check {
        HealthCheck::Send => "send-only data=a[0..4]".to_owned(),
        _ => format!("write-only va={at:#x} data=m[{at:#x}..{end:#x}]"),
    }
}

/// The health_check with its answer, from a queue pair that has finished `msn` messages.
pub fn health_check(fit: &Fit, psn: u32, msn: u32) -> String {
    let (at, numbers) = (fit.pulse_offset(), format!("psn={psn} msn={}", msn + 1));
    match fit.health_check {
        HealthCheck::Read => format!(
            "read-request psn={psn} va={at:#x} len=4 -> read-response-only {numbers} data=m[{at:#x}..{:#x}]",
            at + 4
        ),
        HealthCheck::Atomic => {
            format!("fetch-and-add psn={psn} va={at:#x} value=0 -> atomic-acknowledge {numbers}")
        }
        _ => format!("{} psn={psn} -> ack {numbers}", touch(fit)),
    }
}

fn setup(script: &mut Script, fields: &mut Fields<'_>) -> Result<()> {
    let transports = [Transport::Rc, Transport::Uc, Transport::Ud];
    let states = [QpState::Init, QpState::ReadyToReceive];
    let setup = &mut script.setup;
    setup.transport = (fields.one_of("type", &transports)?).unwrap_or(setup.transport);
    setup.state = fields.one_of("state", &states)?.unwrap_or(setup.state);
    setup.psn = fields.number("psn")?.map_or(setup.psn, Psn::new);
    setup.access = fields.take("access").map_or(Ok(setup.access), access)?;
    setup.region_access = (fields.take("mr-access")).map_or(Ok(setup.region_access), access)?;
    setup.read_depth = fields.number("read-depth")?.unwrap_or(setup.read_depth);
    setup.rnr_timer = fields.number("rnr-timer")?.unwrap_or(setup.rnr_timer);
    setup.foreign_region = fields.flag("foreign-mr");
    setup.receives = fields.number("recv")?.unwrap_or(setup.receives);
    setup.receive_len = fields.length("recv-len")?.unwrap_or(setup.receive_len);
    setup.bad_lkey = fields.flag("bad-lkey");
    setup.cq_len = fields.number("cq")?.unwrap_or(setup.cq_len);
    script.is_first = fields.flag("unused");
    if let Some(word) = fields.number::<u64>("word")? {
        setup.region[WORD..][..8].copy_from_slice(&word.to_ne_bytes());
        script.word = Some((word, word));
    }
    Ok(())
}

fn access(letters: &str) -> Result<Access> {
    parse_access(letters).map_err(anyhow::Error::msg)
}

/// `word=VALUE`, and `OFFSET=DATA`.
fn memory(script: &mut Script, fields: &mut Fields<'_>, fit: &Fit) -> Result<()> {
    if let Some(value) = fields.number("word")? {
        script.word.as_mut().context("no word is set up")?.1 = value;
    }
    for (place, data) in fields.rest() {
        script
            .changes
            .push((offset(place, fit)?, bytes(data, fit)?));
    }
    Ok(())
}

fn completion(transport: Transport, fields: &mut Fields<'_>) -> Result<Completion> {
    let data = fields.data()?;
    let header = if transport == Transport::Ud {
        GRH_LEN
    } else {
        0
    };
    Ok(Completion {
        status: fields.number("status")?.unwrap_or(0),
        len: fields
            .length("len")?
            .unwrap_or((header + data.len()) as u32),
        immediate: fields.number("imm")?,
        data: Data(data),
    })
}

/// By its name in lower case with hyphens, or by its number.
fn opcode(name: &str) -> Result<Opcode> {
    let is_named = |opcode: &Opcode| opcode.to_string().to_lowercase().replace(' ', "-") == name;
    let named = (0..=u8::MAX).map(Opcode).find(is_named);
    named
        .or(number(name).ok().map(Opcode))
        .context("no such opcode")
}

fn request(opcode: Opcode, fields: &mut Fields<'_>, fit: &Fit) -> Result<Request> {
    let payload = fields.data()?;
    let psn = Psn::new(fields.number::<i32>("psn")?.unwrap_or(0) as u32);
    let va = fields.take("va").map_or(Ok(0), |text| offset(text, fit))?;
    let rkey = if fields.flag("bad-rkey") {
        KEY_SPOILER
    } else {
        0
    };
    let mut headers = Headers::new(opcode, Qpn::default(), psn);
    let bth = &mut headers.bth;
    bth.ack_req = fields
        .number::<u8>("ack-req")?
        .map_or(opcode.position().ends(), |bit| bit == 1);
    bth.mig_req = !fields.flag("no-mig-req");
    bth.solicited = fields.flag("solicited");
    bth.version = fields.number("version")?.unwrap_or(0);
    bth.pkey = fields.number("pkey")?.unwrap_or(bth.pkey);
    for extension in opcode.extensions() {
        match extension {
            Extension::Reth => {
                let len = fields.length("len")?.unwrap_or(payload.len() as u32);
                headers.reth = Some(Reth { va, rkey, len });
            }
            Extension::Atomic => {
                let swap_or_add = fields.required("value")?;
                let compare = fields.number("compare")?.unwrap_or(0);
                headers.atomic = Some(AtomicEth {
                    va,
                    rkey,
                    swap_or_add,
                    compare,
                });
            }
            Extension::Deth => {
                let qkey = fields.number("qkey")?.unwrap_or(Setup::QKEY);
                headers.deth = Some(Deth {
                    qkey,
                    source_qpn: SENDER_QPN,
                });
            }
            Extension::Immediate => headers.immediate = Some(fields.required("imm")?),
            Extension::Invalidate => headers.invalidate = Some(rkey),
            _ => {}
        }
    }
    Ok(Request {
        headers,
        payload,
        qpn: fields.number("qpn")?.map(Qpn::new),
        quirks: quirks(fields)?,
    })
}

fn quirks(fields: &mut Fields<'_>) -> Result<Vec<Quirk>> {
    let mut quirks = Vec::new();
    for (name, quirk) in [
        ("bad-icrc", Quirk::BadIcrc),
        ("bad-ip-checksum", Quirk::BadIpChecksum),
        ("may-fragment", Quirk::MayFragment),
        ("ip-options", Quirk::IpOptions),
        ("udp-checksum", Quirk::UdpChecksum),
        ("other-source", Quirk::OtherSource),
        ("other-destination", Quirk::OtherDestination),
        ("other-source-mac", Quirk::OtherSourceMac),
        ("congestion-mark", Quirk::CongestionMark),
        ("reserved-bits", Quirk::ReservedBits),
        ("unpadded", Quirk::Unpadded),
    ] {
        quirks.extend(fields.flag(name).then_some(quirk));
    }
    quirks.extend(fields.number("source-port")?.map(Quirk::SourcePort));
    quirks.extend(fields.number("cut")?.map(Quirk::Cut));
    Ok(quirks)
}

fn answer(text: &str, fit: &Fit) -> Result<Answer> {
    let (word, mut fields) = Fields::of(text, fit);
    let (opcode, syndrome) = match word {
        "ack" => (Opcode::ACKNOWLEDGE, 0),
        "rnr" => (Opcode::ACKNOWLEDGE, 0x20 | fields.required::<u8>("timer")?),
        "nak" => (Opcode::ACKNOWLEDGE, fields.required("code")?),
        _ => (opcode(word)?, 0),
    };
    let msn = opcode.has(Extension::Aeth).then(|| fields.required("msn"));
    let answer = Answer {
        opcode,
        psn: fields.number("psn")?.unwrap_or(0),
        aeth: msn.transpose()?.map(|msn| (syndrome, msn)),
        original: fields.number("original")?,
        data: Data(fields.data()?),
    };
    fields.all_used().map(|()| answer)
}
