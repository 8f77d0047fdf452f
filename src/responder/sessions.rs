//! Every client that connects by a handshake or through CM, and when each is let go.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::connections::Connections;
use super::expectation::Expectation;
use super::handshake::{Handshake, Phase};
use super::host::Host;
use super::roles::{self, Role, Roles};
use super::threads::Mail;
use crate::connect::cm::{self, Request};
use crate::connect::handshake::{Carrier, MAX_SEND_LEN, Tool, Version};
use crate::endpoint::Judged;
use crate::endpoint::events::Notice;
use crate::endpoint::management::destination_qpn;
use crate::endpoint::stack::{ClientId, TcpServer};
use crate::rules::Status;
use crate::target::Setup;
use crate::transport::Outcome;
use crate::transport::{Action, Completion, Data, SendRequest, WorkKind};
use crate::wire::{Packet, Qpn};

/// Packets may still be on their way when a client says that it has finished.
const LINGER: Duration = Duration::from_secs(1);
/// How many clients are kept that have closed their handshake and may still be sending.
const MAX_STREAMING: usize = 64;

/// What every perftest client is offered.
#[derive(Clone, Debug, Default)]
pub(super) struct Offer {
    pub expectation: Expectation,
    /// What its regions start with.
    pub contents: Option<Arc<[u8]>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Control {
    Tcp(ClientId),
    Qp(Qpn),
    Closed,
}

/// The clients that have connected by a handshake or by CM.
#[derive(Debug, Default)]
pub struct Sessions {
    offer: Offer,
    /// By protection domain, and so from the oldest on.
    handshakes: BTreeMap<u32, (Control, Handshake)>,
    /// The domain of each control connection of perftest's `-R`.
    control_qps: FxHashMap<Qpn, u32>,
    connections: Connections,
    roles: Roles,
    /// On the first thread, what is being read. On the others, what is yet to be sent to it.
    pub(super) mail: Vec<Mail>,
}

impl Sessions {
    pub fn new(expectation: Expectation, contents: Option<Arc<[u8]>>) -> Sessions {
        Sessions {
            offer: Offer {
                expectation,
                contents,
            },
            ..Sessions::default()
        }
    }

    /// Accepts, reads and answers TCP clients, as far as that is possible without waiting.
    pub fn serve_tcp(
        &mut self,
        now: Duration,
        host: &mut Host,
        tcp: &mut dyn TcpServer,
    ) -> io::Result<()> {
        while let Some(client) = tcp.accept()? {
            let ends = (
                client.peer.ip().to_canonical(),
                client.local.ip().to_canonical(),
            );
            if !host.admits(ends.0) {
                tcp.close(client.id);
                continue;
            }
            let domain = host.new_domain();
            let handshake = Handshake::new(Carrier::Tcp, ends, domain, &self.offer, host, now);
            self.handshakes
                .insert(domain, (Control::Tcp(client.id), handshake));
        }
        let clients = self
            .handshakes
            .iter()
            .filter_map(|(domain, (control, _))| match control {
                Control::Tcp(client) => Some((*domain, *client)),
                _ => None,
            });
        for (domain, client) in clients.collect::<Vec<_>>() {
            self.serve_client(now, host, tcp, domain, client);
        }
        Ok(())
    }

    fn serve_client(
        &mut self,
        now: Duration,
        host: &mut Host,
        tcp: &mut dyn TcpServer,
        domain: u32,
        client: ClientId,
    ) {
        let mut buffer = [0; 1 << 14];
        let read = tcp.read(client, &mut buffer);
        // The packets that the client has sent before this count first.
        self.read_mail(now, host);
        match read {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => self.feed(now, host, domain, None),
            Ok(count) => self.feed(now, host, domain, Some(&buffer[..count])),
        }
        let Some((control, handshake)) = self.handshakes.get_mut(&domain) else {
            return tcp.close(client);
        };
        while let Some(message) = handshake.outgoing.front_mut() {
            match tcp.write(client, message) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Ok(count) if count < message.len() => drop(message.drain(..count)),
                // A client that is gone shows at the next read.
                Ok(_) | Err(_) => drop(handshake.outgoing.pop_front()),
            }
        }
        if handshake.phase != Phase::Talking {
            tcp.close(client);
            *control = Control::Closed;
        }
    }

    /// Gives a handshake what its client has sent, or with `None`, that it has closed.
    fn feed(&mut self, now: Duration, host: &mut Host, domain: u32, bytes: Option<&[u8]>) {
        let Some((control, handshake)) = self.handshakes.get_mut(&domain) else {
            return;
        };
        let was_unknown = handshake.tool.is_none();
        handshake.receive(now, bytes, &mut self.roles);
        advance(now, host, &mut self.roles, *control, handshake);
        if was_unknown && handshake.tool.is_some() {
            let peer = handshake.peer;
            self.supersede(now, host, peer, domain);
        }
    }

    /// A client's new handshake ends its old ones, so that a stale number shows as one, and so
    /// that one which died while it set up leaves nothing behind.
    fn supersede(&mut self, now: Duration, host: &mut Host, peer: IpAddr, newest: u32) {
        let roles = &self.roles;
        let is_busy = |handshake: &Handshake| {
            let mut heard = handshake
                .qps
                .iter()
                .filter_map(|qpn| roles.last_heard(*qpn))
                .chain([handshake.heard]);
            handshake.tool == Some(Tool::Pingpong) && heard.any(|time| now < time + LINGER)
        };
        let is_over = |handshake: &Handshake| {
            (handshake.phase != Phase::Talking || handshake.suspect || handshake.has_stalled(now))
                && !is_busy(handshake)
        };
        let old = self
            .handshakes
            .range(..newest)
            .filter(|(_, (_, handshake))| handshake.peer == peer && is_over(handshake));
        for domain in old.map(|(domain, _)| *domain).collect::<Vec<_>>() {
            self.end(now, host, domain);
        }
    }

    fn end(&mut self, now: Duration, host: &mut Host, domain: u32) {
        let Some((control, handshake)) = self.handshakes.get_mut(&domain) else {
            return;
        };
        handshake.close(host, &mut self.roles);
        let control_qp = match *control {
            Control::Qp(qpn) => Some(qpn),
            Control::Tcp(_) | Control::Closed => None,
        };
        for qpn in handshake.take_cm_qps().into_iter().chain(control_qp) {
            self.connections.disconnect(now, host, qpn);
        }
        match control {
            // It stays until its socket can be closed.
            Control::Tcp(_) => handshake.phase = Phase::Finished(now),
            Control::Qp(_) | Control::Closed => drop(self.handshakes.remove(&domain)),
        }
    }

    pub fn link_dropped(&mut self) {
        self.handshakes
            .values_mut()
            .for_each(|(_, handshake)| handshake.suspect = true);
    }

    /// To be called some ten times a second.
    pub fn tick(&mut self, now: Duration, host: &mut Host) {
        let mut streaming = 0;
        let mut over = Vec::new();
        for (domain, (control, handshake)) in self.handshakes.iter_mut().rev() {
            handshake.check_stall(now, host);
            advance(now, host, &mut self.roles, *control, handshake);
            // Our last answer goes first.
            if let Control::Qp(qpn) = *control
                && handshake.awaits_disconnect(now, &self.roles)
                && roles::pending_sends(host, qpn) == 0
            {
                for qpn in handshake.take_cm_qps() {
                    self.connections.disconnect(now, host, qpn);
                }
            }
            streaming += usize::from(handshake.phase == Phase::Streaming);
            match handshake.phase {
                Phase::Finished(time) if now >= time + LINGER => over.push(*domain),
                Phase::Streaming if streaming > MAX_STREAMING => over.push(*domain),
                _ => {}
            }
        }
        over.into_iter()
            .for_each(|domain| self.end(now, host, domain));
    }

    #[inline]
    pub(super) fn after_packet(&mut self, now: Duration, host: &mut Host, judged: &Judged<'_>) {
        let is_executed = judged.judgement.verdict.outcome == Outcome::Executed;
        let qpn = destination_qpn(judged.bytes);
        // Nothing follows from the packets of a declared or an adopted sender.
        let is_clients = |qpn| {
            host.target
                .plan(qpn)
                .is_some_and(|plan| plan.sending.is_some())
        };
        if is_executed && qpn.is_some_and(|qpn| qpn != Qpn::MANAGEMENT && !is_clients(qpn)) {
            return;
        }
        let headers = Packet::parse(judged.bytes).ok().map(|it| it.headers);
        self.take(
            now,
            host,
            Mail::Packet {
                headers,
                is_executed,
            },
        );
        self.after_engine(now, host);
    }

    #[inline]
    fn take(&mut self, now: Duration, host: &mut Host, mail: Mail) {
        match mail {
            _ if !host.is_first_thread() => self.mail.push(mail),
            Mail::Packet {
                headers,
                is_executed,
            } => {
                self.roles.not_executed += u64::from(!is_executed);
                if let Some(headers) = &headers {
                    self.roles.after_packet(now, host, headers, is_executed);
                }
            }
            Mail::Completion(completion) => self.take_completion(now, host, completion),
        }
    }

    /// On the first thread, acts on what has happened on the others.
    pub(super) fn read_mail(&mut self, now: Duration, host: &mut Host) {
        if let Some(threads) = host.threads.as_ref().filter(|_| host.is_first_thread()) {
            let mut all = std::mem::take(&mut self.mail);
            threads.fetch(&mut all);
            for mail in all.drain(..) {
                self.take(now, host, mail);
                self.follow_news(now, host);
            }
            self.mail = all;
        }
    }

    pub(super) fn after_engine(&mut self, now: Duration, host: &mut Host) {
        while let Some(event) = host.target.endpoint.management.manager.poll_event() {
            if let Err(error) = self.take_cm_event(now, host, event) {
                host.say(Notice::warning(format!(
                    "a CM request is not served: {error}"
                )));
            }
        }
        while let Some(completion) = host.target.poll_completion() {
            // It may be a handshake's message, which follows the client's data.
            self.read_mail(now, host);
            self.take(now, host, Mail::Completion(completion));
        }
        self.follow_news(now, host);
    }

    #[inline]
    fn follow_news(&mut self, now: Duration, host: &mut Host) {
        if std::mem::take(&mut self.roles.has_news) {
            for (control, handshake) in self.handshakes.values_mut() {
                advance(now, host, &mut self.roles, *control, handshake);
            }
        }
    }

    /// The perftest client that this request belongs to, if there is one.
    fn awaiting(&mut self, request: &Request) -> Option<&mut Handshake> {
        let mut handshakes = self.handshakes.values_mut().map(|(_, handshake)| handshake);
        handshakes.rfind(|handshake| {
            handshake.peer == request.peer.ip() && handshake.awaits_connection(request.service)
        })
    }

    fn take_cm_event(
        &mut self,
        now: Duration,
        host: &mut Host,
        event: cm::Event,
    ) -> Result<(), cm::Error> {
        match event {
            cm::Event::Requested(request, asked) => {
                let domain = self
                    .awaiting(&request)
                    .map_or_else(|| host.domain_for_cm(), |handshake| handshake.domain);
                let qpn = self
                    .connections
                    .accept(now, host, &request, &asked, domain)?;
                self.awaiting(&request)
                    .into_iter()
                    .for_each(|handshake| handshake.add_cm_qp(qpn, now));
            }
            cm::Event::LookupRequested(request) => {
                let domain = self
                    .awaiting(&request)
                    .map_or_else(|| host.new_domain(), |handshake| handshake.domain);
                let (qpn, oldest) = self
                    .connections
                    .answer_lookup(now, host, &request, domain)?;
                match self.awaiting(&request) {
                    Some(handshake) => handshake.add_cm_qp(qpn, now),
                    None => self.roles.assign(qpn, Role::ECHO),
                }
                oldest
                    .into_iter()
                    .for_each(|qpn| self.close_cm_qp(host, qpn));
            }
            cm::Event::Ended(id, ending) => {
                let Some(qpn) = self.connections.qp_of(id) else {
                    return Ok(());
                };
                host.say(Notice::note(format!("QP {qpn}: {ending}")));
                self.roles.forget(qpn);
                if let Some(domain) = self.control_qps.remove(&qpn) {
                    self.feed(now, host, domain, None);
                }
            }
            cm::Event::Released(id) => self
                .connections
                .release(id)
                .into_iter()
                .for_each(|qpn| self.close_cm_qp(host, qpn)),
            cm::Event::Accepted { .. } | cm::Event::Established(_) | cm::Event::Found { .. } => {}
        }
        Ok(())
    }

    fn close_cm_qp(&mut self, host: &mut Host, qpn: Qpn) {
        self.roles.forget(qpn);
        host.set_up_or_warn(Setup::CloseQp(qpn));
    }

    fn take_completion(&mut self, now: Duration, host: &mut Host, completion: Completion) {
        let qpn = completion.qpn;
        let is_message =
            completion.kind == WorkKind::Receive && completion.status == Status::Success;
        let message =
            |host: &Host| host.read_inbox(qpn, 0, completion.len.min(MAX_SEND_LEN as u32 + 1));
        if is_message && let Some(newcomer) = self.connections.newcomers.remove(&qpn) {
            host.target
                .endpoint
                .management
                .manager
                .notify_established(now, newcomer.id);
            let message = message(host);
            let owner = self.handshakes.get_mut(&newcomer.domain);
            let is_perftests = owner.is_some_and(|(_, owner)| !owner.give_up_cm_qp(qpn));
            let is_version =
                message.len() == Version::LEN && matches!(Version::parse(&message), Ok(Some(_)));
            if !is_perftests && is_version {
                let domain = host.new_domain();
                let mut handshake = Handshake::new(
                    Carrier::Sends,
                    (newcomer.peer, newcomer.local),
                    domain,
                    &self.offer,
                    host,
                    now,
                );
                handshake.service = Some(newcomer.service);
                self.handshakes
                    .insert(domain, (Control::Qp(qpn), handshake));
                self.control_qps.insert(qpn, domain);
            } else if !is_perftests && roles::is_ping(&message) {
                self.roles.assign(qpn, Role::Rping { read_len: None });
            }
        }
        match self.control_qps.get(&qpn) {
            Some(domain) if is_message => self.feed(now, host, *domain, Some(&message(host))),
            _ => self.roles.complete(now, host, completion),
        }
    }
}

/// What a handshake has for a TCP client stays queued until its socket is served.
fn advance(
    now: Duration,
    host: &mut Host,
    roles: &mut Roles,
    control: Control,
    handshake: &mut Handshake,
) {
    handshake.advance(now, host, roles);
    if let Control::Qp(qpn) = control {
        for message in handshake.outgoing.drain(..) {
            host.post(
                qpn,
                SendRequest::new(0, Action::Send, Data::Inline(message)),
            );
        }
    }
}
