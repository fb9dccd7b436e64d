//! Decides what each column holds.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use chrono::Datelike;
use tracing::{info, warn};

use super::column_types::{
    ColumnType, Decision, ForcedType, TypedColumn, is_named_like_counts, is_named_like_ids,
    name_words,
};
use super::corrections::Corrections;
use super::dates::{date_format, digits_format, read_date, timestamp_format};
use super::distribution::Distribution;
use super::lists::infer_lists;
use super::sample_table::{MOSTLY, SampleTable};
use crate::data::{date_part, is_constant, read_id, without_residue, words};
use crate::job::{DatePart, Format};

/// Whole numbers under a name with one of these count the rows, if no two are the same.
const ROW_WORDS: [&str; 8] = [
    "index", "idx", "row", "rownames", "no", "nr", "number", "unnamed",
];
/// The most spellings among numbers that are taken for missing values.
const MAX_MISSING_SPELLINGS: usize = 5;
/// A date can be mistyped in more ways, and little else looks like one.
const MAX_STRAY_DATES: usize = 100;
/// Two digits are read as 1970 to 2069, but those from here on are more often a year of birth.
const FIRST_UNCLEAR_YEAR: i32 = 2050;
/// Of a value, on average. Names and codes have fewer.
const MIN_WORDS_IN_PROSE: f64 = 2.5;
const MANY_VALUES: usize = 1000;
/// How many columns one message names.
const MAX_NAMED: usize = 12;

pub fn infer_columns(table: &mut SampleTable, flags: &Corrections) -> Result<Vec<TypedColumn>> {
    let mut forced_types = BTreeMap::new();
    for (field, name) in table.names.iter().enumerate() {
        forced_types.extend(match table.sample.format {
            Some(Format::Criteo) if name.starts_with('C') => Some((field, ForcedType::Category)),
            Some(Format::Criteo) if name.starts_with('I') => Some((field, ForcedType::Number)),
            Some(Format::Libsvm) if name == "qid" => Some((field, ForcedType::Skip)),
            Some(Format::Libsvm) if name == "features" => Some((field, ForcedType::Category)),
            _ => None,
        });
    }
    for (flag, names, forced) in [
        ("--number", &flags.number, ForcedType::Number),
        ("--category", &flags.category, ForcedType::Category),
        ("--text", &flags.text, ForcedType::Text),
        ("--skip", &flags.skip, ForcedType::Skip),
    ] {
        for name in names {
            forced_types.insert(table.find(name).context(flag)?, forced);
        }
    }
    let mut lists = infer_lists(table, &forced_types);
    let (mut columns, mut missing_in) = (Vec::new(), Vec::new());
    let mut skipped: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for (field, name) in table.names.iter().enumerate() {
        let profile = ColumnProfile {
            table,
            field,
            counts: table.counts(field),
            forced: forced_types.get(&field).copied(),
        };
        if profile.forced == Some(ForcedType::Skip) {
            continue;
        }
        let mut missing = BTreeSet::new();
        let decision = match name.as_str() {
            "" => Decision::Skip("no name"),
            _ if field == table.label => continue,
            // pandas calls an index so in Parquet, where a CSV file has no name.
            _ if name.starts_with("__index_level_") && profile.forced.is_none() => {
                Decision::Skip("no name")
            }
            _ => match lists.remove(&field) {
                Some(Some(decision)) => decision,
                Some(None) => continue,
                None => profile.decide(flags, &mut missing)?,
            },
        };
        let name = if name.is_empty() {
            format!("column {}", field + 1)
        } else {
            name.clone()
        };
        match decision {
            Decision::Use(kind) => {
                if matches!(kind, ColumnType::Category { .. }) {
                    missing.extend(table.usual_missing_in(field));
                }
                missing_in.push((field, missing));
                columns.push(TypedColumn { name, kind });
            }
            Decision::Skip(reason) => skipped.entry(reason).or_default().push(name),
        }
    }
    for (reason, names) in skipped {
        let (named, rest) = names.split_at(names.len().min(MAX_NAMED));
        let more = if rest.is_empty() { "" } else { " and more" };
        info!("left out ({reason}): {}{more}", named.join(", "));
    }
    ensure!(
        !columns.is_empty(),
        "no column is left to learn from; bring one back with --number or --category"
    );
    for (field, words) in missing_in {
        table.add_missing(field, words);
    }
    Ok(columns)
}

struct ColumnProfile<'a> {
    table: &'a SampleTable,
    field: usize,
    counts: BTreeMap<&'a str, usize>,
    forced: Option<ForcedType>,
}

impl ColumnProfile<'_> {
    fn name(&self) -> &str {
        &self.table.names[self.field]
    }

    fn rows(&self) -> usize {
        self.counts.values().sum()
    }

    /// Adds to `missing` the words that stand for a missing value in this column.
    fn decide(&self, flags: &Corrections, missing: &mut BTreeSet<String>) -> Result<Decision> {
        let (table, name) = (self.table, self.name());
        let has_missing = self.rows() < table.sample.rows.len();
        let mut odd = self.unreadable(|text| table.number(text).is_some());
        let are_ids = odd.is_empty() && self.counts.keys().all(|text| is_id(text));
        let category = Decision::Use(ColumnType::Category {
            distinct: self.counts.len(),
            are_ids,
        });
        match (self.counts.len(), self.forced) {
            (0, _) => return Ok(Decision::Skip("empty")),
            (_, Some(ForcedType::Category)) => return Ok(category),
            (_, Some(ForcedType::Text)) => return Ok(Decision::Use(ColumnType::Text)),
            (1, None) if !has_missing => return Ok(Decision::Skip("constant")),
            (1, None) => return Ok(category),
            _ => {}
        }
        odd.sort_by_key(|text| !has_digit(text));
        let are_numbers = self.mean_missing(&odd) || self.forced == Some(ForcedType::Number);
        let stamps = (are_numbers && self.forced.is_none())
            .then(|| {
                timestamp_format(table, self.field)
                    .or_else(|| digits_format(table, self.field, flags.date_format.as_deref()))
            })
            .flatten();
        if are_numbers && stamps.is_none() {
            let in_order = table.numbers(self.field);
            ensure!(
                odd.len() <= MAX_MISSING_SPELLINGS && !in_order.is_empty(),
                "--number {name}: {} is not a number",
                table.quote(self.field, odd[0])
            );
            let is_rising = in_order.is_sorted();
            let numbers = Distribution::new(in_order.into_iter().map(without_residue).collect());
            let is_id_like = self.forced.is_none() && self.holds_ids(&numbers);
            let is_constant = !is_id_like && is_constant(numbers.mean, numbers.deviation);
            if self.forced.is_none() && is_constant && !has_missing && odd.is_empty() {
                return Ok(Decision::Skip("constant"));
            }
            let is_time =
                flags.time.as_ref().and_then(|it| table.find(it).ok()) == Some(self.field);
            if self.forced.is_none() && !is_time && self.is_row_index(&numbers, is_rising) {
                return Ok(Decision::Skip("a row id; see --number"));
            }
            if !is_id_like || is_time {
                self.add_missing(&odd, "a number", missing);
                let distinct = self.counts.len();
                let may_be_ids = are_ids
                    && numbers.quantile(0.0) >= 0.0
                    && self.forced.is_none()
                    && distinct > MANY_VALUES
                    && 5 * self.rows() > 8 * distinct
                    && !self.are_amounts(&numbers);
                return Ok(Decision::Use(ColumnType::Numeric {
                    numbers,
                    may_be_ids,
                }));
            }
            if !self.is_mostly_unique() {
                info!("{name}: read as ids, not as a quantity; see --number");
            }
        } else if let Some(format) =
            stamps.map_or_else(|| self.date_format(flags), |it| Ok(Some(it.into())))?
        {
            let day = |text: &str| Some(date_part(read_date(text, &format)?, DatePart::Days));
            let odd = self.unreadable(|text| day(text).is_some());
            self.add_missing(&odd, "a date", missing);
            let is_late = |text: &&str| {
                read_date(text, &format).is_some_and(|it| it.year() >= FIRST_UNCLEAR_YEAR)
            };
            if format.contains("%y")
                && let Some(text) = table.values(self.field).find(is_late)
            {
                bail!(
                    "{name}: {} may be in either century; write the years with four digits, or leave the column out with --skip",
                    table.quote(self.field, text)
                );
            }
            let days = Distribution::new(table.values(self.field).filter_map(day).collect());
            match stamps {
                Some(_) if !format.starts_with("%s") => {
                    info!("{name}: dates of the form {format}; see --number")
                }
                Some(_) => info!("{name}: Unix timestamps, so dates; see --number"),
                None => info!("{name}: dates of the form {format}"),
            }
            return Ok(Decision::Use(ColumnType::Date { format, days }));
        } else if self.is_prose() {
            info!("{name}: free text, read as words and pairs of words; see --category and --skip");
            return Ok(Decision::Use(ColumnType::Text));
        } else if 2 * odd.len() <= self.counts.len() {
            let example = table.quote(self.field, odd[0]);
            warn!("{name}: read as text, since {example} is not a number; see --missing");
        }
        Ok(match self.is_mostly_unique() {
            true => Decision::Skip(
                "an id or a name, whose values seldom repeat; see --category and --text",
            ),
            false => category,
        })
    }

    fn unreadable(&self, is_read: impl Fn(&str) -> bool) -> Vec<&str> {
        self.counts
            .keys()
            .copied()
            .filter(|text| !is_read(text))
            .collect()
    }

    /// A few rows, or a word or two among many different numbers, as in `unknown`.
    fn mean_missing(&self, odd: &[&str]) -> bool {
        let odd_rows: usize = odd.iter().map(|text| self.counts[text]).sum();
        let are_few_rows = odd_rows as f64 <= (1.0 - MOSTLY) * self.rows() as f64;
        let are_few_words = self.counts.len() > 5 * odd.len() && !odd.iter().any(|t| has_digit(t));
        let has_digits = odd.iter().any(|text| has_digit(text));
        let are_typos = are_few_rows && (!has_digits || self.counts.len() > 10 * odd.len());
        odd.len() <= MAX_MISSING_SPELLINGS && (are_typos || are_few_words)
    }

    fn add_missing(&self, odd: &[&str], what: &str, missing: &mut BTreeSet<String>) {
        missing.extend(odd.iter().map(|text| text.to_string()));
        for text in odd.iter().take(MAX_MISSING_SPELLINGS) {
            let (name, value) = (self.name(), self.table.quote(self.field, text));
            warn!("{name}: {value} is not {what}, so it counts as missing");
        }
    }

    /// In a sample of a large table, even a few repeats mean many.
    fn is_mostly_unique(&self) -> bool {
        let share = if self.table.sample.is_whole {
            0.5
        } else {
            0.9999
        };
        self.counts.len() > 10 && self.counts.len() as f64 > share * self.rows() as f64
    }

    /// Several words to a value, and values too rare to be learnt one by one.
    fn is_prose(&self) -> bool {
        let words_in = |piece: &str| match piece.is_ascii() {
            true => usize::from(!has_digit(piece) && piece.contains(char::is_alphabetic)),
            false => words::word_ids(piece).len(),
        };
        let (pieces, distinct) = (
            self.counts.keys().flat_map(|it| it.split_whitespace()),
            self.counts.len(),
        );
        (distinct > MANY_VALUES || 5 * distinct > self.rows().max(50))
            && pieces.map(words_in).sum::<usize>() as f64 >= MIN_WORDS_IN_PROSE * distinct as f64
    }

    fn is_row_index(&self, numbers: &Distribution, is_rising: bool) -> bool {
        let span = numbers.quantile(1.0) - numbers.quantile(0.0) + 1.0;
        let rows = self.table.sample.total_rows as f64;
        let counts_up = (span - rows).abs() <= 0.05 * rows || (is_rising && span <= 2.0 * rows);
        let is_named = name_words(self.name())
            .iter()
            .any(|word| ROW_WORDS.contains(&word.as_str()))
            && !is_named_like_counts(self.name());
        numbers.are_whole() && numbers.distinct() == self.rows() && (counts_up || is_named)
    }

    /// Named like ids, padded with zeros, or long, scattered and repeated, as no measure would be.
    fn holds_ids(&self, numbers: &Distribution) -> bool {
        let is_named = is_named_like_ids(self.name());
        let is_padded =
            |text: &&str| matches!(text.as_bytes(), [b'0', b'0'..=b'9', _, ..]) && is_id(text);
        let (low, high) = (numbers.quantile(0.0), numbers.quantile(1.0));
        let distinct = self.counts.len();
        let are_scattered = low >= 1e4
            && high - low > 100.0 * distinct as f64
            && !self.are_amounts(numbers)
            && self.rows() >= 5 * distinct;
        numbers.are_whole() && (is_named || are_scattered || self.counts.keys().any(is_padded))
    }

    /// Mostly round, as prices are, or with the name or the long tail of a count.
    fn are_amounts(&self, numbers: &Distribution) -> bool {
        let round = self.counts.keys().filter(|text| text.ends_with(['0', '9']));
        2 * round.count() > self.counts.len()
            || numbers.has_long_tail()
            || is_named_like_counts(self.name())
    }

    fn date_format(&self, flags: &Corrections) -> Result<Option<String>> {
        let values = Vec::from_iter(self.counts.keys().copied());
        let Some(format) = date_format(
            self.table,
            self.field,
            &values,
            flags.date_format.as_deref(),
        )?
        else {
            return Ok(None);
        };
        let odd = self.unreadable(|text| read_date(text, format).is_some());
        let odd_rows: usize = odd.iter().map(|text| self.counts[text]).sum();
        let are_few =
            odd.len() <= MAX_STRAY_DATES && odd_rows as f64 <= (1.0 - MOSTLY) * self.rows() as f64;
        Ok((are_few || self.mean_missing(&odd)).then(|| format.into()))
    }
}

fn has_digit(text: &str) -> bool {
    text.contains(|c: char| c.is_numeric())
}

fn is_id(text: &str) -> bool {
    read_id(text.as_bytes()).is_some()
}
