//! Sends frames past a device's engine, reads what arrives from its events, and records both.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufWriter};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::frames::Ends;
use crate::capture::{Direction, Record, Writer};
use crate::endpoint::events::{Entry, Reader, Seen};
use crate::verbs::Device;
use crate::verbs::raw::{Driver, RawDevice};
use crate::wire::{Frame, ROCE_PORT, Start};

/// How long the link may refuse a frame.
const SEND_TIMEOUT: Duration = Duration::from_secs(30);

/// The frames of one device. All of the probe's waiting is done here, on the device's clock.
#[derive(Debug)]
pub struct Tap {
    device: RawDevice,
    events: Reader,
    log: RefCell<Log>,
    /// Why a frame did not leave. Whatever the responder did since then says nothing about it.
    send_failure: RefCell<Option<String>>,
}

/// The device's own recording would not do: it has no queue pair that awaits these responses, so
/// its verdicts would refuse them all.
#[derive(Debug, Default)]
struct Log {
    arrived: VecDeque<Vec<u8>>,
    recording: Option<Writer<BufWriter<File>>>,
    comment: Option<String>,
    failure: Option<io::Error>,
}

impl Tap {
    /// An earlier one on this device hears no more.
    pub fn new(device: &Device) -> Tap {
        let device = RawDevice::new(device.clone());
        Tap {
            events: device.with(Driver::show_frames),
            device,
            log: RefCell::default(),
            send_failure: RefCell::default(),
        }
    }

    pub fn device(&self) -> &Device {
        self.device.device()
    }

    /// Writes every frame from now on to this file, as pcapng.
    pub fn record(&self, file: File) -> Result<()> {
        let writer = Writer::new(BufWriter::new(file), &[]).context("--pcap: cannot write")?;
        self.log.borrow_mut().recording = Some(writer);
        Ok(())
    }

    /// Sets the comment of the frames that follow.
    pub fn comment(&self, text: String) {
        self.device.with(|driver| self.catch_up(driver));
        self.log.borrow_mut().comment = Some(text);
    }

    /// Completes the recording, and fails if a part of it could not be written.
    pub fn finish(&self) -> Result<()> {
        self.device.with(|driver| self.catch_up(driver));
        let failure = self.log.take().failure;
        failure.map_or(Ok(()), Err).context("--pcap: cannot write")
    }

    pub fn now(&self) -> Duration {
        self.device().runtime().now()
    }

    /// A wait of our own choice, which is shorter in simulator time.
    pub fn scaled(&self, wait: Duration) -> Duration {
        self.device().runtime().scaled(wait).min(wait)
    }

    /// Fails if the link has failed, as when a simulation has ended.
    pub fn check_link(&self) -> Result<()> {
        let failure = self.device().link_failure();
        match failure.or_else(|| self.send_failure.borrow().clone()) {
            Some(why) => bail!(why),
            None => Ok(()),
        }
    }

    /// Returns once the link has taken the frame, so that a wait for its response can begin.
    pub fn send(&self, frame: &[u8]) -> Result<()> {
        // Room on the link is no news, so look again now and then.
        const PAUSE: Duration = Duration::from_millis(1);
        (self.device).with(|driver| driver.endpoint.network.framer.frames.push(frame));
        let end = self.now() + self.scaled(SEND_TIMEOUT);
        let is_taken = |driver: &mut Driver| (!driver.port.is_busy()).then_some(());
        while (self.device.wait_for(self.scaled(PAUSE), is_taken)).is_none() {
            self.check_link()?;
            if self.now() >= end {
                let why = "cannot send: the link takes no frames".to_owned();
                self.send_failure.replace(Some(why));
            }
        }
        if let Some((_, error)) = self.device.with(|driver| driver.port.send_error.take()) {
            (self.send_failure).replace(Some(format!("cannot send: {error}")));
        }
        self.check_link()
    }

    /// The next RoCE frame from the target to the sender, unless none comes within `wait`.
    pub fn receive(&self, ends: &Ends, wait: Duration) -> Result<Option<Vec<u8>>> {
        let is_ours = |frame: &Vec<u8>| {
            let ip = Frame::parse(frame, Start::Ethernet, ROCE_PORT).ip;
            ip.is_some_and(|ip| (ip.source, ip.destination) == (ends.target.ip, ends.sender.ip))
        };
        let frame = self.device.wait_for(wait, |driver| {
            self.catch_up(driver);
            let arrived = &mut self.log.borrow_mut().arrived;
            std::iter::from_fn(|| arrived.pop_front()).find(is_ours)
        });
        self.check_link()?;
        Ok(frame)
    }

    fn catch_up(&self, driver: &mut Driver) {
        let mut log = self.log.borrow_mut();
        // The second round is for what waited behind a full page.
        for _ in 0..2 {
            driver.endpoint.events.publish();
            for page in self.events.written.try_iter() {
                for (time, entry) in &page.entries {
                    if let Entry::Frame { seen, bytes, .. } = entry {
                        log.take(*time, seen, &page.bytes[bytes.clone()]);
                    }
                }
                self.events.recycle(page);
            }
        }
        // A run that is interrupted keeps its frames.
        log.write(Writer::flush);
    }
}

impl Log {
    fn take(&mut self, time: Duration, seen: &Seen, frame: &[u8]) {
        if let Seen::Roce(_) = seen {
            self.arrived.push_back(frame.to_vec());
        }
        let comment = self.comment.take();
        let record = Record {
            time: Some(time),
            direction: Some(match seen {
                Seen::Sent => Direction::Outbound,
                _ => Direction::Inbound,
            }),
            comment: comment.as_deref(),
            ..Record::new(Start::Ethernet, frame)
        };
        self.write(|writer| writer.write(&record));
        self.comment = comment;
    }

    fn write(&mut self, write: impl FnOnce(&mut Writer<BufWriter<File>>) -> io::Result<()>) {
        if let Some(Err(error)) = self.recording.as_mut().map(write) {
            (self.recording, self.failure) = (None, Some(error));
        }
    }
}
