//! The link options of every command that talks to one server.

use std::net::{IpAddr, UdpSocket};
use std::path::PathBuf;

use softroce_io::{Place, Sharing};

use super::exit::Failure;
use super::marking::MarkingArgs;
use crate::connect::spec;
use crate::link::UdpLink;
use crate::verbs::{Device, DeviceOptions};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Link")]
pub struct LinkArgs {
    /// The interface to use; without CAP_NET_RAW, through UDP sockets [default: a UDP socket, or the way to a softroce of this host]
    #[arg(long, short, value_name = "IF", group = "place")]
    pub iface: Option<String>,

    /// Attach to the simulation that listens at this path instead
    #[arg(long, value_name = "PATH", group = "place", requires = "ip")]
    pub sim: Option<PathBuf>,

    /// An address of our own, on that interface or in that simulation
    #[arg(long, value_name = "ADDRESS", value_parser = spec::parse_address, requires = "place")]
    pub ip: Option<IpAddr>,

    /// The VLAN of that address
    #[arg(long, value_name = "ID", requires = "ip")]
    pub vlan: Option<u16>,

    /// Which of the host's addresses is our GID [default: the one that reaches the server]
    #[arg(long, value_name = "ADDRESS", value_parser = spec::parse_address, conflicts_with = "ip")]
    source: Option<IpAddr>,

    #[command(flatten)]
    pub marking: MarkingArgs,
}

impl LinkArgs {
    /// Our GID, if the user has named it.
    pub fn source(&self) -> Option<IpAddr> {
        self.ip.or(self.source)
    }

    /// For a command that is about to use the kernel's TCP, which would not reach the design.
    pub fn refuse_tcp(&self) -> Result<(), Failure> {
        match self.sim {
            Some(_) => Err("--sim has no TCP handshake; connect with -R, or give the design's numbers with --qp".into()),
            None => Ok(()),
        }
    }

    pub fn open(&self, server: IpAddr, options: DeviceOptions) -> Result<Device, Failure> {
        let options = options.marking(self.marking.into());
        let options = (self.ip.into_iter()).fold(options, DeviceOptions::own_address);
        let options = self.vlan.into_iter().fold(options, DeviceOptions::vlan);
        let named = self.iface.clone().map(Place::Interface);
        let named = named.or(self.sim.clone().map(Place::Simulator));
        if let Some(place) = named.or_else(|| Place::of_process_at(server)) {
            return Ok(options.open_at(place, Sharing::Slot)?);
        }
        let source = self.source.map_or_else(|| routed_source(server), Ok)?;
        if source.is_ipv4() {
            anstream::eprintln!("note: without --iface, {}", UdpLink::CAVEAT);
        }
        Ok(options.open_udp(&[source])?)
    }
}

/// Connecting a UDP socket sends nothing.
fn routed_source(server: IpAddr) -> Result<IpAddr, String> {
    let any = if server.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    };
    let source = UdpSocket::bind(any).and_then(|socket| {
        socket.connect((server, crate::wire::ROCE_PORT))?;
        socket.local_addr()
    });
    let failure = |error| format!("there is no route to {server}: {error}");
    source.map(|source| source.ip()).map_err(failure)
}
