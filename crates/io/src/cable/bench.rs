//! The test bench's end of the cable. It listens, and owns the clock.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix, SocketFlags};
use softroce_proto::pace::PaceMeter;

use super::{Clock, LONGEST_FRAME, Start, Tick, ToBench, ToCommand, VERSION};
use super::{is_readable, read, read_soon, socket, write};
use crate::runtime::Spin;
use crate::wire;

/// How often, on the wall clock, commands are let in and told the time.
const TICK_INTERVAL: Duration = Duration::from_millis(1);
/// How far off, in simulator time, the next call is asked for. A command may send at any time.
const SHORTEST_CALL_INTERVAL: Duration = Duration::from_nanos(100);
const LONGEST_CALL_INTERVAL: Duration = Duration::from_micros(1);
/// How long a command may hold up the simulation before we say so.
const STALL: Duration = Duration::from_secs(10);

/// A socket on which `softroce` commands attach to a simulated design with `--sim`.
///
/// Every attached command gets every frame from the design, as on a hub. The socket is removed when
/// this is dropped.
#[derive(Debug)]
pub struct Cable {
    /// With the socket's inode, since another simulation may have taken the name since.
    path: (PathBuf, u64),
    listener: OwnedFd,
    start: Start,
    /// Connected, and not yet introduced.
    newcomers: Vec<OwnedFd>,
    commands: Vec<Command>,
    /// Frames for the design, each with the number of its command.
    queue: VecDeque<(u64, Vec<u8>)>,
    admitted: u64,
    meter: PaceMeter,
    now: Duration,
    /// On both clocks.
    last_tick: (Instant, Duration),
    call_interval: Duration,
    last_admission: Instant,
    /// The design has sent a frame since the last command left, or before the first came.
    has_lost_frames: bool,
    log: String,
}

#[derive(Debug)]
struct Command {
    number: u64,
    name: String,
    addresses: Vec<IpAddr>,
    socket: OwnedFd,
    spin: Spin,
    wake: Option<Duration>,
    /// The bus has taken its frame, and it has not been told.
    is_taken: bool,
}

impl Cable {
    /// The design's frames begin at `start`. A socket that an ended simulation left is replaced.
    pub fn listen(path: &Path, start: wire::Start) -> Result<Cable, String> {
        let failed = |error| format!("cannot listen at {}: {error}", path.display());
        let listener = bind(path).map_err(failed)?;
        let inode = fs::metadata(path).map_err(failed)?.ino();
        Ok(Cable {
            path: (std::path::absolute(path).map_err(failed)?, inode),
            listener,
            start: match start {
                wire::Start::Ethernet => Start::Ethernet,
                wire::Start::Ip | wire::Start::Grh => Start::Ip,
                wire::Start::Bth => Start::Bth,
            },
            newcomers: Vec::new(),
            commands: Vec::new(),
            queue: VecDeque::new(),
            admitted: 0,
            meter: PaceMeter::default(),
            now: Duration::ZERO,
            last_tick: (Instant::now(), Duration::ZERO),
            call_interval: SHORTEST_CALL_INTERVAL,
            last_admission: Instant::now(),
            has_lost_frames: false,
            log: format!("the cable listens at {}\n", path.display()),
        })
    }

    /// Takes one frame from the design.
    pub fn receive(&mut self, time: Duration, frame: &[u8]) {
        self.now = self.now.max(time);
        self.admit_now_and_then();
        self.tick(Some(&frame[..frame.len().min(LONGEST_FRAME)]));
        if self.commands.is_empty() && !std::mem::replace(&mut self.has_lost_frames, true) {
            self.log += "no command is attached, so the design's frames are lost\n";
        }
    }

    /// The next frame for the design. Call it only when the bus is free to send one.
    pub fn transmit(&mut self, time: Duration) -> Option<Vec<u8>> {
        self.now = self.now.max(time);
        self.meter.note_free(self.now, None);
        let is_due = |it: &Command| it.is_taken || it.wake.is_some_and(|wake| wake <= self.now);
        let (on_wall, simulated) = (self.last_tick.0.elapsed(), self.now - self.last_tick.1);
        if on_wall >= TICK_INTERVAL {
            // Two calls for each tick are enough, and in cocotb a call costs as much as many cycles.
            let per_tick = simulated.div_f64(on_wall.div_duration_f64(TICK_INTERVAL));
            self.call_interval =
                (per_tick / 2).clamp(SHORTEST_CALL_INTERVAL, LONGEST_CALL_INTERVAL);
        }
        if on_wall >= TICK_INTERVAL || self.commands.iter().any(is_due) {
            self.admit_now_and_then();
            self.tick(None);
        }
        let (number, frame) = self.queue.pop_front()?;
        self.meter.note_free(self.now, Some(frame.len()));
        (self.commands.iter_mut()).for_each(|it| it.is_taken |= it.number == number);
        Some(frame)
    }

    /// When [`Self::transmit`] should next be called.
    pub fn next_wake(&self) -> Duration {
        if self.meter.is_busy() || !self.queue.is_empty() {
            return self.now;
        }
        let wakes = self.commands.iter().filter_map(|command| command.wake);
        wakes.fold(self.now + self.call_interval, Duration::min)
    }

    /// Holds the simulation until a command is attached, or for `timeout` on the wall clock.
    /// Says whether one is.
    pub fn wait_for_command(&mut self, timeout: Duration) -> bool {
        let start = Instant::now();
        loop {
            self.admit();
            let left = timeout.saturating_sub(start.elapsed());
            if !self.commands.is_empty() || left.is_zero() {
                return !self.commands.is_empty();
            }
            let newcomer = self.newcomers.first().unwrap_or(&self.listener);
            is_readable(newcomer, left.min(100 * TICK_INTERVAL));
        }
    }

    /// How many commands are attached. One that has left counts until the bus has had its frames.
    pub fn attached(&self) -> usize {
        let is_attached = |number| self.commands.iter().any(|it| it.number == number);
        let is_draining = self.queue.iter().any(|(number, _)| !is_attached(*number));
        self.commands.len() + usize::from(is_draining)
    }

    /// How many commands have come and gone.
    pub fn detached(&self) -> u64 {
        self.admitted - self.attached() as u64
    }

    /// What has happened on the cable since the last call, in lines.
    pub fn take_log(&mut self) -> String {
        std::mem::take(&mut self.log)
    }

    /// Ends the simulation for the commands, and removes the socket. Dropping it does the same.
    pub fn close(&mut self) {
        self.commands.clear();
        self.newcomers.clear();
        let (path, inode) = &self.path;
        if fs::symlink_metadata(path).is_ok_and(|about| about.ino() == *inode) {
            _ = fs::remove_file(path);
        }
    }

    fn clock(&self) -> Clock {
        Clock {
            now: self.now,
            pace: self.meter.pace().unit,
        }
    }

    fn admit_now_and_then(&mut self) {
        if self.commands.is_empty() || self.last_admission.elapsed() >= TICK_INTERVAL {
            self.admit();
        }
    }

    fn admit(&mut self) {
        self.last_admission = Instant::now();
        while let Ok(socket) = net::accept_with(&self.listener, SocketFlags::CLOEXEC) {
            self.newcomers.push(socket);
        }
        for socket in std::mem::take(&mut self.newcomers) {
            match read(&socket, Duration::ZERO) {
                Ok(None) => self.newcomers.push(socket),
                Ok(Some(ToBench::Hello {
                    version,
                    name,
                    addresses,
                })) => {
                    // One that has just left may still hold the address.
                    self.tick(None);
                    match self.objection(version, &addresses) {
                        Some(why) => write(&socket, &ToCommand::Refused(why)),
                        None => self.welcome(socket, name, addresses),
                    }
                }
                _ => {}
            }
        }
    }

    fn objection(&self, version: u32, addresses: &[IpAddr]) -> Option<String> {
        if version != VERSION {
            return Some("it has another version of softroce; install the same in both".into());
        }
        self.commands.iter().find_map(|Command { name, addresses: taken, .. }| {
            match (addresses.iter().find(|it| taken.contains(it)), self.start) {
                (_, Start::Bth) => Some(format!(
                    "{name} is attached, and packets with no IP header can go to only one command"
                )),
                (Some(address), _) => Some(format!(
                    "{name} is attached with the address {address}; give this one another --ip"
                )),
                (None, _) => None,
            }
        })
    }

    fn welcome(&mut self, socket: OwnedFd, name: String, addresses: Vec<IpAddr>) {
        let (start, clock) = (self.start, self.clock());
        write(&socket, &ToCommand::Welcome { start, clock });
        self.log += &format!("{name} has attached, at {:?}\n", self.now);
        (self.admitted, self.has_lost_frames) = (self.admitted + 1, false);
        self.commands.push(Command {
            number: self.admitted,
            name,
            addresses,
            socket,
            spin: Spin::default(),
            wake: Some(self.now),
            is_taken: false,
        });
    }

    /// Lets each command do all that is due now.
    fn tick(&mut self, frame: Option<&[u8]>) {
        let clock = self.clock();
        self.commands.retain_mut(|command| {
            let tick = Tick {
                clock,
                is_taken: std::mem::take(&mut command.is_taken),
                frame: frame.map(Vec::from),
            };
            let is_there = command.exchange(tick, &mut self.queue);
            if !is_there {
                self.log += &format!("{} has left, at {:?}\n", command.name, clock.now);
            }
            is_there
        });
        self.last_tick = (Instant::now(), self.now);
    }
}

impl Command {
    /// Says whether it is still there.
    fn exchange(&mut self, tick: Tick, queue: &mut VecDeque<(u64, Vec<u8>)>) -> bool {
        write(&self.socket, &ToCommand::Tick(tick));
        let mut timeout = STALL;
        loop {
            match read_soon(&self.socket, &mut self.spin, timeout) {
                Ok(Some(ToBench::Frame(frame))) => queue.push_back((self.number, frame)),
                Ok(Some(ToBench::Done(wake))) => {
                    self.wake = wake;
                    return true;
                }
                Ok(None) => {
                    // The log would be read only once this call is over.
                    let line = format!("softroce: the simulation waits for {}\n", self.name);
                    _ = io::Write::write_all(&mut io::stderr(), line.as_bytes());
                    timeout = Duration::MAX;
                }
                Ok(Some(ToBench::Hello { .. })) | Err(_) => return false,
            }
        }
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.close();
    }
}

fn bind(path: &Path) -> io::Result<OwnedFd> {
    let address = super::address(path)?;
    if let Ok(about) = fs::symlink_metadata(path) {
        if !about.file_type().is_socket() {
            return Err(io::Error::other("that is a file, and not a socket"));
        } else if is_in_use(&address)? {
            return Err(io::Error::other("another program listens there"));
        }
        fs::remove_file(path)?;
    }
    let listener = socket(SocketFlags::NONBLOCK)?;
    net::bind(&listener, &address)?;
    net::listen(&listener, 64)?;
    Ok(listener)
}

fn is_in_use(address: &SocketAddrUnix) -> io::Result<bool> {
    Ok(net::connect(socket(SocketFlags::NONBLOCK)?, address) != Err(Errno::CONNREFUSED))
}
