//! An optimizer at one step, and the two fused loops that apply its formula.

use std::array;
use std::ops::IndexMut;

use super::formula::{
    Adagrad, Adam, AnyPowerFtrl, Assign, Formula, Ftrl, Momentum, MovingAverage, Penalized,
    RmsProp, Sgd, square,
};
use super::rule::{Method, Penalties};
use crate::kernels::vectorized;

/// Table rows are updated in blocks of this many weights: one vector on most CPUs.
const BLOCK: usize = 8;
/// In units of the staleness. On Fashion-MNIST, 2 ended more accurate than 1 or 3.
const ADAM_LOOK_AHEAD: f64 = 2.0;

/// An optimizer at one step. A weight's result never depends on where its slice begins or ends.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    pub(super) method: Method,
    pub(super) penalties: Penalties,
    pub(super) rate: f32,
    /// Adam's factor on the rate.
    pub(super) bias_correction: f32,
    pub(super) staleness: u64,
}

impl Update {
    /// The same update at `factor` times the learning rate.
    pub fn scaled(self, factor: f32) -> Self {
        Self {
            rate: self.rate * factor,
            ..self
        }
    }

    /// For a gradient that is so many updates late. Momentum is a delay too, and the two together make
    /// the weights oscillate. So the part of the gradient that momentum would have applied by now is
    /// applied at once.
    pub fn late_by(self, staleness: u64) -> Self {
        Self { staleness, ..self }
    }

    /// `state` holds each slot in turn, each as long as `weights`.
    pub fn apply(&self, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        self.run(Slice {
            weights,
            state,
            gradient,
        });
    }

    /// Each gradient names its place in `rows`. A row is `dim` weights, then each slot in turn.
    pub fn apply_rows<'a>(
        &self,
        dim: usize,
        rows: &mut impl IndexMut<usize, Output: AsMut<[f32]>>,
        gradients: impl Iterator<Item = (usize, &'a [f32])>,
    ) {
        let Method::Adagrad {
            rowwise: true,
            epsilon,
            ..
        } = self.method
        else {
            return self.run(Rows {
                dim,
                rows,
                gradients,
            });
        };
        let (rate, epsilon) = (self.rate, epsilon as f32);
        let mut sgd = self.with_penalties(Sgd { rate });
        vectorized(
            #[inline(always)]
            || {
                for (row, gradient) in gradients {
                    let (weights, squares) = rows[row].as_mut().split_at_mut(dim);
                    let mut sum = 0.0;
                    for (&weight, &gradient) in weights.iter().zip(gradient) {
                        sum += square(sgd.gradient(weight, gradient));
                    }
                    squares[0] += sum / dim as f32;
                    sgd.formula.rate = rate / (squares[0] + epsilon).sqrt();
                    update_row(sgd, weights, &mut [], gradient);
                }
            },
        );
    }

    fn run(&self, target: impl Target) {
        let rate = self.rate;
        let gain = |decay: f64| (1.0 - decay) as f32;
        match self.method {
            Method::Frozen => {}
            Method::MovingAverage { gain } => fused(target, MovingAverage { gain: gain as f32 }),
            Method::Buffer { .. } => fused(target, Assign),
            Method::Sgd => self.penalized(target, Sgd { rate }),
            Method::Momentum { momentum, nesterov } => {
                let ahead = self.staleness.saturating_add(nesterov.into());
                let kept = libm::pow(momentum, ahead as f64);
                let formula = Momentum {
                    rate,
                    momentum: momentum as f32,
                    entering: libm::pow(momentum, self.staleness as f64) as f32,
                    of_velocity: if nesterov { momentum as f32 } else { 1.0 },
                    of_gradient: match ahead {
                        0 | 1 => ahead as f32,
                        _ => ((1.0 - kept) / (1.0 - momentum)) as f32,
                    },
                };
                self.penalized(target, formula);
            }
            Method::Adagrad { epsilon, .. } => {
                let epsilon = epsilon as f32;
                self.penalized(target, Adagrad { rate, epsilon });
            }
            Method::RmsProp {
                rho,
                momentum,
                epsilon,
                centered,
                ..
            } => {
                let formula = RmsProp {
                    rate,
                    gain: gain(rho),
                    momentum: momentum as f32,
                    epsilon: epsilon as f32,
                    centered,
                };
                match (centered, momentum > 0.0) {
                    (false, false) => self.penalized::<1>(target, formula),
                    (true, true) => self.penalized::<3>(target, formula),
                    _ => self.penalized::<2>(target, formula),
                }
            }
            Method::Adam {
                beta1,
                beta2,
                epsilon,
            } => {
                // As in sync mode, the mean then spans some ten rounds of all workers.
                // It must not outlast the squares, or their ratio would grow without bound.
                let beta1 =
                    libm::pow(beta1, 1.0 / (1.0 + self.staleness as f64)).min(beta2.max(beta1));
                let formula = Adam {
                    rate: rate * self.bias_correction,
                    mean_gain: gain(beta1),
                    square_gain: gain(beta2),
                    of_gradient: gain(libm::pow(beta1, ADAM_LOOK_AHEAD * self.staleness as f64)),
                    epsilon: epsilon as f32,
                };
                self.penalized(target, formula);
            }
            Method::Ftrl {
                l2_shrinkage,
                beta,
                learning_rate_power,
                ..
            } => {
                let formula = Ftrl {
                    rate,
                    threshold: rate * self.penalties.l1 as f32,
                    damping: beta as f32 + 2.0 * rate * self.penalties.l2 as f32,
                    shrinkage: 2.0 * rate * l2_shrinkage as f32,
                };
                match -learning_rate_power as f32 {
                    0.5 => fused(target, formula),
                    power => fused(target, AnyPowerFtrl { formula, power }),
                }
            }
        }
    }

    fn penalized<const SLOTS: usize>(&self, target: impl Target, formula: impl Formula<SLOTS>) {
        if self.penalties == Penalties::default() {
            return fused(target, formula);
        }
        fused(target, self.with_penalties(formula));
    }

    fn with_penalties<F>(&self, formula: F) -> Penalized<F> {
        Penalized {
            formula,
            l1: self.penalties.l1 as f32,
            twice_l2: 2.0 * self.penalties.l2 as f32,
            decay: self.rate * self.penalties.weight_decay as f32,
        }
    }
}

fn fused<const SLOTS: usize>(target: impl Target, formula: impl Formula<SLOTS>) {
    vectorized(
        #[inline(always)]
        || target.update(formula),
    );
}

/// Weights with their state and gradient, in some arrangement.
trait Target {
    fn update<const SLOTS: usize>(self, formula: impl Formula<SLOTS>);
}

struct Slice<'a> {
    weights: &'a mut [f32],
    state: &'a mut [f32],
    gradient: &'a [f32],
}

impl Target for Slice<'_> {
    #[inline(always)]
    fn update<const SLOTS: usize>(self, formula: impl Formula<SLOTS>) {
        let Self {
            weights,
            state,
            gradient,
        } = self;
        let len = weights.len();
        assert!(gradient.len() == len && state.len() == SLOTS * len);
        let mut slots: [&mut [f32]; SLOTS] = split_slots(state, len);
        for at in 0..len {
            update_block::<SLOTS, 1>(formula, weights, &mut slots, gradient, at);
        }
    }
}

struct Rows<'a, R, I> {
    dim: usize,
    rows: &'a mut R,
    gradients: I,
}

impl<'a, R, I> Target for Rows<'_, R, I>
where
    R: IndexMut<usize, Output: AsMut<[f32]>>,
    I: Iterator<Item = (usize, &'a [f32])>,
{
    #[inline(always)]
    fn update<const SLOTS: usize>(self, formula: impl Formula<SLOTS>) {
        let dim = self.dim;
        for (row, gradient) in self.gradients {
            let row = self.rows[row].as_mut();
            assert!(gradient.len() == dim && row.len() == (1 + SLOTS) * dim);
            let (weights, state) = row.split_at_mut(dim);
            update_row(formula, weights, &mut split_slots(state, dim), gradient);
        }
    }
}

/// Rows are too short for the compiler's own vector loop to start.
#[inline(always)]
fn update_row<const SLOTS: usize>(
    formula: impl Formula<SLOTS>,
    weights: &mut [f32],
    slots: &mut [&mut [f32]; SLOTS],
    gradient: &[f32],
) {
    let dim = weights.len();
    for block in 0..dim / BLOCK {
        update_block::<SLOTS, BLOCK>(formula, weights, slots, gradient, block * BLOCK);
    }
    for at in dim - dim % BLOCK..dim {
        update_block::<SLOTS, 1>(formula, weights, slots, gradient, at);
    }
}

#[inline(always)]
fn split_slots<const SLOTS: usize>(mut state: &mut [f32], len: usize) -> [&mut [f32]; SLOTS] {
    array::from_fn(
        #[inline(always)]
        |_| {
            let (slot, rest) = std::mem::take(&mut state).split_at_mut(len);
            state = rest;
            slot
        },
    )
}

/// Reads `N` weights from `at` before it writes any, so that they can share a vector.
#[inline(always)]
fn update_block<const SLOTS: usize, const N: usize>(
    formula: impl Formula<SLOTS>,
    weights: &mut [f32],
    slots: &mut [&mut [f32]; SLOTS],
    gradient: &[f32],
    at: usize,
) {
    let (weights, gradient) = (&mut weights[at..][..N], &gradient[at..][..N]);
    let mut new_weights = [0.0; N];
    let mut new_slots = [[0.0; N]; SLOTS];
    for (copy, slot) in new_slots.iter_mut().zip(slots.iter()) {
        copy.copy_from_slice(&slot[at..][..N]);
    }
    for lane in 0..N {
        let state = array::from_fn(|slot| new_slots[slot][lane]);
        let (weight, state) = formula.step(weights[lane], state, gradient[lane]);
        new_weights[lane] = weight;
        for (slot, value) in new_slots.iter_mut().zip(state) {
            slot[lane] = value;
        }
    }
    weights.copy_from_slice(&new_weights);
    for (slot, copy) in slots.iter_mut().zip(&new_slots) {
        slot[at..][..N].copy_from_slice(copy);
    }
}
