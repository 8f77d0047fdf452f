//! One file per command: arguments and wiring only.

mod bench;
mod check;
mod client;
mod declared;
mod decode;
mod demo;
mod doctor;
mod exit;
mod explain;
mod faults;
mod input;
mod judging;
mod link;
mod marking;
mod offload;
mod output;
mod ping;
mod policy;
mod probe;
mod replay;
mod requester;
mod responder;
mod run;

use std::process::ExitCode;

pub use requester::requester;
pub use responder::{
    simulator::{simulator, simulator_with_frames},
    softroce_responder,
};

/// A RoCEv2 endpoint in user space that says why a packet was ignored.
#[derive(Debug, clap::Parser)]
#[command(name = "softroce", version)]
enum Command {
    /// Watch the responder take good and bad packets, with no root and no set-up
    Demo,
    /// Name every mistake in a capture or a dump, with its cause
    Check(check::Args),
    /// Give the recorded requests to our engine, and compare its answers with the recorded ones
    Replay(replay::Args),
    /// Show one packet: its fields, its ICRC step by step, and the corrected frame
    Decode(decode::Args),
    /// Say what an identifier, a completion status, a counter or an error message means
    Explain(explain::Args),
    /// Measure bandwidth or latency against a perftest server, our responder or fixed numbers
    Bench(bench::Args),
    /// Send data to an rping server, or to fixed numbers, and check what comes back
    Ping(ping::Args),
    /// Send right and wrong packets to a responder under test, and grade its answers
    Probe(probe::Args),
    /// Run an unmodified verbs program on a softroce device
    Run(run::Args),
    /// Find the set-up faults that stop the first packet, each with its fix
    Doctor(doctor::Args),
}

/// The `softroce` program.
pub fn softroce() -> ExitCode {
    softroce_with(std::env::args_os().collect()).into()
}

/// The same for Python's package, which has its own `argv`. Returns the exit status.
pub fn softroce_with(words: Vec<std::ffi::OsString>) -> u8 {
    let exit = exit::run(words, |command: Command| {
        // The others have reports of their own, and the probe draws refusals on purpose.
        if matches!(command, Command::Bench(_) | Command::Ping(_)) {
            crate::report::log::to_stderr();
        }
        match command {
            Command::Demo => demo::run(),
            Command::Check(args) => check::run(args),
            Command::Replay(args) => replay::run(args),
            Command::Bench(args) => bench::run(args),
            Command::Ping(args) => ping::run(args),
            Command::Probe(args) => probe::run(args),
            Command::Run(args) => run::run(args),
            Command::Decode(args) => decode::run(&args),
            Command::Doctor(args) => doctor::run(args),
            Command::Explain(args) => explain::run(&args),
        }
    });
    exit as u8
}

/// Those of both programs, for their manual pages and completions.
pub fn command_lines() -> [clap::Command; 2] {
    use clap::CommandFactory;
    [Command::command(), responder::Arguments::command()]
}
