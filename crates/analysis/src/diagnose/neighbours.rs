//! A short summary of each flow between two hosts, so that a search need not visit the flows.

use super::flows::{Flow, FlowId};
use super::history::{At, psn_of};
use crate::wire::Psn;

/// A run of PSNs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    first: Psn,
    len: u32,
}

impl Span {
    pub const ALL: Span = Span {
        first: Psn::new(0),
        len: u32::MAX,
    };

    pub fn between(first: At, end: At) -> Span {
        Span {
            first: psn_of(first),
            len: (end - first).clamp(0, u32::MAX.into()) as u32,
        }
    }

    #[inline]
    pub fn holds(self, psn: Psn) -> bool {
        psn.since(self.first) < self.len
    }
}

/// It rules a flow out. Only the flow itself can tell that it fits.
#[derive(Clone, Copy, Debug)]
pub struct Neighbour {
    pub id: FlowId,
    /// Holds every PSN that its stream expects.
    pub expected: Span,
    /// Holds every PSN that its stream awaits.
    pub awaited: Span,
    pub has_rival: bool,
    /// The flow that answers it, unless it is a stray.
    pub answered_by: Option<FlowId>,
    pub source_port: Option<u16>,
    /// That of its newest response, if it has no partner.
    pub unpaired_psn: Option<Psn>,
}

impl Neighbour {
    pub fn of(flow: &Flow) -> Neighbour {
        Neighbour {
            id: flow.id,
            expected: flow.stream.expected_span(),
            awaited: flow.stream.awaited_span(),
            has_rival: flow.stream.has_rival,
            answered_by: flow.partner.filter(|_| flow.stray.is_none()),
            source_port: flow.source_port,
            unpaired_psn: flow.unpaired_psn.filter(|_| flow.partner.is_none()),
        }
    }
}
