//! The one opcode table.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::headers::Extension::{self, *};

/// The service that a queue pair gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// Reliable connection.
    Rc = 0x00,
    /// Unreliable connection.
    Uc = 0x20,
    /// Unreliable datagram.
    Ud = 0x60,
    /// Extended reliable connection: each request names the shared receive queue that serves it.
    Xrc = 0xa0,
}

impl Transport {
    /// Whether requests are acknowledged, and retransmitted when they are lost.
    #[inline(always)]
    pub const fn is_reliable(self) -> bool {
        matches!(self, Transport::Rc | Transport::Xrc)
    }

    /// Whether a queue pair has one fixed peer. If not, each work request names its destination.
    #[inline]
    pub const fn is_connected(self) -> bool {
        !matches!(self, Transport::Ud)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Opcode(*self as u8).family())
    }
}

/// What an opcode does, whatever its transport and its position in the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Send,
    Write,
    Read,
    CompareSwap,
    FetchAdd,
    Flush,
    AtomicWrite,
    ReadResponse,
    Acknowledge,
    AtomicAcknowledge,
    Cnp,
    /// No meaning in RC, UC, UD or XRC, or of a transport that is not supported.
    Reserved,
}

impl Operation {
    pub const fn is_response(self) -> bool {
        matches!(
            self,
            Self::ReadResponse | Self::Acknowledge | Self::AtomicAcknowledge
        )
    }

    pub const fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Finished only by a response of its own, and limited by the READ and atomic depth.
    pub const fn needs_own_response(self) -> bool {
        self.is_atomic() || matches!(self, Self::Read | Self::Flush | Self::AtomicWrite)
    }

    pub const fn carries_payload(self) -> bool {
        matches!(
            self,
            Self::Send | Self::Write | Self::ReadResponse | Self::AtomicWrite
        )
    }
}

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Position {
    First,
    Middle,
    Last,
    Only,
}

impl Position {
    pub const fn new(starts: bool, ends: bool) -> Position {
        match (starts, ends) {
            (true, false) => Position::First,
            (false, false) => Position::Middle,
            (false, true) => Position::Last,
            (true, true) => Position::Only,
        }
    }

    pub const fn starts(self) -> bool {
        matches!(self, Position::First | Position::Only)
    }

    pub const fn ends(self) -> bool {
        matches!(self, Position::Last | Position::Only)
    }
}

/// The first byte of a BTH: three bits of transport and five of operation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Opcode(pub u8);

#[derive(Clone, Copy)]
struct Row {
    name: &'static str,
    operation: Operation,
    position: Position,
    extensions: &'static [Extension],
    /// One bit for each of them.
    extension_set: u16,
    headers_len: u8,
}

impl Row {
    const RESERVED: Row = Row::new("reserved", Operation::Reserved, Position::Only, &[]);

    const fn new(
        name: &'static str,
        operation: Operation,
        position: Position,
        extensions: &'static [Extension],
    ) -> Row {
        let (mut extension_set, mut len, mut rest) = (0, super::Bth::LEN, extensions);
        while let [extension, later @ ..] = rest {
            extension_set |= 1 << *extension as u16;
            (len, rest) = (len + extension.len(), later);
        }
        Row {
            name,
            operation,
            position,
            extensions,
            extension_set,
            headers_len: len as u8,
        }
    }
}

macro_rules! opcodes {
    ($($constant:ident = $value:literal, $name:literal, $operation:ident, $position:ident, [$($extension:ident),*];)*) => {
        impl Opcode {
            $(pub const $constant: Opcode = Opcode($value);)*
        }

        /// Not a static, so that other crates have the row of a known opcode at compile time.
        const TABLE: &[Row; 256] = &{
            let mut table = [Row::RESERVED; 256];
            $(table[Opcode::$constant.0 as usize] =
                Row::new($name, Operation::$operation, Position::$position, &[$($extension),*]);)*
            // UC has RC's SENDs and WRITEs.
            let mut low = 0;
            while low <= Opcode::WRITE_ONLY_IMM.0 as usize {
                table[Transport::Uc as usize + low] = table[low];
                low += 1;
            }
            // XRC has all of RC's operations, and an XRCETH first in each request.
            $(if Opcode::$constant.0 <= Opcode::OPERATION_BITS {
                let xrc = Opcode::$constant.on(Transport::Xrc).0 as usize;
                table[xrc] = match Operation::$operation.is_response() {
                    true => table[$value],
                    false => Row::new($name, Operation::$operation, Position::$position, &[Xrc, $($extension),*]),
                };
            })*
            table
        };
    };
}

opcodes! {
    SEND_FIRST           = 0x00, "SEND First",            Send,              First,  [];
    SEND_MIDDLE          = 0x01, "SEND Middle",           Send,              Middle, [];
    SEND_LAST            = 0x02, "SEND Last",             Send,              Last,   [];
    SEND_LAST_IMM        = 0x03, "SEND Last Imm",         Send,              Last,   [Immediate];
    SEND_ONLY            = 0x04, "SEND Only",             Send,              Only,   [];
    SEND_ONLY_IMM        = 0x05, "SEND Only Imm",         Send,              Only,   [Immediate];
    WRITE_FIRST          = 0x06, "WRITE First",           Write,             First,  [Reth];
    WRITE_MIDDLE         = 0x07, "WRITE Middle",          Write,             Middle, [];
    WRITE_LAST           = 0x08, "WRITE Last",            Write,             Last,   [];
    WRITE_LAST_IMM       = 0x09, "WRITE Last Imm",        Write,             Last,   [Immediate];
    WRITE_ONLY           = 0x0a, "WRITE Only",            Write,             Only,   [Reth];
    WRITE_ONLY_IMM       = 0x0b, "WRITE Only Imm",        Write,             Only,   [Reth, Immediate];
    READ_REQUEST         = 0x0c, "READ Request",          Read,              Only,   [Reth];
    READ_RESPONSE_FIRST  = 0x0d, "READ Response First",   ReadResponse,      First,  [Aeth];
    READ_RESPONSE_MIDDLE = 0x0e, "READ Response Middle",  ReadResponse,      Middle, [];
    READ_RESPONSE_LAST   = 0x0f, "READ Response Last",    ReadResponse,      Last,   [Aeth];
    READ_RESPONSE_ONLY   = 0x10, "READ Response Only",    ReadResponse,      Only,   [Aeth];
    ACKNOWLEDGE          = 0x11, "Acknowledge",           Acknowledge,       Only,   [Aeth];
    ATOMIC_ACKNOWLEDGE   = 0x12, "Atomic Acknowledge",    AtomicAcknowledge, Only,   [Aeth, AtomicAck];
    COMPARE_SWAP         = 0x13, "Compare and Swap",      CompareSwap,       Only,   [Atomic];
    FETCH_ADD            = 0x14, "Fetch and Add",         FetchAdd,          Only,   [Atomic];
    SEND_LAST_INVALIDATE = 0x16, "SEND Last Invalidate",  Send,              Last,   [Invalidate];
    SEND_ONLY_INVALIDATE = 0x17, "SEND Only Invalidate",  Send,              Only,   [Invalidate];
    FLUSH                = 0x1c, "FLUSH",                 Flush,             Only,   [Feth, Reth];
    ATOMIC_WRITE         = 0x1d, "ATOMIC WRITE",          AtomicWrite,       Only,   [Reth];
    UD_SEND_ONLY         = 0x64, "SEND Only",             Send,              Only,   [Deth];
    UD_SEND_ONLY_IMM     = 0x65, "SEND Only Imm",         Send,              Only,   [Deth, Immediate];
    CNP                  = 0x81, "CNP",                   Cnp,               Only,   [CnpReserved];
}

impl Opcode {
    const OPERATION_BITS: u8 = 0x1f;

    #[inline(always)]
    fn row(self) -> &'static Row {
        &TABLE[usize::from(self.0)]
    }

    #[inline(always)]
    pub fn operation(self) -> Operation {
        self.row().operation
    }

    #[inline(always)]
    pub fn position(self) -> Position {
        self.row().position
    }

    /// The headers that follow the BTH, in order.
    #[inline(always)]
    pub fn extensions(self) -> &'static [Extension] {
        self.row().extensions
    }

    #[inline(always)]
    pub fn has(self, extension: Extension) -> bool {
        self.row().extension_set >> extension as u16 & 1 != 0
    }

    /// The BTH and its extensions, in bytes.
    #[inline(always)]
    pub fn headers_len(self) -> usize {
        self.row().headers_len.into()
    }

    /// `None` for a CNP and for transports that are not supported.
    #[inline(always)]
    pub fn transport(self) -> Option<Transport> {
        const BY_TOP_BITS: [Option<Transport>; 8] = {
            let mut all = [None; 8];
            let mut rest: &[_] = &[Transport::Rc, Transport::Uc, Transport::Ud, Transport::Xrc];
            while let [transport, later @ ..] = rest {
                (all[*transport as usize >> 5], rest) = (Some(*transport), later);
            }
            all
        };
        BY_TOP_BITS[usize::from(self.0 >> 5)]
    }

    /// Whether it is of RC or XRC.
    #[inline(always)]
    pub fn is_reliable(self) -> bool {
        self.transport().is_some_and(Transport::is_reliable)
    }

    /// Where an extension begins, counted from the start of the BTH.
    pub fn offset_of(self, extension: Extension) -> Option<usize> {
        let before = self.extensions().iter().take_while(|it| **it != extension);
        (self.has(extension)).then(|| super::Bth::LEN + before.map(|it| it.len()).sum::<usize>())
    }

    /// The name of the top three bits.
    pub fn family(self) -> &'static str {
        ["RC", "UC", "RD/DC", "UD", "CNP", "XRC", "vendor", "vendor"][usize::from(self.0 >> 5)]
    }

    /// The same operation on another transport.
    pub const fn on(self, transport: Transport) -> Opcode {
        Opcode(self.0 & Self::OPERATION_BITS | transport as u8)
    }

    /// Whether the responder takes a posted receive at this packet.
    #[inline(always)]
    pub fn takes_receive(self) -> bool {
        match self.operation() {
            Operation::Send => self.position().starts(),
            Operation::Write => self.has(Immediate),
            _ => false,
        }
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.operation(), self.transport()) {
            (Operation::Reserved, _) => f.pad(&format!("{} opcode {:#04x}", self.family(), self.0)),
            (_, None | Some(Transport::Rc)) => f.pad(self.row().name),
            (_, Some(transport)) => f.pad(&format!("{transport} {}", self.row().name)),
        }
    }
}

impl fmt::Debug for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
