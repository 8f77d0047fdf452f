//! What two rsockets tell each other.
//!
//! Each side has a receive ring, and a table that the peer fills by RDMA WRITE: first the two
//! halves of the peer's ring as they become free, and then the buffers that it has mapped with
//! `riomap`. Data is written into those halves. Each WRITE's immediate data says what it was.

pub const HELLO_LEN: usize = 40;
pub const SPAN_LEN: usize = 16;
/// An offset, and a span.
pub const MAPPING_LEN: usize = 8 + SPAN_LEN;
/// How many spans of the ring a table has.
pub const RING_SPANS: u32 = 2;

const VERSION: u8 = 1;
const IS_BIG_ENDIAN: u8 = 1;
const HAS_MAPPINGS: u8 = 2;

/// A range of the writer's peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub address: u64,
    pub key: u32,
    pub len: u32,
}

/// A table is in its owner's byte order, and the hello in network order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    is_big_endian: bool,
}

impl Order {
    pub const NATIVE: Order = Order {
        is_big_endian: cfg!(target_endian = "big"),
    };
    const NETWORK: Order = Order {
        is_big_endian: true,
    };

    /// Between this order and big-endian.
    fn turn<const N: usize>(self, mut bytes: [u8; N]) -> [u8; N] {
        if !self.is_big_endian {
            bytes.reverse();
        }
        bytes
    }

    fn field<const N: usize>(self, bytes: &[u8], at: usize) -> [u8; N] {
        self.turn(std::array::from_fn(|index| bytes[at + index]))
    }

    pub fn read_span(self, bytes: &[u8]) -> Span {
        Span {
            address: u64::from_be_bytes(self.field(bytes, 0)),
            key: u32::from_be_bytes(self.field(bytes, 8)),
            len: u32::from_be_bytes(self.field(bytes, 12)),
        }
    }

    pub fn span(self, span: Span) -> Vec<u8> {
        let [key, len] = [span.key, span.len].map(|word| self.turn(word.to_be_bytes()));
        [&self.turn(span.address.to_be_bytes())[..], &key, &len].concat()
    }

    pub fn read_mapping(self, bytes: &[u8]) -> (u64, Span) {
        let offset = u64::from_be_bytes(self.field(bytes, 0));
        (offset, self.read_span(&bytes[8..]))
    }

    pub fn mapping(self, offset: u64, span: Span) -> Vec<u8> {
        [&self.turn(offset.to_be_bytes())[..], &self.span(span)].concat()
    }
}

/// The private data of the REQ and of the REP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    pub order: Order,
    /// How many messages the peer may send at first.
    pub credits: u16,
    /// How many mappings the table has room for.
    pub mappings: u16,
    /// Its length counts the spans of the ring.
    pub table: Span,
    /// The first half of the ring.
    pub ring: Span,
}

/// The count of mappings travels in one byte: as it is up to 128, and above that in units of 256.
pub fn round_mappings(count: u32) -> u16 {
    match count {
        ..=128 => count as u16,
        _ => count.min(127 << 8).next_multiple_of(256) as u16,
    }
}

impl Hello {
    pub fn parse(private: &[u8]) -> Option<Hello> {
        let bytes: &[u8; HELLO_LEN] = private.first_chunk()?;
        let [VERSION, flags, high, low, _, _, _, mappings, ..] = *bytes else {
            return None;
        };
        let hello = Hello {
            order: Order {
                is_big_endian: flags & IS_BIG_ENDIAN != 0,
            },
            credits: u16::from_be_bytes([high, low]),
            mappings: match mappings {
                _ if flags & HAS_MAPPINGS == 0 => 0,
                ..=128 => mappings.into(),
                _ => u16::from(mappings - 128) << 8,
            },
            table: Order::NETWORK.read_span(&bytes[8..]),
            ring: Order::NETWORK.read_span(&bytes[24..]),
        };
        (hello.table.len > 0).then_some(hello)
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let flags = HAS_MAPPINGS | (IS_BIG_ENDIAN * u8::from(self.order.is_big_endian));
        let [high, low] = self.credits.to_be_bytes();
        let mappings = match self.mappings.to_be_bytes() {
            [0, count] => count,
            [units, _] => 128 + units,
        };
        let [table, ring] = [self.table, self.ring].map(|span| Order::NETWORK.span(span));
        [
            &[VERSION, flags, high, low, 0, 0, 0, mappings][..],
            &table,
            &ring,
        ]
        .concat()
    }
}

/// A WRITE's immediate data: three bits for the kind, and a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// So many more bytes are in the ring.
    Data(u32),
    /// The count of messages that the peer may now reach. The WRITE may also have put a span in its table.
    Credits(u16),
    /// This mapping in the table is new.
    Mapping(u16),
    /// The sender neither sends nor receives any more.
    Close,
    /// It sends no more.
    Shutdown,
}

impl Message {
    const KIND_SHIFT: u32 = 29;

    pub fn parse(immediate: u32) -> Option<Message> {
        let number = immediate & ((1 << Self::KIND_SHIFT) - 1);
        Some(match (immediate >> Self::KIND_SHIFT, number) {
            (0, _) => Message::Data(number),
            (4, _) => Message::Credits(number as u16),
            (6, _) => Message::Mapping(number as u16),
            (7, 0) => Message::Close,
            (7, 2) => Message::Shutdown,
            _ => return None,
        })
    }

    pub fn immediate(self) -> u32 {
        let (kind, number) = match self {
            Message::Data(len) => (0, len),
            Message::Credits(limit) => (4, limit.into()),
            Message::Mapping(index) => (6, index.into()),
            Message::Close => (7, 0),
            Message::Shutdown => (7, 2),
        };
        kind << Self::KIND_SHIFT | number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_survives_the_wire_with_any_count_of_mappings() {
        for (asked, granted) in [
            (0, 0),
            (128, 128),
            (129, 256),
            (1000, 1024),
            (1 << 20, 32512),
        ] {
            let span = |address| Span {
                address,
                key: 0x0102_0304,
                len: 2,
            };
            let hello = Hello {
                order: Order::NATIVE,
                credits: 384,
                mappings: round_mappings(asked),
                table: span(0x1000),
                ring: span(1 << 40),
            };
            let bytes = hello.to_bytes();
            assert_eq!(
                (hello.mappings, &bytes[16..20]),
                (granted, &[1, 2, 3, 4][..])
            );
            assert_eq!(Hello::parse(&bytes), Some(hello));
            assert_eq!(Hello::parse(&bytes[..HELLO_LEN - 1]), None);
        }
        assert_eq!(Hello::parse(&[0; 56]), None);
    }
}
