//! `softroce bench`: perftest's client.

use std::io::Write;

use super::client::{ClientArgs, ack_timeout, conclude, parse_timeout_code};
use super::exit::{Outcome, print};
use crate::bench::{Bench, Connect, Figures, Progress};
use crate::connect::handshake::{self, MAX_QPS, Method, Test, Verb};
use crate::connect::spec::{self, parse_count};
use crate::report::findings::json;
use crate::responder::TestName;
use crate::wire::{MAX_MESSAGE, Transport};

/// That of perftest's `-a`.
const LARGEST_OF_ALL: u64 = 1 << 23;
const MAX_DEPTH: u64 = 1 << 15;
/// perftest's counts would take a simulator hours.
const SIMULATED_ITERATIONS: u64 = 10;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// write, read, send or atomic, with _bw or _lat. A stock server needs the same test and options
    test: TestName,

    /// The message size [default: 64K for bandwidth, 2 for latency]
    #[arg(long, short, value_name = "SIZE", value_parser = |text: &str| parse_count(text, MAX_MESSAGE))]
    size: Option<u64>,

    /// Every power of two from 2 bytes to 8M
    #[arg(long, short, conflicts_with = "size")]
    all: bool,

    /// The messages of each queue pair [default: 1000, for write_bw 5000, with --sim 10]
    #[arg(long, short = 'n', value_name = "N", value_parser = |text: &str| parse_count(text, 1 << 30))]
    iterations: Option<u64>,

    /// How many queue pairs
    #[arg(long, short, value_name = "N", default_value = "1", value_parser = |text: &str| parse_count(text, MAX_QPS as u64))]
    qps: u64,

    /// How many messages each has outstanding
    #[arg(long, short = 't', value_name = "N", default_value = "128", value_parser = |text: &str| parse_count(text, MAX_DEPTH))]
    depth: u64,

    /// rc, uc or ud [default: rc, or the type of --qp]
    #[arg(long, short = 'c', value_name = "TYPE", value_parser = spec::parse_transport)]
    transport: Option<Transport>,

    /// Connect by RDMA-CM, not TCP: as perftest does, or with --mr, plainly
    #[arg(long, short = 'R', conflicts_with = "qp")]
    cm: bool,

    /// The server sends too, at the same time
    #[arg(long, short)]
    bidirectional: bool,

    /// Report to the server in Gb/s, not MiB/s. Give it if the server has it
    #[arg(long = "report-gbits", alias = "report_gbits")]
    report_gbits: bool,

    /// Do not compare options with a server of version 6.29 or later
    #[arg(long)]
    no_negotiation: bool,

    /// Compare and swap in an atomic test, not fetch and add
    #[arg(long)]
    compare_swap: bool,

    /// Wait 4.096 us times 2 to this power for an ACK [default: 14, or with --sim what suits the bus]
    #[arg(long, short = 'u', value_name = "CODE", value_parser = parse_timeout_code)]
    ack_timeout: Option<u8>,

    /// Check the data: read WRITEs back, compare READs, count atomics, expect SENDs echoed
    #[arg(long)]
    check: bool,

    #[command(flatten)]
    offload: super::offload::OffloadArgs,

    /// Print one JSON document
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    client: ClientArgs,
}

pub fn run(mut args: Args) -> Outcome {
    let usual = Test::new(args.test.verb, !args.test.latency);
    let fixed = args.client.fixed()?;
    let given = fixed.as_ref().map_or(&[][..], |fixed| &fixed.qps);
    if given.is_empty() && !args.cm {
        if fixed.is_some() {
            return Err(
                "--mr needs -R or --qp: perftest's TCP handshake gives its own region".into(),
            );
        }
        args.client.link.refuse_tcp()?;
    }
    let declared = given.first().map(|qp| qp.transport);
    let simulated = args.client.link.sim.as_ref().map(|_| SIMULATED_ITERATIONS);
    if let Some((asked, declared)) = args.transport.zip(declared).filter(|(a, b)| a != b) {
        let why = format!("-c asks for {asked}, and the QP of --qp is {declared}; give it type=");
        return Err(why.into());
    }
    let test = Test {
        transport: declared.or(args.transport).or(Some(Transport::Rc)),
        method: if args.all {
            Method::AllSizes
        } else {
            Method::OneSize
        },
        size: if args.all {
            LARGEST_OF_ALL
        } else {
            args.size.unwrap_or(usual.size)
        },
        iterations: args.iterations.or(simulated).unwrap_or(usual.iterations),
        qps: match given.len() {
            0 => args.qps as u32,
            count => count as u32,
        },
        fetch_add: usual.verb == Verb::Atomic && !args.compare_swap,
        gigabits: args.report_gbits,
        bidirectional: args.bidirectional,
        ..usual
    };
    let mut bench = Bench {
        test,
        way: fixed.map_or(
            if args.cm { Connect::Cm } else { Connect::Tcp },
            Connect::Fixed,
        ),
        server: args.client.server(handshake::PORT)?,
        source: args.client.source(),
        mtu: args.client.mtu,
        depth: args.depth as usize,
        ack_timeout: 0,
        checks: args.check,
        negotiates: !args.no_negotiation,
    };
    bench.validate()?;
    let device = args.client.open(bench.server, args.offload.into())?;
    bench.ack_timeout = ack_timeout(&device, args.ack_timeout, 14);
    if test.transport == Some(Transport::Ud) && args.size.is_none() {
        // As perftest does.
        bench.test.size = test
            .size
            .min(bench.mtu.unwrap_or(device.mtu()).bytes().into());
    }
    let mut results = Vec::new();
    let result = bench.run(&device, &mut |progress| {
        let figures = match progress {
            Progress::Note(note) => return anstream::eprintln!("note: {note}"),
            Progress::Result(figures) => figures,
        };
        if !args.json {
            // A failure to print shows again below.
            print(|out| write_row(out, &figures, results.is_empty())).ok();
        }
        results.push(figures);
    });
    let error = result.as_ref().err().map(|error| format!("{error:#}"));
    let document = serde_json::json!({ "version": 1, "results": results, "error": error });
    print(|out| {
        if args.json {
            json::write(out, &document)
        } else {
            out.flush()
        }
    })?;
    conclude(&device, result)
}

fn write_row(out: &mut dyn Write, figures: &Figures, is_first: bool) -> std::io::Result<()> {
    let mut columns = match figures.latency_us {
        Some(us) => vec![
            ("min us", us.min),
            ("median us", us.median),
            ("99% us", us.p99),
            ("max us", us.max),
        ],
        None => vec![
            ("Gb/s", figures.gigabits_per_second),
            ("messages/s", figures.messages_per_second),
        ],
    };
    if let Some(server) = figures.server {
        let both = figures.gigabits_per_second + server.gigabits_per_second;
        columns.extend([
            ("server Gb/s", server.gigabits_per_second),
            ("both Gb/s", both),
        ]);
    }
    if is_first {
        let names: String = columns
            .iter()
            .map(|(name, _)| format!("{name:>14}"))
            .collect();
        writeln!(out, "{:>10}{:>12}{names}", "bytes", "messages")?;
    }
    let values: String = columns
        .iter()
        .map(|(_, value)| format!("{value:14.3}"))
        .collect();
    let checked = if figures.checked {
        "  data checked"
    } else {
        ""
    };
    writeln!(
        out,
        "{:10}{:12}{values}{checked}",
        figures.size, figures.messages
    )
}
