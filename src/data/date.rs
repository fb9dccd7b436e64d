//! Dates, turned into the number that a feature asks for.

use chrono::{Datelike, NaiveDate, NaiveTime, Timelike};

use crate::job::DatePart;

const TIME_FORMATS: [&str; 4] = ["%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];
/// An earlier year is a day or a month read in the wrong place.
const FIRST_YEAR: i32 = 1000;
const SECONDS_A_DAY: f64 = 86_400.0;

/// `format` is strftime's, for the day. A time may follow, whose zone is ignored.
pub fn read_date(text: &str, format: &str, part: DatePart) -> Option<f64> {
    let (date, rest) = NaiveDate::parse_and_remainder(text, format).ok()?;
    let time = match rest {
        "" => NaiveTime::MIN,
        _ => read_time(rest.strip_prefix(['T', ' ', ','])?.trim_start())?,
    };
    let day_share = f64::from(time.num_seconds_from_midnight()) / SECONDS_A_DAY;
    (date.year() >= FIRST_YEAR).then(|| match part {
        DatePart::Days => (date - NaiveDate::default()).num_days() as f64 + day_share,
        DatePart::Month => date.month().into(),
        DatePart::Weekday => date.weekday().num_days_from_monday().into(),
        DatePart::Hour => time.hour().into(),
    })
}

fn read_time(text: &str) -> Option<NaiveTime> {
    let read = |format| NaiveTime::parse_and_remainder(text, format).ok();
    let (time, zone) = TIME_FORMATS.into_iter().find_map(read)?;
    (zone.is_empty() || zone.starts_with(['Z', '+', '-', ' '])).then_some(time)
}
