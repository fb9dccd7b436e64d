//! The sums behind a classifier's metrics. Rows count by their weight.

use serde::{Deserialize, Serialize};

/// A logit's bin is its sign, its exponent and this many bits of its mantissa. The bins are thus
/// equally fine for a model whose logits all lie near zero and for a confident one.
const BIN_MANTISSA_BITS: u32 = 9;
/// The bits that a coarse bin drops. It is then about 2% of its logit wide.
const COARSE_MASK: i32 = 15;
/// Logits are clamped to these magnitudes, which allows about 31,000 bins.
const LOGIT_MAGNITUDES: (f32, f32) = (1e-6, 1e3);
/// With more classes, the confusion matrix and the list of classes are left out.
const MAX_LISTED_CLASSES: usize = 100;
const CALIBRATION_BINS: usize = 10;

/// Sorts `items` by key, and adds each to the first one with its key.
fn sum_by_key<T, K: Ord>(items: &mut Vec<T>, key: impl Fn(&T) -> K, add: impl Fn(&mut T, &T)) {
    // The stable sort merges two sorted runs in linear time.
    items.sort_by_key(&key);
    items.dedup_by(|next, kept| {
        let same = key(next) == key(kept);
        if same {
            add(kept, next);
        }
        same
    });
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

/// A histogram of logits: each bin's number, negative rows and positive rows, in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogitHistogram(Vec<(i32, f64, f64)>);

impl LogitHistogram {
    /// Each item is a row's logit, whether its label is the positive class, and its weight.
    pub fn of(rows: impl Iterator<Item = (f32, bool, f64)>) -> Self {
        let mut histogram = Self::default();
        histogram.add(rows.map(|(logit, positive, weight)| match positive {
            true => (bin_of(logit), 0.0, weight),
            false => (bin_of(logit), weight, 0.0),
        }));
        histogram
    }

    pub fn merge(&mut self, other: &Self) {
        self.add(other.0.iter().copied());
    }

    /// Joins neighbouring bins, so that a few hundred are left.
    pub fn coarsen(&mut self) {
        let bins = std::mem::take(&mut self.0).into_iter();
        self.add(bins.map(|(bin, negative, positive)| (bin & !COARSE_MASK, negative, positive)));
    }

    fn add(&mut self, bins: impl Iterator<Item = (i32, f64, f64)>) {
        self.0.extend(bins);
        sum_by_key(
            &mut self.0,
            |bin| bin.0,
            |sum, bin| (sum.1, sum.2) = (sum.1 + bin.1, sum.2 + bin.2),
        );
    }

    pub fn auc(&self) -> Option<f64> {
        auc(self
            .0
            .iter()
            .map(|&(_, negative, positive)| (negative, positive)))
    }

    /// The mean, over the positive rows, of the precision when that row is the last one let in.
    pub fn average_precision(&self) -> Option<f64> {
        let (mut rows, mut positives, mut sum) = (0.0, 0.0, 0.0);
        for &(_, negative, positive) in self.0.iter().rev() {
            rows += negative + positive;
            positives += positive;
            sum += positive * ratio(positives, rows).unwrap_or(0.0);
        }
        ratio(sum, positives)
    }

    /// `None` without rows of both classes.
    pub fn best_f1(&self) -> Option<BestF1> {
        self.auc()?;
        let all_positives: f64 = self.0.iter().map(|bin| bin.2).sum();
        let (mut rows, mut positives, mut best) = (0.0, 0.0, None::<BestF1>);
        for (at, &(bin, negative, positive)) in self.0.iter().enumerate().rev() {
            rows += negative + positive;
            positives += positive;
            let f1 = 2.0 * positives / (rows + all_positives);
            if f1 > best.as_ref().map_or(0.0, |best| best.f1) {
                // Midway to the next row, so that a rounded probability falls on the same side.
                let logit = self.0[..at].last().map_or(f64::NEG_INFINITY, |below| {
                    least_logit(below.0 + 1).midpoint(least_logit(bin))
                });
                best = Some(BestF1 {
                    threshold: 1.0 / (1.0 + libm::exp(-logit)),
                    f1,
                    precision: positives / rows,
                    recall: positives / all_positives,
                });
            }
        }
        best
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BestF1 {
    /// A row counts as positive from this probability on.
    pub threshold: f64,
    pub f1: f64,
    pub precision: f64,
    pub recall: f64,
}

/// The chance that a positive row outranks a negative one; a tie counts half. Each item is the
/// negative and the positive rows at one score, from the lowest up.
pub fn auc(scores: impl Iterator<Item = (f64, f64)>) -> Option<f64> {
    let (mut negatives, mut positives, mut wins) = (0.0, 0.0, 0.0);
    for (negative, positive) in scores {
        wins += positive * (negatives + negative / 2.0);
        negatives += negative;
        positives += positive;
    }
    ratio(wins, negatives * positives)
}

fn bin_of(logit: f32) -> i32 {
    let coarse = |magnitude: f32| (magnitude.to_bits() >> (23 - BIN_MANTISSA_BITS)) as i32;
    let (least, most) = LOGIT_MAGNITUDES;
    let bin = coarse(logit.abs().max(least).min(most)) - coarse(least);
    if logit < 0.0 { -bin } else { bin }
}

fn least_logit(bin: i32) -> f64 {
    let shift = 23 - BIN_MANTISSA_BITS;
    let first = LOGIT_MAGNITUDES.0.to_bits() >> shift;
    let magnitude = |bin: i32| f64::from(f32::from_bits((first + bin as u32) << shift));
    if bin > 0 {
        magnitude(bin)
    } else {
        -magnitude(1 - bin)
    }
}

/// The cells of a confusion matrix that have rows: the label, the prediction and the rows.
///
/// With many classes, a mistake is entered once with only its label and once with only its
/// prediction. That keeps the margins, and the cells to three for each class.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfusionMatrix(Vec<(Option<usize>, Option<usize>, f64)>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClassMetrics {
    pub name: String,
    /// Null if no row was predicted to be of this class.
    pub precision: Option<f64>,
    /// Null if no row is of this class.
    pub recall: Option<f64>,
}

impl ConfusionMatrix {
    /// Each item is a row's label, its prediction and its weight.
    pub fn of(rows: impl Iterator<Item = (usize, usize, f64)>, classes: usize) -> Self {
        let mut cells = Vec::new();
        for (label, predicted, weight) in rows {
            if label == predicted || classes <= MAX_LISTED_CLASSES {
                cells.push((Some(label), Some(predicted), weight));
            } else {
                cells.extend([(Some(label), None, weight), (None, Some(predicted), weight)]);
            }
        }
        let mut confusion = Self::default();
        confusion.merge(&Self(cells));
        confusion
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.extend(&other.0);
        sum_by_key(
            &mut self.0,
            |cell| (cell.0, cell.1),
            |sum, cell| sum.2 += cell.2,
        );
    }

    pub fn correct(&self) -> f64 {
        let diagonal = self.0.iter().filter(|cell| cell.0 == cell.1);
        diagonal.fold(0.0, |sum, cell| sum + cell.2)
    }

    pub fn by_class(&self, names: &[String]) -> Vec<ClassMetrics> {
        let [mut labelled, mut predicted, mut correct] = [(); 3].map(|()| vec![0.0; names.len()]);
        for &(label, prediction, rows) in &self.0 {
            let both = label.filter(|_| label == prediction);
            for (sums, class) in [
                (&mut labelled, label),
                (&mut predicted, prediction),
                (&mut correct, both),
            ] {
                if let Some(sum) = class.and_then(|class| sums.get_mut(class)) {
                    *sum += rows;
                }
            }
        }
        let metrics = |(class, name): (usize, &String)| ClassMetrics {
            name: name.clone(),
            precision: ratio(correct[class], predicted[class]),
            recall: ratio(correct[class], labelled[class]),
        };
        names.iter().enumerate().map(metrics).collect()
    }

    /// A row for each label and a column for each prediction.
    pub fn matrix(&self, classes: usize) -> Option<Vec<Vec<f64>>> {
        if classes > MAX_LISTED_CLASSES {
            return None;
        }
        let mut matrix = vec![vec![0.0; classes]; classes];
        for &(label, prediction, rows) in &self.0 {
            *matrix.get_mut(label?)?.get_mut(prediction?)? = rows;
        }
        Some(matrix)
    }
}

/// For each tenth of the probabilities: its rows, their probabilities' sum, and those that came true.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CalibrationSums(Box<[[f64; 3]; CALIBRATION_BINS]>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    /// The expected calibration error: the mean gap of the bins, weighted by their rows.
    pub error: f64,
    /// Only those with rows.
    pub bins: Vec<CalibrationBin>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CalibrationBin {
    pub from: f64,
    pub to: f64,
    pub rows: f64,
    pub predicted: f64,
    pub observed: f64,
}

impl CalibrationSums {
    /// Each item is a probability, whether its event came true, and the row's weight.
    pub fn of(rows: impl Iterator<Item = (f32, bool, f64)>) -> Self {
        let mut sums = Self::default();
        for (probability, came_true, weight) in rows.filter(|row| !row.0.is_nan()) {
            let probability = f64::from(probability);
            let bin = (probability * CALIBRATION_BINS as f64) as usize;
            let [rows, predicted, observed] = &mut sums.0[bin.min(CALIBRATION_BINS - 1)];
            *rows += weight;
            *predicted += weight * probability;
            *observed += weight * f64::from(came_true);
        }
        sums
    }

    pub fn merge(&mut self, other: &Self) {
        for (sum, value) in self
            .0
            .as_flattened_mut()
            .iter_mut()
            .zip(other.0.as_flattened())
        {
            *sum += value;
        }
    }

    pub fn calibration(&self) -> Option<Calibration> {
        let edge = |bin: usize| bin as f64 / CALIBRATION_BINS as f64;
        let bin = |(bin, &[rows, predicted, observed]): (usize, &[f64; 3])| {
            Some(CalibrationBin {
                from: edge(bin),
                to: edge(bin + 1),
                rows,
                predicted: ratio(predicted, rows)?,
                observed: ratio(observed, rows)?,
            })
        };
        let gaps = self
            .0
            .iter()
            .map(|[_, predicted, observed]| (predicted - observed).abs());
        Some(Calibration {
            error: ratio(gaps.sum(), self.0.iter().map(|[rows, ..]| rows).sum())?,
            bins: self.0.iter().enumerate().filter_map(bin).collect(),
        })
    }
}
