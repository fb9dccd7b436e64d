//! From the bytes of a photo or a scan to a model's input. No I/O.
//!
//! A shape is `[height, width, channels]` or `[depth, height, width, channels]`.

mod photo;
mod resize;
#[cfg(test)]
mod tests;
mod volume;
mod warp;

use anyhow::{Result, bail, ensure};

pub use warp::Renderer;

/// The usual limit on the pixels or voxels of one file.
pub const DEFAULT_MAX_PIXELS: u64 = 100_000_000;

const EXTENSIONS: [&str; 8] = [
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".npy", ".nii", ".nii.gz",
];

/// Whether a file's name ends like a picture's, in any letter case.
pub fn has_picture_extension(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    EXTENSIONS.iter().any(|extension| name.ends_with(extension))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    shape: Vec<usize>,
    values: Values,
}

#[derive(Clone, Debug, PartialEq)]
enum Values {
    /// A photo's, which stand for 0 to 1.
    Bytes(Vec<u8>),
    /// A scan's, as its file has them.
    Numbers(Vec<f32>),
}

enum Format {
    Photo(image::ImageFormat),
    Npy,
    Nifti,
}

fn format_of(bytes: &[u8]) -> Result<Format> {
    Ok(match bytes {
        [] => bail!("it is empty"),
        [0xff, 0xd8, 0xff, ..] => Format::Photo(image::ImageFormat::Jpeg),
        [0x89, b'P', b'N', b'G', ..] => Format::Photo(image::ImageFormat::Png),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Format::Npy,
        // Gzip, or the header's length in either byte order.
        [0x1f, 0x8b, ..] | [0x5c, 1, 0, 0, ..] | [0, 0, 1, 0x5c, ..] => Format::Nifti,
        [0x1c, 2, 0, 0, ..] | [0, 0, 2, 0x1c, ..] => {
            bail!("it is NIfTI-2; save it as NIfTI-1 or .npy")
        }
        _ if bytes.get(4..8) == Some(b"ftyp") => {
            bail!("it is HEIC, AVIF or a video; save it as JPEG or PNG")
        }
        _ => match image::guess_format(bytes) {
            Ok(other) => bail!(
                "it is {}; save it as JPEG or PNG",
                format!("{other:?}").to_uppercase()
            ),
            Err(_) => bail!("it is not JPEG, PNG, .npy or NIfTI"),
        },
    })
}

/// The shape that a file's header gives, upright. An array's third axis counts as channels if it is
/// the last and has at most four.
pub fn shape_of(bytes: &[u8]) -> Result<Vec<usize>> {
    match format_of(bytes)? {
        Format::Photo(format) => photo::shape(bytes, format),
        Format::Npy => volume::npy(bytes)?.shape(),
        Format::Nifti => volume::nifti(bytes)?.shape(),
    }
}

/// Whether these are the bytes of a JPEG or PNG, whose values run from 0 to 1.
pub fn is_photo(bytes: &[u8]) -> bool {
    matches!(format_of(bytes), Ok(Format::Photo(_)))
}

fn check_size(sides: &[usize], max_pixels: u64) -> Result<()> {
    let pixels = sides
        .iter()
        .fold(1u64, |count, &side| count.saturating_mul(side as u64));
    ensure!(pixels > 0, "its shape {sides:?} is empty");
    ensure!(
        pixels <= max_pixels,
        "its shape {sides:?} has more than {max_pixels} pixels; shrink it, or raise data.max_pixels"
    );
    Ok(())
}

impl Picture {
    /// Stretches a file of any known format to `shape`. Errors speak of the file as "it".
    pub fn decode(bytes: &[u8], shape: &[usize], max_pixels: u64) -> Result<Self> {
        let values = match format_of(bytes)? {
            Format::Photo(format) => {
                Values::Bytes(photo::decode(bytes, format, shape, max_pixels)?)
            }
            Format::Npy => Values::Numbers(volume::npy(bytes)?.decode(shape, max_pixels)?),
            Format::Nifti => Values::Numbers(volume::nifti(bytes)?.decode(shape, max_pixels)?),
        };
        Ok(Self {
            shape: shape.to_vec(),
            values,
        })
    }

    /// Stretches bare pixels, of the shape `from`, to `shape`, which has as many axes and channels.
    pub fn from_pixels(pixels: &[u8], from: &[usize], shape: &[usize]) -> Self {
        Self {
            shape: shape.to_vec(),
            values: Values::Bytes(resize::bytes(pixels, from, shape)),
        }
    }

    pub fn memory_bytes(&self) -> usize {
        match &self.values {
            Values::Bytes(values) => values.len(),
            Values::Numbers(values) => size_of_val(&values[..]),
        }
    }
}
