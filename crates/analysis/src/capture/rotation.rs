//! Several files that are one capture, as `tcpdump -C` and dumpcap's ring buffer write them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::source::Input;
use super::{Error, Options, Reader, Rereadable, open_file};

/// The files of a capture, in the order of their first packets.
#[derive(Debug)]
pub struct Rotation {
    parts: Vec<Part>,
    options: Options,
    /// Of all files together, in bytes.
    pub len: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Part {
    path: PathBuf,
    /// The copy of a pipe. A file is opened only while it is read, as there may be thousands.
    kept: Option<Arc<Rereadable>>,
}

impl Part {
    pub fn name(&self) -> String {
        self.path.display().to_string()
    }

    pub fn open(&self) -> Result<File, Error> {
        match &self.kept {
            Some(kept) => kept.rewound(),
            None => open_file(&self.path),
        }
    }

    /// `None` without a packet, and `Some(None)` if that has no time.
    fn first_time(&self, options: &Options) -> Result<Option<Option<Duration>>, Error> {
        let file = self.open()?;
        // The newest file of a capture that was killed may be empty.
        if file.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            return Ok(None);
        }
        let mut reader = Reader::open_file(file, options, |file| file)?;
        if reader
            .buses()
            .is_some_and(|buses| buses.is_waveform() || buses.links() > 1)
        {
            return Err(Error::new(
                "a waveform, or a table of several links, cannot be one of several files; check it alone",
            ));
        }
        Ok(reader.next_record()?.map(|record| record.time))
    }
}

impl Rotation {
    /// Files whose packets have no times keep the order that they are given in.
    pub fn of(paths: &[PathBuf], options: &Options) -> Result<Rotation, Error> {
        let (mut parts, mut seen, mut len) = (Vec::new(), HashMap::new(), 0);
        for path in paths {
            let mut part = Part {
                path: path.clone(),
                kept: None,
            };
            let name = part.name();
            let in_file = |error: Error| error.in_file(&name);
            match fs::metadata(path)
                .ok()
                .filter(|metadata| metadata.is_file())
            {
                Some(metadata) => {
                    len += metadata.len();
                    if let Some(twin) = seen.insert((metadata.dev(), metadata.ino()), path) {
                        let cause = format!("this file is also given as {}", twin.display());
                        return Err(in_file(Error::new(cause)));
                    }
                }
                None => {
                    let kept = part.open().and_then(Rereadable::of_stream);
                    part.kept = Some(Arc::new(kept.map_err(in_file)?));
                }
            }
            parts.push((part.first_time(options).map_err(in_file)?, part));
        }
        if !parts.iter().any(|(time, _)| *time == Some(None)) {
            // At equal times the names decide, and x.pcap9 comes before x.pcap10.
            let name = |part: &Part| (part.path.as_os_str().len(), part.path.clone());
            parts.sort_by_cached_key(|(time, part)| (time.is_none(), *time, name(part)));
        }
        let parts = parts.into_iter().map(|(_, part)| part).collect();
        Ok(Rotation {
            parts,
            options: options.clone(),
            len,
        })
    }

    /// Such as `x.pcap3 and 9 more files`.
    pub fn name(&self) -> String {
        match &self.parts[..] {
            [] => "no file".to_owned(),
            [only] => only.name(),
            [first, second] => format!("{} and {}", first.name(), second.name()),
            [first, rest @ ..] => format!("{} and {} more files", first.name(), rest.len()),
        }
    }

    /// Each file is read through `watch`. The reader's errors name their file.
    pub fn reader<'r, R: Read + Seek + Send + 'static>(
        &self,
        watch: impl Fn(File) -> R + Send + 'static,
    ) -> Reader<'r> {
        let watch = Box::new(move |file| Input::of_file(file, &watch));
        Reader::new(Some(Queue {
            parts: self.parts.clone().into_iter(),
            options: self.options.clone(),
            watch,
        }))
    }
}

/// The files that a reader has yet to open.
pub(super) struct Queue {
    pub parts: std::vec::IntoIter<Part>,
    pub options: Options,
    pub watch: Box<dyn Fn(File) -> Input<'static> + Send>,
}

/// Where one of several files lies in the capture, whose frames are numbered right through.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct FileSpan {
    pub name: String,
    pub first_frame: u64,
    pub frames: u64,
    /// Of its first and its last packet.
    #[serde(skip)]
    pub(super) times: Option<(Duration, Duration)>,
}

impl FileSpan {
    /// The file that holds a frame of the capture, and the frame's number there.
    pub fn locate(files: &[FileSpan], frame: u64) -> Option<(&str, u64)> {
        let begun = files.partition_point(|file| file.first_frame <= frame);
        let file = files[..begun].iter().rfind(|file| file.frames > 0)?;
        Some((&file.name, frame - file.first_frame + 1))
    }

    /// Files that were written side by side would look like loss and retransmission when joined.
    /// The queues of one sniffer may reorder a few packets across a rotation.
    pub(super) fn check_follows(&self, earlier: &[FileSpan]) -> Result<(), Error> {
        const MAX_REORDERING: Duration = Duration::from_secs(1);
        let previous = earlier
            .iter()
            .rev()
            .find_map(|file| Some((file, file.times?)));
        let Some(((previous, (begin, end)), (first, _))) = previous.zip(self.times) else {
            return Ok(());
        };
        if end.saturating_sub(first) <= MAX_REORDERING.min(end.saturating_sub(begin) / 2) {
            return Ok(());
        }
        Err(Error::new(format!(
            "it covers the same time as {}, so they are not parts of one rotated capture; \
             check them one at a time, or join them with `mergecap`",
            previous.name
        )))
    }
}
