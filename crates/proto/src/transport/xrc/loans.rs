//! XRC between processes: a request is executed by the process that has its shared receive queue.
//!
//! Every request comes to the owner of the target queue pair. For one that names another process's
//! queue, the owner lends the responder: it sends its state along with the request, and the
//! borrower executes and responds with a proxy of the queue pair. Further requests for the same
//! borrower follow at once. Any other waits until the borrower has reported on all, which it does
//! when its responses have left. So requests are executed in order, and responses leave in order.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::{Xrc, XrcDomainId};
use crate::rules::{QpState, Refusal, Violation};
use crate::transport::qp::Qp;
use crate::transport::responder::Progress;
use crate::transport::{
    Engine, Event, Outcome, Path, QpAttributes, QpConfig, QpErrorKind, Verdict,
};
use crate::wire::{Nak, Packet, Qpn, SrqNumber};

/// More requests than this are dropped, as by a full ring, until a borrower catches up.
const MAX_WAITING: usize = 4096;

/// A message between the engines of two processes, each of which is known by its slot: the top
/// byte of its QPNs and SRQ numbers. Those for one process must arrive in order, or else
/// [`Engine::handle_departure`] must follow.
#[derive(Debug, Serialize, Deserialize)]
pub struct Relay {
    qpn: Qpn,
    step: Step,
    /// From its BTH to its pad. It is not serialized, so that it can be copied in one piece.
    #[serde(skip)]
    pub packet: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
enum Step {
    /// To the borrower, before the first request.
    Lend {
        loan: u64,
        domain: XrcDomainId,
        attributes: QpAttributes,
        progress: Progress,
    },
    Request(Path),
    /// To the owner: so many more requests are answered.
    Report {
        loan: u64,
        count: usize,
        progress: Progress,
        /// The queue pair has failed, as with this NAK.
        failure: Option<Nak>,
    },
    /// To the borrower: the queue pair has failed, or was reset or destroyed.
    End,
}

#[derive(Debug)]
struct Waiting {
    /// The process that is to execute it, if that is another.
    slot: Option<u8>,
    path: Path,
    packet: Vec<u8>,
}

/// The requests of one queue pair that are not known to be answered.
#[derive(Debug, Default)]
struct Loan {
    id: u64,
    queue: VecDeque<Waiting>,
    /// How many at the front are with their borrower. They are kept in case it ends.
    lent: usize,
}

#[derive(Debug, Default)]
pub(super) struct Loans {
    /// Of our own queue pairs.
    open: FxHashMap<Qpn, Loan>,
    borrowers: FxHashMap<Qpn, FxHashSet<u8>>,
    made: u64,
    /// Other processes' queue pairs, each with its latest loan.
    proxies: FxHashMap<Qpn, u64>,
    unreported: FxHashMap<Qpn, usize>,
    outbox: VecDeque<(u8, Relay)>,
    /// Whether `open`, `unreported` or `outbox` may hold anything.
    is_busy: bool,
}

impl Loans {
    fn send(&mut self, slot: u8, qpn: Qpn, step: Step, packet: Vec<u8>) {
        self.outbox.push_back((slot, Relay { qpn, step, packet }));
        self.is_busy = true;
    }
}

impl Xrc {
    /// For a queue pair that serves no more requests.
    pub fn end_loans(&mut self, qpn: Qpn) {
        let loans = &mut self.loans;
        loans.open.remove(&qpn);
        for slot in loans.borrowers.remove(&qpn).into_iter().flatten() {
            loans.send(slot, qpn, Step::End, Vec::new());
        }
    }
}

/// Is told of each request that is judged later than it arrived, or in another process.
type Observer<'a> = &'a mut dyn FnMut(&Path, &[u8], Verdict);

/// The owner's side.
impl Engine {
    /// A request that must wait counts as executed here, and gets its real verdict later.
    #[inline(never)]
    pub(in crate::transport) fn deliver_xrc(
        &mut self,
        now: Duration,
        path: &Path,
        (bytes, qpn, number): (&[u8], Qpn, SrqNumber),
    ) -> Result<Verdict, Violation> {
        let loans = &mut self.group.xrc.loans;
        if loans.proxies.contains_key(&qpn) {
            return Err(Violation::QpnUnknown { qpn });
        }
        let may_lend = self.qps.get(&qpn).is_some_and(|qp| {
            qp.core
                .config
                .xrc_domain()
                .is_some_and(XrcDomainId::is_shared)
                && !matches!(
                    qp.core.state,
                    QpState::Reset | QpState::Init | QpState::Error
                )
        });
        let slot = Some(number.slot()).filter(|slot| may_lend && *slot != qpn.slot());
        if slot.is_none() && !loans.open.contains_key(&qpn) {
            return self.execute_here(now, path, bytes);
        }
        loans.is_busy = true;
        let queue = &mut loans.open.entry(qpn).or_default().queue;
        let mut verdict = Verdict::executed(None);
        match queue.len() < MAX_WAITING {
            true => queue.push_back(Waiting {
                slot,
                path: *path,
                packet: bytes.to_vec(),
            }),
            false => verdict.outcome = Outcome::Dropped,
        }
        Ok(verdict)
    }

    fn execute_here(
        &mut self,
        now: Duration,
        path: &Path,
        bytes: &[u8],
    ) -> Result<Verdict, Violation> {
        let packet = Packet::parse(bytes)?;
        let qpn = packet.headers.bth.dest_qpn;
        let verdict = self.deliver_to(qpn, now, path, &packet);
        if verdict.fatal {
            self.group.xrc.end_loans(qpn);
        }
        Ok(verdict)
    }

    fn execute_late(&mut self, now: Duration, path: &Path, bytes: &[u8], observer: Observer<'_>) {
        let verdict = (self.execute_here(now, path, bytes)).unwrap_or_else(Verdict::dropped);
        if let Some(violation) = &verdict.violation {
            self.group.counters.count_violation(violation);
        }
        observer(path, bytes, verdict);
    }

    /// Passes on or executes the next request that waits, if its turn has come.
    fn advance_loan(&mut self, now: Duration, qpn: Qpn, observer: Observer<'_>) -> Option<()> {
        let (qp, loans) = (self.qps.get(&qpn)?, &mut self.group.xrc.loans);
        let loan = loans.open.get_mut(&qpn)?;
        let next = loan.queue.get(loan.lent)?;
        if next.slot != loan.queue[0].slot {
            return None;
        }
        let Some(slot) = next.slot else {
            let next = loan.queue.pop_front()?;
            self.execute_late(now, &next.path, &next.packet, observer);
            return Some(());
        };
        let (request, packet) = (Step::Request(next.path), next.packet.clone());
        if loan.lent > 0 {
            loan.lent += 1;
        } else if qp.responder.has_responses() {
            return None;
        } else {
            loans.made += 1;
            (loan.id, loan.lent) = (loans.made, 1);
            let terms = Step::Lend {
                loan: loan.id,
                domain: qp.core.config.xrc_domain()?,
                attributes: qp.core.attributes,
                progress: qp.responder.progress(),
            };
            loans.borrowers.entry(qpn).or_default().insert(slot);
            loans.send(slot, qpn, terms, Vec::new());
        }
        loans.send(slot, qpn, request, packet);
        Some(())
    }

    fn take_report(&mut self, qpn: Qpn, report: Step) -> Option<()> {
        let Step::Report {
            loan: id,
            count,
            progress,
            failure,
        } = report
        else {
            return None;
        };
        let loan = self.group.xrc.loans.open.get_mut(&qpn);
        let loan = loan.filter(|loan| loan.id == id)?;
        loan.lent = loan.lent.checked_sub(count)?;
        loan.queue.drain(..count);
        let qp = self.qps.get_mut(&qpn)?;
        qp.responder.resume(progress);
        qp.note_arrival(&mut self.group);
        let (nak, psn) = (failure?, qp.responder.expected_psn());
        let (kind, violation) = (QpErrorKind::of(nak), Violation::Naked { nak, psn });
        qp.fail(Some(violation), &mut self.group);
        self.group.events.push_back(Event::QpError {
            qpn,
            kind,
            violation,
        });
        self.group.xrc.end_loans(qpn);
        Some(())
    }
}

/// The borrower's side.
impl Engine {
    fn borrow(&mut self, qpn: Qpn, terms: Step) -> Option<()> {
        let Step::Lend {
            loan,
            domain,
            attributes,
            progress,
        } = terms
        else {
            return None;
        };
        if !self.group.xrc.loans.proxies.contains_key(&qpn) {
            let config = QpConfig::xrc_target(domain);
            (self.insert_qp(Qp::new(qpn, config, attributes, QpState::ReadyToSend))).ok()?;
        }
        self.group.xrc.loans.proxies.insert(qpn, loan);
        let proxy = self.qps.get_mut(&qpn)?;
        proxy.core.set_attributes(attributes);
        proxy.responder.resume(progress);
        Some(())
    }

    /// Does nothing while responses have yet to leave.
    fn report(&mut self, qpn: Qpn, count: usize) -> Option<()> {
        let proxy = (self.qps.get(&qpn)).filter(|proxy| !proxy.responder.has_responses())?;
        let loans = &mut self.group.xrc.loans;
        let report = Step::Report {
            loan: *loans.proxies.get(&qpn)?,
            count,
            progress: proxy.responder.progress(),
            failure: proxy.core.fault().map(|fault| match fault.refusal() {
                Refusal::Fatal(nak) => nak,
                _ => Nak::RemoteOperation,
            }),
        };
        loans.unreported.remove(&qpn);
        loans.send(qpn.slot(), qpn, report, Vec::new());
        Some(())
    }

    /// The receive of a message that was under way is flushed.
    fn drop_proxy(&mut self, qpn: Qpn) -> Option<()> {
        self.group.xrc.loans.proxies.remove(&qpn)?;
        self.group.xrc.loans.unreported.remove(&qpn);
        self.qps.get_mut(&qpn)?.fail(None, &mut self.group);
        self.destroy_qp(qpn).ok()
    }
}

/// What joins the engines of several processes.
impl Engine {
    /// Takes a message of another process's engine.
    pub fn handle_relay(&mut self, now: Duration, relay: Relay, observer: Observer<'_>) {
        let (qpn, loans) = (relay.qpn, &mut self.group.xrc.loans);
        loans.is_busy = true;
        match relay.step {
            terms @ Step::Lend { .. } => _ = self.borrow(qpn, terms),
            Step::Request(path) if loans.proxies.contains_key(&qpn) => {
                *loans.unreported.entry(qpn).or_default() += 1;
                self.execute_late(now, &path, &relay.packet, observer);
                // The owner raises that, after the report.
                let is_of_proxy =
                    |event: &Event| matches!(event, Event::QpError { qpn: of, .. } if *of == qpn);
                self.group.events.retain(|event| !is_of_proxy(event));
            }
            Step::Request(_) => {}
            report @ Step::Report { .. } => _ = self.take_report(qpn, report),
            Step::End => _ = self.drop_proxy(qpn),
        }
    }

    /// The process in this slot has ended, or there was none. What waited for it is judged here,
    /// where its shared receive queues are unknown.
    pub fn handle_departure(&mut self, slot: u8) {
        let loans = &mut self.group.xrc.loans;
        for loan in loans.open.values_mut() {
            if loan
                .queue
                .front()
                .is_some_and(|first| first.slot == Some(slot))
            {
                loan.lent = 0;
            }
            for waiting in &mut loan.queue {
                waiting.slot.take_if(|it| *it == slot);
            }
        }
        for borrowers in loans.borrowers.values_mut() {
            borrowers.remove(&slot);
        }
        let orphans = loans.proxies.keys().filter(|qpn| qpn.slot() == slot);
        for qpn in Vec::from_iter(orphans.copied()) {
            self.drop_proxy(qpn);
        }
    }

    /// Whether [`Self::poll_relays`] may have something to do.
    #[inline]
    pub fn has_loans(&self) -> bool {
        self.group.xrc.loans.is_busy
    }

    /// Moves on the requests that wait, and returns the messages that are due, each with the slot
    /// that it is for. Call it after the packets of [`Self::poll_transmit`] have left.
    pub fn poll_relays(&mut self, now: Duration, observer: Observer<'_>) -> VecDeque<(u8, Relay)> {
        for qpn in Vec::from_iter(self.group.xrc.loans.open.keys().copied()) {
            while self.advance_loan(now, qpn, observer).is_some() {}
        }
        for (qpn, count) in self.group.xrc.loans.unreported.clone() {
            self.report(qpn, count);
        }
        let loans = &mut self.group.xrc.loans;
        loans.open.retain(|_, loan| !loan.queue.is_empty());
        loans.is_busy = !loans.open.is_empty() || !loans.unreported.is_empty();
        std::mem::take(&mut loans.outbox)
    }
}
