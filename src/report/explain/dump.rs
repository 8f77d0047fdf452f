//! The error completion that mlx5's library and driver dump in hex.

use super::{Answer, status};
use crate::wire::Qpn;

const REQUESTER_ERROR: u8 = 0xd;
const RESPONDER_ERROR: u8 = 0xe;

/// The last 16 of the completion's 64 bytes; the rest say nothing of an error.
#[derive(Clone, Copy, Debug)]
pub struct Completion([u8; 16]);

/// The last run of hex words, or of hex bytes, that ends as an error completion does.
pub fn find(line: &str) -> Option<Completion> {
    let words: Vec<_> = line.split_whitespace().collect();
    [8, 2].into_iter().find_map(|digits| {
        let is_hex =
            |word: &&str| word.len() == digits && word.bytes().all(|b| b.is_ascii_hexdigit());
        words.rsplit(|word| !is_hex(word)).find_map(|run| {
            let completion = Completion(*hex::decode(run.concat()).ok()?.last_chunk()?);
            let is_error = [REQUESTER_ERROR, RESPONDER_ERROR].contains(&completion.kind());
            (is_error && completion.syndrome() != 0).then_some(completion)
        })
    })
}

impl Completion {
    fn kind(self) -> u8 {
        self.0[15] >> 4
    }

    pub fn vendor_error(self) -> u8 {
        self.0[6]
    }

    pub fn syndrome(self) -> u8 {
        self.0[7]
    }

    pub fn answer(self) -> Answer {
        let [.., opcode, q2, q1, q0, index_high, index_low, _, _] = self.0;
        let qpn = Qpn::new(u32::from_be_bytes([0, q2, q1, q0]));
        let index = u16::from_be_bytes([index_high, index_low]);
        let meaning = match self.kind() {
            REQUESTER_ERROR => format!(
                "Request {index} of the send queue of QP {qpn} failed. Its opcode is {opcode:#04x} ({}).",
                opcode_name(opcode)
            ),
            _ => format!("Receive {index} of QP {qpn} failed."),
        };
        let (syndrome, vendor) = (self.syndrome(), self.vendor_error());
        let status =
            status::with_syndrome(syndrome.into()).unwrap_or(crate::rules::Status::General);
        Answer::new("mlx5 error completion", meaning)
            .line("syndrome", format!("{syndrome:#04x}, which is {status}"))
            .line("vendor", format!("error {vendor:#04x} ({vendor})"))
    }
}

/// These are the work queue's opcodes, not the wire's and not those of verbs.
fn opcode_name(opcode: u8) -> &'static str {
    match opcode {
        0x00 => "no operation",
        0x01 => "SEND with invalidate",
        0x08 => "RDMA WRITE",
        0x09 => "RDMA WRITE with immediate",
        0x0a => "SEND",
        0x0b => "SEND with immediate",
        0x10 => "RDMA READ",
        0x11 => "compare and swap",
        0x12 => "fetch and add",
        0x25 => "memory registration",
        _ => "not known here",
    }
}
