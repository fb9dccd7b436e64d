//! Finds a last row of sums that no word such as "Total" gives away.

use anyhow::{Result, ensure};

use crate::data::format::{RowReader, Value};

/// Among fewer labels that are not 0, one may equal the sum of the others by chance.
const LEAST_TERMS: u64 = 10;
/// A sheet shows its sums rounded.
const TOLERANCE: f64 = 1e-3;

/// Of one file's labels, as far as they are numbers.
#[derive(Default)]
pub struct LabelSum {
    /// These three leave out the last row.
    terms: u64,
    sum: f64,
    largest: f64,
    last: f64,
    last_line: u64,
}

impl LabelSum {
    pub fn add(&mut self, reader: &RowReader) {
        let number = match reader.parsed.labels.first() {
            Some(&Value::Number(number)) => Some(number),
            Some(class) => {
                (class.text(&reader.record.bytes)).and_then(|key| fast_float2::parse(key).ok())
            }
            None => None,
        };
        self.terms += u64::from(self.last != 0.0);
        self.sum += self.last;
        self.largest = self.largest.max(self.last.abs());
        (self.last, self.last_line) = (number.unwrap_or(0.0), reader.record.position.line);
    }

    pub fn check(&self, reader: &RowReader) -> Result<()> {
        let Self { last, .. } = *self;
        let is_sum = (last - self.sum).abs() <= TOLERANCE * last.abs();
        ensure!(
            self.terms < LEAST_TERMS || !is_sum || last.abs() <= 2.0 * self.largest,
            "{} holds totals, not data: its label {last} is the sum of those above; remove it",
            reader.location_of(self.last_line)
        );
        Ok(())
    }
}
