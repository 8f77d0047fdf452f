//! Capture files, text dumps and waveforms, in and out.
//!
//! [`Reader`] recognises its input by content and streams [`Record`]s; [`Writer`] and
//! [`PcapWriter`] store them.
//!
//! The pcap and pcapng code is our own because it must deliver the packet at which a file is cut
//! off, name the byte of a fault, and number frames as Wireshark does. `pcap-file` yields only
//! whole records.

mod ahead;
mod bus;
mod compression;
mod coverage;
mod decoder;
mod error;
mod file;
mod hidden;
mod link_layer;
mod options;
mod packets;
mod pcap;
mod pcapng;
mod plain;
mod reader;
mod record;
mod remarks;
mod rotation;
mod source;
mod text;
mod time;
mod tunnel;
mod waveform;
mod writer;

#[cfg(test)]
mod tests;

pub(crate) use ahead::Share;
pub use bus::{BusChoice, Buses, Origin};
pub use coverage::{Extent, LineCounts, Shortfall};
pub use error::{Error, Place};
pub use file::{Rereadable, open_file};
pub use options::{Format, LaneOrder, Options};
pub use packets::are_lanes_reversed;
pub(crate) use plain::{About, Plain, Shape};
pub use reader::Reader;
pub use record::{Direction, Record, UnknownByte};
pub use rotation::{FileSpan, Rotation};
pub use text::decode_text;
pub use time::SimTime;
pub use tunnel::unwrap as unwrap_tunnels;
pub use writer::{PcapWriter, Writer};

/// The longest packet that is read. Segmentation offload makes frames of up to half of this.
const MAX_PACKET_LEN: usize = 1 << 20;
