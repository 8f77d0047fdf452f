//! `softroce run`.

mod library;
mod supervisor;
mod verdict;

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use self::library::Library;
use self::supervisor::{Plan, supervise};
use self::verdict::Verdict;
use super::exit::{Failure, Outcome};
use super::faults::FaultArgs;
use super::marking::MarkingArgs;
use super::offload::OffloadArgs;
use super::output::{Output, Outputs};
use crate::connect::spec;
use crate::endpoint::framer::Marking;
use crate::launch::Launch;
use crate::link::Interface;
use crate::report::live::parts;
use crate::wire::{Mac, Mtu};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The Ethernet interface whose addresses the device has [default: it reaches only this host]
    #[arg(short, long, value_name = "IF", group = "place")]
    iface: Option<String>,

    /// Attach the device to the simulation that listens at this path instead
    #[arg(long, value_name = "PATH", group = "place", requires = "ip")]
    sim: Option<PathBuf>,

    /// An address of the device's own, on that interface or in that simulation. One process can have it
    #[arg(long, value_name = "ADDRESS", value_parser = spec::parse_address, requires = "place")]
    ip: Option<IpAddr>,

    /// The peer's MAC, if it answers no ARP
    #[arg(long, value_name = "MAC", requires = "place")]
    mac: Option<Mac>,

    /// The port's path MTU, for a design that takes less than 4096. Programs that use CM ask for it
    #[arg(long, value_name = "BYTES", value_parser = spec::parse_mtu, requires = "sim")]
    mtu: Option<Mtu>,

    #[command(flatten)]
    offload: OffloadArgs,

    /// Write one JSON event a line. Further processes write to FILE.PID
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Record both directions as pcapng, with each verdict as its packet's comment
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,

    /// Do not explain failures on standard error
    #[arg(short, long)]
    quiet: bool,

    /// Exit with status 3 if the program succeeds without any RDMA traffic, as after a fallback to TCP
    #[arg(long)]
    require_traffic: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,

    #[command(flatten)]
    marking: MarkingArgs,

    #[command(flatten)]
    faults: FaultArgs,
}

pub fn run(args: Args) -> Outcome {
    let bench = args.faults.spec();
    let marking = Marking::from(args.marking);
    if let Some(name) = &args.iface {
        Interface::find(name)
            .map_err(Failure::with_fix)?
            .check_marking(marking)?;
    }
    let library = Library::find()?;
    let [json, pcap] = begin_reports([args.json, args.pcap], &args.command, library.path())?;
    let launch = Launch {
        interface: args.iface,
        simulator: args.sim.map(std::path::absolute).transpose()?,
        address: args.ip,
        peer_mac: args.mac,
        mtu: args.mtu,
        quiet: args.quiet,
        offload: args.offload.into(),
        json,
        pcap,
        marking,
        faults: bench.faults,
        seed: bench.seed,
    };
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).envs(launch.variables());
    Ok(supervise(Plan {
        command,
        library,
        launch,
        verdict: Verdict::new(args.quiet, args.require_traffic),
    })?)
}

/// Empties the files of `--json` and `--pcap`, unless the program needs them or cannot start,
/// and removes their parts from an earlier job.
/// Returns their whole paths, since the program may change its directory.
fn begin_reports(
    [json, pcap]: [Option<PathBuf>; 2],
    command: &[OsString],
    library: &Path,
) -> Result<[Option<PathBuf>; 2], Failure> {
    let mut outputs = Outputs::default();
    let json = outputs.open("--json", json.as_deref())?;
    let pcap = outputs.open("--pcap", pcap.as_deref())?;
    let program = find_program(&command[0]);
    let named = program.as_deref().unwrap_or(Path::new(&command[0]));
    outputs.avoid(named, "the program")?;
    outputs.avoid(library, "the program's library")?;
    outputs.avoid(Path::new("-"), "the program's standard input")?;
    let arguments = Vec::from_iter(command[1..].iter().flat_map(|word| paths_in(word)));
    for path in &arguments {
        outputs.avoid(path, "an argument of the program")?;
    }
    let can_start = program.is_some_and(|program| has_interpreter(&program));
    let begin = |output: Option<Output>| -> Result<_, Failure> {
        let Some(output) = output.filter(|_| can_start) else {
            return Ok(None);
        };
        let path = std::path::absolute(output.path())?;
        // The reader of a FIFO would take its closing for the end.
        let file = output.begin()?;
        if !file.metadata()?.is_file() {
            rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty())?;
            std::mem::forget(file);
        } else {
            remove_parts(&path, &arguments)?;
        }
        Ok(Some(path))
    };
    Ok([begin(json)?, begin(pcap)?])
}

/// One that the program is given, as an argument or as standard input, stays.
fn remove_parts(file: &Path, arguments: &[&Path]) -> Result<(), Failure> {
    let inputs = arguments.iter().copied().chain([Path::new("/dev/stdin")]);
    let inputs = Vec::from_iter(inputs.filter_map(|path| path.canonicalize().ok()));
    for part in parts::beside(file) {
        if part.canonicalize().is_ok_and(|it| !inputs.contains(&it))
            && let Err(error) = fs::remove_file(&part)
            && error.kind() != std::io::ErrorKind::NotFound
        {
            let name = part.display();
            return Err(
                format!("{name}: cannot remove this part of an earlier run: {error}").into(),
            );
        }
    }
    Ok(())
}

/// The files that an argument may name: as `FILE`, `--option=FILE` or `-oFILE`.
fn paths_in(word: &OsStr) -> impl Iterator<Item = &Path> {
    let word = word.as_bytes();
    let value = word.splitn(2, |byte| *byte == b'=').nth(1);
    let attached = word.strip_prefix(b"-").and_then(|rest| rest.get(1..));
    let paths = [
        Some(word),
        value,
        attached.filter(|_| !word.starts_with(b"--")),
    ];
    (paths.into_iter().flatten()).map(|path| Path::new(OsStr::from_bytes(path)))
}

/// The file that `exec` will run.
fn find_program(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(PathBuf::from(name)).filter(|path| is_executable(path));
    }
    let folders = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    (env::split_paths(&folders).map(|folder| folder.join(name))).find(|path| is_executable(path))
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
}

/// False for a script whose `#!` line names no program.
fn has_interpreter(program: &Path) -> bool {
    let mut head = Vec::new();
    _ = File::open(program).and_then(|file| file.take(256).read_to_end(&mut head));
    let line = head.strip_prefix(b"#!").unwrap_or_default();
    let line = line.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let mut words = line.split(|byte| b" \t".contains(byte));
    (words.find(|word| !word.is_empty()))
        .is_none_or(|name| is_executable(Path::new(OsStr::from_bytes(name))))
}
