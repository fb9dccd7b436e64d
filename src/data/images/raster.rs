//! A decoded photo, and its way to a feature's shape: onto white, resized, and to grey or colour.

use anyhow::{Result, bail};

use super::depth::{Depth, LEVEL};
use super::pixels::{Image, Pixels, Sample};
use super::resize;

#[derive(Clone, Copy, PartialEq)]
pub enum Alpha {
    None,
    Straight,
    /// The colours have been multiplied by it.
    Premultiplied,
}

/// What each pixel holds.
#[derive(Clone, Copy)]
pub struct Channels {
    /// 1 or 3.
    pub colours: usize,
    pub alpha: Alpha,
}

impl Channels {
    pub fn count(self) -> usize {
        self.colours + usize::from(self.alpha != Alpha::None)
    }
}

/// Upright, row after row.
pub struct Raster {
    pub sides: [usize; 2],
    pub channels: Channels,
    pub values: Pixels,
}

impl Raster {
    pub fn rounded_to_8_bits(mut self) -> Self {
        if let Pixels::Words(values) = &self.values {
            let byte = |&value: &u16| (value.saturating_add(LEVEL / 2) / LEVEL) as u8;
            self.values = Pixels::Bytes(values.iter().map(byte).collect());
        }
        self
    }

    pub fn stretched(self, shape: &[usize]) -> Result<Image> {
        let &[height, width, colours @ (1 | 3)] = shape else {
            bail!(
                "it is a photo, but the feature's shape is {shape:?}; photos need [height, width, 1 or 3]"
            );
        };
        let (sides, channels, to) = (self.sides, self.channels, [height, width, colours]);
        let (depth, values) = match self.values {
            Pixels::Bytes(values) => (
                Depth::Eight,
                Pixels::Bytes(stretch(values, sides, channels, to)),
            ),
            Pixels::Words(values) => (
                Depth::of_16_bits(&values, channels.count(), channels.colours),
                Pixels::Words(stretch(values, sides, channels, to)),
            ),
            Pixels::Numbers(values) => (
                Depth::of_numbers(&values),
                Pixels::Numbers(stretch(values, sides, channels, to)),
            ),
        };
        Ok(Image {
            shape: shape.to_vec(),
            depth,
            values,
        })
    }
}

fn stretch<T: Sample>(
    mut pixels: Vec<T>,
    sides: [usize; 2],
    channels: Channels,
    [height, width, colours]: [usize; 3],
) -> Vec<T> {
    if channels.alpha != Alpha::None {
        pixels = on_white(&pixels, channels);
    }
    let found = channels.colours;
    let pixels = resize::photo(
        &pixels,
        &[sides[0], sides[1], found],
        &[height, width, found],
    );
    match (found, colours) {
        (1, 3) => pixels.iter().flat_map(|&grey| [grey; 3]).collect(),
        (3, 1) => pixels.chunks_exact(3).map(grey).collect(),
        _ => pixels,
    }
}

/// ITU-R 601, as in Pillow and OpenCV.
fn grey<T: Sample>(rgb: &[T]) -> T {
    let [red, green, blue] = [0, 1, 2].map(|colour| f64::from(rgb[colour].into()));
    T::nearest(((299.0 * red + 587.0 * green + 114.0 * blue) / 1000.0) as f32)
}

/// The colour under a transparent pixel is arbitrary, so it must not show.
fn on_white<T: Sample>(pixels: &[T], Channels { colours, alpha }: Channels) -> Vec<T> {
    let blend = |value: f32, opacity: f32| match alpha {
        Alpha::Premultiplied => value + T::WHITE - opacity,
        _ => T::WHITE - (T::WHITE - value) * opacity / T::WHITE,
    };
    pixels
        .chunks_exact(colours + 1)
        .flat_map(|pixel| {
            let shown = move |&value: &T| T::nearest(blend(value.into(), pixel[colours].into()));
            pixel[..colours].iter().map(shown)
        })
        .collect()
}
