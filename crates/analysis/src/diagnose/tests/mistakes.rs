//! Each mistake of a sender, alone and in pairs, gets its own cause and no other.

use std::time::Duration;

use fastrand::Rng;

use super::catalogue::{self, Mistake, Stage};
use super::scene::{Request, Scene};
use super::script::Script;
use super::{assert_for_seeds, check, named};
use crate::diagnose::icrc::inject;
use crate::diagnose::{Options, Report};
use crate::rules::Severity;
use crate::sniffer::{self, Recorded};
use crate::wire::{Nak, Operation, Psn, Qpn, Start, Syndrome};
use softroce_testing::seeded;

/// One run of a sender that makes some mistakes.
struct Trial<'a> {
    mistakes: &'a [Mistake],
    scene: Scene,
    earlier: Scene,
    options: Options,
    frames: Vec<Vec<u8>>,
    /// Those of the last frames.
    requests: Vec<Request>,
}

impl<'a> Trial<'a> {
    fn new(mistakes: &'a [Mistake], rng: &mut Rng) -> Trial<'a> {
        let needs = |sign| mistakes.iter().any(|mistake| mistake.needs(sign));
        let is_v6 = needs('6') || !needs('4') && rng.bool();
        let [mut scene, mut earlier] = [(); 2].map(|()| Scene::over(is_v6, rng));
        // A wrong start that is a few PSNs ahead looks like loss.
        scene.client.psn = Psn::new(rng.u32(0x1000..0xff_0000));
        // Its decimal digits fit the field, and swapping its bytes changes it.
        scene.server.qpn = Qpn::new(rng.u32(0x1_0100..1_000_000) | 0x20);
        // A stale address that is near the new region may well be in it.
        if earlier.server.va.abs_diff(scene.server.va) < 1 << 33 {
            earlier.server.va -= 1 << 40;
        }
        let is_declared = needs('!') || !needs('<') && rng.u8(..3) == 0;
        let mut trial = Trial {
            mistakes,
            options: match is_declared {
                true => scene.declared(),
                false => Options::default(),
            },
            scene,
            earlier,
            frames: Vec::new(),
            requests: Vec::new(),
        };
        if needs('<') || !is_declared && rng.u8(..4) == 0 {
            trial.frames = Script::whole_connection(&trial.earlier);
        }
        if needs('?') || !is_declared || rng.u8(..4) == 0 {
            trial.frames.extend(trial.scene.handshake());
        }
        trial.make_requests(rng);
        trial.send();
        trial
    }

    fn stages(&self) -> impl Iterator<Item = Stage> + use<'a> {
        self.mistakes.iter().map(|mistake| mistake.2)
    }

    fn make_requests(&mut self, rng: &mut Rng) {
        let mut sender = self.scene.clone();
        for stage in self.stages() {
            match stage {
                Stage::Responder(change) => change(&mut self.options.declared),
                Stage::Handshake(change) => change(&mut self.frames),
                Stage::PathMtu(other) => sender.mtu = other(sender.mtu),
                _ => {}
            }
        }
        let (mut all, earlier) = (random_requests(&sender, rng), &self.earlier);
        for stage in self.stages() {
            let headers = all.iter_mut().map(|request| &mut request.headers);
            match stage {
                Stage::Requests(change) => change(&sender, &mut all),
                Stage::Target(change) => headers
                    .flat_map(|h| &mut h.reth)
                    .for_each(|target| change(&sender, earlier, target)),
                Stage::Qpn(qpn) => {
                    headers.for_each(|h| h.bth.dest_qpn = Qpn::new(qpn(&sender, earlier)))
                }
                Stage::FirstPsn(first) => {
                    let shift = first(&sender, earlier).since(sender.client.psn);
                    headers.for_each(|h| h.bth.psn += shift)
                }
                _ => {}
            }
        }
        self.requests = all;
    }

    fn send(&mut self) {
        for request in &self.requests {
            let mut packet = request.headers.with_payload(&request.payload);
            let mut envelope = self.scene.next_envelope(true);
            for stage in self.stages() {
                match stage {
                    Stage::Packet(change) => change(&mut packet),
                    Stage::Envelope(change) => change(&mut envelope),
                    _ => {}
                }
            }
            let mut frame = envelope.frame(&packet);
            for stage in self.stages() {
                match stage {
                    Stage::Frame(change) => change(&envelope, &mut frame),
                    Stage::Icrc(mistake) => frame = inject::apply(&frame, &[mistake]),
                    _ => {}
                }
            }
            self.frames.push(frame);
        }
    }

    fn report(&self) -> Result<Report, String> {
        let report = check(self.options.clone(), &self.frames);
        let wanted = self.mistakes.iter().map(|mistake| mistake.0).collect();
        match named(&report, Severity::Warning) {
            got if got == wanted => Ok(report),
            got => Err(format!("{wanted:?} gave {got:?}")),
        }
    }

    /// Adds what the first fault leads to: its NAK, or else seven retries.
    fn follow_up(&mut self, report: &Report) -> Result<(), String> {
        let fault = &report.findings[0];
        let naks = [Nak::InvalidRequest, Nak::RemoteAccess];
        let Some(nak) = naks
            .into_iter()
            .find(|nak| fault.headline.ends_with(&nak.to_string()))
        else {
            if fault.headline.ends_with("dropped silently") {
                (0..7).for_each(|_| self.send());
            }
            return self.report().map(drop).map_err(|e| format!("retried, {e}"));
        };
        let index = fault.first.frame as usize - 1 + self.requests.len() - self.frames.len();
        let psn = self.requests[index].headers.bth.psn;
        let answer = self.scene.answer(Syndrome::Nak(nak), psn, 0);
        self.frames.push(self.scene.frame(&answer));
        let report = self.report().map_err(|e| format!("refused, {e}"))?;
        match report.findings[0].refused.and_then(|r| r.request_frame) {
            Some(frame) if frame == fault.first.frame => Ok(()),
            frame => Err(format!("the NAK for {} is tied to {frame:?}", fault.rule)),
        }
    }
}

/// Random messages, among which every mistake has one to show in.
fn random_requests(scene: &Scene, rng: &mut Rng) -> Vec<Request> {
    let mtu = scene.mtu.bytes();
    let mut messages = vec![
        (Operation::Write, 2 * mtu + rng.u32(17..mtu)),
        (Operation::Write, 4 * rng.u32(5..50) + rng.u32(1..4)),
        (Operation::Send, mtu * rng.u32(2..4)),
        (Operation::Read, mtu * rng.u32(2..5)),
    ];
    rng.shuffle(&mut messages);
    messages.push((Operation::Write, rng.u32(17..200)));
    messages.push((Operation::Send, rng.u32(1..100)));
    scene.requests(&messages, rng)
}

#[test]
fn each_alone_and_with_what_it_leads_to() {
    let all = catalogue::all();
    assert_for_seeds(2 * all.len(), |seed, rng| {
        let mistake = [all[seed % all.len()]];
        let mut trial = Trial::new(&mistake, rng);
        let report = trial.report()?;
        trial.follow_up(&report)
    });
}

#[test]
fn each_through_a_bad_sniffer_gets_no_wrong_cause_and_no_clean_pass() {
    let all = catalogue::all();
    assert_for_seeds(6 * all.len(), |seed, rng| {
        let mistake = [all[seed % all.len()]];
        let trial = Trial::new(&mistake, rng);
        let recorded = (1..).zip(&trial.frames).map(|(number, bytes)| Recorded {
            time: Some(Duration::from_micros(10 * number)),
            start: Start::Ethernet,
            bytes: bytes.clone(),
            wire_len: bytes.len(),
        });
        let mut frames: Vec<_> = recorded.collect();
        // What is lost may be all the evidence that there was.
        let loses = rng.bool();
        let mut harms = Vec::from_iter(loses.then(|| sniffer::lose(&mut frames, rng)));
        harms.extend((0..rng.u8(1..3)).map(|_| sniffer::distort(&mut frames, rng)));
        let report = sniffer::check(trial.options.clone(), &frames);
        let (wanted, found) = (mistake[0].0, named(&report, Severity::Warning));
        let stated = report.findings.iter().filter(|finding| !finding.possible);
        let mut causes = stated
            .flat_map(|finding| &finding.causes)
            .map(|reason| reason.cause.id());
        // Without the earlier connection, a stale PSN is still truly behind.
        let is_true = |cause: &str| {
            cause == wanted
                || cause.starts_with("capture.")
                || cause == "psn.start-behind" && wanted.starts_with("psn.")
        };
        let is_wrong = causes.any(|cause| !is_true(cause));
        match is_wrong || found.is_empty() && report.packets.has_judged() && !loses {
            true => Err(format!("{wanted} {harms:?} gave {found:?}")),
            false => Ok(()),
        }
    });
}

#[test]
fn each_pair() {
    let all = catalogue::all();
    let mut pairs: Vec<_> = (0..all.len())
        .flat_map(|second| (0..second).map(move |first| [first, second]))
        .map(|pair| pair.map(|index| all[index]))
        .filter(|[one, other]| one.goes_with(other))
        .collect();
    // An ICRC search is slow in a debug build, so the usual seeds take only some of those pairs.
    let is_quick = |pair: &[Mistake; 2]| !matches!(pair[1].2, Stage::Icrc(_));
    let quick = pairs.partition_point(is_quick);
    seeded().shuffle(&mut pairs[quick..]);
    assert_for_seeds(quick + 100, |seed, rng| {
        let trial = Trial::new(&pairs[seed % pairs.len()], rng);
        trial.report().map(drop)
    });
}
