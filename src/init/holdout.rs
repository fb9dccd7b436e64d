//! Which rows a job holds out: random ones, or the latest.

use anyhow::{Context, Result, bail};
use chrono::{DateTime, TimeDelta};
use serde_json::{Value, json};
use tracing::info;

use super::column_types::{ColumnType, TypedColumn};
use super::dates::read_date;
use super::print::rounded;
use super::sample_table::SampleTable;
use crate::data::{date_part, read_clock, read_offset};
use crate::job::{DatePart, Zone};

/// Fewer rows leave none to spare.
const MIN_ROWS: u64 = 20;
/// Dates order the rows if this share of their changes goes one way.
const ORDERED_SHARE: f64 = 0.95;
const MIN_CHANGES: usize = 10;

pub fn share(rows: u64) -> Option<f64> {
    match rows {
        ..MIN_ROWS => None,
        MIN_ROWS..1_000_000 => Some(0.1),
        _ => Some(0.01),
    }
}

/// The job's `data.holdout_from`, by the column that `--time` names or else by the first that orders
/// the rows, and after it earlier ones for the trials. Empty for a random holdout.
pub fn latest(
    table: &SampleTable,
    columns: &[TypedColumn],
    time: Option<&str>,
    share: f64,
    zone: Zone,
) -> Result<Vec<Value>> {
    let column = match time.map(|name| (name, table.find(name))) {
        None => columns.iter().find(|column| orders_rows(table, column)),
        Some(("none", Err(_))) => None,
        Some((name, field)) => {
            let own = &table.names[field.context("--time")?];
            let column = columns.iter().find(|column| column.name == *own);
            Some(column.with_context(|| {
                format!("--time {name}: that column is the label or is left out; name another")
            })?)
        }
    };
    let Some(TypedColumn { name, kind }) = column else {
        return Ok(Vec::new());
    };
    let (ColumnType::Date { days: times, .. } | ColumnType::Numeric { numbers: times, .. }) = kind
    else {
        bail!("--time {name}: it holds neither dates nor numbers; see --date_format and --number")
    };
    let second = times.sorted.iter().find(|&&time| time > times.sorted[0]);
    let second = second
        .with_context(|| format!("--time {name}: all rows have one time; name another column"))?;
    let from = |share: f64| {
        let first = times.quantile(1.0 - share).max(*second);
        let value = match kind {
            ColumnType::Date { format, .. } => {
                let seconds = (first * 86_400.0).round() as i64;
                let shift = shift_into(zone, table, name, format).unwrap_or(0);
                let instant = DateTime::from_timestamp(seconds + i64::from(shift), 0);
                let clock = instant.unwrap_or_default().naive_utc().to_string();
                json!(clock.trim_end_matches(" 00:00:00"))
            }
            _ => rounded(first, 0.0),
        };
        json!({"feature": name, "value": value})
    };
    let own = from(share);
    let mut cuts = vec![own.clone()];
    cuts.extend(
        [0.35, 0.25, 0.45]
            .map(from)
            .into_iter()
            .filter(|cut| *cut != own),
    );
    info!(
        "{name}: the latest rows, from {} on, are held out, and trained on once they are scored; for random rows, add --time none",
        cuts[0]["value"]
    );
    Ok(cuts)
}

/// The seconds from a column's times as they are written to those in the job's zone.
fn shift_into(zone: Zone, table: &SampleTable, column: &str, format: &str) -> Option<i32> {
    let mut texts = table.values(table.find(column).ok()?);
    let (clock, rest) = texts.find_map(|text| read_clock(text, format))?;
    let own = read_offset(clock, rest)?;
    Some(zone.offset_at(clock.checked_sub_signed(TimeDelta::seconds(own.into()))?) - own)
}

fn orders_rows(table: &SampleTable, column: &TypedColumn) -> bool {
    let (ColumnType::Date { format, .. }, Ok(field)) = (&column.kind, table.find(&column.name))
    else {
        return false;
    };
    let mut dates = Vec::from_iter(
        table
            .values(field)
            .filter_map(|text| Some(date_part(read_date(text, format)?, DatePart::Days))),
    );
    dates.dedup();
    let rises = dates.windows(2).filter(|pair| pair[0] < pair[1]).count();
    let changes = dates.len().saturating_sub(1);
    changes >= MIN_CHANGES && rises.max(changes - rises) as f64 >= ORDERED_SHARE * changes as f64
}
