//! Short WRITEs that change the bytes beside them, as two READs of the same place show it.

use super::responder::blame_responder;
use super::{Setting, Stream};
use crate::diagnose::findings::{Claim, Tally};
use crate::diagnose::judge::Judge;
use crate::rules::{Evidence, Rule, Severity};
use crate::wire::{Opcode, Operation, Packet, Reth};

/// How much of a READ is remembered.
const LEN: usize = 256;
/// Of a responder's memory.
const WIDEST_WORD: u64 = 64;

/// What the start of the newest READ's range must hold.
#[derive(Debug, Default)]
pub struct Shadow {
    va: u64,
    rkey: u32,
    bytes: Vec<u8>,
    /// For each byte, the frame of a WRITE that ended or began in its word since. Empty until a
    /// WRITE comes.
    beside: Vec<Option<u64>>,
}

impl Shadow {
    pub fn has_writes(&self) -> bool {
        !self.beside.is_empty()
    }

    fn store(&mut self, write: Reth, payload: &[u8], frame: u64) {
        self.beside.resize(self.bytes.len(), None);
        let words = [
            write.va,
            write.va.wrapping_add(write.len.into()).wrapping_sub(1),
        ];
        for (index, (byte, beside)) in (0..).zip(self.bytes.iter_mut().zip(&mut self.beside)) {
            let va = self.va.wrapping_add(index);
            let offset = usize::try_from(va.wrapping_sub(write.va)).ok();
            match offset.and_then(|offset| payload.get(offset)) {
                Some(&new) => (*byte, *beside) = (new, None),
                None if words.iter().any(|it| it / WIDEST_WORD == va / WIDEST_WORD) => {
                    beside.get_or_insert(frame);
                }
                None => {}
            }
        }
    }

    /// Only if a WRITE's neighbours are all that differs: the peer's program may change any byte.
    fn spill(&self, read: &[u8]) -> Option<Claim> {
        let pairs = (0..).zip(self.bytes.iter().zip(&self.beside).zip(read));
        let mut wrong = pairs.filter(|(_, ((known, _), held))| known != held);
        let (index, ((expected, &frame), held)) = wrong.next()?;
        let frame = frame.filter(|_| wrong.all(|(_, ((_, beside), _))| beside.is_some()))?;
        let evidence = Evidence {
            subject: format!("the byte at {:#x}", self.va.wrapping_add(index)),
            expected: format!("{expected:#04x}"),
            actual: format!("{held:#04x}"),
        };
        let claim = Claim::new(
            Tally::Of("READ"),
            "found changed bytes beside those of a WRITE",
        )
        .severity(Severity::Warning)
        .evidence(evidence)
        .remark(format!("the WRITE is in frame {frame}"))
        .remark("or else the responder's program changed just those bytes");
        Some(claim)
    }
}

impl Stream {
    /// Anything but a READ or a plain WRITE Only, in order, leaves the memory unknown.
    /// `is_sound` says that it is the next request, and has no error.
    #[inline(always)]
    pub fn follow_memory(&mut self, packet: &Packet<'_>, is_sound: bool, frame: u64) {
        let Some(shadow) = &mut self.shadow else {
            return;
        };
        let is_plain = is_sound && packet.payload.len() == packet.payload_len;
        let reth = (packet.headers.reth).filter(|it| is_plain && it.rkey == shadow.rkey);
        match (packet.opcode(), reth) {
            (Opcode::READ_REQUEST, Some(_)) => {}
            (Opcode::WRITE_ONLY, Some(write)) => shadow.store(write, packet.payload, frame),
            _ => self.shadow = None,
        }
    }

    /// Takes the first response to a READ after which nothing has been sent.
    pub(super) fn compare_memory(
        &mut self,
        packet: &Packet<'_>,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) -> Option<()> {
        (packet.opcode().operation() == Operation::ReadResponse).then_some(())?;
        let newest = self.history.sent.back()?;
        (newest.is_read() && newest.psn() == packet.psn()).then_some(())?;
        let Reth { va, rkey, .. } = newest.target?;
        let is_sound = judge.leading.is_none() && self.can_judge_responder(setting);
        let known = self.shadow.take();
        let mut shadow = is_sound.then(|| known.unwrap_or_default())?;
        if shadow.va == va
            && let Some(claim) = shadow.spill(packet.payload)
        {
            blame_responder(
                Rule::ResponderWriteSpills,
                judge.place,
                claim,
                setting,
                judge,
            );
        }
        (shadow.va, shadow.rkey) = (va, rkey);
        packet.payload[..packet.payload.len().min(LEN)].clone_into(&mut shadow.bytes);
        shadow.beside.clear();
        self.shadow = Some(shadow);
        None
    }
}
