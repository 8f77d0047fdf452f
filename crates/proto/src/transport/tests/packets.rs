//! The packets of a script: those that go in, and what is expected of those that come out.

use super::bench::{KEY, MTU, OWN, PEER, PEER_QPN, QKEY, QPN, VA};
use crate::transport::{Address, Path, Route};
use crate::wire::{
    Aeth, AtomicEth, Deth, Feth, Headers, Nak, Opcode as Op, Psn, Reth, RnrTimer, Syndrome,
    Transport,
};

/// Every byte of a payload, unless the script gives its own.
pub const FILL: u8 = 0xee;

#[derive(Clone, Debug)]
pub struct Wire {
    pub path: Path,
    pub headers: Headers,
    pub payload: Vec<u8>,
}

/// With AckReq on a last packet, and every extension pointing at the start of the region.
pub fn packet(opcode: Op, psn: u32, len: u32) -> Wire {
    let mut headers = Headers {
        deth: Some(Deth {
            qkey: QKEY,
            source_qpn: PEER_QPN,
        }),
        reth: Some(Reth {
            va: VA,
            rkey: KEY,
            len,
        }),
        atomic: Some(AtomicEth {
            va: VA,
            rkey: KEY,
            swap_or_add: 1,
            compare: 0,
        }),
        feth: Some(Feth {
            global: true,
            ..Feth::default()
        }),
        immediate: Some(0x1234_5678),
        ..Headers::new(opcode, QPN, Psn::new(psn))
    };
    headers.bth.ack_req = opcode.position().ends();
    let wire = Wire {
        path: Path::along(&Route::new(&Address::new(PEER, OWN), QPN, 0xc000)),
        headers,
        payload: vec![FILL; len as usize],
    };
    wire.syndrome(0x1f)
}

pub fn write_only(psn: u32) -> Wire {
    packet(Op::WRITE_ONLY, psn, 8)
}

pub fn write_first(psn: u32, whole_len: u32) -> Wire {
    packet(Op::WRITE_FIRST, psn, MTU).dma_len(whole_len)
}

pub fn send_only(psn: u32) -> Wire {
    packet(Op::SEND_ONLY, psn, 8)
}

pub fn read(psn: u32, len: u32) -> Wire {
    packet(Op::READ_REQUEST, psn, 0).dma_len(len)
}

pub fn fetch_add(psn: u32) -> Wire {
    packet(Op::FETCH_ADD, psn, 0)
}

pub fn ack(psn: u32) -> Wire {
    packet(Op::ACKNOWLEDGE, psn, 0)
}

pub fn nak(nak: Nak, psn: u32) -> Wire {
    ack(psn).syndrome(nak as u8)
}

pub fn rnr_nak(psn: u32) -> Wire {
    ack(psn).syndrome(Syndrome::Rnr(RnrTimer::USUAL).byte())
}

impl Wire {
    pub fn with(mut self, change: impl FnOnce(&mut Wire)) -> Wire {
        change(&mut self);
        self
    }

    pub fn on(self, transport: Transport) -> Wire {
        self.with(|wire| wire.headers.bth.opcode = wire.headers.bth.opcode.on(transport))
    }

    pub fn at(mut self, va: u64) -> Wire {
        self.headers.reth.as_mut().unwrap().va = va;
        self.headers.atomic.as_mut().unwrap().va = va;
        self
    }

    /// Sets the R_Key, or the key to invalidate.
    pub fn key(mut self, key: u32) -> Wire {
        self.headers.reth.as_mut().unwrap().rkey = key;
        self.headers.atomic.as_mut().unwrap().rkey = key;
        self.headers.invalidate = Some(key);
        self
    }

    pub fn dma_len(self, len: u32) -> Wire {
        self.with(|wire| wire.headers.reth.as_mut().unwrap().len = len)
    }

    pub fn ack_req(self, wanted: bool) -> Wire {
        self.with(|wire| wire.headers.bth.ack_req = wanted)
    }

    pub fn syndrome(self, byte: u8) -> Wire {
        let syndrome = Syndrome::from_byte(byte);
        self.with(|wire| wire.headers.aeth = Some(Aeth { syndrome, msn: 0 }))
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.headers.with_payload(&self.payload)
    }
}

/// As much of a packet as most scripts care about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Brief {
    opcode: Op,
    psn: Psn,
    refusal: Option<Syndrome>,
}

impl From<Wire> for Brief {
    fn from(Wire { headers, .. }: Wire) -> Brief {
        let syndrome = headers.aeth.map(|aeth| aeth.syndrome);
        Brief {
            opcode: headers.bth.opcode,
            psn: headers.bth.psn,
            refusal: syndrome.filter(|syndrome| !syndrome.is_ack()),
        }
    }
}

impl From<(Op, u32)> for Brief {
    fn from((opcode, psn): (Op, u32)) -> Brief {
        packet(opcode, psn, 0).into()
    }
}
