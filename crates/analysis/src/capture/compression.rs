//! Compressed input. Each decoder reports data that stops early as `UnexpectedEof`.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use lzma_rust2::XzReader;
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

/// The most history that a file may ask its decoder to keep. `zstd --long` needs this much.
const MAX_WINDOW: u32 = 128 << 20;
const BUFFER_LEN: usize = 64 << 10;

/// How a capture file is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zstd,
    Xz,
    Lz4,
}

impl Compression {
    /// How many bytes [`Compression::of`] needs.
    pub const MAGIC_LEN: usize = 6;

    pub fn of(head: &[u8]) -> Option<Compression> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            // pzstd begins with a frame to skip.
            _ if is_skippable(head) => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x04, 0x22, 0x4d, 0x18, ..] | [0x02, 0x21, 0x4c, 0x18, ..] => Some(Self::Lz4),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Xz => "xz",
            Self::Lz4 => "lz4",
        }
    }

    /// It reads on through files that were joined with `cat`.
    pub fn decoder<'r>(self, input: impl Read + Send + 'r) -> Box<dyn Read + Send + 'r> {
        let input = BufReader::with_capacity(BUFFER_LEN, input);
        match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Self::Zstd => Box::new(Zstd::new(input)),
            Self::Xz => Box::new(Xz(XzReader::new_mem_limit(input, true, MAX_WINDOW >> 10))),
            Self::Lz4 => Box::new(Lz4(lz4_flex::frame::FrameDecoder::new(input))),
        }
    }
}

fn is_skippable(head: &[u8]) -> bool {
    matches!(head, [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

/// Where the data is cut, the library discards all that one read has decoded. So reads are short.
struct Xz<R: Read>(XzReader<R>);

impl<R: Read> Read for Xz<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(4096);
        self.0.read(&mut buffer[..len])
    }
}

/// The library's decoder reports the end of each frame as the end of the input.
struct Lz4<R: Read>(lz4_flex::frame::FrameDecoder<R>);

impl<R: BufRead> Read for Lz4<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.0.read(buffer)?;
            if count > 0 || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(count);
            }
        }
    }
}

/// The library decodes one frame, and leaves its checksum to the caller.
struct Zstd<R> {
    input: R,
    frame: FrameDecoder,
    is_cut: bool,
}

impl<R: BufRead> Zstd<R> {
    fn new(input: R) -> Self {
        let mut frame = FrameDecoder::new();
        frame.set_max_window_size(MAX_WINDOW.into());
        Zstd {
            input,
            frame,
            is_cut: false,
        }
    }

    fn next_block(&mut self) -> io::Result<()> {
        /// An empty last block and a checksum, which make the decoder give up its window.
        const ENDING: &[u8] = &[1, 0, 0, 0, 0, 0, 0];
        let one = || BlockDecodingStrategy::UptoBlocks(1);
        let mut decoded = self.frame.decode_blocks(&mut self.input, one());
        if decoded.is_err() && self.input.fill_buf()?.is_empty() {
            self.is_cut = true;
            decoded = self.frame.decode_blocks(ENDING, one());
        }
        decoded.map(drop).map_err(damaged)
    }

    fn next_frame(&mut self) -> io::Result<()> {
        let mut magic = [0; 4];
        self.input.read_exact(&mut magic)?;
        if is_skippable(&magic) {
            let mut len = [0; 4];
            self.input.read_exact(&mut len)?;
            let mut skipped = self.input.by_ref().take(u32::from_le_bytes(len).into());
            io::copy(&mut skipped, &mut io::sink())?;
            self.is_cut = skipped.limit() > 0;
            return Ok(());
        }
        match self.frame.reset(magic.chain(&mut self.input)) {
            Err(_) if self.input.fill_buf()?.is_empty() => Err(ErrorKind::UnexpectedEof.into()),
            begun => begun.map_err(damaged),
        }
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if self.is_cut {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            if !self.frame.is_finished() {
                self.next_block()?;
                continue;
            }
            let stated = self.frame.get_checksum_from_data();
            if stated.is_some() && stated != self.frame.get_calculated_checksum() {
                return Err(damaged("its checksum is wrong"));
            }
            if self.input.fill_buf()?.is_empty() {
                return Ok(0);
            }
            self.next_frame()?;
        }
        self.frame.read(buffer)
    }
}

fn damaged(why: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.to_string())
}
