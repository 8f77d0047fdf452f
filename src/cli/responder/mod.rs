//! `softroce-responder`.

mod arguments;
mod banner;
mod files;
mod link;
mod privileges;
mod signals;
pub mod simulator;
mod streams;

use std::process::ExitCode;

pub(super) use arguments::Arguments;
use files::Files;
use link::OpenLink;
use streams::Streams;

use super::exit::{self, Exit, Failure, Outcome};
use crate::endpoint::events::Reader;
use crate::report::live::{Outputs, Spool, Terminal};
use crate::report::log;
use crate::responder::Server;
use crate::wire::Mtu;

/// The `softroce-responder` program.
pub fn softroce_responder() -> ExitCode {
    exit::run(std::env::args_os(), run).into()
}

fn run(mut arguments: Arguments) -> Outcome {
    log::to_stderr();
    let (files, declared) = Files::open(&mut arguments)?;
    let link = OpenLink::open(&arguments, &declared)?;
    let (config, runtime) = (arguments.config(declared)?, link.runtime);
    let mtu = link.attachment.path_mtu().unwrap_or(Mtu::ALL[0]);
    let (responder, reader) = config.build(mtu, runtime.seed(), link.attachment.slot);
    let mut server = Server::new(responder, link.attachment, link.handshakes, &runtime)?;
    server.spread(&config, link.others)?;
    server.responder.host.declare(&config.declared)?;
    privileges::drop_all(files.has_dumps())
        .map_err(|error| format!("cannot drop privileges: {error}"))?;
    // Their threads start only now, with no privileges.
    let (signalled, mut streams) = (signals::watch()?, Streams::start()?);
    let log = streams.error.clone();
    let _log = tracing::subscriber::set_default(log::subscriber(move || log.clone()));
    let lines = match files.users_of_standard_output().len() {
        0 => streams.out.clone(),
        _ => streams.error.clone(),
    };
    let terminal = Terminal::new(lines, arguments.quiet);
    let outputs = files.begin(terminal, |path, file| streams.sink(path, file))?;
    banner::print(
        Terminal::new(streams.error.clone(), false),
        &arguments,
        &server.responder.host,
        &config.declared,
        &link.problems,
        link.listening.as_deref(),
    );
    // So that the banner comes first where both streams go to one place.
    streams.error.drain_while_read(Spool::STALL_TIMEOUT).ok();

    server.limits = arguments.limits();
    server.limits.signalled = signalled.clone();
    let outcome = serve(server, reader, outputs).map_err(Failure::into_message);
    let failure = outcome.as_ref().err().map(String::as_str);
    let is_complete = streams.finish(failure, || signalled.get().copied());
    Ok((outcome.ok().filter(|_| is_complete)).unwrap_or(Exit::Unusable))
}

/// Runs the responder to its end.
pub(super) fn serve(server: Server, events: Reader, outputs: Outputs) -> Outcome {
    let ran = server.run((events, outputs), || ());
    let (ending, packets) = ran.map_err(|error| format!("the link failed: {error}"))?;
    Ok(if ending.output_failed {
        Exit::Unusable
    } else if packets == 0 && ending.errors.is_empty() {
        Exit::NoRoce
    } else if ending.found_errors {
        Exit::Faults
    } else {
        Exit::Clean
    })
}
