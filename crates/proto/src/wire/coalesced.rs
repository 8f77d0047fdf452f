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

    /// The run of segments that `first` could begin: it has plain, right headers and a BTH.
    pub fn beginning_with(first: &[u8]) -> Option<Self> {
        let mut run = Self::parse(first, NonZeroUsize::MAX)?;
        run.segment_len = first.len().checked_sub(run.headers_len())?;
        let is_plain = run.udp - run.ip.offset == Ip::plain_header_len(run.ip.v4)
            && run.headers_len() <= Self::MAX_HEADERS_LEN;
        (is_plain && run.is_continued(first, 0, first)).then_some(run)
    }

    /// Whether splitting would give `frame` as the segment with this number, bar the UDP checksum.
    /// It must be for the same queue pair, since a kernel filter sees only the first BTH.
    pub fn is_continued(&self, first: &[u8], number: u16, frame: &[u8]) -> bool {
        let len = self.headers_len();
        if !(len + Bth::LEN..=first.len()).contains(&frame.len()) {
            return false;
        }
        let mut headers = [0; Self::MAX_HEADERS_LEN];
        headers[..len].copy_from_slice(&first[..len]);
        self.mend(&mut headers, frame.len(), number);
        put(&mut headers, self.udp + 6, 0);
        let qpn = len + 5..len + 8;
        headers[..len] == frame[..len] && first[qpn.clone()] == frame[qpn]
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
        put(segment, self.udp + 4, (len - self.udp) as u16);
        let ip_len = len - self.ip.offset;
        let header = &mut segment[self.ip.offset..self.udp];
        if self.ip.v4 {
            let (len, id) = (ip_len as u16, self.ip.id.wrapping_add(number));
            put(header, 2, len);
            put(header, 4, id);
            put(
                header,
                10,
                checksum_of(self.ip_sum + u32::from(len) + u32::from(id)),
            );
        } else {
            put(header, 4, (ip_len - Ip::plain_header_len(false)) as u16);
        }
    }
}
