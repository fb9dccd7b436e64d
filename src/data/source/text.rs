//! Turns a file's bytes into UTF-8 text, by one encoding for the whole file.

use std::collections::BTreeSet;
use std::io::{self, Cursor, Read};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use parking_lot::Mutex;

use super::decompress::{ByteReader, ByteStream};
use crate::job::TextEncoding;

/// How much of a file tells its encoding, from its first byte beyond ASCII on.
const EVIDENCE_BYTES: usize = 256 << 10;
/// With fewer different bytes beyond ASCII, a guess among the one-byte encodings is no better than
/// taking the commonest.
const MIN_DIFFERENT_BYTES: usize = 4;
const TAR_MARK_AT: usize = 257;
const READABLE: &str =
    "give CSV, TSV, JSON Lines, LIBSVM or TFRecord, which may be compressed, or Parquet or .xlsx";

/// Formats that get mistaken for data we can read.
const UNSUPPORTED: &[(&[u8], &str)] = &[
    (
        b"PAR1\x15",
        "a Parquet file that is cut short, or must be unpacked first",
    ),
    (b"PARE\x15", "an encrypted Parquet file"),
    (b"ARROW1\0", "an Arrow file"),
    (b"Obj\x01", "an Avro file"),
    (
        b"\xd0\xcf\x11\xe0",
        "an Excel workbook of the old kind, or one with a password",
    ),
    (
        b"PK\x03\x04",
        "a workbook or an archive that must be unpacked first",
    ),
    (b"\x28\xb5\x2f\xfd", "compressed twice"),
    (b"\x1f\x8b", "compressed twice"),
    (
        b"version https://git-lfs",
        "a Git LFS pointer, not the data",
    ),
];

/// How to find the encoding of a file that has no byte order mark.
#[derive(Clone, Copy, Debug, Default)]
pub enum Decoding {
    /// UTF-8 if the text is that, and else the library's guess.
    #[default]
    Guess,
    /// UTF-8 if the text is that, and else this. A few rows are too little to guess from.
    Utf8Or(TextEncoding),
    Stated(TextEncoding),
}

/// Set once a file has shown that it is not UTF-8, which may be anywhere in it.
pub type FoundEncoding = Arc<OnceLock<TextEncoding>>;

pub fn decode_text(
    mut file: ByteStream,
    decoding: Decoding,
    found: &FoundEncoding,
) -> Result<ByteStream> {
    if let Some((_, what)) = UNSUPPORTED
        .iter()
        .find(|(mark, _)| file.head.starts_with(mark))
    {
        bail!("it is {what}; {READABLE}");
    }
    ensure!(
        file.head
            .get(TAR_MARK_AT..)
            .is_none_or(|rest| !rest.starts_with(b"ustar")),
        "it is a tar archive; unpack it"
    );
    let decoding = match decoding {
        Decoding::Utf8Or(utf_16) if !utf_16.0.is_ascii_compatible() => match file.head.contains(&0)
        {
            true => Decoding::Stated(utf_16),
            false => Decoding::Guess,
        },
        other => other,
    };
    let bytes = match (Encoding::for_bom(&file.head), decoding) {
        (Some((encoding, mark_bytes)), _) => {
            file.bytes.read_exact(&mut [0; 3][..mark_bytes])?;
            file.start = file.start.map(|_| mark_bytes as u64);
            decode(file.bytes, encoding, found)
        }
        (None, Decoding::Stated(TextEncoding(encoding))) => decode(file.bytes, encoding, found),
        (None, _) => Box::new(Undecided {
            bytes: file.bytes,
            pending: Some((decoding, found.clone())),
        }),
    };
    let text = ByteStream::sniff(bytes, file.start)?;
    ensure!(
        !text.head.contains(&0),
        "it has NUL bytes, so it is not text, or is UTF-16 without a byte order mark. For that, give --encoding or data.encoding as utf-16le or utf-16be; otherwise {READABLE} (IDX images need a feature of type \"image\")"
    );
    Ok(text)
}

/// UTF-8 passes as it is, and each row is checked when it is read.
fn decode(bytes: ByteReader, encoding: &'static Encoding, found: &FoundEncoding) -> ByteReader {
    if encoding == UTF_8 {
        return bytes;
    }
    found.get_or_init(|| TextEncoding(encoding));
    Box::new(
        DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding))
            .build(bytes),
    )
}

/// ASCII is the same in all encodings that are guessed, so the guess waits for another byte.
struct Undecided {
    bytes: ByteReader,
    pending: Option<(Decoding, FoundEncoding)>,
}

impl Read for Undecided {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer)?;
        let Some((decoding, found)) = self.pending.take_if(|_| !buffer[..count].is_ascii()) else {
            return Ok(count);
        };
        let mut ahead = buffer[..count].to_vec();
        (&mut self.bytes)
            .take(EVIDENCE_BYTES as u64)
            .read_to_end(&mut ahead)?;
        let end = Encoding::ascii_valid_up_to(&ahead) + EVIDENCE_BYTES;
        let encoding = choose(&ahead[..end.min(ahead.len())], decoding);
        if encoding != UTF_8 && matches!(decoding, Decoding::Guess) {
            warn_of_guess(&ahead, encoding);
        }
        let rest = std::mem::replace(&mut self.bytes, Box::new(io::empty()));
        self.bytes = decode(Box::new(Cursor::new(ahead).chain(rest)), encoding, &found);
        self.bytes.read(buffer)
    }
}

/// Once for each encoding, with a word by which to judge it.
fn warn_of_guess(bytes: &[u8], encoding: &'static Encoding) {
    static WARNED: Mutex<Vec<&Encoding>> = Mutex::new(Vec::new());
    let (text, mut warned) = (encoding.decode_without_bom_handling(bytes).0, WARNED.lock());
    let mut words = text.split(|c: char| c.is_ascii() && !c.is_ascii_alphanumeric());
    if !warned.contains(&encoding)
        && let Some(word) = words.find(|word| !word.is_ascii())
    {
        warned.push(encoding);
        let (name, word) = (String::from(TextEncoding(encoding)), format!("{word:.40}"));
        tracing::warn!(
            "text that is not UTF-8 is read as {name}, which gives {word:?}; if that is wrong, give --encoding or data.encoding"
        );
    }
}

fn choose(evidence: &[u8], decoding: Decoding) -> &'static Encoding {
    // By majority, so that a stray byte makes one bad row, and does not garble all the others.
    let (mut valid, mut invalid) = (0, 0);
    for chunk in evidence.utf8_chunks() {
        valid += chunk.valid().chars().filter(|c| !c.is_ascii()).count();
        invalid += usize::from(!chunk.invalid().is_empty());
    }
    match decoding {
        _ if valid >= invalid => UTF_8,
        Decoding::Utf8Or(TextEncoding(encoding)) => encoding,
        _ => {
            let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
            detector.feed(evidence, false);
            let guess = detector.guess(None, Utf8Detection::Deny);
            let different = BTreeSet::from_iter(evidence.iter().filter(|byte| !byte.is_ascii()));
            if guess.is_single_byte() && different.len() < MIN_DIFFERENT_BYTES {
                return WINDOWS_1252;
            }
            guess
        }
    }
}
