//! Tells TFRecord and Parquet by their bytes. Decompression and fingerprints need that before any
//! record is read.

use anyhow::Result;
use bytes::Bytes;

use crate::storage::Input;

/// A length of 8 bytes and its checksum.
pub const TFRECORD_HEADER_BYTES: usize = 12;
const PARQUET_MAGIC: &[u8] = b"PAR1";
/// The footer's length and the magic.
const TRAILER_BYTES: u64 = 8;
const MAX_FOOTER_BYTES: u64 = 256 << 20;

/// TFRecord's checksum.
pub fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    let masked = crc32c::crc32c(bytes)
        .rotate_right(15)
        .wrapping_add(0xa282_ead8);
    masked.to_le_bytes()
}

pub fn is_tfrecord_header(head: &[u8]) -> bool {
    head.len() >= TFRECORD_HEADER_BYTES && masked_crc(&head[..8]) == head[8..TFRECORD_HEADER_BYTES]
}

/// The footer, if the file is Parquet. It describes all the rest.
pub fn parquet_footer(input: &Input) -> Result<Option<Bytes>> {
    let size = input.size();
    if size < 2 * TRAILER_BYTES {
        return Ok(None);
    }
    let trailer = input.read(size - TRAILER_BYTES..size)?;
    let Some((length, PARQUET_MAGIC)) = trailer.split_first_chunk() else {
        return Ok(None);
    };
    let length = u64::from(u32::from_le_bytes(*length));
    if length > MAX_FOOTER_BYTES.min(size - TRAILER_BYTES) {
        return Ok(None);
    }
    Ok(Some(input.read(
        size - TRAILER_BYTES - length..size - TRAILER_BYTES,
    )?))
}
