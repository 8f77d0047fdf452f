//! From rows of bytes to packets. A row is a line of a dump or a beat of a bus.
//!
//! An [`Assembler`] puts rows in wire order and cuts them into packets. It is not told their byte
//! order or their first header: [`best_layout`] tries each on the first rows.

mod assemble;
mod layout;
mod row;
mod score;
mod trial;
mod unknown;

pub use assemble::{Assembler, Packet};
pub use layout::Layout;
pub use row::{Event, Framing, Keep, PerByte, Row};
pub use score::{are_lanes_reversed, is_misread};
pub use trial::{Shape, Trial, best_layout, rows, try_layout};

/// Twice what an IP header can announce. A packet that is made of rows is refused at twice this.
pub const MAX_ROWS_PACKET_LEN: usize = 128 << 10;
