//! JPEG and PNG.

use std::io::Cursor;

use anyhow::{Result, anyhow, bail, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};

use super::{check_size, resize};

fn damaged(error: ImageError) -> anyhow::Error {
    anyhow!("it cannot be decoded ({})", error.to_string().trim())
}

/// Reads only the header. A damaged EXIF block turns nothing.
fn open(bytes: &[u8], format: ImageFormat) -> Result<(impl ImageDecoder, Orientation)> {
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format)
        .into_decoder()
        .map_err(damaged)?;
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

pub fn shape(bytes: &[u8], format: ImageFormat) -> Result<Vec<usize>> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let (decoder, orientation) = open(bytes, format)?;
    let (width, height) = decoder.dimensions();
    let mut shape = vec![
        height as usize,
        width as usize,
        if decoder.color_type().has_color() {
            3
        } else {
            1
        },
    ];
    if matches!(
        orientation,
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH
    ) {
        shape.swap(0, 1);
    }
    Ok(shape)
}

pub fn decode(
    bytes: &[u8],
    format: ImageFormat,
    shape: &[usize],
    max_pixels: u64,
) -> Result<Vec<u8>> {
    let &[height, width, channels @ (1 | 3)] = shape else {
        bail!(
            "it is a photo, but the feature's shape is {shape:?}; photos need [height, width, 1 or 3]"
        );
    };
    let (decoder, orientation) = open(bytes, format)?;
    let size = decoder.dimensions();
    check_size(&[size.1 as usize, size.0 as usize], max_pixels)?;
    // The decoder would fill what is missing with grey.
    ensure!(
        format != ImageFormat::Jpeg || has_its_end(bytes),
        "it is cut off before its end"
    );
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    let (sides, colour) = (
        [image.height() as usize, image.width() as usize],
        image.color(),
    );
    let (pixels, found) = match (colour.has_color(), colour.has_alpha()) {
        (true, false) => (image.into_rgb8().into_raw(), 3),
        (false, false) => (image.into_luma8().into_raw(), 1),
        (true, true) => (on_white(&image.into_rgba8(), 3), 3),
        (false, true) => (on_white(&image.into_luma_alpha8(), 1), 1),
    };
    let pixels = resize::bytes(
        &pixels,
        &[sides[0], sides[1], found],
        &[height, width, found],
    );
    Ok(match (found, channels) {
        (1, 3) => pixels.iter().flat_map(|&grey| [grey; 3]).collect(),
        (3, 1) => pixels.chunks_exact(3).map(grey).collect(),
        _ => pixels,
    })
}

/// ITU-R 601, as in Pillow and OpenCV.
fn grey(rgb: &[u8]) -> u8 {
    ((299 * u32::from(rgb[0]) + 587 * u32::from(rgb[1]) + 114 * u32::from(rgb[2]) + 500) / 1000)
        as u8
}

/// The colour under a transparent pixel is arbitrary, so it must not show.
fn on_white(pixels: &[u8], colours: usize) -> Vec<u8> {
    let blend = |value: u8, alpha: u8| {
        255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8
    };
    let pixels = pixels.chunks_exact(colours + 1);
    pixels
        .flat_map(|pixel| {
            pixel[..colours]
                .iter()
                .map(move |&value| blend(value, pixel[colours]))
        })
        .collect()
}

/// Whether an end marker follows the first scan. Segments before it may hold a thumbnail's.
fn has_its_end(mut jpeg: &[u8]) -> bool {
    loop {
        jpeg = match jpeg {
            [] => return false,
            [0xff, 0xda, scan @ ..] => return memchr::memmem::rfind(scan, &[0xff, 0xd9]).is_some(),
            &[0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => jpeg
                .get(2 + usize::from(u16::from_be_bytes([high, low]))..)
                .unwrap_or_default(),
            [_, rest @ ..] => rest,
        }
    }
}
