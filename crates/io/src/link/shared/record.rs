//! What goes from one process of a host to another.

use crate::transport::{Path, Route};
use crate::wire::{Bth, Gid, Icrc};

/// With the ring's header and a BTH before it, a payload starts on a cache line.
pub const PATH_LEN: usize = 48;
/// Where in that a series has its count.
pub const COUNT_AT: usize = PATH_LEN - 1;
/// All of a series but its payloads.
pub const SERIES_HEAD_LEN: usize = PATH_LEN + Bth::LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Frame,
    /// Its path, and then its bytes from the BTH to the pad.
    Packet,
    /// Several Middle packets: their path and count, one BTH, and the payloads back to back.
    Series,
}

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub kind: Kind,
    pub bytes: &'a [u8],
}

impl<'a> Record<'a> {
    pub fn frame(bytes: &'a [u8]) -> Record<'a> {
        let kind = Kind::Frame;
        Record { kind, bytes }
    }
}

pub fn path_of(route: &Route) -> [u8; PATH_LEN] {
    let (path, mut out) = (Path::along(route), [0; PATH_LEN]);
    out[..16].copy_from_slice(&Gid::from(path.source).0);
    out[16..32].copy_from_slice(&Gid::from(path.destination).0);
    out[32..36].copy_from_slice(&path.flow_label.to_ne_bytes());
    out[36..38].copy_from_slice(&path.source_port.to_ne_bytes());
    out[38..41].copy_from_slice(&[path.traffic_class, path.priority, path.hop_limit]);
    out
}

/// The path and the packet in a record of that kind.
#[inline]
pub fn split_packet(record: &[u8]) -> Option<(Path, &[u8])> {
    let (path, packet) = record.split_first_chunk::<PATH_LEN>()?;
    let path = Path {
        source: Gid(*path.first_chunk()?).ip(),
        destination: Gid(*path[16..].first_chunk()?).ip(),
        flow_label: u32::from_ne_bytes(*path[32..].first_chunk()?) & 0xf_ffff,
        source_port: u16::from_ne_bytes(*path[36..].first_chunk()?),
        traffic_class: path[38],
        priority: path[39] & 7,
        hop_limit: path[40],
        icrc: Icrc::Good,
    };
    // No frame has addresses of two families.
    (path.source.is_ipv4() == path.destination.is_ipv4()).then_some((path, packet))
}
