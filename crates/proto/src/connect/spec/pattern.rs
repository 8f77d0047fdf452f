//! `--pattern KIND,key=value...`: what the sender's payload should be.

use std::str::FromStr;

use super::faults::parse_positive;
use super::fields::{Fields, parse_name};
use super::stream::parse_metadata;
use super::{parse_number, parse_size};

/// The width and byte order of the words of a data pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word {
    /// In bytes: 1, 2, 4 or 8.
    pub width: u8,
    pub big_endian: bool,
}

/// How the bytes of a data pattern are generated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatternKind {
    /// Word `i` holds `start + i`.
    Counter { word: Word, start: u64 },
    /// Each word holds its own address.
    Address(Word),
    /// The bits of x^order + x^tap + 1, starting with those of `seed`, the top bit of a byte first.
    Prbs { order: u8, tap: u8, seed: u32 },
}

/// Where a data pattern begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatternOrigin {
    /// At the region's start. In a SEND, at the message's.
    Region,
    Message,
    /// After each immediate.
    Frame,
    /// At the sender's first byte, wherever the later ones go.
    Stream,
    /// As `Region` or as `Stream`, whichever the data shows.
    Any,
}

/// The data that a sender is expected to send, as `--pattern` gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PatternSpec {
    pub kind: PatternKind,
    pub origin: PatternOrigin,
    /// So many bytes at the start of each message are not of the pattern.
    pub header: usize,
    /// Nor are so many at the end of a packet with an immediate. Without it, that is guessed.
    pub metadata: Option<usize>,
    /// Where it begins. Without it, at the region's start, or an adopted sender's first address.
    pub va: Option<u64>,
    /// This many bytes from there must have been written by the end.
    pub len: Option<u64>,
}

type ReadKind = fn(&Fields) -> Result<PatternKind, String>;

const KINDS: [(&str, (&[&str], ReadKind)); 3] = [
    ("counter", (&["width", "endian", "start"], counter)),
    ("address", (&["width", "endian"], address)),
    ("prbs", (&["order", "seed"], prbs)),
];

fn word(fields: &Fields, usual: u8) -> Result<Word, String> {
    let widths = [("1", 1), ("2", 2), ("4", 4), ("8", 8)];
    let orders = [("little", false), ("big", true)];
    let width = fields.optional("width", |text| parse_name(text, "widths in bytes", &widths))?;
    let big_endian = fields.optional("endian", |text| parse_name(text, "choices", &orders))?;
    Ok(Word {
        width: width.unwrap_or(usual),
        big_endian: big_endian.unwrap_or(false),
    })
}

fn counter(fields: &Fields) -> Result<PatternKind, String> {
    let word = word(fields, 4)?;
    let largest = u64::MAX >> (64 - 8 * word.width);
    let start = fields.optional("start", |text| parse_number(text, largest))?;
    Ok(PatternKind::Counter {
        word,
        start: start.unwrap_or(0),
    })
}

fn address(fields: &Fields) -> Result<PatternKind, String> {
    word(fields, 8).map(PatternKind::Address)
}

fn prbs(fields: &Fields) -> Result<PatternKind, String> {
    let polynomials = [
        ("7", (7, 6)),
        ("15", (15, 14)),
        ("23", (23, 18)),
        ("31", (31, 28)),
    ];
    let given = fields.optional("order", |text| parse_name(text, "orders", &polynomials))?;
    let (order, tap) = given.unwrap_or((31, 28));
    let ones = u32::MAX >> (32 - order);
    let seed = fields.optional("seed", |text| parse_positive(text, ones))?;
    Ok(PatternKind::Prbs {
        order,
        tap,
        seed: seed.unwrap_or(ones),
    })
}

impl PatternSpec {
    pub(super) fn new(kind: &str, pairs: Vec<(&str, String)>) -> Result<PatternSpec, String> {
        let (keys, read) = parse_name(kind, "kinds", &KINDS)
            .map_err(|why| format!("unknown pattern '{}'; {why}", kind.trim()))?;
        let fields = Fields::new(
            pairs,
            &[keys, &["from", "va", "len", "header", "metadata"]].concat(),
        )?;
        let origins = [
            ("region", PatternOrigin::Region),
            ("message", PatternOrigin::Message),
            ("frame", PatternOrigin::Frame),
            ("stream", PatternOrigin::Stream),
        ];
        let from = fields.optional("from", |text| parse_name(text, "choices", &origins))?;
        let pattern = PatternSpec {
            kind: read(&fields)?,
            origin: from.unwrap_or(PatternOrigin::Any),
            header: fields.optional("header", parse_metadata)?.unwrap_or(0),
            metadata: fields.optional("metadata", parse_metadata)?,
            va: fields.optional("va", |text| parse_size(text, u64::MAX))?,
            len: fields.optional("len", |text| parse_size(text, u64::MAX))?,
        };
        Ok(pattern)
    }
}

impl FromStr for PatternSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<PatternSpec, String> {
        let (kind, rest) = text.split_once(',').unwrap_or((text, ""));
        PatternSpec::new(kind, Fields::pairs(rest)?)
    }
}
