//! Applies the checks of `rules` to one packet, on state that carries on as if every fault were
//! mended, so that all of them show in one pass.

use super::flows::{Conditions, Flow};
use super::judge::Judge;
use super::memory::Memory;
use super::stream::Sent;
use super::unknowns::Unknowns;
use super::{Origin, causes};
use crate::rules::delivery::DELIVERY_CHECKS;
use crate::rules::request::{self, REQUEST_CHECKS};
use crate::rules::{
    Cause, Evidence, Facts, OpenMessage, ReadLoad, Receive, Rule, Severity, Violation, passes,
};
use crate::wire::{
    DEFAULT_PKEY, Extension, Mtu, Opcode, Operation, Packet, Position, Qpn, Transport,
};

impl Flow {
    /// Whether the packet would reach its queue pair.
    pub fn judge_delivery(&mut self, packet: &Packet<'_>, judge: &mut Judge<'_>) {
        if let (Some(stray), Some(qpn)) = (&self.stray, self.subject.qpn) {
            let key = judge.violation(Violation::QpnUnknown { qpn }, || stray.causes.clone());
            if let Some(draft) = key
                .and_then(|key| judge.findings.get(key))
                .filter(|d| d.count == 1)
                && let Some(evidence) = &mut draft.claim.evidence
            {
                evidence.expected = stray.right_qpn.to_string();
            }
        }
        if self.stray.is_none() && !self.params.stated && !packet.headers.bth.dest_qpn.is_ordinary()
        {
            self.judge_reserved_qpn(packet, judge);
        }
        let facts = self.delivery_facts(packet);
        if passes(&DELIVERY_CHECKS, packet, &facts) {
            return;
        }
        let checks = DELIVERY_CHECKS.iter();
        for violation in checks.filter_map(|check| check(packet, &facts).violation()) {
            let key = judge.violation(violation, || causes::of_violation(violation, None, 0));
            if violation.rule() == Rule::PkeyMismatch && !self.knows_pkey() {
                self.stream.presume(key, packet.psn());
            }
        }
    }

    fn knows_pkey(&self) -> bool {
        self.params.stated || self.params.connection.pkey.is_some()
    }

    #[inline(always)]
    pub(super) fn delivery_facts(&self, packet: &Packet<'_>) -> Facts {
        let (params, bth) = (&self.params, packet.headers.bth);
        // Nothing could disprove a guess about a response's partition.
        let may_guess = !bth.opcode.operation().is_response() || bth.pkey << 1 == 0;
        Facts {
            source: self.subject.path.source,
            destination: self.subject.path.destination,
            transport: self.transport,
            state: params.receiver().state,
            local: params.receiver().address,
            peer: params.sender().address,
            pkey: (self.knows_pkey() || may_guess)
                .then(|| params.connection.pkey.unwrap_or(DEFAULT_PKEY)),
            qkey: params.receiver().qkey,
            ..Facts::default()
        }
    }

    /// Two cores of one design may well agree on such a number, so a response disproves this.
    fn judge_reserved_qpn(&mut self, packet: &Packet<'_>, judge: &mut Judge<'_>) {
        let (qpn, opcode) = (packet.headers.bth.dest_qpn, packet.opcode());
        let is_for_group = self
            .subject
            .path
            .destination
            .is_none_or(|to| to.is_multicast());
        let is_meant = qpn == Qpn::MANAGEMENT || qpn == Qpn::MULTICAST && is_for_group;
        if is_meant && opcode.transport() == Some(Transport::Ud) {
            return;
        }
        let key = judge.violation(Violation::QpnUnknown { qpn }, || {
            vec![Cause::QpnReserved.into()]
        });
        if !opcode.operation().is_response() {
            self.stream.presume(key, packet.psn());
        } else if let Some(draft) = key.and_then(|key| judge.findings.get(key)) {
            // Nothing on the wire shows whether the requester takes it.
            draft.claim.severity = Some(Severity::Warning);
        }
    }

    /// Returns whether the request is one that was not seen before.
    #[inline(always)]
    pub fn judge_request(
        &mut self,
        packet: &Packet<'_>,
        sent: Sent,
        memory: &mut Memory,
        conditions: Conditions,
        judge: &mut Judge<'_>,
    ) -> bool {
        self.conventions.watch_request(packet, judge);
        let is_sequenced = self.transport != Some(Transport::Ud);
        let (stream, setting) = self.stream_in(conditions);
        let admitted = match is_sequenced {
            true => Some(stream.admit(sent, setting, judge)),
            false => None,
        };
        let is_new = admitted.is_none_or(|admitted| admitted.is_new());
        let shown_mtu = self
            .mtu_sent
            .filter(|_| admitted.is_some_and(|a| !a.is_forgotten()));
        let message = admitted.and_then(|admitted| admitted.open);
        let mut facts = self.request_facts(packet, message, shown_mtu, is_new);
        let region = memory.look_up(packet, self, &mut facts);
        self.note_request(packet, is_new);
        let mut mended = None;
        if !passes(&REQUEST_CHECKS, packet, &facts) {
            match request::opcode_known(packet, &facts).violation() {
                // With no known headers, the other checks have nothing to go by.
                Some(violation) => self.blame_shape(violation, packet, judge),
                None => {
                    let meant = mended.insert(*packet);
                    self.mend_shape(meant, &facts, judge);
                    self.judge_faulty(meant, facts, memory, judge);
                }
            }
        } else if let Some(region) = region {
            self.judge_open_region(packet, region, judge);
        }
        if let Some(admitted) = admitted {
            let meant = mended.as_ref().unwrap_or(packet);
            let open = facts.message.unwrap_or_default().after(meant);
            // A faulty packet that was cut, or is not full, does not show how much was meant.
            let is_unsure = mended.is_some()
                && (packet.payload.len() < packet.payload_len || fills_no_mtu(meant));
            let is_known = packet.opcode().operation() != Operation::Reserved && !is_unsure;
            let (stream, setting) = self.stream_in(conditions);
            stream.follow_memory(
                packet,
                admitted.is_next() && judge.leading.is_none(),
                judge.place.frame,
            );
            stream.record(
                admitted,
                is_known.then_some(open),
                conditions.depth,
                setting,
                judge,
            );
        }
        is_new
    }

    /// All but what its key stands for. `shown_mtu` is that of the flow's packets, if it counts.
    #[inline(always)]
    pub(super) fn request_facts(
        &self,
        packet: &Packet<'_>,
        message: Option<OpenMessage>,
        shown_mtu: Option<Mtu>,
        is_new: bool,
    ) -> Facts {
        let receiver = self.params.receiver();
        Facts {
            mtu: self.params.connection.mtu.or(shown_mtu),
            access: receiver.access,
            message,
            // Unanswered in a capture is not unanswered at the responder: only a depth of 0 is sure.
            reads: receiver
                .read_depth
                .filter(|_| self.params.stated)
                .map(|depth| ReadLoad {
                    unanswered: 0,
                    depth,
                }),
            receive: Some(match receiver.receives {
                Some(posted)
                    if is_new
                        && packet.opcode().takes_receive()
                        && self.receives_taken >= posted =>
                {
                    Receive::NonePosted
                }
                _ => Receive::Posted {
                    len: receiver.receive_len,
                },
            }),
            ..Facts::default()
        }
    }

    #[inline(always)]
    pub(super) fn response_facts(&self) -> Facts {
        Facts {
            mtu: self.params.connection.mtu,
            ..Facts::default()
        }
    }

    /// Comes after its facts are gathered.
    #[inline(always)]
    pub(super) fn note_request(&mut self, packet: &Packet<'_>, is_new: bool) {
        let opcode = packet.opcode();
        self.receives_taken += u64::from(is_new && opcode.takes_receive());
        if opcode.operation() == Operation::Write && opcode.position().starts() {
            self.dma_len = packet.headers.reth.map(|reth| reth.len);
        }
        self.note_unknowns(packet);
    }

    fn judge_faulty(
        &mut self,
        packet: &Packet<'_>,
        mut facts: Facts,
        memory: &Memory,
        judge: &mut Judge<'_>,
    ) {
        let mut region = memory.region_of(packet, &self.params);
        for check in REQUEST_CHECKS {
            let Some(violation) = check(packet, &facts).violation() else {
                continue;
            };
            match violation {
                Violation::RkeyUnknown { rkey } => {
                    region = self.blame_key(packet, rkey, memory, judge);
                    facts.key = region.map(super::memory::checkable);
                }
                Violation::OutOfRange { .. } | Violation::RegionAccess { .. } => {
                    self.blame_access(violation, packet, region, judge);
                }
                _ => self.blame_shape(violation, packet, judge),
            }
        }
        if let Some(region) = region {
            self.judge_open_region(packet, region, judge);
        }
    }

    pub(super) fn blame_shape(
        &self,
        violation: Violation,
        packet: &Packet<'_>,
        judge: &mut Judge<'_>,
    ) {
        let pad = packet.headers.bth.pad;
        judge.violation(violation, || {
            causes::of_violation(violation, self.dma_len, pad)
        });
    }

    /// Blames the mistakes that break several rules at once, and undoes them in `packet`.
    fn mend_shape(&self, packet: &mut Packet<'_>, facts: &Facts, judge: &mut Judge<'_>) {
        self.mend_pad(packet, judge);
        let opcode = packet.opcode();
        // Another path MTU is a fault of its own.
        let facts = &Facts {
            mtu: self.mtu_sent.or(facts.mtu),
            ..*facts
        };
        if opcode.operation() != Operation::Write || fits_lengths(packet, facts) {
            return;
        }
        let mut without_reth = *packet;
        without_reth.payload_len = packet.payload_len.wrapping_sub(Extension::Reth.len());
        let mut ended = *packet;
        ended.headers.bth.opcode = match opcode.position().starts() {
            true => Opcode::WRITE_ONLY,
            false => Opcode::WRITE_LAST,
        };
        let remaining = facts
            .message
            .unwrap_or_default()
            .remaining_at(&packet.headers);
        let is_full = request::payload_fits_opcode(packet, facts)
            .violation()
            .is_none();

        if !opcode.position().starts()
            && packet.payload_len > Extension::Reth.len()
            && fits_lengths(&without_reth, facts)
            && (remaining.is_some() || !opcode.position().ends())
        {
            blame_opcode(
                opcode,
                "no RETH".to_owned(),
                "16 bytes more",
                Cause::OpcodeRethRepeated,
                judge,
            );
            *packet = without_reth;
        } else if !opcode.position().ends()
            && remaining == Some(packet.payload_len as u32)
            && !(is_full && opcode.position().starts())
            && fits_lengths(&ended, facts)
        {
            let expected = format!("{}, as the DMA length is used up", ended.opcode());
            blame_opcode(
                opcode,
                expected,
                &opcode.to_string(),
                Cause::OpcodeNoLast,
                judge,
            );
            *packet = ended;
        } else if opcode.position() == Position::Only
            && let Some(violation) = request::payload_fits_dma_length(packet, facts).violation()
        {
            // The range that the sender meant is that of the payload.
            self.blame_shape(violation, packet, judge);
            let len = packet.payload_len as u32;
            packet
                .headers
                .reth
                .iter_mut()
                .for_each(|reth| reth.len = len);
        }
    }

    /// Takes all the bytes for payload, and the pad for missing.
    pub(super) fn mend_pad(&self, packet: &mut Packet<'_>, judge: &mut Judge<'_>) {
        if let Some(violation) = request::pad_right(packet, &Facts::default()).violation() {
            self.blame_shape(violation, packet, judge);
            packet.payload_len += usize::from(packet.headers.bth.pad);
            packet.headers.bth.pad =
                (packet.payload_len.next_multiple_of(4) - packet.payload_len) as u8;
        }
    }

    #[inline(always)]
    fn note_unknowns(&mut self, packet: &Packet<'_>) {
        let (params, opcode) = (&self.params, packet.opcode());
        if self.end_id.is_none() {
            return;
        }
        let is_large = packet.payload_len > Mtu::Mtu256.bytes() as usize;
        let is_guessed = matches!(params.connection.origin, Origin::Inferred | Origin::Adopted);
        let lacks = [
            (Unknowns::NUMBERS, is_guessed),
            (Unknowns::MTU, is_large && params.connection.mtu.is_none()),
            (
                Unknowns::RECEIVES,
                opcode.takes_receive() && params.receiver().receives.is_none() && !params.stated,
            ),
            (
                Unknowns::ANSWERS,
                self.transport.is_some_and(Transport::is_reliable),
            ),
        ];
        for (unknown, is_lacking) in lacks {
            if is_lacking {
                self.unknowns |= unknown;
            }
        }
    }
}

fn fills_no_mtu(packet: &Packet<'_>) -> bool {
    !packet.opcode().position().ends() && Mtu::from_bytes(packet.payload_len as u64).is_none()
}

fn fits_lengths(packet: &Packet<'_>, facts: &Facts) -> bool {
    let checks = [
        request::payload_fits_opcode,
        request::payload_fits_dma_length,
    ];
    passes(&checks, packet, facts)
}

/// A mistake in the run of First, Middle and Last that shows as a wrong length.
fn blame_opcode(
    opcode: Opcode,
    expected: String,
    actual: &str,
    cause: Cause,
    judge: &mut Judge<'_>,
) {
    let open = OpenMessage::None;
    let key = judge.violation(Violation::OpcodeSequence { open, opcode }, || {
        vec![cause.into()]
    });
    if let Some(draft) = key
        .and_then(|key| judge.findings.get(key))
        .filter(|d| d.count == 1)
    {
        draft.claim.evidence = Some(Evidence {
            subject: opcode.to_string(),
            expected,
            actual: actual.to_owned(),
        });
    }
}
