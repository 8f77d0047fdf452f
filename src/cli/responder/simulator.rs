//! A simulator's responder from the options of `softroce-responder`, as DPI and Python take them.

use clap::Parser;

use super::arguments::Arguments;
use super::files::Files;
use crate::cli::exit::{Failure, one_line};
use crate::endpoint::framer::Marking;
use crate::responder::Delivery;
use crate::sim::{Bus, Simulator, Start, parse_start};

const FOR_LINKS: [&str; 9] = [
    "--iface",
    "--tap",
    "--sim",
    "--ring",
    "--threads",
    "--xdp",
    "--listen",
    "--count",
    "--duration",
];

/// Frames begin at `ethernet`, `ip` or `bth`.
pub fn simulator(options: &[String], starts_at: &str) -> Result<Simulator, String> {
    open(options, starts_at, false).map_err(Failure::into_message)
}

/// The same, but a stream's frames wait for [`Simulator::take_frames`] unless `--deliver` has them.
pub fn simulator_with_frames(options: &[String], starts_at: &str) -> Result<Simulator, String> {
    open(options, starts_at, true).map_err(Failure::into_message)
}

fn open(options: &[String], starts_at: &str, keeps_frames: bool) -> Result<Simulator, Failure> {
    let start = parse_start(starts_at)?;
    let names = options.iter().filter_map(|word| word.split('=').next());
    if let Some(name) = names.into_iter().find(|name| FOR_LINKS.contains(name)) {
        return Err(format!("{name} means nothing in a simulator").into());
    }
    let words = ["softroce", "--iface", "simulator"].into_iter();
    let words = words.chain(options.iter().map(String::as_str));
    let mut arguments = Arguments::try_parse_from(words).map_err(|error| one_line(&error))?;
    let marking = Marking::from(arguments.marking);
    if marking.vlan_priority.is_some() && start != Start::Ethernet {
        return Err("--vlan-priority needs frames that start at ethernet".into());
    } else if marking.traffic_class.is_some() && start == Start::Bth {
        return Err("--tclass needs frames that start at ethernet or ip".into());
    }
    let (files, declared) = Files::open(&mut arguments)?;
    if keeps_frames && (arguments.stream.is_some() || arguments.handshake.is_some()) {
        (arguments.delivery).get_or_insert(Delivery::new(arguments.deliver_buffer, false));
    }
    let (config, addresses) = (arguments.config(declared)?, arguments.ip);
    let begin = |terminal| {
        let outputs = files.begin(terminal, |_, file| Ok(Box::new(file)));
        outputs.map_err(Failure::into_message)
    };
    let bus = Bus { start, addresses };
    Ok(Simulator::new(&config, bus, arguments.quiet, begin)?)
}
