//! What the user can say in place of the reader's guesses.

use super::BusChoice;
use crate::wire::Start;

/// Each field that is `None` is guessed. Capture files describe themselves and take none.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub format: Option<Format>,
    pub start: Option<Start>,
    pub lane_order: Option<LaneOrder>,
    /// The width of the data bus in bytes.
    pub bus_bytes: Option<usize>,
    /// Empty for every bus that is found.
    pub buses: Vec<BusChoice>,
    /// The name of the signal that clocks the buses.
    pub clock: Option<String>,
}

/// The kinds of text dump.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Bytes in hex, with or without offsets.
    Hex,
    /// Bytes in decimal.
    Decimal,
    /// One bus word a line, with or without its control signals.
    Axis,
    /// A table with named columns, as Vivado's logic analyser exports it.
    Ila,
}

/// Where a printed word has the byte that is first on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneOrder {
    FirstByteLeft,
    /// AXI-Stream's own order: the first byte is `tdata[7:0]`.
    FirstByteRight,
}
