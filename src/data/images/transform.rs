//! Crop and augmentation as one affine map, so that an image is sampled once.
//!
//! A photo is a volume of depth 1. Beyond the edge, the edge's values go on.

use super::pixels::{Image, Pixels, Sample};
use crate::job::{AugmentSpec, Flip};
use crate::kernels::Rng;

type Matrix = [[f64; 3]; 3];
const IDENTITY: Matrix = [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]];

/// Turns decoded images into a model's input.
#[derive(Clone, Debug)]
pub struct ImageTransform {
    shape: Vec<usize>,
    stored: Vec<usize>,
    augment: AugmentSpec,
    /// For each channel, the mean and the deviation.
    scaling: Vec<(f32, f32)>,
}

/// Where in the stored image each output position lies: `origin + matrix * position`.
struct Affine {
    matrix: Matrix,
    origin: [f64; 3],
}

/// Depth, height and width.
fn sides(shape: &[usize]) -> [usize; 3] {
    std::array::from_fn(|axis| {
        (axis + shape.len())
            .checked_sub(4)
            .map_or(1, |axis| shape[axis])
    })
}

fn matmul(a: Matrix, b: Matrix) -> Matrix {
    a.map(|row| std::array::from_fn(|column| (0..3).map(|k| row[k] * b[k][column]).sum()))
}

fn uniform(rng: &mut Rng, amount: f64) -> f64 {
    (2.0 * f64::from(rng.unit()) - 1.0) * amount
}

impl ImageTransform {
    /// `mean` and `deviation` have a value for each channel, one for all, or none.
    pub fn new(
        shape: &[usize],
        augment: Option<&AugmentSpec>,
        mean: &[f32],
        deviation: &[f32],
    ) -> Self {
        let (augment, last) = (augment.cloned().unwrap_or_default(), shape.len() - 1);
        let mut stored = shape.to_vec();
        for side in &mut stored[..last] {
            // An even margin lets the centre be cut out without blurring it.
            *side += 2 * (*side as f64 * (1.0 / augment.crop - 1.0) / 2.0).round() as usize;
        }
        let of = |values: &[f32], channel, usual| {
            *values.get(channel).or(values.first()).unwrap_or(&usual)
        };
        let scaling = (0..shape[last])
            .map(|channel: usize| (of(mean, channel, 0.0), of(deviation, channel, 1.0)))
            .collect();
        Self {
            shape: shape.to_vec(),
            stored,
            augment,
            scaling,
        }
    }

    /// Cuts the output from images with these sides, none of them smaller than its own.
    pub fn cropping_from(mut self, sides: &[usize]) -> Self {
        self.stored[..sides.len()].copy_from_slice(sides);
        self
    }

    /// The shape to decode to: the output's, with the margin that the crop cuts off.
    pub fn stored_shape(&self) -> &[usize] {
        &self.stored
    }

    /// Fills `out`, which has the output's size. Training gives a seed; without one nothing is random.
    pub fn apply(&self, image: &Image, seed: Option<u64>, out: &mut [f32]) {
        assert!(image.shape == self.stored && out.len() == self.shape.iter().product::<usize>());
        let mut rng = seed.map(Rng::new);
        let map = self.affine(rng.as_mut());
        match &image.values {
            Pixels::Bytes(values) => self.sample(values, &map, out),
            Pixels::Words(values) => self.sample(values, &map, out),
            Pixels::Numbers(values) => self.sample(values, &map, out),
        }
        if let Some(rng) = &mut rng {
            self.jitter_color(rng, image.depth.is_photo(), out);
        }
        for pixel in out.chunks_exact_mut(self.scaling.len()) {
            for (value, (mean, deviation)) in pixel.iter_mut().zip(&self.scaling) {
                *value = (*value - mean) / deviation;
            }
        }
    }

    fn affine(&self, rng: Option<&mut Rng>) -> Affine {
        let (sides, stored, augment) = (sides(&self.shape), sides(&self.stored), &self.augment);
        let mut matrix = IDENTITY;
        let mut centre = stored.map(|side| (side - 1) as f64 / 2.0);
        if let Some(rng) = rng {
            let (first, zoom) = (4 - self.shape.len(), 1.0 + uniform(rng, augment.zoom));
            for (axis, flip) in [Flip::Depth, Flip::Vertical, Flip::Horizontal]
                .iter()
                .enumerate()
                .skip(first)
            {
                let margin = (stored[axis] - sides[axis]) as u64;
                centre[axis] += rng.below(margin + 1) as f64 - margin as f64 / 2.0;
                centre[axis] += uniform(rng, augment.shift) * sides[axis] as f64;
                let is_flipped = rng.below(2) == 1 && augment.flip.contains(flip);
                matrix[axis][axis] = if is_flipped { -1.0 } else { 1.0 } / zoom;
            }
            let mut shear = IDENTITY;
            shear[2][1] = uniform(rng, augment.shear);
            matrix = matmul(shear, matrix);
            for (a, b) in [(0, 1), (0, 2), (1, 2)]
                .into_iter()
                .filter(|&(a, _)| a >= first)
            {
                let (sine, cosine) = libm::sincos(uniform(rng, augment.rotation).to_radians());
                let mut turn = IDENTITY;
                (turn[a][a], turn[a][b], turn[b][a], turn[b][b]) = (cosine, -sine, sine, cosine);
                matrix = matmul(turn, matrix);
            }
        }
        let reach = |row: [f64; 3]| {
            (0..3)
                .map(|axis| row[axis] * (sides[axis] - 1) as f64 / 2.0)
                .sum::<f64>()
        };
        Affine {
            matrix,
            origin: std::array::from_fn(|axis| centre[axis] - reach(matrix[axis])),
        }
    }

    /// White becomes 1.
    fn sample<T: Sample>(&self, values: &[T], map: &Affine, out: &mut [f32]) {
        let ([_, height, width], stored, channels) =
            (sides(&self.shape), sides(&self.stored), self.scaling.len());
        let strides = [
            stored[1] * stored[2] * channels,
            stored[2] * channels,
            channels,
        ];
        let is_window = map.matrix == IDENTITY && self.augment.shift == 0.0;
        for (row, out) in out.chunks_exact_mut(width * channels).enumerate() {
            let start: [f64; 3] = std::array::from_fn(|axis| {
                map.origin[axis]
                    + map.matrix[axis][0] * (row / height) as f64
                    + map.matrix[axis][1] * (row % height) as f64
            });
            if is_window {
                let first: usize = (0..3)
                    .map(|axis| start[axis] as usize * strides[axis])
                    .sum();
                out.iter_mut()
                    .zip(&values[first..])
                    .for_each(|(out, &value)| *out = value.into());
                continue;
            }
            for (column, out) in out.chunks_exact_mut(channels).enumerate() {
                // For each axis: the offsets of the two neighbours, and the second one's share.
                let [z, y, x]: [(usize, usize, f32); 3] = std::array::from_fn(|axis| {
                    let last = stored[axis] - 1;
                    let place =
                        (start[axis] + map.matrix[axis][2] * column as f64).clamp(0.0, last as f64);
                    let low = place as u32 as usize;
                    (
                        low * strides[axis],
                        last.min(low + 1) * strides[axis],
                        (place - low as f64) as f32,
                    )
                });
                let between = |a: f32, b: f32, share: f32| a + (b - a) * share;
                let line =
                    |at: usize| between(values[at + x.0].into(), values[at + x.1].into(), x.2);
                let plane = |at: usize| between(line(at + y.0), line(at + y.1), y.2);
                for (channel, out) in out.iter_mut().enumerate() {
                    let near = plane(channel + z.0);
                    *out = if z.2 == 0.0 {
                        near
                    } else {
                        between(near, plane(channel + z.1), z.2)
                    };
                }
            }
        }
        out.iter_mut().for_each(|value| *value /= T::WHITE);
    }

    fn jitter_color(&self, rng: &mut Rng, is_photo: bool, out: &mut [f32]) {
        let [brightness, contrast] = [self.augment.brightness, self.augment.contrast]
            .map(|amount| 1.0 + uniform(rng, amount) as f32);
        let bounded = |value: f32| match is_photo {
            true => value.clamp(0.0, 1.0),
            false => value,
        };
        if brightness != 1.0 {
            out.iter_mut()
                .for_each(|value| *value = bounded(*value * brightness));
        }
        if contrast != 1.0 {
            let mean =
                (out.iter().map(|&value| f64::from(value)).sum::<f64>() / out.len() as f64) as f32;
            out.iter_mut()
                .for_each(|value| *value = bounded(mean + (*value - mean) * contrast));
        }
    }
}
