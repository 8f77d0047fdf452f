//! What a packet may decide before the engine sees it: the gaps in a plan, an adoption, a
//! fresh start after the link dropped, or where to go on after our own loss.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{News, Origin, QpPlan, RegionPlan, Target};
use crate::connect::spec::{QpSpec, RegionSpec};
use crate::rules::delivery::DELIVERY_CHECKS;
use crate::rules::request::keyed_target;
use crate::rules::{self, Facts, QpState, Violation};
use crate::transport::Path;
use crate::wire::{DEFAULT_PKEY, Mtu, Operation, Packet, PsnOrder, Qpn, Transport};

/// How many senders' queue pairs are adopted at once, and how many keys.
const MAX_ADOPTED: usize = 4096;
/// An adopted sender's READ depth is not known, so it gets the most that any device has.
const ADOPTED_READ_DEPTH: u8 = 128;
/// No retransmission reaches this far from the expected PSN.
const FAR: u32 = 1 << 16;

/// Whether a sender could open a conversation with this packet.
fn can_open(packet: &Packet<'_>) -> bool {
    let operation = packet.opcode().operation();
    packet.opcode().position().starts()
        && !operation.is_response()
        && !matches!(operation, Operation::Cnp | Operation::Reserved)
}

impl Target {
    /// An error is the packet's verdict, and leaves everything as it was.
    pub(super) fn prepare_qp(&mut self, path: &Path, packet: &Packet<'_>) -> Result<(), Violation> {
        let qpn = packet.headers.bth.dest_qpn;
        match self.qps.get(&qpn) {
            Some(served) if served.open => {
                let has_new_key = served.adopts_key
                    && keyed_target(&packet.headers)
                        .is_some_and(|it| Some(it.rkey) != served.last_key);
                if self.is_settled(served) && !has_new_key {
                    return Ok(());
                }
                self.check_delivery(&served.plan, path, packet)?;
                self.restart_if_sender_did(qpn, packet);
                self.resynchronise(qpn, packet)?;
            }
            Some(served) => {
                self.check_delivery(&served.plan, path, packet)?;
                self.settle(qpn, path, packet);
            }
            None if qpn.is_ordinary() => self.adopt(qpn, path, packet)?,
            None if qpn == Qpn::MANAGEMENT => return self.check_address(path),
            None => return Ok(()),
        }
        self.open(qpn).map_err(|_| Violation::QpNotReady {
            state: QpState::Init,
        })?;
        self.learn_mtu(qpn, packet);
        self.adopt_key(qpn, packet);
        Ok(())
    }

    fn check_address(&self, path: &Path) -> Result<(), Violation> {
        if self.endpoint.network.identity.answers_to(path.destination) {
            Ok(())
        } else {
            Err(Violation::NotOurAddress {
                actual: path.destination,
            })
        }
    }

    /// The engine's own first checks, against what the plan knows.
    fn check_delivery(
        &self,
        plan: &QpPlan,
        path: &Path,
        packet: &Packet<'_>,
    ) -> Result<(), Violation> {
        let on_wire = served_transport(packet).filter(|_| !plan.transport_known);
        let facts = Facts {
            source: Some(path.source),
            destination: Some(path.destination),
            transport: Some(on_wire.unwrap_or(plan.spec.transport)),
            local: plan.local,
            peer: plan.spec.peer,
            pkey: Some(DEFAULT_PKEY),
            qkey: Some(plan.spec.qkey),
            ..Facts::default()
        };
        rules::apply(&DELIVERY_CHECKS, packet, &facts)?;
        if plan.local.is_none() {
            self.check_address(path)
        } else {
            Ok(())
        }
    }

    fn settle(&mut self, qpn: Qpn, path: &Path, packet: &Packet<'_>) {
        let Some(plan) = self.qps.get_mut(&qpn).map(|served| &mut served.plan) else {
            return;
        };
        let transport = served_transport(packet).filter(|_| !plan.transport_known);
        plan.spec.transport = transport.unwrap_or(plan.spec.transport);
        plan.transport_known = true;
        let peer = Some(path.source)
            .filter(|_| plan.spec.peer.is_none() && plan.spec.transport != Transport::Ud);
        plan.spec.peer = plan.spec.peer.or(peer);
        plan.local.get_or_insert(path.destination);
        let transport = transport.filter(|transport| *transport != Transport::Rc);
        if peer.is_some() || transport.is_some() {
            self.news.push_back(News::Settled {
                qpn,
                peer,
                transport,
            });
        }
    }

    fn adopt(&mut self, qpn: Qpn, path: &Path, packet: &Packet<'_>) -> Result<(), Violation> {
        self.check_address(path)?;
        let unknown = Violation::QpnUnknown { qpn };
        let may_adopt = self.policy.adopts_senders
            && can_open(packet)
            && !self.introduced.contains(&path.source);
        let transport = served_transport(packet)
            .filter(|_| may_adopt && self.common.adopted.load(Relaxed) < MAX_ADOPTED)
            .ok_or(unknown)?;
        let spec = QpSpec {
            peer: Some(path.source),
            transport,
            mtu: self.policy.mtu,
            qkey: packet
                .headers
                .deth
                .map_or(QpSpec::DEFAULT_QKEY, |deth| deth.qkey),
            read_depth: ADOPTED_READ_DEPTH,
            ..QpSpec::new(qpn, self.policy.peer_qpn.unwrap_or(qpn), packet.psn())
        };
        let plan = QpPlan {
            local: Some(path.destination),
            ..QpPlan::new(spec, Origin::Adopted)
        };
        self.check_delivery(&plan, path, packet)?;
        self.plan_qp(plan.clone()).map_err(|_| unknown)?;
        self.news.push_back(News::AdoptedQp(plan));
        if self.common.adopted.load(Relaxed) == MAX_ADOPTED {
            self.news
                .push_back(News::TooManyToAdopt { limit: MAX_ADOPTED });
        }
        Ok(())
    }

    fn adopt_key(&mut self, qpn: Qpn, packet: &Packet<'_>) {
        let Some(rkey) = keyed_target(&packet.headers).map(|target| target.rkey) else {
            return;
        };
        let Some(served) = self.qps.get_mut(&qpn).filter(|served| served.adopts_key) else {
            return;
        };
        (served.adopts_key, served.last_key) = (!self.policy.adopts_one_key, Some(rkey));
        // It may be there from another queue pair or an earlier start, or have been invalidated.
        if self.regions.contains_key(&rkey) {
            return;
        }
        let common = Arc::clone(&self.common);
        let mut adopted = common.adopted_keys.lock();
        if adopted.len() >= MAX_ADOPTED || adopted.contains(&rkey) {
            return;
        }
        let plan = RegionPlan {
            spec: RegionSpec::new(0, u64::MAX, rkey),
            origin: Origin::Adopted,
            domain: 0,
            len_known: false,
        };
        if self.register(plan).is_ok() {
            adopted.insert(rkey);
            self.news.push_back(News::AdoptedKey { qpn, rkey });
            let limit = MAX_ADOPTED;
            (self.news).extend((adopted.len() == limit).then_some(News::TooManyKeys { limit }));
        }
    }

    /// A First packet is exactly one path MTU long. Any other shows only that it is no shorter.
    fn learn_mtu(&mut self, qpn: Qpn, packet: &Packet<'_>) {
        let Some(served) = self.qps.get_mut(&qpn).filter(|served| !served.mtu_settled) else {
            return;
        };
        let Some(assumed) = self
            .endpoint
            .engine
            .query_qp(qpn)
            .map(|status| status.attributes.mtu)
        else {
            return;
        };
        let len = packet.payload_len as u32;
        let exact = Mtu::from_bytes(len.into()).filter(|_| !packet.opcode().position().ends());
        let at_least = Mtu::ALL
            .into_iter()
            .find(|mtu| mtu.bytes() >= len)
            .filter(|mtu| *mtu > assumed);
        served.mtu_settled = exact.is_some();
        if let Some(mtu) = exact.or(at_least).filter(|mtu| *mtu != assumed) {
            self.endpoint.engine.set_path_mtu(qpn, mtu).ok();
            self.news.push_back(News::MtuLearned { qpn, mtu });
        }
    }

    /// Hardware that was reprogrammed starts at its first PSN again, with no handshake to say so.
    fn restart_if_sender_did(&mut self, qpn: Qpn, packet: &Packet<'_>) {
        let Some((served, status)) = self.qps.get(&qpn).zip(self.endpoint.engine.query_qp(qpn))
        else {
            return;
        };
        let (psn, origin) = (packet.psn(), served.plan.origin);
        let distance = psn
            .since(status.expected_psn)
            .min(status.expected_psn.since(psn));
        let failed = status.state == QpState::Error;
        let begins_again = match origin {
            Origin::Declared => psn == served.plan.spec.psn && (distance > 0 || failed),
            Origin::Adopted => {
                (psn == served.plan.spec.psn && distance > 0) || distance > FAR || failed
            }
            _ => false,
        };
        if served.link_drops != self.link_drops && begins_again && can_open(packet) {
            let mut plan = served.plan.clone();
            plan.spec.psn = psn;
            self.close_qp(qpn);
            if self.plan_qp(plan.clone()).is_ok() {
                self.news.push_back(News::Restarted(plan));
            }
        }
    }

    /// Skips what we lost, up to the start of the next message.
    fn resynchronise(&mut self, qpn: Qpn, packet: &Packet<'_>) -> Result<(), Violation> {
        let after_loss = self.policy.resynchronises
            && self
                .qps
                .get(&qpn)
                .is_some_and(|served| served.losses != self.losses);
        let status = self
            .endpoint
            .engine
            .query_qp(qpn)
            .filter(|_| after_loss && !packet.opcode().operation().is_response());
        let Some(expected) = status.map(|status| status.expected_psn) else {
            return Ok(());
        };
        let psn = packet.psn();
        match psn.relative_to(expected) {
            PsnOrder::Ahead(skipped) if can_open(packet) => {
                self.endpoint.engine.resynchronise(qpn, psn).ok();
                self.news
                    .push_back(News::Resynchronised { qpn, skipped, psn });
                Ok(())
            }
            PsnOrder::Ahead(_) if !packet.opcode().position().starts() => {
                Err(Violation::PsnAhead {
                    expected,
                    actual: psn,
                })
            }
            _ => Ok(()),
        }
    }
}

/// The responder has no XRC.
fn served_transport(packet: &Packet<'_>) -> Option<Transport> {
    (packet.opcode().transport()).filter(|transport| *transport != Transport::Xrc)
}
