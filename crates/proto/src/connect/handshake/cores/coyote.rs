//! Coyote: the FPGA's own host connects by TCP, and each side sends one C structure, little-endian.
//!
//! After that the client sends four bytes at each barrier, and waits for four.

use std::net::{Ipv4Addr, SocketAddrV4};

use bytes::{Buf, BufMut};

use super::{
    Agreement, Buffer, Dialogue, Kind, Message, NewDialogue, Observer, Offer, Party, Step,
    copies_of,
};
use crate::connect::spec::{Fields, parse_count};
use crate::wire::{Psn, Qpn, Transport};

pub const KIND: Kind = Kind {
    name: "coyote",
    title: "Coyote",
    is_tcp: true,
    port: 18488,
    address_mask: (1 << 48) - 1,
    keys: &["len"],
    host,
    recognises: |message| Record::parse(message.bytes).is_some(),
    observer: || Box::<Exchanges>::default(),
};

/// The width of the buffer's length, which has grown, and the structure's length with it.
const FORMS: [(usize, usize); 2] = [(4, 64), (8, 72)];
const LEN_OFFSET: usize = 24;
const BARRIER_LEN: usize = 4;

#[derive(Clone, Copy, Debug)]
struct Record {
    party: Party,
    form: (usize, usize),
}

/// The address four times, in hex. Only its place tells the two forms apart.
fn gid(address: Ipv4Addr) -> String {
    format!("{:08x}", address.to_bits()).repeat(4)
}

impl Record {
    fn parse(whole: &[u8]) -> Option<Record> {
        let mut bytes = Some(whole).filter(|bytes| bytes.len() >= FORMS[0].1)?;
        let address = Ipv4Addr::from_bits(bytes.get_u32_le());
        let form = FORMS.into_iter().find(|(width, len)| {
            let text = &whole[LEN_OFFSET + width..];
            whole.len() >= *len && text[32] == 0 && text.starts_with(gid(address).as_bytes())
        })?;
        let party = Party {
            address,
            qpn: Some(Qpn::new(bytes.get_u32_le())),
            first_psn: Some(Psn::new(bytes.get_u32_le())),
            buffer: Some(Buffer {
                rkey: bytes.get_u32_le(),
                va: bytes.get_u64_le(),
                len: Some(bytes.get_uint_le(form.0)).filter(|len| *len > 0),
            }),
        };
        Some(Record { party, form })
    }
}

fn agreement(core: Party, host: Party) -> Agreement {
    Agreement {
        core,
        host,
        transport: Transport::Rc,
        mtu: None,
        stream: None,
    }
}

#[derive(Clone, Debug, Default)]
struct Host {
    len: Option<u64>,
    unread: Vec<u8>,
    is_connected: bool,
}

fn host(fields: &Fields) -> Result<NewDialogue, String> {
    Ok(copies_of(Host {
        len: fields.optional("len", |text| parse_count(text, u32::MAX.into()))?,
        ..Host::default()
    }))
}

impl Host {
    /// We announce the client's own PSN, so it does not matter which of the two its core uses.
    fn accept(&self, Record { party, form }: Record, offer: &Offer) -> [Step; 2] {
        let len = self.len.or(party.buffer.and_then(|buffer| buffer.len));
        let len = len.unwrap_or(u32::MAX.into()).min(i64::MAX as u64);
        let psn = party.first_psn.unwrap_or_default();
        let numbers = [
            offer.address.into(),
            offer.qpn.value(),
            psn.value(),
            offer.rkey,
        ];
        let mut reply = Vec::from_iter(numbers.into_iter().flat_map(u32::to_le_bytes));
        reply.put_u64_le(offer.va);
        reply.put_uint_le(len, form.0);
        reply.extend(gid(offer.address).bytes());
        reply.resize(form.1, 0);
        [
            Step::Connect(agreement(party, offer.party(len))),
            Step::Send(0, reply),
        ]
    }
}

impl Dialogue for Host {
    fn receive(&mut self, message: &Message<'_>, offer: &Offer) -> Vec<Step> {
        self.unread.extend(message.bytes);
        let mut steps = Vec::new();
        if !self.is_connected {
            match Record::parse(&self.unread) {
                Some(record) => {
                    steps.extend(self.accept(record, offer));
                    self.unread.drain(..record.form.1);
                    self.is_connected = true;
                }
                None if self.unread.len() < FORMS[1].1 => return steps,
                None => return vec![Step::Fail("its first message is not an ibvQ".to_owned())],
            }
        }
        let barriers = self.unread.len() / BARRIER_LEN * BARRIER_LEN;
        self.unread.drain(..barriers);
        steps.extend((barriers > 0).then(|| Step::Send(0, vec![0; barriers])));
        steps
    }
}

/// The clients that have spoken and have no reply yet.
#[derive(Debug, Default)]
struct Exchanges(Vec<(SocketAddrV4, Party)>);

impl Observer for Exchanges {
    fn observe(&mut self, message: &Message<'_>) -> Vec<Agreement> {
        let Some(Record { party, .. }) = Record::parse(message.bytes) else {
            return Vec::new();
        };
        let Some(index) = self.0.iter().position(|(client, _)| *client == message.to) else {
            self.0.retain(|(client, _)| *client != message.from);
            self.0.insert(0, (message.from, party));
            self.0.truncate(64);
            return Vec::new();
        };
        let mut parties = [self.0.remove(index).1, party];
        if parties[0].first_psn != parties[1].first_psn {
            parties.iter_mut().for_each(|party| party.first_psn = None);
        }
        vec![agreement(parties[0], parties[1])]
    }
}
