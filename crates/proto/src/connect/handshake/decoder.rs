//! Cuts what one side sends into messages. The tools have no framing, and the order of their
//! later messages depends on options that they do not announce, so these are recognised by content.

use std::collections::VecDeque;

use bytes::{Buf, BytesMut};

use super::options::Negotiation;
use super::perftest::{Report, Version, parse_mtu};
use super::record::{BinaryForm, QpRecord, TextForm};
use super::{Carrier, Error, Flaw, Side};
use crate::wire::Mtu;

pub const DONE: &[u8] = b"done\0";
const MAX_UNREAD: usize = 1 << 20;
const PIECE_LEN: usize = 8;

/// One decoded message of a handshake.
#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Version(Version),
    PageSize(u32),
    CacheLine(u32),
    Mtu(Mtu),
    Negotiation(Negotiation),
    /// The last eight bytes of a long NEG, if they came after a pause.
    NegotiationTail,
    /// With its form, if that was binary.
    Record(QpRecord, Option<BinaryForm>),
    /// The fifth piece completes the report.
    ReportPiece(usize, Option<Report>),
    Pingpong(QpRecord),
    Done,
}

impl Message {
    pub const fn kind(&self) -> Kind {
        match self {
            Message::Version(_) => Kind::Version,
            Message::PageSize(_) => Kind::PageSize,
            Message::CacheLine(_) => Kind::CacheLine,
            Message::Mtu(_) => Kind::Mtu,
            Message::Negotiation(_) => Kind::Negotiation,
            Message::NegotiationTail => Kind::NegotiationTail,
            Message::Record(..) => Kind::Record,
            Message::ReportPiece(..) => Kind::ReportPiece,
            Message::Pingpong(_) => Kind::Pingpong,
            Message::Done => Kind::Done,
        }
    }
}

/// The type of a [`Message`], without its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Version,
    PageSize,
    CacheLine,
    Mtu,
    Negotiation,
    NegotiationTail,
    Record,
    ReportPiece,
    Pingpong,
    Done,
}

impl Kind {
    pub const fn name(self) -> &'static str {
        match self {
            Kind::Version => "perftest's version",
            Kind::PageSize => "perftest's page size",
            Kind::CacheLine => "perftest's cache line size",
            Kind::Mtu => "perftest's MTU",
            Kind::Negotiation | Kind::NegotiationTail => "perftest's options",
            Kind::Record => "perftest's QP record",
            Kind::ReportPiece => "perftest's report",
            Kind::Pingpong => "a pingpong QP record",
            Kind::Done => "the closing \"done\"",
        }
    }

    /// In a TCP stream.
    const fn len(self) -> usize {
        match self {
            Kind::Version => Version::LEN,
            Kind::PageSize | Kind::CacheLine => 4,
            Kind::Mtu => 2,
            Kind::Negotiation => Negotiation::SHORT,
            Kind::NegotiationTail | Kind::ReportPiece => PIECE_LEN,
            Kind::Record => TextForm::Perftest.len(),
            Kind::Pingpong => TextForm::Pingpong.len(),
            Kind::Done => DONE.len(),
        }
    }
}

/// Splits the bytes that one side sends into [`Message`]s.
#[derive(Clone, Debug)]
pub struct Decoder {
    sender: Side,
    carrier: Carrier,
    unread: BytesMut,
    /// The lengths of the SENDs in `unread`.
    sends: VecDeque<usize>,
    flooded: bool,
    last: Option<Kind>,
    count: u64,
    /// Of the report in progress.
    pieces: Vec<u64>,
}

impl Decoder {
    /// For a side whose `last` message has already gone by.
    pub fn new(sender: Side, carrier: Carrier, last: Option<Kind>) -> Decoder {
        Decoder {
            sender,
            carrier,
            unread: BytesMut::new(),
            sends: VecDeque::new(),
            flooded: false,
            last,
            count: 0,
            pieces: Vec::new(),
        }
    }

    /// Any piece of the stream, or one whole SEND.
    pub fn push(&mut self, bytes: &[u8]) {
        self.flooded |= self.unread.len() + self.sends.len() + bytes.len() > MAX_UNREAD;
        if !self.flooded {
            self.unread.extend_from_slice(bytes);
            if self.carrier == Carrier::Sends {
                self.sends.push_back(bytes.len());
            }
        }
    }

    /// What must come next, for a message about a peer that stalls or leaves.
    pub fn awaited(&self) -> String {
        let (kind, number) = (self.next_kind(&self.unread), self.count + 1);
        let name = kind.name();
        match (self.carrier, self.unread.len()) {
            (Carrier::Tcp, got @ 1..) => {
                let len = self.stream_len(kind);
                format!("the rest of message {number} ({name}): {got} of {len} bytes have come")
            }
            _ => format!("message {number} ({name})"),
        }
    }

    pub fn closed(&self) -> Error {
        Error::Closed {
            sender: self.sender,
            awaited: self.awaited(),
        }
    }

    /// How many whole messages have come.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The value of the report piece that came last.
    pub fn last_piece(&self) -> u64 {
        self.pieces.last().copied().unwrap_or(0)
    }

    pub fn unread(&self) -> &[u8] {
        &self.unread
    }

    pub fn next_message(&mut self) -> Result<Option<Message>, Error> {
        if self.flooded {
            return Err(Error::Flood(self.sender));
        }
        let (kind, len, parsed) = match (self.carrier, self.sends.front()) {
            (Carrier::Sends, None) => return Ok(None),
            (Carrier::Sends, Some(&len)) => {
                let kind = self.next_kind(&self.unread[..len]);
                (kind, len, self.parse_send(kind, &self.unread[..len]))
            }
            (Carrier::Tcp, _) => {
                let kind = self.next_kind(&self.unread);
                let len = self.stream_len(kind);
                (kind, len, self.parse(kind, len, &self.unread))
            }
        };
        let message = parsed.map_err(|flaw| Error::Malformed {
            sender: self.sender,
            number: self.count + 1,
            name: kind.name(),
            flaw,
        })?;
        if message.is_some() {
            self.consume(kind, len);
        }
        Ok(message)
    }

    fn consume(&mut self, kind: Kind, len: usize) {
        match kind {
            Kind::ReportPiece => self.pieces.push((&self.unread[..]).get_u64()),
            _ => self.pieces.clear(),
        }
        self.unread.advance(len);
        self.sends.pop_front();
        self.count += u64::from(kind != Kind::NegotiationTail);
        self.last = Some(match len {
            Negotiation::LONG => Kind::NegotiationTail,
            _ => kind,
        });
    }

    /// The best guess from what has come. It is certain by the time that much has come.
    fn next_kind(&self, bytes: &[u8]) -> Kind {
        let tcp = self.carrier == Carrier::Tcp;
        let binary = bytes.first() == Some(&0);
        let done = bytes.starts_with(b"do");
        match self.last {
            None if tcp && bytes.len() > 1 && bytes[..2].iter().all(u8::is_ascii_hexdigit) => {
                Kind::Pingpong
            }
            // One hex digit may yet begin either.
            None if tcp && matches!(bytes, [b'a'..=b'f' | b'A'..=b'F']) => Kind::Pingpong,
            None => Kind::Version,
            Some(Kind::Version) => Kind::PageSize,
            Some(Kind::PageSize) => Kind::CacheLine,
            Some(Kind::CacheLine) => Kind::Mtu,
            Some(Kind::Mtu) if binary && (tcp || bytes.len() >= Negotiation::SHORT) => {
                Kind::Negotiation
            }
            Some(Kind::Negotiation) if binary && tcp => Kind::NegotiationTail,
            Some(Kind::Mtu | Kind::Negotiation | Kind::NegotiationTail) => Kind::Record,
            Some(Kind::Record | Kind::ReportPiece) if self.is_report_piece(bytes) => {
                Kind::ReportPiece
            }
            Some(Kind::Record | Kind::Pingpong) if done => Kind::Done,
            Some(Kind::Record | Kind::ReportPiece) => Kind::Record,
            Some(Kind::Pingpong) => Kind::Pingpong,
            Some(Kind::Done) => Kind::Done,
        }
    }

    fn is_report_piece(&self, bytes: &[u8]) -> bool {
        let front = &bytes[..bytes.len().min(PIECE_LEN)];
        let unlike_text = front
            .iter()
            .filter(|&&b| !b.is_ascii_hexdigit() && b != b':');
        match self.pieces.len() {
            Report::MOST_PIECES.. => false,
            1..Report::PIECES => true,
            _ if self.carrier == Carrier::Sends => bytes.len() == PIECE_LEN,
            _ if front.starts_with(DONE) => false,
            // The top byte of a size, or with --reversed, uninitialised memory as from a server.
            0 if self.sender == Side::Client => {
                // That memory may hold text, such as a path. It then comes alone, unlike a record.
                let is_lone_text = bytes.len() == PIECE_LEN && unlike_text.count() > 1;
                let is_binary = front.iter().any(|b| !(b' '..=b'~').contains(b));
                !front.starts_with(b"do") && (is_binary || is_lone_text)
            }
            _ => front.len() < PIECE_LEN || unlike_text.count() > 1,
        }
    }

    fn stream_len(&self, kind: Kind) -> usize {
        match (kind, self.unread.get(Negotiation::SHORT)) {
            // The top byte of the mlx5 mask. A record would begin with a digit.
            (Kind::Negotiation, Some(0)) => Negotiation::LONG,
            _ => kind.len(),
        }
    }

    fn parse_send(&self, kind: Kind, send: &[u8]) -> Result<Option<Message>, Flaw> {
        let len = send.len();
        match kind {
            Kind::Record => BinaryForm::parse(send)
                .map(|(record, form)| Some(Message::Record(record, Some(form))))
                .ok_or_else(|| Flaw::length(len, "56 or 64 bytes")),
            _ if kind == Kind::Negotiation || len == kind.len() => self.parse(kind, len, send),
            _ => Err(Flaw::length(len, format!("{} bytes", kind.len()))),
        }
    }

    /// Text is judged as it comes, since a sender whose message is too short waits forever.
    fn parse(&self, kind: Kind, len: usize, bytes: &[u8]) -> Result<Option<Message>, Flaw> {
        Ok(match (kind, bytes.get(..len)) {
            (Kind::Version, _) => Version::parse(bytes)?.map(Message::Version),
            (Kind::Pingpong, _) => TextForm::Pingpong.parse(bytes)?.map(Message::Pingpong),
            (Kind::Record, _) => {
                let record = TextForm::Perftest.parse(bytes)?;
                record.map(|record| Message::Record(record, None))
            }
            (Kind::Done, whole) => match DONE.iter().zip(bytes).position(|(a, b)| a != b) {
                Some(at) => return Err(Flaw::byte(at, bytes[at], "\"done\" and a NUL")),
                None => whole.map(|_| Message::Done),
            },
            (_, None) => None,
            (Kind::PageSize, Some(mut whole)) => Some(Message::PageSize(whole.get_u32())),
            (Kind::CacheLine, Some(mut whole)) => Some(Message::CacheLine(whole.get_u32())),
            (Kind::Mtu, Some(whole)) => Some(Message::Mtu(parse_mtu([whole[0], whole[1]])?)),
            (Kind::Negotiation, Some(whole)) => {
                Some(Message::Negotiation(Negotiation::parse(whole)?))
            }
            (Kind::NegotiationTail, _) => Some(Message::NegotiationTail),
            (Kind::ReportPiece, Some(mut whole)) => {
                let pieces = [&self.pieces[..], &[whole.get_u64()]].concat();
                let report = pieces.try_into().ok().map(Report::from_pieces);
                Some(Message::ReportPiece(self.pieces.len(), report))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_in_an_uninitialised_report_is_no_record() {
        let mut decoder = Decoder::new(Side::Client, Carrier::Tcp, Some(Kind::Record));
        decoder.push(b"/sys/cla");
        assert!(decoder.next_message().is_ok());
        assert!(decoder.unread().is_empty());
    }
}
