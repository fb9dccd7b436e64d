//! The sums behind a regression's metrics. Rows count by their weight.

use serde::{Deserialize, Serialize};

use super::null_as_nan;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RegressionSums {
    pub weight: f64,
    #[serde(deserialize_with = "null_as_nan")]
    pub squared_error: f64,
    #[serde(deserialize_with = "null_as_nan")]
    pub absolute_error: f64,
    pub label_mean: f64,
    /// Of the labels' distances from that mean, which stay exact far from zero.
    pub label_squares: f64,
}

impl RegressionSums {
    pub fn merge(&mut self, other: &Self) {
        if other.weight == 0.0 {
            return;
        }
        let share = other.weight / (self.weight + other.weight);
        let distance = other.label_mean - self.label_mean;
        self.label_squares += other.label_squares + distance * distance * self.weight * share;
        self.label_mean += distance * share;
        self.weight += other.weight;
        self.squared_error += other.squared_error;
        self.absolute_error += other.absolute_error;
    }

    pub fn rmse(&self) -> f64 {
        (self.squared_error / self.weight).sqrt()
    }

    pub fn mae(&self) -> f64 {
        self.absolute_error / self.weight
    }

    /// `None` if all labels are equal.
    pub fn r2(&self) -> Option<f64> {
        (self.label_squares > 0.0).then(|| 1.0 - self.squared_error / self.label_squares)
    }
}
