//! The statistics of a column's numbers.

use crate::job::signed_log;

const LONG_TAIL_SKEWNESS: f64 = 2.0;

pub struct Distribution {
    pub sorted: Vec<f64>,
    pub mean: f64,
    pub deviation: f64,
}

impl Distribution {
    pub fn new(mut sorted: Vec<f64>) -> Self {
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len() as f64;
        let mean = sorted.iter().sum::<f64>() / count;
        let squares: f64 = sorted.iter().map(|x| (x - mean).powi(2)).sum();
        Self {
            sorted,
            mean,
            deviation: (squares / count).sqrt(),
        }
    }

    pub fn quantile(&self, share: f64) -> f64 {
        self.sorted[((self.sorted.len() - 1) as f64 * share) as usize]
    }

    pub fn distinct(&self) -> usize {
        self.sorted.chunk_by(|a, b| a == b).count()
    }

    pub fn are_whole(&self) -> bool {
        self.sorted.iter().all(|x| x.fract() == 0.0)
    }

    pub fn logarithms(&self) -> Self {
        Self::new(self.sorted.iter().map(|&x| signed_log(x)).collect())
    }

    /// Skewed, and much less so as logarithms.
    pub fn has_long_tail(&self) -> bool {
        let skewness = self.skewness().abs();
        skewness > LONG_TAIL_SKEWNESS && self.logarithms().skewness().abs() < 0.6 * skewness
    }

    fn skewness(&self) -> f64 {
        let cubes = self
            .sorted
            .iter()
            .map(|x| ((x - self.mean) / self.deviation).powi(3));
        cubes.sum::<f64>() / self.sorted.len() as f64
    }
}
