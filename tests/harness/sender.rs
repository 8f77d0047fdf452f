//! A model sender with switchable bugs.

use std::time::Duration;

use softroce_proto::wire::{Headers, Nak, Opcode, Packet, Psn, Qpn, Syndrome};

pub const FIRST_PSN: Psn = Psn::new(0xff_fff0);
pub const STEP: Duration = Duration::from_micros(10);
pub const TIMEOUT: Duration = Duration::from_millis(1);
const WINDOW: u32 = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bug {
    None,
    SkipsTheNakedPacket,
    NoTimer,
    OtherData,
    IgnoresNaks,
    IgnoresTheRnrTimer,
    HastyTimer,
    RetriesAfterFatal,
    WaitsForCredits,
    OneRetry,
    EndlessRetries,
    OneRetryTooMany,
    /// Its timer fires just as an RNR NAK or a fatal one is on the way, the first time. No bug.
    Crosses,
}

/// Streams SENDs of three packets with go-back-N. Packets count from 0.
#[derive(Default)]
pub struct Sender {
    pub oldest: u32,
    pub next: u32,
    pub sent: u32,
    pub retries: u32,
    pub progressed: Duration,
    pub paused_until: Duration,
    /// Its timer starts at one step and doubles, and its retries are a total time.
    pub is_adaptive: bool,
    pub timed_out_for: Duration,
    pub has_crossed_rnr: bool,
    /// A packet that was on its way before the latest NAK came.
    pub crossing: Option<Vec<u8>>,
}

impl Sender {
    pub fn packet(&mut self, bug: Bug) -> Vec<u8> {
        let place = self.next as usize % 3;
        let opcode = [Opcode::SEND_FIRST, Opcode::SEND_MIDDLE, Opcode::SEND_LAST][place];
        let mut headers = Headers::new(opcode, Qpn::new(0x11), FIRST_PSN + self.next);
        headers.bth.ack_req = place == 2;
        let byte = if bug == Bug::OtherData {
            self.sent
        } else {
            self.next
        };
        (self.next, self.sent) = (self.next + 1, self.sent + 1);
        headers.with_payload(&[byte as u8; 256])
    }

    pub fn hear(&mut self, bug: Bug, now: Duration, answer: &[u8]) {
        let packet = Packet::parse(answer).unwrap();
        let index = packet.psn().since(FIRST_PSN);
        let Some(aeth) = packet.headers.aeth.filter(|_| index >= self.oldest) else {
            return;
        };
        let covered = index + u32::from(aeth.syndrome.is_ack());
        if covered > self.oldest {
            (self.retries, self.timed_out_for) = (0, Duration::ZERO);
        }
        (self.oldest, self.progressed, self.next) = (covered, now, self.next.max(covered));
        let crosses = match aeth.syndrome {
            Syndrome::Rnr(_) => !std::mem::replace(&mut self.has_crossed_rnr, true),
            syndrome => syndrome == Syndrome::Nak(Nak::RemoteAccess),
        };
        if crosses && bug == Bug::Crosses {
            self.next = index;
            self.crossing = Some(self.packet(bug));
        }
        match (aeth.syndrome, bug) {
            (Syndrome::Ack(credits), Bug::WaitsForCredits) if credits.count() == Some(0) => {
                self.paused_until = Duration::MAX;
            }
            (Syndrome::Ack(_), _) | (Syndrome::Nak(Nak::Sequence), Bug::IgnoresNaks) => {}
            (Syndrome::Nak(Nak::Sequence), Bug::SkipsTheNakedPacket) => self.next = index + 1,
            (Syndrome::Nak(Nak::Sequence), _) => {
                (self.next, self.retries) = (index, self.retries + 1)
            }
            (Syndrome::Rnr(_), Bug::IgnoresTheRnrTimer)
            | (Syndrome::Nak(_), Bug::RetriesAfterFatal) => self.next = index,
            (Syndrome::Rnr(timer), _) => {
                (self.next, self.paused_until) = (index, now + timer.duration())
            }
            _ => self.paused_until = Duration::MAX,
        }
    }

    pub fn turn(&mut self, bug: Bug, now: Duration) -> Option<Vec<u8>> {
        if now < self.paused_until {
            self.progressed = now;
            return self.crossing.take();
        }
        let timeout = match bug {
            Bug::HastyTimer => TIMEOUT / 5,
            _ if self.is_adaptive => (2 * STEP + self.timed_out_for).min(TIMEOUT),
            _ => TIMEOUT,
        };
        if now >= self.progressed + timeout && bug != Bug::NoTimer {
            let allowed = match bug {
                Bug::OneRetry => 1,
                Bug::OneRetryTooMany => 4,
                Bug::EndlessRetries => u32::MAX,
                _ => 3,
            };
            self.timed_out_for += timeout;
            let is_spent = match self.is_adaptive {
                true => self.timed_out_for >= TIMEOUT * allowed,
                false => self.retries >= allowed,
            };
            if is_spent {
                self.paused_until = Duration::MAX;
                return None;
            }
            (self.next, self.progressed, self.retries) = (self.oldest, now, self.retries + 1);
        }
        (self.next < self.oldest + WINDOW).then(|| self.packet(bug))
    }
}
