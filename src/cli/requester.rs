//! A simulator's requester from options like those of `softroce ping`, as DPI and Python take them.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::Parser;

use super::client::parse_timeout_code;
use super::declared::DeclaredArgs;
use super::exit::{Failure, one_line};
use super::faults::FaultArgs;
use super::output::{Output, Outputs};
use crate::connect::handshake;
use crate::connect::spec::{self, QpSpec, parse_port};
use crate::endpoint::LowerHeaders;
use crate::sim::{Peer, Requester, Start, parse_start};
use crate::wire::{Mac, Mtu, ROCE_PORT, Transport};

#[derive(Debug, Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
struct Args {
    #[arg(value_parser = spec::parse_address)]
    design: Option<IpAddr>,

    #[arg(long, value_name = "ADDRESS", value_parser = spec::parse_address)]
    ip: Option<IpAddr>,

    #[arg(long, value_name = "MAC")]
    mac: Option<Mac>,

    #[arg(long, short, value_name = "PORT", default_value_t = handshake::PORT, value_parser = parse_port)]
    port: u16,

    #[arg(long, value_name = "PORT", default_value_t = ROCE_PORT, value_parser = parse_port)]
    udp_port: u16,

    #[arg(long, short, value_name = "BYTES", value_parser = spec::parse_mtu, conflicts_with = "qp")]
    mtu: Option<Mtu>,

    #[arg(long, short = 'u', value_name = "CODE", value_parser = parse_timeout_code)]
    ack_timeout: Option<u8>,

    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,

    #[command(flatten)]
    declared: DeclaredArgs,

    #[command(flatten)]
    faults: FaultArgs,
}

/// Frames begin at `ethernet`, `ip` or `bth`.
pub fn requester(options: &[String], starts_at: &str) -> Result<Requester, String> {
    open(options, starts_at).map_err(Failure::into_message)
}

fn open(options: &[String], starts_at: &str) -> Result<Requester, Failure> {
    let start = parse_start(starts_at)?;
    let args = Args::try_parse_from(options).map_err(|error| one_line(&error))?;
    let [design, own_address] = match (
        args.design,
        args.ip,
        LowerHeaders::UNADDRESSED.map(IpAddr::from),
    ) {
        (Some(design), Some(own), _) => [design, own],
        (design, own, usual) if start == Start::Bth => {
            [design.unwrap_or(usual[0]), own.unwrap_or(usual[1])]
        }
        _ => return Err("give the design's address, and ours with --ip".into()),
    };
    let mut outputs = Outputs::default();
    let mut declared = args.declared.load_sparing(&mut outputs)?;
    if declared.qps.len() > 1 || declared.qps.iter().any(|qp| qp.transport == Transport::Ud) {
        return Err(
            "a requester has one RC or UC queue pair; give one --qp, or none for CM".into(),
        );
    } else if (declared.regions.iter()).any(|it| it.load.is_some() || it.dump.is_some()) {
        return Err(
            "a requester's --mr takes no load= or dump=; use its read and write calls".into(),
        );
    }
    let recording = outputs.open("--pcap", args.pcap.as_deref())?;
    let mut faults = args.faults.spec();
    faults.fill_from(declared.bench);
    let requester = Requester::new(Peer {
        start,
        address: SocketAddr::new(design, args.port),
        own_address,
        mac: args.mac,
        udp_port: args.udp_port,
        qp: declared.qps.pop(),
        mtu: args.mtu.unwrap_or(QpSpec::DEFAULT_MTU),
        ack_timeout: args.ack_timeout,
        regions: declared.regions,
        faults,
        pcap: args.pcap,
    })?;
    recording.into_iter().for_each(Output::keep);
    Ok(requester)
}
