//! Splits a frame in which segmentation offload has joined many datagrams.

use std::num::NonZeroUsize;

use super::{Content, Frame, Ip, ROCE_PORT, Start, Udp, ipv4_checksum};

fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The headers that the datagrams of a coalesced frame share.
#[derive(Debug)]
pub struct Coalesced {
    ip: Ip,
    udp: usize,
    segment_len: usize,
}

impl Coalesced {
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
        Some(Self {
            ip: parsed.ip?,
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
        let headers_len = self.udp + Udp::LEN;
        let count = (full_len - headers_len).div_ceil(self.segment_len);
        for number in 0..count {
            let start = number * self.segment_len;
            let end = full_len.min(start + headers_len + self.segment_len);
            if end > frame.len() {
                return count - number;
            }
            if let Some(previous) = start.checked_sub(self.segment_len) {
                frame.copy_within(previous..previous + headers_len, start);
            }
            self.mend(&mut frame[start..end], number as u16);
            deliver(&frame[start..end]);
        }
        0
    }

    fn mend(&self, segment: &mut [u8], number: u16) {
        put(segment, self.udp + 4, (segment.len() - self.udp) as u16);
        let ip_len = segment.len() - self.ip.offset;
        let header = &mut segment[self.ip.offset..self.udp];
        if self.ip.v4 {
            put(header, 2, ip_len as u16);
            put(header, 4, self.ip.id.wrapping_add(number));
            put(header, 10, ipv4_checksum(header));
        } else {
            put(header, 4, (ip_len - Ip::plain_header_len(false)) as u16);
        }
    }
}
