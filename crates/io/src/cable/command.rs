//! A command's end of the cable: a link, and a runtime on the simulator's clock.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io, process, thread};

use rustix::net::{self, Shutdown, SocketFlags};
use softroce_proto::pace::Pace;

use super::{Clock, Start, ToBench, ToCommand, VERSION, address, read, read_soon, socket, write};
use crate::Runtime;
use crate::endpoint::LowerHeaders;
use crate::link::{BusEnd, BusLink, CloseOnFork, Problem, own_mac};
use crate::runtime::Spin;
use crate::wire::{self, Mac};

/// How long the simulator may take to let us in before we say so.
const SLOW_WELCOME: Duration = Duration::from_secs(3);
/// How often nodes get a turn while the simulator stands still, so that they notice a signal.
const IDLE_TURN: Duration = Duration::from_millis(50);

/// A connection to a [`Cable`](super::Cable).
#[derive(Debug)]
pub struct Plug {
    pub link: BusLink,
    pub runtime: Runtime,
    /// The MAC that is made up for a design whose frames have none.
    pub peer_mac: Option<Mac>,
}

/// Ends the connection with the link, whatever the thread that reads it is doing.
struct Sender(Arc<CloseOnFork>);

impl Drop for Sender {
    fn drop(&mut self) {
        _ = net::shutdown(&*self.0, Shutdown::Both);
    }
}

impl Plug {
    /// Waits until the simulator lets us in. The first address gives our MAC.
    pub fn connect(
        path: &Path,
        (first, addresses): (IpAddr, &[IpAddr]),
        udp_port: u16,
        seed: u64,
    ) -> Result<Plug, Problem> {
        let failed = |cause| Problem::NoSimulation {
            path: path.to_owned(),
            cause,
        };
        let (socket, start, clock) = introduce(path, addresses).map_err(failed)?;
        let (socket, runtime) = (Arc::new(socket), Runtime::following(seed));
        let start = match start {
            Start::Ethernet => wire::Start::Ethernet,
            Start::Ip => wire::Start::Ip,
            Start::Bth => wire::Start::Bth,
        };
        let headers = LowerHeaders::new(start, Some(first), udp_port);
        let (peer_mac, sender) = (headers.made_up_mac(), Sender(Arc::clone(&socket)));
        let (link, bus) = BusLink::new(headers, own_mac(first), move |frame| {
            let Sender(socket) = &sender;
            write(&**socket, &ToBench::Frame(frame.to_vec()));
        });
        let (clock_runtime, ended) = (runtime.clone(), ending(path));
        set(&runtime, clock);
        bus.hold();
        (thread::Builder::new().name("softroce-cable".into()))
            .spawn(move || follow(&socket, &clock_runtime, &bus, ended))
            .map_err(failed)?;
        Ok(Plug {
            link,
            runtime,
            peer_mac,
        })
    }
}

fn ending(path: &Path) -> String {
    format!("the simulation at {} has ended", path.display())
}

fn introduce(path: &Path, addresses: &[IpAddr]) -> io::Result<(CloseOnFork, Start, Clock)> {
    let socket = CloseOnFork::open(|| socket(SocketFlags::empty()))?;
    net::connect(&socket, &address(path)?)?;
    let program = env::current_exe().unwrap_or_default();
    let program = program.file_name().unwrap_or_default().display();
    let hello = ToBench::Hello {
        version: VERSION,
        name: format!("{program} (process {})", process::id()),
        addresses: addresses.to_vec(),
    };
    write(&socket, &hello);
    let mut timeout = SLOW_WELCOME;
    loop {
        match read(&socket, timeout).map_err(|_| io::Error::other("it has ended"))? {
            Some(ToCommand::Welcome { start, clock }) => return Ok((socket, start, clock)),
            Some(ToCommand::Refused(why)) => return Err(io::Error::other(why)),
            Some(ToCommand::Tick(_)) => return Err(io::ErrorKind::InvalidData.into()),
            None => {
                let path = path.display();
                tracing::warn!(
                    "waiting for the simulation at {path}, which is not running its clock"
                );
                timeout = Duration::MAX;
            }
        }
    }
}

fn set(runtime: &Runtime, Clock { now, pace }: Clock) {
    runtime.set_clock(now, Pace { unit: pace });
}

/// Runs the nodes at each tick, until the link is dropped.
fn follow(socket: &CloseOnFork, runtime: &Runtime, bus: &BusEnd, ended: String) {
    // The simulation stands still until the command is ready for its frames.
    while !runtime.has_nodes() && !bus.is_alone() {
        thread::sleep(Duration::from_millis(1));
    }
    let (mut spin, mut is_busy) = (Spin::default(), false);
    loop {
        match read_soon(socket, &mut spin, IDLE_TURN) {
            Ok(Some(ToCommand::Tick(tick))) => {
                set(runtime, tick.clock);
                (tick.is_taken || !is_busy).then(|| bus.free());
                tick.frame.inspect(|frame| bus.deliver(frame));
                let wake = runtime.run_due();
                // Between ticks our clock is behind. A wait for the response to a frame that left
                // then could be over at the next tick, before the design has had that frame.
                is_busy = bus.hold();
                write(socket, &ToBench::Done(wake));
            }
            Ok(None) => _ = runtime.run_due(),
            _ => break,
        }
    }
    bus.end(ended);
    // Nobody owns the clock any more. It jumps from timeout to timeout, so that every wait ends.
    while !bus.is_alone() {
        match runtime.run_due() {
            Some(wake) => runtime.set_clock(wake, runtime.pace()),
            None => thread::sleep(IDLE_TURN),
        }
        thread::sleep(Duration::from_millis(1));
    }
}
