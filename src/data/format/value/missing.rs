//! What counts as missing in one column.

use chrono::{NaiveDate, NaiveDateTime};

use super::date::{ISO_DAY, TIMESTAMP_FORMATS, read_time};
use super::key::keys_of;
use crate::job::DataSpec;

/// The spellings of a missing value in a column, besides the empty one, and then their keys.
pub fn missing_words(data: &DataSpec, column: &str, is_category: bool) -> Vec<String> {
    let mut words = data.missing_words(column, is_category);
    let mut keys = keys_of(data, &words);
    keys.retain(|key| !words.contains(key));
    words.extend(keys);
    words
}

/// Those of a column's missing words that are numbers, such as -999, which count however they are stored.
pub fn missing_numbers(data: &DataSpec, column: &str) -> Vec<f64> {
    let mark = data.decimal.unwrap_or_default().as_char();
    let words = data.missing_words(column, true).into_iter();
    let numbers = words.filter_map(|word| word.replace(mark, ".").parse::<f64>().ok());
    numbers.filter(|number| number.is_finite()).collect()
}

/// Those that are dates, such as 9999-12-31, in whole seconds since 1970. A time with a zone
/// is compared in UTC and in the job's zone.
pub fn missing_times(data: &DataSpec, column: &str, format: &str) -> Vec<i64> {
    if data.reads_as_text() {
        return Vec::new();
    }
    let seconds = |word: &String| {
        let read = |format| NaiveDate::parse_and_remainder(word, format).ok();
        let (day, rest) = read(format).or_else(|| read(ISO_DAY))?;
        Some(day.and_time(read_time(rest)?.0).and_utc().timestamp())
    };
    let mut times = Vec::from_iter(data.missing_words(column, true).iter().filter_map(seconds));
    if let Some((_, units)) = TIMESTAMP_FORMATS.iter().find(|(own, _)| *own == format) {
        let counts = missing_numbers(data, column).into_iter();
        times.extend(counts.map(|count| (count / units).floor() as i64));
    }
    times
}

/// Among categories like these, `NA` more likely marks a gap than names one more.
pub fn is_number_or_truth(text: &str) -> bool {
    let truths = ["true", "false", "yes", "no", "t", "f", "y", "n"];
    text.parse::<f64>().is_ok() || truths.iter().any(|word| word.eq_ignore_ascii_case(text))
}

#[derive(Default)]
pub struct Missing {
    words: Vec<String>,
    /// A bit for each byte that starts one of the words.
    starts: [u64; 4],
    numbers: Vec<f64>,
    times: Vec<i64>,
}

impl Missing {
    pub fn new(
        data: &DataSpec,
        column: &str,
        is_category: bool,
        date_format: Option<&str>,
    ) -> Self {
        let words = missing_words(data, column, is_category);
        let mut starts = [0; 4];
        for first in words.iter().filter_map(|word| word.bytes().next()) {
            starts[usize::from(first / 64)] |= 1 << (first % 64);
        }
        Self {
            numbers: match data.reads_as_text() {
                true => Vec::new(),
                false => missing_numbers(data, column),
            },
            times: date_format.map_or(Vec::new(), |format| missing_times(data, column, format)),
            words,
            starts,
        }
    }

    #[inline(always)]
    pub fn has_text(&self, text: &[u8]) -> bool {
        text.first().is_none_or(|&first| {
            self.starts[usize::from(first / 64)] >> (first % 64) & 1 == 1
                && self.words.iter().any(|word| word.as_bytes() == text)
        })
    }

    pub fn has_time(&self, clock: NaiveDateTime) -> bool {
        self.times.contains(&clock.and_utc().timestamp())
    }

    #[inline(always)]
    pub fn has_number(&self, number: f64) -> bool {
        !self.numbers.is_empty() && self.numbers.contains(&number)
    }
}
