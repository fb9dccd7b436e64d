//! Opens a file as plain bytes or UTF-8 text. Gzip, zstd and UTF-16 are recognised by content.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

const SNIFFED_BYTES: u64 = 512;
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

/// Formats that get mistaken for data we can read.
const FOREIGN: &[(&[u8], &str)] = &[
    (b"PK\x03\x04", "a zip archive or an Excel workbook"),
    (b"PAR1\x15", "a Parquet file"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook"),
    (b"\x28\xb5\x2f\xfd", "compressed twice"),
    (b"\xfd7zXZ", "compressed with xz"),
    (b"BZh91AY", "compressed with bzip2"),
    (b"\x1f\x8b", "compressed twice"),
    (
        b"version https://git-lfs",
        "a Git LFS pointer, not the data",
    ),
];

pub(super) type Bytes = Box<dyn Read + Send>;

pub(super) struct Unpacked {
    pub bytes: Bytes,
    /// Where in the file the bytes start, if they lie there as they are read.
    pub start: Option<u64>,
    head: Vec<u8>,
}

impl Unpacked {
    fn sniff(mut bytes: impl Read + Send + 'static, start: Option<u64>) -> Result<Self> {
        let mut head = Vec::with_capacity(SNIFFED_BYTES as usize);
        (&mut bytes).take(SNIFFED_BYTES).read_to_end(&mut head)?;
        let bytes = Box::new(Cursor::new(head.clone()).chain(bytes));
        Ok(Self { bytes, start, head })
    }
}

pub(super) fn binary(path: &Path) -> Result<Unpacked> {
    let file = Unpacked::sniff(File::open(path).context("cannot open it")?, Some(0))?;
    match file.head[..] {
        [0x1f, 0x8b, ..] => {
            Unpacked::sniff(Explained("gzip", MultiGzDecoder::new(file.bytes)), None)
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let frames = ZstdFrames {
                input: BufReader::new(file.bytes),
                frame: None,
            };
            Unpacked::sniff(Explained("zstd", frames), None)
        }
        _ => Ok(file),
    }
}

pub(super) fn text(path: &Path) -> Result<Unpacked> {
    let mut file = binary(path)?;
    if let Some((_, what)) = FOREIGN.iter().find(|(mark, _)| file.head.starts_with(mark)) {
        bail!("it is {what}; give CSV, TSV or JSON Lines, plain, gzip or zstd");
    }
    let utf16 = match file.head[..] {
        [0xff, 0xfe, ..] | [1..=127, 0, 1..=127, 0, ..] => Some(UTF_16LE),
        [0xfe, 0xff, ..] | [0, 1..=127, 0, 1..=127, ..] => Some(UTF_16BE),
        _ => None,
    };
    if utf16.is_some() {
        let mut decoder = DecodeReaderBytesBuilder::new();
        file = Unpacked::sniff(decoder.encoding(utf16).build(file.bytes), None)?;
    }
    ensure!(
        !file.head.contains(&0),
        "it is not text, since it has NUL bytes; give CSV, TSV or JSON Lines, plain, gzip or zstd (IDX images need a feature of type \"image\")"
    );
    if file.head.starts_with(UTF8_BOM) {
        file.bytes.read_exact(&mut [0; UTF8_BOM.len()])?;
        file.start = file.start.map(|_| UTF8_BOM.len() as u64);
    }
    Ok(file)
}

/// Says what a decoder's error means for the user.
struct Explained<R>(&'static str, R);

impl<R: Read> Read for Explained<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(codec, decoder) = self;
        decoder
            .read(buffer)
            .map_err(|error| match error.raw_os_error() {
                Some(_) => error,
                None => io::Error::other(format!(
                    "the {codec} data is damaged or cut short ({error}); copy the file again"
                )),
            })
    }
}

/// Decodes frame after frame, as joined files and parallel compressors have them.
struct ZstdFrames {
    input: BufReader<Bytes>,
    frame: Option<FrameDecoder>,
}

impl ZstdFrames {
    /// Leaves `frame` empty if the next one holds no data.
    fn open_frame(&mut self) -> io::Result<()> {
        let mut frame = FrameDecoder::new();
        match frame.init(&mut self.input) {
            Ok(()) => self.frame = Some(frame),
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => drop(io::copy(
                &mut (&mut self.input).take(length.into()),
                &mut io::sink(),
            )?),
            Err(error) => return Err(io::Error::other(error)),
        }
        Ok(())
    }
}

impl Read for ZstdFrames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match &mut self.frame {
                None if self.input.fill_buf()?.is_empty() => return Ok(0),
                None => self.open_frame()?,
                Some(frame) if frame.can_collect() > 0 => return frame.read(buffer),
                Some(frame) if frame.is_finished() => {
                    let stored = frame.get_checksum_from_data();
                    if stored.is_some() && stored != frame.get_calculated_checksum() {
                        return Err(io::Error::other("its checksum is wrong"));
                    }
                    self.frame = None;
                }
                Some(frame) => {
                    let one_block = BlockDecodingStrategy::UptoBlocks(1);
                    frame
                        .decode_blocks(&mut self.input, one_block)
                        .map_err(io::Error::other)?;
                }
            }
        }
    }
}
