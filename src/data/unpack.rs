//! Opens a file as plain bytes or UTF-8 text. Gzip and UTF-16 are recognised by content.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

const SNIFFED_BYTES: u64 = 512;
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

/// Formats that get mistaken for data we can read.
const FOREIGN: &[(&[u8], &str)] = &[
    (b"PK\x03\x04", "a zip archive or an Excel workbook"),
    (b"PAR1\x15", "a Parquet file"),
    (b"\x28\xb5\x2f\xfd", "compressed with Zstandard"),
    (b"\xfd7zXZ", "compressed with xz"),
    (b"BZh91AY", "compressed with bzip2"),
    (b"\x1f\x8b", "compressed with gzip twice"),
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
    if file.head.starts_with(b"\x1f\x8b") {
        return Unpacked::sniff(Gzip(MultiGzDecoder::new(file.bytes)), None);
    }
    Ok(file)
}

pub(super) fn text(path: &Path) -> Result<Unpacked> {
    let mut file = binary(path)?;
    if let Some((_, what)) = FOREIGN.iter().find(|(mark, _)| file.head.starts_with(mark)) {
        bail!("it is {what}; give CSV or TSV, plain or gzip");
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
        "it is not text; give CSV or TSV, plain or gzip (IDX images need a feature of type \"image\")"
    );
    if file.head.starts_with(UTF8_BOM) {
        file.bytes.read_exact(&mut [0; UTF8_BOM.len()])?;
        file.start = file.start.map(|_| UTF8_BOM.len() as u64);
    }
    Ok(file)
}

/// Says what a decoder's error means for the user.
struct Gzip(MultiGzDecoder<Bytes>);

impl Read for Gzip {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0
            .read(buffer)
            .map_err(|error| match error.raw_os_error() {
                Some(_) => error,
                None => io::Error::other(format!(
                    "the gzip data is damaged or cut short ({error}); copy the file again"
                )),
            })
    }
}
