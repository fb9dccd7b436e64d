//! Finds a job's columns in a table's layout, and the decimal mark of its numbers.

use std::collections::BTreeSet;
use std::path::Path;

use encoding_rs::UTF_8;

use super::layout::{Hints, Layout};
use super::parser::Labels;
use super::value::{NameIndex, show, unambiguous_mark};
use crate::data::source::{DataFile, Decoding};
use crate::job::{DataSpec, DecimalMark, Format, Job, LabelType, TextEncoding};

/// The columns that the features read.
fn feature_columns(job: &Job) -> BTreeSet<&String> {
    job.features.iter().flat_map(|f| f.all_columns()).collect()
}

pub fn hints(job: &Job, data: &DataSpec, file: &DataFile, labels: Labels) -> Hints {
    Hints {
        names: feature_columns(job).into_iter().cloned().collect(),
        has_header: Some(data.columns.is_none()),
        widths: headerless(data, labels).iter().map(Vec::len).collect(),
        format: data.format,
        decoding: match (data.encoding, file.encoding) {
            (Some(stated), _) => Decoding::Stated(stated),
            _ if data.reads_as_text() => Decoding::Stated(TextEncoding(UTF_8)),
            (None, surveyed) => surveyed.map_or(Decoding::Guess, Decoding::Utf8Or),
        },
        delimiter: data.delimiter,
        separators: job.features.iter().filter_map(|f| f.separator).collect(),
        keeps_sparse_rows: matches!(labels, Labels::Ignored) || data.reads_as_text(),
        comment: data.comment,
        ignores_quotes: !data.quotes,
        drops_percent_signs: data.units.iter().any(|unit| unit == "%"),
    }
}

/// The columns that a file without a header may have, the longest list first.
fn headerless(data: &DataSpec, labels: Labels) -> Vec<Vec<String>> {
    let Some(all) = &data.columns else {
        return Vec::new();
    };
    let mut lists = vec![all.clone()];
    if matches!(labels, Labels::Ignored) {
        let is_label = |name: &String| data.labels().any(|label| label.column == *name);
        let mut rest = Vec::from_iter(all.iter().filter(|name| !is_label(name)).cloned());
        lists.push(rest.clone());
        rest.retain(|name| Some(name) != data.weight.as_ref());
        lists.push(rest);
    }
    lists
}

/// The names of the file's fields.
pub fn columns(
    job: &Job,
    data: &DataSpec,
    layout: &Layout,
    path: &Path,
    labels: Labels,
) -> Vec<String> {
    let shown = path.display();
    if let Some(title) = layout.titles.first() {
        let (count, text) = (layout.titles.len(), show(title.cells.concat().as_bytes()));
        tracing::warn!("{shown}: passing over {count} title row(s) above the table, from {text}");
    }
    let Some(mut names) = layout.names.clone().filter(|names| !names.is_empty()) else {
        let lists = headerless(data, labels);
        let fitting = lists.iter().find(|list| list.len() == layout.width);
        // An empty file, such as an unused partition, lacks no column.
        return (fitting.or(lists.first()).cloned()).unwrap_or_else(|| every_column(job, data));
    };
    let (known, wanted) = (NameIndex::new(&names), feature_columns(job));
    for name in &wanted {
        let twin = format!("{name}.1");
        if known.has(&twin) && !wanted.contains(&twin) {
            tracing::warn!(
                "{shown}: the first column {name:?} is read, and not the second, {twin:?}"
            );
        }
    }
    if matches!(layout.format, Some(Format::Jsonl | Format::Tfrecord)) {
        // Writers leave out keys without a value, so a few may be absent from the first rows.
        let letters = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
        let is_respelled = |name: &str| {
            (names.iter()).any(|own| letters(own) == letters(name) && !wanted.contains(&own))
        };
        let absent = Vec::from_iter(
            wanted
                .iter()
                .filter(|name| !known.has(name) && !is_respelled(name)),
        );
        if !absent.is_empty() && absent.len() < wanted.len() {
            tracing::warn!("{shown}: the first rows lack the keys {absent:?}, read as missing");
            names.extend(absent.into_iter().map(|name| name.to_string()));
        }
    }
    names
}

pub fn every_column(job: &Job, data: &DataSpec) -> Vec<String> {
    let mut columns = feature_columns(job);
    columns.extend(data.labels().map(|label| &label.column));
    columns.extend(data.weight.iter().chain(&data.group));
    columns.into_iter().cloned().collect()
}

/// The mark that the first rows' numbers prove, or else the job's.
pub fn decimal_mark(
    job: &Job,
    data: &DataSpec,
    file: &DataFile,
    layout: &Layout,
    columns: &[String],
) -> DecimalMark {
    let features = job.features.iter().filter(|f| f.reads_numbers());
    let label = data
        .label
        .iter()
        .filter(|label| label.kind == LabelType::Number);
    let numeric = features
        .flat_map(|f| f.sources())
        .chain(label.map(|label| &label.column))
        .chain(&data.weight);
    let names = NameIndex::new(columns);
    let fields = Vec::from_iter(numeric.filter_map(|name| names.find(name.as_bytes())));
    let cells = (layout.rows.iter())
        .flat_map(|row| fields.iter().filter_map(|&at| row.cells.get(at as usize)));
    let marked = Vec::from_iter(cells.filter(|cell| cell.contains(['.', ','])));
    let proofs = Vec::from_iter(marked.iter().filter_map(|cell| unambiguous_mark(cell)));
    // Between commas, a quoted `1,5` may be a list.
    let is_between_commas = layout.delimiter == Some(',');
    let proved =
        (proofs.first().copied()).filter(|&mark| mark == DecimalMark::Point || !is_between_commas);
    match data.decimal {
        None => proved.unwrap_or_default(),
        Some(stated) if data.reads_as_text() || proofs.contains(&stated) => stated,
        // The job speaks of its own files, and a decimal comma would be quoted in this one.
        Some(_)
            if file.may_have_points
                && is_between_commas
                && !marked.iter().any(|cell| cell.contains(',')) =>
        {
            DecimalMark::Point
        }
        // A stray cell must not change what all the others mean.
        Some(stated) => proved
            .filter(|_| 2 * proofs.len() >= marked.len())
            .unwrap_or(stated),
    }
}
