//! perftest's messages other than the queue pair record.

use std::fmt;

use bytes::{Buf, BufMut};

use super::Flaw;
use crate::wire::{Mtu, Transport};

/// VER: a decimal number in text, kept as it came.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Version([u8; Version::LEN]);

impl Version {
    pub const LEN: usize = 16;
    /// The first to exchange options. Announcing it gives the same messages with all that follow.
    pub const OURS: Version = Version(*b"6.28\0\0\0\0\0\0\0\0\0\0\0\0");

    /// Reads from the front of `bytes`. A beginning with no flaw gives `None`.
    pub fn parse(bytes: &[u8]) -> Result<Option<Version>, Flaw> {
        let valid: [fn(&u8) -> bool; 3] = [u8::is_ascii_digit, |&b| b == b'.', u8::is_ascii_digit];
        match valid.iter().zip(bytes).position(|(valid, b)| !valid(b)) {
            Some(at) => Err(Flaw::byte(
                at,
                bytes[at],
                "a version in text, such as \"6.06\", filled with NULs to 16 bytes",
            )),
            None => Ok(bytes.first_chunk().copied().map(Version)),
        }
    }

    /// 606 for 6.06.
    pub fn hundredths(self) -> u32 {
        let digit = |at: usize| char::from(self.0[at]).to_digit(10).unwrap_or(0);
        digit(0) * 100 + digit(2) * 10 + digit(3)
    }

    /// Whether it sends NEG to a peer that does.
    pub fn negotiates(self) -> bool {
        self.hundredths() >= 628
    }

    /// Whether every stock perftest since 2020 exits when it reads this.
    pub fn is_obsolete(self) -> bool {
        self.hundredths() < 570
    }

    pub fn to_bytes(self) -> [u8; Self::LEN] {
        self.0
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.hundredths();
        write!(f, "{}.{:02}", number / 100, number % 100)
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub fn parse_mtu([digit, end]: [u8; 2]) -> Result<Mtu, Flaw> {
    let expected = "the MTU's code as a digit, '1' (256 bytes) to '5' (4096)";
    let mtu = Mtu::from_code(digit.wrapping_sub(b'0'));
    let mtu = mtu.ok_or_else(|| Flaw::byte(0, digit, expected))?;
    if end.is_ascii_digit() {
        return Err(Flaw::byte(1, end, format!("a NUL after {expected}")));
    }
    Ok(mtu)
}

pub fn write_mtu(mtu: Mtu) -> [u8; 2] {
    [b'0' + mtu.code(), 0]
}

/// REP: the result of a bandwidth test, which travels as five messages of eight bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Report {
    pub size: u64,
    /// Summed over the queue pairs.
    pub iterations: u64,
    /// In MiB/s, or in Gb/s if its sender ran with `--report_gbits`.
    pub peak_bandwidth: f64,
    pub mean_bandwidth: f64,
    /// In millions of messages a second.
    pub message_rate: f64,
}

impl Report {
    pub const PIECES: usize = 5;
    /// With `--report-per-port`.
    pub const MOST_PIECES: usize = 9;

    pub fn from_pieces([size, iterations, peak, mean, rate]: [u64; Self::PIECES]) -> Report {
        Report {
            size,
            iterations,
            peak_bandwidth: f64::from_bits(peak),
            mean_bandwidth: f64::from_bits(mean),
            message_rate: f64::from_bits(rate),
        }
    }

    pub fn pieces(&self) -> [u64; Self::PIECES] {
        [
            self.size,
            self.iterations,
            self.peak_bandwidth.to_bits(),
            self.mean_bandwidth.to_bits(),
            self.message_rate.to_bits(),
        ]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Send,
    SendWithImmediate,
    Write,
    WriteWithImmediate,
    Read,
    Atomic,
}

impl Verb {
    /// In the order of their codes.
    const ALL: [Verb; 6] = [
        Verb::Send,
        Verb::SendWithImmediate,
        Verb::Write,
        Verb::WriteWithImmediate,
        Verb::Read,
        Verb::Atomic,
    ];

    /// As in the program's name.
    pub const fn name(self) -> &'static str {
        match self {
            Verb::Send | Verb::SendWithImmediate => "send",
            Verb::Write | Verb::WriteWithImmediate => "write",
            Verb::Read => "read",
            Verb::Atomic => "atomic",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    OneSize,
    /// `-a`: each power of two from 2 to the size.
    AllSizes,
    Infinite,
}

/// The options that both sides must share, as NEG carries them. `-b` is not among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    pub verb: Verb,
    /// Else it measures latency.
    pub bandwidth: bool,
    /// `None` for raw Ethernet, XRC, DC and SRD.
    pub transport: Option<Transport>,
    pub method: Method,
    pub size: u64,
    /// For each queue pair.
    pub iterations: u64,
    /// `-D`, in seconds.
    pub duration: Option<u32>,
    pub qps: u32,
    /// Else an atomic test compares and swaps.
    pub fetch_add: bool,
    /// `--report_gbits`.
    pub gigabits: bool,
}

/// The program's name.
impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.bandwidth { "bw" } else { "lat" };
        write!(f, "ib_{}_{kind}", self.verb.name())
    }
}

/// NEG: a C structure with the options and the sender's device limits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Negotiation {
    pub test: Test,
    bytes: Vec<u8>,
}

impl Negotiation {
    pub const SHORT: usize = 312;
    /// From a build with the mlx5 library, which adds a mask. Nothing announces which it is.
    pub const LONG: usize = 320;
    /// What both sides must have alike.
    const OPTIONS_LEN: usize = 80;
    const READ_DEPTH: usize = 224;
    const TRANSPORTS: [Transport; 3] = [Transport::Rc, Transport::Uc, Transport::Ud];
    const METHODS: [Method; 3] = [Method::OneSize, Method::AllSizes, Method::Infinite];

    pub fn new(test: Test, over_cm: bool, read_depth: u8, len: usize) -> Negotiation {
        const RAW: usize = 3;
        const DEFAULT_DURATION: u32 = 5;
        let transport = Self::TRANSPORTS
            .iter()
            .position(|&t| Some(t) == test.transport);
        let mut bytes = Vec::new();
        bytes.put_u32(test.method as u32);
        bytes.put_u32(transport.unwrap_or(RAW) as u32);
        bytes.put_u32(test.verb as u32);
        let adds = test.verb == Verb::Atomic && test.fetch_add;
        for flag in [
            test.bandwidth,
            adds,
            test.duration.is_some(),
            !test.gigabits,
            false,
        ] {
            bytes.put_u32(flag.into());
        }
        bytes.put_u64(test.size);
        bytes.put_u64(test.duration.map_or(test.iterations, |_| 0));
        let duration = test.duration.unwrap_or(DEFAULT_DURATION);
        for word in [0, test.qps, duration, over_cm.into()] {
            bytes.put_u32(word);
        }
        bytes.resize(len.max(Self::SHORT), 0);
        Negotiation { test, bytes }.with_read_depth(read_depth)
    }

    pub fn parse(bytes: &[u8]) -> Result<Negotiation, Flaw> {
        if ![Self::SHORT, Self::LONG].contains(&bytes.len()) {
            return Err(Flaw::length(bytes.len(), "312 or 320 bytes"));
        }
        let word = |at: usize| (&bytes[at..]).get_u32();
        let flaw = |offset, expected: &str| Flaw {
            offset,
            found: word(offset).to_string(),
            expected: expected.to_owned(),
        };
        let method = Self::METHODS.get(word(0) as usize);
        let verb = Verb::ALL.get(word(8) as usize);
        let test = Test {
            method: *method.ok_or_else(|| flaw(0, "a method from 0 to 2, or a K record"))?,
            transport: Self::TRANSPORTS.get(word(4) as usize).copied(),
            verb: *verb.ok_or_else(|| flaw(8, "a verb from 0 to 5"))?,
            bandwidth: word(12) != 0,
            fetch_add: word(16) != 0,
            duration: (word(20) != 0).then(|| word(56)),
            gigabits: word(24) == 0,
            size: (&bytes[32..]).get_u64(),
            iterations: (&bytes[40..]).get_u64(),
            qps: word(52),
        };
        let bytes = bytes.to_vec();
        Ok(Negotiation { test, bytes })
    }

    /// `--data_validation`. The field is padding before version 6.29.
    pub fn validates_data(&self, sender: Version) -> bool {
        sender.hundredths() >= 629 && (&self.bytes[76..]).get_u32() != 0
    }

    /// The same options and length, from a device with no features.
    pub fn with_read_depth(mut self, read_depth: u8) -> Negotiation {
        self.bytes[Self::OPTIONS_LEN..].fill(0);
        // This is in the reader's byte order; a big-endian one sees a limit that does not bind.
        (&mut self.bytes[Self::READ_DEPTH..]).put_u32_le(read_depth.clamp(1, 127).into());
        self
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}
