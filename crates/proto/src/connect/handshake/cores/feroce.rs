//! FERoCE: 64-byte datagrams open and close a queue pair, and start the core's data generator.
//!
//! Either side may open. A core sends with the PSN that its peer has announced.

use std::net::Ipv4Addr;

use bytes::{Buf, BufMut};

use super::{
    Agreement, Buffer, Dialogue, Kind, Message, NewDialogue, Observer, Offer, Party, Step,
    copies_of,
};
use crate::connect::spec::{Fields, StreamSpec, parse_count, parse_name, parse_number, parse_size};
use crate::wire::{MAX_MESSAGE, Psn, Qpn, Transport};

pub const KIND: Kind = Kind {
    name: "feroce",
    title: "FERoCE",
    is_tcp: false,
    port: 0x4321,
    address_mask: u64::MAX,
    keys: &["ip", "psn", "len", "op", "size", "count", "gap"],
    host,
    recognises,
    observer: || Box::new(Replies),
};

const LEN: usize = 64;
/// The low four bits of the first byte: a valid request, and which.
const OPEN: u8 = 0x03;
const CLOSE: u8 = 0x09;
/// The high four: a reply, and its result.
const DONE: u8 = 0x30;
const NO_QP: u8 = 0x50;
/// The generator's WRITEs start within so many bytes of the base address.
const WRITE_SPAN: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Side {
    qpn: Qpn,
    psn: Psn,
    rkey: u32,
    va: u64,
    address: Ipv4Addr,
}

impl Side {
    fn at(address: Ipv4Addr) -> Side {
        Side {
            qpn: Qpn::default(),
            psn: Psn::default(),
            rkey: 0,
            va: 0,
            address,
        }
    }

    fn offered(offer: &Offer) -> Side {
        Side {
            qpn: offer.qpn,
            psn: offer.psn,
            rkey: offer.rkey,
            va: offer.va,
            address: offer.address,
        }
    }

    /// A core offers no memory, and a host does.
    fn is_core(&self) -> bool {
        (self.rkey, self.va, self.psn.value()) == (0, 0, 0)
    }

    fn party(&self, peer: &Side) -> Party {
        let (rkey, va, len) = (self.rkey, self.va, None);
        Party {
            address: self.address,
            qpn: Some(self.qpn),
            first_psn: (self.is_core() || self.psn == peer.psn).then_some(peer.psn),
            buffer: ((rkey, va) != (0, 0)).then_some(Buffer { rkey, va, len }),
        }
    }
}

/// The generator's flags, message length, message count, and cycles between messages.
type Generator = (u8, [u32; 3]);

#[derive(Clone, Copy, Debug)]
struct Datagram {
    flags: u8,
    /// Its sender, and then its receiver.
    sides: [Side; 2],
    reply_port: u16,
}

impl Datagram {
    fn parse(message: &Message<'_>) -> Option<Datagram> {
        let mut bytes = Some(message.bytes).filter(|bytes| bytes.len() == LEN)?;
        Some(Datagram {
            flags: bytes.get_u8(),
            sides: [(); 2].map(|()| Side {
                qpn: Qpn::new(bytes.get_u32()),
                psn: Psn::new(bytes.get_u32()),
                rkey: bytes.get_u32(),
                va: bytes.get_u64(),
                address: bytes.get_u32().into(),
            }),
            reply_port: bytes.get_u16(),
        })
    }

    fn bytes(&self, (flags, numbers): Generator) -> Vec<u8> {
        let mut bytes = vec![self.flags];
        for side in self.sides {
            bytes.put_u32(side.qpn.value());
            bytes.put_u32(side.psn.value());
            bytes.put_u32(side.rkey);
            bytes.put_u64(side.va);
            bytes.put_u32(side.address.into());
        }
        bytes.put_u16(self.reply_port);
        bytes.put_u8(flags);
        bytes.extend(numbers.into_iter().flat_map(u32::to_be_bytes));
        bytes
    }

    fn with_flags(self, flags: u8) -> Vec<u8> {
        Datagram { flags, ..self }.bytes(Generator::default())
    }
}

#[derive(Clone, Debug)]
struct Host {
    generator: Option<Generator>,
    len: u64,
    is_asking: bool,
    /// Our latest word on each open connection.
    open: Vec<Datagram>,
}

fn host(fields: &Fields) -> Result<NewDialogue, String> {
    let operations = [
        ("write", 0x0b),
        ("write-imm", 0x0f),
        ("send", 0x03),
        ("send-imm", 0x07),
        ("none", 0),
    ];
    let flags = fields.optional("op", |text| parse_name(text, "operations", &operations))?;
    let size = fields.optional("size", |text| match parse_count(text, MAX_MESSAGE)? {
        size if size % 4 == 0 => Ok(size),
        _ => Err("the core sends multiples of 4 bytes".to_owned()),
    })?;
    let count = fields.optional("count", |text| parse_count(text, u32::MAX.into()))?;
    let gap = fields.optional("gap", |text| parse_number(text, u32::MAX))?;
    let len = fields.optional("len", |text| parse_size(text, i64::MAX as u64))?;
    let (size, count) = (size.unwrap_or(4096), count.map_or(u32::MAX, |it| it as u32));
    let generator = (
        flags.unwrap_or(0x0b),
        [size as u32, count, gap.unwrap_or(0)],
    );
    let generator = Some(generator).filter(|(flags, _)| *flags != 0);
    Ok(copies_of(Host {
        generator,
        len: len.unwrap_or(generator.map_or(MAX_MESSAGE, |_| WRITE_SPAN + size)),
        is_asking: false,
        open: Vec::new(),
    }))
}

impl Host {
    fn connect(&mut self, ours: Datagram) -> Vec<Step> {
        let [own, core] = ours.sides;
        self.open.retain(|old| old.sides[1].qpn != core.qpn);
        self.open.push(ours);
        let connect = Step::Connect(Agreement {
            core: Party {
                first_psn: Some(own.psn),
                ..core.party(&own)
            },
            host: Party {
                buffer: Some(Buffer {
                    rkey: own.rkey,
                    va: own.va,
                    len: Some(self.len),
                }),
                ..own.party(&core)
            },
            transport: Transport::Rc,
            mtu: None,
            stream: Some(StreamSpec::MESSAGES),
        });
        let start = |it| Step::Repeat(KIND.port, Datagram { flags: 0, ..ours }.bytes(it));
        Vec::from_iter([connect].into_iter().chain(self.generator.map(start)))
    }
}

impl Dialogue for Host {
    fn begin(&mut self, core: Ipv4Addr, offer: &Offer) -> Vec<Step> {
        self.is_asking = true;
        let request = Datagram {
            flags: OPEN,
            sides: [Side::offered(offer), Side::at(core)],
            reply_port: offer.port,
        };
        vec![Step::Repeat(KIND.port, request.with_flags(OPEN))]
    }

    fn receive(&mut self, message: &Message<'_>, offer: &Offer) -> Vec<Step> {
        let Some(theirs) = Datagram::parse(message) else {
            return Vec::new();
        };
        let [core, own] = theirs.sides;
        let mut ours = Datagram {
            sides: [own, core],
            reply_port: offer.port,
            ..theirs
        };
        let reply =
            |ours: Datagram| Step::Send(theirs.reply_port, ours.with_flags(theirs.flags | DONE));
        let known = self.open.iter().position(|it| it.sides[1].qpn == core.qpn);
        match (theirs.flags & 0x0f, theirs.flags & 0xf0) {
            (OPEN, 0) if known.is_some() || self.open.len() < 256 => {
                // Either of our replies to a repeated request may be the one that counts.
                ours.sides[0] = known.map_or(Side::offered(offer), |it| self.open[it].sides[0]);
                let mut steps = self.connect(ours);
                steps.insert(1, reply(ours));
                steps
            }
            (CLOSE, 0) => {
                let closed = known.map(|index| self.open.remove(index).sides[0].qpn);
                Vec::from_iter(
                    closed
                        .map(Step::Disconnect)
                        .into_iter()
                        .chain([reply(ours)]),
                )
            }
            (OPEN, DONE) if std::mem::take(&mut self.is_asking) => {
                ours.sides[0] = Side::offered(offer);
                self.connect(ours)
            }
            // Each copy of our request has opened a queue pair, and the core has few.
            (OPEN, DONE) if known.is_none() => vec![Step::Send(KIND.port, ours.with_flags(CLOSE))],
            (_, NO_QP) if std::mem::take(&mut self.is_asking) => {
                vec![Step::Fail("it has no free QP; reset it".to_owned())]
            }
            (OPEN, result @ 1..) if std::mem::take(&mut self.is_asking) => {
                let why = format!("it refused to open a QP, with result {}", result >> 5);
                vec![Step::Fail(why)]
            }
            _ => Vec::new(),
        }
    }

    fn end(&mut self) -> Vec<Step> {
        let close = |ours: Datagram| Step::Send(KIND.port, ours.with_flags(CLOSE));
        self.open.drain(..).map(close).collect()
    }
}

/// A reply may come from any port and go to any, so only its contents tell.
fn recognises(message: &Message<'_>) -> bool {
    Datagram::parse(message).is_some_and(|Datagram { flags, sides, .. }| {
        flags & 0x0f == OPEN && sides[0].address == *message.from.ip()
    })
}

/// The reply to an open has the numbers of both sides.
#[derive(Debug)]
struct Replies;

impl Observer for Replies {
    fn observe(&mut self, message: &Message<'_>) -> Vec<Agreement> {
        let reply = Datagram::parse(message).filter(|it| it.flags == OPEN | DONE);
        Vec::from_iter(reply.map(|Datagram { mut sides, .. }| {
            sides.sort_by_key(|side| !side.is_core());
            Agreement {
                core: sides[0].party(&sides[1]),
                host: sides[1].party(&sides[0]),
                transport: Transport::Rc,
                mtu: None,
                stream: None,
            }
        }))
    }
}
