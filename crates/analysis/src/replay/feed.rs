//! Gives one recorded request to the engine, and writes down what came of it.

use std::time::UNIX_EPOCH;

use super::host::{self, SimulatedHost};
use super::lane::{Done, Lane, Product};
use super::outcome::{Difference, Omission};
use super::window::Item;
use super::{Error, MAX_HOSTS, MAX_LANES, Replay};
use crate::diagnose::{self, Origin, Subject};
use crate::endpoint::{Application, Received};
use crate::rules::{Cause, Rule};
use crate::target::{Policy, ServedRegion, Setup, Target};
use crate::transport::{Outcome, Reply, Verdict};
use crate::wire::{
    Frame, Headers, Icrc, Mtu, Nak, Operation, PsnOrder, Reth, Start, Syndrome, Transport, icrc,
};

impl Replay<'_> {
    pub(super) fn host(&mut self, item: &Item) -> Option<&mut SimulatedHost> {
        (self.recorder.as_mut()).or_else(|| self.hosts.get_mut(&item.spot.0))
    }

    pub(super) fn take_request(&mut self, item: &Item) -> Result<(), Error> {
        // A program that sends is at work, and may change its memory.
        if self.recorder.is_some() && item.outbound {
            (self.recorder.iter_mut()).for_each(|host| host.knowledge.forget_all());
            return Ok(());
        } else if let Some(sender) = self.hosts.get_mut(&item.path.source) {
            sender.knowledge.forget_all();
        }
        // The analyser holds no error against it if the peer took it.
        if self.recorder.is_none() && item.is_corrupt() && item.is_excused {
            return self.leave_out(item, Omission::Damaged);
        }
        let mut lane = match self.lane_for(item) {
            Ok(lane) => lane,
            Err(omission) => return self.leave_out(item, omission),
        };
        if let Some(limit) = lane.stopped_at {
            self.lanes.insert(item.spot, lane);
            return self.leave_out(item, limit);
        }
        let outcome = match self.bridge_gap(&mut lane, item) {
            Ok(true) => self.feed(&mut lane, item),
            Ok(false) => self.leave_out(item, Omission::StartMissing),
            Err(error) => Err(error),
        };
        self.lanes.insert(item.spot, lane);
        outcome
    }

    fn leave_out(&mut self, item: &Item, why: Omission) -> Result<(), Error> {
        self.omit(why, item.place);
        if item.may_write() {
            let known = item.headers.and_then(|headers| headers.target());
            match self.host(item).zip(known) {
                Some((host, bytes)) => host.holes.add(bytes, item.place),
                None => self.lose_writes(item),
            }
        }
        Ok(())
    }

    /// Requests of this packet's queue pair are not replayed, and what they wrote is not known.
    pub(super) fn lose_writes(&mut self, item: &Item) {
        self.first_lost_write.get_or_insert(item.place);
        if let Some(host) = self.host(item) {
            host.holes.abandon(item.spot.1, item.place);
        }
    }

    /// A limit of ours ends the lane's replay, as all that followed would be blamed on its hosts.
    fn stop(&mut self, lane: &mut Lane, item: &Item, limit: Omission) -> Result<(), Error> {
        (lane.stopped_at, lane.is_abandoned) = (Some(limit), true);
        if let Some(host) = self.host(item) {
            // The engine's NAK is not an answer to the request.
            (host.target).poll_transmit(item.place.time.unwrap_or_default(), None);
            host.target.endpoint.network.framer.frames.clear();
        }
        self.leave_out(item, limit)
    }

    /// Takes the request's lane out of the table, or begins one.
    fn lane_for(&mut self, item: &Item) -> Result<Lane, Omission> {
        match self.lanes.remove(&item.spot) {
            Some(lane)
                if item
                    .responder
                    .is_none_or(|end_id| lane.end_id == Some(end_id)) =>
            {
                return Ok(lane);
            }
            Some(old) => self.close_lane(item.spot, &old),
            None if self.lanes.len() >= MAX_LANES => return Err(Omission::TooMany),
            None => {}
        }
        let subject = Subject {
            path: match item.start {
                Start::Bth => diagnose::Path::default(),
                _ => diagnose::Path::between(item.path.source, item.path.destination),
            },
            qpn: Some(item.spot.1),
        };
        self.lanes_made += 1;
        let mut lane = Lane::new(self.lanes_made, item.responder, subject);
        if self.recorder.is_some() {
            lane.knows_receives = true;
        } else {
            self.set_up(&mut lane, item)?;
        }
        Ok(lane)
    }

    fn set_up(&mut self, lane: &mut Lane, first: &Item) -> Result<(), Omission> {
        let (address, qpn) = first.spot;
        if self.hosts.len() >= MAX_HOSTS && !self.hosts.contains_key(&address) {
            return Err(Omission::TooMany);
        }
        let host = self.hosts.entry(address).or_insert_with(|| {
            let policy = Policy {
                udp_port: self.analysis.options.udp_port,
                adopts_senders: false,
                ..Policy::around(&self.analysis.options.declared)
            };
            SimulatedHost::new(Target::sharing(policy, &self.allowance))
        });
        host.target.apply(&Setup::CloseQp(qpn)).ok();
        let Some(end_id) = lane
            .end_id
            .filter(|_| !first.errors.contains(&Rule::QpnUnknown))
        else {
            return Ok(());
        };
        let connection = self
            .analysis
            .connection(end_id.connection)
            .unwrap_or_default();
        let peer = &connection.ends[1 - end_id.end];
        let has_start = peer.first_psn.is_some() && !peer.start_is_inferred;
        let headers = (first.headers)
            .filter(|headers| has_start || headers.bth.opcode.position().starts())
            .ok_or(Omission::StartMissing)?;
        let mut plan = host::plan(&connection, end_id.end, first, &headers);
        if !has_start {
            plan.spec.psn = headers.bth.psn;
        }
        if first.start == Start::Bth {
            (plan.spec.peer, plan.local) = (None, None);
        }
        lane.knows_receives = plan.spec.receives.is_some();
        // The options may give the PSN of a connection that is under way.
        let is_fresh = has_start && connection.origin != Origin::Declared;
        lane.msn_offset = is_fresh.then_some((0, 0));
        let planned = plan.spec.qpn;
        if host.target.apply(&Setup::Qp(plan)).is_ok() {
            host.target.open(planned).ok();
            lane.guesses_mtu = connection.mtu.is_none();
            // Until a message comes in several packets, the largest fits all that was seen.
            let mtu = connection.mtu.unwrap_or(Mtu::Mtu4096);
            host.target.endpoint.engine.set_path_mtu(planned, mtu).ok();
        }
        Ok(())
    }

    /// Makes up for what the sniffer has lost or misplaced. Says whether the request is to be fed.
    fn bridge_gap(&mut self, lane: &mut Lane, item: &Item) -> Result<bool, Error> {
        let is_exact = self.recorder.is_some() && self.recording_is_whole;
        let Some(bth) = item.bth.filter(|_| !is_exact && !item.is_corrupt()) else {
            return Ok(true);
        };
        loop {
            let engine = self.host(item).map(|host| &host.target.endpoint.engine);
            let status = engine.and_then(|engine| engine.query_qp(item.spot.1));
            let Some(expected) = status.map(|status| status.expected_psn) else {
                return Ok(true);
            };
            if !matches!(bth.psn.relative_to(expected), PsnOrder::Ahead(_))
                || bth.opcode.transport() != Some(Transport::Rc)
                || self.ledger.fault_at(lane, expected).is_some()
            {
                return Ok(true);
            }
            let answers = || self.window.answers(item);
            let asks_again = |answer: &Item| {
                (answer.refusal(), answer.psn())
                    == (Some(Syndrome::Nak(Nak::Sequence)), Some(expected))
            };
            let passes = |answer: &Item| answer.proves().is_some_and(|psn| expected.is_before(psn));
            let is_passed = lane.is_proven(expected) || answers().any(passes);
            let is_asked_for = lane.asked_for == Some(expected) && !lane.is_proven(expected);
            if is_asked_for || answers().any(asks_again) || !is_passed {
                return Ok(true);
            }
            lane.is_irregular = true;
            if let Some(misplaced) = self.window.take_request(item, expected) {
                self.feed(lane, &misplaced)?;
                continue;
            }
            self.lose_writes(item);
            let opens = bth.opcode.position().starts();
            if let Some(host) = self.host(item).filter(|_| opens) {
                host.target
                    .endpoint
                    .engine
                    .resynchronise(item.spot.1, bth.psn)
                    .ok();
                host.knowledge.forget_all();
                lane.skips += 1;
            }
            return Ok(opens);
        }
    }

    fn feed(&mut self, lane: &mut Lane, item: &Item) -> Result<(), Error> {
        let asked = (item.headers.iter())
            .filter(|headers| headers.bth.opcode.operation() == Operation::Read)
            .find_map(|headers| Some(u64::from(headers.reth?.len)));
        if asked.is_some_and(|len| len > self.budget) {
            return self.stop(lane, item, Omission::TooLong);
        }
        if let Some(len) = asked.filter(|_| lane.guesses_mtu) {
            self.guess_mtu(item, len as u32);
        }
        let foreseen = self.prepare_memory(lane, item);
        let Some(verdict) = self.execute(item) else {
            return self.leave_out(item, Omission::HeadersCut);
        };
        let full = Some(Rule::MemoryFull);
        if verdict.violation.map(|why| why.rule()) == full
            && item.recorded_verdict.is_none_or(|(_, rule)| rule != full)
        {
            return self.stop(lane, item, Omission::MemoryFull);
        }
        self.counts.count_request(verdict.outcome);
        self.compare_verdicts(lane, item, &verdict);
        self.write_down(lane, item, &verdict, foreseen);
        self.collect_answers(lane, item, &verdict)
    }

    fn guess_mtu(&mut self, read: &Item, len: u32) {
        if let Some((mtu, host)) = self.window.mtu_of(read, len).zip(self.host(read)) {
            host.target
                .endpoint
                .engine
                .set_path_mtu(read.spot.1, mtu)
                .ok();
        }
    }

    /// Says whether an atomic's result is known. If not, the word is set to the recorded one.
    fn prepare_memory(&mut self, lane: &Lane, item: &Item) -> bool {
        if let Some(host) = self.hosts.get_mut(&item.spot.0) {
            let described = || {
                let end_id = lane.end_id?;
                Some(self.analysis.connection(end_id.connection)?.ends[end_id.end].clone())
            };
            host.provide_region(item, &self.declared_regions, described);
        }
        let atomic = item.headers.filter(|headers| headers.atomic.is_some());
        let Some(word) = atomic.and_then(|headers| headers.target()) else {
            return false;
        };
        let is_new = item
            .psn()
            .and_then(|psn| self.ledger.get(lane, psn)?.done)
            .is_none();
        let answers = self.window.answers(item);
        let recorded = (answers.filter(|answer| answer.psn() == item.psn()))
            .find_map(|answer| answer.headers?.atomic_ack);
        let Some(host) = self.host(item).filter(|_| is_new) else {
            return false;
        };
        if host.knowledge.foresees(word, lane.id) {
            return true;
        }
        host.knowledge.forget(word);
        // Only a declared region has known first contents.
        let is_adopted = host
            .locate(word)
            .is_some_and(|(region, _)| !region.plan.len_known);
        match recorded.zip(item.headers) {
            Some((_, headers)) => host.holes.store(&headers, word, word.len, item.place),
            None if is_adopted => host.holes.add(word, item.place),
            None => {}
        }
        if let Some((original, (region, offset))) = recorded.zip(host.locate(word))
            && region.memory.write(offset, &original.to_ne_bytes()).is_ok()
        {
            host.knowledge.learn(word, lane.id);
        }
        false
    }

    /// `None` if the capture holds too little of the packet.
    fn execute(&mut self, item: &Item) -> Option<Verdict> {
        let (udp_port, is_recorded) = (self.analysis.options.udp_port, self.recorder.is_some());
        let now = item.place.time.unwrap_or_default();
        let frame = Frame::parse(&item.frame, item.start, udp_port);
        let (roce, target) = (frame.roce()?, &mut self.host(item)?.target);
        let is_whole = item.frame.len() >= item.wire_len;
        target.endpoint.refuse_next = item.forced;
        // Capturing leaves marks on a sound frame, such as a checksum that was yet to be filled in.
        if is_recorded || (!item.errors.is_empty() && is_whole && roce.ip.is_some()) {
            let received = Received {
                cut_from: Some(item.wire_len),
                ..Received::whole(&item.frame, UNIX_EPOCH)
            };
            return Some((target.judge_frame(now, (&frame, roce), &received, None)).verdict);
        }
        if !is_whole && item.headers.is_none() {
            return None;
        }
        let mut bytes = roce.transport().to_vec();
        bytes.resize(roce.len.saturating_sub(icrc::LEN), 0);
        if let Some(hop) = item.hop_back {
            target.endpoint.network.learn(now, item.path.source, hop);
        }
        Some(
            target
                .judge_packet(now, &item.path, crate::transport::Parts::whole(&bytes))
                .verdict,
        )
    }

    fn compare_verdicts(&mut self, lane: &mut Lane, item: &Item, verdict: &Verdict) {
        let is_comparable = self.recorder.is_some() && self.recording_is_whole;
        let ours = (verdict.outcome, verdict.violation.map(|why| why.rule()));
        let recorded = item.recorded_verdict.filter(|_| is_comparable);
        // These depend on the pace and the size of the responder, not on the packets.
        let is_chance = |rule| matches!(rule, Some(Rule::ReadDepth | Rule::MemoryFull));
        lane.is_abandoned |= is_chance(ours.1) || recorded.is_some_and(|(_, rule)| is_chance(rule));
        let Some(recorded) = recorded.filter(|_| !lane.is_abandoned) else {
            return;
        };
        self.counts.verdicts_compared += 1;
        if recorded != ours {
            let words = |(outcome, rule): (Outcome, Option<Rule>)| {
                rule.map_or(outcome.to_string(), |rule| format!("{outcome} [{rule}]"))
            };
            let difference = Difference::new(Cause::ReplayVerdict, words(ours), words(recorded));
            self.differences.add(lane, item, difference);
        }
    }

    fn write_down(&mut self, lane: &mut Lane, item: &Item, verdict: &Verdict, foreseen: bool) {
        let Some(psn) = item.psn() else { return };
        let engine = self.host(item).map(|host| &host.target.endpoint.engine);
        if let Some(status) = engine.and_then(|engine| engine.query_qp(item.spot.1)) {
            lane.hear_request(psn, status.expected_psn);
        }
        let nak = match verdict.reply {
            Some(Reply::Acknowledge { psn, aeth }) if !aeth.syndrome.is_ack() => {
                Some((psn, aeth.syndrome))
            }
            _ => None,
        };
        if verdict.reply.is_some() && nak.is_none_or(|(at, _)| at == psn) {
            lane.owe(psn, item.place);
        }
        lane.is_irregular |= verdict.outcome == Outcome::Duplicate;
        if let Some(violation) = verdict.violation {
            let (at, syndrome) = nak.map_or((psn, None), |(at, syndrome)| (at, Some(syndrome)));
            if violation.rule() == Rule::PsnAhead
                && item.may_write()
                && lane
                    .beyond_gap
                    .is_none_or(|(newest, _)| newest.is_before(psn))
            {
                lane.beyond_gap = Some((psn, item.place));
            }
            let ours = self.ledger.entry(lane, at);
            // A fault stays the reason, although the gap that it leaves draws a NAK.
            let is_aftermath = matches!(violation.rule(), Rule::PsnAhead | Rule::QpInError);
            match &mut ours.refused {
                Some((_, sent)) if is_aftermath => *sent = sent.or(syndrome),

                refused => *refused = Some((violation.rule(), syndrome)),
            }
            if ours.request_frame == 0 {
                ours.request_frame = item.place.frame;
            }
        } else if let Some((at, forced)) =
            nak.filter(|(_, nak)| *nak != Syndrome::Nak(Nak::Sequence))
        {
            self.ledger.entry(lane, at).forced = Some(forced);
        }
        let Some((headers, host)) = item.headers.zip(self.host(item)) else {
            return;
        };
        let Some(status) = host.target.endpoint.engine.query_qp(item.spot.1) else {
            return;
        };
        if let Some((at, syndrome)) = nak.filter(|_| verdict.fatal) {
            let packets = |reth: Reth| status.attributes.mtu.packets(reth.len);
            lane.fatal = Some((syndrome, at, headers.reth.map_or(1, packets)));
        }
        if verdict.outcome == Outcome::Executed {
            let stored = learn_memory(host, lane, item, &headers);
            let result = match verdict.reply {
                Some(Reply::AtomicResult { original, .. }) => {
                    Product::Original(foreseen.then_some(original))
                }
                _ => Product::Nothing,
            };
            let (msn, skips) = (status.msn, lane.skips);
            let ours = self.ledger.entry(lane, psn);
            ours.stored = stored.or(headers.atomic.and(headers.target()));
            (ours.request_frame, ours.done) = (item.place.frame, Some(Done { msn, skips, result }));
        }
    }

    /// Sends all that is due, and notes the data of a new READ.
    fn collect_answers(
        &mut self,
        lane: &Lane,
        item: &Item,
        verdict: &Verdict,
    ) -> Result<(), Error> {
        let now = item.place.time.unwrap_or_default();
        let host = self.recorder.as_mut();
        let address = host.is_none().then_some(item.spot.0);
        let Some(host) = host.or_else(|| self.hosts.get_mut(&item.spot.0)) else {
            return Ok(());
        };
        let done = item.psn().and_then(|psn| self.ledger.get(lane, psn)?.done);
        let source = item.headers.and_then(|headers| headers.reth);
        let mut read = (done.zip(source)).filter(|_| verdict.outcome == Outcome::Executed);
        let udp_port = host.target.policy().udp_port;
        loop {
            host.target.poll_transmit(now, None);
            if host.target.endpoint.network.framer.frames.is_empty() {
                while host.target.poll_completion().is_some() {}
                return Ok(host.pass_closed_regions(address, self.sink)?);
            }
            for bytes in host.target.endpoint.network.framer.frames.iter() {
                self.budget = self.budget.saturating_sub(bytes.len() as u64);
                self.counts.answers_sent += 1;
                self.sink.answer(now, bytes)?;
                let frame = Frame::parse(bytes, Start::Ethernet, udp_port);
                let packet = frame.roce().and_then(|roce| roce.packet().ok());
                let response = packet.filter(|p| p.opcode().operation() == Operation::ReadResponse);
                let Some((packet, (done, source))) = response.zip(read.as_mut()) else {
                    continue;
                };
                source.len = packet.payload_len as u32;
                let is_loaded = |(region, _): (&ServedRegion, u64)| {
                    region.plan.spec.load.is_some() && lane.skips == 0
                };
                let is_known = host.knowledge.knows(*source, lane.id)
                    || host.locate(*source).is_some_and(is_loaded);
                let result = Product::Data {
                    position: packet.opcode().position(),
                    source: *source,
                    crc: is_known.then(|| crc32fast::hash(packet.payload)),
                };
                let ours = self.ledger.entry(lane, packet.psn());
                (ours.request_frame, ours.done) =
                    (item.place.frame, Some(Done { result, ..*done }));
                source.va = source.va.wrapping_add(source.len.into());
            }
            host.target.endpoint.network.framer.frames.clear();
        }
    }
}

/// Returns where the packet was stored.
fn learn_memory(
    host: &mut SimulatedHost,
    lane: &Lane,
    item: &Item,
    headers: &Headers,
) -> Option<Reth> {
    let udp_port = host.target.policy().udp_port;
    let frame = Frame::parse(&item.frame, item.start, udp_port);
    let packet = frame.roce()?.packet().ok()?;
    let is_whole = packet.payload.len() == packet.payload_len;
    let is_trusted = is_whole && !matches!(item.path.icrc, Icrc::Bad { .. });
    let stored = host.cursors.advance(headers, packet.payload_len as u32);
    let place = stored.and_then(|stored| stored.place);
    if let Some(bytes) = place {
        (host.holes).store(headers, bytes, packet.payload.len() as u32, item.place);
    }
    match place {
        // A completion wakes the program, which may then change its memory.
        _ if packet.opcode().takes_receive() => host.knowledge.forget_all(),
        Some(place) if is_trusted => host.knowledge.learn(place, lane.id),
        Some(place) => host.knowledge.forget(place),
        None => {}
    }
    place
}
