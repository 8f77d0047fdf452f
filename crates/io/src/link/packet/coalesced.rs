//! The kernel's offloads: a stripped VLAN tag, and many datagrams joined in one frame.

use crate::link::MACS_LEN;
use crate::wire::{Udp, Vlan};
use std::num::NonZeroUsize;

/// The size of `struct virtio_net_hdr`, which stands before every frame on the socket.
pub const OFFLOAD_HEADER_LEN: usize = 10;
const NEEDS_CHECKSUM: u8 = 1;
const GSO_UDP_L4: u8 = 5;
const GSO_ECN: u8 = 0x80;

#[derive(Clone, Copy, Debug)]
pub struct Offloads {
    pub partial_checksum: bool,
    /// The payload of each UDP datagram but the last, if the frame holds several.
    pub segment_len: Option<NonZeroUsize>,
}

impl Offloads {
    pub fn before(bytes: &[u8], frame_start: usize) -> Self {
        let header = &bytes[frame_start - OFFLOAD_HEADER_LEN..frame_start];
        let segment_len = NonZeroUsize::new(u16::from_ne_bytes([header[4], header[5]]).into());
        Self {
            partial_checksum: header[0] & NEEDS_CHECKSUM != 0,
            segment_len: segment_len.filter(|_| header[1] & !GSO_ECN == GSO_UDP_L4),
        }
    }
}

/// Asks for no offload, and for the whole frame in one buffer. Otherwise the kernel takes pages
/// for a frame above 4 KiB, and sends it at half to two thirds of the rate.
pub fn single_header(frame_len: usize) -> [u8; OFFLOAD_HEADER_LEN] {
    let [first, second] = u16::try_from(frame_len).unwrap_or(0).to_ne_bytes();
    [0, 0, first, second, 0, 0, 0, 0, 0, 0]
}

/// Asks the kernel to split a frame after these headers, and to finish each UDP checksum.
pub fn segmentation_header(headers_len: usize, segment_len: usize) -> [u8; OFFLOAD_HEADER_LEN] {
    const CHECKSUM_OFFSET: usize = 6;
    let fields = [
        headers_len,
        segment_len,
        headers_len - Udp::LEN,
        CHECKSUM_OFFSET,
    ];
    let mut header = [NEEDS_CHECKSUM, GSO_UDP_L4, 0, 0, 0, 0, 0, 0, 0, 0];
    header[2..].copy_from_slice(
        fields
            .map(|field| (field as u16).to_ne_bytes())
            .as_flattened(),
    );
    header
}

/// Puts the tag back by moving the MACs into the offload header, and returns the frame's new start.
pub fn restore_tag(bytes: &mut [u8], frame_start: usize, tpid: u16, tci: u16) -> usize {
    let start = frame_start - Vlan::LEN;
    bytes.copy_within(frame_start..frame_start + MACS_LEN, start);
    let tag = u32::from(tpid) << 16 | u32::from(tci);
    bytes[start + MACS_LEN..][..Vlan::LEN].copy_from_slice(&tag.to_be_bytes());
    start
}
