//! Tells by their ICRCs whether two transmissions of a request have the same payload.
//!
//! That costs nothing for a packet that is sent once, and needs no copy of the payload.

use crate::wire::{Ip, Roce, Udp, register};

/// A good ICRC, and the covered bytes that a retransmission may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seal {
    icrc: u32,
    /// From the IP header to the pad.
    covered: u16,
    is_v4: bool,
    /// In the order of [`Seal::offsets`].
    varying: [u8; 7],
}

impl Seal {
    /// `icrc` is given where it was cut from the frame.
    #[inline(always)]
    pub fn of(roce: &Roce<'_>, icrc: Option<u32>) -> Option<Seal> {
        let icrc = icrc.or_else(|| roce.icrc_on_wire())?;
        let (ip, udp) = (roce.ip.as_ref().filter(|ip| !ip.has_options())?, roce.udp?);
        let bth = roce.transport().first_chunk::<9>()?;
        let ([id_high, id_low], [port_high, port_low]) =
            (ip.id.to_be_bytes(), udp.source_port.to_be_bytes());
        let flags = u8::from(ip.dont_fragment) << 6;
        Some(Seal {
            icrc,
            covered: (roce.icrc_offset() - ip.offset).try_into().ok()?,
            is_v4: ip.v4,
            varying: [id_high, id_low, flags, port_high, port_low, bth[1], bth[8]],
        })
    }

    /// Of the IPv4 ID and flags, which never differ in IPv6; the source port; SE and AckReq.
    fn offsets(&self) -> [usize; 7] {
        let udp = Ip::plain_header_len(self.is_v4);
        let bth = udp + Udp::LEN;
        [4, 5, 6, udp, udp + 1, bth + 1, bth + 8]
    }

    /// A CRC is linear, so the headers' part of the difference can be computed and taken out.
    pub fn has_payload_of(&self, other: &Seal) -> bool {
        if self.varying == other.varying || self.covered != other.covered {
            return self.icrc == other.icrc;
        }
        let mut difference = vec![0; self.covered.into()];
        for (index, offset) in self.offsets().into_iter().enumerate() {
            difference[offset] = self.varying[index] ^ other.varying[index];
        }
        register::feed(0, &difference) == self.icrc ^ other.icrc
    }
}
