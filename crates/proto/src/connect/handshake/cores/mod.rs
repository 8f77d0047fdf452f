//! The set-up protocols of FPGA cores. Each is one file with a [`Kind`], which [`KINDS`] lists.
//!
//! A [`Dialogue`] plays the core's host, and an [`Observer`] reads a set-up between two others.
//! Both end in an [`Agreement`].

mod coyote;
mod feroce;
mod holoscan;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::str::FromStr;
use std::sync::Arc;

use crate::connect::spec::{
    Fields, StreamSpec, parse_address, parse_name, parse_number, parse_psn, parse_qpn, parse_size,
};
use crate::wire::{Content, Frame, Mac, Mtu, Psn, Qpn, Transport, Udp};

pub const KINDS: [&Kind; 3] = [&feroce::KIND, &holoscan::KIND, &coyote::KIND];

/// One core's set-up protocol.
#[derive(Debug)]
pub struct Kind {
    /// As `--handshake` and JSON have it.
    pub name: &'static str,
    /// As its authors write it.
    pub title: &'static str,
    /// It runs over TCP, and not over UDP.
    pub is_tcp: bool,
    /// Where a host waits for a core that speaks first.
    pub port: u16,
    /// The bits of a buffer's address that its registers hold.
    pub address_mask: u64,
    /// Its fields of `--handshake`, besides those that all have.
    keys: &'static [&'static str],
    host: fn(&Fields) -> Result<NewDialogue, String>,
    /// Whether a message belongs to this protocol.
    pub recognises: fn(&Message<'_>) -> bool,
    /// Makes one for the messages between two addresses.
    pub observer: fn() -> Box<dyn Observer>,
}

impl Kind {
    pub fn named(name: &str) -> Option<&'static Kind> {
        KINDS.into_iter().find(|kind| kind.name == name)
    }
}

impl PartialEq for Kind {
    fn eq(&self, other: &Kind) -> bool {
        self.name == other.name
    }
}

impl Eq for Kind {}

/// The payload of a datagram or a TCP segment.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
    pub bytes: &'a [u8],
}

impl<'a> Message<'a> {
    /// What a frame with IPv4 carries, as far as it was captured.
    pub fn in_frame(frame: &Frame<'a>) -> Option<Message<'a>> {
        let (from, to, bytes) = match frame.content {
            Content::Tcp(tcp) => (tcp.source_port, tcp.destination_port, tcp.payload),
            Content::Udp(udp) => {
                let end = frame.bytes.len().min(udp.offset + usize::from(udp.len));
                let bytes = frame.bytes.get(udp.offset + Udp::LEN..end)?;
                (udp.source_port, udp.destination_port, bytes)
            }
            _ => return None,
        };
        match (frame.ip?.source, frame.ip?.destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => Some(Message {
                from: SocketAddrV4::new(source, from),
                to: SocketAddrV4::new(destination, to),
                bytes,
            }),
            _ => None,
        }
    }
}

/// Memory that one side offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub rkey: u32,
    pub va: u64,
    pub len: Option<u64>,
}

/// One side of a connection. `None` is what the set-up does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Party {
    pub address: Ipv4Addr,
    pub qpn: Option<Qpn>,
    /// The first that it sends.
    pub first_psn: Option<Psn>,
    pub buffer: Option<Buffer>,
}

/// What a core and its host have agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agreement {
    pub core: Party,
    pub host: Party,
    pub transport: Transport,
    pub mtu: Option<Mtu>,
    /// How the core's data is divided.
    pub stream: Option<StreamSpec>,
}

/// What we offer for the next connection.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub address: Ipv4Addr,
    pub mac: Mac,
    /// Where we take replies.
    pub port: u16,
    pub roce_port: u16,
    pub qpn: Qpn,
    pub psn: Psn,
    pub rkey: u32,
    pub va: u64,
}

impl Offer {
    /// Our side, with a buffer of this length.
    fn party(&self, len: u64) -> Party {
        Party {
            address: self.address,
            qpn: Some(self.qpn),
            first_psn: None,
            buffer: Some(Buffer {
                rkey: self.rkey,
                va: self.va,
                len: Some(len),
            }),
        }
    }
}

/// What a [`Dialogue`] wants done. A message has the core's port, which TCP does not use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Send(u16, Vec<u8>),
    /// Send it until the next step other than [`Step::Send`], or until RoCE comes from the core.
    Repeat(u16, Vec<u8>),
    Connect(Agreement),
    /// The core has confirmed our last message.
    Done,
    /// The core has closed its connection to this queue pair of ours.
    Disconnect(Qpn),
    Fail(String),
}

/// The host's side of a set-up with one core.
pub trait Dialogue: Send + fmt::Debug {
    /// We know the core's address, and speak first.
    fn begin(&mut self, _core: Ipv4Addr, _offer: &Offer) -> Vec<Step> {
        Vec::new()
    }

    fn receive(&mut self, message: &Message<'_>, offer: &Offer) -> Vec<Step>;

    /// We are about to stop, and the core should too.
    fn end(&mut self) -> Vec<Step> {
        Vec::new()
    }
}

/// Reads the messages that [`Kind::recognises`] accepts.
pub trait Observer: Send + fmt::Debug {
    /// Returns the connections that this message completes.
    fn observe(&mut self, message: &Message<'_>) -> Vec<Agreement>;
}

type NewDialogue = Arc<dyn Fn() -> Box<dyn Dialogue> + Send + Sync>;

fn copies_of(dialogue: impl Dialogue + Clone + Sync + 'static) -> NewDialogue {
    Arc::new(move || Box::new(dialogue.clone()))
}

/// `--handshake KIND,key=value...`: the core whose host we are.
#[derive(Clone)]
pub struct HandshakeSpec {
    pub kind: &'static Kind,
    /// The core's address. Without it, the core speaks first.
    pub ip: Option<Ipv4Addr>,
    /// These four replace the numbers that we would pick.
    pub qpn: Option<Qpn>,
    pub psn: Option<Psn>,
    pub rkey: Option<u32>,
    pub va: Option<u64>,
    new_dialogue: NewDialogue,
}

impl HandshakeSpec {
    pub fn dialogue(&self) -> Box<dyn Dialogue> {
        (self.new_dialogue)()
    }
}

/// Where TCP clients connect: those of this core, or else perftest's.
pub fn tcp_port(spec: Option<&HandshakeSpec>) -> u16 {
    let kind = spec.map(|spec| spec.kind).filter(|kind| kind.is_tcp);
    kind.map_or(super::PORT, |kind| kind.port)
}

impl FromStr for HandshakeSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<HandshakeSpec, String> {
        let (name, rest) = text.split_once(',').unwrap_or((text, ""));
        let kind = parse_name(name, "handshakes", &KINDS.map(|kind| (kind.name, kind)))
            .map_err(|why| format!("unknown handshake '{}'; {why}", name.trim()))?;
        let fields = Fields::from_option(rest, &[kind.keys, &["qpn", "rkey", "va"]].concat())?;
        let ipv4 = |text: &str| match parse_address(text)? {
            IpAddr::V4(ip) if !(ip.is_unspecified() || ip.is_multicast() || ip.is_broadcast()) => {
                Ok(ip)
            }
            _ => Err(format!("not the IPv4 address of a {} core", kind.title)),
        };
        Ok(HandshakeSpec {
            kind,
            ip: fields.optional("ip", ipv4)?,
            qpn: fields.optional("qpn", parse_qpn)?,
            psn: fields.optional("psn", parse_psn)?,
            rkey: fields.optional("rkey", |text| parse_number(text, u32::MAX))?,
            va: fields.optional("va", |text| parse_size(text, i64::MAX as u64))?,
            new_dialogue: (kind.host)(&fields)?,
        })
    }
}

impl fmt::Debug for HandshakeSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HandshakeSpec")
            .field("kind", &self.kind.name)
            .field("ip", &self.ip)
            .finish_non_exhaustive()
    }
}
