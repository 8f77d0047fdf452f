//! `softroce ping`: rping's client.

use super::client::{ClientArgs, ack_timeout, conclude, parse_timeout_code};
use super::exit::{Outcome, print};
use crate::bench::{Ping, Pong};
use crate::connect::rping;
use crate::connect::spec::parse_count;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// How many pings
    #[arg(long, short = 'C', value_name = "N", default_value = "3", value_parser = |text: &str| parse_count(text, u64::MAX))]
    count: u64,

    /// The bytes of each. A stock server's -S must be no less
    #[arg(long, short = 'S', value_name = "SIZE", default_value = "64", value_parser = |text: &str| parse_count(text, 1 << 20))]
    size: u64,

    /// Wait 4.096 us times 2 to this power for an ACK [default: 16, or with --sim what suits the bus]
    #[arg(long, short = 'u', value_name = "CODE", value_parser = parse_timeout_code)]
    ack_timeout: Option<u8>,

    #[command(flatten)]
    client: ClientArgs,
}

pub fn run(mut args: Args) -> Outcome {
    let (server, fixed) = (args.client.server(rping::PORT)?, args.client.fixed()?);
    let device = args.client.open(server, crate::link::Offload::Off)?;
    let ping = Ping {
        server,
        source: args.client.source(),
        fixed,
        mtu: args.client.mtu,
        size: args.size as usize,
        count: args.count,
        ack_timeout: ack_timeout(&device, args.ack_timeout, 16),
    };
    let (size, server, mut printed) = (ping.size, ping.server.ip(), Ok(()));
    let result = ping.run(&device, &mut |Pong { number, time }| {
        let line = format!("{size} bytes from {server}: ping {number}, intact, {time:.1?}");
        if printed.is_ok() {
            printed = print(|out| writeln!(out, "{line}"));
        }
    });
    printed?;
    conclude(&device, result)
}
