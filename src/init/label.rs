//! Decides the task from the label's values.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::column_types::{is_named_like_counts, is_named_like_ratings, name_words};
use super::corrections::ProblemType;
use super::distribution::Distribution;
use super::sample_table::{MOSTLY, SampleTable};
use crate::data::loose;
use crate::job::MAX_CLASSES;

/// Whole numbers are classes if there are this few.
const FEW_VALUES: usize = 10;
/// Up to this many are classes if they count from 0 or 1 and are about equally common.
const MAX_NUMBERED_CLASSES: usize = 100;
const CLASS_WORDS: [&str; 7] = [
    "class", "label", "category", "type", "digit", "cluster", "species",
];
const RARE_ROWS: usize = 5;

pub enum Label {
    /// Listed only if some class has several spellings.
    Classes(Option<Vec<String>>),
    Numeric(Distribution),
}

impl Label {
    pub fn spec(&self, table: &SampleTable) -> Value {
        let (kind, classes) = match self {
            Self::Classes(names) => ("class", names.as_ref()),
            Self::Numeric(_) => ("number", None),
        };
        json!({"column": table.names[table.label], "type": kind, "classes": classes})
    }

    /// Each class in its commonest spelling, with its rows. A quantity has none.
    pub fn class_rows(&self, table: &SampleTable) -> Vec<(String, u64)> {
        let class = |ways: Vec<(usize, &str)>| {
            let rows: usize = ways.iter().map(|way| way.0).sum();
            Some((ways.iter().max()?.1.to_owned(), rows as u64))
        };
        match self {
            Self::Classes(_) => spellings(table).into_values().filter_map(class).collect(),
            Self::Numeric(_) => Vec::new(),
        }
    }
}

pub fn infer(table: &mut SampleTable, task: Option<ProblemType>) -> Result<Label> {
    let field = table.label;
    table.drop_rows("without a label", |table, cells| {
        table.is_missing(field, &cells[field])
    });
    let (name, rows) = (table.names[field].clone(), table.sample.rows.len());
    ensure!(
        table.counts(field).len() >= 2,
        "the label {name:?} has fewer than two different values, so there is nothing to learn"
    );
    let numbers = Distribution::new(table.numbers(field));
    let is_numeric = numbers.sorted.len() as f64 >= MOSTLY * rows as f64;
    let guess = match is_numeric && !are_classes(&numbers, &name) {
        true => ProblemType::Regression,
        false => ProblemType::Classification,
    };
    if task.unwrap_or(guess) == ProblemType::Classification {
        let advice = if is_numeric && table.counts(field).len() > 2 {
            "; if they are ratings or other ordered values, add --task regression"
        } else {
            ""
        };
        return classes(table, task.is_some(), advice);
    }
    if let Some(text) = table
        .values(field)
        .find(|text| !is_numeric && table.number(text).is_none())
    {
        bail!(
            "a regression needs numbers, but the label has {}",
            table.quote(field, text)
        );
    }
    table.drop_rows("whose label is not a number", |table, cells| {
        table.number(&cells[field]).is_none()
    });
    let advice = if numbers.are_whole() {
        "; for classes, add --task classification"
    } else {
        ""
    };
    info!("{name}: the label, a quantity, so this is a regression{advice}");
    Ok(Label::Numeric(numbers))
}

fn are_classes(numbers: &Distribution, name: &str) -> bool {
    let runs: Vec<usize> = numbers
        .sorted
        .chunk_by(|a, b| a == b)
        .map(<[f64]>::len)
        .collect();
    let (rows, count) = (numbers.sorted.len(), runs.len());
    let (low, high) = (numbers.quantile(0.0), numbers.quantile(1.0));
    let are_numbered = (low == 0.0 || low == 1.0) && high - low < count as f64 && rows >= 5 * count;
    let are_even = runs.iter().all(|&run| 3 * run * count >= rows);
    let is_named = name_words(name)
        .iter()
        .any(|word| CLASS_WORDS.contains(&word.as_str()));
    let is_even_choice = are_even && count <= MAX_NUMBERED_CLASSES;
    let is_ordered = !is_named && (is_named_like_ratings(name) || is_named_like_counts(name));
    count <= 2
        || (numbers.are_whole()
            && !is_ordered
            && (count <= FEW_VALUES || (are_numbered && (is_named || is_even_choice))))
}

/// For each class, its spellings with their rows.
fn spellings(table: &SampleTable) -> BTreeMap<String, Vec<(usize, &str)>> {
    let mut spellings = BTreeMap::<_, Vec<_>>::new();
    for (text, rows) in table.counts(table.label) {
        spellings.entry(loose(text)).or_default().push((rows, text));
    }
    spellings
}

fn classes(table: &SampleTable, is_asked_for: bool, advice: &str) -> Result<Label> {
    let (name, spellings) = (&table.names[table.label], spellings(table));
    let count = spellings.len();
    let commonest = |ways: &Vec<(usize, &str)>| ways.iter().max().map(|way| way.1.to_owned());
    let names: Vec<String> = spellings.values().filter_map(commonest).collect();
    let word = names.iter().find(|text| table.number(text).is_none());
    ensure!(
        count <= MAX_CLASSES
            && (is_asked_for || count <= FEW_VALUES.max(table.sample.rows.len() / 2)),
        "the label {name:?} has {count} different values, such as {}: too many for classes, and not numbers; check --label",
        table.quote(table.label, word.unwrap_or(&names[0]))
    );
    info!("{name}: the label, with {count} classes{advice}");
    let rows_of = |ways: &Vec<(usize, &str)>| ways.iter().map(|way| way.0).sum::<usize>();
    let rare: Vec<_> = spellings
        .values()
        .filter(|ways| rows_of(ways) < RARE_ROWS)
        .collect();
    if let Some(first) = rare.first() {
        warn!(
            "{name}: {} class(es) have under {RARE_ROWS} rows and will hardly be learnt, such as {}",
            rare.len(),
            table.quote(table.label, first[0].1)
        );
    }
    let mixed = spellings.values().find(|ways| ways.len() > 1);
    if let Some(ways) = mixed {
        warn!(
            "{name}: {:?} and {:?} are taken for one class",
            ways[0].1, ways[1].1
        );
    }
    Ok(Label::Classes(mixed.map(|_| names)))
}
