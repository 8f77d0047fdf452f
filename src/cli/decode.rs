//! `softroce decode`: one packet, field by field.

use std::collections::VecDeque;
use std::error::Error;
use std::io::{self, Cursor, IsTerminal, Read};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::exit::{Exit, Failure, Outcome, print};
use super::input::{InputArgs, input_name};
use crate::capture::{self, LaneOrder, Reader, Record};
use crate::diagnose::icrc::Search;
use crate::report::decode::{Bus, BusStart, Decoded};
use crate::wire::{Bth, Frame, Icrc, Qpn, ROCE_PORT};

/// How many other packets with a bad ICRC, on either side of the chosen one, are evidence.
const NEIGHBOURS: usize = 64;
/// How many packets on either side are kept whatever their ICRC, for what they left in a bus's lanes.
const RECENT: usize = 8;
/// How many frames past the chosen one are read to find them.
const LOOK_AHEAD: usize = 10_000;
/// More than any one packet takes in hex.
const MAX_TYPED: u64 = 1 << 18;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A capture or dump, or the packet in hex [default: standard input]
    #[arg(value_name = "FILE|HEX")]
    source: Vec<PathBuf>,

    /// The frame to decode, counted from 1 [default: the first RoCE packet]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    frame: Option<u64>,

    /// With --bus-width, which shows the CRC after each beat: where the first beat begins
    #[arg(
        long,
        value_name = "START",
        default_value = "ip",
        ignore_case = true,
        requires = "bus_width"
    )]
    beats_from: BusStart,

    #[command(flatten)]
    input: InputArgs,
}

/// A record that outlives the reader's buffer.
struct Kept {
    bytes: Vec<u8>,
    record: Record<'static>,
}

impl Kept {
    fn new(record: &Record<'_>) -> Kept {
        Kept {
            bytes: record.bytes.to_vec(),
            record: Record {
                bytes: &[],
                comment: None,
                ..*record
            },
        }
    }

    fn frame(&self) -> Frame<'_> {
        Frame::parse(&self.bytes, self.record.start, ROCE_PORT)
    }

    fn is_roce(&self) -> bool {
        self.frame().roce().is_some()
    }

    /// Nothing of such a packet can be judged.
    fn is_cut_in_bth(&self) -> bool {
        (self.frame().roce()).is_some_and(|roce| self.bytes.len() < roce.offset + Bth::LEN)
    }

    /// `None` unless its ICRC is bad.
    fn faulty_flow(&self) -> Option<(IpAddr, IpAddr, Option<Qpn>)> {
        let frame = self.frame();
        let roce = frame
            .roce()
            .filter(|roce| matches!(roce.icrc(), Icrc::Bad { .. }))?;
        let qpn = Bth::parse(&self.bytes[roce.offset..]).map(|bth| bth.dest_qpn);
        Some((roce.ip?.source, roce.ip?.destination, qpn))
    }
}

pub fn run(args: &Args) -> Outcome {
    let (name, reader) = open(args)?;
    let named = |error: &dyn std::fmt::Display| Failure::from(format!("{name}: {error}"));
    let mut reader = reader.map_err(|error| named(&error))?;
    let (chosen, mut neighbours) = choose(&mut reader, args.frame).map_err(|error| {
        reader
            .notes()
            .iter()
            .for_each(|note| anstream::eprintln!("note: {note}"));
        named(&error)
    })?;
    if chosen.faulty_flow().is_some()
        && let Err(error) = look_ahead(&mut reader, &chosen, &mut neighbours)
    {
        anstream::eprintln!("note: {name}: {error}");
    }
    for remark in reader.guesses().iter().chain(&reader.notes()) {
        anstream::eprintln!("note: {remark}");
    }
    if args.frame.is_none() && !chosen.is_roce() {
        anstream::eprintln!("note: {name} holds no RoCE packet; this is its first frame");
    }
    let decoded = Decoded {
        record: &Record {
            bytes: &chosen.bytes,
            ..chosen.record
        },
        frame: &chosen.frame(),
        search: &search(&chosen, &neighbours),
    };
    let bus = args.input.bus_width().map(|bits| Bus {
        bytes: bits / 8,
        starts_at: args.beats_from,
        first_byte_right: args.input.options().lane_order != Some(LaneOrder::FirstByteLeft),
    });
    print(|out| decoded.write(out, bus))?;
    Ok(match (chosen.is_roce(), decoded.is_faulty()) {
        (false, _) => Exit::NoRoce,
        (true, true) => Exit::Faults,
        (true, false) if chosen.is_cut_in_bth() => Exit::NoRoce,
        (true, false) => Exit::Clean,
    })
}

/// The input's name, and its reader.
fn open(args: &Args) -> Result<(String, Result<Reader<'static>, capture::Error>), Failure> {
    let file = |path: &Path| Ok((input_name(path), args.input.open(path)));
    let words: Vec<_> = args
        .source
        .iter()
        .map(|word| word.to_string_lossy())
        .collect();
    let text = words.join(" ");
    let is_hex = |c: char| c.is_ascii_hexdigit() || c.is_whitespace() || "xX:,-_\\{};".contains(c);
    match &args.source[..] {
        [] if io::stdin().is_terminal() => Err("give a file, or a packet in hex".into()),
        [] => Ok((input_name(Path::new("-")), typed(io::stdin(), args))),
        [_] if text == "-" => Ok((input_name(Path::new("-")), typed(io::stdin(), args))),
        [path] if path.exists() => file(path),
        _ if text.chars().all(is_hex) || text.contains('\n') => {
            let reader = typed(Cursor::new(text + "\n"), args);
            Ok(("the hex argument".to_owned(), reader))
        }
        [path] => file(path),
        _ => Err("give one file, or one packet in hex; --frame N picks a packet of a file".into()),
    }
}

/// One line of nothing but hex is one packet, however a person grouped its digits.
fn typed(
    mut input: impl Read + Send + 'static,
    args: &Args,
) -> Result<Reader<'static>, capture::Error> {
    let (mut head, options) = (Vec::new(), args.input.options());
    (input.by_ref().take(MAX_TYPED).read_to_end(&mut head))
        .map_err(|error| capture::Error::new(format!("cannot read: {error}")))?;
    let line = head.trim_ascii();
    let is_plain = line
        .iter()
        .all(|byte| byte.is_ascii_hexdigit() || b" \t".contains(byte));
    let widths: Vec<_> = line
        .split(u8::is_ascii_whitespace)
        .map(<[u8]>::len)
        .collect();
    if is_plain
        && widths.iter().all(|width| width % 2 == 0)
        && widths.iter().any(|&w| w != widths[0])
    {
        head.retain(|byte| !b" \t".contains(byte));
    }
    Reader::open(Cursor::new(head).chain(input), &options)
}

/// The wanted frame, and before it the last few packets and the last with a bad ICRC.
fn choose(
    reader: &mut Reader<'_>,
    wanted: Option<u64>,
) -> Result<(Kept, VecDeque<Kept>), Box<dyn Error>> {
    let (mut first, mut last_number, mut before) = (None, 0, VecDeque::new());
    while let Some(record) = reader.next_record()? {
        if record.is_gap() {
            continue;
        }
        let kept = Kept::new(&record);
        last_number = record.number;
        match wanted {
            Some(number) if number == record.number => return Ok((kept, before)),
            Some(number) if number < record.number => {
                return Err(format!("frame {number} holds no packet that can be read").into());
            }
            None if kept.is_roce() => return Ok((kept, before)),
            None => _ = first.get_or_insert(kept),
            Some(_) if kept.is_roce() => {
                before.truncate(NEIGHBOURS - 1);
                before.push_front(kept);
                if before
                    .get(RECENT)
                    .is_some_and(|old| old.faulty_flow().is_none())
                {
                    before.remove(RECENT);
                }
            }
            Some(_) => {}
        }
    }
    match (first, wanted) {
        (Some(first), _) => Ok((first, before)),
        (_, Some(number)) if last_number > 0 => {
            Err(format!("there is no frame {number}; the last is {last_number}").into())
        }
        _ => Err("it holds no packet".into()),
    }
}

fn look_ahead(
    reader: &mut Reader<'_>,
    chosen: &Kept,
    neighbours: &mut VecDeque<Kept>,
) -> Result<(), capture::Error> {
    let flow = chosen.faulty_flow();
    for distance in 0..LOOK_AHEAD {
        match reader.next_record()?.as_ref().map(Kept::new) {
            Some(kept) if neighbours.len() < 2 * NEIGHBOURS => {
                neighbours
                    .extend((distance < RECENT || kept.faulty_flow() == flow).then_some(kept));
            }
            _ => break,
        }
    }
    Ok(())
}

fn search(chosen: &Kept, neighbours: &VecDeque<Kept>) -> Search {
    let all = neighbours.iter().chain([chosen]);
    let mut frames: Vec<_> = all.map(|kept| (kept.record.number, kept.frame())).collect();
    frames.sort_by_key(|(number, _)| *number);
    Search::around(&frames, chosen.record.number)
}
