//! The options of every command that is the client of one server.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use super::declared::DeclaredArgs;
use super::exit::{Exit, Failure, Outcome};
use super::link::LinkArgs;
use super::output::{Output, Outputs};
use crate::bench::Fixed;
use crate::connect::spec::{self, parse_port};
use crate::link::Offload;
use crate::verbs::raw::RawDevice;
use crate::verbs::{Device, DeviceOptions};
use crate::wire::{Mac, Mtu, ROCE_PORT};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Link")]
pub struct ClientArgs {
    /// The server's address or name
    #[arg(help_heading = None)]
    server: String,

    /// Its port, in TCP or CM [default: the stock program's]
    #[arg(long, short, value_name = "PORT", value_parser = parse_port)]
    port: Option<u16>,

    #[command(flatten)]
    pub link: LinkArgs,

    /// The server's MAC, if it answers no ARP
    #[arg(long, value_name = "MAC", requires = "place")]
    mac: Option<Mac>,

    /// The UDP port of RoCE, in both directions
    #[arg(long, value_name = "PORT", default_value_t = ROCE_PORT, value_parser = parse_port)]
    pub udp_port: u16,

    /// The largest path MTU [default: what the link carries]
    #[arg(long, short, value_name = "BYTES", value_parser = spec::parse_mtu)]
    pub mtu: Option<Mtu>,

    /// Record both directions as pcapng
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<PathBuf>,

    #[command(flatten)]
    declared: DeclaredArgs,

    /// Knows the inputs, once [`Self::fixed`] has read them.
    #[arg(skip)]
    outputs: RefCell<Outputs>,
}

impl ClientArgs {
    pub fn server(&self, usual_port: u16) -> Result<SocketAddr, Failure> {
        let name = self.server.trim_matches(['[', ']']);
        let found = (name, self.port.unwrap_or(usual_port)).to_socket_addrs();
        let first = found.map_err(|error| format!("{name}: {error}"))?.next();
        let first = first.ok_or_else(|| format!("{name} has no address"))?;
        Ok(SocketAddr::new(first.ip().to_canonical(), first.port()))
    }

    pub fn source(&self) -> Option<IpAddr> {
        self.link.source()
    }

    pub fn fixed(&mut self) -> Result<Option<Fixed>, Failure> {
        let declared = std::mem::take(&mut self.declared).load_sparing(self.outputs.get_mut())?;
        Ok(Fixed::of(declared)?)
    }

    pub fn open(&self, server: SocketAddr, offload: Offload) -> Result<Device, Failure> {
        let recording = (self.outputs.borrow_mut()).open("--pcap", self.pcap.as_deref())?;
        let options = DeviceOptions::new().udp_port(self.udp_port);
        let options = options.offload(offload).peer_mac(self.mac);
        let options = self.pcap.iter().fold(options, DeviceOptions::record);
        let device = self.link.open(server.ip(), options)?;
        recording.into_iter().for_each(Output::keep);
        if self.link.sim.is_some() {
            // Its first frame measures the bus, by which the timeouts are then picked. If the design
            // is silent, the test will say so.
            _ = RawDevice::new(device.clone()).find_way(server.ip());
        }
        Ok(device)
    }
}

/// A test that has begun and fails is a result, not bad usage.
pub fn conclude(device: &Device, result: anyhow::Result<()>) -> Outcome {
    if let Some(why) = device.link_failure().filter(|_| result.is_err()) {
        return Err(format!("the test was cut short: {why}").into());
    }
    if let Err(error) = &result {
        anstream::eprintln!("error: {error:#}");
        for (latest, count) in device.drops() {
            anstream::eprintln!(
                "note: we dropped or refused {count}, the latest because: {latest}"
            );
        }
    }
    device.flush(Duration::from_secs(5))?;
    Ok(result.map_or(Exit::Faults, |()| Exit::Clean))
}

/// The code that was given, or else the usual one at the pace of the device's link.
pub fn ack_timeout(device: &Device, given: Option<u8>, usual: u8) -> u8 {
    given.unwrap_or(device.runtime().pace().scale_code(usual))
}

/// For `--ack-timeout`.
pub fn parse_timeout_code(text: &str) -> Result<u8, String> {
    spec::parse_number(text, 31)
}
