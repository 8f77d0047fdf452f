//! What the project's own programs, tools and benchmarks need. It may change in any release.

pub use crate::cli::{Simulator, softroce, softroce_responder};

pub mod link {
    pub use crate::link::{Batch, Link, PacketLink, PacketOptions, Received};
}

pub mod wire {
    pub use crate::wire::{
        Aeth, Credits, Envelope, Frame, Headers, Icrc, Mac, Nak, Opcode, Packet, Psn, Qpn,
        ROCE_PORT, Reth, Start, Syndrome,
    };
}

pub mod capture {
    pub use crate::capture::{PcapWriter, Record};
}

/// The device of a program that `softroce run` has started.
pub mod launch {
    pub use crate::device::launch::{explains, interface, open_device};
}

/// What the interop table sends its hand-made packets with.
pub mod probe {
    pub use crate::connect::spec::access_letters;
    pub use crate::device::probe::*;
    pub use crate::link::{Filter, PacketLink, PacketOptions, own_mac};
    pub use crate::rules::{Access, QpState};
    pub use crate::wire::{Gid, Mac, Mtu, Opcode, Psn, Qpn, Vlan, Vlans};
}
