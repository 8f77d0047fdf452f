//! The invariant CRC: CRC-32 over a packet with the bits that routers change forced to one.

use std::sync::LazyLock;

use crc32fast::Hasher;

use serde::{Deserialize, Serialize};

use super::{Bth, Ip, Udp};

pub const LEN: usize = 4;
/// Takes the place of InfiniBand's local route header.
pub const PREFIX: [u8; 8] = [0xff; 8];

/// Whether a packet's ICRC is right. The numbers go on the wire low byte first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Icrc {
    Good,
    Bad {
        on_wire: u32,
        correct: u32,
    },
    /// Some of the bytes that it covers were not seen.
    Unchecked,
}

/// A field that may change in flight, and so goes into the CRC as ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    Tos,
    FlowLabel,
    Ttl,
    IpChecksum,
    UdpChecksum,
    BthCongestion,
}

/// Bits of one byte that belong to a variant field. Offsets count from the IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mask {
    pub field: Variant,
    pub offset: usize,
    pub bits: u8,
}

/// Where the headers lie, counted from the start of the IP header or the GRH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub ipv4: bool,
    /// False for RoCE v1.
    pub udp: bool,
    pub bth_offset: usize,
}

impl Layout {
    const fn plain(ipv4: bool) -> Layout {
        Layout {
            ipv4,
            udp: true,
            bth_offset: Ip::plain_header_len(ipv4) + Udp::LEN,
        }
    }

    /// In ascending order of offset.
    pub fn masks(self) -> impl Iterator<Item = Mask> {
        use Variant::*;
        let network: &[(Variant, usize, u8)] = if self.ipv4 {
            &[
                (Tos, 1, 0xff),
                (Ttl, 8, 0xff),
                (IpChecksum, 10, 0xff),
                (IpChecksum, 11, 0xff),
            ]
        } else {
            &[
                (Tos, 0, 0x0f),
                (Tos, 1, 0xf0),
                (FlowLabel, 1, 0x0f),
                (FlowLabel, 2, 0xff),
                (FlowLabel, 3, 0xff),
                (Ttl, 7, 0xff),
            ]
        };
        let bth = self.bth_offset;
        let transport = [
            (UdpChecksum, bth - 2, 0xff),
            (UdpChecksum, bth - 1, 0xff),
            (BthCongestion, bth + 4, 0xff),
        ];
        let transport = transport.into_iter().skip(if self.udp { 0 } else { 2 });
        network
            .iter()
            .copied()
            .chain(transport)
            .map(|(field, offset, bits)| Mask {
                field,
                offset,
                bits,
            })
    }

    /// Forces the variant bits to one in bytes that start at the IP header.
    fn apply(self, bytes: &mut [u8]) {
        self.masks().for_each(|mask| {
            if let Some(byte) = bytes.get_mut(mask.offset) {
                *byte |= mask.bits;
            }
        });
    }
}

/// The exact bytes that go into the CRC. `covered` runs from the IP header to the end of the pad.
pub fn input(covered: &[u8], layout: Layout) -> Vec<u8> {
    let mut bytes = [&PREFIX, covered].concat();
    layout.apply(&mut bytes[PREFIX.len()..]);
    bytes
}

/// The ICRC of `covered`, which runs from the IP header to the end of the pad.
pub fn compute(covered: &[u8], layout: Layout) -> u32 {
    // At most so much is copied to be masked.
    const HEAD: usize = 128;
    // crc32fast is fastest on a multiple of this, which a full payload is.
    const BLOCK: usize = 256;
    /// The state after the prefix, and the masks of plain IPv6 and IPv4 packets.
    static USUAL: LazyLock<(Hasher, [[u8; HEAD]; 2])> = LazyLock::new(|| {
        let mut after_prefix = Hasher::new();
        after_prefix.update(&PREFIX);
        let masks = [false, true].map(|ipv4| {
            let mut mask = [0; HEAD];
            Layout::plain(ipv4).apply(&mut mask);
            mask
        });
        (after_prefix, masks)
    });
    if layout != Layout::plain(layout.ipv4) {
        return crc32fast::hash(&input(covered, layout));
    }
    let (mut crc, mut head) = (USUAL.0.clone(), USUAL.1[usize::from(layout.ipv4)]);
    let mut mask =
        |start: &[u8]| (head.iter_mut().zip(start)).for_each(|(bits, byte)| *bits |= byte);
    let Some(start) = covered.first_chunk::<HEAD>() else {
        mask(covered);
        crc.update(&head[..covered.len()]);
        return crc.finalize();
    };
    mask(start);
    let len = match covered.len() % BLOCK {
        len if (layout.bth_offset + Bth::LEN..=HEAD).contains(&len) => len,
        _ => HEAD,
    };
    crc.update(&head[..len]);
    crc.update(&covered[len..]);
    crc.finalize()
}
