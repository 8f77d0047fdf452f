//! The responder of an XRC target, whose requests each name their shared receive queue.

use serde::{Deserialize, Serialize};

use super::Responder;
use crate::rules::{OpenMessage, Violation};
use crate::transport::qp::Context;
use crate::wire::{Packet, Psn, SrqNumber};

/// How far a responder has come: all that another process needs to go on from there.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Progress {
    expected: Psn,
    msn: u32,
    has_executed: bool,
    gap_reported: bool,
    message: OpenMessage,
    srq_number: SrqNumber,
}

impl Responder {
    /// Takes the protection domain and the queues from the SRQ that a request names.
    #[inline(never)]
    pub(super) fn enter_srq(
        &mut self,
        context: &Context<'_>,
        packet: &Packet<'_>,
        number: SrqNumber,
    ) -> Result<(), Violation> {
        let (qpn, group) = (context.qp.qpn, &*context.group);
        let domain = (context.qp.config.xrc_domain()).ok_or(Violation::XrcInitiator { qpn })?;
        // Any other is judged by its PSN alone.
        if packet.psn() != self.expected {
            return Ok(());
        }
        let goes_on = self.message != OpenMessage::None && !packet.opcode().position().starts();
        if goes_on && number != self.srq_number {
            let (expected, actual) = (self.srq_number, number);
            return Err(Violation::SrqChanged { expected, actual });
        }
        let entry = group.xrc.srqs.get(&number).filter(|it| it.domain == domain);
        let entry = entry.ok_or(Violation::SrqUnknown { number })?;
        (self.scope, self.srq_number) = (entry.scope, number);
        Ok(())
    }

    pub fn progress(&self) -> Progress {
        Progress {
            expected: self.expected,
            msn: self.msn,
            has_executed: self.has_executed,
            gap_reported: self.gap_reported,
            message: self.message,
            srq_number: self.srq_number,
        }
    }

    /// Goes on from where another process has come to.
    pub fn resume(&mut self, from: Progress) {
        (self.expected, self.msn, self.message) = (from.expected, from.msn, from.message);
        (self.has_executed, self.gap_reported) = (from.has_executed, from.gap_reported);
        self.srq_number = from.srq_number;
    }
}
