//! From the bytes of a photo or a scan to its pixels, at a given shape.

use anyhow::{Context, Result, bail, ensure};

use super::depth::Depth;
use super::options::DecodeOptions;
use super::pixels::{Image, Pixels};
use super::{photo, resize, tiff, volume};
use crate::data::guard::unless_it_panics;
use crate::job::{ImageFormat, VolumeOrientation};

/// For messages.
pub const IMAGE_FORMATS: &str = "JPEG, PNG, WebP, BMP, TIFF, GIF, .npy or NIfTI";

enum Reader {
    Photo(image::ImageFormat),
    Tiff,
    Npy,
    Nifti,
}

fn format_of(bytes: &[u8]) -> Result<(ImageFormat, Reader)> {
    use image::ImageFormat::{Bmp, Gif, Jpeg, Png, WebP};
    Ok(match bytes {
        [] => bail!("it is empty"),
        // The plus marks BigTIFF.
        [b'I', b'I', b'*' | b'+', 0, ..] | [b'M', b'M', 0, b'*' | b'+', ..] => {
            (ImageFormat::Tiff, Reader::Tiff)
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => (ImageFormat::Npy, Reader::Npy),
        // Gzip, or the header's length in either byte order.
        [0x1f, 0x8b, ..] | [0x5c, 1, 0, 0, ..] | [0, 0, 1, 0x5c, ..] => {
            (ImageFormat::Nifti, Reader::Nifti)
        }
        [0x1c, 2, 0, 0, ..] | [0, 0, 2, 0x1c, ..] => {
            bail!("it is NIfTI-2; save it as NIfTI-1 or .npy")
        }
        _ if bytes.get(4..8) == Some(b"ftyp") => {
            bail!("it is HEIC, AVIF or a video; save it as JPEG or PNG")
        }
        _ => match image::guess_format(bytes) {
            Ok(Jpeg) => (ImageFormat::Jpeg, Reader::Photo(Jpeg)),
            Ok(Png) => (ImageFormat::Png, Reader::Photo(Png)),
            Ok(WebP) => (ImageFormat::Webp, Reader::Photo(WebP)),
            Ok(Bmp) => (ImageFormat::Bmp, Reader::Photo(Bmp)),
            Ok(Gif) => (ImageFormat::Gif, Reader::Photo(Gif)),
            Ok(other) => bail!(
                "it is {}; save it as JPEG or PNG",
                format!("{other:?}").to_uppercase()
            ),
            Err(_) => bail!("it is not {IMAGE_FORMATS}"),
        },
    })
}

/// The shape that a file's header gives, upright. An array's third axis counts as channels if it is
/// the last and has at most four.
pub fn shape_of(bytes: &[u8]) -> Result<Vec<usize>> {
    match format_of(bytes)?.1 {
        Reader::Photo(format) => photo::shape(bytes, format),
        Reader::Tiff => tiff::shape(bytes),
        Reader::Npy => volume::npy(bytes)?.shape(),
        Reader::Nifti => volume::nifti(bytes, VolumeOrientation::Ras)?.shape(),
    }
}

/// Whether these are the bytes of an array, whose channels are not converted as a photo's are.
pub fn is_array(bytes: &[u8]) -> bool {
    matches!(format_of(bytes), Ok((_, Reader::Npy | Reader::Nifti)))
}

impl Image {
    /// Stretches a file of any known format to `shape`. Errors speak of the file as "it".
    pub fn decode(bytes: &[u8], shape: &[usize], options: &DecodeOptions) -> Result<Self> {
        // The TIFF decoder also panics on a sound file of planes whose tiles overhang the image.
        unless_it_panics(|| Self::decode_unguarded(bytes, shape, options))
            .context("it cannot be decoded; if it is not damaged, save it as PNG or .npy")?
    }

    fn decode_unguarded(bytes: &[u8], shape: &[usize], options: &DecodeOptions) -> Result<Self> {
        let ((format, reader), max_pixels) = (format_of(bytes)?, options.max_pixels);
        ensure!(
            (options.formats.as_ref()).is_none_or(|formats| formats.contains(&format)),
            "it is {}, which the feature's formats leave out",
            format!("{format:?}").to_uppercase()
        );
        let raster = match reader {
            Reader::Photo(format) => photo::decode(bytes, format, options)?,
            Reader::Tiff => tiff::decode(bytes, max_pixels)?,
            Reader::Npy => return volume::npy(bytes)?.decode(shape, max_pixels),
            Reader::Nifti => {
                return volume::nifti(bytes, options.orientation)?.decode(shape, max_pixels);
            }
        };
        if options.rounds_to_8_bits {
            raster.rounded_to_8_bits().stretched(shape)
        } else {
            raster.stretched(shape)
        }
    }

    /// Stretches bare pixels, of the shape `from`, to `shape`, which has as many axes and channels.
    pub fn from_pixels(pixels: &[u8], from: &[usize], shape: &[usize]) -> Self {
        Self {
            shape: shape.to_vec(),
            depth: Depth::Eight,
            values: Pixels::Bytes(resize::photo(pixels, from, shape)),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.values {
            Pixels::Bytes(values) => values,
            Pixels::Words(values) => bytemuck::cast_slice(values),
            Pixels::Numbers(values) => bytemuck::cast_slice(values),
        }
    }
}
