//! Recognises a frame in which segmentation offload has joined several packets.

use std::num::NonZeroUsize;

use crate::wire::{Bth, Coalesced, Frame, Icrc, Ip, Mtu, Roce, Start, Udp, icrc};

/// The packets of such a frame, each as it was or will be on the wire.
#[derive(Debug)]
pub struct Segments {
    bytes: Vec<u8>,
    /// The length of each but the last.
    len: usize,
    icrcs: Vec<Option<Icrc>>,
}

impl Segments {
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], Option<Icrc>)> {
        self.bytes.chunks(self.len).zip(self.icrcs.iter().copied())
    }
}

/// Whether a frame that the capture has cut went through an offload. Its length then says nothing
/// of its first packet, and any number may follow that.
#[inline]
pub fn may_hide_packets(roce: &Roce<'_>) -> bool {
    let is_offloaded = |(ip, udp): (Ip, Udp)| udp.checksum == ip.partial_checksum(udp.len);
    roce.covered().is_none() && roce.ip.zip(roce.udp).is_some_and(is_offloaded)
}

/// `None` unless the first packet has a good ICRC.
pub fn split(frame: &Frame<'_>, roce: &Roce<'_>, start: Start) -> Option<Segments> {
    let (udp, bytes) = (roce.udp?, roce.transport());
    let first = Bth::parse(bytes)?;
    let shortest = first.opcode.headers_len() + icrc::LEN;
    let longest = shortest + Mtu::Mtu4096.bytes() as usize;
    // A BTH has the P_Key and the QPN in these bytes, around one that may change.
    let is_sibling = |len: &usize| {
        bytes
            .get(len + 2..len + 8)
            .is_some_and(|b| b[..2] == bytes[2..4] && b[3..] == bytes[5..8])
    };
    let len = (shortest..=longest.min(bytes.len()))
        .step_by(4)
        .find(is_sibling)?;
    let end = roce.offset + roce.len;
    let mut joined = frame.bytes.get(..end)?.to_vec();
    let run = Coalesced::of(frame, NonZeroUsize::new(len)?)?;
    let count = roce.len.div_ceil(len);
    let mut segments = Segments {
        bytes: Vec::with_capacity(end + count * run.headers_len()),
        len: run.headers_len() + len,
        icrcs: Vec::with_capacity(count),
    };
    run.split(&mut joined, end, |bytes| {
        let frame = Frame::parse(bytes, start, udp.destination_port);
        segments.icrcs.push(frame.roce().map(Roce::icrc));
        segments.bytes.extend_from_slice(bytes);
    });
    (segments.icrcs.first() == Some(&Some(Icrc::Good))).then_some(segments)
}
