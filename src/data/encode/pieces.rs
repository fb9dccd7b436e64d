//! The piecewise-linear encoding of a number. A row stores the scaled number alone, and a batch
//! spreads it out. `export::onnx` repeats this arithmetic.

use serde::Serialize;

/// A ramp that rises across one piece, and is 0 at the mean.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ramp {
    pub start: f32,
    pub slope: f32,
    pub offset: f32,
}

/// Gives the scaled number, each ramp, and 1 if the number is missing, in which case the rest is 0.
#[derive(Clone, Debug, Serialize)]
pub struct Pieces {
    pub ramps: Vec<Ramp>,
    /// How far each ramp rises. Together they then weigh about as much as the number.
    pub height: f32,
}

impl Pieces {
    /// `edges` are the scaled boundaries, which rounding may have made equal.
    pub fn new(edges: &[f32]) -> Self {
        let height = 2.0 / ((edges.len() - 1) as f32).sqrt();
        let ramp = |ends: &[f32]| {
            let (start, slope) = (ends[0], (height / (ends[1] - ends[0])).min(f32::MAX));
            let offset = (-start * slope).clamp(0.0, height);
            Ramp {
                start,
                slope,
                offset,
            }
        };
        Self {
            ramps: edges.windows(2).map(ramp).collect(),
            height,
        }
    }

    pub fn width(&self) -> usize {
        self.ramps.len() + 2
    }

    /// NaN is a missing number.
    pub fn spread(&self, numbers: &[f32]) -> Vec<f32> {
        let mut values = Vec::with_capacity(numbers.len() * self.width());
        for &number in numbers {
            let known = if number.is_nan() { 0.0 } else { number };
            let risen = |ramp: &Ramp| {
                ((known - ramp.start) * ramp.slope)
                    .max(0.0)
                    .min(self.height)
            };
            values.push(known);
            values.extend(self.ramps.iter().map(|ramp| risen(ramp) - ramp.offset));
            values.push(number.is_nan().into());
        }
        values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_ramp_rises_across_its_piece_and_a_missing_number_is_only_marked() {
        let pieces = Pieces::new(&[-2.0, -1.0, 1.0, 1.0, 3.0]);
        let expected = [
            [-1.5, -0.5, -0.5, 0.0, 0.0, 0.0],
            [0.5, 0.0, 0.25, 0.0, 0.0, 0.0],
            [2.0, 0.0, 0.5, 1.0, 0.5, 0.0],
            [0.0, 0.0, 0.0, 0.0, 0.0, 1.0],
        ];
        assert_eq!(
            pieces.spread(&[-1.5, 0.5, 2.0, f32::NAN]),
            expected.as_flattened()
        );
    }
}
