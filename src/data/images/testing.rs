//! Small grey image files, one row high, for tests.

use std::io::Cursor;

use image::codecs::gif::GifEncoder;
use image::{DynamicImage, Frame, GrayImage, ImageBuffer, ImageFormat};
use tiff::encoder::{TiffEncoder, colortype};

fn encoded(image: DynamicImage, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn grey(levels: &[u8]) -> DynamicImage {
    let image = GrayImage::from_raw(levels.len() as u32, 1, levels.into());
    image.unwrap().into()
}

/// `ending` names the format.
pub fn photo(levels: &[u8], ending: &str) -> Vec<u8> {
    match ImageFormat::from_extension(ending).unwrap() {
        ImageFormat::Tiff => tiff::<colortype::Gray8>(levels),
        format => encoded(grey(levels).into_rgb8().into(), format),
    }
}

pub fn png_16(levels: &[u16]) -> Vec<u8> {
    let image = ImageBuffer::from_raw(levels.len() as u32, 1, levels.into());
    encoded(DynamicImage::ImageLuma16(image.unwrap()), ImageFormat::Png)
}

pub fn float_tiff(values: &[f32]) -> Vec<u8> {
    tiff::<colortype::Gray32Float>(values)
}

fn tiff<C: colortype::ColorType>(values: &[C::Inner]) -> Vec<u8>
where
    [C::Inner]: tiff::encoder::TiffValue,
{
    let mut file = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut file).unwrap();
    (encoder.write_image::<C>(values.len() as u32, 1, values)).unwrap();
    file.into_inner()
}

pub fn animation(frames: &[&[u8]]) -> Vec<u8> {
    let mut file = Vec::new();
    let frames = frames.iter().map(|levels| Frame::new(grey(levels).into()));
    GifEncoder::new(&mut file).encode_frames(frames).unwrap();
    file
}
