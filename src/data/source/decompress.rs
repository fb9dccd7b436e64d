//! Opens a file as plain bytes. How it is packed is recognised by its content.

use std::io::{self, Cursor, Read};

use anyhow::Result;
use bzip2::read::MultiBzDecoder;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use lzma_rust2::XzReader;

use super::signature::{TFRECORD_HEADER_BYTES, is_tfrecord_header};
use super::unzip::unzip;
use crate::storage::Input;

const SNIFFED_BYTES: u64 = 512;
/// `xz -9` needs 65 MiB.
const MAX_XZ_KIB: u32 = 1 << 20;

pub type ByteReader = Box<dyn Read + Send>;

pub struct ByteStream {
    pub bytes: ByteReader,
    /// Where in the file the bytes start, if they lie there as they are read.
    pub start: Option<u64>,
    pub head: Vec<u8>,
}

impl ByteStream {
    pub(super) fn sniff(mut bytes: impl Read + Send + 'static, start: Option<u64>) -> Result<Self> {
        let mut head = Vec::with_capacity(SNIFFED_BYTES as usize);
        (&mut bytes).take(SNIFFED_BYTES).read_to_end(&mut head)?;
        let bytes = Box::new(Cursor::new(head.clone()).chain(bytes));
        Ok(Self { bytes, start, head })
    }
}

pub fn decompress(input: &Input) -> Result<ByteStream> {
    let file = ByteStream::sniff(input.stream(0), Some(0))?;
    let (codec, decoder): (_, ByteReader) = match file.head[..] {
        // A record's length may look like any mark.
        _ if is_tfrecord_header(&file.head) => return Ok(file),
        [0x1f, 0x8b, ..] => ("gzip", Box::new(MultiGzDecoder::new(file.bytes))),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            ("zstd", Box::new(zstd::Decoder::new(file.bytes)?))
        }
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, 0x59, ..]
        | [b'B', b'Z', b'h', b'1'..=b'9', 0x17, 0x72, 0x45, ..] => {
            ("bzip2", Box::new(MultiBzDecoder::new(file.bytes)))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            let streams = XzReader::new_mem_limit(file.bytes, true, MAX_XZ_KIB);
            ("xz", Box::new(streams))
        }
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => ("zip", Box::new(unzip(input)?)),
        _ if is_zlib_tfrecord(&file.head) => ("zlib", Box::new(ZlibDecoder::new(file.bytes))),
        _ => return Ok(file),
    };
    ByteStream::sniff(Decompressor(codec, decoder), None)
}

/// Zlib's own mark is two bytes that text may start with, such as `x^`.
fn is_zlib_tfrecord(head: &[u8]) -> bool {
    let mut header = [0; TFRECORD_HEADER_BYTES];
    ZlibDecoder::new(head).read_exact(&mut header).is_ok() && is_tfrecord_header(&header)
}

/// Says what a decoder's error means for the user.
struct Decompressor(&'static str, ByteReader);

impl Read for Decompressor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(codec, decoder) = self;
        decoder
            .read(buffer)
            .map_err(|error| match error.raw_os_error() {
                Some(_) => error,
                None if error.kind() == io::ErrorKind::TimedOut => error,
                None => io::Error::other(format!(
                    "the {codec} data is damaged or cut short ({error}); copy the file again"
                )),
            })
    }
}
