//! Follows connection management, and the handshakes that travel over its connections.

use rustc_hash::FxHashMap;

use super::handshake::Handshake;
use crate::connect::handshake::{Carrier, Side};
use crate::connect::rping;
use crate::diagnose::findings::{Claim, Limit, Tally};
use crate::diagnose::judge::Judge;
use crate::diagnose::marks::Field;
use crate::diagnose::observation::Tries;
use crate::diagnose::tracker::Tracker;
use crate::diagnose::{
    Connection, ConnectionId, EndId, FindingKey, MAX_EXCHANGES, Origin, Path, Region, Subject,
};
use crate::rules::{Evidence, Rule};
use crate::wire::cm::{
    BadMad, CommId, IpHeader, Mad, Message, Rej, RejectReason, Rep, Req, ServiceId, SidrStatus,
    UnusableReq, qp_attributes,
};
use crate::wire::{Opcode, Packet, Transport};

/// One repeat may be a lost packet.
const UNANSWERED_TRIES: u64 = 3;
/// A program that connects before its peer listens tries again.
const MAX_REFUSALS: usize = 64;

#[derive(Debug)]
struct Exchange {
    req: Box<Req>,
    transaction: u64,
    tries: Tries,
    /// The passive side's ID, from its REP.
    passive_id: Option<CommId>,
    is_answered: bool,
    connection: Option<ConnectionId>,
}

/// What the SENDs of a connection may tell.
#[derive(Debug)]
enum Talk {
    Handshake(Box<Handshake>),
    Rping,
}

#[derive(Debug, Default)]
pub struct CmExchanges {
    /// By the path of the REQ and the active side's ID.
    exchanges: FxHashMap<(Path, CommId), Exchange>,
    talks: FxHashMap<ConnectionId, Talk>,
    /// Refusals for want of a listener, which a later success makes harmless.
    refusals: Vec<(Path, ServiceId, FindingKey)>,
}

impl CmExchanges {
    /// Takes a datagram for queue pair 1.
    pub fn observe(&mut self, packet: &Packet<'_>, tracker: &mut Tracker, judge: &mut Judge<'_>) {
        const CM_CLASS: u8 = 7;
        /// A request for an alternate path, and its response.
        const IGNORED: [u16; 2] = [0x19, 0x1a];
        if packet.payload.len() < packet.payload_len || packet.payload.get(1) != Some(&CM_CLASS) {
            return;
        }
        let path = judge.subject.path;
        let mad = Mad::parse(packet.payload);
        let transaction = mad.as_ref().map_or(0, |mad| mad.transaction);
        if let Ok(mad) = &mad {
            self.judge_ids(mad, judge);
        }
        match mad.map(|mad| mad.message) {
            Ok(Message::Req(req)) => self.request(req, transaction, judge),
            Ok(Message::Rep(rep)) => self.reply(&rep, tracker, judge),
            Ok(Message::Rej(rej)) => self.reject(&rej, tracker, judge),
            Ok(Message::Mra(mra)) => drop(self.answered(path, mra.remote_id)),
            Ok(Message::Dreq(dreq)) => {
                self.disconnect(dreq.local_id, dreq.remote_id, tracker, judge)
            }
            Ok(Message::SidrRep(rep)) if rep.status != SidrStatus::SUCCESS => {
                blame_refusal(
                    format!("a request for {} got {}", rep.service, rep.status),
                    judge,
                );
            }
            Ok(_) => {}
            Err(BadMad::Attribute(attribute)) if IGNORED.contains(&attribute) => {}
            Err(bad) => blame_malformed(bad.to_string(), judge),
        }
    }

    /// A wrong ID is told from one of a connection that was not seen by the rest of the message.
    fn judge_ids(&mut self, mad: &Mad, judge: &mut Judge<'_>) -> Option<()> {
        let (path, (local, remote)) = (judge.subject.path, mad.message.ids());
        let expected = match mad.message {
            Message::Rep(_) if !self.exchanges.contains_key(&(path.reversed(), remote)) => {
                let mut open = self
                    .exchanges
                    .iter_mut()
                    .filter(|((to, _), exchange)| *to == path.reversed() && !exchange.is_answered);
                let (_, exchange) = open.find(|((_, id), exchange)| {
                    exchange.transaction == mad.transaction && mad.transaction != 0
                        || [local, CommId(remote.0.swap_bytes())].contains(id)
                })?;
                exchange.is_answered = true;
                exchange.req.local_id
            }
            Message::Rtu(_) => {
                let swapped = || {
                    self.exchanges
                        .get(&(path, remote))
                        .filter(|e| e.passive_id == Some(local))
                };
                self.exchanges
                    .get(&(path, local))
                    .or_else(swapped)?
                    .passive_id?
            }
            _ => return None,
        };
        (expected != remote).then_some(())?;
        let evidence = Evidence {
            subject: "Remote Communication ID".to_owned(),
            expected: expected.to_string(),
            actual: remote.to_string(),
        };
        let claim =
            || Claim::new(Tally::Of("CM message"), "named no connection").evidence(evidence);
        judge
            .mention(Rule::CmUnknownId, Some(Field::Payload), claim)
            .map(drop)
    }

    fn request(&mut self, req: Req, transaction: u64, judge: &mut Judge<'_>) {
        if let Err(unusable @ UnusableReq::Mtu(_)) = req.transport_and_mtu() {
            blame_malformed(unusable.to_string(), judge);
        }
        if self.exchanges.len() >= MAX_EXCHANGES {
            self.make_room(judge);
        }
        let key = (judge.subject.path, req.local_id);
        match self
            .exchanges
            .get_mut(&key)
            .filter(|known| *known.req == req)
        {
            Some(known) => known.tries.add(judge.place),
            None => {
                let exchange = Exchange {
                    req: Box::new(req),
                    transaction,
                    tries: Tries::new(judge.place),
                    passive_id: None,
                    is_answered: false,
                    connection: None,
                };
                let replaced = self.exchanges.insert(key, exchange);
                if let Some(id) = replaced.and_then(|exchange| exchange.connection) {
                    self.talks.remove(&id);
                }
            }
        }
    }

    /// An exchange that is over is kept only so that its DREQ can be matched.
    fn make_room(&mut self, judge: &mut Judge<'_>) {
        let worth = |exchange: &Exchange| (!exchange.is_answered, exchange.tries.first.frame);
        let mut worths: Vec<_> = self.exchanges.values().map(worth).collect();
        let (_, &mut threshold, _) = worths.select_nth_unstable(MAX_EXCHANGES / 2);
        self.exchanges
            .retain(|_, exchange| worth(exchange) > threshold);
        self.talks.clear();
        judge.findings.reach(Limit::Exchanges, judge.place);
    }

    /// The exchange that a message along `path` answers.
    fn answered(&mut self, path: Path, id: CommId) -> Option<&mut Exchange> {
        let exchange = self.exchanges.get_mut(&(path.reversed(), id))?;
        exchange.is_answered = true;
        Some(exchange)
    }

    fn reply(&mut self, rep: &Rep, tracker: &mut Tracker, judge: &mut Judge<'_>) {
        let path = judge.subject.path;
        let Some(exchange) = self
            .answered(path, rep.remote_id)
            .filter(|e| e.connection.is_none())
        else {
            return;
        };
        let Ok(pair) = qp_attributes(&exchange.req, rep) else {
            return;
        };
        let connection = Connection {
            ends: [pair.active.into(), pair.passive.into()],
            transport: Some(pair.active.transport),
            may_be_xrc: is_like_libfabric_xrc(&exchange.req),
            mtu: Some(pair.active.mtu),
            pkey: Some(pair.active.pkey),
            origin: Origin::Cm,
            exchange_from: Some(exchange.tries.first.frame),
            from_frame: judge.place.frame + 1,
            until_frame: None,
        };
        let id = tracker.learn(connection, false, judge);
        (exchange.connection, exchange.passive_id) = (Some(id), Some(rep.local_id));
        let (service, hosts) = (
            exchange.req.service,
            [pair.active.gid.ip(), pair.passive.gid.ip()],
        );
        let talk = match service.port() {
            rping::PORT => Talk::Rping,
            _ => Talk::Handshake(Box::new(Handshake::new(
                Carrier::Sends,
                hosts,
                judge.place.frame,
            ))),
        };
        self.talks.insert(id, talk);
        let mended = self
            .refusals
            .extract_if(.., |(to, wanted, _)| (*to, *wanted) == (path, service));
        for (.., key) in mended {
            judge.findings.demote(
                key,
                format!("a later attempt succeeded, at {}", judge.place),
            );
        }
    }

    fn reject(&mut self, rej: &Rej, tracker: &mut Tracker, judge: &mut Judge<'_>) {
        let path = judge.subject.path;
        let service = self
            .answered(path, rej.remote_id)
            .map(|exchange| exchange.req.service);
        let what = service.map_or("a connection".to_owned(), |service| {
            format!("a connection to {service}")
        });
        let key = blame_refusal(format!("{what} was refused with {}", rej.reason), judge);
        let is_passing =
            [RejectReason::BAD_SERVICE_ID, RejectReason::STALE_CONNECTION].contains(&rej.reason);
        if let Some((service, key)) = service
            .zip(key)
            .filter(|_| is_passing && self.refusals.len() < MAX_REFUSALS)
        {
            self.refusals.push((path, service, key));
        }
        self.disconnect(rej.local_id, rej.remote_id, tracker, judge);
    }

    /// Either side may end it.
    fn disconnect(
        &mut self,
        own: CommId,
        other: CommId,
        tracker: &mut Tracker,
        judge: &mut Judge<'_>,
    ) {
        let path = judge.subject.path;
        for key in [(path, own), (path.reversed(), other)] {
            if let Some(id) = self
                .exchanges
                .remove(&key)
                .and_then(|exchange| exchange.connection)
            {
                self.talks.remove(&id);
                tracker.close(id, judge);
            }
        }
    }

    /// Takes a request that was not seen before.
    pub fn overhear(
        &mut self,
        sender: EndId,
        packet: &Packet<'_>,
        tracker: &mut Tracker,
        judge: &mut Judge<'_>,
    ) {
        if !self.listens_to(sender, packet) {
            return;
        }
        let side = [Side::Client, Side::Server][sender.end];
        match self.talks.get_mut(&sender.connection) {
            Some(Talk::Handshake(handshake)) => {
                handshake.feed(
                    side,
                    packet.payload,
                    tracker,
                    &mut judge.back_at(judge.place),
                );
                if handshake.observer.has_given_up() {
                    self.talks.remove(&sender.connection);
                }
            }
            Some(Talk::Rping) if side == Side::Client => {
                offer_buffer(sender, packet, tracker, judge);
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub fn listens_to(&self, sender: EndId, packet: &Packet<'_>) -> bool {
        packet.opcode() == Opcode::SEND_ONLY
            && packet.payload.len() == packet.payload_len
            && self.talks.contains_key(&sender.connection)
    }

    pub fn settle(&mut self, judge: &mut Judge<'_>) {
        let mut unanswered: Vec<_> = self
            .exchanges
            .drain()
            .filter(|(_, e)| !e.is_answered && e.tries.count >= UNANSWERED_TRIES)
            .collect();
        unanswered.sort_by_key(|(_, exchange)| exchange.tries.first.frame);
        for ((path, _), exchange) in unanswered {
            let (service, tries) = (exchange.req.service, exchange.tries.count);
            let text = format!("a REQ for {service} was sent {tries} times and never answered");
            let mut judge = Judge::new(
                judge.findings,
                Subject { path, qpn: None },
                exchange.tries.first,
            );
            judge.mention(Rule::CmUnanswered, None, || {
                Claim::new(Tally::Uncounted, text)
            });
        }
    }
}

/// rping's client has two buffers, and describes them in turn.
fn offer_buffer(
    sender: EndId,
    packet: &Packet<'_>,
    tracker: &mut Tracker,
    judge: &mut Judge<'_>,
) -> Option<()> {
    let buffer = rping::parse_buffer(packet.payload)?;
    let mut connection = tracker.registry.get(sender.connection)?.connection.clone();
    let regions = &mut connection.ends[sender.end].regions;
    // Both may lie in one region, which then spans them.
    let (mut start, mut end) = (buffer.va, buffer.va.saturating_add(buffer.len.into()));
    if let Some(other) = regions.iter().find(|known| known.rkey == buffer.rkey) {
        start = start.min(other.start);
        end = end.max(other.start.saturating_add(other.len.unwrap_or(0)));
    }
    let region = Region {
        len: Some(end - start),
        ..Region::at(buffer.rkey, start)
    };
    if !regions.contains(&region) {
        regions.retain(|known| known.rkey != region.rkey);
        regions.insert(0, region);
        regions.truncate(2);
        tracker.amend(sender.connection, connection, judge);
    }
    Some(())
}

fn blame_refusal(text: String, judge: &mut Judge<'_>) -> Option<FindingKey> {
    let key = judge.mention(Rule::CmRejected, None, || {
        Claim::new(Tally::Uncounted, text.clone())
    })?;
    // An earlier refusal may have proved harmless, and this is another.
    let claim = &mut judge.findings.get(key)?.claim;
    if claim.severity.take().is_some() {
        (claim.text, claim.remarks) = (text.into(), Vec::new());
    }
    Some(key)
}

fn blame_malformed(text: String, judge: &mut Judge<'_>) {
    judge.mention(Rule::CmMalformed, Some(Field::Payload), || {
        Claim::new(Tally::Uncounted, text)
    });
}

/// Its private data begins with a version, and whether it answers a connection the other way.
fn is_like_libfabric_xrc(req: &Req) -> bool {
    let has_its_start = matches!(IpHeader::parse(&req.private), Ok((_, [2, 0 | 1, ..])));
    has_its_start && req.transport() == Some(Transport::Rc)
}
