//! Writes a device's traffic to a pcapng file.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::capture::{Direction, Record, Writer};
use crate::device::verbs::error::{Error, Result};
use crate::link::Received;
use crate::wire::Start;

#[derive(Debug)]
pub struct Recorder {
    path: PathBuf,
    /// The device carries on when the file fails.
    writer: Result<Writer<BufWriter<File>>>,
}

fn failure(path: &Path, cause: io::Error) -> Error {
    Error::system(&format!("record to {}", path.display()))(cause)
}

impl Recorder {
    pub fn create(path: &Path) -> Result<Recorder> {
        let file = File::create(path).map(|file| BufWriter::with_capacity(1 << 18, file));
        let writer = file.and_then(|file| Writer::new(file, &[]));
        Ok(Recorder {
            path: path.to_owned(),
            writer: Ok(writer.map_err(|cause| failure(path, cause))?),
        })
    }

    pub fn received(&mut self, received: &Received<'_>, comment: Option<&str>) {
        self.write(
            received.time,
            Record {
                direction: Some(Direction::Inbound),
                original_len: received.cut_from.unwrap_or(received.frame.len()),
                dropped_before: received.lost_before,
                comment,
                ..Record::new(Start::Ethernet, received.frame)
            },
        );
    }

    pub fn sent(&mut self, time: SystemTime, frame: &[u8]) {
        self.write(
            time,
            Record {
                direction: Some(Direction::Outbound),
                ..Record::new(Start::Ethernet, frame)
            },
        );
    }

    pub fn flush(&mut self) -> Result<()> {
        self.attempt(Writer::flush);
        self.writer.as_ref().map(drop).map_err(Error::clone)
    }

    fn write(&mut self, time: SystemTime, record: Record<'_>) {
        let time = time.duration_since(UNIX_EPOCH).ok();
        self.attempt(|writer| writer.write(&Record { time, ..record }));
    }

    fn attempt(&mut self, step: impl FnOnce(&mut Writer<BufWriter<File>>) -> io::Result<()>) {
        if let Ok(Err(cause)) = self.writer.as_mut().map(step) {
            let error = failure(&self.path, cause);
            tracing::error!("{error}");
            self.writer = Err(error);
        }
    }
}
