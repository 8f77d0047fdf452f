//! The queue pair and the region of each agreement.

use super::{Cores, Host, Streams};
use crate::connect::handshake::cores::Agreement;
use crate::connect::spec::{QpSpec, RegionSpec};
use crate::target::{Origin, QpPlan, RegionPlan, Setup};

/// Past this many, the oldest connection is closed.
const MAX_CONNECTIONS: usize = 256;

impl Cores {
    pub(super) fn connect(&mut self, agreement: Agreement, host: &mut Host, streams: &mut Streams) {
        let Agreement {
            core,
            host: own,
            transport,
            ..
        } = agreement;
        let Some((qpn, buffer)) = own.qpn.zip(own.buffer) else {
            return;
        };
        let oldest = (self.connections.first().copied())
            .filter(|_| self.connections.len() >= MAX_CONNECTIONS);
        let is_replaced = |old: &Agreement| {
            (old.core.address, old.core.qpn) == (core.address, core.qpn)
                || old.host.qpn == own.qpn
                || old.host.buffer.is_some_and(|it| it.rkey == buffer.rkey)
                || Some(*old) == oldest
        };
        self.close(is_replaced, host, streams);
        let (origin, domain) = (Origin::Core(self.spec.kind), host.new_domain());
        let (peer_qpn, psn) = (
            core.qpn.unwrap_or_default(),
            core.first_psn.unwrap_or_default(),
        );
        let spec = QpSpec {
            peer: Some(core.address.into()),
            transport,
            mtu: host.target.policy().mtu.or(agreement.mtu),
            ..QpSpec::new(qpn, peer_qpn, psn)
        };
        host.set_up_or_warn(Setup::Introduced(core.address.into()));
        host.set_up_or_warn(Setup::Qp(QpPlan {
            local: Some(own.address.into()),
            domain,
            ..QpPlan::new(spec, origin)
        }));
        host.set_up_or_warn(Setup::Region(RegionPlan {
            spec: RegionSpec::new(buffer.va, buffer.len.unwrap_or(1), buffer.rkey),
            origin,
            domain,
            len_known: true,
        }));
        streams.describe(qpn, agreement.stream);
        self.connections.push(agreement);
    }

    pub(super) fn close(
        &mut self,
        is_over: impl Fn(&Agreement) -> bool,
        host: &mut Host,
        streams: &mut Streams,
    ) {
        for Agreement { host: own, .. } in self.connections.extract_if(.., |it| is_over(it)) {
            if let Some((qpn, buffer)) = own.qpn.zip(own.buffer) {
                host.set_up_or_warn(Setup::CloseQp(qpn));
                host.set_up_or_warn(Setup::CloseRegion(buffer.rkey));
                streams.describe(qpn, None);
            }
        }
    }
}
