//! The three file formats, as one sequence of time steps.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{BufReader, Read, Seek};
use std::ops::ControlFlow;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use wellen::stream::{Filter, StreamError, StreamingWaveform};
use wellen::{Hierarchy, LoadOptions, SignalRef, SignalValueRef, viewers};

use super::guard::{Guard, Shared, catch_quietly};
use super::sieve::Needed;
use crate::capture::bus::Word;
use crate::capture::time::Timescale;
use crate::capture::{Error, decode_text};

const BUFFER_LEN: usize = 256 << 10;

/// The format of a waveform.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Vcd,
    Fst,
    Ghw,
}

impl Kind {
    /// By the first bytes of a file, which may be text in any encoding.
    pub fn of(head: &[u8]) -> Option<Kind> {
        Kind::of_plain(head).or_else(|| Kind::of_plain(decode_text(head).as_bytes()))
    }

    /// For a file that can be parsed as it is.
    pub fn of_plain(head: &[u8]) -> Option<Kind> {
        const COMMANDS: [&str; 6] = [
            "$date",
            "$version",
            "$timescale",
            "$comment",
            "$scope",
            "$var",
        ];
        let word = head
            .trim_ascii_start()
            .split(u8::is_ascii_whitespace)
            .next();
        match head {
            // A header block of 329 bytes, or a block that holds the whole file in gzip.
            [0, 0, 0, 0, 0, 0, 0, 1, 0x49, ..] => Some(Kind::Fst),
            [0xfe, 0, 0, ..] if head.get(17..19) == Some(&[0x1f, 0x8b]) => Some(Kind::Fst),
            _ if head.starts_with(b"GHDLwave\n") => Some(Kind::Ghw),
            _ => COMMANDS
                .iter()
                .any(|it| word == Some(it.as_bytes()))
                .then_some(Kind::Vcd),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Kind::Vcd => "VCD",
            Kind::Fst => "FST",
            Kind::Ghw => "GHW",
        }
    }

    /// The library panics on some damaged files.
    fn parse<T>(self, parse: impl FnOnce() -> wellen::Result<T>) -> Result<T, String> {
        let why = match catch_quietly(parse) {
            Ok(Ok(parsed)) => return Ok(parsed),
            Ok(Err(wellen::WellenError::FailedToLoad(_, why))) => why,
            Ok(Err(error)) => error.to_string(),
            Err(why) => why,
        };
        let fault = match why.starts_with("not yet implemented") {
            true => "holds something that cannot be read; dump only the buses and their clocks",
            false => "is cut short or damaged",
        };
        Err(format!(
            "the {} file {fault} ({:.200})",
            self.name(),
            why.replace('\n', " ")
        ))
    }
}

/// One time at which probes change.
#[derive(Debug)]
pub struct Step<'a> {
    pub time: u64,
    /// What a flip-flop takes at this time.
    pub before: &'a [Word],
    pub now: &'a [Word],
    pub changed: &'a [usize],
}

/// An open file.
pub struct Waveform<R: Read + Seek> {
    kind: Kind,
    body: Body<R>,
    shared: Arc<Shared>,
}

enum Body<R: Read + Seek> {
    Streamed(Box<StreamingWaveform<BufReader<Guard<R>>>>),
    /// The library can only load a GHW file whole.
    Loaded(Box<(Hierarchy, viewers::BodyResult)>),
}

impl<R: Read + Seek + Send + Sync + 'static> Waveform<R> {
    pub fn open(input: R, kind: Kind) -> Result<Self, Error> {
        let options = LoadOptions {
            multi_thread: false,
            remove_scopes_with_empty_name: true,
        };
        let shared = Arc::<Shared>::default();
        let guard = Guard::new(input, (kind == Kind::Vcd).then(|| shared.clone()));
        let body = kind.parse(|| {
            let header =
                viewers::read_header(BufReader::with_capacity(BUFFER_LEN, guard), &options)?;
            if kind != Kind::Ghw {
                return Ok(Body::Streamed(Box::new(header.into())));
            }
            let body = viewers::read_body(header.body, &header.hierarchy, None)?;
            Ok(Body::Loaded(Box::new((header.hierarchy, body))))
        });
        Ok(Waveform {
            kind,
            body: body.map_err(Error::new)?,
            shared,
        })
    }

    /// Ready for another pass.
    pub fn rewound(self, open: impl FnOnce() -> Result<Self, Error>) -> Result<Self, Error> {
        if matches!(self.body, Body::Loaded(_)) {
            return Ok(self);
        }
        drop(self);
        open()
    }

    pub fn hierarchy(&self) -> &Hierarchy {
        match &self.body {
            Body::Streamed(file) => file.hierarchy(),
            Body::Loaded(file) => &file.0,
        }
    }

    /// Verilog's default is a second.
    pub fn timescale(&self) -> Timescale {
        let stated = self.hierarchy().timescale();
        let stated = stated.and_then(|it| Some(Timescale::new(it.factor, it.unit.to_exponent()?)));
        stated.unwrap_or(Timescale::new(1, 0))
    }

    /// Gives each step to `take`. If the file is damaged, it says from what time on, and how.
    pub fn steps(
        &mut self,
        probes: &[(SignalRef, usize)],
        needed: &Needed,
        take: impl FnMut(&Step<'_>) -> Result<ControlFlow<()>, Error>,
    ) -> Result<Option<(u64, String)>, Error> {
        self.shared.needed.get_or_init(|| needed.clone());
        let nets: Vec<_> = probes.iter().map(|probe| probe.0).collect();
        let mut steps = Steps::new(probes, take);
        let ended = self.kind.parse(|| match &mut self.body {
            Body::Streamed(file) => {
                let change = |time, net, value: SignalValueRef<'_>| steps.change(time, net, value);
                match file.stream_changes(Filter::include_signals(&nets), change) {
                    Ok(()) => Ok(Ok(())),
                    Err(StreamError::Callback(stop)) => Ok(Err(stop)),
                    Err(StreamError::Wellen(error)) => Err(error),
                }
            }
            Body::Loaded(file) => {
                let signals = file.1.source.load_signals(&nets, &file.0, false);
                Ok(steps.merge(&signals, &file.1.time_table))
            }
        });
        let (ended, damage) = match ended {
            Ok(ended) => (ended, self.shared.damage.get().map(|why| (*why).to_owned())),
            Err(why) => (Ok(()), Some(why)),
        };
        match ended.and_then(|()| steps.flush()) {
            Err(Some(error)) => Err(error),
            _ => Ok(damage.map(|why| (steps.time, why))),
        }
    }
}

/// `None` if the caller has seen enough.
type Stop = Option<Error>;

/// Gathers the changes of each time.
struct Steps<F> {
    take: F,
    probes: FxHashMap<SignalRef, usize>,
    time: u64,
    before: Vec<Word>,
    now: Vec<Word>,
    changed: Vec<usize>,
}

impl<F: FnMut(&Step<'_>) -> Result<ControlFlow<()>, Error>> Steps<F> {
    fn new(probes: &[(SignalRef, usize)], take: F) -> Self {
        let unknown = |&(_, width): &(_, usize)| Word {
            unknown: (0..width.div_ceil(8)).collect(),
            ..Word::zero(width.div_ceil(8))
        };
        let now: Vec<_> = probes.iter().map(unknown).collect();
        let probes = probes.iter().map(|probe| probe.0).zip(0..).collect();
        Steps {
            take,
            probes,
            time: 0,
            before: now.clone(),
            now,
            changed: Vec::new(),
        }
    }

    fn change(&mut self, time: u64, net: SignalRef, value: SignalValueRef<'_>) -> Result<(), Stop> {
        if time > self.time {
            self.flush()?;
            self.time = time;
        }
        let (Some(&probe), SignalValueRef::BitVec(bits)) = (self.probes.get(&net), value) else {
            return Ok(());
        };
        self.changed.push(probe);
        let Word { bytes, unknown, .. } = &mut self.now[probe];
        unknown.clear();
        if let Some(known) = bits.be_bytes().filter(|known| known.len() == bytes.len()) {
            bytes.copy_from_slice(known);
            // The bits above the width may hold anything.
            bytes[0] &= 0xff >> (bits.width().wrapping_neg() % 8);
            return Ok(());
        }
        bytes.fill(0);
        let len = bytes.len();
        for (at, bit) in bits.iter_lsb_to_msb().enumerate().take(8 * len) {
            let index = len - 1 - at / 8;
            match bit.as_ascii() {
                '0' | 'l' => {}
                '1' | 'h' => bytes[index] |= 1 << (at % 8),
                _ if unknown.last() == Some(&index) => {}
                _ => unknown.push(index),
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Stop> {
        self.changed.sort_unstable();
        self.changed.dedup();
        self.changed
            .retain(|&probe| self.before[probe] != self.now[probe]);
        let step = Step {
            time: self.time,
            before: &self.before,
            now: &self.now,
            changed: &self.changed,
        };
        let flow = (self.take)(&step)?;
        for probe in self.changed.drain(..) {
            self.before[probe]
                .bytes
                .copy_from_slice(&self.now[probe].bytes);
            self.before[probe]
                .unknown
                .clone_from(&self.now[probe].unknown);
        }
        flow.continue_value().ok_or(None)
    }

    /// Takes the changes of loaded signals, in the order of time.
    fn merge(&mut self, signals: &[wellen::Signal], times: &[u64]) -> Result<(), Stop> {
        let mut changes: Vec<_> = signals
            .iter()
            .map(|it| it.iter_changes().peekable())
            .collect();
        let firsts = changes.iter_mut().enumerate();
        let mut queue: BinaryHeap<_> = firsts
            .filter_map(|(at, it)| Some(Reverse((it.peek()?.0, at))))
            .collect();
        while let Some(Reverse((_, at))) = queue.pop()
            && let Some((time, value)) = changes[at].next()
        {
            self.change(times[time as usize], signals[at].signal_ref(), value)?;
            queue.extend(changes[at].peek().map(|next| Reverse((next.0, at))));
        }
        Ok(())
    }
}
