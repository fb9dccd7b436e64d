//! A decoded image, and the kinds of values that it may hold.

use anyhow::{Result, ensure};

use super::depth::Depth;

#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    pub(super) shape: Vec<usize>,
    /// The file's, before it was resized.
    pub depth: Depth,
    pub(super) values: Pixels,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Pixels {
    /// A photo's, which stand for 0 to 1.
    Bytes(Vec<u8>),
    /// The same at 16 bits.
    Words(Vec<u16>),
    /// A scan's, as its file has them.
    Numbers(Vec<f32>),
}

/// One channel of one pixel.
pub trait Sample: Copy + Into<f32> {
    const WHITE: f32;

    fn nearest(value: f32) -> Self;
}

impl Sample for u8 {
    const WHITE: f32 = 255.0;

    fn nearest(value: f32) -> Self {
        (value + 0.5) as Self
    }
}

impl Sample for u16 {
    const WHITE: f32 = 65535.0;

    fn nearest(value: f32) -> Self {
        (value + 0.5) as Self
    }
}

impl Sample for f32 {
    const WHITE: f32 = 1.0;

    fn nearest(value: f32) -> Self {
        value
    }
}

/// Scanners' tools mark what lies outside a mask with NaN, which becomes 0.
pub(super) fn finite(mut values: Vec<f32>) -> Result<Vec<f32>> {
    let gaps = values.iter_mut().filter(|value| value.is_nan());
    gaps.for_each(|value| *value = 0.0);
    ensure!(
        values.iter().all(|value| value.is_finite()),
        "it holds a value that is infinite or beyond float32"
    );
    Ok(values)
}
