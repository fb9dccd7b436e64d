//! Each layer's forward and backward pass, over flat buffers that hold row after row.
//!
//! A forward pass overwrites its output. A backward pass *adds* to its input's gradient, since a
//! layer may feed several others. Sums over rows run in row order, whatever the threads or shards.

use super::lookup::Bags;
use crate::job::{Activation, Combiner};
use crate::kernels::{flush, mix, unit, vectorized};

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
        // Not `max`, which would hide a NaN from the check that stops a diverged job.
        Activation::Relu => {
            if x < 0.0 {
                0.0
            } else {
                x
            }
        }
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
        Activation::Sigmoid => gradient * (output * (1.0 - output)),
        Activation::Tanh => gradient * (1.0 - output * output),
    }
}

/// Compiles a loop once for each activation, so that none decides anew for every element.
macro_rules! for_activation {
    ($activation:ident, $body:block) => {
        for_activation!($activation, $body, Linear Relu Sigmoid Tanh)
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

#[inline(always)]
fn add_into(out: &mut [f32], x: &[f32], factor: f32) {
    for (out, x) in out.iter_mut().zip(x) {
        *out += x * factor;
    }
}

/// In place: adds the bias, if any, to each row and applies the activation.
pub fn bias_activation(values: &mut [f32], bias: Option<&[f32]>, activation: Activation) {
    for_activation!(activation, {
        let Some(bias) = bias else {
            for value in values {
                *value = activate(activation, *value);
            }
            return;
        };
        for row in values.chunks_exact_mut(bias.len()) {
            for (value, bias) in row.iter_mut().zip(bias) {
                *value = activate(activation, *value + bias);
            }
        }
    });
}

/// In place: takes `gradient` back through the activation, and writes the bias's gradient.
pub fn bias_activation_backward(
    gradient: &mut [f32],
    outputs: &[f32],
    bias_gradient: Option<&mut [f32]>,
    activation: Activation,
) {
    for_activation!(activation, {
        let Some(sums) = bias_gradient else {
            for (gradient, &output) in gradient.iter_mut().zip(outputs) {
                *gradient = gradient_before(activation, output, *gradient);
            }
            return;
        };
        sums.fill(0.0);
        for (row, outputs) in gradient
            .chunks_exact_mut(sums.len())
            .zip(outputs.chunks_exact(sums.len()))
        {
            for ((gradient, &output), sum) in row.iter_mut().zip(outputs).zip(sums.iter_mut()) {
                *gradient = gradient_before(activation, output, *gradient);
                *sum += *gradient;
            }
        }
    });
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

#[inline(always)]
fn share(combiner: Combiner, ids: usize) -> f32 {
    match combiner {
        Combiner::Sum => 1.0,
        Combiner::Mean => (ids as f32).recip(),
    }
}

/// A row without ids gets zeros.
pub fn embedding(out: &mut [f32], table: &[f32], bags: Bags<u32>, dim: usize, combiner: Combiner) {
    out.fill(0.0);
    for (out, places) in out.chunks_exact_mut(dim).zip(bags.rows()) {
        for &place in places {
            add_into(
                out,
                &table[place as usize * dim..][..dim],
                share(combiner, places.len()),
            );
        }
    }
}

pub fn embedding_backward(
    table_gradient: &mut [f32],
    gradient: &[f32],
    bags: Bags<u32>,
    dim: usize,
    combiner: Combiner,
) {
    table_gradient.fill(0.0);
    for (gradient, places) in gradient.chunks_exact(dim).zip(bags.rows()) {
        for &place in places {
            let row = &mut table_gradient[place as usize * dim..][..dim];
            add_into(row, gradient, share(combiner, places.len()));
        }
    }
}

/// Counts each row's ids.
pub fn one_hot(out: &mut [f32], bags: Bags<u64>, size: usize) {
    out.fill(0.0);
    for (out, ids) in out.chunks_exact_mut(size).zip(bags.rows()) {
        for &id in ids {
            out[id as usize] += 1.0;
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

/// Where one input of a concat lies in each run of `total` output channels.
#[derive(Clone, Copy)]
pub struct Channels {
    pub start: usize,
    pub len: usize,
    pub total: usize,
}

pub fn concat(out: &mut [f32], input: &[f32], Channels { start, len, total }: Channels) {
    for (out, input) in out.chunks_exact_mut(total).zip(input.chunks_exact(len)) {
        match input {
            // Numeric features come one by one, and a call to copy each would cost far more.
            [value] => out[start] = *value,
            _ => out[start..][..len].copy_from_slice(input),
        }
    }
}

pub fn concat_backward(
    input_gradient: &mut [f32],
    gradient: &[f32],
    Channels { start, len, total }: Channels,
) {
    for (input, gradient) in input_gradient
        .chunks_exact_mut(len)
        .zip(gradient.chunks_exact(total))
    {
        add_into(input, &gradient[start..][..len], 1.0);
    }
}
