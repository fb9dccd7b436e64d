//! The features for the columns, and which half of the model reads each.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::column_types::{ColumnType, TypedColumn};
use super::distribution::Distribution;
use super::print::{drop_nulls, rounded};

/// More quantities than this become one vector, to keep the job short.
const MAX_SEPARATE_NUMBERS: usize = 100;
const MAX_VOCABULARY: usize = 1000;
const ROWS_PER_PIECE: u64 = 100;
const MIN_PIECES: usize = 8;
const MAX_PIECES: usize = 100;
/// An outlier is further than this many times the spread of the middle values from them.
const OUTLIER_SPREADS: f64 = 5.0;
/// Unless one row in so many has it, and at least a few do: it is then a code, such as 999 for "never".
const ROWS_PER_CODE: usize = 100;
const LEAST_CODE_ROWS: usize = 5;
/// In deviations, for the numbers of a vector.
const CLIP: u32 = 6;
/// A value that this many rows share, on average, can have a weight of its own.
const ROWS_PER_VALUE: u64 = 20;
const DAYS_A_YEAR: f64 = 365.0;

#[derive(Default)]
pub struct Features {
    specs: Vec<Value>,
    /// Those that only the linear half reads.
    pub wide_only: BTreeSet<String>,
    /// How many values the features give the model, counting a category as one.
    pub width: usize,
    taken: BTreeSet<String>,
    /// For each feature that tells the time: how much of it the latest rows span, if those are held out.
    held_out_spans: BTreeMap<String, f64>,
}

/// `latest` is the column by which the latest rows are held out, and their share. It gets a feature of
/// its own, by its name.
pub fn choose(columns: &[TypedColumn], rows: u64, latest: Option<(&str, f64)>) -> Features {
    let (mut features, time) = (Features::default(), latest.map(|(name, _)| name));
    features
        .taken
        .extend(columns.iter().map(|column| column.name.clone()));
    let is_numeric = |column: &&TypedColumn| matches!(column.kind, ColumnType::Numeric { .. });
    let are_joined = columns.iter().filter(is_numeric).count() > MAX_SEPARATE_NUMBERS;
    let (mut plain, mut long_tailed) = (Vec::new(), Vec::new());
    for TypedColumn { name, kind } in columns {
        let times = match kind {
            ColumnType::Date { days, .. } => Some(days),
            ColumnType::Numeric { numbers, .. } if time == Some(name) => Some(numbers),
            _ => None,
        };
        if let Some((times, (_, share))) = times.zip(latest) {
            let span = times.quantile(1.0) - times.quantile(1.0 - share);
            features.held_out_spans.insert(name.clone(), span);
        }
        match kind {
            ColumnType::Numeric { numbers, .. } if are_joined && time != Some(name) => {
                match numbers.has_long_tail() {
                    true => long_tailed.push(name),
                    false => plain.push(name),
                }
            }
            ColumnType::Numeric {
                numbers,
                may_be_ids,
            } => {
                features.add(
                    name,
                    "",
                    json!({"type": "numeric", "boundaries": boundaries(numbers, rows)}),
                );
                if *may_be_ids {
                    features.add(name, "_as_id", json!({"type": "identity"}));
                    features.keep_last_wide();
                }
            }
            &ColumnType::Category { distinct, are_ids } => {
                let kind = category_type(are_ids, distinct);
                features.add(name, "", json!({"type": kind}));
                if distinct as u64 * ROWS_PER_VALUE > rows && distinct > 32 {
                    features.keep_last_wide();
                }
            }
            ColumnType::Date { format, days } => features.add_date(name, format, days, rows),
            ColumnType::Text => {
                features.add(name, "", json!({"type": "text"}));
                features.keep_last_wide();
            }
            &ColumnType::List {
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
            &ColumnType::Vector {
                length,
                separator,
                is_scaled,
            } => {
                features.width += length - 1;
                // A pixel that is nearly always dark would be blown up.
                let standardize = is_scaled.then_some(false);
                features.add(name, "", json!({"type": "numeric", "shape": [length], "separator": separator, "standardize": standardize, "clip": CLIP}));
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
            features.push(json!({"name": name, "type": "numeric", "log": log, "clip": CLIP, "columns": columns}));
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
    pub fn names(&self, is_wanted: fn(&Value) -> bool) -> impl Iterator<Item = &str> {
        let wanted = self.specs.iter().filter(move |spec| is_wanted(spec));
        wanted.filter_map(|spec| spec["name"].as_str())
    }

    /// The specs, with no number in more pieces than this.
    pub fn with_pieces(&self, most: usize) -> Vec<Value> {
        let mut specs = self.specs.clone();
        for spec in &mut specs {
            let span = spec["name"]
                .as_str()
                .and_then(|name| self.held_out_spans.get(name));
            let Some(edges) = spec.get_mut("boundaries").and_then(Value::as_array_mut) else {
                continue;
            };
            let (all, kept) = (edges.len() - 1, most.min(edges.len() - 1));
            *edges = (0..=kept)
                .map(|cut| edges[all * cut / kept].clone())
                .collect();
            // The model is scored on how a trend runs on to the end of its piece. The one that ships
            // must run on as far, or that score would flatter it.
            if let (Some(span), [.., start, end]) = (span, &mut edges[..])
                && let Some((from, to)) = start.as_f64().zip(end.as_f64())
            {
                *end = rounded(to + span.min(to - from), (to - from) / 100.0);
            }
        }
        specs
    }

    fn add_date(&mut self, column: &str, format: &str, days: &Distribution, rows: u64) {
        self.add(
            column,
            "",
            json!({"type": "numeric", "date": format, "boundaries": boundaries(days, rows)}),
        );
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

/// About as many rows fall into each piece. Outliers lie beyond the ends, and so count as those.
fn boundaries(numbers: &Distribution, rows: u64) -> Vec<Value> {
    let pieces = ((rows / ROWS_PER_PIECE) as usize).clamp(MIN_PIECES, MAX_PIECES);
    let runs = Vec::from_iter(numbers.sorted.chunk_by(|a, b| a == b));
    let [low, high] = [runs.len() / 20, runs.len() - 1 - runs.len() / 20].map(|at| runs[at][0]);
    let reach = OUTLIER_SPREADS * (high - low);
    // A column of mostly zeros must still get all its pieces.
    let most = numbers.sorted.len().div_ceil(pieces);
    let kept = runs.iter().flat_map(|run| run.iter().take(most));
    let is_near = |number: &f64| (low - reach..=high + reach).contains(number);
    let kept = Vec::from_iter(kept.filter(|it| is_near(it)));
    let mut edges = Vec::from_iter((0..=pieces).map(|cut| *kept[(kept.len() - 1) * cut / pieces]));
    let common = (numbers.sorted.len() / ROWS_PER_CODE).max(LEAST_CODE_ROWS);
    let codes = runs
        .iter()
        .filter(|run| run.len() >= common && !is_near(&run[0]));
    edges.extend(codes.map(|run| run[0]));
    edges.sort_by(f64::total_cmp);
    edges.dedup();
    if let [only] = edges[..] {
        edges.push(only + only.abs().max(1.0));
    }
    let short = |(at, &edge): (usize, &f64)| {
        let near = &edges[at.saturating_sub(1)..edges.len().min(at + 2)];
        let gap = near
            .windows(2)
            .map(|it| it[1] - it[0])
            .fold(f64::MAX, f64::min);
        rounded(edge, if edge.fract() == 0.0 { 0.0 } else { gap / 10.0 })
    };
    edges.iter().enumerate().map(short).collect()
}
