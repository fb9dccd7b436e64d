//! Each optimizer as a formula for one weight, and the two fused loops that apply a formula.

use std::array;

use crate::kernels::{flush, vectorized};

/// A gradient below this counts as zero in a square, which would otherwise be denormal.
const MIN_SQUARED_GRADIENT: f32 = 1e-15;
/// Decaying state below this becomes zero, well before it or its products are denormal.
const MIN_STATE: f32 = 1e-30;
/// Table rows are updated in blocks of this many weights: one vector on most CPUs.
const BLOCK: usize = 8;

/// An optimizer at one step. A weight's result never depends on where its slice begins or ends.
#[derive(Clone, Copy, Debug)]
pub enum Update {
    Sgd(Sgd),
    Adagrad(Adagrad),
    Adam(Adam),
    Ftrl(Ftrl),
}

impl Update {
    /// `state` holds each slot in turn, each as long as `weights`.
    pub fn apply(&self, weights: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        self.run(Slice {
            weights,
            state,
            gradient,
        });
    }

    /// Each item is a row (`dim` weights, then each slot in turn) and its gradient.
    pub fn apply_rows<'a, 'b>(
        &self,
        dim: usize,
        rows: impl Iterator<Item = (&'a mut [f32], &'b [f32])>,
    ) {
        self.run(Rows { dim, rows });
    }

    fn run(&self, target: impl Target) {
        vectorized(
            #[inline(always)]
            || match *self {
                Self::Sgd(formula) => target.update(formula),
                Self::Adagrad(formula) => target.update(formula),
                Self::Adam(formula) => target.update(formula),
                Self::Ftrl(formula) if formula.power == 0.5 => target.update(formula),
                Self::Ftrl(formula) => target.update(AnyPowerFtrl(formula)),
            },
        );
    }
}

trait Formula<const SLOTS: usize>: Copy {
    /// The new weight and state.
    fn step(self, weight: f32, state: [f32; SLOTS], gradient: f32) -> (f32, [f32; SLOTS]);
}

#[inline(always)]
fn square(gradient: f32) -> f32 {
    let gradient = flush(gradient, MIN_SQUARED_GRADIENT);
    gradient * gradient
}

#[derive(Clone, Copy, Debug)]
pub struct Sgd {
    pub(super) rate: f32,
}

impl Formula<0> for Sgd {
    #[inline(always)]
    fn step(self, weight: f32, _: [f32; 0], gradient: f32) -> (f32, [f32; 0]) {
        (weight - self.rate * gradient, [])
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Adagrad {
    pub(super) rate: f32,
    pub(super) epsilon: f32,
}

impl Formula<1> for Adagrad {
    #[inline(always)]
    fn step(self, weight: f32, [squares]: [f32; 1], gradient: f32) -> (f32, [f32; 1]) {
        let squares = squares + square(gradient);
        (
            weight - self.rate * gradient / (squares + self.epsilon).sqrt(),
            [squares],
        )
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Adam {
    /// With this step's bias corrections.
    pub(super) rate: f32,
    /// 1 − β₁
    pub(super) mean_gain: f32,
    /// 1 − β₂
    pub(super) square_gain: f32,
    pub(super) epsilon: f32,
}

impl Formula<2> for Adam {
    #[inline(always)]
    fn step(self, weight: f32, [mean, squares]: [f32; 2], gradient: f32) -> (f32, [f32; 2]) {
        let mean = flush(mean + (gradient - mean) * self.mean_gain, MIN_STATE);
        let squares = flush(
            squares + (square(gradient) - squares) * self.square_gain,
            MIN_STATE,
        );
        (
            weight - self.rate * mean / (squares.sqrt() + self.epsilon),
            [mean, squares],
        )
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Ftrl {
    pub(super) inverse_rate: f32,
    pub(super) power: f32,
    pub(super) l1: f32,
    /// β/η + 2λ₂
    pub(super) damping: f32,
    /// 2λₛ
    pub(super) shrinkage: f32,
}

impl Ftrl {
    /// `before` and `after` are the sum of squares, without and with this gradient, to the power.
    #[inline(always)]
    fn solve(self, weight: f32, linear: f32, gradient: f32, before: f32, after: f32) -> (f32, f32) {
        let pull = self.shrinkage - (after - before) * self.inverse_rate;
        let linear = flush(linear + gradient + pull * weight, MIN_STATE);
        let excess = linear.min(self.l1).max(-self.l1) - linear;
        (excess / (after * self.inverse_rate + self.damping), linear)
    }
}

impl Formula<2> for Ftrl {
    #[inline(always)]
    fn step(self, weight: f32, [squares, linear]: [f32; 2], gradient: f32) -> (f32, [f32; 2]) {
        let sum = squares + square(gradient);
        let (weight, linear) = self.solve(weight, linear, gradient, squares.sqrt(), sum.sqrt());
        (weight, [sum, linear])
    }
}

/// Apart from the usual square root, so that the call to `powf` does not slow that loop.
#[derive(Clone, Copy)]
struct AnyPowerFtrl(Ftrl);

impl Formula<2> for AnyPowerFtrl {
    #[inline(always)]
    fn step(self, weight: f32, [squares, linear]: [f32; 2], gradient: f32) -> (f32, [f32; 2]) {
        let sum = squares + square(gradient);
        let (before, after) = (
            libm::powf(squares, self.0.power),
            libm::powf(sum, self.0.power),
        );
        let (weight, linear) = self.0.solve(weight, linear, gradient, before, after);
        (weight, [sum, linear])
    }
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

struct Rows<I> {
    dim: usize,
    rows: I,
}

impl<'a, 'b, I: Iterator<Item = (&'a mut [f32], &'b [f32])>> Target for Rows<I> {
    #[inline(always)]
    fn update<const SLOTS: usize>(self, formula: impl Formula<SLOTS>) {
        let dim = self.dim;
        for (row, gradient) in self.rows {
            assert!(gradient.len() == dim && row.len() == (1 + SLOTS) * dim);
            let (weights, state) = row.split_at_mut(dim);
            let mut slots: [&mut [f32]; SLOTS] = split_slots(state, dim);
            // Rows are too short for the compiler's own vector loop to start.
            for block in 0..dim / BLOCK {
                update_block::<SLOTS, BLOCK>(formula, weights, &mut slots, gradient, block * BLOCK);
            }
            for at in dim - dim % BLOCK..dim {
                update_block::<SLOTS, 1>(formula, weights, &mut slots, gradient, at);
            }
        }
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
