//! Dates and times: from text, and to the number that a feature asks for.

use chrono::{
    DateTime, Datelike, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Timelike,
};

use crate::job::{DatePart, Zone};

pub const ISO_DAY: &str = "%Y-%m-%d";
/// The common ways to write a day.
pub const DATE_FORMATS: [&str; 16] = [
    ISO_DAY,
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%B %d, %Y",
    "%B %d %Y",
    "%a, %d %B %Y",
    "%Y年%m月%d日",
];
/// Counts since 1970, each with its units in a second.
pub const TIMESTAMP_FORMATS: [(&str, f64); 4] =
    [("%s", 1.0), ("%s%3f", 1e3), ("%s%6f", 1e6), ("%s%9f", 1e9)];
const TIME_FORMATS: [&str; 4] = ["%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];
/// An earlier year is a day or a month read in the wrong place.
const FIRST_YEAR: i32 = 1000;
const LAST_YEAR: i32 = 9999;
/// Any time before 2286 stays below this if it is read in units a thousand times too fine.
const COARSER_COUNT_SECONDS: f64 = 1e7;
const SECONDS_A_DAY: f64 = 86_400.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moment {
    /// In UTC if it has a zone, and else as written.
    pub clock: NaiveDateTime,
    pub has_zone: bool,
}

impl Moment {
    pub fn as_written(clock: NaiveDateTime) -> Self {
        Self {
            clock,
            has_zone: false,
        }
    }

    pub fn in_zone(self, zone: Zone) -> NaiveDateTime {
        let offset = if self.has_zone {
            zone.offset_at(self.clock)
        } else {
            0
        };
        shifted(self.clock, offset)
    }

    /// An instant, as in `2031-01-25 13:45:00+09:00`.
    pub fn with_offset(self, zone: Zone) -> String {
        // Before standard time, offsets had seconds, which this form has no place for.
        let minutes = zone.offset_at(self.clock) / 60;
        let offset = FixedOffset::east_opt(60 * minutes).expect("it is under a day");
        format!("{}{offset}", shifted(self.clock, 60 * minutes))
    }
}

fn shifted(clock: NaiveDateTime, seconds: i32) -> NaiveDateTime {
    (clock.checked_add_signed(TimeDelta::seconds(seconds.into()))).unwrap_or(clock)
}

pub fn date_part(clock: NaiveDateTime, part: DatePart) -> f64 {
    let day_share = f64::from(clock.num_seconds_from_midnight()) / SECONDS_A_DAY;
    match part {
        DatePart::Days => f64::from(clock.date().to_epoch_days()) + day_share,
        DatePart::Month => clock.month().into(),
        DatePart::Weekday => clock.weekday().num_days_from_monday().into(),
        DatePart::Hour => clock.hour().into(),
    }
}

/// The time as written, and what follows it. `format` is strftime's, for the day.
pub fn read_clock<'a>(text: &'a str, format: &str) -> Option<(NaiveDateTime, &'a str)> {
    if let Some((_, units)) = TIMESTAMP_FORMATS.iter().find(|(own, _)| *own == format) {
        let seconds = text.parse::<f64>().ok()? / units;
        let instant =
            DateTime::from_timestamp(seconds.is_finite().then(|| seconds.floor() as i64)?, 0)?;
        // A later year is a count in finer units, and the start of 1970 one in coarser.
        let is_coarser = *units > 1.0 && seconds != 0.0 && seconds.abs() < COARSER_COUNT_SECONDS;
        return (!is_coarser && (FIRST_YEAR..=LAST_YEAR).contains(&instant.year()))
            .then(|| (instant.naive_utc(), "Z"));
    }
    let (date, rest) = NaiveDate::parse_and_remainder(text, format).ok()?;
    let (time, zone) = read_time(rest)?;
    let is_zone = zone.is_empty() || zone.starts_with(['Z', '+', '-', ' ']);
    (is_zone && date.year() >= FIRST_YEAR).then(|| (date.and_time(time), zone))
}

/// From what follows a day: its time, and the rest.
pub fn read_time(text: &str) -> Option<(NaiveTime, &str)> {
    if text.is_empty() {
        return Some((NaiveTime::MIN, ""));
    }
    let time = text.strip_prefix(['T', ' ', ','])?.trim_start();
    let read = |format| NaiveTime::parse_and_remainder(time, format).ok();
    TIME_FORMATS.into_iter().find_map(read)
}

/// Also gives what follows the time if that is no zone. `CST` is none, since it names several.
pub fn read_moment<'a>(text: &'a str, format: &str) -> Option<(Moment, &'a str)> {
    let (clock, rest) = read_clock(text, format)?;
    Some(match read_offset(clock, rest) {
        Some(offset) => {
            let (clock, has_zone) = (shifted(clock, -offset), true);
            (Moment { clock, has_zone }, "")
        }
        None => (Moment::as_written(clock), rest),
    })
}

/// The seconds by which `clock` is ahead of UTC, from `Z`, `-05`, `GMT+0100 (CET)` or `Asia/Tokyo`.
pub fn read_offset(clock: NaiveDateTime, zone: &str) -> Option<i32> {
    let mut words = zone.split([' ', '[']).filter(|word| !word.is_empty());
    let word = words.next()?;
    let utc = ["UTC", "GMT", "Z"]
        .iter()
        .find_map(|name| word.strip_prefix(name));
    let offset = match utc {
        Some("") => words.next().unwrap_or("+00"),
        Some(offset) => offset,
        None if word.contains('/') => return word.parse::<Zone>().ok()?.offset_of(clock),
        None => word,
    };
    let (hours, minutes) = offset.split_once(':').unwrap_or((offset, "00"));
    let fixed: Result<FixedOffset, _> = match hours.split_at_checked(1) {
        Some((sign, hours)) if hours.len() <= 2 => format!("{sign}{hours:0>2}:{minutes}").parse(),
        _ => offset.parse(),
    };
    (fixed.ok().map(|fixed| fixed.local_minus_utc())).or((utc == Some("")).then_some(0))
}

/// A date that is not in `format`, if it can be read in only one way.
pub fn read_other_form(text: &str, format: &str) -> Option<Moment> {
    // A file that swaps day and month would pass as a whole, with the early days of each month wrong.
    let swapped = (format.replace("%d", "\0").replace("%m", "%d")).replace('\0', "%m");
    let forms = DATE_FORMATS.into_iter().filter(|form| !form.contains("%y"));
    let forms = forms.chain((text.len() == "20310125".len()).then_some("%Y%m%d"));
    let mut readings = forms.filter_map(|form| Some((form, read_moment(text, form)?.0)));
    let (_, moment) = readings.next().filter(|(form, _)| *form != swapped)?;
    readings.all(|(_, other)| other == moment).then_some(moment)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timestamp_in_another_unit_is_no_date() {
        let counts = ["1700000000", "1700000000000", "1700000000000000"];
        for (right, (format, _)) in counts.into_iter().zip(TIMESTAMP_FORMATS) {
            for count in counts {
                let year = read_clock(count, format).map(|(clock, _)| clock.year());
                assert_eq!(
                    year,
                    (count == right).then_some(2023),
                    "{count} as {format}"
                );
            }
        }
    }
}
