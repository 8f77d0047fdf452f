//! Recognises an input by its content and streams its packets.

use std::fmt;
use std::io::Read;

use super::pcap::Pcap;
use super::pcapng::Pcapng;
use super::remarks::Remarks;
use super::source::Source;
use super::text::Text;
use super::{Error, Options, Place, Record, mirror};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// Formats that are not read: their first bytes, their name and the way out.
const FOREIGN: [(&[u8], &str, &str); 14] = [
    (
        GZIP_MAGIC,
        "compressed twice with gzip",
        "pipe it through `zcat`",
    ),
    (
        b"\x28\xb5\x2f\xfd",
        "compressed with zstd",
        "pipe it through `zstd -dc`",
    ),
    (
        b"\xfd7zXZ\0",
        "compressed with xz",
        "pipe it through `xz -dc`",
    ),
    (
        b"BZh",
        "compressed with bzip2",
        "pipe it through `bzip2 -dc`",
    ),
    (
        b"\x04\x22\x4d\x18",
        "compressed with lz4",
        "pipe it through `lz4 -dc`",
    ),
    (b"7z\xbc\xaf", "a 7z archive", "unpack it first"),
    (b"Rar!", "a RAR archive", "unpack it first"),
    (
        b"PK\x03\x04",
        "a zip archive",
        "unpack it first; export a Vivado .ila file or a spreadsheet as CSV",
    ),
    (
        b"\xd0\xcf\x11\xe0",
        "an Office document",
        "save it as CSV or plain text",
    ),
    (b"snoop\0\0\0", "a snoop capture", CONVERT),
    (b"GMBU", "a Network Monitor capture", CONVERT),
    (b"XCP\0", "a NetXRay capture", CONVERT),
    (b"\x7fver", "an OmniPeek capture", CONVERT),
    (
        b"\xff\xfe\xd4\0",
        "a capture that a PowerShell redirection damaged",
        "write it with `-w FILE`",
    ),
];
const CONVERT: &str = "convert it with `editcap -F pcapng`";

#[derive(Debug)]
enum Decoder {
    Pcap(Pcap),
    Pcapng(Pcapng),
    Text(Box<Text>),
}

/// Streams the packets of a capture file or a text dump, in constant memory.
pub struct Reader<'r> {
    source: Source<'r>,
    decoder: Decoder,
    remarks: Remarks,
    last_mirror: Option<&'static str>,
    failed: bool,
}

impl<'r> Reader<'r> {
    /// Reads enough of `input` to know what it is. The reader does its own buffering.
    pub fn open(input: impl Read + 'r, options: &Options) -> Result<Self, Error> {
        let mut source = Source::new(input);
        let mut remarks = Remarks::default();
        if source.peek(GZIP_MAGIC.len())? == GZIP_MAGIC {
            source = source.gunzip();
        }
        let decoder = recognise(&mut source, options, &mut remarks)?;
        Ok(Self {
            source,
            decoder,
            remarks,
            last_mirror: None,
            failed: false,
        })
    }

    /// The next packet, or `None` at the end and after an error.
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, Error> {
        if self.failed {
            return Ok(None);
        }
        let (source, remarks) = (&mut self.source, &mut self.remarks);
        let next = match &mut self.decoder {
            Decoder::Pcap(file) => file.next(source, remarks),
            Decoder::Pcapng(file) => file.next(source, remarks),
            Decoder::Text(text) => text.next(source, remarks),
        };
        let Some(mut record) = next.inspect_err(|_| self.failed = true)? else {
            return Ok(None);
        };
        if let Some(name) = mirror::unwrap(&mut record)
            && self.last_mirror.replace(name) != Some(name)
        {
            remarks.guess(format!(
                "frames mirrored in {name} are read without the outer headers"
            ));
        }
        Ok(Some(record))
    }

    /// What was assumed about the input, as short sentences. Complete once the end is reached.
    pub fn guesses(&self) -> &[String] {
        &self.remarks.guesses
    }

    /// What was cut off or left unused, each with its place. Complete once the end is reached.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = self.remarks.notes();
        if self.source.cut_short {
            let end = Place::Byte(self.source.position());
            notes.push(format!("{end}: the gzip data is cut short"));
        }
        notes
    }

    /// The comments of the pcapng sections so far; the first section's are there after `open`.
    #[cfg(test)]
    pub fn section_comments(&self) -> &[String] {
        &self.remarks.comments
    }

    /// How many packets the file so far says were lost while capturing.
    pub fn dropped(&self) -> u64 {
        self.remarks.dropped
    }
}

impl fmt::Debug for Reader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader")
            .field("position", &self.source.position())
            .finish_non_exhaustive()
    }
}

fn recognise(
    source: &mut Source<'_>,
    options: &Options,
    remarks: &mut Remarks,
) -> Result<Decoder, Error> {
    if let Some(file) = Pcap::open(source)? {
        return Ok(Decoder::Pcap(file));
    }
    if let Some(file) = Pcapng::open(source, remarks)? {
        return Ok(Decoder::Pcapng(file));
    }
    let head = source.peek(512)?;
    if let Some((name, way_out)) = foreign_format(head) {
        return Err(Error::new(format!(
            "the input is {name}, which is not read; {way_out}"
        )));
    }
    if head.is_empty() {
        return Err(Error::new(if source.cut_short {
            "the gzip data ends before its first byte of content"
        } else {
            "the input is empty"
        }));
    }
    Ok(Decoder::Text(Box::new(Text::open(
        source, options, remarks,
    )?)))
}

fn foreign_format(head: &[u8]) -> Option<(&'static str, &'static str)> {
    if let Some(&(_, name, way_out)) = FOREIGN.iter().find(|(magic, ..)| head.starts_with(magic)) {
        return Some((name, way_out));
    }
    if head.get(257..262) == Some(b"ustar") {
        return Some(("a tar archive", "unpack it first"));
    }
    // ERF has no magic number: this is the header of an Ethernet, InfiniBand or metadata record.
    match *head.get(8..16)? {
        [kind, 0..0x40, 0..0x28, _, 0, 0, 0..0x28, _] if matches!(kind & 0x7f, 2 | 21 | 27) => {
            Some(("an ERF capture", CONVERT))
        }
        _ => None,
    }
}
