//! NVIDIA's Holoscan sensor bridge: the host writes its registers by UDP, one at a time.
//!
//! The bridge announces itself by BOOTP. Its PSN goes on from the last run, and is not agreed.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;

use bytes::Buf;

use super::{
    Agreement, Buffer, Dialogue, Kind, Message, NewDialogue, Observer, Offer, Party, Step,
    copies_of,
};
use crate::connect::spec::{Fields, Ring, StreamSpec, parse_count, parse_number, parse_size};
use crate::wire::{MAX_MESSAGE, Mtu, Qpn, Transport};

pub const KIND: Kind = Kind {
    name: "holoscan",
    title: "Holoscan",
    is_tcp: false,
    port: 12267,
    address_mask: (1 << 38) - 1,
    keys: &["ip", "size", "slots", "payload", "sensor", "port"],
    host,
    recognises: |message| writes_in(message).is_some(),
    observer: || Box::<Registers>::default(),
};

const CONTROL_PORT: u16 = 8192;
const BOOTP_PORT: u16 = 12268;
const DATA_SOURCE_PORT: u32 = 12288;
const WRITE: u8 = 0x04;
const WRITE_BLOCK: u8 = 0x09;
const REPLY: u8 = 0x80;
const WANTS_REPLY: u8 = 0x01;
/// The unit of strides and payloads, and the length of a frame's metadata.
const PAGE: u64 = 128;
/// Where the metadata says how many bytes the frame has.
const BYTES_WRITTEN: usize = 24;

/// The registers of one sensor, from [`sensor_base`].
const QPN: u32 = 0x00;
const RKEY: u32 = 0x04;
const VA_LOW: u32 = 0x08;
const VA_HIGH: u32 = 0x0c;
const STRIDE: u32 = 0x10;
const LAST_SLOT: u32 = 0x14;
const FRAME_LEN: u32 = 0x18;
/// Only firmware with another layout of the five before it has this one.
const OLD_BUFFER_MASK: u32 = 0x1c;
const MAC_LOW: u32 = 0x20;
const MAC_HIGH: u32 = 0x24;
const HOST_IP: u32 = 0x28;
const HOST_PORT: u32 = 0x2c;
/// The registers of one Ethernet port, from [`port_base`].
const PAYLOAD: u32 = 0x04;
const SOURCE_PORT: u32 = 0x08;
const SENSOR_MASK: u32 = 0x0c;
const SENSORS: u32 = 32;
const PORTS: u32 = 8;

fn sensor_base(sensor: u32) -> u32 {
    0x1000 + 0x40 * sensor
}

fn port_base(port: u32) -> u32 {
    0x0200_0300 + 0x1_0000 * port
}

fn bridge(address: Ipv4Addr) -> Party {
    Party {
        address,
        qpn: None,
        first_psn: None,
        buffer: None,
    }
}

#[derive(Clone, Debug)]
struct Host {
    size: u64,
    slots: u64,
    payload: u64,
    sensor: u32,
    port: u32,
    /// The writes that are not confirmed yet. `None` before the set-up.
    writes: Option<VecDeque<(u32, u32)>>,
    sequence: u16,
}

fn host(fields: &Fields) -> Result<NewDialogue, String> {
    let pages = |text: &str| match parse_size(text, 4096_u64)? {
        len @ 1.. if len % PAGE == 0 => Ok(len),
        _ => Err(format!("the bridge needs a multiple of {PAGE}")),
    };
    let va = fields.optional("va", |text| parse_size(text, u64::MAX))?;
    if va.is_some_and(|va| va % PAGE != 0) {
        return Err(format!("va: the bridge needs a multiple of {PAGE}"));
    }
    let size = fields.optional("size", |text| parse_count(text, MAX_MESSAGE))?;
    let number = |name, count| fields.optional(name, |text| parse_number(text, count - 1_u32));
    Ok(copies_of(Host {
        size: size.ok_or("size is missing: the length of the sensor's frames, in bytes")?,
        slots: (fields.optional("slots", |text| parse_count(text, 4096))?).unwrap_or(4),
        payload: fields.optional("payload", pages)?.unwrap_or(1408),
        sensor: number("sensor", SENSORS)?.unwrap_or(0),
        port: number("port", PORTS)?.unwrap_or(0),
        writes: None,
        sequence: 0,
    }))
}

impl Host {
    fn write(&mut self, flags: u8, (address, value): (u32, u32)) -> Vec<u8> {
        self.sequence = self.sequence.wrapping_add(1);
        let [high, low] = self.sequence.to_be_bytes();
        let head = [WRITE, flags, high, low, 0, 0];
        [&head[..], &address.to_be_bytes(), &value.to_be_bytes()].concat()
    }

    fn next_write(&mut self) -> Option<Step> {
        let write = *self.writes.as_ref()?.front()?;
        Some(Step::Repeat(CONTROL_PORT, self.write(WANTS_REPLY, write)))
    }
}

impl Dialogue for Host {
    fn begin(&mut self, core: Ipv4Addr, offer: &Offer) -> Vec<Step> {
        let stride = self.size.next_multiple_of(PAGE) + PAGE;
        let (sensor, port) = (sensor_base(self.sensor), port_base(self.port));
        let [a, b, mac_low @ ..] = offer.mac.0;
        self.writes = Some(VecDeque::from([
            (port + SENSOR_MASK, 0),
            (port + PAYLOAD, (self.payload / PAGE) as u32),
            (port + SOURCE_PORT, DATA_SOURCE_PORT),
            (sensor + FRAME_LEN, self.size as u32),
            (sensor + MAC_LOW, u32::from_be_bytes(mac_low)),
            (sensor + MAC_HIGH, u16::from_be_bytes([a, b]).into()),
            (sensor + HOST_IP, offer.address.into()),
            (sensor + HOST_PORT, offer.roce_port.into()),
            (sensor + QPN, offer.qpn.value()),
            (sensor + RKEY, offer.rkey),
            (sensor + VA_LOW, offer.va as u32),
            (sensor + VA_HIGH, (offer.va >> 32) as u32),
            (sensor + STRIDE, (stride / PAGE) as u32),
            (sensor + LAST_SLOT, self.slots as u32 - 1),
            (port + SENSOR_MASK, 1 << self.sensor),
        ]));
        let ring = Ring {
            size: self.size,
            stride,
            slots: Some(self.slots),
            va: Some(offer.va),
            len_in_metadata: Some(BYTES_WRITTEN),
        };
        let connect = Step::Connect(Agreement {
            core: bridge(core),
            host: offer.party(stride * self.slots),
            transport: Transport::Uc,
            mtu: Some(Mtu::Mtu4096),
            stream: Some(StreamSpec {
                ring: Some(ring),
                metadata: PAGE as usize,
                ..StreamSpec::FRAMES
            }),
        });
        Vec::from_iter([connect].into_iter().chain(self.next_write()))
    }

    fn receive(&mut self, message: &Message<'_>, offer: &Offer) -> Vec<Step> {
        let (from, sequence) = (message.from, self.sequence.to_be_bytes());
        match (&mut self.writes, from.port(), message.bytes) {
            (None, BOOTP_PORT, [1, ..]) => self.begin(*from.ip(), offer),
            (Some(writes), CONTROL_PORT, &[command, _, high, low, result, ..])
                if command == WRITE | REPLY && [high, low] == sequence =>
            {
                match (writes.pop_front(), result) {
                    (None, _) => Vec::new(),
                    (Some(_), 0) => vec![self.next_write().unwrap_or(Step::Done)],
                    (Some((address, _)), _) => {
                        writes.clear();
                        vec![Step::Fail(format!(
                            "it answered the write to register {address:#x} with error {result:#04x}"
                        ))]
                    }
                }
            }
            _ => Vec::new(),
        }
    }

    fn end(&mut self) -> Vec<Step> {
        let stop = self.write(0, (port_base(self.port) + SENSOR_MASK, 0));
        Vec::from_iter(self.writes.take().map(|_| Step::Send(CONTROL_PORT, stop)))
    }
}

/// Each address with its value.
fn writes_in<'a>(message: &Message<'a>) -> Option<impl Iterator<Item = (u32, u32)> + use<'a>> {
    let (&[command, _, _, _, 0, 0], rest) = message.bytes.split_first_chunk()? else {
        return None;
    };
    let pairs = rest.chunks_exact(8);
    let is_write = command == WRITE_BLOCK || command == WRITE && pairs.len() == 1;
    (is_write && message.to.port() == CONTROL_PORT)
        .then(|| pairs.map(|mut pair| (pair.get_u32(), pair.get_u32())))
}

/// What has been written to one bridge.
#[derive(Debug, Default)]
struct Registers(BTreeMap<u32, u32>);

impl Registers {
    fn agreement(&self, core: Ipv4Addr, sensor: u32) -> Option<Agreement> {
        let get = |register| self.0.get(&(sensor_base(sensor) + register)).copied();
        let buffer = || {
            let [low, high, stride, last] =
                [VA_LOW, VA_HIGH, STRIDE, LAST_SLOT].map(|it| get(it).map(u64::from));
            Some(Buffer {
                rkey: get(RKEY)?,
                va: high? << 32 | low?,
                len: Some(stride? * PAGE * ((last? & 0xfff) + 1)).filter(|len| *len > 0),
            })
        };
        let host = Party {
            address: get(HOST_IP)?.into(),
            // With a higher bit, the sensor sends IEEE 1722 and not RoCE.
            qpn: Some(Qpn::new(get(QPN).filter(|qpn| *qpn <= Qpn::MAX)?)),
            first_psn: None,
            buffer: buffer().filter(|_| get(OLD_BUFFER_MASK).is_none()),
        };
        Some(Agreement {
            core: bridge(core),
            host,
            transport: Transport::Uc,
            mtu: None,
            stream: None,
        })
    }
}

impl Observer for Registers {
    fn observe(&mut self, message: &Message<'_>) -> Vec<Agreement> {
        let mut agreements = Vec::new();
        for (address, value) in writes_in(message).into_iter().flatten() {
            if (sensor_base(0)..sensor_base(SENSORS)).contains(&address) {
                self.0.insert(address, value);
            } else if (0..PORTS).any(|port| address == port_base(port) + SENSOR_MASK) {
                let started = value & !self.0.insert(address, value).unwrap_or(0);
                let sensors = (0..SENSORS).filter(|sensor| started >> sensor & 1 == 1);
                agreements.extend(sensors.filter_map(|it| self.agreement(*message.to.ip(), it)));
            }
        }
        agreements
    }
}
