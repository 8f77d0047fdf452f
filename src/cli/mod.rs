//! One file per command: arguments and wiring only.

mod declared;
mod exit;
mod input;

use std::process::ExitCode;

/// A RoCEv2 endpoint in user space that says why a packet was ignored.
#[derive(Debug, clap::Parser)]
#[command(name = "softroce", version)]
enum Command {}

/// The `softroce` program.
pub fn softroce() -> ExitCode {
    exit::run(|command: Command| match command {})
}
