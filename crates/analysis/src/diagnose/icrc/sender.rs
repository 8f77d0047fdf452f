//! What the queue pairs of one sender share: they have one CRC logic, so it is searched for once.

use std::net::IpAddr;

use rustc_hash::FxHashMap;

use super::beat::History;
use super::theory::{Answer, Theory};
use crate::wire::Roce;

const MAX_SENDERS: usize = 1024;
const MAX_FOUND: usize = 8;
/// After so many wide searches that found nothing, further ones become ever rarer.
const FRUITLESS_SEARCHES: u64 = 24;
/// So many good packets after a bad one are remembered, for what they leave in a bus's lanes.
const REMEMBERED_AFTER_BAD: u32 = 256;

/// The senders of one input, by their address.
#[derive(Debug, Default)]
pub struct Senders {
    by_address: FxHashMap<IpAddr, Sender>,
    to_remember: u32,
}

impl Senders {
    fn of(&mut self, roce: &Roce<'_>) -> Option<&mut Sender> {
        let address = roce.ip?.source;
        if self.by_address.len() == MAX_SENDERS && !self.by_address.contains_key(&address) {
            self.by_address.clear();
        }
        Some(self.by_address.entry(address).or_default())
    }

    pub(super) fn of_bad(&mut self, roce: &Roce<'_>) -> Option<&mut Sender> {
        self.to_remember = REMEMBERED_AFTER_BAD;
        self.of(roce)
    }

    /// Whether a bad packet came not long ago.
    #[inline(always)]
    pub fn remember_all(&self) -> bool {
        self.to_remember > 0
    }

    pub(super) fn note_good(&mut self, frame: &[u8], roce: &Roce<'_>) {
        self.to_remember = self.to_remember.saturating_sub(1);
        if let Some(sender) = self.of(roce) {
            sender.findings.has_good = true;
            sender.remember(frame, roce);
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Sender {
    pub history: History,
    pub findings: Shared,
}

impl Sender {
    pub fn remember(&mut self, frame: &[u8], roce: &Roce<'_>) {
        self.history
            .push(&frame[..roce.icrc_offset().min(frame.len())]);
    }
}

/// What has been found and ruled out on any of a sender's queue pairs.
#[derive(Debug, Default)]
pub(super) struct Shared {
    /// The sender has shown that it can compute an ICRC.
    pub has_good: bool,
    /// Newest last.
    found: Vec<Answer>,
    fruitless: u64,
    asked: u64,
}

impl Shared {
    pub fn theories(&self) -> impl Iterator<Item = Theory> {
        self.found.iter().map(|answer| answer.theory)
    }

    pub fn has_proved(&self, theory: Theory) -> bool {
        (self.found.iter()).any(|answer| answer.theory == theory && !answer.possible)
    }

    pub fn add(&mut self, mut answer: Answer) {
        answer.possible &= !self.has_proved(answer.theory);
        self.found.retain(|known| known.theory != answer.theory);
        if self.found.len() == MAX_FOUND {
            self.found.remove(0);
        }
        self.found.push(answer);
    }

    pub fn allows_wide_search(&mut self) -> bool {
        self.asked += 1;
        self.fruitless < FRUITLESS_SEARCHES || self.asked.is_power_of_two()
    }

    pub fn note_fruitless_search(&mut self) {
        self.fruitless += 1;
    }
}
