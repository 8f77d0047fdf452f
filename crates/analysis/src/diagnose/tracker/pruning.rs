//! Takes back the memory of flows whose senders have vanished without closing them.

use std::time::Duration;

use crate::diagnose::Place;
use crate::diagnose::flows::{DEPTHS, Flows};

/// A sender that only pauses keeps all its requests, which tell a restart from a retransmission.
/// So a flow must be silent for this long, while so many others begin.
const SILENCE: Duration = Duration::from_secs(10);
const NEWER_FLOWS: usize = 64;

#[derive(Debug, Default)]
pub struct Pruning {
    since: Option<Place>,
    opened: usize,
}

impl Pruning {
    pub fn note_opened(&mut self, flows: &mut Flows, now: Place) {
        let since = *self.since.get_or_insert(now);
        self.opened += 1;
        if self.opened >= NEWER_FLOWS && now.is_later_by(SILENCE, since) {
            let silent = flows.iter_mut().filter(|it| it.last.frame < since.frame);
            silent.for_each(|flow| flow.stream.forget_acknowledged(DEPTHS.0));
            *self = Pruning::default();
        }
    }
}
