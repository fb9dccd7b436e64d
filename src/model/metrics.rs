//! Sums that merge across batches and workers, and the metrics that follow from them.

use serde::{Deserialize, Deserializer, Serialize};

use super::Watched;
use crate::job::HeadKind;

/// A logit's bin is its sign, its exponent and this many bits of its mantissa. The bins are thus
/// equally fine for a model whose logits all lie near zero and for a confident one.
const BIN_MANTISSA_BITS: u32 = 9;
/// Logits are clamped to these magnitudes, which allows about 31,000 bins.
const LOGIT_MAGNITUDES: (f32, f32) = (1e-6, 1e3);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    rows: u64,
    #[serde(deserialize_with = "null_as_nan")]
    loss: f64,
    #[serde(deserialize_with = "null_as_nan")]
    squared_error: f64,
    correct: u64,
    /// Only those with rows, in ascending order.
    bins: Vec<Bin>,
    #[serde(deserialize_with = "nulls_as_nan")]
    watched: Watched,
}

/// A bin's number, its negative rows and its positive rows. A tuple, to be short on the wire.
type Bin = (i32, u64, u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics {
    pub rows: u64,
    #[serde(deserialize_with = "null_as_nan")]
    pub loss: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auc: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rmse: Option<f64>,
}

impl Tally {
    pub(super) fn new(rows: usize, watched: Watched) -> Self {
        Self {
            rows: rows as u64,
            watched,
            ..Self::default()
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.rows += other.rows;
        self.loss += other.loss;
        self.squared_error += other.squared_error;
        self.correct += other.correct;
        self.add_bins(other.bins.iter().copied());
        if self.watched.is_empty() {
            self.watched.clone_from(&other.watched);
        }
    }

    /// The watched layers at the first row that was counted.
    pub fn watched(&self) -> &[(String, Vec<f32>)] {
        &self.watched
    }

    pub(super) fn add_loss(&mut self, sum: f64) {
        self.loss += sum;
    }

    pub(super) fn add_squared_error(&mut self, sum: f64) {
        self.squared_error += sum;
    }

    pub(super) fn add_correct(&mut self, rows: usize) {
        self.correct += rows as u64;
    }

    /// Each item is a row's logit and whether its label is the positive class.
    pub(super) fn add_ranked(&mut self, rows: impl Iterator<Item = (f32, bool)>) {
        self.add_bins(
            rows.map(|(logit, positive)| (bin_of(logit), (!positive).into(), positive.into())),
        );
    }

    fn add_bins(&mut self, bins: impl Iterator<Item = Bin>) {
        self.bins.extend(bins);
        // The stable sort merges two sorted runs in linear time.
        self.bins.sort_by_key(|bin| bin.0);
        self.bins.dedup_by(|next, kept| {
            let same = next.0 == kept.0;
            if same {
                kept.1 += next.1;
                kept.2 += next.2;
            }
            same
        });
    }

    pub(super) fn metrics(&self, kind: HeadKind) -> Metrics {
        if self.rows == 0 {
            return Metrics::default();
        }
        let rows = self.rows as f64;
        let is_regression = kind == HeadKind::Regression;
        Metrics {
            rows: self.rows,
            loss: self.loss / rows,
            accuracy: (!is_regression).then(|| self.correct as f64 / rows),
            auc: self.auc(),
            rmse: is_regression.then(|| (self.squared_error / rows).sqrt()),
        }
    }

    /// The chance that a positive row outranks a negative one; a tie counts half.
    fn auc(&self) -> Option<f64> {
        let (mut negatives, mut positives, mut wins) = (0.0, 0.0, 0.0);
        for &(_, negative, positive) in &self.bins {
            wins += positive as f64 * (negatives + negative as f64 / 2.0);
            negatives += negative as f64;
            positives += positive as f64;
        }
        (negatives > 0.0 && positives > 0.0).then(|| wins / (negatives * positives))
    }
}

fn bin_of(logit: f32) -> i32 {
    let coarse = |magnitude: f32| (magnitude.to_bits() >> (23 - BIN_MANTISSA_BITS)) as i32;
    let (least, most) = LOGIT_MAGNITUDES;
    let bin = coarse(logit.abs().max(least).min(most)) - coarse(least);
    if logit < 0.0 { -bin } else { bin }
}

/// JSON writes what is not finite as null. A model that diverged must still be able to say so.
fn null_as_nan<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f64::NAN))
}

fn nulls_as_nan<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Watched, D::Error> {
    let layers = Vec::<(String, Vec<Option<f32>>)>::deserialize(deserializer)?;
    let numbers = |values: Vec<Option<f32>>| values.iter().map(|v| v.unwrap_or(f32::NAN)).collect();
    Ok(layers
        .into_iter()
        .map(|(name, values)| (name, numbers(values)))
        .collect())
}
