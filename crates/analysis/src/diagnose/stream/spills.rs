//! Short WRITEs that change the bytes beside them, as two READs of the same place show it.

use super::responder::blame_responder;
use super::{Admitted, Relation, Setting, Stream};
use crate::diagnose::findings::{Claim, Tally};
use crate::diagnose::judge::Judge;
use crate::rules::{Evidence, Rule, Severity};
use crate::wire::{Opcode, Operation, Packet, Reth};

/// How much of a READ is remembered.
const LEN: usize = 256;
/// Of a responder's memory.
const WIDEST_WORD: u64 = 64;

/// What the start of the newest READ's range must hold.
#[derive(Debug)]
pub struct Shadow {
    va: u64,
    rkey: u32,
    /// With each byte, the frame of a WRITE that ended or began in its word since.
    bytes: Vec<(u8, Option<u64>)>,
}

impl Shadow {
    fn store(&mut self, write: Reth, payload: &[u8], frame: u64) {
        let words = [
            write.va,
            write.va.wrapping_add(write.len.into()).wrapping_sub(1),
        ];
        for (index, byte) in (0..).zip(&mut self.bytes) {
            let va = self.va.wrapping_add(index);
            let offset = usize::try_from(va.wrapping_sub(write.va)).ok();
            match offset.and_then(|offset| payload.get(offset)) {
                Some(&new) => *byte = (new, None),
                None if words.iter().any(|it| it / WIDEST_WORD == va / WIDEST_WORD) => {
                    byte.1.get_or_insert(frame);
                }
                None => {}
            }
        }
    }

    /// Only if a WRITE's neighbours are all that differs: the peer's program may change any byte.
    fn spill(&self, read: &[u8]) -> Option<Claim> {
        let pairs = || (0..).zip(self.bytes.iter().zip(read));
        let mut wrong = pairs().filter(|(_, (known, held))| known.0 != **held);
        let (index, (&(expected, frame), held)) = wrong.next()?;
        let frame = frame.filter(|_| wrong.all(|(_, (known, _))| known.1.is_some()))?;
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
    #[inline]
    pub fn follow_memory(&mut self, packet: &Packet<'_>, admitted: &Admitted, judge: &Judge<'_>) {
        let Some(shadow) = &mut self.shadow else {
            return;
        };
        let is_plain = admitted.relation == Relation::Next
            && judge.leading.is_none()
            && packet.payload.len() == packet.payload_len;
        let reth = (packet.headers.reth).filter(|it| is_plain && it.rkey == shadow.rkey);
        match (packet.opcode(), reth) {
            (Opcode::READ_REQUEST, Some(_)) => {}
            (Opcode::WRITE_ONLY, Some(write)) => {
                shadow.store(write, packet.payload, judge.place.frame)
            }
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
        let known = self.shadow.take().filter(|it| it.va == va);
        is_sound.then_some(())?;
        if let Some(claim) = known.and_then(|known| known.spill(packet.payload)) {
            blame_responder(
                Rule::ResponderWriteSpills,
                judge.place,
                claim,
                setting,
                judge,
            );
        }
        let bytes = packet.payload.iter().take(LEN).map(|byte| (*byte, None));
        self.shadow = Some(Box::new(Shadow {
            va,
            rkey,
            bytes: bytes.collect(),
        }));
        None
    }
}
