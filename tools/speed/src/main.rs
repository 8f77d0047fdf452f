//! Each benchmark runs softroce and its yardstick in turn, several times, and gives their ratio.

mod backlog;
mod bare;
mod captures;
mod check;
mod devices;
mod engine;
mod formats;
mod guests;
mod mpi;
mod network;
mod process;
mod programs;
mod responder;
mod rsockets;
mod setup;
mod simulators;
mod stock;
mod table;
mod tcp;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use network::Network;
use table::Table;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Benchmark {
    /// Stock perftest under softroce run on one host, beside ucx_perftest
    Host,
    /// The same across a veth pair
    Veth,
    /// Open MPI's allreduce under softroce run, beside the same over TCP
    Mpi,
    /// Stock rstream on rsockets, beside the same on TCP
    Rsockets,
    /// Starting, connecting, registering and the C library's calls under softroce run
    Setup,
    /// A design in Verilator with the DPI adapter and with the cable, beside the design alone
    Dpi,
    /// The same in Icarus with cocotb. python3 must have our package, with cocotb 2
    Cocotb,
    /// WRITE, READ and SEND between two devices in single frames, beside bare frames
    Frames,
    /// The same as they are by default, with segmentation offload, beside iperf3 and ucx_perftest
    Offload,
    /// Small WRITEs back and forth, beside bare frames
    Latency,
    /// The engine with no link, beside a CRC and a copy, and with many queue pairs
    Engine,
    /// softroce-responder beside bare frames, under overload, and under loss
    Responder,
    /// Its cost for each frame of a ring that is full already, on one thread and on two
    Backlog,
    /// softroce check beside tshark and text2pcap, with many queue pairs, and in each format
    Check,
    /// Stock perftest between two guests of the lab, beside rxe. It needs root
    Guests,
}

/// Measures softroce beside what bounds it. Run it with `cargo run --release`.
#[derive(Debug, Parser)]
struct Arguments {
    /// Without one, all of them
    benchmarks: Vec<Benchmark>,

    /// How often each side runs
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,

    /// Also write the results to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Use the lab of this name, which is up with two guests
    #[arg(long, value_name = "NAME")]
    lab: Option<String>,
}

fn main() -> Result<()> {
    let mut arguments = Arguments::parse();
    ensure!(
        !cfg!(debug_assertions),
        "a debug build measures nothing: add --release"
    );
    if !network::is_isolated() {
        let build = "build --release --quiet -p softroce -p softroce-dpi -p softroce-speed";
        process::output(Command::new(env!("CARGO")).args(build.split(' ')))?;
        return network::run_isolated();
    }
    if arguments.benchmarks.is_empty() {
        arguments.benchmarks = Benchmark::value_variants().to_vec();
    }
    let (network, mut table) = (Network::new()?, Table::new(arguments.rounds));
    for benchmark in arguments.benchmarks {
        match benchmark {
            Benchmark::Host => stock::on_one_host(&network, &mut table)?,
            Benchmark::Veth => stock::across_veth(&network, &mut table)?,
            Benchmark::Mpi => mpi::measure(&mut table)?,
            Benchmark::Rsockets => rsockets::measure(&mut table)?,
            Benchmark::Setup => setup::measure(&mut table)?,
            Benchmark::Dpi => simulators::dpi(&mut table)?,
            Benchmark::Cocotb => simulators::cocotb(&mut table)?,
            Benchmark::Frames => devices::beside_bare_frames(&network, &mut table)?,
            Benchmark::Offload => devices::beside_tcp(&network, &mut table)?,
            Benchmark::Latency => devices::latency(&network, &mut table)?,
            Benchmark::Engine => engine::measure(&mut table)?,
            Benchmark::Responder => responder::measure(&network, &mut table)?,
            Benchmark::Backlog => backlog::measure(&network, &mut table)?,
            Benchmark::Check => check::measure(&mut table)?,
            Benchmark::Guests => guests::measure(arguments.lab.as_deref(), &mut table)?,
        }
    }
    arguments
        .json
        .iter()
        .try_for_each(|path| table.write_json(path))
}
