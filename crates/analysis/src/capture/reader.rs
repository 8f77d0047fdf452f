//! Streams the packets of an input, through all of its files and out of their tunnels.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use super::bus::Playback;
use super::decoder::{Decoder, HEAD_LEN};
use super::remarks::Remarks;
use super::rotation::Queue;
use super::source::Input;
use super::{
    Buses, Error, Extent, FileSpan, LineCounts, Options, Place, Plain, Record, Rereadable, Share,
    Shortfall, packets, tunnel, waveform,
};
use crate::wire::ROCE_PORT;

/// Streams the packets of a capture, a text dump or a waveform, in constant memory.
pub struct Reader<'r> {
    /// `None` between files, and at the end.
    decoder: Option<Decoder<'r>>,
    queue: Option<Queue>,
    files: Vec<FileSpan>,
    remarks: Remarks,
    roce_port: u16,
    /// The tunnels, and the reasons for not reading one, that were remarked on.
    mentioned: Vec<&'static str>,
    /// A caller's buffer that no decoder has.
    lent: Vec<u8>,
}

impl<'r> Reader<'r> {
    /// Reads enough of `input` to know what it is, which is all of a waveform or a table. The
    /// reader does its own buffering.
    pub fn open(input: impl Read + Send + 'r, options: &Options) -> Result<Self, Error> {
        Self::of_input(Input::of_stream(input), options)
    }

    fn of_input(input: Input<'r>, options: &Options) -> Result<Self, Error> {
        let mut reader = Self::new(None);
        reader.decoder = Some(Decoder::open(input, options, &mut reader.remarks)?);
        Ok(reader)
    }

    /// Like [`Self::open`], but a waveform needs no copy. The file is read through `watch`.
    pub fn open_file<R: Read + Seek + Send + Sync + 'static>(
        file: File,
        options: &Options,
        watch: impl Fn(File) -> R,
    ) -> Result<Self, Error> {
        let mut head = [0; HEAD_LEN];
        let head = file
            .read_at(&mut head, 0)
            .map_or(&[][..], |len| &head[..len]);
        let Some(kind) = waveform::Kind::of_plain(head) else {
            return Self::of_input(Input::of_file(file, watch), options);
        };
        let mut reader = Self::new(None);
        let file = Rereadable::of_file(file)?;
        let buses = waveform::read(&file, kind, watch, options, &mut reader.remarks)?;
        reader.decoder = Some(Decoder::of_buses(Playback::new(Arc::new(buses), None)));
        Ok(reader)
    }

    /// The buses of a waveform or a table, until the reader has come to its end. It gives the
    /// packets of one link after those of the other, unless it is told [`Self::read_link`].
    pub fn buses(&self) -> Option<Arc<Buses>> {
        self.decoder.as_ref()?.buses().cloned()
    }

    /// Goes to the first packet of a link, and ends with its last. The shortfalls so far count for
    /// the first link only.
    pub fn read_link(&mut self, buses: &Arc<Buses>, link: usize) {
        if link > 0 {
            self.remarks.shortfalls.clear();
        }
        self.remarks.frame = buses.first_frame(link) - 1;
        self.decoder = Some(Decoder::of_buses(Playback::new(buses.clone(), Some(link))));
    }

    /// Reads a link again.
    pub fn of_link(buses: &Arc<Buses>, link: usize) -> Self {
        let mut reader = Self::new(None);
        reader.read_link(buses, link);
        reader
    }

    pub(super) fn new(queue: Option<Queue>) -> Self {
        Self {
            decoder: None,
            queue,
            files: Vec::new(),
            remarks: Remarks::default(),
            roce_port: ROCE_PORT,
            mentioned: Vec::new(),
            lent: Vec::new(),
        }
    }

    /// Datagrams to this port are RoCE, and never a tunnel.
    pub fn set_roce_port(&mut self, port: u16) {
        self.roce_port = port;
    }

    /// Reads into this buffer for as long as it has room and the file lasts. The bytes of a record
    /// that lie in it are still there after [`Self::reclaim`]. `share` has been read to its start.
    pub(crate) fn lend(&mut self, buffer: Vec<u8>, share: Option<&Share>) {
        match &mut self.decoder {
            Some(decoder) => decoder.source.lend(buffer, share),
            None => self.lent = buffer,
        }
    }

    pub(crate) fn reclaim(&mut self) -> Vec<u8> {
        match &mut self.decoder {
            Some(decoder) if self.lent.is_empty() => decoder.source.reclaim(),
            _ => std::mem::take(&mut self.lent),
        }
    }

    /// For two threads that take turns: what this one can read ahead for its next turn.
    pub(crate) fn deal(&mut self, len: usize) -> Option<Share> {
        let decoder = self.decoder.as_mut().filter(|it| it.is_capture())?;
        decoder.source.deal(len)
    }

    /// Whether the next record begins in the share of the other thread.
    pub(crate) fn is_in_share(&self) -> bool {
        (self.decoder.as_ref()).is_some_and(|decoder| decoder.source.until_share() == 0)
    }

    /// The next packet, if it is plain and at hand. If not, [`Self::next_record`] gives it.
    #[inline(always)]
    pub(crate) fn next_plain(&mut self) -> Option<Plain<'_>> {
        // The first packet of one of several files is held against the file before.
        let file = match self.files.last_mut() {
            Some(file) => Some((&mut file.frames, file.times.as_mut()?)),
            None => None,
        };
        let plain = (self.decoder.as_mut()?).take_plain(self.remarks.frame + 1, self.roce_port)?;
        self.remarks.frame += 1;
        if let Some((frames, (_, last))) = file {
            (*frames, *last) = (*frames + 1, plain.about.time);
        }
        Some(plain)
    }

    /// The next packet, or `None` at the end and after an error.
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, Error> {
        if let Err(error) = self.advance() {
            self.close_file();
            self.queue = None;
            return Err(match self.files.last() {
                Some(file) => error.in_file(&file.name),
                None => error,
            });
        }
        let (remarks, mentioned) = (&mut self.remarks, &mut self.mentioned);
        let Some(mut record) = self.decoder.as_mut().and_then(|file| file.take(remarks)) else {
            return Ok(None);
        };
        record.number = remarks.frame;
        if let Some((file, earlier)) = self.files.split_last_mut()
            && let Some(time) = record.time
        {
            let first = file.times.map(|(first, _)| first);
            file.times = Some((first.unwrap_or(time), time));
            if first.is_none() {
                file.check_follows(earlier)
                    .map_err(|error| error.in_file(&file.name))?;
            }
        }
        let mut is_news = |what| {
            let is_news = !mentioned.contains(&what);
            mentioned.extend(is_news.then_some(what));
            is_news
        };
        let unwrapped = tunnel::unwrap(&mut record, self.roce_port, |name| {
            if is_news(name) {
                remarks.guess(format!(
                    "frames inside {name} are read without the outer headers"
                ));
            }
        });
        if unwrapped == Ok(true) {
            remarks.joined(record.line);
        }
        let is_misread = (record.line.is_some() || record.is_from_bus)
            && packets::is_misread(record.bytes, record.start);
        let misread = "has no header where the rest of the dump does; a byte is missing, or its order or start differs";
        if let Some(why) = unwrapped.err().or(is_misread.then_some(misread)) {
            record.unreadable = true;
            remarks.unreadable();
            if is_news(why) {
                let in_file = FileSpan::locate(&self.files, record.number);
                let place = match record.line {
                    Some(line) => Place::Line(line).to_string(),
                    None => format!(
                        "frame {}",
                        in_file.map_or(record.number, |(_, number)| number)
                    ),
                };
                remarks.note(place, format_args!("not read: the frame {why}"));
            }
        }
        Ok(Some(record))
    }

    /// Leaves the decoder at a record, or `None` at the end.
    #[inline]
    fn advance(&mut self) -> Result<(), Error> {
        loop {
            if let Some(decoder) = &mut self.decoder {
                let has_record = decoder.advance(&mut self.remarks)?;
                if let Some(file) = self.files.last_mut() {
                    file.frames = self.remarks.frame + 1 - file.first_frame;
                }
                if has_record {
                    return Ok(());
                }
                self.close_file();
            }
            if !self.open_next_file()? {
                return Ok(());
            }
        }
    }

    #[cold]
    fn close_file(&mut self) {
        self.lent = self.reclaim();
        self.decoder = None;
    }

    #[cold]
    fn open_next_file(&mut self) -> Result<bool, Error> {
        let Some((part, queue)) =
            (self.queue.as_mut()).and_then(|queue| Some((queue.parts.next()?, queue)))
        else {
            return Ok(false);
        };
        self.remarks.begin_file(&part.name());
        self.files.push(FileSpan {
            name: part.name(),
            first_frame: self.remarks.frame + 1,
            frames: 0,
            times: None,
        });
        let file = part.open()?;
        if file.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            self.remarks.cut_file(Place::Byte(0), "the file is empty");
        } else {
            let input = (queue.watch)(file);
            self.decoder = Some(Decoder::open(input, &queue.options, &mut self.remarks)?);
        }
        Ok(true)
    }

    /// What was assumed about the input, as short sentences. Complete once the end is reached.
    pub fn guesses(&self) -> &[String] {
        &self.remarks.guesses
    }

    /// What was cut off or left unused, each with its place. Complete once the end is reached.
    pub fn notes(&self) -> Vec<String> {
        self.remarks.notes()
    }

    /// What may be RoCE and was not delivered, so far.
    pub fn shortfalls(&self) -> &BTreeMap<Shortfall, Extent> {
        &self.remarks.shortfalls
    }

    /// When the capture was stopped, if the file says so.
    pub fn listened_until(&self) -> Option<Duration> {
        self.remarks.listened_until
    }

    /// `None` for a capture file.
    pub fn lines(&self) -> Option<LineCounts> {
        self.remarks.lines.counts()
    }

    /// The files of a rotated capture so far. Empty for a single input.
    pub fn files(&self) -> &[FileSpan] {
        &self.files
    }

    /// The comments of the pcapng sections so far; the first section's are there after `open`.
    #[cfg(test)]
    pub fn section_comments(&self) -> &[String] {
        &self.remarks.comments
    }

    /// How many packets the input so far says were lost while capturing.
    pub fn dropped(&self) -> u64 {
        (self.shortfalls().get(&Shortfall::Drops)).map_or(0, |drops| drops.count)
    }
}

impl fmt::Debug for Reader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader")
            .field("frame", &self.remarks.frame)
            .finish_non_exhaustive()
    }
}
