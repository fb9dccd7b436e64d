//! Numbers as spreadsheets write them. What could mean two numbers is refused.

use chrono::{NaiveTime, TimeDelta};

use crate::job::DecimalMark;

const GROUP_DIGITS: usize = 3;
/// Between thousands, besides the point or comma that is not the decimal mark.
const GROUP_MARKS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];

#[derive(Clone, Debug, Default)]
pub struct NumberFormat {
    pub decimal: DecimalMark,
    /// The job names the mark, so `1,234` and `1.234` have one meaning each.
    pub is_certain: bool,
    /// Dropped from either end.
    pub units: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NumberError {
    NotANumber,
    /// It is one, or might be another, with the other decimal mark.
    UnclearMark,
}

impl NumberFormat {
    /// NaN and the infinities are not numbers here.
    #[inline]
    pub fn read(&self, text: &[u8]) -> Result<f64, NumberError> {
        if self.decimal == DecimalMark::Point
            && let Ok(number) = fast_float2::parse::<f64, _>(text)
            && number.is_finite()
        {
            return Ok(number);
        }
        self.read_formatted(&String::from_utf8_lossy(text))
    }

    fn read_formatted(&self, text: &str) -> Result<f64, NumberError> {
        let (sign, text) = split_sign(text);
        let without = |unit: &String| text.strip_prefix(unit).or(text.strip_suffix(unit));
        let text = self.units.iter().find_map(without).unwrap_or(text).trim();
        let (sign, text) = if sign < 0.0 {
            (sign, text)
        } else {
            split_sign(text)
        };
        let other = self.decimal.other();
        match (unsigned(text, self.decimal), unsigned(text, other)) {
            // The other reading differs, and it is ours that takes its mark for thousands.
            (Some(ours), Some(theirs)) if ours > theirs && !self.is_certain => {
                Err(NumberError::UnclearMark)
            }
            (Some(ours), _) => Ok(sign * ours),
            (None, Some(_)) => Err(NumberError::UnclearMark),
            (None, None) => seconds(sign, text).ok_or(NumberError::NotANumber),
        }
    }
}

/// A duration as pandas writes it: `2 days`, `0 days 01:30:00.5`, or `-1 days +23:00:00`, whose sign is the days' alone.
fn seconds(sign: f64, text: &str) -> Option<f64> {
    let (days, clock) = text.split_once(" days")?;
    let clock = match clock.trim_start_matches([' ', '+']) {
        "" => NaiveTime::MIN,
        clock => NaiveTime::parse_from_str(clock, "%H:%M:%S%.f").ok()?,
    };
    let days = sign as i64 * i64::from(days.parse::<u32>().ok()?);
    let span = TimeDelta::try_days(days)? + (clock - NaiveTime::MIN);
    Some(span.num_microseconds()? as f64 / 1e6)
}

/// As Python, R, Java and JavaScript write one.
pub fn is_infinity(text: &[u8]) -> bool {
    let word = text.strip_prefix(b"-").or(text.strip_prefix(b"+"));
    let word = word.unwrap_or(text);
    word.eq_ignore_ascii_case(b"inf") || word.eq_ignore_ascii_case(b"infinity")
}

/// The decimal mark, if only one makes this text a number.
pub fn unambiguous_mark(text: &str) -> Option<DecimalMark> {
    let text = text.trim_matches(|c: char| !c.is_ascii_digit());
    match [DecimalMark::Point, DecimalMark::Comma].map(|mark| unsigned(text, mark)) {
        [Some(_), None] => Some(DecimalMark::Point),
        [None, Some(_)] => Some(DecimalMark::Comma),
        _ => None,
    }
}

fn split_sign(text: &str) -> (f64, &str) {
    let in_brackets = || text.strip_prefix('(')?.strip_suffix(')');
    // Accountants write a debt as `(12.50)` or `12.50-`.
    let negative = text
        .strip_prefix(['-', '\u{2212}'])
        .or(text.strip_suffix('-'));
    match negative.or_else(in_brackets) {
        Some(rest) => (-1.0, rest),
        None => (1.0, text.strip_prefix('+').unwrap_or(text)),
    }
}

fn unsigned(text: &str, decimal: DecimalMark) -> Option<f64> {
    let (whole, rest) = text.split_at(
        text.find([decimal.as_char(), 'e', 'E'])
            .unwrap_or(text.len()),
    );
    let is_group_mark = |c: char| c == decimal.other().as_char() || GROUP_MARKS.contains(&c);
    let groups: Vec<&str> = whole.split(is_group_mark).collect();
    let is_grouped_well = groups.len() == 1
        || ((1..=GROUP_DIGITS).contains(&groups[0].len())
            && !whole.starts_with('0')
            && groups[1..].iter().all(|group| group.len() == GROUP_DIGITS));
    let digits = groups.concat();
    if !is_grouped_well || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let plain = digits + &rest.replacen(decimal.as_char(), ".", 1);
    plain.parse().ok().filter(|number: &f64| number.is_finite())
}
