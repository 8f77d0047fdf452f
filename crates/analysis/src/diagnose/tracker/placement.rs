//! Finds the connection that a new flow belongs to, or is meant for, or else infers one.

use super::Tracker;
use crate::diagnose::connection::compatible;
use crate::diagnose::flows::{Flow, FlowId, Stray};
use crate::diagnose::judge::Judge;
use crate::diagnose::parameters::Parameters;
use crate::diagnose::registry::Entry;
use crate::diagnose::{Connection, ConnectionId, EndId, Origin, Path, causes};
use crate::wire::{Packet, Psn, Transport};

/// How far a first packet may be from where a direction stands, and still be taken for its.
const IN_STEP: u32 = 64;
/// How many other connections between the same hosts a flow knows the numbers of.
const MAX_OTHERS: usize = 16;

#[derive(Debug)]
pub struct Placement {
    pub sender: EndId,
    pub fit: Fit,
}

#[derive(Debug)]
pub enum Fit {
    Right,
    /// The delivery checks will say which address is wrong.
    WrongAddress,
    WrongQpn(Stray),
}

impl Tracker {
    pub(super) fn place(&mut self, id: FlowId, packet: &Packet<'_>, judge: &mut Judge<'_>) {
        let path = judge.subject.path;
        let found = self
            .by_qpn(path, packet)
            .or_else(|| self.by_likeness(path, packet, None));
        let placement = found.unwrap_or_else(|| self.infer(packet, judge));
        self.attach(id, placement, judge);
    }

    /// Whether the packet's PSN is where the traffic from `sender` stands, or should begin.
    fn is_in_step(&self, sender: EndId, entry: &Entry, packet: &Packet<'_>) -> bool {
        let is_response = packet.opcode().operation().is_response();
        let requester = if is_response {
            sender.opposite()
        } else {
            sender
        }
        .end;
        let flow = entry.flows[requester].and_then(|id| self.flows.get(id));
        let psn = packet.psn();
        match flow.filter(|flow| !flow.stream.is_empty()) {
            Some(flow) if is_response => flow.stream.expects(psn),
            Some(flow) => flow
                .stream
                .next_psn(flow.mtu())
                .is_some_and(|next| is_close(psn, next - IN_STEP / 2)),
            None => entry.connection.ends[requester]
                .first_psn
                .is_some_and(|first| is_close(psn, first - u32::from(is_response))),
        }
    }

    fn has_key_of(&self, receiver: EndId, entry: &Entry, packet: &Packet<'_>) -> bool {
        let is_declared = entry.connection.origin == Origin::Declared && receiver.end == 1;
        let regions = &entry.connection.ends[receiver.end].regions;
        packet.headers.target().is_some_and(|target| {
            regions.iter().any(|region| region.rkey == target.rkey)
                || is_declared && self.memory.has_key(target.rkey)
        })
    }

    /// A connection with a queue pair of this very number.
    fn by_qpn(&self, path: Path, packet: &Packet<'_>) -> Option<Placement> {
        let is_response = packet.opcode().operation().is_response();
        let rated = self
            .registry
            .with_qpn(packet.headers.bth.dest_qpn)
            .filter_map(|(receiver, entry)| {
                let (sender, own) = (receiver.opposite(), entry.path_from(1 - receiver.end));
                let in_step = self.is_in_step(sender, entry, packet);
                let is_unbound = own.source.is_none()
                    && own.destination.is_none()
                    && entry.connection.origin == Origin::Declared;
                let is_to_peer = receiver.end == 0;
                let looks_inbound = || {
                    self.is_in_step(receiver, entry, packet)
                        || self.has_key_of(sender, entry, packet)
                };
                let is_shared = entry.connection.transport == Some(Transport::Ud);
                let to_right_host = compatible(own.destination, path.destination);
                let fit = match entry.carries(sender.end, path) {
                    _ if entry.is_closed() && !(in_step && entry.is_announced()) => return None,
                    // The peer's requests, sent to its own QPN.
                    _ if is_unbound
                        && is_to_peer
                        && !is_response
                        && !in_step
                        && looks_inbound() =>
                    {
                        return None;
                    }
                    true => Fit::Right,
                    false if is_shared && to_right_host => Fit::Right,
                    // The other direction, where both ends have this number or the sender takes its own.
                    false if entry.carries(receiver.end, path) => return None,
                    false if in_step || entry.stated && own.destination == path.destination => {
                        Fit::WrongAddress
                    }
                    false if entry.stated && own.destination.is_none() && !is_response => {
                        Fit::WrongAddress
                    }
                    false => return None,
                };
                // Where one number names both ends, a request is likelier to be for the declared one.
                let rank = (
                    matches!(fit, Fit::Right),
                    !entry.is_closed(),
                    in_step,
                    is_to_peer == is_response,
                    sender.connection,
                );
                Some((rank, Placement { sender, fit }))
            });
        rated
            .max_by_key(|(rank, _)| *rank)
            .map(|(_, placement)| placement)
    }

    /// A connection that the packet is meant for, by its PSN, its key or a mistake that explains
    /// its QPN. Other connections may run between the same hosts unannounced, so it takes evidence.
    pub(super) fn by_likeness(
        &self,
        path: Path,
        packet: &Packet<'_>,
        later_than: Option<u64>,
    ) -> Option<Placement> {
        let qpn = packet.headers.bth.dest_qpn;
        let is_response = packet.opcode().operation().is_response();
        let is_datagram = packet.opcode().transport() == Some(Transport::Ud);
        let is_stale = self.registry.recent().any(|(end_id, entry)| {
            let was_used = entry.is_closed() || entry.flows[1 - end_id.end].is_some();
            was_used
                && entry.connection.ends[end_id.end].qpn == Some(qpn)
                && entry.carries(1 - end_id.end, path)
        });
        let open = self.registry.recent().filter(|(sender, entry)| {
            let is_later = later_than.is_none_or(|frame| entry.connection.from_frame > frame);
            let is_unbound = entry.connection.origin == Origin::Declared
                && entry.path_from(0) == Path::default();
            // UCX runs UD beside RC, and starts both at PSN 0.
            let is_other_kind = (entry.connection.transport)
                .is_some_and(|own| (own == Transport::Ud) != is_datagram);
            !entry.is_closed()
                && (entry.stated || !is_other_kind)
                && is_later
                && entry.carries(sender.end, path)
                && !(is_unbound && (sender.end == 1) != is_response)
        });
        let rated = open.filter_map(|(sender, entry)| {
            let (ends, receiver) = (&entry.connection.ends, sender.opposite());
            let is_in_step = self.is_in_step(sender, entry, packet);
            let has_key = self.has_key_of(receiver, entry, packet);
            let is_unused = entry.flows[sender.end].is_none();
            let Some(right_qpn) = ends[receiver.end].qpn else {
                let fit = Fit::Right;
                return (is_unused && is_in_step)
                    .then_some(((u8::MAX, sender.connection), Placement { sender, fit }));
            };
            let causes = causes::qpn(qpn, right_qpn, ends[sender.end].qpn, is_stale);
            let has_cause = !causes.is_empty();
            // Programs such as UCX announce queue pairs by CM that they never use.
            let cause_suffices = has_cause
                && (entry.stated || !matches!(entry.connection.origin, Origin::Cm | Origin::Verbs));
            let is_meant = match (is_unused, is_response) {
                (_, true) => is_in_step && (has_cause || is_unused),
                (true, false) => is_in_step || has_key || cause_suffices || entry.stated,
                (false, false) => is_in_step && (has_cause || entry.stated),
            };
            let score = [is_in_step, has_key, has_cause]
                .map(u8::from)
                .iter()
                .sum::<u8>()
                * 2
                + u8::from(is_unused);
            let fit = Fit::WrongQpn(Stray {
                right_qpn,
                causes,
                is_in_step,
            });
            (is_meant && right_qpn != qpn)
                .then_some(((score, sender.connection), Placement { sender, fit }))
        });
        rated
            .max_by_key(|(rank, _)| *rank)
            .map(|(_, placement)| placement)
    }

    pub(super) fn infer(&mut self, packet: &Packet<'_>, judge: &mut Judge<'_>) -> Placement {
        let end = usize::from(packet.opcode().operation().is_response());
        self.infer_from(end, judge.subject, judge)
    }

    /// A connection of which only this flow is known, sent by `end`.
    pub(super) fn infer_from(
        &mut self,
        end: usize,
        subject: crate::diagnose::Subject,
        judge: &mut Judge<'_>,
    ) -> Placement {
        let mut connection = Connection {
            from_frame: judge.place.frame,
            ..Connection::default()
        };
        connection.ends[end].address = subject.path.source;
        connection.ends[1 - end].address = subject.path.destination;
        connection.ends[1 - end].qpn = subject.qpn;
        let connection = self.register(connection, false, judge);
        Placement {
            sender: EndId { connection, end },
            fit: Fit::Right,
        }
    }

    pub(super) fn attach(
        &mut self,
        id: FlowId,
        Placement { sender, fit }: Placement,
        judge: &mut Judge<'_>,
    ) {
        let (Some(flow), Some(entry)) = (
            self.flows.get_mut(id),
            self.registry.get_mut(sender.connection),
        ) else {
            return;
        };
        (flow.end_id, flow.epoch) = (Some(sender), self.epoch);
        flow.partner = entry.flows[1 - sender.end];
        let is_right = matches!(fit, Fit::Right) && entry.flows[sender.end].is_none();
        if let Fit::WrongQpn(stray) = fit {
            flow.stray = Some(stray);
        }
        if !is_right {
            entry.strays.push(id);
            return self.renew_params_of(id);
        }
        entry.flows[sender.end] = Some(id);
        // The first sender becomes the peer, where none was named.
        let (subject, mut connection) = (flow.subject, entry.connection.clone());
        let [own, other] = connection
            .ends
            .get_disjoint_mut([sender.end, 1 - sender.end])
            .expect("two ends");
        own.address = own.address.or(subject.path.source);
        other.address = other.address.or(subject.path.destination);
        other.qpn = other.qpn.or(subject.qpn);
        let (partner, strays) = (flow.partner, entry.strays.clone());
        if connection != entry.connection {
            self.registry.replace(sender.connection, connection);
        }
        if let Some(partner) = partner.and_then(|partner| self.flows.get_mut(partner)) {
            partner.partner = Some(id);
        }
        self.renew_params_of(id);
        for stray in strays {
            if self.was_bystander(stray, id) {
                self.acquit(stray, judge);
            }
        }
    }

    /// Now that the right flow has come, whether a stray was another connection's all along.
    fn was_bystander(&self, stray: FlowId, right: FlowId) -> bool {
        let Some((flow, right)) = self.flows.get(stray).zip(self.flows.get(right)) else {
            return false;
        };
        flow.stray.as_ref().is_some_and(|stray| {
            let is_same_sender = flow.source_port == right.source_port;
            flow.end_id == right.end_id
                && !(stray.is_in_step && (is_same_sender || !stray.causes.is_empty()))
        })
    }

    /// A flow that was taken for a stray has a connection of its own.
    pub(super) fn acquit(&mut self, id: FlowId, judge: &mut Judge<'_>) {
        let Some(flow) = self.flows.get_mut(id) else {
            return;
        };
        for &key in &flow.findings {
            judge.findings.withdraw_if_held_against_connection(key);
        }
        flow.stream.forget_params();
        let (subject, end, first) = (flow.subject, usize::from(flow.requests == 0), flow.first);
        (flow.stray, flow.partner, flow.transport) = (None, None, None);
        if let Some(entry) = flow
            .end_id
            .take()
            .and_then(|end_id| self.registry.get_mut(end_id.connection))
        {
            entry.strays.retain(|stray| *stray != id);
        }
        let placement = self.infer_from(end, subject, &mut judge.back_at(first));
        self.attach(id, placement, judge);
    }

    pub(super) fn renew_params(&mut self, id: ConnectionId) {
        let flows = self.registry.get(id).map(Entry::all_flows);
        for flow in flows.unwrap_or_default() {
            self.renew_params_of(flow);
        }
    }

    pub(super) fn renew_params_of(&mut self, id: FlowId) {
        let Some((params, shown)) = self.flows.get(id).and_then(|flow| self.params_for(flow))
        else {
            return;
        };
        if let Some(flow) = self.flows.get_mut(id) {
            flow.transport = params.connection.transport.or(flow.transport).or(shown);
            flow.params = params;
        }
    }

    /// With the transport that the other direction has shown.
    fn params_for(&self, flow: &Flow) -> Option<(Parameters, Option<Transport>)> {
        let end_id = flow.end_id?;
        let entry = self.registry.get(end_id.connection)?;
        let origin = entry.connection.origin;
        let mut params = Parameters {
            connection: entry.connection.seen_from(end_id.end),
            stated: entry.stated,
            to_declared: origin == Origin::Declared && end_id.end == 0,
            ..Parameters::default()
        };
        self.add_declared(&entry.connection, end_id.end, &mut params);
        // The direction is under way already, in another flow or in one that was put away.
        let is_taken = entry.flows[end_id.end].is_some_and(|right| right != flow.id);
        if is_taken || entry.shown.next_psn[end_id.end].is_some() {
            params.connection.ends[0].first_psn = None;
        }
        if entry.is_announced() {
            let (agreed, taken) = (entry.path_from(end_id.end), flow.subject.path);
            let path = Path {
                source: agreed.source.or(taken.source),
                destination: agreed.destination.or(taken.destination),
            };
            self.add_other_connections(end_id, entry, path, &mut params);
        }
        Some((params, entry.shown.transport))
    }

    fn add_other_connections(
        &self,
        own: EndId,
        entry: &Entry,
        path: Path,
        params: &mut Parameters,
    ) {
        let others = self.registry.recent().filter(|(sender, other)| {
            sender.connection != own.connection && other.path_from(sender.end) == path
        });
        for (sender, other) in others.take(MAX_OTHERS) {
            let regions = &other.connection.ends[1 - sender.end].regions;
            match other.is_closed() {
                true => params.stale_regions.extend(regions),
                false => params.sibling_regions.extend(regions),
            }
            let is_sibling = !other.is_closed()
                && other.connection.exchange_from == entry.connection.exchange_from;
            if sender.connection < own.connection && !is_sibling {
                let flow = other.flows[sender.end].and_then(|id| self.flows.get(id));
                let next = flow.and_then(|flow| flow.stream.next_psn(flow.mtu()));
                let first = other.connection.ends[sender.end].first_psn;
                params.stale_psns.extend(
                    [first, next, other.shown.next_psn[sender.end]]
                        .into_iter()
                        .flatten(),
                );
            }
        }
    }
}

fn is_close(psn: Psn, from: Psn) -> bool {
    psn.since(from) < IN_STEP
}
