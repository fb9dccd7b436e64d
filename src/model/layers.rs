//! Each layer's forward and backward pass, over flat buffers that hold row after row.
//!
//! Sums over rows have one order, whatever the threads or shards. The layers of image models are
//! in `kernels`.

use super::lookup::Bags;
use crate::job::{Activation, Combiner};
use crate::kernels::{Columns, clamp, flush, mix, share, unit, vectorized};

/// A saturated sigmoid is zero below this, so that the products it enters are not denormal.
const MIN_ACTIVATION: f32 = 1e-15;

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-x))
}

#[inline(always)]
fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        Activation::Linear => x,
        Activation::Relu => clamp(x, f32::INFINITY),
        Activation::Relu6 => clamp(x, 6.0),
        Activation::Sigmoid => flush(sigmoid(x), MIN_ACTIVATION),
        Activation::Tanh => libm::tanhf(x),
    }
}

/// The gradient before an activation, from its output and the gradient after it.
#[inline(always)]
fn gradient_before(activation: Activation, output: f32, gradient: f32) -> f32 {
    match activation {
        Activation::Linear => gradient,
        Activation::Relu => {
            if output > 0.0 {
                gradient
            } else {
                0.0
            }
        }
        Activation::Relu6 => {
            if (output > 0.0) & (output < 6.0) {
                gradient
            } else {
                0.0
            }
        }
        Activation::Sigmoid => gradient * (output * (1.0 - output)),
        Activation::Tanh => gradient * (1.0 - output * output),
    }
}

/// Compiles a loop once for each activation, so that none decides anew for every element.
macro_rules! for_activation {
    ($activation:ident, $body:block) => {
        for_activation!($activation, $body, Linear Relu Relu6 Sigmoid Tanh)
    };
    ($activation:ident, $body:block, $($variant:ident)*) => {
        vectorized(
            #[inline(always)]
            || match $activation {
                $(Activation::$variant => {
                    let $activation = Activation::$variant;
                    $body
                })*
            },
        )
    };
}

/// Rows are often too short for the compiler's own vector loop to start.
#[inline(always)]
pub fn add_into(out: &mut [f32], x: &[f32], factor: f32) {
    let ((blocks, tail), (x_blocks, x_tail)) = (out.as_chunks_mut::<8>(), x.as_chunks::<8>());
    for (out, &x) in blocks.iter_mut().zip(x_blocks) {
        *out = std::array::from_fn(|lane| out[lane] + x[lane] * factor);
    }
    for (out, x) in tail.iter_mut().zip(x_tail) {
        *out += x * factor;
    }
}

/// In place: adds the bias, if any, to each row and applies the activation.
pub fn bias_activation(values: &mut [f32], bias: Option<&[f32]>, activation: Activation) {
    if bias.is_none() && activation == Activation::Linear {
        return;
    }
    let columns = Columns::new(bias.map_or(1, <[_]>::len), values.len());
    let bias = columns.spread(|at| bias.map_or(0.0, |bias| bias[at]));
    share(values.len(), values.chunks_mut(columns.piece), |piece| {
        for_activation!(activation, {
            for line in piece.chunks_mut(columns.line) {
                for (value, bias) in line.iter_mut().zip(&bias) {
                    *value = activate(activation, *value + bias);
                }
            }
        });
    });
}

/// In place: takes `gradient` back through the activation, and writes the bias's gradient.
pub fn bias_activation_backward(
    gradient: &mut [f32],
    outputs: &[f32],
    bias_gradient: Option<&mut [f32]>,
    activation: Activation,
) {
    if bias_gradient.is_none() && activation == Activation::Linear {
        return;
    }
    let columns = Columns::new(
        bias_gradient.as_ref().map_or(1, |sums| sums.len()),
        gradient.len(),
    );
    let pieces = gradient
        .chunks_mut(columns.piece)
        .zip(outputs.chunks(columns.piece));
    let [sums] = columns.sums(pieces, |(gradient, outputs), [sums]| {
        let lines = gradient
            .chunks_mut(columns.line)
            .zip(outputs.chunks(columns.line));
        for_activation!(activation, {
            for (line, outputs) in lines {
                for ((gradient, &output), sum) in line.iter_mut().zip(outputs).zip(&mut *sums) {
                    *gradient = gradient_before(activation, output, *gradient);
                    *sum += *gradient;
                }
            }
        });
    });
    for (out, sum) in bias_gradient.into_iter().flatten().zip(sums) {
        *out = sum as f32;
    }
}

/// Every row sees the same variable.
pub fn variable(out: &mut [f32], weights: &[f32]) {
    for row in out.chunks_exact_mut(weights.len()) {
        row.copy_from_slice(weights);
    }
}

pub fn variable_backward(weights_gradient: &mut [f32], gradient: &[f32]) {
    weights_gradient.fill(0.0);
    for row in gradient.chunks_exact(weights_gradient.len()) {
        add_into(weights_gradient, row, 1.0);
    }
}

/// Each item of a row with its factor. A mean divides by the sum of the weights, if that is not 0.
#[inline(always)]
fn weighed<T: Copy>(
    (items, weights): (&[T], &[f32]),
    combiner: Combiner,
) -> impl Iterator<Item = (T, f32)> {
    let total = match (combiner, weights) {
        (Combiner::Sum, _) => 1.0,
        (Combiner::Mean, []) => items.len() as f32,
        (Combiner::Mean, _) => weights.iter().sum(),
    };
    let share = if total == 0.0 { 0.0 } else { total.recip() };
    items
        .iter()
        .enumerate()
        .map(move |(at, &item)| (item, weights.get(at).map_or(share, |weight| weight * share)))
}

/// A row without ids gets zeros.
pub fn embedding(out: &mut [f32], table: &[f32], bags: Bags<u32>, dim: usize, combiner: Combiner) {
    out.fill(0.0);
    vectorized(
        #[inline(always)]
        || {
            for (out, bag) in out.chunks_exact_mut(dim).zip(bags.rows()) {
                for (place, factor) in weighed(bag, combiner) {
                    add_into(out, &table[place as usize * dim..][..dim], factor);
                }
            }
        },
    );
}

/// Adds to `table_gradient`, since a table may serve several features.
pub fn embedding_backward(
    table_gradient: &mut [f32],
    gradient: &[f32],
    bags: Bags<u32>,
    dim: usize,
    combiner: Combiner,
) {
    vectorized(
        #[inline(always)]
        || {
            for (gradient, bag) in gradient.chunks_exact(dim).zip(bags.rows()) {
                for (place, factor) in weighed(bag, combiner) {
                    add_into(
                        &mut table_gradient[place as usize * dim..][..dim],
                        gradient,
                        factor,
                    );
                }
            }
        },
    );
}

/// Sums the weights of each row's ids.
pub fn one_hot(out: &mut [f32], bags: Bags<u64>, size: usize) {
    out.fill(0.0);
    for (out, bag) in out.chunks_exact_mut(size).zip(bags.rows()) {
        for (id, weight) in weighed(bag, Combiner::Sum) {
            out[id as usize] += weight;
        }
    }
}

/// In place, and its own backward pass: the mask is drawn again from the seed, not stored.
pub fn dropout(values: &mut [f32], rate: f32, seed: u64) {
    let kept = (1.0 - rate).recip();
    vectorized(
        #[inline(always)]
        || {
            for (at, value) in values.iter_mut().enumerate() {
                *value *= if unit(mix(seed, at as u64)) < rate {
                    0.0
                } else {
                    kept
                };
            }
        },
    );
}

/// Where a narrow layer lies in each run of `total` channels of a wide one.
#[derive(Clone, Copy)]
pub struct Channels {
    pub start: usize,
    pub len: usize,
    pub total: usize,
}

#[inline(always)]
fn copy_few(out: &mut [f32], values: &[f32]) {
    // For one number or one embedding, a call to copy would cost far more than the copy.
    match values.len() {
        1 => out[0] = values[0],
        16 => out[..16].copy_from_slice(&values[..16]),
        _ => out.copy_from_slice(values),
    }
}

pub fn insert(wide: &mut [f32], narrow: &[f32], Channels { start, len, total }: Channels) {
    for (wide, narrow) in wide.chunks_exact_mut(total).zip(narrow.chunks_exact(len)) {
        copy_few(&mut wide[start..][..len], narrow);
    }
}

pub fn extract(narrow: &mut [f32], wide: &[f32], Channels { start, len, total }: Channels) {
    for (narrow, wide) in narrow.chunks_exact_mut(len).zip(wide.chunks_exact(total)) {
        copy_few(narrow, &wide[start..][..len]);
    }
}

/// `out = join(a, b)`, value by value.
pub fn combine(out: &mut [f32], a: &[f32], b: &[f32], join: impl Fn(f32, f32) -> f32 + Sync) {
    const PIECE_LEN: usize = 16 << 10;
    share(
        3 * a.len(),
        out.chunks_mut(PIECE_LEN)
            .zip(a.chunks(PIECE_LEN).zip(b.chunks(PIECE_LEN))),
        |(out, (a, b))| {
            vectorized(
                #[inline(always)]
                || {
                    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                        *out = join(a, b);
                    }
                },
            );
        },
    );
}
