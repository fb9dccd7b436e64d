//! Decides whether a column holds dates, in which form, and in which zone.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use chrono::{Datelike, FixedOffset, NaiveDateTime, TimeDelta};
use chrono_tz::{TZ_VARIANTS, Tz};

use super::column_types::{
    ColumnType, TypedColumn, is_named_like_counts, is_named_like_ids, is_named_like_money,
    is_named_like_times,
};
use super::distribution::Distribution;
use super::sample_table::{MOSTLY, SampleTable};
use crate::data::{DATE_FORMATS, TIMESTAMP_FORMATS, read_clock, read_offset, read_other_form};
use crate::job::Zone;

/// Many zones share their rules. These are the names that people know them by.
const WELL_KNOWN_ZONES: [Tz; 8] = [
    Tz::America__New_York,
    Tz::America__Chicago,
    Tz::America__Denver,
    Tz::America__Los_Angeles,
    Tz::Europe__London,
    Tz::Europe__Berlin,
    Tz::Europe__Helsinki,
    Tz::Australia__Sydney,
];

/// Only the first is guessed.
const DIGIT_FORMATS: [&str; 6] = ["%Y%m%d", "%d%m%Y", "%m%d%Y", "%y%m%d", "%d%m%y", "%m%d%y"];

/// The time as written.
pub fn read_date(text: &str, format: &str) -> Option<NaiveDateTime> {
    let own = read_clock(text, format).map(|(clock, _)| clock);
    own.or_else(|| Some(read_other_form(text, format)?.clock))
}

/// The form that most of the different values have, if over half have one.
pub fn date_format<'a>(
    table: &SampleTable,
    field: usize,
    values: &[&str],
    asked_for: Option<&'a str>,
) -> Result<Option<&'a str>> {
    let fitting = |format| {
        let has_it = |text: &&&str| read_clock(text, format).is_some();
        Some(values.iter().filter(has_it).count()).filter(|count| 2 * count > values.len())
    };
    if asked_for.and_then(fitting).is_some() {
        return Ok(asked_for);
    }
    let counts = DATE_FORMATS.map(fitting);
    let most = counts.into_iter().flatten().max();
    let formats = DATE_FORMATS.into_iter().zip(counts);
    let mut best = formats.filter(|(_, count)| most.is_some() && *count == most);
    match (best.next(), best.next()) {
        (Some((first, _)), Some((second, _))) => bail!(
            "{}: the dates, such as {}, may start with the day or the month; add --date_format {first} or --date_format {second}",
            table.names[field],
            table.quote(field, values[0])
        ),
        (first, _) => Ok(first.map(|(format, _)| format)),
    }
}

/// Of numbers that spell a day, as 20310125 does. Hardly any other column has only such numbers.
pub fn digits_format<'a>(
    table: &SampleTable,
    field: usize,
    asked_for: Option<&'a str>,
) -> Option<&'a str> {
    let values = table.counts(field);
    let fits = |format: &&str| {
        let width = NaiveDateTime::default().format(format).to_string().len();
        let clocks = (values.keys().filter(|text| text.len() == width))
            .filter_map(|text| read_clock(text, format));
        let days = clocks.filter(|(clock, _)| (1900..2100).contains(&clock.year()));
        days.count() as f64 >= MOSTLY * values.len() as f64
    };
    let asked_for = asked_for.filter(|format| DIGIT_FORMATS.contains(format));
    let name = &table.names[field];
    let is_likely = is_named_like_times(name) || (values.len() > 10 && !is_named_like_ids(name));
    (asked_for
        .into_iter()
        .chain(is_likely.then_some(DIGIT_FORMATS[0])))
    .find(fits)
}

/// Nearly all fall between 1990 and 2040. Without a telling name, they also spread over a day.
pub fn timestamp_format(table: &SampleTable, field: usize) -> Option<&'static str> {
    // No program writes a timestamp with a unit or with thousands marks.
    let plain = table
        .values(field)
        .filter_map(|text| text.parse::<f64>().ok());
    let (name, numbers) = (
        &table.names[field],
        Distribution::new(plain.filter(|it| it.is_finite()).collect()),
    );
    let is_possible = numbers.sorted.len() >= table.numbers(field).len().max(1)
        && !(is_named_like_ids(name) || is_named_like_counts(name) || is_named_like_money(name));
    let [first, last] = is_possible.then(|| [0.02, 0.98].map(|share| numbers.quantile(share)))?;
    let fits = |&(_, units): &(&str, f64)| match is_named_like_times(name) {
        true => first / units > 6.3e8 && last / units < 2.21e9,
        false => first / units > 1e9 && last / units < 2e9 && (last - first) / units > 86_400.0,
    };
    TIMESTAMP_FORMATS.into_iter().find(fits).map(|it| it.0)
}

/// A zone that has every offset that the times have, or else their commonest offset. `None` for UTC.
pub fn zone(table: &SampleTable, columns: &[TypedColumn]) -> Result<Option<Zone>> {
    let (mut instants, mut counts) = (BTreeSet::new(), BTreeMap::new());
    for TypedColumn { name, kind } in columns {
        let ColumnType::Date { format, .. } = kind else {
            continue;
        };
        // A timestamp says nothing of its zone.
        for text in table
            .values(table.find(name)?)
            .filter(|_| !format.starts_with("%s"))
        {
            if let Some((clock, zone)) = read_clock(text, format)
                && let Some(offset) = read_offset(clock, zone)
                && let Some(utc) = clock.checked_sub_signed(TimeDelta::seconds(offset.into()))
            {
                instants.insert((utc, offset));
                *counts.entry(offset).or_insert(0) += 1;
            }
        }
    }
    let fits = |zone: &Zone| (instants.iter()).all(|&(utc, offset)| zone.offset_at(utc) == offset);
    let mut named = WELL_KNOWN_ZONES
        .into_iter()
        .chain(TZ_VARIANTS)
        .map(Zone::Named);
    let changing = (counts.len() > 1).then(|| named.find(fits)).flatten();
    let commonest = counts.into_iter().max_by_key(|&(_, count)| count);
    let offset = commonest
        .map(|(offset, _)| offset)
        .filter(|&offset| offset != 0);
    Ok(changing.or(offset.and_then(FixedOffset::east_opt).map(Zone::Fixed)))
}
