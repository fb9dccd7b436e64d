//! Decides the task from the label's values.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::Task;
use super::columns::name_words;
use super::numbers::Numbers;
use super::table::{MOSTLY, Table};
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
    Quantity(Numbers),
}

impl Label {
    pub fn spec(&self, table: &Table) -> Value {
        let (kind, classes) = match self {
            Self::Classes(names) => ("class", names.as_ref()),
            Self::Quantity(_) => ("number", None),
        };
        json!({"column": table.names[table.label], "type": kind, "classes": classes})
    }
}

pub fn judge(table: &mut Table, task: Option<Task>) -> Result<Label> {
    let field = table.label;
    table.drop_rows("without a label", |table, cells| {
        table.is_missing(&cells[field])
    });
    let (name, rows) = (table.names[field].clone(), table.sample.rows.len());
    ensure!(
        table.counts(field).len() >= 2,
        "the label {name:?} has fewer than two different values, so there is nothing to learn"
    );
    let numbers = Numbers::new(
        table
            .values(field)
            .filter_map(|text| table.number(text))
            .collect(),
    );
    let is_numeric = numbers.sorted.len() as f64 >= MOSTLY * rows as f64;
    let guess = match is_numeric && !are_classes(&numbers, &name) {
        true => Task::Regression,
        false => Task::Classification,
    };
    if task.unwrap_or(guess) == Task::Classification {
        let cure = if is_numeric {
            "; for a quantity, add --task regression"
        } else {
            ""
        };
        return classes(table, task.is_some(), cure);
    }
    if let Some(text) = table
        .values(field)
        .find(|text| !is_numeric && table.number(text).is_none())
    {
        bail!(
            "a regression needs numbers, but the label has {}",
            table.cite(field, text)
        );
    }
    table.drop_rows("whose label is not a number", |table, cells| {
        table.number(&cells[field]).is_none()
    });
    let cure = if numbers.are_whole() {
        "; for classes, add --task classification"
    } else {
        ""
    };
    info!("{name}: the label, a quantity, so this is a regression{cure}");
    Ok(Label::Quantity(numbers))
}

fn are_classes(numbers: &Numbers, name: &str) -> bool {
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
    count <= 2
        || (numbers.are_whole()
            && (count <= FEW_VALUES || (are_numbered && (is_named || is_even_choice))))
}

fn classes(table: &Table, is_asked_for: bool, cure: &str) -> Result<Label> {
    let (name, counts) = (&table.names[table.label], table.counts(table.label));
    let mut spellings: BTreeMap<String, Vec<(usize, &str)>> = BTreeMap::new();
    for (text, &rows) in &counts {
        spellings.entry(loose(text)).or_default().push((rows, text));
    }
    let count = spellings.len();
    let commonest = |ways: &Vec<(usize, &str)>| ways.iter().max().map(|way| way.1.to_owned());
    let names: Vec<String> = spellings.values().filter_map(commonest).collect();
    ensure!(
        count <= MAX_CLASSES
            && (is_asked_for || count <= FEW_VALUES.max(table.sample.rows.len() / 2)),
        "the label {name:?} has {count} different values, such as {}: too many for classes, and not numbers; check --label",
        table.cite(
            table.label,
            names
                .iter()
                .find(|text| table.number(text).is_none())
                .unwrap_or(&names[0])
        )
    );
    match &names[..] {
        [negative, positive] => {
            info!("{name}: the label, with the classes {negative:?} and {positive:?}")
        }
        _ => info!("{name}: the label, with {count} classes{cure}"),
    }
    let rows_of = |ways: &Vec<(usize, &str)>| ways.iter().map(|way| way.0).sum::<usize>();
    let rare: Vec<_> = spellings
        .values()
        .filter(|ways| rows_of(ways) < RARE_ROWS)
        .collect();
    if let Some(first) = rare.first() {
        warn!(
            "{name}: {} class(es) have under {RARE_ROWS} rows and will hardly be learnt, such as {}",
            rare.len(),
            table.cite(table.label, first[0].1)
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
