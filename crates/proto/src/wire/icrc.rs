//! The invariant CRC: CRC-32 over a packet with the bits that routers change forced to one.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::register::{Rewind, feed};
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

impl Icrc {
    #[inline(always)]
    pub fn of(correct: u32, on_wire: u32) -> Icrc {
        match on_wire == correct {
            true => Icrc::Good,
            false => Icrc::Bad { on_wire, correct },
        }
    }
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
    /// In ascending order of offset.
    #[inline(always)]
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
#[inline]
pub fn compute(covered: &[u8], layout: Layout) -> u32 {
    match layout {
        _ if covered.len() < layout.bth_offset + Bth::LEN => {}
        Start::<true>::LAYOUT => return V4.compute(covered),
        Start::<false>::LAYOUT => return V6.compute(covered),
        _ => {}
    }
    !feed(u32::MAX, &input(covered, layout))
}

/// Those of IPv6.
const MOST_MASKS: usize = 9;

static V4: LazyLock<Start<true>> = LazyLock::new(Start::new);
static V6: LazyLock<Start<false>> = LazyLock::new(Start::new);

/// Gives a packet's ICRC in one pass over its bytes as they are. A CRC is linear, so setting a
/// variant bit has the same effect as a certain change of the initial value.
struct Start<const IPV4: bool> {
    after_prefix: u32,
    /// For each mask: the change for each value of its byte.
    changes: [[u32; 256]; MOST_MASKS],
}

impl<const IPV4: bool> Start<IPV4> {
    const LAYOUT: Layout = Layout {
        ipv4: IPV4,
        udp: true,
        bth_offset: Ip::plain_header_len(IPV4) + Udp::LEN,
    };

    fn new() -> Self {
        let changes = |mask: Mask| {
            let rewind = Rewind::over(mask.offset);
            let of_bit: [u32; 8] = std::array::from_fn(|bit| rewind.apply(1 << bit));
            std::array::from_fn(|byte| {
                let set = (0..8).filter(|bit| (mask.bits & !(byte as u8)) >> bit & 1 == 1);
                set.fold(0, |all, bit| all ^ of_bit[bit])
            })
        };
        let mut tables = Self::LAYOUT.masks().map(changes);
        Start {
            after_prefix: feed(u32::MAX, &PREFIX),
            changes: std::array::from_fn(|_| tables.next().unwrap_or([0; 256])),
        }
    }

    #[inline(always)]
    fn compute(&self, covered: &[u8]) -> u32 {
        let masks = Self::LAYOUT.masks().enumerate();
        let initial = masks.fold(self.after_prefix, |initial, (index, mask)| {
            initial ^ self.changes[index][usize::from(covered[mask.offset])]
        });
        !feed(initial, covered)
    }
}
