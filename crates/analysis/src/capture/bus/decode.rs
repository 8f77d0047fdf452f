//! From the values of a bus's signals in one clock cycle to rows of bytes.

use std::time::Duration;

use super::phy::{self, Phy};
use crate::capture::packets::{Event, Framing, Keep, PerByte, Row, Shape};

/// The value of a signal.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Word {
    /// From the most significant down.
    pub bytes: PerByte<u8>,
    /// Which of them are X or Z.
    pub unknown: Vec<usize>,
    /// It was printed as a negative number, so the bits above its width are set.
    pub negative: bool,
}

impl Word {
    #[inline]
    pub fn zero(len: usize) -> Word {
        let mut bytes = PerByte::from_buf([0; _]);
        bytes.resize(len, 0);
        Word {
            bytes,
            ..Word::default()
        }
    }
}

/// The value of a signal of one bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Low,
    High,
    Unknown,
}

/// The signals in one clock cycle, by their columns. `None` is a value that cannot be read.
pub trait Values {
    /// The level just after the clock edge, where the input tells that apart.
    fn level_after(&self, column: usize) -> Option<Level> {
        self.level(column)
    }

    /// A line of a log may leave a signal out.
    fn has(&self, _column: usize) -> bool {
        true
    }

    /// Whether the values say anything of the bus with this data signal.
    fn is_about(&self, _data: usize) -> bool {
        true
    }

    fn level(&self, column: usize) -> Option<Level>;
    fn word(&self, field: Field) -> Option<Word>;
    /// Why a value is of no use.
    fn fault(&self, column: usize) -> String;
}

/// Where and when a cycle is, as a [`Row`] says it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    pub line: u64,
    pub time: Option<Duration>,
    pub stream: usize,
}

/// A column that holds a number of `len` bytes.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub column: usize,
    pub radix: u32,
    pub len: usize,
}

/// How a signal tells the lanes that hold a packet's bytes from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepKind {
    Mask,
    /// How many bytes are valid.
    Count,
    /// How many are not, as on Avalon-ST and LBUS.
    Empty,
    /// One bit for the packet's last byte, as in LiteX.
    LastByte,
    /// A mask of XGMII's control characters.
    Control,
}

/// The column of such a signal.
#[derive(Clone, Copy, Debug)]
pub struct KeepField {
    pub column: usize,
    pub radix: u32,
    pub kind: KeepKind,
}

impl KeepField {
    pub fn read(self, values: &impl Values, lanes: usize) -> Option<Keep> {
        let is_count = matches!(self.kind, KeepKind::Count | KeepKind::Empty);
        let len = if is_count { 2 } else { lanes.div_ceil(8) };
        let (column, radix) = (self.column, self.radix);
        let word = values.word(Field { column, radix, len });
        let Word {
            bytes, negative, ..
        } = word.filter(|word| word.unknown.is_empty())?;
        if is_count {
            let count = usize::from(bytes[0]) << 8 | usize::from(bytes[1]);
            let rest = lanes.checked_sub(count)?;
            return Some(Keep::Count(if self.kind == KeepKind::Count {
                count
            } else {
                rest
            }));
        }
        let bytes = &bytes[..];
        let bit = |bit: usize| bytes[len - 1 - bit / 8] >> (bit % 8) & 1 == 1;
        if !negative && (lanes..8 * len).any(bit) {
            return None;
        }
        Some(match self.kind {
            KeepKind::LastByte => {
                Keep::Count((0..lanes).rfind(|&at| bit(at)).map_or(lanes, |at| at + 1))
            }
            _ => Keep::Mask((0..lanes).map(bit).collect()),
        })
    }

    /// Whether each lane that it marks holds a control character of XGMII. `None` if it marks none.
    pub fn marks_characters(self, data: Field, values: &impl Values) -> Option<bool> {
        let (Some(Keep::Mask(bits)), Some(word)) = (self.read(values, data.len), values.word(data))
        else {
            return values.level(self.column).is_none().then_some(false);
        };
        let marked = bits
            .iter()
            .zip(word.bytes.iter().rev())
            .filter(|(bit, _)| **bit);
        marked
            .map(|(_, byte)| phy::CHARACTERS.contains(byte))
            .reduce(|a, b| a && b)
    }
}

/// A data signal and the signals that qualify it. Only LBUS has more than one.
#[derive(Clone, Debug, Default)]
pub struct Segment {
    /// From the most significant part down.
    pub data: Vec<Field>,
    pub keep: Option<KeepField>,
    pub first: Option<usize>,
    pub last: Option<usize>,
    pub error: Option<usize>,
    /// Valid, then ready: a cycle counts only when all are high.
    pub gates: Vec<usize>,
}

impl Segment {
    pub fn lanes(&self) -> usize {
        self.data.iter().map(|field| field.len).sum()
    }

    /// Before its reset a bus is unknown and holds nothing.
    fn is_blank(&self, values: &impl Values) -> bool {
        let mut words = self.data.iter().filter_map(|&field| values.word(field));
        words.all(|word| word.bytes.iter().all(|&byte| byte == 0))
    }

    /// The beat of this cycle, `None` if there is none, or the column that cannot be read.
    ///
    /// `ready` stands for the level of that signal.
    fn read(
        &self,
        values: &impl Values,
        ready: Option<Level>,
        moment: Moment,
    ) -> Result<Option<Row>, usize> {
        let mut unknown_gate = None;
        for &gate in self.gates.iter().filter(|&&gate| values.has(gate)) {
            let stated = ready.filter(|_| gate != self.gates[0]);
            match stated.or_else(|| values.level(gate)).ok_or(gate)? {
                Level::Low => return Ok(None),
                Level::Unknown => unknown_gate = unknown_gate.or(Some(gate)),
                Level::High => {}
            }
        }
        if let Some(gate) = unknown_gate {
            let is_idle = gate == self.gates[0] && self.is_blank(values);
            return if is_idle { Ok(None) } else { Err(gate) };
        }
        let is_high =
            |column: usize| Ok::<_, usize>(values.level(column).ok_or(column)? == Level::High);
        let mut row = Row {
            line: moment.line,
            time: moment.time,
            stream: moment.stream,
            group: self.data[0].len,
            first: self.first.map_or(Ok(false), is_high)?,
            last: self.last.map_or(Ok(false), is_high)?,
            may_be_padded: self.keep.is_none(),
            ..Row::default()
        };
        for &field in &self.data {
            let word = values.word(field).ok_or(field.column)?;
            row.unknown
                .extend(word.unknown.iter().map(|index| index + row.bytes.len()));
            row.bytes.extend_from_slice(&word.bytes);
        }
        let Some(keep) = self.keep.filter(|keep| values.has(keep.column)) else {
            return Ok(Some(row));
        };
        if keep.kind == KeepKind::LastByte && self.last.is_none() {
            let bits = KeepField {
                kind: KeepKind::Mask,
                ..keep
            }
            .read(values, row.bytes.len());
            row.last = matches!(bits, Some(Keep::Mask(bits)) if bits.contains(&true));
        }
        if row.last || !matches!(keep.kind, KeepKind::Empty | KeepKind::LastByte) {
            row.keep = Some(keep.read(values, row.bytes.len()).ok_or(keep.column)?);
        }
        Ok(Some(row))
    }
}

/// How a bus marks its packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// AXI-Stream, Avalon-ST and LiteX streams, which differ only in the roles of their signals.
    Stream,
    /// Several such streams side by side, each with the bytes that follow those of the one before.
    Lbus,
    Xgmii,
    Gmii,
}

/// How ready relates to the other signals of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handshake {
    /// All are taken as they were before the clock edge.
    Plain,
    /// Avalon-ST with a ready latency takes every valid beat.
    IgnoresReady,
    /// A C++ harness has set ready and raised the clock in one step, so that edge takes it.
    ReadyWithClock,
    /// It has done that with the other signals, so they are seen one edge after their ready.
    DataWithClock,
}

/// A bus, and how far it has come in a frame.
#[derive(Clone, Debug)]
pub struct Bus {
    /// That of its data signal.
    pub name: String,
    /// The signals' names or columns, for the user.
    pub description: String,
    pub protocol: Protocol,
    /// Never empty.
    pub segments: Vec<Segment>,
    /// How many modules are around it.
    pub depth: usize,
    /// Its names are those of a module's own registers, and not of ports.
    pub is_register: bool,
    /// The first is used. The packets may show that another is right.
    pub handshakes: Vec<Handshake>,
    /// The user has joined the buses that have the same number here.
    pub link: Option<usize>,
    pub(super) last_ready: Option<Level>,
    pub(super) phy: [Phy; 2],
}

impl Bus {
    pub fn unnamed(protocol: Protocol, segment: Segment, description: String) -> Bus {
        Bus {
            name: String::new(),
            description,
            protocol,
            segments: vec![segment],
            depth: 0,
            is_register: false,
            handshakes: vec![Handshake::Plain],
            link: None,
            last_ready: None,
            phy: Default::default(),
        }
    }

    fn lanes(&self) -> usize {
        self.segments.iter().map(Segment::lanes).sum()
    }

    fn is_phy(&self) -> bool {
        matches!(self.protocol, Protocol::Xgmii | Protocol::Gmii)
    }

    fn marks_ends(&self) -> bool {
        let segment = &self.segments[0];
        let has_last_byte = segment
            .keep
            .is_some_and(|keep| keep.kind == KeepKind::LastByte);
        self.is_phy() || segment.last.is_some() || has_last_byte
    }

    /// Whether its signals say which cycles count, and where packets begin or end.
    pub fn marks_packets(&self) -> bool {
        let segment = &self.segments[0];
        self.is_phy()
            || (!segment.gates.is_empty() && (self.marks_ends() || segment.first.is_some()))
    }

    /// Whether its signals say either.
    pub fn has_handshake(&self) -> bool {
        self.marks_ends() || !self.segments[0].gates.is_empty()
    }

    /// The valid or enable of each segment, where it has one.
    pub fn valids(&self) -> impl Iterator<Item = Option<usize>> {
        self.segments.iter().map(|it| it.gates.first().copied())
    }

    /// All of its signals.
    pub fn columns(&self) -> Vec<usize> {
        let of = |it: &Segment| {
            let data = it.data.iter().map(|field| field.column);
            let marks = [it.keep.map(|keep| keep.column), it.first, it.last, it.error];
            Vec::from_iter(
                data.chain(marks.into_iter().flatten())
                    .chain(it.gates.iter().copied()),
            )
        };
        self.segments.iter().flat_map(of).collect()
    }

    /// The bus with each of its handshakes.
    pub fn readings(&self) -> impl Iterator<Item = Bus> {
        self.handshakes.iter().map(|&handshake| {
            let mut bus = self.clone();
            bus.handshakes = vec![handshake];
            bus.description += match handshake {
                Handshake::Plain => "",
                Handshake::IgnoresReady => {
                    bus.segments[0].gates.truncate(1);
                    "; every valid beat counts whatever ready says, as with a ready latency"
                }
                Handshake::ReadyWithClock => "; the testbench sets ready together with the clock",
                Handshake::DataWithClock => "; the testbench sets the data together with the clock",
            };
            bus
        })
    }

    pub fn shape(&self) -> Shape {
        let segment = &self.segments[0];
        Shape {
            framing: if self.marks_ends() {
                Framing::Signal
            } else {
                Framing::Headers
            },
            is_bus: true,
            has_lanes: !self.is_phy(),
            beat_len: self.lanes(),
            // When a length field is too large, a reading that ignores tkeep or a stall can fit it
            // better than the true one, and would hide the mistake.
            credit: 6 * u32::from(segment.keep.is_some() || self.is_phy())
                + 3 * segment.gates.len() as u32,
        }
    }

    pub fn describe(&self) -> String {
        let bits = 8 * self.lanes();
        let kind = match self.protocol {
            Protocol::Stream if bits == 8 => "an 8-bit bus".to_owned(),
            Protocol::Stream => format!("a {bits}-bit bus"),
            Protocol::Lbus => format!(
                "{bits}-bit LBUS in {} segments, the first of them",
                self.segments.len()
            ),
            Protocol::Xgmii => format!("{bits}-bit XGMII"),
            Protocol::Gmii => "GMII".to_owned(),
        };
        let ends = if self.marks_ends() {
            ""
        } else {
            "; packet ends are taken from the headers"
        };
        format!("read as {kind}: {}{ends}", self.description)
    }

    /// Takes one clock cycle.
    pub fn read(&mut self, values: &impl Values, moment: Moment, events: &mut Vec<Event>) {
        let pauses = !self.marks_ends();
        let phy = &mut self.phy[moment.stream];
        let column = self.segments[0].gates.get(1).copied();
        let ready = column.and_then(|column| match self.handshakes[0] {
            Handshake::Plain | Handshake::IgnoresReady => None,
            Handshake::ReadyWithClock => values.level_after(column),
            Handshake::DataWithClock => self.last_ready.replace(values.level(column)?),
        });
        for segment in self
            .segments
            .iter()
            .filter(|it| values.is_about(it.data[0].column))
        {
            match (segment.read(values, ready, moment), self.protocol) {
                (Ok(Some(row)), Protocol::Xgmii) => phy.xgmii(&row, moment, events),
                (Ok(Some(row)), Protocol::Gmii) => {
                    let error = segment.error.and_then(|column| values.level(column));
                    phy.gmii(&row, error == Some(Level::High), moment, events);
                }
                (Ok(Some(row)), _) => events.push(Event::Row(row)),
                (Ok(None), Protocol::Gmii) => phy.end(moment, events),
                (Ok(None), _) => events.extend(pauses.then_some(Event::Pause)),
                (Err(_), Protocol::Xgmii) if phy.is_idle() && segment.is_blank(values) => {}
                (Err(column), _) => {
                    events.push(Event::unused(moment.line, values.fault(column)));
                    phy.lose_frame();
                }
            }
        }
    }
}
