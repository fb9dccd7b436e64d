//! The AUC within each group of rows, such as one user's.

use serde::{Deserialize, Serialize};

use crate::kernels::mix;

/// With more rows, half of the groups are dropped, as often as it takes.
const MAX_ROWS: usize = 1 << 22;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupAuc {
    /// Each row's scrambled group, logit, label and weight.
    rows: Vec<(u64, f32, bool, f32)>,
    /// A group is kept if it starts with this many zero bits.
    halvings: u32,
}

impl GroupAuc {
    pub fn of(groups: &[u64], rows: impl Iterator<Item = (f32, bool, f64)>) -> Self {
        let rows = groups.iter().zip(rows).filter(|(_, row)| row.0.is_finite());
        let rows = rows.map(|(&group, (logit, positive, weight))| {
            (mix(0, group), logit, positive, weight as f32)
        });
        Self {
            rows: rows.collect(),
            halvings: 0,
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.rows.extend(
            other
                .rows
                .iter()
                .filter(|row| row.0.leading_zeros() >= self.halvings),
        );
        while self.rows.len() > MAX_ROWS || self.halvings < other.halvings.min(u64::BITS) {
            self.halvings += 1;
            self.rows
                .retain(|row| row.0.leading_zeros() >= self.halvings);
        }
    }

    /// The mean over the groups that have both classes, each counted by its rows.
    pub fn auc(&self) -> Option<f64> {
        let mut rows = self.rows.clone();
        rows.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let (mut sum, mut total) = (0.0, 0.0);
        for group in rows.chunk_by(|a, b| a.0 == b.0) {
            let ties = group.chunk_by(|a, b| a.1 == b.1).map(|tied| {
                let weight_of = |class| {
                    tied.iter()
                        .filter(|row| row.2 == class)
                        .map(|row| f64::from(row.3))
                        .sum()
                };
                (weight_of(false), weight_of(true))
            });
            if let Some(auc) = super::classes::auc(ties) {
                let weight: f64 = group.iter().map(|row| f64::from(row.3)).sum();
                (sum, total) = (sum + auc * weight, total + weight);
            }
        }
        (total > 0.0).then(|| sum / total)
    }
}
