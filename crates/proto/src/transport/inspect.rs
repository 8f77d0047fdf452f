//! What an owner of regions and completion queues needs to know of them.

use rustc_hash::FxHashSet;

use super::{Action, Completion, CqId, Engine, VerbError};
use crate::rules::Access;
use crate::wire::Qpn;

impl Engine {
    /// The keys of the regions that posted work names. It walks every queue.
    pub fn keys_in_use(&self) -> FxHashSet<u32> {
        let sends = || self.qps.values().flat_map(|qp| qp.requester.posted());
        let own = self.qps.values().flat_map(|qp| qp.responder.posted());
        let shared = self.group.srqs.values().flat_map(|srq| srq.queue.iter());
        let segments = (own.chain(shared).flat_map(|receive| &receive.segments))
            .chain(sends().flat_map(|send| send.data.segments()));
        let to_be_bound = sends().filter_map(|send| match send.action {
            Action::Bind(bind) => Some(bind.region),
            _ => None,
        });
        let keys = segments.map(|segment| segment.lkey);
        keys.chain(to_be_bound).collect()
    }

    /// Takes from a region every access flag but these.
    pub fn restrict(&mut self, key: u32, to: Access) {
        self.group.keys.change(|keys| keys.restrict(key, to));
    }

    /// The queue pairs whose sends complete into this queue.
    pub fn senders_into(&self, cq: CqId) -> impl Iterator<Item = Qpn> {
        let cores = self.qps.values().map(|qp| &qp.core);
        cores.filter_map(move |core| (core.config.send_cq == Some(cq)).then_some(core.qpn))
    }

    /// A queue pair whose path MTU is more than the link carries.
    pub fn oversized_path(&self) -> Option<(Qpn, VerbError)> {
        let link = self.group.settings.link_mtu;
        let mut connected = self.qps.values().filter(|qp| qp.core.is_connected());
        connected.find_map(|qp| Some((qp.core.qpn, qp.core.attributes.check_fits(link).err()?)))
    }

    /// Whether such a completion waits in the queue.
    pub fn cq_holds(&self, cq: CqId, is_wanted: impl FnMut(&Completion) -> bool) -> bool {
        self.cq(cq).is_some_and(|cq| cq.holds(is_wanted))
    }
}
