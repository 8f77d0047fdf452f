//! XRC requests that pass between processes.

use softroce_io::Node;

use super::{Driver, Notice};
use crate::endpoint::{Application, Judged};
use crate::transport::{Engine, Path, Relay, Verdict};

impl Driver {
    /// Takes what another process's [`Notice::Relay`] gave.
    pub fn take_relay(&mut self, relay: Relay) {
        let now = self.now();
        self.reporting_refusals(|engine, observer| engine.handle_relay(now, relay, observer));
        self.note_activity(now);
    }

    #[inline(never)]
    pub(super) fn send_relays(&mut self) {
        let now = self.now();
        let due = self.reporting_refusals(|engine, observer| engine.poll_relays(now, observer));
        // Only an owner with a watcher has shared domains.
        if let Some(watcher) = self.watcher {
            for (slot, relay) in due {
                watcher.notice(self, Notice::Relay(slot, relay));
            }
        }
        // The NAK for a request that had waited leaves before the program hears of it, and ends.
        if std::mem::take(&mut self.has_failed) {
            self.send(now);
        }
    }

    /// What `call` refuses is explained like a packet that has just arrived.
    fn reporting_refusals<T>(
        &mut self,
        call: impl FnOnce(&mut Engine, &mut dyn FnMut(&Path, &[u8], Verdict)) -> T,
    ) -> T {
        let mut refused = Vec::new();
        let result = call(&mut self.endpoint.engine, &mut |path, bytes, verdict| {
            refused.extend(verdict.violation.map(|_| (*path, bytes.to_vec(), verdict)));
        });
        for (path, bytes, verdict) in refused {
            let judged = Judged {
                source: path.source,
                destination: path.destination,
                bytes: &bytes,
                is_sound: true,
                judgement: verdict.into(),
                refusal: None,
                mark: None,
            };
            self.react(self.now(), &judged);
        }
        result
    }
}
