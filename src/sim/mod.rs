//! softroce in a simulator's time: the same engine, faults and reports, with no link and no clock.
//!
//! The simulator gives an [`End`] each frame with its time, and asks for the frames that are due.
//! The end is a responder ([`Simulator`]), a [`Requester`], or a [`Cable`] to the commands.

mod any;
mod requester;
mod responder;

use std::time::Duration;

pub use any::AnyEnd;
pub use requester::{Completion, Peer, Request, Requester};
pub use responder::{Bus, Simulator};
pub use softroce_io::Cable;

pub use crate::capture::are_lanes_reversed;
pub use crate::responder::Config;
pub use crate::wire::Start;

/// What a design's bus is joined to. Time never goes back.
pub trait End {
    /// Takes one frame from the design.
    fn receive(&mut self, time: Duration, frame: &[u8]);

    /// The next frame that is due at this time. It is called when the bus is free to send one.
    fn transmit(&mut self, time: Duration) -> Option<Vec<u8>>;

    /// When [`Self::transmit`] should next be called, if no frame comes.
    fn next_wake(&mut self) -> Option<Duration>;

    /// What it has printed since the last call.
    fn take_log(&mut self) -> String;
}

impl End for Cable {
    fn receive(&mut self, time: Duration, frame: &[u8]) {
        Cable::receive(self, time, frame);
    }

    fn transmit(&mut self, time: Duration) -> Option<Vec<u8>> {
        Cable::transmit(self, time)
    }

    fn next_wake(&mut self) -> Option<Duration> {
        Some(Cable::next_wake(self))
    }

    fn take_log(&mut self) -> String {
        Cable::take_log(self)
    }
}

/// Where frames begin, by its name: `ethernet`, `ip` or `bth`.
pub fn parse_start(name: &str) -> Result<Start, String> {
    match name.to_lowercase().as_str() {
        "ethernet" => Ok(Start::Ethernet),
        "ip" => Ok(Start::Ip),
        "bth" => Ok(Start::Bth),
        _ => Err(format!("frames start at ethernet, ip or bth, not '{name}'")),
    }
}
