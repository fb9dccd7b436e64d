//! Biases, activations and dropout. All work in place.

use ndarray::{ArrayView1, ArrayView2, ArrayViewMut1, ArrayViewMut2};

use crate::job::Activation;
use crate::kernels::{
    PerChannel, clamp, flat, flat_mut, flush, mix, parallel_for, unit, vectorized,
};
use crate::model::sigmoid;

/// A saturated sigmoid is zero below this, so that the products it enters are not denormal.
const MIN_ACTIVATION: f32 = 1e-15;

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
        Activation::Relu if output > 0.0 => gradient,
        Activation::Relu6 if (output > 0.0) & (output < 6.0) => gradient,
        Activation::Relu | Activation::Relu6 => 0.0,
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

/// Adds the bias, if any, to each row and applies the activation.
pub fn bias_activation(
    values: ArrayViewMut2<f32>,
    bias: Option<ArrayView1<f32>>,
    activation: Activation,
) {
    if bias.is_none() && activation == Activation::Linear {
        return;
    }
    let values = flat_mut(values);
    let columns = PerChannel::new(bias.map_or(1, |bias| bias.len()), values.len());
    let bias = columns.broadcast(|at| bias.map_or(0.0, |bias| bias[at]));
    parallel_for(values.len(), values.chunks_mut(columns.piece), |piece| {
        for_activation!(activation, {
            for group in piece.chunks_mut(columns.group) {
                for (value, bias) in group.iter_mut().zip(&bias) {
                    *value = activate(activation, *value + bias);
                }
            }
        });
    });
}

/// Takes `gradient` back through the activation, and writes the bias's gradient.
pub fn bias_activation_backward(
    gradient: ArrayViewMut2<f32>,
    outputs: ArrayView2<f32>,
    bias_gradient: Option<ArrayViewMut1<f32>>,
    activation: Activation,
) {
    if bias_gradient.is_none() && activation == Activation::Linear {
        return;
    }
    let channels = bias_gradient.as_ref().map_or(1, |sums| sums.len());
    let columns @ PerChannel { group, piece, .. } = PerChannel::new(channels, gradient.len());
    let (gradient, outputs) = (flat_mut(gradient), flat(outputs));
    let pieces = gradient.chunks_mut(piece).zip(outputs.chunks(piece));
    let [sums] = columns.sums(pieces, |(gradient, outputs), [sums]| {
        for_activation!(activation, {
            for (group, outputs) in gradient.chunks_mut(group).zip(outputs.chunks(group)) {
                for ((gradient, &output), sum) in group.iter_mut().zip(outputs).zip(&mut *sums) {
                    *gradient = gradient_before(activation, output, *gradient);
                    *sum += *gradient;
                }
            }
        });
    });
    for (out, sum) in bias_gradient.into_iter().flat_map(flat_mut).zip(sums) {
        *out = sum as f32;
    }
}

/// It is its own backward pass: the mask is drawn again from the seed, not stored.
pub fn dropout(values: ArrayViewMut2<f32>, rate: f32, seed: u64) {
    let (values, scale) = (flat_mut(values), (1.0 - rate).recip());
    vectorized(
        #[inline(always)]
        || {
            for (at, value) in values.iter_mut().enumerate() {
                let is_dropped = unit(mix(seed, at as u64)) < rate;
                *value *= if is_dropped { 0.0 } else { scale };
            }
        },
    );
}
