//! The features for the columns, and which half of the model reads each.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::columns::{Column, Content};
use super::numbers::Numbers;
use super::print::{drop_nulls, rounded};

/// More quantities than this become one vector, to keep the job short.
const MAX_SEPARATE_NUMBERS: usize = 20;
const MAX_VOCABULARY: usize = 1000;
const MIN_ROWS_FOR_BUCKETS: u64 = 2000;
const BUCKETS: usize = 10;
/// A value that this many rows share, on average, can have a weight of its own.
const ROWS_PER_VALUE: u64 = 20;
const DAYS_A_YEAR: f64 = 365.0;

#[derive(Default)]
pub struct Features {
    pub specs: Vec<Value>,
    /// Those that only the linear half reads.
    pub wide_only: BTreeSet<String>,
    /// How many values the features give the model, counting a category as one.
    pub width: usize,
    taken: BTreeSet<String>,
}

pub fn choose(columns: &[Column], rows: u64) -> Features {
    let mut features = Features::default();
    features
        .taken
        .extend(columns.iter().map(|column| column.name.clone()));
    let is_quantity = |column: &&Column| matches!(column.content, Content::Quantity { .. });
    let are_joined = columns.iter().filter(is_quantity).count() > MAX_SEPARATE_NUMBERS;
    let (mut plain, mut long_tailed) = (Vec::new(), Vec::new());
    for Column { name, content } in columns {
        match content {
            Content::Quantity { numbers, .. } if are_joined => match numbers.has_long_tail() {
                true => long_tailed.push(name),
                false => plain.push(name),
            },
            Content::Quantity {
                numbers,
                has_gaps,
                may_be_ids,
            } => {
                features.add_quantity(name, numbers, *has_gaps, rows);
                if *may_be_ids {
                    features.add(name, "_as_id", json!({"type": "identity"}));
                    features.keep_last_wide();
                }
            }
            &Content::Category { distinct, are_ids } => {
                let kind = category_type(are_ids, distinct);
                features.add(name, "", json!({"type": kind}));
                if distinct as u64 * ROWS_PER_VALUE > rows && distinct > 32 {
                    features.keep_last_wide();
                }
            }
            Content::Date { format, days } => features.add_date(name, format, days),
            &Content::List {
                distinct,
                are_ids,
                separator,
                ref weights,
            } => {
                let kind = category_type(are_ids, distinct);
                features.add(
                    name,
                    "",
                    json!({"type": kind, "list": true, "separator": separator, "weights": weights}),
                );
            }
            &Content::Vector {
                length,
                separator,
                is_scaled,
            } => {
                features.width += length - 1;
                // A pixel that is nearly always dark would be blown up.
                let standardize = is_scaled.then_some(false);
                features.add(name, "", json!({"type": "numeric", "shape": [length], "separator": separator, "standardize": standardize}));
            }
        }
    }
    for (name, columns, log) in [
        ("numbers", plain, None),
        ("log_numbers", long_tailed, Some(true)),
    ] {
        if !columns.is_empty() {
            let name = features.free_name(name.into());
            features.width += columns.len() - 1;
            features.push(json!({"name": name, "type": "numeric", "log": log, "columns": columns}));
        }
    }
    features
}

fn category_type(are_ids: bool, distinct: usize) -> &'static str {
    match (are_ids, distinct) {
        (_, ..=MAX_VOCABULARY) => "vocabulary",
        (true, _) => "identity",
        (false, _) => "hashed",
    }
}

impl Features {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.specs.iter().filter_map(|spec| spec["name"].as_str())
    }

    fn add_quantity(&mut self, column: &str, numbers: &Numbers, has_gaps: bool, rows: u64) {
        self.add(column, "", json!({"type": "numeric"}));
        if numbers.has_long_tail() {
            self.keep_last_wide();
            self.add(column, "_log", json!({"type": "numeric", "log": true}));
        }
        // A missing number has no bucket, which tells it from an average one.
        let buckets = match rows {
            MIN_ROWS_FOR_BUCKETS.. if numbers.distinct() > 2 || has_gaps => BUCKETS,
            _ if has_gaps => 2,
            _ => return,
        };
        let boundaries = boundaries(numbers, buckets);
        self.add(
            column,
            "_bucket",
            json!({"type": "bucketized", "boundaries": boundaries}),
        );
        if !has_gaps {
            self.keep_last_wide();
        }
    }

    fn add_date(&mut self, column: &str, format: &str, days: &Numbers) {
        self.add(column, "", json!({"type": "numeric", "date": format}));
        let span = days.quantile(1.0) - days.quantile(0.0);
        let has_times = !days.are_whole();
        for (part, size, helps) in [
            ("month", 13, span > DAYS_A_YEAR / 2.0),
            ("weekday", 7, span > 14.0),
            ("hour", 24, has_times),
        ] {
            if helps {
                let keys = json!({"type": "identity", "date": format, "part": part, "size": size});
                self.add(column, &format!("_{part}"), keys);
            }
        }
    }

    fn add(&mut self, column: &str, suffix: &str, keys: Value) {
        let name = match (column, suffix) {
            // The model's last layer has this name.
            ("output", "") => self.free_name(column.into()),
            (_, "") => column.to_owned(),
            _ => self.free_name(format!("{column}{suffix}")),
        };
        let own_column = (name != column).then_some(column);
        let mut spec = json!({"name": name, "type": null, "column": own_column});
        for (key, value) in keys.as_object().into_iter().flatten() {
            spec[key] = value.clone();
        }
        self.push(spec);
    }

    fn push(&mut self, mut spec: Value) {
        drop_nulls(&mut spec);
        self.width += 1;
        self.specs.push(spec);
    }

    fn keep_last_wide(&mut self) {
        let last = self.specs.last().and_then(|spec| spec["name"].as_str());
        self.wide_only.extend(last.map(str::to_owned));
    }

    fn free_name(&mut self, mut name: String) -> String {
        while !self.taken.insert(name.clone()) {
            name.push('_');
        }
        name
    }
}

/// Quantiles of the values above the least, so that a column of mostly zeros still gets them all.
fn boundaries(numbers: &Numbers, buckets: usize) -> Vec<Value> {
    let all = &numbers.sorted;
    let above = &all[all.partition_point(|&x| x <= all[0]).min(all.len() - 1)..];
    let is_least_common = (all.len() - above.len()) * buckets > all.len();
    let cuts = usize::from(!is_least_common)..buckets;
    let spread = above[above.len() * 3 / 4] - above[above.len() / 4];
    let step = if spread > 0.0 {
        spread
    } else {
        numbers.deviation
    } / 10.0;
    let edge = |cut: usize| {
        let exact = above[above.len() * cut / buckets];
        let short = rounded(exact, step);
        match short.as_f64() {
            Some(number) if number > all[0] => short,
            _ => rounded(above[0], 0.0),
        }
    };
    let mut edges: Vec<_> = cuts.map(edge).collect();
    edges.sort_by(|a, b| {
        a.as_f64()
            .partial_cmp(&b.as_f64())
            .expect("JSON has no NaN")
    });
    edges.dedup();
    edges
}
