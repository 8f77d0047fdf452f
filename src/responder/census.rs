//! What arrives while no RoCE does.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use crate::diagnose::counted;
use crate::link::is_pause;
use crate::sync::Mutex;
use crate::target::Identity;
use crate::wire::{Content, Frame, Mac};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    RoceForAnother {
        to: IpAddr,
        mac: [u8; 6],
    },
    Question {
        wanted: IpAddr,
        is_ours: bool,
    },
    Answer,
    Pause,
    Udp {
        from: IpAddr,
        port: u16,
    },
    Tcp {
        from: IpAddr,
    },
    Icmp {
        from: IpAddr,
    },
    Ip {
        protocol: u8,
    },
    EtherType(u16),
    Unreadable(&'static str),
    /// Past the limit on kinds.
    Various,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Kind::RoceForAnother { to, mac } => {
                write!(f, "RoCE for {to} at {}, neither of which is ours", Mac(mac))
            }
            Kind::Question {
                wanted,
                is_ours: true,
            } => write!(f, "ARP or ND asking for our {wanted}"),
            Kind::Question { wanted, .. } => write!(
                f,
                "ARP or ND asking for {wanted}, which is not ours (--ip {wanted} would answer)"
            ),
            Kind::Answer => f.write_str("ARP or ND answers"),
            Kind::Pause => f.write_str("pause (802.3x or PFC)"),
            Kind::Udp { from, port } => write!(f, "UDP from {from} to port {port}"),
            Kind::Tcp { from } => write!(f, "TCP from {from}"),
            Kind::Icmp { from } => write!(f, "ICMP from {from}"),
            Kind::Ip { protocol } => write!(f, "IP protocol {protocol}"),
            Kind::EtherType(ether_type) => write!(f, "EtherType {ether_type:#06x}"),
            Kind::Unreadable(header) => write!(f, "a broken {header} header"),
            Kind::Various => f.write_str("other kinds"),
        }
    }
}

/// Counts the traffic that is not RoCE for us, by kind. A clone counts for the same total.
#[derive(Clone, Debug, Default)]
pub struct Census {
    kinds: Arc<Mutex<BTreeMap<Kind, u64>>>,
}

impl Census {
    const MAX_KINDS: usize = 12;

    pub(super) fn count(&self, frame: &Frame<'_>, identity: &Identity) {
        let Some(kind) = kind_of(frame, identity) else {
            return;
        };
        let mut kinds = self.kinds.lock();
        let has_room = kinds.len() < Self::MAX_KINDS || kinds.contains_key(&kind);
        // Misaddressed RoCE is the likeliest answer, so chatter must not crowd it out.
        let is_vital =
            matches!(kind, Kind::RoceForAnother { .. }) && kinds.len() < 2 * Self::MAX_KINDS;
        *kinds
            .entry(if has_room || is_vital {
                kind
            } else {
                Kind::Various
            })
            .or_default() += 1;
    }

    /// Rises whenever something new has arrived.
    pub(super) fn variety(&self) -> usize {
        self.kinds.lock().len()
    }

    pub(super) fn lines(&self) -> Vec<String> {
        self.kinds
            .lock()
            .iter()
            .map(|(kind, count)| format!("{}: {kind}", counted(*count, "frame")))
            .collect()
    }
}

/// `None` for the chatter with which IPv6 hosts greet a link.
fn kind_of(frame: &Frame<'_>, identity: &Identity) -> Option<Kind> {
    Some(match (frame.content, frame.ip) {
        _ if is_pause(frame) => Kind::Pause,
        (Content::Unreadable(header), _) => Kind::Unreadable(header),
        (Content::Arp(arp), _) if arp.asker.is_unspecified() => return None,
        (Content::Arp(arp), _) if arp.is_request => Kind::Question {
            wanted: arp.wanted,
            is_ours: identity.addresses.contains(&arp.wanted),
        },
        (Content::Arp(_), _) => Kind::Answer,
        (Content::Icmp(_), Some(ip)) if ip.destination.is_multicast() => return None,
        (Content::Icmp(_), Some(ip)) => Kind::Icmp { from: ip.source },
        (Content::Roce(_), Some(ip)) => Kind::RoceForAnother {
            to: ip.destination,
            mac: frame.ethernet?.destination.0,
        },
        (Content::Udp(udp), Some(ip)) => Kind::Udp {
            from: ip.source,
            port: udp.destination_port,
        },
        (Content::Tcp(_), Some(ip)) => Kind::Tcp { from: ip.source },
        (_, Some(ip)) => Kind::Ip {
            protocol: ip.protocol,
        },
        (_, None) => Kind::EtherType(frame.ethernet?.ether_type),
    })
}
