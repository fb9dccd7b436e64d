//! Refuses an oversized image before memory is spent on it.

use std::path::Path;

use anyhow::{Result, ensure};
use bytes::Bytes;

use crate::data::source::open_file;
use crate::job::saturating_len;

/// The usual limit on the pixels or voxels of one file.
pub const DEFAULT_MAX_PIXELS: u64 = 100_000_000;
/// With room for a header, no file within `data.max_pixels` is larger.
const MAX_PIXEL_BYTES: u64 = 16;
const MAX_HEADER_BYTES: u64 = 16 << 20;

pub fn read_image_file(path: &Path, max_pixels: u64) -> Result<Bytes> {
    let input = open_file(path)?;
    ensure!(
        input.size()
            <= max_pixels
                .saturating_mul(MAX_PIXEL_BYTES)
                .saturating_add(MAX_HEADER_BYTES),
        "its {} bytes are too many for {max_pixels} pixels; shrink it, or raise data.max_pixels",
        input.size()
    );
    Ok(input.read(0..input.size())?)
}

pub fn check_size(sides: &[usize], max_pixels: u64) -> Result<()> {
    let pixels = saturating_len(sides) as u64;
    ensure!(pixels > 0, "its shape {sides:?} is empty");
    ensure!(
        pixels <= max_pixels,
        "its shape {sides:?} has more than {max_pixels} pixels; shrink it, or raise data.max_pixels"
    );
    Ok(())
}
