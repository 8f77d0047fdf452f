//! Frames in which segmentation offload joins many datagrams: how they split, and which can join.

use std::num::NonZeroUsize;

use etherparse::IpNumber;
use etherparse::checksum::Sum16BitWords;

use super::envelope::{checksum_of, put, sum_of};
use super::{Bth, Content, Frame, Gid, Ip, ROCE_PORT, Start, Udp};

impl Ip {
    /// The sum of the pseudo-header, which a host leaves in a UDP checksum for an offload to complete.
    pub fn partial_checksum(&self, udp_len: u16) -> u16 {
        // The ones before an IPv4 address in a GID add nothing to such a sum.
        let sum = Sum16BitWords::new()
            .add_16bytes(Gid::from(self.source).0)
            .add_16bytes(Gid::from(self.destination).0)
            .add_2bytes([0, IpNumber::UDP.0])
            .add_2bytes(udp_len.to_be_bytes());
        !sum.ones_complement().to_be()
    }
}

/// The headers that the datagrams of a coalesced frame share.
#[derive(Debug)]
pub struct Coalesced {
    ip: Ip,
    udp: usize,
    segment_len: usize,
    /// Of the words of an IPv4 header but its length, its ID and its checksum.
    ip_sum: u32,
}

impl Coalesced {
    /// Ethernet with two tags, IPv6 and UDP.
    pub const MAX_HEADERS_LEN: usize = 22 + 40 + Udp::LEN;

    pub fn parse(frame: &[u8], segment_len: NonZeroUsize) -> Option<Self> {
        Self::of(
            &Frame::parse(frame, Start::Ethernet, ROCE_PORT),
            segment_len,
        )
    }

    pub fn of(parsed: &Frame<'_>, segment_len: NonZeroUsize) -> Option<Self> {
        let udp = match parsed.content {
            Content::Roce(roce) => roce.udp?,
            Content::Udp(udp) => udp,
            _ => return None,
        };
        let ip = parsed.ip?;
        let header = &parsed.bytes[ip.offset..udp.offset];
        Some(Self {
            ip,
            ip_sum: [&header[..2], &header[6..10], &header[12..]]
                .map(sum_of)
                .iter()
                .sum(),
            udp: udp.offset,
            segment_len: segment_len.get(),
        })
    }

    /// Delivers each datagram as the frame that it would be on a wire, and returns how many of
    /// them are missing because `frame` is shorter than `full_len`.
    ///
    /// No payload is copied: the headers move along, over the end of the segment before.
    pub fn split(
        &self,
        frame: &mut [u8],
        full_len: usize,
        mut deliver: impl FnMut(&[u8]),
    ) -> usize {
        let headers_len = self.headers_len();
        let count = (full_len - headers_len).div_ceil(self.segment_len);
        // The checksum is that of the whole, and was never on a wire.
        put(frame, self.udp + 6, 0);
        for number in 0..count {
            let start = number * self.segment_len;
            let end = full_len.min(start + headers_len + self.segment_len);
            if end > frame.len() {
                return count - number;
            }
            if let Some(previous) = start.checked_sub(self.segment_len) {
                frame.copy_within(previous..previous + headers_len, start);
            }
            self.mend(&mut frame[start..end], end - start, number as u16);
            deliver(&frame[start..end]);
        }
        0
    }

    pub fn headers_len(&self) -> usize {
        self.udp + Udp::LEN
    }

    pub fn ip(&self) -> &Ip {
        &self.ip
    }

    /// The headers of a joined frame of `len` bytes. Its UDP checksum is the sum of the
    /// pseudo-header, which is what an offload starts from.
    pub fn write_joined_headers(&self, first: &[u8], len: usize, headers: &mut [u8]) {
        headers.copy_from_slice(&first[..self.headers_len()]);
        self.mend(headers, len, 0);
        put(
            headers,
            self.udp + 6,
            self.ip.partial_checksum((len - self.udp) as u16),
        );
    }

    /// Sets the lengths and the IP ID in the headers of a segment of `len` bytes.
    #[inline]
    fn mend(&self, segment: &mut [u8], len: usize, number: u16) {
        self.for_varying(len, number, |at, value| put(segment, at, value));
    }

    /// Gives the place and the value of each field that differs from segment to segment.
    #[inline(always)]
    fn for_varying(&self, len: usize, number: u16, mut field: impl FnMut(usize, u16)) {
        field(self.udp + 4, (len - self.udp) as u16);
        let (ip, ip_len) = (self.ip.offset, len - self.ip.offset);
        if self.ip.v4 {
            let (len, id) = (ip_len as u16, self.ip.id.wrapping_add(number));
            field(ip + 2, len);
            field(ip + 4, id);
            let sum = self.ip_sum + u32::from(len) + u32::from(id);
            field(ip + 10, checksum_of(sum));
        } else {
            field(ip + 4, (ip_len - Ip::plain_header_len(false)) as u16);
        }
    }
}

/// The longest headers and a BTH's QPN, in whole words.
type Head = [u8; (Coalesced::MAX_HEADERS_LEN + 8).next_multiple_of(8)];

/// Frames that could be joined, known by the first.
#[derive(Debug)]
pub struct Run {
    pub headers: Coalesced,
    first: Head,
    /// The bits of it that every other must have too.
    fixed: Head,
}

impl Run {
    /// `None` unless `first` has plain, right headers and a BTH.
    pub fn beginning_with(first: &[u8]) -> Option<Run> {
        let mut headers = Coalesced::parse(first, NonZeroUsize::MAX)?;
        let len = headers.headers_len();
        headers.segment_len = first.len().checked_sub(len)?;
        let is_plain = headers.udp - headers.ip.offset == Ip::plain_header_len(headers.ip.v4);
        if !is_plain || len > Coalesced::MAX_HEADERS_LEN {
            return None;
        }
        let mut fixed = [0; _];
        fixed[..len].fill(u8::MAX);
        headers.for_varying(first.len(), 0, |at, _| put(&mut fixed, at, 0));
        // A kernel filter sees only the first BTH, so all must be for one queue pair.
        fixed[len + 5..len + 8].fill(u8::MAX);
        let mut start = padded(first);
        put(&mut start, headers.udp + 6, 0);
        let run = Run {
            headers,
            first: start,
            fixed,
        };
        run.is_continued(0, first).then_some(run)
    }

    /// Whether splitting would give `frame` as the segment with this number, bar the UDP checksum.
    #[inline]
    pub fn is_continued(&self, number: u16, frame: &[u8]) -> bool {
        let len = self.headers.headers_len();
        if !(len + Bth::LEN..=len + self.headers.segment_len).contains(&frame.len()) {
            return false;
        }
        let odd_bits = |head: &Head| {
            let words = words(head).zip(words(&self.first)).zip(words(&self.fixed));
            words.fold(0, |odd, ((own, first), bits)| odd | (own ^ first) & bits)
        };
        let mut is_alike =
            (frame.first_chunk()).map_or_else(|| odd_bits(&padded(frame)), odd_bits) == 0;
        self.headers.for_varying(frame.len(), number, |at, value| {
            is_alike &= frame[at..at + 2] == value.to_be_bytes();
        });
        is_alike
    }
}

#[inline(always)]
fn words(head: &Head) -> impl Iterator<Item = u64> {
    head.as_chunks().0.iter().copied().map(u64::from_ne_bytes)
}

fn padded(frame: &[u8]) -> Head {
    let mut head: Head = [0; _];
    let len = frame.len().min(head.len());
    head[..len].copy_from_slice(&frame[..len]);
    head
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Envelope, Headers, Opcode, Psn, Qpn};

    #[test]
    fn a_run_takes_no_frame_with_other_headers_or_another_qpn() {
        for address in [[198, 18, 0, 1].into(), [0xfd; 16].into()] {
            let frame = |ip_id, len| {
                let headers = Headers::new(Opcode::WRITE_MIDDLE, Qpn::new(7), Psn::new(0));
                let mut envelope = Envelope::between(address, address);
                envelope.ip_id = ip_id;
                envelope.frame(&headers.with_payload(&vec![0; len]))
            };
            let run = Run::beginning_with(&frame(0xfffe, 256)).unwrap();
            let bth = run.headers.headers_len();
            assert!(!run.is_continued(3, &frame(1, 260)));
            for next in [frame(1, 256), frame(1, 0)] {
                assert!(run.is_continued(3, &next));
                for at in 0..next.len() {
                    let mut changed = next.clone();
                    changed[at] ^= 0x10;
                    let matters = at < bth || (bth + 5..bth + 8).contains(&at);
                    assert_eq!(run.is_continued(3, &changed), !matters, "byte {at}");
                }
            }
        }
    }
}
