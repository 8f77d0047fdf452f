//! The interop table: softroce against Linux's rdma_rxe, in the lab. See docs/interop.md.

mod agent;
mod lab;
mod perftest;
mod process;
mod responder;
mod rows;
mod table;
mod targets;
mod trial;
mod wait;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;

use lab::Lab;
use table::Row;

/// Runs softroce against Linux's rdma_rxe in QEMU. Needs root and 'tools/lab/rxe-lab install'.
#[derive(Debug, Parser)]
struct Options {
    /// Run only the rows whose name holds one of these
    filters: Vec<String>,
    /// Run only the rows that cover every feature once
    #[arg(long)]
    quick: bool,
    /// Use the lab of this name (its RXE_LAB), which is up already, and leave it up
    #[arg(long, value_name = "NAME")]
    lab: Option<String>,
    /// Print the names of the rows and run nothing
    #[arg(long)]
    list: bool,
}

impl Options {
    fn selects(&self, row: &Row) -> bool {
        let is_named = |filter: &String| row.name.contains(filter);
        (row.quick || !self.quick) && (self.filters.is_empty() || self.filters.iter().any(is_named))
    }
}

fn run(options: &Options) -> Result<bool> {
    let mut rows = rows::all();
    rows.retain(|row| options.selects(row));
    ensure!(!rows.is_empty(), "no row matches; --list names them all");
    if options.list {
        rows.iter().for_each(|row| println!("{}", row.name));
        return Ok(true);
    }
    wait::catch_interrupts()?;
    process::build_product()?;
    let lab = match &options.lab {
        Some(name) => Lab::borrow(name)?,
        None => Lab::boot()?,
    };
    table::run(&lab, &rows)
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("softroce-interop: {error:#}");
            ExitCode::from(2)
        }
    }
}
