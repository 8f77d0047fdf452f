//! Each benchmark runs softroce and its yardstick in turn, several times, and gives their ratio.

mod check;
mod comparison;
mod veth;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Benchmark {
    /// The responder takes 4096-byte WRITEs over veth, beside bare frames on that link
    Write,
    /// `softroce check` reads a million packets, beside tshark
    Check,
}

/// Measures softroce beside what bounds it. Run it with `cargo run --release`.
#[derive(Debug, Parser)]
struct Arguments {
    /// Without one, all of them
    benchmarks: Vec<Benchmark>,

    /// How often each side runs
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    ensure!(
        !cfg!(debug_assertions),
        "a debug build measures nothing: add --release"
    );
    if !veth::is_isolated() {
        let built = Command::new(env!("CARGO"))
            .args([
                "build",
                "--release",
                "--quiet",
                "--package",
                "softroce",
                "--package",
                "softroce-speed",
            ])
            .status()?;
        ensure!(built.success(), "softroce did not build");
        return veth::run_isolated();
    }
    let is_wanted = |benchmark: &&Benchmark| {
        arguments.benchmarks.is_empty() || arguments.benchmarks.contains(benchmark)
    };
    for benchmark in Benchmark::value_variants().iter().filter(is_wanted) {
        match benchmark {
            Benchmark::Write => veth::measure(arguments.rounds)?,
            Benchmark::Check => check::measure(arguments.rounds)?,
        }
    }
    Ok(())
}

/// One of softroce's programs, which cargo puts beside this one.
fn program(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?
        .parent()
        .context("no directory")?
        .join(name))
}
