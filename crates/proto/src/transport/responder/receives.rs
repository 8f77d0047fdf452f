//! The responder's supply of receives, its own or shared.

use super::Scope;
use crate::rules::{Receive, Status, Violation};
use crate::transport::group::Group;
use crate::transport::qp::{Context, Core};
use crate::transport::receive_queue::ReceiveQueue;
use crate::transport::work::total_len;
use crate::transport::{Completion, Event, ReceiveRequest, ReceiveSource, VerbError, WorkKind};
use crate::wire::Credits;

#[derive(Debug)]
pub(super) struct Receives {
    own: Option<ReceiveQueue>,
    /// Taken from a queue and not yet completed, with the scope that it was taken in. A broken UC
    /// message leaves it for the next.
    in_use: Option<(ReceiveRequest, Scope)>,
}

impl Receives {
    pub fn new(source: ReceiveSource) -> Receives {
        let own = match source {
            ReceiveSource::Own { depth } => Some(ReceiveQueue::new(depth)),
            ReceiveSource::Shared(_) | ReceiveSource::Xrc(_) => None,
        };
        Receives { own, in_use: None }
    }

    pub fn post(&mut self, request: ReceiveRequest, times: u64) -> Result<(), VerbError> {
        let own = self.own.as_mut().ok_or(VerbError::UsesSharedQueue)?;
        own.post(request, times)
    }

    /// Those that the queue pair itself holds.
    pub fn held(&self) -> impl Iterator<Item = &ReceiveRequest> {
        let in_use = self.in_use.iter().map(|(request, _)| request);
        in_use.chain(self.own.iter().flat_map(ReceiveQueue::iter))
    }

    #[inline]
    pub fn credits(&self) -> Credits {
        (self.own.as_ref()).map_or(Credits::NOT_GIVEN, |own| Credits::of(own.posted()))
    }

    /// The receive that the next packet would use.
    pub fn next(&self, group: &Group, scope: Scope) -> Receive {
        let in_use = self.in_use.as_ref().map(|(request, _)| request);
        let request = in_use.or_else(|| match scope.srq {
            None => self.own.as_ref()?.peek(),
            Some(srq) => group.srqs.get(&srq)?.queue.peek(),
        });
        request.map_or(Receive::NonePosted, |request| Receive::Posted {
            len: Some(total_len(&request.segments)),
        })
    }

    /// Takes the receive in use, or else the next one. One from a shared queue lies in the
    /// protection domain of that queue.
    fn take(&mut self, group: &mut Group, scope: Scope) -> Option<(ReceiveRequest, Scope)> {
        self.in_use.take().or_else(|| {
            let Some(id) = scope.srq else {
                return Some((self.own.as_mut()?.take()?, scope));
            };
            let srq = group.srqs.get_mut(&id)?;
            let request = srq.queue.take()?;
            if srq.queue.posted() < srq.limit.into() {
                srq.limit = 0;
                group.events.push_back(Event::SrqLimit(id));
            }
            let domain = srq.domain;
            Some((request, Scope { domain, ..scope }))
        })
    }

    fn queue_mut<'a>(
        &'a mut self,
        group: &'a mut Group,
        scope: Scope,
    ) -> Option<&'a mut ReceiveQueue> {
        match scope.srq {
            None => self.own.as_mut(),
            Some(id) => group.srqs.get_mut(&id).map(|srq| &mut srq.queue),
        }
    }

    /// Where only polling frees a slot, makes this the completion that frees one.
    fn hold_slot(
        &mut self,
        group: &mut Group,
        scope: Scope,
        mut completion: Completion,
    ) -> Completion {
        if group.settings.polling_frees_slots
            && let Some(queue) = self.queue_mut(group, scope)
        {
            queue.unpolled += 1;
            (completion.slots, completion.srq) = (1, scope.srq);
        }
        completion
    }

    pub fn free_slots(&mut self, count: usize) {
        if let Some(own) = &mut self.own {
            own.free_slots(count);
        }
    }

    pub fn store(
        &mut self,
        context: &mut Context<'_>,
        scope: Scope,
        offset: u32,
        data: &[u8],
    ) -> Result<(), Violation> {
        if self.in_use.is_none() {
            self.in_use = self.take(context.group, scope);
        }
        let (request, scope) = self.in_use.as_ref().ok_or(Violation::NoReceive)?;
        let keys = context.group.keys.read();
        keys.scatter(scope.domain, &request.segments, offset, data)
    }

    /// Completes the receive in use, or else the next one, under its own id.
    pub fn complete(
        &mut self,
        context: &mut Context<'_>,
        scope: Scope,
        mut completion: Completion,
    ) -> Result<(), Violation> {
        let group = &mut *context.group;
        let (request, scope) = self.take(group, scope).ok_or(Violation::NoReceive)?;
        completion.id = request.id;
        group.spares.keep_segments(request.segments);
        let completion = self.hold_slot(group, scope, completion);
        group.complete(scope.cq, completion)
    }

    pub fn fail(
        &mut self,
        context: &mut Context<'_>,
        scope: Scope,
        status: Status,
        violation: Violation,
    ) {
        if let Some((request, scope)) = self.take(context.group, scope) {
            let (qpn, kind) = (context.qp.qpn, WorkKind::Receive);
            let failure = Completion::failure(request.id, qpn, kind, status, Some(violation));
            let failure = self.hold_slot(context.group, scope, failure);
            context.group.complete_failed(scope.cq, failure);
        }
    }

    /// A shared queue keeps its receives for the other queue pairs.
    pub fn flush(&mut self, qp: &Core, group: &mut Group) {
        let own = self.own.iter_mut().flat_map(ReceiveQueue::drain);
        let own = own.map(|request| (request, Scope::of_qp(&qp.config)));
        for (request, scope) in Vec::from_iter(self.in_use.take().into_iter().chain(own)) {
            let (kind, status) = (WorkKind::Receive, Status::Flushed);
            let flushed = Completion::failure(request.id, qp.qpn, kind, status, qp.fault());
            let flushed = self.hold_slot(group, scope, flushed);
            group.complete_failed(scope.cq, flushed);
        }
    }
}
