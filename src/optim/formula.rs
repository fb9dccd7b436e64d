//! Each optimizer as a formula for one weight.

use crate::kernels::flush;

/// A gradient below this counts as zero in a square, which would otherwise be denormal.
const MIN_SQUARED_GRADIENT: f32 = 1e-15;
/// Whatever decays becomes zero below this, well before it or its products are denormal.
const MIN_STATE: f32 = 1e-30;

pub trait Formula<const SLOTS: usize>: Copy {
    /// The new weight and state.
    fn step(self, weight: f32, state: [f32; SLOTS], gradient: f32) -> (f32, [f32; SLOTS]);
}

#[inline(always)]
pub fn square(gradient: f32) -> f32 {
    let gradient = flush(gradient, MIN_SQUARED_GRADIENT);
    gradient * gradient
}

#[derive(Clone, Copy)]
pub struct Sgd {
    pub rate: f32,
}

impl Formula<0> for Sgd {
    #[inline(always)]
    fn step(self, weight: f32, _: [f32; 0], gradient: f32) -> (f32, [f32; 0]) {
        (weight - self.rate * gradient, [])
    }
}

#[derive(Clone, Copy)]
pub struct MovingAverage {
    pub gain: f32,
}

impl Formula<0> for MovingAverage {
    #[inline(always)]
    fn step(self, average: f32, _: [f32; 0], value: f32) -> (f32, [f32; 0]) {
        (
            flush(average + (value - average) * self.gain, MIN_STATE),
            [],
        )
    }
}

#[derive(Clone, Copy)]
pub struct Assign;

impl Formula<0> for Assign {
    #[inline(always)]
    fn step(self, _: f32, _: [f32; 0], value: f32) -> (f32, [f32; 0]) {
        (value, [])
    }
}

#[derive(Clone, Copy)]
pub struct Momentum {
    pub rate: f32,
    pub momentum: f32,
    /// What is left of a stale gradient for the velocity.
    pub entering: f32,
    /// The shares of the two in the step: 1 and 0, or with Nesterov's look-ahead the momentum and 1.
    pub of_velocity: f32,
    pub of_gradient: f32,
}

impl Formula<1> for Momentum {
    #[inline(always)]
    fn step(self, weight: f32, [velocity]: [f32; 1], gradient: f32) -> (f32, [f32; 1]) {
        let velocity = flush(
            self.momentum * velocity + self.entering * gradient,
            MIN_STATE,
        );
        let direction = self.of_gradient * gradient + self.of_velocity * velocity;
        (weight - self.rate * direction, [velocity])
    }
}

/// Its state is the mean square, then the mean if it is centred, then the velocity if it has momentum.
#[derive(Clone, Copy)]
pub struct RmsProp {
    pub rate: f32,
    /// 1 − ρ
    pub gain: f32,
    pub momentum: f32,
    pub epsilon: f32,
    pub centered: bool,
}

impl<const SLOTS: usize> Formula<SLOTS> for RmsProp {
    #[inline(always)]
    fn step(self, weight: f32, mut state: [f32; SLOTS], gradient: f32) -> (f32, [f32; SLOTS]) {
        let average = |mean: f32, value: f32| flush(mean + (value - mean) * self.gain, MIN_STATE);
        state[0] = average(state[0], square(gradient));
        let mut variance = state[0];
        if let Some(mean) = state.get_mut(1)
            && self.centered
        {
            *mean = average(*mean, gradient);
            // Rounding can take the variance of a steady gradient below zero.
            variance = (variance - square(*mean)).max(0.0);
        }
        let mut change = self.rate * gradient / (variance + self.epsilon).sqrt();
        if SLOTS > 1 + usize::from(self.centered) {
            change = flush(self.momentum * state[SLOTS - 1] + change, MIN_STATE);
            state[SLOTS - 1] = change;
        }
        (weight - change, state)
    }
}

#[derive(Clone, Copy)]
pub struct Adagrad {
    pub rate: f32,
    pub epsilon: f32,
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

#[derive(Clone, Copy)]
pub struct Adam {
    /// With this step's bias corrections.
    pub rate: f32,
    /// 1 − β₁
    pub mean_gain: f32,
    /// 1 − β₂
    pub square_gain: f32,
    /// The share of the step that follows a stale gradient itself, and not the mean.
    pub of_gradient: f32,
    pub epsilon: f32,
}

impl Formula<2> for Adam {
    #[inline(always)]
    fn step(self, weight: f32, [mean, squares]: [f32; 2], gradient: f32) -> (f32, [f32; 2]) {
        let mean = flush(mean + (gradient - mean) * self.mean_gain, MIN_STATE);
        let squares = flush(
            squares + (square(gradient) - squares) * self.square_gain,
            MIN_STATE,
        );
        let direction = mean + (gradient - mean) * self.of_gradient;
        (
            weight - self.rate * direction / (squares.sqrt() + self.epsilon),
            [mean, squares],
        )
    }
}

/// It stores η·z in place of z. Otherwise halving the rate would halve every weight.
#[derive(Clone, Copy)]
pub struct Ftrl {
    pub rate: f32,
    /// ηλ₁
    pub threshold: f32,
    /// β + 2ηλ₂
    pub damping: f32,
    /// 2ηλₛ
    pub shrinkage: f32,
}

impl Ftrl {
    /// `before` and `after` are the sum of squares, without and with this gradient, to the power.
    #[inline(always)]
    fn solve(self, weight: f32, linear: f32, gradient: f32, before: f32, after: f32) -> (f32, f32) {
        let factor = self.shrinkage - (after - before);
        let linear = flush(linear + self.rate * gradient + factor * weight, MIN_STATE);
        let excess = linear.min(self.threshold).max(-self.threshold) - linear;
        (excess / (after + self.damping), linear)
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
pub struct AnyPowerFtrl {
    pub formula: Ftrl,
    pub power: f32,
}

impl Formula<2> for AnyPowerFtrl {
    #[inline(always)]
    fn step(self, weight: f32, [squares, linear]: [f32; 2], gradient: f32) -> (f32, [f32; 2]) {
        let sum = squares + square(gradient);
        let (before, after) = (libm::powf(squares, self.power), libm::powf(sum, self.power));
        let (weight, linear) = self.formula.solve(weight, linear, gradient, before, after);
        (weight, [sum, linear])
    }
}

/// Adds the derivatives of λ₁|w| and λ₂w² to the gradient, and decays the weight apart from it.
#[derive(Clone, Copy)]
pub struct Penalized<F> {
    pub formula: F,
    pub l1: f32,
    pub twice_l2: f32,
    /// ηλ
    pub decay: f32,
}

impl<F> Penalized<F> {
    #[inline(always)]
    pub fn gradient(&self, weight: f32, gradient: f32) -> f32 {
        let l1 = if weight == 0.0 {
            0.0
        } else {
            self.l1.copysign(weight)
        };
        gradient + l1 + self.twice_l2 * weight
    }
}

impl<const SLOTS: usize, F: Formula<SLOTS>> Formula<SLOTS> for Penalized<F> {
    #[inline(always)]
    fn step(self, weight: f32, state: [f32; SLOTS], gradient: f32) -> (f32, [f32; SLOTS]) {
        let gradient = self.gradient(weight, gradient);
        let (weight, state) = self
            .formula
            .step(weight - self.decay * weight, state, gradient);
        (flush(weight, MIN_STATE), state)
    }
}
