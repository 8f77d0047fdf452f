//! The caller's buffers, into which the engine builds packets.

use super::Route;
use crate::wire::{Bth, Headers};

/// Packets of one message that differ only in PSN and payload. Several are all Middle packets.
#[derive(Clone, Copy, Debug)]
pub struct Series {
    /// The first packet's, but with the last one's AckReq. No other has one.
    pub bth: Bth,
    pub count: u32,
}

impl Series {
    /// The BTH of the packet at this place in the series.
    #[inline]
    pub fn bth_at(&self, index: u32) -> Bth {
        Bth {
            psn: self.bth.psn + index,
            ack_req: self.bth.ack_req && index + 1 == self.count,
            ..self.bth
        }
    }

    /// Its first `most` packets.
    pub fn up_to(&self, most: u32) -> Series {
        let count = self.count.min(most);
        let ack_req = self.bth_at(count - 1).ack_req;
        let bth = Bth {
            ack_req,
            ..self.bth
        };
        Series { bth, count }
    }
}

/// Where the engine's packets go.
pub trait Outbox {
    fn has_room(&self) -> bool;

    /// Space for a packet of `len` bytes, from its BTH to its pad. [`Self::commit`] or
    /// [`Self::cancel`] follows.
    fn reserve(&mut self, route: &Route, len: usize) -> &mut [u8];

    /// The same for the payloads, back to back, of as many of these packets as it takes in one
    /// piece. Each has a BTH alone and `mtu` bytes. With `None` they are built one by one.
    fn reserve_series(&mut self, _: &Route, _: Series, _mtu: usize) -> Option<&mut [u8]> {
        None
    }

    fn commit(&mut self);

    fn cancel(&mut self);
}

impl dyn Outbox + '_ {
    /// Builds up to `count` packets of a [`Series`] that begins with `headers`, and returns how
    /// many. `fill` supplies the payload from an offset on. If it cannot for the first, none is built.
    #[inline]
    pub(super) fn send<E>(
        &mut self,
        route: &Route,
        (mut headers, count): (Headers, u32),
        payload_len: usize,
        mut fill: impl FnMut(u32, &mut [u8]) -> Result<(), E>,
    ) -> Result<u32, E> {
        let (bth, len) = (headers.bth, headers.packet_len(payload_len));
        let series = Series { bth, count };
        if count > 1
            && len == Bth::LEN + payload_len
            && let Some(payloads) = self.reserve_series(route, series, payload_len)
        {
            let taken = (payloads.len() / payload_len) as u32;
            let filled = fill(0, payloads);
            // After a failure, the packets before the bad bytes still leave.
            if self.finish(filled).is_ok() {
                return Ok(taken);
            }
        }
        let mut sent = 0;
        while sent == 0 || (sent < count && self.has_room()) {
            headers.bth = series.bth_at(sent);
            let payload = headers.write(payload_len, self.reserve(route, len));
            let filled = fill(sent * payload_len as u32, payload);
            match self.finish(filled) {
                Ok(()) => sent += 1,
                Err(error) if sent == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(sent)
    }

    #[inline]
    fn finish<E>(&mut self, filled: Result<(), E>) -> Result<(), E> {
        match filled {
            Ok(()) => self.commit(),
            Err(_) => self.cancel(),
        }
        filled
    }

    pub(super) fn send_headers(&mut self, route: &Route, headers: &Headers) {
        headers.write(0, self.reserve(route, headers.packet_len(0)));
        self.commit();
    }
}
