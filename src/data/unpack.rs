//! Opens a file as plain bytes or UTF-8 text. Gzip, zstd and UTF-16 are recognised by content.

use std::io::{self, Cursor, Read};

use anyhow::{Result, bail, ensure};
use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::tfrecord::starts_a_record;
use crate::storage::Input;

const SNIFFED_BYTES: u64 = 512;
const READABLE: &str =
    "give CSV, TSV, JSON Lines, LIBSVM or TFRecord, plain, gzip or zstd, or Parquet";
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

/// Formats that get mistaken for data we can read.
const FOREIGN: &[(&[u8], &str)] = &[
    (b"PK\x03\x04", "a zip archive or an Excel workbook"),
    (
        b"PAR1\x15",
        "a Parquet file that is cut short, or compressed as a whole",
    ),
    (b"PARE\x15", "an encrypted Parquet file"),
    (b"ARROW1\0", "an Arrow file"),
    (b"Obj\x01", "an Avro file"),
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
    pub head: Vec<u8>,
}

impl Unpacked {
    fn sniff(mut bytes: impl Read + Send + 'static, start: Option<u64>) -> Result<Self> {
        let mut head = Vec::with_capacity(SNIFFED_BYTES as usize);
        (&mut bytes).take(SNIFFED_BYTES).read_to_end(&mut head)?;
        let bytes = Box::new(Cursor::new(head.clone()).chain(bytes));
        Ok(Self { bytes, start, head })
    }
}

pub(super) fn binary(input: &Input) -> Result<Unpacked> {
    let file = Unpacked::sniff(input.stream(0), Some(0))?;
    match file.head[..] {
        // A record's length may look like any mark.
        _ if starts_a_record(&file.head) => Ok(file),
        [0x1f, 0x8b, ..] => {
            Unpacked::sniff(Explained("gzip", MultiGzDecoder::new(file.bytes)), None)
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let frames = zstd::Decoder::new(file.bytes)?;
            Unpacked::sniff(Explained("zstd", frames), None)
        }
        _ => Ok(file),
    }
}

pub(super) fn text(mut file: Unpacked) -> Result<Unpacked> {
    if let Some((_, what)) = FOREIGN.iter().find(|(mark, _)| file.head.starts_with(mark)) {
        bail!("it is {what}; {READABLE}");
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
        "it is not text, since it has NUL bytes; {READABLE} (IDX images need a feature of type \"image\")"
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
