//! Linear resizing in any number of dimensions, one axis after another.

use super::pixels::Sample;

/// As Pillow's bilinear resize: when shrinking, every pixel contributes.
pub fn photo<T: Sample>(values: &[T], from: &[usize], to: &[usize]) -> Vec<T> {
    if from == to {
        return values.to_vec();
    }
    resize(values, from, to, true)
        .into_iter()
        .map(T::nearest)
        .collect()
}

/// As PyTorch's trilinear interpolation, without aligned corners.
pub fn numbers(values: Vec<f32>, from: &[usize], to: &[usize]) -> Vec<f32> {
    if from == to {
        values
    } else {
        resize(&values, from, to, false)
    }
}

fn resize<T: Copy + Into<f32>>(
    values: &[T],
    from: &[usize],
    to: &[usize],
    antialias: bool,
) -> Vec<f32> {
    // Axes that shrink go first, so that no step holds more than the source or the result.
    let mut axes: Vec<_> = (0..from.len())
        .filter(|&axis| from[axis] != to[axis])
        .collect();
    axes.sort_by_key(|&axis| to[axis] > from[axis]);
    let (mut shape, mut resized) = (from.to_vec(), None::<Vec<f32>>);
    for axis in axes {
        resized = Some(match resized {
            None => along(values, &shape[axis..], to[axis], antialias),
            Some(values) => along(&values, &shape[axis..], to[axis], antialias),
        });
        shape[axis] = to[axis];
    }
    resized.unwrap_or_default()
}

/// Resizes the first axis of each array of this shape in `values`.
fn along<T: Copy + Into<f32>>(
    values: &[T],
    shape: &[usize],
    wanted: usize,
    antialias: bool,
) -> Vec<f32> {
    let (length, inner) = (shape[0], shape[1..].iter().product::<usize>());
    let taps: Vec<_> = (0..wanted)
        .map(|place| taps(place, length, wanted, antialias))
        .collect();
    let mut out = vec![0.0; values.len() / length * wanted];
    for (source, out) in values
        .chunks_exact(length * inner)
        .zip(out.chunks_exact_mut(wanted * inner))
    {
        for ((first, weights), out) in taps.iter().zip(out.chunks_exact_mut(inner)) {
            for (weight, row) in weights
                .iter()
                .zip(source[first * inner..].chunks_exact(inner))
            {
                out.iter_mut()
                    .zip(row)
                    .for_each(|(sum, &value)| *sum += weight * value.into());
            }
        }
    }
    out
}

/// The first source position that contributes to `place`, and the weights from there on.
fn taps(place: usize, length: usize, wanted: usize, antialias: bool) -> (usize, Vec<f32>) {
    let scale = length as f64 / wanted as f64;
    let reach = if antialias { scale.max(1.0) } else { 1.0 };
    let centre = (place as f64 + 0.5) * scale;
    let sources = (centre - reach + 0.5) as usize..length.min((centre + reach + 0.5) as usize);
    let weight = |source: usize| (1.0 - (source as f64 + 0.5 - centre).abs() / reach).max(0.0);
    let total: f64 = sources.clone().map(weight).sum();
    let share = |source| (weight(source) / total) as f32;
    (sources.start, sources.map(share).collect())
}
