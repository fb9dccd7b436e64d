//! JPEG, PNG, WebP, BMP and GIF.

use std::fmt::Display;
use std::io::Cursor;

use anyhow::{Result, anyhow, ensure};
use image::codecs::{gif::GifDecoder, png::PngDecoder, webp::WebPDecoder};
use image::metadata::Orientation;
use image::{
    AnimationDecoder, ColorType, DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult,
    Limits,
};

use super::limits::check_size;
use super::options::DecodeOptions;
use super::pixels::Pixels;
use super::raster::{Alpha, Channels, Raster};
use crate::job::Animations;

pub fn damaged(error: impl Display) -> anyhow::Error {
    anyhow!(
        "it cannot be decoded ({}); if it is not damaged, save it as PNG or .npy",
        error.to_string().trim()
    )
}

/// Reads only the header. A damaged EXIF block turns nothing.
fn open(bytes: &[u8], format: ImageFormat) -> Result<(impl ImageDecoder, Orientation)> {
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format)
        .into_decoder()
        .map_err(damaged)?;
    let orientation = match decoder.exif_metadata() {
        // Some programs copy the block from a JPEG together with its name.
        Ok(Some(exif)) if format == ImageFormat::WebP => {
            Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif))
        }
        _ => decoder.orientation().ok(),
    };
    Ok((decoder, orientation.unwrap_or(Orientation::NoTransforms)))
}

fn channels(colour: ColorType) -> Channels {
    Channels {
        colours: if colour.has_color() { 3 } else { 1 },
        alpha: if colour.has_alpha() {
            Alpha::Straight
        } else {
            Alpha::None
        },
    }
}

pub fn shape(bytes: &[u8], format: ImageFormat) -> Result<Vec<usize>> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let (decoder, orientation) = open(bytes, format)?;
    let (width, height) = decoder.dimensions();
    let colours = channels(decoder.color_type()).colours;
    let mut shape = vec![height as usize, width as usize, colours];
    if matches!(
        orientation,
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH
    ) {
        shape.swap(0, 1);
    }
    Ok(shape)
}

pub fn decode(bytes: &[u8], format: ImageFormat, options: &DecodeOptions) -> Result<Raster> {
    let (decoder, orientation) = open(bytes, format)?;
    let size = decoder.dimensions();
    check_size(&[size.1 as usize, size.0 as usize], options.max_pixels)?;
    // The decoder would fill what is missing with grey.
    ensure!(
        format != ImageFormat::Jpeg || has_its_end(bytes),
        "it is cut off before its end"
    );
    ensure!(
        options.animations == Animations::FirstFrame
            || !is_animated(bytes, format).map_err(damaged)?,
        "it is an animation; save the frame that you mean, or set the feature's animations to \"first_frame\""
    );
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    Ok(Raster {
        sides: [image.height() as usize, image.width() as usize],
        channels: channels(image.color()),
        values: match image.as_flat_samples_u16() {
            Some(words) => Pixels::Words(words.samples.to_vec()),
            None => Pixels::Bytes(image.into_bytes()),
        },
    })
}

fn is_animated(bytes: &[u8], format: ImageFormat) -> ImageResult<bool> {
    let bytes = Cursor::new(bytes);
    Ok(match format {
        ImageFormat::Png => PngDecoder::with_limits(bytes, Limits::default())?.is_apng()?,
        ImageFormat::WebP => WebPDecoder::new(bytes)?.has_animation(),
        ImageFormat::Gif => {
            let mut decoder = GifDecoder::new(bytes)?;
            decoder.set_limits(Limits::default())?;
            // Many still files lack their last byte, which reads as a broken second frame.
            let mut frames = decoder.into_frames().map_while(Result::ok);
            frames.nth(1).is_some()
        }
        _ => false,
    })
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
