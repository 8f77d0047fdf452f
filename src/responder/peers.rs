//! `--peer`: who is answered.

use std::net::IpAddr;
use std::sync::Arc;

use crate::diagnose::counted;
use crate::endpoint::events::{Events, Notice};
use crate::sync::Mutex;

const MAX_NAMED: usize = 16;

/// The hosts that are served. A clone counts for the same total.
#[derive(Clone, Debug, Default)]
pub struct Peers {
    /// Without any, everyone is.
    allowed: Vec<IpAddr>,
    ignored: Arc<Mutex<Ignored>>,
}

#[derive(Debug, Default)]
struct Ignored {
    named: Vec<IpAddr>,
    count: u64,
}

impl Peers {
    pub fn only(allowed: Vec<IpAddr>) -> Peers {
        Peers {
            allowed,
            ..Peers::default()
        }
    }

    /// Counts a packet or a connection that is not admitted, and names its source once.
    #[inline]
    pub fn admit(&self, source: IpAddr, events: &mut Events) -> bool {
        if self.allowed.is_empty() || self.allowed.contains(&source) {
            return true;
        }
        let Ignored { named, count } = &mut *self.ignored.lock();
        *count += 1;
        if named.len() < MAX_NAMED && !named.contains(&source) {
            named.push(source);
            events.notice(Notice::warning(format!(
                "ignoring {source}, which no --peer names"
            )));
        }
        false
    }

    pub fn finish(&self, events: &mut Events) {
        if let count @ 1.. = self.ignored.lock().count {
            let count = counted(count, "time");
            events.notice(Notice::note(format!(
                "{count}, a packet or a connection from no --peer was ignored"
            )));
        }
    }
}
