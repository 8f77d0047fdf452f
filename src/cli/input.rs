//! The options and the opening of an input, for every command that reads packets.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::Path;

use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::capture::{
    BusChoice, Error, Format, LaneOrder, Options, Reader, Rereadable, Rotation, open_file,
};
use crate::wire::Start;

/// A shorter file is read before a bar could be seen.
const PROGRESS_FROM_BYTES: u64 = 32 << 20;
const MAX_BUS_BITS: usize = 8192;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Text dumps and waveforms (each is guessed unless given)")]
pub struct InputArgs {
    /// The kind of dump
    #[arg(long, value_name = "KIND", ignore_case = true)]
    input_format: Option<FormatArg>,

    /// The header that each packet begins with
    #[arg(long, value_name = "HEADER", ignore_case = true)]
    starts_at: Option<StartArg>,

    /// The end of a printed word that holds the byte sent first
    #[arg(long, value_name = "END", ignore_case = true)]
    first_byte: Option<FirstByteArg>,

    /// The width of the data bus in bits
    #[arg(long, value_name = "BITS", value_parser = bus_bits)]
    bus_width: Option<usize>,

    /// Read only this bus: a part of its name, TX+RX for a link, or data=SIGNAL,valid=SIGNAL,last=SIGNAL
    ///
    /// The other signals are keep, last_be, empty, first and ready; control for XGMII; and enable and
    /// error for GMII. Give the option once for each bus or link.
    #[arg(long, value_name = "BUS")]
    bus: Vec<BusChoice>,

    /// The signal at whose rising edges the buses are sampled
    #[arg(long, value_name = "SIGNAL")]
    clock: Option<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum FormatArg {
    /// Bytes in hex, with or without offsets
    Hex,
    /// Bytes in decimal, such as a Python list
    Decimal,
    /// One bus word a line, with or without tkeep and tlast
    Axis,
    /// A table with named columns, such as Vivado's ILA CSV
    Ila,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum StartArg {
    Ethernet,
    Ip,
    Grh,
    Bth,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum FirstByteArg {
    Left,
    Right,
}

fn bus_bits(text: &str) -> Result<usize, String> {
    text.parse()
        .ok()
        .filter(|bits: &usize| (8..=MAX_BUS_BITS).contains(bits) && bits.is_multiple_of(8))
        .ok_or_else(|| format!("give a multiple of 8 from 8 to {MAX_BUS_BITS}"))
}

impl InputArgs {
    pub fn options(&self) -> Options {
        Options {
            format: self.input_format.map(|format| match format {
                FormatArg::Hex => Format::Hex,
                FormatArg::Decimal => Format::Decimal,
                FormatArg::Axis => Format::Axis,
                FormatArg::Ila => Format::Ila,
            }),
            start: self.starts_at.map(|start| match start {
                StartArg::Ethernet => Start::Ethernet,
                StartArg::Ip => Start::Ip,
                StartArg::Grh => Start::Grh,
                StartArg::Bth => Start::Bth,
            }),
            lane_order: self.first_byte.map(|end| match end {
                FirstByteArg::Left => LaneOrder::FirstByteLeft,
                FirstByteArg::Right => LaneOrder::FirstByteRight,
            }),
            bus_bytes: self.bus_width.map(|bits| bits / 8),
            buses: self.bus.clone(),
            clock: self.clock.clone(),
        }
    }

    /// The width of the data bus in bits, if it was given.
    pub fn bus_width(&self) -> Option<usize> {
        self.bus_width
    }

    /// Opens a file, or standard input for `-`. Errors do not name it: prefix [`input_name`].
    ///
    /// A long file shows a progress bar on a terminal until the reader is dropped.
    pub fn open(&self, path: &Path) -> Result<Reader<'static>, Error> {
        match is_standard_input(path) {
            true => Reader::open(io::stdin(), &self.options()),
            false => self.read(open_file(path)?),
        }
    }

    pub fn read(&self, file: File) -> Result<Reader<'static>, Error> {
        let len = file.metadata().map_or(0, |metadata| metadata.len());
        let bar = progress_bar(len);
        Reader::open_file(file, &self.options(), |file| {
            bar.set_position(0);
            bar.wrap_read(file)
        })
    }

    pub fn read_rotation(rotation: &Rotation) -> Reader<'static> {
        let bar = progress_bar(rotation.len);
        rotation.reader(move |file| bar.wrap_read(file))
    }

    /// Opens an input that is to be read more than once.
    pub fn keep(path: &Path) -> Result<Rereadable, Error> {
        match is_standard_input(path) {
            true => Rereadable::of_stream(io::stdin()),
            false => Rereadable::of_file(open_file(path)?),
        }
    }
}

/// What to call the input in messages.
pub fn input_name(path: &Path) -> String {
    if is_standard_input(path) {
        "standard input".to_owned()
    } else {
        path.display().to_string()
    }
}

pub fn is_standard_input(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn progress_bar(len: u64) -> ProgressBar {
    if len < PROGRESS_FROM_BYTES || !io::stderr().is_terminal() {
        return ProgressBar::hidden();
    }
    let style =
        ProgressStyle::with_template("reading {wide_bar} {bytes}/{total_bytes}, {eta} left")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(len)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}
