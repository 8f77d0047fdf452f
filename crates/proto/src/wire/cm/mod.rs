//! Connection management messages: the 256-byte datagrams that travel between queue pairs 1.

mod address;
mod attributes;
pub(super) mod layout;
mod messages;
mod reason;
#[cfg(test)]
mod tests;

use std::fmt;

pub use address::{BadIpHeader, IpHeader, PortSpace, ServiceId, flow_label};
pub use attributes::{Ece, QpAttributes, UnusableReq, qp_attributes};
pub use layout::{Private, TooMuchPrivateData};
pub use messages::{CommId, Drep, Dreq, Mra, Rej, Rep, Req, Rtu, SidrRep, SidrReq, Subject};
pub use reason::{RejectReason, SidrStatus};

use layout::{bytes, layout};

/// The Q_Key of every management datagram.
pub const MANAGEMENT_QKEY: u32 = 0x8001_0000;
/// The Q_Key of the UD queue pairs that RDMA-CM sets up.
pub const DATAGRAM_QKEY: u32 = 0x0123_4567;

pub(super) const HEADER_LEN: usize = 24;
/// The first bytes of every CM datagram.
const FIXED_BYTES: [(&str, u8); 4] = [
    ("base version", 1),
    ("management class", 7),
    ("class version", 2),
    ("method", 3),
];

layout! {
    Header {
        transaction: u64 = bytes(8, 8);
        attribute: u16 = bytes(16, 2);
        modifier: u32 = bytes(20, 4);
    }
}

/// A management datagram of the CM class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mad {
    pub transaction: u64,
    /// The attribute modifier. The vendor that defines these bits is in the message.
    pub ece_options: u32,
    pub message: Message,
}

/// Why bytes are not a CM management datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadMad {
    #[error("a management datagram has 256 bytes, and this one has {0}")]
    Length(usize),
    #[error("byte {offset} of the datagram, its {field}, is {actual:#04x}; CM has {expected:#04x}")]
    Header {
        field: &'static str,
        offset: usize,
        expected: u8,
        actual: u8,
    },
    #[error("attribute {0:#06x} is not a CM message that RoCE uses (0x0010 to 0x0018)")]
    Attribute(u16),
}

macro_rules! messages {
    ($($body:ident = $attribute:literal, $name:literal;)*) => {
        /// The body of a CM management datagram.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Message {
            $($body($body),)*
        }

        impl Message {
            pub const fn name(&self) -> &'static str {
                match self {
                    $(Message::$body(_) => $name,)*
                }
            }

            pub(super) fn fields(&self) -> Vec<layout::Listed> {
                match self {
                    $(Message::$body(message) => message.fields(),)*
                }
            }

            fn read(attribute: u16, body: &[u8]) -> Result<Message, BadMad> {
                match attribute {
                    $($attribute => Ok(Message::$body($body::read(body))),)*
                    _ => Err(BadMad::Attribute(attribute)),
                }
            }

            /// Returns the attribute ID.
            fn write(&self, body: &mut [u8]) -> u16 {
                match self {
                    $(Message::$body(message) => {
                        message.write(body);
                        $attribute
                    })*
                }
            }
        }

        $(impl From<$body> for Message {
            fn from(body: $body) -> Message {
                Message::$body(body)
            }
        })*
    };
}

messages! {
    Req = 0x10, "REQ";
    Mra = 0x11, "MRA";
    Rej = 0x12, "REJ";
    Rep = 0x13, "REP";
    Rtu = 0x14, "RTU";
    Dreq = 0x15, "DREQ";
    Drep = 0x16, "DREP";
    SidrReq = 0x17, "SIDR_REQ";
    SidrRep = 0x18, "SIDR_REP";
}

impl Mad {
    pub const LEN: usize = 256;

    pub fn new(transaction: u64, message: impl Into<Message>) -> Mad {
        Mad {
            transaction,
            ece_options: 0,
            message: message.into(),
        }
    }

    /// Reads the payload of a UD SEND to queue pair 1. Reserved bits are ignored.
    pub fn parse(payload: &[u8]) -> Result<Mad, BadMad> {
        if payload.len() != Self::LEN {
            return Err(BadMad::Length(payload.len()));
        }
        for (offset, (field, expected)) in FIXED_BYTES.into_iter().enumerate() {
            let actual = payload[offset];
            if actual != expected {
                return Err(BadMad::Header {
                    field,
                    offset,
                    expected,
                    actual,
                });
            }
        }
        let header = Header::read(payload);
        Ok(Mad {
            transaction: header.transaction,
            ece_options: header.modifier,
            message: Message::read(header.attribute, &payload[HEADER_LEN..])?,
        })
    }

    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let mut out = [0; Self::LEN];
        out[..FIXED_BYTES.len()].copy_from_slice(&FIXED_BYTES.map(|(_, value)| value));
        let header = Header {
            transaction: self.transaction,
            attribute: self.message.write(&mut out[HEADER_LEN..]),
            modifier: self.ece_options,
        };
        header.write(&mut out);
        out
    }
}

impl Message {
    /// The sender's ID for the connection, then the recipient's. Zero where the message has none.
    pub fn ids(&self) -> (CommId, CommId) {
        match self {
            Message::Req(m) => (m.local_id, CommId(0)),
            Message::Mra(m) => (m.local_id, m.remote_id),
            Message::Rej(m) => (m.local_id, m.remote_id),
            Message::Rep(m) => (m.local_id, m.remote_id),
            Message::Rtu(m) => (m.local_id, m.remote_id),
            Message::Dreq(m) => (m.local_id, m.remote_id),
            Message::Drep(m) => (m.local_id, m.remote_id),
            Message::SidrReq(m) => (m.request_id, CommId(0)),
            Message::SidrRep(m) => (CommId(0), m.request_id),
        }
    }
}

/// The name and the numbers that matter, on one line.
impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name();
        match self {
            Message::Req(m) => write!(
                f,
                "{name} {} qp={} psn={}",
                m.service, m.qpn, m.starting_psn
            ),
            Message::Rep(m) => write!(f, "{name} qp={} psn={}", m.qpn, m.starting_psn),
            Message::Rej(m) => m.reason.fmt(f),
            Message::Dreq(m) => write!(f, "{name} qp={}", m.remote_qpn),
            Message::SidrReq(m) => write!(f, "{name} {}", m.service),
            Message::SidrRep(m) => {
                write!(f, "{name} qp={} qkey={:#010x} {}", m.qpn, m.qkey, m.status)
            }
            Message::Mra(_) | Message::Rtu(_) | Message::Drep(_) => f.write_str(name),
        }
    }
}
